//! Builds the ResourceSlice pools that publish a node's GPUs.

mod attributes;
mod counters;
mod devices;
pub mod padding;

use std::collections::BTreeMap;

use k8s_openapi::{
    api::resource::v1::{CounterSet, Device, DeviceRequestAllocationResult, DeviceTaint},
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::Time},
    jiff::Timestamp,
};

pub use self::{attributes::MODEL_ATTRIBUTES, devices::build_device};
pub use crate::features::Features;
use crate::{
    Gpu, GpuDevice, GpuIndex, SliceMask,
    crd::{GpuNodeSpec, Plan},
    health::Health,
};

/// The capacity that counts GPU memory.
pub const MEMORY: &str = "memory";
/// The capacity that counts percent of GPU time.
pub const CORES: &str = "cores";
/// The capacity of which each share takes one, where a policy limits their number.
pub const SHARERS: &str = "sharers";
/// The number of devices that fit in a slice besides the padding.
pub const MAX_FIXED_SHARES: usize = 96;

/// Whole GPUs are in one pool, so that their order counts. Each GPU's partitions or fixed shares are
/// in a pool of their own, so that changing them affects no other GPU.
#[derive(Debug)]
pub struct Pool {
    pub gpu: Option<GpuIndex>,
    pub slices: Vec<Slice>,
}

#[derive(Debug, Default)]
pub struct Slice {
    pub devices: Vec<Device>,
    pub counters: Option<CounterSet>,
}

/// From Kubernetes 1.38, `<driver>/<name>` and `<name>` are the same capacity, and a result may have either.
pub fn get_consumed_capacity<'a>(
    result: &'a DeviceRequestAllocationResult,
    name: &str,
) -> Option<&'a Quantity> {
    let consumed = result.consumed_capacity.as_ref()?;
    consumed
        .get(name)
        .or_else(|| consumed.get(&format!("{}/{name}", result.driver)))
}

pub fn build_pool_name(node: &str, gpu: Option<GpuIndex>) -> String {
    gpu.map_or_else(
        || node.into(),
        |gpu| truncate_with_hash(node, &format!("/{gpu}")),
    )
}

/// Joins `stem` and `suffix` into a valid object name. A long `stem` is truncated, and stays unique through a hash.
pub fn truncate_with_hash(stem: &str, suffix: &str) -> String {
    const MAX_NAME_BYTES: usize = 253;
    if stem.len() + suffix.len() <= MAX_NAME_BYTES {
        return format!("{stem}{suffix}");
    }
    let hash = stem.bytes().fold(0u64, |hash, byte| {
        hash.wrapping_mul(0x100_0000_01b3) ^ u64::from(byte)
    });
    format!(
        "{}{hash:016x}{suffix}",
        &stem[..MAX_NAME_BYTES - 16 - suffix.len()]
    )
}

/// The scheduler takes the first device that fits, so a fixed order packs shares onto the fewest GPUs,
/// and single GPUs onto the fewest NVLink groups.
pub fn build_pools(
    gpus: &BTreeMap<GpuIndex, Gpu>,
    health: &BTreeMap<GpuIndex, Health>,
    spec: &GpuNodeSpec,
    features: Features,
) -> Vec<Pool> {
    let mut whole_gpus = Vec::new();
    let mut pools = Vec::new();
    let mut gpus = Vec::from_iter(gpus);
    gpus.sort_by_key(|(index, gpu)| (gpu.link_group, **index));
    for (&index, gpu) in gpus {
        let plan = spec.get_plan(index, gpu, features);
        let gpu_devices = list_publishable_devices(&plan, gpu, features);
        let devices = gpu_devices.iter().filter_map(|&gpu_device| {
            let device = build_device(index, gpu, gpu_device, &plan.rules, features)?;
            match health
                .get(&index)
                .filter(|health| health.blocks_allocation(Some(gpu), gpu_device))
            {
                None => Some(device),
                // From 1.35, a slice with taints cannot hold all of a GPU's fixed shares.
                Some(_)
                    if !features.device_taints || matches!(gpu_device, GpuDevice::Share(..)) =>
                {
                    None
                }
                Some(health) => Some(Device {
                    taints: Some(vec![build_taint(
                        "out-of-service",
                        Some(health.state.to_string()),
                    )]),
                    ..device
                }),
            }
        });
        if gpu_devices == [GpuDevice::Whole] {
            whole_gpus.extend(devices);
        } else {
            let mig = gpu
                .mig
                .as_ref()
                .filter(|mig| mig.enabled && features.partitionable_devices);
            let counters = mig.map(|mig| counters::build_counter_set(index, mig));
            pools.extend(build_pool(
                Some(index),
                devices.collect(),
                counters,
                features,
            ));
        }
    }
    build_pool(None, whole_gpus, None, features)
        .into_iter()
        .chain(pools)
        .collect()
}

/// The effect is never NoExecute, which would bypass disruption budgets.
fn build_taint(name: &str, value: Option<String>) -> DeviceTaint {
    // The API server would fill in an absent time, and the stored slice would never equal the desired one.
    let time_added = Some(Time(Timestamp::UNIX_EPOCH));
    DeviceTaint {
        key: format!("kerf.dev/{name}"),
        effect: "NoSchedule".into(),
        time_added,
        value,
    }
}

/// The devices of `plan` that the GPU supports in its current mode, and that the scheduler cannot
/// allocate in conflict with each other.
fn list_publishable_devices(plan: &Plan, gpu: &Gpu, features: Features) -> Vec<GpuDevice> {
    let planned = if plan.mig == gpu.is_in_mig_mode() {
        &plan.devices[..]
    } else {
        &[]
    };
    let Some(mig) = gpu.mig.as_ref().filter(|mig| mig.enabled) else {
        if planned.contains(&GpuDevice::Whole) {
            return vec![GpuDevice::Whole];
        }
        let shares = planned
            .iter()
            .copied()
            .filter(|device| matches!(device, GpuDevice::Share(..)));
        return shares.take(MAX_FIXED_SHARES).collect();
    };
    let with_counters = Features {
        partitionable_devices: true,
        ..features
    };
    let supported = Plan::build_default(gpu, true, plan.rules.clone(), with_counters).devices;
    let mut devices = Vec::new();
    let mut used = SliceMask(0);
    for placement in mig.list_placements_in_publish_order() {
        let device = GpuDevice::Partition(placement);
        let slice_mask = mig.get_slice_mask(placement);
        let is_conflict_free = features.partitionable_devices || !slice_mask.overlaps(used);
        if is_conflict_free && supported.contains(&device) && planned.contains(&device) {
            used = used.union(slice_mask);
            devices.push(device);
        }
    }
    devices
}

/// Kubernetes 1.34 requires counters in the slice of their devices, and later versions in a separate one.
fn build_pool(
    gpu: Option<GpuIndex>,
    devices: Vec<Device>,
    counters: Option<CounterSet>,
    features: Features,
) -> Option<Pool> {
    devices.first()?;
    let devices = [padding::build_devices(&devices, features), devices].concat();
    let slices = if counters.is_some() && features.minor_version > 34 {
        vec![
            Slice {
                counters,
                ..Slice::default()
            },
            Slice {
                devices,
                counters: None,
            },
        ]
    } else {
        vec![Slice { devices, counters }]
    };
    Some(Pool { gpu, slices })
}
