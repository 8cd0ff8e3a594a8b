//! Checks an installation. Each finding comes with its fix.

mod control_plane;
mod finding;
mod nodes;

use serde_json::json;

use self::finding::{Check, Finding, Level};
use crate::{
    api_error::format_error,
    client::{ClusterClient, find_driver_name},
    output::{self, Format},
};

/// Returns whether no finding is an error.
pub async fn run(cluster: &ClusterClient, format: Option<Format>) -> anyhow::Result<bool> {
    let mut findings = control_plane::check_kubernetes(&cluster.version);
    if let Err(error) = run_checks(cluster, &mut findings).await {
        let mut check = Check::new("install");
        check.add_finding(
            Level::Error,
            None,
            format_error(&error),
            "install Kerf's chart, and run this as a cluster administrator",
        );
        findings.extend(check.findings);
    }
    let text = |is_wide| {
        Ok(findings
            .iter()
            .map(|finding| finding.render(is_wide))
            .collect())
    };
    // The exit code must report the result even if stdout is closed.
    let _ = output::print(&output::render(format, &json!({"items": findings}), text)?);
    Ok(findings.iter().all(|finding| finding.level != Level::Error))
}

async fn run_checks(cluster: &ClusterClient, findings: &mut Vec<Finding>) -> anyhow::Result<()> {
    let (cache, drivers) =
        tokio::try_join!(cluster.load_inventory(""), cluster.list_driver_pods())?;
    let driver = find_driver_name(cache.classes.values())?;
    let setups = cluster.query_drivers(&drivers, "setup").await;
    findings.extend(control_plane::check_definitions(cluster).await?);
    findings.extend(control_plane::check_feature_gates(&cache));
    findings.extend(control_plane::check_controller(cluster).await?);
    findings.extend(control_plane::check_webhook(cluster).await?);
    findings.extend(
        tokio::task::spawn_blocking({
            let cache = cache.clone();
            move || control_plane::check_classes(&cache, &driver)
        })
        .await?,
    );
    findings.extend(nodes::check_drivers(&drivers, &setups));
    findings.extend(nodes::check_kubelets(&cache));
    findings.extend(nodes::check_driver_roots(&setups));
    findings.extend(nodes::check_runtimes(&cache, &drivers, &setups));
    findings.extend(nodes::check_plugin_conflicts(&cache));
    findings.extend(nodes::check_persistence(&setups));
    findings.extend(nodes::check_fabric(&cache));
    findings.extend(nodes::check_health(&cache));
    Ok(())
}
