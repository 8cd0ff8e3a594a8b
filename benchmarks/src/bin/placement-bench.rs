//! Measures how much of the demand for MIG partitions eight H100s reject under churn, for each placement strategy.

use fastrand::Rng;
use kerf_api::{
    GpuDevice, GpuIndex, Placement,
    crd::{Plan, Rules},
    resource_slice::Features,
};
use kerf_benchmarks::report::print_row;
use kerf_fixtures::gpus::{build_h100, build_h100_mig};
use kerf_planner::allocator::{DeviceAllocation, GpuState};

const GPU_COUNT: u32 = 8;
const ARRIVAL_COUNT: usize = 200_000;
/// Equally likely requests, each a profile name and its size in sevenths of a GPU.
const DEMAND: [(&str, u32); 8] = [
    ("1g.10gb", 1),
    ("1g.10gb", 1),
    ("1g.10gb", 1),
    ("2g.20gb", 2),
    ("2g.20gb", 2),
    ("3g.40gb", 3),
    ("4g.40gb", 4),
    ("7g.80gb", 7),
];

/// Allocates the fitting placement with the lowest `cost`, the first in `order` on a tie. Returns the percentage of
/// the demand that is rejected.
fn simulate_churn(
    load: f64,
    order: &[Placement],
    cost: fn(&GpuState, DeviceAllocation) -> u64,
) -> f64 {
    let build_gpu_state = |index| {
        let gpu = build_h100(index);
        let plan = Plan::build_default(&gpu, false, Rules::default(), Features::default());
        GpuState::new(GpuIndex(index), gpu, plan, Features::default())
    };
    let mig = build_h100_mig();
    let mut gpu_states = Vec::from_iter((0..GPU_COUNT).map(build_gpu_state));
    let mut rng = Rng::with_seed(1);
    let mean_size =
        f64::from(DEMAND.iter().map(|(_, size)| size).sum::<u32>()) / DEMAND.len() as f64;
    let mean_lifetime = load * f64::from(GPU_COUNT * 7) / mean_size;
    let mut now = 0.0;
    let mut running = Vec::<(f64, usize, DeviceAllocation)>::new();
    let mut requested_size = 0;
    let mut rejected_size = 0;
    for _ in 0..ARRIVAL_COUNT {
        now -= rng.f64().ln();
        let (name, size) = DEMAND[rng.usize(..DEMAND.len())];
        let end_time = now - mean_lifetime * rng.f64().ln();
        for (_, gpu_index, ended) in running.extract_if(.., |(end_time, ..)| *end_time <= now) {
            gpu_states[gpu_index]
                .allocations
                .retain(|used| *used != ended);
        }
        let placements = order.iter().filter(|placement| {
            mig.find_profile(**placement)
                .is_some_and(|profile| profile.name == name)
        });
        let allocations = placements.map(|placement| DeviceAllocation {
            gpu_device: GpuDevice::Partition(*placement),
            amount: None,
        });
        let candidates = (0..gpu_states.len()).flat_map(|gpu_index| {
            allocations
                .clone()
                .map(move |requested| (gpu_index, requested))
        });
        let fitting =
            candidates.filter(|(gpu_index, requested)| gpu_states[*gpu_index].fits(*requested));
        requested_size += size;
        match fitting.min_by_key(|(gpu_index, requested)| cost(&gpu_states[*gpu_index], *requested))
        {
            Some((gpu_index, allocation)) => {
                gpu_states[gpu_index].allocations.push(allocation);
                running.push((end_time, gpu_index, allocation));
            }
            None => rejected_size += size,
        }
    }
    100.0 * f64::from(rejected_size) / f64::from(requested_size)
}

fn main() {
    let by_name = Vec::from_iter(build_h100_mig().list_placements());
    let published = build_h100_mig().list_placements_in_publish_order();
    for load in [0.5, 0.7, 0.9] {
        let percentages = [
            simulate_churn(load, &by_name, |_, _| 0),
            simulate_churn(load, &published, |_, _| 0),
            simulate_churn(load, &published, GpuState::compute_cost),
        ];
        print_row(
            &format!(
                "refused at {}% load: by name, published, controller",
                load * 100.0
            ),
            format!("{percentages:.1?} %"),
        );
    }
}
