//! Finds this process's PID in NVML's process list, without locks and without help from the host.
//!
//! Newer NVIDIA drivers list the PIDs of the caller's namespace. Older ones list host PIDs, which a
//! container cannot see.

use alloc::vec::Vec;

use crate::{
    cuda::with_relaxed_capture,
    interpose::call_with_output,
    nvml::{NvmlDevice, ProcessMemory},
    os,
};

use super::PAGE_BYTES;

const MAX_PROBE_COUNT: u32 = 8;
/// Probe sizes differ by more than the page tables that a probe may add.
const PROBE_STEP_BYTES: u64 = 3 * PAGE_BYTES;
const PROBE_SIZE_COUNT: u64 = 5;
/// The estimate for a context includes this.
pub const MAX_PROBE_BYTES: u64 = PROBE_SIZE_COUNT * PROBE_STEP_BYTES;

imports! { CUDA:
    fn cuMemAlloc_v2(address: &mut u64, bytes: u64);
    fn cuMemFree_v2(address: u64);
}

/// Requires a current context on the GPU with `uuid`.
pub fn find_nvml_pid(uuid: &str) -> Option<u32> {
    let device = NvmlDevice::find(uuid).ok()?;
    let mut candidates: Vec<_> = device
        .list_process_memory()
        .ok()?
        .iter()
        .map(|process| process.pid)
        .collect();
    if candidates.contains(&os::get_pid()) && candidates.iter().all(|pid| os::process_exists(*pid))
    {
        return Some(os::get_pid());
    }
    for _ in 0..MAX_PROBE_COUNT {
        if candidates.len() <= 1 {
            break;
        }
        // No candidate matches if another thread of this process allocated during the probe.
        let matching_pids = with_relaxed_capture(|| probe_candidates(device, &candidates))?;
        if !matching_pids.is_empty() {
            candidates = matching_pids;
        }
    }
    <[u32; 1]>::try_from(candidates).ok().map(|[pid]| pid)
}

/// Allocates and frees a random size, and returns the `candidates` whose usage fell by that size.
fn probe_candidates(device: NvmlDevice, candidates: &[u32]) -> Option<Vec<u32>> {
    let bytes =
        (1 + os::get_random_below(os::monotonic_now_ns(), PROBE_SIZE_COUNT)) * PROBE_STEP_BYTES;
    let address = call_with_output(|address| cuMemAlloc_v2(address, bytes)).ok()?;
    let before = device.list_process_memory();
    cuMemFree_v2(address).ok()?;
    let before = before.ok()?;
    let after = device.list_process_memory().ok()?;
    let get_freed_bytes = |pid| {
        let get_used_bytes = |processes: &[ProcessMemory]| {
            processes
                .iter()
                .find(|process| process.pid == pid)
                .map(|process| process.bytes)
        };
        get_used_bytes(&before)?.checked_sub(get_used_bytes(&after)?)
    };
    let matches_probe = |pid: &u32| {
        get_freed_bytes(*pid).is_some_and(|freed_bytes| freed_bytes.abs_diff(bytes) <= PAGE_BYTES)
    };
    Some(candidates.iter().copied().filter(matches_probe).collect())
}
