//! The parts of a GpuNode's spec that request and track repairs.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::HealthRules;
use crate::GpuUuid;

/// An administrator's requests for one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AdminRequests {
    /// The GPU gets no new claims, and Kerf does not access it once it is idle.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cordon: Option<bool>,
    /// Each new value requests a reset, once the GPU's pods have finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repair: Option<i64>,
    /// Each new value raises a synthetic fatal fault, which evicts the GPU's pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drill: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RepairSpec {
    /// The GPU to which `repair` applies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<GpuUuid>,
    pub rules: HealthRules,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repair: Option<Repair>,
}

/// The whole state of a repair, so that another controller replica can resume it at any step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Repair {
    pub step: RepairStep,
    #[schemars(with = "String")]
    pub since: Time,
    /// Describes the current action, or what it waits for.
    pub message: String,
    /// Identifies each Resetting and Verifying operation. The driver reports its result under the same ID.
    #[serde(rename = "order")]
    pub operation_id: u32,
    /// The start times of the repairs in the last 24 hours.
    #[schemars(with = "Vec<String>")]
    #[serde(rename = "tries")]
    pub attempts: Vec<Time>,
    #[serde(rename = "failedResets")]
    pub failed_reset_count: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub not_before: Option<Time>,
    /// The GPU's count of kernel module reloads when the step began.
    #[serde(rename = "reloads")]
    pub reload_count: u32,
    /// The administrator's last request for a repair when the step began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum RepairStep {
    Quarantined,
    Draining,
    Resetting,
    AwaitingReboot,
    Verifying,
    Returned,
    Retired,
}
