//! Explains why a pod is pending, by running the planner on a snapshot of the cluster. Read-only.

use std::{collections::BTreeSet, fmt, sync::Arc, time::Instant};

use k8s_openapi::api::core::v1::{Event, Pod};
use kerf_api::DriverName;
use kerf_planner::{
    actions::{EventReason, PendingReason},
    allocator::{list_subrequests, selects_driver},
    cache::{ClusterCache, GpuAmount, NamespacedName, NodeConstraints, PodSummary, has_started},
    clock::SystemClock,
    cycle::{Planner, PlannerSettings},
    keys::{CONTROLLER_NAME, QUOTA_GATE},
    nodes::NodeInfo,
};
use kube::{Api, ResourceExt, api::ListParams};
use serde::Serialize;

use crate::{
    api_error::has_status_code,
    client::{ClusterClient, find_driver_name, get_node_name, validate_name},
    output::{self, Format, format_mebibytes, sanitize},
};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Explanation {
    pod: String,
    cause: String,
    message: String,
    /// The free capacity of the pod's eligible nodes. Empty if the user may not list nodes.
    would_fit: Vec<String>,
    scheduler: Option<String>,
}

struct Diagnosis {
    cause: DiagnosisCause,
    message: String,
}

impl Diagnosis {
    fn new(cause: DiagnosisCause, message: impl Into<String>) -> Self {
        Self {
            cause,
            message: message.into(),
        }
    }
}

enum DiagnosisCause {
    /// Computed by the planner.
    Planned(PendingReason),
    /// Read from an event of the controller, which may be of another version.
    Recorded(String),
    Unknown,
    NotWaiting,
    NotTranslated,
    NoClaims,
    Gated,
    PrepareFailing,
    ControllerDown,
    Scheduler,
    MissingClaim,
    MissingClass,
}

impl fmt::Display for DiagnosisCause {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Planned(reason) => return write!(formatter, "{reason}"),
            Self::Recorded(reason) => reason,
            Self::Unknown => "Unknown",
            Self::NotWaiting => "NotWaiting",
            Self::NotTranslated => "NotTranslated",
            Self::NoClaims => "NoClaims",
            Self::Gated => "Gated",
            Self::PrepareFailing => "PrepareFailing",
            Self::ControllerDown => "ControllerDown",
            Self::Scheduler => "Scheduler",
            Self::MissingClaim => "MissingClaim",
            Self::MissingClass => "MissingClass",
        })
    }
}

pub async fn run(
    cluster: &ClusterClient,
    name: &str,
    watch: bool,
    format: Option<Format>,
) -> anyhow::Result<()> {
    validate_name(name)?;
    output::print_or_watch(watch, format, async || {
        let explanation = explain_pod(cluster, name).await?;
        output::render(format, &explanation, |_| {
            let mut lines = vec![
                format!("Pod:        {}", explanation.pod),
                format!("Cause:      {}", explanation.cause),
                format!("Why:        {}", explanation.message),
            ];
            lines.extend(
                explanation
                    .would_fit
                    .iter()
                    .enumerate()
                    .map(|(index, fit)| {
                        format!("{:<12}{fit}", if index == 0 { "Would fit:" } else { "" })
                    }),
            );
            lines.extend(
                explanation
                    .scheduler
                    .iter()
                    .map(|message| format!("Scheduler:  {message}")),
            );
            Ok(lines.iter().map(|line| sanitize(line) + "\n").collect())
        })
    })
    .await
}

async fn explain_pod(cluster: &ClusterClient, name: &str) -> anyhow::Result<Explanation> {
    let pod = Api::<Pod>::namespaced(cluster.client.clone(), &cluster.namespace)
        .get(name)
        .await?;
    let event_filter = ListParams::default().fields(&format!(
        "involvedObject.uid={}",
        pod.uid().unwrap_or_default()
    ));
    let mut events = Api::<Event>::namespaced(cluster.client.clone(), &cluster.namespace)
        .list(&event_filter)
        .await?
        .items;
    events.sort_by_key(|event| {
        (
            event.last_timestamp.clone(),
            event
                .resource_version()
                .and_then(|version| version.parse::<u64>().ok()),
        )
    });
    let conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    let scheduler = conditions
        .filter(|condition| condition.type_ == "PodScheduled" && condition.status == "False")
        .find_map(|condition| condition.message.clone());

    let mut would_fit = Vec::new();
    let pod_diagnosis = explain_from_pod(&pod, &events);
    let Diagnosis { cause, message } = match pod_diagnosis {
        Some(diagnosis) => diagnosis,
        None => match cluster.load_cache().await {
            Ok(cache) => {
                let driver = find_driver_name(cache.classes.values())?;
                let has_leader = cluster.has_leader().await.unwrap_or(true);
                would_fit = describe_free_capacity(&pod, &cache, &driver);
                let pod = pod.clone();
                let events = events.clone();
                tokio::task::spawn_blocking(move || explain_from_planner(&pod, cache, driver, has_leader, &events)).await?
            }
            Err(error) if has_status_code(&error, 403) => explain_from_events(&events).unwrap_or_else(|| {
                Diagnosis::new(DiagnosisCause::Unknown, "the controller has recorded no reason; if the pod stays pending, ask an administrator to run this command")
            }),
            Err(error) => return Err(error),
        },
    };
    Ok(Explanation {
        pod: format!("{}/{name}", cluster.namespace),
        cause: cause.to_string(),
        message,
        would_fit,
        scheduler,
    })
}

fn find_last_message<'a>(events: &'a [Event], reasons: &[&str]) -> Option<&'a str> {
    events
        .iter()
        .rfind(|event| {
            event
                .reason
                .as_deref()
                .is_some_and(|reason| reasons.contains(&reason))
        })?
        .message
        .as_deref()
}

/// Diagnoses the cases that need only the pod and its events.
fn explain_from_pod(pod: &Pod, events: &[Event]) -> Option<Diagnosis> {
    let spec = pod.spec.as_ref()?;
    let node = get_node_name(pod);
    let limits = spec
        .containers
        .iter()
        .chain(spec.init_containers.iter().flatten())
        .filter_map(|container| container.resources.as_ref()?.limits.as_ref());
    let untranslated = limits.flatten().find(|(name, amount)| {
        kerf_api::extended_resources::classify_resource(name).is_some() && amount.0 != "0"
    });
    let foreign_gate = spec
        .scheduling_gates
        .iter()
        .flatten()
        .find(|gate| gate.name != QUOTA_GATE);
    let phase = pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref())
        .unwrap_or_default();
    let failure = find_last_message(
        events,
        &[
            "FailedPrepareDynamicResources",
            EventReason::GpuStranded.as_str(),
        ],
    )
    .filter(|_| !has_started(pod));
    let injection =
        find_last_message(events, &["Failed"]).filter(|message| message.contains("CDI"));
    Some(match (untranslated, foreign_gate, failure.or(injection)) {
        _ if phase != "Pending" => Diagnosis::new(
            DiagnosisCause::NotWaiting,
            format!("the pod is {phase} on node {node}"),
        ),
        (Some((name, _)), ..) if node.is_empty() => Diagnosis::new(
            DiagnosisCause::NotTranslated,
            format!(
                "it asks a device plugin for {name}; once no node serves that, or its namespace has the label kerf.dev/translate=on, create it again"
            ),
        ),
        _ if spec.resource_claims.is_none() => Diagnosis::new(
            DiagnosisCause::NoClaims,
            "the pod has no claims, so it does not wait for Kerf; see `kubectl describe pod`",
        ),
        (_, Some(gate), _) => Diagnosis::new(
            DiagnosisCause::Gated,
            format!(
                "it has the scheduling gate {}, which is not Kerf's",
                gate.name
            ),
        ),
        (.., Some(reason)) => Diagnosis::new(
            DiagnosisCause::PrepareFailing,
            format!(
                "node {node} cannot prepare its claims, and tries again about every 90 s: {reason}"
            ),
        ),
        _ if !node.is_empty() => Diagnosis::new(
            DiagnosisCause::NotWaiting,
            format!(
                "its claims are allocated, and it is starting on node {node}; see `kubectl describe pod`"
            ),
        ),
        _ => return None,
    })
}

fn explain_from_events(events: &[Event]) -> Option<Diagnosis> {
    let has_pending_reason = |event: &&Event| {
        PendingReason::ALL
            .iter()
            .any(|cause| event.reason.as_deref() == Some(cause.event_reason().as_str()))
    };
    let event = events.iter().rfind(has_pending_reason).filter(|event| {
        event
            .source
            .as_ref()
            .is_some_and(|source| source.component.as_deref() == Some(CONTROLLER_NAME))
    })?;
    Some(Diagnosis::new(
        DiagnosisCause::Recorded(event.action.clone().or(event.reason.clone())?),
        event.message.clone()?,
    ))
}

fn explain_from_planner(
    pod: &Pod,
    mut cache: ClusterCache,
    driver: DriverName,
    has_leader: bool,
    events: &[Event],
) -> Diagnosis {
    let actions = Planner::new(
        driver.clone(),
        PlannerSettings::default(),
        Arc::new(SystemClock),
    )
    .run_cycle(&mut cache, Instant::now());
    let event = actions
        .events
        .iter()
        .find(|event| event.object.uid == pod.metadata.uid && event.pending_reason.is_some());
    let is_admitted = actions
        .pod_releases
        .iter()
        .any(|release| Some(&release.pod.uid) == pod.metadata.uid.as_ref());
    let needs_controller = is_admitted
        || event.is_some_and(|event| event.pending_reason == Some(PendingReason::Preparing));
    match event.and_then(|event| Some((event.pending_reason?, &event.message))) {
        _ if needs_controller && !has_leader => Diagnosis::new(DiagnosisCause::ControllerDown, "it waits for kerf-controller, which is not running; see `kubectl kerf doctor`"),
        Some((cause, message)) => Diagnosis::new(DiagnosisCause::Planned(cause), message),
        None if is_admitted => Diagnosis::new(DiagnosisCause::Planned(PendingReason::Preparing), find_last_message(events, &[EventReason::WaitingForGpu.as_str()]).unwrap_or("kerf-controller is about to create its claims, or to remove its scheduling gate")),
        None => find_missing_object(pod, &cache, &driver, events).unwrap_or_else(|| {
            Diagnosis::new(DiagnosisCause::Scheduler, "devices for it are published, so it waits for its scheduler, or for something other than GPUs")
        }),
    }
}

fn find_missing_object(
    pod: &Pod,
    cache: &ClusterCache,
    driver: &DriverName,
    events: &[Event],
) -> Option<Diagnosis> {
    let mut is_for_kerf = false;
    for name in PodSummary::from_pod(NamespacedName::from_object(pod), pod).claims {
        let Some(name) = name else {
            let reason = find_last_message(events, &["FailedResourceClaimCreation"])
                .unwrap_or("check that the template exists");
            return Some(Diagnosis::new(
                DiagnosisCause::MissingClaim,
                format!("a claim has not been made from its ResourceClaimTemplate: {reason}"),
            ));
        };
        let Some(claim) = cache.claims.get(&name) else {
            return Some(Diagnosis::new(
                DiagnosisCause::MissingClaim,
                format!("ResourceClaim {} does not exist; create it", name.name),
            ));
        };
        is_for_kerf |= claim.list_devices(driver).next().is_some();
        for subrequest in claim
            .pending_request
            .iter()
            .flat_map(|devices| devices.requests.iter().flatten())
            .flat_map(list_subrequests)
        {
            let Some(class) = cache.classes.get(&*subrequest.device_class_name) else {
                return Some(Diagnosis::new(
                    DiagnosisCause::MissingClass,
                    format!(
                        "DeviceClass {} does not exist; Kerf's are {driver} and {}",
                        subrequest.device_class_name,
                        driver.get_class_name("mig")
                    ),
                ));
            };
            is_for_kerf |= selects_driver(class, driver);
        }
    }
    (!is_for_kerf).then(|| {
        Diagnosis::new(
            DiagnosisCause::NoClaims,
            "none of its claims is for Kerf's devices; see `kubectl describe pod`",
        )
    })
}

fn describe_free_capacity(pod: &Pod, cache: &ClusterCache, driver: &DriverName) -> Vec<String> {
    let mut nodes = NodeInfo::list_from_cache(cache, driver);
    let node_constraints = pod.spec.as_ref().map(NodeConstraints::from_spec);
    nodes.retain(|node_info| {
        node_constraints
            .as_ref()
            .is_some_and(|node_constraints| node_constraints.matches_node(&node_info.node))
    });
    let mut whole = (0, "");
    let mut share = None;
    let mut profiles = BTreeSet::new();
    for node_info in &nodes {
        let capacities = Vec::from_iter(
            node_info
                .gpu_states
                .iter()
                .map(|gpu_state| gpu_state.compute_free_capacity()),
        );
        whole = whole.max((
            capacities
                .iter()
                .filter(|capacity| capacity.is_whole)
                .count(),
            node_info.name(),
        ));
        share = share.max(
            capacities
                .iter()
                .filter_map(|capacity| capacity.share)
                .max(),
        );
        profiles.extend(
            capacities
                .into_iter()
                .flat_map(|capacity| capacity.profiles),
        );
    }
    let fits = [
        (whole.0 > 0).then(|| format!("whole GPUs: up to {}, on node {}", whole.0, whole.1)),
        share.map(|GpuAmount { memory, cores }| {
            format!(
                "a share: up to {} and {cores} cores",
                format_mebibytes(memory)
            )
        }),
        (!profiles.is_empty())
            .then(|| format!("a partition: {}", Vec::from_iter(profiles).join(", "))),
    ];
    let fits = Vec::from_iter(fits.into_iter().flatten());
    if fits.is_empty() {
        vec!["nothing, on the nodes that match the pod".into()]
    } else {
        fits
    }
}
