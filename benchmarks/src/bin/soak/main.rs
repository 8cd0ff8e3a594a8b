//! Runs lifecycles of every kind of claim under fault injection, and checks invariants throughout. It runs on a
//! node with eight H100s.

mod checker;
mod claims;
mod context;
mod disks;
mod faults;
mod pods;

use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use fastrand::Rng;
use futures::future::try_join_all;
use kerf_benchmarks::{process_stats::Process, shell::run_shell};
use tokio::time::sleep;

use self::{
    checker::Checker,
    context::{SoakContext, retry_until},
    faults::Fault,
};

const CLAIM_WORKER_COUNT: u64 = 4;
const POD_WORKER_COUNT: u64 = 3;
/// The growth that the memory allocator and the connection pool can cause without a leak.
const MAX_RSS_GROWTH_MIB: f64 = 4.0;
const MAX_DESCRIPTOR_GROWTH: usize = 8;

#[derive(Parser)]
struct Options {
    #[arg(long)]
    seed: u64,
    #[arg(long)]
    lifecycles: usize,
    /// The number of faults, spread over the lifecycles. The run then exits with claims in flight, for a reboot
    /// to follow. With 0, the run checks for leaks of memory, descriptors, files and objects.
    #[arg(long)]
    faults: usize,
}

#[derive(Clone, Copy)]
struct ResourceUsage {
    process: Process,
    rss_mib: f64,
    descriptor_count: usize,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let context = SoakContext::start().await?;
    let checker = Checker::start(&context.client);
    // Only the driver's garbage collector can now free the claims that an earlier round prepared.
    run_shell("kubectl delete pods,resourceclaims --selector soak --wait=false")?;
    if options.faults > 0 {
        disks::mount_small_disks()?;
    }
    let create_rng = |worker| Rng::with_seed(options.seed * 100 + worker);
    let claims = try_join_all(
        (0..CLAIM_WORKER_COUNT).map(|worker| claims::run_worker(&context, create_rng(worker))),
    );
    let pods = try_join_all(
        (0..POD_WORKER_COUNT).map(|worker| pods::run_worker(&context, create_rng(10 + worker))),
    );
    let result = tokio::select! {
        result = checker.check_continuously() => result,
        result = claims => result.map(drop),
        result = pods => result.map(drop),
        result = run_with_faults(&context, &options, create_rng(99)), if options.faults > 0 => result,
        result = run_without_faults(&context, &options), if options.faults == 0 => result,
    };
    println!(
        "{}; {} comparisons",
        context.format_summary(),
        checker.comparison_count()
    );
    result?;
    ensure!(checker.comparison_count() > 0, "the checker saw no claim");
    if options.faults > 0 {
        disks::restore_checkpoint_disk()
    } else {
        Ok(())
    }
}

async fn run_with_faults(
    context: &SoakContext,
    options: &Options,
    mut rng: Rng,
) -> anyhow::Result<()> {
    let mut remaining_faults = Vec::new();
    for fault_number in 1..=options.faults {
        if remaining_faults.is_empty() {
            remaining_faults = Fault::ALL.to_vec();
            rng.shuffle(&mut remaining_faults);
        }
        let fault = remaining_faults.pop().context("there are no faults")?;
        context.set_lifecycle_limit(options.lifecycles * fault_number / options.faults);
        sleep(Duration::from_millis(rng.u64(..300))).await;
        let seed = rng.u64(..);
        tokio::task::spawn_blocking(move || fault.inject(&mut Rng::with_seed(seed)))
            .await?
            .context(format!("{fault:?}"))?;
        context.increment_counter(&format!("fault {fault:?}"));
        retry_until(
            &format!("lifecycles to complete after {fault:?}"),
            async || Ok(context.has_reached_limit()),
        )
        .await?;
    }
    context.set_lifecycle_limit(usize::MAX);
    sleep(Duration::from_millis(rng.u64(200..700))).await;
    Ok(())
}

async fn run_without_faults(context: &SoakContext, options: &Options) -> anyhow::Result<()> {
    let mut samples = Vec::new();
    for lifecycles in [options.lifecycles / 4, options.lifecycles] {
        context.set_lifecycle_limit(lifecycles);
        while !context.is_idle() {
            let before = context.completed_count();
            retry_until("lifecycles to complete", async || {
                Ok(context.completed_count() > before || context.is_idle())
            })
            .await?;
        }
        retry_until("all to be released", async || {
            tokio::task::spawn_blocking(checker::check_no_leaks)
                .await?
                .map(|()| true)
        })
        .await?;
        samples.push([
            measure_resource_usage("driver").await?,
            measure_resource_usage("controller").await?,
        ]);
    }
    for (name, (initial, last)) in ["driver", "controller"]
        .into_iter()
        .zip(samples[0].into_iter().zip(samples[1]))
    {
        println!(
            "{name}: from {:.1} to {:.1} MiB, and from {} to {} descriptors",
            initial.rss_mib, last.rss_mib, initial.descriptor_count, last.descriptor_count
        );
        ensure!(initial.process == last.process, "the {name} has restarted");
        ensure!(
            last.rss_mib <= initial.rss_mib + MAX_RSS_GROWTH_MIB
                && last.descriptor_count <= initial.descriptor_count + MAX_DESCRIPTOR_GROWTH,
            "the {name} leaks memory or descriptors"
        );
    }
    Ok(())
}

/// Takes the minimum of several descriptor counts, to exclude the descriptors of a probe or a poll.
async fn measure_resource_usage(name: &str) -> anyhow::Result<ResourceUsage> {
    let process = Process::find(name)?;
    let mut descriptor_count = usize::MAX;
    for _ in 0..10 {
        descriptor_count = descriptor_count.min(process.count_descriptors()?);
        sleep(Duration::from_millis(100)).await;
    }
    Ok(ResourceUsage {
        process,
        rss_mib: process.read_rss_mib()?,
        descriptor_count,
    })
}
