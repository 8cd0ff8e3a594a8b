//! Measures the time from a fault until its GPU is unschedulable, and from a reset until it is schedulable.
//! It runs on a fresh node with eight GPUs.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use gpu_sim::Machine;
use k8s_openapi::api::resource::v1::ResourceSlice;
use kerf_api::crd::GpuPolicy;
use kerf_benchmarks::report::{compute_median, print_row};
use kerf_tests::{command::run_command, objects::build_policy};
use kube::Api;
use serde_json::{from_value, json};
use tokio::time::sleep;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

async fn wait_for_publication(
    slices: &Api<ResourceSlice>,
    gpu: usize,
    expected: bool,
) -> anyhow::Result<Duration> {
    let start_time = Instant::now();
    let name = format!("gpu-{gpu}");
    loop {
        let mut devices = slices
            .list(&Default::default())
            .await?
            .into_iter()
            .flat_map(|slice| slice.spec.devices.unwrap_or_default());
        if devices.any(|device| device.name == name && device.taints.is_none()) == expected {
            return Ok(start_time.elapsed());
        }
        anyhow::ensure!(
            start_time.elapsed().as_secs() < 60,
            "timed out waiting for {name} to have is_published = {expected}"
        );
        sleep(POLL_INTERVAL).await;
    }
}

fn print_latencies(label: &str, durations: Vec<Duration>) {
    let max_duration = durations.iter().max().copied().unwrap_or_default();
    print_row(
        label,
        format!(
            "median {:.2?}, worst {max_duration:.2?}",
            compute_median(durations)
        ),
    );
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let client = kube::Client::try_default().await?;
    let rules = build_policy(
        "bench",
        json!({"health": {"maxRepairs": 100, "backoffSeconds": 0}}),
    );
    Api::<GpuPolicy>::all(client.clone())
        .create(&Default::default(), &from_value(rules)?)
        .await?;
    let slices = Api::all(client);
    let mut recovery_durations = Vec::new();
    let inject_fault = |gpu: usize, kind| {
        run_command(Command::new("gpu-sim").args(["fault", &gpu.to_string(), kind]))
    };
    for (kind, is_reset) in [
        ("xid:119", true),
        ("remap", true),
        ("drain", false),
        ("unbind", false),
        ("hang", false),
    ] {
        let mut durations = Vec::new();
        for gpu in 0..8 {
            // A random delay decorrelates the faults from the driver's poll interval.
            sleep(Duration::from_millis(fastrand::u64(0..2500))).await;
            let resets = Machine::read()?.gpus[gpu].resets;
            inject_fault(gpu, kind);
            durations.push(wait_for_publication(&slices, gpu, false).await?);
            while is_reset && Machine::read()?.gpus[gpu].resets == resets {
                sleep(POLL_INTERVAL).await;
            }
            inject_fault(gpu, "clear");
            let recovery_duration = wait_for_publication(&slices, gpu, true).await?;
            recovery_durations.extend(is_reset.then_some(recovery_duration));
        }
        print_latencies(&format!("from {kind} to unschedulable"), durations);
    }
    print_latencies("from the end of a reset to schedulable", recovery_durations);
    Ok(())
}
