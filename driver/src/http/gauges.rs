//! Renders the metrics, with gauges that are computed at each scrape.

use std::sync::LazyLock;

use kerf_api::{
    Bytes, Percent,
    driver_http::{ClaimUsage, GpuUsage, Usage},
    health::HealthState,
};
use kerf_telemetry::metrics::Scrape;

use crate::metrics::{CALL_DURATIONS, PUBLISH_ERRORS};

type Series<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

fn convert_bytes(amount: Option<Bytes>) -> Option<f64> {
    amount.map(|amount| amount.0 as f64)
}

fn convert_percent(amount: Option<Percent>) -> Option<f64> {
    amount.map(|amount| amount.0 as f64 / 100.0)
}

const GPU_SERIES: [Series<GpuUsage>; 6] = [
    (
        "kerf_gpu_memory_bytes",
        "Memory that workloads can use.",
        |gpu| convert_bytes(gpu.memory),
    ),
    ("kerf_gpu_memory_used_bytes", "Memory in use.", |gpu| {
        convert_bytes(gpu.gauges.memory_used)
    }),
    (
        "kerf_gpu_utilization_ratio",
        "The part of the time in which a kernel ran.",
        |gpu| convert_percent(gpu.gauges.utilization),
    ),
    (
        "kerf_gpu_temperature_celsius",
        "The temperature of the die.",
        |gpu| gpu.gauges.celsius.map(f64::from),
    ),
    (
        "kerf_gpu_power_watts",
        "The power that the card draws.",
        |gpu| gpu.gauges.milliwatts.map(|power| f64::from(power) / 1e3),
    ),
    (
        "kerf_gpu_in_service",
        "1 if all of the GPU is on offer.",
        |gpu| Some(gpu.state.is_in_service().into()),
    ),
];

const CLAIM_SERIES: [Series<ClaimUsage>; 6] = [
    ("kerf_claim_memory_used_bytes", "Memory in use.", |claim| {
        convert_bytes(claim.memory_used)
    }),
    (
        "kerf_claim_memory_limit_bytes",
        "Memory that the claim may use.",
        |claim| convert_bytes(Some(claim.memory_limit)),
    ),
    (
        "kerf_claim_utilization_ratio",
        "The part of the GPU's time that the claim had.",
        |claim| convert_percent(claim.utilization),
    ),
    (
        "kerf_claim_cores_limit_ratio",
        "The claim's cap on the GPU's time.",
        |claim| convert_percent(claim.cores_limit),
    ),
    (
        "kerf_claim_throttled_seconds_total",
        "How long launches waited for the cap, over all threads.",
        |claim| claim.throttled_seconds,
    ),
    (
        "kerf_claim_allocations_refused_total",
        "Allocations that the limit refused.",
        |claim| claim.allocations_refused.map(|count| count as f64),
    ),
];

pub fn render_metrics(Usage { gpus, claims }: &Usage) -> String {
    LazyLock::force(&CALL_DURATIONS);
    LazyLock::force(&PUBLISH_ERRORS);
    let mut scrape = Scrape::default();
    for (name, help, value) in GPU_SERIES {
        let labels = |gpu: &GpuUsage| {
            [
                gpu.index.to_string(),
                gpu.uuid.iter().map(ToString::to_string).collect(),
                gpu.model.clone().unwrap_or_default(),
            ]
        };
        scrape.add(
            name,
            help,
            ["gpu", "uuid", "model"],
            gpus.iter().map(|gpu| (labels(gpu), value(gpu))),
        );
    }
    let states = gpus.iter().flat_map(|gpu| {
        HealthState::ALL.map(|state| {
            (
                [gpu.index.to_string(), state.to_string()],
                Some((state == gpu.state).into()),
            )
        })
    });
    scrape.add(
        "kerf_gpu_state",
        "1 for the state that the GPU is in.",
        ["gpu", "state"],
        states,
    );
    for (name, help, value) in CLAIM_SERIES {
        let labels = |used: &ClaimUsage| {
            [
                used.namespace.clone(),
                used.claim.clone(),
                used.pods.join(","),
                used.gpu.clone(),
                used.device.clone(),
            ]
        };
        scrape.add(
            name,
            help,
            ["namespace", "claim", "pod", "gpu", "device"],
            claims.iter().map(|claim| (labels(claim), value(claim))),
        );
    }
    scrape.render()
}
