//! The responses of the driver's HTTP endpoints. An unknown value is `None`.

use serde::{Deserialize, Serialize};

use crate::{Bytes, GpuIndex, GpuUuid, Percent, health::HealthState};

/// The response of `/usage`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub gpus: Vec<GpuUsage>,
    pub claims: Vec<ClaimUsage>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuUsage {
    pub index: GpuIndex,
    pub uuid: Option<GpuUuid>,
    pub model: Option<String>,
    pub state: HealthState,
    pub memory: Option<Bytes>,
    #[serde(flatten)]
    pub gauges: Gauges,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gauges {
    pub memory_used: Option<Bytes>,
    pub utilization: Option<Percent>,
    pub celsius: Option<u32>,
    pub milliwatts: Option<u32>,
}

/// A claim's usage of one GPU or partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClaimUsage {
    pub namespace: String,
    pub claim: String,
    pub pods: Vec<String>,
    /// Such as `gpu-3`.
    pub gpu: String,
    pub device: String,
    pub memory_used: Option<Bytes>,
    pub memory_limit: Bytes,
    pub utilization: Option<Percent>,
    /// `None` without a compute limit.
    pub cores_limit: Option<Percent>,
    /// This and `allocations_refused` are the limiter's counters, from a file that the tenant can write.
    pub throttled_seconds: Option<f64>,
    pub allocations_refused: Option<u64>,
}

/// The response of `/setup`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Setup {
    pub version: String,
    pub has_nvidia_cards: bool,
    /// Where the NVIDIA driver was found, or else why its GPUs cannot be used.
    pub driver_root: Option<String>,
    pub waiting: Option<String>,
    /// This and `cdi_dirs` are reported by the container runtime, if it is containerd.
    pub is_cdi_enabled: Option<bool>,
    pub cdi_dirs: Vec<String>,
    /// The GPUs whose persistence mode is off.
    pub non_persistent_gpus: Vec<GpuIndex>,
}
