//! Reads a GPU's utilization and memory usage, in total and per process.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use kerf_api::{Bytes, Percent, driver_http::Gauges};
use nvml_wrapper::{
    Device,
    enum_wrappers::device::TemperatureSensor,
    enums::device::UsedGpuMemory,
    error::{NvmlError, nvml_sym, nvml_try},
};

use super::{CallTracer, read_memory_info};
use crate::protocol::Telemetry;

/// The window over which the utilization of a process is averaged.
const UTILIZATION_WINDOW: Duration = Duration::from_secs(3);

pub(super) fn read_telemetry(
    tracer: &CallTracer,
    device: &Device,
    with_processes: bool,
) -> Telemetry {
    let gauges = Gauges {
        memory_used: tracer
            .call("nvmlDeviceGetMemoryInfo", || read_memory_used(device))
            .ok(),
        utilization: tracer
            .call("nvmlDeviceGetUtilizationRates", || {
                device.utilization_rates()
            })
            .ok()
            .map(|rates| Percent(rates.gpu.into())),
        celsius: tracer
            .call("nvmlDeviceGetTemperature", || {
                device.temperature(TemperatureSensor::Gpu)
            })
            .ok(),
        milliwatts: tracer
            .call("nvmlDeviceGetPowerUsage", || device.power_usage())
            .ok(),
    };
    let is_persistent = tracer
        .call("nvmlDeviceGetPersistenceMode", || {
            device.is_in_persistent_mode()
        })
        .ok();
    if !with_processes {
        return Telemetry {
            gauges,
            is_persistent,
            ..Telemetry::default()
        };
    }
    Telemetry {
        gauges,
        is_persistent,
        memory_by_process: tracer
            .call("nvmlDeviceGetComputeRunningProcesses", || {
                read_memory_by_process(device)
            })
            .ok(),
        utilization_by_process: tracer
            .call("nvmlDeviceGetProcessUtilization", || {
                read_utilization_by_process(device)
            })
            .ok(),
        memory_by_instance: tracer
            .call("nvmlDeviceGetMigDeviceHandleByIndex", || {
                read_memory_by_instance(device)
            })
            .unwrap_or_default(),
    }
}

fn read_memory_used(device: &Device) -> Result<Bytes, NvmlError> {
    match device.memory_info() {
        Err(NvmlError::FailedToLoadSymbol(_)) => {
            read_memory_info(device).map(|memory| Bytes(memory.used))
        }
        other => other.map(|memory| Bytes(memory.used)),
    }
}

fn read_memory_by_process(device: &Device) -> Result<BTreeMap<u32, u64>, NvmlError> {
    let processes = device
        .running_compute_processes()?
        .into_iter()
        .map(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Ok((process.pid, bytes)),
            UsedGpuMemory::Unavailable => Err(NvmlError::NotSupported),
        });
    processes.collect()
}

fn read_utilization_by_process(device: &Device) -> Result<BTreeMap<u32, u64>, NvmlError> {
    let since = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .saturating_sub(UTILIZATION_WINDOW);
    match device.process_utilization_stats(since.as_micros() as u64) {
        Err(NvmlError::NotFound) => Ok(BTreeMap::new()),
        other => Ok(other?
            .into_iter()
            .map(|sample| (sample.pid, sample.sm_util.into()))
            .collect()),
    }
}

/// Returns the used memory by GPU instance ID.
fn read_memory_by_instance(device: &Device) -> Result<BTreeMap<u32, Bytes>, NvmlError> {
    let instance_id = nvml_sym(device.nvml().lib().nvmlDeviceGetGpuInstanceId.as_ref())?;
    let count = if device.mig_mode()?.current == 0 {
        0
    } else {
        device.mig_device_count()?
    };
    let used = |partition: Device| {
        let mut id = 0;
        // SAFETY: the handle is live for as long as `partition`, and the pointer is to one number.
        nvml_try(unsafe { instance_id(partition.handle(), &mut id) })?;
        Ok((id, read_memory_used(&partition)?))
    };
    (0..count)
        .filter_map(|index| device.mig_device_by_index(index).ok())
        .map(used)
        .collect()
}
