//! Reconciles each GPU's MIG mode with its plan, and recreates the partitions of prepared claims
//! after a reboot or a reload of the NVIDIA driver.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use kerf_api::{GpuIndex, Placement};
use kerf_nvml::GpuOperation;
use tokio::{task::JoinSet, time::timeout};

use super::GpuManager;
use crate::{
    checkpoint::ClaimCheckpoint,
    discovery::Inventory,
    events::{EventReason, EventSender},
    gpu_node::{GpuNodeReceiver, GpuNodeState},
};

const MIN_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);

pub struct MigReconciler {
    pub manager: Arc<GpuManager>,
    pub gpu_node: GpuNodeReceiver,
    pub events: EventSender,
    /// The interval between polls for changes that were made outside Kerf.
    pub poll_interval: Duration,
}

#[derive(Debug, PartialEq)]
struct DesiredMigState {
    is_enabled: bool,
    may_reset: bool,
    partitions: BTreeSet<Placement>,
}

impl MigReconciler {
    pub async fn run(self) -> ! {
        let reconciler = Arc::new(self);
        let mut tasks = JoinSet::new();
        let mut started_indices = BTreeSet::new();
        let mut inventory = reconciler.manager.inventory.subscribe();
        loop {
            let state = inventory.borrow_and_update().clone();
            for (&index, gpu) in state
                .as_ready()
                .into_iter()
                .flat_map(|inventory| &inventory.gpus)
            {
                if gpu.mig.is_some() && started_indices.insert(index) {
                    tasks.spawn(reconciler.clone().run_gpu_loop(index));
                }
            }
            let _ = inventory.changed().await;
        }
    }

    async fn run_gpu_loop(self: Arc<Self>, index: GpuIndex) {
        let mut retry_delay = MIN_RETRY_DELAY;
        loop {
            let pending = self.find_pending_change(index).await;
            let result = if pending.is_some() {
                self.reconcile_gpu(index).await
            } else {
                Ok(())
            };
            let reconfiguration_error = result.err().map(|error| format!("{error:#}"));
            let delay = if reconfiguration_error.is_some() {
                retry_delay
            } else {
                self.poll_interval
            };
            retry_delay = if reconfiguration_error.is_some() {
                MAX_RETRY_DELAY.min(retry_delay * 2)
            } else {
                MIN_RETRY_DELAY
            };
            self.report_obstacle(index, reconfiguration_error).await;
            if timeout(delay, self.wait_for_change(index, &pending))
                .await
                .is_err()
                && pending.is_none()
                && self
                    .manager
                    .inventory
                    .get_state()
                    .as_ready()
                    .is_some_and(|inventory| may_reconfigure(inventory, index, false))
                && let Ok(mut gpu_guard) = self.manager.lock_gpu(index).await
            {
                let _ = gpu_guard.read_mig_state().await;
            }
        }
    }

    /// Returns when the GPU's pending change differs from `previous`.
    async fn wait_for_change(&self, index: GpuIndex, previous: &Option<DesiredMigState>) {
        let mut inventory = self.manager.inventory.subscribe();
        let mut gpu_node = self.gpu_node.clone();
        gpu_node.mark_unchanged();
        while self.find_pending_change(index).await == *previous {
            tokio::select! { _ = inventory.changed() => {}, _ = gpu_node.changed() => {} }
        }
    }

    async fn find_pending_change(&self, index: GpuIndex) -> Option<DesiredMigState> {
        let partitions = self
            .manager
            .checkpoints
            .read(move |guard| list_required_partitions(guard.checkpoints().values(), index))
            .await
            .ok()?;
        let state = self.manager.inventory.get_state();
        compute_pending_change(
            state.as_ready()?,
            &self.gpu_node.borrow(),
            index,
            partitions,
        )
    }

    async fn reconcile_gpu(&self, index: GpuIndex) -> anyhow::Result<()> {
        let mut gpu_guard = self.manager.lock_gpu(index).await?;
        // A prepare or unprepare may have held the lock in the meantime.
        let Some(desired) = self.find_pending_change(index).await else {
            return Ok(());
        };
        let current = gpu_guard.read_mig_state().await?;
        if current.enabled != desired.is_enabled {
            gpu_guard
                .set_mig_mode(&current, desired.is_enabled, desired.may_reset)
                .await?;
        }
        for placement in desired.partitions {
            gpu_guard
                .apply_operation(GpuOperation::CreatePartition(placement))
                .await?;
        }
        Ok(())
    }

    /// Stores the GPU's reconfiguration error, and emits an event if the error is new.
    async fn report_obstacle(&self, index: GpuIndex, reconfiguration_error: Option<String>) {
        let previous = self
            .manager
            .inventory
            .replace_obstacle(index, reconfiguration_error.clone())
            .await;
        if let Some(reconfiguration_error) = reconfiguration_error
            .filter(|reconfiguration_error| previous.as_ref() != Some(reconfiguration_error))
        {
            self.events.emit_node_event(
                EventReason::PartitionFailed,
                format!("cannot set up {index} as planned, still trying: {reconfiguration_error}"),
            );
        }
    }
}

/// Returns the managed partitions of the unreleased claims on the GPU `index`.
fn list_required_partitions<'a>(
    checkpoints: impl Iterator<Item = &'a ClaimCheckpoint>,
    index: GpuIndex,
) -> BTreeSet<Placement> {
    checkpoints
        .filter(|checkpoint| !checkpoint.is_released)
        .flat_map(ClaimCheckpoint::managed_partitions)
        .filter(|partition| partition.gpu == index)
        .map(|partition| partition.placement)
        .collect()
}

/// An unresponsive GPU is never reconfigured, and one that is out of service only for a claim.
fn may_reconfigure(inventory: &Inventory, index: GpuIndex, is_claimed: bool) -> bool {
    !inventory.is_unresponsive(index)
        && (is_claimed
            || inventory
                .health
                .get(&index)
                .is_none_or(|health| health.state.is_in_service()))
}

/// Returns the desired state if the GPU differs from it and may be reconfigured.
fn compute_pending_change(
    inventory: &Inventory,
    gpu_node: &GpuNodeState,
    index: GpuIndex,
    partitions: BTreeSet<Placement>,
) -> Option<DesiredMigState> {
    let gpu = inventory.get_gpu(index)?;
    let plan = gpu_node.find_plan(index, gpu);
    let is_claimed = !partitions.is_empty();
    let is_enabled = plan.map_or(gpu.is_in_mig_mode() || is_claimed, |plan| plan.mig);
    let may_reset = plan.is_some_and(|plan| plan.rules.allow_reset == Some(true));
    let exists = |placement: &Placement| {
        inventory
            .capabilities
            .contains_key(&(index, placement.start))
    };
    let differs = is_enabled != gpu.is_in_mig_mode() || !partitions.iter().all(exists);
    (differs && may_reconfigure(inventory, index, is_claimed)).then_some(DesiredMigState {
        is_enabled,
        may_reset,
        partitions,
    })
}

#[cfg(test)]
mod tests {
    use kerf_api::{
        Gpu, Mig,
        crd::{GpuNode, GpuNodeSpec, Plan, Rules},
        health::{Health, HealthState},
    };
    use kerf_fixtures::gpus::build_h100_mig;

    use super::*;
    use crate::{
        checkpoint::Access,
        fixtures::{build_checkpoint, build_gpu},
    };

    const INDEX: GpuIndex = GpuIndex(0);
    const PLACEMENT: Placement = Placement {
        profile: 19,
        start: 6,
    };

    fn build_mig_inventory(enabled: bool) -> Inventory {
        let mut inventory = Inventory::default();
        inventory.insert_gpu(
            INDEX,
            Gpu {
                mig: Some(Mig {
                    enabled,
                    ..build_h100_mig()
                }),
                ..build_gpu(0)
            },
        );
        inventory
    }

    fn build_gpu_node(gpu: Gpu, mig: bool, allow_reset: Option<bool>) -> GpuNodeState {
        let plan = Plan {
            uuid: gpu.uuid,
            mig,
            devices: Vec::new(),
            rules: Rules {
                allow_reset,
                ..Rules::default()
            },
        };
        let spec = GpuNodeSpec {
            plans: [(INDEX, plan)].into(),
            ..GpuNodeSpec::default()
        };
        GpuNodeState::Present(GpuNode::new("node", spec).into())
    }

    #[test]
    fn mode_changes_only_if_the_plan_differs() {
        for (current, planned) in [(false, false), (false, true), (true, false), (true, true)] {
            let gpu_node = build_gpu_node(build_gpu(0), planned, None);
            let pending =
                compute_pending_change(&build_mig_inventory(current), &gpu_node, INDEX, [].into());
            assert_eq!(
                pending.map(|desired| desired.is_enabled),
                (current != planned).then_some(planned)
            );
        }
    }

    #[test]
    fn reset_needs_explicit_permission() {
        for (allow_reset, expected) in [(None, false), (Some(false), false), (Some(true), true)] {
            let gpu_node = build_gpu_node(build_gpu(0), true, allow_reset);
            let pending =
                compute_pending_change(&build_mig_inventory(false), &gpu_node, INDEX, [].into());
            assert_eq!(pending.unwrap().may_reset, expected);
        }
    }

    #[test]
    fn plan_for_a_replaced_gpu_is_ignored() {
        let gpu_node = build_gpu_node(build_gpu(1), true, None);
        assert_eq!(
            compute_pending_change(&build_mig_inventory(false), &gpu_node, INDEX, [].into()),
            None
        );
    }

    #[test]
    fn claimed_partition_is_recreated_without_a_plan_until_it_exists() {
        let find_change = |inventory: &Inventory| {
            compute_pending_change(inventory, &GpuNodeState::Absent, INDEX, [PLACEMENT].into())
        };
        let expected = Some(DesiredMigState {
            is_enabled: true,
            may_reset: false,
            partitions: [PLACEMENT].into(),
        });
        assert_eq!(find_change(&build_mig_inventory(false)), expected);
        let mut inventory = build_mig_inventory(true);
        assert_eq!(find_change(&inventory), expected);
        inventory
            .capabilities
            .insert((INDEX, PLACEMENT.start), Vec::new());
        assert_eq!(find_change(&inventory), None);
    }

    #[test]
    fn cordoned_gpu_is_reconfigured_only_for_a_claim_and_unresponsive_gpu_never() {
        let gpu_node = build_gpu_node(build_gpu(0), true, None);
        let mut inventory = build_mig_inventory(false);
        inventory.health.insert(
            INDEX,
            Health {
                state: HealthState::Cordoned,
                ..Health::default()
            },
        );
        assert_eq!(
            compute_pending_change(&inventory, &gpu_node, INDEX, [].into()),
            None
        );
        assert!(compute_pending_change(&inventory, &gpu_node, INDEX, [PLACEMENT].into()).is_some());
        inventory.unavailable_gpus.insert(INDEX, "timed out".into());
        assert_eq!(
            compute_pending_change(&inventory, &gpu_node, INDEX, [PLACEMENT].into()),
            None
        );
    }

    #[test]
    fn only_managed_partitions_of_unreleased_claims_are_required() {
        let build_access = |start, is_managed| Access::Partition {
            placement: Placement { start, ..PLACEMENT },
            is_managed,
        };
        let checkpoints = [
            build_checkpoint(
                "running",
                [
                    (0, build_access(6, true)),
                    (0, build_access(5, false)),
                    (1, build_access(4, true)),
                ],
            ),
            ClaimCheckpoint {
                is_released: true,
                ..build_checkpoint("released", [(0, build_access(3, true))])
            },
        ];
        assert_eq!(
            list_required_partitions(checkpoints.iter(), INDEX),
            [PLACEMENT].into()
        );
    }
}
