//! How each resource type is summarized and indexed, and which changes its updates record.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::{
    core::v1::{Node, Pod, ResourceQuota},
    resource::v1::{DeviceClass, ResourceClaim},
};
use kerf_api::crd::{GpuNode, GpuPolicy};
use kube::api::ObjectMeta;

use super::{
    claim::ClaimSummary,
    cluster_cache::{CachedResource, ClusterCache},
    name::NamespacedName,
    node::NodeSummary,
    pod::PodSummary,
    quota_limits::list_limits,
};

/// Sets or removes `key`. Returns `None` if the value is unchanged, and otherwise the previous
/// entry.
fn replace_if_changed<K: Ord + Clone, V: PartialEq>(
    map: &mut BTreeMap<K, V>,
    key: &K,
    new: Option<V>,
) -> Option<Option<V>> {
    (map.get(key) != new.as_ref()).then(|| match new {
        Some(new) => map.insert(key.clone(), new),
        None => map.remove(key),
    })
}

fn list_cluster_scoped_names<V>(map: &BTreeMap<Arc<str>, V>) -> Vec<NamespacedName> {
    map.keys()
        .map(|name| NamespacedName {
            name: name.clone(),
            ..NamespacedName::default()
        })
        .collect()
}

/// Keeps only the metadata fields that the planner reads.
fn strip_metadata(
    ObjectMeta {
        name,
        namespace,
        uid,
        generation,
        labels,
        ..
    }: ObjectMeta,
) -> ObjectMeta {
    ObjectMeta {
        name,
        namespace,
        uid,
        generation,
        labels,
        ..ObjectMeta::default()
    }
}

/// All non-terminal pods are cached, because their requests count against their nodes.
impl CachedResource for Pod {
    const FIELD_SELECTOR: &str = "status.phase!=Succeeded,status.phase!=Failed";

    fn list_names(cache: &ClusterCache) -> Vec<NamespacedName> {
        cache.pods.keys().cloned().collect()
    }

    fn update_cache(cache: &mut ClusterCache, name: NamespacedName, pod: Option<Self>) {
        let new = pod.map(|pod| Arc::new(PodSummary::from_pod(name.clone(), &pod)));
        let Some(old) = replace_if_changed(&mut cache.pods, &name, new.clone()) else {
            return;
        };
        for (pod, is_present) in [(old, false), (new, true)] {
            let Some(pod) = pod else { continue };
            pod.node
                .iter()
                .for_each(|node| cache.pods_by_node.set_membership(node, &name, is_present));
            pod.claims
                .iter()
                .flatten()
                .for_each(|claim| cache.pods_by_claim.set_membership(claim, &name, is_present));
            if let Some(changes) = &mut cache.changes {
                changes.nodes.extend(pod.node.clone());
                changes.namespaces.insert(name.namespace.clone());
                changes.pods.insert(name.clone());
            }
        }
    }
}

impl CachedResource for ResourceClaim {
    fn list_names(cache: &ClusterCache) -> Vec<NamespacedName> {
        cache.claims.keys().cloned().collect()
    }

    fn update_cache(cache: &mut ClusterCache, name: NamespacedName, claim: Option<Self>) {
        let new = claim.map(|claim| Arc::new(ClaimSummary::from_claim(name.clone(), claim)));
        let Some(old) = replace_if_changed(&mut cache.claims, &name, new.clone()) else {
            return;
        };
        cache.closed_claims.remove(&name);
        cache.closed_claims.extend(
            new.iter()
                .filter(|claim| claim.is_closed)
                .map(|_| name.clone()),
        );
        for (claim, is_present) in [(old, false), (new, true)] {
            let Some(node) = claim.as_ref().and_then(|claim| claim.node()) else {
                continue;
            };
            cache.claims_by_node.set_membership(node, &name, is_present);
            cache
                .changes
                .as_mut()
                .map(|changes| changes.nodes.insert(node.clone()));
        }
        if let Some(changes) = &mut cache.changes {
            changes
                .pods
                .extend(cache.pods_by_claim.list_names(&name).cloned());
            changes.namespaces.insert(name.namespace);
        }
    }
}

impl CachedResource for ResourceQuota {
    fn list_names(cache: &ClusterCache) -> Vec<NamespacedName> {
        cache.quotas.keys().cloned().collect()
    }

    fn update_cache(cache: &mut ClusterCache, name: NamespacedName, quota: Option<Self>) {
        let gpu_quota = quota.filter(|quota| list_limits(quota).next().is_some());
        let new = gpu_quota.map(|quota| Self {
            metadata: strip_metadata(quota.metadata),
            ..quota
        });
        if let (Some(_), Some(changes)) = (
            replace_if_changed(&mut cache.quotas, &name, new),
            &mut cache.changes,
        ) {
            changes.namespaces.insert(name.namespace);
        }
    }
}

impl CachedResource for Node {
    fn list_names(cache: &ClusterCache) -> Vec<NamespacedName> {
        list_cluster_scoped_names(&cache.nodes)
    }

    fn update_cache(
        cache: &mut ClusterCache,
        NamespacedName { name, .. }: NamespacedName,
        node: Option<Self>,
    ) {
        let new = node.map(|node| Arc::new(NodeSummary::from_node(name.clone(), node)));
        if let (Some(_), Some(changes)) = (
            replace_if_changed(&mut cache.nodes, &name, new),
            &mut cache.changes,
        ) {
            changes.nodes.insert(name);
        }
    }
}

impl CachedResource for GpuNode {
    fn list_names(cache: &ClusterCache) -> Vec<NamespacedName> {
        list_cluster_scoped_names(&cache.gpu_nodes)
    }

    fn update_cache(
        cache: &mut ClusterCache,
        NamespacedName { name, .. }: NamespacedName,
        node: Option<Self>,
    ) {
        let mut new = node.map(|node| Self {
            metadata: strip_metadata(node.metadata),
            ..node
        });
        cache
            .profiles
            .retain(|profiles| Arc::strong_count(profiles) > 1);
        let gpus = new
            .iter_mut()
            .flat_map(|node| &mut node.status)
            .flat_map(|status| status.gpus.values_mut());
        for mig in gpus.filter_map(|gpu_status| gpu_status.gpu.mig.as_mut()) {
            match cache
                .profiles
                .iter()
                .find(|interned| **interned == mig.profiles)
            {
                Some(interned) => mig.profiles = interned.clone(),
                None => cache.profiles.push(mig.profiles.clone()),
            }
        }
        if let (Some(_), Some(changes)) = (
            replace_if_changed(&mut cache.gpu_nodes, &name, new.map(Arc::new)),
            &mut cache.changes,
        ) {
            changes.nodes.insert(name);
        }
    }
}

impl CachedResource for DeviceClass {
    fn list_names(cache: &ClusterCache) -> Vec<NamespacedName> {
        list_cluster_scoped_names(&cache.classes)
    }

    fn update_cache(cache: &mut ClusterCache, name: NamespacedName, class: Option<Self>) {
        let new = class.map(|class| Self {
            metadata: strip_metadata(class.metadata),
            ..class
        });
        if replace_if_changed(&mut cache.classes, &name.name, new).is_some() {
            cache.request_full_resync();
        }
    }
}

impl CachedResource for GpuPolicy {
    fn list_names(cache: &ClusterCache) -> Vec<NamespacedName> {
        list_cluster_scoped_names(&cache.policies)
    }

    fn update_cache(cache: &mut ClusterCache, name: NamespacedName, policy: Option<Self>) {
        if replace_if_changed(
            &mut cache.policies,
            &name.name,
            policy.map(|policy| policy.spec),
        )
        .is_some()
        {
            cache.request_full_resync();
        }
    }
}
