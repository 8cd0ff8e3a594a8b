//! A minimal nvidia-smi. Like the real one, it uses the NVML that the dynamic loader finds.

use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use clap::Parser;
use gpu_sim::{Condition, Machine, OpenHandle};
use nvml_wrapper::{Device, Nvml, bitmasks::InitFlags, error::NvmlError};

/// The real program's exit codes.
const BAD_ARGUMENT: u8 = 2;
const NOT_SUPPORTED: u8 = 3;
const NO_GPU: u8 = 6;
const NO_DRIVER: u8 = 9;
const CORRUPT_INFOROM: u8 = 14;
const GPU_LOST: u8 = 15;

const DEFAULT_FIELDS: [&str; 6] = [
    "index",
    "name",
    "uuid",
    "memory.used",
    "memory.total",
    "driver_version",
];

#[derive(Parser)]
struct Options {
    #[arg(short = 'L', long)]
    list_gpus: bool,
    /// Any of index, name, uuid, pci.bus_id, driver_version, memory.total, memory.used and
    /// memory.free.
    #[arg(long, value_delimiter = ',', default_values = DEFAULT_FIELDS)]
    query_gpu: Vec<String>,
    #[arg(long, value_delimiter = ',', value_parser = ["csv", "noheader", "nounits"])]
    format: Vec<String>,
    #[arg(short = 'r', long, requires = "id")]
    gpu_reset: bool,
    /// Keep the GPUs open and repeat the query at this interval in seconds, as a monitor does.
    #[arg(short = 'l', long = "loop")]
    interval: Option<u64>,
    /// Only DEFAULT, or 0, is simulated.
    #[arg(short = 'c', long, requires = "id", value_parser = ["0", "DEFAULT", "2", "PROHIBITED", "3", "EXCLUSIVE_PROCESS"])]
    compute_mode: Option<String>,
    /// Print the versions of the driver, without opening a GPU.
    #[arg(long)]
    version: bool,
    /// The UUID or PCI address of the GPU to change.
    #[arg(short = 'i', long)]
    id: Option<String>,
    #[command(subcommand)]
    policy: Option<Policy>,
}

#[derive(clap::Subcommand)]
enum Policy {
    ComputePolicy {
        #[arg(short = 'i')]
        id: String,
        #[arg(long, value_parser = clap::value_parser!(u8).range(0..=3))]
        set_timeslice: u8,
    },
}

fn main() -> ExitCode {
    let options = Options::parse();
    // A reset must not attach its own GPU, nor wait for another.
    let nvml = match Nvml::builder()
        .lib_path("libnvidia-ml.so.1".as_ref())
        .flags(InitFlags::NO_ATTACH)
        .init()
    {
        Ok(nvml) => nvml,
        Err(error) => {
            return print_failure(NO_DRIVER, &format!("Failed to initialize NVML: {error}"));
        }
    };
    if options.version {
        return print_versions(&nvml).map_or_else(
            |error| print_failure(NO_DRIVER, &error.to_string()),
            |()| ExitCode::SUCCESS,
        );
    }
    if let (Some(id), Some(mode)) = (&options.id, &options.compute_mode) {
        return set_compute_mode(id, mode);
    }
    if let Some(id) = options.id.as_ref().filter(|_| options.gpu_reset) {
        return reset_gpu(id).map_or_else(
            |error| print_failure(u8::MAX, &error.to_string()),
            |()| ExitCode::SUCCESS,
        );
    }
    if let Some(Policy::ComputePolicy { id, set_timeslice }) = &options.policy {
        let result = Machine::update(|machine| {
            let gpu_index = find_gpu_index(machine, id)?;
            machine.gpus[gpu_index].time_slice = *set_timeslice;
            anyhow::Ok(())
        });
        return result.map_or_else(
            |error| print_failure(NO_GPU, &error.to_string()),
            |()| ExitCode::SUCCESS,
        );
    }
    while let Some(seconds) = options.interval {
        let _ = print_gpus(&nvml, &options);
        std::thread::sleep(std::time::Duration::from_secs(seconds));
    }
    print_gpus(&nvml, &options)
}

fn print_gpus(nvml: &Nvml, options: &Options) -> ExitCode {
    let count = nvml.device_count().unwrap_or_default();
    if count == 0 {
        return print_failure(NO_GPU, "No devices were found");
    }
    if !options.list_gpus && !options.has_format("noheader") {
        println!("{}", options.query_gpu.join(", "));
    }
    let mut status = ExitCode::SUCCESS;
    for index in 0..count {
        let print_result = nvml
            .device_by_index(index)
            .map_err(Into::into)
            .and_then(|device| options.print_gpu(&device));
        status = match print_result
            .as_ref()
            .map_err(|error| (error, error.downcast_ref()))
        {
            Ok(()) => status,
            Err((_, Some(NvmlError::CorruptedInfoROM))) => print_failure(
                CORRUPT_INFOROM,
                &format!("WARNING: infoROM is corrupted at gpu {index}"),
            ),
            Err((error, Some(_))) => print_failure(
                GPU_LOST,
                &format!("Unable to determine the device handle for GPU{index}: {error}"),
            ),
            Err((error, None)) => return print_failure(BAD_ARGUMENT, &error.to_string()),
        };
    }
    status
}

fn print_versions(nvml: &Nvml) -> Result<(), NvmlError> {
    let driver_version = nvml.sys_driver_version()?;
    let cuda_version = nvml.sys_cuda_driver_version()?;
    println!("NVIDIA-SMI version  : {driver_version}");
    println!("DRIVER version      : {driver_version}");
    println!(
        "CUDA Version        : {}.{}",
        cuda_version / 1000,
        cuda_version % 1000 / 10
    );
    Ok(())
}

fn set_compute_mode(id: &str, mode: &str) -> ExitCode {
    if let Err(error) = Machine::read()
        .map_err(Into::into)
        .and_then(|machine| find_gpu_index(&machine, id))
    {
        return print_failure(NO_GPU, &error.to_string());
    }
    if !matches!(mode, "0" | "DEFAULT") {
        return print_failure(
            NOT_SUPPORTED,
            &format!("Compute mode {mode} is not simulated."),
        );
    }
    println!("Compute mode is already set to DEFAULT for GPU {id}.");
    ExitCode::SUCCESS
}

fn find_gpu_index(machine: &Machine, id: &str) -> anyhow::Result<usize> {
    machine
        .gpus
        .iter()
        .position(|gpu| gpu.uuid == id || gpu.address() == id)
        .context("No devices were found")
}

/// Changes the machine directly, because NVML has no reset function.
fn reset_gpu(id: &str) -> anyhow::Result<()> {
    Machine::read()?.inject_latency("reset");
    let mut is_idle = true;
    Machine::update(|machine| {
        let gpu_index = find_gpu_index(machine, id)?;
        is_idle = OpenHandle::open(machine, gpu_index)?.is_only_handle();
        let gpu = &mut machine.gpus[gpu_index];
        gpu.resets_under_processes += u32::from(!is_idle);
        if is_idle {
            let is_unreachable = matches!(
                gpu.condition,
                Condition::Lost | Condition::Drained | Condition::Unbound
            );
            ensure!(
                !is_unreachable,
                "Unable to determine the device handle for GPU {id}: Unknown Error"
            );
            ensure!(
                !gpu.is_passed_through,
                "Resetting GPU {id} is not supported."
            );
            ensure!(
                !gpu.is_persistent,
                "GPU {id} is currently in use by another process."
            );
            gpu.reset();
            gpu.resets += 1;
        }
        Ok(())
    })?;
    ensure!(is_idle, "GPU {id} is currently in use by another process.");
    Ok(())
}

fn print_failure(code: u8, message: &str) -> ExitCode {
    println!("{message}");
    code.into()
}

impl Options {
    fn has_format(&self, format: &str) -> bool {
        self.format.iter().any(|option| option == format)
    }

    fn print_gpu(&self, device: &Device) -> anyhow::Result<()> {
        if self.list_gpus {
            println!(
                "GPU {}: {} (UUID: {})",
                device.index()?,
                device.name()?,
                device.uuid()?
            );
        } else {
            let fields = self
                .query_gpu
                .iter()
                .map(|name| self.format_field(device, name.trim()));
            println!("{}", fields.collect::<anyhow::Result<Vec<_>>>()?.join(", "));
        }
        Ok(device.validate_info_rom()?)
    }

    fn format_field(&self, device: &Device, name: &str) -> anyhow::Result<String> {
        let format_size = |mib: u64| {
            if self.has_format("nounits") {
                mib.to_string()
            } else {
                format!("{mib} MiB")
            }
        };
        Ok(match name {
            "index" => device.index()?.to_string(),
            "name" => device.name()?,
            "uuid" => device.uuid()?,
            "pci.bus_id" => device.pci_info()?.bus_id,
            "driver_version" => device.nvml().sys_driver_version()?,
            "memory.total" | "memory.used" | "memory.free"
                if matches!(
                    sim_tools::get_memory_info(device),
                    Err(NvmlError::NotSupported)
                ) =>
            {
                "[N/A]".into()
            }
            "memory.total" => format_size(sim_tools::get_memory_info(device)?.total_mib),
            "memory.used" => format_size(sim_tools::get_memory_info(device)?.used_mib),
            "memory.free" => format_size(sim_tools::get_memory_info(device)?.free_mib),
            _ => bail!("Field {name:?} is not a valid field to query."),
        })
    }
}
