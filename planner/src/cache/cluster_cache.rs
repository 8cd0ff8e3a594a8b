//! The cache's storage, secondary indexes and change tracking.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    sync::Arc,
};

use k8s_openapi::{
    api::{core::v1::ResourceQuota, resource::v1::DeviceClass},
    jiff::Timestamp,
};
use kerf_api::{
    Profile,
    crd::{GpuNode, GpuPolicySpec},
};
use kube::Resource;
use serde::de::DeserializeOwned;

use super::{
    claim::ClaimSummary,
    name::{NamespacedName, NodeName},
    node::NodeSummary,
    pod::PodSummary,
    taint_rules::TaintRule,
};

pub type DeviceClasses = BTreeMap<Arc<str>, DeviceClass>;

pub trait CachedResource:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
    /// Restricts the list and watch requests for this type.
    const FIELD_SELECTOR: &str = "";

    fn list_names(cache: &ClusterCache) -> Vec<NamespacedName>;

    /// `object` is `None` for a deletion.
    fn update_cache(cache: &mut ClusterCache, name: NamespacedName, object: Option<Self>);
}

/// Only [`CachedResource::update_cache`] may modify the object maps, because it maintains the
/// indexes.
#[derive(Clone, Default)]
pub struct ClusterCache {
    pub time: Timestamp,
    pub pods: BTreeMap<NamespacedName, Arc<PodSummary>>,
    pub claims: BTreeMap<NamespacedName, Arc<ClaimSummary>>,
    pub quotas: BTreeMap<NamespacedName, ResourceQuota>,
    pub classes: DeviceClasses,
    pub nodes: BTreeMap<NodeName, Arc<NodeSummary>>,
    pub gpu_nodes: BTreeMap<NodeName, Arc<GpuNode>>,
    pub policies: BTreeMap<Arc<str>, GpuPolicySpec>,
    pub taint_rules: Vec<TaintRule>,
    pub has_consumable_capacity: bool,
    /// The claims that have `CLOSED_LABEL`.
    pub closed_claims: BTreeSet<NamespacedName>,
    pub(super) pods_by_node: SecondaryIndex<NodeName>,
    pub(super) pods_by_claim: SecondaryIndex<NamespacedName>,
    pub(super) claims_by_node: SecondaryIndex<NodeName>,
    /// Interned MIG profile lists, which dominate a GpuNode's size and are equal for GPUs of one
    /// model.
    pub(super) profiles: Vec<Arc<[Profile]>>,
    /// `None` if a full resync is needed.
    pub(super) changes: Option<CacheChanges>,
}

#[derive(Clone, Default)]
pub struct CacheChanges {
    pub nodes: BTreeSet<NodeName>,
    /// Includes the pods that reference a changed claim.
    pub pods: BTreeSet<NamespacedName>,
    pub namespaces: BTreeSet<Arc<str>>,
}

impl ClusterCache {
    pub fn apply<K: CachedResource>(&mut self, object: K) {
        K::update_cache(self, NamespacedName::from_object(&object), Some(object));
    }

    /// Returns and clears the recorded changes. Returns `None` if a full resync is needed, as on
    /// the first call.
    pub fn take_changes(&mut self) -> Option<CacheChanges> {
        self.changes.replace(CacheChanges::default())
    }

    /// Stops recording individual changes until the next `take_changes`.
    pub fn request_full_resync(&mut self) {
        self.changes = None;
    }

    pub fn has_changes(&self) -> bool {
        self.changes
            .as_ref()
            .is_none_or(|changes| !changes.nodes.is_empty() || !changes.namespaces.is_empty())
    }

    pub fn list_node_pods(&self, node: &NodeName) -> impl Iterator<Item = &Arc<PodSummary>> {
        self.pods_by_node
            .list_names(node)
            .map(|name| &self.pods[name])
    }

    pub fn list_node_claims(&self, node: &NodeName) -> impl Iterator<Item = &Arc<ClaimSummary>> {
        self.claims_by_node
            .list_names(node)
            .map(|name| &self.claims[name])
    }

    /// Returns the cached pods in the claim's `status.reservedFor`.
    pub fn list_consumers(&self, claim: &ClaimSummary) -> impl Iterator<Item = &Arc<PodSummary>> {
        claim
            .consumers
            .iter()
            .filter_map(|(name, uid)| self.pods.get(name).filter(|pod| pod.uid == *uid))
    }

    /// Yields `None` for each claim of `pod` that does not exist yet.
    pub fn list_pod_claims(
        &self,
        pod: &PodSummary,
    ) -> impl Iterator<Item = Option<&Arc<ClaimSummary>>> {
        pod.claims
            .iter()
            .map(|name| self.claims.get(name.as_ref()?))
    }
}

impl<K: CachedResource> Extend<K> for ClusterCache {
    fn extend<I: IntoIterator<Item = K>>(&mut self, objects: I) {
        objects.into_iter().for_each(|object| self.apply(object));
    }
}

pub fn list_in_namespace<'a, T>(
    objects: &'a BTreeMap<NamespacedName, T>,
    namespace: &str,
) -> impl Iterator<Item = &'a T> + use<'a, T> {
    objects
        .range(NamespacedName::namespace_range(namespace))
        .map(|(_, object)| object)
}

#[derive(Clone, Default)]
pub(super) struct SecondaryIndex<Key>(BTreeSet<(Key, NamespacedName)>);

impl<Key: Clone + Ord> SecondaryIndex<Key> {
    pub(super) fn list_names(&self, key: &Key) -> impl Iterator<Item = &NamespacedName> {
        self.0
            .range((key.clone(), NamespacedName::default())..)
            .take_while(move |(entry_key, _)| entry_key == key)
            .map(|(_, name)| name)
    }

    pub(super) fn set_membership(&mut self, key: &Key, name: &NamespacedName, is_member: bool) {
        let entry = (key.clone(), name.clone());
        if is_member {
            self.0.insert(entry);
        } else {
            self.0.remove(&entry);
        }
    }
}
