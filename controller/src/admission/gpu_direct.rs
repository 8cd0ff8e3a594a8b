//! Warns about containers that request devices through NVIDIA Container Toolkit variables that Kerf
//! does not honor.

use std::collections::BTreeMap;

use kerf_api::GpuDirect;
use kerf_planner::json_edit::list_containers;
use serde_json::Value;

/// The toolkit's other device variables, each with its alternative.
const UNSUPPORTED_VARIABLES: [(&str, &str); 2] = [
    (
        "NVIDIA_MOFED",
        "request InfiniBand devices from an RDMA device plugin",
    ),
    (
        "NVIDIA_NVSWITCH",
        "only Fabric Manager needs the switches' devices, in a privileged pod",
    ),
];

/// For each feature that some GPU node does not provide, the name of one such node.
pub type MissingFeatures = BTreeMap<GpuDirect, String>;

/// An NVIDIA Container Toolkit variable that causes a warning when it is set to `enabled`.
pub struct IneffectiveVariable {
    pub name: &'static str,
    pub reason: String,
}

pub fn list_ineffective_variables(missing: &MissingFeatures) -> Vec<IneffectiveVariable> {
    let describe_missing = |(feature, node): (&GpuDirect, &String)| {
        let reason = format!(
            "has no effect on nodes such as {node}; that needs gpuDirect.{}=true in Kerf's chart, and the {} kernel module",
            feature.as_str(),
            feature.get_node_prefix(),
        );
        IneffectiveVariable {
            name: feature.get_toolkit_variable(),
            reason,
        }
    };
    let unsupported = UNSUPPORTED_VARIABLES.map(|(name, advice)| IneffectiveVariable {
        name,
        reason: format!("has no effect; {advice}"),
    });
    missing
        .iter()
        .map(describe_missing)
        .chain(unsupported)
        .collect()
}

pub fn list_warnings(pod: &Value, missing: &MissingFeatures) -> Vec<String> {
    let mut warnings = Vec::new();
    for IneffectiveVariable { name, reason } in list_ineffective_variables(missing) {
        for container in list_containers(pod) {
            let mut variables = container["env"].as_array().into_iter().flatten();
            if variables.any(|variable| variable["name"] == name && variable["value"] == "enabled")
            {
                warnings.push(format!("container {}: {name} {reason}", container["name"]));
            }
        }
    }
    warnings
}
