//! An amount of GPU memory and compute time.

use kerf_api::{Bytes, Percent};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GpuAmount {
    pub memory: Bytes,
    pub cores: Percent,
}

impl std::iter::Sum for GpuAmount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), |total, amount| Self {
            memory: total.memory + amount.memory,
            cores: total.cores + amount.cores,
        })
    }
}
