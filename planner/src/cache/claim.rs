//! The cached summary of a ResourceClaim.

use k8s_openapi::{
    api::{
        core::v1::NodeSelector,
        resource::v1::{DeviceClaim, DeviceRequestAllocationResult, ResourceClaim},
    },
    jiff::Timestamp,
};
use kerf_api::{
    Bytes, DriverName, GpuDevice, GpuIndex, Percent,
    resource_slice::{CORES, MEMORY, get_consumed_capacity},
};
use kube::ResourceExt;

use super::{
    gpu_amount::GpuAmount,
    name::{NamespacedName, NodeName},
};
use crate::{keys::CLOSED_LABEL, translation_annotation::get_translation_annotation};

#[derive(Clone, PartialEq)]
pub struct ClaimSummary {
    pub name: NamespacedName,
    pub uid: String,
    pub created: Option<Timestamp>,
    /// `spec.devices`, or `None` once the claim is allocated.
    pub pending_request: Option<DeviceClaim>,
    /// The nodes on which the claim's allocation is usable.
    pub node_selector: Option<NodeSelector>,
    /// The name and UID of each pod in `status.reservedFor`.
    pub consumers: Vec<(NamespacedName, String)>,
    /// The serialized `TranslationAnnotation` of the pod for which the claim was created.
    pub annotation: Option<String>,
    pub is_closed: bool,
    allocation: Option<ClaimAllocation>,
}

/// The devices in a ResourceClaim's allocation result that are named like Kerf's devices.
#[derive(Clone, PartialEq)]
pub struct ClaimAllocation {
    pub node: NodeName,
    /// Pairs of driver name and device.
    devices: Vec<(String, AllocatedDevice)>,
}

/// An allocated device that consumes capacity of its GPU, which excludes admin access.
#[derive(Clone, PartialEq)]
pub struct AllocatedDevice {
    pub name: String,
    pub gpu: GpuIndex,
    pub gpu_device: GpuDevice,
    pub consumed: Option<GpuAmount>,
}

impl AllocatedDevice {
    fn from_result(result: &DeviceRequestAllocationResult) -> Option<Self> {
        let (gpu, gpu_device) = GpuDevice::from_device_name(&result.device)
            .ok()
            .filter(|_| result.admin_access != Some(true))?;
        let consumed = result.consumed_capacity.is_some().then(|| {
            let memory = get_consumed_capacity(result, MEMORY)
                .and_then(|memory| Bytes::try_from(memory).ok());
            let cores = get_consumed_capacity(result, CORES)
                .and_then(|cores| Percent::try_from(cores).ok());
            GpuAmount {
                memory: memory.unwrap_or_default(),
                cores: cores.unwrap_or_default(),
            }
        });
        Some(Self {
            name: result.device.clone(),
            gpu,
            gpu_device,
            consumed,
        })
    }
}

impl ClaimAllocation {
    /// Returns `None` if `claim` is unallocated or consumes no GPU capacity.
    pub fn from_claim(claim: &ResourceClaim) -> Option<Self> {
        let allocation = claim.status.as_ref()?.allocation.as_ref()?;
        let results = allocation.devices.as_ref()?.results.iter().flatten();
        let mut gpus = results
            .filter_map(|result| Some((result, AllocatedDevice::from_result(result)?)))
            .peekable();
        let (first_result, _) = gpus.peek()?;
        // The node selector takes precedence, because a pool name may contain a truncated node name.
        let selected_node = allocation
            .node_selector
            .as_ref()
            .and_then(find_selected_node);
        let node = selected_node
            .or(first_result.pool.split('/').next())?
            .into();
        Some(Self {
            node,
            devices: gpus
                .map(|(result, device)| (result.driver.clone(), device))
                .collect(),
        })
    }

    pub fn list_devices(&self, driver: &DriverName) -> impl Iterator<Item = &AllocatedDevice> {
        self.devices
            .iter()
            .filter(|(device_driver, _)| device_driver == driver.as_str())
            .map(|(_, device)| device)
    }
}

impl ClaimSummary {
    pub fn from_claim(name: NamespacedName, mut claim: ResourceClaim) -> Self {
        let allocation = ClaimAllocation::from_claim(&claim);
        let status = claim.status.take().unwrap_or_default();
        let spec = claim.spec.devices.take().unwrap_or_default();
        let consumers = status.reserved_for.into_iter().flatten();
        Self {
            consumers: consumers
                .map(|consumer| (name.with_name(&consumer.name), consumer.uid))
                .collect(),
            name,
            uid: claim.uid().unwrap_or_default(),
            created: claim.creation_timestamp().map(|time| time.0),
            pending_request: status.allocation.is_none().then_some(DeviceClaim {
                config: None,
                ..spec
            }),
            annotation: get_translation_annotation(&claim).cloned(),
            is_closed: claim.labels().contains_key(CLOSED_LABEL),
            allocation,
            node_selector: status.allocation.and_then(|result| result.node_selector),
        }
    }

    /// The node of the claim's allocated GPUs.
    pub fn node(&self) -> Option<&NodeName> {
        self.allocation.as_ref().map(|allocation| &allocation.node)
    }

    pub fn list_devices(&self, driver: &DriverName) -> impl Iterator<Item = &AllocatedDevice> {
        self.allocation
            .iter()
            .flat_map(|allocation| allocation.list_devices(driver))
    }
}

fn find_selected_node(selector: &NodeSelector) -> Option<&str> {
    let requirement = selector
        .node_selector_terms
        .first()?
        .match_fields
        .as_ref()?
        .first()?;
    requirement
        .values
        .as_ref()?
        .first()
        .filter(|_| requirement.operator == "In")
        .map(String::as_str)
}
