//! A GPU's registration with the NVSwitch fabric.

use gpu_sim::Fabric;
use nvml_wrapper_sys::bindings::{
    NVML_GPU_FABRIC_STATE_COMPLETED, NVML_GPU_FABRIC_STATE_IN_PROGRESS,
    NVML_GPU_FABRIC_STATE_NOT_STARTED, NVML_GPU_FABRIC_STATE_NOT_SUPPORTED, nvmlGpuFabricInfo_t,
    nvmlGpuFabricInfo_v2_t, nvmlGpuFabricInfo_v3_t,
};
use sim_nvml_r470::{exports, session::*};

const FUNCTION_NOT_FOUND: u32 = 13;
const MIN_VERSIONED_CALL_BRANCH: u32 = 550;

fn get_fabric_info(call: &CallContext, device: Handle) -> NvmlResult<nvmlGpuFabricInfo_t> {
    let gpu = call.get_gpu(device)?;
    // These functions require Hopper or later.
    if gpu.model().compute_capability.0 < 9 {
        return Err(NOT_SUPPORTED);
    }
    let (state, status) = match gpu.fabric {
        None => (NVML_GPU_FABRIC_STATE_NOT_SUPPORTED, 0),
        Some(Fabric::NotStarted) => (NVML_GPU_FABRIC_STATE_NOT_STARTED, 0),
        Some(Fabric::InProgress) => (NVML_GPU_FABRIC_STATE_IN_PROGRESS, 0),
        // The kernel module reports a GPU with degraded links in this way.
        Some(Fabric::Failed) => (NVML_GPU_FABRIC_STATE_COMPLETED, NOT_SUPPORTED),
        Some(Fabric::Registered) => (NVML_GPU_FABRIC_STATE_COMPLETED, 0),
    };
    // The UUID is zero where the fabric does not span nodes.
    Ok(nvmlGpuFabricInfo_t {
        clusterUuid: [0; 16],
        status,
        cliqueId: 0,
        state: state as u8,
    })
}

exports! {
    fn nvmlDeviceGetGpuFabricInfo(call, device: Handle, info: Output<nvmlGpuFabricInfo_t>) {
        info.set(get_fabric_info(&call, device)?)
    }

    fn nvmlDeviceGetGpuFabricInfoV(call, device: Handle, info: Output<nvmlGpuFabricInfo_v2_t>) {
        // This library simulates every later driver version, so it cannot omit the symbol as those
        // before 550 do.
        if call.module.branch() < MIN_VERSIONED_CALL_BRANCH {
            return Err(FUNCTION_NOT_FOUND);
        }
        // Version 3 only appends the health summary, which stays as the caller initialised it.
        let version = info.read_first_u32()?;
        if version != size_of::<nvmlGpuFabricInfo_v3_t>() as u32 | 3 << 24 {
            info.require_version(2)?;
        }
        let nvmlGpuFabricInfo_t {
            clusterUuid,
            status,
            cliqueId,
            state,
        } = get_fabric_info(&call, device)?;
        info.set(nvmlGpuFabricInfo_v2_t {
            version,
            clusterUuid,
            status,
            cliqueId,
            state,
            healthMask: 0,
        })
    }
}
