//! Version queries and device lookups.

use std::ffi::c_char;

use gpu_sim::Gpu;

use crate::session::*;

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    let text = match code {
        0 => c"Success",
        UNINITIALIZED => c"Uninitialized",
        INVALID_ARGUMENT => c"Invalid Argument",
        NOT_SUPPORTED => c"Not Supported",
        NOT_FOUND => c"Not Found",
        INSUFFICIENT_SIZE => c"Insufficient Size",
        DRIVER_NOT_LOADED => c"Driver Not Loaded",
        TIMEOUT => c"Timeout",
        CORRUPTED_INFOROM => c"Corrupted infoROM",
        GPU_IS_LOST => c"GPU is lost",
        LIB_RM_VERSION_MISMATCH => c"Driver/library version mismatch",
        IN_USE => c"In use by another client",
        INSUFFICIENT_RESOURCES => c"Insufficient Resources",
        ARGUMENT_VERSION_MISMATCH => c"Argument version mismatch",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}

crate::exports! {
    fn nvmlSystemGetDriverVersion(call, version: Output<u8>, buffer_size: u32) {
        version.set_text(&call.module.version, buffer_size)
    }

    fn nvmlSystemGetNVMLVersion(call, version: Output<u8>, buffer_size: u32) {
        version.set_text(
            &format!(
                "{}.{}",
                call.module.cuda_version() / 1000,
                call.module.version
            ),
            buffer_size,
        )
    }

    fn nvmlSystemGetCudaDriverVersion(call, version: Output<i32>) {
        version.set(call.module.cuda_version())
    }

    fn nvmlSystemGetCudaDriverVersion_v2(call, version: Output<i32>) {
        version.set(call.module.cuda_version())
    }

    fn nvmlDeviceGetCount_v2(call, count: Output<u32>) {
        count.set(call.attached.len() as u32)
    }

    fn nvmlDeviceGetHandleByIndex_v2(call, index: u32, device: Output<Handle>) {
        device.set(open_gpu(&call, *call.attached.get(index as usize).ok_or(INVALID_ARGUMENT)?)?)
    }

    fn nvmlDeviceGetHandleByUUID(call, uuid: InputString, device: Output<Handle>) {
        let uuid = uuid.get()?;
        if uuid.starts_with("MIG-") {
            let mig_device = call.find_mig_device(uuid).ok_or(NOT_FOUND)?;
            return open_gpu(&call, mig_device.gpu_index()).and_then(|_| device.set(mig_device));
        }
        device.set(find_gpu(&call, |gpu| gpu.uuid == uuid)?)
    }

    fn nvmlDeviceGetHandleByPciBusId_v2(call, address: InputString, device: Output<Handle>) {
        let components = address
            .get()?
            .split([':', '.'])
            .map(|component| u32::from_str_radix(component, 16));
        let components = components
            .collect::<Result<Vec<_>, _>>()
            .map_err(|_| INVALID_ARGUMENT)?;
        device.set(find_gpu(&call, |gpu| {
            components == [0, gpu.bus.into(), 0, 0]
        })?)
    }
}

fn find_gpu(call: &CallContext, predicate: impl Fn(&Gpu) -> bool) -> NvmlResult<Handle> {
    let gpu_index = call
        .attached
        .iter()
        .find(|gpu_index| call.machine.gpus.get(**gpu_index).is_some_and(&predicate));
    open_gpu(call, *gpu_index.ok_or(NOT_FOUND)?)
}

fn open_gpu(call: &CallContext, gpu_index: usize) -> NvmlResult<Handle> {
    attach_gpu(&call.machine, gpu_index)?;
    call.get_gpu(Handle::from_gpu_index(gpu_index))
        .map(|_| Handle::from_gpu_index(gpu_index))
}
