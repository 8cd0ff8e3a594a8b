//! Fuzz tests: no admission request or stored object may make a webhook or the planner panic.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use k8s_openapi::api::{
    core::v1::{Node, Pod, ResourceQuota},
    resource::v1::{DeviceClass, ResourceClaim},
};
use kerf_api::crd::{GpuNode, GpuPolicy};
use kerf_fixtures::{fuzz, stored_formats};
use kerf_planner::{
    cache::{CachedResource, ClaimSummary, ClusterCache, NamespacedName},
    clock::SystemClock,
    cycle::{Planner, PlannerSettings},
    keys::TRANSLATED_KEY,
    translation_annotation::TranslationAnnotation,
};
use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::{Value, from_value, json};

use super::{
    capacity_rewrite::REWRITTEN_KEY, dispatch::AdmissionContext, webhook_path::WebhookPath,
};
use crate::allocation_index::{AllocatedClaim, PublishedDevices};

fn build_classes() -> BTreeMap<String, DeviceClass> {
    let class = |kind| {
        let name = format!("{kind}.kerf.dev");
        let expression = format!("device.attributes['gpu.kerf.dev'].type == '{kind}'");
        (name.clone(), from_value(json!({"metadata": {"name": name}, "spec": {"selectors": [{"cel": {"expression": expression}}]}})).unwrap())
    };
    ["gpu", "mig", "share"].map(class).into()
}

fn apply_webhook(
    path: &str,
    object: &mut Value,
    old: Option<&Value>,
) -> anyhow::Result<Vec<String>> {
    let driver = &"gpu.kerf.dev".parse()?;
    let context = AdmissionContext {
        path: WebhookPath::parse(path).unwrap(),
        old,
        uid: "0a1b",
        driver,
        has_consumable_capacity: false,
        has_visible_devices_bypass: true,
        missing_gpu_direct: &Default::default(),
    };
    context
        .list_required_classes(object)
        .and_then(|_| context.apply(object, &build_classes()))
}

fn build_pod() -> Value {
    let limits =
        json!({"nvidia.com/gpu": "2", "nvidia.com/gpumem": "3k", "nvidia.com/gpucores": "30"});
    let env = json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]);
    let main = json!({"name": "main", "env": env, "resources": {"limits": limits, "requests": {"cpu": "1"}}});
    let init = json!({"name": "init", "resources": {"limits": {"nvidia.com/mig-1g.10gb": "1"}}});
    let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "a", "operator": "NotIn", "values": ["1"]}]}]});
    json!({
        "metadata": {"name": "job", "annotations": {"nvidia.com/use-gputype": "H100,T4", "nvidia.com/numa-bind": "true"}},
        "spec": {
            "nodeName": "node-0", "containers": [main], "initContainers": [init], "schedulingGates": [{"name": "a"}],
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
        },
    })
}

fn build_claim() -> Value {
    let share = json!({"deviceClassName": "gpu.kerf.dev", "count": 1, "capacity": {"requests": {"memory": "3000Mi", "cores": "30"}}});
    let partition = json!({"name": "p", "deviceClassName": "mig.kerf.dev", "count": 2, "capacity": {"requests": {"memory": "8Gi"}}});
    let parameters = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": {"strategy": "TimeSlicing"}});
    json!({"metadata": {"name": "job"}, "spec": {"devices": {
        "requests": [{"name": "a", "exactly": share}, {"name": "b", "firstAvailable": [partition]}],
        "constraints": [{"matchAttribute": "gpu.kerf.dev/architecture"}],
        "config": [{"opaque": {"driver": "gpu.kerf.dev", "parameters": parameters}}],
    }}})
}

fn build_quota() -> Value {
    json!({"metadata": {"name": "q"}, "spec": {"hard": {"kerf.dev/memory": "80Gi", "limits.nvidia.com/gpumem": "9k"}, "scopes": ["NotTerminating"]}})
}

#[test]
fn fuzzed_admission_requests_do_not_panic() {
    let inputs = [
        (
            build_pod(),
            vec!["translate/forced", "door/forced", "gate/claims"],
            vec!["marked", "door/again"],
        ),
        (
            build_claim(),
            vec!["claims", "check/claims"],
            vec!["claims"],
        ),
        (
            json!({"metadata": {}, "spec": {"template": build_pod()}}),
            vec!["check/workloads/forced"],
            vec!["check/workloads/forced"],
        ),
        (build_quota(), vec!["check/quotas"], vec!["check/quotas"]),
    ];
    fuzz::cases(|random| {
        let (valid, create_paths, update_paths) = fuzz::pick(random, &inputs);
        let mut stored = valid.clone();
        apply_webhook(create_paths[0], &mut stored, None).unwrap();
        // Deserializes as the webhook server does.
        let mut fuzz_object = |valid| {
            DynamicObject::deserialize(fuzz::json(random, valid)).map(|object| json!(object))
        };
        let (Ok(new), Ok(old)) = (fuzz_object(&valid), fuzz_object(&stored)) else {
            return;
        };
        for (path, old) in create_paths
            .iter()
            .map(|path| (path, None))
            .chain(update_paths.iter().map(|path| (path, Some(&old))))
        {
            let _ = apply_webhook(path, &mut new.clone(), old);
            let _ = apply_webhook(path, &mut old.unwrap_or(&stored).clone(), None);
        }
    });
}

#[test]
fn fuzzed_allocations_do_not_panic() {
    let published = PublishedDevices::from_node(
        &from_value(stored_formats::read_samples("gpu-node.json").remove(0)).unwrap(),
    );
    let result = json!({"request": "a", "driver": "gpu.kerf.dev", "pool": "node-0", "device": "gpu-0-share-1024-30-0"});
    let mut valid = build_claim();
    valid["status"] = json!({"allocation": {"devices": {"results": [result]}}});
    let driver = "gpu.kerf.dev".parse().unwrap();
    let holder = AllocatedClaim::from_claim(&from_value(valid.clone()).unwrap()).unwrap();
    fuzz::cases(|random| {
        let Ok(claim) = ResourceClaim::deserialize(fuzz::json(random, &valid)) else {
            return;
        };
        let summary = ClaimSummary::from_claim(NamespacedName::default(), claim.clone());
        let Some(claim) = AllocatedClaim::from_claim(&claim) else {
            return;
        };
        assert_eq!(summary.node(), Some(claim.node()));
        let _ = claim.check_published(&published, &driver);
        let has_no_conflict =
            |claim: &AllocatedClaim, other| claim.check_no_conflict(other, &driver).is_ok();
        assert!(
            has_no_conflict(&claim, &claim),
            "a claim never collides with itself"
        );
        let _ = has_no_conflict(&claim, &holder);
    });
}

#[test]
fn planning_fuzzed_objects_does_not_panic() {
    fn add<K: CachedResource>(cache: &mut ClusterCache, object: &Value) {
        cache.extend(K::deserialize(object).ok());
    }
    let unschedulable = json!({"conditions": [{"type": "PodScheduled", "status": "False"}]});
    let pending_pod = json!({"metadata": {"name": "w"}, "spec": {"resourceClaims": [{"name": "c", "resourceClaimName": "job"}]}, "status": unschedulable});
    let node = json!({"metadata": {"name": "node-0", "labels": {"pool": "inference"}}, "status": {"allocatable": {"pods": "9"}}});
    let [gpu_node, policy, annotation] =
        ["gpu-node.json", "gpu-policy.json", "translated-note.json"]
            .map(|name| stored_formats::read_samples(name).remove(0));
    let valid = [
        gpu_node,
        policy,
        node,
        build_quota(),
        build_claim(),
        pending_pod,
        annotation,
    ];
    fuzz::cases(|random| {
        let mut objects = valid.clone();
        let mut cache = ClusterCache::default();
        let index = random.usize(..valid.len());
        objects[index] = fuzz::json(random, &valid[index]);
        let [
            gpu_node,
            policy,
            node,
            quota,
            claim,
            pending_pod,
            annotation,
        ] = &objects;
        cache.extend(build_classes().into_values());
        add::<GpuNode>(&mut cache, gpu_node);
        add::<GpuPolicy>(&mut cache, policy);
        add::<Node>(&mut cache, node);
        add::<ResourceQuota>(&mut cache, quota);
        add::<ResourceClaim>(&mut cache, claim);
        add::<Pod>(&mut cache, pending_pod);
        add::<Pod>(
            &mut cache,
            &json!({"metadata": {"labels": {TRANSLATED_KEY: "true"}, "annotations": {TRANSLATED_KEY: annotation.to_string()}}}),
        );
        Planner::new(
            "gpu.kerf.dev".parse().unwrap(),
            PlannerSettings::default(),
            Arc::new(SystemClock),
        )
        .run_cycle(&mut cache, Instant::now());
    });
}

#[test]
fn stored_objects_of_each_release_round_trip() {
    stored_formats::assert_round_trips::<GpuNode>("gpu-node.json");
    stored_formats::assert_round_trips::<GpuPolicy>("gpu-policy.json");
    stored_formats::assert_round_trips::<TranslationAnnotation>("translated-note.json");
    for old in stored_formats::read_samples("rewritten-claim.json") {
        let annotation: Value = serde_json::from_str(
            old["metadata"]["annotations"][REWRITTEN_KEY]
                .as_str()
                .unwrap(),
        )
        .unwrap();
        let mut update = old.clone();
        update["spec"]["devices"]["requests"] = annotation["requests"].clone();
        apply_webhook("claims", &mut update, Some(&old)).unwrap();
        assert_eq!(update, old);
    }
}
