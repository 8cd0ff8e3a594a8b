//! The annotation in which the admission webhook records how it translated a pod.

mod device_kind;
mod gpu_filter;

use std::collections::BTreeMap;

use kube::{Resource, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::{
    device_kind::{DeviceKind, ExtendedResources, MAX_CLAIM_DEVICES, ShareMemory},
    gpu_filter::{GpuFilter, parse_mig_mode},
};
use crate::keys::TRANSLATED_KEY;

/// Only the webhook can write this annotation. Later releases must read it, so the serialized names
/// must not change.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TranslationAnnotation {
    /// The extended resources that were removed from each container.
    pub resources: BTreeMap<String, ExtendedResources>,
    /// The usage that a ResourceQuota would have counted for `resources`, with memory in MiB.
    pub counted: BTreeMap<String, u64>,
    pub claims: Vec<TranslatedClaim>,
    pub filter: GpuFilter,
    /// The `nodeName` that was replaced by a node affinity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct TranslatedClaim {
    pub name: String,
    pub kind: DeviceKind,
    pub count: usize,
}

impl TranslationAnnotation {
    pub fn from_pod(pod: &Value) -> Option<Self> {
        pod["metadata"]["labels"].get(TRANSLATED_KEY)?;
        serde_json::from_str(pod["metadata"]["annotations"][TRANSLATED_KEY].as_str()?).ok()
    }
}

/// The annotation is trusted only if the label is also present, because the label triggers the
/// webhook that protects it.
pub fn get_translation_annotation(object: &impl Resource) -> Option<&String> {
    object
        .annotations()
        .get(TRANSLATED_KEY)
        .filter(|_| object.labels().contains_key(TRANSLATED_KEY))
}
