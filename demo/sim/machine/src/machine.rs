//! The GPUs, the kernel module, and their injected faults. The field names are the keys of
//! `machine.json`.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    io,
    thread::sleep,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{MODELS, Model, get_state_directory, mig::Instance};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Machine {
    /// In PCI order.
    pub gpus: Vec<Gpu>,
    pub module: Option<Module>,
    /// The number of times that the module has been loaded.
    pub loads: u32,
    /// Keyed by function name, `*` for every NVML call, or `open` for initializing a GPU that no
    /// process has open.
    pub latencies: BTreeMap<String, Duration>,
    /// Keyed by function name. With a value of N, every Nth call of that function fails.
    pub failures: BTreeMap<String, u64>,
    /// Every process sees every GPU. For tests that run without root, and so without device nodes.
    pub unguarded: bool,
    /// Persistence mode stays off when the module is loaded.
    pub lacks_persistence_daemon: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Module {
    pub version: String,
    /// The major number of `nvidia-uvm`, if that module is loaded.
    pub uvm_major: Option<u32>,
}

impl Module {
    pub fn branch(&self) -> u32 {
        self.version
            .split('.')
            .next()
            .and_then(|branch| branch.parse().ok())
            .unwrap_or_default()
    }

    pub fn get_capabilities_major(&self) -> u32 {
        511 - self.branch() % 2
    }

    /// Whether NVML lists PIDs of the caller's namespace instead of host PIDs.
    pub fn translates_pids(&self) -> bool {
        self.branch() >= 570
    }

    /// In CUDA's encoding: 1000 * major + 10 * minor.
    pub fn cuda_version(&self) -> i32 {
        match self.branch() {
            ..525 => 11_040,
            525..570 => 12_020,
            570..580 => 12_080,
            _ => 13_000,
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Gpu {
    pub model: String,
    pub uuid: String,
    pub bus: u8,
    pub numa_node: u32,
    pub minor: u32,
    pub mig_enabled: bool,
    pub mig_pending: bool,
    pub instances: Vec<Instance>,
    /// The GPU is passed through to a virtual machine, and so cannot be reset.
    pub is_passed_through: bool,
    /// The GPU is a vGPU, whose MIG mode and instances belong to the hypervisor.
    pub is_vgpu: bool,
    /// `None` without an NVSwitch.
    pub fabric: Option<Fabric>,
    /// A recovery action that this GPU raised for the whole node. No reset of the GPU clears it.
    pub node_recovery_action: u32,
    /// The index of the GPU at the other end of its NVLink bridge.
    pub link: Option<usize>,
    pub condition: Condition,
    /// The Xids since the module was loaded, oldest first.
    pub xids: Vec<Xid>,
    pub damage: ErrorState,
    /// Persistence mode, which keeps the GPU open without a process, and so prevents a reset.
    pub is_persistent: bool,
    pub time_slice: u8,
    pub resets: u32,
    /// The number of resets that were attempted while a process had the GPU open.
    pub resets_under_processes: u32,
}

/// The state of a GPU's registration with Fabric Manager.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Fabric {
    NotStarted,
    InProgress,
    Failed,
    Registered,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Xid {
    pub number: u32,
    /// The ID of the GPU instance in which the Xid occurred.
    pub instance: Option<u32>,
}

/// A reset clears every field but `has_remap_failed`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ErrorState {
    pub uncorrectable_errors: u64,
    pub is_remap_pending: bool,
    pub has_remap_failed: bool,
    /// An Xid has stopped the GPU. NVML does not report this.
    pub awaits_reset: bool,
    /// An `nvmlDeviceGpuRecoveryAction_t`.
    pub recovery_action: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    #[default]
    Healthy,
    /// Off the bus: still counted, but every call fails.
    Lost,
    /// Hidden from NVML and CUDA, but not from the kernel module.
    Drained,
    Unbound,
    CorruptInforom,
    /// Calls for this GPU block.
    Hung,
}

impl Gpu {
    pub fn model(&self) -> &'static Model {
        MODELS
            .iter()
            .find(|model| model.key == self.model)
            .expect("only known models are stored")
    }

    /// Applies the effects of a GPU reset or of a module reload.
    pub fn reset(&mut self) {
        self.instances.clear();
        self.mig_pending &= self.model().needs_reset_for_mig_mode();
        self.mig_enabled = self.mig_pending;
        self.damage = ErrorState {
            has_remap_failed: self.damage.has_remap_failed,
            ..ErrorState::default()
        };
        if self.condition != Condition::CorruptInforom {
            self.condition = Condition::Healthy;
        }
    }

    /// Whether CUDA cannot initialize until Fabric Manager registers the GPU. MIG disables NVLink.
    pub fn is_waiting_for_fabric(&self) -> bool {
        !self.mig_enabled
            && self
                .fabric
                .is_some_and(|fabric| fabric != Fabric::Registered)
    }

    /// The PCI address, in the kernel's format.
    pub fn address(&self) -> String {
        format!("0000:{:02x}:00.0", self.bus)
    }
}

impl Machine {
    pub fn read() -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs_err::read(
            get_state_directory().join("machine.json"),
        )?)?)
    }

    /// Readers need no lock, because the file is replaced atomically.
    pub fn update<E: From<io::Error>>(
        modify: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        fs_err::create_dir_all(get_state_directory())?;
        let lock = std::fs::File::open(get_state_directory())?;
        lock.lock()?;
        let mut machine = match Self::read() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::default(),
            other => other?,
        };
        modify(&mut machine)?;
        crate::capabilities::synchronize_files(&machine)?;
        let temporary_path = get_state_directory().join("machine.tmp");
        fs_err::write(
            &temporary_path,
            serde_json::to_vec_pretty(&machine).map_err(io::Error::from)?,
        )?;
        Ok(fs_err::rename(
            temporary_path,
            get_state_directory().join("machine.json"),
        )?)
    }

    pub fn inject_latency(&self, call: &str) {
        let default_latency = self.latencies.get("*").filter(|_| call.starts_with("nvml"));
        if let Some(latency) = self.latencies.get(call).or(default_latency) {
            sleep(*latency);
        }
    }

    /// The kernel module stores a required reboot per node, and reports it in preference to a GPU's
    /// own action.
    pub fn get_recovery_action(&self, gpu: &Gpu) -> u32 {
        let node_action = self.gpus.iter().map(|gpu| gpu.node_recovery_action).max();
        node_action
            .filter(|action| *action != 0)
            .unwrap_or(gpu.damage.recovery_action)
    }

    pub fn generate_uuid(prefix: &str) -> String {
        let digits = [0, 1]
            .map(|salt| format!("{:016x}", RandomState::new().hash_one(salt)))
            .concat();
        [
            prefix,
            &digits[..8],
            &digits[8..12],
            &digits[12..16],
            &digits[16..20],
            &digits[20..],
        ]
        .join("-")
    }

    /// Blocks while the GPU is hung, and then returns its state.
    pub fn wait_while_hung(&self, gpu_index: usize) -> Option<Gpu> {
        let mut gpu = self.gpus.get(gpu_index)?.clone();
        while gpu.condition == Condition::Hung {
            sleep(Duration::from_millis(50));
            gpu = Self::read().ok()?.gpus.get(gpu_index)?.clone();
        }
        Some(gpu)
    }
}
