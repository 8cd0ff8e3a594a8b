//! The nodes and pods to replay: those of Alibaba's openb trace, or a small synthetic one.

use std::path::Path;

use anyhow::Context;
use fastrand::Rng;
use serde::{Deserialize, de::DeserializeOwned};

/// GPUs are counted in thousandths.
pub const MILLI_PER_GPU: u64 = 1000;
/// Jobs are sampled until they request this percentage of the GPU capacity.
const DEMAND_PERCENT: u64 = 130;

#[derive(Clone, Deserialize)]
pub struct Machine {
    #[serde(rename = "sn")]
    pub name: String,
    pub cpu_milli: u64,
    pub memory_mib: u64,
    #[serde(rename = "gpu")]
    pub gpus: u32,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Job {
    pub cpu_milli: u64,
    pub memory_mib: u64,
    #[serde(rename = "num_gpu")]
    pub gpus: usize,
    /// The thousandths of each GPU that the job requests.
    pub gpu_milli: u64,
}

pub struct Trace {
    pub machines: Vec<Machine>,
    job_templates: Vec<Job>,
}

impl Job {
    pub fn total_gpu_milli(self) -> u64 {
        self.gpus as u64 * self.gpu_milli
    }
}

fn read_csv<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Vec<T>> {
    let read = || {
        csv::Reader::from_path(path)?
            .deserialize()
            .collect::<Result<_, _>>()
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

impl Trace {
    pub fn read(directory: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            machines: read_csv(&directory.join("openb_node_list_gpu_node.csv"))?,
            job_templates: read_csv(&directory.join("openb_pod_list_default.csv"))?,
        })
    }

    pub fn build_synthetic() -> Self {
        let build_machine = |index: usize| Machine {
            name: format!("machine-{index}"),
            cpu_milli: 96_000,
            memory_mib: 384 << 10,
            gpus: [8, 2, 4][index % 3],
        };
        let build_job = |(gpus, gpu_milli)| Job {
            cpu_milli: 8000,
            memory_mib: 32 << 10,
            gpus,
            gpu_milli,
        };
        let job_templates = [
            (0, 0),
            (1, 200),
            (1, 300),
            (1, 500),
            (1, 800),
            (1, MILLI_PER_GPU),
            (1, MILLI_PER_GPU),
            (2, MILLI_PER_GPU),
        ];
        Self {
            machines: (0..9).map(build_machine).collect(),
            job_templates: job_templates.map(build_job).into(),
        }
    }

    pub fn capacity_milli(&self) -> u64 {
        self.machines
            .iter()
            .map(|machine| u64::from(machine.gpus) * MILLI_PER_GPU)
            .sum()
    }

    pub fn sample_jobs(&self, rng: &mut Rng) -> Vec<Job> {
        let mut jobs = Vec::new();
        let mut requested_milli = 0;
        let target_milli = self.capacity_milli() * DEMAND_PERCENT / 100;
        while requested_milli < target_milli {
            let job = self.job_templates[rng.usize(..self.job_templates.len())];
            requested_milli += job.total_gpu_milli();
            jobs.push(job);
        }
        jobs
    }
}
