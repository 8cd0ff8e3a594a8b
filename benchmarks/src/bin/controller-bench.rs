//! Times claims from their creation to a scheduled pod. It runs on a fresh node with eight H100s.

use std::time::Instant;

use kerf_benchmarks::report::{compute_median, print_row};
use kerf_tests::{
    objects::{build_claim, build_mig_request, build_share_request},
    scheduler::Scheduler,
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let scheduler = Scheduler::new(&kube::Client::try_default().await?);
    let cases = [
        (
            "a partition of a GPU in compute mode",
            5,
            build_mig_request("4g.40gb"),
        ),
        (
            "a partition of a GPU in MIG mode",
            9,
            build_mig_request("1g.10gb"),
        ),
        ("a share", 9, build_share_request("20Gi", 0)),
    ];
    for (case_index, (label, sample_count, request)) in cases.into_iter().enumerate() {
        let mut durations = Vec::new();
        for name in (0..sample_count).map(|index| format!("job-{case_index}-{index}")) {
            let start_time = Instant::now();
            scheduler
                .submit(build_claim(&name, std::slice::from_ref(&request)))
                .await?;
            scheduler
                .wait_for_scheduled_condition(&name, &["True"])
                .await?;
            durations.push(start_time.elapsed());
        }
        let max_duration = durations.iter().max().copied().unwrap_or_default();
        print_row(
            label,
            format!(
                "median {:.2?}, worst {max_duration:.2?}",
                compute_median(durations)
            ),
        );
    }
    Ok(())
}
