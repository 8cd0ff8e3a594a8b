//! The operations that need a GPU's lock. Each GPU has its own, so a slow GPU delays no other.

use std::fs::File;

use anyhow::{Context, anyhow, ensure};
use kerf_api::{GpuIndex, Mig, PciAddress};
use kerf_nvml::{GpuOperation, NvmlClient, NvmlGpuInfo};
use tokio::sync::OwnedMutexGuard;
use tracing::info;

use super::GpuManager;
use crate::{
    checkpoint::{Access, ClaimRef},
    discovery::Inventory,
};

/// Exclusive access to one GPU, across tasks and processes.
pub struct GpuGuard<'a> {
    pub(super) manager: &'a GpuManager,
    pub(super) index: GpuIndex,
    pub(super) nvml_client: OwnedMutexGuard<NvmlClient>,
    pub(super) _lock: File,
}

impl GpuGuard<'_> {
    pub(super) fn get_address(&self, inventory: &Inventory) -> anyhow::Result<PciAddress> {
        inventory
            .addresses
            .get(&self.index)
            .cloned()
            .with_context(|| format!("{} is no longer in this node", self.index))
    }

    /// Returns a prepared claim whose access to this GPU satisfies `predicate`.
    pub(super) async fn find_claim(
        &self,
        predicate: impl Fn(Access) -> bool + Send + 'static,
    ) -> anyhow::Result<Option<ClaimRef>> {
        let index = self.index;
        Ok(self
            .manager
            .checkpoints
            .read(move |guard| guard.list_claims_on_gpu(index, predicate).next().cloned())
            .await?)
    }

    /// Returns the GPU's MIG state, with both managed and unmanaged instances.
    pub async fn read_mig_state(&mut self) -> anyhow::Result<Mig> {
        self.query_gpu(None)
            .await?
            .gpu
            .mig
            .context("it cannot be partitioned")
    }

    pub async fn apply_operation(&mut self, operation: GpuOperation) -> anyhow::Result<Mig> {
        let _pause = if matches!(operation, GpuOperation::SetMigMode { .. }) {
            Some(self.manager.pause_monitoring().await)
        } else {
            None
        };
        self.query_gpu(Some(operation))
            .await?
            .gpu
            .mig
            .context("it cannot be partitioned")
    }

    /// Applies `operation`, if any, then reads the GPU and stores the result in the inventory.
    pub async fn query_gpu(
        &mut self,
        operation: Option<GpuOperation>,
    ) -> anyhow::Result<NvmlGpuInfo> {
        let GpuManager {
            host,
            inventory,
            generations,
            ..
        } = self.manager;
        let discovered = inventory.require_discovered()?;
        let addresses = vec![self.get_address(&discovered)?];
        if operation.is_some() {
            generations.increment(self.index)?;
        }
        self.nvml_client
            .set_open_allowance(inventory.get_open_allowance());
        let mut results = self
            .nvml_client
            .query_gpus(host.to_local_path(&discovered.nvml), addresses, operation)
            .await;
        let (_, result) = results
            .pop_first()
            .context("the NVML worker returned no result")?;
        let mut info = result.map_err(|message| anyhow!(message))?;
        let failure = info.failure.take();
        inventory
            .set_gpu_info(self.index, discovered.module_instance_id, info.clone())
            .await;
        generations.mark_observed(self.index)?;
        failure.map_or(Ok(()), |failure| Err(anyhow!(failure)))?;
        operation.inspect(|operation| info!(gpu = %self.index, ?operation, "changed"));
        Ok(info)
    }

    /// Fails if any claim or GPU instance depends on the mode in `current`.
    pub async fn set_mig_mode(
        &mut self,
        current: &Mig,
        mig: bool,
        may_reset: bool,
    ) -> anyhow::Result<Mig> {
        ensure!(
            !current.is_read_only,
            "it is a vGPU, whose mode only the hypervisor can change"
        );
        ensure!(current.instances.is_empty(), "it still has MIG instances");
        ensure!(
            may_reset || !current.needs_reset,
            "its mode changes only at a reset, which no GpuPolicy allows"
        );
        // Set both first, so that no driver prepares a claim between the check and the switch.
        self.manager.generations.increment(self.index)?;
        self.manager.inventory.set_switching(self.index, true).await;
        let result = self.switch_if_idle(mig, current.needs_reset).await;
        self.manager
            .inventory
            .set_switching(self.index, false)
            .await;
        result
    }

    async fn switch_if_idle(&mut self, mig: bool, needs_reset: bool) -> anyhow::Result<Mig> {
        let is_conflicting = move |access| match access {
            Access::Admin => false,
            Access::Partition { .. } => !mig,
            Access::Exclusive | Access::Share(_) => mig,
        };
        ensure!(
            self.find_claim(is_conflicting).await?.is_none(),
            "a claim is still prepared on it"
        );
        let state = self
            .apply_operation(GpuOperation::SetMigMode {
                mig,
                before_reset: needs_reset,
            })
            .await?;
        if state.enabled == mig {
            return Ok(state);
        }
        let reset_result = self.reset(false).await;
        // Confirms the mode, or reverts it if it is still pending.
        let confirmed = self
            .apply_operation(GpuOperation::SetMigMode {
                mig,
                before_reset: false,
            })
            .await;
        reset_result.and(confirmed)
    }
}
