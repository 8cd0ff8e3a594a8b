//! A GPU's MIG profiles, placements and instances.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, SliceMask};

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Mig {
    pub enabled: bool,
    /// Whether the mode changes only at a reset of the GPU, as on Ampere.
    pub needs_reset: bool,
    /// Whether a hypervisor owns the mode and the instances, as in a vGPU guest.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_read_only: bool,
    pub profiles: Arc<[Profile]>,
    pub instances: Vec<Instance>,
}

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    /// NVML's profile ID, whose meaning differs between GPU models.
    pub id: u32,
    /// Such as `1g.10gb`.
    pub name: String,
    pub memory: Bytes,
    pub multiprocessors: u32,
    /// Engine counts by capacity name.
    pub engines: std::collections::BTreeMap<String, u32>,
    /// The number of consecutive memory slices that an instance occupies, beginning at one of `starts`.
    #[serde(rename = "slots")]
    pub memory_slice_count: u32,
    pub starts: Vec<u32>,
    /// The maximum number of instances of this profile on one GPU.
    #[serde(rename = "most")]
    pub max_instances: u32,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct Placement {
    pub profile: u32,
    pub start: u32,
}

#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Instance {
    pub placement: Placement,
    /// Absent while the GPU instance has no compute instance, so that CUDA cannot use it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
}

impl Profile {
    /// A profile with several placements but only one instance has the media engines.
    fn has_media(&self) -> bool {
        self.max_instances == 1 && self.starts.len() > 1
    }

    fn has_all_media(&self) -> bool {
        self.name.ends_with("+me.all")
    }

    fn has_no_media(&self) -> bool {
        self.name.ends_with("-me")
    }

    /// According to nvml.h, a `+me.all` instance excludes every profile except the `-me` ones.
    fn get_slice_mask(&self, start: u32) -> SliceMask {
        let memory_slices = (start
            ..start
                .saturating_add(self.memory_slice_count)
                .min(SliceMask::MAX_MEMORY_SLICES))
            .fold(0, |bits, slice| bits | 1 << slice);
        let media = u32::from(self.has_media()) << SliceMask::MEDIA
            | u32::from(self.has_all_media()) << SliceMask::ALL_MEDIA
            | 1 << SliceMask::SOME_MEDIA;
        SliceMask(memory_slices | if self.has_no_media() { 0 } else { media })
    }

    /// A request by size takes the first profile in this order that is large enough.
    /// Among profiles of one size, the plain one is first and those that exclude others are last.
    pub fn get_sort_key(&self) -> (u32, Bytes, u32, u8) {
        let variant = match () {
            () if self.has_all_media() => 4,
            () if self.has_no_media() => 2,
            () if self.has_media() => 3,
            () => u8::from(self.name.contains('+')),
        };
        (
            self.memory_slice_count,
            self.memory,
            self.multiprocessors,
            variant,
        )
    }
}

impl Mig {
    pub fn find_profile(&self, placement: Placement) -> Option<&Profile> {
        self.profiles.iter().find(|profile| {
            profile.id == placement.profile && profile.starts.contains(&placement.start)
        })
    }

    /// A `placement` that the GPU does not support overlaps every other.
    pub fn get_slice_mask(&self, placement: Placement) -> SliceMask {
        self.find_profile(placement)
            .map_or(SliceMask(u32::MAX), |profile| {
                profile.get_slice_mask(placement.start)
            })
    }

    pub fn get_combined_slice_mask(
        &self,
        placements: impl IntoIterator<Item = Placement>,
    ) -> SliceMask {
        placements
            .into_iter()
            .map(|placement| self.get_slice_mask(placement))
            .fold(SliceMask(0), SliceMask::union)
    }

    pub fn find_instance(&self, placement: Placement) -> Option<&Instance> {
        self.instances
            .iter()
            .find(|instance| instance.placement == placement)
    }

    pub fn list_placements(&self) -> impl Iterator<Item = Placement> {
        let list_profile_placements = |profile: &Profile| {
            Vec::from_iter(profile.starts.iter().map(|&start| Placement {
                profile: profile.id,
                start,
            }))
        };
        self.profiles.iter().flat_map(list_profile_placements)
    }

    /// Scores the placements that `used` leaves free. Large profiles weigh most, because they are excluded first.
    pub fn score_free_placements(&self, used: SliceMask) -> u32 {
        let count_free = |profile: &Profile| {
            profile
                .starts
                .iter()
                .filter(|start| !profile.get_slice_mask(**start).overlaps(used))
                .count()
        };
        self.profiles
            .iter()
            .map(|profile| count_free(profile) as u32 * profile.memory_slice_count.pow(2))
            .sum()
    }

    /// The free placement of `profile` that leaves the highest score.
    pub fn find_best_placement(&self, profile: &Profile, used: SliceMask) -> Option<Placement> {
        let free = profile
            .starts
            .iter()
            .copied()
            .filter(|start| !profile.get_slice_mask(*start).overlaps(used));
        let start = free.max_by_key(|start| {
            (
                self.score_free_placements(used.union(profile.get_slice_mask(*start))),
                *start,
            )
        })?;
        Some(Placement {
            profile: profile.id,
            start,
        })
    }

    /// Every placement, so that a first fit finds the smallest profile, where it fragments the GPU least.
    pub fn list_placements_in_publish_order(&self) -> Vec<Placement> {
        let mut profiles = Vec::from_iter(self.profiles.iter());
        profiles.sort_by_key(|profile| profile.get_sort_key());
        let mut order = Vec::new();
        for profile in profiles {
            // Without its name and its count, the profile is limited by memory slices alone.
            let unlimited = Profile {
                max_instances: 0,
                name: String::new(),
                ..profile.clone()
            };
            let mut used = SliceMask(0);
            while let Some(best) = self.find_best_placement(&unlimited, used) {
                used = used.union(unlimited.get_slice_mask(best.start));
                order.push(best);
            }
        }
        let overlapping = Vec::from_iter(
            self.list_placements()
                .filter(|placement| !order.contains(placement)),
        );
        [order, overlapping].concat()
    }

    /// Finds a placement for each of `profiles` that overlaps neither `used` nor the others.
    pub fn find_layout(&self, profiles: &[&Profile], used: SliceMask) -> Option<Vec<Placement>> {
        let Some((profile, rest)) = profiles.split_first() else {
            return Some(Vec::new());
        };
        profile
            .starts
            .iter()
            .filter(|start| !profile.get_slice_mask(**start).overlaps(used))
            .find_map(|&start| {
                let others = self.find_layout(rest, used.union(profile.get_slice_mask(start)))?;
                Some(
                    [
                        vec![Placement {
                            profile: profile.id,
                            start,
                        }],
                        others,
                    ]
                    .concat(),
                )
            })
    }
}
