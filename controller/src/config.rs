//! The command line.

use std::num::NonZeroUsize;

use kerf_api::DriverName;
use kerf_planner::repair::RepairLimits;

#[derive(clap::Parser)]
#[command(version, about)]
pub enum Command {
    /// Plan partitions and shares, repair GPUs, and serve the admission webhooks.
    Run(Config),
    /// Remove the objects that uninstalling the chart would leave behind.
    Uninstall {
        #[arg(long)]
        driver_name: DriverName,
        #[arg(long)]
        namespace: String,
    },
    /// Print the CustomResourceDefinitions.
    Crds,
}

#[derive(Clone, clap::Args)]
pub struct Config {
    #[arg(long, default_value = "gpu.kerf.dev")]
    pub driver_name: DriverName,
    /// The namespace of the Lease, the TLS Secret and the webhook's Service.
    #[arg(long, env = "POD_NAMESPACE")]
    pub namespace: String,
    #[arg(long, env = "POD_NAME")]
    pub pod_name: String,
    #[arg(long, env = "POD_IP")]
    pub pod_ip: std::net::IpAddr,
    #[arg(long, default_value_t = 8443)]
    pub port: u16,
    #[arg(long, default_value_t = 8080)]
    pub metrics_port: u16,
    /// How long a GPU stays in MIG mode with nothing allocated.
    #[arg(long, default_value = "2m")]
    pub idle_timeout: humantime::Duration,
    /// How long a pod may be bound to a device that cannot be prepared.
    #[arg(long, default_value = "30s")]
    pub stranded_timeout: humantime::Duration,
    #[command(flatten)]
    pub repairs: RepairArgs,
    #[arg(long, default_value = "info")]
    pub log_level: tracing::Level,
}

#[derive(Clone, Copy, clap::Args)]
pub struct RepairArgs {
    /// The maximum number of GPUs that are drained, reset or verified concurrently.
    #[arg(long, default_value_t = RepairLimits::default().concurrent_repairs)]
    concurrent_repairs: NonZeroUsize,
    /// Evictions and resets stop when this many GPUs fail within five minutes.
    #[arg(long, default_value_t = RepairLimits::default().breaker_gpus)]
    breaker_gpus: NonZeroUsize,
    /// The same threshold as a percentage of the cluster's GPUs. The larger threshold applies.
    #[arg(long, default_value_t = RepairLimits::default().breaker_percent)]
    breaker_percent: usize,
}

impl From<RepairArgs> for RepairLimits {
    fn from(
        RepairArgs {
            concurrent_repairs,
            breaker_gpus,
            breaker_percent,
        }: RepairArgs,
    ) -> Self {
        Self {
            concurrent_repairs,
            breaker_gpus,
            breaker_percent,
        }
    }
}
