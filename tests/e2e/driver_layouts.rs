//! Discovery of the NVIDIA driver in each installation layout, and while it is missing.

use kerf_tests::{
    assertions::assert_contains,
    cluster::{Cluster, build_pid_query},
    objects::{build_gpu_request, select_gpu},
    wait::wait_until,
};

fn wait_for_driver_version(cluster: &Cluster, version: &str) {
    wait_until(
        || cluster.list_published_gpus(),
        |gpus| {
            gpus.first()
                .is_some_and(|gpu| gpu["driverVersion"] == version)
        },
    );
}

fn restart_container(cluster: &Cluster, pod: &str) {
    cluster.run_shell(&format!("kubectl exec {pod} -- kill 1 || :"));
}

pub fn pod_gets_device_nodes_that_exist_only_in_operator_container(cluster: &Cluster) {
    assert!(!cluster.run_shell("ls /dev").contains("nvidia"));
    cluster.start_workload("job", build_gpu_request());
    cluster.run_shell("jq -r '.. | .hostPath? // empty' /run/cdi/* | xargs ls");
    assert_eq!(
        cluster.run_shell("kubectl exec job -- sh -c 'echo /dev/nvidia*'"),
        "/dev/nvidia-uvm /dev/nvidia-uvm-tools /dev/nvidia0 /dev/nvidiactl"
    );
}

#[test]
fn layout_changes_are_detected_without_restart() {
    let cluster = Cluster::start("--gpus h100:3");
    let driver_pid = cluster.run_shell(&build_pid_query("driver"));
    let uuid = cluster.get_gpu_uuid(1);
    cluster.start_workload("survivor", select_gpu(1, build_gpu_request()));
    for (layout, version) in [
        ("host", "535.1.1"),
        ("gke", "550.1.1"),
        ("talos", "570.1.1"),
        ("operator", "590.1.1"),
    ] {
        cluster.run_subcommand(&format!("nvidia {layout} {version}"));
        wait_for_driver_version(&cluster, version);
        cluster.start_workload(layout, build_gpu_request());
        assert_contains(
            &cluster.run_shell(&format!(
                "kubectl exec {layout} -- env -i /usr/local/bin/gpu-probe allocate 1Gi"
            )),
            "allocated",
        );
        assert_contains(
            &cluster.run_shell(&format!("kubectl exec {layout} -- nvidia-smi")),
            version,
        );
        cluster.run_shell(&format!(
            "kubectl exec {layout} -- cat /lib/firmware/nvidia/{version}/gsp_ga10x.bin"
        ));
        cluster.run_shell(&format!("kubectl delete pod {layout}"));

        // The kubelet restarts the container without NodePrepareResources, and every device minor has changed.
        restart_container(&cluster, "survivor");
        assert_contains(
            &cluster.wait_for_output("kubectl exec survivor -- nvidia-smi", version),
            &uuid,
        );
    }
    assert_eq!(cluster.run_shell(&build_pid_query("driver")), driver_pid);
}

pub fn driver_reports_each_missing_prerequisite(cluster: &Cluster) {
    let claim = cluster.create_preallocated_claim("early", "gpu-0", None);
    cluster.run_subcommand("nvidia none");
    cluster.wait_for_event("the nvidia kernel module is not loaded");
    cluster.wait_for_published_gpus(&[]);
    assert_contains(
        &cluster.call_driver("prepare", &claim).unwrap_err(),
        "waiting for the NVIDIA driver: the nvidia kernel module",
    );
    assert_eq!(cluster.list_claim_files(), "");

    cluster.run_shell("gpu-sim load 580.1.1");
    assert_contains(
        &cluster.wait_for_event("libnvidia-ml.so.580.1.1 is in none of /run/nvidia/driver/"),
        "/usr/local/glibc/usr/lib",
    );
    cluster.run_shell("gpu-sim install operator; gpu-sim load 580.2.2");
    cluster
        .wait_for_event("kernel module 580.2.2 is loaded, but the library is /run/nvidia/driver/");
    cluster.run_shell("gpu-sim load 580.1.1 --without-uvm");
    cluster.wait_for_event("modprobe nvidia-uvm");
    cluster.run_shell("gpu-sim load-uvm");
    cluster.wait_for_published_gpus(&[0]);
    cluster.call_driver("prepare", &claim).unwrap();
}

#[test]
fn missing_device_nodes_and_uvm_module_are_set_up() {
    let cluster = Cluster::start("--gpus h100:1");
    cluster.run_subcommand("nvidia host");
    cluster.run_shell("gpu-sim load 580.1.1 --without-uvm; gpu-sim install host");
    wait_for_driver_version(&cluster, "580.1.1");
    assert!(!cluster.run_shell("ls /dev").contains("nvidia"));
    cluster.start_workload("first", build_gpu_request());
    cluster.run_shell("kubectl exec first -- test -c /dev/nvidia-uvm");
}

#[test]
fn custom_driver_root_can_be_configured() {
    let cluster = Cluster::start("--gpus h100:1");
    cluster.run_shell("mkdir /run/opt; mv /run/nvidia/driver '/run/opt/my driver'");
    cluster.wait_for_published_gpus(&[]);
    cluster.run_shell(
        "helm upgrade kerf deploy/helm/kerf -n kerf-system --set 'nvidiaDriverRoot=/run/opt/my driver'",
    );
    assert_contains(
        &cluster.start_workload("job", build_gpu_request()),
        "whole GPU",
    );
}

#[test]
fn libraries_are_found_through_loader_configuration() {
    let cluster = Cluster::start("--gpus h100:1");
    let run_in_root = |script: &str| cluster.run_shell(&format!("cd /run/nvidia/driver; {script}"));
    run_in_root(
        "mkdir -p etc/ld.so.conf.d opt/{configured,cached}; mv usr/lib/*/lib*.so* opt/configured",
    );
    cluster.wait_for_published_gpus(&[]);
    run_in_root(
        "echo 'include ld.so.conf.d/*.conf' >etc/ld.so.conf; echo /opt/configured >etc/ld.so.conf.d/gpu.conf",
    );
    cluster.wait_for_published_gpus(&[0]);

    run_in_root("mv opt/configured/* opt/cached");
    cluster.wait_for_published_gpus(&[]);
    run_in_root("ldconfig -r . /opt/cached");
    assert_contains(
        &cluster.start_workload("job", build_gpu_request()),
        "whole GPU",
    );
}
