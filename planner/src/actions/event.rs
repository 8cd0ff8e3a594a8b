//! Kubernetes events that a planning cycle emits.

use k8s_openapi::api::core::v1::ObjectReference;

use super::{event_reason::EventReason, pending_reason::PendingReason};
use crate::cache::PodSummary;

pub struct PlannedEvent {
    pub object: ObjectReference,
    pub reason: EventReason,
    pub message: String,
    /// Set if the event explains why a pod is pending.
    pub pending_reason: Option<PendingReason>,
}

impl PlannedEvent {
    pub fn for_pod(pod: &PodSummary, reason: EventReason, message: String) -> Self {
        Self {
            object: pod.to_object_reference(),
            reason,
            message,
            pending_reason: None,
        }
    }

    /// As in the kubelet's events, the node's name is used as its UID.
    pub fn for_node(name: &str, reason: EventReason, message: String) -> Self {
        let name = Some(name.to_owned());
        let object = ObjectReference {
            kind: Some("Node".into()),
            name: name.clone(),
            uid: name,
            ..Default::default()
        };
        Self {
            object,
            reason,
            message,
            pending_reason: None,
        }
    }

    pub fn for_pending_pod(
        pod: &PodSummary,
        pending_reason: PendingReason,
        message: String,
    ) -> Self {
        Self {
            pending_reason: Some(pending_reason),
            ..Self::for_pod(pod, pending_reason.event_reason(), message)
        }
    }

    /// An event is repeated early only if this key changes. Quota messages are excluded, because
    /// their usage figures change with every pod.
    pub fn dedup_key(&self) -> &str {
        if self.pending_reason == Some(PendingReason::OverQuota) {
            self.reason.as_str()
        } else {
            &self.message
        }
    }
}
