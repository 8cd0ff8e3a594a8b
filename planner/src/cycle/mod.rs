//! The planning cycle, which decides the devices that each GPU publishes and the reason that each
//! pod is pending.
//!
//! A cycle visits only changed objects, nodes whose requeue time has passed, and nodes with a
//! nomination, a repair or a stranded claim.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use kerf_api::{DriverName, GpuIndex};

use crate::{
    actions::{Actions, PendingReason, PendingStatus},
    allocator::Allocator,
    cache::{CacheChanges, ClusterCache, NamespacedName, NodeName},
    clock::Clock,
    context::CycleContext,
    nodes::{ClusterTotals, NodeIndex, NodeInfo},
    quota::QuotaController,
    repair::{RepairController, RepairLimits, has_repair_in_progress},
    scheduling::{GpuHistory, PendingPods, StrandedPodEvictor, reconcile_plans, update_histories},
    time_budget::TimeBudgets,
};

/// The delay before a node with a pending write is planned again, in case the write failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Events expire after an hour, so a full resync at this interval emits those that still apply
/// again.
const RESYNC_INTERVAL: Duration = Duration::from_secs(1800);

#[derive(Clone, Copy)]
pub struct PlannerSettings {
    pub idle_timeout: Duration,
    pub stranded_timeout: Duration,
    pub repairs: RepairLimits,
    /// The search time for one namespace's pods in one cycle. The next cycle resumes the search.
    pub namespace_time_budget: Option<Duration>,
}

/// For a single cycle on a snapshot: no timeouts and no time budget.
impl Default for PlannerSettings {
    fn default() -> Self {
        Self {
            idle_timeout: Duration::MAX,
            stranded_timeout: Duration::MAX,
            repairs: RepairLimits::default(),
            namespace_time_budget: None,
        }
    }
}

pub struct Planner {
    driver: DriverName,
    clock: Arc<dyn Clock>,
    idle_timeout: Duration,
    allocator: Allocator,
    node_index: NodeIndex,
    totals: ClusterTotals,
    node_histories: HashMap<NodeName, NodeHistory>,
    /// The nodes to rebuild, ordered by requeue time.
    requeue_schedule: BTreeSet<(Instant, NodeName)>,
    /// Nodes that had a nomination in the previous cycle.
    nominated_nodes: BTreeSet<NodeName>,
    /// Nodes with a repair in progress or a stranded claim.
    unhealthy_nodes: BTreeSet<NodeName>,
    pending_statuses: HashMap<NamespacedName, PendingStatus>,
    last_resync: Option<Instant>,
    time_budgets: TimeBudgets,
    pending_pods: PendingPods,
    quota_controller: QuotaController,
    repair_controller: RepairController,
    stranded_pod_evictor: StrandedPodEvictor,
}

/// The state of one node that persists across cycles.
#[derive(Default)]
struct NodeHistory {
    /// The UID of the node's GpuNode.
    uid: Option<String>,
    gpu_histories: BTreeMap<GpuIndex, GpuHistory>,
    totals: ClusterTotals,
    fingerprints: Vec<u64>,
    requeue_at: Option<Instant>,
}

struct CycleChanges {
    changes: CacheChanges,
    /// Whether `changes` lists every node and pod.
    is_full_resync: bool,
}

impl Planner {
    /// `clock` measures the time budgets of namespaces and selectors. Timeouts use the `now` of `run_cycle`.
    pub fn new(driver: DriverName, settings: PlannerSettings, clock: Arc<dyn Clock>) -> Self {
        Self {
            allocator: Allocator::new(driver.clone(), clock.clone()),
            driver,
            clock,
            idle_timeout: settings.idle_timeout,
            node_index: NodeIndex::default(),
            totals: ClusterTotals::default(),
            node_histories: HashMap::new(),
            requeue_schedule: BTreeSet::new(),
            nominated_nodes: BTreeSet::new(),
            unhealthy_nodes: BTreeSet::new(),
            pending_statuses: HashMap::new(),
            last_resync: None,
            pending_pods: PendingPods::default(),
            time_budgets: TimeBudgets::new(settings.namespace_time_budget),
            quota_controller: QuotaController::default(),
            repair_controller: RepairController::new(settings.repairs),
            stranded_pod_evictor: StrandedPodEvictor::new(settings.stranded_timeout),
        }
    }

    /// Excludes nominations.
    pub fn totals(&self) -> &ClusterTotals {
        &self.totals
    }

    pub fn list_pending_reasons(&self) -> impl Iterator<Item = PendingReason> {
        self.pending_statuses.values().map(|status| status.reason)
    }

    pub fn run_cycle(&mut self, cache: &mut ClusterCache, now: Instant) -> Actions {
        let CycleChanges {
            changes,
            is_full_resync,
        } = self.collect_changes(cache, now);
        let mut has_inventory_changed = is_full_resync;
        for name in &changes.nodes {
            has_inventory_changed |= self.rebuild_node(cache, name, now);
        }
        self.time_budgets.start_cycle(self.clock.now());
        let mut context = CycleContext {
            driver: &self.driver,
            cache,
            changes: &changes,
            has_inventory_changed,
            node_index: &mut self.node_index,
            totals: &self.totals,
            allocator: &mut self.allocator,
            time_budgets: &mut self.time_budgets,
            actions: Actions::default(),
            now,
            clock: &*self.clock,
            pending_statuses: &mut self.pending_statuses,
        };
        changes
            .pods
            .iter()
            .for_each(|pod| context.clear_pending_reason(pod));
        self.quota_controller.run_cycle(&mut context);
        self.pending_pods.run_cycle(&mut context);
        // A node whose nomination has ended is reconciled once more, to unpublish the nominated devices.
        let previously_nominated = std::mem::replace(
            &mut self.nominated_nodes,
            context.node_index.list_nominated_nodes().cloned().collect(),
        );

        let visited = BTreeSet::from_iter(
            changes
                .nodes
                .iter()
                .chain(&previously_nominated)
                .chain(&self.nominated_nodes)
                .chain(&self.unhealthy_nodes)
                .cloned(),
        );
        let visited_nodes = Vec::from_iter(
            visited
                .iter()
                .filter_map(|name| context.node_index.get(name)),
        );
        for node_info in &visited_nodes {
            let gpu_histories = &mut self
                .node_histories
                .entry(node_info.name().clone())
                .or_default()
                .gpu_histories;
            reconcile_plans(
                node_info,
                gpu_histories,
                self.idle_timeout,
                &mut context.actions,
                now,
            );
        }
        let eviction_blocked_gpus = self.repair_controller.run_cycle(
            cache,
            &visited_nodes,
            self.totals.gpu_count(),
            &mut context.actions,
        );
        let is_unhealthy = |node_info: &&&NodeInfo| {
            !node_info.stranded.is_empty() || has_repair_in_progress(node_info)
        };
        self.unhealthy_nodes = visited_nodes
            .iter()
            .filter(is_unhealthy)
            .map(|node_info| node_info.name().clone())
            .collect();
        self.stranded_pod_evictor.run_cycle(
            self.unhealthy_nodes.iter(),
            &eviction_blocked_gpus,
            &mut context,
        );

        let mut actions = context.actions;
        self.node_index.discard_nominations();
        self.schedule_requeues(visited, &mut actions, now);
        actions
    }

    /// Returns the objects changed in `cache`, plus the nodes whose requeue time is at or before `now`. On a full
    /// resync, returns every node and pod.
    fn collect_changes(&mut self, cache: &mut ClusterCache, now: Instant) -> CycleChanges {
        let is_synced = self
            .last_resync
            .is_some_and(|last_resync| now - last_resync < RESYNC_INTERVAL)
            && !self.node_index.needs_compaction();
        let Some(mut changes) = cache.take_changes().filter(|_| is_synced) else {
            self.last_resync = Some(now);
            self.pending_pods.clear_node_state();
            self.allocator.taint_rules.clone_from(&cache.taint_rules);
            self.node_index = NodeIndex::default();
            self.pending_statuses = HashMap::new();
            let nodes = cache
                .gpu_nodes
                .keys()
                .chain(self.node_histories.keys())
                .cloned()
                .collect();
            let changes = CacheChanges {
                nodes,
                pods: cache.pods.keys().cloned().collect(),
                ..CacheChanges::default()
            };
            return CycleChanges {
                changes,
                is_full_resync: true,
            };
        };
        changes.nodes.extend(
            self.requeue_schedule
                .iter()
                .take_while(|(requeue_at, _)| *requeue_at <= now)
                .map(|(_, name)| name.clone()),
        );
        CycleChanges {
            changes,
            is_full_resync: false,
        }
    }

    /// Rebuilds the node's `NodeInfo`. Returns whether the devices that its GPUs could publish have
    /// changed.
    fn rebuild_node(&mut self, cache: &ClusterCache, name: &NodeName, now: Instant) -> bool {
        let mut node_info = NodeInfo::from_cache(cache, name, &self.driver);
        let previous = self.node_histories.remove(name).unwrap_or_default();
        previous
            .requeue_at
            .map(|requeue_at| self.requeue_schedule.remove(&(requeue_at, name.clone())));
        let mut node_history = NodeHistory::default();
        if let Some(node_info) = &mut node_info {
            node_history
                .uid
                .clone_from(&node_info.gpu_node.metadata.uid);
            let gpu_histories =
                (previous.uid == node_history.uid).then_some(previous.gpu_histories);
            node_history.gpu_histories =
                update_histories(node_info, gpu_histories.unwrap_or_default(), now);
            node_history.totals = ClusterTotals::from_node(node_info);
            node_history.fingerprints = node_info
                .gpu_states
                .iter()
                .map(|gpu_state| gpu_state.fingerprint(false))
                .collect();
        }
        self.totals
            .replace_contribution(&previous.totals, &node_history.totals);
        let has_inventory_changed = node_history.fingerprints != previous.fingerprints;
        self.node_histories
            .extend(node_info.is_some().then(|| (name.clone(), node_history)));
        self.node_index.replace_node(name, node_info);
        has_inventory_changed
    }

    fn schedule_requeues(
        &mut self,
        visited: BTreeSet<NodeName>,
        actions: &mut Actions,
        now: Instant,
    ) {
        for name in visited {
            let Some(node_history) = self.node_histories.get_mut(&name) else {
                continue;
            };
            let has_pending_write = actions.gpu_node_patches.contains_key(&name)
                || actions.reboot_conditions.contains_key(&name);
            let timers = node_history
                .gpu_histories
                .values()
                .filter_map(|history| history.find_next_deadline(self.idle_timeout, now));
            // A requeue time that passed after the node's last rebuild remains scheduled.
            let requeue_at = timers
                .chain(has_pending_write.then_some(now + RETRY_INTERVAL))
                .chain(node_history.requeue_at)
                .min();
            std::mem::replace(&mut node_history.requeue_at, requeue_at)
                .map(|previous| self.requeue_schedule.remove(&(previous, name.clone())));
            self.requeue_schedule
                .extend(requeue_at.map(|requeue_at| (requeue_at, name)));
        }
        self.requeue_schedule
            .first()
            .inspect(|(requeue_at, _)| actions.requeue_by(*requeue_at));
    }
}
