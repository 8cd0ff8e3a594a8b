//! ResourceQuotas on extended resources, which Kubernetes cannot enforce once translation has removed them.

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    objects::{build_gpu_request, build_pod_with_limits, build_share_request, build_workload},
    wait::wait_until,
};
use serde_json::{Value, json};

fn set_quota(cluster: &Cluster, hard: Value) {
    let quota = json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": hard}});
    cluster
        .try_run_shell("kubectl apply -f -", &quota.to_string())
        .unwrap();
}

#[track_caller]
fn wait_for_pod_counts(cluster: &Cluster, running_count: usize, over_quota_count: usize) {
    let list_over_quota_pods = "kubectl get events --field-selector reason=OverGpuQuota -o 'jsonpath={.items[*].involvedObject.name}'";
    let count_pods = || {
        let over_quota_pods = cluster.run_shell(list_over_quota_pods);
        let pending = cluster.run_shell(
            "kubectl get pods --field-selector spec.nodeName= -o 'jsonpath={.items[*].metadata.name}'",
        );
        (
            cluster.list_pod_devices().len(),
            pending
                .split_whitespace()
                .filter(|pod| over_quota_pods.split(' ').any(|name| name == *pod))
                .count(),
        )
    };
    wait_until(count_pods, |actual| {
        *actual == (running_count, over_quota_count)
    });
}

fn check_quota_enforcement(gates: &str) {
    let cluster = Cluster::start(&format!("--gpus h100:4 --gates {gates}"));
    set_quota(
        &cluster,
        json!({"requests.nvidia.com/gpu": "3", "limits.nvidia.com/gpumem": "12000"}),
    );
    cluster.wait_for_output("kubectl get quota q", "requests.nvidia.com/gpu: 0/3");
    let build_share_pod = |index, mib| {
        build_pod_with_limits(
            &format!("p{index}"),
            json!({"nvidia.com/gpu": 1, "nvidia.com/gpumem": mib}),
        )
    };
    cluster.create_objects(&Vec::from_iter(
        (0..8).map(|index| build_share_pod(index, 3000)),
    ));
    wait_for_pod_counts(&cluster, 3, 5);
    set_quota(
        &cluster,
        json!({"requests.nvidia.com/gpu": "8", "limits.nvidia.com/gpumem": "12000"}),
    );
    wait_for_pod_counts(&cluster, 4, 4);
    cluster.wait_for_output("kubectl get quota q", "limits.nvidia.com/gpumem: 12k/12k");
    cluster.run_shell("kubectl delete pod p0 p1 p2 p3 p4 p5");
    wait_for_pod_counts(&cluster, 2, 0);

    // Kubernetes would admit an untranslated pod, because its quota usage omits the two translated pods.
    set_quota(
        &cluster,
        json!({"requests.nvidia.com/gpu": "3", "limits.nvidia.com/gpumem": "1280000"}),
    );
    cluster.run_shell("kubectl label namespace default kerf.dev/translate=off");
    let untranslated = build_pod_with_limits("untranslated", json!({"nvidia.com/gpu": 2}));
    wait_until(
        || cluster.dry_run(&untranslated),
        |stored| {
            stored.as_ref().is_ok_and(|stored| {
                stored.contains("kerf.dev/quota") && !stored.contains("kerf-gpu")
            })
        },
    )
    .unwrap();
    cluster.create_objects(&[untranslated]);
    cluster.wait_for_pod_event(
        "untranslated",
        "requests.nvidia.com/gpu to 3, of which 2 is in use",
    );
    cluster.run_shell(
        "kubectl delete pod untranslated; kubectl label namespace default kerf.dev/translate-",
    );
    assert_contains(
        &cluster
            .try_run_shell("kubectl create quota typo --hard=kerf.dev/memroy=1Gi", "")
            .unwrap_err(),
        "would limit nothing",
    );

    // The two running pods count towards a quota on all claims, and a whole GPU counts with its full memory.
    set_quota(
        &cluster,
        json!({"kerf.dev/memory": "20Gi", "kerf.dev/cores": "50"}),
    );
    wait_until(
        || cluster.dry_run(&build_share_pod(9, 3000)).unwrap(),
        |stored| stored.contains("kerf.dev/quota") && stored.contains("kerf-gpu"),
    );
    let shares = (0..3)
        .flat_map(|index| build_workload(&format!("n{index}"), build_share_request("4Gi", 20)));
    cluster.create_objects(&Vec::from_iter(
        shares
            .chain(build_workload("whole", build_gpu_request()))
            .chain([build_share_pod(9, 16_000)]),
    ));
    wait_for_pod_counts(&cluster, 4, 3);
    cluster.wait_for_pod_event("whole", "could take");
    let remove_gate = r#"kubectl patch pod whole --type=json -p '[{"op": "remove", "path": "/spec/schedulingGates"}]'"#;
    assert_contains(
        &cluster.try_run_shell(remove_gate, "").unwrap_err(),
        "Kerf lifts the gate",
    );
    cluster.run_shell("kubectl delete quota q");
    wait_for_pod_counts(&cluster, 7, 0);
}

#[test]
fn quotas_are_enforced_with_all_feature_gates() {
    check_quota_enforcement("all");
}

#[test]
fn quotas_are_enforced_without_feature_gates() {
    check_quota_enforcement("none");
}
