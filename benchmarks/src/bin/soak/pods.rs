//! Real pods, through the webhook, the scheduler, the kubelet and containerd.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fastrand::Rng;
use k8s_openapi::api::{
    core::v1::{Event, Pod},
    resource::v1::ResourceClaimTemplate,
};
use kerf_tests::objects::{
    self, add_selector, build_gpu_request, build_mig_request, build_share_request,
};
use kube::{
    Api,
    api::{DeleteParams, ListParams, Patch},
};
use serde_json::{Value, from_value, json};
use tokio::time::sleep;

use crate::context::{SoakContext, ignore_status_code, retry, retry_until};

/// Each kind of pod, with the text that its output must contain.
const POD_KINDS: [(&str, &str); 4] = [
    ("whole", "whole GPU: no limits"),
    ("share", ", 3000 MiB"),
    ("partition", "partition: 2g.20gb"),
    ("hami", ", 5000 MiB"),
];

struct Manifests {
    template: Option<Value>,
    pod: Value,
}

fn build_manifests(kind: &str, name: &str) -> Manifests {
    let request = match kind {
        "whole" => build_gpu_request(),
        "share" => build_share_request("3000Mi", 20),
        "partition" => build_mig_request("2g.20gb"),
        _ => {
            return Manifests {
                template: None,
                pod: objects::build_pod_with_limits(
                    name,
                    json!({"nvidia.com/gpu": "1", "nvidia.com/gpumem": "5000"}),
                ),
            };
        }
    };
    let mut pod = objects::build_pod(name, &["gpu"]);
    pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimTemplateName": kind}]);
    Manifests {
        template: Some(objects::build_claim_template(
            kind,
            add_selector(request, "device.attributes['gpu.kerf.dev'].index >= 5"),
        )),
        pod,
    }
}

pub async fn run_worker(context: &SoakContext, mut rng: Rng) -> anyhow::Result<()> {
    loop {
        let (kind, expected_output) = POD_KINDS[rng.usize(..POD_KINDS.len())];
        let name = format!("pod-{:x}", rng.u64(..));
        let lifecycle_future = async {
            run_lifecycle(context, kind, &name, expected_output, rng.fork())
                .await
                .context(format!("{kind} {name}"))
        };
        context
            .track_lifecycle(&format!("pod, {kind}"), lifecycle_future)
            .await?;
    }
}

async fn run_lifecycle(
    context: &SoakContext,
    kind: &str,
    name: &str,
    expected_output: &str,
    mut rng: Rng,
) -> anyhow::Result<bool> {
    let pods = Api::<Pod>::default_namespaced(context.client.clone());
    let Manifests { template, mut pod } = build_manifests(kind, name);
    if let Some(template) = template
        .map(from_value::<ResourceClaimTemplate>)
        .transpose()?
    {
        let templates = Api::default_namespaced(context.client.clone());
        retry("a template", async || {
            ignore_status_code(409, templates.create(&Default::default(), &template).await)
        })
        .await?;
    }
    pod["metadata"]["labels"] = json!({"soak": ""});
    let pod = from_value(pod)?;
    retry("the pod's creation", async || {
        ignore_status_code(409, pods.create(&Default::default(), &pod).await)
    })
    .await?;

    let output = wait_for_output(context, &pods, name).await?;
    ensure!(
        output
            .as_ref()
            .is_none_or(|output| output.contains(expected_output)),
        "the pod's output {output:?} lacks {expected_output:?}"
    );
    sleep(Duration::from_millis(rng.u64(..1000))).await;
    let is_forced = rng.u8(..4) == 0;
    is_forced.then(|| context.increment_counter("force-deleted"));
    let options = DeleteParams {
        grace_period_seconds: is_forced.then_some(0),
        ..Default::default()
    };
    retry("the pod's deletion", async || {
        ignore_status_code(404, pods.delete(name, &options).await)
    })
    .await?;
    retry_until("the pod's removal", async || {
        Ok(pods.get_opt(name).await?.is_none())
    })
    .await?;
    Ok(output.is_some())
}

/// Returns the pod's output, or `None` if the pod was evicted or reported as stranded.
async fn wait_for_output(
    context: &SoakContext,
    pods: &Api<Pod>,
    name: &str,
) -> anyhow::Result<Option<String>> {
    let events = Api::<Event>::default_namespaced(context.client.clone());
    let mut last_update_time = Instant::now();
    let stranded =
        ListParams::default().fields(&format!("involvedObject.name={name},reason=GpuStranded"));
    let poll_output = async || {
        let Some(pod) = pods
            .get_opt(name)
            .await?
            .filter(|pod| pod.metadata.deletion_timestamp.is_none())
        else {
            return Ok(None);
        };
        let status = pod.status.unwrap_or_default();
        if status.phase.as_deref() == Some("Running") {
            let output = pods.logs(name, &Default::default()).await?;
            ensure!(
                output.lines().count() > 1,
                "the pod has printed only {output:?}"
            );
            return Ok(Some(output));
        }
        if last_update_time.elapsed() > Duration::from_secs(5) {
            // Any update of the pod makes the kubelet retry a failed prepare without its 90 s backoff.
            let patch =
                json!({"metadata": {"annotations": {"retry": fastrand::u64(..).to_string()}}});
            pods.patch(name, &Default::default(), &Patch::Merge(patch))
                .await?;
            last_update_time = Instant::now();
            if !events.list(&stranded).await?.items.is_empty() {
                return Ok(None);
            }
        }
        anyhow::bail!("the pod's status is {}", json!(status))
    };
    retry("the pod to run", poll_output).await
}
