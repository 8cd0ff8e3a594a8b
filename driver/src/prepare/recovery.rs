//! Refreshes CDI specs when the inventory changes, and rebuilds lost checkpoints.

use std::time::Duration;

use k8s_openapi::api::resource::v1::ResourceClaim;
use kerf_api::Lenient;
use kube::{Api, ResourceExt, api::ListParams};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{Error, PREPARE_STEP_TIMEOUT, Preparer, transaction::ClaimTransactions};
use crate::{checkpoint::ClaimRef, events::EventReason};

const RETRY_DELAY: Duration = Duration::from_secs(2);
const CLAIMS_PER_PAGE: u32 = 200;

impl Preparer {
    pub async fn watch_inventory(&self) -> ! {
        let mut inventory = self.transactions.inventory.clone();
        while inventory.changed().await.is_ok() {
            loop {
                // Refresh first, so that the specs do not wait for the API server, which a rebuild
                // needs.
                let refreshed = self.refresh_specs().await;
                match refreshed
                    .and(self.rebuild_lost_checkpoints().await)
                    .and(self.finish_deferred_releases().await)
                {
                    Ok(()) => break,
                    Err(error) => warn!(
                        "cannot bring claims up to date: {:#}",
                        anyhow::Error::from(error)
                    ),
                }
                sleep(RETRY_DELAY).await;
            }
        }
        std::future::pending().await
    }

    async fn refresh_specs(&self) -> Result<(), Error> {
        self.retry_on_stale_inventory(|| self.run_transaction(ClaimTransactions::refresh_specs))
            .await
    }

    /// No claim can be prepared until this succeeds. Corruption can also be detected later, when
    /// the checkpoints are reloaded during an upgrade.
    pub(super) async fn rebuild_lost_checkpoints(&self) -> Result<(), Error> {
        let mut rebuilt = self.rebuilt.lock().await;
        if !*rebuilt
            || self
                .transactions
                .checkpoints
                .read(|guard| guard.list_lost_claims().next().is_some())
                .await?
        {
            self.rebuild_from_api_server().await?;
            *rebuilt = true;
        }
        Ok(())
    }

    async fn rebuild_from_api_server(&self) -> Result<(), Error> {
        let mut lost = self
            .run_transaction(|transactions| {
                Ok(transactions.find_lost_claims(&transactions.checkpoints.lock_blocking()?)?)
            })
            .await?;
        let lost_count = lost.len();
        // Only the UIDs are known, and the API server cannot select by UID.
        let claims = Api::<Lenient<ResourceClaim>>::all(self.client.clone());
        let mut page = ListParams::default().limit(CLAIMS_PER_PAGE);
        while !lost.is_empty() {
            let list = timeout(PREPARE_STEP_TIMEOUT, claims.list(&page))
                .await
                .map_err(|_| Error::Timeout)?
                .map_err(Error::Rebuild)?;
            for Lenient(claim) in &list.items {
                let Some(uid) = claim
                    .uid()
                    .and_then(|uid| uid.parse().ok())
                    .filter(|uid| lost.contains(uid))
                else {
                    continue;
                };
                let reference = ClaimRef {
                    uid,
                    namespace: claim.namespace().unwrap_or_default(),
                    name: claim.name_any(),
                };
                if let Ok(checkpoint) = self.parse_claim(reference, claim) {
                    lost.remove(&checkpoint.claim.uid);
                    self.run_transaction(|transactions| {
                        Ok(transactions.restore_checkpoint(checkpoint)?)
                    })
                    .await?;
                }
            }
            page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                break;
            }
        }
        if lost_count > 0 {
            let obsolete_count = lost.len();
            self.run_transaction(move |transactions| {
                for uid in &lost {
                    transactions.recover_from_markers(uid)?;
                    transactions.release_if(uid, |guard| !guard.checkpoints().contains_key(uid))?;
                }
                Ok(())
            })
            .await?;
            self.refresh_specs().await?;
            let message = format!(
                "{lost_count} claim records were damaged or missing: {} rebuilt, {obsolete_count} no longer needed",
                lost_count - obsolete_count
            );
            self.events
                .emit_node_event(EventReason::RecordsRebuilt, message);
        }
        Ok(())
    }
}
