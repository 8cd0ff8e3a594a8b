//! The controller reconfigures GPUs for pending pods and for policies.

use fastrand::Rng;
use kerf_tests::{
    assertions::assert_contains,
    cluster::{Cluster, PLUGIN_DIR, build_pid_query},
    command::BINARY_DIRECTORY,
    objects::{
        build_allocation_status, build_claim, build_gpu_request, build_mig_request,
        build_mig_request_by_memory, build_pod, build_policy, build_share_request, build_workload,
        select_gpu,
    },
    wait::wait_until,
};
use serde_json::json;

/// The driver rejects a claim that conflicts with another, so a double allocation appears in these events.
const LIST_PREPARE_FAILURES: &str = "kubectl get events -o custom-columns=:message --no-headers --field-selector reason=FailedPrepareDynamicResources";

fn check_mode_switches(gates: &str) {
    let cluster = Cluster::start(&format!(
        "--gpus h100:1 --gates {gates} --set controller.idleTimeout=2s"
    ));
    let phases = [
        vec![(build_gpu_request(), "whole GPU")],
        vec![
            (build_mig_request("1g.10gb"), "partition: 1g.10gb"),
            (build_mig_request("2g.20gb"), "partition: 2g.20gb"),
            (build_mig_request_by_memory("30Gi"), "partition: 3g.40gb"),
        ],
        vec![
            (build_share_request("3000Mi", 30), "3000 MiB, 30%"),
            (build_share_request("3000Mi", 30), "3000 MiB, 30%"),
            (build_share_request("60Gi", 0), "61440 MiB, no cap"),
        ],
        vec![(build_gpu_request(), "whole GPU")],
        vec![(build_mig_request_by_memory("1Gi"), "partition: 1g.10gb,")],
    ];
    for (phase, jobs) in phases.into_iter().enumerate() {
        let jobs = Vec::from_iter(
            jobs.into_iter()
                .enumerate()
                .map(|(index, job)| (format!("job-{phase}-{index}"), job)),
        );
        cluster.create_objects(&Vec::from_iter(
            jobs.iter()
                .flat_map(|(name, (request, _))| build_workload(name, request.clone())),
        ));
        jobs.iter()
            .for_each(|(name, (_, expected))| assert_contains(&cluster.probe_pod(name), expected));
        cluster.run_shell("kubectl delete pods --all");
    }
    cluster.wait_for_devices(|names| names == ["gpu-0"]);
    cluster.wait_for_gpu_instances(0);
    assert_eq!(
        [
            cluster.run_shell(LIST_PREPARE_FAILURES),
            cluster.list_claim_files()
        ],
        ["", ""]
    );
}

#[test]
fn gpu_switches_between_all_modes_with_all_feature_gates() {
    check_mode_switches("all");
}

#[test]
fn gpu_switches_between_all_modes_without_feature_gates() {
    check_mode_switches("none");
}

fn check_concurrent_mixed_pods(gates: &str) {
    let cluster = Cluster::start(&format!(
        "--gpus h100:3 --gates {gates} --set controller.replicas=2"
    ));
    let mut rng = Rng::with_seed(1);
    let requests = [
        build_gpu_request(),
        build_mig_request("1g.10gb"),
        build_mig_request("2g.20gb"),
        build_mig_request_by_memory("30Gi"),
        build_share_request("10Gi", 20),
        build_share_request("30Gi", 0),
    ];
    for batch in 0..3 {
        let jobs = (0..8).flat_map(|index| {
            let [claim, mut pod] = build_workload(
                &format!("job-{batch}-{index}"),
                requests[rng.usize(..requests.len())].clone(),
            );
            pod["spec"]["restartPolicy"] = json!("Never");
            pod["spec"]["containers"][0]["command"] = json!([
                "sh",
                "-c",
                format!("gpu-probe allocate 1Gi && sleep {}", rng.u8(..3))
            ]);
            [claim, pod]
        });
        cluster.create_objects(&Vec::from_iter(jobs));
        cluster.run_shell("kubectl -n kerf-system rollout restart deployment kerf-controller");
        cluster.run_shell("kubectl -n kerf-system rollout status deployment kerf-controller");
    }
    wait_until(
        || cluster.run_shell("kubectl get pods --no-headers"),
        |pods| pods.matches("Completed").count() == 24,
    );
    cluster.wait_for_gpu_instances(0);
    assert_eq!(cluster.run_shell(LIST_PREPARE_FAILURES), "");
}

#[test]
fn concurrent_mixed_pods_all_complete_with_all_feature_gates() {
    check_concurrent_mixed_pods("all");
}

#[test]
fn concurrent_mixed_pods_all_complete_without_feature_gates() {
    check_concurrent_mixed_pods("none");
}

#[test]
fn policies_apply_to_idle_gpus_only() {
    let cluster = Cluster::start("--gpus h100:3");
    cluster.start_workload("busy", select_gpu(0, build_gpu_request()));
    cluster.create_objects(&[
        build_policy("excluded", json!({"selector": {"indices": [0]}, "excluded": true})),
        build_policy("layout", json!({"selector": {"uuids": [cluster.get_gpu_uuid(1)]}, "migLayout": ["4g.40gb", "3g.40gb"]})),
        build_policy("shared", json!({"selector": {"indices": [2]}, "reservedMemory": "1079Mi", "memoryOversubscription": 200, "maxSharers": 2})),
    ]);
    cluster.wait_for_devices(|names| {
        names == ["gpu-1-mig-3g40gb-9-4", "gpu-1-mig-4g40gb-5-0", "gpu-2"]
    });
    wait_until(
        || cluster.list_published_gpus(),
        |gpus| gpus.iter().any(|gpu| gpu["memory"] == "160000Mi"),
    );
    cluster.start_workload("first", build_share_request("60Gi", 0));
    cluster.start_workload("second", build_share_request("60Gi", 0));
    cluster.create_objects(&build_workload("third", build_share_request("1Gi", 0)));
    cluster.wait_for_event("the GPUs that could serve the claims are in use");
    assert_contains(&cluster.probe_pod("busy"), "whole GPU");
    cluster.run_shell("kubectl delete pod busy");
    cluster.wait_for_output("kubectl get gpunode node-0 -o json", r#""excluded": true"#);
    cluster.wait_for_published_gpus(&[2]);
    cluster.run_shell("kubectl delete gpupolicy excluded");
    assert_contains(&cluster.probe_pod("third"), "share: 1024 MiB");

    let invalid_policy = build_policy(
        "bad",
        json!({"modes": ["Compute"], "migLayout": ["1g.10gb"]}),
    );
    assert_contains(
        &cluster
            .try_run_shell("kubectl create -f -", &invalid_policy.to_string())
            .unwrap_err(),
        "needs MIG among the modes",
    );
}

#[test]
fn pod_bound_to_missing_device_is_evicted() {
    let cluster = Cluster::start("--gpus h100:1 --set controller.strandedTimeout=1s");
    cluster.create_objects(&[
        build_claim("owner", &[build_gpu_request()]),
        build_claim("job", &[build_gpu_request()]),
    ]);
    let mut bound_pod = build_pod("job", &["job"]);
    bound_pod["spec"]["nodeName"] = json!("node-0");
    let owner = &cluster.get_json("resourceclaim owner")["metadata"]["uid"];
    bound_pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "name": "owner", "uid": owner, "controller": true}]);
    cluster.create_objects(&[bound_pod]);
    let mut status = build_allocation_status("gpu-5", None);
    status["reservedFor"] = json!([{"resource": "pods", "name": "job", "uid": cluster.get_json("pod job")["metadata"]["uid"]}]);
    cluster.set_claim_status("job", status);
    cluster.wait_for_event(
        "device gpu-5 cannot be prepared, because its GPU is out of service; evicting",
    );
    wait_until(
        || cluster.run_shell("kubectl get pods -o name"),
        String::is_empty,
    );
}

pub fn allocation_of_unpublished_device_is_rejected_and_retried(cluster: &Cluster) {
    // A stopped driver leaves the excluded GPU in its ResourceSlice, which simulates a stale scheduler cache.
    let driver_pid = cluster.run_shell(&build_pid_query("driver"));
    cluster.run_shell(&format!("kill -STOP {driver_pid}"));
    cluster.create_objects(&[build_policy("excluded", json!({"excluded": true}))]);
    cluster.wait_for_output("kubectl get gpunode node-0 -o json", r#""offers": []"#);
    cluster.create_objects(&build_workload("late", build_gpu_request()));
    cluster.wait_for_event("device gpu-0 is no longer on offer");
    assert_eq!(
        cluster.get_json("pod late")["spec"]["nodeName"],
        json!(null)
    );
    assert_eq!(
        cluster.get_json("resourceclaim late")["status"]["allocation"],
        json!(null)
    );

    cluster.run_shell(&format!(
        "kill -CONT {driver_pid}; kubectl delete gpupolicy excluded"
    ));
    assert_contains(&cluster.probe_pod("late"), "whole GPU");
    assert_eq!(cluster.run_shell(LIST_PREPARE_FAILURES), "");
}

pub fn duplicate_allocation_is_rejected_and_retried(cluster: &Cluster) {
    cluster.create_objects(&build_workload("first", build_gpu_request()));
    cluster.probe_pod("first");
    // The webhook ignores a claim that is reserved for no pod. Deleting this duplicate makes the scheduler
    // consider the GPU free.
    cluster.create_objects(&[build_claim("duplicate", &[build_gpu_request()])]);
    cluster.set_claim_status("duplicate", build_allocation_status("gpu-0", None));
    cluster.run_shell("kubectl delete resourceclaim duplicate");
    cluster.create_objects(&build_workload("second", build_gpu_request()));
    cluster.wait_for_event("device gpu-0 is held by another claim");
    assert_eq!(
        cluster.get_json("pod second")["spec"]["nodeName"],
        json!(null)
    );

    cluster.run_shell("kubectl delete pod first");
    assert_contains(&cluster.probe_pod("second"), "whole GPU");
    assert_eq!(cluster.run_shell(LIST_PREPARE_FAILURES), "");
}

#[test]
fn link_group_constraint_selects_linked_gpus() {
    let cluster = Cluster::start("--gpus a30:4");
    cluster.run_shell("gpu-sim link 0 2; gpu-sim link 1 3");
    cluster.crash_driver();
    wait_until(
        || cluster.list_published_gpus(),
        |gpus| {
            gpus.iter()
                .map(|gpu| &gpu["linkGroup"])
                .eq(&[0, 0, 1, 1].map(|group| json!(group)))
        },
    );
    cluster.start_workload("single", build_gpu_request());
    let mut pair = build_claim("pair", &[build_gpu_request(), build_gpu_request()]);
    pair["spec"]["devices"]["constraints"] = json!([{"matchAttribute": "gpu.kerf.dev/linkGroup"}]);
    cluster.create_objects(&[pair, build_pod("pair", &["pair"])]);
    let output = cluster.probe_pod("pair");
    [1, 3]
        .into_iter()
        .for_each(|index| assert_contains(&output, &cluster.get_gpu_uuid(index)));
}

#[test]
fn same_parent_constraint_skips_gpu_with_capacity_for_one_partition() {
    let cluster = Cluster::start("--gpus h100:2");
    cluster.create_objects(&[build_policy("mig", json!({"modes": ["MIG"]}))]);
    // The scheduler's search order is unspecified, so test with each GPU partly allocated.
    for used_gpu_index in [0, 1] {
        let [single_name, name] = ["single", "pair"].map(|name| format!("{name}-{used_gpu_index}"));
        cluster.start_workload(
            &single_name,
            select_gpu(used_gpu_index, build_mig_request("1g.20gb")),
        );
        let mut pair = build_claim(
            &name,
            &[build_mig_request("3g.40gb"), build_mig_request("3g.40gb")],
        );
        pair["spec"]["devices"]["constraints"] =
            json!([{"matchAttribute": "gpu.kerf.dev/parentUUID"}]);
        cluster.create_objects(&[pair, build_pod(&name, &[&name])]);
        assert_eq!(
            cluster
                .probe_pod(&name)
                .matches("partition: 3g.40gb")
                .count(),
            2
        );
        cluster.run_shell("kubectl delete pods --all");
    }
    cluster.wait_for_devices(|names| names.len() == 50);
    cluster.create_objects(&[build_policy("typo", json!({"migLayout": ["3g.41gb"]}))]);
    cluster.wait_for_event("gpu-1 offers nothing, because it lacks a profile of the migLayout");
}

#[test]
fn allocator_agrees_with_scheduler() {
    let cluster = Cluster::start("--gpus h100:3,t4:1,l4:1");
    let taint = json!({
        "apiVersion": "resource.k8s.io/v1alpha3", "kind": "DeviceTaintRule", "metadata": {"name": "worn"},
        "spec": {"deviceSelector": {"device": "gpu-4"}, "taint": {"key": "worn", "effect": "NoSchedule"}},
    });
    cluster.create_objects(&[
        taint,
        build_policy(
            "mig",
            json!({"selector": {"indices": [1, 2]}, "modes": ["MIG"]}),
        ),
    ]);
    cluster.wait_for_devices(|names| names.len() == 53);
    cluster
        .run_shell("kubectl -n kerf-system delete deployment kerf-controller --cascade=foreground");
    cluster.run_subcommand("stop kubelet");
    println!(
        "{}",
        cluster.run_shell(
            &BINARY_DIRECTORY
                .join("allocator-check")
                .display()
                .to_string()
        )
    );
}

#[test]
fn deeply_nested_claim_blocks_neither_controller_nor_driver() {
    let cluster = Cluster::start("--gpus h100:1 --gates none");
    cluster.start_workload("first", build_share_request("1Gi", 0));
    let build_nested_claim = |name, request| {
        let mut claim = build_claim(name, &[request]);
        let parameters = (0..300).fold(json!(1), |inner, _| json!({"a": inner}));
        claim["spec"]["devices"]["config"] =
            json!([{"opaque": {"driver": "other.example", "parameters": parameters}}]);
        claim
    };
    cluster.create_objects(&[build_nested_claim("deep", build_gpu_request())]);
    assert_contains(
        &cluster
            .dry_run(&build_nested_claim(
                "refused",
                build_share_request("1Gi", 0),
            ))
            .unwrap_err(),
        "levels deep",
    );

    cluster.run_shell(&format!(
        "truncate --size=0 {PLUGIN_DIR}/claims/*.json; kill -KILL $({})",
        build_pid_query("controller")
    ));
    cluster.crash_driver();
    cluster.wait_for_event("1 rebuilt");
    cluster.wait_for_output("demo/lib/node await-kerf; kubectl kerf gpus", "1.0/79.2Gi");
    cluster.start_workload("second", build_share_request("2Gi", 0));
}
