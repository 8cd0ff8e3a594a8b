//! Stops evictions and resets when many GPUs fail together, which usually has a common cause
//! outside the GPUs.
//!
//! The state is computed from the faults alone, so it survives controller restarts and closes when
//! enough are resolved.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kerf_api::health::{FaultAction, Health};

use super::limits::RepairLimits;

const FAILURE_WINDOW: Duration = Duration::from_secs(300);

/// Returns the start time of the earliest non-synthetic fault that requires an eviction or a reset.
pub fn find_failure_time(health: &Health) -> Option<Timestamp> {
    let counted = health.list_faults_to_repair().filter(|fault| {
        !fault.code.is_synthetic()
            && (fault.action == FaultAction::Reset || fault.code.stops_workloads())
    });
    counted.map(|fault| fault.since.0).min()
}

pub fn is_circuit_breaker_open(
    mut failure_times: Vec<Timestamp>,
    gpu_count: usize,
    limits: &RepairLimits,
) -> bool {
    let threshold = limits
        .breaker_gpus
        .get()
        .max((gpu_count * limits.breaker_percent).div_ceil(100));
    failure_times.sort();
    failure_times
        .windows(threshold)
        .any(|window| window[threshold - 1] <= window[0] + FAILURE_WINDOW)
}
