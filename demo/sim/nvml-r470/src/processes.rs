//! Each process's memory usage and utilization.

use gpu_sim::shared_state::{GpuProcess, ProcessUtilization, Utilization};
use nvml_wrapper_sys::bindings::{
    nvmlProcessInfo_t, nvmlProcessInfo_v1_t, nvmlProcessUtilizationSample_t,
};

use crate::session::*;

struct ProcessMemory {
    pid: u32,
    bytes: u64,
}

crate::exports! {
    fn nvmlDeviceGetComputeRunningProcesses(
        call, device: Handle, count: Output<u32>, list: Output<nvmlProcessInfo_v1_t>
    ) {
        let build_entry = |ProcessMemory { pid, bytes }| nvmlProcessInfo_v1_t {
            pid,
            usedGpuMemory: bytes,
        };
        write_list(
            count,
            list,
            list_process_memory(&call, device)?
                .map(build_entry)
                .collect(),
        )
    }

    fn nvmlDeviceGetComputeRunningProcesses_v2(
        call, device: Handle, count: Output<u32>, list: Output<nvmlProcessInfo_t>
    ) {
        write_process_list(&call, device, count, list)
    }

    fn nvmlDeviceGetProcessUtilization(
        call, device: Handle, list: Output<nvmlProcessUtilizationSample_t>, count: Output<u32>,
        since_microseconds: u64
    ) {
        let Utilization { end_ns, processes } = call
            .get_shared_state(device)?
            .get_utilization(since_microseconds.saturating_mul(1000));
        let build_sample = |ProcessUtilization {
                                process,
                                percent: smUtil,
                            }| {
            let pid = get_reported_pid(&call, &process).unwrap_or(process.host_pid);
            nvmlProcessUtilizationSample_t {
                pid,
                timeStamp: end_ns / 1000,
                smUtil,
                memUtil: 0,
                encUtil: 0,
                decUtil: 0,
            }
        };
        if processes.is_empty() {
            Err(NOT_FOUND)
        } else {
            write_list(
                count,
                list,
                processes.into_iter().map(build_sample).collect(),
            )
        }
    }
}

pub fn write_process_list(
    call: &CallContext,
    device: Handle,
    count: Output<u32>,
    list: Output<nvmlProcessInfo_t>,
) -> NvmlResult {
    let build_entry = |ProcessMemory { pid, bytes }| nvmlProcessInfo_t {
        pid,
        usedGpuMemory: bytes,
        gpuInstanceId: u32::MAX,
        computeInstanceId: u32::MAX,
    };
    write_list(
        count,
        list,
        list_process_memory(call, device)?
            .map(build_entry)
            .collect(),
    )
}

fn list_process_memory(
    call: &CallContext,
    device: Handle,
) -> NvmlResult<impl Iterator<Item = ProcessMemory>> {
    let processes = call
        .get_shared_state(device)?
        .list_processes()
        .into_iter()
        .filter(|process| process.memory.resident > 0);
    Ok(processes.filter_map(|process| {
        Some(ProcessMemory {
            pid: get_reported_pid(call, &process)?,
            bytes: process.memory.resident,
        })
    }))
}

fn get_reported_pid(call: &CallContext, process: &GpuProcess) -> Option<u32> {
    // Real host PIDs are known only to a caller on the host.
    if call.module.translates_pids() || process.is_caller_on_host {
        process.local_pid
    } else {
        Some(process.host_pid)
    }
}

pub fn write_list<T>(count: Output<u32>, list: Output<T>, entries: Vec<T>) -> NvmlResult {
    let buffer_size = count.read_first_u32()?;
    count.set(entries.len() as u32)?;
    if entries.len() > buffer_size as usize {
        Err(INSUFFICIENT_SIZE)
    } else {
        list.set_all(entries)
    }
}
