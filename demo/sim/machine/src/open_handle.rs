//! An open handle to a GPU, through NVML or CUDA, which blocks other processes' resets and mode
//! changes.

use std::{fs::File, io, os::fd::OwnedFd, path::PathBuf};

use rustix::fs::OFlags;

use crate::{MAJOR, Machine, get_state_directory};

pub struct OpenHandle {
    lock: File,
    /// Appears in `/proc/PID/fd`, as a real GPU's device node does.
    _node: Option<OwnedFd>,
}

fn get_lock_path(gpu_index: usize) -> PathBuf {
    get_state_directory().join(format!("gpu-{gpu_index}.holders"))
}

/// The kernel module initializes one GPU at a time.
fn get_open_lock_path() -> PathBuf {
    get_state_directory().join("open.lock")
}

impl OpenHandle {
    /// Called in advance, because containers lack permission to create the files.
    pub fn create_lock_files(gpu_index: usize) -> io::Result<()> {
        let create = |path| {
            fs_err::File::options()
                .append(true)
                .create(true)
                .open(path)
                .map(drop)
        };
        create(get_lock_path(gpu_index)).and(create(get_open_lock_path()))
    }

    pub fn open(machine: &Machine, gpu_index: usize) -> io::Result<Self> {
        let lock = File::open(get_lock_path(gpu_index))?;
        let minor = machine.gpus[gpu_index].minor;
        let is_slow =
            !machine.gpus[gpu_index].is_persistent && machine.latencies.contains_key("open");
        if is_slow && lock.try_lock().is_ok() {
            let open_lock = File::open(get_open_lock_path())?;
            open_lock.lock()?;
            machine.inject_latency("open");
        }
        lock.lock_shared()?;
        Ok(Self {
            lock,
            _node: machine
                .open(&format!("nvidia{minor}"), MAJOR, minor, OFlags::PATH)
                .ok(),
        })
    }

    pub fn is_only_handle(&self) -> bool {
        let is_only_handle = self.lock.try_lock().is_ok();
        self.lock.lock_shared().is_ok() && is_only_handle
    }
}
