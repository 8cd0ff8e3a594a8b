use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use kerf_api::crd::{GpuNode, GpuPolicy};
use kerf_controller::{
    admission::{self, Registration},
    config::{Command, Config},
    leader_election, metrics, uninstall,
    watch::Watches,
};
use kerf_planner::selector::SELECTOR_STACK_BYTES;
use kube::CustomResourceExt;
use tokio::signal::unix::{SignalKind, signal};

fn main() -> ExitCode {
    let init_logging = |level| {
        tracing_subscriber::fmt()
            .json()
            .flatten_event(true)
            .with_max_level(level)
            .init()
    };
    let result = match Command::parse() {
        Command::Run(config) => {
            init_logging(config.log_level);
            run(config)
        }
        Command::Uninstall {
            driver_name,
            namespace,
        } => {
            init_logging(tracing::Level::INFO);
            block_on(async {
                uninstall::run(kube::Client::try_default().await?, &driver_name, &namespace).await
            })
        }
        Command::Crds => {
            println!(
                "{:#}\n---\n{:#}",
                serde_json::json!(GpuNode::crd()),
                serde_json::json!(GpuPolicy::crd())
            );
            Ok(())
        }
    };
    result
        .inspect_err(|error| tracing::error!("{error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn block_on(future: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread()
        .thread_stack_size(SELECTOR_STACK_BYTES)
        .enable_all()
        .build()?
        .block_on(future)
}

fn run(config: Config) -> anyhow::Result<()> {
    block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let client = kube::Client::try_default()
            .await
            .context("cannot configure access to the API server")?;
        let watches = Watches::start(&client).await?;
        let registration = Registration::start(&config, client.clone(), watches.clone()).await?;
        tokio::select! {
            result = admission::serve(&config, client.clone(), watches.clone(), registration.clone()) => result,
            result = metrics::serve((config.pod_ip, config.metrics_port).into()) => result,
            never = registration.run_reconcile_loop() => match never {},
            result = leader_election::run(&config, client, &watches, terminate.recv()) => result,
        }
    })
}
