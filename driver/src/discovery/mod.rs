//! Discovers the node's NVIDIA driver and GPUs, and polls for installs, removals and upgrades.

mod device_nodes;
mod driver_files;
mod driver_root;
mod error;
mod gpu_direct;
mod gpu_indices;
mod graphics;
mod inventory;
mod kernel_module;
mod libraries;
mod mig_capabilities;
mod named_file;
mod nvidia_runtime;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Duration,
};

use kerf_api::{Gpu, GpuDirect, GpuIndex, PciAddress, Version};
use kerf_nvml::{NvmlClient, NvmlGpuInfo, QueryResults, TimeoutKind};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

pub use self::{
    device_nodes::{DeviceNode, get_device_number},
    driver_files::DriverFiles,
    error::DiscoveryError,
    gpu_direct::GpuDirectDevices,
    gpu_indices::GpuIndexStore,
    graphics::DrmNode,
    inventory::{Inventory, InventoryReceiver, InventorySender, InventoryState},
    kernel_module::{has_nvidia_gpus, is_bound},
    libraries::Libraries,
    mig_capabilities::read_capability_nodes,
    named_file::NamedFile,
};
use self::{
    driver_root::{DriverRoot, FileFingerprint},
    error::MIN_DRIVER_BRANCH,
    kernel_module::KernelModule,
};
use crate::{
    config::DiscoveryConfig,
    events::{EventReason, EventSender},
    host_fs::HostFs,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

const MAX_BACKOFF: Duration = Duration::from_secs(60);

/// The host state that is cheap to read and affects the inventory.
#[derive(Clone, PartialEq)]
struct HostSnapshot {
    module: KernelModule,
    root: DriverRoot,
    fingerprint: Vec<Option<FileFingerprint>>,
    sockets: Vec<NamedFile>,
    drm_nodes: BTreeMap<PciAddress, Vec<DrmNode>>,
    gpu_direct: GpuDirectDevices,
    runtime_warning: Option<String>,
}

pub struct Discovery {
    host: HostFs,
    configured_root: Option<PathBuf>,
    allowed_gpu_direct: Vec<GpuDirect>,
    gpu_indices: GpuIndexStore,
    nvml_client: NvmlClient,
    /// The NVML results for the current instance of the kernel module.
    query_results: QueryResults,
}

impl Discovery {
    pub fn new(config: &DiscoveryConfig, gpu_indices: GpuIndexStore) -> Self {
        Self {
            host: HostFs::new(&config.host_root),
            configured_root: config.nvidia_driver_root.clone(),
            allowed_gpu_direct: config.gpu_direct.clone(),

            gpu_indices,
            nvml_client: NvmlClient::new(config.nvml_deadline.into()),
            query_results: QueryResults::new(),
        }
    }

    pub async fn discover_once(mut self) -> Result<Inventory, DiscoveryError> {
        self.build_inventory(&self.take_snapshot(None)?).await
    }

    /// A notification on `rediscovery` retries the unavailable GPUs immediately.
    pub async fn run(
        mut self,
        sender: InventorySender,
        rediscovery: &Notify,
        events: EventSender,
    ) -> ! {
        let mut last_snapshot: Option<HostSnapshot> = None;
        let mut backoff = POLL_INTERVAL;
        let mut retry_at = None;
        loop {
            match self.take_snapshot(last_snapshot.as_ref()) {
                Err(waiting) => {
                    last_snapshot = None;
                    send_inventory(&sender, &events, &self.host, Err(waiting));
                }
                Ok(snapshot)
                    if last_snapshot.as_ref() == Some(&snapshot)
                        && retry_at.is_none_or(|at| Instant::now() < at) => {}
                Ok(snapshot) => {
                    if last_snapshot.as_ref().is_none_or(|last_snapshot| {
                        !last_snapshot.module.is_same_instance(&snapshot.module)
                    }) {
                        self.query_results.clear();
                    }
                    if let Some(warning) = &snapshot.runtime_warning
                        && last_snapshot.as_ref().is_none_or(|last_snapshot| {
                            last_snapshot.runtime_warning != snapshot.runtime_warning
                        })
                    {
                        events.emit_node_event(EventReason::LegacyRuntime, warning.clone());
                    }
                    let result = self.build_inventory(&snapshot).await;
                    backoff = if last_snapshot.as_ref() == Some(&snapshot) {
                        MAX_BACKOFF.min(backoff * 2)
                    } else {
                        POLL_INTERVAL
                    };
                    let is_complete = result
                        .as_ref()
                        .is_ok_and(|inventory| inventory.unavailable_gpus.is_empty());
                    retry_at = (!is_complete).then(|| Instant::now() + backoff);
                    last_snapshot = Some(snapshot);
                    send_inventory(&sender, &events, &self.host, result);
                }
            }
            if timeout(POLL_INTERVAL, rediscovery.notified()).await.is_ok() {
                retry_at = retry_at.map(|_| Instant::now());
            }
        }
    }

    fn take_snapshot(
        &self,
        last_snapshot: Option<&HostSnapshot>,
    ) -> Result<HostSnapshot, DiscoveryError> {
        let module = KernelModule::read(&self.host)?.ok_or(DiscoveryError::NoModule)?;
        if module
            .version
            .parse()
            .is_ok_and(|Version(branch, ..)| branch < MIN_DRIVER_BRANCH)
        {
            return Err(DiscoveryError::TooOld(module.version));
        }
        let root = match last_snapshot {
            Some(last_snapshot)
                if last_snapshot.module.is_same_instance(&module)
                    && self.host.to_local_path(&last_snapshot.root.nvml).exists() =>
            {
                last_snapshot.root.clone()
            }
            _ => DriverRoot::find(&self.host, self.configured_root.as_deref(), &module.version)?,
        };
        let list_drm_nodes = |address: &PciAddress| {
            (
                address.clone(),
                graphics::list_drm_nodes(&self.host, address),
            )
        };
        Ok(HostSnapshot {
            drm_nodes: module.addresses.iter().map(list_drm_nodes).collect(),
            gpu_direct: GpuDirectDevices::find(&self.host, &root, &self.allowed_gpu_direct),
            fingerprint: root.read_fingerprint(&self.host),
            runtime_warning: nvidia_runtime::find_bypass_warning(&self.host),
            sockets: driver_files::list_sockets(&self.host, &root),
            module,
            root,
        })
    }

    async fn build_inventory(
        &mut self,
        HostSnapshot {
            module,
            root,
            sockets,
            drm_nodes,
            gpu_direct,
            runtime_warning,
            ..
        }: &HostSnapshot,
    ) -> Result<Inventory, DiscoveryError> {
        let files = DriverFiles::list(&self.host, root, &module.version)?;
        files
            .libraries
            .get("libcuda.so.1")
            .ok_or_else(|| DiscoveryError::NoCuda(root.libraries.clone()))?;
        let uvm_major = match module.uvm_major {
            Some(major) => major,
            None => self.load_uvm(root).await.ok_or(DiscoveryError::NoUvm)?,
        };

        self.query_results
            .retain(|address, result| result.is_ok() && module.addresses.contains(address));
        let unknown: Vec<_> = module
            .addresses
            .iter()
            .filter(|address| !self.query_results.contains_key(address))
            .cloned()
            .collect();
        if !unknown.is_empty() {
            // A GPU that exceeds the straggler timeout is retried after the others have been
            // published.
            self.nvml_client.straggler_timeout = if self.query_results.is_empty() {
                TimeoutKind::Straggler
            } else {
                TimeoutKind::Hung
            };
            self.query_results.extend(
                self.nvml_client
                    .query_gpus(self.host.to_local_path(&root.nvml), unknown, None)
                    .await,
            );
        }
        let uuids = self.query_results.iter().map(|(address, result)| {
            (
                address.clone(),
                result.as_ref().ok().map(|info| info.gpu.uuid.clone()),
            )
        });
        let indices = self.gpu_indices.assign_indices(uuids.collect()).await?;

        let mut inventory = Inventory {
            module_instance_id: module.module_instance_id,
            root: root.path.clone(),
            nvml: root.nvml.clone(),
            files,
            sockets: sockets.clone(),
            control_nodes: device_nodes::list_control_nodes(uvm_major, module.has_modeset),
            drm_nodes: indices
                .iter()
                .map(|(address, index)| (*index, drm_nodes[address].clone()))
                .collect(),
            gpu_direct: gpu_direct.clone(),
            has_visible_devices_bypass: runtime_warning.is_some(),
            capabilities_major: module.capabilities_major,
            addresses: indices
                .iter()
                .map(|(address, index)| (*index, address.clone()))
                .collect(),
            ..Inventory::default()
        };
        for (address, index) in indices.clone() {
            match self.query_results[&address].clone() {
                Ok(NvmlGpuInfo {
                    gpu,
                    instances,
                    fabric_fault,
                    is_persistent,
                    ..
                }) => {
                    inventory
                        .fabric_faults
                        .extend(fabric_fault.map(|fault| (index, fault)));
                    inventory
                        .persistence_modes
                        .extend(is_persistent.map(|is_on| (index, is_on)));
                    let pci = kernel_module::read_pci_topology(&self.host, &address);
                    let link_group = self.find_link_group(&address, &indices);
                    inventory.insert_gpu(
                        index,
                        Gpu {
                            pci,
                            link_group,
                            ..gpu
                        },
                    );
                    inventory.instances.insert(index, instances);
                }
                Err(message) => drop(inventory.unavailable_gpus.insert(
                    index,
                    format!("{index} at {address} is unusable: {message}"),
                )),
            }
        }
        Ok(inventory)
    }

    /// Returns the lowest index among the GPUs that NVLink connects to `address`, directly or
    /// through switches.
    fn find_link_group(
        &self,
        address: &PciAddress,
        indices: &BTreeMap<PciAddress, GpuIndex>,
    ) -> u32 {
        let list_endpoints = |address: &PciAddress| {
            let links = self.query_results[address]
                .iter()
                .flat_map(|info| info.links.clone());
            BTreeSet::from_iter(links.chain([address.to_string()]))
        };
        let mut reached = list_endpoints(address);
        for other in indices
            .keys()
            .cycle()
            .take(indices.len().pow(2))
            .map(list_endpoints)
        {
            if !reached.is_disjoint(&other) {
                reached.extend(other);
            }
        }
        indices
            .iter()
            .filter(|(other, _)| reached.contains(other.as_str()))
            .map(|(_, index)| index.0)
            .min()
            .unwrap_or_default()
    }

    async fn load_uvm(&self, root: &DriverRoot) -> Option<u32> {
        let chroot_directory = self.host.resolve(&root.path, "").ok()?;
        let program = root.find_program(&self.host, "nvidia-modprobe")?;
        let nvidia_modprobe = Path::new("/").join(program.strip_prefix(&chroot_directory).ok()?);
        self.nvml_client
            .load_uvm_module(self.host.to_local_path(chroot_directory), nvidia_modprobe)
            .await?;
        KernelModule::read(&self.host).ok()??.uvm_major
    }
}

/// Sends `result` and emits its events, if it differs from the previous state.
fn send_inventory(
    sender: &InventorySender,
    events: &EventSender,
    host: &HostFs,
    result: Result<Inventory, DiscoveryError>,
) {
    let state = InventoryState::from(result);
    let previous = sender.borrow().clone();
    if previous == state {
        return;
    }
    match &state {
        InventoryState::Pending => {}
        InventoryState::Failed(_) if !has_nvidia_gpus(host) => {
            tracing::info!("this node has no NVIDIA GPU")
        }
        InventoryState::Failed(error) => events.emit_node_event(
            EventReason::WaitingForDriver,
            format!("waiting for the NVIDIA driver: {error}"),
        ),
        InventoryState::Ready(inventory) => {
            let previous = previous.as_ready();
            for (index, message) in &inventory.unavailable_gpus {
                if previous
                    .is_none_or(|previous| previous.unavailable_gpus.get(index) != Some(message))
                {
                    events.emit_node_event(EventReason::GpuWithheld, message.clone());
                }
            }
            if let Some(gpu) = inventory.gpus.values().next()
                && previous.is_none_or(|previous| previous.gpus != inventory.gpus)
            {
                let count = inventory.gpus.len();
                let version = gpu.driver.version;
                events.emit_node_event(
                    EventReason::GpusFound,
                    format!("usable GPUs: {count}, on NVIDIA driver {version}"),
                );
            }
        }
    }
    sender.send_replace(state);
}
