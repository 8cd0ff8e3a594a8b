//! Releases orphaned claims, for which the kubelet will never call unprepare.

use std::{collections::BTreeSet, path::Path};

use kerf_api::ClaimUid;
use tokio::time::sleep;
use tracing::warn;

use super::{Error, Preparer, allocation::InvalidAllocation};
use crate::{atomic_file, config::Config, events::EventReason, host_fs::HostFs};

impl Preparer {
    /// Periodically releases orphaned claims, refreshes consumer pods and truncates oversized
    /// files.
    pub async fn collect_garbage(&self, config: &Config) -> ! {
        let host = HostFs::new(&config.discovery.host_root);
        let kubelet_checkpoint = config.kubelet_dir.join("dra_manager_state");
        let mut candidates = BTreeSet::new();
        loop {
            self.refresh_consumers().await;
            sleep(config.reclaim_interval.into()).await;
            if let Err(error) = self
                .run_transaction(|transactions| {
                    Ok(transactions.claim_files.truncate_oversized_files()?)
                })
                .await
            {
                warn!(
                    "cannot check the sizes of the limiter's usage files: {:#}",
                    anyhow::Error::from(error)
                );
            }
            match self
                .release_orphans(&host, &kubelet_checkpoint, &candidates)
                .await
            {
                Ok(next) => candidates = next,
                Err(error) => warn!(
                    "cannot search for orphaned claims: {:#}",
                    anyhow::Error::from(error)
                ),
            }
        }
    }

    /// Releases the orphaned claims that are also in `candidates`, the result of the previous run.
    /// Returns the other orphaned claims.
    async fn release_orphans(
        &self,
        host: &HostFs,
        kubelet_checkpoint: &Path,
        candidates: &BTreeSet<ClaimUid>,
    ) -> Result<BTreeSet<ClaimUid>, Error> {
        self.rebuild_lost_checkpoints().await?;
        let claims = self.list_claims().await?;
        // A force-deleted pod can outlive its claim, which the kubelet's checkpoint lists until the
        // pod has stopped. A text search for the UID avoids depending on that file's format.
        let kubelet_state =
            atomic_file::ignore_not_found(host.read(kubelet_checkpoint))?.unwrap_or_default();
        let mut orphans = BTreeSet::new();
        for claim in claims
            .into_iter()
            .filter(|claim| !kubelet_state.contains(claim.uid.as_str()))
        {
            let generation = self
                .transactions
                .checkpoints
                .read(|guard| guard.get_generation())
                .await?;
            match self.fetch_claim(claim.clone()).await {
                Err(
                    Error::Deleted
                    | Error::InvalidAllocation(
                        InvalidAllocation::Unallocated | InvalidAllocation::WrongNode { .. },
                    ),
                ) => {}
                Ok(_) | Err(Error::InvalidAllocation(_)) => continue,
                Err(error) => return Err(error),
            }
            // A change of generation could mean that this claim was allocated and prepared again.
            let released = if candidates.contains(&claim.uid) {
                self.release_claim(claim.uid.clone(), Some(generation))
                    .await
            } else {
                Ok(false)
            };
            if released
                .inspect_err(|error| warn!(%claim, "cannot reclaim: {error}"))
                .unwrap_or(false)
            {
                self.events.emit_node_event(
                    EventReason::ClaimReclaimed,
                    format!("freed the GPUs of claim {claim}, which no longer holds them"),
                );
            } else {
                orphans.insert(claim.uid);
            }
        }
        Ok(orphans)
    }
}
