//! Creates Kubernetes Events. Each caller has its own policy for queueing and retries.

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{Api, Client, api::ObjectMeta};

pub struct EventDetails<'a> {
    /// The program that reports the event, and the node that it runs on.
    pub component: &'a str,
    pub host: Option<String>,
    pub object: ObjectReference,
    pub is_warning: bool,
    pub reason: String,
    pub action: Option<String>,
    pub message: String,
}

impl EventDetails<'_> {
    /// Timestamps the event with the current time.
    pub fn into_event(self) -> Event {
        let now = Some(Time(Timestamp::now()));
        Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{}-", self.component)),
                ..Default::default()
            },
            source: Some(EventSource {
                component: Some(self.component.into()),
                host: self.host,
            }),
            involved_object: self.object,
            type_: Some(if self.is_warning { "Warning" } else { "Normal" }.into()),
            reason: Some(self.reason),
            action: self.action,
            message: Some(self.message),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Default::default()
        }
    }
}

pub async fn create_event(client: &Client, event: &Event) -> kube::Result<()> {
    // Events about cluster-scoped objects belong in the `default` namespace.
    let namespace = event
        .involved_object
        .namespace
        .as_deref()
        .unwrap_or("default");
    Api::namespaced(client.clone(), namespace)
        .create(&Default::default(), event)
        .await
        .map(drop)
}
