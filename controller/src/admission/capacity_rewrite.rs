//! Rewrites capacity requests as selectors for a fixed share or a large enough partition, on
//! clusters without `DRAConsumableCapacity`. Operates on JSON, which preserves fields of later
//! Kubernetes versions.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use anyhow::{Context, bail};
use k8s_openapi::{api::resource::v1::DeviceClass, apimachinery::pkg::api::resource::Quantity};
use kerf_api::{
    Bytes, DriverName, Percent, ShareSize,
    resource_slice::{CORES, MEMORY},
};
use kerf_planner::{
    allocator::{list_expressions, selects_driver},
    json_edit::set_marker,
};
use regex::Regex;
use serde_json::{Value, from_value, json};

/// The label on a rewritten object, and the annotation that stores its original requests. Later
/// releases read both.
pub const REWRITTEN_KEY: &str = "kerf.dev/rewritten";

static TYPE_COMPARISON_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?:\.type|\[["']type["']\])\s*==\s*["'](gpu|mig)["']"#)
        .expect("the regular expression is valid")
});
/// The attributes in which a fixed share differs from its GPU.
static SHARE_SPECIFIC_ATTRIBUTES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\b(type|profile|allowMultipleAllocations)\b")
        .expect("the regular expression is valid")
});

/// Returns the JSON pointer to `devices` in a ResourceClaim or a ResourceClaimTemplate.
pub fn get_devices_path(object: &Value) -> &'static str {
    if object["spec"].get("spec").is_some() {
        "/spec/spec/devices"
    } else {
        "/spec/devices"
    }
}

struct CapacityRequest<'a> {
    /// `request` or `request/subrequest`, as a `config` entry references it.
    name: String,
    body: &'a mut Value,
}

/// Lists the requests and subrequests that request capacity, except those with admin access.
fn list_capacity_requests(devices: &mut Value) -> Vec<CapacityRequest<'_>> {
    let mut capacity_requests = Vec::new();
    for request in devices
        .get_mut("requests")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        let name = request["name"].as_str().unwrap_or_default().to_owned();
        for (field, body) in request.as_object_mut().into_iter().flatten() {
            match (&**field, body) {
                ("exactly", body) => capacity_requests.push(CapacityRequest {
                    name: name.clone(),
                    body,
                }),
                ("firstAvailable", Value::Array(subrequests)) => {
                    capacity_requests.extend(subrequests.iter_mut().map(|body| {
                        let name = format!("{name}/{}", body["name"].as_str().unwrap_or_default());
                        CapacityRequest { name, body }
                    }));
                }
                _ => {}
            }
        }
    }
    capacity_requests.retain(|CapacityRequest { body, .. }| {
        body["capacity"]["requests"]
            .as_object()
            .is_some_and(|requests| !requests.is_empty())
            && body["adminAccess"] != true
    });
    capacity_requests
}

/// Returns the device `type` that `class` selects, if there is exactly one.
pub fn find_device_type(class: &DeviceClass) -> Option<String> {
    let types = |selector: String| {
        Vec::from_iter(
            TYPE_COMPARISON_PATTERN
                .captures_iter(&selector)
                .map(|captures| captures[1].to_owned()),
        )
    };
    let mut types = BTreeSet::from_iter(list_expressions(&class.spec.selectors).flat_map(types));
    types.pop_first().filter(|_| types.is_empty())
}

pub fn rewrite_capacity_requests(
    object: &mut Value,
    classes: &BTreeMap<String, DeviceClass>,
    driver: &DriverName,
) -> anyhow::Result<()> {
    let Some(devices) = object.pointer_mut(get_devices_path(object)) else {
        return Ok(());
    };
    let original_requests = devices["requests"].clone();
    let mut configuration = Vec::new();
    for CapacityRequest { name, body } in list_capacity_requests(devices) {
        let class_name = body["deviceClassName"]
            .as_str()
            .unwrap_or_default()
            .to_owned();
        let class = classes.get(&class_name).with_context(|| {
            format!("request {name:?} asks for capacity of DeviceClass {class_name:?}, which does not exist; create the class first")
        })?;
        if selects_driver(class, driver)
            && rewrite_request(body, class, driver)
                .with_context(|| format!("request {name:?} of DeviceClass {class_name:?}"))?
        {
            configuration.extend(
                class
                    .spec
                    .config
                    .iter()
                    .flatten()
                    .map(|entry| json!({"requests": [name], "opaque": entry.opaque})),
            );
        }
    }
    if devices["requests"] != original_requests {
        prepend_configuration(devices, &configuration);
        set_marker(
            object,
            REWRITTEN_KEY,
            json!({"requests": original_requests, "config": configuration})
                .to_string()
                .into(),
        );
    }
    Ok(())
}

/// Claim specs are immutable, so an update with the original requests must yield the spec of `old`,
/// whichever release rewrote it. Other updates are left to the API server's validation.
pub fn reapply_rewrite(object: &mut Value, old: &Value) {
    let path = get_devices_path(object);
    let annotation = &old["metadata"]["annotations"][REWRITTEN_KEY];
    let Some(original) = annotation
        .as_str()
        .and_then(|annotation| serde_json::from_str::<Value>(annotation).ok())
    else {
        return;
    };
    if let Some((devices, old)) = object
        .pointer_mut(path)
        .zip(old.pointer(path))
        .filter(|(devices, _)| devices["requests"] == original["requests"])
    {
        devices["requests"] = old["requests"].clone();
        prepend_configuration(
            devices,
            original["config"].as_array().map_or(&[], |entries| entries),
        );
        set_marker(object, REWRITTEN_KEY, annotation.clone());
    }
}

/// A class's configuration precedes the claim's, which overrides it.
fn prepend_configuration(devices: &mut Value, entries: &[Value]) {
    let claim_entries = devices["config"].as_array().cloned().unwrap_or_default();
    if !claim_entries.starts_with(entries) {
        devices["config"] = [entries, &claim_entries].concat().into();
    }
}

/// Returns whether the request now references a different DeviceClass.
fn rewrite_request(
    body: &mut Value,
    class: &DeviceClass,
    driver: &DriverName,
) -> anyhow::Result<bool> {
    let capacity: BTreeMap<String, Quantity> = from_value(body["capacity"]["requests"].clone())?;
    let class_selectors = Vec::from_iter(list_expressions(&class.spec.selectors));
    let mut selectors = Vec::from_iter(list_expressions(&from_value(body["selectors"].clone())?));
    let is_share = match find_device_type(class).as_deref() {
        Some("mig") => false,
        Some("gpu") => true,
        _ => bail!(
            r#"this cluster drops capacity requests, and Kerf can rewrite them only if the class selects `type == "gpu"` or `type == "mig"`"#
        ),
    };
    if is_share {
        let Some(size) = compute_share_size(&capacity)? else {
            return Ok(false);
        };
        let is_built_in = class.metadata.name.as_deref() == Some(driver.as_str());
        selectors = class_selectors
            .iter()
            .filter(|_| !is_built_in)
            .chain(&selectors)
            .map(|selector| adapt_selector_to_shares(selector))
            .collect::<Result<_, _>>()?;
        selectors.push(format!(
            r#"device.attributes["{driver}"].profile == "{size}""#
        ));
        body["deviceClassName"] = driver.get_class_name("share").into();
    } else {
        let capacity_path = format!(r#"device.capacity["{driver}"]"#);
        let at_least = |(name, amount): (&String, &Quantity)| {
            format!(
                "{0} in {capacity_path} && {capacity_path}[{0}].compareTo(quantity({1})) >= 0",
                json!(name),
                json!(amount)
            )
        };
        selectors.extend(capacity.iter().map(at_least));
    }
    body["selectors"] = selectors
        .iter()
        .map(|expression| json!({"cel": {"expression": expression}}))
        .collect();
    body.as_object_mut().map(|body| body.remove("capacity"));
    Ok(is_share)
}

fn adapt_selector_to_shares(selector: &str) -> anyhow::Result<String> {
    let rest = TYPE_COMPARISON_PATTERN.replace_all(selector, "");
    if let Some(name) = SHARE_SPECIFIC_ATTRIBUTES.find(&rest) {
        bail!(
            "this cluster drops capacity requests, and a selector that reads `{}` cannot be applied to a fixed share",
            name.as_str()
        );
    }
    Ok(TYPE_COMPARISON_PATTERN
        .replace_all(selector, |captures: &regex::Captures| {
            captures[0].replace("gpu", "share")
        })
        .into())
}

/// Returns `None` for a whole GPU. `capacity` must already be validated.
fn compute_share_size(capacity: &BTreeMap<String, Quantity>) -> anyhow::Result<Option<ShareSize>> {
    let memory = capacity.get(MEMORY).map(Bytes::try_from).transpose()?;
    let cores = capacity
        .get(CORES)
        .map(Percent::try_from)
        .transpose()?
        .unwrap_or_default();
    let mib = memory.unwrap_or_default().0.div_ceil(1 << 20).try_into()?;
    Ok(Some(ShareSize {
        mib,
        cores: cores.0 as u8,
    })
    .filter(|size| size.mib > 0 || ![0, 100].contains(&size.cores)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_claim(class: &str, capacity: Value) -> Value {
        let request = json!({"name": "gpu", "exactly": {"deviceClassName": class, "capacity": {"requests": capacity}}});
        json!({"metadata": {}, "spec": {"devices": {"requests": [request]}}})
    }

    fn build_rewritten_claim(selector: &str, capacity: Value) -> anyhow::Result<Value> {
        let config = json!([{"opaque": {"driver": "net.example", "parameters": {}}}]);
        let class = from_value(
            json!({"metadata": {"name": "own"}, "spec": {"selectors": [{"cel": {"expression": selector}}], "config": config}}),
        )?;
        let mut object = build_claim("own", capacity);
        rewrite_capacity_requests(
            &mut object,
            &[("own".into(), class)].into(),
            &"gpu.kerf.dev".parse()?,
        )
        .map(|()| object)
    }

    const GPU: &str = "device.attributes['gpu.kerf.dev'].type == 'gpu' && device.attributes['gpu.kerf.dev'].index > 1";

    #[test]
    fn share_inherits_class_selectors_and_configuration() {
        let devices = &build_rewritten_claim(GPU, json!({"memory": "1G", "cores": "30"})).unwrap()
            ["spec"]["devices"];
        let selectors = [
            GPU.replace("== 'gpu'", "== 'share'"),
            r#"device.attributes["gpu.kerf.dev"].profile == "954Mi-30c""#.into(),
        ];
        let selectors = selectors.map(|expression| json!({"cel": {"expression": expression}}));
        assert_eq!(
            devices["requests"][0]["exactly"],
            json!({"deviceClassName": "share.kerf.dev", "selectors": selectors})
        );
        assert_eq!(devices["config"][0]["requests"], json!(["gpu"]));
    }

    #[test]
    fn other_drivers_and_whole_gpu_requests_are_unchanged() {
        for (selector, capacity) in [
            ("device.driver == 'net.example'", json!({"bandwidth": "1G"})),
            (GPU, json!({"cores": "0"})),
        ] {
            assert_eq!(
                build_rewritten_claim(selector, capacity.clone()).unwrap(),
                build_claim("own", capacity)
            );
        }
    }

    #[test]
    fn unsupported_class_is_rejected_by_name() {
        for (selector, capacity, expected_message) in [
            (
                "device.driver == 'gpu.kerf.dev'",
                json!({"memory": "1Gi"}),
                "only if the class selects",
            ),
            (
                &format!("{GPU} && device.attributes['gpu.kerf.dev'].profile == ''"),
                json!({"memory": "1Gi"}),
                "reads `profile`",
            ),
        ] {
            let error = format!(
                "{:#}",
                build_rewritten_claim(selector, capacity).unwrap_err()
            );
            assert!(
                error.contains(expected_message) && error.contains("DeviceClass \"own\""),
                "{error}"
            );
        }
    }

    #[test]
    fn capacity_name_is_escaped_in_selector() {
        let object = build_rewritten_claim(
            &GPU.replace("'gpu'", "'mig'"),
            json!({"a\"] || true || [\"": "1"}),
        )
        .unwrap();
        let expression = object["spec"]["devices"]["requests"][0]["exactly"]["selectors"][0]["cel"]
            ["expression"]
            .as_str()
            .unwrap();
        assert!(
            expression.starts_with(r#""a\"] || true || [\"" in "#),
            "{expression}"
        );
    }

    #[test]
    fn reapplied_manifest_yields_stored_spec() {
        let mut stored = build_rewritten_claim(GPU, json!({"memory": "1Gi"})).unwrap();
        stored["spec"]["devices"]["requests"][0]["exactly"]["selectors"] =
            json!(["as another release wrote them"]);
        let [mut same, mut other] =
            ["1Gi", "2Gi"].map(|memory| build_claim("own", json!({"memory": memory})));
        [&mut same, &mut other]
            .into_iter()
            .for_each(|update| reapply_rewrite(update, &stored));
        assert_eq!(
            (same, other),
            (stored, build_claim("own", json!({"memory": "2Gi"})))
        );
    }
}
