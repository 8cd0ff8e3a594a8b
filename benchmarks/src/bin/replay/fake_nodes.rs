//! Fake nodes without a kubelet or hardware. A publisher runs for each, with an inventory of H100s.

use std::{collections::HashMap, pin::pin, sync::Arc};

use clap::Parser;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kerf_api::{Gpu, GpuIndex, crd::GpuNode, health::Health};
use kerf_driver::{
    config::Command,
    discovery::{Inventory, InventoryState},
    events::EventSender,
    gpu_node::GpuNodeState,
    publish::Publisher,
};
use kerf_fixtures::gpus::build_h100;
use kube::{
    Api, Client, ResourceExt,
    api::Patch,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{from_value, json};
use tokio::sync::watch;

use crate::trace::Machine;

type Plans = watch::Sender<GpuNodeState>;

fn build_inventory(node_index: usize, machine: &Machine) -> anyhow::Result<Inventory> {
    let mut inventory = Inventory::default();
    for minor in 0..machine.gpus {
        let gpu = Gpu {
            uuid: format!("GPU-{node_index:08x}-0000-4000-8000-{minor:012x}").parse()?,
            ..build_h100(minor)
        };
        let uuid = Some(gpu.uuid.clone());
        let model = Some(gpu.product_name.clone());
        inventory.health.insert(
            GpuIndex(minor),
            Health {
                uuid,
                model,
                memory: Some(gpu.memory),
                ..Health::default()
            },
        );
        inventory.insert_gpu(GpuIndex(minor), gpu);
    }
    Ok(inventory)
}

/// Creates the Node for `machine`, and returns once its GPUs are published.
async fn register_node(
    client: &Client,
    node_index: usize,
    machine: &Machine,
    plans: &Plans,
) -> anyhow::Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    let name = &machine.name;
    let resources = json!({"cpu": format!("{}m", machine.cpu_milli), "memory": format!("{}Mi", machine.memory_mib), "pods": "110"});
    let node = json!({"metadata": {"name": name}, "status": {"capacity": resources, "allocatable": resources}});
    nodes
        .create(&Default::default(), &from_value(node)?)
        .await?;
    nodes
        .patch(
            name,
            &Default::default(),
            &Patch::Merge(json!({"spec": {"taints": null}})),
        )
        .await?;

    let Command::Run(config) =
        Command::try_parse_from(["kerf-driver", "run", "--node-name", name])?
    else {
        unreachable!("that is the command that was given")
    };
    let (inventory_sender, inventory_receiver) = watch::channel(InventoryState::Ready(Arc::new(
        build_inventory(node_index, machine)?,
    )));
    let events = EventSender::start(client.clone(), &config);
    let publisher = Publisher::new(
        &config,
        client.clone(),
        inventory_receiver,
        plans.subscribe(),
        events,
    );
    tokio::spawn(async move {
        let _inventory_sender = inventory_sender;
        publisher.run().await
    });
    plans
        .subscribe()
        .wait_for(|node| node.get_object().is_some_and(|node| node.status.is_some()))
        .await?;
    Ok(())
}

pub async fn start(client: &Client, machines: &[Machine]) -> anyhow::Result<()> {
    let plans: HashMap<_, Plans> = machines
        .iter()
        .map(|machine| {
            (
                machine.name.clone(),
                watch::Sender::new(GpuNodeState::Absent),
            )
        })
        .collect();
    // One shared watch replaces each driver's watch of its own GpuNode.
    let changes = watcher(Api::<GpuNode>::all(client.clone()), Default::default());
    let senders = plans.clone();
    tokio::spawn(async move {
        let mut nodes = pin!(
            changes
                .default_backoff()
                .applied_objects()
                .filter_map(async |node| node.ok())
        );
        while let Some(node) = nodes.next().await {
            senders
                .get(&node.name_any())
                .map(|plans| plans.send_replace(GpuNodeState::Present(node.into())));
        }
    });
    let registrations = machines.iter().enumerate().map(|(node_index, machine)| {
        register_node(client, node_index, machine, &plans[&machine.name])
    });
    stream::iter(registrations)
        .buffer_unordered(16)
        .try_collect()
        .await
}
