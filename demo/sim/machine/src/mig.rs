//! MIG profiles, as `nvidia-smi mig -lgip` lists them. The H200's and B200's placements are assumed.

use serde::{Deserialize, Serialize};

use crate::{Gpu, Model};

#[derive(Clone)]
pub struct Profile {
    /// The `NVML_GPU_INSTANCE_PROFILE_*` constant.
    pub index: u32,
    pub id: u32,
    pub name: String,
    pub compute_slices: u32,
    pub slots: u32,
    pub starts: Vec<u32>,
    pub most: u32,
    pub mib: u64,
    pub multiprocessors: u32,
    pub media: Media,
}

/// Which of the GPU's media engines a profile has.
#[derive(Clone, Copy, PartialEq)]
pub enum Media {
    None,
    Proportional,
    /// Includes the engines of which the GPU has only one.
    Extended,
    All,
}

impl Media {
    fn conflicts_with(self, other: Self) -> bool {
        match (self, other) {
            (Self::None, _) | (_, Self::None) => false,
            (Self::All, _) | (_, Self::All) => true,
            _ => self == Self::Extended && other == Self::Extended,
        }
    }
}

/// A GPU instance.
#[derive(Clone, Serialize, Deserialize)]
pub struct Instance {
    pub profile: u32,
    pub start: u32,
    /// The UUID of its only compute instance, if that exists.
    pub uuid: Option<String>,
}

impl Instance {
    /// A GPU has capabilities for IDs up to 14. Only the RTX PRO 6000 has a `start` above 7, and
    /// none at 2.
    pub fn id(&self) -> u32 {
        if self.start > 7 {
            self.start
        } else {
            7 + self.start
        }
    }

    /// Each instance is simulated as a separate GPU. Returns the index of its state file.
    pub fn get_state_index(&self, gpu_index: usize) -> usize {
        100 * (1 + self.start as usize) + gpu_index
    }
}

/// Returns the minor number of a GPU instance's capability. Those of its compute instances follow
/// it.
pub fn get_capability_minor(gpu_minor: u32, instance: u32) -> u32 {
    3 + 135 * gpu_minor + 9 * instance
}

/// Index, ID, compute slices, memory slices, starts, maximum instances, and index in the model's
/// sizes.
type ProfileRow = (u32, u32, u32, u32, &'static [u32], u32, usize);

const SEVEN_STARTS: &[u32] = &[0, 1, 2, 3, 4, 5, 6];
const EIGHT_SLICE_PROFILES: &[ProfileRow] = &[
    (0, 19, 1, 1, SEVEN_STARTS, 7, 0),
    (7, 20, 1, 1, SEVEN_STARTS, 1, 0),
    (9, 15, 1, 2, &[0, 2, 4, 6], 4, 1),
    (1, 14, 2, 2, &[0, 2, 4], 3, 2),
    (2, 9, 3, 4, &[0, 4], 2, 3),
    (3, 5, 4, 4, &[0], 1, 4),
    (4, 0, 7, 8, &[0], 1, 5),
];
const FOUR_SLICE_PROFILES: &[ProfileRow] = &[
    (0, 14, 1, 1, &[0, 1, 2, 3], 4, 0),
    (7, 21, 1, 1, &[0, 1, 2, 3], 1, 0),
    (1, 5, 2, 2, &[0, 2], 2, 1),
    (8, 6, 2, 2, &[0, 2], 1, 1),
    (3, 0, 4, 4, &[0], 1, 2),
];

const QUARTER_STARTS: &[u32] = &[0, 3, 6, 9];
const TWELVE_SLICE_PROFILES: &[ProfileRow] = &[
    (0, 14, 1, 3, QUARTER_STARTS, 4, 0),
    (7, 21, 1, 3, QUARTER_STARTS, 1, 0),
    (10, 47, 1, 3, QUARTER_STARTS, 4, 0),
    (15, 65, 1, 3, QUARTER_STARTS, 1, 0),
    (13, 67, 1, 3, QUARTER_STARTS, 4, 0),
    (1, 5, 2, 6, &[0, 6], 2, 1),
    (11, 35, 2, 6, &[0, 6], 2, 1),
    (16, 64, 2, 6, &[0, 6], 1, 1),
    (14, 66, 2, 6, &[0, 6], 2, 1),
    (3, 0, 4, 12, &[0], 1, 2),
    (12, 32, 4, 12, &[0], 1, 2),
];

impl Model {
    #[rustfmt::skip]
    pub fn list_profiles(&self) -> Vec<Profile> {
        // The GB in the name, MiB, and multiprocessors.
        let (rows, sizes): (_, &[(u32, u64, u32)]) = match self.key {
            "a30" => (FOUR_SLICE_PROFILES, &[(6, 5952, 14), (12, 11968, 28), (24, 24000, 56)]),
            "a100-40gb" => (EIGHT_SLICE_PROFILES, &[(5, 4864, 14), (10, 9856, 14), (10, 9856, 28), (20, 19968, 42), (20, 19968, 56), (40, 40192, 98)]),
            "a100-80gb" => (EIGHT_SLICE_PROFILES, &[(10, 9728, 14), (20, 19968, 14), (20, 19968, 28), (40, 40192, 42), (40, 40192, 56), (80, 80896, 98)]),
            "h100" => (EIGHT_SLICE_PROFILES, &[(10, 9984, 16), (20, 20096, 26), (20, 20096, 32), (40, 40448, 60), (40, 40448, 64), (80, 81152, 132)]),
            "h200" => (EIGHT_SLICE_PROFILES, &[(18, 16384, 16), (35, 33024, 26), (35, 33024, 32), (71, 71168, 60), (71, 71168, 64), (141, 143104, 132)]),
            "b200" => (EIGHT_SLICE_PROFILES, &[(23, 20992, 18), (45, 45312, 30), (45, 45312, 36), (90, 91648, 72), (90, 91648, 72), (180, 182784, 148)]),
            "rtx-pro" => (TWELVE_SLICE_PROFILES, &[(24, 24192, 46), (48, 48512, 94), (96, 97280, 188)]),
            _ => return Vec::new(),
        };
        let profile = |&(index, id, compute_slices, slots, starts, most, size_index): &ProfileRow| {
            let (gb, mib, multiprocessors) = sizes[size_index];
            let (suffix, media) = match index {
                7 | 8 => ("+me", Media::Extended),
                10..=12 => ("+gfx", Media::Proportional),
                13 | 14 => ("-me", Media::None),
                15 | 16 => ("+me.all", Media::All),
                _ => ("", Media::Proportional),
            };
            let name = format!("{compute_slices}g.{gb}gb{suffix}");
            Profile { index, id, name, compute_slices, slots, starts: starts.into(), most, mib, multiprocessors, media }
        };
        rows.iter().map(profile).collect()
    }

    pub fn has_mig(&self) -> bool {
        !self.list_profiles().is_empty()
    }

    pub fn needs_reset_for_mig_mode(&self) -> bool {
        self.compute_capability.0 == 8
    }
}

impl Gpu {
    pub fn profile(&self, id: u32) -> Option<Profile> {
        self.model()
            .list_profiles()
            .into_iter()
            .find(|profile| profile.id == id)
    }

    pub fn can_place(&self, requested: &Profile, start: u32) -> bool {
        self.instances.iter().all(|instance| {
            self.profile(instance.profile).is_some_and(|other| {
                (start + requested.slots <= instance.start || instance.start + other.slots <= start)
                    && !requested.media.conflicts_with(other.media)
            })
        })
    }
}
