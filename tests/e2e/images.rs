//! Third-party images: with a loader cache, compat libraries, musl, or malicious files.

use std::env::consts::ARCH;

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    images::{COMPAT_VERSION, build_pod_with_image, import_image},
    objects::{build_claim, build_gpu_request, build_mig_request, build_share_request, select_gpu},
};
use serde_json::json;

/// Returns the path from which CUDA was loaded.
fn allocate_and_get_libcuda(cluster: &Cluster, pod: &str) -> String {
    let output = cluster.run_shell(&format!(
        "kubectl exec {pod} -- sh -c 'LD_DEBUG=libs gpu-probe allocate 1Gi 2>&1'"
    ));
    assert_contains(&output, "allocated 1Gi");
    let mut initialised = output
        .lines()
        .filter_map(|line| Some(line.split_once("calling init: ")?.1));
    initialised
        .find(|path| path.contains("libcuda"))
        .unwrap()
        .into()
}

fn assert_limited(cluster: &Cluster, pod: &str) {
    let output = cluster
        .try_run_shell(
            &format!("kubectl exec {pod} -- gpu-probe allocate 1Gi 2Gi"),
            "",
        )
        .unwrap_err();
    assert_contains(&output, "allocated 1Gi");
    assert_contains(&output, "CUDA_ERROR_OUT_OF_MEMORY");
}

#[test]
fn compat_library_is_used_only_on_supported_driver_branches() {
    let cluster = Cluster::start("--gpus h100:3");
    import_image(&cluster, "debian");
    let requests = [
        ("whole", 0, build_gpu_request()),
        ("partition", 1, build_mig_request("1g.10gb")),
        ("share", 2, build_share_request("3Gi", 0)),
    ];
    for (name, index, request) in requests {
        cluster.create_objects(&[
            build_claim(name, &[select_gpu(index, request)]),
            build_pod_with_image(name, "debian", &[name]),
        ]);
    }
    let mut restricted = build_pod_with_image("restricted", "debian", &["share", "whole"]);
    restricted["spec"]["containers"][0]["securityContext"] = json!({"readOnlyRootFilesystem": true, "runAsUser": 4321, "capabilities": {"drop": ["ALL"]}});
    let mut bare = build_pod_with_image("bare", "debian", &[]);
    bare["spec"]["containers"][0]["command"] = json!(["sleep", "inf"]);
    bare["spec"]["terminationGracePeriodSeconds"] = 0.into();
    cluster.create_objects(&[restricted, bare]);

    let node_library = format!("/usr/lib/{ARCH}-linux-gnu/libcuda.so.1");
    let image_entries = cluster.wait_for_output(
        "kubectl exec bare -- /sbin/ldconfig -p",
        "cuda-12.8/compat/libcuda.so.1",
    );
    for pod in ["whole", "partition", "share", "restricted"] {
        cluster.probe_pod(pod);
        assert_eq!(
            allocate_and_get_libcuda(&cluster, pod),
            node_library,
            "{pod}"
        );
        let entries = cluster.run_shell(&format!("kubectl exec {pod} -- /sbin/ldconfig -p"));
        assert_contains(&entries, &format!("=> {node_library}"));
        assert_contains(&entries, "libnvidia-ml.so.1");
        assert!(!entries.contains("/compat/"), "{entries}");
        let is_kept = |line: &&str| line.contains("=>") && !line.contains("libcuda");
        image_entries
            .lines()
            .filter(is_kept)
            .for_each(|line| assert_contains(&entries, line));
    }
    for pod in ["share", "restricted"] {
        let maps = cluster.run_shell(&format!("kubectl exec {pod} -- cat /proc/1/maps"));
        assert_contains(&maps, "libjemalloc.so.2");
        assert_contains(&maps, "libkerf.so");
    }
    assert_limited(&cluster, "share");
    assert_contains(&cluster.probe_pod("restricted"), ", 3072 MiB\n");

    // Package installs and entry points run ldconfig, which reads the image's own preference for compat.
    assert_eq!(
        cluster.run_shell("kubectl exec whole -- /sbin/ldconfig 2>&1"),
        ""
    );
    assert_eq!(
        allocate_and_get_libcuda(&cluster, "whole"),
        "/usr/lib/kerf/nvidia/libcuda.so.1"
    );

    cluster.run_shell("kubectl delete pod partition restricted whole");
    for (driver_version, expected_library) in [
        ("535.1.1", "/usr/local/cuda/compat/libcuda.so.1"),
        ("550.1.1", &node_library),
    ] {
        cluster.run_subcommand(&format!("nvidia operator {driver_version}"));
        cluster.wait_for_output("cat /run/cdi/*", driver_version);
        cluster.run_shell("kubectl exec share -- kill 1 || :");
        cluster.wait_for_output("kubectl exec share -- nvidia-smi", driver_version);
        assert_eq!(
            allocate_and_get_libcuda(&cluster, "share"),
            expected_library,
            "{COMPAT_VERSION}"
        );
        assert_limited(&cluster, "share");
    }
}

#[test]
fn minimal_and_hostile_images_start_or_fail_without_touching_the_node() {
    let cluster = Cluster::start("--gpus t4:2");
    cluster.run_shell("mkdir /run/victim; echo intact >/run/victim/file");
    cluster.create_objects(&[
        build_claim("share", &[build_share_request("3Gi", 0)]),
        build_claim("whole", &[build_gpu_request()]),
    ]);
    for kind in ["distroless", "links", "oversized", "musl"] {
        import_image(&cluster, kind);
    }
    let mut pods = ["distroless", "links", "oversized"]
        .map(|kind| build_pod_with_image(kind, kind, &["share"]))
        .to_vec();
    for claim in ["share", "whole"] {
        let pod = pods.push_mut(build_pod_with_image(
            &format!("musl-{claim}"),
            "musl",
            &[claim],
        ));
        pod["spec"]["containers"][0]["command"] = json!(["sleep", "inf"]);
    }
    let volume_pod = pods.push_mut(build_pod_with_image("volume", "distroless", &["share"]));
    volume_pod["spec"]["volumes"] =
        json!([{"name": "node", "hostPath": {"path": "/run/victim/file"}}]);
    volume_pod["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "node", "mountPath": "/etc/ld.so.cache"}]);
    cluster.create_objects(&pods);

    for pod in ["distroless", "links", "volume"] {
        cluster.probe_pod(pod);
        assert_limited(&cluster, pod);
    }
    assert_eq!(
        cluster.run_shell("ls -A /run/victim; cat /run/victim/file"),
        "file\nintact"
    );
    assert_contains(
        &cluster.wait_for_event("kerf-cdi-hook: cannot configure the container's loader"),
        "\"/etc/ld.so.cache\" is too large",
    );
    for (pod, expected) in [
        (
            "musl-whole",
            "libcuda.so.1 => /usr/lib/kerf/nvidia/libcuda.so.1",
        ),
        ("musl-share", "Error loading shared library libcuda.so.1"),
    ] {
        cluster.wait_for_output(
            &format!(
                "kubectl exec {pod} -- /lib/ld-musl-{ARCH}.so.1 --list /needs-cuda.so 2>&1 || :"
            ),
            expected,
        );
    }

    // A damaged hook is replaced before the next spec names it.
    cluster.run_shell("cd /run/kerf/gpu.kerf.dev_hook; rm kerf-cdi-hook; touch kerf-cdi-hook");
    cluster.start_workload("later", build_share_request("1Gi", 0));
}
