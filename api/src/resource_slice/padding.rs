//! A workaround for the Kubernetes 1.34 scheduler with `DRAConsumableCapacity` on.
//!
//! For the k-th device of a request, that scheduler checks the capacity of the k-th device of the
//! slice as well as the candidate's. It strands free GPUs, and crashes if the slice is too short.
//! Devices that pass any such check, at the head of the slice, make it harmless.

use k8s_openapi::api::resource::v1::{Device, DeviceCapacity};

use super::{Features, attributes, build_taint, devices::build_stepped_policy};
use crate::Bytes;

/// The `type` attribute, and the prefix of the devices' names.
const DEVICE_TYPE: &str = "padding";
/// The maximum number of devices in one allocation.
const PLACEHOLDER_COUNT: usize = 32;
const UNLIMITED_CAPACITY: Bytes = Bytes(1 << 50);

pub fn is_padding(device_name: &str) -> bool {
    device_name.starts_with(DEVICE_TYPE)
}

pub fn build_devices(real_devices: &[Device], features: Features) -> Vec<Device> {
    if !(features.consumable_capacity && features.minor_version == 34) {
        return Vec::new();
    }
    let unlimited = DeviceCapacity {
        value: UNLIMITED_CAPACITY.into(),
        request_policy: Some(build_stepped_policy(Bytes(0), Bytes(0), Bytes(1))),
    };
    let names = real_devices
        .iter()
        .flat_map(|device| device.capacity.iter().flatten());
    let placeholder = Device {
        attributes: real_devices
            .first()
            .and_then(|model| model.attributes.as_ref())
            .map(|model| attributes::build_blank_attributes(DEVICE_TYPE, model)),
        capacity: Some(
            names
                .map(|(name, _)| (name.clone(), unlimited.clone()))
                .collect(),
        ),
        allow_multiple_allocations: Some(true),
        taints: features
            .device_taints
            .then(|| vec![build_taint(DEVICE_TYPE, None)]),
        ..Device::default()
    };
    (0..PLACEHOLDER_COUNT)
        .map(|index| Device {
            name: format!("{DEVICE_TYPE}-{index}"),
            ..placeholder.clone()
        })
        .collect()
}
