//! Owns the node's inventory: the result of discovery, merged with later GPU queries and health.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::bail;
use kerf_api::{
    Gpu, GpuIndex,
    health::{Health, HealthState},
};
use kerf_nvml::{NvmlGpuInfo, compute_open_allowance};
use tokio::sync::{Notify, watch};
use tracing::warn;

use crate::{
    checkpoint::{CheckpointStore, Partition},
    discovery::{
        DeviceNode, Inventory, InventoryReceiver, InventorySender, InventoryState,
        read_capability_nodes,
    },
    host_fs::HostFs,
};

pub struct InventoryStore {
    host: HostFs,
    checkpoints: Arc<CheckpointStore>,
    discovered: InventoryReceiver,
    merged: InventorySender,
    overlay: Mutex<Overlay>,
    /// Serializes updates, so that none merges a GPU query with checkpoints that predate it.
    update_lock: tokio::sync::Mutex<()>,
    /// Asks discovery to retry the unavailable GPUs immediately.
    pub rediscovery: Notify,
}

/// The state that has been recorded since discovery.
#[derive(Default)]
struct Overlay {
    gpu_infos: BTreeMap<GpuIndex, Observation<NvmlGpuInfo>>,
    persistence_modes: BTreeMap<GpuIndex, Observation<bool>>,
    switching: BTreeSet<GpuIndex>,
    reconfiguration_errors: BTreeMap<GpuIndex, String>,
    health: BTreeMap<GpuIndex, Health>,
    /// The GPUs whose discovered fabric fault is reflected in `health`.
    acknowledged_fabric_faults: Observation<BTreeSet<GpuIndex>>,
}

/// A value that is valid until the kernel module is reloaded.
#[derive(Default)]
struct Observation<T> {
    module_instance_id: u64,
    value: T,
}

impl<T> Observation<T> {
    fn get_if_current(&self, inventory: &Inventory) -> Option<&T> {
        (self.module_instance_id == inventory.module_instance_id).then_some(&self.value)
    }
}

impl InventoryStore {
    pub fn new(
        host: HostFs,
        checkpoints: Arc<CheckpointStore>,
        discovered: InventoryReceiver,
    ) -> Self {
        Self {
            host,
            checkpoints,
            discovered,
            merged: watch::Sender::default(),
            overlay: Mutex::default(),
            update_lock: Default::default(),
            rediscovery: Notify::new(),
        }
    }

    pub fn subscribe(&self) -> InventoryReceiver {
        self.merged.subscribe()
    }

    pub fn get_state(&self) -> InventoryState {
        self.merged.borrow().clone()
    }

    /// Returns the last result of discovery, without the later changes.
    pub fn get_discovered_state(&self) -> InventoryState {
        self.discovered.borrow().clone()
    }

    /// Like [`Self::get_discovered_state`], but fails unless discovery has succeeded.
    pub fn require_discovered(&self) -> anyhow::Result<Arc<Inventory>> {
        match self.get_discovered_state() {
            InventoryState::Pending => bail!("the driver is still looking for GPUs"),
            InventoryState::Failed(error) => Err(error.into()),
            InventoryState::Ready(inventory) => Ok(inventory),
        }
    }

    pub fn get_gpu(&self, index: GpuIndex) -> Option<Gpu> {
        self.merged.borrow().as_ready()?.get_gpu(index).cloned()
    }

    pub async fn watch_discovery(&self) -> ! {
        let mut discovered = self.discovered.clone();
        while discovered.changed().await.is_ok() {
            self.update(|_| ()).await;
        }
        std::future::pending().await
    }

    pub async fn set_gpu_info(&self, index: GpuIndex, module_instance_id: u64, info: NvmlGpuInfo) {
        self.update(|overlay| {
            _ = overlay.gpu_infos.insert(
                index,
                Observation {
                    module_instance_id,
                    value: info,
                },
            )
        })
        .await;
    }

    /// While a GPU is switching its MIG mode, no claim for the whole GPU or a share is prepared.
    pub async fn set_switching(&self, index: GpuIndex, is_switching: bool) {
        self.update(|overlay| {
            _ = if is_switching {
                overlay.switching.insert(index)
            } else {
                overlay.switching.remove(&index)
            }
        })
        .await;
    }

    /// Sets or clears the GPU's reconfiguration error, and returns the previous one.
    pub async fn replace_obstacle(
        &self,
        index: GpuIndex,
        reconfiguration_error: Option<String>,
    ) -> Option<String> {
        self.update(|overlay| match reconfiguration_error {
            Some(reconfiguration_error) => overlay
                .reconfiguration_errors
                .insert(index, reconfiguration_error),
            None => overlay.reconfiguration_errors.remove(&index),
        })
        .await
    }

    /// Replaces the health of all GPUs, and in the same step acknowledges the fabric faults of
    /// `reconciled`, the inventory from which `health` was computed.
    pub async fn set_health(
        &self,
        health: BTreeMap<GpuIndex, Health>,
        reconciled: Option<&Inventory>,
    ) {
        self.update(|overlay| {
            overlay.health = health;
            reconciled.inspect(|inventory| overlay.acknowledge_fabric_faults(inventory));
        })
        .await;
    }

    /// Returns the fabric faults that [`Self::set_health`] has not acknowledged for this instance
    /// of the kernel module. The health polls track the others.
    pub fn list_new_fabric_faults(&self, inventory: &Inventory) -> BTreeMap<GpuIndex, String> {
        let overlay = self.lock_overlay();
        let mut faults = inventory.fabric_faults.clone();
        faults.retain(|index, _| !overlay.is_fabric_fault_acknowledged(inventory, *index));
        faults
    }

    pub fn record_persistence_mode(&self, index: GpuIndex, is_on: bool) {
        if let InventoryState::Ready(inventory) = self.get_discovered_state() {
            let observation = Observation {
                module_instance_id: inventory.module_instance_id,
                value: is_on,
            };
            self.lock_overlay()
                .persistence_modes
                .insert(index, observation);
        }
    }

    pub fn list_non_persistent_gpus(&self) -> Vec<GpuIndex> {
        let InventoryState::Ready(inventory) = self.get_discovered_state() else {
            return Vec::new();
        };
        let overlay = self.lock_overlay();
        let is_off = |index: &GpuIndex| {
            let polled = overlay
                .persistence_modes
                .get(index)
                .and_then(|mode| mode.get_if_current(&inventory));
            polled.or(inventory.persistence_modes.get(index)) == Some(&false)
        };
        inventory.addresses.keys().copied().filter(is_off).collect()
    }

    /// Returns the time added to NVML's timeouts, which is zero if every GPU has persistence mode on.
    pub fn get_open_allowance(&self) -> Duration {
        compute_open_allowance(self.list_non_persistent_gpus().len())
    }

    fn lock_overlay(&self) -> MutexGuard<'_, Overlay> {
        self.overlay.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Applies `mutate` to the overlay, and sends the merged inventory before returning.
    async fn update<T>(&self, mutate: impl FnOnce(&mut Overlay) -> T) -> T {
        let _update_guard = self.update_lock.lock().await;
        // Read first: an instance in `discovered` was checkpointed before it was created.
        let discovered = self.get_discovered_state();
        let managed = self
            .checkpoints
            .read(|guard| BTreeSet::from_iter(guard.list_managed_partitions()))
            .await;
        let mut overlay = self.lock_overlay();
        let output = mutate(&mut overlay);
        let merged = match (discovered, managed) {
            (InventoryState::Ready(discovered), Ok(managed)) => InventoryState::Ready(
                overlay
                    .merge(&self.host, Arc::unwrap_or_clone(discovered), &managed)
                    .into(),
            ),
            (InventoryState::Ready(_), Err(error)) => InventoryState::Failed(error.into()),
            (other, _) => other,
        };
        self.merged
            .send_if_modified(|current| std::mem::replace(current, merged) != *current);
        output
    }
}

impl Overlay {
    fn merge(
        &mut self,
        host: &HostFs,
        mut inventory: Inventory,
        managed: &BTreeSet<Partition>,
    ) -> Inventory {
        self.gpu_infos.retain(|index, observation| {
            let info = observation.get_if_current(&inventory);
            info.zip(inventory.get_gpu(*index))
                .is_some_and(|(info, gpu)| gpu.uuid == info.gpu.uuid)
        });
        for (index, gpu) in &mut inventory.gpus {
            let Some(Observation { value: info, .. }) = self.gpu_infos.get(index) else {
                continue;
            };
            gpu.mig = info.gpu.mig.clone();
            // A change of MIG mode can change the minor.
            gpu.minor = info.gpu.minor;
            inventory
                .gpu_nodes
                .insert(*index, DeviceNode::for_gpu(gpu.minor));
            inventory.instances.insert(*index, info.instances.clone());
        }
        // Without capability nodes, whole GPUs and shares can still be prepared.
        inventory.capabilities = read_capability_nodes(host, &inventory)
            .inspect_err(|error| warn!("{error}"))
            .unwrap_or_default();
        for (&index, gpu) in &mut inventory.gpus {
            if let Some(mig) = &mut gpu.mig {
                mig.instances.retain(|instance| {
                    !managed.contains(&Partition {
                        gpu: index,
                        placement: instance.placement,
                    })
                });
            }
        }
        Inventory {
            switching: self.switching.clone(),
            reconfiguration_errors: self.reconfiguration_errors.clone(),
            health: self.merge_health(&inventory),
            ..inventory
        }
    }

    /// The publisher can see a new inventory before the health monitor does, and must not publish
    /// a GPU with a fabric fault in that interval.
    fn merge_health(&self, inventory: &Inventory) -> BTreeMap<GpuIndex, Health> {
        let mut merged = self.health.clone();
        for &index in inventory.fabric_faults.keys() {
            if !self.is_fabric_fault_acknowledged(inventory, index) {
                let health = merged.entry(index).or_default();
                if health.state.is_in_service() {
                    health.state = HealthState::Withheld;
                }
            }
        }
        merged
    }

    fn is_fabric_fault_acknowledged(&self, inventory: &Inventory, index: GpuIndex) -> bool {
        self.acknowledged_fabric_faults
            .get_if_current(inventory)
            .is_some_and(|indices| indices.contains(&index))
    }

    fn acknowledge_fabric_faults(&mut self, inventory: &Inventory) {
        let mut indices = self
            .acknowledged_fabric_faults
            .get_if_current(inventory)
            .cloned()
            .unwrap_or_default();
        indices.extend(inventory.fabric_faults.keys());
        self.acknowledged_fabric_faults = Observation {
            module_instance_id: inventory.module_instance_id,
            value: indices,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn discovered_fabric_fault_withholds_the_gpu_until_it_is_acknowledged() {
        let index = GpuIndex(0);
        let fabric_faults = [(index, "registration is in progress".into())].into();
        let inventory = Inventory {
            module_instance_id: 2,
            fabric_faults,
            ..Inventory::default()
        };
        let mut overlay = Overlay {
            health: [(index, Health::default())].into(),
            ..Overlay::default()
        };
        overlay.acknowledge_fabric_faults(&Inventory {
            module_instance_id: 1,
            ..inventory.clone()
        });
        assert_eq!(
            overlay.merge_health(&inventory)[&index].state,
            HealthState::Withheld
        );
        overlay.acknowledge_fabric_faults(&inventory);
        assert_eq!(
            overlay.merge_health(&inventory)[&index].state,
            HealthState::Healthy
        );
    }
}
