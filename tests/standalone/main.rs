//! Tests of Kerf's binaries and scripts that need no cluster.

mod crds;
mod cross_build;
mod nvml_worker;
