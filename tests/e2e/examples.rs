//! The demo, and every manifest in demo/examples.

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    command::{get_repository_root, run_command},
    compute_limit::parse_used_percent,
};

type Check = fn(&Cluster);

const EXAMPLES: &[(&str, Check)] = &[
    ("admin-access.yaml", |cluster| {
        assert_eq!(cluster.probe_pod("monitor").matches("no limits").count(), 4)
    }),
    ("deployment.yaml", |cluster| {
        assert_contains(&cluster.probe_pod("deployment/server"), "whole GPU")
    }),
    ("first-available.yaml", |cluster| {
        assert_contains(
            &cluster.probe_pod("best-available"),
            "share: 8192 MiB, no cap",
        )
    }),
    ("one-claim-two-pods.yaml", |cluster| {
        assert_eq!(cluster.probe_pod("first"), cluster.probe_pod("second"));
        cluster.run_shell("kubectl delete pod first");
        assert_contains(&cluster.list_claim_files(), ".json");
        assert_contains(&cluster.probe_pod("second"), "share: 4096 MiB");
    }),
    ("over-the-limit.yaml", |cluster| {
        assert_contains(
            &cluster.wait_for_output("kubectl logs greedy", "CUDA_ERROR_OUT_OF_MEMORY"),
            "allocated 2000Mi",
        );
        assert_contains(&cluster.probe_pod("neighbour"), ", 3000 MiB\n");
    }),
    ("own-class.yaml", |cluster| {
        assert_contains(&cluster.probe_pod("inference"), "NVIDIA L4")
    }),
    ("several-requests.yaml", |cluster| {
        let [train, serve] =
            ["train", "serve"].map(|name| cluster.probe_pod(&format!("train-and-serve -c {name}")));
        assert_eq!(train.matches("no limits").count(), 2, "{train}");
        assert_contains(&serve, "share: 2048 MiB, 10% of cores");
        assert_contains(&serve, "CUDA_DEVICE_MEMORY_LIMIT=2048m");
        assert!(!serve.contains("GPU 1"), "{serve}");
    }),
    ("particular-gpu.yaml", |cluster| {
        assert_contains(
            &cluster.probe_pod("particular-gpu"),
            &cluster.get_gpu_uuid(1),
        )
    }),
    ("particular-partition.yaml", |cluster| {
        let output = cluster.probe_pod("particular-partition");
        assert_contains(
            &output,
            cluster.get_gpu_node()["status"]["gpus"]["1"]["uuid"]
                .as_str()
                .unwrap(),
        );
        assert_eq!(cluster.read_simulated_gpus()[1].instances[0].start, 2);
    }),
    ("partitions.yaml", |cluster| {
        for (pod, profile) in [
            ("mig-1g", "1g.10gb"),
            ("mig-2g", "2g.20gb"),
            ("mig-by-size", "3g.40gb"),
        ] {
            assert_contains(&cluster.probe_pod(pod), &format!("partition: {profile},"));
        }
    }),
    ("shares.yaml", |cluster| {
        let [small, large] = ["small-share", "large-share"].map(|pod| cluster.probe_pod(pod));
        assert_contains(&small, "3000 MiB, 30%");
        assert_contains(&large, "10240 MiB, 70%");
        assert_contains(&large, &small[small.find("GPU-").unwrap()..][..40]);
    }),
    ("quota.yaml", |cluster| {
        drop(cluster.wait_for_output("kubectl get quota gpus", "kerf.dev/memory: 0/100Gi"))
    }),
    ("unchanged.yaml", |cluster| {
        assert_contains(&cluster.probe_pod("from-hami"), "3000 MiB, 30%")
    }),
    ("whole-gpu.yaml", |cluster| {
        assert_contains(&cluster.probe_pod("whole-gpu"), "whole GPU: no limits")
    }),
];

#[test]
fn examples_work_and_leak_no_files() {
    let cluster = Cluster::start("--gpus h100:2,t4:1,l4:1");
    cluster.run_shell("kubectl label namespace default resource.kubernetes.io/admin-access=true");
    assert_eq!(
        get_repository_root()
            .join("demo/examples")
            .read_dir()
            .unwrap()
            .count(),
        EXAMPLES.len(),
        "an example has no check"
    );
    for (file, check) in EXAMPLES {
        cluster.run_shell(&format!("kubectl apply -f demo/examples/{file}"));
        check(&cluster);
        cluster.run_shell(&format!(
            "kubectl delete --cascade=foreground --ignore-not-found -f demo/examples/{file}"
        ));
        assert_eq!(cluster.list_claim_files(), "", "after {file}");
    }
    let manifests = cluster
        .run_shell(r"sed -sn '/^```yaml$/,/^```$/ { s/^```.*/---/; p }' README.md docs/*.md");
    assert!(
        cluster
            .try_run_shell("kubectl create -f -", &manifests)
            .unwrap()
            .lines()
            .count()
            >= 3,
        "expected at least 3 objects from the manifests in README.md and docs/"
    );
}

#[test]
fn demo_switches_gpu_modes_and_repairs_a_fault() {
    let cluster = Cluster::reserve_slot();
    let output = run_command(&mut cluster.build_script_command("tour"));
    let mut remaining_output = &*output;
    for expected in [
        "whole GPU: no limits",
        "partition: 1g.10gb",
        "partition: 2g.20gb",
        "partition: 3g.40gb",
        "CUDA_DEVICE_MEMORY_LIMIT_0=3000m",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "whole GPU: no limits",
        "gpu-1 is quarantined",
        "evicting its pods",
        "is being reset",
        "passed its check",
    ] {
        assert_contains(remaining_output, expected);
        remaining_output = remaining_output.split_once(expected).unwrap().1;
    }
    assert_eq!(
        output
            .matches(&format!("{},", cluster.get_gpu_uuid(0)))
            .count(),
        9,
        "{output}"
    );
    assert!(
        cluster
            .wait_for_pods_on_devices(&["gpu-0", "gpu-1", "gpu-2"])
            .contains_key("whole-gpu")
    );
    for (pod, cores) in [("small-share", 30.0), ("large-share", 70.0)] {
        let actual_percent =
            parse_used_percent(output.split_once(&format!("logs {pod}")).unwrap().1);
        assert!((actual_percent - cores).abs() <= 5.0, "{output}");
    }
}
