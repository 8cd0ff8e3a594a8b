//! DeviceTaintRules. Their API may be disabled or in any of three versions, so they are polled, not
//! watched.

use k8s_openapi::api::resource::v1::DeviceTaint;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use serde::Deserialize;

/// The spec of a DeviceTaintRule, which is the same in every API version.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaintRule {
    pub device_selector: Option<TaintSelector>,
    pub taint: DeviceTaint,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct TaintSelector {
    pub driver: Option<String>,
    pub pool: Option<String>,
    pub device: Option<String>,
}

impl TaintRule {
    /// The API versions to try, in order of preference.
    pub fn list_api_resources() -> [ApiResource; 3] {
        ["v1", "v1beta2", "v1alpha3"].map(|version| {
            ApiResource::from_gvk(&GroupVersionKind::gvk(
                "resource.k8s.io",
                version,
                "DeviceTaintRule",
            ))
        })
    }

    /// Returns `None` if the spec of `object` cannot be parsed.
    pub fn from_object(object: &DynamicObject) -> Option<Self> {
        Self::deserialize(&object.data["spec"]).ok()
    }
}
