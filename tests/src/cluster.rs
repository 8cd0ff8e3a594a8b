//! Controls a local cluster through `demo/cluster`.

use std::{
    process::Command,
    sync::{Condvar, Mutex},
    thread,
};

use serde_json::{Value, json};

use crate::{
    command::{BINARY_DIRECTORY, build_command, get_repository_root, run_command, try_run_command},
    objects::{self, DRIVER},
    wait::wait_until,
};

pub const PLUGIN_DIR: &str = "/var/lib/kubelet/plugins/gpu.kerf.dev";

/// Builds a script that prints the PIDs of `program`, which is `driver` or `controller`, without NVML workers.
pub fn build_pid_query(program: &str) -> String {
    format!("{{ grep -lsx kerf-{program} /proc/[0-9]*/comm || :; }} | cut -d/ -f3 | xargs | grep .")
}

/// One flag for each cluster that may run concurrently. Two cores support three clusters.
static SLOTS_IN_USE: Mutex<[bool; 3]> = Mutex::new([false; 3]);
static SLOT_FREED: Condvar = Condvar::new();

/// A local cluster, which is destroyed on drop.
pub struct Cluster {
    slot_index: usize,
}

/// A claim whose allocation a test wrote, as `NAME=UID`.
#[derive(Clone)]
pub struct PreallocatedClaim(pub String);

impl PreallocatedClaim {
    pub fn uid(&self) -> &str {
        self.0.split_once('=').unwrap().1
    }
}

impl Cluster {
    /// Waits for a free concurrency slot, without starting the cluster.
    pub fn reserve_slot() -> Self {
        let mut in_use = SLOT_FREED
            .wait_while(SLOTS_IN_USE.lock().unwrap(), |in_use| {
                !in_use.contains(&false)
            })
            .unwrap();
        let slot_index = in_use.iter().position(|in_use| !in_use).unwrap();
        in_use[slot_index] = true;
        Self { slot_index }
    }

    pub fn name(&self) -> String {
        format!("test-{}", self.slot_index)
    }

    /// Builds a command that runs the script `name` in demo/ against this cluster.
    pub fn build_script_command(&self, name: &str) -> Command {
        let mut command = build_command(get_repository_root().join("demo").join(name));
        // When the cores are saturated, additional Go threads only spin.
        command
            .env("KERF_CLUSTER", self.name())
            .env("GOMAXPROCS", "1");
        command
    }

    #[track_caller]
    pub fn start(options: &str) -> Self {
        let cluster = Self::reserve_slot();
        cluster.run_subcommand(&format!("up {options}"));
        cluster
    }

    #[track_caller]
    pub fn run_subcommand(&self, arguments: &str) {
        run_command(
            self.build_script_command("cluster")
                .args(arguments.split_whitespace()),
        );
    }

    pub fn try_run_shell(&self, script: &str, stdin: &str) -> Result<String, String> {
        try_run_command(
            self.build_script_command("cluster")
                .args(["exec", "bash", "-euo", "pipefail", "-c", script]),
            stdin,
        )
    }

    /// Runs `script` on the node and returns its stdout. Panics if it fails.
    #[track_caller]
    pub fn run_shell(&self, script: &str) -> String {
        self.run_with_stdin(script, "")
    }

    #[track_caller]
    fn run_with_stdin(&self, script: &str, stdin: &str) -> String {
        match self.try_run_shell(script, stdin) {
            Ok(output) => output,
            Err(error) => panic!("`{script}` failed: {error}"),
        }
    }

    /// Waits until `script` succeeds and its stdout contains `expected`. Returns the stdout.
    #[track_caller]
    pub fn wait_for_output(&self, script: &str, expected: &str) -> String {
        wait_until(
            || self.try_run_shell(script, ""),
            |output| {
                output
                    .as_ref()
                    .is_ok_and(|output| output.contains(expected))
            },
        )
        .unwrap()
    }

    #[track_caller]
    pub fn get_json(&self, resource: &str) -> Value {
        serde_json::from_str(&self.run_shell(&format!("kubectl get {resource} -o json"))).unwrap()
    }

    #[track_caller]
    pub fn create_objects(&self, objects: &[Value]) {
        self.run_with_stdin(
            "kubectl create -f -",
            &json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
        );
    }

    /// Returns `object` as the API server would store it, or the rejection. Both include any warnings.
    pub fn dry_run(&self, object: &Value) -> Result<String, String> {
        self.try_run_shell(
            "kubectl create --dry-run=server -o yaml -f - 2>&1",
            &object.to_string(),
        )
    }

    /// Creates a claim for `request` and its pod, and returns gpu-probe's output in that pod.
    #[track_caller]
    pub fn start_workload(&self, name: &str, request: Value) -> String {
        self.create_objects(&objects::build_workload(name, request));
        self.probe_pod(name)
    }

    /// Waits until `pod`, a name or `POD -c CONTAINER`, runs, and returns gpu-probe's output in it.
    #[track_caller]
    pub fn probe_pod(&self, pod: &str) -> String {
        self.wait_for_output(&format!("kubectl exec {pod} -- gpu-probe"), "GPU 0")
    }

    /// Returns the attributes of each published, untainted whole GPU.
    pub fn list_published_gpus(&self) -> Vec<Value> {
        let slices = self.get_json("resourceslices");
        let devices = slices["items"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|slice| slice["spec"]["devices"].as_array());
        let devices = devices
            .flatten()
            .filter(|device| device["taints"].is_null());
        let flatten_attributes = |device: &Value| {
            let attributes = device["attributes"].as_object().unwrap().iter();
            let values = attributes.map(|(name, typed_value)| {
                (
                    name.clone(),
                    typed_value
                        .as_object()
                        .unwrap()
                        .values()
                        .next()
                        .unwrap()
                        .clone(),
                )
            });
            values
                .chain([(
                    "memory".into(),
                    device["capacity"]["memory"]["value"].clone(),
                )])
                .collect::<Value>()
        };
        devices
            .map(flatten_attributes)
            .filter(|device| device["type"] == "gpu")
            .collect()
    }

    #[track_caller]
    pub fn wait_for_published_gpus(&self, indices: &[u64]) {
        wait_until(
            || self.list_published_gpus(),
            |gpus| {
                gpus.iter()
                    .map(|gpu| gpu["index"].as_u64().unwrap())
                    .eq(indices.iter().copied())
            },
        );
    }

    /// Waits until the sorted names of the published, untainted devices satisfy `predicate`.
    #[track_caller]
    pub fn wait_for_devices(&self, predicate: impl Fn(&[&str]) -> bool) {
        let list_names = "kubectl get resourceslices -o json | jq -r '[.items[].spec.devices[]? | select(.taints | not).name | select(startswith(\"gpu\"))] | sort[]'";
        wait_until(
            || self.run_shell(list_names),
            |names| predicate(&Vec::from_iter(names.lines())),
        );
    }

    /// Waits until the simulator has `count` GPU instances in total.
    #[track_caller]
    pub fn wait_for_gpu_instances(&self, count: usize) {
        let script = "jq '[.gpus[].instances[]?] | length' /var/lib/gpu-sim/machine.json";
        wait_until(
            || self.run_shell(script),
            |actual| *actual == count.to_string(),
        );
    }

    pub fn get_gpu_uuid(&self, index: u64) -> String {
        self.list_published_gpus()
            .iter()
            .find(|gpu| gpu["index"] == index)
            .unwrap()["uuid"]
            .as_str()
            .unwrap()
            .into()
    }

    /// Waits for an event whose message contains `expected`, and returns the messages of all events.
    #[track_caller]
    pub fn wait_for_event(&self, expected: &str) -> String {
        self.wait_for_output("kubectl get events -o custom-columns=:message", expected)
    }

    /// Kills the driver, and waits until the kubelet has restarted its container.
    #[track_caller]
    pub fn crash_driver(&self) {
        let pid = self.run_shell(&build_pid_query("driver"));
        self.run_shell(&format!("kill -KILL {pid}"));
        self.wait_for_driver_replacement(&pid);
    }

    #[track_caller]
    pub fn wait_for_driver_replacement(&self, pid: &str) {
        wait_until(
            || self.try_run_shell(&build_pid_query("driver"), "").ok(),
            |current_pids| {
                current_pids
                    .as_ref()
                    .is_some_and(|current_pids| current_pids != pid && !current_pids.contains(' '))
            },
        );
        self.wait_for_output(
            &format!(
                "{} prepare",
                BINARY_DIRECTORY.join("kubelet-call").display()
            ),
            "[]",
        );
    }

    /// Lists the claim checkpoints, the CDI specs and the limiter's files.
    pub fn list_claim_files(&self) -> String {
        self.run_shell(&format!(
            "find {PLUGIN_DIR}/claims /run/cdi /run/kerf/{DRIVER}/claims -mindepth 1 | sort"
        ))
    }

    /// Creates a claim and allocates `device` to it, bypassing the scheduler and its checks.
    #[track_caller]
    pub fn create_preallocated_claim(
        &self,
        name: &str,
        device: &str,
        memory: Option<&str>,
    ) -> PreallocatedClaim {
        self.create_objects(&[objects::build_claim(name, &[objects::build_gpu_request()])]);
        self.set_claim_status(name, objects::build_allocation_status(device, memory))
    }

    #[track_caller]
    pub fn set_claim_status(&self, name: &str, status: Value) -> PreallocatedClaim {
        let mut claim = self.get_json(&format!("resourceclaim {name}"));
        claim["status"] = status;
        self.run_with_stdin(
            "kubectl replace --subresource=status -f -",
            &claim.to_string(),
        );
        PreallocatedClaim(format!(
            "{name}={}",
            claim["metadata"]["uid"].as_str().unwrap()
        ))
    }

    /// Makes the kubelet's `prepare` or `unprepare` call for each of `claims` concurrently.
    #[track_caller]
    pub fn call_driver_concurrently(
        &self,
        operation: &str,
        claims: &[&PreallocatedClaim],
    ) -> Vec<Result<Vec<String>, String>> {
        let claims: Vec<_> = claims.iter().map(|claim| &*claim.0).collect();
        let script = format!(
            "{} {operation} {}",
            BINARY_DIRECTORY.join("kubelet-call").display(),
            claims.join(" ")
        );
        serde_json::from_str(&self.run_shell(&script)).unwrap()
    }

    #[track_caller]
    pub fn call_driver(
        &self,
        operation: &str,
        claim: &PreallocatedClaim,
    ) -> Result<Vec<String>, String> {
        self.call_driver_concurrently(operation, &[claim]).remove(0)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            let diagnostics_script = "kubectl get pods,resourceclaims -A; kubectl get events -A | tail -n 25; tail -qn 25 /var/log/pods/kerf*/*/*";
            eprintln!(
                "{}",
                self.try_run_shell(diagnostics_script, "")
                    .unwrap_or_else(|error| error)
            );
        }
        let _ = try_run_command(self.build_script_command("cluster").arg("down"), "");
        SLOTS_IN_USE.lock().unwrap()[self.slot_index] = false;
        SLOT_FREED.notify_one();
    }
}
