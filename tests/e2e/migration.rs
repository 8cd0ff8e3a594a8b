//! Manifests written for other GPU plugins, and coexistence with those plugins.

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    objects::{
        IMAGE, build_claim, build_container_with_limits, build_pod, build_pod_with_limits,
        build_share_request,
    },
    wait::wait_until,
};
use serde_json::{Value, json};

fn extract_uuids(output: &str) -> Vec<&str> {
    output
        .match_indices("GPU-")
        .map(|(offset, _)| &output[offset..offset + 40])
        .collect()
}

fn add_annotations(mut pod: Value, annotations: Value) -> Value {
    pod["metadata"]["annotations"] = annotations;
    pod
}

fn build_controller_object(kind: &str, limits: Value) -> Value {
    let name = kind.to_lowercase();
    let labels = json!({"app": kind});
    let mut spec = json!({"template": {"metadata": {"labels": labels}, "spec": {"containers": [build_container_with_limits("main", limits)]}}});
    if kind == "Job" {
        spec["template"]["spec"]["restartPolicy"] = "Never".into();
    } else {
        spec["selector"] = json!({"matchLabels": labels});
    }
    json!({"apiVersion": if kind == "Job" { "batch/v1" } else { "apps/v1" }, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn check_unmodified_manifests(gates: &str) {
    let cluster = Cluster::start(&format!("--gpus h100:6,t4:1 --gates {gates}"));
    for apply in [
        "apply",
        "apply",
        "apply --server-side --force-conflicts",
        "apply --server-side",
    ] {
        cluster.run_shell(&format!("kubectl {apply} -f demo/examples/unchanged.yaml"));
    }
    assert_contains(&cluster.probe_pod("from-hami"), "share: 3000 MiB, 30%");
    assert_contains(
        &cluster
            .try_run_shell("kubectl exec from-hami -- gpu-probe allocate 3000Mi", "")
            .unwrap_err(),
        "OUT_OF_MEMORY",
    );
    assert_contains(&cluster.probe_pod("from-volcano"), "whole GPU");
    assert_contains(&cluster.probe_pod("from-volcano-share"), "share: 1024 MiB");
    cluster.run_shell("kubectl get pod from-hami -o json | jq '.metadata |= {name: \"copy\", labels, annotations}' | kubectl create -f -");
    assert_contains(&cluster.probe_pod("copy"), "share: 3000 MiB, 30%");
    let mut mixed_pod = build_pod("mixed", &["own"]);
    mixed_pod["spec"]["containers"][0]["resources"]["limits"] = json!({"nvidia.com/gpumem": 1000});
    mixed_pod["spec"]["containers"][0]["env"] = json!([{"name": "NVIDIA_VISIBLE_DEVICES", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]);
    mixed_pod["spec"]["nodeName"] = "node-0".into();
    mixed_pod["spec"]["tolerations"] = json!([{"key": "nvidia.com/gpu", "operator": "Exists"}]);
    let apply_twice = || {
        (0..2).for_each(|_| {
            drop(
                cluster
                    .try_run_shell("kubectl apply -f -", &mixed_pod.to_string())
                    .unwrap(),
            )
        })
    };
    apply_twice();
    cluster.create_objects(&[build_claim("own", &[build_share_request("1Gi", 0)])]);
    assert_eq!(cluster.probe_pod("mixed").matches("share: ").count(), 2);
    apply_twice();
    cluster.run_shell(
        "kubectl delete --wait=false pods --all; kubectl delete --wait=false resourceclaim own",
    );

    let one_gpu_limits = json!({"nvidia.com/gpu": 1});
    let mut multi_container_pod = build_pod_with_limits("several", one_gpu_limits.clone());
    let mut init = build_container_with_limits("init", one_gpu_limits);
    let mut sidecar = build_container_with_limits("sidecar", json!({"nvidia.com/gpumem": "16G"}));
    init["command"] = json!(["gpu-probe"]);
    sidecar["restartPolicy"] = "Always".into();
    multi_container_pod["spec"]["initContainers"] = json!([init, sidecar]);
    let half_memory_pod =
        build_pod_with_limits("half", json!({"nvidia.com/gpumem-percentage": 50}));
    cluster.create_objects(&[
        multi_container_pod,
        build_pod_with_limits(
            "three",
            json!({"volcano.sh/vgpu-number": 3, "volcano.sh/vgpu-memory": 16_000}),
        ),
        build_pod_with_limits("mig", json!({"nvidia.com/mig-2g.20gb": 1})),
        add_annotations(
            half_memory_pod,
            json!({"nvidia.com/use-gputype": "V100, t4"}),
        ),
        add_annotations(
            build_pod_with_limits("mode", json!({"nvidia.com/gpumem": 8000})),
            json!({"nvidia.com/vgpu-mode": "mig"}),
        ),
        build_controller_object("Deployment", json!({"volcano.sh/gpu-memory": "1024"})),
        build_controller_object("StatefulSet", json!({"volcano.sh/gpu-memory": "1024Mi"})),
        build_controller_object("Job", json!({"volcano.sh/gpu-memory": 1024})),
    ]);
    for owner in [
        "deployment/deployment",
        "statefulset/statefulset",
        "job/job",
    ] {
        assert_contains(&cluster.probe_pod(owner), "share: 1024 MiB");
    }
    let three_shares_output = cluster.probe_pod("three");
    assert_eq!(
        (
            extract_uuids(&three_shares_output).len(),
            three_shares_output.matches("share: 16000 MiB").count()
        ),
        (3, 3),
        "{three_shares_output}"
    );
    assert_eq!(
        extract_uuids(&cluster.probe_pod("several -c main")),
        extract_uuids(&cluster.run_shell("kubectl logs several -c init"))
    );
    assert_contains(&cluster.probe_pod("several -c sidecar"), "share: 15259 MiB");
    assert_contains(&cluster.probe_pod("mig"), "partition: 2g.20gb");
    assert_contains(&cluster.probe_pod("mode"), "partition: 1g.10gb");
    let t4_memory_mib = cluster.get_gpu_node()["status"]["gpus"]["6"]["memory"]
        .as_u64()
        .unwrap()
        >> 20;
    assert_contains(
        &cluster.probe_pod("half"),
        &format!("share: {} MiB", t4_memory_mib / 2),
    );

    assert_contains(
        &cluster
            .dry_run(&build_controller_object(
                "Deployment",
                json!({"nvidia.com/gpumem": 16}),
            ))
            .unwrap_err(),
        "counts MiB",
    );
    assert_contains(
        &cluster
            .dry_run(&build_claim("unitless", &[build_share_request("3000", 0)]))
            .unwrap_err(),
        "as in 3000Mi",
    );
    assert_contains(
        &cluster
            .dry_run(&build_pod_with_limits(
                "dry",
                json!({"nvidia.com/gpu": 1, "nvidia.com/priority": 1}),
            ))
            .unwrap(),
        "priority has no effect",
    );
    cluster.run_shell("kubectl delete deployments,statefulsets,jobs,pods --all --wait=false");
    wait_until(
        || cluster.run_shell("kubectl get resourceclaims -o name") + &cluster.list_claim_files(),
        String::is_empty,
    );
}

#[test]
fn manifests_of_other_plugins_run_unchanged_with_all_feature_gates() {
    check_unmodified_manifests("all");
}

#[test]
fn manifests_of_other_plugins_run_unchanged_without_feature_gates() {
    check_unmodified_manifests("none");
}

#[test]
fn device_plugin_disables_translation_and_keeps_its_gpus() {
    let cluster = Cluster::start("--gpus h100:2");
    let first_uuid = cluster.get_gpu_uuid(0);
    let legacy_pod = build_pod_with_limits(
        "old",
        json!({"nvidia.com/gpu": 1, "nvidia.com/gpumem": 3000}),
    );
    let wait_for_translation = |expected| {
        wait_until(
            || cluster.dry_run(&legacy_pod).unwrap(),
            |stored| stored.contains("kerf") && stored.contains("kerf.dev/translated") == expected,
        )
    };
    let set_plugin_capacity = |count| {
        cluster.run_shell(&format!(r#"kubectl patch node node-0 --subresource=status -p '{{"status": {{"capacity": {{"nvidia.com/gpu": "{count}"}}}}}}'"#))
    };
    set_plugin_capacity(1);
    cluster.wait_for_published_gpus(&[]);
    cluster.wait_for_event("a device plugin serves it as nvidia.com/gpu");
    wait_for_translation(false);
    let checkpoint = json!({"Data": {"RegisteredDevices": {"nvidia.com/gpu": [first_uuid]}}});
    cluster.run_shell(&format!(
        "echo '{checkpoint}' >/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
    ));
    cluster.wait_for_published_gpus(&[1]);
    cluster.run_shell("kubectl label namespace default kerf.dev/translate=on");
    wait_for_translation(true);
    cluster.create_objects(std::slice::from_ref(&legacy_pod));
    assert!(!cluster.probe_pod("old").contains(&first_uuid));
    cluster.run_shell(
        "kubectl delete pod old; rm /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint",
    );
    set_plugin_capacity(0);
    cluster.wait_for_published_gpus(&[0, 1]);
    cluster.run_shell("kubectl label --overwrite namespace default kerf.dev/translate=off");
    wait_for_translation(false);
    cluster.run_shell("kubectl label namespace default kerf.dev/translate-");
    wait_for_translation(true);

    // The NVIDIA_VISIBLE_DEVICES bypass is blocked for a variable in the pod spec. On a node with NVIDIA's
    // container runtime, it is also blocked for a variable in the image.
    let cpu_pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "plain"}, "spec": {"containers": [{"name": "main", "image": IMAGE, "command": ["sleep", "inf"]}]}});
    let mut bypass_pod = cpu_pod.clone();
    bypass_pod["metadata"]["name"] = "bypass".into();
    bypass_pod["spec"]["containers"][0]["env"] =
        json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]);
    (0..2).for_each(|_| {
        drop(
            cluster
                .try_run_shell("kubectl apply -f -", &bypass_pod.to_string())
                .unwrap(),
        )
    });
    cluster.wait_for_output("kubectl exec bypass -- env", "NVIDIA_VISIBLE_DEVICES=void");
    assert!(!cluster.dry_run(&cpu_pod).unwrap().contains("NVIDIA"));
    cluster.run_shell("demo/lib/node overlay /etc; mkdir /etc/nvidia-container-runtime; touch /etc/nvidia-container-runtime/config.toml");
    wait_until(
        || cluster.dry_run(&cpu_pod).unwrap(),
        |stored| stored.contains("value: void"),
    );

    cluster
        .run_shell("kubectl -n kerf-system delete deployment kerf-controller --cascade=foreground");
    cluster.dry_run(&cpu_pod).unwrap();
    cluster
        .dry_run(&build_pod_with_limits("none", json!({"nvidia.com/gpu": 0})))
        .unwrap();
    assert_contains(
        &cluster.dry_run(&legacy_pod).unwrap_err(),
        "failed calling webhook",
    );
}

#[test]
fn nvidia_driver_name_accepts_nvidia_claims() {
    let cluster =
        Cluster::start("--gpus h100:3 --set driverName=gpu.nvidia.com --set hamiDeviceClass=true");
    let build_configured_claim = |name, requests: &[Value], kind, sharing| {
        let mut claim = build_claim(name, requests);
        let parameters =
            json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, "sharing": sharing});
        claim["spec"]["devices"]["config"] =
            json!([{"opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}}]);
        claim
    };
    let gpu = [json!({"deviceClassName": "gpu.nvidia.com"})];
    let long_time_slice =
        json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}});
    let mig = json!({"deviceClassName": "mig.nvidia.com", "capacity": {"requests": {"multiprocessors": "32", "memory": "19Gi"}}});
    let mut pair = build_configured_claim(
        "pair",
        &[mig.clone(), mig],
        "MigDeviceConfig",
        json!({"strategy": "TimeSlicing"}),
    );
    pair["spec"]["devices"]["constraints"] =
        json!([{"matchAttribute": "gpu.nvidia.com/parentUUID"}]);
    let hami = json!({"deviceClassName": "hami-core-gpu.project-hami.io", "capacity": {"requests": {"memory": "4Gi", "cores": "30"}}});
    cluster.create_objects(&[
        build_configured_claim("sliced", &gpu, "GpuConfig", long_time_slice),
        pair,
        build_claim("hami", &[hami]),
    ]);
    cluster.create_objects(&["sliced", "pair", "hami"].map(|name| build_pod(name, &[name])));
    assert_contains(&cluster.probe_pod("sliced"), "whole GPU");
    assert_eq!(
        cluster
            .probe_pod("pair")
            .matches("partition: 2g.20gb")
            .count(),
        2
    );
    assert_contains(&cluster.probe_pod("hami"), "share: 4096 MiB, 30%");
    let sum_time_slices = || {
        cluster
            .read_simulated_gpus()
            .iter()
            .map(|gpu| gpu.time_slice)
            .sum::<u8>()
    };
    assert_eq!(sum_time_slices(), 3);
    cluster.run_shell("kubectl delete pod sliced");
    assert_eq!(sum_time_slices(), 0);
    assert_contains(
        &cluster
            .dry_run(&build_configured_claim(
                "mps",
                &gpu,
                "GpuConfig",
                json!({"strategy": "MPS"}),
            ))
            .unwrap_err(),
        "MPS is not supported",
    );
    assert_contains(
        &cluster
            .dry_run(&build_claim(
                "vfio",
                &[json!({"deviceClassName": "vfio.gpu.nvidia.com"})],
            ))
            .unwrap_err(),
        "not supported",
    );
}
