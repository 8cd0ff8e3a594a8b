//! Builds the status of this node's GpuNode.

use kerf_api::{
    crd::{GpuNodeStatus, GpuStatus},
    health::HealthState,
    resource_slice::Features,
};

use crate::discovery::Inventory;

pub fn build_status(
    inventory: &Inventory,
    features: Features,
    observed_generation: i64,
) -> GpuNodeStatus {
    let gpus = inventory.gpus.iter();
    let in_state = |states: &[HealthState]| {
        inventory
            .health
            .values()
            .filter(|health| states.contains(&health.state))
            .count()
    };
    let summary = [
        ("gpus", gpus.len().max(inventory.health.len())),
        (
            "out",
            inventory.health.len() - in_state(&[HealthState::Healthy, HealthState::Warning]),
        ),
        ("warnings", in_state(&[HealthState::Warning])),
        (
            "mig",
            gpus.clone().filter(|(_, gpu)| gpu.is_in_mig_mode()).count(),
        ),
        ("obstacles", inventory.reconfiguration_errors.len()),
    ];
    GpuNodeStatus {
        observed_generation,
        features,
        gpus: gpus
            .map(|(index, gpu)| {
                (
                    *index,
                    GpuStatus {
                        gpu: gpu.clone(),
                        reconfiguration_error: inventory.reconfiguration_errors.get(index).cloned(),
                    },
                )
            })
            .collect(),
        health: inventory.health.clone(),
        has_visible_devices_bypass: inventory.has_visible_devices_bypass,
        gpu_direct: inventory.gpu_direct.available.iter().copied().collect(),
        summary: summary
            .map(|(name, count)| (name.into(), count as u32))
            .into(),
    }
}
