//! `kubectl kerf`, as an operator and as a tenant.

use std::collections::BTreeSet;

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    objects::{
        add_selector, build_claim, build_gpu_request, build_mig_request, build_pod,
        build_pod_with_limits, build_share_request, build_workload, select_gpu,
    },
};
use serde_json::{Value, json};

fn build_placement_request(start_slice: u32) -> Value {
    add_selector(
        select_gpu(0, build_mig_request("1g.10gb")),
        &format!("device.attributes['gpu.kerf.dev'].placement == {start_slice}"),
    )
}

#[track_caller]
fn wait_for_cause(cluster: &Cluster, options: &str, cause: &str) -> String {
    cluster.wait_for_output(
        &format!("kubectl kerf explain {options}"),
        &format!("Cause:      {cause}\n"),
    )
}

fn check_pending_reasons(gates: &str) {
    let cluster = Cluster::start(&format!("--gpus h100:2,t4:1 --gates {gates}"));
    cluster.create_objects(
        &[
            build_workload("left", build_placement_request(1)),
            build_workload("right", build_placement_request(5)),
            build_workload("holder", select_gpu(1, build_share_request("60Gi", 30))),
        ]
        .concat(),
    );
    assert_contains(
        &cluster.run_shell("kubectl kerf cordon node-0 gpu-2"),
        "node-0/gpu-2: cordoned",
    );
    cluster.wait_for_pods_on_devices(&[
        "gpu-0-mig-1g10gb-19-1",
        "gpu-0-mig-1g10gb-19-5",
        if gates == "all" {
            "gpu-1"
        } else {
            "gpu-1-share-61440-30-0"
        },
    ]);
    let gpus = cluster.run_shell("kubectl kerf gpus");
    for expected in [
        "[.a...b..] 1g.10gb 1g.10gb",
        "[#######...] 60.0/79.2Gi",
        "[###.......] 30%",
        "Cordoned",
    ] {
        assert_contains(&gpus, expected);
    }
    assert!(!gpus.contains('\u{1b}'));
    assert_eq!(
        cluster.run_shell(
            "kubectl kerf gpus -o json | jq -r '.items[1].claims[0]'; kubectl kerf gpus -l no=such"
        ),
        "default/holder"
    );
    assert_contains(
        &cluster.run_shell("kubectl kerf gpus node-0 -o yaml"),
        "health: Cordoned",
    );

    let cases = [
        ("NoMatch", select_gpu(9, build_gpu_request())),
        (
            "BadSelector",
            add_selector(
                build_gpu_request(),
                "device.attributes['gpu.kerf.dev'].colour == 1",
            ),
        ),
        ("TooLarge", build_share_request("100Gi", 0)),
        ("InUse", select_gpu(1, build_share_request("40Gi", 0))),
        ("Fragmented", select_gpu(0, build_mig_request("3g.40gb"))),
        ("OutOfService", select_gpu(2, build_gpu_request())),
    ];
    cluster.create_objects(&Vec::from_iter(cases.iter().flat_map(
        |(cause, request)| build_workload(&cause.to_lowercase(), request.clone()),
    )));
    let mut constrained_pod = build_pod("nodeconstraints", &["nomatch"]);
    constrained_pod["spec"]["nodeSelector"] = json!({"zone": "elsewhere"});
    cluster.run_shell("kubectl create quota q --hard=limits.nvidia.com/gpumem=1000; kubectl create rolebinding tenant --clusterrole=view --user=tenant");
    cluster.create_objects(&[
        constrained_pod,
        build_pod_with_limits("overquota", json!({"nvidia.com/gpumem": 3000})),
        build_pod("lost", &["absent"]),
    ]);
    let mut reasons = BTreeSet::new();
    for cause in cases
        .map(|(cause, _)| cause)
        .into_iter()
        .chain(["NodeConstraints", "OverQuota"])
    {
        let name = cause.to_lowercase();
        reasons.insert(
            wait_for_cause(&cluster, &name, cause)
                .lines()
                .nth(2)
                .unwrap()
                .to_owned(),
        );
        assert!(
            !wait_for_cause(&cluster, &format!("{name} --as tenant"), cause).contains("Would fit")
        );
    }
    assert_eq!(reasons.len(), 8);
    assert_contains(
        &cluster.run_shell("kubectl kerf explain inuse"),
        "a share: up to 19639Mi and 70 cores",
    );
    wait_for_cause(&cluster, "lost", "MissingClaim");
    wait_for_cause(&cluster, "pod/holder", "NotWaiting");

    cluster.run_shell("gpu-sim fail nvmlGpuInstanceCreateComputeInstance 1");
    cluster.create_objects(
        &[
            &build_workload("stuck", build_placement_request(2))[..],
            &[build_claim("later", &[build_placement_request(0)])],
        ]
        .concat(),
    );
    assert_contains(
        &wait_for_cause(&cluster, "stuck", "PrepareFailing"),
        "cannot make a partition of gpu-0",
    );
    if gates == "none" {
        cluster.run_shell("kubectl -n kerf-system scale deployment kerf-controller --replicas=0; kubectl -n kerf-system wait --for=delete pod -l app.kubernetes.io/component=controller");
        cluster.create_objects(&[build_pod("later", &["later"])]);
        wait_for_cause(&cluster, "later", "ControllerDown");
        let findings = cluster
            .try_run_shell("kubectl kerf doctor", "")
            .unwrap_err();
        ["no replica is leading", "failed calling webhook"]
            .iter()
            .for_each(|finding| assert_contains(&findings, finding));
    }
    cluster.run_subcommand("nvidia none");
    wait_for_cause(&cluster, "nomatch", "NoDriver");
    assert_contains(
        &cluster
            .try_run_shell("kubectl kerf doctor", "")
            .unwrap_err(),
        "fix: install the NVIDIA driver",
    );
}

#[test]
fn explain_distinguishes_pending_reasons_with_all_feature_gates() {
    check_pending_reasons("all");
}

#[test]
fn explain_distinguishes_pending_reasons_without_feature_gates() {
    check_pending_reasons("none");
}

#[test]
fn doctor_drill_and_repair_report_status() {
    let cluster = Cluster::start("--gpus h100:2");
    cluster.run_shell("kubectl -n kerf-system rollout status daemonset kerf-driver");
    let doctor_output = cluster.wait_for_output("kubectl kerf doctor", "CDI is on");
    assert!(
        doctor_output.lines().all(|line| line.starts_with("ok")),
        "{doctor_output}"
    );

    let drill_output =
        cluster.run_shell(&format!("kubectl kerf drill {}", cluster.get_gpu_uuid(1)));
    ["Resetting", "passed its check", "node-0/gpu-1: in service"]
        .iter()
        .for_each(|expected| assert_contains(&drill_output, expected));
    assert_contains(
        &cluster.run_shell("kubectl kerf history node-0/1"),
        "(drill)",
    );
    cluster.run_shell("gpu-sim fault 0 remap-failed");
    cluster.wait_for_output("kubectl kerf gpus -o wide", "replace the card");
    assert_contains(
        &cluster
            .try_run_shell("kubectl kerf repair node-0 0", "")
            .unwrap_err(),
        "the GPU is retired",
    );
    assert_contains(
        &cluster.run_shell("gpu-sim fault 0 clear; kubectl kerf repair node-0 0"),
        "in service",
    );
    assert_contains(
        &cluster
            .try_run_shell("kubectl kerf cordon node-0 7", "")
            .unwrap_err(),
        "there is no GPU",
    );
    assert_eq!(
        cluster.run_shell("cli/kubectl_complete-kerf drill node-0/"),
        "node-0/gpu-0\nnode-0/gpu-1\n:4"
    );

    let class = json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "unfiltered"}, "spec": {}});
    cluster.create_objects(&[class]);
    cluster.run_shell(r#"kubectl patch node node-0 --subresource=status -p '{"status": {"capacity": {"nvidia.com/gpu": "2"}}}'"#);
    cluster
        .run_shell("helm upgrade kerf deploy/helm/kerf -n kerf-system --set cdiDir=/run/elsewhere");
    let findings = cluster.wait_for_output(
        "kubectl kerf doctor || :",
        "does not read CDI specs in /run/elsewhere",
    );
    assert_contains(
        &findings,
        "DeviceClass unfiltered selects Kerf's placeholders, whole GPUs, partitions",
    );
    cluster.wait_for_output("kubectl kerf doctor || :", "a device plugin serves it");
}
