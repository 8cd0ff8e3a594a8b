//! The driver's counters and histograms. `http` renders them, together with the gauges.

use std::sync::LazyLock;

use kerf_telemetry::metrics::build_latency_buckets;
use prometheus::{
    HistogramVec, IntCounter, IntCounterVec, register_histogram_vec, register_int_counter,
    register_int_counter_vec,
};

pub static CALL_DURATIONS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let help = "How long the kubelet's calls took, for each claim.";
    let calls = register_histogram_vec!(
        "kerf_driver_call_duration_seconds",
        help,
        &["operation", "result"],
        build_latency_buckets()
    );
    let calls = calls.expect("it is registered once");
    // A series that first appears at 1 shows no increase.
    for labels in ["prepare", "unprepare"]
        .into_iter()
        .flat_map(|operation| [[operation, "ok"], [operation, "error"]])
    {
        calls.with_label_values(&labels);
    }
    calls
});
pub static FAULT_COUNTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    register_int_counter_vec!(
        "kerf_gpu_faults_total",
        "Faults and warnings that were found.",
        &["gpu", "symptom"]
    )
    .expect("it is registered once")
});
pub static PUBLISH_ERRORS: LazyLock<IntCounter> = LazyLock::new(|| {
    register_int_counter!(
        "kerf_driver_publish_errors_total",
        "Failures to publish the node's GPUs."
    )
    .expect("it is registered once")
});
