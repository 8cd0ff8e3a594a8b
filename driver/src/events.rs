//! Writes events to the log, and sends them to the API server.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, ObjectReference};
use kerf_telemetry::events::{EventDetails, create_event};
use kube::Client;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::config::Config;

/// Events that do not fit in the queue are only logged.
const QUEUE_CAPACITY: usize = 64;
const MAX_SEND_ATTEMPTS: u32 = 6;
const EVENT_SEND_TIMEOUT: Duration = Duration::from_secs(10);

/// The `reason` of an Event. The variant names are user-visible, and must not change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EventReason {
    ClaimReclaimed,
    GpuCordoned,
    GpuFault,
    GpuGone,
    GpuInService,
    GpuProgramError,
    GpuWarning,
    GpuWithheld,
    GpusFound,
    LegacyRuntime,
    NoKernelLog,
    NvSwitchError,
    PartitionFailed,
    PublishFailed,
    RecordsRebuilt,
    WaitingForDriver,
}

impl EventReason {
    /// Whether the Event's type is `Normal` rather than `Warning`.
    fn is_normal(self) -> bool {
        matches!(
            self,
            Self::ClaimReclaimed | Self::GpuCordoned | Self::GpuInService | Self::GpusFound
        )
    }
}

#[derive(Clone)]
pub struct EventSender {
    node: String,
    queue: mpsc::Sender<Event>,
}

impl EventSender {
    pub fn start(client: Client, config: &Config) -> Self {
        let (queue, mut queued) = mpsc::channel(QUEUE_CAPACITY);
        tokio::spawn(async move {
            while let Some(event) = queued.recv().await {
                send_event(&client, &event).await;
            }
        });
        Self {
            node: config.node_name.clone(),
            queue,
        }
    }

    /// Logs `message`, and emits it in an Event about this node.
    pub fn emit_node_event(&self, reason: EventReason, message: String) {
        self.emit_event(self.build_node_reference(), reason, message);
    }

    /// As in the kubelet's own events, the node's name is used as its UID.
    fn build_node_reference(&self) -> ObjectReference {
        let name = Some(self.node.clone());
        ObjectReference {
            kind: Some("Node".into()),
            name: name.clone(),
            uid: name,
            ..Default::default()
        }
    }

    pub fn emit_event(&self, object: ObjectReference, reason: EventReason, message: String) {
        if reason.is_normal() {
            info!(?reason, "{message}");
        } else {
            warn!(?reason, "{message}");
        }
        let details = EventDetails {
            component: "kerf-driver",
            host: Some(self.node.clone()),
            object,
            is_warning: !reason.is_normal(),
            reason: format!("{reason:?}"),
            action: None,
            message,
        };
        let _ = self.queue.try_send(details.into_event());
    }
}

async fn send_event(client: &Client, event: &Event) {
    for attempt in 0..MAX_SEND_ATTEMPTS {
        if let Ok(Ok(())) = timeout(EVENT_SEND_TIMEOUT, create_event(client, event)).await {
            return;
        }
        sleep(Duration::from_secs(1 << attempt)).await;
    }
    warn!(
        reason = event.reason,
        "the API server did not accept an event"
    );
}
