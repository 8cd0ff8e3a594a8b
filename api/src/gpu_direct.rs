//! The GPUDirect features that need device nodes of their own.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum GpuDirect {
    GdrCopy,
    Storage,
}

impl GpuDirect {
    pub const ALL: [Self; 2] = [Self::GdrCopy, Self::Storage];

    /// Its key under `gpuDirect` in the chart's values.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::GdrCopy => "gdrcopy",
            Self::Storage => "storage",
        }
    }

    /// How the names of its nodes in `/dev` begin. This is also the name of its kernel module.
    pub fn get_node_prefix(self) -> &'static str {
        match self {
            Self::GdrCopy => "gdrdrv",
            Self::Storage => "nvidia-fs",
        }
    }

    /// The variable with which a container asks NVIDIA's toolkit for it.
    pub fn get_toolkit_variable(self) -> &'static str {
        match self {
            Self::GdrCopy => "NVIDIA_GDRCOPY",
            Self::Storage => "NVIDIA_GDS",
        }
    }
}

impl FromStr for GpuDirect {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::ALL
            .into_iter()
            .find(|feature| feature.as_str() == name)
            .ok_or("expected gdrcopy or storage")
    }
}
