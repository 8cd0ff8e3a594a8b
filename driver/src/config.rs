//! The command line.

use std::{net::IpAddr, path::PathBuf};

use kerf_api::{DriverName, GpuDirect};
use kerf_nvml::WorkerRequest;

pub const DEFAULT_DRIVER_NAME: &str = "gpu.kerf.dev";

#[derive(clap::Parser)]
#[command(version, about)]
pub enum Command {
    /// Serve this node's GPUs.
    Run(Box<Config>),
    /// Print this machine's GPUs, and the CDI spec of a claim for them all. Needs no Kubernetes.
    Inspect(DiscoveryConfig),
    /// Serve one request as the NVML worker.
    #[command(name = kerf_nvml::WORKER_SUBCOMMAND, hide = true)]
    NvmlWorker { request: WorkerRequest },
}

#[derive(Clone, clap::Args)]
pub struct Config {
    /// The Node that this driver serves.
    #[arg(long, env = "NODE_NAME")]
    pub node_name: String,
    #[arg(long, default_value = DEFAULT_DRIVER_NAME)]
    pub driver_name: DriverName,
    #[command(flatten)]
    pub discovery: DiscoveryConfig,
    /// Kerf's limiter.
    #[arg(long, default_value = "/usr/local/lib/libkerf.so")]
    pub limiter: PathBuf,
    /// The CDI hook, to install on the node.
    #[arg(long, default_value = "/usr/local/bin/kerf-cdi-hook")]
    pub hook: PathBuf,
    /// HAMi's libvgpu.so on the node, to use in place of Kerf's limiter.
    #[arg(long)]
    pub hami_library: Option<PathBuf>,
    /// The kubelet's --root-dir.
    #[arg(long, default_value = "/var/lib/kubelet")]
    pub kubelet_dir: PathBuf,
    /// Where the container runtime reads CDI specs.
    #[arg(long, default_value = "/var/run/cdi")]
    pub cdi_dir: PathBuf,
    /// Where files that are mounted into containers are kept.
    #[arg(long, default_value = "/run/kerf")]
    pub run_dir: PathBuf,
    /// Where /healthz, /readyz and /metrics are served.
    #[arg(long, default_value = "127.0.0.1")]
    pub http_ip: IpAddr,
    #[arg(long, default_value_t = 8080)]
    pub http_port: u16,
    /// The interval between garbage collections of orphaned claim checkpoints.
    #[arg(long, default_value = "30s")]
    pub reclaim_interval: humantime::Duration,
    /// The interval between polls for MIG changes that were made outside Kerf.
    #[arg(long, default_value = "60s")]
    pub mig_poll_interval: humantime::Duration,
    /// Publish nothing, serve unprepare calls, and exit after the last prepared claim.
    #[arg(long)]
    pub retiring: bool,
    #[arg(long, default_value = "info")]
    pub log_level: tracing::Level,
}

/// The options of GPU discovery.
#[derive(Clone, clap::Args)]
pub struct DiscoveryConfig {
    /// Where the node's root file system is mounted.
    #[arg(long, default_value = "/")]
    pub host_root: PathBuf,
    /// The NVIDIA driver's root on the node. By default, the standard locations are searched.
    #[arg(long)]
    pub nvidia_driver_root: Option<PathBuf>,
    /// Give containers the devices of `gdrcopy` or `storage`. It can be repeated.
    #[arg(long)]
    pub gpu_direct: Vec<GpuDirect>,
    /// The timeout of one NVML call, after which its GPU is marked unavailable.
    #[arg(long, default_value = "20s")]
    pub nvml_deadline: humantime::Duration,
}

impl Config {
    /// Returns the directory of the DRA sockets and of the state that persists across reboots.
    pub fn plugin_dir(&self) -> PathBuf {
        self.kubelet_dir
            .join("plugins")
            .join(self.driver_name.as_str())
    }
}
