//! Matches nodes against a pod's node selector, node affinity and tolerations.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, PodSpec, Toleration};
use serde::Serialize;

use super::node::NodeSummary;

/// A pod's requirements on a node, other than resource requests and claims.
#[derive(Clone, PartialEq, Serialize)]
pub struct NodeConstraints {
    labels: BTreeMap<String, String>,
    affinity: Option<NodeSelector>,
    tolerations: Vec<Toleration>,
}

impl NodeConstraints {
    pub fn from_spec(pod: &PodSpec) -> Self {
        let affinity = pod.affinity.as_ref().and_then(|affinity| {
            affinity
                .node_affinity
                .as_ref()?
                .required_during_scheduling_ignored_during_execution
                .clone()
        });
        Self {
            labels: pod.node_selector.clone().unwrap_or_default(),
            affinity,
            tolerations: pod.tolerations.clone().unwrap_or_default(),
        }
    }

    pub fn matches_node(&self, node: &NodeSummary) -> bool {
        let tolerations = || {
            self.tolerations.iter().map(
                |Toleration {
                     key,
                     operator,
                     value,
                     effect,
                     ..
                 }| [key, operator, value, effect],
            )
        };
        self.labels
            .iter()
            .all(|(name, value)| node.labels.get(name) == Some(value))
            && self
                .affinity
                .iter()
                .all(|selector| matches_node_selector(selector, node))
            && node.taints.iter().all(|taint| {
                is_tolerated(
                    &taint.key,
                    taint.value.as_deref(),
                    &taint.effect,
                    tolerations(),
                )
            })
    }
}

pub fn matches_node_selector(selector: &NodeSelector, node: &NodeSummary) -> bool {
    selector.node_selector_terms.iter().any(|term| {
        let labels = term.match_expressions.iter().flatten();
        let fields = term.match_fields.iter().flatten();
        let mut results = labels
            .map(|requirement| {
                matches_requirement(
                    requirement,
                    node.labels.get(&requirement.key).map(String::as_str),
                )
            })
            .chain(fields.map(|requirement| matches_requirement(requirement, Some(&node.name))))
            .peekable();
        results.peek().is_some() && results.all(|matches| matches)
    })
}

fn matches_requirement(requirement: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = || values.iter().any(|listed| Some(&**listed) == value);
    let compare = || {
        Some(
            value?
                .parse::<i64>()
                .ok()?
                .cmp(&values.first()?.parse().ok()?),
        )
    };
    match &*requirement.operator {
        "In" => is_listed(),
        "NotIn" => !is_listed(),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => compare().is_some_and(|ordering| ordering.is_gt()),
        "Lt" => compare().is_some_and(|ordering| ordering.is_lt()),
        _ => false,
    }
}

/// Applies to node taints and device taints. Each toleration is `[key, operator, value, effect]`.
pub fn is_tolerated<'a>(
    key: &str,
    value: Option<&str>,
    effect: &str,
    mut tolerations: impl Iterator<Item = [&'a Option<String>; 4]>,
) -> bool {
    !matches!(effect, "NoSchedule" | "NoExecute")
        || tolerations.any(|fields| {
            let [tolerated_key, operator, tolerated_value, tolerated_effect] =
                fields.map(|field| field.as_deref().unwrap_or_default());
            ["", effect].contains(&tolerated_effect)
                && ["", key].contains(&tolerated_key)
                && (operator == "Exists" || tolerated_value == value.unwrap_or_default())
        })
}
