use kerf_api::health::RepairSpec;
use serde_json::json;

use super::*;
use crate::fixtures::build_gpu;

const INDEX: GpuIndex = GpuIndex(0);

/// A state machine for a node with one healthy GPU.
struct TestNode {
    machine: HealthStateMachine,
    inventory: Inventory,
    spec: GpuNodeSpec,
    address: PciAddress,
}

impl TestNode {
    fn new() -> Self {
        let address = build_gpu(0).pci.address;
        let mut inventory = Inventory {
            addresses: [(INDEX, address.clone())].into(),
            ..Inventory::default()
        };
        inventory.insert_gpu(INDEX, build_gpu(0));
        let checkpoint = HealthCheckpoint::new("boot".into(), 0, BTreeMap::new());
        let machine = HealthStateMachine::new("boot".into(), checkpoint);
        let mut node = Self {
            machine,
            inventory,
            spec: GpuNodeSpec::default(),
            address,
        };
        node.reconcile();
        node
    }

    fn take_actions(&mut self) -> Vec<Action> {
        std::iter::from_fn(|| self.machine.pop_action()).collect()
    }

    fn reconcile(&mut self) -> Vec<Action> {
        self.machine.reconcile(ReconcileInput {
            inventory: Some(&self.inventory),
            spec: &self.spec,
            bound_indices: [INDEX].into(),
            new_fabric_faults: BTreeMap::new(),
            conflicting_plugins: Vec::new(),
        });
        self.take_actions()
    }

    fn request_step(&mut self, step: RepairStep, order: u32) -> Vec<Action> {
        let repair = json!({
            "step": step, "order": order, "since": "2026-01-01T00:00:00Z",
            "message": "", "tries": [], "failedResets": 0, "reloads": 0,
        });
        let repair = Some(serde_json::from_value(repair).unwrap());
        self.spec.repairs.insert(
            INDEX,
            RepairSpec {
                uuid: Some(build_gpu(0).uuid),
                repair,
                ..RepairSpec::default()
            },
        );
        self.reconcile()
    }

    fn raise_xid(&mut self, xid: u32) {
        self.machine.apply_xid(
            XidEvent {
                address: self.address.clone(),
                xid,
                instance: None,
                pid: None,
            },
            None,
        );
    }

    fn poll(&mut self, fault_codes: &[FaultCode]) -> Vec<Action> {
        self.machine.apply_poll_result(
            &self.address,
            fault_codes.iter().cloned().map(Into::into).collect(),
        );
        self.take_actions()
    }

    fn finish_operation(&mut self, result: Result<(), RepairError>) -> OperationResult {
        self.machine.finish_operation(INDEX, result, None);
        self.get_health().last_operation.as_ref().unwrap().result
    }

    fn get_health(&self) -> &Health {
        &self.machine.get_checkpoint().records[&INDEX].health
    }
}

#[test]
fn fault_is_published_then_reported_once() {
    let mut node = TestNode::new();
    node.raise_xid(119);
    std::assert_matches!(
        &node.reconcile()[..],
        [
            Action::PublishHealth(_),
            Action::CountFault { .. },
            Action::EmitEvent {
                reason: EventReason::GpuFault,
                ..
            }
        ]
    );
    assert_eq!(node.get_health().state, HealthState::Quarantined);
    assert_eq!(node.reconcile(), []);
}

#[test]
fn application_error_is_reported_without_a_fault() {
    let mut node = TestNode::new();
    node.raise_xid(13);
    std::assert_matches!(
        &node.reconcile()[..],
        [Action::ReportApplicationError { .. }]
    );
    assert_eq!(node.get_health().state, HealthState::Healthy);
}

#[test]
fn reset_and_verification_each_run_once_and_clear_the_fault() {
    let mut node = TestNode::new();
    node.raise_xid(119);
    let reset = Action::StartTask {
        index: INDEX,
        task: RepairTask::Reset,
    };
    assert_eq!(
        node.request_step(RepairStep::Resetting, 1).last(),
        Some(&reset)
    );
    assert_eq!(node.poll(&[FaultCode::OFF_BUS]), []);
    assert_eq!(node.finish_operation(Ok(())), OperationResult::Done);
    assert!(!node.reconcile().contains(&reset));
    assert_eq!(
        node.request_step(RepairStep::Verifying, 2),
        [Action::RestartSessions]
    );
    assert_eq!(
        node.poll(&[]),
        [Action::StartTask {
            index: INDEX,
            task: RepairTask::RestoreAndQuery
        }]
    );
    assert_eq!(node.finish_operation(Ok(())), OperationResult::Done);
    assert_eq!(node.get_health().faults, []);
}

#[test]
fn xid_during_a_reset_fails_the_verification() {
    let mut node = TestNode::new();
    node.request_step(RepairStep::Resetting, 1);
    node.raise_xid(119);
    node.finish_operation(Ok(()));
    node.request_step(RepairStep::Verifying, 2);
    assert_eq!(node.poll(&[]), [Action::FinishVerification(INDEX)]);
    assert_eq!(node.finish_operation(Ok(())), OperationResult::Failed);
}

#[test]
fn blocked_reset_keeps_the_fault() {
    let mut node = TestNode::new();
    node.raise_xid(119);
    node.request_step(RepairStep::Resetting, 1);
    let error = RepairError {
        message: "in use".into(),
        is_blocked: true,
    };
    assert_eq!(node.finish_operation(Err(error)), OperationResult::Blocked);
    assert!(!node.get_health().faults[0].is_pending_verification);
}

#[test]
fn unreachable_gpu_gets_one_shot_polls_and_is_rediscovered_on_recovery() {
    let mut node = TestNode::new();
    let select_targets = |node: &TestNode| {
        node.machine
            .select_poll_targets(&node.inventory, &[INDEX].into())
    };
    assert!(select_targets(&node).busy.contains(&node.address));
    node.poll(&[FaultCode::UNREADABLE]);
    assert!(select_targets(&node).idle.contains(&node.address));
    assert_eq!(node.poll(&[]), [Action::Rediscover]);
}
