//! Pauses the health monitor, whose NVML sessions would block a reset or a change of MIG mode.

use std::time::Duration;

use tokio::{sync::watch, time::timeout};

#[derive(Default)]
pub struct MonitoringControl {
    pause_count: watch::Sender<u32>,
    has_sessions: watch::Sender<bool>,
}

/// The health monitor starts no NVML session until this guard is dropped.
pub struct MonitoringPause<'a>(&'a MonitoringControl);

impl Drop for MonitoringPause<'_> {
    fn drop(&mut self) {
        self.0.pause_count.send_modify(|count| *count -= 1);
    }
}

impl MonitoringControl {
    pub fn is_paused(&self) -> bool {
        *self.pause_count.borrow() > 0
    }

    pub fn subscribe_to_pauses(&self) -> watch::Receiver<u32> {
        self.pause_count.subscribe()
    }

    pub fn set_has_sessions(&self, has_sessions: bool) {
        self.has_sessions.send_replace(has_sessions);
    }

    /// Waits up to `time_limit` for the sessions to close. A stuck worker never exits, and the
    /// caller's operation fails if that worker matters.
    pub(super) async fn pause(&self, time_limit: Duration) -> MonitoringPause<'_> {
        self.pause_count.send_modify(|count| *count += 1);
        let pause = MonitoringPause(self);
        let _ = timeout(
            time_limit,
            self.has_sessions
                .subscribe()
                .wait_for(|has_sessions| !has_sessions),
        )
        .await;
        pause
    }
}
