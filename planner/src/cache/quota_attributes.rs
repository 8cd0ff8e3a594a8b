//! The attributes of a pod that quota scopes and HAMi's quota keys read.

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kerf_api::{
    extended_resources::{self, GPU, HAMI_CORES, HAMI_MEMORY},
    parse_quantity,
};
use serde_json::Value;

/// Computed once per pod update.
#[derive(Default, PartialEq)]
pub struct QuotaAttributes {
    pub has_deadline: bool,
    pub is_best_effort: bool,
    pub has_cross_namespace_affinity: bool,
    pub priority_class: Option<String>,
    /// The pod's requests to HAMi's device plugin, summed over its GPUs.
    pub hami_memory: u64,
    pub hami_cores: u64,
}

impl QuotaAttributes {
    pub fn from_pod(pod: &Pod, spec: &PodSpec) -> Self {
        let sum_over_gpus = |resource: &str| {
            let limits = spec
                .containers
                .iter()
                .filter_map(|container| container.resources.as_ref()?.limits.as_ref());
            let amounts = limits.filter_map(|limits| {
                let per_gpu = extended_resources::convert_to_mib(
                    limits.get(resource).and_then(parse_quantity)?,
                );
                Some((per_gpu * limits.get(GPU).and_then(parse_quantity).unwrap_or(1.0)) as u64)
            });
            amounts.fold(0, u64::saturating_add)
        };
        Self {
            has_deadline: spec.active_deadline_seconds.is_some(),
            is_best_effort: pod
                .status
                .as_ref()
                .is_some_and(|status| status.qos_class.as_deref() == Some("BestEffort")),
            has_cross_namespace_affinity: has_cross_namespace_affinity(&serde_json::json!(
                spec.affinity
            )),
            priority_class: spec
                .priority_class_name
                .clone()
                .filter(|class| !class.is_empty()),
            hami_memory: sum_over_gpus(HAMI_MEMORY),
            hami_cores: sum_over_gpus(HAMI_CORES),
        }
    }
}

fn has_cross_namespace_affinity(affinity: &Value) -> bool {
    match affinity {
        Value::Array(terms) => terms.iter().any(has_cross_namespace_affinity),
        Value::Object(fields) => fields.iter().any(|(name, inner)| {
            ["namespaces", "namespaceSelector"].contains(&&**name)
                || has_cross_namespace_affinity(inner)
        }),
        _ => false,
    }
}
