//! The NVML bindings, which run only in the worker process.
#![allow(unsafe_code)]

mod fabric;
mod health;
mod memory_size;
mod mig;
mod profile_name;
mod telemetry;

use std::{
    os::unix::{fs::chroot, process::CommandExt},
    path::Path,
    sync::{Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow};
use kerf_api::{Bytes, Gpu, NvidiaDriver, Pci, PciAddress, Version};
use nvml_wrapper::{
    Device, Nvml,
    bitmasks::InitFlags,
    enum_wrappers::device::GpuVirtualizationMode,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::{nvmlDeviceAddressingMode_t, nvmlMemory_t};

use self::mig::MigController;
use crate::protocol::{GpuOperation, NvmlGpuInfo, WorkerMessage, WorkerRequest};

/// Serves `request` in this process, writing messages to stdout.
pub fn run_worker(request: WorkerRequest) -> anyhow::Result<()> {
    match request {
        WorkerRequest::QueryGpus {
            library,
            addresses,
            operation,
        } => query_gpus(&library, &addresses, operation),
        WorkerRequest::WatchHealth {
            library,
            addresses,
            interval,
        } => health::watch_health(&library, &addresses, interval),
        WorkerRequest::LoadUvm {
            root,
            nvidia_modprobe,
        } => {
            chroot(&root).with_context(|| format!("cannot chroot to {}", root.display()))?;
            let error = std::process::Command::new(&nvidia_modprobe)
                .args(["-u", "-c=0"])
                .current_dir("/")
                .exec();
            Err(error).with_context(|| format!("cannot run {}", nvidia_modprobe.display()))
        }
    }
}

fn query_gpus(
    library: &Path,
    addresses: &[PciAddress],
    operation: Option<GpuOperation>,
) -> anyhow::Result<()> {
    let shared_tracer = CallTracer::Streaming(None);
    let nvml = shared_tracer.initialise(library)?;
    let cuda = shared_tracer
        .call("nvmlSystemGetCudaDriverVersion", || {
            nvml.sys_cuda_driver_version()
        })?
        .unsigned_abs();
    let driver = NvidiaDriver {
        version: shared_tracer
            .call("nvmlSystemGetDriverVersion", || nvml.sys_driver_version())?
            .parse()?,
        cuda_version: Version(cuda / 1000, cuda % 1000 / 10, 0),
    };
    thread::scope(|scope| {
        for address in addresses {
            let nvml = &nvml;
            scope.spawn(move || {
                let result = query_gpu(nvml, address, driver, operation)
                    .map_err(|error| format!("{error:#}"));
                WorkerMessage::QueryResult {
                    address: address.clone(),
                    result: result.into(),
                }
                .send();
            });
        }
    });
    Ok(())
}

/// Records each call before it starts, so that a call that never returns can be named.
enum CallTracer<'a> {
    /// Sends a message before each call, for one GPU or for all, which also names a call that
    /// crashes.
    Streaming(Option<&'a PciAddress>),
    /// Stores the call for periodic sampling, because a message per call would dominate the cost of
    /// a poll.
    Sampled(&'a CallSlot),
}

type CallSlot = Mutex<Option<StartedCall>>;

struct StartedCall {
    name: &'static str,
    start_time: Instant,
}

impl CallTracer<'_> {
    fn record_call(&self, name: &'static str) {
        match self {
            Self::Streaming(address) => WorkerMessage::CallInFlight {
                address: address.cloned(),
                name: name.into(),
                elapsed: Duration::ZERO,
            }
            .send(),
            Self::Sampled(call) => {
                *call.lock().unwrap_or_else(PoisonError::into_inner) = Some(StartedCall {
                    name,
                    start_time: Instant::now(),
                })
            }
        }
    }

    /// By default NVML attaches every GPU, so that a slow or hung one would delay the work on the others.
    fn initialise(&self, library: &Path) -> anyhow::Result<Nvml> {
        let init = |flags| {
            Nvml::builder()
                .lib_path(library.as_os_str())
                .flags(flags)
                .init()
        };
        self.call("nvmlInit", || {
            // nvml.h does not promise that an unattached GPU is listed. If none is, attach them all.
            let unattached = init(InitFlags::NO_ATTACH).ok();
            let usable = unattached.filter(|nvml| nvml.device_count().is_ok_and(|count| count > 0));
            usable.map_or_else(|| init(InitFlags::empty()), Ok)
        })
    }

    fn call<T>(
        &self,
        name: &'static str,
        call: impl FnOnce() -> Result<T, NvmlError>,
    ) -> anyhow::Result<T> {
        self.record_call(name);
        call().map_err(|error| anyhow!("{name} failed: {error}"))
    }

    /// `None` where the GPU or its driver is too old for the call.
    fn call_optional<T>(
        &self,
        name: &'static str,
        call: impl FnOnce() -> Result<T, NvmlError>,
    ) -> anyhow::Result<Option<T>> {
        self.call(name, || match call() {
            Err(
                NvmlError::NotSupported
                | NvmlError::FunctionNotFound
                | NvmlError::FailedToLoadSymbol(_),
            ) => Ok(None),
            other => other.map(Some),
        })
    }
}

fn query_gpu(
    nvml: &Nvml,
    address: &PciAddress,
    driver: NvidiaDriver,
    operation: Option<GpuOperation>,
) -> anyhow::Result<NvmlGpuInfo> {
    let tracer = CallTracer::Streaming(Some(address));
    let device = tracer.call("nvmlDeviceGetHandleByPciBusId", || {
        nvml.device_by_pci_bus_id(address.as_str())
    })?;
    let uuid = tracer
        .call("nvmlDeviceGetUUID", || device.uuid())?
        .parse()?;
    let virtualization = tracer.call_optional("nvmlDeviceGetVirtualizationMode", || {
        device.virtualization_mode()
    })?;
    let is_read_only = virtualization == Some(GpuVirtualizationMode::Vgpu);
    let mig_controller = MigController {
        tracer: &tracer,
        device: &device,
        is_read_only,
    };
    let failure = operation
        .and_then(|operation| mig_controller.apply_operation(operation).err())
        .map(|error| format!("{error:#}"));
    let memory = memory_size::read_memory_size(&tracer, &device)?;
    let capability = tracer.call("nvmlDeviceGetCudaComputeCapability", || {
        device.cuda_compute_capability()
    })?;
    let lookup_name = |names: &[&str], code: u32| {
        names
            .get(code as usize)
            .filter(|name| !name.is_empty())
            .unwrap_or(&"Unknown")
            .to_string()
    };
    let mig_state = mig_controller.read_state(capability.major, memory.total)?;
    let (mig, instances) = mig_state
        .map(|state| (state.mig, state.instance_ids))
        .unzip();
    let gpu = Gpu {
        uuid,
        minor: tracer.call("nvmlDeviceGetMinorNumber", || device.minor_number())?,
        product_name: tracer.call("nvmlDeviceGetName", || device.name())?,
        brand: lookup_name(
            BRANDS,
            tracer.call("nvmlDeviceGetBrand", || {
                accept_unknown_code(device.brand().map(|brand| brand.as_c()))
            })?,
        ),
        architecture: lookup_name(
            ARCHITECTURES,
            tracer.call("nvmlDeviceGetArchitecture", || {
                accept_unknown_code(device.architecture().map(|known| known.as_c()))
            })?,
        ),
        addressing_mode: lookup_name(
            ADDRESSING_MODES,
            tracer
                .call_optional("nvmlDeviceGetAddressingMode", || {
                    read_addressing_mode(&device)
                })?
                .unwrap_or_default(),
        ),
        compute_capability: Version(
            capability.major.unsigned_abs(),
            capability.minor.unsigned_abs(),
            0,
        ),
        memory: Bytes::from_mib(memory.usable.to_mib()),
        has_unified_memory: memory.is_unified,
        pci: Pci {
            address: address.clone(),
            root: String::new(),
            numa_node: None,
        },
        driver,
        link_group: 0,
        mig,
    };
    let is_persistent = tracer.call_optional("nvmlDeviceGetPersistenceMode", || {
        device.is_in_persistent_mode()
    })?;
    // Only discovery uses the fabric state, so an operation does not wait for it. The health polls
    // detect a failed query.
    let fabric_fault = operation
        .is_none()
        .then(|| fabric::find_fault(&tracer, &device).ok().flatten())
        .flatten();
    Ok(NvmlGpuInfo {
        gpu,
        links: mig_controller.list_nvlink_peers(),
        instances: instances.unwrap_or_default(),
        is_persistent,
        fabric_fault,
        failure,
    })
}

// By NVML's codes, and spelled as NVIDIA's DRA driver publishes them.
const ADDRESSING_MODES: &[&str] = &["None", "HMM", "ATS"];
#[rustfmt::skip]
const ARCHITECTURES: &[&str] = &[
    "", "", "Kepler", "Maxwell", "Pascal", "Volta", "Turing", "Ampere", "Ada Lovelace", "Hopper", "Blackwell", "", "",
    "Rubin",
];
#[rustfmt::skip]
const BRANDS: &[&str] = &[
    "", "Quadro", "Tesla", "NVS", "Grid", "GeForce", "Titan", "NvidiaVApps", "NvidiaVPC", "NvidiaVCS", "NvidiaVWS",
    "NvidiaCloudGaming", "QuadroRTX", "NvidiaRTX", "Nvidia", "GeForceRTX", "TitanRTX",
];

/// Returns the raw code of an enum variant that is newer than nvml-wrapper.
fn accept_unknown_code(result: Result<u32, NvmlError>) -> Result<u32, NvmlError> {
    match result {
        Err(NvmlError::UnexpectedVariant(code)) => Ok(code),
        other => other,
    }
}

fn read_memory_info(device: &Device) -> Result<nvmlMemory_t, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
    let mut memory = nvmlMemory_t {
        total: 0,
        free: 0,
        used: 0,
    };
    // SAFETY: the handle is live for as long as `device`, and the struct is the one the call fills.
    nvml_try(unsafe { call(device.handle(), &mut memory) })?;
    Ok(memory)
}

fn read_addressing_mode(device: &Device) -> Result<u32, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetAddressingMode.as_ref())?;
    let version = size_of::<nvmlDeviceAddressingMode_t>() as u32 | 1 << 24;
    let mut mode = nvmlDeviceAddressingMode_t { version, value: 0 };
    // SAFETY: the handle is live for as long as `device`, and the struct states its version.
    nvml_try(unsafe { call(device.handle(), &mut mode) })?;
    Ok(mode.value)
}
