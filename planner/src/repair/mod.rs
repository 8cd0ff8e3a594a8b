//! Decides the next step for each GPU that needs repair.

mod circuit_breaker;
mod limits;
mod state_machine;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use kerf_api::{
    GpuIndex,
    health::{
        EvictionPolicy, FaultCode, Health, HealthRules, OperationResult, Repair, RepairSpec,
        RepairStep,
    },
};

pub use self::limits::RepairLimits;
use self::{
    circuit_breaker::{find_failure_time, is_circuit_breaker_open},
    state_machine::RepairInput,
};
use crate::{
    actions::{Actions, EventReason, PlannedEvent},
    cache::{ClaimSummary, ClusterCache, PodSummary},
    nodes::{ClaimedDevice, GpuKey, NodeInfo},
};

/// A step that takes longer, for example on a PodDisruptionBudget or an unreachable node, stops
/// counting towards `concurrent_repairs`.
const MAX_STEP_DURATION: Duration = Duration::from_secs(600);

struct RepairTarget<'a> {
    node_info: &'a NodeInfo,
    index: GpuIndex,
    health: &'a Health,
    repair_spec: RepairSpec,
}

pub struct RepairController {
    limits: RepairLimits,
    /// Repairs that became active in the previous cycle, which the cache may not show yet.
    newly_active: HashSet<GpuKey>,
}

impl RepairController {
    pub fn new(limits: RepairLimits) -> Self {
        Self {
            limits,
            newly_active: HashSet::new(),
        }
    }

    /// `nodes` must include every node with a repair in progress, and `gpu_count` is the cluster's
    /// total. Returns the GPUs from which no pod may be evicted.
    pub fn run_cycle(
        &mut self,
        cache: &ClusterCache,
        nodes: &[&NodeInfo],
        gpu_count: usize,
        actions: &mut Actions,
    ) -> HashSet<GpuKey> {
        let mut targets = list_repair_targets(cache, nodes);
        let failure_times = targets
            .iter()
            .filter(|target| target.counts_for_breaker())
            .filter_map(|target| find_failure_time(target.health));
        let is_breaker_open =
            is_circuit_breaker_open(failure_times.collect(), gpu_count, &self.limits);
        actions.is_circuit_breaker_open = is_breaker_open;
        let is_active = |repair: &Repair| {
            matches!(
                repair.step,
                RepairStep::Draining | RepairStep::Resetting | RepairStep::Verifying
            ) && cache.time < repair.since.0 + MAX_STEP_DURATION
        };
        let mut active_count = targets
            .iter()
            .filter(|target| target.repair_spec.repair.as_ref().is_some_and(is_active))
            // One node's Fabric Manager must not use up the cluster's concurrency limit.
            .filter(|target| {
                target.step() != Some(RepairStep::Verifying)
                    || !target.health.is_waiting_for_fabric()
            })
            .count();
        let newly_active = std::mem::take(&mut self.newly_active);
        targets.sort_by_cached_key(|target| {
            (
                !newly_active.contains(&target.key()),
                target
                    .health
                    .list_faults_to_repair()
                    .map(|fault| fault.since.0)
                    .min(),
            )
        });

        let mut closed = BTreeSet::new();
        let mut reboot_messages = BTreeMap::<_, Vec<_>>::new();
        let mut eviction_blocked_gpus = HashSet::new();
        for target in &targets {
            let claimed_devices = target.list_claimed_devices();
            let previous = target.repair_spec.repair.as_ref();
            let claims_to_evict = Vec::from_iter(
                claimed_devices
                    .iter()
                    .filter(|claimed| target.requires_eviction(claimed))
                    .map(|claimed| &claimed.claim),
            );
            let was_active = previous.is_some_and(is_active);
            let input = RepairInput {
                health: target.health,
                rules: &target.repair_spec.rules,
                claim_count: claimed_devices.len(),
                eviction_count: claims_to_evict.len(),
                is_breaker_open,
                may_be_active: was_active
                    || active_count < self.limits.concurrent_repairs.get()
                    || target.step() == Some(RepairStep::Draining) && !claims_to_evict.is_empty(),
                now: cache.time,
            };
            let repair = input.compute_next_repair(previous);
            if !was_active && repair.as_ref().is_some_and(is_active) {
                active_count += 1;
                self.newly_active.insert(target.key());
            }
            if input.find_blocking_reason().is_some()
                && target.health.list_faults_to_repair().next().is_some()
                || target.repair_spec.rules.report_only == Some(true)
            {
                eviction_blocked_gpus.insert(target.key());
            }
            if repair
                .as_ref()
                .is_some_and(|repair| input.needs_reboot(repair))
            {
                reboot_messages
                    .entry(target.node_info.name())
                    .or_default()
                    .push(format!(
                        "{}: {}",
                        target.index,
                        target.health.describe_state()
                    ));
            }
            // Evictions start only after the step is stored in the GpuNode.
            if input.find_blocking_reason().is_none()
                && repair.as_ref() == previous
                && matches!(
                    target.step(),
                    Some(RepairStep::Draining | RepairStep::Retired)
                )
            {
                closed.extend(claims_to_evict.iter().map(|claim| claim.name.clone()));
                let closed_claims = claims_to_evict
                    .iter()
                    .filter(|claim| claim.is_closed && target.is_up_to_date());
                actions.evictions.extend(
                    closed_claims.flat_map(|claim| list_live_consumers(claim, cache).cloned()),
                );
            }
            target.write_repair(repair, &claimed_devices, cache, actions);
        }
        let mislabelled = closed.symmetric_difference(&cache.closed_claims);
        actions.claims_to_relabel.extend(
            mislabelled
                .filter_map(|name| cache.claims.get(name))
                .cloned(),
        );
        for node_info in nodes {
            let message = reboot_messages
                .remove(node_info.name())
                .map(|messages| messages.join("; "));
            actions.reboot_conditions.extend(
                (message != node_info.node.reboot_message)
                    .then(|| (node_info.name().clone(), message)),
            );
        }
        eviction_blocked_gpus
    }
}

pub fn has_repair_in_progress(NodeInfo { gpu_node, .. }: &NodeInfo) -> bool {
    let mut health_records = gpu_node
        .status
        .iter()
        .flat_map(|status| status.health.values());
    let mut repairs = gpu_node
        .spec
        .repairs
        .values()
        .filter_map(|repair_spec| repair_spec.repair.as_ref());
    health_records.any(|health| health.list_faults_to_repair().next().is_some())
        || repairs.any(|repair| repair.step != RepairStep::Returned)
}

/// Lists the GPUs that have faults, non-default health rules or a stored repair spec.
fn list_repair_targets<'a>(cache: &ClusterCache, nodes: &[&'a NodeInfo]) -> Vec<RepairTarget<'a>> {
    let mut targets = Vec::new();
    for node_info in nodes {
        for (&index, health) in node_info
            .gpu_node
            .status
            .iter()
            .flat_map(|status| &status.health)
        {
            let mut repair_spec = node_info.gpu_node.spec.get_repair_spec(index, health);
            let gpu = node_info.get_gpu(index);
            // A GPU that NVML can no longer query keeps the rules that were selected by its
            // attributes.
            if gpu.is_some() || repair_spec.rules == HealthRules::default() {
                let matching_policies = cache
                    .policies
                    .values()
                    .filter(|policy| policy.selector.selects(&node_info.node.labels, index, gpu));
                repair_spec.rules = matching_policies
                    .filter_map(|policy| policy.health.as_ref())
                    .fold(HealthRules::default(), HealthRules::overridden_by);
            }
            if !health.faults.is_empty()
                || repair_spec.rules != HealthRules::default()
                || node_info.gpu_node.spec.repairs.contains_key(&index)
            {
                targets.push(RepairTarget {
                    node_info,
                    index,
                    health,
                    repair_spec,
                });
            }
        }
    }
    targets
}

fn list_live_consumers<'a>(
    claim: &ClaimSummary,
    cache: &'a ClusterCache,
) -> impl Iterator<Item = &'a Arc<PodSummary>> {
    cache.list_consumers(claim).filter(|pod| !pod.is_deleted)
}

impl RepairTarget<'_> {
    fn key(&self) -> GpuKey {
        GpuKey {
            node: self.node_info.name().clone(),
            index: self.index,
        }
    }

    fn step(&self) -> Option<RepairStep> {
        self.repair_spec.repair.as_ref().map(|repair| repair.step)
    }

    /// Excludes GPUs that are retired, report-only or under a repair that an administrator
    /// requested.
    fn counts_for_breaker(&self) -> bool {
        self.step() != Some(RepairStep::Retired)
            && self.repair_spec.rules.report_only != Some(true)
            && !self
                .health
                .has_fault(|fault_code| *fault_code == FaultCode::REQUESTED)
    }

    /// Whether the driver has classified the GPU's faults with the current health rules.
    fn is_up_to_date(&self) -> bool {
        let node = &self.node_info.gpu_node;
        node.spec.get_repair_spec(self.index, self.health).rules == self.repair_spec.rules
            && node.status.as_ref().is_some_and(|status| {
                status.observed_generation >= node.metadata.generation.unwrap_or(1)
            })
    }

    fn list_claimed_devices(&self) -> Vec<&ClaimedDevice> {
        self.node_info.list_claimed_devices(self.index).collect()
    }

    fn is_affected(&self, claimed: &ClaimedDevice) -> bool {
        self.health.list_faults_to_repair().any(|fault| {
            !fault.is_pending_verification
                && fault.affects_device(
                    self.node_info.get_gpu(self.index),
                    claimed.device.gpu_device,
                )
        })
    }

    fn requires_eviction(&self, claimed: &ClaimedDevice) -> bool {
        match self.repair_spec.rules.evict.unwrap_or_default() {
            EvictionPolicy::Broken => self.health.has_stopped_workloads(
                self.node_info.get_gpu(self.index),
                claimed.device.gpu_device,
            ),
            EvictionPolicy::Always => self
                .health
                .list_faults_to_repair()
                .any(|fault| !fault.is_pending_verification),
            EvictionPolicy::Never => false,
        }
    }

    fn write_repair(
        &self,
        repair: Option<Repair>,
        claimed_devices: &[&ClaimedDevice],
        cache: &ClusterCache,
        actions: &mut Actions,
    ) {
        let is_needed = repair.is_some() || self.repair_spec.rules != HealthRules::default();
        let repair_spec = is_needed.then(|| RepairSpec {
            repair,
            ..self.repair_spec.clone()
        });
        if repair_spec.as_ref() == self.node_info.gpu_node.spec.repairs.get(&self.index) {
            return;
        }
        let changed_repair = repair_spec
            .as_ref()
            .and_then(|repair_spec| repair_spec.repair.as_ref())
            .filter(|repair| Some(*repair) != self.repair_spec.repair.as_ref());
        let patch = actions.get_patch_mut(self.node_info);
        if let Some(Repair { step, message, .. }) = changed_repair {
            let has_failed = self.step() == Some(RepairStep::Resetting)
                && self
                    .health
                    .last_operation
                    .as_ref()
                    .is_some_and(|outcome| outcome.result == OperationResult::Failed);
            let reason = if has_failed {
                EventReason::GpuResetFailed
            } else {
                EventReason::from(*step)
            };
            let message = format!(
                "{} of node {}: {message}",
                self.index,
                self.node_info.name()
            );
            patch
                .steps
                .extend(Some(*step).filter(|step| Some(*step) != self.step()));
            let affected = claimed_devices
                .iter()
                .filter(|claimed| self.is_affected(claimed) || self.requires_eviction(claimed));
            let consumer_pods =
                affected.flat_map(|claimed| list_live_consumers(&claimed.claim, cache));
            patch.events.extend(
                consumer_pods.map(|pod| PlannedEvent::for_pod(pod, reason, message.clone())),
            );
            patch.events.push(PlannedEvent::for_node(
                self.node_info.name(),
                reason,
                message,
            ));
        }
        match repair_spec {
            Some(repair_spec) => patch.repair_spec.insert(self.index, repair_spec),
            None => patch.repair_spec.remove(&self.index),
        };
    }
}
