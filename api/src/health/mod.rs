//! A GPU's health. The driver checkpoints it on the node, and reports it in the GpuNode's status.

mod fault_code;
mod policy;
mod repair;

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{
    fault_code::{FaultAction, FaultCode},
    policy::{EvictionPolicy, HealthRules},
    repair::{AdminRequests, Repair, RepairSpec, RepairStep},
};
use crate::{Bytes, Gpu, GpuDevice, GpuUuid, Placement};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Health {
    /// Absent if NVML has never described the GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<GpuUuid>,
    /// This and `memory` are from NVML's last description of the GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Bytes>,
    pub state: HealthState,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<Fault>,
    /// The most recent resolved faults, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Fault>,
    /// How often the NVIDIA kernel module has been reloaded, including by reboots.
    #[serde(rename = "reloads")]
    pub reload_count: u32,
    /// The administrator's requests that the driver has processed.
    #[serde(rename = "served")]
    pub observed_requests: AdminRequests,
    /// The result of the controller's last repair operation.
    #[serde(rename = "outcome", skip_serializing_if = "Option::is_none")]
    pub last_operation: Option<OperationStatus>,
}

// Healthy and Warning are in service, and so is Degraded except for some memory slices. A Suspect GPU gets no new claims.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum HealthState {
    #[default]
    Healthy,
    Warning,
    Degraded,
    Suspect,
    Cordoned,
    Withheld,
    Quarantined,
    Retired,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Fault {
    #[serde(rename = "symptom")]
    pub code: FaultCode,
    #[serde(rename = "remedy")]
    pub action: FaultAction,
    #[schemars(with = "String")]
    pub since: Time,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub detail: String,
    /// The MIG instance to which the fault is confined.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition: Option<Placement>,
    /// The GPU has been reset since the fault, and has not yet been verified.
    #[serde(rename = "treated", default)]
    pub is_pending_verification: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OperationStatus {
    #[serde(rename = "order")]
    pub operation_id: u32,
    pub result: OperationResult,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum OperationResult {
    Done,
    Blocked,
    Failed,
}

impl Fault {
    pub fn needs_repair(&self) -> bool {
        self.action >= FaultAction::Reset
    }

    /// Whether it is the kernel module's request for a reboot, which every GPU of the node reports.
    pub fn is_node_wide(&self) -> bool {
        self.code == FaultCode::REBOOT_NEEDED && self.action == FaultAction::Reboot
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        (&self.code, self.partition, &self.since) == (&other.code, other.partition, &other.since)
    }

    pub fn affects_device(&self, gpu: Option<&Gpu>, device: GpuDevice) -> bool {
        match (
            self.partition,
            device.placement(),
            gpu.and_then(|gpu| gpu.mig.as_ref()),
        ) {
            (Some(faulty), Some(other), Some(mig)) => mig
                .get_slice_mask(faulty)
                .shares_memory_slices(mig.get_slice_mask(other)),
            _ => true,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.code.fmt(f)?;
        self.partition.iter().try_for_each(|placement| {
            write!(f, " in the MIG instance at slot {}", placement.start)
        })?;
        if self.detail.is_empty() {
            Ok(())
        } else {
            write!(f, ": {}", self.detail)
        }
    }
}

impl Health {
    pub fn list_faults_to_repair(&self) -> impl Iterator<Item = &Fault> + Clone {
        self.faults.iter().filter(|fault| fault.needs_repair())
    }

    pub fn has_fault(&self, predicate: impl Fn(&FaultCode) -> bool) -> bool {
        self.faults.iter().any(|fault| predicate(&fault.code))
    }

    /// Whether the GPU must register with the NVSwitch fabric before it can be in service.
    pub fn is_waiting_for_fabric(&self) -> bool {
        self.faults
            .iter()
            .any(|fault| fault.code == FaultCode::FABRIC && fault.action == FaultAction::Withhold)
    }

    /// Whether the scheduler must not allocate `device`.
    pub fn blocks_allocation(&self, gpu: Option<&Gpu>, device: GpuDevice) -> bool {
        match self.state {
            HealthState::Healthy | HealthState::Warning => false,
            HealthState::Degraded => self
                .list_faults_to_repair()
                .any(|fault| fault.affects_device(gpu, device)),
            _ => true,
        }
    }

    /// Whether a claim that has been allocated `device` must not start on it.
    pub fn blocks_prepare(&self, gpu: Option<&Gpu>, device: GpuDevice) -> bool {
        self.state != HealthState::Suspect && self.blocks_allocation(gpu, device)
    }

    /// Whether a fault has stopped the workloads on `device`.
    pub fn has_stopped_workloads(&self, gpu: Option<&Gpu>, device: GpuDevice) -> bool {
        self.list_faults_to_repair().any(|fault| {
            fault.code.stops_workloads()
                && !fault.is_pending_verification
                && fault.affects_device(gpu, device)
        })
    }

    /// Whether NVML calls for the GPU are likely to fail or hang.
    pub fn is_unresponsive(&self) -> bool {
        let is_severe = |fault: &Fault| {
            fault.code.prevents_polling()
                || fault.code.stops_workloads() && fault.partition.is_none()
        };
        self.faults.iter().any(|fault| {
            is_severe(fault)
                && fault.action >= FaultAction::Withhold
                && !fault.is_pending_verification
                && !fault.code.is_synthetic()
        })
    }

    /// The GPU's most severe fault, or else why it is out of service.
    pub fn describe_state(&self) -> String {
        let get_severity = |fault: &&Fault| {
            (
                fault.action,
                fault.partition.is_none(),
                fault.code.stops_workloads(),
                !fault.code.is_synthetic(),
            )
        };
        let most_severe = self.faults.iter().rev().max_by_key(get_severity);
        match (most_severe, self.state) {
            (Some(fault), _) if fault.action >= FaultAction::Withhold => fault.to_string(),
            (_, HealthState::Cordoned) => "an administrator has cordoned it".into(),
            (_, HealthState::Retired) => "it keeps failing".into(),
            (_, HealthState::Quarantined) => "its repair is not yet finished".into(),
            (_, HealthState::Withheld) => "NVML could not describe it".into(),
            _ => most_severe.map_or_default(Fault::to_string),
        }
    }

    pub fn resolve_faults(&mut self, is_resolved: impl Fn(&Fault) -> bool) {
        const MAX_HISTORY_LENGTH: usize = 10;
        let resolved = self.faults.extract_if(.., |fault| is_resolved(fault));
        self.history
            .extend(resolved.filter(|fault| fault.code != FaultCode::SLOW));
        self.history
            .drain(..self.history.len().saturating_sub(MAX_HISTORY_LENGTH));
    }

    /// Applies the rules in `spec` to each fault, and derives the GPU's state.
    pub fn update_state(&mut self, spec: &RepairSpec, is_cordoned: bool) {
        self.faults
            .iter_mut()
            .for_each(|fault| fault.action = spec.rules.get_fault_action(&fault.code));
        self.resolve_faults(|fault| fault.action < FaultAction::Warn);
        let step = spec.repair.as_ref().map(|repair| repair.step);
        let list_withholding_faults = || {
            self.faults
                .iter()
                .filter(|fault| fault.action == FaultAction::Withhold)
        };
        self.state = match step {
            Some(RepairStep::Retired) => HealthState::Retired,
            Some(RepairStep::Resetting | RepairStep::Verifying) => HealthState::Quarantined,
            _ if self
                .list_faults_to_repair()
                .any(|fault| fault.partition.is_none()) =>
            {
                HealthState::Quarantined
            }
            _ if list_withholding_faults().any(|fault| fault.code != FaultCode::SLOW) => {
                HealthState::Withheld
            }
            _ if is_cordoned => HealthState::Cordoned,
            _ if list_withholding_faults().next().is_some() => HealthState::Suspect,
            _ if self.list_faults_to_repair().next().is_some() => HealthState::Degraded,
            _ if self.faults.is_empty() => HealthState::Healthy,
            _ => HealthState::Warning,
        };
    }
}

impl HealthState {
    pub const ALL: [Self; 8] = [
        Self::Healthy,
        Self::Warning,
        Self::Degraded,
        Self::Suspect,
        Self::Cordoned,
        Self::Withheld,
        Self::Quarantined,
        Self::Retired,
    ];

    pub fn is_in_service(self) -> bool {
        matches!(self, Self::Healthy | Self::Warning)
    }
}

impl fmt::Display for HealthState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
