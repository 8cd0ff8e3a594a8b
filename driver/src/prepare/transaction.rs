//! The transactions that change what is prepared on the node. All of them block.
//!
//! A checkpoint is written before the claim's files and removed after them. After a crash at any
//! step, no container can use a GPU without a checkpoint, and a retry completes the call.

use std::{collections::BTreeSet, io, sync::Arc};

use kerf_api::{
    ClaimUid, Gpu, GpuIndex, crd::Rules, health::Health, opaque_config::InvalidParameters,
};
use tracing::warn;

use super::{
    Error,
    allocation::InvalidAllocation,
    claim_files::ClaimFiles,
    conflict::check_conflicts,
    container_device::{ContainerDevice, resolve_devices},
    hook::Hook,
    host_nodes::create_missing_nodes,
};
use crate::{
    atomic_file::UnsyncedFile,
    checkpoint::{Access, CheckpointGuard, CheckpointStore, ClaimCheckpoint, Partition, Share},
    discovery::{Inventory, InventoryReceiver, InventoryState},
    gpu_node::GpuNodeReceiver,
    hardware::GpuGenerations,
    host_fs::HostFs,
};

pub struct ClaimTransactions {
    pub checkpoints: Arc<CheckpointStore>,
    pub claim_files: ClaimFiles,
    pub hook: Hook,
    pub host: HostFs,
    pub inventory: InventoryReceiver,
    pub generations: Arc<GpuGenerations>,
    pub gpu_node: GpuNodeReceiver,
}

impl ClaimTransactions {
    pub fn commit_claim(&self, mut checkpoint: ClaimCheckpoint) -> Result<ClaimCheckpoint, Error> {
        let mut guard = self.checkpoints.lock_blocking()?;
        self.check_health(&guard, &checkpoint)?;
        if let Some(gpu) = self
            .list_stale_gpus(|gpu| checkpoint.uses_gpu(gpu))?
            .first()
        {
            return Err(Error::StaleInventory(*gpu));
        }
        // Read under the lock, so that a spec from an older inventory cannot overwrite a refreshed
        // one.
        let inventory = &*self.require_inventory()?;
        self.resolve_gpus(&mut checkpoint, inventory);
        let container_devices = resolve_devices(&checkpoint, inventory)?;
        if checkpoint.time_slices().any(|(device, _)| {
            container_devices.iter().any(|container_device| {
                container_device.index == device.gpu && container_device.limit.is_some()
            })
        }) {
            return Err(InvalidAllocation::from(InvalidParameters::TimeSliceOnPartialGpu).into());
        }
        let written = self.validate_and_checkpoint(&mut guard, &checkpoint, inventory)?;
        self.write_claim_files(&checkpoint, &container_devices, inventory)?;
        drop(guard);
        written.sync()?;
        Ok(checkpoint)
    }

    fn require_inventory(&self) -> Result<Arc<Inventory>, Error> {
        match self.inventory.borrow().clone() {
            InventoryState::Pending => Err(Error::DiscoveryPending),
            InventoryState::Failed(error) => Err(error.into()),
            InventoryState::Ready(inventory) => Ok(inventory),
        }
    }

    /// Creates the device nodes and the hook, and then the claim's files that refer to them.
    fn write_claim_files(
        &self,
        checkpoint: &ClaimCheckpoint,
        container_devices: &[ContainerDevice],
        inventory: &Inventory,
    ) -> io::Result<()> {
        let gpu_nodes = container_devices
            .iter()
            .flat_map(|container_device| container_device.nodes.iter().copied());
        create_missing_nodes(&self.host, inventory.list_common_nodes().chain(gpu_nodes))?;
        self.hook.install()?;
        self.claim_files
            .write(checkpoint, container_devices, inventory)
    }

    /// Checkpoints a claim before its partitions are created.
    pub fn reserve_partitions(&self, mut checkpoint: ClaimCheckpoint) -> Result<(), Error> {
        let mut guard = self.checkpoints.lock_blocking()?;
        self.check_health(&guard, &checkpoint)?;
        let inventory = &*self.require_inventory()?;
        self.resolve_gpus(&mut checkpoint, inventory);
        let written = self.validate_and_checkpoint(&mut guard, &checkpoint, inventory)?;
        drop(guard);
        Ok(written.sync()?)
    }

    /// The kubelet also prepares the claims of running pods again. Such a claim is rejected only if
    /// its GPU has stopped working or awaits the fabric.
    pub fn check_health(
        &self,
        guard: &CheckpointGuard,
        checkpoint: &ClaimCheckpoint,
    ) -> Result<(), Error> {
        let InventoryState::Ready(inventory) = self.inventory.borrow().clone() else {
            return Ok(());
        };
        let is_running = guard
            .checkpoints()
            .get(&checkpoint.claim.uid)
            .is_some_and(|old| {
                !old.is_released && old.device_names().eq(checkpoint.device_names())
            });
        for device in checkpoint
            .devices
            .iter()
            .filter(|device| device.access != Access::Admin)
        {
            let gpu = device.gpu;
            let is_rejected = if is_running {
                Health::has_stopped_workloads
            } else {
                Health::blocks_prepare
            };
            // After a reboot, a checkpointed claim would otherwise start before the fabric is
            // ready, and CUDA would fail.
            if let Some(health) = inventory.health.get(&gpu)
                && (is_rejected(health, inventory.get_gpu(gpu), device.gpu_device())
                    || health.is_waiting_for_fabric())
            {
                return Err(Error::OutOfService {
                    gpu,
                    state: health.state,
                    cause: health.describe_state(),
                });
            }
        }
        Ok(())
    }

    /// Returns the responsive GPUs that match `predicate` and that another driver has changed. An
    /// inventory that is read after this call is current for all others.
    fn list_stale_gpus(&self, predicate: impl Fn(GpuIndex) -> bool) -> io::Result<Vec<GpuIndex>> {
        let InventoryState::Ready(inventory) = self.inventory.borrow().clone() else {
            return Ok(Vec::new());
        };
        let mut stale_gpus = Vec::new();
        for &gpu in inventory
            .gpus
            .keys()
            .filter(|gpu| predicate(**gpu) && !inventory.is_unresponsive(**gpu))
        {
            stale_gpus.extend(self.generations.is_stale(gpu)?.then_some(gpu));
        }
        Ok(stale_gpus)
    }

    /// Marks the claim as unprepared, but keeps its checkpoint until its instances are destroyed.
    pub fn mark_released(&self, uid: &ClaimUid) -> io::Result<()> {
        let mut guard = self.checkpoints.lock_blocking()?;
        let unreleased = guard
            .checkpoints()
            .get(uid)
            .filter(|checkpoint| !checkpoint.is_released)
            .cloned();
        unreleased.map_or(Ok(()), |checkpoint| {
            guard
                .insert(ClaimCheckpoint {
                    is_released: true,
                    ..checkpoint
                })?
                .sync()
        })
    }

    fn validate_and_checkpoint(
        &self,
        guard: &mut CheckpointGuard,
        checkpoint: &ClaimCheckpoint,
        inventory: &Inventory,
    ) -> Result<UnsyncedFile, Error> {
        if guard.list_lost_claims().next().is_some() {
            return Err(Error::CorruptCheckpoint);
        }
        for (index, gpu) in inventory.gpus.iter().filter(|(index, _)| {
            checkpoint
                .devices
                .iter()
                .any(|device| device.gpu == **index)
        }) {
            check_conflicts(
                checkpoint,
                *index,
                gpu,
                &self.get_rules(*index, gpu),
                guard.checkpoints().values(),
            )?;
        }
        Ok(guard.insert(checkpoint.clone())?)
    }

    fn get_rules(&self, index: GpuIndex, gpu: &Gpu) -> Rules {
        self.gpu_node
            .borrow()
            .find_plan(index, gpu)
            .map_or_default(|plan| plan.rules.clone())
    }

    fn resolve_gpus(&self, checkpoint: &mut ClaimCheckpoint, inventory: &Inventory) {
        for device in &mut checkpoint.devices {
            let Some(gpu) = inventory.gpus.get(&device.gpu) else {
                continue;
            };
            device.uuid = Some(gpu.uuid.clone());
            if let Access::Share(Share {
                memory: memory @ Share::ALL_MEMORY,
                ..
            }) = &mut device.access
            {
                *memory = self.get_rules(device.gpu, gpu).get_shareable_memory(gpu);
            }
        }
    }

    pub fn release_if(
        &self,
        uid: &ClaimUid,
        condition: impl FnOnce(&CheckpointGuard) -> bool,
    ) -> io::Result<bool> {
        let mut guard = self.checkpoints.lock_blocking()?;
        if !condition(&guard) {
            return Ok(false);
        }
        self.claim_files.remove(uid)?;
        guard.remove(uid)?;
        drop(guard);
        self.checkpoints.sync().map(|()| true)
    }

    /// Rewrites every CDI spec for the current NVIDIA driver and device numbers. The kubelet
    /// restarts containers without preparing again, and a stale spec could name another claim's
    /// GPU.
    pub fn refresh_specs(&self) -> Result<(), Error> {
        let guard = self.checkpoints.lock_blocking()?;
        let stale_gpus = self.list_stale_gpus(|_| true)?;
        let needs_refresh = |checkpoint: &ClaimCheckpoint| {
            !checkpoint.is_released && !stale_gpus.iter().any(|gpu| checkpoint.uses_gpu(*gpu))
        };
        let state = self.inventory.borrow().clone();
        if state.is_pending() {
            return Ok(());
        }
        let mut result = Ok(());
        for (uid, checkpoint) in guard
            .checkpoints()
            .iter()
            .filter(|(_, checkpoint)| needs_refresh(checkpoint))
        {
            let resolved = state.as_ready().and_then(|inventory| {
                let container_devices = resolve_devices(checkpoint, inventory)
                    .inspect_err(|cause| warn!(%uid, "removing a CDI spec: {cause}"));
                Some((container_devices.ok()?, inventory))
            });
            let written = resolved.map(|(container_devices, inventory)| {
                self.write_claim_files(checkpoint, &container_devices, inventory)
            });
            if !matches!(written, Some(Ok(()))) {
                result = result
                    .and(self.claim_files.remove_cdi_spec(uid))
                    .and(written.unwrap_or(Ok(())));
            }
        }
        result?;
        stale_gpus
            .first()
            .map_or(Ok(()), |gpu| Err(Error::StaleInventory(*gpu)))
    }

    /// Returns the prepared claims whose checkpoint is corrupt or missing.
    pub fn find_lost_claims(&self, guard: &CheckpointGuard) -> io::Result<BTreeSet<ClaimUid>> {
        let without_checkpoint = self
            .claim_files
            .list_claims_with_specs()?
            .into_iter()
            .filter(|uid| !guard.checkpoints().contains_key(uid));
        Ok(without_checkpoint
            .chain(guard.list_lost_claims().cloned())
            .collect())
    }

    /// Checkpoints a lost claim without a conflict check, because its containers are already
    /// running.
    pub fn restore_checkpoint(&self, mut checkpoint: ClaimCheckpoint) -> io::Result<()> {
        let mut guard = self.checkpoints.lock_blocking()?;
        if !self
            .find_lost_claims(&guard)?
            .contains(&checkpoint.claim.uid)
        {
            return Ok(());
        }
        if let Some(inventory) = self.inventory.borrow().as_ready() {
            self.resolve_gpus(&mut checkpoint, inventory);
        }
        for device in &mut checkpoint.devices {
            if let Access::Partition {
                placement,
                is_managed,
            } = &mut device.access
            {
                let partition = Partition {
                    gpu: device.gpu,
                    placement: *placement,
                };
                *is_managed = guard
                    .list_claim_partitions(&checkpoint.claim.uid)
                    .any(|managed| managed == partition);
            }
        }
        guard.insert(checkpoint)?.sync()
    }

    /// If the checkpoint of the finished claim `uid` is lost, writes a released one from its
    /// markers, so that its instances are destroyed.
    pub fn recover_from_markers(&self, uid: &ClaimUid) -> io::Result<()> {
        let mut guard = self.checkpoints.lock_blocking()?;
        if guard.checkpoints().contains_key(uid) {
            return Ok(());
        }
        let checkpoint = ClaimCheckpoint::from_partitions(uid, guard.list_claim_partitions(uid));
        if checkpoint.devices.is_empty() {
            Ok(())
        } else {
            guard.insert(checkpoint)?.sync()
        }
    }
}
