//! Applies a planning cycle's actions to the API server. A failed action is planned again in a
//! later cycle.

#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use k8s_openapi::{
    api::{
        core::v1::{Node, Pod, ResourceQuota},
        resource::v1::ResourceClaim,
    },
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kerf_api::crd::GpuNode;
use kerf_planner::{
    actions::{Actions, EventReason, GpuNodePatch, PlannedEvent, PodRelease, QuotaUpdate},
    cache::{ClaimSummary, NodeName, PodSummary},
    keys::{CLOSED_LABEL, CONTROLLER_NAME, QUOTA_GATE, REBOOT_CONDITION},
};
use kerf_telemetry::events::{EventDetails, create_event};
use kube::{
    Api, Client,
    api::{DeleteParams, EvictParams, Patch, Preconditions},
};
use serde_json::{from_value, json};
use tokio::{sync::Semaphore, time::timeout};
use tracing::{info, warn};

use crate::metrics::{self, ApiAction};

const MAX_CONCURRENT_WRITES: usize = 16;
const MAX_CONCURRENT_EVENTS: usize = 4;
const API_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The minimum interval between identical events for one object.
const EVENT_REPEAT_INTERVAL: Duration = Duration::from_secs(600);
const PATCH_RETRY_INTERVAL: Duration = Duration::from_millis(500);
const RELEASE_RETRY_INTERVAL: Duration = Duration::from_secs(3);
const EVICTION_RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub struct Executor {
    client: Client,
    rate_limits: Mutex<RateLimitCache>,
    /// Limits concurrent event requests, so that a burst of events cannot delay other writes.
    event_permits: Semaphore,
}

#[derive(PartialEq, Eq, Hash)]
enum RateLimitKind {
    /// A second patch with the same generation precondition would fail.
    GpuNodePatch,
    PodRelease,
    Eviction,
    /// One entry per pod, so that the pod's latest event is its current reason, even if that reason
    /// recurs.
    PendingReason,
    Event(String),
}

/// Suppresses repeated events and API requests.
#[derive(Default)]
struct RateLimitCache {
    /// Maps an object's UID, or a node's name, to its last deduplication key and that entry's
    /// expiry time.
    entries: HashMap<(String, RateLimitKind), (String, Instant)>,
    last_pruned: Option<Instant>,
}

impl RateLimitCache {
    /// Returns `false` if `dedup_key` was last recorded for `uid` and `topic` less than `interval` before `now`.
    /// Otherwise records it and returns `true`.
    fn try_acquire(
        &mut self,
        uid: &str,
        kind: RateLimitKind,
        dedup_key: &str,
        interval: Duration,
        now: Instant,
    ) -> bool {
        if self
            .last_pruned
            .is_none_or(|last_pruned| now - last_pruned > EVENT_REPEAT_INTERVAL / 10)
        {
            self.entries.retain(|_, (_, until)| *until > now);
            self.last_pruned = Some(now);
        }
        let key = (uid.to_owned(), kind);
        let is_allowed = self
            .entries
            .get(&key)
            .is_none_or(|(recorded_key, until)| recorded_key != dedup_key || *until <= now);
        if is_allowed {
            self.entries.insert(key, (dedup_key.into(), now + interval));
        }
        is_allowed
    }
}

impl Executor {
    pub async fn connect() -> anyhow::Result<Arc<Self>> {
        let mut config = kube::Config::infer().await?;
        // `default_retry` would repeat for minutes an eviction that a PodDisruptionBudget rejects.
        config.default_retry = false;
        Ok(Self::new(config.try_into()?))
    }

    fn new(client: Client) -> Arc<Self> {
        Arc::new(Self {
            client,
            rate_limits: Mutex::default(),
            event_permits: Semaphore::new(MAX_CONCURRENT_EVENTS),
        })
    }

    pub async fn execute(
        self: &Arc<Self>,
        Actions {
            mut gpu_node_patches,
            mut events,
            mut evictions,
            claims_to_relabel,
            reboot_conditions,
            mut pod_releases,
            quota_updates,
            ..
        }: Actions,
    ) {
        gpu_node_patches.retain(|node, node_patch| {
            self.try_acquire(
                node,
                RateLimitKind::GpuNodePatch,
                &node_patch.generation.to_string(),
                PATCH_RETRY_INTERVAL,
            )
        });
        events.retain(|event| self.should_send(event));
        evictions.retain(|pod| {
            self.try_acquire(
                &pod.uid,
                RateLimitKind::Eviction,
                "",
                EVICTION_RETRY_INTERVAL,
            )
        });
        pod_releases.retain(|release| {
            self.try_acquire(
                &release.pod.uid,
                RateLimitKind::PodRelease,
                "",
                RELEASE_RETRY_INTERVAL,
            )
        });
        let releaser = self.clone();
        tokio::spawn(async move {
            stream::iter(pod_releases)
                .for_each_concurrent(MAX_CONCURRENT_WRITES, |release| {
                    releaser.release_pod(release)
                })
                .await
        });
        let patch_events = stream::iter(gpu_node_patches)
            .map(|(node, node_patch)| self.patch_gpu_node(node, node_patch))
            .buffered(MAX_CONCURRENT_WRITES);
        events.extend(patch_events.concat().await);
        let relabel = |claim| run_api_request(ApiAction::LabelClaim, self.relabel_claim(claim));
        stream::iter(claims_to_relabel)
            .map(relabel)
            .buffered(MAX_CONCURRENT_WRITES)
            .count()
            .await;
        let set_condition = |(node, message)| {
            run_api_request(
                ApiAction::SetNodeCondition,
                self.set_reboot_condition(node, message),
            )
        };
        stream::iter(reboot_conditions)
            .map(set_condition)
            .buffered(MAX_CONCURRENT_WRITES)
            .count()
            .await;
        let update_quota = |update| {
            run_api_request(
                ApiAction::UpdateQuotaStatus,
                self.update_quota_status(update),
            )
        };
        stream::iter(quota_updates)
            .map(update_quota)
            .buffered(MAX_CONCURRENT_WRITES)
            .count()
            .await;

        // Events and evictions run in background tasks, so that they do not delay the next cycle.
        let event_sender = self.clone();
        let evictor = self.clone();
        tokio::spawn(async move {
            for event in events {
                let _permit = event_sender.event_permits.acquire().await;
                run_api_request(ApiAction::SendEvent, event_sender.send_event(event)).await;
            }
        });
        tokio::spawn(async move {
            stream::iter(evictions)
                .for_each_concurrent(MAX_CONCURRENT_WRITES, |pod| evictor.evict_pod(pod))
                .await
        });
    }

    fn should_send(&self, event: &PlannedEvent) -> bool {
        let kind = if event.pending_reason.is_some() {
            RateLimitKind::PendingReason
        } else {
            RateLimitKind::Event(event.message.clone())
        };
        self.try_acquire(
            event.object.uid.as_deref().unwrap_or_default(),
            kind,
            event.dedup_key(),
            EVENT_REPEAT_INTERVAL,
        )
    }

    fn try_acquire(
        &self,
        uid: &str,
        kind: RateLimitKind,
        dedup_key: &str,
        interval: Duration,
    ) -> bool {
        let mut rate_limits = self
            .rate_limits
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        rate_limits.try_acquire(uid, kind, dedup_key, interval, Instant::now())
    }

    /// Returns the patch's events, or none if the patch failed, as it does when the generation has
    /// changed.
    async fn patch_gpu_node(
        &self,
        node: NodeName,
        GpuNodePatch {
            generation,
            plans,
            repair_spec,
            events,
            steps,
        }: GpuNodePatch,
    ) -> Vec<PlannedEvent> {
        let patch = json!([
            {"op": "test", "path": "/metadata/generation", "value": generation},
            {"op": "add", "path": "/spec/plans", "value": plans},
            {"op": "add", "path": "/spec/care", "value": repair_spec},
        ]);
        let request = async {
            let patch = Patch::<()>::Json(from_value(patch)?);
            Api::<GpuNode>::all(self.client.clone())
                .patch(&node, &Default::default(), &patch)
                .await?;
            steps
                .iter()
                .for_each(|step| metrics::count_repair_step(*step));
            info!(%node, plans = %json!(plans), repair_spec = %json!(repair_spec), "planned");
            Ok(())
        };
        if run_api_request(ApiAction::PatchGpuNode, request).await {
            events
        } else {
            Vec::new()
        }
    }

    async fn release_pod(&self, PodRelease { pod, claims }: PodRelease) {
        let namespace = &pod.name.namespace;
        for claim in claims {
            match Api::namespaced(self.client.clone(), namespace)
                .create(&Default::default(), &claim)
                .await
            {
                Ok(_) => {}
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                Err(error) => {
                    let error_message = if let kube::Error::Api(status) = error {
                        status.message
                    } else {
                        error.to_string()
                    };
                    return self
                        .send_deduplicated_event(PlannedEvent::for_pod(
                            &pod,
                            EventReason::WaitingForGpu,
                            format!("cannot create its claim: {error_message}"),
                        ))
                        .await;
                }
            }
        }
        let remove_gate = async {
            let patch = json!({"metadata": {"uid": pod.uid}, "spec": {"schedulingGates": [{"$patch": "delete", "name": QUOTA_GATE}]}});
            let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
            Ok(pods
                .patch(
                    &pod.name.name,
                    &Default::default(),
                    &Patch::Strategic(patch),
                )
                .await
                .map(drop)?)
        };
        if pod.is_gated {
            run_api_request(ApiAction::RemoveSchedulingGate, remove_gate).await;
        }
    }

    async fn update_quota_status(
        &self,
        QuotaUpdate {
            namespace,
            quota,
            key,
            used,
        }: QuotaUpdate,
    ) -> anyhow::Result<()> {
        let quotas = Api::<ResourceQuota>::namespaced(self.client.clone(), &namespace);
        let patch = json!({"status": {"used": {key: used}}});
        Ok(quotas
            .patch_status(&quota, &Default::default(), &Patch::Merge(patch))
            .await
            .map(drop)?)
    }

    async fn send_deduplicated_event(&self, event: PlannedEvent) {
        if self.should_send(&event) {
            run_api_request(ApiAction::SendEvent, self.send_event(event)).await;
        }
    }

    async fn relabel_claim(&self, claim: Arc<ClaimSummary>) -> anyhow::Result<()> {
        let value = (!claim.is_closed).then_some("true");
        let patch =
            Patch::Merge(json!({"metadata": {"uid": claim.uid, "labels": {CLOSED_LABEL: value}}}));
        let claims = Api::<ResourceClaim>::namespaced(self.client.clone(), &claim.name.namespace);
        Ok(claims
            .patch(&claim.name.name, &Default::default(), &patch)
            .await
            .map(drop)?)
    }

    async fn set_reboot_condition(
        &self,
        node: NodeName,
        message: Option<String>,
    ) -> anyhow::Result<()> {
        let status = if message.is_some() { "True" } else { "False" };
        let reason = if message.is_some() {
            "GpuFault"
        } else {
            "NotNeeded"
        };
        let now = Time(Timestamp::now());
        let condition = json!({
            "type": REBOOT_CONDITION, "status": status, "reason": reason, "message": message,
            "lastHeartbeatTime": now, "lastTransitionTime": now,
        });
        let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
        Ok(Api::<Node>::all(self.client.clone())
            .patch_status(&node, &Default::default(), &patch)
            .await
            .map(drop)?)
    }

    async fn send_event(&self, event: PlannedEvent) -> anyhow::Result<()> {
        let details = EventDetails {
            component: CONTROLLER_NAME,
            host: None,
            object: event.object,
            is_warning: event.reason.is_warning(),
            reason: event.reason.as_str().into(),
            action: event.pending_reason.map(|reason| reason.to_string()),
            message: event.message,
        };
        Ok(create_event(&self.client, &details.into_event()).await?)
    }

    async fn evict_pod(&self, pod: Arc<PodSummary>) {
        let delete_options = DeleteParams {
            preconditions: Some(Preconditions {
                uid: Some(pod.uid.clone()),
                resource_version: None,
            }),
            ..Default::default()
        };
        let options = EvictParams {
            delete_options: Some(delete_options),
            ..Default::default()
        };
        let namespace = &pod.name.namespace;
        let name = &pod.name.name;
        let Err(error) = Api::<Pod>::namespaced(self.client.clone(), namespace)
            .evict(name, &options)
            .await
        else {
            return;
        };
        let error_message = match error {
            kube::Error::Api(status) if [404, 409].contains(&status.code) => return,
            kube::Error::Api(status) => status.message,
            other => other.to_string(),
        };
        let message = format!(
            "pod {namespace}/{name} holds a failed GPU, and cannot be evicted yet: {error_message}"
        );
        if let Some(node) = &pod.node {
            self.send_deduplicated_event(PlannedEvent::for_node(
                node,
                EventReason::GpuEvictionBlocked,
                message.clone(),
            ))
            .await;
        }
        self.send_deduplicated_event(PlannedEvent::for_pod(
            &pod,
            EventReason::GpuEvictionBlocked,
            message,
        ))
        .await;
    }
}

async fn run_api_request(
    action: ApiAction,
    request: impl Future<Output = anyhow::Result<()>>,
) -> bool {
    let result = timeout(API_REQUEST_TIMEOUT, request)
        .await
        .unwrap_or_else(|elapsed| Err(elapsed.into()));
    metrics::count_api_result(action, result.is_err());
    result
        .inspect_err(|error| warn!("cannot {action}: {error}"))
        .is_ok()
}
