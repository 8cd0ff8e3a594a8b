//! The driver's claim checkpoints, under conflicting allocations, crashes and disk errors.

use kerf_tests::{
    assertions::assert_contains,
    cluster::{Cluster, PLUGIN_DIR, PreallocatedClaim, build_pid_query},
    objects::{
        build_allocation_status, build_gpu_request, build_pod, build_share_request, select_gpu,
    },
    wait::wait_until,
};
use serde_json::json;

pub fn prepare_rejects_gpu_in_use_and_names_its_claim(cluster: &Cluster) {
    let [first, second] =
        ["first", "second"].map(|name| cluster.create_preallocated_claim(name, "gpu-0", None));
    let devices = cluster.call_driver("prepare", &first).unwrap();
    assert_eq!(cluster.call_driver("prepare", &first).unwrap(), devices);
    assert_contains(
        &cluster.call_driver("prepare", &second).unwrap_err(),
        "gpu-0 is in use by claim default/first",
    );
    cluster.call_driver("unprepare", &first).unwrap();
    cluster.call_driver("prepare", &second).unwrap();
}

#[test]
fn concurrent_prepares_never_overcommit_even_after_restart() {
    let cluster = Cluster::start("--gpus a30:1");
    let claims = ["a", "b", "c"]
        .map(|name| cluster.create_preallocated_claim(name, "gpu-0", Some("12000Mi")));
    let results = cluster.call_driver_concurrently("prepare", &claims.each_ref());
    let errors: Vec<_> = results
        .iter()
        .filter_map(|result| result.as_ref().err())
        .collect();
    assert_eq!(errors.len(), 1, "{results:?}");
    assert_contains(errors[0], "gpu-0 would be overcommitted");
    assert_eq!(
        errors[0].matches("claim default/").count(),
        2,
        "{}",
        errors[0]
    );
    cluster.crash_driver();
    assert_eq!(
        cluster.call_driver_concurrently("prepare", &claims.each_ref()),
        results
    );
}

#[test]
fn force_deleted_pod_keeps_gpu_until_stopped() {
    let cluster = Cluster::start("--gpus h100:1 --set driver.reclaimInterval=100ms");
    let mut unresponsive_pod = build_pod("unresponsive", &["unresponsive"]);
    unresponsive_pod["spec"]["containers"][0]["command"] = json!(["sleep", "inf"]);
    cluster.create_objects(&[
        kerf_tests::objects::build_claim("unresponsive", &[build_gpu_request()]),
        unresponsive_pod,
    ]);
    cluster.probe_pod("unresponsive");
    let next = cluster.create_preallocated_claim("next", "gpu-0", None);
    cluster.run_subcommand("stop kubelet");
    cluster.run_shell(
        "kubectl delete pod unresponsive --force; kubectl delete resourceclaim unresponsive",
    );

    // The removal of this orphaned checkpoint shows that the garbage collector has run twice.
    let marker = PreallocatedClaim("marker=marker".into());
    cluster.run_shell(&format!(r#"jq '.claim.uid = "marker" | .grants = []' {PLUGIN_DIR}/claims/*.json >/run/m; mv /run/m {PLUGIN_DIR}/claims/marker.json"#));
    cluster.run_shell(&format!("truncate -s 0 {PLUGIN_DIR}/claims.lock"));
    cluster.wait_for_event(&format!("({}), which no longer holds them", marker.uid()));
    assert_contains(
        &cluster.call_driver("prepare", &next).unwrap_err(),
        "claim default/unresponsive",
    );

    cluster.run_subcommand("start kubelet");
    wait_until(|| cluster.call_driver("prepare", &next), Result::is_ok).unwrap();
    assert!(
        cluster
            .try_run_shell("kubectl exec unresponsive -- true", "")
            .is_err()
    );
}

#[test]
fn orphaned_checkpoints_are_garbage_collected() {
    let cluster = Cluster::start("--gpus h100:3 --set driver.reclaimInterval=200ms");
    let claims = [
        ("deleted", "gpu-0"),
        ("deallocated", "gpu-1"),
        ("alive", "gpu-2"),
    ]
    .map(|(name, gpu)| cluster.create_preallocated_claim(name, gpu, None));
    assert!(
        cluster
            .call_driver_concurrently("prepare", &claims.each_ref())
            .iter()
            .all(Result::is_ok)
    );
    cluster.run_shell("kubectl delete resourceclaim deleted");
    cluster.set_claim_status("deallocated", json!({}));
    let remaining_files = wait_until(
        || cluster.list_claim_files(),
        |files| files.lines().count() == 2,
    );
    assert_eq!(
        remaining_files.matches(claims[2].uid()).count(),
        2,
        "{remaining_files}"
    );
}

pub fn reallocated_claim_gets_new_gpu(cluster: &Cluster) {
    let claim = cluster.create_preallocated_claim("moved", "gpu-0", None);
    cluster.call_driver("prepare", &claim).unwrap();
    cluster.set_claim_status("moved", json!({}));
    assert_contains(
        &cluster.call_driver("prepare", &claim).unwrap_err(),
        "not allocated",
    );
    cluster.set_claim_status("moved", build_allocation_status("gpu-1", None));
    assert_contains(&cluster.call_driver("prepare", &claim).unwrap()[0], "gpu-1");
    cluster
        .call_driver(
            "prepare",
            &cluster.create_preallocated_claim("next", "gpu-0", None),
        )
        .unwrap();

    assert_contains(
        &cluster
            .call_driver("prepare", &PreallocatedClaim("moved=another-uid".into()))
            .unwrap_err(),
        "has been deleted",
    );
    assert_contains(
        &cluster
            .call_driver("unprepare", &PreallocatedClaim("moved=../names".into()))
            .unwrap_err(),
        "is not a claim UID",
    );
}

pub fn corrupt_and_missing_checkpoints_are_rebuilt(cluster: &Cluster) {
    let output = [
        cluster.start_workload("a", select_gpu(0, build_gpu_request())),
        cluster.start_workload("b", select_gpu(1, build_share_request("50Gi", 0))),
    ];
    let conflicting_claims = [
        cluster.create_preallocated_claim("x", "gpu-0", None),
        cluster.create_preallocated_claim("y", "gpu-1", Some("50Gi")),
    ];
    let checkpoints = cluster.run_shell(&format!("cat {PLUGIN_DIR}/claims/*.json"));
    cluster.run_shell(&format!(
        "cd {PLUGIN_DIR}; set -- claims/*; truncate -s 20 $1 names.json; rm $2"
    ));
    cluster.crash_driver();

    assert_contains(
        &cluster
            .call_driver("prepare", &conflicting_claims[0])
            .unwrap_err(),
        "claim default/a",
    );
    assert_contains(
        &cluster
            .call_driver("prepare", &conflicting_claims[1])
            .unwrap_err(),
        "claim default/b",
    );
    cluster.wait_for_event("2 claim records were damaged or missing: 2 rebuilt");
    assert_eq!(
        cluster.run_shell(&format!("cat {PLUGIN_DIR}/claims/*.json")),
        checkpoints
    );
    assert_contains(&cluster.list_claim_files(), ".damaged");
    assert_eq!([cluster.probe_pod("a"), cluster.probe_pod("b")], output);
    cluster.run_shell("kubectl delete pod a b");
    assert_eq!(cluster.list_claim_files(), "");
}

/// Injects `fault` into each file system call that the driver makes during `operation`, one call per attempt.
fn inject_fault_at_every_step(
    cluster: &Cluster,
    operation: &str,
    claim: &PreallocatedClaim,
    fault: &str,
) {
    // strace counts each system call separately. The names with `?` exist on some architectures only.
    let system_calls = [
        "pwrite64",
        "?rename,?renameat",
        "?mkdir,?mkdirat",
        "?unlink",
        "unlinkat",
        "fdatasync",
        "fsync",
    ];
    let mut fault_count = 0;
    for call in system_calls {
        for occurrence in 1.. {
            if operation == "unprepare" {
                cluster.call_driver("prepare", claim).unwrap();
            }
            let pid = cluster.run_shell(&build_pid_query("driver"));
            let inject = format!("-e 'trace={call}' -e 'inject={call}:{fault}:when={occurrence}'");
            let tracer_pid = cluster.run_shell(&format!(
                "strace -f --detach-on=execve -o /dev/null {inject} -p {pid} &>/run/strace & echo $!"
            ));
            cluster.wait_for_output("cat /run/strace", "attached");
            let has_failed = cluster.call_driver(operation, claim).is_err();
            // On SIGTERM, strace hangs if the driver is spawning an NVML worker at that moment.
            cluster.run_shell(&format!(
                "kill -KILL {tracer_pid} || :; while kill -0 {tracer_pid}; do sleep 0.01; done; rm /run/strace"
            ));

            let files = cluster.list_claim_files();
            let has_checkpoint = files.contains(&format!("claims/{}.json", claim.uid()));
            assert!(
                has_checkpoint || !files.contains("/run/cdi"),
                "a CDI spec has no checkpoint, at {call} {occurrence}: {files}"
            );
            if has_failed && fault.contains("KILL") {
                cluster.wait_for_driver_replacement(&pid);
            }
            // Alternate between a kubelet that retries prepare and a pod that is deleted.
            if fault_count % 2 == 0 {
                cluster.call_driver("prepare", claim).unwrap();
                assert_contains(
                    &cluster.run_shell("jq -c . /run/cdi/*"),
                    "CUDA_DEVICE_MEMORY_LIMIT_0=1024m",
                );
            }
            assert!(
                cluster
                    .call_driver_concurrently("unprepare", &[claim, claim])
                    .iter()
                    .all(Result::is_ok)
            );
            assert_eq!(cluster.list_claim_files(), "", "at {call} {occurrence}");
            if !has_failed {
                break;
            }
            fault_count += 1;
        }
    }
    assert!(
        fault_count >= 7,
        "only {fault_count} steps of {operation} were reached"
    );
}

#[test]
fn crash_at_any_step_leaks_no_file() {
    let cluster = Cluster::start("--gpus h100:1");
    let claim = cluster.create_preallocated_claim("job", "gpu-0", Some("1Gi"));
    inject_fault_at_every_step(&cluster, "prepare", &claim, "signal=KILL");
    inject_fault_at_every_step(&cluster, "unprepare", &claim, "signal=KILL");
}

#[test]
fn disk_error_at_any_step_is_reported_and_retryable() {
    let cluster = Cluster::start("--gpus h100:1");
    let claim = cluster.create_preallocated_claim("job", "gpu-0", Some("1Gi"));
    inject_fault_at_every_step(&cluster, "prepare", &claim, "error=ENOSPC");
    inject_fault_at_every_step(&cluster, "unprepare", &claim, "error=EIO");
}
