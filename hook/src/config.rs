//! What the driver tells the hook about one claim.
//!
//! During an upgrade or a rollback, the spec and the hook can be of different releases. Unknown
//! fields are therefore ignored, and a new field needs a default.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};

pub const PROGRAM_NAME: &str = "kerf-cdi-hook";
/// An empty directory that must exist beside the program.
pub const IMAGE_MOUNT_POINT: &str = "rootfs";

/// Paths are the container's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Config {
    /// Tells apart the calls for the claims of one container.
    pub claim_uid: String,
    pub driver_version: String,
    /// Whether every GPU of the claim can run CUDA forward compatibility libraries.
    pub supports_forward_compatibility: bool,
    /// Where the spec mounts the driver's libraries.
    pub library_directory: PathBuf,
    /// For each name that programs ask the loader for, the file in `library_directory`.
    pub libraries: BTreeMap<String, String>,
    /// Targets by path. A relative path is below the directory of the image's own libraries.
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// Contents by path. Unlike a mount, a file in the image's layer gives way to a volume of the pod.
    pub files: BTreeMap<PathBuf, String>,
    /// The library to preload, if the claim has a share.
    pub limiter: Option<PathBuf>,
    pub has_selinux: bool,
    /// False for admin access.
    pub hides_other_gpus: bool,
    /// For the name of each DRM node of the node's GPUs, the name of its link in `/dev/dri/by-path`.
    pub drm_links: BTreeMap<String, String>,
}

impl Config {
    /// Returns the configuration in `argument`, restricted by those of all the container's claims.
    pub(crate) fn parse_and_merge(argument: &str, all_arguments: &[&str]) -> anyhow::Result<Self> {
        let parse =
            |json| serde_json::from_str::<Self>(json).context("the hook's argument is invalid");
        let mut merged = parse(argument)?;
        for other in all_arguments.iter().filter(|other| **other != argument) {
            let other = parse(other)?;
            merged.supports_forward_compatibility &= other.supports_forward_compatibility;
            merged.hides_other_gpus |= other.hides_other_gpus;
            merged.has_selinux |= other.has_selinux;
            merged.limiter = merged.limiter.or(other.limiter);
        }
        Ok(merged)
    }
}

#[cfg(test)]
mod tests {
    use kerf_fixtures::stored_formats;
    use serde_json::json;

    use super::*;

    #[test]
    fn the_argument_of_each_release_round_trips() {
        stored_formats::assert_round_trips::<Config>("hook-config.json");
    }

    #[test]
    fn the_strictest_claim_decides() {
        let admin = Config {
            supports_forward_compatibility: true,
            ..Config::default()
        };
        let share = Config {
            limiter: Some("/limiter".into()),
            hides_other_gpus: true,
            ..Config::default()
        };
        let arguments = [json!(admin).to_string(), json!(share).to_string()];
        let merged =
            Config::parse_and_merge(&arguments[0], &[&arguments[0], &arguments[1]]).unwrap();
        assert_eq!(merged, share);
    }
}
