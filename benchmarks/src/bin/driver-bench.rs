//! Measures the installed driver's latency and resource usage. It runs on a node with 8 idle H100s.

use std::{
    fs::File,
    io::Write,
    time::{Duration, Instant},
};

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use k8s_openapi::api::{
    core::v1::Pod,
    resource::v1::{ResourceClaim, ResourceSlice},
};
use kerf_benchmarks::{
    process_stats::Process,
    report::{compute_median, print_row},
    shell::run_shell,
};
use kerf_proto::dra::Claim;
use kerf_tests::{
    command::{build_command, run_command},
    kubelet::Kubelet,
    objects,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use serde_json::{Value, from_value, json};
use tokio::time::sleep;

const GPU_COUNT: usize = 8;
const POLL_INTERVAL: Duration = Duration::from_millis(2);

struct Benchmark {
    client: Client,
    claims: Api<ResourceClaim>,
    kubelet: Kubelet,
}

/// The latencies of the I/O that no prepare can avoid.
struct Baseline {
    fetch: Duration,
    write: Duration,
}

struct CallLatencies {
    prepare: Duration,
    unprepare: Duration,
    /// The duration of preparing all claims concurrently.
    burst: Duration,
}

struct PartitionLatencies {
    prepare: Duration,
    unprepare: Duration,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let client = Client::try_default().await?;
    let claims = Api::default_namespaced(client.clone());
    let benchmark = Benchmark {
        client,
        claims,
        kubelet: Kubelet::connect().await?,
    };

    print_row(
        "Idle CPU, share of one core",
        format_args!("{:.2}%", 100.0 * measure_idle_cpu().await?),
    );
    let Baseline { fetch, write } = benchmark.measure_baseline().await?;
    print_row("Floor: fetch one claim", format_args!("{fetch:.2?}"));
    print_row(
        "Floor: one new file, synced with its directory",
        format_args!("{write:.2?}"),
    );
    for claim_count in [8, 100, 1000] {
        let CallLatencies {
            prepare,
            unprepare,
            burst,
        } = benchmark.measure_calls(claim_count).await?;
        let baseline_ratio = prepare.div_duration_f64(fetch + write);
        print_row(
            &format!("Prepare, {claim_count} held"),
            format_args!("{prepare:.2?} ({baseline_ratio:.1}x the floor)"),
        );
        print_row(
            &format!("Unprepare, {claim_count} held"),
            format_args!("{unprepare:.2?}"),
        );
        print_row(
            &format!("{claim_count} prepares at once"),
            format_args!("{burst:.1?}"),
        );
        print_row(
            &format!("Resident memory after {claim_count}"),
            format_args!("{:.1} MiB", Process::find("driver")?.read_rss_mib()?),
        );
    }
    print_row(
        "Slices restored after a wipe",
        format_args!("{:.1?}", benchmark.measure_slice_restoration().await?),
    );
    let requests = [
        ("no claim", None),
        ("a whole GPU", Some(objects::build_gpu_request())),
        ("a share", Some(objects::build_share_request("1Gi", 10))),
        ("a partition", Some(objects::build_mig_request("1g.10gb"))),
    ];
    for (label, request) in requests {
        print_row(
            &format!("Pod created to running, {label}"),
            format_args!("{:.2?}", benchmark.measure_pod_start(request).await?),
        );
    }
    let PartitionLatencies { prepare, unprepare } = benchmark.measure_partitions().await?;
    print_row(
        "Prepare and unprepare of a partition",
        format_args!("{prepare:.1?}, {unprepare:.1?}"),
    );
    print_row(
        "Driver started to published",
        format_args!("{:.2?}", measure_startup(Api::all(benchmark.client)).await?),
    );
    Ok(())
}

fn build_share_status(index: usize) -> Value {
    objects::build_allocation_status(&format!("gpu-{}", index % GPU_COUNT), Some("512Mi"))
}

async fn measure_duration<T, E>(future: impl Future<Output = Result<T, E>>) -> Result<Duration, E> {
    let start_time = Instant::now();
    future.await.map(|_| start_time.elapsed())
}

impl Benchmark {
    async fn measure_baseline(&self) -> anyhow::Result<Baseline> {
        let claim = self.allocate_claims(1, build_share_status).await?.remove(0);
        let directory = tempfile::tempdir_in("/var/lib/kubelet")?;
        let mut fetches = Vec::new();
        let mut writes = Vec::new();
        for round in 0..200 {
            fetches.push(measure_duration(self.claims.get(&claim.name)).await?);
            let write = async {
                let mut file = File::create(directory.path().join(round.to_string()))?;
                file.write_all(&[b'x'; 300])?;
                file.sync_data()
                    .and(File::open(directory.path())?.sync_all())
            };
            writes.push(measure_duration(write).await?);
        }
        self.delete_claims().await.map(|()| Baseline {
            fetch: compute_median(fetches),
            write: compute_median(writes),
        })
    }

    /// Measures the median latencies of gRPC calls with `claim_count` claims allocated.
    async fn measure_calls(&self, claim_count: usize) -> anyhow::Result<CallLatencies> {
        let claims = self
            .allocate_claims(claim_count, build_share_status)
            .await?;
        let mut prepares = Vec::new();
        let mut unprepares = Vec::new();
        let mut bursts = Vec::new();
        for _ in 0..(400 / claim_count).max(2) {
            for claim in &claims {
                prepares.push(measure_duration(self.kubelet.prepare(claim)).await?);
            }
            for claim in &claims {
                unprepares.push(measure_duration(self.kubelet.unprepare(claim)).await?);
            }
            bursts.push(
                measure_duration(try_join_all(
                    claims.iter().map(|claim| self.kubelet.prepare(claim)),
                ))
                .await?,
            );
            try_join_all(claims.iter().map(|claim| self.kubelet.unprepare(claim))).await?;
        }
        self.delete_claims().await.map(|()| CallLatencies {
            prepare: compute_median(prepares),
            unprepare: compute_median(unprepares),
            burst: compute_median(bursts),
        })
    }

    /// Each prepare creates a GPU instance, and each unprepare destroys it.
    async fn measure_partitions(&self) -> anyhow::Result<PartitionLatencies> {
        let claim = self
            .allocate_claims(1, |_| {
                objects::build_allocation_status("gpu-0-mig-1g10gb-19-6", None)
            })
            .await?
            .remove(0);
        let mut prepares = Vec::new();
        let mut unprepares = Vec::new();
        for _ in 0..50 {
            prepares.push(measure_duration(self.kubelet.prepare(&claim)).await?);
            unprepares.push(measure_duration(self.kubelet.unprepare(&claim)).await?);
        }
        self.delete_claims().await.map(|()| PartitionLatencies {
            prepare: compute_median(prepares),
            unprepare: compute_median(unprepares),
        })
    }

    async fn allocate_claims(
        &self,
        count: usize,
        build_status: fn(usize) -> Value,
    ) -> anyhow::Result<Vec<Claim>> {
        let allocate_claim = async |index: usize| {
            let name = format!("claim-{index}");
            let options = PostParams::default();
            let unallocated =
                from_value(objects::build_claim(&name, &[objects::build_gpu_request()]))?;
            let mut claim = self.claims.create(&options, &unallocated).await?;
            claim.status = from_value(build_status(index))?;
            self.claims.replace_status(&name, &options, &claim).await?;
            Ok(Claim {
                namespace: "default".into(),
                name,
                uid: claim.uid().context("a claim has no UID")?,
            })
        };
        stream::iter(0..count)
            .map(allocate_claim)
            .buffered(8)
            .try_collect()
            .await
    }

    async fn delete_claims(&self) -> anyhow::Result<()> {
        self.claims
            .delete_collection(&DeleteParams::default(), &ListParams::default())
            .await?;
        Ok(())
    }

    async fn measure_slice_restoration(&self) -> anyhow::Result<Duration> {
        let slices = Api::<ResourceSlice>::all(self.client.clone());
        let list_params = ListParams::default();
        let mut durations = Vec::new();
        for _ in 0..5 {
            sleep(Duration::from_secs(1)).await;
            slices
                .delete_collection(&DeleteParams::default(), &list_params)
                .await?;
            let start_time = Instant::now();
            while slices.list_metadata(&list_params).await?.items.is_empty() {
                sleep(POLL_INTERVAL).await;
            }
            durations.push(start_time.elapsed());
        }
        Ok(compute_median(durations))
    }

    async fn measure_pod_start(&self, request: Option<Value>) -> anyhow::Result<Duration> {
        let pods = Api::<Pod>::default_namespaced(self.client.clone());
        let options = PostParams::default();
        let mut pod = objects::build_pod("timed", request.as_ref().map(|_| "timed").as_slice());
        pod["spec"]["containers"][0]["command"] = json!(["sleep", "inf"]);
        pod["spec"]["terminationGracePeriodSeconds"] = json!(1);
        let mut durations = Vec::new();
        for _ in 0..7 {
            let start_time = Instant::now();
            if let Some(request) = request.clone() {
                self.claims
                    .create(
                        &options,
                        &from_value(objects::build_claim("timed", &[request]))?,
                    )
                    .await?;
            }
            pods.create(&options, &from_value(pod.clone())?).await?;
            while json!(pods.get("timed").await?)["status"]["phase"] != "Running" {
                sleep(10 * POLL_INTERVAL).await;
            }
            durations.push(start_time.elapsed());
            run_command(build_command("kubectl").args(["delete", "pods,resourceclaims", "--all"]));
        }
        Ok(compute_median(durations))
    }
}

/// Returns the fraction of one core that the idle driver and its NVML workers use.
async fn measure_idle_cpu() -> anyhow::Result<f64> {
    const WINDOW: Duration = Duration::from_secs(60);
    let driver = Process::find("driver")?;
    let before = driver.read_cpu_time()?;
    sleep(WINDOW).await;
    Ok((driver.read_cpu_time()? - before).div_duration_f64(WINDOW))
}

/// Measures the time from the driver's start until it has recreated its deleted ResourceSlices.
async fn measure_startup(slices: Api<ResourceSlice>) -> anyhow::Result<Duration> {
    let mut durations = Vec::new();
    let list_params = ListParams::default();
    for _ in 0..3 {
        let old_driver = Process::find("driver")?;
        run_shell(&format!("kill -KILL {}", old_driver.pid))?;
        slices
            .delete_collection(&DeleteParams::default(), &list_params)
            .await?;
        while slices.list_metadata(&list_params).await?.items.is_empty() {
            sleep(5 * POLL_INTERVAL).await;
        }
        durations.push(Process::find("driver")?.read_uptime()?);
    }
    Ok(compute_median(durations))
}
