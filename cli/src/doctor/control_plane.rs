//! Checks of the API server, the controller and the DeviceClasses.

use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::Pod},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kerf_api::{
    DriverName, Gpu, GpuDevice, GpuIndex, ShareSize, Version,
    crd::{GpuNode, GpuPolicy, Rules},
    resource_slice::{self, Features, padding},
};
use kerf_planner::{
    allocator::{list_expressions, selects_driver},
    cache::ClusterCache,
    clock::SystemClock,
    selector::Selector,
};
use kube::{
    Api, CustomResourceExt, ResourceExt,
    api::{ListParams, PostParams},
};
use serde_json::{Value, from_value, json};

use super::finding::{Check, Finding, Level};
use crate::{
    api_error::format_error,
    client::{ClusterClient, KERF_LABEL_SELECTOR},
};

pub const MIN_KUBERNETES_VERSION: Version = Version(1, 34, 2);
const MAX_KUBERNETES_MINOR: u32 = 37;

/// Parses a version such as `v1.34.3-gke.100`.
pub fn parse_kubernetes_version(text: &str) -> Option<Version> {
    text.trim_start_matches('v')
        .split(['-', '+', '~'])
        .next()?
        .parse()
        .ok()
}

pub fn check_kubernetes(text: &str) -> Vec<Finding> {
    let mut check = Check::new("kubernetes");
    match parse_kubernetes_version(text) {
        Some(Version(1, minor, _)) if minor < MIN_KUBERNETES_VERSION.1 => check.add_finding(
            Level::Error,
            None,
            format!("{text} has no stable DRA"),
            format!("upgrade to {MIN_KUBERNETES_VERSION} or later"),
        ),
        Some(Version(1, minor, _)) if minor > MAX_KUBERNETES_MINOR => check.add_finding(
            Level::Warning,
            None,
            format!("{text} is newer than this release of Kerf knows"),
            "upgrade Kerf",
        ),
        _ => {}
    }
    check.into_findings(text)
}

/// Whether the `stored` schema has every field of the `expected` one.
fn has_fields(stored: &Value, expected: &Value) -> bool {
    let fields = expected["properties"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, field)| (&stored["properties"][name], field));
    let inner = ["items", "additionalProperties"]
        .into_iter()
        .filter_map(|key| Some((&stored[key], expected.get(key)?)));
    !stored.is_null()
        && fields
            .chain(inner)
            .all(|(stored, expected)| has_fields(stored, expected))
}

pub async fn check_definitions(cluster: &ClusterClient) -> anyhow::Result<Vec<Finding>> {
    let mut check = Check::new("definitions");
    let schema = |crd: &CustomResourceDefinition| {
        json!(crd.spec.versions[0].schema)["openAPIV3Schema"].take()
    };
    for expected in [GpuNode::crd(), GpuPolicy::crd()] {
        let stored = Api::all(cluster.client.clone())
            .get(&expected.name_any())
            .await?;
        if !has_fields(&schema(&stored), &schema(&expected)) {
            let fix = "Helm does not upgrade definitions, so run `kubectl apply --server-side --force-conflicts -f` on the chart's crds directory";
            check.add_finding(
                Level::Error,
                None,
                format!("{} is older than this plugin", expected.name_any()),
                fix,
            );
        }
    }
    Ok(check.into_findings("up to date"))
}

pub fn check_feature_gates(cache: &ClusterCache) -> Vec<Finding> {
    let check = Check::new("gates");
    let Some(Features {
        consumable_capacity,
        partitionable_devices,
        device_taints,
        ..
    }) = cache
        .gpu_nodes
        .values()
        .find_map(|node| Some(node.status.as_ref()?.features))
    else {
        return check.into_findings("not known until a node has GPUs");
    };
    let gates = [
        (
            "DRAConsumableCapacity",
            consumable_capacity,
            "shares need the controller",
        ),
        (
            "DRAPartitionableDevices",
            partitionable_devices,
            "each partition needs the controller",
        ),
        (
            "DRADeviceTaints",
            device_taints,
            "failed GPUs are unpublished",
        ),
    ];
    let states = gates.map(|(name, is_on, otherwise)| {
        if is_on {
            format!("{name} on")
        } else {
            format!("{name} off, so {otherwise}")
        }
    });
    check.into_findings(states.join("; "))
}

pub async fn check_controller(cluster: &ClusterClient) -> anyhow::Result<Vec<Finding>> {
    let mut check = Check::new("controller");
    let deployments = cluster
        .list::<Deployment>(ListParams::default().labels(KERF_LABEL_SELECTOR))
        .await?;
    let ready: i32 = deployments
        .iter()
        .filter_map(|deployment| deployment.status.as_ref()?.ready_replicas)
        .sum();
    if ready == 0 || !cluster.has_leader().await? {
        let namespace = deployments
            .first()
            .and_then(|deployment| deployment.namespace())
            .unwrap_or("kerf-system".into());
        let fix = format!(
            "see `kubectl -n {namespace} describe deployment kerf-controller` and its logs; controller.replicas must be 1 or more"
        );
        check.add_finding(
            Level::Error,
            None,
            "no replica is leading, so nothing is partitioned, translated or repaired",
            fix,
        );
    }
    Ok(check.into_findings(format!("leading; replicas ready: {ready}")))
}

/// Creates a pod in dry-run mode, with an extended resource that no device plugin advertises.
pub async fn check_webhook(cluster: &ClusterClient) -> anyhow::Result<Vec<Finding>> {
    let mut check = Check::new("webhook");
    let limits = json!({"nvidia.com/mig-0g.0gb": "1"});
    let pod: Pod = from_value(json!({
        "metadata": {"generateName": "kerf-doctor-"},
        "spec": {"containers": [{"name": "probe", "image": "probe", "resources": {"limits": limits}}]},
    }))?;
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), &cluster.namespace);
    let dry_run = PostParams {
        dry_run: true,
        ..Default::default()
    };
    match pods
        .create(&dry_run, &pod)
        .await
        .map_err(|error| format_error(&error.into()))
    {
        Ok(stored)
            if stored
                .spec
                .as_ref()
                .is_some_and(|spec| spec.resource_claims.is_some()) => {}
        Ok(_) => {
            let fix = "if the namespace has the label kerf.dev/translate=off, pick another with -n; otherwise the controller has not registered, so see its log";
            check.add_finding(
                Level::Warning,
                None,
                format!(
                    "a pod in namespace {} was not translated",
                    cluster.namespace
                ),
                fix,
            );
        }
        Err(reason) if reason.contains("failed calling webhook") => {
            check.add_finding(Level::Error, None, reason, "the controller must be running, and the API server must reach its pods on port 8443 through any firewall");
        }
        Err(reason) => check.add_finding(
            Level::Warning,
            None,
            format!("the dry run failed: {reason}"),
            "with -n, pick a namespace in which you may create a plain pod",
        ),
    }
    Ok(check.into_findings("a dry run was translated"))
}

/// Warns about a class that selects several kinds of device, since the scheduler allocates
/// whichever comes first.
pub fn check_classes(cache: &ClusterCache, driver: &DriverName) -> Vec<Finding> {
    let statuses = cache
        .gpu_nodes
        .values()
        .filter_map(|node| node.status.as_ref());
    let mut check = Check::new("classes");
    let features = statuses
        .clone()
        .next()
        .map_or_default(|status| status.features);
    let mut models = Vec::from_iter(
        statuses.flat_map(|status| status.gpus.values().map(|gpu_status| &gpu_status.gpu)),
    );
    models.sort_by_key(|gpu| &gpu.product_name);
    models.dedup_by_key(|gpu| &gpu.product_name);
    let build_device = |gpu: &Gpu, gpu_device| {
        resource_slice::build_device(GpuIndex(0), gpu, gpu_device, &Rules::default(), features)
    };
    let whole = Vec::from_iter(
        models
            .iter()
            .filter_map(|gpu| build_device(gpu, GpuDevice::Whole)),
    );
    let partitions = models.iter().flat_map(|gpu| {
        gpu.mig
            .iter()
            .flat_map(|mig| mig.list_placements())
            .filter_map(|placement| build_device(gpu, GpuDevice::Partition(placement)))
    });
    let shares = models
        .iter()
        .filter(|_| !features.consumable_capacity)
        .filter_map(|gpu| {
            build_device(
                gpu,
                GpuDevice::Share(
                    ShareSize {
                        mib: 1024,
                        cores: 0,
                    },
                    0,
                ),
            )
        });
    let kinds = [
        ("placeholders", padding::build_devices(&whole, features)),
        ("whole GPUs", whole),
        ("partitions", partitions.collect()),
        ("other pods' shares", shares.collect()),
    ];
    for class in cache.classes.values() {
        let Ok(selectors) = list_expressions(&class.spec.selectors)
            .map(|expression| Selector::compile(&expression))
            .collect::<Result<Vec<_>, _>>()
        else {
            continue;
        };
        let selects = |device: &_| {
            selectors
                .iter()
                .all(|selector| selector.matches(driver.as_str(), device, &SystemClock) == Ok(true))
        };
        let selected = Vec::from_iter(
            kinds
                .iter()
                .filter(|(_, devices)| devices.iter().any(selects))
                .map(|(kind, _)| *kind),
        );
        if selected.len() > 1
            || selected == ["placeholders"]
            || !selected.is_empty() && !selects_driver(class, driver)
        {
            let fix = format!(
                r#"give it the selector device.driver == "{driver}" && device.attributes["{driver}"].type == "gpu", or "mig", or else name its own driver"#
            );
            check.add_finding(
                Level::Warning,
                None,
                format!(
                    "DeviceClass {} selects Kerf's {}",
                    class.name_any(),
                    selected.join(", ")
                ),
                fix,
            );
        }
    }
    check.into_findings("each selects one kind of device")
}
