//! Which device nodes a container has: when privileged, in a user namespace, and with DRM or GPUDirect.

use kerf_tests::{
    assertions::assert_contains,
    cluster::{Cluster, build_pid_query},
    command::TOOLS_DIRECTORY,
    images::{build_pod_with_image, import_image},
    objects::{
        build_claim, build_deployment, build_gpu_request, build_mig_request, build_pod,
        build_pod_with_limits, build_share_request, select_gpu,
    },
};
use serde_json::{Value, json};

/// Gives GPU N the nodes `cardN` and `renderD(128+N)`, as loading nvidia-drm would.
const LOAD_DRM: &str = "mkdir /dev/dri; index=0; for card in /sys/bus/pci/devices/*; do
      for node in card$index:$index renderD$((128 + index)):$((128 + index)); do
        mkdir -p $card/drm/${node%:*}; echo 226:${node#*:} >$card/drm/${node%:*}/dev
        mknod -m 660 /dev/dri/${node%:*} c 226 ${node#*:}
      done; index=$((index + 1)); done";

fn build_privileged_pod(name: &str, claims: &[&str]) -> Value {
    let mut pod = build_pod(name, claims);
    pod["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
    pod
}

fn add_host_volume(mut pod: Value, path: &str, propagation: &str) -> Value {
    pod["spec"]["volumes"] = json!([{"name": "host", "hostPath": {"path": path}}]);
    pod["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "host", "mountPath": path, "mountPropagation": propagation}]);
    pod
}

fn count_gpus(probe_output: &str) -> usize {
    probe_output
        .lines()
        .filter(|line| line.starts_with("GPU "))
        .count()
}

#[test]
fn privileged_container_gets_only_claimed_devices() {
    let cluster = Cluster::start("--gpus h100:3");
    cluster.run_shell(&format!("{LOAD_DRM}; mknod /dev/dri/card9 c 226 9"));
    let shared_uuid = cluster.get_gpu_uuid(1);
    cluster.start_workload("neighbour", select_gpu(0, build_gpu_request()));
    cluster.start_workload(
        "other-partition",
        select_gpu(2, build_mig_request("3g.40gb")),
    );
    cluster.create_objects(&[
        build_claim("share", &[select_gpu(1, build_share_request("2000Mi", 0))]),
        build_claim("partition", &[select_gpu(2, build_mig_request("1g.10gb"))]),
        build_privileged_pod("partition", &["partition"]),
        build_privileged_pod("share", &["share"]),
    ]);
    cluster.probe_pod("share");
    assert_contains(&cluster.probe_pod("partition"), "partition: 1g.10gb");
    let node_state = "ls -R /dev/nvidia* /dev/dri; cat /proc/driver/nvidia/params /run/kerf/*/ld.so.preload
                      cut -d' ' -f5 /proc/self/mountinfo | grep -e ^/dev/nvidia -e ^/dev/dri -e ^/proc -e ^/run/kerf";
    let state_before = cluster.run_shell(node_state);
    cluster.create_objects(&[
        add_host_volume(
            build_privileged_pod("host-dev", &["share"]),
            "/dev",
            "Bidirectional",
        ),
        build_privileged_pod("both", &["share", "neighbour"]),
    ]);

    for pod in ["share", "host-dev"] {
        let output = cluster.probe_pod(pod);
        assert_eq!(count_gpus(&output), 1, "{output}");
        assert_contains(&output, &shared_uuid);
        let error = cluster
            .try_run_shell(
                &format!("kubectl exec {pod} -- gpu-probe allocate 1Gi 30Gi"),
                "",
            )
            .unwrap_err();
        assert_contains(&error, "of 2000 MiB free");
        assert_contains(&error, "CUDA_ERROR_OUT_OF_MEMORY");
    }
    assert_eq!(count_gpus(&cluster.probe_pod("both")), 2);
    assert_eq!(
        cluster.probe_pod("partition").matches("partition:").count(),
        1
    );
    assert_eq!(cluster.run_shell(node_state), state_before);

    let list_drm_nodes = |pod| {
        cluster.run_shell(&format!(
            "kubectl exec {pod} -- sh -c 'cd /dev/dri; echo *; ls -L by-path || :'"
        ))
    };
    assert_eq!(
        list_drm_nodes("share"),
        "by-path card1 card9 renderD129\npci-0000:1e:00.0-card\npci-0000:1e:00.0-render"
    );
    assert_eq!(list_drm_nodes("partition"), "card9");
    assert_contains(&list_drm_nodes("neighbour"), "by-path card0 renderD128\n");
}

#[test]
fn pods_in_a_user_namespace_get_each_kind_of_device() {
    let containerd = TOOLS_DIRECTORY.join("containerd-2/usr/bin");
    let cluster = Cluster::start("--gpus h100:3");
    // A user namespace may mount proc and sysfs only if the node has one of each that nothing covers.
    cluster.run_shell(&format!(
        "mount --mkdir -t proc proc /run/node/proc; mount --mkdir -t sysfs sysfs /run/node/sys
         for name in containerd containerd-shim-runc-v2; do mount --bind {}/$name \"$(command -v $name)\"; done
         demo/lib/node restart containerd; demo/lib/node restart kubelet",
        containerd.display()
    ));
    cluster.wait_for_output(
        "kubectl get node node-0 -o jsonpath={.status.nodeInfo.containerRuntimeVersion}",
        "containerd://2",
    );
    import_image(&cluster, "debian");
    let requests = [
        ("whole", 0, build_gpu_request()),
        ("partition", 1, build_mig_request("1g.10gb")),
        ("share", 2, build_share_request("3Gi", 0)),
    ];
    for (name, index, request) in requests {
        let mut pod = build_pod_with_image(name, "debian", &[name]);
        pod["spec"]["hostUsers"] = false.into();
        cluster.create_objects(&[build_claim(name, &[select_gpu(index, request)]), pod]);
    }
    for (pod, total) in [
        ("whole", "of 81079 MiB"),
        ("partition", "of 9984 MiB"),
        ("share", "of 3072 MiB"),
    ] {
        cluster.probe_pod(pod);
        assert_contains(
            &cluster.run_shell(&format!("kubectl exec {pod} -- gpu-probe allocate 1Gi")),
            total,
        );
        assert!(
            cluster
                .run_shell(&format!("kubectl exec {pod} -- cat /proc/self/uid_map"))
                .ends_with(" 65536")
        );
    }
}

#[test]
fn gpu_direct_requires_chart_values_and_warns_when_disabled() {
    let cluster = Cluster::start("--gpus t4:1");
    cluster.run_shell("cd /run/nvidia/driver/dev; mknod gdrdrv c 4000 0; mknod nvidia-fs0 c 4001 0; mknod nvidia-fs1 c 4001 1
                mkdir -p /run/udev/data; touch /run/udev/data/b259:0");
    let variables = json!([{"name": "NVIDIA_GDRCOPY", "value": "enabled"}, {"name": "NVIDIA_GDS", "value": "enabled"}]);
    let mut direct = build_pod_with_limits("direct", json!({"nvidia.com/gpu": 1}));
    direct["spec"]["containers"][0]["env"] = variables.clone();
    let mut workload = build_deployment("direct", 1, "resourceClaimName");
    workload["spec"]["template"]["spec"]["containers"][0]["env"] = variables;
    let wait_for_warnings = |object: &Value, expected_count: usize| {
        let count_warnings = |output: &String| {
            output
                .matches("has no effect on nodes such as node-0")
                .count()
        };
        kerf_tests::wait::wait_until(
            || cluster.dry_run(object).unwrap(),
            |output| count_warnings(output) == expected_count,
        )
    };
    for object in [&direct, &workload] {
        assert_contains(&wait_for_warnings(object, 2), "gpuDirect.gdrcopy=true");
    }
    let list_nodes = "kubectl exec job -- sh -c 'echo /dev/gdr* /dev/nvidia-fs* /run/udev/data/*'";
    cluster.start_workload("job", build_share_request("1Gi", 0));
    assert_eq!(
        cluster.run_shell(list_nodes),
        "/dev/gdr* /dev/nvidia-fs* /run/udev/data/*"
    );

    let driver_pid = cluster.run_shell(&build_pid_query("driver"));
    cluster.run_shell("helm upgrade kerf deploy/helm/kerf -n kerf-system --set gpuDirect.gdrcopy=true,gpuDirect.storage=true");
    cluster.wait_for_driver_replacement(&driver_pid);
    wait_for_warnings(&direct, 0);
    cluster.wait_for_output("cat /run/cdi/*", "gdrdrv");
    cluster.run_shell("kubectl exec job -- kill 1 || :");
    cluster.wait_for_output(
        list_nodes,
        "/dev/gdrdrv /dev/nvidia-fs0 /dev/nvidia-fs1 /run/udev/data/b259:0",
    );

    // The rolled-back driver rewrites the spec, and the container restarts with its limit.
    let driver_pid = cluster.run_shell(&build_pid_query("driver"));
    cluster.run_shell("helm rollback kerf -n kerf-system");
    cluster.wait_for_driver_replacement(&driver_pid);
    wait_for_warnings(&direct, 2);
    cluster.wait_for_output("grep -c gdrdrv /run/cdi/* || :", "0");
    cluster.run_shell("kubectl exec job -- kill 1 || :");
    cluster.wait_for_output(list_nodes, "/dev/gdr* ");
    assert_contains(&cluster.probe_pod("job"), ", 1024 MiB\n");
    assert_eq!(cluster.run_shell("grep -c kerf-hook /proc/mounts"), "1");
}
