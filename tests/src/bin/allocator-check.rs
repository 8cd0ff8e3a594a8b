//! Submits seeded random claims to the allocator and to kube-scheduler, and fails if their results
//! differ. It runs on the node, with the controller and the kubelet stopped.

use fastrand::Rng;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kerf_controller::watch::Watches;
use kerf_planner::{
    allocator::{AllocationPlan, Allocator, GpuState, PodRequests},
    cache::{CachedResource, NamespacedName},
    clock::SystemClock,
    nodes::NodeInfo,
};
use kerf_tests::{
    objects::{self, DRIVER, MIG_CLASS, NODE},
    scheduler::Scheduler,
};
use serde_json::{Value, json};

const CLAIM_COUNT: usize = 300;
const MAX_RETAINED_CLAIM_COUNT: usize = 3;

/// `A` is a placeholder for the device's attributes, and `C` for its capacities.
const SELECTORS: &[&str] = &[
    "A.index != 1",
    "A.index in [0, 2, 3]",
    "A.architecture == 'Hopper'",
    "A.productName.lowerAscii().contains('t4') || A.type == 'mig'",
    "A.profile.startsWith('1g') || A.profile == ''",
    "A.profile.matches('^[23]g')",
    "C.memory.compareTo(quantity('20Gi')) >= 0",
    "C.memory.isLessThan(quantity('0.03T'))",
    "A.cudaComputeCapability.isGreaterThan(semver('8.0.0'))",
    "A.driverVersion.major() >= 580",
    "cel.bind(gpu, A, gpu.index % 2 == 0 && gpu.brand != '')",
    "!has(A.absent) && !('x' in device.attributes['other.example'])",
    "A.?absent.orValue(3) > A.index",
    "device.attributes['resource.kubernetes.io'].numaNode == 0",
    "A.absent == 1",
];

fn generate_request(rng: &mut Rng) -> Value {
    let memory = ["4Gi", "9000Mi", "15G", "30Gi", "70Gi"][rng.usize(..5)];
    let mut body = match rng.u8(..4) {
        0 => objects::build_gpu_request(),
        1 => objects::build_share_request(memory, rng.u32(..7) * 10),
        2 => objects::build_mig_request_by_memory(memory),
        _ => json!({"deviceClassName": MIG_CLASS}),
    };
    for _ in 0..rng.usize(..3) {
        let selector = SELECTORS[rng.usize(..SELECTORS.len())]
            .replace("A.", &format!("device.attributes['{DRIVER}']."))
            .replace("A,", &format!("device.attributes['{DRIVER}'],"))
            .replace("C.", &format!("device.capacity['{DRIVER}']."));
        body = objects::add_selector(body, &selector);
    }
    body["count"] = json!([1, 1, 1, 2][rng.usize(..4)]);
    if rng.u8(..3) == 0 {
        body["tolerations"] = json!([{"key": "worn", "operator": "Exists"}]);
    }
    body
}

fn generate_claim(name: &str, rng: &mut Rng) -> Value {
    let mut claim = objects::build_claim(
        name,
        &Vec::from_iter((0..rng.usize(1..3)).map(|_| generate_request(rng))),
    );
    let devices = &mut claim["spec"]["devices"];
    if rng.u8(..4) == 0 {
        let mut choices = [generate_request(rng), generate_request(rng)];
        choices[0]["name"] = "choice-0".into();
        choices[1]["name"] = "choice-1".into();
        devices["requests"][0] = json!({"name": "request-0", "firstAvailable": choices});
    }
    if rng.u8(..3) == 0 {
        let attribute = ["parentUUID", "architecture", "type"][rng.usize(..3)];
        devices["constraints"] = json!([{"matchAttribute": format!("{DRIVER}/{attribute}")}]);
    }
    claim
}

/// Restricts each request of `claim` to the devices of `solution`.
fn restrict_to_solution(
    mut claim: Value,
    solution: &AllocationPlan,
    gpu_states: &[GpuState],
) -> Value {
    let mut devices = solution.devices.iter().map(|device| {
        let gpu_state = &gpu_states[device.state_index];
        let placement = device.allocation.gpu_device.placement();
        let profile = placement
            .and_then(|placement| gpu_state.gpu.mig.as_ref()?.find_profile(placement))
            .map_or("", |profile| &profile.name);
        format!(
            "d.index == {} && d.profile == '{profile}' && d.placement == {}",
            gpu_state.index.0,
            placement.map_or(-1, |placement| i64::from(placement.start))
        )
    });
    let requests = claim["spec"]["devices"]["requests"]
        .as_array_mut()
        .into_iter()
        .flatten();
    for (request, choice) in requests.zip(&solution.subrequest_indices) {
        let mut body = request
            .get("exactly")
            .unwrap_or(&request["firstAvailable"][choice])
            .clone();
        body.as_object_mut().map(|body| body.remove("name"));
        let device_conditions = Vec::from_iter(
            devices
                .by_ref()
                .take(body["count"].as_u64().unwrap_or(1) as usize),
        );
        let selector = format!(
            "cel.bind(d, device.attributes['{DRIVER}'], {})",
            device_conditions.join(" || ")
        );
        *request =
            json!({"name": request["name"], "exactly": objects::add_selector(body, &selector)});
    }
    claim
}

/// Returns the claim after scheduling, and the index of the subrequest that its first request got, if any.
async fn wait_for_scheduling(
    scheduler: &Scheduler,
    name: &str,
) -> anyhow::Result<(ResourceClaim, Option<usize>)> {
    scheduler
        .wait_for_scheduled_condition(name, &["True", "False"])
        .await?;
    let scheduled_claim = scheduler.claims.get(name).await?;
    let first = &json!(scheduled_claim.status)["allocation"]["devices"]["results"][0]["request"];
    Ok((
        scheduled_claim,
        first
            .as_str()
            .map(|request| usize::from(request.ends_with("/choice-1"))),
    ))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let client = kube::Client::try_default().await?;
    let scheduler = Scheduler::new(&client);
    let mut cluster_cache = Watches::start(&client).await?.cache.lock().await.clone();
    let driver = DRIVER.parse()?;
    let mut rng = Rng::with_seed(1);
    let mut allocator = Allocator::new(DRIVER.parse()?, std::sync::Arc::new(SystemClock));
    allocator.taint_rules = cluster_cache.taint_rules.clone();
    let mut retained_claims = Vec::new();
    let mut allocated_count = 0;
    let mut overlooked_count = 0;
    let mut difference_count = 0;
    for name in (0..CLAIM_COUNT).map(|index| format!("claim-{index}")) {
        let manifest = generate_claim(&name, &mut rng);
        let is_kept = rng.u8(..4) == 0;
        let stored_claim = scheduler.submit(manifest.clone()).await?;
        let mut gpu_states = NodeInfo::list_from_cache(&cluster_cache, &driver)
            .remove(0)
            .gpu_states;
        let search_result = allocator.find_allocation(
            NODE,
            &mut gpu_states,
            &PodRequests::from_claims(&stored_claim.spec.devices, &cluster_cache.classes, &driver),
            false,
        );
        let allocator_result = search_result
            .as_ref()
            .map(|found| found.subrequest_indices[0]);
        let (mut scheduled_claim, mut scheduler_result) =
            wait_for_scheduling(&scheduler, &name).await?;

        // Before 1.37, a partition that fails a constraint keeps its counters for the rest of the scheduler's
        // search, which can then overlook a solution. The scheduler must accept a claim that is restricted to that solution.
        if let Ok(solution) = &search_result
            && allocator_result.ok() != scheduler_result
            && manifest["spec"]["devices"].get("constraints").is_some()
            && scheduler_result != Some(0)
        {
            scheduler.remove(&name).await?;
            scheduler
                .submit(restrict_to_solution(manifest, solution, &gpu_states))
                .await?;
            (scheduled_claim, scheduler_result) = wait_for_scheduling(&scheduler, &name).await?;
            scheduler_result = scheduler_result.and(allocator_result.ok());
            overlooked_count += 1;
        }
        if allocator_result.ok() != scheduler_result {
            difference_count += 1;
            println!(
                "{name}: the matcher says {allocator_result:?} and the scheduler {scheduler_result:?}: {}",
                json!(stored_claim.spec)
            );
        }
        allocated_count += usize::from(scheduler_result.is_some());
        if scheduler_result.is_some() && is_kept {
            retained_claims.push(NamespacedName::from_object(&scheduled_claim));
            cluster_cache.apply(scheduled_claim);
        } else {
            scheduler.remove(&name).await?;
        }
        if retained_claims.len() > MAX_RETAINED_CLAIM_COUNT {
            let oldest = retained_claims.remove(0);
            scheduler.remove(&oldest.name).await?;
            ResourceClaim::update_cache(&mut cluster_cache, oldest, None);
        }
    }
    println!(
        "{allocated_count} of {CLAIM_COUNT} were allocated, {overlooked_count} of them only when shown the matcher's devices"
    );
    anyhow::ensure!(difference_count == 0, "they differ on {difference_count}");
    anyhow::ensure!(
        (CLAIM_COUNT / 5..CLAIM_COUNT * 4 / 5).contains(&allocated_count),
        "the claims are too one-sided to tell"
    );
    Ok(())
}
