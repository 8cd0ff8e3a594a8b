//! NVML queries for each process's real memory usage and GPU time.

use alloc::{format, vec, vec::Vec};

use crate::interpose::{DriverResult, call_with_output};

const UNINITIALIZED: u32 = 1;
const INSUFFICIENT_SIZE: u32 = 7;

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct NvmlDevice(usize);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ProcessMemory {
    pub pid: u32,
    pub bytes: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct UtilizationSample {
    pub pid: u32,
    pub timestamp_us: u64,
    /// The average since the query's `since_us`.
    pub percent: u32,
    other_engines: [u32; 3],
}

imports! { NVML:
    fn nvmlInit_v2();
    fn nvmlDeviceGetHandleByUUID(uuid: *const u8, device: &mut NvmlDevice);
    fn nvmlDeviceGetUUID(device: NvmlDevice, text: &mut [u8; 96], capacity: u32);
    // The unversioned function, whose entries have the same size in every NVIDIA driver.
    fn nvmlDeviceGetComputeRunningProcesses(device: NvmlDevice, count: &mut u32, list: *mut ProcessMemory);
    fn nvmlDeviceGetProcessUtilization(device: NvmlDevice, list: *mut UtilizationSample, count: &mut u32, since_us: u64);
}

/// Parses `GPU-` followed by 32 hexadecimal digits.
pub fn parse_uuid(text: &str) -> Option<u128> {
    let digits = text.strip_prefix("GPU-")?.replace('-', "");
    u128::from_str_radix(&digits, 16)
        .ok()
        .filter(|_| digits.len() == 32)
}

impl NvmlDevice {
    /// The handle is not cached, because an unbalanced `nvmlShutdown` in the program invalidates
    /// it.
    pub fn find(uuid: &str) -> DriverResult<Self> {
        let uuid = format!("{uuid}\0");
        let find = || call_with_output(|device| nvmlDeviceGetHandleByUUID(uuid.as_ptr(), device));
        find().or_else(|code| {
            if code == UNINITIALIZED {
                nvmlInit_v2().and_then(|()| find())
            } else {
                Err(code)
            }
        })
    }

    /// `None` for a MIG device.
    pub fn get_uuid(self) -> DriverResult<Option<u128>> {
        let mut text = [0; 96];
        nvmlDeviceGetUUID(self, &mut text, 96)?;
        Ok(core::ffi::CStr::from_bytes_until_nul(&text)
            .ok()
            .and_then(|text| parse_uuid(text.to_str().ok()?)))
    }

    pub fn list_process_memory(self) -> DriverResult<Vec<ProcessMemory>> {
        const NOT_AVAILABLE: u64 = u64::MAX;
        let mut processes =
            query_list(|count, list| nvmlDeviceGetComputeRunningProcesses(self, count, list))?;
        processes.retain(|process| process.bytes != NOT_AVAILABLE);
        Ok(processes)
    }

    pub fn list_utilization_samples(self, since_us: u64) -> DriverResult<Vec<UtilizationSample>> {
        query_list(|count, list| nvmlDeviceGetProcessUtilization(self, list, count, since_us))
    }
}

fn query_list<T: Clone + Default>(
    fill: impl Fn(&mut u32, *mut T) -> DriverResult,
) -> DriverResult<Vec<T>> {
    for capacity in [128, 1024, 8192] {
        let mut entries = vec![T::default(); capacity as usize];
        let mut count = capacity;
        match fill(&mut count, entries.as_mut_ptr()) {
            Err(INSUFFICIENT_SIZE) => {}
            result => {
                entries.truncate(count as usize);
                return result.map(|()| entries);
            }
        }
    }
    Err(INSUFFICIENT_SIZE)
}
