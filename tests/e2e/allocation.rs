//! The devices and limits that containers get for each form of ResourceClaim.

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    objects::{
        build_claim, build_gpu_request, build_pod, build_share_request, build_workload, select_gpu,
    },
};
use serde_json::json;

#[test]
fn excess_pod_stays_pending_without_feature_gates() {
    let cluster = Cluster::start("--gpus t4:2 --gates none");
    assert_ne!(
        cluster.start_workload("a", build_gpu_request()),
        cluster.start_workload("b", build_gpu_request())
    );
    cluster.create_objects(&build_workload("c", build_gpu_request()));
    cluster.wait_for_event("cannot allocate all claims");
    cluster.run_shell("kubectl delete pod a");
    assert_contains(&cluster.probe_pod("c"), "whole GPU");
}

#[test]
fn scheduler_1_34_allocates_every_gpu_without_crashing() {
    let cluster = Cluster::start("--gpus l4:5");
    let scheduler_pid = cluster.run_shell("cat /run/node/kube-scheduler.pid");
    assert_contains(
        &cluster.start_workload("a", build_share_request("16Gi", 0)),
        &cluster.get_gpu_uuid(0),
    );
    assert_contains(
        &cluster.start_workload("b", build_share_request("16Gi", 0)),
        &cluster.get_gpu_uuid(1),
    );
    let output =
        cluster.start_workload("c", json!({"deviceClassName": "gpu.kerf.dev", "count": 3}));
    assert_eq!(output.matches("whole GPU").count(), 3, "{output}");
    assert_eq!(
        cluster.run_shell("cat /run/node/kube-scheduler.pid"),
        scheduler_pid
    );
}

pub fn limits_match_allocation_and_sum_per_gpu(cluster: &Cluster) {
    assert_contains(
        &cluster.start_workload("rounded", build_share_request("1G", 5)),
        "CUDA_DEVICE_MEMORY_LIMIT_0=954m",
    );
    cluster.create_objects(&[
        build_claim(
            "two",
            &[
                select_gpu(1, build_share_request("1Gi", 10)),
                select_gpu(1, build_share_request("2Gi", 20)),
            ],
        ),
        build_pod("two", &["two"]),
    ]);
    assert_contains(&cluster.probe_pod("two"), "share: 3072 MiB, 30% of cores");
}

#[test]
fn multiple_claims_have_independent_limits() {
    let cluster = Cluster::start("--gpus h100:4");
    let requests = [
        ("a", build_share_request("1Gi", 10)),
        ("b", build_gpu_request()),
        ("c", build_share_request("3Gi", 30)),
    ];
    let claims: Vec<_> = (1..)
        .zip(requests)
        .map(|(gpu, (name, request))| build_claim(name, &[select_gpu(gpu, request)]))
        .collect();
    cluster.create_objects(&claims);
    cluster.create_objects(&[build_pod("all", &["a", "b", "c"])]);
    let output = cluster.probe_pod("all");
    let limits: Vec<_> = output
        .lines()
        .filter_map(|line| line.strip_prefix("  "))
        .collect();
    assert_eq!(
        limits,
        [
            "share: 1024 MiB, 10% of cores",
            "whole GPU: no limits",
            "share: 3072 MiB, 30% of cores"
        ]
    );
    assert!(!output.contains(&cluster.get_gpu_uuid(0)), "{output}");
}

#[test]
fn admin_access_includes_allocated_gpus_and_blocks_no_claim() {
    for gates in ["all", "none"] {
        let cluster = Cluster::start(&format!("--gpus t4:2 --gates {gates}"));
        cluster.start_workload("before", build_gpu_request());
        cluster
            .run_shell("kubectl label namespace default resource.kubernetes.io/admin-access=true");
        cluster.run_shell("kubectl apply -f demo/examples/admin-access.yaml");
        assert_contains(&cluster.probe_pod("monitor"), "GPU 1");
        assert_contains(
            &cluster.start_workload("after", build_gpu_request()),
            &cluster.get_gpu_uuid(1),
        );
    }
}

#[test]
fn nvidia_visible_devices_adds_no_gpu() {
    let cluster = Cluster::start("--gpus h100:3");
    let [claim, mut all_devices_pod] =
        build_workload("all-devices", select_gpu(1, build_gpu_request()));
    all_devices_pod["spec"]["containers"][0]["env"] =
        json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]);
    let mut claimless_pod = build_pod("unclaimed", &[]);
    claimless_pod["spec"]["containers"][0]["command"] = json!(["sleep", "inf"]);
    cluster.create_objects(&[claim, all_devices_pod, claimless_pod]);

    cluster.probe_pod("all-devices");
    assert_eq!(
        cluster.run_shell(
            "kubectl exec all-devices -- nvidia-smi --query-gpu=uuid --format=csv,noheader"
        ),
        cluster.get_gpu_uuid(1)
    );
    assert_eq!(
        cluster.run_shell("kubectl exec all-devices -- sh -c 'echo $NVIDIA_VISIBLE_DEVICES'"),
        "void"
    );
    assert_contains(
        &cluster.run_shell(
            "kubectl exec all-devices -- sh -c 'mknod /dev/x c 195 0; cat /dev/x 2>&1; :'",
        ),
        "not permitted",
    );
    assert!(
        !cluster
            .wait_for_output("kubectl exec unclaimed -- ls /dev", "null")
            .contains("nvidia")
    );

    cluster.run_shell("demo/lib/node overlay /etc; mkdir -p /etc/nvidia-container-runtime; : >/etc/nvidia-container-runtime/config.toml");
    cluster.crash_driver();
    cluster.wait_for_event("accept-nvidia-visible-devices-envvar-when-unprivileged = false");
}

pub fn restricted_pod_can_use_gpu(cluster: &Cluster) {
    let [claim, mut pod] = build_workload("restricted", build_share_request("4Gi", 0));
    pod["spec"]["containers"][0]["securityContext"] = json!({
        "runAsUser": 1234, "readOnlyRootFilesystem": true, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
    });
    cluster.create_objects(&[claim, pod]);
    assert_contains(&cluster.probe_pod("restricted"), "share: 4096 MiB");
    assert_contains(
        &cluster.run_shell("kubectl exec restricted -- gpu-probe allocate 1Gi"),
        "allocated 1Gi",
    );
}

pub fn prepare_rejects_placeholder_selected_by_unfiltered_class(cluster: &Cluster) {
    cluster.create_objects(&[json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "any"}, "spec": {}})]);
    assert_contains(
        &cluster.start_workload("untainted", json!({"deviceClassName": "any"})),
        "whole GPU",
    );
    cluster.create_objects(&build_workload(
        "tolerant",
        json!({"deviceClassName": "any", "tolerations": [{"operator": "Exists"}]}),
    ));
    cluster.wait_for_event("a placeholder with no GPU behind it");
}

#[test]
fn pod_burst_starts_during_concurrent_deletions() {
    let cluster = Cluster::start("--gpus h100:2");
    let objects: Vec<_> = (0..100)
        .flat_map(|index| build_workload(&format!("job-{index}"), build_share_request("1Gi", 1)))
        .collect();
    cluster.create_objects(&objects);
    cluster.run_shell("kubectl delete pod job-{9..99..10}");
    cluster.wait_for_output(
        "kubectl get pods --field-selector status.phase=Running -o name | wc -l",
        "90",
    );
    assert_eq!(cluster.run_shell("ls /run/cdi | wc -l"), "90");
    assert_eq!(
        cluster.run_shell(
            "kubectl get events --field-selector reason=FailedPrepareDynamicResources -o name"
        ),
        ""
    );
}
