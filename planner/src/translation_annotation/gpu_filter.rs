//! Parses HAMi's and Volcano's pod annotations, which restrict the eligible GPUs.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use kerf_api::DriverName;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// These limits keep a selector within the API server's limits on length and cost.
const MAX_ENTRIES: usize = 64;
const MAX_ENTRY_BYTES: usize = 64;

const MODE_KEYS: [&str; 2] = ["nvidia.com/vgpu-mode", "volcano.sh/vgpu-mode"];
const NUMA_BIND_KEY: &str = "nvidia.com/numa-bind";
const IGNORED_KEYS: [&str; 5] = [
    "hami.io/node-scheduler-policy",
    "hami.io/gpu-scheduler-policy",
    "hami.io/device-scoring-weights",
    "hami.io/numa-alignment",
    "volcano.sh/vgpu-podgroup-policy",
];
const PROFILE_PREFERENCE_KEY: &str = "nvidia.com/mig-profile-preference";
const HAMI_PREFIX: &str = "nvidia.com/";
const VOLCANO_PREFIX: &str = "volcano.sh/vgpu-";

type Annotations = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuFilter {
    /// Lowercase substrings of product names.
    #[serde(skip_serializing_if = "AllowDenyList::is_unrestricted")]
    types: AllowDenyList,
    #[serde(skip_serializing_if = "AllowDenyList::is_unrestricted")]
    uuids: AllowDenyList,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_numa_bound: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct AllowDenyList {
    only: Vec<String>,
    never: Vec<String>,
}

impl AllowDenyList {
    fn from_annotations(
        annotations: &Annotations,
        prefix: &str,
        attribute: &str,
        normalize: fn(&str) -> String,
    ) -> anyhow::Result<Self> {
        let [only_key, never_key] =
            ["use", "nouse"].map(|verb| format!("{prefix}{verb}-{attribute}"));
        let list = |key: &String| {
            let entries = annotations
                .get(key)
                .into_iter()
                .flat_map(|list| list.split(','))
                .map(str::trim);
            let entries = Vec::from_iter(
                entries
                    .filter(|entry| !entry.is_empty())
                    .take(MAX_ENTRIES + 1)
                    .map(normalize),
            );
            let is_valid = |entry: &String| {
                entry.len() <= MAX_ENTRY_BYTES && !entry.contains(char::is_control)
            };
            ensure!(
                entries.len() <= MAX_ENTRIES && entries.iter().all(is_valid),
                "{key} takes up to {MAX_ENTRIES} names with commas between them, each on one line and of up to {MAX_ENTRY_BYTES} bytes"
            );
            Ok(entries)
        };
        let only = list(&only_key)?;
        let never = list(&never_key)?;
        ensure!(
            only.is_empty() || only.iter().any(|entry| !never.contains(entry)),
            "{never_key} rules out all that {only_key} allows"
        );
        Ok(Self { only, never })
    }

    /// Returns a list that allows only what both `self` and `other` allow.
    fn intersect(mut self, other: Self) -> anyhow::Result<Self> {
        let is_restricted = !self.only.is_empty() || !other.only.is_empty();
        if self.only.is_empty() {
            self.only = other.only;
        } else if !other.only.is_empty() {
            self.only.retain(|entry| other.only.contains(entry));
        }
        for entry in other.never {
            if !self.never.contains(&entry) {
                self.never.push(entry);
            }
        }
        ensure!(
            self.never.len() <= MAX_ENTRIES,
            "HAMi's and Volcano's nouse-gpuuuid annotations take up to {MAX_ENTRIES} names together"
        );
        ensure!(
            !is_restricted || self.only.iter().any(|entry| !self.never.contains(entry)),
            "HAMi's and Volcano's gpuuuid annotations together allow no GPU; keep one set of them"
        );
        Ok(self)
    }

    fn is_unrestricted(&self) -> bool {
        self.only.is_empty() && self.never.is_empty()
    }

    /// `build_predicate` receives a list as JSON, which is a valid CEL literal.
    fn build_selectors(
        &self,
        build_predicate: impl Fn(String) -> String,
    ) -> impl Iterator<Item = String> {
        let lists = [("", &self.only), ("!", &self.never)]
            .into_iter()
            .filter(|(_, list)| !list.is_empty());
        lists.map(move |(not, list)| format!("{not}({})", build_predicate(json!(list).to_string())))
    }
}

impl GpuFilter {
    pub fn from_annotations(
        annotations: &Annotations,
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<Self> {
        let ignored = IGNORED_KEYS
            .iter()
            .filter(|key| annotations.contains_key(**key));
        warnings.extend(ignored.map(|key| {
            format!(
                "{key} has no effect: the pod's scheduler picks the node, and shares are packed"
            )
        }));
        if annotations.contains_key(PROFILE_PREFERENCE_KEY) {
            warnings.push(format!(
                "{PROFILE_PREFERENCE_KEY} has no effect: the smallest profile that fits is chosen"
            ));
        }
        let is_numa_bound = match annotations
            .get(NUMA_BIND_KEY)
            .map(|value| value.trim().to_lowercase())
            .as_deref()
        {
            Some("true" | "t" | "1") => true,
            None | Some("false" | "f" | "0" | "") => false,
            Some(_) => bail!(r#"{NUMA_BIND_KEY} must be "true" or "false""#),
        };
        let types = AllowDenyList::from_annotations(
            annotations,
            HAMI_PREFIX,
            "gputype",
            str::to_ascii_lowercase,
        )?;
        let hami_uuids =
            AllowDenyList::from_annotations(annotations, HAMI_PREFIX, "gpuuuid", str::to_owned)?;
        let volcano_uuids =
            AllowDenyList::from_annotations(annotations, VOLCANO_PREFIX, "gpuuuid", str::to_owned)?;
        let uuids = hami_uuids.intersect(volcano_uuids)?;
        Ok(Self {
            types,
            uuids,
            is_numa_bound,
        })
    }

    pub fn build_selectors(&self, driver: &DriverName) -> Vec<String> {
        let attributes = format!(r#"device.attributes["{driver}"]"#);
        let types = self.types.build_selectors(|list| {
            format!("{list}.exists(part, {attributes}.productName.lowerAscii().contains(part))")
        });
        types
            .chain(
                self.uuids
                    .build_selectors(|list| format!("{attributes}.parentUUID in {list}")),
            )
            .collect()
    }
}

pub fn parse_mig_mode(annotations: &Annotations) -> anyhow::Result<bool> {
    let Some((key, modes)) = MODE_KEYS
        .iter()
        .find_map(|key| annotations.get_key_value(*key))
    else {
        return Ok(false);
    };
    let has_mode = |mode| modes.split(',').any(|entry| entry.trim() == mode);
    match () {
        () if has_mode("hami-core") || modes.trim().is_empty() => Ok(false),
        () if has_mode("mig") => Ok(true),
        () if has_mode("mps") => bail!(
            "{key} is mps, which is not supported; remove it, and the share is enforced by Kerf's limiter"
        ),
        () => bail!("{key} must be hami-core or mig"),
    }
}
