//! The webhook that rewrites capacity requests on clusters without `DRAConsumableCapacity`.

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    objects::{build_claim, build_gpu_request, build_share_request, build_workload},
    wait::wait_until,
};
use serde_json::{Value, json};

fn try_create_claim(cluster: &Cluster, name: &str, request: Value) -> Result<String, String> {
    cluster.try_run_shell(
        "kubectl create -f -",
        &build_claim(name, &[request]).to_string(),
    )
}

pub fn rewritten_manifests_can_be_reapplied(cluster: &Cluster) {
    cluster.run_shell(
        "mkdir -p /run/chart/templates; cp demo/examples/one-claim-two-pods.yaml /run/chart/templates
                echo '{apiVersion: v2, name: app, version: 1.0.0}' >/run/chart/Chart.yaml",
    );
    for script in [
        "kubectl apply -f demo/examples/over-the-limit.yaml",
        "kubectl apply --server-side -f demo/examples/shares.yaml",
        "kubectl apply --server-side --force-conflicts -f demo/examples/over-the-limit.yaml",
        "helm upgrade --install app /run/chart",
    ] {
        (0..3).for_each(|_| drop(cluster.run_shell(script)));
    }
    assert_contains(&cluster.probe_pod("small-share"), "3000 MiB, 30%");
    assert_contains(&cluster.probe_pod("first"), "share: 4096 MiB");
    // The webhook skips requests from the controller, so this simulates a claim created before Kerf's installation.
    let apply_preexisting = "sed s/team-share/older/ demo/examples/one-claim-two-pods.yaml | sed /^---/q | kubectl apply -f -";
    cluster.run_shell(&format!(
        "{apply_preexisting} --as system:serviceaccount:kerf-system:kerf-controller --as-group system:masters"
    ));
    assert_eq!(
        cluster.get_json("resourceclaim older")["metadata"]["labels"],
        Value::Null
    );
    cluster.run_shell(&format!(
        "{apply_preexisting} && {apply_preexisting} --server-side --force-conflicts"
    ));

    let apply_resized =
        "sed s/3000Mi/4000Mi/ demo/examples/shares.yaml | kubectl apply --server-side -f -";
    assert_contains(
        &cluster.try_run_shell(apply_resized, "").unwrap_err(),
        "immutable",
    );
}

pub fn webhook_fails_closed_only_for_capacity_requests(cluster: &Cluster) {
    assert_contains(
        &try_create_claim(cluster, "too-many-cores", build_share_request("1Gi", 101)).unwrap_err(),
        "from 0 to 100",
    );
    cluster.create_objects(&build_workload("huge", build_share_request("500Gi", 0)));
    cluster.wait_for_event("the largest has 81079Mi");
    let selector = json!({"cel": {"expression": "device.driver == 'nic.example'"}});
    cluster.create_objects(&[json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "nic"}, "spec": {"selectors": [selector]}})]);
    try_create_claim(
        cluster,
        "nic",
        json!({"deviceClassName": "nic", "capacity": {"requests": {"bandwidth": "1G"}}}),
    )
    .unwrap();
    assert_eq!(
        cluster.get_json("resourceclaim nic")["metadata"]["labels"],
        Value::Null
    );

    let get_ca_bundle = || {
        cluster.get_json("mutatingwebhookconfiguration kerf-controller")["webhooks"][0]["clientConfig"]["caBundle"]
            .clone()
    };
    let original_bundle = get_ca_bundle();
    cluster.run_shell("kubectl -n kerf-system delete secret kerf-controller");
    wait_until(get_ca_bundle, |actual| *actual != original_bundle);
    wait_until(
        || try_create_claim(cluster, "renewed", build_share_request("1Gi", 0)),
        Result::is_ok,
    )
    .unwrap();

    cluster
        .run_shell("kubectl -n kerf-system delete deployment kerf-controller --cascade=foreground");
    assert_contains(
        &try_create_claim(cluster, "share", build_share_request("1Gi", 0)).unwrap_err(),
        "failed calling webhook",
    );
    try_create_claim(cluster, "whole", build_gpu_request()).unwrap();
}
