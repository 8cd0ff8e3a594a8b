//! Emits an event on each pod whose program has caused an Xid.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::{core::v1::ObjectReference, resource::v1::ResourceClaim};
use kerf_api::{ClaimUid, GpuIndex, Placement, health::FaultCode};
use kube::{Api, Client};
use tokio::time::Instant;

use crate::{
    checkpoint::{Access, CheckpointStore, ClaimRef},
    events::{EventReason, EventSender},
    host_fs::HostFs,
    process_claims::list_process_claims,
};

/// NVML's event names no process, so a report waits this long for the kernel log, which does.
const ATTRIBUTION_DELAY: Duration = Duration::from_millis(600);
const EVENT_REPEAT_INTERVAL: Duration = Duration::from_secs(60);

/// An Xid that a pod's own program caused.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ApplicationError {
    pub gpu: GpuIndex,
    pub partition: Option<Placement>,
    pub fault_code: FaultCode,
}

struct PendingError {
    first_seen: Instant,
    /// The claims of the processes that the kernel log named.
    attributed_claims: BTreeSet<ClaimUid>,
}

pub struct ApplicationErrorReporter {
    client: Client,
    events: EventSender,
    checkpoints: Arc<CheckpointStore>,
    pending: BTreeMap<ApplicationError, PendingError>,
    last_reported: BTreeMap<(ClaimUid, FaultCode), Instant>,
}

impl ApplicationErrorReporter {
    pub fn new(client: Client, events: EventSender, checkpoints: Arc<CheckpointStore>) -> Self {
        Self {
            client,
            events,
            checkpoints,
            pending: BTreeMap::new(),
            last_reported: BTreeMap::new(),
        }
    }

    /// `pid` identifies a share by its mounts. Any other claim is the only user of its device.
    pub async fn add_error(&mut self, host: &HostFs, error: ApplicationError, pid: Option<u32>) {
        let mounted = pid
            .and_then(|pid| list_process_claims(host, pid))
            .unwrap_or_default();
        let claims = self.list_affected_claims(&error).await;
        let attributed = claims
            .into_iter()
            .map(|claim| claim.uid)
            .filter(|uid| mounted.contains(uid));
        let new_entry = PendingError {
            first_seen: Instant::now(),
            attributed_claims: BTreeSet::new(),
        };
        self.pending
            .entry(error)
            .or_insert(new_entry)
            .attributed_claims
            .extend(attributed);
    }

    async fn list_affected_claims(&self, error: &ApplicationError) -> Vec<ClaimRef> {
        let ApplicationError { gpu, partition, .. } = *error;
        let is_affected = move |access| match access {
            Access::Partition { placement, .. } => {
                partition.is_none_or(|faulty| faulty == placement)
            }
            other => other != Access::Admin,
        };
        self.checkpoints
            .read(move |guard| {
                guard
                    .list_claims_on_gpu(gpu, is_affected)
                    .cloned()
                    .collect()
            })
            .await
            .unwrap_or_default()
    }

    pub fn discard_pending(&mut self) {
        self.pending.clear();
    }

    pub async fn report_due_errors(&mut self) {
        self.last_reported
            .retain(|_, time| time.elapsed() < EVENT_REPEAT_INTERVAL);
        let due = Vec::from_iter(self.pending.extract_if(.., |_, pending| {
            pending.first_seen.elapsed() >= ATTRIBUTION_DELAY
        }));
        for (
            error,
            PendingError {
                attributed_claims, ..
            },
        ) in due
        {
            let mut claims = self.list_affected_claims(&error).await;
            claims.retain(|claim| {
                attributed_claims.is_empty() || attributed_claims.contains(&claim.uid)
            });
            let is_ambiguous = claims.len() > 1 && attributed_claims.is_empty();
            let qualifier = if is_ambiguous {
                ", perhaps of another pod that shares it,"
            } else {
                ""
            };
            let ApplicationError {
                gpu, fault_code, ..
            } = error;
            let message = format!(
                "a program on {gpu}{qualifier} had an error: {fault_code}; the GPU stays in service"
            );
            for claim in claims {
                if let Entry::Vacant(entry) = self
                    .last_reported
                    .entry((claim.uid.clone(), fault_code.clone()))
                {
                    entry.insert(Instant::now());
                    tokio::spawn(emit_pod_events(
                        self.client.clone(),
                        self.events.clone(),
                        claim,
                        message.clone(),
                    ));
                }
            }
        }
    }
}

async fn emit_pod_events(client: Client, events: EventSender, claim: ClaimRef, message: String) {
    let Ok(found) = Api::<ResourceClaim>::namespaced(client, &claim.namespace)
        .get(&claim.name)
        .await
    else {
        return;
    };
    let consumers = found
        .status
        .and_then(|status| status.reserved_for)
        .unwrap_or_default();
    for consumer in consumers
        .into_iter()
        .filter(|consumer| consumer.resource == "pods")
    {
        let pod = ObjectReference {
            kind: Some("Pod".into()),
            namespace: Some(claim.namespace.clone()),
            name: Some(consumer.name),
            uid: Some(consumer.uid),
            ..Default::default()
        };
        events.emit_event(pod, EventReason::GpuProgramError, message.clone());
    }
}
