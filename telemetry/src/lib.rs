//! How the driver and the controller report to operators.

pub mod events;
pub mod metrics;
