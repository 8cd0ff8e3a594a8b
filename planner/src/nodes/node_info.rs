//! A node's GPUs and their allocations, derived from the cluster cache.

use std::sync::Arc;

use kerf_api::{
    DriverName, Gpu, GpuIndex,
    crd::{GpuNode, Rules},
};

use crate::{
    allocator::GpuState,
    cache::{
        AllocatedDevice, ClaimSummary, ClusterCache, NodeName, NodeSummary, ResourceList,
        combine_resources,
    },
};

/// Identifies one GPU in the cluster.
#[derive(PartialEq, Eq, Hash)]
pub struct GpuKey {
    pub node: NodeName,
    pub index: GpuIndex,
}

#[derive(Clone)]
pub struct NodeInfo {
    pub node: Arc<NodeSummary>,
    pub gpu_node: Arc<GpuNode>,
    pub gpu_states: Vec<GpuState>,
    pub claimed_devices: Vec<ClaimedDevice>,
    pub stranded: Vec<StrandedClaim>,
    /// Allocatable resources minus the requests of the node's pods.
    pub free_resources: ResourceList,
}

/// An allocated device and its claim, whether or not the device can be prepared.
#[derive(Clone)]
pub struct ClaimedDevice {
    pub claim: Arc<ClaimSummary>,
    pub device: AllocatedDevice,
}

/// A claim with a device that cannot be prepared.
#[derive(Clone)]
pub struct StrandedClaim {
    pub claim: Arc<ClaimSummary>,
    pub reason: String,
    /// Set if the cause is this GPU's health.
    pub failed_gpu: Option<GpuIndex>,
}

impl NodeInfo {
    /// Returns the nodes in name order.
    pub fn list_from_cache(cache: &ClusterCache, driver: &DriverName) -> Vec<Self> {
        cache
            .gpu_nodes
            .keys()
            .filter_map(|name| Self::from_cache(cache, name, driver))
            .collect()
    }

    /// Returns `None` unless the Node exists and its GpuNode has a status.
    pub fn from_cache(cache: &ClusterCache, name: &NodeName, driver: &DriverName) -> Option<Self> {
        let gpu_node = cache.gpu_nodes.get(name)?;
        let node = cache.nodes.get(name)?;
        let status = gpu_node.status.as_ref()?;
        let gpu_states = status.gpus.iter().map(|(index, gpu_status)| {
            let plan = gpu_node
                .spec
                .get_plan(*index, &gpu_status.gpu, status.features);
            let mut gpu_state =
                GpuState::new(*index, gpu_status.gpu.clone(), plan, status.features);
            gpu_state.has_reconfiguration_error = gpu_status.reconfiguration_error.is_some();
            gpu_state.health = status.health.get(index).cloned().unwrap_or_default();
            gpu_state
        });
        let claimed_devices = cache.list_node_claims(name).flat_map(|claim| {
            claim.list_devices(driver).map(|device| ClaimedDevice {
                claim: claim.clone(),
                device: device.clone(),
            })
        });
        let mut node_info = Self {
            node: node.clone(),
            gpu_node: gpu_node.clone(),
            gpu_states: gpu_states.collect(),
            claimed_devices: claimed_devices.collect(),
            stranded: Vec::new(),
            free_resources: node.allocatable.clone(),
        };
        cache
            .list_node_pods(name)
            .for_each(|pod| node_info.reserve_resources(&pod.requests));
        node_info.add_allocations(cache);
        for gpu_state in &mut node_info.gpu_states {
            let matching_policies = cache.policies.values().filter(|policy| {
                policy
                    .selector
                    .selects(&node.labels, gpu_state.index, Some(&gpu_state.gpu))
            });
            gpu_state.apply_policy(matching_policies.fold(Rules::default(), |rules, policy| {
                rules.overridden_by(&policy.rules)
            }));
        }
        Some(node_info)
    }

    pub fn name(&self) -> &NodeName {
        &self.node.name
    }

    pub fn get_gpu_state(&self, index: GpuIndex) -> Option<&GpuState> {
        self.gpu_states
            .iter()
            .find(|gpu_state| gpu_state.index == index)
    }

    pub fn get_gpu(&self, index: GpuIndex) -> Option<&Gpu> {
        self.get_gpu_state(index).map(|gpu_state| &gpu_state.gpu)
    }

    pub fn list_claimed_devices(&self, index: GpuIndex) -> impl Iterator<Item = &ClaimedDevice> {
        self.claimed_devices
            .iter()
            .filter(move |claimed| claimed.device.gpu == index)
    }

    pub fn reserve_resources(&mut self, requests: &ResourceList) {
        combine_resources(&mut self.free_resources, requests, |free, requested| {
            free - requested
        });
    }

    /// Of two conflicting allocations, that of a started pod takes precedence, and then that of a
    /// published device.
    fn add_allocations(&mut self, cache: &ClusterCache) {
        let mut claimed_devices = Vec::from_iter(self.claimed_devices.iter().map(|claimed| {
            let ClaimedDevice { claim, device } = claimed;
            let is_unstarted = !cache.list_consumers(claim).any(|pod| pod.has_started);
            let is_unpublished = !self
                .get_gpu_state(device.gpu)
                .is_some_and(|gpu_state| gpu_state.plan.devices.contains(&device.gpu_device));
            (
                (is_unstarted, is_unpublished, claim.created, &claim.uid),
                claimed,
            )
        }));
        claimed_devices.sort_by_key(|(precedence, _)| *precedence);
        for ((is_unstarted, ..), ClaimedDevice { claim, device }) in claimed_devices {
            let out_of_service = ("its GPU is out of service", Some(device.gpu));
            // A claim can be prepared as soon as the fabric is ready, so it is not stranded.
            let is_prepare_blocked = |gpu_state: &GpuState| {
                gpu_state
                    .health
                    .blocks_prepare(Some(&gpu_state.gpu), device.gpu_device)
                    && !gpu_state.health.is_waiting_for_fabric()
            };
            let (reason, failed_gpu) = match self
                .gpu_states
                .iter_mut()
                .find(|gpu_state| gpu_state.index == device.gpu)
            {
                None => out_of_service,
                Some(gpu_state) if is_unstarted && is_prepare_blocked(gpu_state) => out_of_service,
                Some(gpu_state)
                    if is_unstarted
                        && !gpu_state.fits_with(
                            &gpu_state.allocations,
                            gpu_state.build_allocation(device),
                        ) =>
                {
                    ("its GPU has a conflicting concurrent allocation", None)
                }
                Some(gpu_state) => {
                    gpu_state
                        .allocations
                        .push(gpu_state.build_allocation(device));
                    continue;
                }
            };
            let reason = format!(
                "device {} cannot be prepared, because {reason}",
                device.name
            );
            self.stranded.push(StrandedClaim {
                claim: claim.clone(),
                reason,
                failed_gpu,
            });
        }
    }
}
