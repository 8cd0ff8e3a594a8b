//! Reads the memory size of a GPU.

use anyhow::Context;
use kerf_api::Bytes;
use nvml_wrapper::{Device, error::NvmlError};

use super::{CallTracer, read_memory_info};

pub(super) struct MemorySize {
    pub total: Bytes,
    /// `total` less the NVIDIA driver's reserve.
    pub usable: Bytes,
    /// The GPU has no video memory, and the sizes are the node's.
    pub is_unified: bool,
}

pub(super) fn read_memory_size(tracer: &CallTracer, device: &Device) -> anyhow::Result<MemorySize> {
    if let Some(memory) =
        tracer.call_optional("nvmlDeviceGetMemoryInfo_v2", || device.memory_info())?
    {
        let usable = memory
            .total
            .checked_sub(memory.reserved)
            .context("the GPU's reserved memory exceeds its total memory")?;
        return Ok(MemorySize {
            total: Bytes(memory.total),
            usable: Bytes(usable),
            is_unified: false,
        });
    }
    // Drivers without the v2 call leave their reserve out of the total.
    let video_memory = tracer.call("nvmlDeviceGetMemoryInfo", || {
        match read_memory_info(device) {
            Err(NvmlError::NotSupported) => Ok(None),
            other => other.map(|memory| Some(Bytes(memory.total))),
        }
    })?;
    let total = video_memory.map_or_else(read_node_memory, Ok)?;
    Ok(MemorySize {
        total,
        usable: total,
        is_unified: video_memory.is_none(),
    })
}

/// A container's /proc/meminfo describes the whole node.
fn read_node_memory() -> anyhow::Result<Bytes> {
    let text = fs_err::read_to_string("/proc/meminfo")?;
    let kibibytes = text
        .lines()
        .find_map(|line| {
            line.strip_prefix("MemTotal:")?
                .strip_suffix("kB")?
                .trim()
                .parse::<u64>()
                .ok()
        })
        .context("the GPU has no video memory, and /proc/meminfo has no MemTotal")?;
    Ok(Bytes(kibibytes << 10))
}
