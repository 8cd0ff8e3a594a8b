//! Fault detection, and its effects on scheduling and on pods.

use kerf_tests::{
    assertions::assert_contains,
    cluster::{Cluster, PLUGIN_DIR},
    objects::{
        build_gpu_request, build_mig_request, build_policy, build_share_request, build_workload,
        select_gpu,
    },
    wait::wait_until,
};
use serde_json::json;

const HEALTHY: &str = "Healthy";
const QUARANTINED: &str = "Quarantined";

#[test]
fn faults_are_classified_and_persist_across_restarts() {
    let cluster = Cluster::start("--gpus h100:8,t4:1 --set driver.nvmlDeadline=4s");
    let rules = json!({"reportOnly": true, "remedies": {"xid-109": "Warn"}});
    cluster.create_objects(&[build_policy("p", json!({"health": rules}))]);
    cluster.wait_for_output("kubectl get gpunode node-0 -o yaml", "xid-109");
    cluster.start_workload("affected", select_gpu(0, build_gpu_request()));
    for (gpu, kind) in [
        "xid:119",
        "ecc",
        "action:1",
        "lost",
        "inforom",
        "xid:109",
        "xid:94",
        "remap-failed",
        "remap",
    ]
    .iter()
    .enumerate()
    {
        cluster.run_subcommand(&format!("fault {gpu} {kind}"));
    }
    let mut states = [
        QUARANTINED,
        QUARANTINED,
        QUARANTINED,
        QUARANTINED,
        "Warning",
        "Warning",
        HEALTHY,
        "Retired",
        QUARANTINED,
    ];
    cluster.wait_for_health_states(&states);
    cluster.wait_for_published_gpus(&[4, 5, 6]);
    cluster.wait_for_output(
        "kubectl get pod affected -o 'jsonpath={..allocatedResourcesStatus}'",
        "Unhealthy",
    );
    cluster.wait_for_pod_event("affected", "its policy is reportOnly");
    assert_contains(
        &cluster
            .call_driver(
                "prepare",
                &cluster.create_preallocated_claim("late", "gpu-1", None),
            )
            .unwrap_err(),
        "gpu-1 is quarantined, because it has had",
    );
    assert_contains(
        &cluster.start_workload("warned", select_gpu(4, build_gpu_request())),
        "whole GPU",
    );

    // An Xid that occurs while the driver is down is recovered from the kernel log.
    cluster.run_shell(
        "kill -KILL $(busybox pidof kerf-driver kerf-controller); gpu-sim fault 6 xid:120",
    );
    cluster.run_subcommand("restart kubelet");
    states[6] = QUARANTINED;
    cluster.wait_for_health_states(&states);
    cluster.run_shell(&format!("echo '{{' >{PLUGIN_DIR}/health.json"));
    cluster.crash_driver();
    cluster.wait_for_output(&format!("cat {PLUGIN_DIR}/health.json"), "xid-119");
    cluster.run_shell("kubectl delete gpunode node-0");
    cluster.wait_for_output(
        "kubectl get gpunode node-0 -o 'jsonpath={.status.health.7.state}'",
        "Retired",
    );
    cluster.wait_for_published_gpus(&[4, 5]);
    assert_eq!(cluster.list_pod_devices()["affected"], "gpu-0");
    assert!(
        cluster
            .read_simulated_gpus()
            .iter()
            .all(|gpu| gpu.resets == 0)
    );

    let error = cluster.try_run_shell(
        "kubectl create -f -",
        &build_policy("typo", json!({"health": {"remedies": {"xid79": "Warn"}}})).to_string(),
    );
    assert_contains(&error.unwrap_err(), "a symptom is xid-N, or one of");
}

#[test]
fn unavailable_gpu_is_closed_and_keeps_its_index_on_return() {
    let cluster = Cluster::start("--gpus h100:5 --gates none --set driver.nvmlDeadline=4s");
    let uuids = [0, 1].map(|gpu| cluster.get_gpu_uuid(gpu));
    cluster.start_workload("busy", select_gpu(0, build_gpu_request()));
    let is_open = |gpu| {
        cluster
            .try_run_shell(
                &format!("flock --nonblock /var/lib/gpu-sim/gpu-{gpu}.holders true"),
                "",
            )
            .is_err()
    };
    wait_until(|| is_open(0), |is_open| *is_open);
    cluster.run_shell("gpu-sim fault 0 drain; gpu-sim fault 1 unbind; gpu-sim fault 2 hang");
    cluster.request_gpu_operation(3, json!({"cordon": true}));
    cluster.wait_for_health_states(&["Withheld", "Withheld", QUARANTINED, "Cordoned", HEALTHY]);
    cluster.wait_for_published_gpus(&[4]);
    wait_until(|| [0, 1, 3].map(is_open), |open| *open == [false; 3]);
    cluster.create_objects(&build_workload(
        "waiting",
        select_gpu(3, build_gpu_request()),
    ));
    cluster.wait_for_pod_event("waiting", "out of service");

    cluster.run_shell("for gpu in 0 1 2; do gpu-sim fault $gpu clear; done; gpu-sim add t4");
    cluster.request_gpu_operation(3, json!({"cordon": false}));
    cluster.wait_for_published_gpus(&[0, 1, 2, 3, 4, 5]);
    assert_eq!([0, 1].map(|gpu| cluster.get_gpu_uuid(gpu)), uuids);
    cluster.wait_for_pods_on_devices(&["gpu-0", "gpu-3"]);
    assert_eq!(
        cluster.read_simulated_gpus()[..2]
            .iter()
            .map(|gpu| gpu.resets)
            .sum::<u32>(),
        0
    );
}

#[test]
fn application_errors_and_mig_faults_affect_only_their_source() {
    let cluster = Cluster::start("--gpus h100:2");
    for name in ["faulting", "idle"] {
        cluster.start_workload(name, select_gpu(0, build_share_request("1Gi", 0)));
    }
    let claim =
        cluster.run_shell("kubectl get resourceclaim faulting -o 'jsonpath={.metadata.uid}'");
    cluster.run_shell(&format!("gpu-sim fault 0 xid:31 --pid $(grep -ls claims/{claim}/limits /proc/[0-9]*/mountinfo | cut -d/ -f3 | head -n1)"));
    cluster.wait_for_pod_event("faulting", "touched memory that is not its own (xid-31)");

    cluster.start_workload("damaged", select_gpu(1, build_mig_request("3g.40gb")));
    cluster.start_workload("adjacent", select_gpu(1, build_mig_request("1g.10gb")));
    let start_slice = wait_until(
        || cluster.list_pod_devices(),
        |actual| actual.contains_key("damaged"),
    )["damaged"]
        .rsplit('-')
        .next()
        .unwrap()
        .to_owned();
    cluster.run_subcommand(&format!("fault 1 xid:48 --slot {start_slice}"));
    cluster.wait_for_health_states(&[HEALTHY, "Degraded"]);
    cluster.wait_for_repair_step(1, "Quarantined", "when the pods that use it have finished");
    cluster
        .wait_for_devices(|names| names.iter().filter(|name| name.contains("3g40gb")).count() == 1);
    cluster.start_workload("new", select_gpu(1, build_mig_request("1g.10gb")));
    wait_until(
        || cluster.list_pod_devices(),
        |actual| actual.keys().eq(["adjacent", "faulting", "idle", "new"]),
    );

    cluster.run_shell("kubectl delete pod adjacent new");
    cluster.wait_for_repair_step(1, "Returned", "passed its check");
    let repaired = cluster.read_simulated_gpus().remove(1);
    assert_eq!(
        (
            repaired.resets,
            repaired.mig_enabled,
            repaired.is_persistent
        ),
        (1, true, true)
    );
    assert_contains(
        &cluster.start_workload("all", select_gpu(1, build_mig_request("7g.80gb"))),
        "7g.80gb",
    );
    assert!(
        !cluster
            .run_shell("kubectl get events --field-selector involvedObject.name=idle")
            .contains("xid-31")
    );
}
