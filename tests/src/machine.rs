//! A simulated machine without Kubernetes, for programs that only need its libraries.

use std::{env::consts::ARCH, fs, path::Path, process::Command};

use gpu_sim::shared_state::SharedGpuState;
use tempfile::TempDir;

use crate::{
    command::{BINARY_DIRECTORY, build_command, run_command},
    container::{Claim, Container, Host},
};

pub struct Machine(TempDir);

impl Machine {
    pub fn new(gpus: &str) -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        machine.run_simulator(&format!("create {gpus} --unguarded"));
        machine.run_simulator("load");
        machine.run_simulator(&format!(
            "install host --root {}",
            machine.0.path().display()
        ));
        machine
    }

    /// Replaces the kernel module and the libraries.
    pub fn load_version(&self, version: &str) {
        self.run_simulator(&format!("load {version}"));
        self.run_simulator(&format!("install host --root {}", self.0.path().display()));
    }

    /// Runs gpu-sim.
    pub fn run_simulator(&self, arguments: &str) {
        run_command(
            self.build_command(&BINARY_DIRECTORY.join("gpu-sim"))
                .args(arguments.split(' ')),
        );
    }

    /// Opens the simulator's shared state for the GPU with index `gpu`.
    pub fn open_shared_state(&self, gpu: usize) -> SharedGpuState {
        SharedGpuState::open(&self.0.path().join("state"), gpu).unwrap()
    }

    pub fn read_gpu_uuid(&self, gpu: usize) -> String {
        let state = fs::read(self.0.path().join("state/machine.json")).unwrap();
        serde_json::from_slice::<gpu_sim::Machine>(&state)
            .unwrap()
            .gpus
            .remove(gpu)
            .uuid
    }

    /// Each of `shares` is a GPU's index, its memory limit in MiB and its compute limit in percent.
    pub fn create_claim(&self, shares: &[(usize, u64, u64)]) -> Claim {
        Claim::from_limits(&Vec::from_iter(
            shares
                .iter()
                .map(|(gpu, mib, cores)| (self.read_gpu_uuid(*gpu), *mib, *cores)),
        ))
    }

    /// Creates a container with one share of the first GPU.
    pub fn create_share_container(&self, mib: u64, cores: u64) -> Container<'_> {
        Container::new(self, &[&self.create_claim(&[(0, mib, cores)])])
    }
}

impl Host for Machine {
    fn build_command(&self, program: &Path) -> Command {
        let mut command = build_command(program);
        command
            .env("GPU_SIM_DIR", self.0.path().join("state"))
            .env("KERF_BUILT", &*BINARY_DIRECTORY);
        command.env(
            "LD_LIBRARY_PATH",
            self.0.path().join(format!("usr/lib/{ARCH}-linux-gnu")),
        );
        command
    }
}
