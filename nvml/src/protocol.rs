//! The worker's protocol: one JSON request as its argument, and one JSON message per line of its
//! stdout. Both ends are the same binary, so the format can change between releases.

use std::{collections::BTreeMap, path::PathBuf, str::FromStr, time::Duration};

use kerf_api::{Bytes, Gpu, PciAddress, Placement, driver_http::Gauges, health::FaultCode};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum WorkerRequest {
    /// Applies `operation`, if any, and then sends a `QueryResult` for each GPU.
    QueryGpus {
        library: PathBuf,
        addresses: Vec<PciAddress>,
        operation: Option<GpuOperation>,
    },
    /// Polls each GPU once, or at every `interval` and with Xid events in between.
    WatchHealth {
        library: PathBuf,
        addresses: Vec<PciAddress>,
        interval: Option<Duration>,
    },
    /// Loads nvidia-uvm as the first CUDA program on the host would. Containers cannot load it.
    LoadUvm {
        root: PathBuf,
        nvidia_modprobe: PathBuf,
    },
}

impl FromStr for WorkerRequest {
    type Err = serde_json::Error;

    fn from_str(json: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(json)
    }
}

#[derive(Serialize, Deserialize)]
pub enum WorkerMessage {
    /// An NVML call has not returned yet. `address` is `None` for a call that serves all GPUs.
    CallInFlight {
        address: Option<PciAddress>,
        name: String,
        elapsed: Duration,
    },
    QueryResult {
        address: PciAddress,
        result: Box<Result<NvmlGpuInfo, String>>,
    },
    /// `is_final` is set if the worker will not poll this GPU again.
    PollResult {
        address: PciAddress,
        faults: Vec<DetectedFault>,
        is_final: bool,
    },
    Telemetry {
        address: PciAddress,
        telemetry: Telemetry,
    },
    Xid(XidEvent),
}

impl WorkerMessage {
    pub(crate) fn send(&self) {
        println!("{}", serde_json::json!(self));
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct XidEvent {
    pub address: PciAddress,
    pub xid: u32,
    /// The ID of the MIG GPU instance.
    pub instance: Option<u32>,
    /// Only the kernel log names the process.
    pub pid: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NvmlGpuInfo {
    /// Lacks the PCI topology and the link group, which discovery fills in.
    pub gpu: Gpu,
    /// The PCI addresses at the other ends of its NVLinks.
    pub links: Vec<String>,
    /// The GPU instances, by first memory slice.
    pub instances: BTreeMap<u32, InstanceIds>,
    /// `None` where the GPU has no persistence mode.
    pub is_persistent: Option<bool>,
    /// Why the GPU is not registered with its NVSwitch fabric, and the fix.
    pub fabric_fault: Option<String>,
    /// The error message of the requested operation, if it failed.
    pub failure: Option<String>,
}

/// The IDs that name the capabilities of a GPU instance. NVML reuses them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InstanceIds {
    pub placement: Placement,
    pub id: u32,
    pub compute: Vec<u32>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum GpuOperation {
    /// Sets the MIG mode. Unless `before_reset` is set, a mode that stays pending is reverted.
    SetMigMode {
        mig: bool,
        before_reset: bool,
    },
    CreatePartition(Placement),
    DestroyPartition(Placement),
    SetPersistenceMode(bool),
}

/// A fault that one poll found. `detail` may be empty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DetectedFault {
    pub fault_code: FaultCode,
    pub detail: String,
}

impl From<FaultCode> for DetectedFault {
    fn from(fault_code: FaultCode) -> Self {
        Self {
            fault_code,
            detail: String::new(),
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Telemetry {
    pub gauges: Gauges,
    pub is_persistent: Option<bool>,
    /// Bytes and percent, by PID.
    pub memory_by_process: Option<BTreeMap<u32, u64>>,
    pub utilization_by_process: Option<BTreeMap<u32, u64>>,
    pub memory_by_instance: BTreeMap<u32, Bytes>,
}
