//! Reconciles this node's ResourceSlices with its inventory and plans, including after another
//! client changes or deletes them.

mod diff;
mod feature_gates;
mod status;

use std::{pin::pin, time::Duration};

use anyhow::{Context, ensure};
use futures::TryStreamExt;
use k8s_openapi::api::{
    core::v1::Node,
    resource::v1::{ResourcePool, ResourceSlice, ResourceSliceSpec},
};
use kerf_api::{
    DriverName,
    crd::{GpuNode, GpuNodeStatus},
    resource_slice::{self, Features, Pool, Slice},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ListParams, ObjectMeta, WatchEvent, WatchParams},
};
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use self::{
    diff::{SliceWrite, compute_writes},
    feature_gates::probe_feature_gates,
    status::build_status,
};
use crate::{
    config::Config,
    discovery::{Inventory, InventoryReceiver},
    events::{EventReason, EventSender},
    gpu_node::{GpuNodeReceiver, GpuNodeState},
    metrics::PUBLISH_ERRORS,
};

/// The minimum interval between two batches of writes.
const MIN_PUBLISH_INTERVAL: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(15);
const WATCH_DURATION: Duration = Duration::from_secs(290);

pub struct Publisher {
    client: Client,
    slices: Api<ResourceSlice>,
    driver: DriverName,
    node: String,
    inventory: InventoryReceiver,
    gpu_node: GpuNodeReceiver,
    events: EventSender,
    /// Cleared whenever the API server may have restarted, possibly with other feature gates.
    features: Option<Features>,
}

impl Publisher {
    pub fn new(
        config: &Config,
        client: Client,
        inventory: InventoryReceiver,
        gpu_node: GpuNodeReceiver,
        events: EventSender,
    ) -> Self {
        Self {
            slices: Api::all(client.clone()),
            client,
            driver: config.driver_name.clone(),
            node: config.node_name.clone(),
            inventory,
            gpu_node,
            events,
            features: None,
        }
    }

    pub async fn run(mut self) -> ! {
        let mut failure_count = 0;
        loop {
            match self.publish_and_wait().await {
                Ok(()) => failure_count = 0,
                Err(error) => {
                    self.features = None;
                    failure_count += 1;
                    PUBLISH_ERRORS.inc();
                    // A single failure is usually a race with the kubelet's deletion of slices at
                    // startup.
                    if failure_count == 5 {
                        self.events.emit_node_event(
                            EventReason::PublishFailed,
                            format!("cannot publish GPUs, still trying: {error:#}"),
                        );
                    }
                }
            }
            sleep(
                MAX_BACKOFF
                    .min(MIN_PUBLISH_INTERVAL.saturating_mul(2u32.saturating_pow(failure_count))),
            )
            .await;
        }
    }

    async fn publish_and_wait(&mut self) -> anyhow::Result<()> {
        let resource_version = timeout(PUBLISH_TIMEOUT, self.publish())
            .await
            .context("the API server did not answer")??;
        let Some(version) = resource_version else {
            return Ok(());
        };
        let started = Instant::now();
        let params = WatchParams::default()
            .fields(&self.build_field_selector())
            .timeout(WATCH_DURATION.as_secs() as u32)
            .disable_bookmarks();
        let change = async {
            pin!(self.slices.watch(&params, &version).await?)
                .try_next()
                .await
        };
        tokio::select! {
            change = timeout(WATCH_DURATION + PUBLISH_TIMEOUT, change) => match change.context("the watch went silent")?? {
                Some(WatchEvent::Error(status)) => anyhow::bail!("the watch failed: {}", status.message),
                None if started.elapsed() + PUBLISH_TIMEOUT < WATCH_DURATION => self.features = None,
                _ => {}
            },
            changed = self.inventory.changed() => changed?,
            changed = self.gpu_node.changed() => changed?,
        }
        Ok(())
    }

    /// Returns the version to watch from, if there was nothing to write.
    async fn publish(&mut self) -> anyhow::Result<Option<String>> {
        let features = match self.features {
            Some(features) => features,
            None => {
                let empty = self
                    .build_slices(Pool {
                        gpu: None,
                        slices: vec![Slice::default()],
                    })
                    .remove(0);
                let features = probe_feature_gates(&self.client, empty).await;
                *self
                    .features
                    .insert(features.context("cannot probe the cluster's features")?)
            }
        };
        let stored = self
            .slices
            .list(&ListParams::default().fields(&self.build_field_selector()))
            .await?;
        let state = self.inventory.borrow_and_update().clone();
        let gpu_node = self.gpu_node.borrow_and_update().clone();
        let node = gpu_node.get_object();
        let empty_inventory = Inventory::default();
        let inventory = state.as_ready().unwrap_or(&empty_inventory);
        let pools = resource_slice::build_pools(
            &inventory.gpus,
            &inventory.health,
            &node.map_or_default(|node| node.spec.clone()),
            features,
        );
        let writes = compute_writes(
            &stored.items,
            &Vec::from_iter(pools.into_iter().flat_map(|pool| self.build_slices(pool))),
        );
        let is_up_to_date = writes.is_empty();
        for write in writes {
            self.apply_write(write).await?;
        }
        let generation = node
            .and_then(|node| node.metadata.generation)
            .unwrap_or_default();
        self.write_status(&gpu_node, build_status(inventory, features, generation))
            .await?;
        if !is_up_to_date {
            info!(
                gpus = inventory.gpus.len(),
                shares = features.consumable_capacity,
                "published"
            );
        }
        Ok(stored.metadata.resource_version.filter(|_| is_up_to_date))
    }

    /// Ignores a conflict: the object has changed, so its watch triggers another attempt.
    async fn write_status(
        &self,
        gpu_node: &GpuNodeState,
        status: GpuNodeStatus,
    ) -> anyhow::Result<()> {
        let nodes = Api::<GpuNode>::all(self.client.clone());
        let options = Default::default();
        let written = match gpu_node {
            GpuNodeState::Present(node) if node.status.as_ref() == Some(&status) => return Ok(()),
            GpuNodeState::Present(node) => {
                nodes
                    .replace_status(
                        &self.node,
                        &options,
                        &GpuNode {
                            status: Some(status),
                            ..GpuNode::clone(node)
                        },
                    )
                    .await
            }
            _ if status.health.is_empty() => return Ok(()),
            _ => {
                let node = gpu_node
                    .get_object()
                    .cloned()
                    .unwrap_or_else(|| GpuNode::new(&self.node, Default::default()));
                nodes
                    .create(&options, &self.set_node_owner(node).await?)
                    .await
            }
        };
        match written {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
            other => other.map(drop).context("cannot write the GpuNode"),
        }
    }

    /// Makes the Node the owner of `object`. The Node is read every time, because an object owned
    /// by a deleted Node of the same name would be garbage-collected.
    async fn set_node_owner<K: Resource>(&self, mut object: K) -> kube::Result<K> {
        let node = Api::<Node>::all(self.client.clone())
            .get_metadata(&self.node)
            .await?;
        object
            .owner_references_mut()
            .extend(node.controller_owner_ref(&()));
        object
            .owner_references_mut()
            .iter_mut()
            .for_each(|owner| owner.block_owner_deletion = None);
        Ok(object)
    }

    async fn apply_write(&self, write: SliceWrite) -> anyhow::Result<()> {
        let (sent, stored_slice) = match write {
            SliceWrite::Delete(name) => {
                return Ok(self
                    .slices
                    .delete(&name, &Default::default())
                    .await
                    .map(drop)?);
            }
            SliceWrite::Create(slice) => {
                let slice = Box::new(self.set_node_owner(*slice).await?);
                let stored_slice = self.slices.create(&Default::default(), &slice).await?;
                (slice, stored_slice)
            }
            SliceWrite::Replace(slice) => {
                let stored_slice = self
                    .slices
                    .replace(&slice.name_any(), &Default::default(), &slice)
                    .await?;
                (slice, stored_slice)
            }
        };
        ensure!(
            sent.spec == stored_slice.spec,
            "the API server stored something other than what was sent"
        );
        Ok(())
    }

    fn build_field_selector(&self) -> String {
        format!("spec.driver={},spec.nodeName={}", self.driver, self.node)
    }

    /// Names are deterministic, so retrying a create whose response was lost cannot publish a GPU
    /// twice.
    fn build_slices(&self, Pool { gpu, slices }: Pool) -> Vec<ResourceSlice> {
        let pool = ResourcePool {
            name: resource_slice::build_pool_name(&self.node, gpu),
            generation: 0,
            resource_slice_count: slices.len() as i64,
        };
        let stem = format!(
            "-{}-{}",
            self.driver,
            gpu.map_or("compute".into(), |gpu| gpu.to_string())
        );
        let slice = |Slice { devices, counters }| {
            let suffix = if devices.is_empty() {
                format!("{stem}-counters")
            } else {
                stem.clone()
            };
            ResourceSlice {
                metadata: ObjectMeta {
                    name: Some(resource_slice::truncate_with_hash(&self.node, &suffix)),
                    ..Default::default()
                },
                spec: ResourceSliceSpec {
                    driver: self.driver.to_string(),
                    node_name: Some(self.node.clone()),
                    pool: pool.clone(),
                    devices: Some(devices).filter(|devices| !devices.is_empty()),
                    shared_counters: counters.map(|counters| vec![counters]),
                    ..Default::default()
                },
            }
        };
        slices.into_iter().map(slice).collect()
    }
}
