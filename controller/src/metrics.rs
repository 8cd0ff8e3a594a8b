//! The controller's metrics. Only the leader reports the cluster-wide ones.

use std::{
    collections::BTreeMap,
    fmt,
    net::SocketAddr,
    sync::{LazyLock, Mutex, PoisonError},
    time::Duration,
};

use axum::{Router, routing::get};
use kerf_api::health::RepairStep;
use kerf_planner::{
    actions::{Actions, PendingReason},
    cycle::Planner,
    display::SerializedName,
    nodes::{ClusterTotals, ModelMetric},
};
use kerf_telemetry::metrics::Scrape;
use prometheus::{
    Histogram, HistogramVec, IntCounterVec, register_histogram, register_histogram_vec,
    register_int_counter_vec,
};
use tokio::net::TcpListener;

const REGISTERED_ONCE: &str = "each metric is registered once";

pub static CYCLE_DURATION: LazyLock<Histogram> = LazyLock::new(|| {
    let buckets = vec![
        1e-4, 2.5e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1, 0.25, 1.0, 5.0,
    ];
    register_histogram!(
        "kerf_controller_pass_duration_seconds",
        "Duration of a planning cycle.",
        buckets
    )
    .expect(REGISTERED_ONCE)
});
static WEBHOOK_DURATION: LazyLock<HistogramVec> = LazyLock::new(|| {
    let buckets = vec![1e-4, 2.5e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.05, 0.25, 1.0];
    register_histogram_vec!(
        "kerf_webhook_duration_seconds",
        "Duration of an admission request.",
        &["hook", "result"],
        buckets
    )
    .expect(REGISTERED_ONCE)
});
static API_ERRORS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    register_int_counter_vec!(
        "kerf_controller_errors_total",
        "Requests to the API server that failed.",
        &["action"]
    )
    .expect(REGISTERED_ONCE)
});
static REPAIR_STEPS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    register_int_counter_vec!(
        "kerf_repair_steps_total",
        "Steps that repairs have entered.",
        &["step"]
    )
    .expect(REGISTERED_ONCE)
});

/// The values of the `hook` label.
#[derive(Clone, Copy)]
pub enum WebhookLabel {
    Claims,
    TranslatedPods,
    Translate,
    VisibleDevices,
    Gate,
    CheckAllocations,
    Check,
}

impl WebhookLabel {
    fn as_str(self) -> &'static str {
        match self {
            Self::Claims => "claims",
            Self::TranslatedPods => "marked",
            Self::Translate => "translate",
            Self::VisibleDevices => "door",
            Self::Gate => "gate",
            Self::CheckAllocations => "check/allocations",
            Self::Check => "check",
        }
    }
}

/// The values of the `result` label.
#[derive(Clone, Copy)]
pub enum AdmissionResult {
    Allowed,
    Denied,
}

impl AdmissionResult {
    fn as_str(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Denied => "denied",
        }
    }
}

/// An API request of the executor. The text is the value of the `action` label, and follows "cannot" in logs.
#[derive(Clone, Copy)]
pub enum ApiAction {
    PatchGpuNode,
    LabelClaim,
    SetNodeCondition,
    UpdateQuotaStatus,
    RemoveSchedulingGate,
    SendEvent,
}

impl fmt::Display for ApiAction {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

impl ApiAction {
    fn as_str(self) -> &'static str {
        match self {
            Self::PatchGpuNode => "write a GpuNode",
            Self::LabelClaim => "label a claim",
            Self::SetNodeCondition => "set a node's condition",
            Self::UpdateQuotaStatus => "update a quota's status",
            Self::RemoveSchedulingGate => "remove a pod's gate",
            Self::SendEvent => "send an event",
        }
    }
}

/// `webhook` is `None` for an unknown path.
pub fn observe_webhook(webhook: Option<WebhookLabel>, result: AdmissionResult, elapsed: Duration) {
    let labels = [webhook.map_or("", WebhookLabel::as_str), result.as_str()];
    WEBHOOK_DURATION
        .with_label_values(&labels)
        .observe(elapsed.as_secs_f64());
}

/// A success adds 0, so that the series exists before the first failure.
pub fn count_api_result(action: ApiAction, has_failed: bool) {
    API_ERRORS
        .with_label_values(&[action.as_str()])
        .inc_by(has_failed.into());
}

pub fn count_repair_step(step: RepairStep) {
    REPAIR_STEPS
        .with_label_values(&[SerializedName(step).to_string()])
        .inc();
}

static CLUSTER_METRICS: Mutex<Option<ClusterMetrics>> = Mutex::new(None);

/// The cluster-wide metrics of the latest planning cycle.
#[derive(Clone)]
pub struct ClusterMetrics {
    totals: ClusterTotals,
    pending: BTreeMap<PendingReason, usize>,
    is_circuit_breaker_open: bool,
}

impl ClusterMetrics {
    pub fn from_cycle(planner: &Planner, actions: &Actions) -> Self {
        let mut pending = BTreeMap::new();
        planner
            .list_pending_reasons()
            .for_each(|reason| *pending.entry(reason).or_default() += 1);
        Self {
            totals: planner.totals().clone(),
            pending,
            is_circuit_breaker_open: actions.is_circuit_breaker_open,
        }
    }
}

/// `cluster_metrics` is `None` if this replica is not the leader.
pub fn publish(cluster_metrics: Option<ClusterMetrics>) {
    *CLUSTER_METRICS
        .lock()
        .unwrap_or_else(PoisonError::into_inner) = cluster_metrics;
}

const MODEL_METRICS: [(&str, &str, ModelMetric); 7] = [
    (
        "kerf_cluster_gpus",
        "GPUs that are known.",
        ModelMetric::Gpus,
    ),
    (
        "kerf_cluster_memory_bytes",
        "Allocatable GPU memory.",
        ModelMetric::Memory,
    ),
    (
        "kerf_cluster_memory_allocated_bytes",
        "Memory that claims hold.",
        ModelMetric::MemoryAllocated,
    ),
    (
        "kerf_cluster_memory_stranded_bytes",
        "Memory that no claim holds, and that no new claim could get.",
        ModelMetric::MemoryStranded,
    ),
    (
        "kerf_cluster_memory_out_of_service_bytes",
        "Memory that no claim holds, and that is out of service.",
        ModelMetric::MemoryOutOfService,
    ),
    (
        "kerf_cluster_cores",
        "Allocatable GPU time, in GPUs.",
        ModelMetric::Cores,
    ),
    (
        "kerf_cluster_cores_allocated",
        "GPU time that claims have reserved, in GPUs.",
        ModelMetric::CoresAllocated,
    ),
];

fn render_metrics() -> String {
    let mut scrape = Scrape::default();
    let cluster_metrics = CLUSTER_METRICS
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .clone();
    scrape.add(
        "kerf_controller_leader",
        "1 on the leader replica.",
        [],
        [([], Some(cluster_metrics.is_some().into()))],
    );
    let Some(ClusterMetrics {
        totals,
        pending,
        is_circuit_breaker_open,
    }) = cluster_metrics
    else {
        return scrape.render();
    };
    for (name, help, metric) in MODEL_METRICS {
        let unit = if matches!(metric, ModelMetric::Cores | ModelMetric::CoresAllocated) {
            100.0
        } else {
            1.0
        };
        let series = totals.list_models().map(|model| {
            (
                [model.into()],
                Some(totals.get_model_total(model, metric) as f64 / unit),
            )
        });
        scrape.add(name, help, ["model"], series);
    }
    let pending = PendingReason::ALL.map(|reason| {
        (
            [reason.to_string()],
            Some(pending.get(&reason).map_or(0.0, |count| *count as f64)),
        )
    });
    scrape.add(
        "kerf_cluster_pods_pending",
        "Pods that wait for GPUs.",
        ["cause"],
        pending,
    );
    scrape.add(
        "kerf_repair_breaker_open",
        "1 while evictions and resets are stopped.",
        [],
        [([], Some(is_circuit_breaker_open.into()))],
    );
    scrape.render()
}

pub async fn serve(address: SocketAddr) -> anyhow::Result<()> {
    Ok(axum::serve(
        TcpListener::bind(address).await?,
        Router::new().route("/metrics", get(async || render_metrics())),
    )
    .await?)
}
