//! Updates the health records from observations, the inventory and the GpuNode's spec.
//!
//! This module does no I/O. Each input queues the actions that the monitor then executes in order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use kerf_api::{
    GpuIndex, PciAddress,
    crd::GpuNodeSpec,
    health::{
        Fault, FaultAction, FaultCode, Health, HealthState, OperationResult, OperationStatus,
        Repair, RepairStep,
    },
};
use kerf_nvml::{DetectedFault, XidEvent};

use super::{
    application_errors::ApplicationError,
    checkpoint::HealthCheckpoint,
    plugin_conflicts::ConflictingPlugin,
    poller::PollTargets,
    record::HealthRecord,
    repair::{RepairError, RepairTask},
};
use crate::{discovery::Inventory, events::EventReason};

#[derive(Debug, PartialEq)]
pub enum Action {
    PublishHealth(BTreeMap<GpuIndex, Health>),
    EmitEvent {
        reason: EventReason,
        message: String,
    },
    CountFault {
        index: GpuIndex,
        fault_code: FaultCode,
    },
    ReportApplicationError {
        error: ApplicationError,
        pid: Option<u32>,
    },
    /// Retry the discovery of unavailable GPUs.
    Rediscover,
    /// Restart the polls, so that every later result was observed after this action.
    RestartSessions,
    StartTask {
        index: GpuIndex,
        task: RepairTask,
    },
    /// Call `finish_operation` without running a task, because a poll has already failed.
    FinishVerification(GpuIndex),
}

pub struct ReconcileInput<'a> {
    /// `None` unless discovery has succeeded.
    pub inventory: Option<&'a Inventory>,
    pub spec: &'a GpuNodeSpec,
    /// The GPUs of `inventory` that are bound to the `nvidia` kernel driver.
    pub bound_indices: BTreeSet<GpuIndex>,
    pub new_fabric_faults: BTreeMap<GpuIndex, String>,
    pub conflicting_plugins: Vec<ConflictingPlugin>,
}

/// A repair operation in progress. `order` is the controller's ID for it.
enum Operation {
    /// `xid_events` arrived during the reset, which may not have resolved them.
    Resetting {
        order: u32,
        xid_events: Vec<XidEvent>,
    },
    /// The first phase of a verification, which waits for a new poll result.
    AwaitingPoll { order: u32 },
    /// The second phase of a verification, which runs `RepairTask::RestoreAndQuery`.
    Confirming { order: u32 },
    /// Completes a reset that a crash interrupted.
    Restoring,
}

pub struct HealthStateMachine {
    boot_id: String,
    checkpoint: HealthCheckpoint,
    /// The records as of the last `Action::PublishHealth`.
    published_records: BTreeMap<GpuIndex, HealthRecord>,
    operations: BTreeMap<GpuIndex, Operation>,
    actions: VecDeque<Action>,
}

impl HealthStateMachine {
    pub fn new(boot_id: String, checkpoint: HealthCheckpoint) -> Self {
        Self {
            boot_id,
            published_records: checkpoint.records.clone(),
            checkpoint,
            operations: BTreeMap::new(),
            actions: VecDeque::new(),
        }
    }

    pub fn pop_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn get_checkpoint(&self) -> &HealthCheckpoint {
        &self.checkpoint
    }

    pub fn set_next_record(&mut self, next_record: u64) {
        self.checkpoint.next_record = next_record;
    }

    pub fn is_current_boot(&self) -> bool {
        self.checkpoint.boot_id == self.boot_id
    }

    pub fn has_unpublished_changes(&self) -> bool {
        self.checkpoint.records != self.published_records
    }

    pub fn has_operation(&self, index: GpuIndex) -> bool {
        self.operations.contains_key(&index)
    }

    pub fn find_index(&self, address: &PciAddress) -> Option<GpuIndex> {
        self.checkpoint
            .records
            .iter()
            .find(|(_, record)| record.address.as_ref() == Some(address))
            .map(|(index, _)| *index)
    }

    pub fn reconcile(&mut self, mut input: ReconcileInput) {
        let ReconcileInput {
            inventory, spec, ..
        } = input;
        if let Some(inventory) = inventory {
            self.sync_with_inventory(inventory, &input.bound_indices);
        }
        let has_fabric_faults = !input.new_fabric_faults.is_empty();
        let mut repairs = Vec::new();
        for (&index, record) in &mut self.checkpoint.records {
            let repair_spec = spec.get_repair_spec(index, &record.health);
            let requests = spec.requests.get(&index).copied().unwrap_or_default();
            record.rules.clone_from(&repair_spec.rules);
            record.apply_admin_requests(requests);
            if let Some(detail) = input.new_fabric_faults.remove(&index) {
                record.raise_fault(FaultCode::FABRIC, detail, None);
            }
            if let Some(gpu) = inventory.and_then(|inventory| inventory.get_gpu(index)) {
                match input
                    .conflicting_plugins
                    .iter()
                    .find_map(|plugin| plugin.describe_conflict(gpu))
                {
                    Some(detail) => record.raise_fault(FaultCode::CONTESTED, detail, None),
                    None => record
                        .health
                        .resolve_faults(|fault| fault.code == FaultCode::CONTESTED),
                }
            }
            record
                .health
                .update_state(&repair_spec, requests.cordon == Some(true));
            let is_unavailable =
                inventory.is_some_and(|inventory| inventory.unavailable_gpus.contains_key(&index));
            if is_unavailable && record.health.state.is_in_service() {
                record.health.state = HealthState::Withheld;
            }
            repairs.push((index, repair_spec.repair));
        }
        if has_fabric_faults || self.has_unpublished_changes() {
            self.actions
                .push_back(Action::PublishHealth(self.checkpoint.collect_health()));
            let mut previous =
                std::mem::replace(&mut self.published_records, self.checkpoint.records.clone());
            for (index, record) in &self.checkpoint.records {
                let previous_health = previous.remove(index).unwrap_or_default().health;
                self.actions.extend(list_change_reports(
                    *index,
                    &previous_health,
                    &record.health,
                ));
            }
        }
        if inventory.is_some() {
            for (index, repair) in repairs {
                self.start_requested_operation(index, repair.as_ref());
            }
        }
    }

    fn sync_with_inventory(&mut self, inventory: &Inventory, bound_indices: &BTreeSet<GpuIndex>) {
        let checkpoint = &mut self.checkpoint;
        if checkpoint.boot_id != self.boot_id
            || checkpoint.module_instance_id != inventory.module_instance_id
        {
            checkpoint.boot_id = self.boot_id.clone();
            checkpoint.module_instance_id = inventory.module_instance_id;
            for (index, _) in checkpoint
                .records
                .extract_if(.., |index, _| !inventory.addresses.contains_key(index))
            {
                let message = format!("{index} was not found when the NVIDIA driver started again");
                self.actions.push_back(Action::EmitEvent {
                    reason: EventReason::GpuGone,
                    message,
                });
            }
            for record in checkpoint.records.values_mut() {
                record.mark_faults_reset(|_| true);
                record.health.reload_count = record.health.reload_count.wrapping_add(1);
            }
        }
        for (index, address) in &inventory.addresses {
            let record = checkpoint.records.entry(*index).or_default();
            let uuid = inventory.get_gpu(*index).map(|gpu| &gpu.uuid);
            if uuid
                .zip(record.health.uuid.as_ref())
                .is_some_and(|(current, previous)| current != previous)
            {
                // The observed requests are kept, so that they are not applied to the new GPU.
                *record = HealthRecord {
                    health: Health {
                        observed_requests: record.health.observed_requests,
                        ..Health::default()
                    },
                    ..HealthRecord::default()
                };
            }
            record.address = Some(address.clone());
            record.health.uuid = uuid.cloned().or(record.health.uuid.take());
            if let Some(gpu) = inventory.get_gpu(*index) {
                record.health.model = Some(gpu.product_name.clone());
                record.health.memory = Some(gpu.memory);
            }
        }
        for (index, record) in &mut checkpoint.records {
            // A GPU with a fault that needs a reboot disappeared by itself, and was not unbound.
            if bound_indices.contains(index) {
                record
                    .health
                    .resolve_faults(|fault| fault.code == FaultCode::UNBOUND);
            } else if !record
                .health
                .list_faults_to_repair()
                .any(|fault| fault.action == FaultAction::Reboot)
            {
                record.apply_poll_result(vec![FaultCode::UNBOUND.into()]);
            }
        }
    }

    /// Selects the GPUs to poll. The caller sets `library` and `open_allowance`.
    pub fn select_poll_targets(
        &self,
        inventory: &Inventory,
        busy_indices: &BTreeSet<GpuIndex>,
    ) -> PollTargets {
        let mut targets = PollTargets {
            module_instance_id: inventory.module_instance_id,
            ..PollTargets::default()
        };
        for (
            index,
            HealthRecord {
                address, health, ..
            },
        ) in &self.checkpoint.records
        {
            let Some(address) = address else { continue };
            let is_busy = busy_indices.contains(index);
            let is_missing = health.has_fault(|fault_code| *fault_code == FaultCode::UNBOUND)
                || !inventory.addresses.contains_key(index);
            let is_excluded = is_missing || health.state == HealthState::Cordoned && !is_busy;
            if is_excluded || health.has_fault(FaultCode::is_intentional) {
                targets.to_release.insert(address.clone());
            }
            // Only a new NVML session detects that an unreachable GPU has recovered.
            let is_unreachable = health.has_fault(|fault_code| {
                fault_code.prevents_polling() && *fault_code != FaultCode::SLOW
            });
            if !is_excluded {
                let addresses = if is_busy && !is_unreachable {
                    &mut targets.busy
                } else {
                    &mut targets.idle
                };
                addresses.insert(address.clone());
            }
        }
        targets
    }

    /// `inventory` maps the GPU instance ID of `event` to a placement.
    pub fn apply_xid(&mut self, event: XidEvent, inventory: Option<&Inventory>) {
        let Some(index) = self.find_index(&event.address) else {
            return;
        };
        let Some(record) = self.checkpoint.records.get_mut(&index) else {
            return;
        };
        let partition = event
            .instance
            .and_then(|id| inventory?.find_placement(index, id));
        let fault_code = FaultCode::from_xid(event.xid);
        if record.rules.get_fault_action(&fault_code) == FaultAction::TellPod {
            let error = ApplicationError {
                gpu: index,
                partition,
                fault_code,
            };
            return self.actions.push_back(Action::ReportApplicationError {
                error,
                pid: event.pid,
            });
        }
        record.raise_fault(fault_code, String::new(), partition);
        if let Some(Operation::Resetting { xid_events, .. }) = self.operations.get_mut(&index)
            && !xid_events.contains(&event)
        {
            xid_events.push(event);
        }
    }

    /// Results are ignored while the GPU is being reset.
    pub fn apply_poll_result(&mut self, address: &PciAddress, faults: Vec<DetectedFault>) {
        let Some(index) = self.find_index(address) else {
            return;
        };
        let is_resetting = matches!(
            self.operations.get(&index),
            Some(Operation::Resetting { .. })
        );
        let Some(record) = self
            .checkpoint
            .records
            .get_mut(&index)
            .filter(|_| !is_resetting)
        else {
            return;
        };
        let was_unreachable = record
            .health
            .faults
            .iter()
            .any(|fault| fault.code.prevents_polling() && !fault.is_pending_verification);
        if was_unreachable
            && !faults
                .iter()
                .any(|fault| fault.fault_code.prevents_polling())
        {
            self.actions.push_back(Action::Rediscover);
        }
        record.apply_poll_result(faults);
        self.continue_verification(index);
    }

    pub fn resume_interrupted_reset(&mut self, index: GpuIndex) {
        if !self.has_operation(index) {
            self.start_task(index, Operation::Restoring, RepairTask::RestoreAndQuery);
        }
    }

    fn start_requested_operation(&mut self, index: GpuIndex, repair: Option<&Repair>) {
        let completed = self.checkpoint.records[&index]
            .health
            .last_operation
            .as_ref()
            .map(|outcome| outcome.operation_id);
        let requested = repair
            .filter(|repair| Some(repair.operation_id) != completed)
            .map(|repair| (repair.step, repair.operation_id));
        match (self.operations.get(&index), requested) {
            (None, Some((RepairStep::Resetting, order))) => {
                self.start_task(
                    index,
                    Operation::Resetting {
                        order,
                        xid_events: Vec::new(),
                    },
                    RepairTask::Reset,
                );
            }
            (None, Some((RepairStep::Verifying, order))) => {
                self.operations
                    .insert(index, Operation::AwaitingPoll { order });
                self.actions.push_back(Action::RestartSessions);
            }
            (Some(Operation::AwaitingPoll { order }), _)
                if requested != Some((RepairStep::Verifying, *order)) =>
            {
                self.operations.remove(&index);
            }
            _ => {}
        }
    }

    fn start_task(&mut self, index: GpuIndex, operation: Operation, task: RepairTask) {
        self.operations.insert(index, operation);
        self.actions.push_back(Action::StartTask { index, task });
    }

    fn continue_verification(&mut self, index: GpuIndex) {
        let Some(&Operation::AwaitingPoll { order }) = self.operations.get(&index) else {
            return;
        };
        let health = &self.checkpoint.records[&index].health;
        if health
            .list_faults_to_repair()
            .any(|fault| !fault.is_pending_verification)
            || health.has_fault(|fault_code| *fault_code == FaultCode::UNREADABLE)
        {
            self.actions.push_back(Action::FinishVerification(index));
        } else if !health.is_waiting_for_fabric()
            && !health.has_fault(|fault_code| {
                *fault_code == FaultCode::SLOW || fault_code.is_intentional()
            })
        {
            self.start_task(
                index,
                Operation::Confirming { order },
                RepairTask::RestoreAndQuery,
            );
        }
    }

    /// Records the result of the GPU's operation, for the controller to read.
    pub fn finish_operation(
        &mut self,
        index: GpuIndex,
        task_result: Result<(), RepairError>,
        inventory: Option<&Inventory>,
    ) {
        let Some(operation) = self.operations.remove(&index) else {
            return;
        };
        let Some(record) = self.checkpoint.records.get_mut(&index) else {
            return;
        };
        let result = match &task_result {
            Ok(()) => OperationResult::Done,
            Err(error) if error.is_blocked => OperationResult::Blocked,
            Err(_) => OperationResult::Failed,
        };
        let message = task_result.err().map(|error| error.message);
        match operation {
            Operation::Restoring => {}
            Operation::Resetting { order, xid_events } => {
                // A failed reset does not harm a GPU whose only faults are synthetic.
                record.mark_faults_reset(|fault_code| {
                    result == OperationResult::Done
                        || result == OperationResult::Failed && fault_code.is_synthetic()
                });
                record.health.last_operation = Some(OperationStatus {
                    operation_id: order,
                    result,
                    message: message.unwrap_or_default(),
                });
                xid_events
                    .into_iter()
                    .for_each(|event| self.apply_xid(event, inventory));
            }
            Operation::AwaitingPoll { order } | Operation::Confirming { order } => {
                let unreadable = record
                    .health
                    .faults
                    .iter()
                    .find(|fault| fault.code == FaultCode::UNREADABLE);
                if let Some(detail) = message.or(unreadable.map(|fault| fault.detail.clone())) {
                    record.raise_fault(FaultCode::CHECK_FAILED, detail, None);
                }
                record
                    .health
                    .resolve_faults(|fault| fault.is_pending_verification);
                let remaining = record
                    .health
                    .list_faults_to_repair()
                    .next()
                    .map(ToString::to_string);
                let result = if remaining.is_some() {
                    OperationResult::Failed
                } else {
                    OperationResult::Done
                };
                record.health.last_operation = Some(OperationStatus {
                    operation_id: order,
                    result,
                    message: remaining.unwrap_or_default(),
                });
            }
        }
    }
}

/// Returns the events and metric increments for a change from `previous` to `current`.
fn list_change_reports(index: GpuIndex, previous: &Health, current: &Health) -> Vec<Action> {
    let mut actions = Vec::new();
    let is_new = |fault: &&Fault| !previous.faults.iter().any(|old| old.is_same_as(fault));
    for fault in current.faults.iter().filter(is_new) {
        actions.push(Action::CountFault {
            index,
            fault_code: fault.code.clone(),
        });
        actions.push(build_fault_event(index, current.state, fault));
    }
    if actions.is_empty() && previous.state != current.state {
        if current.state == HealthState::Cordoned {
            let message = format!("{index} is cordoned, and takes no new claims");
            actions.push(Action::EmitEvent {
                reason: EventReason::GpuCordoned,
                message,
            });
        } else if current.state.is_in_service() && !previous.state.is_in_service() {
            let message = format!("{index} is in service again");
            actions.push(Action::EmitEvent {
                reason: EventReason::GpuInService,
                message,
            });
        }
    }
    actions
}

fn build_fault_event(index: GpuIndex, state: HealthState, fault: &Fault) -> Action {
    let reason = match fault.action {
        FaultAction::Warn => EventReason::GpuWarning,
        FaultAction::Withhold => EventReason::GpuWithheld,
        _ => EventReason::GpuFault,
    };
    let message = match fault.action {
        FaultAction::Warn => {
            format!("{index} has a warning, and is not taken out of service for it: {fault}")
        }
        FaultAction::Withhold if !fault.code.is_polled() && fault.code != FaultCode::CONTESTED => {
            format!("{index} is out of service until `kubectl kerf repair` has reset it: {fault}")
        }
        FaultAction::Withhold if fault.code == FaultCode::FABRIC => {
            format!("{index} is out of service, because {fault}")
        }
        FaultAction::Withhold => format!("{index} is out of service for as long as {fault}"),
        _ => format!("{index} is {state}: {fault}"),
    };
    Action::EmitEvent { reason, message }
}

#[cfg(test)]
mod tests;
