//! Detects other plugins that advertise this node's GPUs, which could allocate a GPU twice.

use std::{collections::BTreeMap, path::PathBuf, time::SystemTime};

use futures::StreamExt;
use k8s_openapi::api::{core::v1::Node, resource::v1::ResourceSlice};
use kerf_api::{DriverName, Gpu, extended_resources, parse_quantity};
use kube::{
    Api, Client, Resource,
    runtime::{WatchStreamExt, reflector, reflector::Store, watcher},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{config::Config, host_fs::HostFs};

/// The kubelet's device manager checkpoint.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DeviceManagerCheckpoint {
    pod_device_entries: Option<Vec<PodDeviceEntry>>,
    registered_devices: Option<BTreeMap<String, Option<Vec<String>>>>,
}

#[derive(Deserialize)]
struct PodDeviceEntry {
    #[serde(rename = "PodUID")]
    pod: String,
    #[serde(rename = "ResourceName")]
    resource: String,
    /// By NUMA node.
    #[serde(rename = "DeviceIDs")]
    devices: BTreeMap<String, Vec<String>>,
}

/// A device plugin or DRA driver that advertises GPUs.
pub struct ConflictingPlugin {
    description: String,
    /// Empty if the IDs are unknown.
    device_ids: Vec<String>,
}

pub struct PluginConflictDetector {
    driver: DriverName,
    kubelet_dir: PathBuf,
    node: Store<Node>,
    slices: Store<ResourceSlice>,
    checkpoint: DeviceManagerCheckpoint,
    checkpoint_mtime: Option<SystemTime>,
}

async fn start_reflector<K>(client: &Client, fields: String) -> anyhow::Result<Store<K>>
where
    K: Resource<DynamicType = ()>
        + Clone
        + std::fmt::Debug
        + DeserializeOwned
        + Send
        + Sync
        + 'static,
{
    let (store, writer) = reflector::store();
    let events = watcher(
        Api::all(client.clone()),
        watcher::Config::default().fields(&fields),
    );
    tokio::spawn(
        events
            .default_backoff()
            .reflect(writer)
            .for_each(async |event| {
                let _ = event.inspect_err(|error| {
                    tracing::warn!("cannot watch {}: {error}", K::plural(&()))
                });
            }),
    );
    store.wait_until_ready().await?;
    Ok(store)
}

impl PluginConflictDetector {
    pub async fn start(config: &Config, client: &Client, host: &HostFs) -> anyhow::Result<Self> {
        let name = &config.node_name;
        let driver = config.driver_name.clone();
        let (node, slices) = tokio::try_join!(
            start_reflector(client, format!("metadata.name={name}")),
            start_reflector(
                client,
                format!("spec.nodeName={name},spec.driver!={driver}")
            )
        )?;
        let kubelet_dir = host.to_local_path(host.resolve("/", &config.kubelet_dir)?);
        Ok(Self {
            driver,
            kubelet_dir,
            node,
            slices,
            checkpoint: DeviceManagerCheckpoint::default(),
            checkpoint_mtime: None,
        })
    }

    pub fn find_plugins(&mut self) -> Vec<ConflictingPlugin> {
        let path = self
            .kubelet_dir
            .join("device-plugins/kubelet_internal_checkpoint");
        let mtime = path.metadata().and_then(|file| file.modified()).ok();
        if mtime != self.checkpoint_mtime {
            let json: Value = std::fs::read(&path)
                .ok()
                .and_then(|json| serde_json::from_slice(&json).ok())
                .unwrap_or_default();
            self.checkpoint =
                DeviceManagerCheckpoint::deserialize(&json["Data"]).unwrap_or_default();
            self.checkpoint_mtime = mtime;
        }
        let DeviceManagerCheckpoint {
            pod_device_entries,
            registered_devices,
        } = &self.checkpoint;
        let mut plugins = BTreeMap::<String, Vec<String>>::new();
        for (resource, devices) in registered_devices.iter().flatten() {
            devices.iter().flatten().for_each(|id| {
                plugins
                    .entry(resource.clone())
                    .or_default()
                    .push(id.clone())
            });
        }
        for node in self.node.state() {
            let capacity = node
                .status
                .iter()
                .flat_map(|status| status.capacity.iter().flatten());
            capacity
                .filter(|(_, amount)| parse_quantity(amount) != Some(0.0))
                .for_each(|(resource, _)| _ = plugins.entry(resource.clone()).or_default());
        }
        // A plugin's pods can keep running after the plugin is removed.
        for entry in pod_device_entries
            .iter()
            .flatten()
            .filter(|entry| self.kubelet_dir.join("pods").join(&entry.pod).exists())
        {
            plugins
                .entry(entry.resource.clone())
                .or_default()
                .extend(entry.devices.values().flatten().cloned());
        }
        plugins.retain(|resource, _| extended_resources::classify_resource(resource).is_some());
        let mut conflicts =
            Vec::from_iter(
                plugins
                    .into_iter()
                    .map(|(resource, device_ids)| ConflictingPlugin {
                        description: format!("a device plugin serves it as {resource}"),
                        device_ids,
                    }),
            );
        for slice in self
            .slices
            .state()
            .iter()
            .filter(|slice| slice.spec.driver != self.driver.as_str())
        {
            let values = slice
                .spec
                .devices
                .iter()
                .flatten()
                .flat_map(|device| device.attributes.iter().flatten());
            let uuids = Vec::from_iter(
                values
                    .filter_map(|(_, value)| value.string.clone())
                    .filter(|text| text.starts_with("GPU-")),
            );
            conflicts.extend((!uuids.is_empty()).then(|| ConflictingPlugin {
                description: format!("DRA driver {} publishes it", slice.spec.driver),
                device_ids: uuids,
            }));
        }
        conflicts
    }
}

impl ConflictingPlugin {
    /// Returns a fault detail if the plugin may advertise `gpu`. An ID that is not a UUID could
    /// refer to any GPU.
    pub fn describe_conflict(&self, gpu: &Gpu) -> Option<String> {
        let Self {
            description,
            device_ids: ids,
        } = self;
        let may_match_gpu = |id: &String| match id {
            _ if id.contains("GPU-") => id.contains(gpu.uuid.as_str()),
            _ if id.starts_with("MIG-") => gpu.is_in_mig_mode(),
            _ => true,
        };
        let is_conflicting = ids.is_empty() || ids.iter().any(may_match_gpu);
        is_conflicting
            .then(|| format!("{description}; remove that from this node, and let its pods finish"))
    }
}
