//! The checks in `tests/hardware` that can run on the simulator.

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    command::{TOOLS_DIRECTORY, build_command, get_repository_root, run_command},
    objects::build_gpu_request,
};

#[test]
fn bundle_passes_on_simulator_except_framework_checks() {
    let cluster = Cluster::start("--gpus h100:2");
    let bundle = run_command(&mut build_command(
        get_repository_root().join("tests/hardware/bundle"),
    ));
    cluster.run_subcommand("nvidia talos");
    let table = cluster.run_shell(&format!(
        "cd /run; tar -xf {bundle}; export LD_LIBRARY_PATH=/usr/local/glibc/usr/lib PYTHON={}
         kerf-hardware/run record driver container memory",
        TOOLS_DIRECTORY.join("python/bin/python").display()
    ));
    assert_eq!(table.matches(" pass ").count(), 9, "{table}");
    assert_contains(&table, "NVIDIA H100 80GB HBM3 81079Mi");
    let recording: serde_json::Value =
        serde_json::from_str(&cluster.run_shell("cat /run/kerf-recording.json")).unwrap();
    assert_eq!(recording["nodes"]["nvidiactl"]["minor"], 255);
    assert_contains(
        &recording["descriptors"]["default after handle 0"].to_string(),
        "/dev/nvidia",
    );
    // Talos keeps the driver in directories that hold other software too.
    assert!(
        recording["files"]["bin/nvidia-smi"]["size"].is_u64(),
        "{}",
        recording["files"]
    );

    // NVIDIA's CDI hook fails in a container that lacks this file.
    cluster.start_workload("a", build_gpu_request());
    assert_contains(
        &cluster.run_shell("kubectl exec a -- cat /proc/driver/nvidia/params"),
        "ModifyDeviceFiles: ",
    );
}
