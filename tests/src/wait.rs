//! Polling for conditions.

use std::{
    fmt::Debug,
    thread::sleep,
    time::{Duration, Instant},
};

const TIMEOUT: Duration = Duration::from_secs(180);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Calls `poll` until its result satisfies `predicate`, and returns that result. Panics after `TIMEOUT`.
#[track_caller]
pub fn wait_until<T: Debug>(mut poll: impl FnMut() -> T, predicate: impl Fn(&T) -> bool) -> T {
    let start_time = Instant::now();
    loop {
        let value = poll();
        if predicate(&value) {
            return value;
        }
        assert!(
            start_time.elapsed() < TIMEOUT,
            "timed out after {TIMEOUT:?}; the last value was {value:#?}"
        );
        // Back off, because polling competes with the cluster for CPU.
        sleep((start_time.elapsed() / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
    }
}
