//! Detects GPU faults, persists them, and runs the repair steps that the controller requests.
//!
//! `poller` and `kernel_log` produce observations. `state_machine` turns them into health records
//! and actions, without I/O. `repair` runs resets and verifications. `monitor` connects them.

mod application_errors;
mod checkpoint;
mod kernel_log;
mod monitor;
mod plugin_conflicts;
mod poller;
mod record;
mod repair;
mod state_machine;
mod switch_errors;

pub use self::monitor::{
    HealthMonitor, MonitorContext, load_health_checkpoint, poll_health_checkpoint,
};
