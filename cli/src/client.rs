//! The client for the API server and for Kerf's driver pods.

use std::{
    collections::{BTreeSet, HashSet},
    fmt::Debug,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{Node, Pod, ResourceQuota},
        resource::v1::{DeviceClass, ResourceClaim},
    },
    jiff::Timestamp,
};
use kerf_api::{
    DriverName, GpuIndex, Lenient,
    crd::{GpuNode, GpuPolicy},
};
use kerf_planner::{
    allocator::list_expressions,
    cache::{CachedResource, ClusterCache, TaintRule, has_condition},
    keys::CONTROLLER_NAME,
};
use kube::{
    Api, Client, Config, Resource, ResourceExt,
    api::{DynamicObject, ListParams},
    config::{KubeConfigOptions, Kubeconfig},
};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::{
    api_error::has_status_code,
    arguments::{ConnectionArgs, GpuTargetArgs},
    output,
};

pub const KERF_LABEL_SELECTOR: &str = "app.kubernetes.io/name=kerf";
const MAX_CONCURRENT_QUERIES: usize = 32;
const DRIVER_REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ClusterClient {
    pub client: Client,
    pub namespace: String,
    pub version: String,
}

pub struct DriverResponse<T> {
    pub node: String,
    pub result: anyhow::Result<T>,
}

pub struct TargetGpu {
    pub node: GpuNode,
    pub index: GpuIndex,
}

/// Reads the driver name from the selectors of the chart's DeviceClasses.
pub fn find_driver_name<'a>(
    classes: impl Iterator<Item = &'a DeviceClass>,
) -> anyhow::Result<DriverName> {
    let kerf_classes = classes.filter(|class| {
        class
            .labels()
            .get("app.kubernetes.io/name")
            .is_some_and(|name| name == "kerf")
    });
    let name = kerf_classes
        .flat_map(|class| list_expressions(&class.spec.selectors))
        .find_map(|selector| selector.split('"').nth(1)?.parse().ok());
    name.context("Kerf is not installed: none of its DeviceClasses exists")
}

impl ClusterClient {
    pub async fn connect(connection: &ConnectionArgs) -> anyhow::Result<Self> {
        let options = KubeConfigOptions {
            context: connection.context.clone(),
            ..Default::default()
        };
        let mut config = match (&connection.kubeconfig, &connection.context) {
            (Some(path), _) => {
                Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
            }
            (None, Some(_)) => Config::from_kubeconfig(&options).await?,
            (None, None) => Config::infer().await?,
        };
        config.auth_info.impersonate = connection.user.clone().or(config.auth_info.impersonate);
        // The command is interactive, so it fails fast.
        config.default_retry = false;
        let namespace = connection
            .namespace
            .clone()
            .unwrap_or(config.default_namespace.clone());
        validate_name(&namespace)?;
        let server = config.cluster_url.clone();
        let client = Client::try_from(config)?;
        let version = client
            .apiserver_version()
            .await
            .with_context(|| format!("cannot reach the cluster at {server}"))?;
        Ok(Self {
            client,
            namespace,
            version: version.git_version,
        })
    }

    pub async fn list<K>(&self, options: ListParams) -> anyhow::Result<Vec<K>>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        Ok(Api::all(self.client.clone())
            .list(&options)
            .await?
            .into_iter()
            .map(|Lenient(object)| object)
            .collect())
    }

    async fn list_cached<K: CachedResource>(&self) -> anyhow::Result<Vec<K>> {
        self.list(ListParams::default().fields(K::FIELD_SELECTOR))
            .await
    }

    pub async fn list_gpu_nodes(&self) -> anyhow::Result<Vec<GpuNode>> {
        match self.list_cached().await {
            Err(error) if has_status_code(&error, 404) => {
                bail!("Kerf is not installed: the cluster has no resource gpunodes.kerf.dev")
            }
            other => other,
        }
    }

    /// Loads the nodes that match `labels`, with their GPUs, claims, classes and policies.
    pub async fn load_inventory(&self, labels: &str) -> anyhow::Result<ClusterCache> {
        let (gpu_nodes, claims, classes, nodes, policies) = tokio::join!(
            self.list_gpu_nodes(),
            self.list_cached::<ResourceClaim>(),
            self.list_cached::<DeviceClass>(),
            self.list::<Node>(ListParams::default().labels(labels)),
            self.list_cached::<GpuPolicy>()
        );
        let mut cache = ClusterCache::default();
        cache.extend(gpu_nodes?);
        cache.extend(claims?);
        cache.extend(classes?);
        cache.extend(nodes?);
        cache.extend(policies?);
        let mut statuses = cache.gpu_nodes.values().flat_map(|node| &node.status);
        cache.has_consumable_capacity = statuses.any(|status| status.features.consumable_capacity);
        cache.time = Timestamp::now();
        Ok(cache)
    }

    /// Loads every object that the planner reads.
    pub async fn load_cache(&self) -> anyhow::Result<ClusterCache> {
        let (inventory, pods, quotas, rules) = tokio::join!(
            self.load_inventory(""),
            self.list_cached::<Pod>(),
            self.list_cached::<ResourceQuota>(),
            self.list_taint_rules()
        );
        let mut cache = inventory?;
        cache.extend(pods?);
        cache.extend(quotas?);
        cache.taint_rules = rules.unwrap_or_default();
        Ok(cache)
    }

    /// Returns `None` if the API server serves no version of DeviceTaintRule.
    async fn list_taint_rules(&self) -> Option<Vec<TaintRule>> {
        for resource in TaintRule::list_api_resources() {
            if let Ok(rules) = Api::<DynamicObject>::all_with(self.client.clone(), &resource)
                .list(&Default::default())
                .await
            {
                return Some(rules.iter().filter_map(TaintRule::from_object).collect());
            }
        }
        None
    }

    /// Checks the DeviceClasses, because GpuNodes remain after an uninstall.
    pub async fn check_installed(&self) -> anyhow::Result<()> {
        // A user who may request GPUs is not always allowed to list DeviceClasses.
        self.list_cached()
            .await
            .map_or(Ok(()), |classes| find_driver_name(classes.iter()).map(drop))
    }

    pub async fn has_leader(&self) -> anyhow::Result<bool> {
        let leases = self
            .list::<Lease>(
                ListParams::default().fields(&format!("metadata.name={CONTROLLER_NAME}")),
            )
            .await?;
        // Allows for clock skew between this machine and the cluster.
        let is_fresh = |renewed: Timestamp| renewed + Duration::from_secs(45) > Timestamp::now();
        let mut specs = leases.iter().filter_map(|lease| lease.spec.as_ref());
        Ok(specs.any(|lease| {
            lease.holder_identity.is_some()
                && lease
                    .renew_time
                    .as_ref()
                    .is_some_and(|time| is_fresh(time.0))
        }))
    }

    pub async fn list_driver_pods(&self) -> anyhow::Result<Vec<Pod>> {
        self.list(ListParams::default().labels(&format!(
            "{KERF_LABEL_SELECTOR},app.kubernetes.io/component=driver"
        )))
        .await
    }

    /// Requests `path` from each of `drivers` through the API server's pod proxy.
    pub async fn query_drivers<T: DeserializeOwned>(
        &self,
        drivers: &[Pod],
        path: &str,
    ) -> Vec<DriverResponse<T>> {
        let query_driver = async |pod: &Pod| {
            let url = format!(
                "/api/v1/namespaces/{}/pods/{}:8080/proxy/{path}",
                pod.namespace().unwrap_or_default(),
                pod.name_any()
            );
            let response = async {
                Ok(timeout(
                    DRIVER_REQUEST_TIMEOUT,
                    self.client
                        .request(http::Request::get(url).body(Vec::new())?),
                )
                .await
                .context("the request to kerf-driver timed out")??)
            };
            DriverResponse {
                node: get_node_name(pod).to_owned(),
                result: response.await,
            }
        };
        stream::iter(drivers)
            .map(query_driver)
            .buffered(MAX_CONCURRENT_QUERIES)
            .collect()
            .await
    }

    pub async fn find_gpu(&self, target: &GpuTargetArgs) -> anyhow::Result<TargetGpu> {
        let joined = target.arguments.join("/");
        let (nodes, gpu) = match joined.trim_start_matches("node/").split_once('/') {
            Some((node, gpu)) => {
                validate_name(node)?;
                let found = Api::<GpuNode>::all(self.client.clone())
                    .get_opt(node)
                    .await?;
                (
                    vec![found.with_context(|| {
                        format!("Kerf knows no GPUs on a node {node:?}; see `kubectl kerf gpus`")
                    })?],
                    gpu,
                )
            }
            None => (self.list_gpu_nodes().await?, &*joined),
        };
        let index = gpu.parse().ok().or(gpu.parse().ok().map(GpuIndex));
        ensure!(
            index.is_none() || nodes.len() <= 1,
            "name the node too, as in NODE {gpu}"
        );
        let find_on_node = |node: &GpuNode| {
            let mut health_records = node.status.iter().flat_map(|status| &status.health);
            let found = health_records.find(|(gpu_index, health)| {
                Some(**gpu_index) == index
                    || health
                        .uuid
                        .as_ref()
                        .is_some_and(|uuid| uuid.as_str() == gpu)
            });
            found.map(|(index, _)| TargetGpu {
                node: node.clone(),
                index: *index,
            })
        };
        nodes
            .iter()
            .find_map(find_on_node)
            .with_context(|| format!("there is no GPU {joined:?}; see `kubectl kerf gpus`"))
    }
}

pub fn get_node_name(pod: &Pod) -> &str {
    pod.spec
        .as_ref()
        .and_then(|spec| spec.node_name.as_deref())
        .unwrap_or_default()
}

pub fn warn_of_missing_drivers<'a>(
    drivers: &[Pod],
    nodes: impl Iterator<Item = &'a str>,
    consequence: &str,
) {
    let ready_nodes: HashSet<_> = drivers
        .iter()
        .filter(|pod| has_condition(pod, "Ready", "True"))
        .map(get_node_name)
        .collect();
    let missing = BTreeSet::from_iter(nodes.filter(|node| !ready_nodes.contains(node)));
    if let Some(first) = missing.first() {
        let count = missing.len();
        output::print_warning_once(format!(
            "warning: nodes without a ready kerf-driver: {count}, such as {first}; {consequence}"
        ));
    }
}

/// Names are interpolated into URLs.
pub fn validate_name(name: &str) -> anyhow::Result<()> {
    ensure!(
        kerf_api::is_object_name(name),
        "{name:?} is not a valid name"
    );
    Ok(())
}
