//! Tracks the consumer pods of each claim, because the kubelet's calls do not name them.

use std::{collections::BTreeSet, sync::PoisonError};

use k8s_openapi::api::resource::v1::ResourceClaim;
use kerf_api::ClaimUid;
use kube::ResourceExt;

use super::Preparer;

const MAX_LISTED_PODS: usize = 8;

pub struct Consumers {
    pods: Vec<String>,
    /// False if a pod owns the claim, because that pod is its only consumer.
    can_change: bool,
}

impl Preparer {
    pub fn list_consumer_pods(&self, claim: &ClaimUid) -> Vec<String> {
        let consumers = self
            .consumers
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        consumers
            .get(claim)
            .map_or_default(|consumers| consumers.pods.clone())
    }

    pub(super) fn record_consumers(&self, uid: &ClaimUid, claim: &ResourceClaim) {
        let consumers = claim
            .status
            .iter()
            .flat_map(|status| status.reserved_for.iter().flatten());
        let pods = BTreeSet::from_iter(consumers.map(|consumer| &consumer.name))
            .into_iter()
            .take(MAX_LISTED_PODS)
            .cloned()
            .collect();
        let can_change = claim
            .owner_references()
            .iter()
            .all(|owner| owner.kind != "Pod");
        self.consumers
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(uid.clone(), Consumers { pods, can_change });
    }

    pub(super) async fn refresh_consumers(&self) {
        let Ok(mut claims) = self.list_claims().await else {
            return;
        };
        {
            let mut consumers = self
                .consumers
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            let prepared = BTreeSet::from_iter(claims.iter().map(|claim| claim.uid.clone()));
            consumers.retain(|uid, _| prepared.contains(uid));
            claims.retain(|claim| {
                consumers
                    .get(&claim.uid)
                    .is_none_or(|known| known.can_change)
            });
        }
        for claim in claims {
            let _ = self.fetch_claim(claim).await;
        }
    }
}
