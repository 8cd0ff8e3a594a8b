//! The checks that `deploy/release` makes before a cross build.

use std::env::consts::ARCH;

use kerf_tests::{
    assertions::assert_contains,
    command::{build_command, get_repository_root, try_run_command},
};

fn run_release(variables: &[(&str, &str)]) -> String {
    let output_directory = tempfile::tempdir().unwrap();
    let mut release = build_command(get_repository_root().join("deploy/release"));
    let error = try_run_command(
        release
            .arg(output_directory.path())
            .envs(variables.iter().copied()),
        "",
    )
    .unwrap_err();
    assert_eq!(output_directory.path().read_dir().unwrap().count(), 0);
    error
}

#[test]
fn release_rejects_unknown_architecture() {
    assert_contains(
        &run_release(&[("KERF_ARCHITECTURE", "aarch64")]),
        "must be amd64 or arm64, not 'aarch64'",
    );
}

#[test]
fn cross_build_reports_missing_rust_target() {
    let (architecture, cpu) = if ARCH == "x86_64" {
        ("arm64", "aarch64")
    } else {
        ("amd64", "x86_64")
    };
    // `echo` stubs a rustc whose directory for the target does not exist.
    let error = run_release(&[("KERF_ARCHITECTURE", architecture), ("RUSTC", "echo")]);
    assert_contains(
        &error,
        &format!("rustup target add {cpu}-unknown-linux-gnu"),
    );
}
