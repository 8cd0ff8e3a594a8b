//! The CustomResourceDefinitions in the chart.

use std::{fs, process::Command};

use kerf_tests::command::{BINARY_DIRECTORY, get_repository_root, run_command};

#[test]
fn chart_crds_match_rust_types() {
    let generated = run_command(Command::new(BINARY_DIRECTORY.join("kerf-controller")).arg("crds"));
    let stored =
        fs::read_to_string(get_repository_root().join("deploy/helm/kerf/crds/kerf.yaml")).unwrap();
    assert!(
        stored.trim() == generated,
        "run: cargo run --bin kerf-controller crds >deploy/helm/kerf/crds/kerf.yaml"
    );
}
