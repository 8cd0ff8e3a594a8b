//! Queries GPU health, both as Kerf reports it and from the simulator's state.

use std::collections::BTreeMap;

use gpu_sim::Machine;
use serde_json::{Value, json};

use crate::{cluster::Cluster, objects::NODE, wait::wait_until};

impl Cluster {
    pub fn get_gpu_node(&self) -> Value {
        self.get_json(&format!("gpunode {NODE}"))
    }

    pub fn read_simulated_gpus(&self) -> Vec<gpu_sim::Gpu> {
        serde_json::from_str::<Machine>(&self.run_shell("cat /var/lib/gpu-sim/machine.json"))
            .unwrap()
            .gpus
    }

    #[track_caller]
    pub fn wait_for_health_states(&self, states: &[&str]) {
        let get_states = || {
            let node = self.get_gpu_node();
            Vec::from_iter(
                (0..states.len())
                    .map(|gpu| node["status"]["health"][gpu.to_string()]["state"].clone()),
            )
        };
        wait_until(get_states, |actual| actual == states);
    }

    /// Waits until the repair of `gpu` is at `step`, with a message that contains `expected`.
    #[track_caller]
    pub fn wait_for_repair_step(&self, gpu: u32, step: &str, expected: &str) {
        let get_repair = || self.get_gpu_node()["spec"]["care"][gpu.to_string()]["repair"].take();
        wait_until(get_repair, |actual| {
            actual["step"] == step && actual["message"].as_str().unwrap().contains(expected)
        });
    }

    #[track_caller]
    pub fn request_gpu_operation(&self, gpu: u32, request: Value) {
        let patch = json!({"spec": {"requests": {gpu.to_string(): request}}});
        self.run_shell(&format!(
            "kubectl patch gpunode {NODE} --type=merge -p '{patch}'"
        ));
    }

    /// Maps each running pod that is not being deleted to its first device.
    pub fn list_pod_devices(&self) -> BTreeMap<String, String> {
        let objects = self.get_json("pods,resourceclaims");
        let (pods, claims): (Vec<_>, Vec<_>) = objects["items"]
            .as_array()
            .unwrap()
            .iter()
            .partition(|object| object["kind"] == "Pod");
        let find_device = |pod: &Value| {
            let is_this_pod = |consumer: &Value| consumer["uid"] == pod["metadata"]["uid"];
            let claim = claims.iter().find(|claim| {
                claim["status"]["reservedFor"]
                    .as_array()
                    .is_some_and(|consumers| consumers.iter().any(is_this_pod))
            })?;
            let device =
                claim["status"]["allocation"]["devices"]["results"][0]["device"].as_str()?;
            Some((pod["metadata"]["name"].as_str()?.into(), device.into()))
        };
        let is_running = |pod: &&Value| {
            pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null()
        };
        pods.into_iter()
            .filter(is_running)
            .filter_map(find_device)
            .collect()
    }

    #[track_caller]
    pub fn wait_for_pods_on_devices(&self, devices: &[&str]) -> BTreeMap<String, String> {
        wait_until(
            || self.list_pod_devices(),
            |actual| {
                let mut used_devices = Vec::from_iter(actual.values());
                used_devices.sort();
                used_devices == devices
            },
        )
    }

    #[track_caller]
    pub fn wait_for_pod_event(&self, pod: &str, expected: &str) {
        self.wait_for_output(&format!("kubectl get events --field-selector involvedObject.name={pod} -o custom-columns=:reason,:message"), expected);
    }

    #[track_caller]
    pub fn wait_for_reboot_condition(&self, status: &str) {
        self.wait_for_output(r#"kubectl get node node-0 -o 'jsonpath={.status.conditions[?(@.type=="GpuRebootRequired")].status}'"#, status);
    }
}
