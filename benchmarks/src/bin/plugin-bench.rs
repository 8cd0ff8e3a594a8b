//! Times a scrape of a node with 100 shares, and the plugin on a cluster of 1,000 nodes. It runs on a fresh node.
//!
//! The other nodes are copies of its objects, with no kubelet behind them.

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt, stream};
use kerf_benchmarks::{
    report::{compute_median, print_row},
    shell::run_shell,
};
use kerf_tests::{
    command::try_run_command,
    objects::{
        NODE, build_allocation_status, build_claim, build_gpu_request, build_pod,
        build_share_request, build_workload,
    },
    wait::wait_until,
};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, Patch},
};
use serde_json::{Value, from_value, json};

const SHARE_COUNT: usize = 100;
const NODE_COUNT: usize = 1000;

fn measure_median(sample_count: usize, mut operation: impl FnMut()) -> Duration {
    let measure_once = |_| {
        let start_time = Instant::now();
        operation();
        start_time.elapsed()
    };
    compute_median((0..sample_count).map(measure_once).collect())
}

async fn create_object(client: &Client, object: Value) -> anyhow::Result<()> {
    let object: DynamicObject = from_value(object)?;
    let kind = ApiResource::from_gvk(&object.types.clone().unwrap_or_default().try_into()?);
    let name = object.metadata.name.clone().unwrap_or_default();
    let api = match &*kind.kind {
        "Pod" | "ResourceClaim" => {
            Api::<DynamicObject>::default_namespaced_with(client.clone(), &kind)
        }
        _ => Api::all_with(client.clone(), &kind),
    };
    api.create(&Default::default(), &object).await?;
    if let Some(status) = object.data.get("status").filter(|_| kind.kind != "Node") {
        api.patch_status(
            &name,
            &Default::default(),
            &Patch::Merge(json!({"status": status})),
        )
        .await?;
    }
    Ok(())
}

fn measure_scrape() -> anyhow::Result<()> {
    let pods = Vec::from_iter((0..SHARE_COUNT).flat_map(|index| {
        build_workload(&format!("share-{index}"), build_share_request("1Gi", 0))
    }));
    let list = json!({"apiVersion": "v1", "kind": "List", "items": pods})
        .to_string()
        .replace(r#""--hold""#, r#""allocate","64Mi","--hold""#);
    try_run_command(Command::new("kubectl").args(["create", "-f", "-"]), &list).unwrap();
    let address = run_shell(
        "kubectl -n kerf-system get pods -l app.kubernetes.io/component=driver -o 'jsonpath={..status.podIP}:8080'",
    )?;
    let count_claim_series = || {
        let mut connection = TcpStream::connect(&address).unwrap();
        let mut response = String::new();
        connection
            .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
            .and_then(|()| connection.read_to_string(&mut response))
            .unwrap();
        response
            .lines()
            .filter(|line| {
                line.starts_with("kerf_claim_memory_used_bytes") && !line.ends_with(" 0")
            })
            .count()
    };
    wait_until(count_claim_series, |count| *count == SHARE_COUNT);
    print_row(
        &format!("a scrape, with {SHARE_COUNT} running shares"),
        format!("{:.2?}", measure_median(201, || _ = count_claim_series())),
    );
    run_shell("kubectl delete pods,resourceclaims --all --wait=false").map(drop)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    measure_scrape()?;
    let client = Client::try_default().await?;
    let originals = run_shell(
        "kubectl get nodes,gpunodes,resourceslices -o json | jq -c '.items | map(.metadata |= {name})'",
    )?;
    let mut pending_pod = build_pod("waiting", &["waiting"]);
    pending_pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    create_object(
        &client,
        build_claim("waiting", &[build_share_request("100Gi", 0)]),
    )
    .await?;
    create_object(&client, pending_pod).await?;
    run_shell(
        "kubectl wait --for=condition=PodScheduled=False pod/waiting; kubectl -n kerf-system scale deployment kerf-controller --replicas=0",
    )?;
    // kube-controller-manager would create a DaemonSet pod for each node, and then mark the node NotReady.
    run_shell("demo/lib/node stop kube-controller-manager; demo/lib/node stop kube-scheduler")?;
    let build_node_objects = |index| {
        let name = format!("copy-{index}");
        let claims = (0..8).map(|gpu| {
            let mut claim = build_claim(&format!("{name}-{gpu}"), &[build_gpu_request()]);
            claim["status"] = build_allocation_status(&format!("gpu-{gpu}"), Some("40Gi"));
            claim["status"]["allocation"]["devices"]["results"][0]["pool"] = name.clone().into();
            claim
        });
        serde_json::from_str::<Vec<Value>>(&originals.replace(NODE, &name))
            .unwrap()
            .into_iter()
            .chain(Vec::from_iter(claims))
    };
    stream::iter((0..NODE_COUNT).flat_map(build_node_objects))
        .map(|object| create_object(&client, object))
        .buffer_unordered(16)
        .try_collect::<()>()
        .await?;
    for line in [
        "get resourceslices,resourceclaims -A -o json",
        "kerf gpus",
        "kerf explain waiting",
    ] {
        let run_kubectl = || {
            assert!(
                Command::new("kubectl")
                    .args(line.split(' '))
                    .stdout(Stdio::null())
                    .status()
                    .unwrap()
                    .success()
            )
        };
        print_row(
            &format!("kubectl {line}"),
            format!("{:.2?}", measure_median(3, run_kubectl)),
        );
    }
    Ok(())
}
