//! Tests of repairs on an in-memory cluster, whose driver responds immediately.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::{
    api::{
        core::v1::{Node, Pod},
        resource::v1::ResourceClaim,
    },
    apimachinery::pkg::apis::meta::v1::Time,
};
use kerf_api::{
    GpuIndex,
    crd::{GpuNode, GpuNodeStatus, GpuPolicy, GpuStatus},
    health::{
        Fault, FaultCode, Health, OperationResult, OperationStatus, Repair, RepairSpec, RepairStep,
    },
};
use kerf_fixtures::gpus::build_h100;
use serde_json::{Value, from_value, json};

use crate::{
    cache::{CachedResource, ClaimSummary, ClusterCache},
    clock::SystemClock,
    cycle::{Planner, PlannerSettings},
};

struct TestCluster {
    cache: ClusterCache,
    /// The result of every reset. With `None`, resets never finish.
    reset_result: Option<OperationResult>,
    evicted: Vec<String>,
    needs_reboot: bool,
}

impl TestCluster {
    fn with_gpus(gpus: u32) -> Self {
        let indices = (0..gpus).map(GpuIndex);
        let status = GpuNodeStatus {
            gpus: indices
                .clone()
                .map(|index| {
                    (
                        index,
                        GpuStatus {
                            gpu: build_h100(index.0),
                            reconfiguration_error: None,
                        },
                    )
                })
                .collect(),
            observed_generation: 1,
            health: indices.map(|index| (index, Health::default())).collect(),
            ..Default::default()
        };
        let mut cache = ClusterCache::default();
        cache.apply(from_value::<Node>(json!({"metadata": {"name": "n"}})).unwrap());
        cache.apply(GpuNode {
            status: Some(status),
            ..GpuNode::new("n", Default::default())
        });
        Self {
            cache,
            reset_result: Some(OperationResult::Done),
            evicted: Vec::new(),
            needs_reboot: false,
        }
    }

    fn get_health_mut(&mut self, gpu: u32) -> &mut Health {
        Arc::make_mut(self.cache.gpu_nodes.get_mut("n").unwrap())
            .status
            .as_mut()
            .unwrap()
            .health
            .get_mut(&GpuIndex(gpu))
            .unwrap()
    }

    fn add_fault(&mut self, gpu: u32, fault_code: FaultCode) {
        let fault_action = fault_code.get_default_action();
        let since = Time(self.cache.time);
        self.get_health_mut(gpu).faults.push(Fault {
            code: fault_code,
            action: fault_action,
            since,
            detail: String::new(),
            partition: None,
            is_pending_verification: false,
        });
    }

    fn set_health_rules(&mut self, health: Value) {
        self.cache.apply(
            from_value::<GpuPolicy>(json!({"metadata": {}, "spec": {"health": health}})).unwrap(),
        );
    }

    fn run_pod_on(&mut self, device: &str) {
        let status = json!({
            "allocation": {"devices": {"results": [{"request": "r", "driver": "d", "pool": "n", "device": device}]}},
            "reservedFor": [{"resource": "pods", "name": device, "uid": device}],
        });
        let metadata = json!({"name": device, "uid": device});
        self.cache.apply(
            from_value::<ResourceClaim>(
                json!({"metadata": metadata, "spec": {}, "status": status}),
            )
            .unwrap(),
        );
        self.cache.apply(
            from_value::<Pod>(json!({"metadata": metadata, "status": {"phase": "Running"}}))
                .unwrap(),
        );
    }

    /// Runs one cycle per second, each with a new planner. Returns each GPU's repair step.
    fn run_for_seconds(&mut self, seconds: u64) -> Vec<Option<RepairStep>> {
        for _ in 0..seconds {
            self.cache.time += Duration::from_secs(1);
            let actions = Planner::new(
                "d".parse().unwrap(),
                PlannerSettings::default(),
                Arc::new(SystemClock),
            )
            .run_cycle(&mut self.cache, Instant::now());
            self.needs_reboot = actions.reboot_conditions.values().any(Option::is_some);
            for claim in actions.claims_to_relabel {
                let mut closed = ClaimSummary::clone(&claim);
                closed.is_closed = true;
                self.cache.claims.insert(claim.name.clone(), closed.into());
                self.cache.closed_claims.insert(claim.name.clone());
            }
            for pod in actions.evictions {
                self.evicted.push(pod.name.name.to_string());
                ResourceClaim::update_cache(&mut self.cache, pod.name.clone(), None);
            }
            let node = Arc::make_mut(self.cache.gpu_nodes.get_mut("n").unwrap());
            actions
                .gpu_node_patches
                .into_values()
                .for_each(|write| node.spec.repairs = write.repair_spec);
            for (index, health) in &mut node.status.as_mut().unwrap().health {
                let Some(repair) = node
                    .spec
                    .repairs
                    .get(index)
                    .and_then(|repair_spec| repair_spec.repair.as_ref())
                else {
                    continue;
                };
                let result = match (repair.step, self.reset_result) {
                    (RepairStep::Resetting, Some(result)) => result,
                    (RepairStep::Verifying, _) if !health.is_waiting_for_fabric() => {
                        OperationResult::Done
                    }
                    _ => continue,
                };
                health.faults.retain(|fault| !fault.is_pending_verification);
                health.faults.iter_mut().for_each(|fault| {
                    fault.is_pending_verification = result == OperationResult::Done
                });
                health.last_operation = Some(OperationStatus {
                    operation_id: repair.operation_id,
                    result,
                    message: String::new(),
                });
            }
        }
        let node = &self.cache.gpu_nodes["n"];
        let step = |index| Some(node.spec.repairs.get(index)?.repair.as_ref()?.step);
        node.status
            .iter()
            .flat_map(|status| status.health.keys())
            .map(step)
            .collect()
    }
}

#[test]
fn repair_drains_only_failed_gpu_and_survives_controller_restarts() {
    let mut cluster = TestCluster::with_gpus(2);
    ["gpu-0", "gpu-1"]
        .into_iter()
        .for_each(|device| cluster.run_pod_on(device));
    cluster.add_fault(0, FaultCode::from_xid(119));
    let mut steps = Vec::from_iter((0..9).filter_map(|_| cluster.run_for_seconds(1)[0]));
    steps.dedup();
    assert_eq!(
        steps,
        [
            RepairStep::Quarantined,
            RepairStep::Draining,
            RepairStep::Resetting,
            RepairStep::Verifying,
            RepairStep::Returned
        ]
    );
    assert_eq!(cluster.evicted, ["gpu-0"]);
}

#[test]
fn pod_on_working_gpu_is_evicted_only_by_policy() {
    let mut cluster = TestCluster::with_gpus(1);
    cluster.run_pod_on("gpu-0");
    cluster.add_fault(0, FaultCode::REMAP_PENDING);
    assert_eq!(
        (cluster.run_for_seconds(3600), cluster.evicted.len()),
        (vec![Some(RepairStep::Quarantined)], 0)
    );
    cluster.set_health_rules(json!({"evict": "Always"}));
    assert_eq!(
        (cluster.run_for_seconds(9), cluster.evicted.len()),
        (vec![Some(RepairStep::Returned)], 1)
    );
}

#[test]
fn repeated_faults_back_off_then_retire_gpu_until_repair_is_requested() {
    let mut cluster = TestCluster::with_gpus(1);
    let mut seconds_to_repair = || {
        cluster.add_fault(0, FaultCode::from_xid(119));
        (1..200).find(|_| cluster.run_for_seconds(1) == [Some(RepairStep::Returned)])
    };
    assert_eq!(
        [(); 4].map(|()| seconds_to_repair()),
        [Some(4), Some(31), Some(61), None]
    );
    assert_eq!(cluster.run_for_seconds(1), [Some(RepairStep::Retired)]);
    cluster.add_fault(0, FaultCode::REQUESTED);
    cluster.get_health_mut(0).observed_requests.repair = Some(1);
    assert_eq!(cluster.run_for_seconds(4), [Some(RepairStep::Returned)]);
}

#[test]
fn drills_never_retire_a_gpu() {
    let mut cluster = TestCluster::with_gpus(1);
    for _ in 0..10 {
        cluster.add_fault(0, FaultCode::DRILL);
        assert_eq!(cluster.run_for_seconds(4), [Some(RepairStep::Returned)]);
    }
}

#[test]
fn failed_resets_escalate_to_reboot_then_retirement() {
    let mut cluster = TestCluster::with_gpus(1);
    cluster.reset_result = Some(OperationResult::Failed);
    cluster.add_fault(0, FaultCode::from_xid(119));
    assert_eq!(
        (cluster.run_for_seconds(120), cluster.needs_reboot),
        (vec![Some(RepairStep::AwaitingReboot)], true)
    );
    let mut after_reboot = || {
        cluster.get_health_mut(0).reload_count += 1;
        (
            cluster.run_for_seconds(120)[0].unwrap(),
            cluster.needs_reboot,
        )
    };
    assert_eq!(
        [(); 3].map(|()| after_reboot()),
        [
            (RepairStep::AwaitingReboot, true),
            (RepairStep::AwaitingReboot, true),
            (RepairStep::Retired, false)
        ]
    );
}

#[test]
fn blocked_reset_does_not_count_as_failure() {
    let mut cluster = TestCluster::with_gpus(1);
    cluster.reset_result = Some(OperationResult::Blocked);
    cluster.add_fault(0, FaultCode::from_xid(119));
    cluster.run_for_seconds(3600);
    cluster.reset_result = Some(OperationResult::Done);
    assert_eq!(
        (cluster.run_for_seconds(65), cluster.needs_reboot),
        (vec![Some(RepairStep::Returned)], false)
    );
}

#[test]
fn concurrency_limit_applies_until_step_times_out() {
    let mut cluster = TestCluster::with_gpus(60);
    cluster.reset_result = None;
    (0..5).for_each(|gpu| cluster.add_fault(gpu, FaultCode::from_xid(119)));
    let mut resetting = |seconds| {
        cluster
            .run_for_seconds(seconds)
            .iter()
            .filter(|step| **step == Some(RepairStep::Resetting))
            .count()
    };
    assert_eq!([resetting(500), resetting(200)], [3, 5]);
}

#[test]
fn circuit_breaker_stays_open_until_repair_is_requested() {
    let mut cluster = TestCluster::with_gpus(8);
    ["gpu-0", "gpu-1"]
        .into_iter()
        .for_each(|device| cluster.run_pod_on(device));
    cluster.add_fault(0, FaultCode::ECC);
    (1..4).for_each(|gpu| cluster.add_fault(gpu, FaultCode::from_xid(119)));
    assert_eq!(
        cluster.run_for_seconds(3600)[..4],
        [Some(RepairStep::Quarantined); 4]
    );
    assert!(cluster.evicted.is_empty());
    cluster.add_fault(0, FaultCode::REQUESTED);
    assert_eq!(
        cluster.run_for_seconds(15)[..4],
        [
            RepairStep::Quarantined,
            RepairStep::Returned,
            RepairStep::Returned,
            RepairStep::Returned
        ]
        .map(Some)
    );
}

#[test]
fn report_only_or_drained_gpu_is_not_repaired() {
    for is_drained in [false, true] {
        let mut cluster = TestCluster::with_gpus(1);
        cluster.run_pod_on("gpu-0");
        cluster.add_fault(0, FaultCode::OFF_BUS);
        if is_drained {
            cluster.add_fault(0, FaultCode::DRAINED)
        } else {
            cluster.set_health_rules(json!({"reportOnly": true}))
        }
        assert_eq!(
            cluster.run_for_seconds(600),
            [Some(RepairStep::Quarantined)]
        );
        assert_eq!((cluster.evicted.len(), cluster.needs_reboot), (0, false));
    }
}

impl TestCluster {
    fn get_repair(&self, gpu: u32) -> Repair {
        self.cache.gpu_nodes["n"].spec.repairs[&GpuIndex(gpu)]
            .repair
            .clone()
            .unwrap()
    }

    fn reboot_gpus(&mut self, gpu_count: u32) {
        for gpu in 0..gpu_count {
            let health = self.get_health_mut(gpu);
            health.reload_count += 1;
            health
                .faults
                .iter_mut()
                .for_each(|fault| fault.is_pending_verification = true);
        }
    }
}

#[test]
fn node_wide_reboot_counts_only_against_failed_gpu() {
    let mut cluster = TestCluster::with_gpus(3);
    cluster.run_pod_on("gpu-1");
    for _ in 0..5 {
        cluster.add_fault(0, FaultCode::from_xid(79));
        (0..3).for_each(|gpu| cluster.add_fault(gpu, FaultCode::REBOOT_NEEDED));
        assert_eq!(
            cluster.run_for_seconds(130)[1..],
            [Some(RepairStep::AwaitingReboot); 2]
        );
        assert!(cluster.needs_reboot);
        cluster.reboot_gpus(3);
        assert_eq!(
            cluster.run_for_seconds(5)[1..],
            [Some(RepairStep::Returned); 2]
        );
    }
    assert_eq!(
        [0, 1, 2].map(|gpu| cluster.get_repair(gpu).attempts.len()),
        [3, 0, 0]
    );
    assert_eq!(cluster.get_repair(0).step, RepairStep::Retired);
    assert!(cluster.evicted.is_empty());
}

#[test]
fn node_wide_reboot_does_not_retire_a_gpu_at_its_repair_limit() {
    let mut cluster = TestCluster::with_gpus(1);
    cluster.set_health_rules(json!({"maxRepairs": 1}));
    cluster.add_fault(0, FaultCode::from_xid(119));
    assert_eq!(cluster.run_for_seconds(5), [Some(RepairStep::Returned)]);
    cluster.add_fault(0, FaultCode::REBOOT_NEEDED);
    assert_eq!(
        cluster.run_for_seconds(3),
        [Some(RepairStep::AwaitingReboot)]
    );
}

#[test]
fn unready_fabric_causes_no_repair_under_any_policy() {
    let rules = json!({"remedies": {"fabric": "Reset"}, "evict": "Always"});
    let mut cluster = TestCluster::with_gpus(1);
    cluster.set_health_rules(rules.clone());
    cluster.run_pod_on("gpu-0");
    cluster.add_fault(0, FaultCode::FABRIC);
    cluster.get_health_mut(0).update_state(
        &RepairSpec {
            rules: from_value(rules).unwrap(),
            ..RepairSpec::default()
        },
        false,
    );
    assert_eq!(
        cluster.get_health_mut(0).state,
        kerf_api::health::HealthState::Withheld
    );
    assert_eq!(cluster.run_for_seconds(600), [None]);
    assert!(cluster.evicted.is_empty());
}

#[test]
fn verification_waiting_for_fabric_counts_once_and_releases_concurrency() {
    let mut cluster = TestCluster::with_gpus(60);
    for gpu in 0..3 {
        cluster.add_fault(gpu, FaultCode::from_xid(119));
        cluster.add_fault(gpu, FaultCode::FABRIC);
    }
    assert_eq!(
        cluster.run_for_seconds(10)[..3],
        [Some(RepairStep::Verifying); 3]
    );
    cluster.add_fault(3, FaultCode::from_xid(119));
    assert_eq!(cluster.run_for_seconds(10)[3], Some(RepairStep::Returned));
    let repair = cluster.get_repair(0);
    assert_eq!(
        (repair.step, repair.attempts.len()),
        (RepairStep::Verifying, 1)
    );
    assert!(repair.message.contains("nvidia-fabricmanager"));
}
