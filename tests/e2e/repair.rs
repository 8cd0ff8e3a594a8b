//! GPU repair, from a fault to the return to service.

use std::{env, thread::sleep, time::Duration};

use kerf_tests::{
    assertions::assert_contains,
    cluster::{Cluster, build_pid_query},
    objects::{
        build_claim, build_claim_template, build_deployment, build_gpu_request, build_mig_request,
        build_policy, build_share_request, select_gpu,
    },
    wait::wait_until,
};
use serde_json::json;

fn check_drain_of_shared_claim(gates: &str) {
    let cluster = Cluster::start(&format!("--gpus h100:2 --gates {gates}"));
    let budget = json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "pair"},
        "spec": {"maxUnavailable": 0, "selector": {"matchLabels": {"app": "pair"}}},
    });
    cluster.create_objects(&[
        build_claim("pair", &[build_gpu_request()]),
        build_deployment("pair", 2, "resourceClaimName"),
        budget,
    ]);
    let pods_before = cluster.wait_for_pods_on_devices(&["gpu-0", "gpu-0"]);
    // A host process that keeps the GPU open, which blocks the reset.
    let monitor_pid = cluster.run_shell("LD_LIBRARY_PATH=$(echo /run/nvidia/driver/usr/lib/*) nvidia-smi --loop 1 &>/dev/null </dev/null & echo $!");
    cluster.run_subcommand("fault 0 xid:119");
    pods_before
        .keys()
        .for_each(|pod| cluster.wait_for_pod_event(pod, "disruption budget"));
    assert_eq!(cluster.list_pod_devices(), pods_before);

    cluster.run_shell("kubectl delete poddisruptionbudget pair");
    cluster.wait_for_pods_on_devices(&["gpu-1", "gpu-1"]);
    cluster.wait_for_event(&format!(
        r#"in use by process {monitor_pid} ("nvidia-smi")"#
    ));
    cluster.run_shell(&format!("kill {monitor_pid}"));
    cluster.wait_for_published_gpus(&[0, 1]);
    assert_contains(
        &cluster.start_workload("next", select_gpu(0, build_gpu_request())),
        "whole GPU",
    );
    let repaired = cluster.read_simulated_gpus().remove(0);
    assert_eq!(
        (
            repaired.resets,
            repaired.resets_under_processes,
            repaired.is_persistent
        ),
        (1, 0, true)
    );
    assert_eq!(
        cluster.run_shell("kubectl get resourceclaims -l kerf.dev/closed -o name"),
        ""
    );
}

#[test]
fn drain_respects_disruption_budget_and_reset_waits_for_processes_with_all_feature_gates() {
    check_drain_of_shared_claim("all");
}

#[test]
fn drain_respects_disruption_budget_and_reset_waits_for_processes_without_feature_gates() {
    check_drain_of_shared_claim("none");
}

#[test]
fn lost_gpu_evicts_pods_and_returns_after_requested_reboot() {
    let cluster = Cluster::start("--gpus h100:2");
    cluster.start_workload("partition", select_gpu(0, build_mig_request("1g.10gb")));
    cluster.run_subcommand("fault 0 lost");
    cluster.wait_for_repair_step(0, "AwaitingReboot", "fallen off the bus");
    cluster.wait_for_reboot_condition("True");
    let files = cluster.list_claim_files();
    let extensions = Vec::from_iter(files.lines().filter_map(|file| file.rsplit('.').next()));
    assert_eq!(
        extensions,
        ["made", "json"],
        "expected only the instance marker and the checkpoint"
    );
    assert_contains(
        &cluster.start_workload("other", build_gpu_request()),
        "whole GPU",
    );
    cluster.run_shell("kubectl delete pod other");

    cluster.run_subcommand("restart node");
    cluster.wait_for_repair_step(0, "Returned", "passed its check");
    cluster.wait_for_reboot_condition("False");
    wait_until(|| cluster.list_claim_files(), String::is_empty);
    assert_contains(
        &cluster.start_workload("again", select_gpu(0, build_mig_request("7g.80gb"))),
        "7g.80gb",
    );
}

#[test]
fn manual_repair_succeeds_and_repeated_faults_retire_gpu() {
    let cluster = Cluster::start("--gpus h100:2,a100-40gb:1 --set driver.migPollInterval=1s");
    cluster.create_objects(&[build_policy(
        "p",
        json!({"health": {"maxRepairs": 2, "backoffSeconds": 3}}),
    )]);
    cluster.create_objects(&[
        build_claim_template("three", select_gpu(0, build_share_request("4Gi", 0))),
        build_deployment("three", 3, "resourceClaimTemplateName"),
    ]);
    let pods_before = cluster.wait_for_pods_on_devices(&["gpu-0"; 3]);
    cluster.request_gpu_operation(0, json!({"repair": 1}));
    pods_before
        .keys()
        .for_each(|pod| cluster.wait_for_pod_event(pod, "when the pods that use it have finished"));
    assert_eq!(cluster.list_pod_devices(), pods_before);
    cluster.request_gpu_operation(0, json!({"drill": 1}));
    cluster.wait_for_repair_step(0, "Returned", "passed its check");
    assert!(
        cluster
            .wait_for_pods_on_devices(&["gpu-0"; 3])
            .keys()
            .all(|pod| !pods_before.contains_key(pod))
    );

    // The driver crashes during the reset. The unmanaged MIG layout and persistence mode are still restored.
    cluster.run_shell("gpu-sim mig 2 on; gpu-sim partition 2 3g.20gb 4; gpu-sim latency reset 5s");
    cluster.wait_for_output(
        "kubectl get gpunode node-0 -o 'jsonpath={.status.gpus.2.mig.instances}'",
        "MIG-",
    );
    cluster.run_subcommand("fault 2 xid:95");
    wait_until(
        || cluster.read_simulated_gpus()[2].is_persistent,
        |is_persistent| !is_persistent,
    );
    cluster.run_shell("gpu-sim latency reset 0s");
    cluster.crash_driver();
    cluster.wait_for_repair_step(2, "Returned", "passed its check");
    let repaired = cluster.read_simulated_gpus().remove(2);
    assert_eq!(
        (
            repaired.is_persistent,
            repaired.instances[0].start,
            repaired.resets
        ),
        (true, 4, 1)
    );

    for resets in 1..=2 {
        cluster.run_subcommand("fault 1 xid:119");
        wait_until(
            || cluster.read_simulated_gpus()[1].resets,
            |actual| *actual == resets,
        );
        cluster.wait_for_health_states(&["Healthy"; 3]);
    }
    cluster.run_subcommand("fault 1 xid:119");
    cluster.wait_for_repair_step(1, "Retired", "2 repairs in a day");
    cluster.request_gpu_operation(1, json!({"repair": 1}));
    cluster.wait_for_health_states(&["Healthy"; 3]);
}

/// Each `gpu-sim fault` argument, whether the fault stops the GPU's workloads, and the fault code after
/// whose detection the test clears the fault.
const FAULT_KINDS: [(&str, bool, Option<&str>); 13] = [
    ("xid:119", true, None),
    ("xid:48", true, None),
    ("xid:95", true, None),
    ("action:1", true, None),
    ("lost", true, Some("off-bus")),
    ("hang", true, Some("hung")),
    ("xid:13", false, None),
    ("xid:63", false, None),
    ("ecc", false, None),
    ("remap", false, None),
    ("drain", false, Some("drained")),
    ("unbind", false, Some("unbound")),
    ("inforom", false, Some("inforom")),
];

#[test]
fn random_faults_and_kills_recover_all_gpus_and_keep_unaffected_pods() {
    let cluster = Cluster::start(
        "--gpus h100:8 --set driver.nvmlDeadline=4s --set controller.strandedTimeout=5s",
    );
    cluster.create_objects(&[build_policy(
        "p",
        json!({"health": {"maxRepairs": 100, "backoffSeconds": 0}}),
    )]);
    cluster.create_objects(&[
        build_claim_template("load", build_gpu_request()),
        build_deployment("load", 5, "resourceClaimTemplateName"),
    ]);
    let mut rng = fastrand::Rng::with_seed(5);
    let mut kill_count = 0;
    let fault_count: usize = env::var("KERF_FAULTS").map_or(12, |count| count.parse().unwrap());
    for round in 0..fault_count.div_ceil(3) {
        // The kubelet would wait 90 s to retry a pod whose prepare failed while the driver was down.
        cluster.run_shell("kubectl get events --field-selector reason=FailedPrepareDynamicResources -o 'jsonpath={..involvedObject.name}' | xargs -r kubectl delete pod --ignore-not-found");
        let mut unaffected_pods =
            wait_until(|| cluster.list_pod_devices(), |actual| actual.len() == 5);
        let injected_faults = Vec::from_iter(
            rng.choose_multiple(0..8, 3)
                .into_iter()
                .map(|gpu| (gpu, rng.choice(FAULT_KINDS).unwrap())),
        );
        println!("round {round}: {injected_faults:?}");
        for (gpu, (kind, is_fatal, _)) in &injected_faults {
            cluster.run_subcommand(&format!("fault {gpu} {kind}"));
            unaffected_pods.retain(|_, device| !is_fatal || *device != format!("gpu-{gpu}"));
        }
        for program in rng.choose_multiple(["driver", "controller", "nonexistent"], 2) {
            sleep(Duration::from_millis(rng.u64(0..1500)));
            kill_count += usize::from(
                cluster
                    .try_run_shell(&format!("kill -KILL $({})", build_pid_query(program)), "")
                    .is_ok(),
            );
        }
        for (gpu, symptom) in injected_faults
            .into_iter()
            .filter_map(|(gpu, (.., symptom))| Some((gpu, symptom?)))
        {
            let list_faults = format!(
                "kubectl get gpunode node-0 -o 'jsonpath={{.status.health.{gpu}.faults[*].symptom}}'"
            );
            cluster.wait_for_output(&list_faults, symptom);
            cluster.run_subcommand(&format!("fault {gpu} clear"));
        }
        let poll_recovery = || {
            let node = cluster.get_gpu_node();
            let hardware = cluster.read_simulated_gpus();
            let running = cluster.list_pod_devices();
            assert!(
                unaffected_pods.keys().all(|pod| running.contains_key(pod)),
                "{unaffected_pods:?} are not all in {running:?}"
            );
            // Simulate the completion of the pods that a repair waits for.
            for (pod, device) in running {
                let repair = &node["spec"]["care"][&device[4..]]["repair"];
                if repair["message"]
                    .as_str()
                    .is_some_and(|message| message.ends_with("have finished"))
                {
                    unaffected_pods.remove(&pod);
                    cluster.run_shell(&format!(
                        "kubectl delete pod {pod} --ignore-not-found --wait=false"
                    ));
                }
            }
            assert!(hardware.iter().all(|gpu| gpu.resets_under_processes == 0));
            let is_healthy = |(index, gpu): (usize, &gpu_sim::Gpu)| {
                let damage = gpu.damage;
                let step = &node["spec"]["care"][index.to_string()]["repair"]["step"];
                let is_undamaged = damage.uncorrectable_errors == 0
                    && !damage.is_remap_pending
                    && damage.recovery_action == 0;
                is_undamaged
                    && gpu.is_persistent
                    && !damage.awaits_reset
                    && (step.is_null() || step == "Returned")
            };
            (
                hardware.iter().enumerate().all(is_healthy)
                    && cluster.list_published_gpus().len() == 8,
                node["spec"]["care"].clone(),
            )
        };
        wait_until(poll_recovery, |(has_recovered, _)| *has_recovered);
    }
    assert!(kill_count > 0);
    println!(
        "{kill_count} kills, {} resets",
        cluster
            .read_simulated_gpus()
            .iter()
            .map(|gpu| gpu.resets)
            .sum::<u32>()
    );
}
