//! Resolves a claim's prepared devices to the GPUs, device nodes and limits that containers get.

use std::collections::BTreeSet;

use kerf_api::{Bytes, Gpu, GpuIndex, Percent};

use crate::{
    checkpoint::{Access, ClaimCheckpoint, Share},
    discovery::{DeviceNode, Inventory},
};

pub struct ContainerDevice<'a> {
    /// The CDI device name of the GPU or the partition, without the claim UID.
    pub cdi_name: String,
    pub index: GpuIndex,
    pub gpu: &'a Gpu,
    pub nodes: Vec<&'a DeviceNode>,
    /// `None` if the claim may use the whole device.
    pub limit: Option<Share>,
}

#[derive(Debug, thiserror::Error)]
pub enum DeviceUnavailable {
    #[error("{0}")]
    Withheld(String),
    #[error("{0} is no longer in this node; delete the pod to have it scheduled again")]
    Missing(GpuIndex),
    #[error(
        "{0} is in MIG mode, or changing its mode, so it cannot be used whole or in shares now"
    )]
    WrongMode(GpuIndex),
    #[error("the MIG instance of {0} does not exist")]
    NoInstance(String),
}

/// Returns the devices in PCI order, which is how NVML numbers the GPUs in a container.
pub fn resolve_devices<'a>(
    checkpoint: &ClaimCheckpoint,
    inventory: &'a Inventory,
) -> Result<Vec<ContainerDevice<'a>>, DeviceUnavailable> {
    let mut container_devices = Vec::new();
    for (index, cdi_name) in BTreeSet::from_iter(
        checkpoint
            .devices
            .iter()
            .map(|device| (device.gpu, device.get_cdi_name())),
    ) {
        let devices = checkpoint
            .devices
            .iter()
            .filter(|device| device.get_cdi_name() == cdi_name);
        let has_same_uuid = |gpu: &Gpu| {
            devices
                .clone()
                .all(|device| device.uuid.as_ref().is_none_or(|uuid| *uuid == gpu.uuid))
        };
        let gpu = match inventory.gpus.get(&index).filter(|gpu| has_same_uuid(gpu)) {
            Some(found) => found,
            // Admin access must still work, because monitoring matters most when a GPU is missing.
            None if devices.clone().all(|device| device.access == Access::Admin) => continue,
            None => {
                return Err(inventory.unavailable_gpus.get(&index).cloned().map_or(
                    DeviceUnavailable::Missing(index),
                    DeviceUnavailable::Withheld,
                ));
            }
        };
        let mut nodes = vec![&inventory.gpu_nodes[&index]];
        for device in devices.clone() {
            match device.access {
                Access::Partition {
                    placement,
                    is_managed,
                } => {
                    // An unmanaged instance may have been replaced since the claim was allocated.
                    let is_same = is_managed
                        || gpu
                            .mig
                            .iter()
                            .any(|mig| mig.find_instance(placement).is_some());
                    let capabilities = inventory
                        .capabilities
                        .get(&(index, placement.start))
                        .filter(|_| is_same);
                    nodes.extend(
                        capabilities
                            .ok_or_else(|| DeviceUnavailable::NoInstance(cdi_name.clone()))?,
                    );
                }
                Access::Admin => {}
                _ if gpu.is_in_mig_mode() || inventory.switching.contains(&index) => {
                    return Err(DeviceUnavailable::WrongMode(index));
                }
                _ => {}
            }
        }
        // A DRM node gives access to the whole GPU.
        if !devices
            .clone()
            .any(|device| matches!(device.access, Access::Partition { .. }))
        {
            nodes.extend(
                inventory
                    .drm_nodes
                    .get(&index)
                    .into_iter()
                    .flatten()
                    .map(|drm| &drm.node),
            );
        }
        let limit = compute_limit(devices.map(|device| device.access), gpu.memory);
        container_devices.push(ContainerDevice {
            cdi_name,
            index,
            gpu,
            nodes,
            limit,
        });
    }
    container_devices.sort_by_key(|container_device| &container_device.gpu.pci.address);
    Ok(container_devices)
}

/// Sums the shares of one GPU. If any share has no compute limit, neither has the sum. Admin access
/// does not remove the limit, because another container may use the share.
fn compute_limit(accesses: impl Iterator<Item = Access>, capacity: Bytes) -> Option<Share> {
    let shares = accesses.filter_map(|access| match access {
        Access::Share(share) => Some(share),
        _ => None,
    });
    let sum = shares.reduce(|a, b| Share {
        memory: a.memory + b.memory,
        cores: if a.cores.min(b.cores) == Percent(0) {
            Percent(0)
        } else {
            a.cores + b.cores
        },
    })?;
    let has_compute_limit = Percent(0) < sum.cores && sum.cores < Percent::ALL;
    (has_compute_limit || sum.memory < capacity).then_some(Share {
        memory: sum.memory.min(capacity),
        ..sum
    })
}
