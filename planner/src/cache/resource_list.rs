//! Arithmetic on the resource requests of pods and the allocatable resources of nodes.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{PodSpec, ResourceRequirements},
    apimachinery::pkg::api::resource::Quantity,
};
use kerf_api::parse_quantity;

pub type ResourceList = BTreeMap<String, f64>;

pub fn parse_resource_list(quantities: Option<&BTreeMap<String, Quantity>>) -> ResourceList {
    quantities
        .into_iter()
        .flatten()
        .filter_map(|(name, quantity)| Some((name.clone(), parse_quantity(quantity)?)))
        .collect()
}

pub fn combine_resources(
    total: &mut ResourceList,
    other: &ResourceList,
    operation: fn(f64, f64) -> f64,
) {
    for (name, amount) in other {
        let total = total.entry(name.clone()).or_default();
        *total = operation(*total, *amount);
    }
}

/// Computes the pod's effective requests. Sidecars run concurrently with all later containers;
/// other init containers run one at a time.
pub fn compute_pod_requests(pod: &PodSpec) -> ResourceList {
    let parse_requests = |resources: &Option<ResourceRequirements>| {
        parse_resource_list(
            resources
                .as_ref()
                .and_then(|resources| resources.requests.as_ref()),
        )
    };
    let mut running = ResourceList::from([("pods".into(), 1.0)]);
    let mut peak = ResourceList::new();
    let add = |a, b| a + b;
    for container in pod.init_containers.iter().flatten() {
        let mut with_container = running.clone();
        combine_resources(
            &mut with_container,
            &parse_requests(&container.resources),
            add,
        );
        combine_resources(&mut peak, &with_container, f64::max);
        if container.restart_policy.as_deref() == Some("Always") {
            running = with_container;
        }
    }
    pod.containers.iter().for_each(|container| {
        combine_resources(&mut running, &parse_requests(&container.resources), add)
    });
    combine_resources(&mut running, &peak, f64::max);
    running.extend(parse_requests(&pod.resources));
    combine_resources(
        &mut running,
        &parse_resource_list(pod.overhead.as_ref()),
        add,
    );
    running
}

pub fn fits_resources(free: &ResourceList, requested: &ResourceList) -> bool {
    requested
        .iter()
        .all(|(name, amount)| *amount == 0.0 || *amount <= free.get(name).unwrap_or(&0.0) + 1e-6)
}
