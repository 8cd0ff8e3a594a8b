//! Totals over all GPUs, updated incrementally for each changed node.

use std::collections::BTreeMap;

use kerf_api::{Bytes, Percent, crd::Mode};

use super::node_info::NodeInfo;
use crate::cache::GpuAmount;

/// A quantity that is summed over the GPUs of one model.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ModelMetric {
    Gpus,
    Memory,
    MemoryAllocated,
    MemoryStranded,
    MemoryOutOfService,
    Cores,
    CoresAllocated,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum TotalKey {
    Model(String, ModelMetric),
    MemorySize(Bytes),
    /// Idle GPUs that cannot leave this MIG mode without `allowReset`.
    NeedsReset {
        mig: bool,
    },
    /// GPUs with a health record, including those that NVML cannot query.
    Reported,
}

/// The number of GPUs that have exactly `memory` allocatable.
#[derive(Clone, Copy)]
pub struct MemorySizeCount {
    pub memory: Bytes,
    pub gpu_count: usize,
}

#[derive(Clone, Default)]
pub struct ClusterTotals(BTreeMap<TotalKey, u64>);

impl ClusterTotals {
    pub fn from_node(node_info: &NodeInfo) -> Self {
        use ModelMetric::*;
        let mut totals = Self::default();
        for gpu_state in &node_info.gpu_states {
            let total_memory = gpu_state.rules.get_shareable_memory(&gpu_state.gpu);
            let GpuAmount { memory, cores } = gpu_state.sum_allocated();
            let is_in_service = gpu_state.health.state.is_in_service();
            // Enumerating every partition of an idle GPU would dominate the cycle's time.
            let is_free = gpu_state.allocations.is_empty()
                && is_in_service
                && gpu_state.allows(Mode::Compute);
            let free_memory = if is_free {
                total_memory
            } else {
                gpu_state.compute_free_capacity().memory
            };
            let unused = (
                if is_in_service {
                    MemoryStranded
                } else {
                    MemoryOutOfService
                },
                total_memory.0.saturating_sub((memory + free_memory).0),
            );
            let capacities = [
                (Gpus, 1),
                (Memory, total_memory.0),
                (Cores, gpu_state.rules.get_shareable_cores().0),
            ];
            totals.add_model_totals(&gpu_state.gpu.product_name, &capacities);
            totals.add_model_totals(
                &gpu_state.gpu.product_name,
                &[
                    (MemoryAllocated, memory.0),
                    (CoresAllocated, cores.0),
                    unused,
                ],
            );
            totals.add(TotalKey::MemorySize(total_memory), 1);
            totals.add(
                TotalKey::NeedsReset {
                    mig: gpu_state.gpu.is_in_mig_mode(),
                },
                (gpu_state.allocations.is_empty() && gpu_state.needs_disallowed_reset()).into(),
            );
        }
        for (index, health) in node_info
            .gpu_node
            .status
            .iter()
            .flat_map(|status| &status.health)
        {
            totals.add(TotalKey::Reported, 1);
            if node_info.get_gpu_state(*index).is_none() {
                let memory = health.memory.unwrap_or_default().0;
                let unavailable = [
                    (Gpus, 1),
                    (Memory, memory),
                    (MemoryOutOfService, memory),
                    (Cores, Percent::ALL.0),
                ];
                totals.add_model_totals(health.model.as_deref().unwrap_or_default(), &unavailable);
            }
        }
        totals
    }

    fn add_model_totals(&mut self, model: &str, amounts: &[(ModelMetric, u64)]) {
        amounts
            .iter()
            .for_each(|(metric, amount)| self.add(TotalKey::Model(model.into(), *metric), *amount));
    }

    /// Wrapping addition makes subtracting an earlier contribution exact.
    fn add(&mut self, key: TotalKey, amount: u64) {
        match self.get(&key).wrapping_add(amount) {
            0 => self.0.remove(&key),
            sum => self.0.insert(key, sum),
        };
    }

    fn get(&self, key: &TotalKey) -> u64 {
        self.0.get(key).copied().unwrap_or_default()
    }

    pub fn replace_contribution(&mut self, old: &Self, new: &Self) {
        old.0
            .iter()
            .for_each(|(key, amount)| self.add(key.clone(), amount.wrapping_neg()));
        new.0
            .iter()
            .for_each(|(key, amount)| self.add(key.clone(), *amount));
    }

    pub fn list_models(&self) -> impl Iterator<Item = &str> {
        self.0.keys().filter_map(|key| match key {
            TotalKey::Model(model, ModelMetric::Gpus) => Some(&**model),
            _ => None,
        })
    }

    pub fn get_model_total(&self, model: &str, metric: ModelMetric) -> u64 {
        self.get(&TotalKey::Model(model.into(), metric))
    }

    pub fn list_memory_sizes(&self) -> impl Iterator<Item = MemorySizeCount> {
        self.0.iter().filter_map(|(key, count)| match key {
            TotalKey::MemorySize(memory) => Some(MemorySizeCount {
                memory: *memory,
                gpu_count: *count as usize,
            }),
            _ => None,
        })
    }

    pub fn gpu_count(&self) -> usize {
        self.get(&TotalKey::Reported) as usize
    }

    pub fn has_gpu_needing_reset(&self, mig: bool) -> bool {
        self.get(&TotalKey::NeedsReset { mig }) > 0
    }
}
