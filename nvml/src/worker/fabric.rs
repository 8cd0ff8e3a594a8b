//! Whether a GPU has registered with its NVSwitch fabric. Until it has, CUDA fails with error 802.

use std::{
    thread,
    time::{Duration, Instant},
};

use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::{
    NVML_GPU_FABRIC_STATE_COMPLETED, NVML_GPU_FABRIC_STATE_NOT_STARTED,
    NVML_GPU_FABRIC_STATE_NOT_SUPPORTED, nvmlGpuFabricInfo_t, nvmlGpuFabricInfo_v2_t,
};

use super::CallTracer;

/// Without persistence mode, registration restarts whenever the GPU is opened.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Faults read `cause; fix`, which `kubectl kerf doctor` splits.
const FIX_MESSAGE: &str =
    "start nvidia-fabricmanager on the node, in the NVIDIA driver's version, and read its log";

#[derive(Clone, Copy)]
struct Registration {
    state: u32,
    /// An NVML return code. It is valid only in the completed state.
    status: u32,
}

impl Registration {
    fn is_pending(self) -> bool {
        !matches!(
            self.state,
            NVML_GPU_FABRIC_STATE_NOT_SUPPORTED | NVML_GPU_FABRIC_STATE_COMPLETED
        )
    }

    fn describe_fault(self) -> Option<String> {
        let cause = match self.state {
            NVML_GPU_FABRIC_STATE_NOT_SUPPORTED => return None,
            NVML_GPU_FABRIC_STATE_COMPLETED if self.status == 0 => return None,
            NVML_GPU_FABRIC_STATE_COMPLETED => {
                format!("registration failed with NVML status {}", self.status)
            }
            NVML_GPU_FABRIC_STATE_NOT_STARTED => "registration has not started".into(),
            _ => "registration is in progress".into(),
        };
        Some(format!("{cause}; {FIX_MESSAGE}"))
    }
}

/// Returns `None` for a GPU that is registered, or that has no fabric.
pub(super) fn find_fault(
    tracer: &CallTracer,
    device: &Device,
) -> Result<Option<String>, NvmlError> {
    let start_time = Instant::now();
    loop {
        tracer.record_call("nvmlDeviceGetGpuFabricInfo");
        let registration = match read_registration(device) {
            Err(
                NvmlError::NotSupported
                | NvmlError::FunctionNotFound
                | NvmlError::FailedToLoadSymbol(_),
            ) => {
                return Ok(None);
            }
            other => other?,
        };
        let Some(fault) = registration.describe_fault() else {
            return Ok(None);
        };
        // MIG shuts NVLink down and suspends registration, which then could never complete.
        tracer.record_call("nvmlDeviceGetMigMode");
        if device.mig_mode().is_ok_and(|mode| mode.current != 0) {
            return Ok(None);
        }
        tracer.record_call("nvmlDeviceGetPersistenceMode");
        let may_complete =
            registration.is_pending() && matches!(device.is_in_persistent_mode(), Ok(false));
        if !may_complete || start_time.elapsed() >= REGISTRATION_TIMEOUT {
            return Ok(Some(fault));
        }
        thread::sleep(POLL_INTERVAL);
    }
}

fn read_registration(device: &Device) -> Result<Registration, NvmlError> {
    match read_versioned(device) {
        // The wrapper has no variant for NVML_ERROR_ARGUMENT_VERSION_MISMATCH.
        Err(
            NvmlError::FailedToLoadSymbol(_)
            | NvmlError::FunctionNotFound
            | NvmlError::UnexpectedVariant(_),
        ) => read_unversioned(device),
        other => other,
    }
}

/// Version 2 is the oldest that the call accepts.
fn read_versioned(device: &Device) -> Result<Registration, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetGpuFabricInfoV.as_ref())?;
    let version = size_of::<nvmlGpuFabricInfo_v2_t>() as u32 | 2 << 24;
    let mut info = nvmlGpuFabricInfo_v2_t {
        version,
        clusterUuid: [0; 16],
        status: 0,
        cliqueId: 0,
        state: 0,
        healthMask: 0,
    };
    // SAFETY: the handle is live for as long as `device`, and NVML fills only the version that `info` states.
    nvml_try(unsafe { call(device.handle(), (&raw mut info).cast()) })?;
    Ok(Registration {
        state: info.state.into(),
        status: info.status,
    })
}

fn read_unversioned(device: &Device) -> Result<Registration, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetGpuFabricInfo.as_ref())?;
    let mut info = nvmlGpuFabricInfo_t {
        clusterUuid: [0; 16],
        status: 0,
        cliqueId: 0,
        state: 0,
    };
    // SAFETY: the handle is live for as long as `device`, and the struct is the one that the call fills.
    nvml_try(unsafe { call(device.handle(), &mut info) })?;
    Ok(Registration {
        state: info.state.into(),
        status: info.status,
    })
}
