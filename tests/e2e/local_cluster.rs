//! `demo/cluster` itself.

use std::fs;

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    command::{build_command, run_command, try_run_command},
    objects::build_gpu_request,
};

pub fn exec_forwards_stdin_and_status_and_invalid_options_keep_cluster(cluster: &Cluster) {
    assert_eq!(
        cluster.try_run_shell("cat; exit 7", "typed"),
        Err("typed\n\nexit status: 7".into())
    );
    for (arguments, expected_error) in [
        (
            "up --gpus h1000:1",
            "unknown GPU model \"h1000\"; choose from v100, t4",
        ),
        ("up --gpus h100:0", "1 to 32 GPUs"),
        ("up --gates some", "'all' or 'none'"),
        ("up --set drivername=x", "drivername"),
        ("fault 1 lost", "there is no GPU 1"),
        ("fault 0 melt", "unknown fault"),
        ("restart moon", "unknown component"),
    ] {
        assert_contains(
            &try_run_command(
                cluster
                    .build_script_command("cluster")
                    .args(arguments.split(' ')),
                "",
            )
            .unwrap_err(),
            expected_error,
        );
    }
    cluster.wait_for_published_gpus(&[0]);
}

#[test]
fn down_leaves_no_process_mount_or_cgroup() {
    let cluster = Cluster::reserve_slot();
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    let find_script = format!(
        "find /sys/fs/cgroup -name 'kerf-{}-*' 2>/dev/null; :",
        cluster.name()
    );
    let list_cgroups = || run_command(build_command("sh").args(["-c", &find_script]));
    cluster.run_subcommand("up");
    cluster.start_workload("job", build_gpu_request());
    assert_ne!(list_cgroups(), "");
    cluster.run_subcommand("down");
    // A cgroup cannot be removed while it has a process.
    assert_eq!(
        (
            list_cgroups(),
            fs::read_to_string("/proc/self/mountinfo").unwrap()
        ),
        (String::new(), mounts)
    );
    assert_contains(
        &cluster.try_run_shell("true", "").unwrap_err(),
        "is not running",
    );
}
