//! A whole GPU, a fixed share or a MIG partition, as one device of a ResourceSlice.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Bytes, GpuIndex, ParseError, Percent, Placement};

/// Serialized as `whole`, `share-3000-30-0` or `mig-19-4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum GpuDevice {
    /// With `DRAConsumableCapacity`, shares are allocated from this device too.
    Whole,
    /// A share of a fixed size, and its index among the shares of that size.
    Share(ShareSize, u32),
    Partition(Placement),
}

/// Displayed as `3000Mi-30c`, or `all-30c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShareSize {
    /// Zero means all of the GPU's memory.
    pub mib: u32,
    pub cores: u8,
}

impl ShareSize {
    pub fn get_memory(self, gpu_memory: Bytes) -> Bytes {
        if self.mib == 0 {
            gpu_memory
        } else {
            Bytes::from_mib(self.mib.into())
        }
    }

    pub fn cores(self) -> Percent {
        Percent(self.cores.into())
    }
}

impl fmt::Display for ShareSize {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.mib {
            0 => write!(f, "all-{}c", self.cores),
            mib => write!(f, "{mib}Mi-{}c", self.cores),
        }
    }
}

impl FromStr for ShareSize {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let parse = || {
            let (memory, cores) = text.strip_suffix('c')?.split_once('-')?;
            let mib = if memory == "all" {
                0
            } else {
                memory.strip_suffix("Mi")?.parse().ok()?
            };
            Some(Self {
                mib,
                cores: cores.parse().ok().filter(|cores| *cores <= 100)?,
            })
        };
        parse().ok_or_else(|| ParseError::new(text, "the size of a share"))
    }
}

impl GpuDevice {
    pub fn placement(self) -> Option<Placement> {
        if let Self::Partition(placement) = self {
            Some(placement)
        } else {
            None
        }
    }

    /// Partitions are named as NVIDIA's DRA driver names them, with the `profile` name included for readability.
    pub fn to_device_name(self, gpu: GpuIndex, profile: &str) -> String {
        match self {
            Self::Whole => gpu.to_string(),
            Self::Share(..) => format!("{gpu}-{self}"),
            Self::Partition(Placement { profile: id, start }) => {
                let label = profile
                    .replace('.', "")
                    .replace(|c: char| !c.is_ascii_alphanumeric(), "-")
                    .to_lowercase();
                format!("{gpu}-mig-{label}-{id}-{start}")
            }
        }
    }

    pub fn from_device_name(name: &str) -> Result<(GpuIndex, Self), ParseError> {
        let parse = || match Vec::from_iter(name.split('-'))[..] {
            [_, _] => Some((name.parse().ok()?, Self::Whole)),
            ["gpu", index, "mig", .., id, start] => Some((
                GpuIndex(index.parse().ok()?),
                format!("mig-{id}-{start}").parse().ok()?,
            )),
            ["gpu", index, ref share @ ..] => {
                Some((GpuIndex(index.parse().ok()?), share.join("-").parse().ok()?))
            }
            _ => None,
        };
        parse().ok_or_else(|| ParseError::new(name, "the name of a GPU, or of a part of one"))
    }
}

impl fmt::Display for GpuDevice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Whole => f.write_str("whole"),
            Self::Share(ShareSize { mib, cores }, share_index) => {
                write!(f, "share-{mib}-{cores}-{share_index}")
            }
            Self::Partition(Placement { profile, start }) => write!(f, "mig-{profile}-{start}"),
        }
    }
}

impl FromStr for GpuDevice {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let parse = || match Vec::from_iter(text.split('-'))[..] {
            ["whole"] => Some(Self::Whole),
            ["share", mib, cores, share_index] => Some(Self::Share(
                ShareSize {
                    mib: mib.parse().ok()?,
                    cores: cores.parse().ok()?,
                },
                share_index.parse().ok()?,
            )),
            ["mig", id, start] => Some(Self::Partition(Placement {
                profile: id.parse().ok()?,
                start: start.parse().ok()?,
            })),
            _ => None,
        };
        parse().ok_or_else(|| ParseError::new(text, "a part of a GPU"))
    }
}

crate::identifiers::impl_string_conversions!(GpuDevice);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_name_round_trips() {
        for (device, name) in [
            (GpuDevice::Whole, "gpu-3"),
            (
                GpuDevice::Share("3000Mi-30c".parse().unwrap(), 2),
                "gpu-3-share-3000-30-2",
            ),
            (
                GpuDevice::Partition(Placement {
                    profile: 20,
                    start: 6,
                }),
                "gpu-3-mig-1g10gb-me-20-6",
            ),
        ] {
            assert_eq!(device.to_device_name(GpuIndex(3), "1g.10gb+me"), name);
            assert_eq!(GpuDevice::from_device_name(name), Ok((GpuIndex(3), device)));
            assert_eq!(device.to_string().parse(), Ok(device));
        }
    }
}
