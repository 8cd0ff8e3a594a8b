//! Restarts, reboots, outages and upgrades.

use std::thread;

use kerf_tests::{
    assertions::assert_contains,
    cluster::{Cluster, PLUGIN_DIR, PreallocatedClaim, build_pid_query},
    objects::{
        build_gpu_request, build_mig_request, build_policy, build_share_request, build_workload,
        select_gpu,
    },
    wait::wait_until,
};
use serde_json::json;

const COUNT_SOCKETS: &str =
    "find /var/lib/kubelet/plugins /var/lib/kubelet/plugins_registry -name '*.sock' | wc -l";
const GET_RESTART_COUNT: &str = "kubectl -n kerf-system get pods -l app.kubernetes.io/component=driver -o 'jsonpath={..restartCount}'";

#[test]
fn pods_keep_gpus_when_reboot_changes_device_minors() {
    let cluster = Cluster::start("--gpus h100:3");
    let output = [
        cluster.start_workload("whole", select_gpu(1, build_gpu_request())),
        cluster.start_workload("share", select_gpu(2, build_share_request("3000Mi", 30))),
    ];
    let list_device_nodes = || cluster.wait_for_output("kubectl exec whole -- ls /dev", "nvidia");
    let nodes_before = list_device_nodes();
    let boot_id = cluster.run_shell("cat /proc/sys/kernel/random/boot_id");
    cluster.run_subcommand("restart node");
    assert_ne!(
        cluster.run_shell("cat /proc/sys/kernel/random/boot_id"),
        boot_id
    );
    assert_eq!(
        [cluster.probe_pod("whole"), cluster.probe_pod("share")],
        output
    );
    assert_ne!(list_device_nodes(), nodes_before);
}

#[test]
fn pods_can_be_deleted_after_reboot_without_nvidia_driver() {
    let cluster = Cluster::start("--gpus h100:1");
    cluster.start_workload("job", build_share_request("1Gi", 0));
    cluster.run_subcommand("nvidia none");
    cluster.run_subcommand("restart node");
    cluster.run_shell("kubectl delete pod job --timeout=150s");
    wait_until(|| cluster.list_claim_files(), String::is_empty);
}

pub fn unprepare_succeeds_without_api_server_after_driver_restart(cluster: &Cluster) {
    let claim = cluster.create_preallocated_claim("job", "gpu-0", Some("1Gi"));
    cluster.call_driver("prepare", &claim).unwrap();
    cluster.run_subcommand("stop kube-apiserver");
    cluster.crash_driver();
    assert_contains(
        &cluster.call_driver("prepare", &claim).unwrap_err(),
        "cannot fetch the claim",
    );
    cluster.call_driver("unprepare", &claim).unwrap();
    cluster
        .call_driver("unprepare", &PreallocatedClaim("never=prepared".into()))
        .unwrap();
    assert_eq!(cluster.list_claim_files(), "");
}

pub fn restarted_kubelet_registers_running_driver(cluster: &Cluster) {
    let driver_pid = cluster.run_shell(&build_pid_query("driver"));
    let output = cluster.start_workload("before", build_gpu_request());
    cluster.run_subcommand("restart kubelet");
    cluster.start_workload("after", build_gpu_request());
    assert_eq!(cluster.probe_pod("before"), output);
    cluster.run_shell("kubectl delete pod before after");
    assert_eq!(
        (
            cluster.list_claim_files(),
            cluster.run_shell(&build_pid_query("driver"))
        ),
        (String::new(), driver_pid)
    );
}

#[test]
fn slow_nvml_blocks_neither_probes_nor_prepare() {
    let cluster = Cluster::start("--gpus h100:8");
    let claim = cluster.create_preallocated_claim("job", "gpu-7", None);
    cluster.run_shell("gpu-sim latency '*' 200ms");
    cluster.crash_driver();
    cluster.call_driver("prepare", &claim).unwrap();
    cluster.run_shell("gpu-sim latency '*' 1h");
    cluster
        .call_driver(
            "prepare",
            &cluster.create_preallocated_claim("next", "gpu-6", None),
        )
        .unwrap();
    cluster.wait_for_output(GET_RESTART_COUNT, "1");
    assert_eq!(
        cluster.run_shell(COUNT_SOCKETS),
        "3",
        "two sockets and a link"
    );
}

#[test]
fn pod_bound_during_driver_outage_starts_afterwards() {
    let cluster = Cluster::start("--gpus h100:1");
    let set_node_selector = |selector: &str| {
        cluster.run_shell(&format!(
            r#"helm upgrade kerf deploy/helm/kerf -n kerf-system --set-json 'driver.nodeSelector={selector}'"#
        ))
    };
    cluster.run_shell("kubectl -n kerf-system logs -f daemonset/kerf-driver &>/run/driver.log &");
    cluster.wait_for_output("cat /run/driver.log", "registered");
    set_node_selector(r#"{"gpu":true}"#);
    cluster.wait_for_output("jq -r .message /run/driver.log", "stopped");
    assert_eq!(cluster.run_shell(COUNT_SOCKETS), "0");

    cluster.create_objects(&build_workload("stranded", build_gpu_request()));
    cluster.wait_for_event("gpu.kerf.dev is not registered");
    assert_contains(
        &cluster.run_shell("kubectl kerf top 2>&1"),
        "not every node has answered",
    );
    set_node_selector("{}");
    cluster.probe_pod("stranded");
}

#[test]
fn liveness_probe_restarts_driver_with_deleted_socket() {
    let cluster = Cluster::start("--gpus h100:1");
    let pid = cluster.run_shell(&build_pid_query("driver"));
    cluster.run_shell("kubectl -n kerf-system rollout status daemonset kerf-driver");
    cluster.run_shell(&format!("rm {PLUGIN_DIR}/dra-*.sock"));
    cluster.wait_for_driver_replacement(&pid);
    cluster.start_workload("job", build_gpu_request());
}

#[test]
fn upgrade_with_invalid_path_stalls_and_preserves_cdi_specs() {
    let cluster = Cluster::start("--gpus h100:1");
    cluster.start_workload("job", build_share_request("1Gi", 0));
    let driver_pid = cluster.run_shell(&build_pid_query("driver"));
    let specs = cluster.run_shell("cat /run/cdi/*");
    for value in [
        "limiter.hamiLibrary=/nowhere/libvgpu.so",
        "nvidiaDriverRoot=/nowhere",
    ] {
        cluster.run_shell(&format!(
            "helm upgrade kerf deploy/helm/kerf -n kerf-system --set {value}"
        ));
        let list_pod_ips = "kubectl -n kerf-system get pods -l app.kubernetes.io/component=driver -o 'jsonpath={.items[*].status.podIP}'";
        let send_request = r#"printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3; cat <&3"#;
        cluster.wait_for_output(
            &format!(
                "for ip in $({list_pod_ips}); do exec 3<>/dev/tcp/$ip/8080; {send_request}; done"
            ),
            "/nowhere",
        );
        cluster.run_shell("helm rollback kerf -n kerf-system");
        wait_until(
            || cluster.run_shell(&build_pid_query("driver")),
            |running| *running == driver_pid,
        );
        assert_eq!(cluster.run_shell("cat /run/cdi/*"), specs);
    }
}

#[test]
fn overlapping_drivers_observe_each_others_gpu_changes() {
    let cluster = Cluster::start("--gpus h100:2");
    let overlap_patch =
        r#"{"spec": {"minReadySeconds": 3600, "template": {"metadata": {"labels": {"new": ""}}}}}"#;
    cluster.run_shell(&format!(
        "kubectl -n kerf-system patch daemonset kerf-driver -p '{overlap_patch}'"
    ));
    cluster.wait_for_output("kubectl -n kerf-system logs -l new", "usable GPUs: 2");
    cluster.create_objects(&[build_policy(
        "p",
        json!({"selector": {"indices": [0]}, "modes": ["MIG"]}),
    )]);
    cluster.wait_for_output(
        "jq .gpus[0].mig_enabled /var/lib/gpu-sim/machine.json",
        "true",
    );

    let whole_gpu_claim = cluster.create_preallocated_claim("late", "gpu-0", None);
    assert_contains(
        &cluster
            .call_driver("prepare", &whole_gpu_claim)
            .unwrap_err(),
        "gpu-0 is in MIG mode",
    );
    assert_contains(
        &cluster.start_workload("job", build_mig_request("1g.10gb")),
        "partition: 1g.10gb",
    );
    assert_eq!(
        cluster
            .run_shell(&build_pid_query("driver"))
            .split(' ')
            .count(),
        2
    );
}

#[test]
fn upgrades_and_rollback_under_load_fail_no_pod() {
    let cluster = Cluster::start("--gpus h100:2");
    let output = cluster.start_workload("steady", build_share_request("1Gi", 0));
    // The first pod on a node can start before the kubelet's caches have synced, which emits warnings.
    cluster.run_shell("kubectl delete events --all");
    thread::scope(|scope| {
        let upgrades = scope.spawn(|| {
            let upgrade = "upgrade kerf deploy/helm/kerf --set driver.podAnnotations.release";
            for step in [
                &format!("{upgrade}=2"),
                &format!("{upgrade}=3"),
                "rollback kerf",
            ] {
                let pid = cluster.run_shell(&build_pid_query("driver"));
                cluster.run_shell(&format!("helm -n kerf-system {step}"));
                cluster.wait_for_driver_replacement(&pid);
                cluster.run_shell("kubectl -n kerf-system rollout status daemonset kerf-driver");
            }
        });
        for round in (0..).take_while(|_| !upgrades.is_finished()) {
            let names = [0, 1, 2, 3].map(|index| format!("job-{round}-{index}"));
            cluster.create_objects(
                &names
                    .each_ref()
                    .map(|name| build_workload(name, build_share_request("1Gi", 0)))
                    .concat(),
            );
            cluster.run_shell(&format!(
                "kubectl wait --for=condition=Ready --timeout=150s pod {0}; kubectl delete pod {0}",
                names.join(" ")
            ));
        }
    });
    let list_warnings =
        "kubectl get events --field-selector type=Warning,involvedObject.kind=Pod --no-headers";
    assert_eq!(cluster.run_shell(list_warnings), "");
    assert_eq!(
        (
            cluster.probe_pod("steady"),
            cluster.run_shell("ls /run/cdi | wc -l")
        ),
        (output, "1".into())
    );
}
