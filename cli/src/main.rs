//! `kubectl kerf`: inspects GPUs and pending pods, checks the installation, and requests GPU
//! operations.

mod api_error;
mod arguments;
mod client;
mod completion;
mod doctor;
mod explain;
mod gpu_operations;
mod gpus;
mod history;
mod output;
mod top;

use std::{io, process::ExitCode};

use clap::Parser;
use kerf_planner::selector::SELECTOR_STACK_BYTES;

use crate::{
    api_error::format_error,
    arguments::{Arguments, Command},
    client::ClusterClient,
    gpu_operations::GpuOperation,
};

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let run = || {
        tokio::runtime::Builder::new_current_thread()
            .thread_stack_size(SELECTOR_STACK_BYTES)
            .enable_all()
            .build()?
            .block_on(run(arguments))
    };
    match run() {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        // For example, when stdout is piped to `head`.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {}", output::sanitize(&format_error(&error)));
            ExitCode::FAILURE
        }
    }
}

/// Returns `false` if `doctor` found an error.
async fn run(
    Arguments {
        connection,
        output,
        command,
    }: Arguments,
) -> anyhow::Result<bool> {
    let cluster = async || ClusterClient::connect(&connection).await;
    match command {
        Command::Gpus { nodes, list_args } => {
            gpus::run(&cluster().await?, &nodes, &list_args, output).await?
        }
        Command::Top { list_args } => top::run(&cluster().await?, &list_args, output).await?,
        Command::Explain { pod, watch } => {
            explain::run(
                &cluster().await?,
                pod.trim_start_matches("pod/").trim_start_matches("pods/"),
                watch,
                output,
            )
            .await?
        }
        Command::Doctor => return doctor::run(&cluster().await?, output).await,
        Command::Cordon(args) => {
            gpu_operations::run(&cluster().await?, &args, GpuOperation::Cordon(true), output)
                .await?
        }
        Command::Uncordon(args) => {
            gpu_operations::run(
                &cluster().await?,
                &args,
                GpuOperation::Cordon(false),
                output,
            )
            .await?
        }
        Command::Repair(args) => {
            gpu_operations::run(&cluster().await?, &args, GpuOperation::Repair, output).await?
        }
        Command::Drill(args) => {
            gpu_operations::run(&cluster().await?, &args, GpuOperation::Drill, output).await?
        }
        Command::History(target) => history::run(&cluster().await?, &target, output).await?,
        Command::Completion { shell } => completion::print_script(shell)?,
        Command::Complete { arguments } => {
            completion::print_candidates(cluster().await.ok(), &arguments).await?
        }
    }
    Ok(true)
}
