//! Puts the driver's files on file systems that are small enough to fill.

use kerf_benchmarks::shell::run_shell;
use kerf_tests::cluster::{PLUGIN_DIR, build_pid_query};

pub fn list_directories() -> String {
    format!("{PLUGIN_DIR}/claims /run/cdi /run/kerf/gpu.kerf.dev")
}

/// Runs `script` while the driver is stopped, then kills the driver so that its replacement sees the new mounts.
fn run_with_driver_stopped(script: &str) -> anyhow::Result<()> {
    let find_driver = format!(
        "until pids=$({}); do sleep 0.1; done",
        build_pid_query("driver")
    );
    run_shell(&format!(
        "{find_driver}; kill -STOP $pids; copy=$(mktemp -d -p /run); {script}; kill -KILL $pids"
    ))
    .map(drop)
}

pub fn mount_small_disks() -> anyhow::Result<()> {
    let replace_with_tmpfs = "cp -a $directory/. $copy/$((++n)); mount -t tmpfs -o size=4m small $directory; cp -a $copy/$n/. $directory";
    run_with_driver_stopped(&format!(
        "n=0; for directory in {}; do {replace_with_tmpfs}; done",
        list_directories()
    ))?;
    // containerd would keep watching the CDI directory under the new mount.
    run_shell("demo/lib/node restart containerd").map(drop)
}

/// Moves the checkpoints back to disk, because they must persist across a reboot.
pub fn restore_checkpoint_disk() -> anyhow::Result<()> {
    let directory = format!("{PLUGIN_DIR}/claims");
    run_with_driver_stopped(&format!(
        "cp -a {directory}/. $copy; umount --lazy {directory}; rm -f {directory}/*; cp -a $copy/. {directory}"
    ))
}
