//! Runs several scenarios on one cluster, because cluster startup takes longer than most scenarios.

use std::{
    env,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Instant,
};

use crate::{
    cluster::{Cluster, PLUGIN_DIR, PreallocatedClaim},
    wait::wait_until,
};

pub struct Scenario {
    pub name: &'static str,
    pub function: fn(&Cluster),
}

/// Builds an array of [`Scenario`] from the paths of functions.
#[macro_export]
macro_rules! scenarios {
    ($($function:path),* $(,)?) => {
        [$($crate::shared_cluster::Scenario { name: stringify!($function), function: $function }),*]
    };
}

/// Runs `scenarios` in order on a cluster that is started with `options`, and resets it between them.
///
/// Only the last scenario may change the cluster in a way that `reset_cluster` does not undo. After a failure,
/// the remaining scenarios run on a new cluster. `KERF_SCENARIO` selects scenarios by a substring of their names.
pub fn run_scenarios(options: &str, scenarios: &[Scenario]) {
    let filter = env::var("KERF_SCENARIO").unwrap_or_default();
    let mut reusable_cluster = None;
    let mut failed_names = Vec::new();
    for scenario in scenarios
        .iter()
        .filter(|scenario| scenario.name.contains(&filter))
    {
        println!("scenario {}", scenario.name);
        let start_time = Instant::now();
        let previous_cluster = reusable_cluster.take();
        // A panic drops the cluster, which prints its diagnostics.
        let result = catch_unwind(AssertUnwindSafe(|| {
            let cluster = previous_cluster
                .inspect(reset_cluster)
                .unwrap_or_else(|| Cluster::start(options));
            (scenario.function)(&cluster);
            cluster
        }));
        println!(
            "scenario {} took {:.0?}",
            scenario.name,
            start_time.elapsed()
        );
        match result {
            Ok(cluster) => reusable_cluster = Some(cluster),
            Err(_) => failed_names.push(scenario.name),
        }
    }
    // The last cluster did not fail, so drop it before a panic would print its diagnostics.
    drop(reusable_cluster);
    assert!(
        failed_names.is_empty(),
        "failed scenarios: {failed_names:?}"
    );
}

/// Deletes the pods, claims, policies and events of a scenario, and waits until Kerf is idle and ready.
fn reset_cluster(cluster: &Cluster) {
    cluster.run_shell(
        "kubectl delete pods,resourceclaims,resourceclaimtemplates,gpupolicies --all --timeout=150s",
    );
    // The kubelet does not unprepare the claims that a scenario has prepared directly.
    let uids = cluster.run_shell(&format!(
        "find {PLUGIN_DIR}/claims -name '*.json' -exec basename {{}} .json ';'"
    ));
    for uid in uids.lines() {
        cluster
            .call_driver("unprepare", &PreallocatedClaim(format!("deleted={uid}")))
            .unwrap();
    }
    wait_until(|| cluster.list_claim_files(), String::is_empty);
    cluster.run_shell(
        "demo/lib/node await-kerf; kubectl delete --raw /api/v1/namespaces/default/events",
    );
}
