//! Times the translation webhook as the API server sees it, while pods are created. It runs on a fresh node.

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kerf_benchmarks::report::print_row;
use kerf_tests::{command::run_command, objects::build_pod_with_limits};
use kube::Api;
use serde_json::{from_value, json};

const POD_COUNT: usize = 200;

/// The API server's cumulative metrics for the translation webhook.
struct WebhookMetrics {
    call_count: f64,
    total_seconds: f64,
    within_5ms_count: f64,
    within_25ms_count: f64,
}

fn read_webhook_metrics() -> WebhookMetrics {
    let metrics =
        run_command(std::process::Command::new("kubectl").args(["get", "--raw", "/metrics"]));
    let webhook_lines = Vec::from_iter(metrics.lines().filter(|line| {
        line.starts_with("apiserver_admission_webhook_admission_duration_seconds")
            && line.contains("translate-unserved")
    }));
    let sum_series = |pattern: &str| -> f64 {
        webhook_lines
            .iter()
            .filter(|line| line.contains(pattern))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    };
    WebhookMetrics {
        call_count: sum_series("_count{"),
        total_seconds: sum_series("_sum{"),
        within_5ms_count: sum_series(r#"le="0.005""#),
        within_25ms_count: sum_series(r#"le="0.025""#),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let pods = Api::<Pod>::default_namespaced(kube::Client::try_default().await?);
    for concurrency in [1, POD_COUNT] {
        let before = read_webhook_metrics();
        let create_pod = async |index| {
            let mut pod = build_pod_with_limits(
                &format!("p-{concurrency}-{index}"),
                json!({"nvidia.com/gpu": "1", "nvidia.com/gpumem": "3000", "nvidia.com/gpucores": "30"}),
            );
            // Running the pods would compete for CPU with the webhook.
            pod["spec"]["schedulerName"] = "none".into();
            anyhow::Ok(
                pods.create(&Default::default(), &from_value(pod)?)
                    .await
                    .map(drop)?,
            )
        };
        stream::iter(0..POD_COUNT)
            .map(create_pod)
            .buffer_unordered(concurrency)
            .try_collect::<()>()
            .await?;
        let after = read_webhook_metrics();
        let call_count = after.call_count - before.call_count;
        let summary = format!(
            "mean {:.2} ms; {:.0}% within 5 ms, {:.0}% within 25 ms",
            1e3 * (after.total_seconds - before.total_seconds) / call_count,
            100.0 * (after.within_5ms_count - before.within_5ms_count) / call_count,
            100.0 * (after.within_25ms_count - before.within_25ms_count) / call_count
        );
        print_row(
            &format!("translation of {POD_COUNT} pods, {concurrency} at once"),
            summary,
        );
    }
    Ok(())
}
