//! Translates the extended resources of a pod that was written for a device plugin into claims.
//!
//! Admission only references the claims and describes them in an annotation. The leader creates
//! them, so that a rejected pod leaves no objects behind. Pods are edited as JSON, which preserves
//! fields of later API versions.

mod claims;
mod resource_parser;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use k8s_openapi::{api::core::v1::PodSpec, apimachinery::pkg::api::resource::Quantity};
use kerf_api::{
    extended_resources::{self, FAMILIES, ResourceKind},
    parse_quantity,
};
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::claims::ClaimBuilder;
use self::{
    claims::format_request_name,
    resource_parser::{DeviceCount, ResourceParser},
};
use crate::{
    cache::compute_pod_requests,
    json_edit::{extend_array, list_containers, list_containers_mut, remove_marker, set_marker},
    keys::TRANSLATED_KEY,
    translation_annotation::{
        DeviceKind, ExtendedResources, GpuFilter, TranslatedClaim, TranslationAnnotation,
        parse_mig_mode,
    },
};

/// Returns the `spec.resourceClaims` name for the claim at `index` in the annotation.
fn format_claim_reference(index: usize) -> String {
    format!("kerf-gpu-{index}")
}

/// Limits and requests of extended resources must be equal, so either field is used.
pub fn get_extended_resources(container: &Value) -> ExtendedResources {
    let entries = ["requests", "limits"]
        .into_iter()
        .filter_map(|field| container["resources"][field].as_object())
        .flatten();
    let kerf_entries =
        entries.filter(|(name, _)| extended_resources::classify_resource(name).is_some());
    kerf_entries
        .filter_map(|(name, amount)| Some((name.clone(), Quantity::deserialize(amount).ok()?)))
        .collect()
}

/// Rejects errors that removing the resources would hide, or that would leave the pod pending
/// forever.
fn validate_container(container: &Value) -> anyhow::Result<()> {
    let Value::Object(limits) = &container["resources"]["limits"] else {
        return Ok(());
    };
    for (name, limit) in limits {
        let has_known_prefix = ["nvidia.com/gpu", "volcano.sh/gpu", "volcano.sh/vgpu"]
            .iter()
            .any(|prefix| name.starts_with(prefix));
        let known = || {
            Vec::from_iter(
                FAMILIES
                    .iter()
                    .copied()
                    .flatten()
                    .map(|(known, _)| *known)
                    .filter(|known| known[..10] == name[..10]),
            )
        };
        ensure!(
            !has_known_prefix || extended_resources::classify_resource(name).is_some(),
            "there is no resource {name:?}; choose from {}",
            known().join(", ")
        );
        let request = container["resources"]["requests"]
            .get(name)
            .filter(|_| extended_resources::classify_resource(name).is_some());
        ensure!(
            request.is_none_or(|request| request == limit),
            "its request and its limit of {name} differ; give only the limit"
        );
    }
    Ok(())
}

fn remove_extended_resources(container: &mut Value) {
    for field in ["/resources/requests", "/resources/limits"] {
        let amounts = container.pointer_mut(field).and_then(Value::as_object_mut);
        amounts.into_iter().for_each(|amounts| {
            amounts.retain(|name, _| extended_resources::classify_resource(name).is_none())
        });
    }
}

/// `salt` makes the claim names unique to the pod. Returns admission warnings.
pub fn translate_pod(pod: &mut Value, salt: &str) -> anyhow::Result<Vec<String>> {
    revert_translation(pod);
    let container_resources = list_containers(pod).map(|container| {
        (
            container["name"].as_str().unwrap_or_default().to_owned(),
            get_extended_resources(container),
        )
    });
    let resources =
        BTreeMap::from_iter(container_resources.filter(|(_, resources)| !resources.is_empty()));
    let mut warnings = Vec::new();
    let annotations = BTreeMap::deserialize(&pod["metadata"]["annotations"]).unwrap_or_default();
    let filter = GpuFilter::from_annotations(&annotations, &mut warnings)?;
    let requests_mig = parse_mig_mode(&annotations)?;
    let mut annotation = TranslationAnnotation {
        counted: compute_quota_usage(pod)?,
        resources,
        claims: Vec::new(),
        filter,
        node: None,
    };

    let prefix = ["name", "generateName"]
        .iter()
        .find_map(|field| pod["metadata"][field].as_str())
        .unwrap_or("pod");
    let prefix = prefix[..prefix.floor_char_boundary(40)]
        .trim_end_matches(['-', '.'])
        .to_owned();
    let init_container_count = pod["spec"]["initContainers"].as_array().map_or(0, Vec::len);
    // Iterates in reverse start order, because an init container reuses the devices of later
    // containers.
    for (container_index, container) in Vec::from_iter(list_containers_mut(pod))
        .into_iter()
        .enumerate()
        .rev()
    {
        let name = container["name"].as_str().unwrap_or_default().to_owned();
        let Some(resources) = annotation.resources.get(&name) else {
            continue;
        };
        validate_container(container).with_context(|| format!("container {name:?}"))?;
        let device_counts = ResourceParser {
            requests_mig,
            warnings: &mut warnings,
        }
        .parse_resources(resources)
        .with_context(|| format!("container {name:?}"))?;
        let may_reuse =
            container_index < init_container_count && container["restartPolicy"] != "Always";
        for DeviceCount { kind, count } in device_counts {
            let mut claim_references = if may_reuse {
                reuse_devices(&annotation.claims, &kind, count)
            } else {
                Vec::new()
            };
            if claim_references.len() < count {
                let index = annotation.claims.len();
                let count = count - claim_references.len();
                annotation.claims.push(TranslatedClaim {
                    name: format!("{prefix}-gpu-{index}-{salt}"),
                    kind,
                    count,
                });
                claim_references.push(json!({"name": format_claim_reference(index)}));
            }
            extend_array(&mut container["resources"]["claims"], claim_references);
        }
        if container["env"]
            .as_array()
            .into_iter()
            .flatten()
            .any(|variable| variable["name"] == "CUDA_DISABLE_CONTROL")
        {
            warnings.push("CUDA_DISABLE_CONTROL has no effect: a share is always limited".into());
        }
        remove_extended_resources(container);
    }
    if annotation.claims.is_empty() && annotation.resources.is_empty() {
        return Ok(Vec::new());
    }
    let named = annotation.claims.iter().enumerate().map(
        |(index, claim)| json!({"name": format_claim_reference(index), "resourceClaimName": claim.name}),
    );
    extend_array(&mut pod["spec"]["resourceClaims"], named.collect());
    annotation.node = replace_node_name(&mut pod["spec"]);
    warnings.extend(annotation.node.iter().map(|_| {
        "nodeName has become a node affinity, because GPUs are allocated by the scheduler".into()
    }));
    set_marker(pod, TRANSLATED_KEY, json!(annotation).to_string().into());
    warnings.sort();
    warnings.dedup();
    Ok(warnings)
}

/// Returns references to up to `count` devices of `claims`, as the kubelet reuses devices for init
/// containers.
fn reuse_devices(claims: &[TranslatedClaim], kind: &DeviceKind, count: usize) -> Vec<Value> {
    // Shares of different claims can be on one GPU, so all must come from a single claim.
    let compatible = claims.iter().enumerate().filter(|(_, claim)| {
        claim.kind == *kind && (!kind.needs_distinct_gpus() || claim.count >= count)
    });
    let devices = compatible.flat_map(|(index, claim)| {
        (0..claim.count).map(move |number| json!({"name": format_claim_reference(index), "request": format_request_name(number)}))
    });
    devices.take(count).collect()
}

fn compute_quota_usage(pod: &Value) -> anyhow::Result<BTreeMap<String, u64>> {
    let normalize_container = |container: &Value| {
        let mut resources = get_extended_resources(container);
        let requested = resources.iter().filter(|(name, amount)| {
            extended_resources::classify_resource(name) != Some(ResourceKind::Priority)
                && parse_quantity(amount) != Some(0.0)
        });
        // Memory without a count implies one GPU, in the families whose count is not of whole GPUs.
        let families = Vec::from_iter(
            requested
                .filter_map(|(name, _)| extended_resources::find_family(name))
                .filter(|family| family.len() > 2),
        );
        families.iter().for_each(|family| {
            _ = resources
                .entry(family[0].0.into())
                .or_insert(Quantity("1".into()))
        });
        for (_, amount) in resources.iter_mut().filter(|(name, _)| {
            extended_resources::classify_resource(name) == Some(ResourceKind::Memory)
        }) {
            amount.0 =
                extended_resources::convert_to_mib(parse_quantity(amount).unwrap_or_default())
                    .to_string();
        }
        json!({"name": "", "restartPolicy": container["restartPolicy"], "resources": {"requests": resources}})
    };
    let [init_containers, others] = ["initContainers", "containers"].map(|field| {
        Vec::from_iter(
            pod["spec"][field]
                .as_array()
                .into_iter()
                .flatten()
                .map(normalize_container),
        )
    });
    let spec: PodSpec =
        serde_json::from_value(json!({"initContainers": init_containers, "containers": others}))?;
    let amounts = compute_pod_requests(&spec)
        .into_iter()
        .filter(|(name, _)| extended_resources::classify_resource(name).is_some());
    Ok(amounts
        .map(|(name, amount)| (name, amount as u64))
        .collect())
}

/// Replaces `nodeName` with a node affinity, because only the scheduler allocates claims and it
/// skips bound pods.
fn replace_node_name(spec: &mut Value) -> Option<String> {
    let node = spec
        .as_object_mut()?
        .remove("nodeName")?
        .as_str()
        .filter(|node| !node.is_empty())?
        .to_owned();
    let terms = &mut spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        ["nodeSelectorTerms"];
    if terms.as_array().is_none_or(Vec::is_empty) {
        *terms = json!([{}]);
    }
    for term in terms.as_array_mut()? {
        extend_array(
            &mut term["matchFields"],
            vec![json!({"key": "metadata.name", "operator": "In", "values": [node]})],
        );
    }
    extend_array(
        &mut spec["tolerations"],
        vec![json!({"operator": "Exists", "effect": "NoSchedule"})],
    );
    Some(node)
}

/// Restores the extended resources of a copy of a translated pod, and removes its references to the
/// original's claims.
pub fn revert_translation(pod: &mut Value) {
    let annotation = TranslationAnnotation::from_pod(pod).unwrap_or_default();
    remove_marker(pod, TRANSLATED_KEY);
    let kerf_entries = Vec::from_iter((0..annotation.claims.len()).map(format_claim_reference));
    let remove_references = |object: &mut Value, path: &str| {
        let entries = object.pointer_mut(path).and_then(Value::as_array_mut);
        entries.into_iter().for_each(|entries| {
            entries.retain(|entry| kerf_entries.iter().all(|name| entry["name"] != **name))
        });
    };
    remove_references(pod, "/spec/resourceClaims");
    for container in list_containers_mut(pod) {
        remove_references(container, "/resources/claims");
        for (name, amount) in container["name"]
            .as_str()
            .and_then(|name| annotation.resources.get(name))
            .into_iter()
            .flatten()
        {
            ["requests", "limits"]
                .iter()
                .for_each(|field| container["resources"][field][name] = json!(amount));
        }
    }
}

/// A pod's resources are immutable, so an update with the original resources must yield the spec of
/// `old`. Other updates are left to the API server's validation. No update may change the
/// annotation.
pub fn reapply_translation(pod: &mut Value, old: &Value) {
    let Some(annotation) = TranslationAnnotation::from_pod(old) else {
        return remove_marker(pod, TRANSLATED_KEY);
    };
    let mut is_reapplied = false;
    for (container, previous) in list_containers_mut(pod).zip(list_containers(old)) {
        if container["name"]
            .as_str()
            .and_then(|name| annotation.resources.get(name))
            == Some(&get_extended_resources(container))
        {
            remove_extended_resources(container);
            restore_added_entries(
                &mut container["resources"],
                &previous["resources"],
                "claims",
            );
            is_reapplied = true;
        }
    }
    let spec = &mut pod["spec"];
    let previous = &old["spec"];
    if is_reapplied {
        restore_added_entries(spec, previous, "resourceClaims");
    }
    if is_reapplied && annotation.node.is_some_and(|node| spec["nodeName"] == node) {
        spec["nodeName"] = previous["nodeName"].clone();
        spec["affinity"] = previous["affinity"].clone();
        restore_added_entries(spec, previous, "tolerations");
    }
    set_marker(
        pod,
        TRANSLATED_KEY,
        old["metadata"]["annotations"][TRANSLATED_KEY].clone(),
    );
}

/// Restores the entries of `list` in `old`, which applying a manifest drops when it replaces the
/// whole list.
fn restore_added_entries(new: &mut Value, old: &Value, list: &str) {
    let Some(previous) = old[list].as_array() else {
        return;
    };
    let others = new[list]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|entry| !previous.contains(entry));
    new[list] = previous.iter().chain(others).cloned().collect();
}
