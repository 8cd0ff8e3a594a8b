//! The chart's pre-delete hook, which leaves no objects behind and no pod stuck in `Terminating`.
//!
//! The kubelet cannot finish deleting a pod without the driver of its claims. So each node that
//! still has claims gets a Job that only unprepares claims, and exits after the last one.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Context;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    batch::v1::Job,
    coordination::v1::Lease,
    core::v1::{Node, Secret},
    resource::v1::{ResourceClaim, ResourceSlice},
};
use kerf_api::{DriverName, Lenient, crd::GpuNode};
use kerf_planner::keys::{CONTROLLER_NAME, REBOOT_CONDITION};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Patch},
    runtime::wait::delete::delete_and_finalize,
};
use serde_json::{from_value, json};
use tokio::time::timeout;
use tracing::{info, warn};

const DRIVER_DAEMON_SET: &str = "kerf-driver";
/// A pod on an unreachable node is never deleted.
const POD_DELETION_TIMEOUT: Duration = Duration::from_secs(45);

pub async fn run(client: Client, driver: &DriverName, namespace: &str) -> anyhow::Result<()> {
    let drivers = Api::<DaemonSet>::namespaced(client.clone(), namespace);
    let controllers = Api::<Deployment>::namespaced(client.clone(), namespace);
    let template = drivers
        .get_opt(DRIVER_DAEMON_SET)
        .await?
        .and_then(|set| set.spec)
        .map(|spec| spec.template);
    let foreground_deletion = DeleteParams::foreground();
    // The webhook configurations are deleted before the controller that serves them.
    remove_webhooks(&client).await?;
    let removal = futures::future::join(
        delete_and_finalize(drivers, DRIVER_DAEMON_SET, &foreground_deletion),
        delete_and_finalize(controllers, CONTROLLER_NAME, &foreground_deletion),
    );
    let _ = timeout(POD_DELETION_TIMEOUT, removal)
        .await
        .inspect_err(|_| warn!("some of Kerf's pods have not stopped"));
    let driver_slices = ListParams::default().fields(&format!("spec.driver={driver}"));
    Api::<ResourceSlice>::all(client.clone())
        .delete_collection(&Default::default(), &driver_slices)
        .await?;

    if let Some(pod) = template.and_then(|template| template.spec) {
        for node in list_nodes_with_claims(&client, driver).await? {
            let mut pod = pod.clone();
            pod.service_account_name = None;
            pod.service_account = None;
            pod.priority_class_name = None;
            pod.priority = None;
            pod.node_name = Some(node.clone());
            pod.restart_policy = Some("OnFailure".into());
            pod.containers.iter_mut().for_each(|container| {
                container
                    .args
                    .get_or_insert_default()
                    .push("--retiring".into())
            });
            let spec = json!({"ttlSecondsAfterFinished": 0, "backoffLimit": 1000, "template": {"spec": pod}});
            let job: Job =
                from_value(json!({"metadata": {"generateName": "kerf-retiring-"}, "spec": spec}))?;
            let created = Api::namespaced(client.clone(), namespace)
                .create(&Default::default(), &job)
                .await;
            info!(
                node,
                job = created
                    .with_context(|| format!("cannot create the retiring driver Job on {node}"))?
                    .name_any(),
                "created a Job to unprepare the remaining claims"
            );
        }
    }
    remove_controller_state(&client, namespace).await
}

async fn remove_webhooks(client: &Client) -> kube::Result<()> {
    let configurations = Api::<
        k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration,
    >::all(client.clone());
    for name in [CONTROLLER_NAME, "kerf-pods"] {
        ignore_not_found(configurations.delete(name, &Default::default()).await)?;
    }
    Ok(())
}

async fn list_nodes_with_claims(
    client: &Client,
    driver: &DriverName,
) -> kube::Result<BTreeSet<String>> {
    let claims = Api::<Lenient<ResourceClaim>>::all(client.clone())
        .list(&Default::default())
        .await?;
    let results = claims
        .into_iter()
        .filter_map(|claim| claim.0.status?.allocation?.devices?.results)
        .flatten();
    Ok(results
        .filter(|result| result.driver == driver.as_str())
        .filter_map(|result| result.pool.split('/').next().map(String::from))
        .collect())
}

/// GpuNodes, with their cordons and retirements, remain until their CustomResourceDefinition is
/// deleted.
async fn remove_controller_state(client: &Client, namespace: &str) -> anyhow::Result<()> {
    let patch = Patch::Strategic(
        json!({"status": {"conditions": [{"$patch": "delete", "type": REBOOT_CONDITION}]}}),
    );
    for node in Api::<GpuNode>::all(client.clone())
        .list(&Default::default())
        .await?
        .iter()
        .filter(|node| !node.spec.repairs.is_empty())
    {
        ignore_not_found(
            Api::<Node>::all(client.clone())
                .patch_status(&node.name_any(), &Default::default(), &patch)
                .await,
        )?;
    }
    ignore_not_found(
        Api::<Secret>::namespaced(client.clone(), namespace)
            .delete(CONTROLLER_NAME, &Default::default())
            .await,
    )?;
    Ok(ignore_not_found(
        Api::<Lease>::namespaced(client.clone(), namespace)
            .delete(CONTROLLER_NAME, &Default::default())
            .await,
    )?)
}

fn ignore_not_found<T>(result: kube::Result<T>) -> kube::Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        other => other.map(drop),
    }
}
