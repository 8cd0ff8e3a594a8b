//! Builds the ResourceSlice entry of one [`GpuDevice`].

use std::collections::BTreeMap;

use k8s_openapi::{
    api::resource::v1::{
        CapacityRequestPolicy, CapacityRequestPolicyRange, Device, DeviceCapacity,
        DeviceCounterConsumption,
    },
    apimachinery::pkg::api::resource::Quantity,
};

use super::{CORES, Features, MEMORY, SHARERS, attributes, counters::build_counters};
use crate::{Bytes, Gpu, GpuDevice, GpuIndex, Percent, crd::Rules};

/// `None` for a partition or share that the GPU cannot have.
pub fn build_device(
    index: GpuIndex,
    gpu: &Gpu,
    gpu_device: GpuDevice,
    rules: &Rules,
    features: Features,
) -> Option<Device> {
    let mut attributes = attributes::build_attributes(index, gpu);
    let mut device = Device {
        name: gpu_device.to_device_name(index, ""),
        ..Device::default()
    };
    match gpu_device {
        GpuDevice::Whole => {
            let is_shareable = features.consumable_capacity && !gpu.has_unified_memory;
            device.capacity = Some(build_compute_capacity(gpu, rules, is_shareable));
            device.allow_multiple_allocations = is_shareable.then_some(true);
        }
        GpuDevice::Share(..) if gpu.has_unified_memory => return None,
        // A fixed share has its GPU's capacity, so that a selector picks the same GPUs with either kind of share.
        GpuDevice::Share(size, share_index) => {
            attributes::describe_share(&mut attributes, size, share_index);
            device.capacity = Some(build_compute_capacity(gpu, rules, false));
        }
        GpuDevice::Partition(placement) => {
            let mig = gpu.mig.as_ref()?;
            let profile = mig.find_profile(placement)?;
            attributes::describe_partition(
                &mut attributes,
                profile,
                placement,
                mig.find_instance(placement),
            );
            let counts = profile
                .engines
                .clone()
                .into_iter()
                .chain([("multiprocessors".into(), profile.multiprocessors)]);
            let counts = counts
                .map(|(name, count)| (name, build_fixed_capacity(Quantity(count.to_string()))));
            device.name = gpu_device.to_device_name(index, &profile.name);
            device.capacity = Some(
                counts
                    .chain([(MEMORY.into(), build_fixed_capacity(profile.memory))])
                    .collect(),
            );
            device.consumes_counters = features.partitionable_devices.then(|| {
                vec![DeviceCounterConsumption {
                    counter_set: index.to_string(),
                    counters: build_counters(mig, mig.get_slice_mask(placement)),
                }]
            });
        }
    }
    Some(Device {
        attributes: Some(attributes),
        ..device
    })
}

fn build_compute_capacity(
    gpu: &Gpu,
    rules: &Rules,
    is_consumable: bool,
) -> BTreeMap<String, DeviceCapacity> {
    let build_capacity = |value, policy| DeviceCapacity {
        value,
        request_policy: is_consumable.then_some(policy),
    };
    let memory = rules.get_shareable_memory(gpu);
    let mut capacity = BTreeMap::from([
        // The scheduler checks admin access against free capacity too, so it must be able to request zero.
        (
            MEMORY.into(),
            build_capacity(
                memory.into(),
                build_stepped_policy(memory, Bytes(0), Bytes::from_mib(1)),
            ),
        ),
        (
            CORES.into(),
            build_capacity(
                rules.get_shareable_cores().into(),
                build_stepped_policy(Percent(0), Percent(0), Percent(1)),
            ),
        ),
    ]);
    if let Some(max_sharers) = rules.max_sharers {
        let one = Quantity("1".into());
        let policy = CapacityRequestPolicy {
            default: Some(one.clone()),
            valid_values: Some(vec![one]),
            valid_range: None,
        };
        capacity.insert(
            SHARERS.into(),
            build_capacity(Percent(max_sharers.into()).into(), policy),
        );
    }
    capacity
}

fn build_fixed_capacity(value: impl Into<Quantity>) -> DeviceCapacity {
    DeviceCapacity {
        value: value.into(),
        request_policy: None,
    }
}

pub(super) fn build_stepped_policy<Unit: Into<Quantity>>(
    default: Unit,
    min: Unit,
    step: Unit,
) -> CapacityRequestPolicy {
    CapacityRequestPolicy {
        default: Some(default.into()),
        valid_range: Some(CapacityRequestPolicyRange {
            min: min.into(),
            step: Some(step.into()),
            max: None,
        }),
        valid_values: None,
    }
}
