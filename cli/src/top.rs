//! Lists each claim's current usage, as the drivers report it.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::Pod;
use kerf_api::driver_http::{ClaimUsage, Usage};
use kube::{Api, ResourceExt, api::ListParams};
use serde::Serialize;
use serde_json::json;

use crate::{
    api_error::{format_error, has_status_code},
    arguments::ListArgs,
    client::{ClusterClient, DriverResponse, get_node_name, warn_of_missing_drivers},
    output::{self, Format, format_mebibytes, format_optional, render_bar, sanitize},
};

#[derive(Serialize)]
struct Row {
    node: String,
    #[serde(flatten)]
    usage: ClaimUsage,
}

pub async fn run(
    cluster: &ClusterClient,
    list_args: &ListArgs,
    format: Option<Format>,
) -> anyhow::Result<()> {
    cluster.check_installed().await?;
    output::print_or_watch(list_args.watch, format, async || {
        let UsageReport { rows, is_complete } =
            collect_usage(cluster, list_args).await.map_err(|error| {
                match has_status_code(&error, 403) {
                true => error.context(
                    "this needs to list pods in all namespaces, and to get pods/proxy in Kerf's",
                ),
                false => error,
            }
            })?;
        output::render(format, &json!({"items": rows}), |is_wide| {
            let empty_message = match list_args.all_namespaces {
                _ if !is_complete => "No claims to show, but not every node has answered.".into(),
                _ if list_args.selector.is_some() => {
                    "No pod with those labels has a claim in use.".into()
                }
                true => "No claims are in use.".into(),
                false => format!("No claims are in use in namespace {}.", cluster.namespace),
            };
            let headers = [
                "NAMESPACE",
                "POD",
                "CLAIM",
                "DEVICE",
                "MEMORY",
                "CORES",
                "THROTTLED",
                "REFUSED",
                "NODE",
            ];
            let rows = rows.iter().map(format_cells);
            let column_count = if is_wide { 9 } else { 8 };
            if list_args.all_namespaces {
                return output::render_table(
                    headers,
                    rows.collect(),
                    column_count,
                    !list_args.no_headers,
                    &empty_message,
                );
            }
            let [_, headers @ ..] = headers;
            output::render_table(
                headers,
                rows.map(|[_, rest @ ..]| rest).collect(),
                column_count - 1,
                !list_args.no_headers,
                &empty_message,
            )
        })
    })
    .await
}

struct UsageReport {
    rows: Vec<Row>,
    /// Whether every node that may have claims has responded.
    is_complete: bool,
}

async fn collect_usage(
    cluster: &ClusterClient,
    list_args: &ListArgs,
) -> anyhow::Result<UsageReport> {
    let client = cluster.client.clone();
    let pods: Api<Pod> = if list_args.all_namespaces {
        Api::all(client)
    } else {
        Api::namespaced(client, &cluster.namespace)
    };
    let options = ListParams::default().labels(list_args.selector.as_deref().unwrap_or_default());
    let (pods, mut drivers) = tokio::try_join!(
        async { Ok(pods.list(&options).await?) },
        cluster.list_driver_pods()
    )?;
    let list_pods_with_claims = || {
        pods.iter().filter(|pod| {
            pod.spec
                .as_ref()
                .is_some_and(|spec| spec.resource_claims.is_some())
        })
    };
    let mut nodes: HashSet<_> = list_pods_with_claims()
        .map(get_node_name)
        .filter(|node| !node.is_empty())
        .collect();
    let names: HashSet<_> = list_pods_with_claims()
        .map(|pod| (pod.namespace().unwrap_or_default(), pod.name_any()))
        .collect();
    warn_of_missing_drivers(
        &drivers,
        nodes.iter().copied(),
        "their claims may be left out",
    );
    // During an upgrade, the older of a node's two drivers has the telemetry.
    drivers.retain(|driver| nodes.contains(get_node_name(driver)));
    drivers.sort_by_key(|driver| {
        (
            get_node_name(driver).to_owned(),
            driver.creation_timestamp(),
        )
    });
    drivers.dedup_by(|a, b| get_node_name(a) == get_node_name(b));
    let is_selected = |usage: &ClaimUsage| match list_args.selector {
        Some(_) => usage
            .pods
            .iter()
            .any(|pod| names.contains(&(usage.namespace.clone(), pod.clone()))),
        None => list_args.all_namespaces || usage.namespace == cluster.namespace,
    };
    let mut rows = Vec::new();
    for DriverResponse {
        node,
        result: response,
    } in cluster.query_drivers::<Usage>(&drivers, "usage").await
    {
        match response {
            Ok(usage) => {
                nodes.remove(node.as_str());
                rows.extend(
                    usage
                        .claims
                        .into_iter()
                        .filter(is_selected)
                        .map(|usage| Row {
                            node: node.clone(),
                            usage,
                        }),
                );
            }
            Err(error) if has_status_code(&error, 403) => return Err(error),
            Err(error) => output::print_warning_once(format!(
                "warning: node {node} is left out: {}",
                format_error(&error)
            )),
        }
    }
    rows.sort_by_cached_key(|Row { usage, .. }| {
        (
            usage.namespace.clone(),
            usage.pods.clone(),
            usage.claim.clone(),
            usage.device.clone(),
        )
    });
    Ok(UsageReport {
        rows,
        is_complete: nodes.is_empty(),
    })
}

fn format_cells(Row { node, usage }: &Row) -> [String; 9] {
    let used = usage.memory_used;
    let limit = usage.memory_limit;
    let cores_limit = usage
        .cores_limit
        .map_or_default(|cores_limit| format!("/{cores_limit}%"));
    [
        sanitize(&usage.namespace),
        format_optional(Some(sanitize(&usage.pods.join(","))).filter(|pods| !pods.is_empty())),
        sanitize(&usage.claim),
        sanitize(&usage.device),
        format!(
            "{} {}/{}",
            render_bar(used.unwrap_or_default().0, limit.0),
            format_optional(used.map(format_mebibytes)),
            format_mebibytes(limit)
        ),
        format_optional(usage.utilization.map(|percent| format!("{percent}%"))) + &cores_limit,
        format_optional(
            usage
                .throttled_seconds
                .map(|seconds| format!("{seconds:.1}s")),
        ),
        format_optional(usage.allocations_refused),
        node.clone(),
    ]
}
