//! Runs the repair steps that touch a GPU. Each is safe to repeat after a crash.

use std::sync::Arc;

use kerf_api::GpuIndex;
use tokio::{task::JoinSet, time::timeout};

use crate::{
    hardware::{GpuManager, InUse},
    inventory::InventoryStore,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RepairTask {
    Reset,
    /// Restores the settings that a reset cleared, and checks that NVML can query the GPU.
    RestoreAndQuery,
}

pub struct RepairError {
    pub message: String,
    /// The GPU was in use, so the task did not change it.
    pub is_blocked: bool,
}

pub struct CompletedTask {
    pub index: GpuIndex,
    pub result: Result<(), RepairError>,
}

pub struct RepairExecutor {
    manager: Arc<GpuManager>,
    inventory: Arc<InventoryStore>,
    tasks: JoinSet<CompletedTask>,
}

impl RepairExecutor {
    pub fn new(manager: Arc<GpuManager>, inventory: Arc<InventoryStore>) -> Self {
        Self {
            manager,
            inventory,
            tasks: JoinSet::new(),
        }
    }

    pub fn start_task(&mut self, index: GpuIndex, task: RepairTask) {
        let manager = self.manager.clone();
        let inventory = self.inventory.clone();
        self.tasks.spawn(async move {
            let result = match task {
                RepairTask::Reset => reset_gpu(&manager, index).await,
                RepairTask::RestoreAndQuery => restore_and_query(&manager, &inventory, index).await,
            };
            let result = result.map_err(|error| RepairError {
                message: format!("{error:#}"),
                is_blocked: error.is::<InUse>(),
            });
            CompletedTask { index, result }
        });
    }

    /// Returns `None` if no task is running. This method is cancel safe.
    pub async fn join_next(&mut self) -> Option<CompletedTask> {
        self.tasks.join_next().await?.ok()
    }
}

async fn reset_gpu(manager: &GpuManager, index: GpuIndex) -> anyhow::Result<()> {
    manager.lock_gpu(index).await?.reset(true).await
}

async fn restore_and_query(
    manager: &GpuManager,
    inventory: &InventoryStore,
    index: GpuIndex,
) -> anyhow::Result<()> {
    let mut gpu_guard = manager.lock_gpu(index).await?;
    gpu_guard.restore_settings().await?;
    gpu_guard.query_gpu(None).await?;
    inventory.rediscovery.notify_one();
    let mut receiver = inventory.subscribe();
    let _ = timeout(
        2 * manager.nvml_timeout + inventory.get_open_allowance(),
        receiver.wait_for(|state| {
            state
                .as_ready()
                .is_some_and(|inventory| inventory.gpus.contains_key(&index))
        }),
    )
    .await;
    Ok(())
}
