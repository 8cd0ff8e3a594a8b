//! Queues of pending pods with equal scheduling keys. If one pod of a queue does not fit, no later
//! one does.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::NodeSelector;
use kerf_api::DriverName;
use serde_json::json;

use super::node_ranking::{
    DeadlineExceeded, KeyedRequests, NodeRanker, Rank, RankedIndex, RankedNode,
};
use crate::{
    actions::PendingReason,
    allocator::{AllocationFailure, AllocationPlan, PodRequests},
    cache::{
        ClaimSummary, ClusterCache, NodeConstraints, NodeName, PodSummary, QueueKey, ResourceList,
        fits_resources, matches_node_selector,
    },
    context::CycleContext,
    nodes::{NodeChange, NodeInfo, Version},
};

/// Every input that determines on which nodes a pod fits.
pub struct SchedulingKey {
    pub keyed_requests: KeyedRequests,
    pub requests: ResourceList,
    pub excluded_nodes: Vec<NodeName>,
    node_constraints: NodeConstraints,
    node_selectors: Vec<NodeSelector>,
}

pub struct PodQueue {
    pub scheduling_key: SchedulingKey,
    pub pods: BTreeMap<QueueKey, Arc<PodSummary>>,
    pub search: CachedSearch,
    /// The first pod that does not fit, and the message last reported for it and its successors.
    pub last_reported: Option<(QueueKey, String)>,
}

/// An allocation plan and the node that it applies to.
pub struct NodeAllocation {
    pub node: NodeName,
    pub plan: AllocationPlan,
}

/// The result of the previous search, if it found no allocation.
#[derive(Default)]
pub struct CachedSearch(Option<SearchResult>);

struct SearchResult {
    /// The `NodeIndex` version for which `best_node` is valid.
    version: Version,
    best_node: Option<RankedNode>,
}

impl SchedulingKey {
    /// Returns `None` unless `pod` is pending and needs devices for a claim for which
    /// `is_nominated` is false.
    pub fn from_pod(
        pod: &PodSummary,
        excluded_nodes: Vec<NodeName>,
        is_nominated: impl Fn(&ClaimSummary) -> bool,
        cache: &ClusterCache,
        driver: &DriverName,
    ) -> Option<Self> {
        let node_constraints = pod.node_constraints.as_deref()?;
        let claims = cache.list_pod_claims(pod).collect::<Option<Vec<_>>>()?;
        let unallocated = claims
            .iter()
            .filter(|claim| !is_nominated(claim))
            .filter_map(|claim| claim.pending_request.as_ref());
        let pod_requests = Some(PodRequests::from_claims(
            unallocated,
            &cache.classes,
            driver,
        ))
        .filter(|pod_requests| !pod_requests.requests.is_empty())?;
        Some(Self {
            keyed_requests: KeyedRequests {
                cache_key: json!(pod_requests).to_string().into(),
                pod_requests,
            },
            requests: pod.requests.clone(),
            excluded_nodes,
            node_constraints: node_constraints.clone(),
            node_selectors: claims
                .iter()
                .filter_map(|claim| claim.node_selector.clone())
                .collect(),
        })
    }

    /// Returns a string that is equal exactly for equal keys in the same `namespace`.
    pub fn build_queue_id(&self, namespace: &str) -> Arc<str> {
        json!([
            namespace,
            self.keyed_requests.cache_key,
            self.requests,
            self.excluded_nodes,
            self.node_constraints,
            self.node_selectors
        ])
        .to_string()
        .into()
    }

    pub fn matches_node(&self, node_info: &NodeInfo) -> bool {
        fits_resources(&node_info.free_resources, &self.requests)
            && !self.excluded_nodes.contains(node_info.name())
            && self
                .node_selectors
                .iter()
                .all(|selector| matches_node_selector(selector, &node_info.node))
            && self.node_constraints.matches_node(&node_info.node)
    }
}

impl PodQueue {
    /// Sets the pending reason of the pod at `queue_key` and of all its successors.
    pub fn report_pending_from(
        &mut self,
        queue_key: &QueueKey,
        reason: PendingReason,
        message: String,
        context: &mut CycleContext,
    ) {
        if self.last_reported.as_ref().is_none_or(|last_reported| {
            (&last_reported.0, &last_reported.1) != (queue_key, &message)
        }) {
            self.pods
                .range(queue_key..)
                .for_each(|(_, pod)| context.set_pending_reason(pod, reason, &message));
            self.last_reported = Some((queue_key.clone(), message));
        }
    }
}

impl CachedSearch {
    /// Returns an allocation on the best node, or else the most informative failure, which is
    /// `None` if no node is eligible.
    pub fn run(
        &mut self,
        scheduling_key: &SchedulingKey,
        ranker: &mut NodeRanker,
    ) -> Result<Result<NodeAllocation, Option<AllocationFailure>>, DeadlineExceeded> {
        if !self.is_still_valid(scheduling_key, ranker)? {
            self.0 = None;
            ranker.check_deadline()?;
            let RankedIndex {
                ranking,
                node_index,
            } = ranker.update_ranking(&scheduling_key.keyed_requests)?;
            let best_node = ranking.find_best_node(&scheduling_key.requests, |name| {
                node_index
                    .get(name)
                    .is_some_and(|node_info| scheduling_key.matches_node(node_info))
            });
            self.0 = Some(SearchResult {
                version: node_index.version(),
                best_node,
            });
        }
        Ok(
            match self.0.as_ref().and_then(|result| result.best_node.clone()) {
                Some(RankedNode {
                    rank: Rank::Fits { .. },
                    node,
                }) => {
                    self.0 = None;
                    let gpu_states = &mut ranker
                        .node_index
                        .get_for_search(&node)
                        .ok_or(DeadlineExceeded)?
                        .gpu_states;
                    let plan = ranker
                        .allocator
                        .find_allocation(
                            &node,
                            gpu_states,
                            &scheduling_key.keyed_requests.pod_requests,
                            true,
                        )
                        .map_err(|_| DeadlineExceeded)?;
                    Ok(NodeAllocation { node, plan })
                }
                Some(RankedNode {
                    rank: Rank::Fails(Reverse(failure)),
                    ..
                }) => Err(Some(failure)),
                None => Err(None),
            },
        )
    }

    fn is_still_valid(
        &mut self,
        scheduling_key: &SchedulingKey,
        ranker: &mut NodeRanker,
    ) -> Result<bool, DeadlineExceeded> {
        let Some(SearchResult {
            version: checked_version,
            best_node,
        }) = &mut self.0
        else {
            return Ok(false);
        };
        while let Some(NodeChange { version, name }) =
            ranker.node_index.get_next_change(*checked_version)
        {
            ranker.check_deadline()?;
            let is_eligible = ranker
                .node_index
                .get(&name)
                .is_some_and(|node_info| scheduling_key.matches_node(node_info));
            let current_rank = if is_eligible {
                ranker.get_node_rank(&scheduling_key.keyed_requests, &name)?
            } else {
                None
            };
            let is_valid = match (&*best_node, &current_rank) {
                (Some(RankedNode { rank, node }), _) if *node == name => {
                    current_rank.as_ref() == Some(rank)
                }
                (Some(RankedNode { rank, .. }), Some(current_rank)) => current_rank >= rank,
                (_, current_rank) => current_rank.is_none(),
            };
            if !is_valid {
                return Ok(false);
            }
            *checked_version = version;
        }
        Ok(true)
    }
}
