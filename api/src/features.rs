//! The cluster's optional DRA features.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The optional DRA features that the cluster has enabled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Features {
    pub consumable_capacity: bool,
    pub partitionable_devices: bool,
    pub device_taints: bool,
    /// The `y` of Kubernetes `1.y`.
    pub minor_version: u32,
}
