//! Code shared by the tools. It accesses GPUs only through NVML and CUDA, simulated or real.

pub mod cuda;

use nvml_wrapper::{
    Device, Nvml,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::nvmlMemory_t;

pub fn init_nvml() -> Result<Nvml, NvmlError> {
    Nvml::builder()
        .lib_path("libnvidia-ml.so.1".as_ref())
        .init()
}

pub struct MemoryUsage {
    pub total_mib: u64,
    pub used_mib: u64,
    pub free_mib: u64,
}

/// As in nvidia-smi, reserved memory counts as neither used nor free.
#[allow(unsafe_code)]
pub fn get_memory_info(device: &Device) -> Result<MemoryUsage, NvmlError> {
    let (total, used, free) = match device.memory_info() {
        Err(NvmlError::FailedToLoadSymbol(_)) => {
            let mut info = nvmlMemory_t {
                total: 0,
                free: 0,
                used: 0,
            };
            let call = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
            // SAFETY: the handle is live for as long as `device`, and the struct is the call's own.
            nvml_try(unsafe { call(device.handle(), &mut info) })?;
            (info.total, info.used, info.free)
        }
        info => info.map(|info| (info.total, info.used, info.free))?,
    };
    Ok(MemoryUsage {
        total_mib: total >> 20,
        used_mib: used >> 20,
        free_mib: free >> 20,
    })
}
