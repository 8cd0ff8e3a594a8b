//! The NVML worker on a library that behaves as NVIDIA's mock does, where that differs from the
//! simulator.

use std::{
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};

use kerf_api::PciAddress;
use kerf_nvml::{WORKER_SUBCOMMAND, WorkerRequest};
use kerf_tests::{
    command::{BINARY_DIRECTORY, run_command},
    container::Host,
    machine::Machine,
};
use serde_json::{Value, json};
use tempfile::TempDir;

const ADDRESSES: [&str; 2] = ["0000:1a:00.0", "0000:1e:00.0"];

struct VariantMachine {
    machine: Machine,
    library_directory: TempDir,
}

impl VariantMachine {
    fn new() -> Self {
        let machine = Machine::new("l4:2");
        let library_directory = tempfile::tempdir().unwrap();
        let script = r#"cc -Wall -Werror -D_GNU_SOURCE -shared -fPIC tests/c/nvml_variant.c -o "$0/nvml.so" \
            -L "$LD_LIBRARY_PATH" -l:libnvidia-ml.so.1"#;
        run_command(
            machine
                .build_command("sh".as_ref())
                .args(["-c", script])
                .arg(library_directory.path()),
        );
        Self {
            machine,
            library_directory,
        }
    }

    /// `timeout` stops a worker that never prints the message that a test waits for.
    fn create_worker_command(
        &self,
        build_request: fn(PathBuf, Vec<PciAddress>) -> WorkerRequest,
    ) -> Command {
        let mut command = self.machine.build_command("timeout".as_ref());
        command
            .args(["--foreground", "30"])
            .arg(BINARY_DIRECTORY.join("kerf-driver"))
            .arg(WORKER_SUBCOMMAND);
        let addresses = ADDRESSES.map(|address| address.parse().unwrap()).into();
        let request = build_request(self.library_directory.path().join("nvml.so"), addresses);
        command.arg(json!(request).to_string());
        command
    }

    fn query_links(&self, address: &str) -> Value {
        let output = run_command(&mut self.create_worker_command(|library, addresses| {
            WorkerRequest::QueryGpus {
                library,
                addresses,
                operation: None,
            }
        }));
        let mut reports = output
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap());
        let report = reports
            .find(|report| report["QueryResult"]["address"] == address)
            .unwrap();
        report["QueryResult"]["result"]["Ok"]["links"].clone()
    }
}

#[test]
fn nvlink_with_empty_remote_address_is_ignored() {
    let variant = VariantMachine::new();
    assert_eq!(variant.query_links(ADDRESSES[0]), json!([]));
    variant.machine.run_simulator("link 0 1");
    assert_eq!(variant.query_links(ADDRESSES[0]), json!([ADDRESSES[1]]));
}

#[test]
fn xid_is_attributed_to_the_device_in_its_event() {
    let variant = VariantMachine::new();
    let mut command =
        variant.create_worker_command(|library, addresses| WorkerRequest::WatchHealth {
            library,
            addresses,
            interval: Some(Duration::from_millis(100)),
        });
    let mut worker = command.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(worker.stdout.take().unwrap()).lines();
    let mut reports = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    // A GPU is registered for events before its first poll.
    for address in ADDRESSES {
        reports
            .find(|report| report["PollResult"]["address"] == address)
            .unwrap();
    }
    variant.machine.run_simulator("fault 1 xid:48");
    let xid_report = reports.find(|report| report.get("Xid").is_some());
    // `timeout` forwards SIGTERM to the worker. `Child::kill` would stop only `timeout`.
    run_command(Command::new("sh").args(["-c", &format!("kill {} || :", worker.id())]));
    worker.wait().unwrap();
    assert_eq!(
        xid_report,
        Some(json!({"Xid": {"address": ADDRESSES[1], "xid": 48, "instance": null, "pid": null}}))
    );
}
