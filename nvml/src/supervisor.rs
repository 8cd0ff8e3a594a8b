//! Tracks the NVML calls in flight, and decides when one has timed out.

use std::{collections::BTreeMap, time::Duration};

use kerf_api::{PciAddress, health::FaultCode};
use tokio::time::{Instant, timeout};

use crate::{
    process::WorkerProcess,
    protocol::{DetectedFault, WorkerMessage},
};

const SLOW_CALL_TIMEOUT: Duration = Duration::from_secs(2);
const STRAGGLER_TIMEOUT: Duration = Duration::from_secs(3);

/// Returns the time added to every timeout when `gpu_count` GPUs have persistence mode off.
///
/// The kernel module initialises such a GPU whenever it is opened, and other calls can block
/// meanwhile. Eight GPUs have been measured at 25 s.
pub fn compute_open_allowance(gpu_count: usize) -> Duration {
    if gpu_count == 0 {
        Duration::ZERO
    } else {
        Duration::from_secs(10 + 5 * gpu_count as u64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimeoutKind {
    /// A polled GPU is reported as slow.
    Slow,
    /// A query stops waiting for a GPU after another GPU has answered.
    Straggler,
    /// The call is considered hung.
    Hung,
}

pub struct TimedOutCall {
    pub address: PciAddress,
    pub fault: DetectedFault,
}

/// The worker sent no message for this duration.
pub(crate) struct ReceiveTimeout(pub Duration);

struct Call {
    name: String,
    start_time: Instant,
    /// The last timeout that was reported for this call.
    exceeded: Option<TimeoutKind>,
}

pub struct TimeoutSupervisor {
    pub(crate) hung_timeout: Duration,
    /// Added to every timeout. `None` while the persistence mode is unknown.
    pub open_allowance: Option<Duration>,
    calls: BTreeMap<PciAddress, Call>,
    /// The last call that served all GPUs, such as `nvmlInit`.
    shared_call_name: Option<String>,
}

impl TimeoutSupervisor {
    pub fn new(hung_timeout: Duration) -> Self {
        Self {
            hung_timeout,
            open_allowance: None,
            calls: BTreeMap::new(),
            shared_call_name: None,
        }
    }

    pub fn get_timeout(&self, kind: TimeoutKind) -> Duration {
        let base = match kind {
            TimeoutKind::Slow => SLOW_CALL_TIMEOUT,
            TimeoutKind::Straggler => STRAGGLER_TIMEOUT.min(self.hung_timeout),
            TimeoutKind::Hung => self.hung_timeout,
        };
        base + self.open_allowance.unwrap_or_default()
    }

    /// A call that has timed out is kept until `finish_call`, so that its timer does not restart.
    pub fn record_call(&mut self, address: PciAddress, name: String, start_time: Instant) {
        if self
            .calls
            .get(&address)
            .is_none_or(|call| call.exceeded.is_none())
        {
            self.calls.insert(
                address,
                Call {
                    name,
                    start_time,
                    exceeded: None,
                },
            );
        }
    }

    pub fn finish_call(&mut self, address: &PciAddress) {
        self.calls.remove(address);
    }

    pub fn has_timed_out(&self, address: &PciAddress) -> bool {
        self.calls
            .get(address)
            .is_some_and(|call| call.exceeded.is_some())
    }

    pub fn retain_calls(&mut self, predicate: impl Fn(&PciAddress) -> bool) {
        self.calls.retain(|address, _| predicate(address));
    }

    /// Returns the calls that have become slow or hung since the last invocation. `gpu_count` is
    /// the number of polled GPUs.
    pub fn find_timed_out_calls(&mut self, gpu_count: usize, now: Instant) -> Vec<TimedOutCall> {
        // One GPU can hold a lock that blocks all of them, and then the faulty one is unknown.
        let are_all_blocked = self.calls.len() > 1 && self.calls.len() == gpu_count;
        let slow_timeout = self.get_timeout(TimeoutKind::Slow);
        let hung_timeout = self.get_timeout(TimeoutKind::Hung);
        let mut timed_out_calls = Vec::new();
        for (address, call) in &mut self.calls {
            let elapsed = now - call.start_time;
            let (kind, fault_code, timeout) = if elapsed >= hung_timeout && !are_all_blocked {
                (TimeoutKind::Hung, FaultCode::HUNG, hung_timeout)
            } else if elapsed >= slow_timeout && call.exceeded.is_none() {
                (TimeoutKind::Slow, FaultCode::SLOW, slow_timeout)
            } else {
                continue;
            };
            if call.exceeded.replace(kind) != Some(kind) {
                let fault = DetectedFault {
                    fault_code,
                    detail: describe_timeout(&call.name, timeout),
                };
                timed_out_calls.push(TimedOutCall {
                    address: address.clone(),
                    fault,
                });
            }
        }
        timed_out_calls
    }

    /// Returns the fault of a worker that has reached no GPU in `elapsed`, if that is too long.
    pub fn check_initialization(&self, elapsed: Duration) -> Option<DetectedFault> {
        (elapsed > self.get_timeout(TimeoutKind::Hung)).then(|| DetectedFault {
            fault_code: FaultCode::SLOW,
            detail: "nvmlInit did not return".into(),
        })
    }

    /// Returns the next message other than `CallInFlight`, or `None` once `worker` has exited.
    /// Every message restarts the timeout.
    pub(crate) async fn receive_result(
        &mut self,
        worker: &mut WorkerProcess,
        kind: TimeoutKind,
    ) -> Result<Option<WorkerMessage>, ReceiveTimeout> {
        let duration = self.get_timeout(kind);
        loop {
            match timeout(duration, worker.receive_message())
                .await
                .map_err(|_| ReceiveTimeout(duration))?
            {
                Some(WorkerMessage::CallInFlight {
                    address: Some(address),
                    name,
                    elapsed,
                }) => {
                    self.record_call(address, name, Instant::now() - elapsed);
                }
                Some(WorkerMessage::CallInFlight { name, .. }) => {
                    self.shared_call_name = Some(name)
                }
                other => return Ok(other),
            }
        }
    }

    pub(crate) fn get_call_name(&self, address: &PciAddress) -> &str {
        let name = self
            .calls
            .get(address)
            .map(|call| &call.name)
            .or(self.shared_call_name.as_ref());
        name.map_or("loading NVML", String::as_str)
    }

    pub(crate) fn clear_calls(&mut self) {
        self.calls.clear();
        self.shared_call_name = None;
    }
}

pub(crate) fn describe_timeout(call_name: &str, timeout: Duration) -> String {
    format!(
        "{call_name} did not return within {}",
        humantime::format_duration(timeout)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the fault code of a call that has run for `seconds`, with the default timeout.
    fn classify_call(non_persistent_count: usize, seconds: u64) -> Option<FaultCode> {
        let mut supervisor = TimeoutSupervisor::new(Duration::from_secs(20));
        supervisor.open_allowance = Some(compute_open_allowance(non_persistent_count));
        let start_time = Instant::now();
        supervisor.record_call(
            "0000:1a:00.0".parse().unwrap(),
            "nvmlDeviceGetUUID".into(),
            start_time,
        );
        let mut calls =
            supervisor.find_timed_out_calls(1, start_time + Duration::from_secs(seconds));
        calls.pop().map(|call| call.fault.fault_code)
    }

    #[test]
    fn timeouts_are_extended_only_without_persistence_mode() {
        let expected = [None, Some(FaultCode::SLOW), Some(FaultCode::HUNG)];
        assert_eq!(
            [1, 2, 20].map(|seconds| classify_call(0, seconds)),
            expected
        );
        assert_eq!(
            [25, 52, 70].map(|seconds| classify_call(8, seconds)),
            expected
        );
    }
}
