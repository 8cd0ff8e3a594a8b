//! The parts of a GPU that MIG partitions occupy.

use serde::{Deserialize, Serialize};

/// A bit for each memory slice, and three for the media engines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SliceMask(pub u32);

impl SliceMask {
    /// The media engines of which a GPU has only one, as `+me` profiles take.
    pub const MEDIA: u32 = 31;
    /// Every media engine, as `+me.all` profiles take. It overlaps `SOME_MEDIA`.
    pub const ALL_MEDIA: u32 = 30;
    /// A proportion of the media engines. Unlike the other bits, any number of partitions can have it.
    pub const SOME_MEDIA: u32 = 29;
    /// The bits below this are memory slices.
    pub const MAX_MEMORY_SLICES: u32 = 29;

    pub fn overlaps(self, other: Self) -> bool {
        self.0 & other.0 & !(1 << Self::SOME_MEDIA) != 0
            || self.has_bit(Self::ALL_MEDIA) && other.has_bit(Self::SOME_MEDIA)
            || self.has_bit(Self::SOME_MEDIA) && other.has_bit(Self::ALL_MEDIA)
    }

    /// Keeps only the media engines' bits.
    pub fn without_memory_slices(self) -> Self {
        Self(self.0 >> Self::MAX_MEMORY_SLICES << Self::MAX_MEMORY_SLICES)
    }

    pub fn has_bit(self, bit: u32) -> bool {
        self.0 >> bit & 1 == 1
    }

    pub fn shares_memory_slices(self, other: Self) -> bool {
        Self(self.0 & other.0).count_memory_slices() > 0
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn iter_bits(self) -> impl Iterator<Item = u32> {
        (0..u32::BITS).filter(move |bit| self.has_bit(*bit))
    }

    pub fn count_memory_slices(self) -> u32 {
        (self.0 & ((1 << Self::MAX_MEMORY_SLICES) - 1)).count_ones()
    }
}
