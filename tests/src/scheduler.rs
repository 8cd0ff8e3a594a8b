//! Submits claims to kube-scheduler, for programs that run on the node.

use std::time::Duration;

use k8s_openapi::api::{core::v1::Pod, resource::v1::ResourceClaim};
use kube::{Api, Client, api::DeleteParams};
use serde_json::{Value, from_value, json};

use crate::objects;

pub struct Scheduler {
    pub claims: Api<ResourceClaim>,
    pods: Api<Pod>,
}

async fn poll_until(mut predicate: impl AsyncFnMut() -> kube::Result<bool>) -> anyhow::Result<()> {
    let polling = async {
        while !predicate().await? {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    };
    tokio::time::timeout(Duration::from_secs(90), polling).await?
}

impl Scheduler {
    pub fn new(client: &Client) -> Self {
        Self {
            claims: Api::default_namespaced(client.clone()),
            pods: Api::default_namespaced(client.clone()),
        }
    }

    /// Creates `claim` and a pod with the same name. Returns the claim as it was stored.
    pub async fn submit(&self, claim: Value) -> anyhow::Result<ResourceClaim> {
        let name = claim["metadata"]["name"].as_str().unwrap_or_default();
        let mut pod = objects::build_pod(name, &[name]);
        pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        let stored = self
            .claims
            .create(&Default::default(), &from_value(claim)?)
            .await?;
        self.pods
            .create(&Default::default(), &from_value(pod)?)
            .await?;
        Ok(stored)
    }

    /// Waits until the pod's `PodScheduled` condition has one of `values`.
    pub async fn wait_for_scheduled_condition(
        &self,
        name: &str,
        values: &[&str],
    ) -> anyhow::Result<()> {
        poll_until(async || {
            let conditions = self
                .pods
                .get(name)
                .await?
                .status
                .and_then(|status| status.conditions);
            Ok(conditions.iter().flatten().any(|condition| {
                condition.type_ == "PodScheduled" && values.contains(&&*condition.status)
            }))
        })
        .await
    }

    pub async fn remove(&self, name: &str) -> anyhow::Result<()> {
        self.pods
            .delete(name, &DeleteParams::default().grace_period(0))
            .await?;
        self.claims.delete(name, &Default::default()).await?;
        poll_until(async || Ok(self.claims.get_opt(name).await?.is_none())).await
    }
}
