//! Caches each GPU's latest telemetry, so that a scrape never waits for NVML.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use kerf_api::{ClaimUid, GpuIndex};
use kerf_nvml::Telemetry;

use crate::{host_fs::HostFs, process_claims::list_process_claims};

/// Exceeds the longest poll interval, which applies to a node without persistence mode.
const SAMPLE_TTL: Duration = Duration::from_secs(90);

#[derive(Default)]
pub struct TelemetryCache(Mutex<BTreeMap<GpuIndex, Arc<Sample>>>);

pub struct Sample {
    timestamp: Instant,
    pub telemetry: Telemetry,
    /// The share claims that each process has mounted, by PID. Unreadable processes are absent.
    shares: BTreeMap<u32, Vec<ClaimUid>>,
}

impl TelemetryCache {
    pub fn insert_sample(&self, host: &HostFs, gpu: GpuIndex, telemetry: Telemetry) {
        let previous = self.get_sample(gpu);
        let pids = [
            &telemetry.memory_by_process,
            &telemetry.utilization_by_process,
        ]
        .into_iter()
        .flatten()
        .flat_map(BTreeMap::keys);
        let known = |pid| {
            previous
                .as_ref()
                .and_then(|previous| previous.shares.get(&pid).cloned())
        };
        let shares = pids
            .filter_map(|&pid| Some((pid, known(pid).or_else(|| list_process_claims(host, pid))?)))
            .collect();
        let sample = Sample {
            timestamp: Instant::now(),
            telemetry,
            shares,
        };
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(gpu, sample.into());
    }

    pub fn get_sample(&self, gpu: GpuIndex) -> Option<Arc<Sample>> {
        let samples = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        samples
            .get(&gpu)
            .filter(|sample| sample.timestamp.elapsed() < SAMPLE_TTL)
            .cloned()
    }
}

impl Sample {
    /// Sums `by_process` over the processes of `claim`. If it has none, returns zero only if every
    /// process could be attributed.
    pub fn sum_for_claim(
        &self,
        claim: &ClaimUid,
        by_process: &Option<BTreeMap<u32, u64>>,
    ) -> Option<u64> {
        let by_process = by_process.as_ref()?;
        let own = by_process.iter().filter(|(pid, _)| {
            self.shares
                .get(pid)
                .is_some_and(|shares| shares.contains(claim))
        });
        let sum = own.map(|(_, amount)| *amount).reduce(u64::saturating_add);
        sum.or(by_process
            .keys()
            .all(|pid| self.shares.contains_key(pid))
            .then_some(0))
    }
}
