//! Short runs of the soak test and the trace replay in `benchmarks/`.

use std::env;

use kerf_tests::{cluster::Cluster, command::BINARY_DIRECTORY, objects::build_policy};
use serde_json::json;

/// Runs rounds with fault injection, each ended by a reboot, and then one round without faults.
fn run_soak(gates: &str) {
    let read_env_number =
        |name, default| env::var(name).map_or(default, |value| value.parse().unwrap());
    let lifecycle_count: usize = read_env_number("KERF_LIFECYCLES", 400);
    let seed = read_env_number("KERF_SEED", 1);
    let chart_values = "driver.reclaimInterval=2s,controller.idleTimeout=1s,controller.strandedTimeout=5s,repair.breakerGpus=9";
    let cluster = Cluster::start(&format!(
        "--gpus h100:8 --gates {gates} --set {chart_values}"
    ));
    cluster.create_objects(&[build_policy(
        "p",
        json!({"health": {"maxRepairs": 100, "backoffSeconds": 0}}),
    )]);
    cluster.run_shell("kubectl label namespace default resource.kubernetes.io/admin-access=true");
    let run_round = |round, lifecycle_count, fault_count| {
        let options = format!(
            "--seed {} --lifecycles {lifecycle_count} --faults {fault_count}",
            seed * 100 + round
        );
        println!(
            "gates {gates}, {options}: {}",
            cluster.run_shell(&format!(
                "{} {options}",
                BINARY_DIRECTORY.join("soak").display()
            ))
        );
    };
    let fault_round_count = lifecycle_count.div_ceil(4000);
    let fault_free_lifecycle_count = lifecycle_count / 4;
    for round in 1..=fault_round_count {
        let lifecycles_per_round =
            (lifecycle_count - fault_free_lifecycle_count).div_ceil(fault_round_count);
        run_round(
            round,
            lifecycles_per_round,
            9 * lifecycles_per_round.div_ceil(1000),
        );
        cluster.run_subcommand("restart node");
    }
    run_round(0, fault_free_lifecycle_count, 0);
}

#[test]
fn soak_preserves_invariants_with_all_feature_gates() {
    run_soak("all");
}

#[test]
fn soak_preserves_invariants_without_feature_gates() {
    run_soak("none");
}

/// Each of the synthetic trace's 42 GPUs is over 2% of the capacity, so the 85% threshold detects only
/// large regressions. `make scale` requires 93.1% on the production trace.
fn run_replay(gates: &str) {
    let cluster = Cluster::start(&format!(
        "--gpus t4:1 --gates {gates} --set controller.strandedTimeout=2s"
    ));
    println!(
        "{}",
        cluster.run_shell(&format!(
            "{} --at-least 85",
            BINARY_DIRECTORY.join("replay").display()
        ))
    );
}

#[test]
fn replay_fills_nodes_and_then_stops_writing_with_all_feature_gates() {
    run_replay("all");
}

#[test]
fn replay_fills_nodes_and_then_stops_writing_without_feature_gates() {
    run_replay("none");
}
