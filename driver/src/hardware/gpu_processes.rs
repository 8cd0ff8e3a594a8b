//! Finds the processes that have a GPU open. NVML's list omits monitoring tools, and fails for a
//! faulty GPU.

use std::{fmt, os::unix::fs::MetadataExt, path::Path};

use kerf_nvml::WORKER_PROCESS_NAME;

use crate::atomic_file::list_file_names;

/// NVIDIA's daemons close the GPU for a reset. The kernel truncates their names.
const DAEMONS: [&str; 2] = ["nvidia-persiste", "nv-fabricmanage"];

pub struct GpuProcess {
    pid: String,
    name: String,
    pub is_nvml_worker: bool,
}

impl fmt::Display for GpuProcess {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "process {} ({:?})", self.pid, self.name)
    }
}

/// Skips any process that cannot be read, because processes can exit during the scan.
pub fn list_gpu_processes(proc: &Path, device: u64) -> Vec<GpuProcess> {
    let process = |pid: String| {
        let process = proc.join(&pid);
        let descriptors = proc.join(&pid).join("fd");
        // Check the link's target first, because `stat` on another file could hang on its file
        // system.
        let is_gpu_node = |link: &Path| {
            link.read_link().is_ok_and(|file| {
                file.to_string_lossy().contains("nvidia")
                    && file.iter().any(|component| component == "dev")
            }) && link.metadata().is_ok_and(|file| file.rdev() == device)
        };
        list_file_names(&descriptors)
            .ok()?
            .iter()
            .find(|number| is_gpu_node(&descriptors.join(number)))?;
        let name = String::from_utf8_lossy(&std::fs::read(process.join("comm")).ok()?)
            .trim_end()
            .to_owned();
        let is_nvml_worker = std::fs::read(process.join("cmdline"))
            .ok()?
            .starts_with(WORKER_PROCESS_NAME.as_bytes());
        (!DAEMONS.contains(&&*name)).then_some(GpuProcess {
            pid,
            name,
            is_nvml_worker,
        })
    };
    let pids = list_file_names(proc)
        .unwrap_or_default()
        .into_iter()
        .filter(|name| name.parse::<u32>().is_ok());
    pids.filter_map(process).collect()
}
