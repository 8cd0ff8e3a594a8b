//! The GpuPolicy resource, with which administrators configure GPUs.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, Gpu, GpuIndex, Percent, health::HealthRules};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "kerf.dev",
    version = "v1alpha1",
    kind = "GpuPolicy",
    category = "kerf"
)]
#[kube(
    doc = "Rules for some GPUs. Where policies set the same rule, the last by name wins. A GPU applies changes when it is idle."
)]
#[kube(printcolumn = r#"{"name": "Modes", "type": "string", "jsonPath": ".spec.modes"}"#)]
#[kube(printcolumn = r#"{"name": "Layout", "type": "string", "jsonPath": ".spec.migLayout"}"#)]
#[kube(printcolumn = r#"{"name": "Excluded", "type": "boolean", "jsonPath": ".spec.excluded"}"#)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.migLayout) || !has(self.modes) || 'MIG' in self.modes",
    "message": "a migLayout needs MIG among the modes",
}]))]
pub struct GpuPolicySpec {
    /// Without a selector, the policy applies to every GPU.
    #[serde(default)]
    pub selector: GpuSelector,
    #[serde(flatten)]
    pub rules: Rules,
    /// Unlike the other rules, these apply at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<HealthRules>,
}

/// A GPU must match every field that is given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuSelector {
    /// The GPU's node has all of these labels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_labels: Option<BTreeMap<String, String>>,
    /// One of these, such as A100, is a word or words of its product name, in any case.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1), inner(length(min = 1)))]
    pub models: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1), inner(pattern("^GPU-[-0-9a-f]{36}$")))]
    pub uuids: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1), inner(range(max = 1023)))]
    pub indices: Option<Vec<u32>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Mode {
    Compute,
    #[serde(rename = "MIG")]
    Mig,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rules {
    /// Compute is for whole GPUs and shares. By default, both.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 2))]
    pub modes: Option<Vec<Mode>>,
    /// A fixed list of profiles to publish, such as [3g.40gb, 2g.20gb, 1g.10gb].
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(
        length(min = 1, max = 8),
        inner(pattern(r"^\d+g\.\d+gb([-+][a-z.]+)*$"))
    )]
    pub mig_layout: Option<Vec<String>>,
    /// Lets Kerf reset an idle GPU to change its mode, which Ampere needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_reset: Option<bool>,
    /// Publishes no device of the GPU, and never changes its mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub excluded: Option<bool>,
    /// Memory that is not available to shares, such as 2Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", pattern(r"^(0|\d{1,9}(\.\d{1,3})?[MG]i?)$"))]
    pub reserved_memory: Option<Quantity>,
    /// The maximum number of concurrent shares. By default there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 10_000))]
    pub max_sharers: Option<u32>,
    /// Shares may add up to this percentage of the memory. Above 100, one share can exhaust another's memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 100, max = 1000))]
    pub memory_oversubscription: Option<u32>,
    /// The shares' cores may add up to this percentage.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 100, max = 1000))]
    pub cores_oversubscription: Option<u32>,
}

impl GpuSelector {
    /// `gpu` is `None` if NVML cannot describe it. Only `labels` and `index` can then match.
    pub fn selects(
        &self,
        labels: &BTreeMap<String, String>,
        index: GpuIndex,
        gpu: Option<&Gpu>,
    ) -> bool {
        // Whole words are compared, so that A10 does not match A100.
        let normalize_words =
            |text: &str| format!(" {} ", text.trim().to_lowercase().replace(['-', '_'], " "));
        let is_model = |model: &String| {
            gpu.is_some_and(|gpu| {
                normalize_words(&gpu.product_name).contains(&normalize_words(model))
            })
        };
        let has_uuid = |uuid: &String| gpu.is_some_and(|gpu| uuid == gpu.uuid.as_str());
        self.node_labels
            .iter()
            .flatten()
            .all(|(name, value)| labels.get(name) == Some(value))
            && self.models.iter().all(|models| models.iter().any(is_model))
            && self.uuids.iter().all(|uuids| uuids.iter().any(has_uuid))
            && self
                .indices
                .iter()
                .all(|indices| indices.contains(&index.0))
    }
}

impl Rules {
    pub fn overridden_by(self, other: &Self) -> Self {
        let other = other.clone();
        Self {
            modes: other.modes.or(self.modes),
            mig_layout: other.mig_layout.or(self.mig_layout),
            allow_reset: other.allow_reset.or(self.allow_reset),
            excluded: other.excluded.or(self.excluded),
            reserved_memory: other.reserved_memory.or(self.reserved_memory),
            max_sharers: other.max_sharers.or(self.max_sharers),
            memory_oversubscription: other
                .memory_oversubscription
                .or(self.memory_oversubscription),
            cores_oversubscription: other.cores_oversubscription.or(self.cores_oversubscription),
        }
    }

    pub fn allows(&self, mode: Mode) -> bool {
        self.excluded != Some(true)
            && self
                .modes
                .as_ref()
                .is_none_or(|modes| modes.contains(&mode))
            && (mode == Mode::Mig || self.mig_layout.is_none())
    }

    /// The maximum sum of the memory of the GPU's shares.
    pub fn get_shareable_memory(&self, gpu: &Gpu) -> Bytes {
        let reserved = self
            .reserved_memory
            .iter()
            .flat_map(Bytes::try_from)
            .next()
            .unwrap_or_default();
        let usable = Bytes(gpu.memory.0.saturating_sub(reserved.0)).to_mib();
        Bytes::from_mib(usable * u64::from(self.memory_oversubscription.unwrap_or(100)) / 100)
    }

    pub fn get_shareable_cores(&self) -> Percent {
        self.cores_oversubscription
            .map_or(Percent::ALL, |percent| Percent(percent.into()))
    }
}
