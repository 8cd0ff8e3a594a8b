//! The CDI spec of a claim: all that the container runtime adds to a container that uses it.

use std::{collections::BTreeSet, path::Path};

use kerf_api::{ClaimUid, DriverName, GpuIndex, Percent};
use serde::Serialize;

use super::{
    container_device::{ContainerDevice, resolve_devices},
    container_edits::{Edits, HookCall, convert_node},
    driver_edits,
    limiter::Injection,
};
use crate::{
    checkpoint::{Access, ClaimCheckpoint, ClaimRef, PreparedDevice, Share},
    discovery::Inventory,
};

/// The oldest version in which a device's name can start with a digit. Every supported runtime reads it.
const VERSION: &str = "0.5.0";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    cdi_version: &'static str,
    kind: String,
    devices: Vec<Device>,
    container_edits: Edits,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    container_edits: Edits,
}

pub fn format_device_id(driver: &DriverName, claim: &ClaimUid, cdi_name: &str) -> String {
    format!("{driver}/claim={claim}-{cdi_name}")
}

/// Builds the spec of a claim with admin access to every GPU.
pub fn build_sample_spec(
    driver: &DriverName,
    hook: &Path,
    inventory: &Inventory,
) -> anyhow::Result<Spec> {
    let build_device = |gpu: &GpuIndex| PreparedDevice {
        request: "all".into(),
        device: gpu.to_string(),
        gpu: *gpu,
        uuid: None,
        access: Access::Admin,
        share_id: None,
        time_slice: None,
    };
    let claim = ClaimRef {
        uid: "sample".parse()?,
        namespace: String::new(),
        name: String::new(),
    };
    let checkpoint = ClaimCheckpoint::new(claim, inventory.gpus.keys().map(build_device).collect());
    Ok(build_spec(
        driver,
        hook,
        &checkpoint,
        &resolve_devices(&checkpoint, inventory)?,
        inventory,
        None,
    ))
}

pub fn build_spec(
    driver: &DriverName,
    hook: &Path,
    checkpoint: &ClaimCheckpoint,
    container_devices: &[ContainerDevice],
    inventory: &Inventory,
    limiter: Option<Injection>,
) -> Spec {
    let uid = &checkpoint.claim.uid;
    let is_limited = container_devices
        .iter()
        .any(|container_device| container_device.limit.is_some());
    let hook_config =
        driver_edits::build_hook_config(checkpoint, container_devices, inventory, limiter.as_ref());
    let mut common = limiter.map_or_default(|limiter| limiter.edits);
    common.mounts.extend(driver_edits::list_mounts(inventory));
    common.hooks.push(HookCall::new(hook, &hook_config));
    common
        .device_nodes
        .extend(inventory.list_common_nodes().map(convert_node));
    common.env.extend([
        // Stops NVIDIA's container runtime from adding the GPUs that the image or pod names.
        "NVIDIA_VISIBLE_DEVICES=void".into(),
        // Triton otherwise asks the loader's cache, through an ldconfig that the image may lack.
        format!(
            "TRITON_LIBCUDA_PATH={}",
            driver_edits::get_library_directory().display()
        ),
    ]);
    let has_several_requests = checkpoint
        .devices
        .iter()
        .any(|device| device.request != checkpoint.devices[0].request);
    let device = |(gpu_index, container_device): (usize, &ContainerDevice)| Device {
        name: format!("{uid}-{}", container_device.cdi_name),
        container_edits: Edits {
            env: if is_limited {
                list_hami_variables(gpu_index, container_device, has_several_requests)
            } else {
                Vec::new()
            },
            device_nodes: container_device
                .nodes
                .iter()
                .copied()
                .map(convert_node)
                .collect(),
            ..Edits::default()
        },
    };
    let mut missing = BTreeSet::from_iter(checkpoint.devices.iter().map(|device| device.gpu));
    missing.retain(|gpu| {
        container_devices
            .iter()
            .all(|container_device| container_device.index != *gpu)
    });
    // The kubelet still requests a missing GPU's CDI device, which must have at least one edit.
    let build_placeholder = |gpu| Device {
        name: format!("{uid}-{gpu}"),
        container_edits: Edits {
            env: vec![format!("KERF_MISSING_GPU={gpu}")],
            ..Edits::default()
        },
    };
    Spec {
        cdi_version: VERSION,
        kind: format!("{driver}/claim"),
        devices: container_devices
            .iter()
            .enumerate()
            .map(device)
            .chain(missing.into_iter().map(build_placeholder))
            .collect(),
        container_edits: common,
    }
}

/// HAMi indexes GPUs per container, but only the index within the claim is known here. The
/// variables without an index serve a container that uses one of several requests.
fn list_hami_variables(
    gpu_index: usize,
    container_device: &ContainerDevice,
    has_several_requests: bool,
) -> Vec<String> {
    let Share { memory, cores } = container_device.limit.unwrap_or(Share {
        memory: container_device.gpu.memory,
        cores: Percent::ALL,
    });
    let format_variables = |suffix: &str| {
        [
            format!("CUDA_DEVICE_MEMORY_LIMIT{suffix}={}m", memory.to_mib()),
            format!("CUDA_DEVICE_SM_LIMIT{suffix}={cores}"),
        ]
    };
    let fallback =
        (has_several_requests && container_device.limit.is_some()).then(|| format_variables(""));
    format_variables(&format!("_{gpu_index}"))
        .into_iter()
        .chain(fallback.into_iter().flatten())
        .collect()
}
