//! The harness that the tests and the benchmarks share.

pub mod assertions;
pub mod c_programs;
pub mod cluster;
pub mod command;
pub mod compute_limit;
pub mod container;
pub mod cuda_client;
mod health;
pub mod images;
pub mod kubelet;
pub mod machine;
pub mod objects;
pub mod scheduler;
pub mod shared_cluster;
pub mod wait;
