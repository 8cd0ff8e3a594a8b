//! Lookups from a MIG device to its instances and its parent, which NVIDIA's Go libraries use.

use nvml_wrapper_sys::bindings::nvmlDeviceAttributes_t;

use crate::session::*;

/// A simulated GPU instance has at most one compute instance.
pub(crate) const COMPUTE_INSTANCE_ID: u32 = 0;

impl CallContext {
    /// `None` if no MIG device that the caller may use has `uuid`.
    pub(crate) fn find_mig_device(&self, uuid: &str) -> Option<Handle> {
        self.attached.iter().find_map(|&gpu_index| {
            let instances = self
                .machine
                .list_usable_instances(self.machine.gpus.get(gpu_index)?);
            let instance = instances
                .iter()
                .find(|instance| instance.uuid.as_deref() == Some(uuid))?;
            Some(Handle::from_gpu_index(gpu_index).with_instance(instance.start))
        })
    }
}

crate::exports! {
    fn nvmlDeviceGetGpuInstanceById(call, device: Handle, id: u32, gpu_instance: Output<Handle>) {
        let gpu = call.get_gpu(device)?;
        gpu.mig_enabled.ok_or(NOT_SUPPORTED)?;
        let instance = gpu.instances.iter().find(|instance| instance.id() == id).ok_or(NOT_FOUND)?;
        gpu_instance.set(device.with_instance(instance.start))
    }

    fn nvmlGpuInstanceGetComputeInstanceById(
        call, gpu_instance: Handle, id: u32, compute_instance: Output<Handle>
    ) {
        let MigInstance { instance, .. } = call
            .get_mig_instance(gpu_instance)?
            .ok_or(INVALID_ARGUMENT)?;
        (instance.uuid.is_some() && id == COMPUTE_INSTANCE_ID).ok_or(NOT_FOUND)?;
        compute_instance.set(gpu_instance)
    }

    fn nvmlDeviceGetComputeInstanceId(call, mig_device: Handle, id: Output<u32>) {
        call.get_mig_instance(mig_device)?.ok_or(INVALID_ARGUMENT)?;
        id.set(COMPUTE_INSTANCE_ID)
    }

    fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(
        call, mig_device: Handle, parent: Output<Handle>
    ) {
        call.get_mig_instance(mig_device)?.ok_or(INVALID_ARGUMENT)?;
        parent.set(Handle::from_gpu_index(mig_device.gpu_index()))
    }

    fn nvmlDeviceGetAttributes_v2(
        call, mig_device: Handle, attributes: Output<nvmlDeviceAttributes_t>
    ) {
        let MigInstance { profile, .. } =
            call.get_mig_instance(mig_device)?.ok_or(NOT_SUPPORTED)?;
        let info = call.get_profile_info(mig_device, profile.index)?;
        attributes.set(nvmlDeviceAttributes_t {
            multiprocessorCount: info.multiprocessorCount,
            sharedCopyEngineCount: info.copyEngineCount,
            sharedDecoderCount: info.decoderCount,
            sharedEncoderCount: info.encoderCount,
            sharedJpegCount: info.jpegCount,
            sharedOfaCount: info.ofaCount,
            gpuInstanceSliceCount: info.sliceCount,
            computeInstanceSliceCount: info.sliceCount,
            memorySizeMB: info.memorySizeMB,
        })
    }
}
