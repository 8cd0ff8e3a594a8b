//! The cluster state that determines the webhooks' match conditions.

use std::{collections::BTreeSet, sync::Arc};

use kerf_api::{DriverName, GpuDirect, extended_resources};
use kerf_planner::{
    allocator::selects_driver,
    cache::{ClusterCache, limits_all_claims, list_in_namespace},
};

use super::gpu_direct::MissingFeatures;

#[derive(Clone, Default, PartialEq)]
pub struct WebhookScope {
    /// The extended resources that another plugin or driver provides, and the other members of
    /// their families.
    pub foreign_resources: BTreeSet<String>,
    /// Whether any node's runtime injects the GPUs that an image's `NVIDIA_VISIBLE_DEVICES` names.
    pub has_visible_devices_bypass: bool,
    pub missing_gpu_direct: MissingFeatures,
    /// The namespaces with a quota that limits all claims, translated or not.
    pub claim_quota_namespaces: BTreeSet<Arc<str>>,
    /// The namespaces with a GPU quota and translated pods, which Kubernetes' own quota admission
    /// does not count.
    pub mixed_quota_namespaces: BTreeSet<Arc<str>>,
    /// The distinct `DRAConsumableCapacity` states that the drivers have detected.
    pub reported_consumable_capacity: BTreeSet<bool>,
}

impl WebhookScope {
    pub fn from_cache(cache: &ClusterCache, driver: &DriverName) -> Self {
        let advertised_resources = cache
            .nodes
            .values()
            .flat_map(|node| &node.advertised_resources);
        let mapped = cache
            .classes
            .values()
            .filter(|class| !selects_driver(class, driver))
            .filter_map(|class| class.spec.extended_resource_name.as_ref());
        let mut foreign_resources = BTreeSet::new();
        for resource in BTreeSet::from_iter(advertised_resources.chain(mapped))
            .into_iter()
            .filter(|name| extended_resources::classify_resource(name).is_some())
        {
            foreign_resources.insert(resource.clone());
            foreign_resources.extend(
                extended_resources::find_family(resource)
                    .into_iter()
                    .flatten()
                    .map(|(name, _)| name.to_string()),
            );
        }
        let claim_quota_namespaces = cache
            .quotas
            .iter()
            .filter(|(_, quota)| limits_all_claims(quota));
        let mut mixed_quota_namespaces =
            BTreeSet::from_iter(cache.quotas.keys().map(|quota| quota.namespace.clone()));
        mixed_quota_namespaces.retain(|namespace| {
            list_in_namespace(&cache.claims, namespace).any(|claim| claim.annotation.is_some())
        });
        let statuses = || {
            cache
                .gpu_nodes
                .values()
                .filter_map(|node| node.status.as_ref())
        };
        let find_node_without = |feature| {
            let (name, _) = cache.gpu_nodes.iter().find(|(_, node)| {
                node.status.as_ref().is_some_and(|status| {
                    !status.gpus.is_empty() && !status.gpu_direct.contains(&feature)
                })
            })?;
            Some((feature, name.to_string()))
        };
        Self {
            missing_gpu_direct: GpuDirect::ALL
                .into_iter()
                .filter_map(find_node_without)
                .collect(),
            foreign_resources,
            has_visible_devices_bypass: statuses().any(|status| status.has_visible_devices_bypass),
            claim_quota_namespaces: claim_quota_namespaces
                .map(|(name, _)| name.namespace.clone())
                .collect(),
            mixed_quota_namespaces,
            reported_consumable_capacity: statuses()
                .map(|status| status.features.consumable_capacity)
                .collect(),
        }
    }
}
