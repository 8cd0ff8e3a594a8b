//! Creates the simulated machine, loads its kernel modules and injects faults.

mod fault;
mod install;
mod kernel;

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Parser;
use gpu_sim::{
    Gpu, MODELS, Machine, Module, OpenHandle, mig::Instance, shared_state::SharedGpuState,
};

use crate::{fault::Fault, install::Layout};

const MAX_GPU_COUNT: usize = 32;
const OLD_DRIVER_VERSION: &str = "470.256.02";
const CURRENT_DRIVER_VERSION: &str = "580.105.08";

#[derive(Parser)]
enum Command {
    /// Create a machine with these GPUs, such as h100:2,t4:1.
    Create {
        gpus: String,
        /// Let every process see every GPU, without device nodes.
        #[arg(long)]
        unguarded: bool,
    },
    /// List the key and the product name of each model.
    Models,
    /// Load or reload the kernel modules. Every load assigns different minor numbers.
    Load {
        /// By default 470 for a V100, if the other GPUs allow it, and otherwise 580.
        version: Option<String>,
        #[arg(long)]
        without_uvm: bool,
    },
    /// Load nvidia-uvm in addition to the main module.
    LoadUvm,
    Unload,
    /// Install the user-space files of the loaded module's version, replacing any others.
    Install {
        layout: Layout,
        #[arg(long, default_value = "/")]
        root: PathBuf,
    },
    Uninstall {
        layout: Layout,
    },
    /// Inject a fault into a GPU.
    Fault {
        index: usize,
        #[command(flatten)]
        fault: Fault,
    },
    /// Hot-plug one more GPU.
    Add {
        model: String,
    },
    /// Turn a GPU's MIG mode on or off.
    Mig {
        index: usize,
        #[arg(action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
        enabled: bool,
    },
    /// Create a GPU instance of this profile at this memory slice, as an administrator would.
    Partition {
        index: usize,
        profile: String,
        start: u32,
    },
    /// Make a GPU impossible to reset, as in a virtual machine.
    PassThrough {
        index: usize,
    },
    /// Make a GPU a vGPU in a guest, whose MIG mode and instances NVML cannot change.
    Vgpu {
        index: usize,
    },
    /// Turn persistence mode on or off for every GPU, also after later loads.
    Persistence {
        #[arg(action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
        enabled: bool,
    },
    /// Join two GPUs with an NVLink bridge.
    Link {
        index: usize,
        other: usize,
    },
    /// Slow down a call, such as nvmlDeviceGetUUID, or with '*' every NVML call, or `reset`.
    ///
    /// `open` is the time to initialize a GPU that has no persistence mode and is not open.
    Latency {
        call: String,
        duration: humantime::Duration,
    },
    /// Make every Nth call of a CUDA function fail in each process. For an NVML function, N must
    /// be 1. An N of 0 removes the failure.
    Fail {
        call: String,
        nth: u64,
    },
}

fn main() -> anyhow::Result<()> {
    let command = Command::parse();
    Machine::update(|machine| {
        let resets_state = matches!(
            command,
            Command::Create { .. } | Command::Load { .. } | Command::Unload
        );
        run_command(command, machine)?;
        if resets_state {
            (0..machine.gpus.len()).try_for_each(create_gpu_files)?;
        }
        anyhow::Ok(())
    })?;
    // Written after `machine.json`, so that the libraries work as soon as these files are visible.
    Machine::update(|machine| anyhow::Ok(kernel::write_kernel_files(machine)?))
}

fn create_gpu_files(gpu_index: usize) -> std::io::Result<()> {
    SharedGpuState::reset(&gpu_sim::get_state_directory(), gpu_index)
        .and(OpenHandle::create_lock_files(gpu_index))
}

fn run_command(command: Command, machine: &mut Machine) -> anyhow::Result<()> {
    match command {
        Command::Create { gpus, unguarded } => {
            *machine = Machine {
                gpus: create_gpus(&gpus)?,
                unguarded,
                ..Machine::default()
            }
        }
        Command::Models => MODELS
            .iter()
            .for_each(|model| println!("{} {}", model.key, model.name)),
        Command::Load {
            version,
            without_uvm,
        } => load_module(machine, version, without_uvm)?,
        Command::LoadUvm => {
            machine
                .module
                .as_mut()
                .context("no module is loaded")?
                .uvm_major = Some(get_uvm_major(machine.loads))
        }
        Command::Unload => machine.module = None,
        Command::Install { layout, root } => layout.install(&root, machine)?,
        Command::Uninstall { layout } => layout.uninstall("/".as_ref())?,
        Command::Fault { index, fault } => {
            fault.inject(get_gpu_mut(machine, index)?, index)?;
            // The kernel unbinds a GPU before NVML reports it.
            if machine.gpus[index].condition == gpu_sim::Condition::Unbound {
                kernel::write_kernel_files(machine)?;
            }
        }
        Command::Add { model } => {
            let gpu_index = machine.gpus.len();
            ensure!(
                gpu_index < MAX_GPU_COUNT,
                "a node has at most {MAX_GPU_COUNT} GPUs"
            );
            machine.gpus.push(Gpu {
                bus: get_pci_bus(gpu_index),
                minor: gpu_index as u32,
                ..create_gpus(&model)?.remove(0)
            });
            create_gpu_files(gpu_index)?;
        }
        Command::Mig { index, enabled } => {
            let gpu = get_gpu_mut(machine, index)?;
            ensure!(gpu.model().has_mig(), "a {} has no MIG", gpu.model);
            gpu.mig_enabled = enabled;
            gpu.mig_pending = enabled;
            gpu.instances.clear();
        }
        Command::Latency { call, duration } => {
            machine.latencies.insert(call, duration.into());
        }
        Command::Fail { call, nth: 0 } => drop(machine.failures.remove(&call)),
        Command::Fail { call, nth } => drop(machine.failures.insert(call, nth)),
        Command::Partition {
            index,
            profile,
            start,
        } => {
            let gpu = get_gpu_mut(machine, index)?;
            let profile = gpu
                .model()
                .list_profiles()
                .into_iter()
                .find(|known| known.name == profile)
                .with_context(|| format!("a {} has no MIG profile {profile:?}", gpu.model))?;
            ensure!(
                gpu.mig_enabled
                    && profile.starts.contains(&start)
                    && gpu.can_place(&profile, start),
                "cannot place a {} at memory slice {start} of GPU {index}: \
                 MIG is off, or the placement is invalid or in use",
                profile.name
            );
            let instance = gpu.instances.push_mut(Instance {
                profile: profile.id,
                start,
                uuid: Some(Machine::generate_uuid("MIG")),
            });
            SharedGpuState::reset(
                &gpu_sim::get_state_directory(),
                instance.get_state_index(index),
            )?;
        }
        Command::PassThrough { index } => get_gpu_mut(machine, index)?.is_passed_through = true,
        Command::Vgpu { index } => {
            let gpu = get_gpu_mut(machine, index)?;
            gpu.is_vgpu = true;
            gpu.is_passed_through = true;
        }
        Command::Persistence { enabled } => {
            machine.lacks_persistence_daemon = !enabled;
            machine
                .gpus
                .iter_mut()
                .for_each(|gpu| gpu.is_persistent = enabled);
        }
        Command::Link { index, other } => {
            get_gpu_mut(machine, index)?.link = Some(other);
            get_gpu_mut(machine, other)?.link = Some(index);
        }
    }
    Ok(())
}

fn get_gpu_mut(machine: &mut Machine, index: usize) -> anyhow::Result<&mut Gpu> {
    let count = machine.gpus.len();
    machine
        .gpus
        .get_mut(index)
        .with_context(|| format!("there is no GPU {index}: the node has {count}, numbered from 0"))
}

fn get_pci_bus(gpu_index: usize) -> u8 {
    0x1a + 4 * gpu_index as u8
}

fn create_gpus(spec: &str) -> anyhow::Result<Vec<Gpu>> {
    let mut models = Vec::new();
    for entry in spec.to_lowercase().split(',').map(str::trim) {
        let (key, count) = entry.split_once(':').unwrap_or((entry, "1"));
        let known: Vec<_> = MODELS.iter().map(|model| model.key).collect();
        ensure!(
            known.contains(&key),
            "unknown GPU model {key:?}; choose from {}",
            known.join(", ")
        );
        let count = count
            .trim()
            .parse()
            .ok()
            .filter(|count| (1..=MAX_GPU_COUNT - models.len()).contains(count));
        let count = count.with_context(|| {
            format!("bad count in {entry:?}: a node has 1 to {MAX_GPU_COUNT} GPUs")
        })?;
        models.extend(vec![key.to_owned(); count]);
    }
    let gpus_per_numa_node = models.len().div_ceil(2);
    let create_gpu = |(gpu_index, model)| {
        let uuid = Machine::generate_uuid("GPU");
        Gpu {
            model,
            uuid,
            bus: get_pci_bus(gpu_index),
            is_persistent: true,
            numa_node: (gpu_index / gpus_per_numa_node) as u32,
            ..Gpu::default()
        }
    };
    Ok(models.into_iter().enumerate().map(create_gpu).collect())
}

fn load_module(
    machine: &mut Machine,
    version: Option<String>,
    without_uvm: bool,
) -> anyhow::Result<()> {
    let gpus = &mut machine.gpus;
    let is_old = gpus.iter().any(|gpu| gpu.model == "v100")
        && gpus.iter().all(|gpu| gpu.model().supports_r470());
    let version = version.unwrap_or_else(|| {
        if is_old {
            OLD_DRIVER_VERSION
        } else {
            CURRENT_DRIVER_VERSION
        }
        .into()
    });
    version.parse::<kerf_api::Version>()?;
    machine.loads += 1;
    let count = gpus.len() as u32;
    for (gpu_index, gpu) in (0..).zip(gpus) {
        // As on real machines, the minor is not the index.
        gpu.minor = (gpu_index + machine.loads) % count;
        gpu.xids.clear();
        gpu.node_recovery_action = 0;
        // The hypervisor's instances survive a reload of the guest's kernel module.
        if !gpu.is_vgpu {
            gpu.reset();
        }
        gpu.is_persistent = !machine.lacks_persistence_daemon;
    }
    machine.module = Some(Module {
        version,
        uvm_major: (!without_uvm).then_some(get_uvm_major(machine.loads)),
    });
    Ok(())
}

/// Returns a number in the kernel's range of dynamic majors.
fn get_uvm_major(loads: u32) -> u32 {
    500 + loads % 8
}
