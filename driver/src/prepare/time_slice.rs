//! Applies a claim's time slice. It is a setting of the GPU, so unprepare restores the default.

use anyhow::Context;
use kerf_api::opaque_config::TimeSlice;
use tracing::warn;

use super::Preparer;
use crate::checkpoint::{ClaimCheckpoint, PreparedDevice};

impl Preparer {
    pub(super) async fn set_time_slices(&self, checkpoint: &ClaimCheckpoint) -> anyhow::Result<()> {
        for (device, slice) in checkpoint.time_slices() {
            self.set_time_slice(device, slice)
                .await
                .with_context(|| format!("cannot set the time slice of {}", device.gpu))?;
        }
        Ok(())
    }

    /// Only logs errors, because an unreachable GPU must not block its pod's termination.
    pub(super) async fn restore_time_slices(&self, checkpoint: &ClaimCheckpoint) {
        let is_responsive = |gpu| {
            self.transactions
                .inventory
                .borrow()
                .as_ready()
                .is_some_and(|inventory| !inventory.is_unresponsive(gpu))
        };
        for (device, _) in checkpoint
            .time_slices()
            .filter(|(device, _)| is_responsive(device.gpu))
        {
            let _ = self
                .set_time_slice(device, TimeSlice::Default)
                .await
                .inspect_err(
                    |error| warn!(gpu = %device.gpu, "cannot restore the time slice: {error:#}"),
                );
        }
    }

    async fn set_time_slice(
        &self,
        device: &PreparedDevice,
        slice: TimeSlice,
    ) -> anyhow::Result<()> {
        let uuid = device.uuid.as_ref().context("its GPU is not known")?;
        let number = (slice as u8).to_string();
        self.manager
            .run_nvidia_smi(
                &[
                    "compute-policy",
                    "-i",
                    uuid.as_str(),
                    "--set-timeslice",
                    &number,
                ],
                self.manager.nvml_timeout,
            )
            .await
    }
}
