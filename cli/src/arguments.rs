//! Command-line arguments, which follow kubectl's conventions.

use std::path::PathBuf;

use crate::output::Format;

#[derive(clap::Parser)]
#[command(name = "kubectl-kerf", bin_name = "kubectl kerf", version, about)]
pub struct Arguments {
    #[command(flatten)]
    pub connection: ConnectionArgs,
    #[arg(short, long, global = true, value_name = "FORMAT")]
    pub output: Option<Format>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(clap::Args)]
pub struct ConnectionArgs {
    /// Defaults to the namespace of the kubeconfig context.
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// The kubeconfig context to use.
    #[arg(long, global = true)]
    pub context: Option<String>,
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// A user to impersonate.
    #[arg(long = "as", global = true, value_name = "USER")]
    pub user: Option<String>,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// List GPUs, with their health and allocated capacity.
    #[command(alias = "gpu")]
    Gpus {
        /// Defaults to all nodes.
        #[arg(value_name = "NODE")]
        nodes: Vec<String>,
        #[command(flatten)]
        list_args: ListArgs,
    },
    /// Show each claim's current usage and limits.
    Top {
        #[command(flatten)]
        list_args: ListArgs,
    },
    /// Explain why a pod is pending, and which requests would fit.
    Explain {
        pod: String,
        /// Keep running, and print again after each change.
        #[arg(short, long)]
        watch: bool,
    },
    /// Check the installation, and give the fix for each finding. Exits with 1 if one is an error.
    Doctor,
    /// Stop new allocations on a GPU. Its pods keep running.
    Cordon(GpuOperationArgs),
    /// Allow new allocations on a cordoned GPU.
    Uncordon(GpuOperationArgs),
    /// Reset a GPU once its pods have finished, verify it, and return it to service.
    Repair(GpuOperationArgs),
    /// Inject a synthetic fault. The GPU's pods are evicted, and it is really reset.
    Drill(GpuOperationArgs),
    /// List a GPU's current and past faults.
    History(GpuTargetArgs),
    /// Print a completion script for the command kubectl-kerf.
    Completion { shell: clap_complete::Shell },
    #[command(name = "__complete", hide = true, disable_help_flag = true)]
    Complete {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<String>,
    },
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// List claims in all namespaces. GPUs are not namespaced.
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// A label selector: on nodes for GPUs, and on pods for claims.
    #[arg(short = 'l', long)]
    pub selector: Option<String>,
    /// Keep running, and list again after each change.
    #[arg(short, long)]
    pub watch: bool,
    #[arg(long)]
    pub no_headers: bool,
}

#[derive(clap::Args)]
pub struct GpuTargetArgs {
    /// NODE GPU, or NODE/GPU, where GPU is like gpu-3 or 3. A UUID needs no node.
    #[arg(value_name = "GPU", required = true, num_args = 1..=2)]
    pub arguments: Vec<String>,
}

#[derive(clap::Args)]
pub struct GpuOperationArgs {
    #[command(flatten)]
    pub target: GpuTargetArgs,
    /// Show progress until the operation finishes.
    #[arg(long, default_value_t = true, num_args = 0..=1, require_equals = true, default_missing_value = "true", action = clap::ArgAction::Set)]
    pub wait: bool,
    /// How long to wait. The request remains in effect after a timeout.
    #[arg(long, default_value = "10m")]
    pub timeout: humantime::Duration,
}
