//! The device attributes that selectors can read. Reading a name that a device lacks aborts the whole allocation, so
//! every device has every name, except where Kubernetes defines the name and requires its omission.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::DeviceAttribute;

use crate::{Gpu, GpuIndex, Instance, Placement, Profile, ShareSize, Version};

pub(super) type Attributes = BTreeMap<String, DeviceAttribute>;

/// The attributes that are equal for all GPUs with the same model and settings.
pub const MODEL_ATTRIBUTES: [&str; 10] = [
    "type",
    "profile",
    "placement",
    "productName",
    "brand",
    "architecture",
    "addressingMode",
    "cudaComputeCapability",
    "driverVersion",
    "cudaDriverVersion",
];

const MAX_TEXT_BYTES: usize = 64;
const UNSET_NUMBER: i64 = -1;

pub(super) fn build_attributes(index: GpuIndex, gpu: &Gpu) -> Attributes {
    let standard_numa_node = gpu
        .pci
        .numa_node
        .map(|node| ("resource.kubernetes.io/numaNode", build_int(node.into())));
    [
        ("type", build_string("gpu")),
        ("index", build_int(index.0.into())),
        ("uuid", build_string(gpu.uuid.as_str())),
        // A whole GPU is its own parent, so this always names the physical GPU.
        ("parentUUID", build_string(gpu.uuid.as_str())),
        ("profile", build_string("")),
        ("placement", build_int(UNSET_NUMBER)),
        ("linkGroup", build_int(gpu.link_group.into())),
        ("productName", build_string(&gpu.product_name)),
        ("brand", build_string(&gpu.brand)),
        ("architecture", build_string(&gpu.architecture)),
        ("addressingMode", build_string(&gpu.addressing_mode)),
        (
            "cudaComputeCapability",
            build_version(gpu.compute_capability),
        ),
        ("driverVersion", build_version(gpu.driver.version)),
        ("cudaDriverVersion", build_version(gpu.driver.cuda_version)),
        (
            "resource.kubernetes.io/pciBusID",
            build_string(gpu.pci.address.as_str()),
        ),
        (
            "resource.kubernetes.io/pcieRoot",
            build_string(&gpu.pci.root),
        ),
        (
            "numaNode",
            build_int(gpu.pci.numa_node.map_or(UNSET_NUMBER, i64::from)),
        ),
    ]
    .into_iter()
    .chain(standard_numa_node)
    .map(|(name, value)| (name.to_owned(), value))
    .collect()
}

pub(super) fn describe_share(attributes: &mut Attributes, size: ShareSize, share_index: u32) {
    attributes.extend([
        ("type".into(), build_string("share")),
        ("profile".into(), build_string(&size.to_string())),
        ("placement".into(), build_int(share_index.into())),
    ]);
}

/// A partition that is created on demand has no UUID yet.
pub(super) fn describe_partition(
    attributes: &mut Attributes,
    profile: &Profile,
    placement: Placement,
    instance: Option<&Instance>,
) {
    let uuid = instance
        .and_then(|instance| instance.uuid.as_deref())
        .unwrap_or_default();
    let overrides = [
        ("type", build_string("mig")),
        ("uuid", build_string(uuid)),
        ("profile", build_string(&profile.name)),
        ("placement", build_int(placement.start.into())),
    ];
    attributes.extend(overrides.map(|(name, value)| (name.into(), value)));
}

/// The same names and types as `model`, with values that describe no hardware.
pub(super) fn build_blank_attributes(kind: &str, model: &Attributes) -> Attributes {
    let build_blank = |name: &str, value: &DeviceAttribute| match value {
        _ if name == "type" => build_string(kind),
        DeviceAttribute { int: Some(_), .. } => build_int(UNSET_NUMBER),
        DeviceAttribute {
            version: Some(_), ..
        } => build_version(Version::default()),
        _ => build_string(""),
    };
    model
        .iter()
        .map(|(name, value)| (name.clone(), build_blank(name, value)))
        .collect()
}

fn build_string(value: &str) -> DeviceAttribute {
    let value = &value[..value.floor_char_boundary(MAX_TEXT_BYTES)];
    DeviceAttribute {
        string: Some(value.into()),
        ..Default::default()
    }
}

fn build_int(value: i64) -> DeviceAttribute {
    DeviceAttribute {
        int: Some(value),
        ..Default::default()
    }
}

fn build_version(value: Version) -> DeviceAttribute {
    DeviceAttribute {
        version: Some(value.to_string()),
        ..Default::default()
    }
}
