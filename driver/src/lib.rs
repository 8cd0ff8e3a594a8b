//! Kerf's node driver: discovers a node's GPUs, publishes them in ResourceSlices, and prepares
//! claims for the kubelet.
//!
//! A module imports only from its own group and from the groups below it, without cycles.

// Entry points.
pub mod daemon;
pub mod inspect;

// Servers.
mod http;
mod kubelet;

// Reconcilers.
mod health;
mod prepare;
pub mod publish;

// Changes to GPUs.
mod hardware;

// The merged view of the node.
mod inventory;

// Sources of state.
mod checkpoint;
pub mod discovery;
pub mod gpu_node;
mod telemetry_cache;

// Infrastructure.
mod atomic_file;
pub mod config;
pub mod events;
mod host_fs;
mod leader_lock;
mod metrics;
mod process_claims;

#[cfg(test)]
mod fixtures;
