//! Queries and changes GPUs through a worker, with a result or an error for each GPU.

use std::{collections::BTreeMap, io, path::PathBuf, time::Duration};

use kerf_api::PciAddress;
use tokio::{task::JoinHandle, time::timeout};

use crate::{
    process::WorkerProcess,
    protocol::{GpuOperation, NvmlGpuInfo, WorkerMessage, WorkerRequest},
    supervisor::{
        ReceiveTimeout, TimeoutKind, TimeoutSupervisor, compute_open_allowance, describe_timeout,
    },
};

const MAX_STUCK_WORKERS: usize = 4;
const KILL_TIMEOUT: Duration = Duration::from_secs(1);

/// Each GPU's information, or why the GPU cannot be used.
pub type QueryResults = BTreeMap<PciAddress, Result<NvmlGpuInfo, String>>;

pub struct NvmlClient {
    supervisor: TimeoutSupervisor,
    /// The timeout for the remaining GPUs of a query once one GPU has answered.
    pub straggler_timeout: TimeoutKind,
    /// A worker that is blocked in the kernel survives SIGKILL, and each one uses memory.
    stuck_workers: Vec<JoinHandle<io::Result<String>>>,
}

enum WorkerExit {
    TimedOut(Duration),
    Exited { last_stderr_line: String },
}

impl NvmlClient {
    pub fn new(nvml_timeout: Duration) -> Self {
        Self {
            supervisor: TimeoutSupervisor::new(nvml_timeout),
            straggler_timeout: TimeoutKind::Hung,
            stuck_workers: Vec::new(),
        }
    }

    pub fn set_open_allowance(&mut self, open_allowance: Duration) {
        self.supervisor.open_allowance = Some(open_allowance);
    }

    /// Applies `operation`, if any, to each GPU in `addresses`, and then reads the GPU.
    pub async fn query_gpus(
        &mut self,
        library: PathBuf,
        addresses: Vec<PciAddress>,
        operation: Option<GpuOperation>,
    ) -> QueryResults {
        let mut results = QueryResults::new();
        let request = WorkerRequest::QueryGpus {
            library,
            addresses: addresses.clone(),
            operation,
        };
        let exit = self
            .collect_results(&request, addresses.len(), &mut results)
            .await;
        if matches!(exit, Ok(WorkerExit::TimedOut(_))) {
            self.record_timeout(addresses.len());
        }
        for address in addresses {
            let call_name = self.supervisor.get_call_name(&address);
            results.entry(address).or_insert_with(|| {
                Err(match &exit {
                    Ok(WorkerExit::TimedOut(duration)) => describe_timeout(call_name, *duration),
                    Ok(WorkerExit::Exited { last_stderr_line }) if last_stderr_line.is_empty() => {
                        format!("NVML crashed in {call_name}")
                    }
                    Ok(WorkerExit::Exited { last_stderr_line }) => last_stderr_line.clone(),
                    Err(error) => format!("cannot run the NVML worker: {error}"),
                })
            });
        }
        results
    }

    /// Runs `nvidia_modprobe` with `root` as its root directory. Returns `None` if the worker
    /// cannot be spawned or times out.
    pub async fn load_uvm_module(&self, root: PathBuf, nvidia_modprobe: PathBuf) -> Option<()> {
        let mut worker = WorkerProcess::spawn(&WorkerRequest::LoadUvm {
            root,
            nvidia_modprobe,
        })
        .ok()?;
        // No GPU is opened, so the open allowance does not apply.
        timeout(self.supervisor.hung_timeout, worker.receive_message())
            .await
            .ok()
            .map(drop)
    }

    fn record_persistence_modes(
        &mut self,
        modes: impl Iterator<Item = Option<bool>>,
        gpu_count: usize,
    ) {
        let is_any_off = modes.map(|mode| mode == Some(false)).max();
        let allowance =
            is_any_off.map(|is_off| compute_open_allowance(if is_off { gpu_count } else { 0 }));
        self.supervisor.open_allowance = allowance.or(self.supervisor.open_allowance);
    }

    /// If no GPU has reported its persistence mode, the next query assumes that it is off.
    fn record_timeout(&mut self, gpu_count: usize) {
        self.supervisor
            .open_allowance
            .get_or_insert(compute_open_allowance(gpu_count));
    }

    async fn collect_results(
        &mut self,
        request: &WorkerRequest,
        gpu_count: usize,
        results: &mut QueryResults,
    ) -> io::Result<WorkerExit> {
        self.supervisor.clear_calls();
        self.stuck_workers
            .retain(|termination| !termination.is_finished());
        if self.stuck_workers.len() >= MAX_STUCK_WORKERS {
            return Err(io::Error::other(
                "earlier workers are stuck in the NVIDIA kernel module; reboot the node",
            ));
        }
        let mut worker = WorkerProcess::spawn(request)?;
        let mut timeout_kind = TimeoutKind::Hung;
        let exceeded_timeout = loop {
            match self
                .supervisor
                .receive_result(&mut worker, timeout_kind)
                .await
            {
                Ok(Some(WorkerMessage::QueryResult { address, result })) => {
                    results.insert(address, *result);
                    timeout_kind = self.straggler_timeout;
                    let modes = results.values().flatten().map(|info| info.is_persistent);
                    self.record_persistence_modes(modes, gpu_count);
                }
                Ok(Some(_)) => {}
                Ok(None) => break None,
                Err(ReceiveTimeout(duration)) => break Some(duration),
            }
        };
        let mut termination = tokio::spawn(worker.terminate());
        match timeout(KILL_TIMEOUT, &mut termination).await {
            Ok(stderr) if exceeded_timeout.is_none() => {
                return Ok(WorkerExit::Exited {
                    last_stderr_line: stderr??,
                });
            }
            Ok(_) => {}
            Err(_) => self.stuck_workers.push(termination),
        }
        Ok(WorkerExit::TimedOut(
            exceeded_timeout.unwrap_or(self.supervisor.get_timeout(timeout_kind)),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_timeout_seconds(client: &NvmlClient) -> u64 {
        client.supervisor.get_timeout(TimeoutKind::Hung).as_secs()
    }

    #[test]
    fn timeout_is_extended_until_a_gpu_reports_persistence_mode_on() {
        let mut client = NvmlClient::new(Duration::from_secs(20));
        assert_eq!(get_timeout_seconds(&client), 20);
        client.record_timeout(8);
        assert_eq!(get_timeout_seconds(&client), 70);
        client.record_persistence_modes([Some(true)].into_iter(), 8);
        client.record_timeout(8);
        assert_eq!(get_timeout_seconds(&client), 20);
        client.record_persistence_modes([Some(true), Some(false)].into_iter(), 8);
        assert_eq!(get_timeout_seconds(&client), 70);
    }
}
