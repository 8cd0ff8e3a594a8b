//! The pools and devices that a node publishes.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{Counter, Device};
use kerf_api::{
    Bytes, Gpu, GpuDevice, GpuIndex, Mig, Placement,
    crd::{GpuNodeSpec, Plan, Rules},
    resource_slice::{Features, Slice, build_device, build_pool_name, build_pools},
};
use kerf_fixtures::gpus::{build_h100, build_h100_mig, build_rtx_pro_mig};
use serde_json::{Value, json};

fn build_features(
    consumable_capacity: bool,
    partitionable_devices: bool,
    minor_version: u32,
) -> Features {
    Features {
        consumable_capacity,
        partitionable_devices,
        device_taints: true,
        minor_version,
    }
}

fn publish_whole_gpus(consumable_capacity: bool, minor_version: u32) -> Vec<Value> {
    let gpu = Gpu {
        product_name: "é".repeat(96),
        memory: Bytes::from_mib(14_912),
        ..build_h100(1)
    };
    let gpus = [(GpuIndex(10), gpu.clone()), (GpuIndex(2), gpu)].into();
    let features = build_features(consumable_capacity, true, minor_version);
    let pools = build_pools(&gpus, &BTreeMap::new(), &GpuNodeSpec::default(), features);
    pools[0].slices[0]
        .devices
        .iter()
        .map(|device| json!(device))
        .collect()
}

/// `planned` has profile IDs with their starts. Without it, the GPU has no plan.
fn publish_partitions(mig: Mig, features: Features, planned: Option<&[(u32, u32)]>) -> Vec<Slice> {
    let gpu = Gpu {
        mig: Some(Mig {
            enabled: true,
            ..mig
        }),
        ..build_h100(0)
    };
    let plan = planned.map(|planned| {
        let devices = planned
            .iter()
            .map(|&(profile, start)| GpuDevice::Partition(Placement { profile, start }));
        (
            GpuIndex(0),
            Plan {
                uuid: gpu.uuid.clone(),
                mig: true,
                devices: devices.collect(),
                rules: Rules::default(),
            },
        )
    });
    let spec = GpuNodeSpec {
        plans: plan.into_iter().collect(),
        ..Default::default()
    };
    build_pools(
        &[(GpuIndex(0), gpu)].into(),
        &BTreeMap::new(),
        &spec,
        features,
    )
    .remove(0)
    .slices
}

fn count_consumed_counters(device: &Device) -> usize {
    device
        .consumes_counters
        .iter()
        .flatten()
        .map(|set| set.counters.len())
        .sum()
}

#[test]
fn partition_slices_are_within_the_limits_of_each_kubernetes_version() {
    let [combined] =
        &publish_partitions(build_h100_mig(), build_features(true, true, 34), None)[..]
    else {
        panic!()
    };
    assert_eq!(combined.devices.len(), 32 + 25);
    assert_eq!(combined.counters.as_ref().unwrap().counters.len(), 9);
    assert!(
        combined
            .devices
            .iter()
            .map(count_consumed_counters)
            .sum::<usize>()
            <= 1024
    );

    let [counters, devices] =
        &publish_partitions(build_h100_mig(), build_features(true, true, 35), None)[..]
    else {
        panic!()
    };
    assert!(counters.devices.is_empty() && counters.counters == combined.counters);
    assert!(devices.counters.is_none() && devices.devices.len() <= 64);
    for device in &devices.devices {
        assert!((1..=32).contains(&count_consumed_counters(device)));
        assert!(
            device.attributes.iter().flatten().count() + device.capacity.iter().flatten().count()
                <= 32
        );
    }
}

#[test]
fn overlapping_partitions_are_not_both_published_without_counters() {
    let slices = publish_partitions(
        build_h100_mig(),
        build_features(true, false, 35),
        Some(&[(19, 0), (9, 0), (9, 4)]),
    );
    let names = Vec::from_iter(slices[0].devices.iter().map(|device| &*device.name));
    assert_eq!(names, ["gpu-0-mig-1g10gb-19-0", "gpu-0-mig-3g40gb-9-4"]);
}

#[test]
fn all_media_partition_is_published_only_beside_no_media_partitions_without_counters() {
    let count_published = |planned| {
        publish_partitions(build_rtx_pro_mig(), Features::default(), Some(planned))[0]
            .devices
            .len()
    };
    assert_eq!(count_published(&[(65, 0), (14, 3)]), 1);
    assert_eq!(count_published(&[(65, 0), (67, 3)]), 2);
}

#[test]
fn pool_names_of_long_node_names_are_valid_and_distinct() {
    let build_name =
        |last| build_pool_name(&format!("{}{last}", "n".repeat(252)), Some(GpuIndex(7)));
    assert!(build_name('a').len() == 253 && build_name('a') != build_name('b'));
}

#[test]
fn gpus_are_exclusive_and_in_index_order_without_consumable_capacity() {
    let devices = publish_whole_gpus(false, 34);
    assert_eq!(
        devices
            .iter()
            .map(|device| &device["name"])
            .collect::<Vec<_>>(),
        ["gpu-2", "gpu-10"]
    );
    assert_eq!(devices[0].get("allowMultipleAllocations"), None);
    assert_eq!(
        devices[0]["capacity"],
        json!({"memory": {"value": "14912Mi"}, "cores": {"value": "100"}})
    );
}

#[test]
fn default_request_takes_all_memory_and_no_cores() {
    let capacity = &publish_whole_gpus(true, 35)[0]["capacity"];
    assert_eq!(capacity["memory"]["requestPolicy"]["default"], "14912Mi");
    assert_eq!(capacity["cores"]["requestPolicy"]["default"], "0");
}

#[test]
fn padding_is_published_only_on_1_34_with_consumable_capacity() {
    let slices = [
        publish_whole_gpus(true, 34),
        publish_whole_gpus(true, 35),
        publish_whole_gpus(false, 34),
    ];
    assert_eq!(slices.map(|devices| devices.len()), [34, 2, 2]);
}

#[test]
fn padding_has_every_name_that_a_selector_could_read() {
    let devices = publish_whole_gpus(true, 34);
    let list_names = |device: &Value, field: &str| {
        Vec::from_iter(device[field].as_object().unwrap().keys().cloned())
    };
    for field in ["attributes", "capacity"] {
        assert_eq!(
            list_names(&devices[0], field),
            list_names(&devices[33], field)
        );
    }
    assert_eq!(devices[0]["attributes"]["uuid"]["string"], "");
}

#[test]
fn long_product_name_is_truncated_to_the_api_limit() {
    assert_eq!(
        publish_whole_gpus(false, 34)[0]["attributes"]["productName"]["string"],
        "é".repeat(32)
    );
}

#[test]
fn gpu_with_unified_memory_is_published_only_whole() {
    let gpu = Gpu {
        has_unified_memory: true,
        mig: None,
        ..build_h100(0)
    };
    let features = Features {
        consumable_capacity: true,
        ..Features::default()
    };
    let build =
        |gpu_device| build_device(GpuIndex(0), &gpu, gpu_device, &Rules::default(), features);
    let whole = json!(build(GpuDevice::Whole).unwrap());
    assert_eq!(whole.get("allowMultipleAllocations"), None);
    assert_eq!(whole["capacity"]["memory"], json!({"value": "81079Mi"}));
    assert_eq!(
        build(GpuDevice::Share("3000Mi-0c".parse().unwrap(), 0)),
        None
    );
}

#[test]
fn standard_numa_attribute_is_omitted_when_unknown() {
    for (numa_node, standard, own) in [(None, Value::Null, -1), (Some(1), json!({"int": 1}), 1)] {
        let mut gpu = build_h100(0);
        gpu.pci.numa_node = numa_node;
        let device = json!(build_device(
            GpuIndex(0),
            &gpu,
            GpuDevice::Whole,
            &Rules::default(),
            Features::default()
        ));
        assert_eq!(
            device["attributes"]["resource.kubernetes.io/numaNode"],
            standard
        );
        assert_eq!(device["attributes"]["numaNode"]["int"], own);
    }
}

/// The counters and the devices of an RTX PRO 6000.
fn publish_media_variants() -> Slice {
    publish_partitions(build_rtx_pro_mig(), build_features(false, true, 34), None).remove(0)
}

/// The scheduler's rule: no counter is consumed beyond its value.
fn fits_counters(slice: &Slice, placements: &[Placement]) -> bool {
    let parse = |counter: &Counter| counter.value.0.parse::<i32>().unwrap();
    let totals = slice.counters.as_ref().unwrap().counters.iter();
    let mut available = BTreeMap::from_iter(totals.map(|(name, total)| (name, parse(total))));
    for Placement { profile, start } in placements {
        let suffix = format!("-{profile}-{start}");
        let device = slice
            .devices
            .iter()
            .find(|device| device.name.ends_with(&suffix))
            .unwrap();
        for (name, consumed) in &device.consumes_counters.as_ref().unwrap()[0].counters {
            *available.get_mut(name).unwrap() -= parse(consumed);
        }
    }
    available.values().all(|amount| *amount >= 0)
}

/// Extends `layout` in every valid way, and returns the number of valid layouts.
fn compare_layouts(mig: &Mig, slice: &Slice, layout: &[Placement]) -> usize {
    let used = mig.get_combined_slice_mask(layout.iter().copied());
    let mut layout_count = 1;
    for placement in mig
        .list_placements()
        .filter(|placement| Some(placement) >= layout.last())
    {
        let extended = [layout, &[placement]].concat();
        let is_valid = !mig.get_slice_mask(placement).overlaps(used);
        assert_eq!(fits_counters(slice, &extended), is_valid, "{extended:?}");
        layout_count += if is_valid {
            compare_layouts(mig, slice, &extended)
        } else {
            0
        };
    }
    layout_count
}

#[test]
fn counters_admit_exactly_the_layouts_that_slice_masks_admit() {
    assert!(compare_layouts(&build_rtx_pro_mig(), &publish_media_variants(), &[]) > 500);
}

#[test]
fn media_counters_are_within_the_limits_of_kubernetes() {
    let slice = publish_media_variants();
    assert!(
        slice
            .devices
            .iter()
            .map(count_consumed_counters)
            .sum::<usize>()
            <= 1024
    );
    assert!(slice.counters.unwrap().counters.len() <= 32);
    assert!(slice.devices.len() <= 64);
}
