//! NVML's MIG calls, which nvml-wrapper lacks.

use std::{collections::BTreeMap, ffi::CStr, mem::zeroed, ptr::null_mut};

use anyhow::{Context, bail, ensure};
use kerf_api::{Bytes, Instance, Mig, Placement, Profile};
use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::*;

use super::{CallTracer, profile_name::derive_name};
use crate::protocol::{GpuOperation, InstanceIds};

/// Exceeds the number of profiles, placements or instances of any GPU.
const MAX_LIST_LENGTH: usize = 64;
const MIN_MAJOR_CAPABILITY_WITHOUT_RESET: i32 = 9;
const READ_ONLY_MESSAGE: &str =
    "it is a vGPU, whose MIG mode and instances only the hypervisor can change";

/// Reads and changes the MIG state of one GPU.
pub struct MigController<'a> {
    pub tracer: &'a CallTracer<'a>,
    pub device: &'a Device<'a>,
    /// In a vGPU guest, the hypervisor owns the mode and the instances.
    pub is_read_only: bool,
}

macro_rules! raw {
    ($mig_controller:expr, $name:ident($($argument:expr),*)) => {
        // SAFETY: the handles come from this NVML session, and the pointers refer to locals with
        // the types and lengths that nvml.h specifies.
        nvml_sym($mig_controller.device.nvml().lib().$name.as_ref()).and_then(|call| nvml_try(unsafe { call($($argument),*) }))
    };
}

macro_rules! call {
    ($mig_controller:expr, $name:ident $arguments:tt) => {
        $mig_controller.tracer.call(stringify!($name), || raw!($mig_controller, $name $arguments))
    };
}

/// The status of a profile index. Profiles are enumerated by incrementing the index.
#[derive(PartialEq)]
enum ProfileStatus {
    Supported,
    Unsupported,
    OutOfRange,
}

macro_rules! query_profile {
    ($manager:expr, $name:ident $arguments:tt) => {
        $manager.tracer.call_optional(stringify!($name), || match raw!($manager, $name $arguments) {
            Err(NvmlError::InvalidArg) => Ok(ProfileStatus::OutOfRange),
            other => other.map(|()| ProfileStatus::Supported),
        })?.unwrap_or(ProfileStatus::Unsupported)
    };
}

pub struct MigState {
    pub mig: Mig,
    /// By first memory slice.
    pub instance_ids: BTreeMap<u32, InstanceIds>,
}

struct GpuInstance {
    handle: nvmlGpuInstance_t,
    info: nvmlGpuInstanceInfo_t,
}

struct ComputeInstance {
    handle: nvmlComputeInstance_t,
    id: u32,
}

fn create_zeroed<T>() -> T {
    // SAFETY: it is used only for NVML's structs of numbers and raw pointers.
    unsafe { zeroed() }
}

impl MigController<'_> {
    fn handle(&self) -> nvmlDevice_t {
        // SAFETY: the handle is used only while `device` is borrowed.
        unsafe { self.device.handle() }
    }

    /// `None` for a GPU that cannot be partitioned, which then gets no other MIG call.
    pub fn read_state(
        &self,
        major_capability: i32,
        gpu_memory: Bytes,
    ) -> anyhow::Result<Option<MigState>> {
        let Some(enabled) = self.is_enabled()? else {
            return Ok(None);
        };
        if self.is_read_only && !enabled {
            return Ok(None);
        }
        let profiles = self.read_profiles(enabled, gpu_memory)?;
        let mut instances = Vec::new();
        let mut ids = BTreeMap::new();
        let uuids = if enabled {
            self.read_mig_uuids()?
        } else {
            BTreeMap::new()
        };
        for profile in profiles.iter().filter(|_| enabled) {
            for GpuInstance { handle, info } in self.list_gpu_instances(profile.id)? {
                let placement = Placement {
                    profile: profile.id,
                    start: info.placement.start,
                };
                let compute = self
                    .list_compute_instances(handle)?
                    .into_iter()
                    .map(|compute| compute.id)
                    .collect();
                instances.push(Instance {
                    placement,
                    uuid: uuids.get(&info.id).cloned(),
                });
                ids.insert(
                    placement.start,
                    InstanceIds {
                        placement,
                        id: info.id,
                        compute,
                    },
                );
            }
        }
        Ok(Some(MigState {
            mig: Mig {
                enabled,
                needs_reset: major_capability < MIN_MAJOR_CAPABILITY_WITHOUT_RESET,
                is_read_only: self.is_read_only,
                profiles: profiles.into(),
                instances,
            },
            instance_ids: ids,
        }))
    }

    /// Every operation is idempotent, and completes an interrupted earlier attempt.
    pub fn apply_operation(&self, operation: GpuOperation) -> anyhow::Result<()> {
        match operation {
            GpuOperation::SetMigMode { mig, before_reset } => self.set_mode(mig, before_reset),
            GpuOperation::CreatePartition(placement) => self.create_partition(placement),
            GpuOperation::DestroyPartition(placement) => self.destroy_partition(placement),
            GpuOperation::SetPersistenceMode(is_on) => {
                call!(
                    self,
                    nvmlDeviceSetPersistenceMode(self.handle(), is_on.into())
                )
            }
        }
    }

    fn is_enabled(&self) -> anyhow::Result<Option<bool>> {
        Ok(self
            .tracer
            .call_optional("nvmlDeviceGetMigMode", || self.device.mig_mode())?
            .map(|mode| mode.current != 0))
    }

    fn set_mode(&self, mig: bool, before_reset: bool) -> anyhow::Result<()> {
        if self.is_read_only {
            ensure!(
                self.is_enabled()?.unwrap_or_default() == mig,
                READ_ONLY_MESSAGE
            );
            return Ok(());
        }
        let set = |mig| {
            self.tracer
                .call("nvmlDeviceSetMigMode", || self.device.set_mig_mode(mig))
        };
        let activation = set(mig)?;
        if before_reset || self.is_enabled()? == Some(mig) {
            return Ok(());
        }
        // Revert the pending mode, which would otherwise take effect at an unrelated reset.
        set(!mig)?;
        let process_count = self
            .tracer
            .call("nvmlDeviceGetComputeRunningProcesses", || {
                self.device.running_compute_processes_count()
            });
        match nvml_try(activation) {
            Err(NvmlError::InUse) => bail!(
                "it is in use outside Kerf's claims, by {} compute processes or by a monitor",
                process_count.unwrap_or(0)
            ),
            other => other.context("the mode did not change"),
        }
    }

    fn create_partition(&self, placement: Placement) -> anyhow::Result<()> {
        let mut instance = self.find_gpu_instance(placement)?.unwrap_or(null_mut());
        if instance.is_null() {
            ensure!(!self.is_read_only, READ_ONLY_MESSAGE);
            let candidate = self
                .list_placements(placement.profile)?
                .into_iter()
                .find(|candidate| candidate.start == placement.start);
            let candidate = candidate.context("the GPU has no such placement")?;
            call!(
                self,
                nvmlDeviceCreateGpuInstanceWithPlacement(
                    self.handle(),
                    placement.profile,
                    &candidate,
                    &mut instance
                )
            )?;
        }
        if !self.is_read_only && self.list_compute_instances(instance)?.is_empty() {
            let profiles = self.list_compute_profiles(instance)?.into_iter().rev();
            let largest = profiles
                .max_by_key(|profile| profile.multiprocessorCount)
                .context("the instance has no compute profile")?;
            call!(
                self,
                nvmlGpuInstanceCreateComputeInstance(instance, largest.id, &mut null_mut())
            )?;
        }
        Ok(())
    }

    fn destroy_partition(&self, placement: Placement) -> anyhow::Result<()> {
        let found = if self.is_enabled()? == Some(true) {
            self.find_gpu_instance(placement)?
        } else {
            None
        };
        let Some(instance) = found else { return Ok(()) };
        ensure!(!self.is_read_only, READ_ONLY_MESSAGE);
        for compute in self.list_compute_instances(instance)? {
            call!(self, nvmlComputeInstanceDestroy(compute.handle))?;
        }
        call!(self, nvmlGpuInstanceDestroy(instance))
    }

    /// A profile without a usable placement or a name is skipped.
    fn read_profiles(&self, is_enabled: bool, gpu_memory: Bytes) -> anyhow::Result<Vec<Profile>> {
        let mut profiles = Vec::new();
        for index in 0..MAX_LIST_LENGTH as u32 {
            let mut info: nvmlGpuInstanceProfileInfo_t = create_zeroed();
            match query_profile!(
                self,
                nvmlDeviceGetGpuInstanceProfileInfo(self.handle(), index, &mut info)
            ) {
                ProfileStatus::OutOfRange => break,
                ProfileStatus::Unsupported => continue,
                ProfileStatus::Supported => {}
            }
            let placements = self.find_usable_placements(info.id, is_enabled)?;
            let Some(slots) = placements.first().map(|placement| placement.size) else {
                continue;
            };
            let Some(name) = self
                .read_name(index)
                .or_else(|| derive_name(index, &info, gpu_memory))
            else {
                continue;
            };
            let engines = [
                ("copyEngines", info.copyEngineCount),
                ("decoders", info.decoderCount),
                ("encoders", info.encoderCount),
                ("jpegEngines", info.jpegCount),
                ("ofaEngines", info.ofaCount),
            ];
            profiles.push(Profile {
                id: info.id,
                name,
                memory: Bytes::from_mib(info.memorySizeMB),
                multiprocessors: info.multiprocessorCount,
                engines: engines.map(|(name, count)| (name.into(), count)).into(),
                memory_slice_count: slots,
                starts: placements.iter().map(|candidate| candidate.start).collect(),
                max_instances: info.instanceCount,
            });
        }
        Ok(profiles)
    }

    /// nvml.h documents that this call, unlike the unversioned one, is not supported with MIG off.
    fn read_name(&self, index: u32) -> Option<String> {
        let version = size_of::<nvmlGpuInstanceProfileInfo_v2_t>() as u32 | 2 << 24;
        let mut info = nvmlGpuInstanceProfileInfo_v2_t {
            version,
            ..create_zeroed()
        };
        call!(
            self,
            nvmlDeviceGetGpuInstanceProfileInfoV(self.handle(), index, &mut info)
        )
        .ok()?;
        let bytes = info.name.map(|byte| byte.to_ne_bytes()[0]);
        let name = CStr::from_bytes_until_nul(&bytes)
            .ok()?
            .to_str()
            .ok()?
            .trim_start_matches("MIG ");
        (!name.is_empty()).then(|| name.into())
    }

    /// Falls back to the placements of existing instances if none of `profile` can be created.
    fn find_usable_placements(
        &self,
        profile: u32,
        is_enabled: bool,
    ) -> anyhow::Result<Vec<nvmlGpuInstancePlacement_t>> {
        let possible = if self.is_read_only {
            Vec::new()
        } else {
            self.list_placements(profile).unwrap_or_default()
        };
        if !possible.is_empty() || !is_enabled {
            return Ok(possible);
        }
        Ok(self
            .list_gpu_instances(profile)?
            .into_iter()
            .map(|instance| instance.info.placement)
            .collect())
    }

    fn list_placements(&self, profile: u32) -> anyhow::Result<Vec<nvmlGpuInstancePlacement_t>> {
        read_list(|list, count| {
            call!(
                self,
                nvmlDeviceGetGpuInstancePossiblePlacements_v2(self.handle(), profile, list, count)
            )
        })
    }

    /// Unlike the list of MIG devices, this has the instances that lack a compute instance.
    fn list_gpu_instances(&self, profile: u32) -> anyhow::Result<Vec<GpuInstance>> {
        let describe = |instance| {
            let mut info = create_zeroed();
            call!(self, nvmlGpuInstanceGetInfo(instance, &mut info)).map(|()| GpuInstance {
                handle: instance,
                info,
            })
        };
        read_list(|list, count| {
            // A profile that NVML lists but does not support has no instances.
            if query_profile!(
                self,
                nvmlDeviceGetGpuInstances(self.handle(), profile, list, count)
            ) != ProfileStatus::Supported
            {
                *count = 0;
            }
            Ok(())
        })?
        .into_iter()
        .map(describe)
        .collect()
    }

    fn find_gpu_instance(
        &self,
        Placement { profile, start }: Placement,
    ) -> anyhow::Result<Option<nvmlGpuInstance_t>> {
        Ok(self
            .list_gpu_instances(profile)?
            .into_iter()
            .find(|instance| instance.info.placement.start == start)
            .map(|instance| instance.handle))
    }

    fn list_compute_profiles(
        &self,
        instance: nvmlGpuInstance_t,
    ) -> anyhow::Result<Vec<nvmlComputeInstanceProfileInfo_t>> {
        const SHARED_ENGINES: u32 = 0;
        let mut profiles = Vec::new();
        for index in 0..16 {
            let mut info = create_zeroed();
            match query_profile!(
                self,
                nvmlGpuInstanceGetComputeInstanceProfileInfo(
                    instance,
                    index,
                    SHARED_ENGINES,
                    &mut info
                )
            ) {
                ProfileStatus::OutOfRange => break,
                ProfileStatus::Unsupported => {}
                ProfileStatus::Supported => profiles.push(info),
            }
        }
        Ok(profiles)
    }

    fn list_compute_instances(
        &self,
        instance: nvmlGpuInstance_t,
    ) -> anyhow::Result<Vec<ComputeInstance>> {
        let mut found = Vec::new();
        for profile in self.list_compute_profiles(instance)? {
            for compute in read_list(|list, count| {
                call!(
                    self,
                    nvmlGpuInstanceGetComputeInstances(instance, profile.id, list, count)
                )
            })? {
                let mut info: nvmlComputeInstanceInfo_t = create_zeroed();
                call!(self, nvmlComputeInstanceGetInfo_v2(compute, &mut info))?;
                found.push(ComputeInstance {
                    handle: compute,
                    id: info.id,
                });
            }
        }
        Ok(found)
    }

    /// Returns the UUIDs of the MIG devices, by GPU instance ID.
    fn read_mig_uuids(&self) -> anyhow::Result<BTreeMap<u32, String>> {
        let mut uuids = BTreeMap::new();
        for index in (0..self.tracer.call("nvmlDeviceGetMaxMigDeviceCount", || {
            self.device.mig_device_count()
        })?)
            .rev()
        {
            let device = self
                .tracer
                .call("nvmlDeviceGetMigDeviceHandleByIndex", || {
                    match self.device.mig_device_by_index(index) {
                        Err(NvmlError::NotFound) => Ok(None),
                        other => other.map(Some),
                    }
                })?;
            if let Some(device) = &device {
                let partition = MigController { device, ..*self };
                let mut id = 0;
                call!(
                    self,
                    nvmlDeviceGetGpuInstanceId(partition.handle(), &mut id)
                )?;
                uuids.insert(id, self.tracer.call("nvmlDeviceGetUUID", || device.uuid())?);
            }
        }
        Ok(uuids)
    }

    /// Returns the PCI addresses of the GPUs or switches at the remote ends of the NVLinks. For a
    /// link without a peer, the call fails or returns no address.
    pub fn list_nvlink_peers(&self) -> Vec<String> {
        const MAX_LINK_COUNT: u32 = 36;
        let remote = |link| {
            let mut pci: nvmlPciInfo_t = create_zeroed();
            call!(
                self,
                nvmlDeviceGetNvLinkRemotePciInfo_v2(self.handle(), link, &mut pci)
            )
            .ok()?;
            (pci.busId[0] != 0)
                .then(|| format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device))
        };
        (0..MAX_LINK_COUNT).filter_map(remote).collect()
    }
}

fn read_list<T: Clone>(
    fill: impl FnOnce(*mut T, &mut u32) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<T>> {
    let mut list = vec![create_zeroed(); MAX_LIST_LENGTH];
    let mut count = MAX_LIST_LENGTH as u32;
    fill(list.as_mut_ptr(), &mut count)?;
    list.truncate(count as usize);
    Ok(list)
}
