//! `limiter-bench [LIBVGPU]` times the limiter on a stub driver, and HAMi's library if LIBVGPU is given.
//! It also measures the accuracy of the compute limit on simulated GPUs.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use kerf_benchmarks::report::{compute_median, print_row};
use kerf_tests::{c_programs::StubDriver, command::run_command, compute_limit, container::Host};
use tempfile::TempDir;

const ROUND_COUNT: usize = 9;
/// The row labels, in the order of the output of `workload time`.
const CALL_LABELS: [&str; 5] = [
    "Allocate and free",
    "cuMemGetInfo",
    "Launch, linked",
    "Launch, looked up",
    "Allocate and free, 10,000 live",
];

struct Hami<'a> {
    driver: &'a StubDriver,
    library: PathBuf,
    cores: u64,
    cache: TempDir,
}

impl Host for Hami<'_> {
    fn build_command(&self, program: &Path) -> Command {
        let mut command = self.driver.build_command(program);
        command
            .env("LD_PRELOAD", &self.library)
            .env("CUDA_REDIRECT", &self.library)
            .env("LIBCUDA_LOG_LEVEL", "0");
        command.env("CUDA_DEVICE_MEMORY_LIMIT", "16g").env(
            "CUDA_DEVICE_MEMORY_SHARED_CACHE",
            self.cache.path().join("cache"),
        );
        if self.cores > 0 {
            command
                .env("CUDA_DEVICE_SM_LIMIT", self.cores.to_string())
                .env("GPU_CORE_UTILIZATION_POLICY", "force");
        }
        command
    }
}

/// Prints the median of each value that `measure` returns, for each limiter. Rounds interleave the limiters.
fn compare_limiters(flags: &str, labels: &[&str], measure: impl Fn(&dyn Host, &Path) -> Vec<f64>) {
    let driver = StubDriver::new(flags);
    let workload = driver.compile("workload.c", "workload", "-l:libcuda.so.1");
    let kerf_hosts = [0, 50].map(|cores| driver.create_share_container(16 << 10, cores));
    let create_hami_hosts = |library: String| {
        [0, 50].map(|cores| Hami {
            driver: &driver,
            library: library.clone().into(),
            cores,
            cache: tempfile::tempdir().unwrap(),
        })
    };
    let hami = env::args().nth(1).map(create_hami_hosts);
    let mut hosts: Vec<&dyn Host> = vec![&driver, &kerf_hosts[0], &kerf_hosts[1]];
    hosts.extend(hami.iter().flatten().map(|hami| hami as &dyn Host));

    let rounds = Vec::from_iter(
        (0..ROUND_COUNT)
            .map(|_| Vec::from_iter(hosts.iter().map(|host| measure(*host, &workload)))),
    );
    for (row_index, label) in labels.iter().enumerate() {
        let format_cell = |host: usize| {
            format!(
                "{:>12.1}",
                compute_median(rounds.iter().map(|round| round[host][row_index]).collect())
            )
        };
        print_row(label, (0..hosts.len()).map(format_cell).collect::<String>());
    }
}

fn measure_startup_ms(host: &dyn Host, workload: &Path, process_count: usize) -> f64 {
    let start_time = Instant::now();
    for mut process in Vec::from_iter(
        (0..process_count).map(|_| host.build_command(workload).arg("start").spawn().unwrap()),
    ) {
        assert!(process.wait().unwrap().success());
    }
    start_time.elapsed().as_secs_f64() * 1e3
}

fn main() {
    let columns = ["none", "Kerf", "with a cap", "HAMi", "with a cap"]
        .into_iter()
        .take(1 + 2 * env::args().len().min(2));
    print_row(
        "Nanoseconds",
        columns
            .map(|name| format!("{name:>12}"))
            .collect::<String>(),
    );
    compare_limiters("", &CALL_LABELS, |host, workload| {
        run_command(host.build_command(workload).arg("time"))
            .lines()
            .map(|value| value.parse().unwrap())
            .collect()
    });
    compare_limiters(
        "",
        &["A program that uses no GPU starts, microseconds"],
        |host, _| {
            let start_time = Instant::now();
            (0..50).for_each(|_| {
                assert!(
                    host.build_command("/bin/true".as_ref())
                        .status()
                        .unwrap()
                        .success()
                )
            });
            vec![start_time.elapsed().as_secs_f64() * 1e6 / 50.0]
        },
    );
    compare_limiters(
        "-DCONTEXT_MILLISECONDS=100",
        &["16 processes start, milliseconds"],
        |host, workload| vec![measure_startup_ms(host, workload, 16)],
    );

    for (label, gpus) in [
        ("alone", compute_limit::build_single_tenant_cases()),
        (
            "like neighbours",
            compute_limit::build_multi_tenant_cases(0),
        ),
        (
            "unlike neighbours",
            compute_limit::build_multi_tenant_cases(1),
        ),
    ] {
        let results = gpus
            .iter()
            .zip(compute_limit::measure_gpu_time(&gpus))
            .flat_map(|((_, tenants), actual_percent)| tenants.iter().zip(actual_percent));
        let errors = results.map(|(tenant, actual_percent)| actual_percent - tenant.cores as f64);
        let errors = Vec::from_iter(errors);
        let min_error = errors.iter().copied().fold(f64::MAX, f64::min);
        let max_error = errors.iter().copied().fold(f64::MIN, f64::max);
        print_row(
            &format!("Points from the cap over 10 s, {label}"),
            format_args!("{min_error:+.1} to {max_error:+.1}"),
        );
    }
}
