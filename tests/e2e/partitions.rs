//! The driver's MIG instances and modes.

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    objects::{build_gpu_request, build_mig_request, build_policy, build_workload, select_gpu},
};
use serde_json::json;

#[test]
fn failure_or_crash_during_partitioning_leaks_no_instance() {
    let cluster = Cluster::start("--gpus h100:2");
    cluster.create_objects(&[build_policy("mig", json!({"modes": ["MIG"]}))]);
    cluster.wait_for_devices(|names| names.len() == 50);
    let [claim, overlapping, other_gpu_claim] = [
        ("a", "0-mig-3g40gb-9-4"),
        ("b", "0-mig-1g10gb-19-6"),
        ("c", "1-mig-1g10gb-19-6"),
    ]
    .map(|(name, device)| cluster.create_preallocated_claim(name, &format!("gpu-{device}"), None));

    cluster.run_shell("gpu-sim fail nvmlGpuInstanceCreateComputeInstance 1");
    assert_contains(
        &cluster.call_driver("prepare", &claim).unwrap_err(),
        "cannot make a partition of gpu-0",
    );
    cluster.wait_for_gpu_instances(0);
    assert_eq!(cluster.list_claim_files(), "");

    cluster.run_shell("gpu-sim fail nvmlGpuInstanceCreateComputeInstance 0; gpu-sim latency nvmlGpuInstanceCreateComputeInstance 1h");
    std::thread::scope(|scope| {
        let call = format!(
            "{} prepare {}",
            kerf_tests::command::BINARY_DIRECTORY
                .join("kubelet-call")
                .display(),
            claim.0
        );
        let cluster = &cluster;
        scope.spawn(move || cluster.try_run_shell(&call, ""));
        cluster.wait_for_gpu_instances(1);
        cluster.run_shell("gpu-sim latency nvmlGpuInstanceCreateComputeInstance 0s");
        cluster.call_driver("prepare", &other_gpu_claim).unwrap();
        cluster.call_driver("unprepare", &other_gpu_claim).unwrap();
        cluster.crash_driver();
    });
    cluster.call_driver("prepare", &claim).unwrap();
    cluster.wait_for_gpu_instances(1);
    assert_contains(
        &cluster.call_driver("prepare", &overlapping).unwrap_err(),
        "claim default/a",
    );

    cluster.run_shell("gpu-sim fail nvmlGpuInstanceDestroy 1");
    assert_contains(
        &cluster.call_driver("unprepare", &claim).unwrap_err(),
        "cannot destroy a partition of gpu-0",
    );
    cluster.run_shell("gpu-sim fail nvmlGpuInstanceDestroy 0");
    cluster.call_driver("unprepare", &claim).unwrap();
    cluster.wait_for_gpu_instances(0);
    assert_eq!(cluster.list_claim_files(), "");
    cluster.call_driver("prepare", &overlapping).unwrap();
}

#[test]
fn partitions_are_recreated_after_reboot() {
    let cluster = Cluster::start("--gpus h100:1");
    assert_contains(
        &cluster.start_workload("job", build_mig_request("2g.20gb")),
        "partition: 2g.20gb",
    );
    cluster.run_subcommand("restart node");
    cluster.wait_for_gpu_instances(1);
    // Restarting the kubelet skips its retry backoff for the pod.
    cluster.run_subcommand("restart kubelet");
    assert_contains(&cluster.probe_pod("job"), "partition: 2g.20gb");
    cluster.run_shell("kubectl delete pod job");
    cluster.wait_for_gpu_instances(0);
}

#[test]
fn ampere_mode_change_requires_allow_reset() {
    let cluster = Cluster::start("--gpus a100-80gb:2,t4:1 --set controller.idleTimeout=1s");
    cluster.run_shell("gpu-sim pass-through 1");
    cluster.create_objects(
        &[
            build_workload("reset", select_gpu(0, build_mig_request("1g.10gb"))),
            build_workload("cloud", select_gpu(1, build_mig_request("1g.10gb"))),
        ]
        .concat(),
    );
    cluster.wait_for_event("matches no GPU, partition or share");
    cluster.wait_for_published_gpus(&[0, 1, 2]);

    cluster.create_objects(&[build_policy(
        "reset",
        json!({"selector": {"models": ["a100"]}, "allowReset": true}),
    )]);
    assert_contains(&cluster.probe_pod("reset"), "partition: 1g.10gb");
    cluster.wait_for_event("cannot set up gpu-1 as planned");
    cluster.run_shell("kubectl delete pod cloud");
    assert_contains(
        &cluster.start_workload("whole", select_gpu(1, build_gpu_request())),
        "whole GPU",
    );
}

#[test]
fn unmanaged_instances_are_published_and_never_destroyed() {
    let cluster = Cluster::start(
        "--gpus h100:1 --gates none --set controller.idleTimeout=1s,driver.migPollInterval=1s",
    );
    cluster.run_shell("gpu-sim mig 0 on && gpu-sim partition 0 3g.40gb 0");
    cluster.wait_for_devices(|names| names == ["gpu-0-mig-3g40gb-9-0"]);
    assert_contains(
        &cluster.start_workload("unmanaged", build_mig_request("3g.40gb")),
        "partition: 3g.40gb",
    );
    assert_contains(
        &cluster.start_workload("managed", build_mig_request("2g.20gb")),
        "partition: 2g.20gb",
    );
    cluster.wait_for_gpu_instances(2);
    cluster.run_shell("kubectl delete pods --all");
    cluster.wait_for_devices(|names| names == ["gpu-0-mig-3g40gb-9-0"]);
    cluster.wait_for_gpu_instances(1);
}

#[test]
fn mode_change_waits_for_host_process() {
    let cluster = Cluster::start("--gpus h100:1");
    let probe_path = kerf_tests::command::BINARY_DIRECTORY.join("gpu-probe");
    let libraries = "$(dirname $(find /run/nvidia/driver -name libcuda.so.1 | head -n 1))";
    let host_process_pid = cluster.run_shell(&format!(
        "LD_LIBRARY_PATH={libraries} {} allocate 1Gi --hold &>/run/holder.log & echo $!",
        probe_path.display()
    ));
    cluster.wait_for_output("cat /run/holder.log", "allocated");
    cluster.create_objects(&build_workload("job", build_mig_request("1g.10gb")));
    cluster.wait_for_event("is to be set up for this pod, but");
    cluster.run_shell(&format!("kill {host_process_pid}"));
    assert_contains(&cluster.probe_pod("job"), "partition: 1g.10gb");
}
