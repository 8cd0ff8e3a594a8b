//! Enforcement of share limits in pods.

use kerf_tests::{
    assertions::assert_contains,
    c_programs::StubDriver,
    cluster::{Cluster, PLUGIN_DIR},
    objects::{
        build_claim, build_gpu_request, build_pod, build_share_request, build_workload, select_gpu,
    },
};
use serde_json::json;

const OUT_OF_MEMORY: &str = "CUDA_ERROR_OUT_OF_MEMORY";

pub fn memory_limit_applies_to_every_process_of_a_claim(cluster: &Cluster) {
    let [claim, mut first_pod] = build_workload("first", build_share_request("4Gi", 0));
    first_pod["spec"]["containers"][0]["command"] =
        json!(["gpu-probe", "allocate", "2500Mi", "--hold"]);
    let mut second_pod = build_pod("second", &["first"]);
    second_pod["spec"]["containers"][0]["securityContext"] =
        json!({"runAsUser": 1234, "readOnlyRootFilesystem": true});
    cluster.create_objects(&[claim, first_pod]);
    cluster.wait_for_output("kubectl logs first", "of 4096 MiB free");
    // Creating both pods at once could trigger the kubelet bug that docs/health.md describes.
    cluster.create_objects(&[second_pod]);
    cluster.probe_pod("second");

    let allocate = |exec_arguments: &str, size: &str| {
        cluster.try_run_shell(
            &format!("kubectl exec {exec_arguments} allocate {size}"),
            "",
        )
    };
    let exec_variants = [
        "first -- gpu-probe",
        "second -- gpu-probe",
        "second -- env -i /usr/local/bin/gpu-probe",
    ];
    for exec_arguments in exec_variants {
        assert_contains(&allocate(exec_arguments, "2Gi").unwrap_err(), OUT_OF_MEMORY);
        assert_contains(
            &allocate(exec_arguments, "1Gi").unwrap(),
            "of 4096 MiB free",
        );
    }
    assert_contains(
        &cluster
            .run_shell("kubectl exec second -- nvidia-smi --query-gpu=memory.total --format=csv"),
        "4096 MiB",
    );
    for file in [
        "/usr/lib/kerf/claims/*/limits",
        "/usr/lib/kerf/libkerf.so",
        "/etc/ld.so.preload",
    ] {
        assert_contains(
            &cluster
                .try_run_shell(&format!("kubectl exec first -- sh -c 'tee {file}'"), "")
                .unwrap_err(),
            "Read-only",
        );
    }

    cluster.crash_driver();
    assert_contains(
        &allocate(exec_variants[1], "2Gi").unwrap_err(),
        OUT_OF_MEMORY,
    );
    cluster.run_shell("kubectl delete pod first");
    allocate(exec_variants[1], "3Gi").unwrap();
}

#[test]
fn each_claim_is_limited_and_whole_gpus_get_no_limiter() {
    let cluster = Cluster::start("--gpus v100:7");
    let claims = [
        ("a", 0, build_share_request("1Gi", 0)),
        ("b", 1, build_gpu_request()),
        ("c", 2, build_share_request("3Gi", 0)),
    ];
    cluster.create_objects(
        &claims.map(|(name, gpu, request)| build_claim(name, &[select_gpu(gpu, request)])),
    );
    cluster.create_objects(&[build_pod("all", &["a", "b", "c"])]);
    cluster.probe_pod("all");
    for (gpu, allowed_size, excess_size) in
        [(0, "512Mi", "1Gi"), (1, "15Gi", "16Gi"), (2, "2Gi", "1Gi")]
    {
        let output = cluster.try_run_shell(
            &format!(
                "kubectl exec all -- gpu-probe allocate --gpu {gpu} {allowed_size} {excess_size}"
            ),
            "",
        );
        assert_contains(
            output.as_ref().unwrap_err(),
            &format!("allocated {allowed_size}"),
        );
        assert_contains(&output.unwrap_err(), OUT_OF_MEMORY);
    }
    cluster.start_workload(
        "four",
        json!({"deviceClassName": "gpu.kerf.dev", "count": 4}),
    );
    assert!(
        !cluster
            .run_shell("kubectl exec four -- cat /proc/1/maps /proc/mounts")
            .contains("/usr/lib/kerf")
    );
}

pub fn corrupt_limiter_is_replaced_or_prepare_fails(cluster: &Cluster) {
    let library = format!("{PLUGIN_DIR}/libkerf.so");
    for (name, corruption_script) in [
        ("first", ":"),
        ("missing", "rm $0"),
        ("empty", "rm $0; touch $0"),
    ] {
        cluster.run_shell(&format!("sh -c '{corruption_script}' {library}"));
        assert_contains(
            &cluster.start_workload(name, build_share_request("1Gi", 0)),
            ", 1024 MiB\n",
        );
    }
    cluster.run_shell(&format!("rm {library}; mkdir {library}"));
    cluster.create_objects(&build_workload("directory", build_share_request("1Gi", 0)));
    cluster.wait_for_event("the limiter cannot be injected");
    assert_contains(
        &cluster.start_workload("whole", build_gpu_request()),
        "no limits",
    );
}

#[test]
fn oversized_usage_file_is_truncated_and_affects_no_other_claim() {
    let cluster = Cluster::start("--gpus t4:1 --set driver.reclaimInterval=200ms");
    cluster.start_workload("corrupting", build_share_request("1Gi", 0));
    cluster.start_workload("other", build_share_request("1Gi", 0));
    cluster.run_shell("kubectl exec corrupting -- sh -c 'head -c 50000000 /dev/urandom | tee /usr/lib/kerf/claims/*/ledger >/dev/null'");
    cluster.wait_for_output(
        "test $(du -sm --exclude=gpu.kerf.dev_hook /run/kerf | cut -f1) -le 5 && echo small",
        "small",
    );
    assert_contains(
        &cluster
            .try_run_shell("kubectl exec corrupting -- gpu-probe allocate 1Mi", "")
            .unwrap_err(),
        "ledger is damaged",
    );
    cluster.run_shell(
        "kubectl exec other -- gpu-probe allocate 512Mi; kubectl delete pod corrupting other",
    );
    assert_eq!(cluster.list_claim_files(), "");
}

#[test]
fn chart_can_replace_limiter_with_hami_library() {
    let cluster = Cluster::start("--gpus t4:1 --set limiter.hamiLibrary=/run/vgpu/libvgpu.so");
    let claim = cluster.create_preallocated_claim("early", "gpu-0", Some("1Gi"));
    for (corruption_script, expected_error) in [
        ("mkdir /run/vgpu", "No such file"),
        ("touch $0", "not a shared library"),
        ("rm $0; mkdir $0", "Is a directory"),
    ] {
        cluster.run_shell(&format!("sh -c '{corruption_script}' /run/vgpu/libvgpu.so"));
        assert_contains(
            &cluster.call_driver("prepare", &claim).unwrap_err(),
            expected_error,
        );
    }
    // Any shared library verifies the injection. The behaviour of HAMi's library is out of scope.
    let driver = StubDriver::new("");
    let stub_library = driver.compile("wrapper.c", "wrapper.so", "-shared -fPIC");
    cluster.run_shell(&format!(
        "rmdir /run/vgpu/libvgpu.so; install {} /run/vgpu/libvgpu.so",
        stub_library.display()
    ));
    assert_contains(
        &cluster.start_workload("job", build_share_request("3000Mi", 30)),
        "CUDA_DEVICE_MEMORY_LIMIT_0=3000m",
    );
    let memory_maps = cluster.run_shell("kubectl exec job -- cat /proc/1/maps");
    assert!(
        memory_maps.contains("/usr/local/vgpu/libvgpu.so") && !memory_maps.contains("libkerf"),
        "{memory_maps}"
    );
    cluster.run_shell(
        "kubectl exec job -- sh -c 'echo >$CUDA_DEVICE_MEMORY_SHARED_CACHE && touch /tmp/vgpulock/lock'",
    );
}

/// This kernel may lack SELinux, so the test provides only the file from which the driver reads its mode.
#[test]
fn selinux_share_files_are_labelled_or_prepare_fails() {
    let cluster = Cluster::start("--gpus t4:2");
    let claim = cluster.create_preallocated_claim("unlabelled", "gpu-1", Some("1Gi"));
    cluster.run_shell("mount --mkdir -t tmpfs fs /run/fs; mount --make-private /run/fs; mkdir /run/fs/{cgroup,selinux}
                echo 1 >/run/fs/selinux/enforce; mount --rbind {/sys,/run}/fs/cgroup; mount --rbind /run/fs /sys/fs");
    cluster.start_workload("job", select_gpu(0, build_share_request("1Gi", 0)));
    let print_labels = "import os, sys; print(*(os.getxattr(path, 'security.selinux').decode() for path in sys.argv[1:]))";
    let labels = cluster.run_shell(&format!(
        "python3 -c \"{print_labels}\" /run/kerf/*/claims/*/{{limits,ledger}}"
    ));
    assert_eq!(
        labels
            .matches("system_u:object_r:container_file_t:s0")
            .count(),
        2,
        "{labels}"
    );
    let mounts = cluster.run_shell("kubectl exec job -- cat /proc/mounts");
    for path in ["/etc/ld.so.preload", "/usr/lib/kerf/libkerf.so"] {
        assert_contains(
            mounts.lines().rfind(|line| line.contains(path)).unwrap(),
            " overlay ro",
        );
    }

    // ramfs has no extended attributes. It has no fallocate either, so the usage file must already exist.
    let directory = format!("/run/kerf/gpu.kerf.dev/claims/{}", claim.uid());
    cluster.run_shell(&format!(
        "mount --mkdir -t ramfs claim {directory}; truncate --size=32K {directory}/ledger"
    ));
    assert_contains(
        &cluster.call_driver("prepare", &claim).unwrap_err(),
        "SELinux is enforcing",
    );
    assert!(!cluster.run_shell("ls /run/cdi").contains(claim.uid()));
}
