//! The cached summary of a Node.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, Taint};
use kerf_api::{extended_resources, parse_quantity};

use super::{
    name::NodeName,
    resource_list::{ResourceList, parse_resource_list},
};
use crate::keys::REBOOT_CONDITION;

#[derive(PartialEq)]
pub struct NodeSummary {
    pub name: NodeName,
    pub labels: BTreeMap<String, String>,
    /// Includes the `unschedulable` taint of a cordoned node.
    pub taints: Vec<Taint>,
    pub allocatable: ResourceList,
    /// The extended GPU resources that device plugins advertise on the node.
    pub advertised_resources: Vec<String>,
    /// The message of the node's `REBOOT_CONDITION`, if its status is `True`.
    pub reboot_message: Option<String>,
    pub kubelet_version: String,
}

impl NodeSummary {
    pub(super) fn from_node(name: NodeName, node: Node) -> Self {
        let spec = node.spec.unwrap_or_default();
        let status = node.status.unwrap_or_default();
        let cordon_taint = (spec.unschedulable == Some(true)).then(|| Taint {
            key: "node.kubernetes.io/unschedulable".into(),
            effect: "NoSchedule".into(),
            ..Taint::default()
        });
        // Reads `capacity`, because `allocatable` drops to zero whenever a device plugin restarts.
        let capacities = status.capacity.into_iter().flatten();
        let advertised_resources = capacities.filter(|(name, amount)| {
            extended_resources::classify_resource(name).is_some()
                && parse_quantity(amount) != Some(0.0)
        });
        let mut conditions = status.conditions.into_iter().flatten();
        let reboot_condition = conditions
            .find(|condition| condition.type_ == REBOOT_CONDITION && condition.status == "True");
        Self {
            name,
            labels: node.metadata.labels.unwrap_or_default(),
            taints: spec
                .taints
                .into_iter()
                .flatten()
                .chain(cordon_taint)
                .collect(),
            allocatable: parse_resource_list(status.allocatable.as_ref()),
            advertised_resources: advertised_resources.map(|(name, _)| name).collect(),
            reboot_message: reboot_condition.and_then(|condition| condition.message),
            kubelet_version: status.node_info.unwrap_or_default().kubelet_version,
        }
    }
}
