//! The device model.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, GpuUuid, Mig, ParseError, PciAddress};

/// One physical GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gpu {
    pub uuid: GpuUuid,
    /// The N of `/dev/nvidiaN`. It can change whenever the kernel module loads.
    pub minor: u32,
    pub product_name: String,
    pub brand: String,
    pub architecture: String,
    pub addressing_mode: String,
    pub compute_capability: Version,
    /// What workloads can use: the total less the NVIDIA driver's reserve, in whole MiB.
    pub memory: Bytes,
    /// Whether the GPU has no video memory, as on GB10. `memory` is then the node's, and the GPU is never shared.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_unified_memory: bool,
    pub pci: Pci,
    pub driver: NvidiaDriver,
    /// The lowest index among this GPU and the GPUs that it reaches by NVLink.
    pub link_group: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig: Option<Mig>,
}

impl Gpu {
    pub fn is_in_mig_mode(&self) -> bool {
        self.mig.as_ref().is_some_and(|mig| mig.enabled)
    }
}

/// A GPU's location in the node's PCI topology.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pci {
    pub address: PciAddress,
    /// The root complex, as `pci<domain>:<bus>`.
    pub root: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub numa_node: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NvidiaDriver {
    pub version: Version,
    pub cuda_version: Version,
}

/// Reads NVIDIA's spellings (`580.105.08`, `535.54`) and displays as strict semver.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
)]
#[serde(try_from = "String", into = "String")]
#[schemars(with = "String")]
pub struct Version(pub u32, pub u32, pub u32);

impl FromStr for Version {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text
            .split('.')
            .map(str::parse)
            .collect::<Result<Vec<_>, _>>()
            .as_deref()
        {
            Ok(&[major, minor]) => Ok(Self(major, minor, 0)),
            Ok(&[major, minor, patch]) => Ok(Self(major, minor, patch)),
            _ => Err(ParseError::new(text, "a version")),
        }
    }
}

crate::identifiers::impl_string_conversions!(Version);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_parses_nvidia_format_and_displays_semver() {
        for (nvidia, semver) in [("580.105.08", "580.105.8"), ("550.120", "550.120.0")] {
            assert_eq!(nvidia.parse::<Version>().unwrap().to_string(), semver);
        }
        assert!("580".parse::<Version>().is_err());
    }
}
