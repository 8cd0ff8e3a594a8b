//! The kinds of device that a translated claim can request.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::{Deserialize, Serialize};

/// The API's limit on the devices allocated to one claim.
pub const MAX_CLAIM_DEVICES: u64 = 32;

pub type ExtendedResources = BTreeMap<String, Quantity>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DeviceKind {
    Whole,
    Share {
        memory: ShareMemory,
        cores: u8,
    },
    Profile(String),
    /// A MIG partition with at least this many MiB.
    Partition(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ShareMemory {
    Mib(u32),
    Percent(u8),
}

impl DeviceKind {
    /// Whether several devices of this kind need a constraint to be on different GPUs.
    pub fn needs_distinct_gpus(&self) -> bool {
        matches!(self, Self::Share { .. } | Self::Partition(_))
    }
}
