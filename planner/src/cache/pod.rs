//! The cached summary of a Pod.

use std::cmp::Reverse;

use k8s_openapi::{
    api::core::v1::{ObjectReference, Pod, PodSpec},
    jiff::Timestamp,
};
use kube::ResourceExt;

use super::{
    name::{NamespacedName, NodeName},
    node_constraints::NodeConstraints,
    quota_attributes::QuotaAttributes,
    resource_list::{ResourceList, compute_pod_requests},
};
use crate::{
    keys::QUOTA_GATE,
    translation_annotation::{TranslationAnnotation, get_translation_annotation},
};

/// Orders pending pods: highest priority first, then oldest, then by name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    priority: Reverse<Option<i32>>,
    created: Option<Timestamp>,
    pub pod: NamespacedName,
}

#[derive(Default, PartialEq)]
pub struct PodSummary {
    pub name: NamespacedName,
    pub uid: String,
    priority: Option<i32>,
    created: Option<Timestamp>,
    pub node: Option<NodeName>,
    pub requests: ResourceList,
    /// `None` for a claim that has not been generated from its template yet.
    pub claims: Vec<Option<NamespacedName>>,
    /// Set only if the pod has claims and the scheduler has marked it unschedulable.
    pub node_constraints: Option<Box<NodeConstraints>>,
    pub annotation: Option<Box<TranslationAnnotation>>,
    pub quota_attributes: QuotaAttributes,
    pub is_gated: bool,
    pub has_started: bool,
    pub is_deleted: bool,
    /// Whether the pod has a controlling owner, which would replace it after an eviction.
    pub has_controller: bool,
}

impl PodSummary {
    pub fn from_pod(name: NamespacedName, pod: &Pod) -> Self {
        let default_spec = PodSpec::default();
        let spec = pod.spec.as_ref().unwrap_or(&default_spec);
        let is_deleted = pod.metadata.deletion_timestamp.is_some();
        let gates = spec.scheduling_gates.as_deref().unwrap_or_default();
        let list_statuses = || {
            pod.status
                .iter()
                .flat_map(|status| status.resource_claim_statuses.iter().flatten())
        };
        let claims = Vec::from_iter(spec.resource_claims.iter().flatten().map(|reference| {
            let find_generated_name = || {
                list_statuses()
                    .find(|status| status.name == reference.name)?
                    .resource_claim_name
                    .as_deref()
            };
            reference
                .resource_claim_name
                .as_deref()
                .or_else(find_generated_name)
                .map(|claim| name.with_name(claim))
        }));
        let is_unschedulable = spec.node_name.is_none()
            && !claims.is_empty()
            && gates.is_empty()
            && !is_deleted
            && has_condition(pod, "PodScheduled", "False");
        Self {
            name,
            uid: pod.uid().unwrap_or_default(),
            priority: spec.priority,
            created: pod.creation_timestamp().map(|time| time.0),
            node: spec.node_name.as_deref().map(Into::into),
            requests: compute_pod_requests(spec),
            claims,
            node_constraints: is_unschedulable.then(|| NodeConstraints::from_spec(spec).into()),
            annotation: get_translation_annotation(pod)
                .and_then(|annotation| serde_json::from_str(annotation).ok()),
            quota_attributes: QuotaAttributes::from_pod(pod, spec),
            is_gated: gates.iter().any(|gate| gate.name == QUOTA_GATE),
            has_started: has_started(pod),
            is_deleted,
            has_controller: pod
                .owner_references()
                .iter()
                .any(|owner| owner.controller == Some(true)),
        }
    }

    pub fn queue_key(&self) -> QueueKey {
        QueueKey {
            priority: Reverse(self.priority),
            created: self.created,
            pod: self.name.clone(),
        }
    }

    pub fn to_object_reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(self.name.namespace.to_string()),
            name: Some(self.name.name.to_string()),
            uid: Some(self.uid.clone()),
            ..Default::default()
        }
    }
}

pub fn has_condition(pod: &Pod, condition_type: &str, value: &str) -> bool {
    pod.status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten())
        .any(|condition| condition.type_ == condition_type && condition.status == value)
}

/// The kubelet creates a pod's sandbox only after preparing its claims.
pub fn has_started(pod: &Pod) -> bool {
    has_condition(pod, "PodReadyToStartContainers", "True")
        || pod
            .status
            .as_ref()
            .is_some_and(|status| status.phase.as_deref() == Some("Running"))
}
