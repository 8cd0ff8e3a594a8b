//! Starts the driver's components, and stops them in order.

use std::{os::unix::fs::PermissionsExt, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};
use tracing::info;

use crate::{
    atomic_file,
    checkpoint::CheckpointStore,
    config::Config,
    discovery::{Discovery, GpuIndexStore, InventoryState},
    events::EventSender,
    gpu_node::{GpuNodeState, watch_gpu_node},
    hardware::{GpuManager, MigReconciler},
    health::{HealthMonitor, MonitorContext, load_health_checkpoint, poll_health_checkpoint},
    host_fs::HostFs,
    http::Reporter,
    inventory::InventoryStore,
    kubelet::{KubeletPlugin, ReadinessCheck, serve_http},
    leader_lock::LeaderLock,
    prepare::Preparer,
    publish::Publisher,
    telemetry_cache::TelemetryCache,
};

/// Enough threads to keep the disk busy in a burst of prepares.
const BLOCKING_THREADS: usize = 8;

pub fn run(config: Config) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(BLOCKING_THREADS)
        .enable_all()
        .build()?;
    let result = runtime.block_on(serve(config));
    // A thread may be stuck in a broken kernel module.
    runtime.shutdown_timeout(Duration::from_secs(1));
    result
}

async fn serve(config: Config) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    info!(version = env!("CARGO_PKG_VERSION"), driver = %config.driver_name, node = config.node_name, "starting");
    fs_err::create_dir_all(config.plugin_dir())?;
    fs_err::set_permissions(config.plugin_dir(), PermissionsExt::from_mode(0o700))?;

    let client = kube::Client::try_default()
        .await
        .context("cannot configure access to the API server")?;
    let events = EventSender::start(client.clone(), &config);
    let (discovery_sender, discovered) = watch::channel(InventoryState::Pending);
    let (gpu_node_sender, gpu_node) = watch::channel(GpuNodeState::Pending);
    let host = HostFs::new(&config.discovery.host_root);
    let plugin_directory = config.plugin_dir();
    let checkpoints = Arc::new(
        atomic_file::run_blocking(move || CheckpointStore::open(&plugin_directory)).await?,
    );
    let inventory = Arc::new(InventoryStore::new(
        host.clone(),
        checkpoints.clone(),
        discovered,
    ));
    let manager = Arc::new(GpuManager::open(
        &config,
        checkpoints.clone(),
        inventory.clone(),
    )?);
    let telemetry = Arc::new(TelemetryCache::default());
    let preparer = Arc::new(Preparer::open(
        &config,
        client.clone(),
        checkpoints.clone(),
        inventory.subscribe(),
        manager.clone(),
        gpu_node.clone(),
        events.clone(),
    )?);
    let gpu_indices = GpuIndexStore::new(
        config.plugin_dir().join("names.json"),
        preparer.list_checkpointed_gpus().await?,
    );
    let discovery = Discovery::new(&config.discovery, gpu_indices);
    let publisher = Publisher::new(
        &config,
        client.clone(),
        inventory.subscribe(),
        gpu_node.clone(),
        events.clone(),
    );
    let mig_reconciler = MigReconciler {
        manager: manager.clone(),
        gpu_node: gpu_node.clone(),
        events: events.clone(),
        poll_interval: config.mig_poll_interval.into(),
    };
    let monitor_context = MonitorContext {
        host: host.clone(),
        checkpoints: checkpoints.clone(),
        inventory: inventory.clone(),
        manager,
        telemetry: telemetry.clone(),
        gpu_node,
        events: events.clone(),
    };
    let plugin = KubeletPlugin::start(&config, preparer.clone())?;

    let leader_lock = Arc::new(LeaderLock::open(&config.plugin_dir())?);
    let reconcilers = async {
        // The previous driver's slices stay published until the GPUs and their health are known.
        let monitor = HealthMonitor::start(&config, client.clone(), monitor_context).await?;
        tokio::select! {
            never = monitor.run() => match never {},
            never = mig_reconciler.run() => match never {},
            never = publisher.run() => match never {},
        }
    };
    let leader_tasks = async {
        // Outside the `select!`, which would cancel the load if the leader lock is free.
        load_health_checkpoint(&config, &inventory).await;
        tokio::select! {
            biased;
            never = poll_health_checkpoint(&config, &inventory) => match never {},
            result = leader_lock.acquire() => result?,
        }
        tokio::select! {
            never = preparer.watch_inventory() => match never {},
            result = reconcilers => result,
        }
    };
    // Completes after the last claim is released, or when Kerf is installed again.
    let retiring = async {
        let mut was_unlocked = false;
        while checkpoints
            .read(|guard| {
                guard
                    .checkpoints()
                    .values()
                    .any(|checkpoint| !checkpoint.is_released)
            })
            .await?
        {
            match leader_lock.is_held_by_other() {
                true if was_unlocked => break,
                is_held_by_other => was_unlocked = !is_held_by_other,
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    };
    let serving = async {
        tokio::select! {
            biased;
            result = leader_tasks => result,
            never = preparer.collect_garbage(&config) => match never {},
            never = watch_gpu_node(client.clone(), &config.node_name, gpu_node_sender) => match never {},
        }
    };
    let main_task = async {
        if config.retiring {
            retiring.await
        } else {
            serving.await
        }
    };
    let report_routes = Reporter {
        host,
        checkpoints: checkpoints.clone(),
        inventory: inventory.clone(),
        telemetry,
        preparer: preparer.clone(),
    }
    .into_router();
    let readiness = ReadinessCheck {
        inventory: inventory.subscribe(),
        leader_lock: leader_lock.clone(),
        preparer: preparer.clone(),
    };
    let result = tokio::select! {
        // Polled first, so that the health checkpoint is loaded before the first inventory is sent.
        biased;
        result = main_task => result,
        never = discovery.run(discovery_sender, &inventory.rediscovery, events.clone()) => match never {},
        never = inventory.watch_discovery() => match never {},
        result = serve_http((config.http_ip, config.http_port).into(), &plugin, readiness, report_routes) => result,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    // ResourceSlices and prepared claims are left in place for the next driver.
    plugin.stop().await;
    info!("stopped");
    result
}
