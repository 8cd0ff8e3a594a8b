//! A simulated NVML, with the symbols of driver 470 and those added later.
#![allow(unsafe_code, non_snake_case)]

mod baseboard;
mod fabric;

use nvml_wrapper_sys::bindings::{
    nvmlDeviceAddressingMode_t, nvmlGpuInstanceProfileInfo_v2_t as ProfileInfoV2, nvmlMemory_v2_t,
    nvmlProcessInfo_t,
};
use sim_nvml_r470::{device::to_char_array, exports, processes::write_process_list, session::*};

const HMM: u32 = 1;
const ATS: u32 = 2;

exports! {
    fn nvmlDeviceGetMemoryInfo_v2(call, device: Handle, memory: Output<nvmlMemory_v2_t>) {
        let model = call.get_gpu(device)?.model();
        let version = memory.require_version(2)?;
        if model.has_unified_memory() {
            return Err(NOT_SUPPORTED);
        }
        let total = model.total_mib << 20;
        let reserved = model.reserved_mib << 20;
        let used = call.get_shared_state(device)?.used_bytes();
        let (total, reserved) = call
            .get_mig_instance(device)?
            .map_or((total, reserved), |MigInstance { profile, .. }| {
                (profile.mib << 20, 0)
            });
        memory.set(nvmlMemory_v2_t {
            version,
            total,
            reserved,
            used,
            free: total - reserved - used,
        })
    }

    fn nvmlDeviceGetGpuInstanceProfileInfoV(
        call, device: Handle, index: u32, info: Output<ProfileInfoV2>
    ) {
        let version = info.require_version(2)?;
        let unversioned = call.get_profile_info(device, index)?;
        // Unlike the unversioned call, nvml.h documents this one as not supported with MIG off.
        let name = call
            .get_mig_enabled_gpu(device)?
            .profile(unversioned.id)
            .ok_or(UNKNOWN)?
            .name;
        info.set(ProfileInfoV2 {
            version,
            id: unversioned.id,
            isP2pSupported: unversioned.isP2pSupported,
            sliceCount: unversioned.sliceCount,
            instanceCount: unversioned.instanceCount,
            multiprocessorCount: unversioned.multiprocessorCount,
            copyEngineCount: unversioned.copyEngineCount,
            decoderCount: unversioned.decoderCount,
            encoderCount: unversioned.encoderCount,
            jpegCount: unversioned.jpegCount,
            ofaCount: unversioned.ofaCount,
            memorySizeMB: unversioned.memorySizeMB,
            name: to_char_array(&format!("MIG {name}")),
        })
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(
        call, device: Handle, count: Output<u32>, list: Output<nvmlProcessInfo_t>
    ) {
        write_process_list(&call, device, count, list)
    }

    // Supported only for GPUs whose memory is a NUMA node, which no simulated model is.
    fn nvmlDeviceGetNumaNodeId(call, device: Handle, _node: Output<u32>) {
        call.get_gpu(device).and(Err(NOT_SUPPORTED))
    }

    fn nvmlDeviceGetAddressingMode(call, device: Handle, mode: Output<nvmlDeviceAddressingMode_t>) {
        let value = match call.get_gpu(device)?.model() {
            model if model.has_unified_memory() => ATS,
            // HMM needs the open kernel modules, which start at Turing.
            model if model.compute_capability >= (7, 5) => HMM,
            _ => 0,
        };
        mode.set(nvmlDeviceAddressingMode_t { version: mode.require_version(1)?, value })
    }
}
