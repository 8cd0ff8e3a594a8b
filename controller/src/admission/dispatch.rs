//! Dispatches an admission request to the mutation or validation for its path. Performs no I/O.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use k8s_openapi::api::{
    core::v1::PodTemplateSpec,
    resource::v1::{DeviceClaim, DeviceClass},
};
use kerf_api::{DriverName, is_object_name};
use kerf_planner::{
    allocator::list_subrequests,
    json_edit::extend_array,
    keys::QUOTA_GATE,
    quota::validate_quota_keys,
    translate::{reapply_translation, revert_translation, translate_pod},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    capacity_rewrite::{get_devices_path, reapply_rewrite, rewrite_capacity_requests},
    claim_validation::{validate_claim, validate_class},
    gpu_direct::{self, MissingFeatures},
    visible_devices::{override_visible_devices, reapply_visible_devices_override},
    webhook_path::WebhookPath,
};

/// The maximum number of subrequests in one claim.
const MAX_CLASSES: usize = 256;

pub struct AdmissionContext<'a> {
    pub path: WebhookPath,
    /// The old object, set only for an update.
    pub old: Option<&'a Value>,
    pub uid: &'a str,
    pub driver: &'a DriverName,
    pub has_consumable_capacity: bool,
    pub has_visible_devices_bypass: bool,
    pub missing_gpu_direct: &'a MissingFeatures,
}

impl AdmissionContext<'_> {
    pub fn list_required_classes(&self, object: &Value) -> anyhow::Result<BTreeSet<String>> {
        if self.path != WebhookPath::CheckClaims
            && (self.path != WebhookPath::Claims
                || self.has_consumable_capacity
                || self.old.is_some())
        {
            return Ok(BTreeSet::new());
        }
        let requests = parse_device_claim(object)?.requests.unwrap_or_default();
        let names = requests
            .iter()
            .flat_map(list_subrequests)
            .map(|subrequest| subrequest.device_class_name);
        Ok(names
            .take(MAX_CLASSES)
            .filter(|name| is_object_name(name))
            .collect())
    }

    /// Mutates or validates `object`. Returns admission warnings.
    pub fn apply(
        &self,
        object: &mut Value,
        classes: &BTreeMap<String, DeviceClass>,
    ) -> anyhow::Result<Vec<String>> {
        use WebhookPath::*;
        let mut warnings = Vec::new();
        if self.path.mutates_pods() {
            self.old
                .into_iter()
                .chain([&*object])
                .try_for_each(validate_pod_schema)?;
        }
        match (self.path, self.old) {
            (Claims, Some(old)) => {
                parse_device_claim(object).map(|_| reapply_rewrite(object, old))?
            }
            (Claims, None) if self.has_consumable_capacity => {}
            (Claims, None) => {
                warnings = validate_claim(&parse_device_claim(object)?, classes, self.driver)?;
                rewrite_capacity_requests(object, classes, self.driver)?;
            }
            (TranslatedPods, Some(old)) => reapply_translation(object, old),
            (TranslatedPods, None) => revert_translation(object),
            (Translate(_), None) => {
                let salt =
                    String::from_iter(self.uid.chars().filter(char::is_ascii_hexdigit).take(12));
                warnings = translate_pod(object, &salt)?;
            }
            (VisibleDevices(_) | VisibleDevicesUpdate, Some(old)) => {
                reapply_visible_devices_override(object, old)
            }
            (VisibleDevices(_) | VisibleDevicesUpdate, None) => {
                warnings = override_visible_devices(object, self.has_visible_devices_bypass)
            }
            (GateClaims | GateUntranslated, None) => {
                let gates = &mut object["spec"]["schedulingGates"];
                if gates
                    .as_array()
                    .into_iter()
                    .flatten()
                    .all(|gate| gate["name"] != QUOTA_GATE)
                {
                    extend_array(gates, vec![json!({"name": QUOTA_GATE})]);
                }
            }
            (CheckPodDevices, _) => {
                warnings = gpu_direct::list_warnings(object, self.missing_gpu_direct)
            }
            (CheckWorkloadDevices, _) => {
                warnings =
                    gpu_direct::list_warnings(get_pod_template(object), self.missing_gpu_direct)
            }
            (CheckQuotas, _) => validate_quota_keys(&Deserialize::deserialize(&*object)?)?,
            (CheckClaims, _) if object["kind"] == "DeviceClass" => {
                validate_class(&DeviceClass::deserialize(&*object)?, self.driver)?
            }
            (CheckClaims, _) => {
                warnings = validate_claim(&parse_device_claim(object)?, classes, self.driver)?
            }
            (CheckWorkloads(_), old)
                if old.map(get_pod_template) == Some(get_pod_template(object)) => {}
            (CheckWorkloads(_), _) => {
                validate_pod_schema(get_pod_template(object))?;
                warnings = translate_pod(&mut get_pod_template(object).clone(), "")?
            }
            _ => anyhow::bail!(
                "there is no webhook {:?} for this operation",
                self.path.as_str()
            ),
        }
        Ok(warnings)
    }
}

/// The JSON edits assume that `pod` has the schema of a pod.
fn validate_pod_schema(pod: &Value) -> anyhow::Result<()> {
    PodTemplateSpec::deserialize(pod)
        .map(drop)
        .context("it is not a pod")
}

fn parse_device_claim(claim: &Value) -> anyhow::Result<DeviceClaim> {
    let devices = claim
        .pointer(get_devices_path(claim))
        .map(DeviceClaim::deserialize);
    Ok(devices
        .transpose()
        .context("it is not a claim")?
        .unwrap_or_default())
}

fn get_pod_template(workload: &Value) -> &Value {
    &workload["spec"].get("jobTemplate").unwrap_or(workload)["spec"]["template"]
}
