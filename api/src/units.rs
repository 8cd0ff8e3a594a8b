//! Amounts of memory and of GPU time.

use std::{fmt, iter::Sum, ops::Add};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube_quantity::ParsedQuantity;
use serde::{Deserialize, Serialize};

use crate::ParseError;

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
    schemars::JsonSchema,
)]
pub struct Bytes(pub u64);

impl Bytes {
    /// No CUDA context is this small, so a smaller share has the wrong unit.
    pub const MIN_SHARE: Self = Self::from_mib(64);

    pub const fn from_mib(mib: u64) -> Self {
        Self(mib << 20)
    }

    /// Rounds down.
    pub const fn to_mib(self) -> u64 {
        self.0 >> 20
    }
}

/// Writes the API server's canonical form, so that a stored quantity equals the one we sent.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let power = if self.0 == 0 {
            0
        } else {
            self.0.trailing_zeros() / 10
        };
        let suffix = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"][power as usize];
        write!(f, "{}{suffix}", self.0 >> (10 * power))
    }
}

/// A percentage of one GPU's time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Percent(pub u64);

impl Percent {
    pub const ALL: Self = Self(100);
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // The API server's canonical form.
        if self.0 > 0 && self.0.is_multiple_of(1000) {
            write!(f, "{}k", self.0 / 1000)
        } else {
            self.0.fmt(f)
        }
    }
}

macro_rules! impl_quantity {
    ($unit:ident) => {
        /// Saturates, so that an overflow cannot produce an amount that fits.
        impl Add for $unit {
            type Output = Self;

            fn add(self, other: Self) -> Self {
                Self(self.0.saturating_add(other.0))
            }
        }

        impl Sum for $unit {
            fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
                amounts.fold(Self(0), Add::add)
            }
        }

        impl From<$unit> for Quantity {
            fn from(amount: $unit) -> Self {
                Self(amount.to_string())
            }
        }

        impl TryFrom<&Quantity> for $unit {
            type Error = ParseError;

            fn try_from(quantity: &Quantity) -> Result<Self, ParseError> {
                parse_rounding_up(quantity).map(Self)
            }
        }
    };
}

impl_quantity!(Bytes);
impl_quantity!(Percent);

pub fn parse_quantity(quantity: &Quantity) -> Option<f64> {
    // The crate's integer conversions truncate before they scale: 1.5Gi would become 1Gi.
    ParsedQuantity::try_from(quantity).ok()?.to_bytes_f64()
}

fn parse_rounding_up(quantity: &Quantity) -> Result<u64, ParseError> {
    parse_quantity(quantity)
        .filter(|value| *value >= 0.0)
        .map(|value| value.ceil() as u64)
        .ok_or_else(|| ParseError::new(&quantity.0, "a quantity of zero or more"))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn parse_bytes(text: &str) -> Result<Bytes, ParseError> {
        Bytes::try_from(&Quantity(text.into()))
    }

    #[test]
    fn bytes_parse_every_quantity_format() {
        for (text, value) in [
            ("3000Mi", 3000 << 20),
            ("1.5Gi", 3 << 29),
            ("3k", 3000),
            ("16G", 16_000_000_000),
            ("4e9", 4_000_000_000),
            ("500m", 1),
            ("0", 0),
        ] {
            assert_eq!(parse_bytes(text), Ok(Bytes(value)), "{text}");
        }
    }

    #[test]
    fn bytes_reject_invalid_quantities() {
        for text in ["", "-1Gi", "3000MB", "lots"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn bytes_display_with_the_largest_exact_suffix() {
        let written = [0, 1, 81_079, 81_920].map(|mib| Bytes::from_mib(mib).to_string());
        assert_eq!(written, ["0", "1Mi", "81079Mi", "80Gi"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn bytes_round_trip_through_quantity(count in 0..1u64 << 20, shift in 0..30) {
            let size = Bytes(count << shift);
            prop_assert_eq!(Bytes::try_from(&Quantity::from(size)), Ok(size));
        }
    }
}
