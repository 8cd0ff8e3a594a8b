//! The source of time for the planner's time budgets.

use std::time::{Duration, Instant};

use cpu_time::ThreadTime;

pub trait Clock: Send + Sync {
    /// Returns the monotonic time.
    fn now(&self) -> Instant;

    /// Returns the CPU time that the calling thread has consumed.
    fn get_thread_cpu_time(&self) -> Duration;
}

/// The operating system's clocks.
pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn get_thread_cpu_time(&self) -> Duration {
        ThreadTime::now().as_duration()
    }
}
