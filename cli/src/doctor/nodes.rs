//! Checks of the nodes.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use kerf_api::{driver_http::Setup, health::FaultCode};
use kerf_planner::cache::{ClusterCache, has_condition};
use kube::ResourceExt;

use super::{
    control_plane::{MIN_KUBERNETES_VERSION, parse_kubernetes_version},
    finding::{Check, Finding, Level},
};
use crate::{
    api_error::format_error,
    client::{DriverResponse, get_node_name},
};

type SetupResponses = [DriverResponse<Setup>];

struct NodeSetup<'a> {
    node: &'a str,
    setup: &'a Setup,
}

fn list_gpu_node_setups(setups: &SetupResponses) -> impl Iterator<Item = NodeSetup<'_>> {
    setups.iter().filter_map(
        |DriverResponse {
             node,
             result: setup,
         }| {
            Some(NodeSetup {
                node,
                setup: setup.as_ref().ok().filter(|setup| setup.has_nvidia_cards)?,
            })
        },
    )
}

pub fn check_drivers(pods: &[Pod], setups: &SetupResponses) -> Vec<Finding> {
    let mut check = Check::new("drivers");
    let plugin_version = env!("CARGO_PKG_VERSION");
    if pods.is_empty() {
        check.add_finding(
            Level::Error,
            None,
            "kerf-driver runs on no node",
            "check driver.nodeSelector and driver.tolerations, and the events of the DaemonSet",
        );
    }
    for (
        pod,
        DriverResponse {
            node,
            result: setup,
        },
    ) in pods.iter().zip(setups)
    {
        let inspect_hint = format!(
            "see `kubectl -n {} describe pod {}` and its log",
            pod.namespace().unwrap_or_default(),
            pod.name_any()
        );
        match setup {
            _ if !has_condition(pod, "Ready", "True") => check.add_finding(
                Level::Error,
                Some(node),
                "kerf-driver is not ready",
                inspect_hint,
            ),
            Err(error) => {
                let fix = format!(
                    "the API server must reach its port 8080, and you must be allowed to get pods/proxy: {}",
                    format_error(error)
                );
                check.add_finding(
                    Level::Warning,
                    Some(node),
                    "kerf-driver could not be queried, so its node is not fully checked",
                    fix,
                );
            }
            Ok(setup) if setup.version != plugin_version => check.add_finding(
                Level::Warning,
                Some(node),
                format!(
                    "kerf-driver is {}, and this plugin {plugin_version}",
                    setup.version
                ),
                "upgrade them to the same version",
            ),
            Ok(_) => {}
        }
    }
    check.into_findings(format!("{plugin_version}; nodes: {}", pods.len()))
}

pub fn check_kubelets(cache: &ClusterCache) -> Vec<Finding> {
    let mut check = Check::new("kubelets");
    for node in cache
        .gpu_nodes
        .keys()
        .filter_map(|name| cache.nodes.get(name))
    {
        let text = &node.kubelet_version;
        if parse_kubernetes_version(text).is_some_and(|version| version < MIN_KUBERNETES_VERSION) {
            check.add_finding(
                Level::Error,
                Some(&node.name),
                format!("kubelet {text} hangs on DRA drivers that have been idle"),
                format!("upgrade it to {MIN_KUBERNETES_VERSION} or later"),
            );
        }
    }
    check.into_findings(format!("{MIN_KUBERNETES_VERSION} or later"))
}

pub fn check_driver_roots(setups: &SetupResponses) -> Vec<Finding> {
    let mut check = Check::new("nvidia");
    for NodeSetup { node, setup } in list_gpu_node_setups(setups) {
        let Some(waiting) = &setup.waiting else {
            continue;
        };
        let (reason, fix) = waiting
            .split_once("; ")
            .unwrap_or((waiting, "see the log of the node's kerf-driver"));
        check.add_finding(Level::Error, Some(node), reason, fix);
    }
    if list_gpu_node_setups(setups).next().is_none() {
        let fix = if setups.iter().all(|response| response.result.is_ok()) {
            "add a node with GPUs, or make driver.nodeSelector match it"
        } else {
            "first fix the drivers that could not be queried"
        };
        check.add_finding(
            Level::Warning,
            None,
            "no driver has reported an NVIDIA GPU",
            fix,
        );
    }
    let roots = BTreeSet::from_iter(
        list_gpu_node_setups(setups)
            .filter_map(|NodeSetup { setup, .. }| setup.driver_root.as_deref()),
    );
    check.into_findings(format!(
        "the driver root is {}",
        Vec::from_iter(roots).join(" or ")
    ))
}

pub fn check_runtimes(
    cache: &ClusterCache,
    drivers: &[Pod],
    setups: &SetupResponses,
) -> Vec<Finding> {
    let mut check = Check::new("runtime");
    let mut unknown_count = 0;
    // /var/run is a symbolic link to /run.
    let normalize_path = |path: &str| {
        path.trim_start_matches("/var")
            .trim_end_matches('/')
            .to_owned()
    };
    for NodeSetup { node, setup } in list_gpu_node_setups(setups) {
        let volumes = drivers
            .iter()
            .filter(|pod| get_node_name(pod) == node)
            .flat_map(|pod| {
                pod.spec
                    .iter()
                    .flat_map(|spec| spec.volumes.iter().flatten())
            });
        let cdi_directory = volumes
            .filter(|volume| volume.name == "cdi")
            .find_map(|volume| Some(&volume.host_path.as_ref()?.path));
        match (setup.is_cdi_enabled, cdi_directory) {
            (Some(false), _) => {
                let fix = r#"set enable_cdi = true under [plugins."io.containerd.grpc.v1.cri"] in its configuration, and restart it"#;
                check.add_finding(
                    Level::Error,
                    Some(node),
                    "containerd has CDI off, so containers start without their GPUs",
                    fix,
                );
            }
            (_, Some(cdi_directory))
                if !setup.cdi_dirs.is_empty()
                    && setup.cdi_dirs.iter().all(|directory| {
                        normalize_path(directory) != normalize_path(cdi_directory)
                    }) =>
            {
                check.add_finding(
                    Level::Error,
                    Some(node),
                    format!("containerd does not read CDI specs in {cdi_directory}"),
                    format!("set cdiDir to one of {}", setup.cdi_dirs.join(", ")),
                );
            }
            (None, _) => unknown_count += 1,
            _ => {}
        }
    }
    for node in cache.gpu_nodes.values().filter(|node| {
        node.status
            .as_ref()
            .is_some_and(|status| status.has_visible_devices_bypass)
    }) {
        let fix =
            "set accept-nvidia-visible-devices-envvar-when-unprivileged = false in its config.toml";
        check.add_finding(
            Level::Warning,
            Some(&node.name_any()),
            "NVIDIA's container runtime can give pods GPUs without a claim",
            fix,
        );
    }
    check.into_findings(match unknown_count {
        0 => "CDI is on".into(),
        _ => {
            format!("no runtime says that CDI is off; those that do not say, such as CRI-O: {unknown_count}")
        }
    })
}

pub fn check_plugin_conflicts(cache: &ClusterCache) -> Vec<Finding> {
    let mut check = Check::new("rivals");
    for node in cache.gpu_nodes.values() {
        let faults = node
            .status
            .iter()
            .flat_map(|status| status.health.values())
            .flat_map(|health| &health.faults);
        for (conflict, fix) in faults
            .filter(|fault| fault.code == FaultCode::CONTESTED)
            .filter_map(|fault| fault.detail.split_once("; "))
        {
            check.add_finding(
                Level::Warning,
                Some(&node.name_any()),
                format!("Kerf withholds a GPU, because {conflict}"),
                fix,
            );
        }
    }
    check.into_findings("no other plugin advertises these GPUs")
}

pub fn check_persistence(setups: &SetupResponses) -> Vec<Finding> {
    let mut check = Check::new("persistence");
    for NodeSetup { node, .. } in list_gpu_node_setups(setups)
        .filter(|NodeSetup { setup, .. }| !setup.non_persistent_gpus.is_empty())
    {
        check.add_finding(
            Level::Warning,
            Some(node),
            "persistence mode is off, so GPUs open slowly and a hung one is detected later",
            "enable nvidia-persistenced on the node, or run `nvidia-smi -pm 1`",
        );
    }
    check.into_findings("no GPU has persistence mode off")
}

pub fn check_fabric(cache: &ClusterCache) -> Vec<Finding> {
    let mut check = Check::new("fabric");
    for node in cache.gpu_nodes.values() {
        for health in node.status.iter().flat_map(|status| status.health.values()) {
            let level = if health.is_waiting_for_fabric() {
                Level::Error
            } else {
                Level::Warning
            };
            let faults = health
                .faults
                .iter()
                .filter(|fault| fault.code == FaultCode::FABRIC);
            for (cause, fix) in faults.filter_map(|fault| fault.detail.split_once("; ")) {
                let message = format!("GPUs are not registered with the NVSwitch fabric: {cause}");
                check.add_finding(level, Some(&node.name_any()), message, fix);
            }
        }
    }
    check.into_findings("no GPU waits for an NVSwitch fabric")
}

pub fn check_health(cache: &ClusterCache) -> Vec<Finding> {
    let mut check = Check::new("gpus");
    let mut in_service_count = 0;
    for node in cache.gpu_nodes.values() {
        for (index, health) in node.status.iter().flat_map(|status| &status.health) {
            if !health.state.is_in_service()
                && !health.has_fault(|fault_code| *fault_code == FaultCode::CONTESTED)
            {
                check.add_finding(
                    Level::Warning,
                    Some(&format!("{}/{index}", node.name_any())),
                    format!("GPUs are {}", health.state),
                    "`kubectl kerf gpus -o wide` says why",
                );
            }
            in_service_count += usize::from(health.state.is_in_service());
        }
    }
    check.into_findings(format!("in service: {in_service_count}"))
}
