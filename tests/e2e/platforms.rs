//! Hardware that differs from a plain GPU on a well-configured host.

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    objects::{
        build_claim, build_gpu_request, build_mig_request, build_pod, build_policy, select_gpu,
    },
    wait::wait_until,
};
use serde_json::json;

const HEALTHY: &str = "Healthy";

/// One cluster serves all these scenarios, because cluster startup takes longer than any of them.
#[test]
fn fabric_unified_memory_media_profiles_and_node_wide_reboot() {
    let cluster = Cluster::start("--gpus h100:1,gb10:1,rtx-pro:1");
    let selector = json!({"models": ["RTX PRO 6000"]});
    cluster.create_objects(&[build_policy(
        "mig",
        json!({"selector": selector, "modes": ["MIG"]}),
    )]);
    check_fabric(&cluster);
    check_unified_memory(&cluster);
    check_media_profiles(&cluster);
    check_node_wide_reboot(&cluster);
}

fn check_fabric(cluster: &Cluster) {
    let claim = cluster.create_preallocated_claim("before-boot", "gpu-0", None);
    cluster.call_driver("prepare", &claim).unwrap();
    // As at a boot, discovery finds the GPU before Fabric Manager has registered it.
    cluster.run_shell("gpu-sim unload");
    cluster.wait_for_published_gpus(&[]);
    cluster
        .run_shell("gpu-sim fault 0 fabric:in-progress; gpu-sim load; gpu-sim fault 0 sxid:20034");
    cluster.wait_for_health_states(&["Withheld", HEALTHY, HEALTHY]);
    cluster.wait_for_published_gpus(&[1]);
    cluster.wait_for_event(
        "gpu-0 is out of service, because it is not registered with the NVSwitch fabric",
    );
    cluster.wait_for_event("reported fatal SXid 20034");
    assert_contains(
        &cluster
            .try_run_shell("kubectl kerf doctor", "")
            .unwrap_err(),
        "fix: start nvidia-fabricmanager",
    );
    assert_eq!(cluster.read_simulated_gpus()[0].resets, 0);
    assert_contains(
        &cluster.call_driver("prepare", &claim).unwrap_err(),
        "not registered with the NVSwitch fabric",
    );
    cluster.call_driver("unprepare", &claim).unwrap();
    cluster.run_shell("kubectl delete resourceclaim before-boot");

    cluster.request_gpu_operation(0, json!({"repair": 1}));
    cluster.wait_for_repair_step(0, "Verifying", "waits until it is registered");
    cluster.run_shell("gpu-sim fault 0 fabric:failed");
    cluster.wait_for_output(
        "kubectl get gpunode node-0 -o 'jsonpath={.status.health.0.faults}'",
        "registration failed",
    );
    cluster.wait_for_repair_step(0, "Verifying", "waits until it is registered");
    cluster.run_shell("gpu-sim fault 0 clear");
    cluster.wait_for_repair_step(0, "Returned", "passed its check");
    cluster.wait_for_published_gpus(&[0, 1]);
    assert_eq!(cluster.read_simulated_gpus()[0].resets, 1);
}

fn check_unified_memory(cluster: &Cluster) {
    let share_claim = cluster.create_preallocated_claim("share", "gpu-1", Some("1Gi"));
    assert_contains(
        &cluster.call_driver("prepare", &share_claim).unwrap_err(),
        "request the whole GPU",
    );
    cluster.run_shell("kubectl delete resourceclaim share");
    let output = cluster.start_workload("spark", select_gpu(1, build_gpu_request()));
    assert_contains(&output, "NVIDIA GB10");
    assert_contains(&output, "whole GPU");
}

fn check_media_profiles(cluster: &Cluster) {
    assert_contains(
        &cluster.start_workload("all-media", build_mig_request("1g.24gb+me.all")),
        "1g.24gb+me.all",
    );
    cluster.create_objects(&[
        build_claim("plain", &[select_gpu(2, build_mig_request("1g.24gb"))]),
        build_pod("plain", &["plain"]),
    ]);
    assert_contains(
        &cluster.start_workload("no-media", build_mig_request("1g.24gb-me")),
        "1g.24gb-me",
    );
    cluster.wait_for_pod_event("plain", "WaitingForGpu");
    assert!(cluster.get_json("resourceclaim plain")["status"]["allocation"].is_null());
    cluster.run_shell("kubectl delete pod all-media");
    assert_contains(&cluster.probe_pod("plain"), "partition: 1g.24gb,");
}

fn check_node_wide_reboot(cluster: &Cluster) {
    let pods = wait_until(|| cluster.list_pod_devices(), |pods| pods.len() == 3);
    let libraries = "$(dirname $(find /run/nvidia/driver -name libcuda.so.1 | head -n 1))";
    let probe = kerf_tests::command::BINARY_DIRECTORY.join("gpu-probe");
    cluster.run_shell(&format!(
        "LD_LIBRARY_PATH={libraries} {} allocate 1Gi --hold &>/run/cuda.log &",
        probe.display()
    ));
    cluster.wait_for_output("cat /run/cuda.log", "allocated");
    cluster.run_subcommand("fault 0 lost");
    for gpu in [1, 2] {
        cluster.wait_for_repair_step(gpu, "AwaitingReboot", "reboot-needed");
    }
    cluster.wait_for_reboot_condition("True");
    assert_eq!(cluster.list_pod_devices(), pods);

    cluster.run_shell("gpu-sim load");
    (0..3).for_each(|gpu| cluster.wait_for_repair_step(gpu, "Returned", "passed its check"));
    let care = cluster.get_gpu_node()["spec"]["care"].take();
    let try_counts =
        ["0", "1", "2"].map(|gpu| care[gpu]["repair"]["tries"].as_array().unwrap().len());
    assert_eq!(try_counts, [1, 0, 0]);
}

#[test]
fn node_without_persistence_mode_is_discovered_and_stays_healthy() {
    let cluster = Cluster::start("--gpus h100:8");
    // Opening all eight takes 25 s. The reload makes the driver discover them again.
    cluster.run_shell("gpu-sim unload");
    cluster.wait_for_published_gpus(&[]);
    cluster.run_shell("gpu-sim persistence off; gpu-sim latency open 3125ms; gpu-sim load");
    cluster.wait_for_published_gpus(&[0, 1, 2, 3, 4, 5, 6, 7]);
    assert_contains(
        &cluster.wait_for_output("kubectl kerf doctor", "persistence mode is off"),
        "nvidia-persistenced",
    );

    // A warning on every GPU shows that every GPU has been polled.
    cluster.run_shell("for gpu in {0..7}; do gpu-sim fault $gpu inforom; done");
    cluster.wait_for_health_states(&["Warning"; 8]);
    let reasons = cluster.run_shell("kubectl get events -o custom-columns=:reason,:message");
    assert!(
        !reasons.contains("GpuWithheld") && !reasons.contains("GpuFault"),
        "{reasons}"
    );
    assert!(cluster.get_gpu_node()["spec"]["care"].is_null());
}
