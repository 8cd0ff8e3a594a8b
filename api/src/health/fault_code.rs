//! A GPU's fault codes, and the default action for each.

use std::{borrow::Cow, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::{FaultAction::*, WorkloadImpact::*};

/// Identifies a kind of fault, such as `xid-79`. A code that this release does not know is a warning.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct FaultCode(Cow<'static, str>);

/// In ascending order of severity.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum FaultAction {
    Ignore,
    TellPod,
    Warn,
    Withhold,
    Reset,
    Reboot,
    Replace,
}

/// How a fault affects the GPU's running workloads. No policy changes it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum WorkloadImpact {
    Unaffected,
    /// Stops only the MIG instance in which it occurred, if there is one.
    StopsInstance,
    StopsGpu,
}

struct Definition {
    default_action: FaultAction,
    impact: WorkloadImpact,
    description: &'static str,
}

macro_rules! define_fault_codes {
    ($($constant:ident $name:literal $action:ident $impact:ident $description:literal)*) => {
        impl FaultCode {
            $(pub const $constant: Self = Self(Cow::Borrowed($name));)*

            pub const NAMES: &[&str] = &[$($name),*];

            fn get_definition(&self) -> Definition {
                let (default_action, impact, description) = match (&*self.0, self.parse_xid_number()) {
                    (_, Some(number)) => return get_xid_definition(number),
                    $(($name, _) => ($action, $impact, $description),)*
                    _ => (Warn, Unaffected, "a fault that this release does not know"),
                };
                Definition { default_action, impact, description }
            }
        }
    };
}

define_fault_codes! {
    INFOROM        "inforom"        Warn     Unaffected "its infoROM is corrupted"
    IMEX           "imex"           Warn     Unaffected "NVML asks for its IMEX domain to be recovered"
    SLOW           "slow"           Withhold Unaffected "NVML is slow to answer for it"
    UNREADABLE     "unreadable"     Withhold Unaffected "NVML cannot read it"
    DRAINED        "drained"        Withhold Unaffected "it has been drained with nvidia-smi"
    UNBOUND        "unbound"        Withhold Unaffected "it is not bound to the NVIDIA kernel driver"
    CONTESTED      "contested"      Withhold Unaffected "another plugin hands it out"
    FABRIC         "fabric"         Withhold Unaffected "it is not registered with the NVSwitch fabric"
    ECC            "ecc"            Reset    Unaffected "it has had an uncorrectable memory error"
    REMAP_PENDING  "remap-pending"  Reset    Unaffected "bad memory is waiting to be remapped"
    RESET_ADVISED  "reset-advised"  Reset    Unaffected "NVML asks for a reset once its work has finished"
    RESET_NEEDED   "reset-needed"   Reset    StopsGpu  "NVML says that it needs a reset"
    HUNG           "hung"           Reset    StopsGpu  "NVML hangs on it"
    CHECK_FAILED   "check-failed"   Reset    Unaffected "it failed the check after its repair"
    REBOOT_NEEDED  "reboot-needed"  Reboot   Unaffected "NVML says that the node needs a reboot"
    BUS_RESET      "bus-reset"      Reboot   Unaffected "NVML says that its PCIe bus needs a reset"
    OFF_BUS        "off-bus"        Reboot   StopsGpu  "it has fallen off the bus"
    REMAP_FAILED   "remap-failed"   Replace  Unaffected "bad memory could not be remapped"
    REQUESTED      "requested"      Reset    Unaffected "an administrator asked for its repair"
    DRILL          "drill"          Reset    StopsGpu  "a drill pretends that it has failed"
}

/// Follows the immediate actions of NVIDIA's Xid catalogue.
fn get_xid_definition(number: u32) -> Definition {
    let (default_action, impact, description) = match number {
        13 => (TellPod, Unaffected, "a kernel raised an exception"),
        31 => (
            TellPod,
            Unaffected,
            "a kernel touched memory that is not its own",
        ),
        94 => (
            TellPod,
            Unaffected,
            "a memory error was contained in one process, which must restart",
        ),
        8
        | 11
        | 25
        | 32
        | 39..=41
        | 43
        | 60
        | 68..=72
        | 75..=77
        | 80
        | 82..=86
        | 88
        | 89
        | 96..=105
        | 126..=135
        | 139 => (TellPod, Unaffected, "a process's work on the GPU failed"),
        14
        | 37
        | 38
        | 44
        | 45
        | 66
        | 67
        | 93
        | 106..=108
        | 121
        | 137
        | 141
        | 152..=154
        | 157
        | 160
        | 161 => (Ignore, Unaffected, "the NVIDIA driver left a note"),
        63 => (Warn, Unaffected, "bad memory was marked for remapping"),
        92 => (Warn, Unaffected, "it corrects memory errors at a high rate"),
        // GPUs report a fatal one of these through NVML's recovery action.
        144..=150 => (Warn, Unaffected, "an NVLink reported an error"),
        64 => (
            Reset,
            Unaffected,
            "a remapping of bad memory could not be recorded",
        ),
        74 => (Reset, Unaffected, "an NVLink failed"),
        109 => (Reset, Unaffected, "a context switch timed out"),
        // The catalogue asks for a reset where UVM is in use, as it is with every CUDA program.
        159 => (Reset, Unaffected, "its link to the CPU reported an error"),
        48 => (Reset, StopsInstance, "a double-bit memory error"),
        95 | 140 => (Reset, StopsGpu, "a memory error was not contained"),
        119 | 120 => (
            Reset,
            StopsGpu,
            "its system processor has stopped answering",
        ),
        46 | 62 | 110 | 136 | 143 | 155 | 156 | 158 => {
            (Reset, StopsGpu, "the hardware has stopped")
        }
        79 => (Reboot, StopsGpu, "it has fallen off the bus"),
        151 => (Reboot, StopsGpu, "its encryption keys could not be rotated"),
        _ => (Warn, Unaffected, "see NVIDIA's Xid catalogue"),
    };
    Definition {
        default_action,
        impact,
        description,
    }
}

impl FaultCode {
    pub fn from_xid(number: u32) -> Self {
        Self(format!("xid-{number}").into())
    }

    fn parse_xid_number(&self) -> Option<u32> {
        self.0.strip_prefix("xid-")?.parse().ok()
    }

    pub fn get_default_action(&self) -> FaultAction {
        self.get_definition().default_action
    }

    pub fn stops_workloads(&self) -> bool {
        self.get_definition().impact != Unaffected
    }

    pub fn can_be_confined(&self) -> bool {
        self.get_definition().impact != StopsGpu
    }

    /// Whether every poll detects it again. The other faults are reported once, and must be checkpointed.
    pub fn is_polled(&self) -> bool {
        self.parse_xid_number().is_none()
            && !self.is_synthetic()
            && ![Self::CHECK_FAILED, Self::CONTESTED].contains(self)
    }

    /// Whether `kubectl kerf` raised it, rather than the hardware.
    pub fn is_synthetic(&self) -> bool {
        [Self::REQUESTED, Self::DRILL].contains(self)
    }

    /// Whether it results from an administrator's action.
    pub fn is_intentional(&self) -> bool {
        [Self::DRAINED, Self::UNBOUND, Self::CONTESTED].contains(self)
    }

    pub fn prevents_polling(&self) -> bool {
        [
            Self::DRAINED,
            Self::UNBOUND,
            Self::SLOW,
            Self::UNREADABLE,
            Self::HUNG,
            Self::OFF_BUS,
        ]
        .contains(self)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for FaultCode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({})", self.get_definition().description, self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn xid_actions_follow_the_catalogue() {
        let fault_actions =
            [14, 108, 109, 159].map(|number| FaultCode::from_xid(number).get_default_action());
        assert_eq!(fault_actions, [Ignore, Ignore, Reset, Reset]);
    }
}
