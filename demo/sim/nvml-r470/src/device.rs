//! Queries for one GPU's attributes and telemetry.

use std::{array, ffi::c_char};

use gpu_sim::Gpu;
use nvml_wrapper_sys::bindings::{nvmlMemory_t, nvmlPciInfo_t};

use crate::session::*;

const BRAND_TESLA: u32 = 2;
const BRAND_NVIDIA: u32 = 14;
const VIRTUALIZATION_PASSTHROUGH: u32 = 1;
const VIRTUALIZATION_VGPU: u32 = 2;
const NVIDIA_VENDOR: u32 = 0x10de;

impl CallContext {
    /// The sum over all processes, for the last second.
    fn get_utilization_percent(&self, device: Handle) -> NvmlResult<u32> {
        let utilization = self
            .get_shared_state(device)?
            .get_utilization(gpu_sim::shared_state::now() - 1_000_000_000);
        Ok(utilization
            .processes
            .iter()
            .map(|sample| sample.percent)
            .sum())
    }
}

crate::exports! {
    fn nvmlDeviceGetName(call, device: Handle, name: Output<u8>, buffer_size: u32) {
        let model = call.get_gpu(device)?.model().name;
        let partition = call.get_mig_instance(device)?;
        name.set_text(
            &partition.map_or(model.into(), |MigInstance { profile, .. }| {
                format!("{model} MIG {}", profile.name)
            }),
            buffer_size,
        )
    }

    fn nvmlDeviceGetUUID(call, device: Handle, uuid: Output<u8>, buffer_size: u32) {
        let mig_uuid = call
            .get_mig_instance(device)?
            .and_then(|MigInstance { instance, .. }| instance.uuid);
        uuid.set_text(&mig_uuid.unwrap_or(call.get_gpu(device)?.uuid), buffer_size)
    }

    fn nvmlDeviceGetIndex(call, device: Handle, index: Output<u32>) {
        call.get_gpu(device)?;
        index.set(
            call.attached
                .iter()
                .take_while(|gpu_index| **gpu_index != device.gpu_index())
                .count() as u32,
        )
    }

    fn nvmlDeviceGetMinorNumber(call, device: Handle, minor: Output<u32>) {
        minor.set(call.get_gpu(device)?.minor)
    }

    fn nvmlDeviceGetBrand(call, device: Handle, brand: Output<u32>) {
        brand.set(if call.get_gpu(device)?.model == "v100" { BRAND_TESLA } else { BRAND_NVIDIA })
    }

    fn nvmlDeviceGetArchitecture(call, device: Handle, architecture: Output<u32>) {
        architecture.set(call.get_gpu(device)?.model().architecture)
    }

    fn nvmlDeviceGetCudaComputeCapability(
        call, device: Handle, major: Output<i32>, minor: Output<i32>
    ) {
        let compute_capability = call.get_gpu(device)?.model().compute_capability;
        major
            .set(compute_capability.0)
            .and(minor.set(compute_capability.1))
    }

    fn nvmlDeviceGetPciInfo_v3(call, device: Handle, pci: Output<nvmlPciInfo_t>) {
        pci.set(build_pci_info(&call.get_gpu(device)?))
    }

    fn nvmlDeviceGetMemoryInfo(call, device: Handle, memory: Output<nvmlMemory_t>) {
        let model = call.get_gpu(device)?.model();
        if model.has_unified_memory() {
            return Err(NOT_SUPPORTED);
        }
        if let Some(MigInstance { profile, .. }) = call.get_mig_instance(device)? {
            let total = profile.mib << 20;
            let used = call.get_shared_state(device)?.used_bytes();
            return memory.set(nvmlMemory_t {
                total,
                free: total - used,
                used,
            });
        }
        let free = model.usable_bytes() - call.get_shared_state(device)?.used_bytes();
        // From driver 510, reserved memory is part of the total, and counts as used.
        let total = if call.module.branch() < 510 {
            model.usable_bytes()
        } else {
            model.total_mib << 20
        };
        memory.set(nvmlMemory_t {
            total,
            free,
            used: total - free,
        })
    }

    fn nvmlDeviceGetVirtualizationMode(call, device: Handle, mode: Output<u32>) {
        mode.set(match call.get_gpu(device)? {
            Gpu { is_vgpu: true, .. } => VIRTUALIZATION_VGPU,
            Gpu { is_passed_through: true, .. } => VIRTUALIZATION_PASSTHROUGH,
            _ => 0,
        })
    }

    fn nvmlDeviceGetUtilizationRates(call, device: Handle, rates: Output<[u32; 2]>) {
        if call.get_gpu(device)?.mig_enabled {
            Err(NOT_SUPPORTED)
        } else {
            rates.set([call.get_utilization_percent(device)?, 0])
        }
    }

    fn nvmlDeviceGetTemperature(call, device: Handle, _sensor: u32, celsius: Output<u32>) {
        celsius.set(30 + call.get_utilization_percent(device)? * 2 / 5)
    }

    fn nvmlDeviceGetPowerUsage(call, device: Handle, milliwatts: Output<u32>) {
        milliwatts.set(60_000 + call.get_utilization_percent(device)? * 3000)
    }

    fn nvmlDeviceGetNvLinkRemotePciInfo_v2(
        call, device: Handle, link: u32, pci: Output<nvmlPciInfo_t>
    ) {
        let peer_index = call
            .get_gpu(device)?
            .link
            .filter(|_| link == 0)
            .ok_or(NOT_SUPPORTED)?;
        pci.set(build_pci_info(&call.machine.gpus[peer_index]))
    }
}

fn build_pci_info(gpu: &Gpu) -> nvmlPciInfo_t {
    let address = gpu.address().to_uppercase();
    nvmlPciInfo_t {
        busIdLegacy: to_char_array(&address),
        busId: to_char_array(&format!("0000{address}")),
        domain: 0,
        bus: gpu.bus.into(),
        device: 0,
        pciDeviceId: gpu.model().pci_device << 16 | NVIDIA_VENDOR,
        pciSubSystemId: NVIDIA_VENDOR,
    }
}

pub fn to_char_array<const BUFFER_SIZE: usize>(text: &str) -> [c_char; BUFFER_SIZE] {
    array::from_fn(|index| text.as_bytes().get(index).map_or(0, |byte| *byte as c_char))
}
