//! Tests libkerf.so in real processes, on simulated GPUs.

mod allocation_apis;
mod capture;
mod compatibility;
mod entry_points;
mod memory_info;
mod model;
mod processes;
mod symbol_lookup;
mod throttling;
