//! The driver's NVML worker against simulated hardware, without a cluster.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use kerf_api::{Bytes, Mig, Placement, health::FaultCode};
use kerf_nvml::{GpuOperation, NvmlGpuInfo, WORKER_SUBCOMMAND, WorkerMessage, WorkerRequest};
use kerf_tests::{
    assertions::assert_contains,
    command::{BINARY_DIRECTORY, run_command, try_run_command},
    container::Host,
    machine::Machine,
};
use serde_json::json;

fn get_address(index: usize) -> String {
    format!("0000:{:02x}:00.0", 0x1a + 4 * index)
}

fn build_query_request(index: usize, operation: Option<GpuOperation>) -> String {
    let addresses = vec![get_address(index).parse().unwrap()];
    json!(WorkerRequest::QueryGpus {
        library: "libnvidia-ml.so.1".into(),
        addresses,
        operation
    })
    .to_string()
}

fn build_poll_request(index: usize) -> String {
    let addresses = vec![get_address(index).parse().unwrap()];
    json!(WorkerRequest::WatchHealth {
        library: "libnvidia-ml.so.1".into(),
        addresses,
        interval: None
    })
    .to_string()
}

fn run_worker(machine: &Machine, request: &str) -> Vec<WorkerMessage> {
    let mut command = machine.build_command(&BINARY_DIRECTORY.join("kerf-driver"));
    command.args([WORKER_SUBCOMMAND, request]);
    run_command(&mut command)
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn find_gpu_info(messages: Vec<WorkerMessage>) -> NvmlGpuInfo {
    let Some(WorkerMessage::QueryResult { result, .. }) = messages.into_iter().last() else {
        panic!("the query did not finish")
    };
    result.unwrap()
}

fn query_gpu(machine: &Machine, index: usize) -> NvmlGpuInfo {
    find_gpu_info(run_worker(machine, &build_query_request(index, None)))
}

fn query_mig_state(machine: &Machine, index: usize) -> Mig {
    query_gpu(machine, index).gpu.mig.unwrap()
}

/// Returns why the change failed.
fn apply_change(machine: &Machine, index: usize, change: GpuOperation) -> Option<String> {
    find_gpu_info(run_worker(
        machine,
        &build_query_request(index, Some(change)),
    ))
    .failure
}

fn poll_symptoms(machine: &Machine, index: usize) -> Vec<FaultCode> {
    let Some(WorkerMessage::PollResult { faults, .. }) =
        run_worker(machine, &build_poll_request(index)).pop()
    else {
        panic!("the poll did not finish")
    };
    faults.into_iter().map(|fault| fault.fault_code).collect()
}

fn allocate_with_cuda(machine: &Machine) -> Result<String, String> {
    try_run_command(
        machine
            .build_command(&BINARY_DIRECTORY.join("gpu-probe"))
            .args(["allocate", "1Mi"]),
        "",
    )
}

#[test]
fn fabric_is_ready_only_after_successful_registration() {
    let machine = Machine::new("h100:1");
    // The second driver has only the unversioned call.
    for version in ["580.105.08", "535.104.05"] {
        machine.load_version(version);
        for (state, cause) in [
            ("not-started", "not started"),
            ("in-progress", "in progress"),
            ("failed", "failed"),
        ] {
            machine.run_simulator(&format!("fault 0 fabric:{state}"));
            assert_contains(&query_gpu(&machine, 0).fabric_fault.unwrap(), cause);
            assert_eq!(poll_symptoms(&machine, 0), [FaultCode::FABRIC]);
            assert_contains(&allocate_with_cuda(&machine).unwrap_err(), "802");
        }
        machine.run_simulator("fault 0 clear");
        assert_eq!(poll_symptoms(&machine, 0), []);
        assert_contains(&allocate_with_cuda(&machine).unwrap(), "allocated");
    }
}

#[test]
fn gpus_that_use_no_fabric_have_no_fabric_fault() {
    let machine = Machine::new("h100:2,t4:1");
    machine.run_simulator("fault 0 fabric:in-progress");
    machine.run_simulator("mig 0 on");
    for index in 0..3 {
        assert_eq!(query_gpu(&machine, index).fabric_fault, None);
        assert_eq!(poll_symptoms(&machine, index), []);
    }
}

#[test]
fn poll_waits_for_registration_without_persistence_mode() {
    let machine = Machine::new("h100:1");
    machine.run_simulator("persistence off");
    machine.run_simulator("fault 0 fabric:in-progress");
    let mut command = machine.build_command(&BINARY_DIRECTORY.join("kerf-driver"));
    command.args([WORKER_SUBCOMMAND, &build_poll_request(0)]);
    let mut worker = command
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let mut symptom_counts = Vec::new();
    for line in std::io::BufRead::lines(std::io::BufReader::new(worker.stdout.take().unwrap())) {
        match serde_json::from_str(&line.unwrap()).unwrap() {
            // This call follows a query that found the registration pending.
            WorkerMessage::CallInFlight { name, .. } if name == "nvmlDeviceGetPersistenceMode" => {
                machine.run_simulator("fault 0 clear")
            }
            WorkerMessage::PollResult { faults, .. } => symptom_counts.push(faults.len()),
            _ => {}
        }
    }
    assert!(worker.wait().unwrap().success());
    assert_eq!(symptom_counts, [0]);
}

#[test]
fn reboot_action_shows_on_every_gpu_and_bus_reset_on_one() {
    let machine = Machine::new("h100:2");
    machine.run_simulator("fault 0 action:6");
    assert_eq!(
        [0, 1].map(|index| poll_symptoms(&machine, index)),
        [vec![FaultCode::BUS_RESET], vec![]]
    );
    machine.run_simulator("fault 0 action:2");
    assert_eq!(
        [0, 1].map(|index| poll_symptoms(&machine, index)),
        [[FaultCode::REBOOT_NEEDED], [FaultCode::REBOOT_NEEDED]]
    );
    machine.run_simulator("load");
    assert_eq!(poll_symptoms(&machine, 1), []);
}

#[test]
fn gb10_has_the_memory_of_the_node() {
    let machine = Machine::new("gb10:1,h100:1");
    let gpu = query_gpu(&machine, 0).gpu;
    let system_memory = run_command(
        machine
            .build_command(Path::new("awk"))
            .args(["/^MemTotal/ {print $2}", "/proc/meminfo"]),
    );
    assert_eq!(
        gpu.memory,
        Bytes::from_mib(system_memory.parse::<u64>().unwrap() >> 10)
    );
    assert!(gpu.has_unified_memory && !query_gpu(&machine, 1).gpu.has_unified_memory);
    assert_eq!(poll_symptoms(&machine, 0), []);
}

#[test]
fn derived_profile_names_equal_nvmls() {
    let models = [
        "a30",
        "a100-40gb",
        "a100-80gb",
        "h100",
        "h200",
        "b200",
        "rtx-pro",
    ];
    let machine = Machine::new(&models.join(","));
    for (index, model) in models.iter().enumerate() {
        let with_mig_off = query_mig_state(&machine, index).profiles;
        assert!(with_mig_off.len() >= 5, "{model}");
        machine.run_simulator(&format!("mig {index} on"));
        assert_eq!(
            with_mig_off,
            query_mig_state(&machine, index).profiles,
            "{model}"
        );
    }
}

#[test]
fn driver_470_can_partition_an_a100() {
    let machine = Machine::new("a100-40gb:1,v100:1");
    machine.run_simulator("mig 0 on");
    let placement = Placement {
        profile: 9,
        start: 4,
    };
    assert_eq!(
        apply_change(&machine, 0, GpuOperation::CreatePartition(placement)),
        None
    );
    let mig = query_mig_state(&machine, 0);
    assert_eq!(
        mig.find_profile(mig.instances[0].placement).unwrap().name,
        "3g.20gb"
    );
}

#[test]
fn slice_masks_predict_conflicts_with_all_media_instance() {
    let machine = Machine::new("rtx-pro:1");
    machine.run_simulator("mig 0 on");
    machine.run_simulator("partition 0 1g.24gb+me.all 9");
    let mig = query_mig_state(&machine, 0);
    let used = mig.get_slice_mask(mig.instances[0].placement);
    let mut created_names = Vec::new();
    for profile in mig.profiles.iter() {
        let placement = Placement {
            profile: profile.id,
            start: 0,
        };
        let is_created =
            apply_change(&machine, 0, GpuOperation::CreatePartition(placement)).is_none();
        assert_eq!(
            is_created,
            !mig.get_slice_mask(placement).overlaps(used),
            "{}",
            profile.name
        );
        created_names.extend(is_created.then_some(&profile.name));
        assert_eq!(
            apply_change(&machine, 0, GpuOperation::DestroyPartition(placement)),
            None
        );
    }
    assert_eq!(created_names, ["1g.24gb-me", "2g.48gb-me"]);
}

#[test]
fn failed_placements_query_skips_only_profiles_without_instances() {
    let machine = Machine::new("h100:2");
    machine.run_simulator("mig 1 on");
    machine.run_simulator("partition 1 3g.40gb 4");
    machine.run_simulator("fail nvmlDeviceGetGpuInstancePossiblePlacements_v2 1");
    assert_eq!(query_mig_state(&machine, 0).profiles.len(), 0);
    let mig = query_mig_state(&machine, 1);
    assert_eq!(
        Vec::from_iter(mig.list_placements()),
        [Placement {
            profile: 9,
            start: 4
        }]
    );
    assert_eq!(mig.instances.len(), 1);
}

#[test]
fn vgpu_mig_layout_is_read_only() {
    let machine = Machine::new("h100:2");
    ["mig 1 on", "partition 1 3g.40gb 0", "vgpu 0", "vgpu 1"]
        .iter()
        .for_each(|arguments| machine.run_simulator(arguments));
    assert_eq!(query_gpu(&machine, 0).gpu.mig, None);
    let existing = Placement {
        profile: 9,
        start: 0,
    };
    let mig = query_mig_state(&machine, 1);
    assert!(mig.is_read_only);
    assert_eq!(Vec::from_iter(mig.list_placements()), [existing]);
    for change in [
        GpuOperation::SetMigMode {
            mig: false,
            before_reset: false,
        },
        GpuOperation::CreatePartition(Placement {
            profile: 9,
            start: 4,
        }),
        GpuOperation::DestroyPartition(existing),
    ] {
        assert_contains(&apply_change(&machine, 1, change).unwrap(), "it is a vGPU");
    }
    assert_eq!(query_mig_state(&machine, 1), mig);
}

#[test]
fn worker_opens_only_its_own_gpu() {
    const OPEN_LATENCY: Duration = Duration::from_millis(300);
    let machine = Machine::new("t4:3");
    machine.run_simulator("persistence off");
    machine.run_simulator(&format!("latency open {}ms", OPEN_LATENCY.as_millis()));
    // A plain nvmlInit attaches them all, one after another.
    let started = Instant::now();
    run_command(&mut machine.build_command(&BINARY_DIRECTORY.join("gpu-probe")));
    assert!(started.elapsed() >= 3 * OPEN_LATENCY);

    machine.run_simulator("fault 1 hang");
    let mut command = machine.build_command(Path::new("timeout"));
    command.arg("30").arg(BINARY_DIRECTORY.join("kerf-driver"));
    let output = run_command(command.args([WORKER_SUBCOMMAND, &build_query_request(2, None)]));
    assert_contains(&output, r#""is_persistent":false"#);
}
