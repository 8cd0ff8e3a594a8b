//! Replays a trace through the real API server, scheduler and controller, and measures the controller on the full
//! cluster that results. It runs on a fresh node, and leaves that cluster unusable.

mod capacity_model;
mod fake_nodes;
mod metrics;
mod submit;
mod trace;

use std::{
    cell::RefCell,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::Parser;
use fastrand::Rng;
use futures::{StreamExt, TryStreamExt, stream};
use kerf_benchmarks::{process_stats::Process, report::print_row, shell::run_shell};
use tokio::time::{sleep, timeout};

use self::{
    capacity_model::CapacityModel,
    metrics::MetricsSnapshot,
    submit::{ReplayResult, Submitter},
    trace::Trace,
};

const IDLE_PERIOD: Duration = Duration::from_secs(12);
const MAX_DELETION_COUNT: usize = 30;

#[derive(Parser)]
struct Options {
    /// The directory of openb's node and pod lists. The default is a small synthetic trace.
    trace: Option<PathBuf>,
    /// Use only this many of the trace's nodes, chosen at random.
    #[arg(long)]
    nodes: Option<usize>,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The number of pods that are submitted concurrently.
    #[arg(long = "at-once", default_value_t = 16)]
    concurrency: usize,
    /// Fail if less than this percentage of the GPUs is allocated.
    #[arg(long = "at-least", default_value_t = 0.0)]
    min_allocated_percent: f64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let mut trace = options
        .trace
        .as_deref()
        .map_or(Ok(Trace::build_synthetic()), Trace::read)?;
    let mut rng = Rng::with_seed(options.seed);
    if let Some(nodes) = options.nodes {
        trace.machines = rng.choose_multiple(trace.machines, nodes);
    }
    let jobs = trace.sample_jobs(&mut rng);
    let capacity_model = RefCell::new(CapacityModel::from_trace(&trace));

    // kube-controller-manager would mark the fake nodes NotReady, and evict their pods.
    run_shell("demo/lib/node stop kube-controller-manager; kubectl cordon node-0")?;
    let address = run_shell(
        "kubectl -n kerf-system get pods -l app.kubernetes.io/component=controller -o 'jsonpath={..status.podIP}'",
    )?;
    let client = kube::Client::try_default().await?;
    let controller = Process::find("controller")?;
    fake_nodes::start(&client, &trace.machines).await?;
    print_row(
        "Nodes, GPUs and pods",
        format_args!(
            "{}, {}, {}",
            trace.machines.len(),
            trace.capacity_milli() / trace::MILLI_PER_GPU,
            jobs.len()
        ),
    );

    let submitter = Submitter::new(&client);
    let before = MetricsSnapshot::scrape_controller(&address).await?;
    let start_time = Instant::now();
    let cpu_before = controller.read_cpu_time()?;
    let result = submitter
        .replay(&jobs, options.concurrency, &capacity_model)
        .await?;
    let elapsed = start_time.elapsed();
    let scheduled_count = result.scheduled.len();
    let capacity_model = capacity_model.into_inner();
    print_row(
        "GPU capacity allocated",
        format_args!("{:.2}%", capacity_model.percent_allocated()),
    );
    capacity_model.report_stranded(&result.unscheduled);
    print_row(
        "Pods stranded on a GPU that had no room",
        submitter.conflict_count.get(),
    );
    print_row(
        "Pods scheduled",
        format_args!(
            "{scheduled_count} in {elapsed:.0?}, {:.1} a second",
            scheduled_count as f64 / elapsed.as_secs_f64()
        ),
    );
    print_row(
        "Controller's CPU, for each",
        format_args!(
            "{:.2?}",
            (controller.read_cpu_time()? - cpu_before) / scheduled_count as u32
        ),
    );
    print_row(
        "Deciding, during the replay",
        MetricsSnapshot::scrape_controller(&address)
            .await?
            .subtract(&before)
            .describe_planning_cycles(),
    );

    let writes = measure_idle(controller).await?;
    let pending_count = measure_pending_load(&submitter, &result, &address).await?;
    print_row(
        "Controller's peak memory",
        format_args!("{:.0} MiB", controller.read_peak_rss_mib()?),
    );
    measure_restart(controller, &address, pending_count).await?;
    ensure!(
        writes.is_empty(),
        "the idle cluster was written to: {writes:#?}"
    );
    ensure!(
        capacity_model.percent_allocated() >= options.min_allocated_percent,
        "less than {}% was allocated",
        options.min_allocated_percent
    );
    Ok(())
}

async fn wait_for_metrics(
    address: &str,
    predicate: impl Fn(&MetricsSnapshot) -> bool,
) -> anyhow::Result<()> {
    let polling = async {
        while !MetricsSnapshot::scrape_controller(address)
            .await
            .is_ok_and(|snapshot| predicate(&snapshot))
        {
            sleep(Duration::from_millis(100)).await;
        }
    };
    timeout(Duration::from_secs(120), polling)
        .await
        .context("timed out waiting for the controller's metrics")
}

/// Returns the API writes during an idle period. It retries once, because the kubelet updates its Node's
/// status every few minutes.
async fn measure_idle(controller: Process) -> anyhow::Result<Vec<String>> {
    let mut writes = Vec::new();
    let mut cpu = Duration::ZERO;
    sleep(IDLE_PERIOD / 4).await;
    for _ in 0..2 {
        let before = MetricsSnapshot::scrape_api_server().await?;
        let cpu_before = controller.read_cpu_time()?;
        sleep(IDLE_PERIOD).await;
        cpu = controller.read_cpu_time()? - cpu_before;
        writes = MetricsSnapshot::scrape_api_server()
            .await?
            .subtract(&before)
            .list_writes()
            .into_iter()
            .map(String::from)
            .collect();
        if writes.is_empty() {
            break;
        }
    }
    print_row("Idle: kinds of write but to leases", writes.len());
    print_row(
        "Idle: controller's share of a core",
        format_args!("{:.1}%", 100.0 * cpu.div_duration_f64(IDLE_PERIOD)),
    );
    Ok(writes)
}

/// Creates the unscheduled pods, then deletes scheduled pods one at a time. Returns the pending pod count.
async fn measure_pending_load(
    submitter: &Submitter,
    ReplayResult {
        scheduled,
        unscheduled,
    }: &ReplayResult,
    address: &str,
) -> anyhow::Result<usize> {
    run_shell("demo/lib/node stop kube-scheduler")?;
    let pending_jobs = Vec::from_iter(unscheduled.iter().filter(|job| job.gpus > 0));
    let before = MetricsSnapshot::scrape_controller(address).await?;
    let create_pod = async |(index, job): (usize, &&_)| {
        submitter
            .create_pending_pod(&format!("waiting-{index}"), **job)
            .await
    };
    stream::iter(pending_jobs.iter().enumerate())
        .map(create_pod)
        .buffer_unordered(4)
        .try_collect::<()>()
        .await?;
    // A few pods were rejected only because of concurrent submissions, and fit now.
    let min_pending_count = pending_jobs.len() * 9 / 10;
    wait_for_metrics(address, |snapshot| {
        snapshot.count_pending_pods() >= min_pending_count
    })
    .await?;
    sleep(IDLE_PERIOD / 4).await;
    let loaded = MetricsSnapshot::scrape_controller(address).await?;
    print_row(
        &format!("Deciding, as {} pods come to wait", pending_jobs.len()),
        loaded.subtract(&before).describe_planning_cycles(),
    );

    for (name, job) in scheduled
        .iter()
        .take(MAX_DELETION_COUNT.min(scheduled.len() / 20))
    {
        submitter.remove(name, *job).await?;
        sleep(Duration::from_millis(200)).await;
    }
    print_row(
        "Deciding, as pods end one by one",
        MetricsSnapshot::scrape_controller(address)
            .await?
            .subtract(&loaded)
            .describe_planning_cycles(),
    );
    Ok(pending_jobs.len())
}

async fn measure_restart(
    controller: Process,
    address: &str,
    pending_count: usize,
) -> anyhow::Result<()> {
    let kill_time = Instant::now();
    run_shell(&format!(
        "kill -KILL {}; while [[ -e /proc/{0} ]]; do sleep 0.01; done",
        controller.pid
    ))?;
    wait_for_metrics(address, |snapshot| {
        snapshot.get("kerf_controller_leader") == 1.0
            && snapshot.count_pending_pods() >= pending_count / 2
    })
    .await?;
    print_row(
        "From a kill to deciding again",
        format_args!("{:.1?}", kill_time.elapsed()),
    );
    print_row(
        "Controller's peak memory, after that",
        format_args!(
            "{:.0} MiB",
            Process::find("controller")?.read_peak_rss_mib()?
        ),
    );
    Ok(())
}
