//! MIG mode, GPU instances and compute instances. A GPU instance has at most one compute instance.

use gpu_sim::{
    Gpu, Machine,
    mig::{Instance, Media, Profile},
    shared_state::SharedGpuState,
};
use nvml_wrapper_sys::bindings::{
    nvmlComputeInstanceProfileInfo_t, nvmlGpuInstancePlacement_t, nvmlGpuInstanceProfileInfo_t,
};

use crate::session::*;

const PROFILE_COUNT: u32 = 18;
const COMPUTE_PROFILE_COUNT: u32 = 9;
const RESET_REQUIRED: u32 = 16;

/// `nvmlGpuInstanceInfo_t`.
#[repr(C)]
struct GpuInstanceInfo(Handle, [u32; 4]);
/// `nvmlComputeInstanceInfo_t`.
#[repr(C)]
struct ComputeInstanceInfo([Handle; 2], [u32; 4]);

impl CallContext {
    fn get_mig_capable_gpu(&self, device: Handle) -> NvmlResult<Gpu> {
        Some(self.get_gpu(device)?)
            .filter(|gpu| gpu.model().has_mig())
            .ok_or(NOT_SUPPORTED)
    }

    /// The kernel module does not let a vGPU guest change the MIG mode or the GPU instances.
    fn require_bare_metal(&self, device: Handle) -> NvmlResult {
        if self.get_gpu(device)?.is_vgpu {
            Err(NOT_SUPPORTED)
        } else {
            Ok(())
        }
    }

    pub fn get_mig_enabled_gpu(&self, device: Handle) -> NvmlResult<Gpu> {
        Some(self.get_gpu(device)?)
            .filter(|gpu| gpu.mig_enabled)
            .ok_or(NOT_SUPPORTED)
    }

    /// `None` for the handle of a whole GPU.
    pub fn get_mig_instance(&self, handle: Handle) -> NvmlResult<Option<MigInstance>> {
        let gpu = self.get_gpu(handle)?;
        let find = |start| {
            let instance = gpu
                .instances
                .iter()
                .find(|instance| instance.start == start)?;
            Some(MigInstance {
                instance: instance.clone(),
                profile: gpu.profile(instance.profile)?,
            })
        };
        handle
            .instance_start()
            .map(|start| find(start).ok_or(INVALID_ARGUMENT))
            .transpose()
    }

    fn require_mig_instance(&self, handle: Handle) -> NvmlResult<MigInstance> {
        self.get_mig_instance(handle)?.ok_or(INVALID_ARGUMENT)
    }

    pub fn get_profile_info(
        &self,
        device: Handle,
        index: u32,
    ) -> NvmlResult<nvmlGpuInstanceProfileInfo_t> {
        let profiles = self.get_mig_capable_gpu(device)?.model().list_profiles();
        let error_code = if index < PROFILE_COUNT {
            NOT_SUPPORTED
        } else {
            INVALID_ARGUMENT
        };
        let profile = profiles
            .iter()
            .find(|profile| profile.index == index)
            .ok_or(error_code)?;
        let gpu_slices = profiles
            .iter()
            .map(|profile| profile.compute_slices)
            .max()
            .unwrap_or_default();
        let decoders = match profile.media {
            Media::None => 0,
            Media::All => gpu_slices,
            Media::Proportional | Media::Extended => profile.compute_slices,
        };
        let is_whole = profile.compute_slices == gpu_slices;
        let optical_flow =
            u32::from(is_whole || matches!(profile.media, Media::Extended | Media::All));
        // Of these GPUs, only the RTX PRO 6000 has encoders. It has as many encoders and JPEG
        // engines as decoders.
        let has_encoders = self.get_gpu(device)?.model == "rtx-pro";
        Ok(nvmlGpuInstanceProfileInfo_t {
            id: profile.id,
            isP2pSupported: 0,
            sliceCount: profile.compute_slices,
            instanceCount: profile.most,
            multiprocessorCount: profile.multiprocessors,
            copyEngineCount: profile.compute_slices,
            decoderCount: decoders,
            encoderCount: if has_encoders { decoders } else { 0 },
            jpegCount: if has_encoders { decoders } else { optical_flow },
            ofaCount: optical_flow,
            memorySizeMB: profile.mib,
        })
    }
}

/// Fails with `NO_PERMISSION` unless the caller may write `machine.json`, as root may.
pub(crate) fn update_gpu<T>(
    handle: Handle,
    modify: impl FnOnce(&mut Gpu) -> NvmlResult<T>,
) -> NvmlResult<T> {
    let mut result = Err(NO_PERMISSION);
    let write_result = Machine::update(|machine| {
        result = modify(&mut machine.gpus[handle.gpu_index()]);
        std::io::Result::Ok(())
    });
    write_result.map_err(|_| NO_PERMISSION).and(result)
}

fn update_instance(handle: Handle, modify: impl FnOnce(&mut Instance) -> NvmlResult) -> NvmlResult {
    update_gpu(handle, |gpu| {
        modify(
            gpu.instances
                .iter_mut()
                .find(|instance| Some(instance.start) == handle.instance_start())
                .ok_or(INVALID_ARGUMENT)?,
        )
    })
}

fn is_in_use(state_index: usize) -> bool {
    SharedGpuState::open(&gpu_sim::get_state_directory(), state_index)
        .is_ok_and(|shared_state| !shared_state.list_processes().is_empty())
}

/// Returns the index, which is also the ID, of the compute profile that fills a GPU instance of
/// `profile`.
fn get_compute_profile_id(profile: &Profile) -> u32 {
    profile.compute_slices.min(5) - 1
}

crate::exports! {
    fn nvmlDeviceGetMigMode(call, device: Handle, current: Output<u32>, pending: Output<u32>) {
        let gpu = call.get_mig_capable_gpu(device)?;
        current.set(gpu.mig_enabled.into()).and(pending.set(gpu.mig_pending.into()))
    }

    fn nvmlDeviceSetMigMode(call, device: Handle, mode: u32, activation: Output<u32>) {
        call.get_mig_capable_gpu(device)?;
        call.require_bare_metal(device)?;
        activation.set(update_gpu(device, |gpu| {
            gpu.mig_pending = mode == 1;
            Ok(match () {
                () if gpu.mig_enabled == gpu.mig_pending => 0,
                () if !gpu.instances.is_empty()
                    || !OPEN_HANDLES.lock().unwrap()[&device.gpu_index()].is_only_handle() =>
                {
                    IN_USE
                }
                () if gpu.model().needs_reset_for_mig_mode() => RESET_REQUIRED,
                () => {
                    gpu.mig_enabled = gpu.mig_pending;
                    0
                }
            })
        })?)
    }

    fn nvmlDeviceGetGpuInstanceProfileInfo(
        call, device: Handle, index: u32, info: Output<nvmlGpuInstanceProfileInfo_t>
    ) {
        info.set(call.get_profile_info(device, index)?)
    }

    fn nvmlDeviceGetGpuInstancePossiblePlacements_v2(
        call, device: Handle, id: u32, list: Output<nvmlGpuInstancePlacement_t>, count: Output<u32>
    ) {
        call.require_bare_metal(device)?;
        let Profile {
            starts,
            slots: size,
            ..
        } = call
            .get_mig_capable_gpu(device)?
            .profile(id)
            .ok_or(INVALID_ARGUMENT)?;
        // `count` is only an output, and a null `list` queries only the count.
        count.set(starts.len() as u32)?;
        if list.is_null() {
            Ok(())
        } else {
            list.set_all(
                starts
                    .into_iter()
                    .map(|start| nvmlGpuInstancePlacement_t { start, size }),
            )
        }
    }

    fn nvmlDeviceGetGpuInstances(
        call, device: Handle, id: u32, list: Output<Handle>, count: Output<u32>
    ) {
        let instances = call
            .get_mig_enabled_gpu(device)?
            .instances
            .into_iter()
            .filter(|instance| instance.profile == id);
        let handles =
            Vec::from_iter(instances.map(|instance| device.with_instance(instance.start)));
        count.set(handles.len() as u32).and(list.set_all(handles))
    }

    fn nvmlGpuInstanceGetInfo(call, handle: Handle, info: Output<GpuInstanceInfo>) {
        let MigInstance { instance, profile } = call.require_mig_instance(handle)?;
        info.set(GpuInstanceInfo(
            Handle::from_gpu_index(handle.gpu_index()),
            [instance.id(), profile.id, instance.start, profile.slots],
        ))
    }

    fn nvmlDeviceCreateGpuInstanceWithPlacement(
        call, device: Handle, id: u32, placement: Option<&nvmlGpuInstancePlacement_t>,
        created: Output<Handle>
    ) {
        call.require_bare_metal(device)?;
        let (profile, placement) = call
            .get_mig_enabled_gpu(device)?
            .profile(id)
            .zip(placement)
            .ok_or(INVALID_ARGUMENT)?;
        if placement.size != profile.slots || !profile.starts.contains(&placement.start) {
            return Err(INVALID_ARGUMENT);
        }
        update_gpu(device, |gpu| {
            gpu.can_place(&profile, placement.start)
                .ok_or(INSUFFICIENT_RESOURCES)?;
            let instance = gpu.instances.push_mut(Instance {
                profile: id,
                start: placement.start,
                uuid: None,
            });
            SharedGpuState::reset(
                &gpu_sim::get_state_directory(),
                instance.get_state_index(device.gpu_index()),
            )
            .map_err(|_| UNKNOWN)
        })?;
        created.set(device.with_instance(placement.start))
    }

    fn nvmlGpuInstanceDestroy(call, handle: Handle) {
        call.require_bare_metal(handle)?;
        call.require_mig_instance(handle)?.instance.uuid.map_or(Ok(()), |_| Err(IN_USE))?;
        update_gpu(handle, |gpu| {
            gpu.instances.retain(|instance| Some(instance.start) != handle.instance_start());
            Ok(())
        })
    }

    fn nvmlGpuInstanceGetComputeInstanceProfileInfo(
        call, handle: Handle, index: u32, _engines: u32,
        info: Output<nvmlComputeInstanceProfileInfo_t>
    ) {
        let MigInstance { profile, .. } = call.require_mig_instance(handle)?;
        if index != get_compute_profile_id(&profile) {
            return Err(if index < COMPUTE_PROFILE_COUNT {
                NOT_SUPPORTED
            } else {
                INVALID_ARGUMENT
            });
        }
        info.set(nvmlComputeInstanceProfileInfo_t {
            id: index,
            sliceCount: profile.compute_slices,
            instanceCount: 1,
            multiprocessorCount: profile.multiprocessors,
            sharedCopyEngineCount: profile.compute_slices,
            sharedDecoderCount: 0,
            sharedEncoderCount: 0,
            sharedJpegCount: 0,
            sharedOfaCount: 0,
        })
    }

    fn nvmlGpuInstanceCreateComputeInstance(
        call, handle: Handle, id: u32, created: Output<Handle>
    ) {
        (get_compute_profile_id(&call.require_mig_instance(handle)?.profile) == id)
            .ok_or(INVALID_ARGUMENT)?;
        update_instance(handle, |instance| {
            instance
                .uuid
                .as_ref()
                .map_or(Ok(()), |_| Err(INSUFFICIENT_RESOURCES))?;
            instance.uuid = Some(Machine::generate_uuid("MIG"));
            created.set(handle)
        })
    }

    fn nvmlGpuInstanceGetComputeInstances(
        call, handle: Handle, id: u32, list: Output<Handle>, count: Output<u32>
    ) {
        let MigInstance { instance, profile } = call.require_mig_instance(handle)?;
        let found = instance
            .uuid
            .filter(|_| id == get_compute_profile_id(&profile))
            .map(|_| handle);
        count.set(found.is_some().into()).and(list.set_all(found))
    }

    fn nvmlComputeInstanceGetInfo_v2(call, handle: Handle, info: Output<ComputeInstanceInfo>) {
        let MigInstance { profile, .. } = call.require_mig_instance(handle)?;
        info.set(ComputeInstanceInfo(
            [Handle::from_gpu_index(handle.gpu_index()), handle],
            [
                0,
                get_compute_profile_id(&profile),
                0,
                profile.compute_slices,
            ],
        ))
    }

    fn nvmlComputeInstanceDestroy(_, handle: Handle) {
        update_instance(handle, |instance| {
            if is_in_use(instance.get_state_index(handle.gpu_index())) {
                Err(IN_USE)
            } else {
                instance.uuid.take().map(drop).ok_or(INVALID_ARGUMENT)
            }
        })
    }

    fn nvmlDeviceIsMigDeviceHandle(call, device: Handle, is_partition: Output<u32>) {
        is_partition.set(call.get_mig_instance(device)?.is_some().into())
    }

    fn nvmlDeviceGetMaxMigDeviceCount(call, device: Handle, count: Output<u32>) {
        count.set(
            call.get_gpu(device)?
                .model()
                .list_profiles()
                .first()
                .map_or(0, |smallest| smallest.most),
        )
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(
        call, device: Handle, index: u32, partition: Output<Handle>
    ) {
        let usable = call
            .machine
            .list_usable_instances(&call.get_mig_capable_gpu(device)?);
        partition.set(device.with_instance(usable.get(index as usize).ok_or(NOT_FOUND)?.start))
    }

    fn nvmlDeviceGetGpuInstanceId(call, partition: Handle, id: Output<u32>) {
        id.set(call.require_mig_instance(partition)?.instance.id())
    }
}
