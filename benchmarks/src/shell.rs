//! Runs shell scripts from a program that is already on the node.

use std::process::Command;

use anyhow::anyhow;
use kerf_tests::command::try_run_command;

/// Runs `script` with bash, and returns its trimmed stdout.
pub fn run_shell(script: &str) -> anyhow::Result<String> {
    try_run_command(
        Command::new("bash").args(["-euo", "pipefail", "-c", script]),
        "",
    )
    .map_err(|output| anyhow!("`{script}` failed: {output}"))
}
