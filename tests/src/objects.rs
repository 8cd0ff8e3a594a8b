//! Builders of minimal Kubernetes objects.

use serde_json::{Value, json};

pub const DRIVER: &str = "gpu.kerf.dev";
pub const MIG_CLASS: &str = "mig.kerf.dev";
pub const IMAGE: &str = "kerf.local/workload:dev";
pub const NODE: &str = "node-0";

/// Builds the `exactly` field of a request for a whole GPU.
pub fn build_gpu_request() -> Value {
    json!({"deviceClassName": DRIVER})
}

pub fn build_share_request(memory: &str, cores: u32) -> Value {
    json!({"deviceClassName": DRIVER, "capacity": {"requests": {"memory": memory, "cores": cores.to_string()}}})
}

pub fn build_mig_request(profile: &str) -> Value {
    add_selector(
        json!({"deviceClassName": MIG_CLASS}),
        &format!("device.attributes['{DRIVER}'].profile == '{profile}'"),
    )
}

pub fn build_mig_request_by_memory(memory: &str) -> Value {
    json!({"deviceClassName": MIG_CLASS, "capacity": {"requests": {"memory": memory}}})
}

pub fn add_selector(mut request: Value, expression: &str) -> Value {
    let selectors = request["selectors"].as_array().cloned().unwrap_or_default();
    request["selectors"] = selectors
        .into_iter()
        .chain([json!({"cel": {"expression": expression}})])
        .collect();
    request
}

/// Restricts `request` to the GPU with `index`.
pub fn select_gpu(index: u32, request: Value) -> Value {
    add_selector(
        request,
        &format!("device.attributes['{DRIVER}'].index == {index}"),
    )
}

pub fn build_policy(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "kerf.dev/v1alpha1", "kind": "GpuPolicy", "metadata": {"name": name}, "spec": spec})
}

pub fn build_claim(name: &str, requests: &[Value]) -> Value {
    let build_named_request =
        |(index, body)| json!({"name": format!("request-{index}"), "exactly": body});
    let requests: Vec<_> = requests
        .iter()
        .enumerate()
        .map(build_named_request)
        .collect();
    json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim",
        "metadata": {"name": name}, "spec": {"devices": {"requests": requests}},
    })
}

/// Builds a pod with one container that uses all `claims`, prints its GPUs, and keeps running.
pub fn build_pod(name: &str, claims: &[&str]) -> Value {
    let pod_claims: Vec<_> = claims
        .iter()
        .map(|claim| json!({"name": claim, "resourceClaimName": claim}))
        .collect();
    let container_claims: Vec<_> = claims.iter().map(|claim| json!({"name": claim})).collect();
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
        "spec": {"resourceClaims": pod_claims, "containers": [{
            "name": "main", "image": IMAGE, "command": ["gpu-probe", "--hold"],
            "resources": {"claims": container_claims},
        }]},
    })
}

/// Builds a claim and its pod, both called `name`.
pub fn build_workload(name: &str, request: Value) -> [Value; 2] {
    [build_claim(name, &[request]), build_pod(name, &[name])]
}

/// Builds a container that requests extended resources through `limits`, and keeps running.
pub fn build_container_with_limits(name: &str, limits: Value) -> Value {
    json!({"name": name, "image": IMAGE, "command": ["gpu-probe", "--hold"], "resources": {"limits": limits}})
}

pub fn build_pod_with_limits(name: &str, limits: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {"containers": [build_container_with_limits("main", limits)]}})
}

pub fn build_claim_template(name: &str, request: Value) -> Value {
    json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate",
        "metadata": {"name": name}, "spec": {"spec": build_claim(name, &[request])["spec"]},
    })
}

/// Builds a Deployment whose pods allocate GPU memory. `source` is `resourceClaimName` or
/// `resourceClaimTemplateName`.
pub fn build_deployment(name: &str, replicas: u32, source: &str) -> Value {
    let mut spec = build_pod(name, &["gpu"])["spec"].take();
    let labels = json!({"app": name});
    spec["resourceClaims"] = json!([{"name": "gpu", source: name}]);
    spec["containers"][0]["command"] = json!(["gpu-probe", "allocate", "1Gi", "--hold"]);
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name},
        "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
    })
}

/// Builds a claim status that allocates `device`, without validation. With `memory`, it allocates a share.
pub fn build_allocation_status(device: &str, memory: Option<&str>) -> Value {
    let mut result =
        json!({"request": "request-0", "driver": DRIVER, "pool": NODE, "device": device});
    if let Some(memory) = memory {
        result["shareID"] = json!("00000000-0000-4000-8000-000000000000");
        result["consumedCapacity"] = json!({"memory": memory, "cores": "0"});
    }
    json!({"allocation": {"devices": {"results": [result]}}})
}
