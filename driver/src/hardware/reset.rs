//! Resets an idle GPU, and restores the settings that the reset clears.
//!
//! The settings are written to disk first, so that a crash does not lose them.

use std::{path::Path, time::Duration};

use anyhow::{Context, ensure};
use kerf_api::Placement;
use kerf_nvml::GpuOperation;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::{
    gpu_lock::GpuGuard,
    gpu_processes::{GpuProcess, list_gpu_processes},
};
use crate::{atomic_file, checkpoint::Access, discovery::get_device_number};

/// How long to wait for Kerf's workers that are operating on other GPUs.
const WORKER_EXIT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_LISTED_PROCESSES: usize = 5;
/// The socket through which NVML reaches nvidia-persistenced.
const DAEMON_SOCKET: &str = "run/nvidia-persistenced/socket";

/// The reset was not attempted, because the GPU is in use.
#[derive(Debug, thiserror::Error)]
#[error("it is in use by {0}")]
pub struct InUse(String);

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct SavedSettings {
    is_persistent: bool,
    /// The unmanaged GPU instances, or `None` if MIG mode is not to be restored.
    mig: Option<Vec<Placement>>,
}

impl GpuGuard<'_> {
    /// Unless `keeps_mode` is set, the pending MIG mode takes effect.
    pub async fn reset(&mut self, keeps_mode: bool) -> anyhow::Result<()> {
        self.manager.generations.increment(self.index)?;
        if let Some(claim) = self.find_claim(|access| access != Access::Admin).await? {
            return Err(InUse(format!(
                "claim {claim}, which the kubelet has not yet released"
            ))
            .into());
        }
        self.ensure_not_open(|process| !process.is_nvml_worker)
            .await?;
        // The reset is attempted even if NVML cannot query the GPU.
        let query_result = self.query_gpu(None).await;
        let is_persistent = query_result
            .as_ref()
            .is_ok_and(|info| info.is_persistent == Some(true));
        if !self.manager.has_settings_to_restore(self.index) {
            let mig = self
                .manager
                .inventory
                .get_gpu(self.index)
                .and_then(|gpu| gpu.mig)
                .filter(|mig| mig.enabled && keeps_mode);
            let mig = mig.map(|mig| {
                mig.instances
                    .iter()
                    .map(|instance| instance.placement)
                    .collect()
            });
            let settings = serde_json::to_vec(&SavedSettings { is_persistent, mig })?;
            let path = self.manager.get_settings_path(self.index);
            atomic_file::run_blocking(move || atomic_file::replace(&path, &settings)?.sync())
                .await?;
        }
        let result = self.release_and_reset(is_persistent).await;
        // On failure, the verification after the repair retries and reports the error.
        let _ = self.restore_settings().await;
        match (result, query_result) {
            (Err(error), Err(cause)) if !error.is::<InUse>() => Err(error.context(format!(
                "persistence mode could not be turned off, because {cause}"
            ))),
            (result, _) => result,
        }
    }

    async fn release_and_reset(&mut self, is_persistent: bool) -> anyhow::Result<()> {
        if is_persistent {
            self.set_persistence(false).await?;
        }
        let _pause = self.manager.pause_monitoring().await;
        let deadline =
            Instant::now() + WORKER_EXIT_TIMEOUT + self.manager.inventory.get_open_allowance();
        while self.ensure_not_open(|_| true).await.is_err() {
            self.ensure_not_open(|process| !process.is_nvml_worker)
                .await?;
            ensure!(
                Instant::now() < deadline,
                "a call to NVML is stuck, and keeps it open"
            );
            sleep(Duration::from_millis(50)).await;
        }
        // NVML has no public reset call.
        let address = self.get_address(&*self.manager.inventory.require_discovered()?)?;
        self.manager
            .run_nvidia_smi(
                &["--gpu-reset", "-i", address.as_str()],
                6 * self.manager.nvml_timeout,
            )
            .await
    }

    pub async fn restore_settings(&mut self) -> anyhow::Result<()> {
        let path = self.manager.get_settings_path(self.index);
        let Some(stored) = atomic_file::ignore_not_found(fs_err::read(&path))? else {
            return Ok(());
        };
        let SavedSettings { is_persistent, mig } =
            serde_json::from_slice(&stored).unwrap_or_default();
        if let Some(instances) = mig {
            self.apply_operation(GpuOperation::SetMigMode {
                mig: true,
                before_reset: false,
            })
            .await?;
            for placement in instances {
                self.apply_operation(GpuOperation::CreatePartition(placement))
                    .await?;
            }
        }
        if is_persistent {
            self.set_persistence(true).await?;
        }
        Ok(atomic_file::remove(&path)?)
    }

    async fn set_persistence(&mut self, is_on: bool) -> anyhow::Result<()> {
        let inventory = self.manager.inventory.require_discovered()?;
        if let Some(socket) = inventory
            .sockets
            .iter()
            .find(|socket| socket.name == DAEMON_SOCKET)
        {
            let link = Path::new("/var").join(DAEMON_SOCKET);
            atomic_file::remove(&link)?;
            fs_err::os::unix::fs::symlink(
                self.manager.host.to_local_path(&socket.host_path),
                link,
            )?;
        }
        self.query_gpu(Some(GpuOperation::SetPersistenceMode(is_on)))
            .await
            .map(drop)
    }

    async fn ensure_not_open(&self, predicate: fn(&GpuProcess) -> bool) -> anyhow::Result<()> {
        let host = self.manager.host.clone();
        let minor = self
            .manager
            .inventory
            .get_gpu(self.index)
            .map(|gpu| gpu.minor);
        let address = self.get_address(&*self.manager.inventory.require_discovered()?)?;
        let scan = tokio::task::spawn_blocking(move || {
            anyhow::Ok(list_gpu_processes(
                &host.to_local_path("/proc"),
                get_device_number(&host, &address, minor)?,
            ))
        });
        let mut processes = timeout(self.manager.nvml_timeout, scan)
            .await
            .with_context(|| {
                format!(
                    "timed out listing the processes that have {} open",
                    self.index
                )
            })???;
        processes.retain(predicate);
        let descriptions = Vec::from_iter(
            processes
                .iter()
                .take(MAX_LISTED_PROCESSES)
                .map(GpuProcess::to_string),
        );
        descriptions
            .is_empty()
            .ok_or_else(|| InUse(descriptions.join(", ")).into())
    }
}

#[test]
fn stored_samples_round_trip() {
    kerf_fixtures::stored_formats::assert_round_trips::<SavedSettings>("gpu-setup.json");
}
