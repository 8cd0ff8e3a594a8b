//! The state that the phases of one planning cycle share.

use std::{collections::HashMap, time::Instant};

use kerf_api::DriverName;

use crate::{
    actions::{Actions, PendingReason, PendingStatus, PlannedEvent},
    allocator::Allocator,
    cache::{CacheChanges, ClusterCache, NamespacedName, PodSummary},
    clock::Clock,
    nodes::{ClusterTotals, NodeIndex},
    time_budget::TimeBudgets,
};

/// The inputs and outputs of the cycle in progress.
pub struct CycleContext<'a> {
    pub driver: &'a DriverName,
    pub cache: &'a ClusterCache,
    pub changes: &'a CacheChanges,
    /// Whether the set of devices that any GPU could publish has changed.
    pub has_inventory_changed: bool,
    pub node_index: &'a mut NodeIndex,
    pub totals: &'a ClusterTotals,
    pub allocator: &'a mut Allocator,
    pub time_budgets: &'a mut TimeBudgets,
    pub actions: Actions,
    pub now: Instant,
    pub clock: &'a dyn Clock,
    pub pending_statuses: &'a mut HashMap<NamespacedName, PendingStatus>,
}

impl CycleContext<'_> {
    /// Records why `pod` is pending, and emits an event if `reason` or `message` has changed.
    pub fn set_pending_reason(&mut self, pod: &PodSummary, reason: PendingReason, message: &str) {
        if self
            .pending_statuses
            .get(&pod.name)
            .is_none_or(|status| status.reason != reason || status.message != message)
        {
            self.pending_statuses
                .insert(pod.name.clone(), PendingStatus::new(reason, message));
            self.actions
                .events
                .push(PlannedEvent::for_pending_pod(pod, reason, message.into()));
        }
    }

    /// Records that `pod` no longer waits for Kerf.
    pub fn clear_pending_reason(&mut self, pod: &NamespacedName) {
        self.pending_statuses.remove(pod);
    }
}
