use super::*;

/// A poller on a manual clock. GPUs are identified by PCI bus, and sessions are never run.
struct TestPoller {
    poller: HealthPoller,
    now: Instant,
}

fn get_address(bus: u32) -> PciAddress {
    format!("0000:{bus:02x}:00.0").parse().unwrap()
}

fn list_symptoms(observations: Vec<HealthObservation>) -> Vec<FaultCode> {
    let faults = observations
        .into_iter()
        .flat_map(|observation| match observation {
            HealthObservation::PollResult { faults, .. } => faults,
            _ => Vec::new(),
        });
    faults.map(|fault| fault.fault_code).collect()
}

impl TestPoller {
    fn new(busy: &[u32], idle: &[u32]) -> Self {
        let now = Instant::now();
        let mut poller = HealthPoller::new(Duration::from_secs(20), now);
        let [busy, idle] =
            [busy, idle].map(|buses| buses.iter().copied().map(get_address).collect());
        poller.set_targets(
            PollTargets {
                busy,
                idle,
                ..PollTargets::default()
            },
            now,
        );
        Self { poller, now }
    }

    fn start_sessions(&mut self) -> Vec<SessionLaunch> {
        self.poller.start_due_sessions(self.now)
    }

    /// Returns the fault codes of the calls that time out.
    fn advance_clock(&mut self, seconds: u64) -> Vec<FaultCode> {
        self.now += Duration::from_secs(seconds);
        list_symptoms(self.poller.find_timeouts(self.now))
    }

    fn send_event(
        &mut self,
        launch: &SessionLaunch,
        event: SessionEvent,
    ) -> Vec<HealthObservation> {
        self.poller.handle_message(
            SessionMessage {
                session_id: launch.session_id,
                event,
            },
            self.now,
        )
    }

    fn start_call(&mut self, launch: &SessionLaunch, bus: u32) {
        let message = WorkerMessage::CallInFlight {
            address: Some(get_address(bus)),
            name: "nvmlDeviceGetUUID".into(),
            elapsed: Duration::ZERO,
        };
        self.send_event(launch, SessionEvent::Message(message));
    }

    fn finish_poll(&mut self, launch: &SessionLaunch, bus: u32) -> Vec<HealthObservation> {
        let message = WorkerMessage::PollResult {
            address: get_address(bus),
            faults: Vec::new(),
            is_final: true,
        };
        self.send_event(launch, SessionEvent::Message(message))
    }

    fn exit_worker(&mut self, launch: &SessionLaunch) -> Vec<FaultCode> {
        list_symptoms(self.send_event(
            launch,
            SessionEvent::Exited {
                last_stderr_line: String::new(),
            },
        ))
    }
}

#[test]
fn only_busy_gpus_get_a_persistent_session() {
    let launches = TestPoller::new(&[1], &[2]).start_sessions();
    let [persistent, one_shot] = &launches[..] else {
        panic!("expected two sessions")
    };
    std::assert_matches!(&persistent.request, WorkerRequest::WatchHealth { addresses, interval: Some(_), .. } if *addresses == [get_address(1)]);
    std::assert_matches!(&one_shot.request, WorkerRequest::WatchHealth { addresses, interval: None, .. } if *addresses == [get_address(2)]);
}

#[test]
fn blocked_call_is_reported_as_slow_then_hung_and_gets_no_second_worker() {
    let mut test = TestPoller::new(&[], &[1]);
    let launch = test.start_sessions().remove(0);
    test.start_call(&launch, 1);
    let expected = [
        vec![],
        vec![FaultCode::SLOW],
        vec![],
        vec![FaultCode::HUNG],
        vec![],
    ];
    assert_eq!(
        [1, 1, 17, 1, 1].map(|seconds| test.advance_clock(seconds)),
        expected
    );
    test.poller.restart_sessions(test.now);
    assert!(test.start_sessions().is_empty());
}

#[test]
fn no_gpu_is_reported_as_hung_while_all_are_blocked() {
    let mut test = TestPoller::new(&[], &[1, 2]);
    let launch = test.start_sessions().remove(0);
    test.start_call(&launch, 1);
    test.start_call(&launch, 2);
    assert_eq!(test.advance_clock(60), [FaultCode::SLOW; 2]);
    test.finish_poll(&launch, 1);
    assert_eq!(test.advance_clock(0), [FaultCode::HUNG]);
}

#[test]
fn blocked_initialization_is_reported_once_as_slow() {
    let mut test = TestPoller::new(&[], &[1]);
    test.start_sessions();
    assert_eq!(
        [20, 1, 1].map(|seconds| test.advance_clock(seconds)),
        [vec![], vec![FaultCode::SLOW], vec![]]
    );
}

#[test]
fn worker_crash_affects_only_gpus_without_a_result() {
    let mut test = TestPoller::new(&[], &[1, 2]);
    let launch = test.start_sessions().remove(0);
    test.finish_poll(&launch, 1);
    assert_eq!(test.exit_worker(&launch), [FaultCode::UNREADABLE]);
}

#[test]
fn cancelled_session_yields_no_result_and_counts_until_its_worker_exits() {
    let mut test = TestPoller::new(&[1], &[]);
    let launch = test.start_sessions().remove(0);
    test.poller.set_targets(PollTargets::default(), test.now);
    assert!(launch.cancellation.is_cancelled() && test.poller.has_sessions());
    assert!(test.finish_poll(&launch, 1).is_empty());
    assert_eq!(test.exit_worker(&launch), []);
    assert!(!test.poller.has_sessions());
}

#[test]
fn poll_interval_grows_only_after_two_slow_polls() {
    let mut test = TestPoller::new(&[], &[1]);
    for expected_interval in [POLL_INTERVAL, Duration::from_secs(20)] {
        let start_time = test.now;
        let launch = test.start_sessions().remove(0);
        test.advance_clock(1);
        test.finish_poll(&launch, 1);
        test.exit_worker(&launch);
        assert!(test.start_sessions().is_empty());
        assert_eq!(test.poller.next_poll_time - start_time, expected_interval);
        test.now = test.poller.next_poll_time;
    }
}
