//! Detects the cluster's feature gates. The API server silently drops fields whose gate is off, so
//! a dry-run write that sets them all shows which gates are on.

use anyhow::Context;
use k8s_openapi::{
    api::resource::v1::{Counter, CounterSet, Device, DeviceTaint, ResourceSlice},
    apimachinery::pkg::api::resource::Quantity,
};
use kerf_api::resource_slice::Features;
use kube::{Api, Client, api::PostParams};

/// `slice` is one that this node may write. Its name and devices are replaced.
pub async fn probe_feature_gates(
    client: &Client,
    mut slice: ResourceSlice,
) -> anyhow::Result<Features> {
    slice.metadata.name = None;
    slice.metadata.generate_name = Some("kerf-probe-".into());
    let taint = DeviceTaint {
        key: "kerf.dev/probe".into(),
        effect: "NoSchedule".into(),
        ..Default::default()
    };
    slice.spec.devices = Some(vec![Device {
        name: "probe".into(),
        allow_multiple_allocations: Some(true),
        taints: Some(vec![taint]),
        ..Default::default()
    }]);
    let slices = Api::all(client.clone());
    let dry_run = PostParams {
        dry_run: true,
        ..Default::default()
    };
    // Alone in a slice, counters are valid in every version's layout.
    let counters = [(
        "probe".into(),
        Counter {
            value: Quantity("1".into()),
        },
    )]
    .into();
    let mut counter_slice = slice.clone();
    counter_slice.spec.devices = None;
    counter_slice.spec.shared_counters = Some(vec![CounterSet {
        name: "probe".into(),
        counters,
    }]);
    let (stored_slice, counter_slice, version) = tokio::try_join!(
        slices.create(&dry_run, &slice),
        slices.create(&dry_run, &counter_slice),
        client.apiserver_version()
    )?;
    let device = stored_slice
        .spec
        .devices
        .into_iter()
        .flatten()
        .next()
        .context("the probe came back without its device")?;
    Ok(Features {
        consumable_capacity: device.allow_multiple_allocations.is_some(),
        partitionable_devices: counter_slice.spec.shared_counters.is_some(),
        device_taints: device.taints.is_some(),
        // Managed clusters write "34+".
        minor_version: version
            .minor
            .trim_end_matches('+')
            .parse()
            .context("unreadable server version")?,
    })
}
