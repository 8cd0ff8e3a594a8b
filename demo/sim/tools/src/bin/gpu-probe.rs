//! Prints the GPUs that this process sees, and uses one on request.

use std::{
    collections::BTreeMap,
    env,
    num::NonZeroU64,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use clap::Parser;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kerf_api::Bytes;
use kerf_limiter_format::{CLAIMS_DIRECTORY, INSTALL_DIRECTORY, LIMITS_FILE, Limit};
use sim_tools::cuda::{Context, LaunchApi, MemoryInfo};

#[derive(Parser)]
#[command(
    about = "Prints the GPUs and limits that this container was given, and uses a GPU on request"
)]
struct Options {
    #[command(subcommand)]
    workload: Option<Workload>,
    /// The GPU to use, as CUDA numbers them.
    #[arg(long, default_value_t = 0, global = true)]
    gpu: i32,
    /// Keep running afterwards, and keep any memory.
    #[arg(long, global = true)]
    hold: bool,
}

#[derive(clap::Subcommand)]
enum Workload {
    /// Allocate these sizes in turn, such as 2000Mi 1Gi.
    Allocate {
        #[arg(required = true, value_parser = |text: &str| Bytes::try_from(&Quantity(text.into())))]
        sizes: Vec<Bytes>,
    },
    /// Keep the GPU busy, and print the percentage of its time that was used.
    Compute {
        #[arg(default_value = "5s")]
        duration: humantime::Duration,
        /// How long each kernel runs.
        #[arg(long, default_value = "1ms")]
        kernel: humantime::Duration,
        #[arg(long, default_value = "plain")]
        launch: LaunchApi,
        /// Widen the grid after this many launches, as a program with dynamic shapes does.
        #[arg(long)]
        change_every: Option<NonZeroU64>,
    },
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    print_gpus()?;
    let context = options
        .workload
        .as_ref()
        .map(|_| Context::open(options.gpu))
        .transpose()?;
    match options.workload.zip(context.as_ref()) {
        Some((Workload::Allocate { sizes }, context)) => {
            for size in sizes {
                context
                    .allocate(size.0)
                    .with_context(|| format!("cannot allocate {size}"))?;
                let MemoryInfo {
                    free_bytes,
                    total_bytes,
                } = context.get_memory_info()?;
                let [free, total] = [free_bytes, total_bytes].map(|bytes| bytes >> 20);
                println!("allocated {size}; {free} of {total} MiB free");
            }
        }
        Some((
            Workload::Compute {
                duration,
                kernel,
                launch,
                change_every,
            },
            context,
        )) => {
            let time_fraction = run_kernels(
                context,
                launch,
                duration.into(),
                kernel.into(),
                change_every,
            )?;
            println!("used {:.1}% of the GPU's time", 100.0 * time_fraction);
        }
        None => {}
    }
    if options.hold {
        wait_for_sigterm();
    }
    Ok(())
}

/// Installs a handler, because a container's PID 1 ignores SIGTERM without one.
#[allow(unsafe_code)]
fn wait_for_sigterm() -> ! {
    extern "C" fn exit(_: i32) {
        // SAFETY: `_exit` is allowed in a signal handler.
        unsafe { libc::_exit(0) }
    }
    // SAFETY: the handler has the signature that `signal` expects.
    unsafe { libc::signal(libc::SIGTERM, exit as *const () as libc::sighandler_t) };
    loop {
        thread::park();
    }
}

fn print_gpus() -> anyhow::Result<()> {
    let nvml = sim_tools::init_nvml().context("this container has no GPU")?;
    let claims = fs_err::read_dir(Path::new(INSTALL_DIRECTORY).join(CLAIMS_DIRECTORY))
        .into_iter()
        .flatten()
        .flatten();
    let limits: String = claims
        .filter_map(|claim| fs_err::read_to_string(claim.path().join(LIMITS_FILE)).ok())
        .collect();
    for index in 0..nvml.device_count()? {
        let device = nvml.device_by_index(index)?;
        let uuid = device.uuid()?;
        let memory = match sim_tools::get_memory_info(&device) {
            Err(nvml_wrapper::error::NvmlError::NotSupported) => "the node's memory".into(),
            other => format!("{} MiB", other?.total_mib),
        };
        println!("GPU {index}: {}, {uuid}, {memory}", device.name()?);
        if device.mig_mode().is_ok_and(|mode| mode.current == 1) {
            for partition in (0..device.mig_device_count()?)
                .filter_map(|mig_index| device.mig_device_by_index(mig_index).ok())
            {
                let name = partition.name()?;
                let profile = name.rsplit(' ').next().unwrap_or_default();
                let mib = sim_tools::get_memory_info(&partition)?.total_mib;
                println!("  partition: {profile}, {}, {mib} MiB", partition.uuid()?);
            }
            continue;
        }
        let limit_lines: Vec<_> = Limit::parse_lines(&limits)
            .flatten()
            .filter(|limit| limit.uuid == uuid)
            .map(format_limit)
            .collect();
        println!(
            "  {}",
            if limit_lines.is_empty() {
                "whole GPU: no limits".into()
            } else {
                limit_lines.join("\n  ")
            }
        );
    }
    let variables =
        env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"CUDA_DEVICE_"));
    for (name, value) in variables.collect::<BTreeMap<_, _>>() {
        println!("{}={}", name.display(), value.display());
    }
    Ok(())
}

fn format_limit(
    Limit {
        memory_bytes,
        cores_percent,
        ..
    }: Limit,
) -> String {
    let cores = if cores_percent == 0 {
        "no cap on cores".into()
    } else {
        format!("{cores_percent}% of cores")
    };
    format!("share: {} MiB, {cores}", memory_bytes >> 20)
}

/// Returns the fraction of the GPU's time that was used. Synchronizes only when far ahead of the
/// GPU, so that the limiter must handle a long queue.
fn run_kernels(
    context: &Context,
    api: LaunchApi,
    duration: Duration,
    kernel: Duration,
    change_every: Option<NonZeroU64>,
) -> anyhow::Result<f64> {
    const MAX_QUEUED_DURATION: Duration = Duration::from_secs(1);
    anyhow::ensure!(!kernel.is_zero(), "--kernel must be greater than zero");
    let launch = context.create_launcher(api, kernel)?;
    let started = Instant::now();
    let mut submitted = Duration::ZERO;
    for count in (0..).take_while(|_| started.elapsed() < duration) {
        launch(1 + change_every.map_or(0, |every| count / every) as u32)?;
        submitted += kernel;
        if submitted > started.elapsed() + MAX_QUEUED_DURATION {
            context.synchronize()?;
        }
    }
    context.synchronize()?;
    Ok(submitted.div_duration_f64(started.elapsed()))
}
