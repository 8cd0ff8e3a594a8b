use std::process::ExitCode;

use clap::Parser;
use kerf_driver::{config::Command, daemon, inspect};

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(config) => {
            tracing_subscriber::fmt()
                .json()
                .flatten_event(true)
                .with_max_level(config.log_level)
                .init();
            daemon::run(*config).inspect_err(|error| tracing::error!("{error:#}"))
        }
        Command::Inspect(discovery) => {
            inspect::run(&discovery).inspect_err(|error| eprintln!("{error:#}"))
        }
        Command::NvmlWorker { request } => {
            kerf_nvml::run_worker(request).inspect_err(|error| eprintln!("{error:#}"))
        }
    };
    if result.is_ok() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
