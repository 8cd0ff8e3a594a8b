//! Scrapes the controller's and the API server's metrics.

use std::{collections::BTreeMap, time::Duration};

use kerf_benchmarks::shell::run_shell;

const CYCLE_DURATION_METRIC: &str = "kerf_controller_pass_duration_seconds";

/// Sample values, keyed by metric name and labels.
pub struct MetricsSnapshot(BTreeMap<String, f64>);

impl MetricsSnapshot {
    async fn from_script(script: String) -> anyhow::Result<Self> {
        let text = tokio::task::spawn_blocking(move || run_shell(&script)).await??;
        let parse_sample = |line: &str| {
            line.rsplit_once(' ')
                .and_then(|(name, value)| Some((name.into(), value.parse().ok()?)))
        };
        Ok(Self(text.lines().filter_map(parse_sample).collect()))
    }

    pub async fn scrape_controller(address: &str) -> anyhow::Result<Self> {
        Self::from_script(format!(
            "timeout 5 busybox wget -qO- http://{address}:8080/metrics"
        ))
        .await
    }

    pub async fn scrape_api_server() -> anyhow::Result<Self> {
        Self::from_script("kubectl get --raw /metrics | grep ^apiserver_request_total".into()).await
    }

    pub fn get(&self, name: &str) -> f64 {
        self.0.get(name).copied().unwrap_or_default()
    }

    pub fn subtract(&self, before: &Self) -> Self {
        Self(
            self.0
                .iter()
                .map(|(name, value)| (name.clone(), value - before.get(name)))
                .collect(),
        )
    }

    pub fn count_pending_pods(&self) -> usize {
        self.0
            .iter()
            .filter(|(name, _)| name.starts_with("kerf_cluster_pods_pending"))
            .map(|(_, pods)| *pods as usize)
            .sum()
    }

    pub fn describe_planning_cycles(&self) -> String {
        let count = self.get(&format!("{CYCLE_DURATION_METRIC}_count"));
        let parse_p99_bound = |(name, cycle_count): (&String, &f64)| {
            let seconds: f64 = name
                .strip_prefix(CYCLE_DURATION_METRIC)?
                .split('"')
                .nth(1)?
                .parse()
                .ok()?;
            (*cycle_count >= 0.99 * count).then_some(seconds)
        };
        let p99 = self
            .0
            .iter()
            .filter_map(parse_p99_bound)
            .fold(f64::INFINITY, f64::min);
        let mean = Duration::from_secs_f64(
            self.get(&format!("{CYCLE_DURATION_METRIC}_sum")) / count.max(1.0),
        );
        format!(
            "{count} passes, mean {mean:.2?}, 99% within {} ms",
            p99 * 1e3
        )
    }

    /// Lists the series that count writes, including dry runs and excluding writes to Leases.
    pub fn list_writes(&self) -> Vec<&str> {
        let is_write = |name: &str| {
            ["POST", "PUT", "PATCH", "APPLY", "DELETE"]
                .iter()
                .any(|verb| name.contains(&format!("verb=\"{verb}")))
        };
        let nonzero_series = self
            .0
            .iter()
            .filter(|(_, count)| **count > 0.0)
            .map(|(name, _)| &**name);
        nonzero_series
            .filter(|name| is_write(name) && !name.contains(r#"resource="leases""#))
            .collect()
    }
}
