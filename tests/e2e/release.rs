//! The release artifacts, used from outside the checkout.

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    command::{build_command, get_repository_root, run_command},
    objects::{build_mig_request, build_pod_with_limits, build_share_request},
    wait::wait_until,
};
use serde_json::json;

const LIST_CLUSTER_OBJECTS: &str = "kubectl get resourceslices,deviceclasses,mutatingwebhookconfigurations,validatingwebhookconfigurations,validatingadmissionpolicies -o name
                    kubectl get clusterroles,clusterrolebindings -l app.kubernetes.io/name=kerf -o name";

#[test]
fn uninstall_strands_no_pod_and_release_artifacts_reinstall() {
    let cluster = Cluster::start("--gpus h100:2");
    let release_directory = tempfile::tempdir().unwrap();
    run_command(
        build_command(get_repository_root().join("deploy/release"))
            .arg(release_directory.path())
            .env("KERF_IMAGE", "released.local/kerf"),
    );
    let run_in_release_directory = |script: &str| {
        cluster.run_shell(&format!(
            "cd {}; {script}",
            release_directory.path().display()
        ))
    };
    let output = cluster.start_workload("survivor", build_share_request("1Gi", 0));
    cluster.start_workload("partition", build_mig_request("1g.10gb"));

    cluster.run_shell("helm uninstall kerf -n kerf-system");
    assert_eq!(
        (
            cluster.run_shell(LIST_CLUSTER_OBJECTS),
            cluster.probe_pod("survivor")
        ),
        (String::new(), output)
    );
    cluster.run_shell("kubectl delete pod survivor partition --timeout=150s");
    wait_until(
        || {
            cluster.run_shell("kubectl -n kerf-system get pods,jobs,secrets,leases -o name")
                + &cluster.list_claim_files()
        },
        String::is_empty,
    );
    cluster.wait_for_gpu_instances(0);

    run_in_release_directory(
        "sha256sum --check SHA256SUMS; ctr --namespace k8s.io images import kerf-image-*.tar; tar -xf kubectl-kerf-*.tar.gz",
    );
    run_in_release_directory(
        r#"grep -q "$(sha256sum <kubectl-kerf-*.tar.gz | cut -d' ' -f1)" krew.yaml"#,
    );
    for (install, remove) in [
        (
            "helm install kerf kerf-*.tgz -n kerf-system",
            "helm uninstall kerf -n kerf-system",
        ),
        (
            "kubectl apply --server-side --force-conflicts -f kerf-*.yaml",
            ":",
        ),
    ] {
        run_in_release_directory(install);
        cluster.run_shell("demo/lib/node await-kerf");
        assert_contains(
            &cluster.run_shell("kubectl -n kerf-system get daemonset -o wide"),
            "released.local/kerf:",
        );
        cluster.create_objects(&[build_pod_with_limits(
            "job",
            json!({"nvidia.com/gpumem": 3000}),
        )]);
        assert_contains(&cluster.probe_pod("job"), "share: 3000 MiB");
        assert_contains(
            &run_in_release_directory("./kubectl-kerf gpus"),
            "2.9/79.2Gi",
        );
        cluster.run_shell(&format!("kubectl delete pod job; {remove}"));
    }
}

#[test]
#[ignore = "a clean build takes minutes; `make release-check` runs it"]
fn cargo_install_builds_working_plugin() {
    let root = tempfile::tempdir().unwrap();
    let url = format!("file://{}", get_repository_root().display());
    run_command(build_command("cargo").current_dir(&root).args([
        "install",
        "--locked",
        "--debug",
        "--git",
        &url,
        "kubectl-kerf",
        "--root",
        ".",
    ]));
    let cluster = Cluster::start("--gpus t4:1");
    assert_contains(
        &cluster.run_shell(&format!("{}/bin/kubectl-kerf gpus", root.path().display())),
        "Tesla T4",
    );
}
