//! Runs compute-bound tenants on simulated GPUs, and measures the GPU time that each gets.

use std::process::Stdio;

use crate::{
    command::BINARY_DIRECTORY,
    container::{Container, Host},
    machine::Machine,
};

/// A claim, and the arguments of `gpu-probe compute` for each of its processes.
#[derive(Clone, Debug)]
pub struct Tenant {
    pub cores: u64,
    pub processes: Vec<String>,
}

pub fn build_tenant(cores: u64, kernel_duration: &str) -> Tenant {
    Tenant {
        cores,
        processes: vec![format!("--kernel {kernel_duration}")],
    }
}

/// Runs the tenants of all `gpus` concurrently for 10 s. Returns each tenant's GPU time in percent, by GPU.
pub fn measure_gpu_time(gpus: &[(&str, Vec<Tenant>)]) -> Vec<Vec<f64>> {
    let machine = Machine::new(&Vec::from_iter(gpus.iter().map(|(model, _)| *model)).join(","));
    let start_tenant = |gpu: usize, tenant: &Tenant| {
        let container = Container::new(
            &machine,
            &[&machine.create_claim(&[(gpu, 4096, tenant.cores)])],
        );
        let spawn = |arguments: &String| {
            let mut probe = container.build_command(&BINARY_DIRECTORY.join("gpu-probe"));
            probe
                .args(format!("compute 10s --gpu {gpu} {arguments}").split(' '))
                .stdout(Stdio::piped())
                .spawn()
                .unwrap()
        };
        (
            Vec::from_iter(tenant.processes.iter().map(spawn)),
            container,
        )
    };
    let running = gpus.iter().enumerate().map(|(gpu, (_, tenants))| {
        Vec::from_iter(tenants.iter().map(|tenant| start_tenant(gpu, tenant)))
    });
    let wait_for_percent = |process: std::process::Child| {
        parse_used_percent(&String::from_utf8(process.wait_with_output().unwrap().stdout).unwrap())
    };
    let collect_percentages = |tenants: Vec<(Vec<_>, _)>| {
        tenants
            .into_iter()
            .map(|(processes, _container)| processes.into_iter().map(wait_for_percent).sum())
            .collect()
    };
    Vec::from_iter(running)
        .into_iter()
        .map(collect_percentages)
        .collect()
}

/// Parses the percentage of GPU time from gpu-probe's `output`.
#[track_caller]
pub fn parse_used_percent(output: &str) -> f64 {
    let percent = output
        .lines()
        .find_map(|line| line.strip_prefix("used ")?.split_once('%')?.0.parse().ok());
    percent.unwrap_or_else(|| panic!("no \"used N%\" line in {output:?}"))
}

pub const KERNEL_DURATIONS: [&str; 4] = ["20us", "200us", "2ms", "20ms"];

pub fn build_single_tenant_cases() -> Vec<(&'static str, Vec<Tenant>)> {
    [10, 30, 50, 70]
        .into_iter()
        .flat_map(|cores| {
            KERNEL_DURATIONS
                .map(|kernel_duration| ("h100", vec![build_tenant(cores, kernel_duration)]))
        })
        .collect()
}

/// Fully allocated GPUs. The kernel durations of adjacent tenants are `step` entries apart in `KERNEL_DURATIONS`.
pub fn build_multi_tenant_cases(step: usize) -> Vec<(&'static str, Vec<Tenant>)> {
    let build_case = |limits: &[u64], first_index: usize| {
        let get_duration =
            |index: usize| KERNEL_DURATIONS[(first_index + step * index) % KERNEL_DURATIONS.len()];
        (
            "h100",
            limits
                .iter()
                .enumerate()
                .map(|(index, cores)| build_tenant(*cores, get_duration(index)))
                .collect(),
        )
    };
    let limit_sets: [&[u64]; 4] = [&[30, 70], &[50, 50], &[10, 10, 30, 50], &[10, 10, 10, 70]];
    limit_sets
        .into_iter()
        .flat_map(|limits| {
            (0..KERNEL_DURATIONS.len()).map(move |first_index| build_case(limits, first_index))
        })
        .collect()
}
