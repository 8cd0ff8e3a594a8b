//! Nominations: devices reserved for a pending pod during one planning cycle.

use std::{
    collections::{HashMap, HashSet},
    time::Instant,
};

use super::queue::{NodeAllocation, SchedulingKey};
use crate::{
    actions::PendingReason,
    allocator::AllocationPlan,
    cache::{NamespacedName, NodeName, PodSummary},
    context::CycleContext,
    nodes::NodeInfo,
};

pub struct Nomination {
    pub node: NodeName,
    pub published_since: Option<Instant>,
}

/// The nominations made so far in the current cycle.
#[derive(Default)]
pub struct Nominations {
    pub pods: HashMap<NamespacedName, Nomination>,
    pub claims: HashSet<NamespacedName>,
}

impl Nomination {
    /// Returns an allocation on the nominated node, if the nomination is still valid. Moving a pod
    /// would restart GPU reconfiguration, so that needs a reason, such as another pod having taken
    /// its published devices.
    pub fn renew(
        &self,
        scheduling_key: &SchedulingKey,
        context: &mut CycleContext,
    ) -> Option<NodeAllocation> {
        let node_info = context
            .node_index
            .get_for_search(&self.node)
            .filter(|node_info| scheduling_key.matches_node(node_info))?;
        let plan = context
            .allocator
            .find_allocation(
                &self.node,
                &mut node_info.gpu_states,
                &scheduling_key.keyed_requests.pod_requests,
                true,
            )
            .ok()?;
        let is_valid = (plan.cost == 0 || self.published_since.is_none())
            && plan
                .subrequest_indices
                .iter()
                .all(|subrequest_index| *subrequest_index == 0)
            && plan
                .devices
                .iter()
                .all(|device| !node_info.gpu_states[device.state_index].has_reconfiguration_error);
        is_valid.then(|| NodeAllocation {
            node: self.node.clone(),
            plan,
        })
    }
}

impl Nominations {
    /// `previous` is the pod's nomination from the previous cycle.
    pub fn add(
        &mut self,
        pod: &PodSummary,
        NodeAllocation { node, plan }: NodeAllocation,
        scheduling_key: &SchedulingKey,
        previous: Option<&Nomination>,
        context: &mut CycleContext,
    ) {
        let Some(node_info) = context.node_index.get_overlay_mut(&node) else {
            return;
        };
        let message = apply_nomination(node_info, &plan, scheduling_key);
        let is_published = plan.cost == 0;
        if is_published {
            context.clear_pending_reason(&pod.name);
        } else {
            context.set_pending_reason(pod, PendingReason::Preparing, &message);
        }
        let since = previous
            .filter(|previous| previous.node == node)
            .and_then(|previous| previous.published_since);
        let published_since = is_published.then(|| since.unwrap_or(context.now));
        self.pods.insert(
            pod.name.clone(),
            Nomination {
                node,
                published_since,
            },
        );
        let unallocated = context
            .cache
            .list_pod_claims(pod)
            .flatten()
            .filter(|claim| claim.pending_request.is_some());
        self.claims
            .extend(unallocated.map(|claim| claim.name.clone()));
    }
}

/// Reserves the devices of `plan` and the pod's resource requests in `node_info`. Returns the pod's event message.
fn apply_nomination(
    node_info: &mut NodeInfo,
    plan: &AllocationPlan,
    scheduling_key: &SchedulingKey,
) -> String {
    // Before Kubernetes 1.37, a partition that fails a constraint keeps its counters for the rest of the
    // scheduler's search, and hides other partitions. So only allocated or nominated partitions are published.
    if !scheduling_key
        .keyed_requests
        .pod_requests
        .constraints
        .is_empty()
        && plan
            .devices
            .iter()
            .any(|device| device.allocation.gpu_device.placement().is_some())
    {
        node_info.gpu_states.iter_mut().for_each(|gpu_state| {
            gpu_state.is_publishing_restricted = gpu_state.features.minor_version < 37
        });
    }
    node_info.reserve_resources(&scheduling_key.requests);
    plan.devices.iter().for_each(|device| {
        node_info.gpu_states[device.state_index]
            .allocations
            .push(device.allocation)
    });
    let statuses = node_info
        .gpu_node
        .status
        .iter()
        .flat_map(|status| &status.gpus);
    let mut nominated_statuses = statuses.filter(|(index, _)| {
        plan.devices
            .iter()
            .any(|device| node_info.gpu_states[device.state_index].index == **index)
    });
    match nominated_statuses
        .find_map(|(index, status)| Some((index, status.reconfiguration_error.as_ref()?)))
    {
        Some((index, reconfiguration_error)) => {
            format!(
                "{index} of node {} is to be set up for this pod, but {reconfiguration_error}",
                node_info.name()
            )
        }
        None => format!("setting up GPUs of node {} for this pod", node_info.name()),
    }
}
