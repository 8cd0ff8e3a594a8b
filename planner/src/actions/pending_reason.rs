//! Why a pod is pending. Tenants read the messages, so they never name other claims or pods.

use std::fmt;

use super::event_reason::EventReason;
use crate::allocator::AllocationFailure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PendingReason {
    NoDriver,
    NoMatch,
    BadSelector,
    TooLarge,
    InUse,
    Fragmented,
    OutOfService,
    OverQuota,
    NodeConstraints,
    Preparing,
    Stranded,
}

impl PendingReason {
    pub const ALL: [Self; 11] = [
        Self::NoDriver,
        Self::NoMatch,
        Self::BadSelector,
        Self::TooLarge,
        Self::InUse,
        Self::Fragmented,
        Self::OutOfService,
        Self::OverQuota,
        Self::NodeConstraints,
        Self::Preparing,
        Self::Stranded,
    ];

    pub fn event_reason(self) -> EventReason {
        match self {
            Self::OverQuota => EventReason::OverGpuQuota,
            Self::Preparing => EventReason::PreparingGpu,
            Self::Stranded => EventReason::GpuStranded,
            _ => EventReason::WaitingForGpu,
        }
    }
}

/// Users see these names in the metric label `cause`, in an event's `action`, and in `kubectl kerf explain`.
impl fmt::Display for PendingReason {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::NoDriver => "NoDriver",
            Self::NoMatch => "NoMatch",
            Self::BadSelector => "BadSelector",
            Self::TooLarge => "TooLarge",
            Self::InUse => "InUse",
            Self::Fragmented => "Fragmented",
            Self::OutOfService => "OutOfService",
            Self::OverQuota => "OverQuota",
            Self::NodeConstraints => "NodeConstraints",
            Self::Preparing => "Preparing",
            Self::Stranded => "Stranded",
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct PendingStatus {
    pub reason: PendingReason,
    pub message: String,
}

impl PendingStatus {
    pub fn new(reason: PendingReason, message: impl Into<String>) -> Self {
        Self {
            reason,
            message: message.into(),
        }
    }

    /// `failure` is the most specific failure among the nodes, or `None` if the pod's constraints allow no node.
    pub fn from_failure(
        failure: Option<AllocationFailure>,
        has_gpus: bool,
        has_excluded_nodes: bool,
    ) -> Self {
        let (pending_reason, message) = match failure {
            _ if !has_gpus => (
                PendingReason::NoDriver,
                "no node has GPUs that Kerf can use; add one, or ask an administrator to run `kubectl kerf doctor`",
            ),
            None if has_excluded_nodes => (
                PendingReason::NodeConstraints,
                "matching devices were published, but the scheduler did not bind the pod to their node",
            ),
            None => (
                PendingReason::NodeConstraints,
                "no node with GPUs matches the pod's node selector, affinity, tolerations and resource requests; relax those constraints",
            ),
            Some(AllocationFailure::NoSuchDevice(request)) => {
                let advice = "check the profile, selectors or GPU annotations that it names, and any GpuPolicy";
                return Self::new(
                    PendingReason::NoMatch,
                    format!(
                        "request {request:?} matches no GPU, partition or share that the pod's nodes can offer; {advice}"
                    ),
                );
            }
            Some(AllocationFailure::TooLarge(max_memory, request)) => {
                let max_mib = max_memory.to_mib();
                return Self::new(
                    PendingReason::TooLarge,
                    format!(
                        "request {request:?} asks for more than any device that it matches has; the largest has {max_mib}Mi"
                    ),
                );
            }
            Some(AllocationFailure::TooFewDevices) => (
                PendingReason::TooLarge,
                "no node has enough GPUs for the claims' counts and constraints, even when idle; ask for fewer",
            ),
            Some(AllocationFailure::InUse) => (
                PendingReason::InUse,
                "the GPUs that could serve the claims are in use; wait, or ask for less",
            ),
            Some(AllocationFailure::Fragmented) => (
                PendingReason::Fragmented,
                "a GPU has enough free memory slices, but is fragmented by partitions that are in use; wait, or ask for a smaller profile",
            ),
            Some(AllocationFailure::OutOfService) => (
                PendingReason::OutOfService,
                "a GPU that could serve the claims is out of service, and any others are in use; wait for its return",
            ),
            Some(AllocationFailure::SelectorTimeout) => (
                PendingReason::BadSelector,
                "its selectors take too long to evaluate; make them simpler, and create the claim again",
            ),
            Some(AllocationFailure::BadSelector(reason)) => {
                return Self::new(
                    PendingReason::BadSelector,
                    format!(
                        "a selector cannot be evaluated: {reason}; correct it, and create the claim again"
                    ),
                );
            }
        };
        Self::new(pending_reason, message)
    }
}
