//! A real Prometheus, with the chart's dashboard and alerts.

use kerf_tests::{
    assertions::assert_contains,
    cluster::Cluster,
    command::{TOOLS_DIRECTORY, get_repository_root},
    objects::{
        build_gpu_request, build_mig_request, build_pod_with_limits, build_share_request,
        build_workload, select_gpu,
    },
    wait::wait_until,
};
use serde_json::{Value, json};

fn build_script_workload(name: &str, request: Value, script: &str) -> [Value; 2] {
    let [claim, mut pod] = build_workload(name, request);
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    [claim, pod]
}

/// Starts Prometheus with the target labels that the PodMonitors set. Returns the driver's metrics address.
fn start_prometheus(cluster: &Cluster) -> String {
    let get_address = |component| {
        cluster.run_shell(&format!("kubectl -n kerf-system get pods -l app.kubernetes.io/component={component} -o 'jsonpath={{..status.podIP}}:8080'"))
    };
    let build_scrape_config = |component| {
        let labels = json!({"node": "node-0", "container": component, "namespace": "kerf-system", "pod": component});
        json!({"job_name": format!("kerf-{component}"), "honor_labels": true, "static_configs": [{"targets": [get_address(component)], "labels": labels}]})
    };
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [get_repository_root().join("deploy/helm/kerf/files/alerts.yaml")],
        "scrape_configs": [build_scrape_config("driver"), build_scrape_config("controller")],
    });
    let options = "--config.file=/run/prometheus.yaml --storage.tsdb.path=/run/prometheus --web.listen-address=127.0.0.1:9090";
    let start_script = format!(
        "cat >/run/prometheus.yaml; {}/prometheus/usr/bin/prometheus {options} &>/run/prometheus.log </dev/null &",
        TOOLS_DIRECTORY.display()
    );
    cluster
        .try_run_shell(&start_script, &config.to_string())
        .unwrap();
    get_address("driver")
}

fn query_prometheus(cluster: &Cluster, expression: &str) -> Vec<f64> {
    let response = cluster
        .try_run_shell(
            r#"busybox wget -qO- "http://127.0.0.1:9090/api/v1/query?query=$(jq -Rr @uri)""#,
            expression,
        )
        .unwrap_or_default();
    let results =
        serde_json::from_str::<Value>(&response).unwrap_or_default()["data"]["result"].take();
    results
        .as_array()
        .into_iter()
        .flatten()
        .map(|result| result["value"][1].as_str().unwrap().parse().unwrap())
        .collect()
}

#[track_caller]
fn wait_for_series(cluster: &Cluster, expression: &str) {
    wait_until(
        || (expression, query_prometheus(cluster, expression)),
        |(_, results)| !results.is_empty(),
    );
}

#[test]
fn per_claim_metrics_dashboard_and_alerts_return_data() {
    let cluster = Cluster::start("--gpus h100:4");
    let pods = [
        build_script_workload(
            "capped",
            select_gpu(0, build_share_request("2Gi", 20)),
            "exec gpu-probe compute 10m",
        ),
        build_script_workload(
            "uncapped",
            select_gpu(0, build_share_request("4Gi", 0)),
            "exec gpu-probe compute 10m --kernel 20ms",
        ),
        build_script_workload(
            "over-limit",
            select_gpu(0, build_share_request("3Gi", 0)),
            "gpu-probe allocate 4Gi; exec gpu-probe allocate 1Gi --hold",
        ),
        build_script_workload(
            "partition",
            select_gpu(1, build_mig_request("1g.10gb")),
            "exec gpu-probe allocate 2Gi --hold",
        ),
        build_script_workload(
            "whole",
            select_gpu(2, build_gpu_request()),
            "exec gpu-probe allocate 8Gi --hold",
        ),
    ];
    cluster.create_objects(&pods.concat());
    cluster.create_objects(&[build_pod_with_limits(
        "huge",
        json!({"nvidia.com/gpumem": 200_000}),
    )]);
    let driver_address = start_prometheus(&cluster);
    for expression in [
        r#"kerf_claim_memory_limit_bytes{namespace="default", pod="capped"} == 2 * 2^30"#,
        r#"kerf_claim_throttled_seconds_total{pod="capped"} > 0"#,
        r#"kerf_claim_utilization_ratio{pod="capped"} > 0.05 < 0.3"#,
        r#"kerf_claim_utilization_ratio{pod="uncapped"} > 0.5"#,
        r#"kerf_claim_utilization_ratio{pod="over-limit"} == 0"#,
        r#"kerf_claim_allocations_refused_total{pod="over-limit"} == 1"#,
        r#"kerf_claim_memory_used_bytes{pod="over-limit"} > 2^30 < 2 * 2^30"#,
        r#"kerf_claim_memory_used_bytes{pod="partition"} > 2 * 2^30 < 3 * 2^30"#,
        r#"kerf_claim_memory_used_bytes{pod="whole"} > 8 * 2^30"#,
        r#"absent(kerf_claim_utilization_ratio{pod="partition"})"#,
        r#"kerf_cluster_pods_pending{cause="TooLarge"} == 1"#,
    ] {
        wait_for_series(&cluster, expression);
    }
    assert_contains(
        &cluster.run_shell("kubectl kerf top | grep '^capped'"),
        "%/20%",
    );
    cluster.run_shell(&format!(
        "busybox wget -qO- http://{driver_address}/metrics | {}/prometheus/usr/bin/promtool check metrics",
        TOOLS_DIRECTORY.display()
    ));

    cluster.run_shell("gpu-sim fault 3 remap-failed; gpu-sim fault 2 drain");
    wait_for_series(
        &cluster,
        r#"ALERTS{alertname="KerfGpuRetired", alertstate="firing", gpu="gpu-3"}"#,
    );
    wait_for_series(
        &cluster,
        r#"absent(kerf_gpu_temperature_celsius{gpu="gpu-2"})"#,
    );
    let queries = cluster
        .run_shell("jq -r '.panels[].targets[]?.expr' deploy/helm/kerf/files/dashboard.json");
    for expression in queries.lines() {
        wait_for_series(
            &cluster,
            &expression
                .replace("$node", ".*")
                .replace("$namespace", ".*")
                .replace("$__rate_interval", "1m"),
        );
    }
    let names = cluster.run_shell("grep -o 'kerf_[a-z_]*' deploy/helm/kerf/files/alerts.yaml");
    names
        .lines()
        .for_each(|name| wait_for_series(&cluster, name));

    cluster.run_shell("kubectl delete pod over-limit; gpu-sim latency '*' 1h");
    wait_for_series(
        &cluster,
        r#"absent(kerf_claim_memory_limit_bytes{pod="over-limit"})"#,
    );
    wait_for_series(&cluster, r#"kerf_gpu_state{state="suspect"} == 1"#);
}
