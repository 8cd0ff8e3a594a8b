//! Nominates devices for the pods that the scheduler has marked unschedulable.
//!
//! Nominations are recomputed in each cycle, so a pod of higher priority can take over another's
//! devices.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Bound::{Excluded, Unbounded},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    node_ranking::{DeadlineExceeded, NodeRanker, Rankings},
    nomination::{Nomination, Nominations},
    queue::{CachedSearch, PodQueue, SchedulingKey},
};
use crate::{
    actions::PendingStatus,
    allocator::AllocationFailure,
    cache::{ClaimSummary, NamespacedName, NodeName, PodSummary, QueueKey},
    context::CycleContext,
    nodes::ClusterTotals,
};

/// The scheduler applies constraints that the planner does not model. If it leaves the published
/// devices of a nomination unallocated for this long, the node is excluded for
/// `NODE_EXCLUSION_DURATION`.
const NOMINATION_TIMEOUT: Duration = Duration::from_secs(30);
const NODE_EXCLUSION_DURATION: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct PendingPods {
    /// Keyed by namespace and scheduling key, so that no pod queues behind one whose namespace has
    /// no budget left.
    queues: HashMap<Arc<str>, PodQueue>,
    queue_entries: HashMap<NamespacedName, (Arc<str>, QueueKey)>,
    rankings: Rankings,
    /// The nominations of the previous cycle.
    nominations: HashMap<NamespacedName, Nomination>,
    excluded_nodes: HashMap<NamespacedName, Vec<(NodeName, Instant)>>,
}

impl PendingPods {
    /// Called on a full resync, which rebuilds the `NodeIndex` and enqueues every pod again.
    pub fn clear_node_state(&mut self) {
        self.queues = HashMap::new();
        self.queue_entries = HashMap::new();
        self.rankings = Rankings::default();
    }

    /// Nominates devices for pending pods in priority order, in the overlay of `context.node_index`.
    pub fn run_cycle(&mut self, context: &mut CycleContext) {
        for name in self
            .update_excluded_nodes(context)
            .iter()
            .chain(&context.changes.pods)
        {
            self.enqueue_pod(name, context);
        }
        let get_queue_head = |(queue_id, queue): (&Arc<str>, &PodQueue)| {
            Some((queue.pods.first_key_value()?.0.clone(), queue_id.clone()))
        };
        let mut queue_heads = BTreeSet::from_iter(self.queues.iter().filter_map(get_queue_head));
        let mut nominations = Nominations::default();
        while let Some((queue_key, queue_id)) = queue_heads.pop_first() {
            // An existing nomination is exempt from the time budget, so that its devices stay
            // published.
            let pod = &queue_key.pod;
            let started = context.clock.get_thread_cpu_time();
            let is_budgeted = !self.nominations.contains_key(pod);
            let deadline = context
                .time_budgets
                .get_deadline(&pod.namespace, context.clock.now())
                .filter(|_| is_budgeted);
            let result =
                self.nominate_pod(&queue_id, &queue_key, deadline, &mut nominations, context);
            if is_budgeted {
                context.time_budgets.record_usage(
                    &pod.namespace,
                    context.clock.get_thread_cpu_time() - started,
                    result.is_err(),
                );
            }
            match result {
                Ok(false) => {}
                Ok(true) => {
                    let successor = self.queues[&queue_id]
                        .pods
                        .range((Excluded(&queue_key), Unbounded))
                        .next();
                    queue_heads.extend(
                        successor.map(|(queue_key, _)| (queue_key.clone(), queue_id.clone())),
                    );
                }
                Err(DeadlineExceeded) => {
                    context.actions.requeue_by(context.now);
                    let mut successors = self.queues[&queue_id]
                        .pods
                        .range((Excluded(&queue_key), Unbounded));
                    let nominated_successor =
                        successors.find(|(_, pod)| self.nominations.contains_key(&pod.name));
                    queue_heads.extend(
                        nominated_successor
                            .map(|(queue_key, _)| (queue_key.clone(), queue_id.clone())),
                    );
                }
            }
        }
        self.nominations = nominations.pods;
    }

    /// Returns the pods whose excluded nodes have changed.
    fn update_excluded_nodes(&mut self, context: &CycleContext) -> Vec<NamespacedName> {
        let mut changed = Vec::new();
        for (
            name,
            Nomination {
                node,
                published_since,
            },
        ) in &mut self.nominations
        {
            if let Some(since) =
                published_since.take_if(|since| context.now - *since > NOMINATION_TIMEOUT)
            {
                self.excluded_nodes
                    .entry(name.clone())
                    .or_default()
                    .push((node.clone(), since));
                changed.push(name.clone());
            }
        }
        self.excluded_nodes.retain(|name, nodes| {
            let expired_count = nodes
                .extract_if(.., |(_, since)| {
                    context.now - *since >= NODE_EXCLUSION_DURATION
                })
                .count();
            changed.extend((expired_count > 0).then(|| name.clone()));
            !nodes.is_empty()
                && context
                    .cache
                    .pods
                    .get(name)
                    .is_some_and(|pod| pod.node_constraints.is_some())
        });
        changed
    }

    fn build_scheduling_key(
        &self,
        pod: &PodSummary,
        is_nominated: impl Fn(&ClaimSummary) -> bool,
        context: &CycleContext,
    ) -> Option<SchedulingKey> {
        let excluded_nodes = self
            .excluded_nodes
            .get(&pod.name)
            .into_iter()
            .flatten()
            .map(|(node, _)| node.clone());
        SchedulingKey::from_pod(
            pod,
            excluded_nodes.collect(),
            is_nominated,
            context.cache,
            context.driver,
        )
    }

    fn enqueue_pod(&mut self, name: &NamespacedName, context: &CycleContext) {
        let pod = context.cache.pods.get(name);
        let previous = self.queue_entries.remove(name);
        if let Some((queue_id, queue_key)) = &previous {
            self.queues
                .get_mut(queue_id)
                .and_then(|queue| queue.pods.remove(queue_key));
        }
        if let Some((pod, scheduling_key)) =
            pod.and_then(|pod| Some((pod, self.build_scheduling_key(pod, |_| false, context)?)))
        {
            let entry = self
                .queues
                .entry(scheduling_key.build_queue_id(&name.namespace));
            self.queue_entries
                .insert(name.clone(), (entry.key().clone(), pod.queue_key()));
            let queue = entry.or_insert(PodQueue {
                scheduling_key,
                pods: [].into(),
                search: CachedSearch::default(),
                last_reported: None,
            });
            queue.pods.insert(pod.queue_key(), pod.clone());
            queue.last_reported = None;
        }
        if let Some((queue_id, _)) =
            previous.filter(|(queue_id, _)| self.queues[queue_id].pods.is_empty())
        {
            self.queues.remove(&queue_id);
        }
    }

    /// Returns whether to try the next pod in the queue.
    fn nominate_pod(
        &mut self,
        queue_id: &str,
        queue_key: &QueueKey,
        deadline: Option<Instant>,
        nominations: &mut Nominations,
        context: &mut CycleContext,
    ) -> Result<bool, DeadlineExceeded> {
        let pod = self.queues[queue_id].pods[queue_key].clone();
        // A shared claim is nominated only once. The pod's remaining claims then have a different
        // key from its queue's.
        let is_nominated = |claim: &ClaimSummary| nominations.claims.contains(&claim.name);
        let is_partly_nominated = context
            .cache
            .list_pod_claims(&pod)
            .flatten()
            .any(|claim| is_nominated(claim));
        let remaining_key = if is_partly_nominated {
            self.build_scheduling_key(&pod, is_nominated, context)
        } else {
            None
        };
        let Some(queue) = self.queues.get_mut(queue_id) else {
            return Ok(false);
        };
        let (scheduling_key, search) = match &remaining_key {
            Some(remaining_key) => (remaining_key, &mut CachedSearch::default()),
            None if is_partly_nominated => {
                context.clear_pending_reason(&pod.name);
                queue.last_reported = None;
                return Ok(true);
            }
            None => (&queue.scheduling_key, &mut queue.search),
        };
        let previous = self.nominations.get(&pod.name);
        let search_result =
            match previous.and_then(|previous| previous.renew(scheduling_key, context)) {
                Some(renewed) => Ok(renewed),
                None => {
                    let rankings = &mut self.rankings;
                    search.run(
                        scheduling_key,
                        &mut NodeRanker {
                            node_index: context.node_index,
                            allocator: context.allocator,
                            rankings,
                            deadline,
                            clock: context.clock,
                        },
                    )?
                }
            };
        match search_result {
            Ok(node_allocation) => {
                nominations.add(&pod, node_allocation, scheduling_key, previous, context);
                queue.last_reported = None;
            }
            Err(failure) => {
                let PendingStatus { reason, message } =
                    build_pending_status(failure, scheduling_key, context.totals);
                if !is_partly_nominated {
                    queue.report_pending_from(queue_key, reason, message, context);
                    return Ok(false);
                }
                context.set_pending_reason(&pod, reason, &message);
            }
        }
        Ok(true)
    }
}

fn build_pending_status(
    failure: Option<AllocationFailure>,
    scheduling_key: &SchedulingKey,
    totals: &ClusterTotals,
) -> PendingStatus {
    let reset_may_help = matches!(
        failure,
        Some(
            AllocationFailure::InUse
                | AllocationFailure::TooFewDevices
                | AllocationFailure::NoSuchDevice(_)
        )
    ) && totals
        .has_gpu_needing_reset(!scheduling_key.keyed_requests.pod_requests.mentions_mig());
    let hint = if reset_may_help {
        "; an idle GPU cannot change its MIG mode without allowReset"
    } else {
        ""
    };
    let mut status = PendingStatus::from_failure(
        failure,
        totals.list_memory_sizes().next().is_some(),
        !scheduling_key.excluded_nodes.is_empty(),
    );
    status.message += hint;
    status
}
