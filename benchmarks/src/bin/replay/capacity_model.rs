//! A model of the cluster's free capacity, independent of Kerf and of the scheduler.

use std::collections::BTreeMap;

use anyhow::Context;
use kerf_benchmarks::report::print_row;

use crate::trace::{Job, MILLI_PER_GPU, Trace};

struct FreeCapacity {
    cpu_milli: u64,
    memory_mib: u64,
    gpus: Vec<u64>,
}

pub struct CapacityModel {
    nodes: BTreeMap<String, FreeCapacity>,
    capacity_milli: u64,
    allocated_milli: u64,
}

impl FreeCapacity {
    fn has_cpu_and_memory_for(&self, job: Job) -> bool {
        job.cpu_milli <= self.cpu_milli && job.memory_mib <= self.memory_mib
    }

    fn fits(&self, job: Job) -> bool {
        self.has_cpu_and_memory_for(job)
            && self
                .gpus
                .iter()
                .filter(|free| **free >= job.gpu_milli)
                .count()
                >= job.gpus
    }
}

impl CapacityModel {
    pub fn from_trace(trace: &Trace) -> Self {
        let nodes = trace.machines.iter().map(|machine| {
            let gpus = vec![MILLI_PER_GPU; machine.gpus as usize];
            (
                machine.name.clone(),
                FreeCapacity {
                    cpu_milli: machine.cpu_milli,
                    memory_mib: machine.memory_mib,
                    gpus,
                },
            )
        });
        Self {
            nodes: nodes.collect(),
            capacity_milli: trace.capacity_milli(),
            allocated_milli: 0,
        }
    }

    pub fn has_capacity_for(&self, job: Job) -> bool {
        self.nodes.values().any(|free| free.fits(job))
    }

    /// Allocates `job` on `node`. Returns `false`, and changes nothing, if one of `gpus` lacks the capacity.
    pub fn try_allocate(&mut self, job: Job, node: &str, gpus: &[usize]) -> anyhow::Result<bool> {
        let free = self
            .nodes
            .get_mut(node)
            .context("the pod's node is not in the trace")?;
        anyhow::ensure!(
            gpus.len() == job.gpus && free.has_cpu_and_memory_for(job),
            "the allocation of GPUs {gpus:?} on {node} does not match the pod's request"
        );
        if gpus.iter().any(|gpu| free.gpus[*gpu] < job.gpu_milli) {
            return Ok(false);
        }
        free.cpu_milli -= job.cpu_milli;
        free.memory_mib -= job.memory_mib;
        gpus.iter().for_each(|gpu| free.gpus[*gpu] -= job.gpu_milli);
        self.allocated_milli += job.total_gpu_milli();
        Ok(true)
    }

    pub fn percent_allocated(&self) -> f64 {
        100.0 * self.allocated_milli as f64 / self.capacity_milli as f64
    }

    /// Prints the free GPU capacity by cause. A node counts as short of CPU or memory if fewer than half of
    /// the `unscheduled` jobs fit on it.
    pub fn report_stranded(&self, unscheduled: &[Job]) {
        let mut stranded = BTreeMap::<_, u64>::new();
        for node in self.nodes.values() {
            let lacks_cpu_or_memory = 2 * unscheduled
                .iter()
                .filter(|job| node.has_cpu_and_memory_for(**job))
                .count()
                < unscheduled.len();
            for free in &node.gpus {
                let cause = match (*free, lacks_cpu_or_memory) {
                    (MILLI_PER_GPU, _) => "on idle GPUs, for want of CPU or memory",
                    (_, true) => "on shared GPUs of nodes short of CPU or memory",
                    (_, false) => "on shared GPUs, too small for most pods",
                };
                *stranded.entry(cause).or_default() += free;
            }
        }
        for (cause, amount) in stranded {
            print_row(
                &format!("  left {cause}"),
                format_args!("{:.2}%", 100.0 * amount as f64 / self.capacity_milli as f64),
            );
        }
    }
}
