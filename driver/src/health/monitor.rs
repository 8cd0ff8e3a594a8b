//! The event loop that feeds the health state machine and executes its actions.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Duration};

use kerf_api::{GpuIndex, crd::GpuNodeSpec};
use kube::Client;
use tokio::{
    sync::mpsc,
    time::{Instant, MissedTickBehavior, interval, sleep},
};
use tracing::warn;

use super::{
    application_errors::ApplicationErrorReporter,
    checkpoint::HealthCheckpoint,
    kernel_log::KernelLog,
    plugin_conflicts::PluginConflictDetector,
    poller::{HealthObservation, HealthPoller, PollTargets},
    repair::{RepairError, RepairExecutor},
    state_machine::{Action, HealthStateMachine, ReconcileInput},
};
use crate::{
    atomic_file,
    checkpoint::{Access, CheckpointStore},
    config::Config,
    discovery::{Inventory, is_bound},
    events::{EventReason, EventSender},
    gpu_node::GpuNodeReceiver,
    hardware::GpuManager,
    host_fs::HostFs,
    inventory::InventoryStore,
    metrics::FAULT_COUNTS,
    telemetry_cache::TelemetryCache,
};

const TICK_INTERVAL: Duration = Duration::from_millis(250);
const TICKS_PER_RECONCILE: u32 = 4;
const MESSAGE_QUEUE_CAPACITY: usize = 64;

fn get_checkpoint_path(config: &Config) -> PathBuf {
    config.plugin_dir().join("health.json")
}

/// Copies the stored health into `inventory`, unless the checkpoint is missing or corrupt.
pub async fn load_health_checkpoint(config: &Config, inventory: &InventoryStore) {
    if let Some(checkpoint) = HealthCheckpoint::read(&get_checkpoint_path(config)) {
        inventory
            .set_health(checkpoint.collect_health(), None)
            .await;
    }
}

/// Tracks the leader's health checkpoint, for a driver that is not yet the leader.
pub async fn poll_health_checkpoint(config: &Config, inventory: &InventoryStore) -> ! {
    loop {
        sleep(TICK_INTERVAL).await;
        load_health_checkpoint(config, inventory).await;
    }
}

/// The components that the monitor shares with the rest of the driver.
pub struct MonitorContext {
    pub host: HostFs,
    pub checkpoints: Arc<CheckpointStore>,
    pub inventory: Arc<InventoryStore>,
    pub manager: Arc<GpuManager>,
    pub telemetry: Arc<TelemetryCache>,
    pub gpu_node: GpuNodeReceiver,
    pub events: EventSender,
}

pub struct HealthMonitor {
    context: MonitorContext,
    state: HealthStateMachine,
    checkpoint_path: PathBuf,
    /// The contents of `checkpoint_path`, or `None` if it is missing or the last write failed.
    saved_checkpoint: Option<HealthCheckpoint>,
    kernel_log: Option<KernelLog>,
    conflict_detector: PluginConflictDetector,
    poller: HealthPoller,
    application_errors: ApplicationErrorReporter,
    repairs: RepairExecutor,
}

impl HealthMonitor {
    /// Returns once the stored health and the existing Xids are reflected in the inventory.
    pub async fn start(
        config: &Config,
        client: Client,
        mut context: MonitorContext,
    ) -> anyhow::Result<Self> {
        context
            .inventory
            .subscribe()
            .wait_for(|state| !state.is_pending())
            .await?;
        let gpu_node = context
            .gpu_node
            .wait_for(|state| !state.is_pending())
            .await?
            .clone();
        let checkpoint_path = get_checkpoint_path(config);
        let boot_id = context
            .host
            .read("/proc/sys/kernel/random/boot_id")?
            .trim()
            .to_owned();
        let saved_checkpoint = HealthCheckpoint::read(&checkpoint_path);
        let checkpoint = saved_checkpoint.clone().unwrap_or_else(|| {
            let status = gpu_node
                .get_object()
                .and_then(|node| node.status.clone())
                .unwrap_or_default();
            let module_instance_id = context
                .inventory
                .require_discovered()
                .map_or(0, |inventory| inventory.module_instance_id);
            HealthCheckpoint::new(boot_id.clone(), module_instance_id, status.health)
        });
        let next_record = if checkpoint.boot_id == boot_id {
            checkpoint.next_record
        } else {
            0
        };
        let mut kernel_log = KernelLog::open(&context.host.to_local_path("/dev/kmsg"), next_record)
            .inspect_err(|error| {
                context.events.emit_node_event(
                    EventReason::NoKernelLog,
                    format!("cannot read /dev/kmsg, and so may miss some Xids: {error}"),
                )
            })
            .ok();
        if saved_checkpoint.is_none() {
            // Without a checkpoint, it is unknown which of the existing Xids have been resolved.
            kernel_log.iter_mut().for_each(KernelLog::skip_existing);
        }
        let mut monitor = Self {
            state: HealthStateMachine::new(boot_id, checkpoint),
            checkpoint_path,
            saved_checkpoint,
            kernel_log,
            conflict_detector: PluginConflictDetector::start(config, &client, &context.host)
                .await?,
            poller: HealthPoller::new(context.manager.nvml_timeout, Instant::now()),
            application_errors: ApplicationErrorReporter::new(
                client,
                context.events.clone(),
                context.checkpoints.clone(),
            ),
            repairs: RepairExecutor::new(context.manager.clone(), context.inventory.clone()),
            context,
        };
        monitor.reconcile().await;
        monitor.read_kernel_log();
        monitor.execute_actions(None).await;
        monitor.application_errors.discard_pending();
        monitor.reconcile().await;
        let health = monitor.state.get_checkpoint().collect_health();
        monitor
            .context
            .inventory
            .set_health(health.clone(), None)
            .await;
        for index in health
            .into_keys()
            .filter(|index| monitor.context.manager.has_settings_to_restore(*index))
        {
            monitor.state.resume_interrupted_reset(index);
        }
        monitor.execute_actions(None).await;
        Ok(monitor)
    }

    pub async fn run(mut self) -> ! {
        let (message_sender, mut messages) = mpsc::channel(MESSAGE_QUEUE_CAPACITY);
        let mut inventory = self.context.inventory.subscribe();
        let mut pauses = self.context.manager.monitoring.subscribe_to_pauses();
        let mut ticks = interval(TICK_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut tick_count = 0u32;
        loop {
            let mut is_reconcile_due = true;
            tokio::select! {
                Some(message) = messages.recv() => {
                    let observations = self.poller.handle_message(message, Instant::now());
                    self.apply_observations(observations).await;
                    is_reconcile_due = false;
                }
                _ = ticks.tick() => {
                    self.read_kernel_log();
                    self.execute_actions(None).await;
                    self.application_errors.report_due_errors().await;
                    tick_count = tick_count.wrapping_add(1);
                    is_reconcile_due = tick_count.is_multiple_of(TICKS_PER_RECONCILE);
                }
                Some(completed) = self.repairs.join_next() => {
                    self.finish_operation(completed.index, completed.result);
                    self.execute_actions(None).await;
                }
                Ok(()) = self.context.gpu_node.changed() => {}
                Ok(()) = inventory.changed() => {}
                Ok(()) = pauses.changed() => {}
            }
            if is_reconcile_due || self.state.has_unpublished_changes() {
                self.reconcile().await;
                self.save_checkpoint().await;
            }
            for launch in self.poller.start_due_sessions(Instant::now()) {
                tokio::spawn(launch.run(message_sender.clone()));
            }
            // Before the next await, so that a pause cannot overlook the new sessions.
            self.context
                .manager
                .monitoring
                .set_has_sessions(self.poller.has_sessions());
            let observations = self.poller.find_timeouts(Instant::now());
            self.apply_observations(observations).await;
        }
    }

    async fn reconcile(&mut self) {
        let busy_indices = self.list_busy_gpus().await;
        let discovered = self.context.inventory.get_discovered_state();
        let inventory = discovered.as_ready();
        let gpu_node = self.context.gpu_node.borrow_and_update().clone();
        let default_spec = GpuNodeSpec::default();
        let addresses = inventory
            .into_iter()
            .flat_map(|inventory| &inventory.addresses);
        let bound = addresses.filter(|(_, address)| is_bound(&self.context.host, address));
        self.state.reconcile(ReconcileInput {
            inventory,
            spec: gpu_node
                .get_object()
                .map_or(&default_spec, |node| &node.spec),
            bound_indices: bound.map(|(index, _)| *index).collect(),
            new_fabric_faults: inventory.map_or_default(|inventory| {
                self.context.inventory.list_new_fabric_faults(inventory)
            }),
            conflicting_plugins: self.conflict_detector.find_plugins(),
        });
        self.execute_actions(inventory).await;
        let targets = inventory
            .filter(|_| !self.context.manager.monitoring.is_paused())
            .map(|inventory| PollTargets {
                library: self.context.host.to_local_path(&inventory.nvml),
                open_allowance: self.context.inventory.get_open_allowance(),
                ..self.state.select_poll_targets(inventory, &busy_indices)
            });
        self.poller
            .set_targets(targets.unwrap_or_default(), Instant::now());
    }

    /// Returns the GPUs that a prepared claim uses, other than through admin access.
    async fn list_busy_gpus(&self) -> BTreeSet<GpuIndex> {
        let indices = self.context.checkpoints.read(|guard| {
            let unreleased = guard
                .checkpoints()
                .values()
                .filter(|checkpoint| !checkpoint.is_released);
            let devices = unreleased.flat_map(|checkpoint| &checkpoint.devices);
            devices
                .filter(|device| device.access != Access::Admin)
                .map(|device| device.gpu)
                .collect()
        });
        indices.await.unwrap_or_default()
    }

    /// `reconciled` is the inventory that the state machine has just reconciled, if any.
    async fn execute_actions(&mut self, reconciled: Option<&Inventory>) {
        while let Some(action) = self.state.pop_action() {
            match action {
                Action::PublishHealth(health) => {
                    self.context.inventory.set_health(health, reconciled).await
                }
                Action::EmitEvent { reason, message } => {
                    self.context.events.emit_node_event(reason, message)
                }
                Action::CountFault { index, fault_code } => FAULT_COUNTS
                    .with_label_values(&[&index.to_string(), fault_code.as_str()])
                    .inc(),
                Action::ReportApplicationError { error, pid } => {
                    self.application_errors
                        .add_error(&self.context.host, error, pid)
                        .await
                }
                Action::Rediscover => self.context.inventory.rediscovery.notify_one(),
                Action::RestartSessions => self.poller.restart_sessions(Instant::now()),
                Action::StartTask { index, task } => self.repairs.start_task(index, task),
                Action::FinishVerification(index) => self.finish_operation(index, Ok(())),
            }
        }
    }

    /// A failed write is retried after the next reconciliation. The GpuNode has the same data.
    async fn save_checkpoint(&mut self) {
        let checkpoint = self.state.get_checkpoint();
        if self.saved_checkpoint.as_ref() != Some(checkpoint) && !checkpoint.records.is_empty() {
            let checkpoint = checkpoint.clone();
            let path = self.checkpoint_path.clone();
            let result =
                atomic_file::run_blocking(move || checkpoint.write(&path).map(|()| checkpoint))
                    .await;
            self.saved_checkpoint = result.inspect_err(|error| warn!("{error}")).ok();
        }
    }

    fn read_kernel_log(&mut self) {
        // Until the records are those of this boot, an Xid could be attributed to the wrong GPU.
        let Some(log) = self
            .kernel_log
            .as_mut()
            .filter(|_| self.state.is_current_boot())
        else {
            return;
        };
        let xid_events = log.read();
        self.state.set_next_record(log.next_record);
        for error in log.switch_errors.take_new() {
            self.context
                .events
                .emit_node_event(EventReason::NvSwitchError, error.to_string());
        }
        let inventory = self.context.inventory.get_state();
        for event in xid_events {
            self.state.apply_xid(event, inventory.as_ready());
        }
    }

    /// Reads the kernel log first, so that the result accounts for Xids raised during the operation.
    fn finish_operation(&mut self, index: GpuIndex, result: Result<(), RepairError>) {
        self.read_kernel_log();
        self.state
            .finish_operation(index, result, self.context.inventory.get_state().as_ready());
    }

    async fn apply_observations(&mut self, observations: Vec<HealthObservation>) {
        for observation in observations {
            let MonitorContext {
                host, inventory, ..
            } = &self.context;
            match observation {
                HealthObservation::Xid(event) => self
                    .state
                    .apply_xid(event, inventory.get_state().as_ready()),
                // NVML reports a GPU as lost while it is being unbound or its module is unloading.
                HealthObservation::PollResult { address, faults } => {
                    if faults.is_empty() || is_bound(host, &address) {
                        self.state.apply_poll_result(&address, faults);
                    }
                }
                HealthObservation::Telemetry { address, telemetry } => {
                    let Some(index) = self.state.find_index(&address) else {
                        continue;
                    };
                    // A reset turns persistence mode off briefly, which must not extend the timeouts.
                    if let Some(is_on) = telemetry
                        .is_persistent
                        .filter(|_| !self.state.has_operation(index))
                    {
                        inventory.record_persistence_mode(index, is_on);
                    }
                    self.context.telemetry.insert_sample(host, index, telemetry);
                }
            }
            self.execute_actions(None).await;
        }
    }
}
