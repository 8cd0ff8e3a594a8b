//! Lists a GPU's current and past faults.

use kerf_planner::display::SerializedName;
use serde_json::json;

use crate::{
    arguments::GpuTargetArgs,
    client::{ClusterClient, TargetGpu},
    output::{self, Format, sanitize},
};

pub async fn run(
    cluster: &ClusterClient,
    target: &GpuTargetArgs,
    format: Option<Format>,
) -> anyhow::Result<()> {
    let TargetGpu { node, index } = cluster.find_gpu(target).await?;
    let health = node
        .status
        .as_ref()
        .and_then(|status| status.health.get(&index))
        .cloned()
        .unwrap_or_default();
    let repair = node.spec.get_repair_spec(index, &health).repair;
    let report = json!({"state": health.state, "faults": health.faults, "history": health.history, "repair": repair});
    output::print(&output::render(format, &report, |_| {
        let past = health.history.iter().map(|fault| (fault, "over"));
        let present = health.faults.iter().map(|fault| (fault, "present"));
        let mut rows = Vec::from_iter(past.chain(present).map(|(fault, status)| {
            [
                fault.since.0.to_string(),
                status.into(),
                SerializedName(fault.action).to_string(),
                sanitize(&fault.to_string()),
            ]
        }));
        rows.sort_by(|a, b| a[0].cmp(&b[0]));
        let table = output::render_table(
            ["SINCE", "STATUS", "REMEDY", "FAULT"],
            rows,
            4,
            true,
            "No faults are on record.",
        )?;
        let step = repair.iter().map(|repair| {
            format!(
                "\nLast repair: {} since {}: {}\n",
                SerializedName(repair.step),
                repair.since.0,
                sanitize(&repair.message)
            )
        });
        Ok(table + &String::from_iter(step))
    })?)
}
