//! The ResourceSlices that the driver publishes.

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    objects::{build_gpu_request, select_gpu},
    wait::wait_until,
};
use serde_json::json;

#[test]
fn gpu_models_are_published_with_nvidia_attribute_names() {
    let cluster = Cluster::start("--gpus t4,l4,a30,a100-40gb,a100-80gb,h100,h200,b200");
    let gpus = cluster.list_published_gpus();
    let architectures: Vec<_> = gpus.iter().map(|gpu| &gpu["architecture"]).collect();
    assert_eq!(
        architectures,
        [
            "Turing",
            "Ada Lovelace",
            "Ampere",
            "Ampere",
            "Ampere",
            "Hopper",
            "Hopper",
            "Blackwell"
        ]
    );
    let uuid = cluster.run_shell("jq -r '.gpus[5].uuid' /var/lib/gpu-sim/machine.json");
    let expected_h100 = json!({
        "type": "gpu", "index": 5, "uuid": uuid, "parentUUID": uuid, "profile": "", "placement": -1, "linkGroup": 5,
        "productName": "NVIDIA H100 80GB HBM3", "brand": "Nvidia", "architecture": "Hopper", "addressingMode": "HMM",
        "cudaComputeCapability": "9.0.0", "driverVersion": "580.105.8", "cudaDriverVersion": "13.0.0",
        "resource.kubernetes.io/pciBusID": "0000:2e:00.0", "resource.kubernetes.io/pcieRoot": "pci0000:28",
        "resource.kubernetes.io/numaNode": 1, "numaNode": 1, "memory": "81079Mi",
    });
    assert_eq!(gpus[5], expected_h100);
}

#[test]
fn driver_470_is_supported_and_450_is_rejected() {
    let cluster = Cluster::start("--gpus v100:1");
    let gpu = cluster.list_published_gpus().remove(0);
    assert_eq!(
        [&gpu["driverVersion"], &gpu["memory"], &gpu["brand"]],
        ["470.256.2", "16160Mi", "Tesla"]
    );
    assert_contains(
        &cluster.start_workload("old", build_gpu_request()),
        "Tesla V100",
    );
    cluster.run_subcommand("nvidia operator 450.80.02");
    cluster.wait_for_event("450.80.02 is too old; install 470 or later");
}

pub fn deleted_or_edited_slice_is_restored(cluster: &Cluster) {
    let get_slice_uid =
        || cluster.get_json("resourceslices")["items"][0]["metadata"]["uid"].clone();
    for deletion_command in [
        "restart kubelet",
        "exec kubectl delete resourceslices --all",
    ] {
        let before = get_slice_uid();
        cluster.run_subcommand(deletion_command);
        wait_until(get_slice_uid, |actual| {
            actual.is_string() && *actual != before
        });
    }
    cluster.run_shell(r#"kubectl patch $(kubectl get resourceslices -o name) --type=json -p '[{"op":"remove","path":"/spec/devices/33"}]'"#);
    cluster.wait_for_published_gpus(&[0, 1]);
    assert_contains(
        &cluster.start_workload("after", build_gpu_request()),
        "whole GPU",
    );
}

pub fn unchanged_slices_are_not_rewritten(cluster: &Cluster) {
    let count_writes = r#"kubectl get --raw /metrics | grep '^apiserver_request_total.*dry_run="".*"resourceslices".*verb="\(POST\|PUT\|PATCH\|DELETE\)"'"#;
    let before = cluster.run_shell(count_writes);
    cluster.start_workload("busy", build_gpu_request());
    cluster.crash_driver();
    cluster.run_shell(
        "kubectl delete pod busy; kubectl -n kerf-system rollout restart daemonset kerf-driver",
    );
    cluster.run_shell("kubectl -n kerf-system rollout status daemonset kerf-driver");
    cluster.start_workload("again", build_gpu_request());
    assert_eq!(cluster.run_shell(count_writes), before);
}

#[test]
fn change_during_api_outage_is_published_afterwards() {
    let cluster = Cluster::start("--gpus h100:3");
    let last_uuid = cluster.get_gpu_uuid(2);
    cluster.run_subcommand("stop kube-apiserver");
    cluster.run_subcommand("fault 1 unbind");
    cluster.wait_for_output("cat /var/log/pods/kerf*/driver/*", "cannot publish GPUs");
    cluster.run_subcommand("start kube-apiserver");
    cluster.wait_for_published_gpus(&[0, 2]);
    cluster.crash_driver();
    assert_contains(
        &cluster.start_workload("last", select_gpu(2, build_gpu_request())),
        &last_uuid,
    );
    cluster.run_subcommand("fault 1 clear");
    cluster.wait_for_published_gpus(&[0, 1, 2]);
}

#[test]
fn faulty_gpus_are_reported_and_healthy_gpus_stay_published() {
    let cluster = Cluster::start("--gpus h100:8 --set driver.nvmlDeadline=3s");
    cluster.run_shell("gpu-sim fault 3 hang; gpu-sim fault 4 lost; gpu-sim fault 5 inforom");
    cluster.crash_driver();
    cluster.wait_for_published_gpus(&[0, 1, 2, 5, 6, 7]);
    cluster.wait_for_event(
        "gpu-3 at 0000:26:00.0 is unusable: nvmlDeviceGetHandleByPciBusId did not return within 3s",
    );
    cluster
        .wait_for_event("gpu-4 at 0000:2a:00.0 is unusable: nvmlDeviceGetHandleByPciBusId failed");
    cluster.run_shell("demo/lib/node await-kerf");
    assert_contains(
        &cluster.start_workload("fine", select_gpu(7, build_gpu_request())),
        "whole GPU",
    );
    assert_contains(
        &cluster
            .call_driver(
                "prepare",
                &cluster.create_preallocated_claim("hung", "gpu-3", None),
            )
            .unwrap_err(),
        "did not return",
    );

    cluster.run_shell("gpu-sim fault 3 clear; gpu-sim fault 4 clear");
    cluster.wait_for_published_gpus(&[0, 1, 2, 3, 4, 5, 6, 7]);
}

pub fn driver_cannot_write_claims_or_slices_of_other_nodes(cluster: &Cluster) {
    let as_driver = "kubectl --kubeconfig /dev/null --server https://127.0.0.1:6443 --certificate-authority /var/lib/node/ca.crt \
                     --token $(cat /var/lib/kubelet/pods/*/containers/driver/../../volumes/*/kube-api-access-*/token)";
    let create_slice = |node: &str| {
        let spec = json!({"driver": "gpu.kerf.dev", "nodeName": node, "pool": {"name": node, "resourceSliceCount": 1}});
        let slice = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "x"}, "spec": spec});
        cluster.try_run_shell(
            &format!("{as_driver} create --dry-run=server -f -"),
            &slice.to_string(),
        )
    };
    create_slice("node-0").unwrap();
    wait_until(
        || create_slice("node-1").err().unwrap_or_default(),
        |error| error.contains("of the node that it runs on"),
    );
    let other_gpu_node = json!({"apiVersion": "kerf.dev/v1alpha1", "kind": "GpuNode", "metadata": {"name": "node-1"}, "spec": {}});
    let error = cluster
        .try_run_shell(
            &format!("{as_driver} create -f -"),
            &other_gpu_node.to_string(),
        )
        .unwrap_err();
    assert_contains(&error, "of the node that it runs on");
    assert!(
        cluster
            .try_run_shell(
                &format!("{as_driver} auth can-i update resourceclaims -A"),
                ""
            )
            .is_err()
    );
}
