//! The HTTP endpoints for Prometheus and `kubectl kerf`.

mod diagnostics;
mod gauges;

use std::sync::Arc;

use axum::{Json, Router, extract::State, routing::get};
use kerf_api::{
    Bytes, GpuIndex, Percent,
    driver_http::{ClaimUsage, GpuUsage, Usage},
    health::FaultCode,
};

use self::{diagnostics::collect_diagnostics, gauges::render_metrics};
use crate::{
    checkpoint::{Access, CheckpointStore, ClaimCheckpoint},
    discovery::{Inventory, InventoryState},
    host_fs::HostFs,
    inventory::InventoryStore,
    prepare::{Preparer, resolve_devices},
    telemetry_cache::{Sample, TelemetryCache},
};

pub struct Reporter {
    pub host: HostFs,
    pub checkpoints: Arc<CheckpointStore>,
    pub inventory: Arc<InventoryStore>,
    pub telemetry: Arc<TelemetryCache>,
    pub preparer: Arc<Preparer>,
}

impl Reporter {
    pub fn into_router(self) -> Router {
        type SharedState = State<Arc<Reporter>>;
        Router::new()
            .route(
                "/metrics",
                get(async |State(reporter): SharedState| {
                    render_metrics(&reporter.collect_usage().await)
                }),
            )
            .route(
                "/usage",
                get(async |State(reporter): SharedState| Json(reporter.collect_usage().await)),
            )
            .route(
                "/setup",
                get(async |State(reporter): SharedState| {
                    Json(collect_diagnostics(&reporter.host, &reporter.inventory).await)
                }),
            )
            .with_state(Arc::new(self))
    }

    async fn collect_usage(&self) -> Usage {
        let checkpoints = self
            .checkpoints
            .read(|guard| Vec::from_iter(guard.checkpoints().values().cloned()))
            .await;
        let InventoryState::Ready(inventory) = &self.inventory.get_state() else {
            return Usage::default();
        };
        let gpus = inventory.health.iter().map(|(&index, health)| GpuUsage {
            index,
            uuid: health.uuid.clone(),
            model: health.model.clone(),
            state: health.state,
            memory: health.memory,
            gauges: self
                .get_sample(inventory, index)
                .map_or_default(|sample| sample.telemetry.gauges),
        });

        let prepared = checkpoints
            .iter()
            .flatten()
            .filter(|checkpoint| !checkpoint.is_released);
        Usage {
            gpus: gpus.collect(),
            claims: prepared
                .flat_map(|checkpoint| self.collect_claim_usage(checkpoint, inventory))
                .collect(),
        }
    }

    fn get_sample(&self, inventory: &Inventory, index: GpuIndex) -> Option<Arc<Sample>> {
        let is_unreachable = inventory.health.get(&index)?.faults.iter().any(|fault| {
            !fault.is_pending_verification && FaultCode::prevents_polling(&fault.code)
        });
        self.telemetry.get_sample(index).filter(|_| !is_unreachable)
    }

    fn collect_claim_usage(
        &self,
        checkpoint: &ClaimCheckpoint,
        inventory: &Inventory,
    ) -> Vec<ClaimUsage> {
        let uid = &checkpoint.claim.uid;
        let mut limiter_counters = self.preparer.read_limiter_counters(&checkpoint.claim.uid);
        let mut usages = Vec::new();
        for container_device in resolve_devices(checkpoint, inventory).unwrap_or_default() {
            let Some(access) = checkpoint
                .devices
                .iter()
                .filter(|device| device.get_cdi_name() == container_device.cdi_name)
                .map(|device| device.access)
                .find(|access| *access != Access::Admin)
            else {
                continue;
            };
            let sample = self.get_sample(inventory, container_device.index);
            let (memory_limit, used) = match (access, container_device.limit) {
                (Access::Partition { placement, .. }, _) => {
                    let profile = container_device
                        .gpu
                        .mig
                        .as_ref()
                        .and_then(|mig| mig.find_profile(placement));
                    let id = inventory
                        .instances
                        .get(&container_device.index)
                        .and_then(|all| all.get(&placement.start))
                        .map(|ids| ids.id);
                    let used = sample.zip(id).and_then(|(sample, id)| {
                        sample.telemetry.memory_by_instance.get(&id).copied()
                    });
                    (
                        profile.map_or_default(|profile| profile.memory),
                        Some((used, None)),
                    )
                }
                (_, Some(share)) => (
                    share.memory,
                    sample.map(|sample| {
                        let [memory, time] = [
                            &sample.telemetry.memory_by_process,
                            &sample.telemetry.utilization_by_process,
                        ]
                        .map(|all| sample.sum_for_claim(uid, all));
                        (memory.map(Bytes), time.map(Percent))
                    }),
                ),
                (_, None) => (
                    container_device.gpu.memory,
                    sample.map(|sample| {
                        (
                            sample.telemetry.gauges.memory_used,
                            sample.telemetry.gauges.utilization,
                        )
                    }),
                ),
            };
            let (memory_used, utilization) = used.unwrap_or_default();
            let counters = container_device.limit.and_then(|_| limiter_counters.next());
            usages.push(ClaimUsage {
                namespace: checkpoint.claim.namespace.clone(),
                claim: checkpoint.claim.name.clone(),
                pods: self.preparer.list_consumer_pods(uid),
                gpu: container_device.index.to_string(),
                device: container_device.cdi_name,
                memory_used,
                memory_limit,
                utilization,
                cores_limit: container_device
                    .limit
                    .map(|share| share.cores)
                    .filter(|cores| cores.0 > 0),
                throttled_seconds: counters.map(|counters| counters.throttled_ns as f64 / 1e9),
                allocations_refused: counters.map(|counters| counters.refused_allocation_count),
            });
        }
        usages
    }
}
