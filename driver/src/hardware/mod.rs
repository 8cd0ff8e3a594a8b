//! Changes the MIG modes and partitions of GPUs, and resets them, under a lock for each GPU.

mod generation;
mod gpu_lock;
mod gpu_processes;
mod mig_reconciler;
mod monitoring;
mod reset;

use std::{
    collections::BTreeMap,
    io,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Context;
use kerf_api::GpuIndex;
use kerf_nvml::NvmlClient;
use tokio::{process::Command, sync::Mutex as AsyncMutex, time::timeout};

use self::monitoring::{MonitoringControl, MonitoringPause};
pub use self::{
    generation::GpuGenerations, gpu_lock::GpuGuard, mig_reconciler::MigReconciler, reset::InUse,
};
use crate::{
    atomic_file, checkpoint::CheckpointStore, config::Config, host_fs::HostFs,
    inventory::InventoryStore,
};

pub struct GpuManager {
    pub nvml_timeout: Duration,
    pub generations: Arc<GpuGenerations>,
    pub monitoring: MonitoringControl,
    host: HostFs,
    checkpoints: Arc<CheckpointStore>,
    inventory: Arc<InventoryStore>,
    plugin_directory: PathBuf,
    /// The mutex of a GPU's client is the in-process half of its lock.
    nvml_clients: Mutex<BTreeMap<GpuIndex, Arc<AsyncMutex<NvmlClient>>>>,
}

impl GpuManager {
    pub fn open(
        config: &Config,
        checkpoints: Arc<CheckpointStore>,
        inventory: Arc<InventoryStore>,
    ) -> io::Result<Self> {
        Ok(Self {
            nvml_timeout: config.discovery.nvml_deadline.into(),
            generations: Arc::new(GpuGenerations::open(&config.plugin_dir())?),
            monitoring: MonitoringControl::default(),
            host: HostFs::new(&config.discovery.host_root),
            checkpoints,
            inventory,
            plugin_directory: config.plugin_dir(),
            nvml_clients: Mutex::default(),
        })
    }

    /// Waits for exclusive access to the GPU, among this driver's tasks and against another driver.
    pub async fn lock_gpu(&self, index: GpuIndex) -> anyhow::Result<GpuGuard<'_>> {
        let client = self
            .nvml_clients
            .lock()
            .map_err(|_| anyhow::anyhow!("cannot lock {index}: a task has panicked"))?
            .entry(index)
            .or_insert_with(|| Arc::new(NvmlClient::new(self.nvml_timeout).into()))
            .clone();
        let nvml_client = client.lock_owned().await;
        let lock = self.generations.open_lock_file(index)?;
        atomic_file::wait_for_lock(&lock).await?;
        Ok(GpuGuard {
            manager: self,
            index,
            nvml_client,
            _lock: lock,
        })
    }

    pub async fn run_nvidia_smi(
        &self,
        arguments: &[&str],
        time_limit: Duration,
    ) -> anyhow::Result<()> {
        let inventory = self.inventory.require_discovered()?;
        let description = format!("nvidia-smi {}", arguments[0]);
        let program = inventory
            .files
            .programs
            .iter()
            .find(|program| program.name == "nvidia-smi");
        let mut command = Command::new(
            self.host.to_local_path(
                &program
                    .context("the NVIDIA driver has no nvidia-smi")?
                    .host_path,
            ),
        );
        command
            .args(arguments)
            .env("LD_PRELOAD", self.host.to_local_path(&inventory.nvml))
            .kill_on_drop(true);
        let output = timeout(time_limit, command.output())
            .await
            .with_context(|| format!("{description} did not finish"))??;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
            .trim()
            .to_owned();
        anyhow::ensure!(
            output.status.success(),
            "{description} failed: {}",
            text.trim_end_matches('.')
        );
        Ok(())
    }

    /// Whether a reset was interrupted before the GPU's settings were restored.
    pub fn has_settings_to_restore(&self, index: GpuIndex) -> bool {
        self.get_settings_path(index).exists()
    }

    fn get_settings_path(&self, index: GpuIndex) -> PathBuf {
        self.plugin_directory.join(format!("{index}.setup.json"))
    }

    async fn pause_monitoring(&self) -> MonitoringPause<'_> {
        self.monitoring
            .pause(Duration::from_secs(1) + self.inventory.get_open_allowance())
            .await
    }
}
