//! Matches pods against the scopes of a ResourceQuota.

use k8s_openapi::api::core::v1::ResourceQuota;

use crate::cache::QuotaAttributes;

/// An unknown scope matches every pod.
pub fn matches_scopes(quota: &ResourceQuota, pod: &QuotaAttributes) -> bool {
    let Some(quota) = &quota.spec else {
        return true;
    };
    let class = pod.priority_class.as_ref();
    let unconditional = quota
        .scopes
        .iter()
        .flatten()
        .map(|scope| (&**scope, "Exists", &None));
    let selected = quota
        .scope_selector
        .iter()
        .flat_map(|selector| selector.match_expressions.iter().flatten());
    unconditional
        .chain(selected.map(|requirement| {
            (
                &*requirement.scope_name,
                &*requirement.operator,
                &requirement.values,
            )
        }))
        .all(|(scope, operator, values)| {
            let is_listed = values.iter().flatten().any(|value| Some(value) == class);
            match (scope, operator) {
                ("Terminating", _) => pod.has_deadline,
                ("NotTerminating", _) => !pod.has_deadline,
                ("BestEffort", _) => pod.is_best_effort,
                ("NotBestEffort", _) => !pod.is_best_effort,
                ("PriorityClass", "In") => is_listed,
                ("PriorityClass", "NotIn") => !is_listed,
                ("PriorityClass", operator) => class.is_some() == (operator == "Exists"),
                ("CrossNamespacePodAffinity", _) => pod.has_cross_namespace_affinity,
                _ => true,
            }
        })
}
