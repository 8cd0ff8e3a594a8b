//! End-to-end tests of Kerf, installed from its chart on real Kubernetes. Only the GPUs are simulated.

// This module prefixes every test name with `e2e::`, which `make check` skips.
#[path = "."]
mod e2e {
    mod allocation;
    mod benchmarks;
    mod checkpoints;
    mod common_clusters;
    mod controller;
    mod devices;
    mod driver_layouts;
    mod examples;
    mod graphics;
    mod hardware;
    mod health;
    mod images;
    mod kubectl_plugin;
    mod lifecycle;
    mod local_cluster;
    mod metrics;
    mod migration;
    mod partitions;
    mod platforms;
    mod publishing;
    mod quota;
    mod release;
    mod repair;
    mod shares;
    mod webhook;
}
