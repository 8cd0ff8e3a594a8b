//! Kerf's controller: the watches, admission webhooks, leader election and executor around `kerf_planner`.

pub mod admission;
mod allocation_index;
pub mod config;
mod executor;
pub mod leader_election;
pub mod metrics;
mod planning_loop;
pub mod uninstall;
pub mod watch;
