//! A simulated nvidia-modprobe, which can only load nvidia-uvm.

use std::{env, os::unix::process::CommandExt, process::Command};

fn main() -> anyhow::Result<()> {
    anyhow::ensure!(env::args().any(|flag| flag == "-u"), "only -u is simulated");
    Err(
        Command::new(gpu_sim::get_state_directory().join("bin/gpu-sim"))
            .arg("load-uvm")
            .exec()
            .into(),
    )
}
