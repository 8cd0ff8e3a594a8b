//! Moves each GPU from its current plan to the desired one, without ever publishing conflicting
//! devices.
//!
//! The scheduler may allocate a device shortly after it is unpublished. So a conflicting device is
//! published only after the driver has confirmed the removal and a grace period has elapsed. An
//! allocation that appears by then takes precedence.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use kerf_api::{
    GpuDevice, GpuIndex,
    crd::{Mode, Plan},
};

use crate::{
    actions::{Actions, EventReason, PlannedEvent},
    allocator::{DeviceAllocation, GpuState},
    nodes::NodeInfo,
};

const UNPUBLISH_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// For a device that was published for a nomination. A busy scheduler has taken 4 s from choosing a
/// device to writing the allocation.
const NOMINATED_GRACE_PERIOD: Duration = Duration::from_secs(10);
/// How long a GPU is deprioritized after a failed mode change.
const RECONFIGURATION_ERROR_TTL: Duration = Duration::from_secs(60);

/// The state of one GPU that persists across cycles.
pub struct GpuHistory {
    unpublished: Vec<UnpublishedDevice>,
    /// The nominated devices as of the previous cycle.
    nominated: Vec<GpuDevice>,
    /// Set only in MIG mode.
    idle_since: Option<Instant>,
    has_reconfiguration_error: bool,
    last_error_time: Option<Instant>,
}

struct UnpublishedDevice {
    /// `None` represents any device that a previous leader may have unpublished.
    gpu_device: Option<GpuDevice>,
    /// The first GpuNode generation without the device.
    generation: i64,
    confirmed: Option<Instant>,
    grace_period: Duration,
}

/// Expires grace periods for a rebuilt `node_info`, and flags its GPUs that had a recent
/// reconfiguration error.
pub fn update_histories(
    node_info: &mut NodeInfo,
    mut previous: BTreeMap<GpuIndex, GpuHistory>,
    now: Instant,
) -> BTreeMap<GpuIndex, GpuHistory> {
    let generation = node_info.gpu_node.metadata.generation.unwrap_or(1);
    let confirmed = node_info
        .gpu_node
        .status
        .as_ref()
        .map_or(0, |status| status.observed_generation);
    let update_history = |gpu_state: &mut GpuState| {
        let mut history = previous
            .remove(&gpu_state.index)
            .unwrap_or_else(|| GpuHistory::new(generation));
        history.unpublished.retain_mut(|entry| {
            entry.generation > confirmed
                || now - *entry.confirmed.get_or_insert(now) < entry.grace_period
        });
        if std::mem::replace(
            &mut history.has_reconfiguration_error,
            gpu_state.has_reconfiguration_error,
        ) || gpu_state.has_reconfiguration_error
        {
            history.last_error_time = Some(now);
        }
        gpu_state.has_reconfiguration_error = history
            .last_error_time
            .is_some_and(|error_time| now - error_time < RECONFIGURATION_ERROR_TTL);
        (gpu_state.index, history)
    };
    node_info
        .gpu_states
        .iter_mut()
        .map(update_history)
        .collect()
}

/// Adds a patch to `actions` for each GPU whose next plan differs from its current one.
pub fn reconcile_plans(
    node_info: &NodeInfo,
    histories: &mut BTreeMap<GpuIndex, GpuHistory>,
    idle_timeout: Duration,
    actions: &mut Actions,
    now: Instant,
) {
    let generation = node_info.gpu_node.metadata.generation.unwrap_or(1);
    for (gpu_state, history) in node_info.gpu_states.iter().zip(histories.values_mut()) {
        let is_allocated = |gpu_device| {
            node_info
                .list_claimed_devices(gpu_state.index)
                .any(|claimed| claimed.device.gpu_device == gpu_device)
        };
        let next = history.compute_next_plan(
            gpu_state,
            is_allocated,
            idle_timeout,
            generation.saturating_add(1),
            now,
        );
        let mut current = gpu_state.plan.clone();
        current.devices.sort();
        if next != current {
            actions
                .get_patch_mut(node_info)
                .plans
                .insert(gpu_state.index, next);
        }
        actions
            .events
            .extend(describe_unmet_policy(gpu_state).map(|reason| {
                PlannedEvent::for_node(node_info.name(), EventReason::PolicyUnmet, reason)
            }));
    }
}

fn describe_unmet_policy(gpu_state: &GpuState) -> Option<String> {
    (!gpu_state.allows(Mode::Compute) && gpu_state.list_possible_parts().is_empty())
        .then_some(())?;
    let mut allowed_modes = [Mode::Compute, Mode::Mig]
        .into_iter()
        .filter(|mode| gpu_state.rules.allows(*mode));
    let reason = allowed_modes.find_map(|mode| gpu_state.find_unsupported_reason(mode))?;
    Some(format!(
        "{} offers nothing, because {reason}; its effective policy is {}",
        gpu_state.index,
        serde_json::json!(gpu_state.rules)
    ))
}

impl GpuHistory {
    fn new(generation: i64) -> Self {
        let unknown = (generation > 1).then_some(UnpublishedDevice {
            gpu_device: None,
            generation,
            confirmed: None,
            grace_period: UNPUBLISH_GRACE_PERIOD,
        });
        Self {
            unpublished: Vec::from_iter(unknown),
            nominated: Vec::new(),
            idle_since: None,
            has_reconfiguration_error: false,
            last_error_time: None,
        }
    }

    /// Returns the earliest time after `now` at which a timer expires.
    pub fn find_next_deadline(&self, idle_timeout: Duration, now: Instant) -> Option<Instant> {
        let grace_periods = self
            .unpublished
            .iter()
            .map(|entry| (entry.confirmed, entry.grace_period));
        let timers = grace_periods.chain([
            (self.idle_since, idle_timeout),
            (self.last_error_time, RECONFIGURATION_ERROR_TTL),
        ]);
        timers
            .filter_map(|(since, length)| since?.checked_add(length))
            .filter(|deadline| *deadline > now)
            .min()
    }

    /// Returns the next plan. `generation` is the GpuNode generation that will contain it.
    fn compute_next_plan(
        &mut self,
        gpu_state: &GpuState,
        is_allocated: impl Fn(GpuDevice) -> bool,
        idle_timeout: Duration,
        generation: i64,
        now: Instant,
    ) -> Plan {
        self.idle_since = (gpu_state.allocations.is_empty() && gpu_state.plan.mig)
            .then_some(self.idle_since.unwrap_or(now));
        let is_within_idle_timeout = self
            .idle_since
            .is_none_or(|since| now - since < idle_timeout);
        let current = &gpu_state.plan;
        let desired = build_desired_plan(gpu_state, is_within_idle_timeout);
        let has_same_mode_and_rules = current.mig == desired.mig && current.rules == desired.rules;
        let (kept, dropped): (Vec<_>, Vec<_>) = current.devices.iter().partition(|gpu_device| {
            has_same_mode_and_rules && desired.devices.contains(gpu_device)
        });
        // Keeps `unpublished` from growing when a patch fails repeatedly.
        self.unpublished.retain(|earlier| {
            earlier
                .gpu_device
                .is_none_or(|gpu_device| !dropped.contains(&gpu_device))
        });
        self.unpublished
            .extend(dropped.iter().map(|gpu_device| UnpublishedDevice {
                gpu_device: Some(*gpu_device),
                generation,
                confirmed: None,
                grace_period: if self.nominated.contains(gpu_device) {
                    NOMINATED_GRACE_PERIOD
                } else {
                    UNPUBLISH_GRACE_PERIOD
                },
            }));
        self.nominated
            .retain(|gpu_device| dropped.contains(gpu_device));
        self.nominated.extend(
            gpu_state
                .allocations
                .iter()
                .map(|allocation| allocation.gpu_device)
                .filter(|gpu_device| *gpu_device != GpuDevice::Whole && !is_allocated(*gpu_device)),
        );
        // A device that is published again needs a new grace period when it is next unpublished.
        self.unpublished.retain(|earlier| {
            earlier.generation >= generation
                || earlier
                    .gpu_device
                    .is_none_or(|gpu_device| !kept.contains(&gpu_device))
        });
        if self.unpublished.is_empty() {
            return desired;
        }
        let mut offers = kept;
        for gpu_device in desired
            .devices
            .iter()
            .filter(|gpu_device| has_same_mode_and_rules && !current.devices.contains(gpu_device))
        {
            let others = self
                .unpublished
                .iter()
                .map(|entry| entry.gpu_device)
                .chain(offers.iter().copied().map(Some));
            let others: Option<Vec<DeviceAllocation>> = others
                .filter(|other| *other != Some(*gpu_device))
                .map(|other| Some(gpu_state.build_fixed_allocation(other?)))
                .collect();
            offers.extend(
                others
                    .filter(|others| {
                        gpu_state.fits_with(others, gpu_state.build_fixed_allocation(*gpu_device))
                    })
                    .map(|_| gpu_device),
            );
        }
        offers.sort();
        Plan {
            devices: offers,
            ..current.clone()
        }
    }
}

/// An idle GPU stays in MIG mode while `is_within_idle_timeout`, in case another partition is
/// requested.
fn build_desired_plan(gpu_state: &GpuState, is_within_idle_timeout: bool) -> Plan {
    let mig = match gpu_state.allocations.first() {
        Some(allocation) => allocation.mode() == Mode::Mig,
        None => match (gpu_state.allows(Mode::Compute), gpu_state.allows(Mode::Mig)) {
            (true, true) => {
                gpu_state.gpu.is_in_mig_mode()
                    && (mode_switch_needs_reset(gpu_state)
                        || gpu_state.plan.mig && is_within_idle_timeout)
            }
            (false, false) => gpu_state.gpu.is_in_mig_mode(),
            (_, mig) => mig,
        },
    };
    let mut features = gpu_state.features;
    features.partitionable_devices &= !gpu_state.is_publishing_restricted;
    let mut plan = Plan::build_default(&gpu_state.gpu, mig, gpu_state.rules.clone(), features);
    if mig && let Ok(Some(layout)) = gpu_state.find_fixed_layout() {
        plan.devices = layout.into_iter().map(GpuDevice::Partition).collect();
    }
    if !gpu_state.allows(if mig { Mode::Mig } else { Mode::Compute })
        || gpu_state
            .allocations
            .iter()
            .any(|allocation| matches!(allocation.gpu_device, GpuDevice::Share(..)))
    {
        plan.devices.clear();
    }
    plan.devices.extend(
        gpu_state
            .allocations
            .iter()
            .map(|allocation| allocation.gpu_device),
    );
    plan.devices.retain(|_| !gpu_state.is_draining);
    plan.devices.sort();
    plan.devices.dedup();
    plan
}

/// A GPU is never reset only to return to its idle mode.
fn mode_switch_needs_reset(gpu_state: &GpuState) -> bool {
    gpu_state
        .gpu
        .mig
        .as_ref()
        .is_some_and(|mig| mig.needs_reset)
}
