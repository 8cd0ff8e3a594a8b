//! Schedules the worker sessions that poll the GPUs, and turns their messages into observations.
//!
//! An NVML session holds GPUs open, which blocks an upgrade of the NVIDIA driver. Only GPUs that
//! claims already hold open get a persistent session, with Xid events. The others get periodic
//! one-shot sessions.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::Duration,
};

use kerf_api::{PciAddress, health::FaultCode};
use kerf_nvml::{
    DetectedFault, Telemetry, TimeoutSupervisor, WorkerMessage, WorkerProcess, WorkerRequest,
    XidEvent,
};
use tokio::{sync::mpsc, time::Instant};
use tokio_util::sync::CancellationToken;

/// This interval, the slow-call timeout and one monitor tick add up to less than 5 s.
const POLL_INTERVAL: Duration = Duration::from_millis(2400);
/// Slow one-shot sessions, as without persistence mode, take at most 1/20 of the wall time.
const DUTY_CYCLE_DIVISOR: u32 = 20;
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Default, PartialEq)]
pub struct PollTargets {
    pub library: PathBuf,
    pub module_instance_id: u64,
    /// Added to every timeout. It is zero unless a GPU has persistence mode off.
    pub open_allowance: Duration,
    pub busy: BTreeSet<PciAddress>,
    pub idle: BTreeSet<PciAddress>,
    /// GPUs that must be closed. A session can hold any GPU open, so adding one restarts them all.
    pub to_release: BTreeSet<PciAddress>,
}

pub enum HealthObservation {
    PollResult {
        address: PciAddress,
        faults: Vec<DetectedFault>,
    },
    Xid(XidEvent),
    Telemetry {
        address: PciAddress,
        telemetry: Telemetry,
    },
}

pub struct SessionMessage {
    session_id: u64,
    event: SessionEvent,
}

enum SessionEvent {
    Message(WorkerMessage),
    Exited { last_stderr_line: String },
}

/// A session that the poller has registered, and that the caller must run.
pub struct SessionLaunch {
    session_id: u64,
    request: WorkerRequest,
    cancellation: CancellationToken,
}

impl SessionLaunch {
    /// Runs the worker until it exits or the session is cancelled, and forwards its messages.
    pub async fn run(self, sender: mpsc::Sender<SessionMessage>) {
        let Self {
            session_id,
            request,
            cancellation,
        } = self;
        let forward_messages = async {
            let mut worker = WorkerProcess::spawn(&request)?;
            while let Some(Some(message)) = cancellation
                .run_until_cancelled(worker.receive_message())
                .await
            {
                let _ = sender
                    .send(SessionMessage {
                        session_id,
                        event: SessionEvent::Message(message),
                    })
                    .await;
            }
            worker.terminate().await
        };
        let last_stderr_line = forward_messages
            .await
            .unwrap_or_else(|error| format!("cannot run the NVML worker: {error}"));
        let _ = sender
            .send(SessionMessage {
                session_id,
                event: SessionEvent::Exited { last_stderr_line },
            })
            .await;
    }
}

struct Session {
    is_persistent: bool,
    /// The GPUs for which the worker may still send a result.
    addresses: BTreeSet<PciAddress>,
    /// Set until the worker's first message about a GPU.
    is_initializing: bool,
    start_time: Instant,
    /// The latency of the fastest GPU. A hung GPU must not reduce the poll rate of the others.
    first_result_latency: Option<Duration>,
    cancellation: CancellationToken,
}

/// Does no I/O, and reads the time only from its `now` parameters.
pub struct HealthPoller {
    supervisor: TimeoutSupervisor,
    targets: PollTargets,
    sessions: BTreeMap<u64, Session>,
    last_session_id: u64,
    next_poll_time: Instant,
    last_poll_latency: Duration,
}

impl HealthPoller {
    pub fn new(nvml_timeout: Duration, now: Instant) -> Self {
        Self {
            supervisor: TimeoutSupervisor::new(nvml_timeout),
            targets: PollTargets::default(),
            sessions: BTreeMap::new(),
            last_session_id: 0,
            next_poll_time: now,
            last_poll_latency: Duration::ZERO,
        }
    }

    /// Whether a worker may have a GPU open.
    pub fn has_sessions(&self) -> bool {
        !self.sessions.is_empty()
    }

    /// Cancels all sessions and schedules a poll, so that no later poll result predates this call.
    pub fn restart_sessions(&mut self, now: Instant) {
        self.cancel_sessions(|_| true);
        self.next_poll_time = now;
    }

    fn cancel_sessions(&mut self, predicate: impl Fn(&Session) -> bool) {
        for session in self
            .sessions
            .values_mut()
            .filter(|session| !session.cancellation.is_cancelled() && predicate(session))
        {
            session.cancellation.cancel();
            // A worker that is blocked in the kernel survives SIGKILL. Its GPU stays assigned to the
            // session, because another worker would block too.
            for address in Vec::from_iter(
                session
                    .addresses
                    .extract_if(.., |address| !self.supervisor.has_timed_out(address)),
            ) {
                self.supervisor.finish_call(&address);
            }
        }
    }

    pub fn set_targets(&mut self, targets: PollTargets, now: Instant) {
        if self.targets.library != targets.library
            || self.targets.module_instance_id != targets.module_instance_id
            || !targets.to_release.is_subset(&self.targets.to_release)
        {
            self.restart_sessions(now);
        } else if self.targets.busy != targets.busy {
            self.cancel_sessions(|session| session.is_persistent);
            self.next_poll_time = now;
        }
        self.supervisor.open_allowance = Some(targets.open_allowance);
        self.supervisor.retain_calls(|address| {
            targets.busy.contains(address) || targets.idle.contains(address)
        });
        self.targets = targets;
    }

    pub fn start_due_sessions(&mut self, now: Instant) -> Vec<SessionLaunch> {
        if now < self.next_poll_time {
            return Vec::new();
        }
        self.next_poll_time = now + POLL_INTERVAL;
        let is_unassigned = |address: &&PciAddress| {
            self.sessions
                .values()
                .all(|session| !session.addresses.contains(*address))
        };
        let mut persistent =
            BTreeSet::from_iter(self.targets.busy.iter().filter(is_unassigned).cloned());
        let mut one_shot =
            BTreeSet::from_iter(self.targets.idle.iter().filter(is_unassigned).cloned());
        let mut active = self
            .sessions
            .values()
            .filter(|session| !session.cancellation.is_cancelled());
        if active.clone().any(|session| session.is_persistent) {
            one_shot.append(&mut persistent);
        }
        // Without persistence mode, overlapping sessions would keep the kernel module busy opening GPUs.
        if active.any(|session| {
            !session.is_persistent && now - session.start_time < self.targets.open_allowance
        }) {
            one_shot.clear();
        }
        let mut launches = Vec::from_iter(self.register_session(persistent, true, now));
        launches.extend(self.register_session(one_shot, false, now));
        launches
    }

    fn register_session(
        &mut self,
        addresses: BTreeSet<PciAddress>,
        is_persistent: bool,
        now: Instant,
    ) -> Option<SessionLaunch> {
        if addresses.is_empty() {
            return None;
        }
        self.last_session_id += 1;
        let request = WorkerRequest::WatchHealth {
            library: self.targets.library.clone(),
            addresses: addresses.iter().cloned().collect(),
            interval: is_persistent.then_some(POLL_INTERVAL),
        };
        let cancellation = CancellationToken::new();
        let session = Session {
            is_persistent,
            addresses,
            is_initializing: true,
            start_time: now,
            first_result_latency: None,
            cancellation: cancellation.clone(),
        };
        self.sessions.insert(self.last_session_id, session);
        Some(SessionLaunch {
            session_id: self.last_session_id,
            request,
            cancellation,
        })
    }

    /// Returns a fault for each call that has timed out since the last invocation.
    pub fn find_timeouts(&mut self, now: Instant) -> Vec<HealthObservation> {
        let gpu_count = self.targets.busy.len() + self.targets.idle.len();
        let calls = self
            .supervisor
            .find_timed_out_calls(gpu_count, now)
            .into_iter();
        let mut observations =
            Vec::from_iter(calls.map(|call| build_observation(call.address, call.fault)));
        for session in self
            .sessions
            .values_mut()
            .filter(|session| session.is_initializing)
        {
            if let Some(fault) = self
                .supervisor
                .check_initialization(now - session.start_time)
            {
                session.is_initializing = false;
                observations.extend(
                    session
                        .addresses
                        .iter()
                        .map(|address| build_observation(address.clone(), fault.clone())),
                );
            }
        }
        observations
    }

    pub fn handle_message(
        &mut self,
        SessionMessage { session_id, event }: SessionMessage,
        now: Instant,
    ) -> Vec<HealthObservation> {
        let Some(session) = self.sessions.get_mut(&session_id) else {
            return Vec::new();
        };
        let message = match event {
            SessionEvent::Message(message) => message,
            SessionEvent::Exited { last_stderr_line } => {
                return self.handle_worker_exit(session_id, last_stderr_line, now);
            }
        };
        match message {
            WorkerMessage::Xid(event) => return vec![HealthObservation::Xid(event)],
            _ if session.cancellation.is_cancelled() => {}
            WorkerMessage::CallInFlight {
                address: Some(address),
                name,
                elapsed,
            } => {
                session.is_initializing = false;
                self.supervisor.record_call(address, name, now - elapsed);
            }
            WorkerMessage::Telemetry { address, telemetry } => {
                return vec![HealthObservation::Telemetry { address, telemetry }];
            }
            WorkerMessage::PollResult {
                address,
                faults,
                is_final,
            } => {
                session.is_initializing = false;
                session
                    .first_result_latency
                    .get_or_insert(now - session.start_time);
                self.supervisor.finish_call(&address);
                if is_final {
                    session.addresses.remove(&address);
                }
                return vec![HealthObservation::PollResult { address, faults }];
            }
            _ => {}
        }
        Vec::new()
    }

    fn handle_worker_exit(
        &mut self,
        session_id: u64,
        last_stderr_line: String,
        now: Instant,
    ) -> Vec<HealthObservation> {
        let Some(session) = self
            .sessions
            .remove(&session_id)
            .filter(|session| !session.cancellation.is_cancelled())
        else {
            return Vec::new();
        };
        let duration = now - session.start_time;
        if !session.is_persistent && !self.targets.open_allowance.is_zero() {
            let delay = (duration * DUTY_CYCLE_DIVISOR).min(MAX_POLL_INTERVAL);
            self.next_poll_time = self.next_poll_time.max(now + delay);
        } else if !session.is_persistent {
            // Use the lower of the last two latencies, so that one slow poll causes no delay.
            let latency = session.first_result_latency.unwrap_or(duration);
            let previous_latency = std::mem::replace(&mut self.last_poll_latency, latency);
            let interval =
                (latency.min(previous_latency) * DUTY_CYCLE_DIVISOR).min(MAX_POLL_INTERVAL);
            self.next_poll_time = self.next_poll_time.max(session.start_time + interval);
        }
        self.supervisor
            .retain_calls(|address| !session.addresses.contains(address));
        let detail = if last_stderr_line.is_empty() {
            "NVML crashed".into()
        } else {
            last_stderr_line
        };
        let fault = DetectedFault {
            fault_code: FaultCode::UNREADABLE,
            detail,
        };
        session
            .addresses
            .into_iter()
            .map(|address| build_observation(address, fault.clone()))
            .collect()
    }
}

fn build_observation(address: PciAddress, fault: DetectedFault) -> HealthObservation {
    HealthObservation::PollResult {
        address,
        faults: vec![fault],
    }
}

#[cfg(test)]
mod tests;
