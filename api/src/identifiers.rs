//! Identifiers that are used in paths, CDI device IDs and API objects. Each is validated when it is parsed.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// `text` is not a valid value of the `expected` kind.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct ParseError {
    text: String,
    expected: &'static str,
}

impl ParseError {
    pub(crate) fn new(text: &str, expected: &'static str) -> Self {
        Self {
            text: text.chars().take(80).collect(),
            expected,
        }
    }
}

/// Lets serde store a type through its `Display` and `FromStr`.
macro_rules! impl_string_conversions {
    ($name:ident) => {
        impl TryFrom<String> for $name {
            type Error = ParseError;

            fn try_from(text: String) -> Result<Self, ParseError> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }
    };
}
pub(crate) use impl_string_conversions;

macro_rules! define_validated_string {
    ($(#[$doc:meta])* $name:ident, $expected:literal, $is_valid:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, schemars::JsonSchema)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = ParseError;

            fn try_from(text: String) -> Result<Self, ParseError> {
                let is_valid: fn(&str) -> bool = $is_valid;
                if is_valid(&text) { Ok(Self(text)) } else { Err(ParseError::new(&text, $expected)) }
            }
        }

        impl FromStr for $name {
            type Err = ParseError;

            fn from_str(text: &str) -> Result<Self, ParseError> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

define_validated_string!(
    /// The UID of a ResourceClaim. Safe as a file name and as a CDI device name.
    ClaimUid,
    "a claim UID",
    is_dns_label
);

define_validated_string!(
    /// A GPU's UUID, such as `GPU-2fa81118-5a5f-aa66-7660-471eed407181`.
    GpuUuid,
    "a GPU UUID",
    |text| text.strip_prefix("GPU-").is_some_and(is_dns_label)
);

define_validated_string!(
    /// The name of the DRA driver, which is also the vendor of its CDI devices.
    DriverName,
    "a driver name: a lower-case domain of at most 63 characters that starts with a letter",
    |text| {
        text.len() <= 63
            && text.starts_with(|first: char| first.is_ascii_lowercase())
            && text.split('.').all(is_dns_label)
    }
);

define_validated_string!(
    /// A PCI address as the kernel writes it, such as `0000:3b:00.0`.
    PciAddress,
    "a PCI address",
    |text| {
        let is_hex = |part: &str| {
            part.bytes()
                .all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
        };
        let parts: Vec<_> = text.split([':', '.']).collect();
        let widths: Vec<_> = parts.iter().map(|part| part.len()).collect();
        matches!(widths[..], [4..=8, 2, 2, 1]) && parts.into_iter().all(is_hex)
    }
);

impl DriverName {
    /// The DeviceClass for `mig` or `share`, in the driver's domain. Whole GPUs have the driver's own name.
    pub fn get_class_name(&self, kind: &str) -> String {
        format!("{kind}.{}", self.0.trim_prefix("gpu."))
    }
}

/// Whether `text` could be a Kubernetes object's name, and so is safe in a URL.
pub fn is_object_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
}

fn is_dns_label(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && text.trim_matches('-') == text
}

/// A GPU's index on its node. It displays as, and parses from, the device name: `gpu-3`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GpuIndex(pub u32);

impl fmt::Display for GpuIndex {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "gpu-{}", self.0)
    }
}

impl FromStr for GpuIndex {
    type Err = ParseError;

    fn from_str(name: &str) -> Result<Self, ParseError> {
        let index = name
            .strip_prefix("gpu-")
            .and_then(|number| number.parse().ok())
            .map(Self);
        index
            .filter(|index| index.to_string() == name)
            .ok_or_else(|| ParseError::new(name, "the name of a GPU"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claim_uid_rejects_path_components() {
        assert!(
            "0b9a7d6e-52f1-4c0e-9f3a-1d2c3b4a5f60"
                .parse::<ClaimUid>()
                .is_ok()
        );
        for text in [
            "",
            "..",
            "../x",
            "a/b",
            "a.json",
            "a\0",
            "-a",
            "a b",
            &"a".repeat(64),
        ] {
            assert!(text.parse::<ClaimUid>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn gpu_index_accepts_only_its_canonical_name() {
        assert_eq!("gpu-12".parse(), Ok(GpuIndex(12)));
        for name in ["gpu-", "gpu-01", "gpu-+1", "gpu-1-mig", "GPU-1", "1"] {
            assert!(name.parse::<GpuIndex>().is_err(), "{name}");
        }
    }

    #[test]
    fn driver_name_must_be_valid_for_kubernetes_and_cdi() {
        assert!("gpu.nvidia.com".parse::<DriverName>().is_ok());
        for name in ["1gpu.dev", "GPU.kerf.dev", "gpu..dev", "gpu.kerf.dev/x"] {
            assert!(name.parse::<DriverName>().is_err(), "{name}");
        }
    }

    #[test]
    fn pci_address_accepts_a_wide_domain() {
        assert!("0000:3b:00.0".parse::<PciAddress>().is_ok());
        assert!("10000:01:00.0".parse::<PciAddress>().is_ok());
        assert!("3b:00.0".parse::<PciAddress>().is_err());
    }
}
