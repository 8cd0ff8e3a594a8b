//! Prepares and unprepares claims that have MIG partitions.
//!
//! A checkpoint lists the GPU instances that Kerf must destroy. It is written before they are
//! created and removed after they are destroyed, so a retry after a crash finds all of them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use kerf_api::{ClaimUid, GpuIndex};
use kerf_nvml::GpuOperation;

use super::{Error, Preparer};
use crate::{
    checkpoint::{Access, CheckpointGuard, ClaimCheckpoint, Partition},
    discovery::{DiscoveryError, InventoryState},
    hardware::GpuGuard,
};

type GpuGuards<'a> = BTreeMap<GpuIndex, GpuGuard<'a>>;

/// Whether NVML can reach the GPU of a checkpoint's partitions.
#[derive(PartialEq)]
enum Reachability {
    Reachable,
    Unreachable,
    /// The GPU or the kernel module has been removed, and the partitions with it.
    Removed,
}

impl Preparer {
    /// Locks in index order, so that two claims cannot deadlock.
    async fn lock_gpus(&self, checkpoint: &ClaimCheckpoint) -> Result<GpuGuards<'_>, Error> {
        let mut gpu_guards = GpuGuards::new();
        for gpu in BTreeSet::from_iter(checkpoint.partitions().map(|partition| partition.gpu)) {
            gpu_guards.insert(gpu, self.manager.lock_gpu(gpu).await?);
        }
        Ok(gpu_guards)
    }

    pub(super) async fn prepare_partitions(
        &self,
        mut checkpoint: ClaimCheckpoint,
    ) -> Result<ClaimCheckpoint, Error> {
        let uid = checkpoint.claim.uid.clone();
        if self
            .read_checkpoint(&uid)
            .await?
            .is_some_and(|previous| !previous.device_names().eq(checkpoint.device_names()))
        {
            self.unprepare_partitions(&uid, None).await?;
        }
        let mut gpu_guards = self.lock_gpus(&checkpoint).await?;
        let previous = self.read_checkpoint(&uid).await?;
        for (index, gpu_guard) in &mut gpu_guards {
            let mig = gpu_guard.read_mig_state().await?;
            for device in checkpoint
                .devices
                .iter_mut()
                .filter(|device| device.gpu == *index)
            {
                if let Access::Partition {
                    placement,
                    is_managed,
                } = &mut device.access
                {
                    let partition = Partition {
                        gpu: *index,
                        placement: *placement,
                    };
                    let was_managed = previous.as_ref().map(|previous| {
                        previous
                            .managed_partitions()
                            .any(|managed| managed == partition)
                    });
                    *is_managed = was_managed.unwrap_or(mig.find_instance(*placement).is_none());
                }
            }
        }
        let reservation = checkpoint.clone();
        self.run_transaction(|transactions| transactions.reserve_partitions(reservation))
            .await?;
        let result = self.create_partitions(&checkpoint, &mut gpu_guards).await;
        if result.is_err() && previous.is_none() {
            // If the rollback fails, the checkpoint remains for the next call to complete it.
            let _ = self.destroy_partitions(&checkpoint, &mut gpu_guards).await;
        }
        result?;
        self.run_transaction(|transactions| transactions.commit_claim(checkpoint))
            .await
    }

    async fn create_partitions(
        &self,
        checkpoint: &ClaimCheckpoint,
        gpu_guards: &mut GpuGuards<'_>,
    ) -> anyhow::Result<()> {
        for Partition {
            gpu: index,
            placement,
        } in checkpoint.managed_partitions()
        {
            let gpu_guard = gpu_guards
                .get_mut(&index)
                .context("the GPU's lock is not held")?;
            let create_partition = async {
                if !self.is_in_mig_mode(index) {
                    let current = gpu_guard.read_mig_state().await?;
                    ensure!(
                        gpu_guard.set_mig_mode(&current, true, false).await?.enabled,
                        "its mode did not change"
                    );
                }
                gpu_guard
                    .apply_operation(GpuOperation::CreatePartition(placement))
                    .await
            };
            create_partition
                .await
                .with_context(|| format!("cannot make a partition of {index}"))?;
        }
        Ok(())
    }

    fn is_in_mig_mode(&self, index: GpuIndex) -> bool {
        self.transactions
            .inventory
            .borrow()
            .as_ready()
            .and_then(|inventory| inventory.get_gpu(index))
            .is_some_and(|gpu| gpu.is_in_mig_mode())
    }

    /// Does nothing if `expected_generation` is set and differs from the store's generation.
    /// Returns whether the checkpoint was removed.
    pub(super) async fn unprepare_partitions(
        &self,
        uid: &ClaimUid,
        expected_generation: Option<u64>,
    ) -> Result<bool, Error> {
        let Some(checkpoint) = self.read_checkpoint(uid).await? else {
            return Ok(false);
        };
        // Defer before locking, because the lock of a hung GPU can be held for a long time.
        if expected_generation.is_none() && self.has_unreachable_partition(&checkpoint) {
            return self.defer_release(uid.clone()).await;
        }
        let mut gpu_guards = self.lock_gpus(&checkpoint).await?;
        let is_stale = self.run_transaction(move |transactions| {
            Ok(expected_generation.is_some_and(|expected| {
                transactions
                    .checkpoints
                    .lock_blocking()
                    .is_ok_and(|guard| guard.get_generation() != expected)
            }))
        });
        if is_stale.await? {
            Ok(false)
        } else {
            self.destroy_partitions(&checkpoint, &mut gpu_guards).await
        }
    }

    /// Lets the pod terminate while the GPU is unreachable. Its instances are destroyed later.
    async fn defer_release(&self, uid: ClaimUid) -> Result<bool, Error> {
        self.transactions.claim_files.remove_cdi_spec(&uid)?;
        self.run_transaction(move |transactions| Ok(transactions.mark_released(&uid)?))
            .await
            .map(|()| false)
    }

    pub(super) async fn finish_deferred_releases(&self) -> Result<(), Error> {
        loop {
            // Read first, so that any later change invalidates the list.
            let expected_generation = self
                .transactions
                .checkpoints
                .read(|guard| guard.get_generation())
                .await?;
            let list_released = |guard: &CheckpointGuard| {
                Vec::from_iter(
                    guard
                        .checkpoints()
                        .values()
                        .filter(|checkpoint| checkpoint.is_released)
                        .cloned(),
                )
            };
            let released = self.transactions.checkpoints.read(list_released).await?;
            let Some(checkpoint) = released
                .iter()
                .find(|checkpoint| !self.has_unreachable_partition(checkpoint))
            else {
                return Ok(());
            };
            self.unprepare_partitions(&checkpoint.claim.uid, Some(expected_generation))
                .await?;
        }
    }

    async fn destroy_partitions(
        &self,
        checkpoint: &ClaimCheckpoint,
        gpu_guards: &mut GpuGuards<'_>,
    ) -> Result<bool, Error> {
        let uid = checkpoint.claim.uid.clone();
        self.transactions.claim_files.remove_cdi_spec(&uid)?;
        for Partition {
            gpu: index,
            placement,
        } in checkpoint.managed_partitions()
        {
            match (
                self.get_reachability(checkpoint, index),
                gpu_guards.get_mut(&index),
            ) {
                (Reachability::Reachable, Some(gpu_guard)) => {
                    gpu_guard
                        .apply_operation(GpuOperation::DestroyPartition(placement))
                        .await
                        .with_context(|| format!("cannot destroy a partition of {index}"))?;
                }
                (Reachability::Removed, _) => {}
                _ => return self.defer_release(uid).await,
            }
        }
        self.run_transaction(move |transactions| Ok(transactions.release_if(&uid, |_| true)?))
            .await
    }

    fn has_unreachable_partition(&self, checkpoint: &ClaimCheckpoint) -> bool {
        checkpoint.managed_partitions().any(|partition| {
            self.get_reachability(checkpoint, partition.gpu) == Reachability::Unreachable
        })
    }

    fn get_reachability(&self, checkpoint: &ClaimCheckpoint, index: GpuIndex) -> Reachability {
        let Some(device) = checkpoint.devices.iter().find(|device| device.gpu == index) else {
            return Reachability::Removed;
        };
        match &*self.transactions.inventory.borrow() {
            InventoryState::Failed(DiscoveryError::NoModule) => Reachability::Removed,
            InventoryState::Pending | InventoryState::Failed(_) => Reachability::Unreachable,
            InventoryState::Ready(inventory) if inventory.is_unresponsive(index) => {
                Reachability::Unreachable
            }
            InventoryState::Ready(inventory) => match inventory.get_gpu(index) {
                Some(gpu) if device.uuid.as_ref().is_none_or(|uuid| *uuid == gpu.uuid) => {
                    Reachability::Reachable
                }
                _ => Reachability::Removed,
            },
        }
    }
}
