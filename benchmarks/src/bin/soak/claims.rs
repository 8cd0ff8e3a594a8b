//! Simulates the kubelet and a scheduler that allocates at random, so that only the driver prevents conflicts.

use std::time::Duration;

use anyhow::Context;
use fastrand::Rng;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kerf_api::{GpuDevice, GpuIndex};
use kerf_fixtures::gpus::build_h100_mig;
use kerf_proto::dra::Claim;
use kerf_tests::objects;
use kube::{Api, ResourceExt, api::Patch};
use serde_json::{Value, from_value, json};
use tokio::time::{sleep, timeout};

use crate::context::{SoakContext, ignore_status_code, retry};

struct Allocation {
    kind: &'static str,
    devices: Vec<String>,
}

/// Each kind of claim mostly uses its own GPUs. Otherwise, their MIG modes would change constantly.
fn generate_allocation(rng: &mut Rng) -> Allocation {
    let mut choose_gpu = |preferred: std::ops::Range<u32>| {
        GpuIndex(if rng.u8(..25) == 0 {
            rng.u32(..8)
        } else {
            rng.u32(preferred)
        })
    };
    let partitioned = choose_gpu(0..2);
    let shared = choose_gpu(2..4);
    let whole = choose_gpu(4..6);
    let size = format!("{}Mi-{}c", rng.u32(1..45) * 1000, rng.u8(..6) * 10);
    let format_share_name = |gpu| {
        GpuDevice::Share(size.parse().expect("invalid share size"), 0).to_device_name(gpu, "")
    };
    let (kind, devices) = match rng.u8(..20) {
        0..9 => ("share", vec![format_share_name(shared)]),
        9..11 => (
            "shares of two GPUs",
            vec![
                format_share_name(GpuIndex(2)),
                format_share_name(GpuIndex(3)),
            ],
        ),
        11..15 => ("whole GPU", vec![whole.to_string()]),
        15..19 => {
            let placements = Vec::from_iter(build_h100_mig().list_placements());
            let gpu_device = GpuDevice::Partition(placements[rng.usize(..placements.len())]);
            (
                "partition",
                vec![gpu_device.to_device_name(partitioned, "any")],
            )
        }
        _ => ("admin access", vec![GpuIndex(rng.u32(..8)).to_string()]),
    };
    Allocation { kind, devices }
}

pub async fn run_worker(context: &SoakContext, mut rng: Rng) -> anyhow::Result<()> {
    loop {
        let Allocation { kind, devices } = generate_allocation(&mut rng);
        context
            .track_lifecycle(kind, run_lifecycle(context, kind, &devices, rng.fork()))
            .await?;
    }
}

async fn run_lifecycle(
    context: &SoakContext,
    kind: &str,
    devices: &[String],
    mut rng: Rng,
) -> anyhow::Result<bool> {
    let claims = Api::<ResourceClaim>::default_namespaced(context.client.clone());
    let name = format!("claim-{:x}", rng.u64(..));
    let build_result = |device: &String| {
        let mut result =
            objects::build_allocation_status(device, None)["allocation"]["devices"]["results"][0]
                .take();
        result["adminAccess"] = json!((kind == "admin access").then_some(true));
        result
    };
    let mut claim = objects::build_claim(&name, &[objects::build_gpu_request()]);
    claim["metadata"]["labels"] = json!({"soak": ""});
    let claim = from_value(claim)?;
    let results = Value::from_iter(devices.iter().map(build_result));
    let allocation =
        Patch::Merge(json!({"status": {"allocation": {"devices": {"results": results}}}}));
    retry("a claim", async || {
        ignore_status_code(409, claims.create(&Default::default(), &claim).await)
    })
    .await?;
    let stored = retry("an allocation", async || {
        Ok(claims
            .patch_status(&name, &Default::default(), &allocation)
            .await?)
    })
    .await?;
    let claim = Claim {
        namespace: "default".into(),
        name: name.clone(),
        uid: stored.uid().context("the claim has no UID")?,
    };

    let was_prepared = matches!(
        timeout(Duration::from_secs(45), context.kubelet.prepare(&claim)).await,
        Ok(Ok(_))
    );
    sleep(Duration::from_millis(if was_prepared {
        rng.u64(..60)
    } else {
        100
    }))
    .await;
    if rng.u16(..300) == 0 {
        context.increment_counter("unprepare skipped");
    } else {
        retry(&format!("{devices:?} to be unprepared"), async || {
            context.kubelet.unprepare(&claim).await
        })
        .await?;
    }
    retry("the claim's deletion", async || {
        ignore_status_code(404, claims.delete(&name, &Default::default()).await)
    })
    .await?;
    Ok(was_prepared)
}
