//! The GpuNode resource: the controller writes its spec, and the driver its status.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Rules;
use crate::{
    Gpu, GpuDevice, GpuDirect, GpuIndex, GpuUuid,
    features::Features,
    health::{AdminRequests, Health, RepairSpec},
};

/// The GPUs of the Node of the same name. Only spec.requests is for administrators to change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "kerf.dev",
    version = "v1alpha1",
    kind = "GpuNode",
    status = "GpuNodeStatus",
    category = "kerf",
    derive = "PartialEq"
)]
#[kube(
    doc = "The GPUs of the Node of the same name. Only spec.requests is for administrators to change."
)]
#[kube(printcolumn = r#"{"name": "GPUs", "type": "integer", "jsonPath": ".status.summary.gpus"}"#)]
#[kube(printcolumn = r#"{"name": "MIG", "type": "integer", "jsonPath": ".status.summary.mig"}"#)]
#[kube(
    printcolumn = r#"{"name": "Out-of-service", "type": "integer", "jsonPath": ".status.summary.out"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Warnings", "type": "integer", "jsonPath": ".status.summary.warnings"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Obstacles", "type": "integer", "jsonPath": ".status.summary.obstacles"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
pub struct GpuNodeSpec {
    /// Written by the controller, by GPU index. A GPU without a plan is published in its current mode.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, Plan>")]
    pub plans: BTreeMap<GpuIndex, Plan>,
    /// Written by the controller, by GPU index: health rules and repair state.
    #[serde(rename = "care", default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, RepairSpec>", extend("maxProperties" = 64))]
    pub repairs: BTreeMap<GpuIndex, RepairSpec>,
    /// Written by administrators, by GPU index.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, AdminRequests>", extend("maxProperties" = 64, "x-kubernetes-validations" = [{
        "rule": "self.all(index, index.matches('^(0|[1-9][0-9]{0,3})$'))",
        "message": "name each GPU by its index alone, as in \"3\"",
    }]))]
    pub requests: BTreeMap<GpuIndex, AdminRequests>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Plan {
    /// The GPU to which the plan applies.
    pub uuid: GpuUuid,
    pub mig: bool,
    #[schemars(
        with = "Vec<String>",
        inner(pattern(r"^(whole|share(-\d{1,9})(-\d{1,3})(-\d{1,9})|mig(-\d{1,9}){2})$"))
    )]
    #[serde(rename = "offers")]
    pub devices: Vec<GpuDevice>,
    /// The policies' rules at the time when the GPU was last idle.
    #[serde(default)]
    pub rules: Rules,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GpuNodeStatus {
    /// The node's ResourceSlices publish no device that this generation of the spec omits.
    pub observed_generation: i64,
    pub features: Features,
    #[schemars(with = "BTreeMap<String, GpuStatus>")]
    pub gpus: BTreeMap<GpuIndex, GpuStatus>,
    /// Includes the GPUs that NVML cannot describe.
    #[serde(default)]
    #[schemars(with = "BTreeMap<String, Health>")]
    pub health: BTreeMap<GpuIndex, Health>,
    /// NVIDIA's container runtime is installed, and would give any pod the GPUs that it names.
    #[serde(
        rename = "hasOpenRuntime",
        default,
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub has_visible_devices_bypass: bool,
    /// The GPUDirect features whose devices this node gives to containers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpu_direct: Vec<GpuDirect>,
    pub summary: BTreeMap<String, u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GpuStatus {
    /// Lists only the MIG instances that Kerf did not create.
    #[serde(flatten)]
    pub gpu: Gpu,
    /// Why the GPU's MIG mode cannot be changed as planned.
    #[serde(rename = "obstacle", skip_serializing_if = "Option::is_none")]
    pub reconfiguration_error: Option<String>,
}

impl GpuNodeSpec {
    /// A GPU does not inherit the repair state of the GPU that it replaces.
    pub fn get_repair_spec(&self, index: GpuIndex, health: &Health) -> RepairSpec {
        let RepairSpec {
            uuid,
            rules,
            repair,
        } = self.repairs.get(&index).cloned().unwrap_or_default();
        let is_same_gpu = uuid.is_none() || health.uuid.is_none() || uuid == health.uuid;
        RepairSpec {
            uuid: health.uuid.clone().or(uuid),
            rules,
            repair: repair.filter(|_| is_same_gpu),
        }
    }

    pub fn get_plan(&self, index: GpuIndex, gpu: &Gpu, features: Features) -> Plan {
        let planned = self.plans.get(&index).filter(|plan| plan.uuid == gpu.uuid);
        planned.cloned().unwrap_or_else(|| {
            Plan::build_default(gpu, gpu.is_in_mig_mode(), Rules::default(), features)
        })
    }
}

impl Plan {
    /// The devices that `gpu` publishes in the mode `mig` until the controller selects others.
    pub fn build_default(gpu: &Gpu, mig: bool, rules: Rules, features: Features) -> Self {
        let devices = match gpu.mig.as_ref().filter(|_| mig) {
            None => vec![GpuDevice::Whole],
            Some(mig) => {
                let used = mig.get_combined_slice_mask(
                    mig.instances.iter().map(|instance| instance.placement),
                );
                let is_published = |placement: &_| match mig.find_instance(*placement) {
                    Some(instance) => instance.uuid.is_some(),
                    None => {
                        features.partitionable_devices
                            && !mig.get_slice_mask(*placement).overlaps(used)
                    }
                };
                mig.list_placements()
                    .filter(is_published)
                    .map(GpuDevice::Partition)
                    .collect()
            }
        };
        Self {
            uuid: gpu.uuid.clone(),
            mig,
            devices,
            rules,
        }
    }
}
