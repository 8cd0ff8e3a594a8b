//! Helpers that the benchmarks, the trace replay and the soak test share.

pub mod process_stats;
pub mod report;
pub mod shell;
