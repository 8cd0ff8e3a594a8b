//! The node's GPUs and NVIDIA driver, as discovery reports them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use kerf_api::{Gpu, GpuIndex, PciAddress, Placement, health::Health};
use kerf_nvml::InstanceIds;
use tokio::sync::watch;

use super::{
    device_nodes::DeviceNode, driver_files::DriverFiles, error::DiscoveryError,
    gpu_direct::GpuDirectDevices, graphics::DrmNode, named_file::NamedFile,
};

pub type InventoryReceiver = watch::Receiver<InventoryState>;
pub type InventorySender = watch::Sender<InventoryState>;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum InventoryState {
    /// The first discovery has not finished.
    #[default]
    Pending,
    Failed(DiscoveryError),
    Ready(Arc<Inventory>),
}

impl InventoryState {
    pub fn is_pending(&self) -> bool {
        matches!(self, Self::Pending)
    }

    pub fn as_ready(&self) -> Option<&Inventory> {
        match self {
            Self::Ready(inventory) => Some(inventory),
            Self::Pending | Self::Failed(_) => None,
        }
    }
}

impl From<Result<Inventory, DiscoveryError>> for InventoryState {
    fn from(result: Result<Inventory, DiscoveryError>) -> Self {
        result.map_or_else(Self::Failed, |inventory| Self::Ready(inventory.into()))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    /// Changes whenever the `nvidia` kernel module is reloaded.
    pub module_instance_id: u64,
    pub root: PathBuf,
    pub nvml: PathBuf,
    pub files: DriverFiles,
    pub sockets: Vec<NamedFile>,
    pub control_nodes: Vec<DeviceNode>,
    /// The DRM nodes of every GPU, whether available or not.
    pub drm_nodes: BTreeMap<GpuIndex, Vec<DrmNode>>,
    pub gpu_direct: GpuDirectDevices,
    pub gpus: BTreeMap<GpuIndex, Gpu>,
    /// The `/dev/nvidiaN` node of each GPU in `gpus`.
    pub gpu_nodes: BTreeMap<GpuIndex, DeviceNode>,
    /// The GPUs that are present but cannot be used, each with an error message.
    pub unavailable_gpus: BTreeMap<GpuIndex, String>,
    /// The PCI addresses of the GPUs in `gpus` and `unavailable_gpus`.
    pub addresses: BTreeMap<GpuIndex, PciAddress>,
    pub health: BTreeMap<GpuIndex, Health>,
    /// The fabric registration errors and persistence modes, as of each GPU's first query.
    pub fabric_faults: BTreeMap<GpuIndex, String>,
    pub persistence_modes: BTreeMap<GpuIndex, bool>,
    /// Every GPU instance, by first memory slice. A `Gpu` lists only the unmanaged ones.
    pub instances: BTreeMap<GpuIndex, BTreeMap<u32, InstanceIds>>,
    pub has_visible_devices_bypass: bool,
    pub capabilities_major: Option<u32>,
    /// The capability nodes of each GPU instance that CUDA can use, by first memory slice.
    pub capabilities: BTreeMap<(GpuIndex, u32), Vec<DeviceNode>>,
    /// The GPUs whose MIG mode is changing, and the errors of those that cannot be reconfigured.
    pub switching: BTreeSet<GpuIndex>,
    pub reconfiguration_errors: BTreeMap<GpuIndex, String>,
}

impl Inventory {
    pub fn get_gpu(&self, index: GpuIndex) -> Option<&Gpu> {
        self.gpus.get(&index)
    }

    pub fn find_placement(&self, index: GpuIndex, instance_id: u32) -> Option<Placement> {
        self.instances
            .get(&index)?
            .values()
            .find(|ids| ids.id == instance_id)
            .map(|ids| ids.placement)
    }

    pub fn insert_gpu(&mut self, index: GpuIndex, gpu: Gpu) {
        self.gpu_nodes.insert(index, DeviceNode::for_gpu(gpu.minor));
        self.gpus.insert(index, gpu);
    }

    /// The nodes that a container gets whichever GPUs it has.
    pub fn list_common_nodes(&self) -> impl Iterator<Item = &DeviceNode> {
        self.control_nodes.iter().chain(&self.gpu_direct.nodes)
    }

    /// Whether NVML calls for the GPU are likely to fail or hang.
    pub fn is_unresponsive(&self, index: GpuIndex) -> bool {
        self.unavailable_gpus.contains_key(&index)
            || self.health.get(&index).is_some_and(Health::is_unresponsive)
    }
}
