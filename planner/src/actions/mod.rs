//! The output of a planning cycle, which the controller's executor applies.

mod event;
mod event_reason;
mod pending_reason;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use k8s_openapi::api::resource::v1::ResourceClaim;
use kerf_api::{
    GpuIndex,
    crd::Plan,
    health::{RepairSpec, RepairStep},
};

pub use self::{
    event::PlannedEvent,
    event_reason::EventReason,
    pending_reason::{PendingReason, PendingStatus},
};
use crate::{
    cache::{ClaimSummary, NodeName, PodSummary},
    nodes::NodeInfo,
};

#[derive(Default)]
pub struct Actions {
    pub gpu_node_patches: BTreeMap<NodeName, GpuNodePatch>,
    pub events: Vec<PlannedEvent>,
    pub evictions: Vec<Arc<PodSummary>>,
    /// Claims whose `CLOSED_LABEL` must be toggled.
    pub claims_to_relabel: Vec<Arc<ClaimSummary>>,
    /// The new message of each node's reboot condition, or `None` to clear the condition.
    pub reboot_conditions: BTreeMap<NodeName, Option<String>>,
    pub pod_releases: Vec<PodRelease>,
    pub quota_updates: Vec<QuotaUpdate>,
    pub is_circuit_breaker_open: bool,
    /// When the next cycle must run, even if nothing changes.
    pub requeue_at: Option<Instant>,
}

/// The fields of a GpuNode's spec that the controller owns.
pub struct GpuNodePatch {
    /// The generation that the patch was computed from, used as a precondition.
    pub generation: i64,
    pub plans: BTreeMap<GpuIndex, Plan>,
    pub repair_spec: BTreeMap<GpuIndex, RepairSpec>,
    /// `steps` are counted, and `events` sent, only if the patch succeeds.
    pub steps: Vec<RepairStep>,
    pub events: Vec<PlannedEvent>,
}

/// Releases a pod to the scheduler, by creating `claims` and removing the quota scheduling gate.
pub struct PodRelease {
    pub pod: Arc<PodSummary>,
    pub claims: Vec<ResourceClaim>,
}

/// One entry of a ResourceQuota's `status.used`.
pub struct QuotaUpdate {
    pub namespace: String,
    pub quota: String,
    pub key: String,
    pub used: String,
}

impl Actions {
    pub fn requeue_by(&mut self, requeue_at: Instant) {
        self.requeue_at = Some(
            self.requeue_at
                .map_or(requeue_at, |earlier| earlier.min(requeue_at)),
        );
    }

    pub fn get_patch_mut(&mut self, node_info: &NodeInfo) -> &mut GpuNodePatch {
        let node = &node_info.gpu_node;
        self.gpu_node_patches
            .entry(node_info.name().clone())
            .or_insert_with(|| GpuNodePatch {
                generation: node.metadata.generation.unwrap_or(1),
                plans: node.spec.plans.clone(),
                repair_spec: node.spec.repairs.clone(),
                steps: Vec::new(),
                events: Vec::new(),
            })
    }
}
