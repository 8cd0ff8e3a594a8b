//! The stored format of a claim checkpoint. Later releases must be able to read it, and may add
//! only fields that this release can safely ignore.

use std::fmt;

use kerf_api::{
    Bytes, ClaimUid, GpuDevice, GpuIndex, GpuUuid, Percent, Placement, opaque_config::TimeSlice,
};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClaimCheckpoint {
    pub format: u32,
    pub claim: ClaimRef,
    #[serde(rename = "grants")]
    pub devices: Vec<PreparedDevice>,
    /// The claim has been unprepared, but its instances could not yet be destroyed.
    #[serde(
        default,
        rename = "isReleased",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub is_released: bool,
}

impl ClaimCheckpoint {
    pub fn new(claim: ClaimRef, devices: Vec<PreparedDevice>) -> Self {
        Self {
            format: FORMAT,
            claim,
            devices,
            is_released: false,
        }
    }

    /// Builds a released checkpoint for a finished claim of which only `partitions` are known.
    pub fn from_partitions(uid: &ClaimUid, partitions: impl Iterator<Item = Partition>) -> Self {
        let build_device = |Partition { gpu, placement }| PreparedDevice {
            request: String::new(),
            device: format!("{gpu}-{}", GpuDevice::Partition(placement)),
            gpu,
            uuid: None,
            access: Access::Partition {
                placement,
                is_managed: true,
            },
            share_id: None,
            time_slice: None,
        };
        let claim = ClaimRef {
            uid: uid.clone(),
            namespace: "unknown".into(),
            name: "unknown".into(),
        };
        Self {
            is_released: true,
            ..Self::new(claim, partitions.map(build_device).collect())
        }
    }

    /// Whether the claim uses `gpu` other than through admin access.
    pub fn uses_gpu(&self, gpu: GpuIndex) -> bool {
        self.devices
            .iter()
            .any(|device| device.gpu == gpu && device.access != Access::Admin)
    }

    pub fn device_names(&self) -> impl Iterator<Item = &str> {
        self.devices.iter().map(|device| &*device.device)
    }

    pub fn time_slices(&self) -> impl Iterator<Item = (&PreparedDevice, TimeSlice)> {
        self.devices
            .iter()
            .filter_map(|device| Some((device, device.time_slice?)))
    }

    pub fn partitions(&self) -> impl Iterator<Item = Partition> {
        self.devices.iter().filter_map(|device| {
            Some(Partition {
                gpu: device.gpu,
                placement: device.gpu_device().placement()?,
            })
        })
    }

    /// Returns the partitions that Kerf created for this claim.
    pub fn managed_partitions(&self) -> impl Iterator<Item = Partition> {
        self.devices
            .iter()
            .filter_map(|device| match device.access {
                Access::Partition {
                    placement,
                    is_managed: true,
                } => Some(Partition {
                    gpu: device.gpu,
                    placement,
                }),
                _ => None,
            })
    }
}

/// A MIG GPU instance on this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    pub gpu: GpuIndex,
    pub placement: Placement,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClaimRef {
    pub uid: ClaimUid,
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for ClaimRef {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{} ({})", self.namespace, self.name, self.uid)
    }
}

/// One result of a claim's allocation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PreparedDevice {
    /// The request name, without any subrequest.
    pub request: String,
    /// The device name in the ResourceSlice.
    pub device: String,
    pub gpu: GpuIndex,
    /// `None` only if the checkpoint was rebuilt while the GPU was unavailable.
    pub uuid: Option<GpuUuid>,
    pub access: Access,
    pub share_id: Option<String>,
    /// `None` for the default time slice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_slice: Option<TimeSlice>,
}

impl PreparedDevice {
    /// Returns the device for health checks, which treat a share as the whole GPU.
    pub fn gpu_device(&self) -> GpuDevice {
        if let Access::Partition { placement, .. } = self.access {
            GpuDevice::Partition(placement)
        } else {
            GpuDevice::Whole
        }
    }

    /// Returns the CDI device name without the claim UID. All shares of one GPU have the same name.
    pub fn get_cdi_name(&self) -> String {
        if matches!(self.access, Access::Partition { .. }) {
            self.device.clone()
        } else {
            self.gpu.to_string()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum Access {
    Exclusive,
    Share(Share),
    /// An unmanaged GPU instance existed before the claim, and is not destroyed with it.
    #[serde(rename_all = "camelCase")]
    Partition {
        placement: Placement,
        #[serde(rename = "isOurs")]
        is_managed: bool,
    },
    /// Admin access, which coexists with any other claim and consumes no capacity.
    Admin,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub memory: Bytes,
    /// Zero means no compute limit, and reserves nothing.
    pub cores: Percent,
}

impl Share {
    /// A placeholder for all of the GPU's published memory, until the GPU is resolved.
    pub const ALL_MEMORY: Bytes = Bytes(u64::MAX);
}

#[cfg(test)]
mod tests {
    use kerf_fixtures::stored_formats;

    use super::*;

    #[test]
    fn stored_samples_round_trip() {
        stored_formats::assert_round_trips::<ClaimCheckpoint>("claim-record.json");
    }

    #[test]
    fn fields_of_a_later_release_are_ignored() {
        let now = stored_formats::read_samples("claim-record.json")[0].to_string();
        let later = now.replace('{', r#"{"later":[1],"#);
        assert_eq!(
            serde_json::from_str::<ClaimCheckpoint>(&later).unwrap(),
            serde_json::from_str(&now).unwrap()
        );
    }
}
