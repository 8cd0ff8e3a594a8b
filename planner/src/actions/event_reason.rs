//! The `reason` field of the controller's events.

use kerf_api::health::RepairStep;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventReason {
    WaitingForGpu,
    OverGpuQuota,
    PreparingGpu,
    GpuStranded,
    PolicyUnmet,
    GpuEvictionBlocked,
    GpuResetFailed,
    GpuQuarantined,
    GpuDraining,
    GpuResetting,
    GpuAwaitingReboot,
    GpuVerifying,
    GpuReturned,
    GpuRetired,
}

impl EventReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::WaitingForGpu => "WaitingForGpu",
            Self::OverGpuQuota => "OverGpuQuota",
            Self::PreparingGpu => "PreparingGpu",
            Self::GpuStranded => "GpuStranded",
            Self::PolicyUnmet => "PolicyUnmet",
            Self::GpuEvictionBlocked => "GpuEvictionBlocked",
            Self::GpuResetFailed => "GpuResetFailed",
            Self::GpuQuarantined => "GpuQuarantined",
            Self::GpuDraining => "GpuDraining",
            Self::GpuResetting => "GpuResetting",
            Self::GpuAwaitingReboot => "GpuAwaitingReboot",
            Self::GpuVerifying => "GpuVerifying",
            Self::GpuReturned => "GpuReturned",
            Self::GpuRetired => "GpuRetired",
        }
    }

    pub fn is_warning(self) -> bool {
        !matches!(
            self,
            Self::PreparingGpu | Self::GpuResetting | Self::GpuVerifying | Self::GpuReturned
        )
    }
}

impl From<RepairStep> for EventReason {
    fn from(step: RepairStep) -> Self {
        match step {
            RepairStep::Quarantined => Self::GpuQuarantined,
            RepairStep::Draining => Self::GpuDraining,
            RepairStep::Resetting => Self::GpuResetting,
            RepairStep::AwaitingReboot => Self::GpuAwaitingReboot,
            RepairStep::Verifying => Self::GpuVerifying,
            RepairStep::Returned => Self::GpuReturned,
            RepairStep::Retired => Self::GpuRetired,
        }
    }
}
