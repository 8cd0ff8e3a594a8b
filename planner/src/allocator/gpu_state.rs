//! The allocations on one GPU, and the devices that still fit.

use std::{cell::OnceCell, hash::BuildHasher};

use k8s_openapi::api::resource::v1::Device;
use kerf_api::{
    Bytes, Gpu, GpuDevice, GpuIndex, Percent, Placement, Profile, SliceMask,
    crd::{Mode, Plan, Rules},
    health::Health,
    resource_slice::{self, Features, MAX_FIXED_SHARES},
};

use super::hasher::HASHER;
use crate::cache::{AllocatedDevice, GpuAmount};

/// A device that is allocated, or nominated for a pending pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceAllocation {
    pub gpu_device: GpuDevice,
    /// `None` for a device that is allocated exclusively.
    pub amount: Option<GpuAmount>,
}

impl DeviceAllocation {
    pub fn mode(self) -> Mode {
        if self.gpu_device.placement().is_some() {
            Mode::Mig
        } else {
            Mode::Compute
        }
    }
}

#[derive(Default)]
pub struct FreeCapacity {
    /// The total memory that new claims could still allocate.
    pub memory: Bytes,
    pub is_whole: bool,
    /// The largest share that fits.
    pub share: Option<GpuAmount>,
    /// The MIG profiles of which at least one more instance fits.
    pub profiles: Vec<String>,
}

#[derive(Clone)]
pub struct GpuState {
    pub index: GpuIndex,
    pub gpu: Gpu,
    pub features: Features,
    /// The current plan in the GpuNode's spec.
    pub plan: Plan,
    pub rules: Rules,
    pub allocations: Vec<DeviceAllocation>,
    pub health: Health,
    /// Whether a MIG mode change failed recently.
    pub has_reconfiguration_error: bool,
    /// Whether new allocations are blocked so that a changed policy can be applied.
    pub is_draining: bool,
    /// Whether only allocated or nominated partitions may be published.
    pub is_publishing_restricted: bool,
    fingerprints: OnceCell<[u64; 2]>,
}

// Weights of `compute_cost`, in increasing order of significance.
const UNPUBLISH_COST: u64 = 1 << 20;
const IDLE_GPU_COST: u64 = 2 << 20;
const MODE_SWITCH_COST: u64 = 4 << 20;
const RECONFIGURATION_ERROR_COST: u64 = 8 << 20;
const PROFILE_SIZE_COST: u64 = 16 << 20;

impl GpuState {
    pub fn new(index: GpuIndex, gpu: Gpu, plan: Plan, features: Features) -> Self {
        let rules = plan.rules.clone();
        let fingerprints = OnceCell::new();
        Self {
            index,
            gpu,
            features,
            plan,
            rules,
            allocations: Vec::new(),
            health: Health::default(),
            has_reconfiguration_error: false,
            is_draining: false,
            is_publishing_restricted: false,
            fingerprints,
        }
    }

    /// Hashes every input of the GPU's devices. With `model_only`, omits the fields that differ
    /// between GPUs of one model.
    pub fn fingerprint(&self, model_only: bool) -> u64 {
        self.fingerprints.get_or_init(|| {
            let Gpu {
                uuid,
                pci,
                link_group,
                minor: _,
                product_name,
                brand,
                architecture,
                addressing_mode,
                compute_capability,
                memory,
                has_unified_memory,
                driver,
                mig,
            } = &self.gpu;
            let model = (
                product_name,
                brand,
                architecture,
                addressing_mode,
                compute_capability,
                memory,
                driver,
                mig,
            );
            let model_hash = HASHER.hash_one((
                model,
                has_unified_memory,
                serde_json::to_vec(&self.rules).ok(),
                self.features,
            ));
            [
                HASHER.hash_one((model_hash, self.index, uuid, pci, link_group)),
                model_hash,
            ]
        })[usize::from(model_only)]
    }

    pub fn build_device(&self, gpu_device: GpuDevice) -> Option<Device> {
        resource_slice::build_device(
            self.index,
            &self.gpu,
            gpu_device,
            &self.rules,
            self.features,
        )
    }

    pub fn build_allocation(
        &self,
        AllocatedDevice {
            gpu_device,
            consumed,
            ..
        }: &AllocatedDevice,
    ) -> DeviceAllocation {
        // A claim for all memory remains one if a later discovery reports less memory.
        let capped = consumed.map(|amount| GpuAmount {
            memory: amount
                .memory
                .min(self.rules.get_shareable_memory(&self.gpu)),
            ..amount
        });
        capped.map_or_else(
            || self.build_fixed_allocation(*gpu_device),
            |amount| DeviceAllocation {
                gpu_device: *gpu_device,
                amount: Some(amount),
            },
        )
    }

    /// Applies `rules` if the GPU is idle. With pods pending, the scheduler would never leave it
    /// idle, so the GPU is drained if it is allocated whole, or if `rules` disallow its current
    /// mode.
    pub fn apply_policy(&mut self, rules: Rules) {
        let Some(existing) = self.allocations.first() else {
            self.rules = rules;
            return;
        };
        let is_allocated_whole = existing.gpu_device == GpuDevice::Whole
            && existing
                .amount
                .is_none_or(|amount| amount.memory == self.rules.get_shareable_memory(&self.gpu));
        self.is_draining =
            rules != self.rules && (is_allocated_whole || !rules.allows(existing.mode()));
    }

    pub fn build_fixed_allocation(&self, gpu_device: GpuDevice) -> DeviceAllocation {
        let amount = if let GpuDevice::Share(size, _) = gpu_device {
            Some(GpuAmount {
                memory: size.get_memory(self.rules.get_shareable_memory(&self.gpu)),
                cores: size.cores(),
            })
        } else {
            None
        };
        DeviceAllocation { gpu_device, amount }
    }

    pub fn allows(&self, mode: Mode) -> bool {
        self.rules.allows(mode) && self.find_unsupported_reason(mode).is_none()
    }

    /// Returns why the GPU cannot be used in `mode`, even if its rules allow that mode.
    pub fn find_unsupported_reason(&self, mode: Mode) -> Option<&'static str> {
        let mig = self.gpu.mig.as_ref();
        let needs_mode_switch = self.gpu.is_in_mig_mode() != (mode == Mode::Mig);
        let layout = (mode == Mode::Mig).then(|| self.find_fixed_layout());
        Some(match mode {
            Mode::Mig if mig.is_none_or(|mig| mig.profiles.is_empty()) => "it has no MIG",
            Mode::Mig if let Some(Err(reason)) = layout => reason,
            Mode::Compute if self.rules.get_shareable_memory(&self.gpu) < Bytes::MIN_SHARE => {
                "reservedMemory leaves too little allocatable memory"
            }
            _ if needs_mode_switch && mig.is_some_and(|mig| mig.is_read_only) => {
                "it is a vGPU, whose mode is fixed"
            }
            _ if needs_mode_switch && mig.is_some_and(|mig| !mig.instances.is_empty()) => {
                "it has MIG instances that Kerf did not make"
            }
            _ if needs_mode_switch && self.needs_disallowed_reset() => {
                "changing its mode needs allowReset"
            }
            _ => return None,
        })
    }

    pub fn needs_disallowed_reset(&self) -> bool {
        self.gpu.mig.as_ref().is_some_and(|mig| mig.needs_reset)
            && self.rules.allow_reset != Some(true)
    }

    /// Returns the placements for the policy's `migLayout`, if it has one. An error says why the
    /// layout is impossible.
    pub fn find_fixed_layout(&self) -> Result<Option<Vec<Placement>>, &'static str> {
        let Some((names, mig)) = self.rules.mig_layout.as_ref().zip(self.gpu.mig.as_ref()) else {
            return Ok(None);
        };
        let profiles = names
            .iter()
            .map(|name| mig.profiles.iter().find(|profile| profile.name == *name));
        let mut missing = profiles
            .collect::<Option<Vec<_>>>()
            .ok_or("it lacks a profile of the migLayout")?;
        let mut layout = Vec::new();
        for placement in mig.instances.iter().map(|instance| instance.placement) {
            if let Some(index) = missing
                .iter()
                .position(|profile| profile.id == placement.profile)
            {
                missing.remove(index);
                layout.push(placement);
            }
        }
        layout.extend(
            mig.find_layout(&missing, self.get_unmanaged_footprint())
                .ok_or("the migLayout does not fit on it")?,
        );
        Ok(Some(layout))
    }

    /// Lists every device that the GPU could publish, except fixed shares.
    pub fn list_possible_parts(&self) -> Vec<GpuDevice> {
        let features = Features {
            partitionable_devices: true,
            ..self.features
        };
        let mut parts = Vec::from_iter(self.allows(Mode::Compute).then_some(GpuDevice::Whole));
        if self.allows(Mode::Mig) {
            let list_all_partitions =
                || Plan::build_default(&self.gpu, true, Rules::default(), features).devices;
            parts.extend(
                self.find_fixed_layout()
                    .unwrap_or_default()
                    .map_or_else(list_all_partitions, |layout| {
                        layout.into_iter().map(GpuDevice::Partition).collect()
                    }),
            );
        }
        parts
    }

    fn get_unmanaged_footprint(&self) -> SliceMask {
        self.gpu.mig.as_ref().map_or_default(|mig| {
            mig.get_combined_slice_mask(mig.instances.iter().map(|instance| instance.placement))
        })
    }

    fn get_footprint(&self, allocations: &[DeviceAllocation]) -> SliceMask {
        self.gpu
            .mig
            .as_ref()
            .map(|mig| {
                mig.get_combined_slice_mask(
                    allocations
                        .iter()
                        .filter_map(|existing| existing.gpu_device.placement()),
                )
            })
            .unwrap_or_default()
    }

    pub fn is_blocked(&self, gpu_device: GpuDevice) -> bool {
        self.health.blocks_allocation(Some(&self.gpu), gpu_device)
    }

    pub fn fits(&self, new: DeviceAllocation) -> bool {
        !self.is_draining
            && !self.is_blocked(new.gpu_device)
            && self.fits_with(&self.allocations, new)
    }

    pub fn fits_with(&self, allocations: &[DeviceAllocation], new: DeviceAllocation) -> bool {
        let is_compatible =
            |existing: &DeviceAllocation| match (existing.gpu_device, new.gpu_device) {
                (GpuDevice::Whole, GpuDevice::Whole) => {
                    existing.amount.is_some() && new.amount.is_some()
                }
                (GpuDevice::Share(..), GpuDevice::Share(..))
                | (GpuDevice::Partition(_), GpuDevice::Partition(_)) => {
                    existing.gpu_device != new.gpu_device
                }
                _ => false,
            };
        allocations.iter().all(is_compatible)
            && match (new.gpu_device, new.amount) {
                (GpuDevice::Partition(_), _) => !self
                    .get_footprint(allocations)
                    .overlaps(self.get_footprint(&[new])),
                (_, None) => true,
                (_, Some(_)) if self.gpu.has_unified_memory => false,
                (gpu_device, Some(_)) => {
                    let max_sharers = if gpu_device == GpuDevice::Whole {
                        usize::MAX
                    } else {
                        MAX_FIXED_SHARES
                    };
                    let amounts = || {
                        allocations
                            .iter()
                            .chain([&new])
                            .filter_map(|existing| existing.amount)
                    };
                    allocations.len()
                        < max_sharers.min(
                            self.rules
                                .max_sharers
                                .map_or(max_sharers, |limit| limit as usize),
                        )
                        && amounts().map(|amount| amount.memory).sum::<Bytes>()
                            <= self.rules.get_shareable_memory(&self.gpu)
                        && amounts().map(|amount| amount.cores).sum::<Percent>()
                            <= self.rules.get_shareable_cores()
                }
            }
    }

    /// Whether enough memory slices are free for `placement`, regardless of whether they are
    /// contiguous.
    pub fn is_too_fragmented_for(&self, placement: Placement) -> bool {
        let Some(mig) = self.gpu.mig.as_ref().filter(|_| {
            self.allocations
                .iter()
                .all(|existing| existing.gpu_device.placement().is_some())
        }) else {
            return false;
        };
        let occupied = self
            .get_footprint(&self.allocations)
            .union(self.get_unmanaged_footprint());
        // An allocated partition whose profile NVML no longer lists counts as every memory slice.
        let free_slots = mig
            .get_combined_slice_mask(mig.list_placements())
            .count_memory_slices()
            .saturating_sub(occupied.count_memory_slices());
        free_slots >= mig.get_slice_mask(placement).count_memory_slices()
            && !mig
                .get_slice_mask(placement)
                .without_memory_slices()
                .overlaps(occupied)
    }

    pub fn is_published(&self, gpu_device: GpuDevice) -> bool {
        self.plan.devices.contains(&gpu_device)
            && self.plan.rules == self.rules
            && self.plan.mig == self.gpu.is_in_mig_mode()
    }

    /// Prefers the smallest profile, then the least reconfiguration, then the tightest fit. A
    /// published device costs 0.
    pub fn compute_cost(&self, new: DeviceAllocation) -> u64 {
        if self.is_published(new.gpu_device) {
            return 0;
        }
        let requests_mig = new.gpu_device.placement().is_some();
        let mut cost = 1;
        if self.allocations.is_empty() {
            cost += IDLE_GPU_COST
                + u64::from(self.plan.devices.contains(&GpuDevice::Whole)) * UNPUBLISH_COST;
            cost += u64::from(self.plan.mig != requests_mig) * MODE_SWITCH_COST;
        }
        cost +=
            u64::from(self.has_reconfiguration_error && self.gpu.is_in_mig_mode() != requests_mig)
                * RECONFIGURATION_ERROR_COST;
        match (new.gpu_device, &self.gpu.mig) {
            (GpuDevice::Partition(placement), Some(mig)) => {
                let size = mig
                    .find_profile(placement)
                    .map(|profile| profile.get_sort_key());
                let smaller_profile_count = mig
                    .profiles
                    .iter()
                    .filter(|profile| Some(profile.get_sort_key()) < size)
                    .count() as u64;
                let before = self
                    .get_footprint(&self.allocations)
                    .union(self.get_unmanaged_footprint());
                let after = mig.score_free_placements(before.union(mig.get_slice_mask(placement)));
                cost + smaller_profile_count * PROFILE_SIZE_COST
                    + u64::from(mig.score_free_placements(before) - after) * 256
                    + u64::from(after.min(255))
            }
            _ => {
                let allocated_memory: Bytes = self
                    .allocations
                    .iter()
                    .filter_map(|existing| Some(existing.amount?.memory))
                    .sum();
                cost + (self
                    .rules
                    .get_shareable_memory(&self.gpu)
                    .0
                    .saturating_sub(allocated_memory.0)
                    >> 24)
            }
        }
    }

    /// A whole GPU counts as 100 cores, and a partition in proportion to its multiprocessors.
    pub fn compute_size(&self, allocation: DeviceAllocation) -> GpuAmount {
        let total_memory = self.rules.get_shareable_memory(&self.gpu);
        match (allocation.gpu_device, &self.gpu.mig, allocation.amount) {
            (GpuDevice::Partition(placement), Some(mig), _) => {
                let max_multiprocessors = mig
                    .profiles
                    .iter()
                    .map(|profile| profile.multiprocessors)
                    .max()
                    .unwrap_or(1)
                    .max(1);
                let get_profile_size = |profile: &Profile| GpuAmount {
                    memory: profile.memory,
                    cores: Percent((100 * profile.multiprocessors / max_multiprocessors).into()),
                };
                mig.find_profile(placement).map_or_default(get_profile_size)
            }
            (_, _, Some(amount))
                if amount
                    != (GpuAmount {
                        memory: total_memory,
                        cores: Percent(0),
                    }) =>
            {
                amount
            }
            _ => GpuAmount {
                memory: total_memory,
                cores: Percent::ALL,
            },
        }
    }

    /// Converts `memory` to thousandths of the GPU's allocatable memory.
    pub fn to_gpu_permille(&self, memory: Bytes) -> u64 {
        1000 * memory.to_mib() / self.rules.get_shareable_memory(&self.gpu).to_mib().max(1)
    }

    pub fn sum_allocated(&self) -> GpuAmount {
        self.allocations
            .iter()
            .map(|existing| self.compute_size(*existing))
            .sum()
    }

    pub fn compute_free_capacity(&self) -> FreeCapacity {
        let total_memory = self.rules.get_shareable_memory(&self.gpu);
        let GpuAmount { memory, cores } = self.sum_allocated();
        let free = GpuAmount {
            memory: Bytes(total_memory.0.saturating_sub(memory.0)),
            cores: Percent(self.rules.get_shareable_cores().0.saturating_sub(cores.0)),
        };
        if self.gpu.has_unified_memory {
            let is_whole = self.allows(Mode::Compute)
                && self.fits(DeviceAllocation {
                    gpu_device: GpuDevice::Whole,
                    amount: None,
                });
            return FreeCapacity {
                memory: if is_whole { total_memory } else { Bytes(0) },
                is_whole,
                ..FreeCapacity::default()
            };
        }
        let next_share = match self.allocations.first().map(|existing| existing.gpu_device) {
            Some(GpuDevice::Share(size, _)) => GpuDevice::Share(size, u32::MAX),
            _ => GpuDevice::Whole,
        };
        let has_share = self.allows(Mode::Compute)
            && free.memory >= Bytes::MIN_SHARE
            && self.fits(DeviceAllocation {
                gpu_device: next_share,
                amount: Some(free),
            });
        let mut capacity = FreeCapacity {
            share: has_share.then_some(free),
            is_whole: has_share && self.allocations.is_empty(),
            ..FreeCapacity::default()
        };
        let Some(mig) = self.gpu.mig.as_ref().filter(|_| {
            self.allocations
                .iter()
                .all(|existing| existing.gpu_device.placement().is_some())
        }) else {
            return FreeCapacity {
                memory: capacity.share.unwrap_or_default().memory,
                ..capacity
            };
        };
        let fitting = self
            .list_possible_parts()
            .into_iter()
            .filter(|gpu_device| self.fits(self.build_fixed_allocation(*gpu_device)))
            .filter_map(GpuDevice::placement);
        let mut reachable = SliceMask(0);
        for (placement, profile) in
            fitting.filter_map(|placement| Some((placement, mig.find_profile(placement)?)))
        {
            reachable = reachable.union(mig.get_slice_mask(placement));
            if !capacity.profiles.contains(&profile.name) {
                capacity.profiles.push(profile.name.clone());
            }
        }
        let reachable_bytes = total_memory.0
            / u64::from(
                mig.get_combined_slice_mask(mig.list_placements())
                    .count_memory_slices()
                    .max(1),
            )
            * u64::from(reachable.count_memory_slices());
        FreeCapacity {
            memory: capacity
                .share
                .map_or(Bytes(reachable_bytes).min(free.memory), |share| {
                    share.memory
                }),
            ..capacity
        }
    }
}
