//! Requests a cordon, repair or drill, and prints its progress.

use std::pin::pin;

use anyhow::{Context, bail, ensure};
use futures::TryStreamExt;
use kerf_api::{
    GpuIndex,
    crd::GpuNode,
    health::{AdminRequests, HealthState, RepairStep},
};
use kerf_planner::display::SerializedName;
use kube::{
    Api, ResourceExt,
    api::Patch,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::json;
use tokio::time::timeout;

use crate::{
    api_error::format_error,
    arguments::GpuOperationArgs,
    client::{ClusterClient, TargetGpu},
    output::{Format, print, print_warning_once, sanitize},
};

#[derive(Clone, Copy)]
pub enum GpuOperation {
    Cordon(bool),
    Repair,
    Drill,
}

pub async fn run(
    cluster: &ClusterClient,
    args: &GpuOperationArgs,
    operation: GpuOperation,
    format: Option<Format>,
) -> anyhow::Result<()> {
    ensure!(
        format.is_none_or(|format| format == Format::Wide),
        "this prints progress as text; for JSON or YAML, use `history` afterwards"
    );
    cluster.check_installed().await?;
    let TargetGpu { node, index } = cluster.find_gpu(&args.target).await?;
    let name = node.name_any();
    let previous = node.spec.requests.get(&index).copied().unwrap_or_default();
    let increment = |number: Option<i64>| Some(number.unwrap_or_default().wrapping_add(1));
    let (requested, operation_name) = match operation {
        GpuOperation::Cordon(is_on) => (
            AdminRequests {
                cordon: Some(is_on),
                ..AdminRequests::default()
            },
            if is_on { "cordon" } else { "uncordon" },
        ),
        GpuOperation::Repair => (
            AdminRequests {
                repair: increment(previous.repair),
                ..AdminRequests::default()
            },
            "repair",
        ),
        GpuOperation::Drill => (
            AdminRequests {
                drill: increment(previous.drill),
                ..AdminRequests::default()
            },
            "drill",
        ),
    };
    let nodes = Api::<GpuNode>::all(cluster.client.clone());
    nodes
        .patch(
            &name,
            &Default::default(),
            &Patch::Merge(json!({"spec": {"requests": {index.0.to_string(): requested}}})),
        )
        .await?;
    print(&format!("{name}/{index}: {operation_name} requested\n"))?;
    if !matches!(operation, GpuOperation::Cordon(_))
        && cluster
            .has_leader()
            .await
            .is_ok_and(|has_leader| !has_leader)
    {
        print_warning_once(
            "warning: no kerf-controller is leading, so the GPU stays out of service until one is"
                .into(),
        );
    }
    if !args.wait {
        return Ok(());
    }
    let mut progress = Progress {
        index,
        operation,
        requested,
        printed_status: get_repair_status(&node, index)
            .filter(|status| status.step == RepairStep::Returned),
        is_acknowledged: false,
    };
    let watch_progress = async {
        let mut changes = pin!(watcher::watch_object(nodes, &name).default_backoff());
        loop {
            let node = match changes.try_next().await {
                Ok(node) => node,
                Err(error) => {
                    print_warning_once(format!(
                        "warning: cannot watch the GpuNode, retrying: {}",
                        format_error(&error.into())
                    ));
                    continue;
                }
            };
            if let Some(final_state) =
                progress.observe(&node.flatten().context("the GpuNode was deleted")?)?
            {
                return print(&format!("{name}/{index}: {}\n", sanitize(&final_state)));
            }
        }
    };
    timeout(args.timeout.into(), watch_progress)
        .await
        .unwrap_or_else(|_| {
            let hint = if progress.is_acknowledged {
                ""
            } else {
                "the node's driver has not acknowledged the request, so try `kubectl kerf doctor`; "
            };
            bail!(
                "not done within {}; {hint}the request remains in effect",
                args.timeout
            )
        })
}

#[derive(PartialEq)]
struct RepairStatus {
    step: RepairStep,
    message: String,
}

fn get_repair_status(node: &GpuNode, index: GpuIndex) -> Option<RepairStatus> {
    node.spec
        .repairs
        .get(&index)?
        .repair
        .as_ref()
        .map(|repair| RepairStatus {
            step: repair.step,
            message: repair.message.clone(),
        })
}

struct Progress {
    index: GpuIndex,
    operation: GpuOperation,
    requested: AdminRequests,
    printed_status: Option<RepairStatus>,
    is_acknowledged: bool,
}

impl Progress {
    /// Prints any new repair step. Returns the GPU's final state once the operation has finished.
    fn observe(&mut self, node: &GpuNode) -> anyhow::Result<Option<String>> {
        let health = node
            .status
            .as_ref()
            .and_then(|status| status.health.get(&self.index))
            .context("the GPU is no longer in the GpuNode's status")?;
        self.is_acknowledged = match self.operation {
            GpuOperation::Cordon(_) => health.observed_requests.cordon == self.requested.cordon,
            GpuOperation::Repair => health.observed_requests.repair == self.requested.repair,
            GpuOperation::Drill => health.observed_requests.drill == self.requested.drill,
        };
        if !self.is_acknowledged {
            return Ok(None);
        }
        let state = match health.state {
            HealthState::Healthy => "in service".into(),
            HealthState::Cordoned => "cordoned".into(),
            other => format!("{other}, because {}", health.describe_state()),
        };
        if matches!(self.operation, GpuOperation::Cordon(_)) {
            return Ok(Some(state));
        }
        let repair = node
            .spec
            .repairs
            .get(&self.index)
            .and_then(|repair_spec| repair_spec.repair.as_ref());
        let repair_status = get_repair_status(node, self.index);
        if let Some(RepairStatus { step, message }) = repair_status
            .as_ref()
            .filter(|_| repair_status != self.printed_status)
        {
            print(&format!(
                "  {}: {}\n",
                SerializedName(step),
                sanitize(message)
            ))?;
        }
        self.printed_status = repair_status;
        match repair.map(|repair| {
            (
                repair.step,
                repair.request == health.observed_requests.repair,
            )
        }) {
            Some((RepairStep::Retired, true)) => bail!("the GPU is retired"),
            Some((RepairStep::AwaitingReboot, true)) => bail!("the GPU needs a reboot of its node"),
            _ => Ok((health.list_faults_to_repair().next().is_none()
                && ![HealthState::Quarantined, HealthState::Retired].contains(&health.state))
            .then_some(state)),
        }
    }
}
