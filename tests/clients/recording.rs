//! Recording a machine's NVML results and driver files, and comparing the recording with the
//! simulator.

use std::{fs, path::PathBuf, process::Output};

use kerf_tests::{
    assertions::assert_contains,
    command::{TOOLS_DIRECTORY, build_command, get_repository_root},
    container::Host,
    machine::Machine,
};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

struct Recording {
    file: NamedTempFile,
    process: Output,
    json: Value,
}

fn get_state_directory(machine: &Machine) -> PathBuf {
    let command = machine.build_command("true".as_ref());
    command
        .get_envs()
        .find(|(name, _)| *name == "GPU_SIM_DIR")
        .unwrap()
        .1
        .unwrap()
        .into()
}

fn record_machine(machine: &Machine, options: &[&str]) -> Recording {
    let file = NamedTempFile::new().unwrap();
    let mut python = machine.build_command(&TOOLS_DIRECTORY.join("python/bin/python"));
    python
        .args(["-B", "tests/hardware/record.py"])
        .arg(file.path())
        .args(options);
    let process = python
        .arg("--proc")
        .arg(get_state_directory(machine).join("kernel/proc"))
        .output()
        .unwrap();
    let json = serde_json::from_slice(&fs::read(file.path()).unwrap())
        .unwrap_or_else(|_| panic!("{process:?}"));
    Recording {
        file,
        process,
        json,
    }
}

fn create_mig_machine() -> Machine {
    let machine = Machine::new("h100,t4");
    machine.run_simulator("mig 0 on");
    machine.run_simulator("partition 0 3g.40gb 4");
    machine
}

struct Comparison {
    exit_code: Option<i32>,
    /// Standard output, followed by standard error.
    report: String,
}

fn compare_with_simulator(recording: &Recording) -> Comparison {
    fs::write(recording.file.path(), recording.json.to_string()).unwrap();
    let mut compare = build_command(get_repository_root().join("tests/hardware/compare"));
    let output = compare.arg(recording.file.path()).output().unwrap();
    Comparison {
        exit_code: output.status.code(),
        report: String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    }
}

#[test]
fn recording_has_results_durations_and_files_and_changes_no_setting() {
    let machine = create_mig_machine();
    machine.run_simulator("latency nvmlDeviceGetBrand 30ms");
    let state_path = get_state_directory(&machine).join("machine.json");
    let state_before = fs::read_to_string(&state_path).unwrap();
    let Recording { process, json, .. } = record_machine(&machine, &[]);
    assert!(process.status.success(), "{process:?}");
    assert_eq!(fs::read_to_string(&state_path).unwrap(), state_before);

    let calls = &json["calls"];
    assert_eq!(
        calls["gpu1 nvmlDeviceGetName(96)"]["outputs"],
        json!(["Tesla T4"])
    );
    assert_eq!(calls["gpu1 nvmlDeviceGetMigMode()"]["code"], 3);
    assert_eq!(
        calls["gpu0 profile9 gi0 nvmlGpuInstanceGetInfo()"]["outputs"][0]["start"],
        4
    );
    assert_eq!(
        calls["gpu0 mig0 nvmlDeviceGetMemoryInfo_v2()"]["outputs"][0]["total"],
        40448_u64 << 20
    );
    assert_eq!(
        calls["by-address gpu1 nvmlDeviceGetHandleByPciBusId_v2()"]["code"],
        0
    );
    assert!(
        calls["gpu0 nvmlDeviceGetBrand()"]["microseconds"]
            .as_u64()
            .unwrap()
            >= 30_000
    );
    assert_eq!(
        json["files"]["lib64/libcuda.so.1"]["link"],
        "libcuda.so.580.105.08"
    );
    assert_eq!(
        json["files"]["lib64/libcuda.so.580.105.08"]["soname"],
        json!(["libcuda.so.1"])
    );
    assert_contains(&json["proc"]["devices"].to_string(), "195 nvidiactl");
}

#[test]
fn recording_redacts_gpu_and_host_identifiers() {
    let machine = create_mig_machine();
    let proc = get_state_directory(&machine).join("kernel/proc/driver/nvidia");
    let information_path = proc.join("gpus/0000:1a:00.0/information");
    let information = fs::read_to_string(&information_path).unwrap();
    fs::write(
        information_path,
        information + "Serial Number: 1650123456789\n",
    )
    .unwrap();
    fs::write(
        proc.join("version"),
        "NVRM version: 580.105.08 (root@private-host)\n",
    )
    .unwrap();
    fs::write(proc.join("unknown"), "unknown contents\n").unwrap();

    let text = record_machine(&machine, &[])
        .json
        .to_string()
        .to_lowercase();
    let uuids = [0, 1].map(|index| machine.read_gpu_uuid(index)["GPU-".len()..].to_owned());
    for identifier in [
        &uuids[0],
        &uuids[1],
        "1a:00.0",
        "1650123456789",
        "private-host",
        "unknown contents",
    ] {
        assert!(
            !text.contains(identifier),
            "the recording has {identifier:?}"
        );
    }
    for placeholder in [
        "mig-<uuid>",
        "gpus/0000:01:00.0/information",
        "serial number: <redacted>",
    ] {
        assert_contains(&text, placeholder);
    }
}

#[test]
fn recording_reports_a_hung_call_and_keeps_earlier_results() {
    let machine = Machine::new("t4");
    machine.run_simulator("latency nvmlDeviceValidateInforom 1h");
    let Recording { process, json, .. } = record_machine(&machine, &["--timeout", "5"]);
    assert_eq!(process.status.code(), Some(1));
    assert_contains(
        &String::from_utf8_lossy(&process.stderr),
        "gpu0 nvmlDeviceValidateInforom() did not return",
    );
    assert_eq!(
        json["calls"]["gpu0 nvmlDeviceGetName(96)"]["outputs"],
        json!(["Tesla T4"])
    );
}

#[test]
fn comparison_lists_exactly_the_differing_results() {
    let mut recording = record_machine(&create_mig_machine(), &[]);
    assert_contains(
        &compare_with_simulator(&recording).report,
        "calls: no differences",
    );

    let calls = &mut recording.json["calls"];
    calls["gpu0 nvmlDeviceGetMemoryInfo_v2()"]["outputs"][0]["reserved"] = json!(7);
    calls["gpu1 nvmlDeviceGetMigMode()"]["code"] = json!(2);
    calls["gpu1 nvmlDeviceGetTemperature(0)"]["outputs"] = json!([99]);
    calls["default nvmlInit_v2()"]["microseconds"] = json!(9_000_000);
    recording.json["files"]["lib64/libnvoptix.so.1"] = json!({"size": 1});
    let Comparison { exit_code, report } = compare_with_simulator(&recording);
    assert_eq!(exit_code, Some(1), "{report}");
    for expected in [
        "calls: 2 differences",
        "nvmlDeviceGetMemoryInfo_v2: reserved: real 7, simulated 503316480 [gpu0]",
        "nvmlDeviceGetMigMode: real INVALID_ARGUMENT, simulated NOT_SUPPORTED [gpu1]",
        "default nvmlInit_v2(): real 9000.0 ms",
        "lib64/libnvoptix.so.1: only real",
        "proc: no differences",
    ] {
        assert_contains(&report, expected);
    }

    recording.json["calls"]["gpu1 nvmlDeviceGetName(96)"]["outputs"] = json!(["Tesla K80"]);
    let Comparison { exit_code, report } = compare_with_simulator(&recording);
    assert_eq!(exit_code, Some(2), "{report}");
    assert_contains(&report, "no simulated model is named 'Tesla K80'");
}
