//! The allocation webhook's index of published devices and allocated claims, and its checks.
//!
//! The index is separate from the planner's cache, so that the webhook never waits for a planning cycle. After a
//! rejected allocation the scheduler retries the pod, whereas a bound pod could only be replaced.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::ensure;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kerf_api::{DriverName, GpuDevice, GpuIndex, crd::GpuNode};
use kerf_planner::cache::{ClaimAllocation, NamespacedName, NodeName};
use kube::ResourceExt;

/// The devices that the plans of one GpuNode publish, for each GPU that the driver has reported.
pub struct PublishedDevices(BTreeMap<GpuIndex, Vec<GpuDevice>>);

impl PublishedDevices {
    pub fn from_node(node: &GpuNode) -> Self {
        let plans = node.status.iter().flat_map(|status| {
            status.gpus.iter().map(|(index, gpu_status)| {
                (
                    *index,
                    node.spec
                        .get_plan(*index, &gpu_status.gpu, status.features)
                        .devices,
                )
            })
        });
        Self(plans.collect())
    }
}

pub struct AllocatedClaim {
    uid: String,
    allocation: ClaimAllocation,
}

impl AllocatedClaim {
    /// Returns `None` if `claim` is unallocated or consumes no GPU capacity.
    pub fn from_claim(claim: &ResourceClaim) -> Option<Self> {
        Some(Self {
            allocation: ClaimAllocation::from_claim(claim)?,
            uid: claim.uid().unwrap_or_default(),
        })
    }

    pub fn node(&self) -> &NodeName {
        &self.allocation.node
    }

    /// Fails if a device of the claim is not in `published`. Devices of unreported GPUs are left to the driver.
    pub fn check_published(
        &self,
        published: &PublishedDevices,
        driver: &DriverName,
    ) -> anyhow::Result<()> {
        for device in self.allocation.list_devices(driver) {
            ensure!(
                published
                    .0
                    .get(&device.gpu)
                    .is_none_or(|offers| offers.contains(&device.gpu_device)),
                "device {} is no longer on offer; the scheduler will try the pod again",
                device.name
            );
        }
        Ok(())
    }

    /// Fails if `other` holds a device that this claim needs exclusively.
    ///
    /// Before Kubernetes 1.34.4 and 1.35.1, a busy scheduler can allocate one device twice. When either claim is
    /// deallocated, the scheduler treats the device as free, and would strand one pod after another on it.
    pub fn check_no_conflict(&self, other: &Self, driver: &DriverName) -> anyhow::Result<()> {
        if other.uid == self.uid || other.node() != self.node() {
            return Ok(());
        }
        for device in self
            .allocation
            .list_devices(driver)
            .filter(|device| device.consumed.is_none())
        {
            ensure!(
                other
                    .allocation
                    .list_devices(driver)
                    .all(|other_device| other_device.name != device.name),
                "device {} is held by another claim; the scheduler will try the pod again",
                device.name
            );
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct AllocationIndex {
    published_by_node: HashMap<NodeName, PublishedDevices>,
    claims_by_node: HashMap<NodeName, Vec<(NamespacedName, AllocatedClaim)>>,
    node_by_claim: HashMap<NamespacedName, NodeName>,
}

impl AllocationIndex {
    pub fn has_unpublished_device(&self, claim: &AllocatedClaim, driver: &DriverName) -> bool {
        self.published_by_node
            .get(claim.node())
            .is_some_and(|published| claim.check_published(published, driver).is_err())
    }

    pub fn find_conflicting_claim(
        &self,
        claim: &AllocatedClaim,
        driver: &DriverName,
    ) -> Option<&NamespacedName> {
        let mut claims = self.claims_by_node.get(claim.node())?.iter();
        claims
            .find(|(_, other)| claim.check_no_conflict(other, driver).is_err())
            .map(|(name, _)| name)
    }
}

/// A resource type whose watch events update the `AllocationIndex`.
pub trait IndexedResource {
    fn list_indexed_names(index: &AllocationIndex) -> HashSet<NamespacedName>;

    /// `object` is `None` for a deletion.
    fn update_index(index: &mut AllocationIndex, name: NamespacedName, object: Option<&Self>);
}

impl IndexedResource for GpuNode {
    fn list_indexed_names(index: &AllocationIndex) -> HashSet<NamespacedName> {
        index
            .published_by_node
            .keys()
            .map(|node| NamespacedName {
                name: node.clone(),
                ..NamespacedName::default()
            })
            .collect()
    }

    fn update_index(index: &mut AllocationIndex, name: NamespacedName, node: Option<&Self>) {
        match node {
            Some(node) => index
                .published_by_node
                .insert(name.name, PublishedDevices::from_node(node)),
            None => index.published_by_node.remove(&name.name),
        };
    }
}

impl IndexedResource for ResourceClaim {
    fn list_indexed_names(index: &AllocationIndex) -> HashSet<NamespacedName> {
        index.node_by_claim.keys().cloned().collect()
    }

    fn update_index(index: &mut AllocationIndex, name: NamespacedName, claim: Option<&Self>) {
        if let Some(node) = index.node_by_claim.remove(&name)
            && let Some(claims) = index.claims_by_node.get_mut(&node)
        {
            claims.retain(|(other_name, _)| *other_name != name);
            if claims.is_empty() {
                index.claims_by_node.remove(&node);
            }
        }
        if let Some(claim) = claim.and_then(AllocatedClaim::from_claim) {
            index
                .node_by_claim
                .insert(name.clone(), claim.node().clone());
            index
                .claims_by_node
                .entry(claim.node().clone())
                .or_default()
                .push((name, claim));
        }
    }
}

#[cfg(test)]
mod tests {

    use kerf_fixtures::gpus::build_h100;
    use serde_json::{Value, from_value, json};

    use super::*;

    fn is_allowed(offers: Option<&[&str]>, result: Value) -> bool {
        let node = build_gpu_node(offers);
        let driver = "gpu.kerf.dev".parse().unwrap();
        AllocatedClaim::from_claim(&build_claim("a", result)).is_none_or(|claim| {
            claim
                .check_published(&PublishedDevices::from_node(&node), &driver)
                .is_ok()
        })
    }

    fn build_gpu_node(offers: Option<&[&str]>) -> GpuNode {
        let gpu = build_h100(0);
        let plans = offers.map_or(
            json!({}),
            |offers| json!({"0": {"uuid": gpu.uuid, "mig": false, "offers": offers}}),
        );
        let features = kerf_api::resource_slice::Features::default();
        let status = json!({"observedGeneration": 1, "features": features, "gpus": {"0": gpu}, "summary": {}});
        from_value(json!({"metadata": {}, "spec": {"plans": plans}, "status": status})).unwrap()
    }

    /// `result` is a merge patch on an allocation result for the whole of gpu-0 on node-0.
    fn build_claim(uid: &str, result: Value) -> ResourceClaim {
        let mut whole =
            json!({"request": "r", "driver": "gpu.kerf.dev", "pool": "node-0", "device": "gpu-0"});
        json_patch::merge(&mut whole, &result);
        let status = json!({"allocation": {"devices": {"results": [whole]}}});
        from_value(json!({"metadata": {"uid": uid}, "spec": {}, "status": status})).unwrap()
    }

    #[test]
    fn index_tracks_claim_and_gpu_node_updates() {
        let driver = "gpu.kerf.dev".parse().unwrap();
        let claim = AllocatedClaim::from_claim(&build_claim("a", json!({}))).unwrap();
        let holder = NamespacedName::default().with_name("b");
        let mut index = AllocationIndex::default();
        for (result, expected) in [
            (Some(json!({})), Some(&holder)),
            (Some(json!({"pool": "node-1"})), None),
            (Some(json!({})), Some(&holder)),
            (None, None),
        ] {
            let update = result.map(|result| build_claim("b", result));
            ResourceClaim::update_index(&mut index, holder.clone(), update.as_ref());
            assert_eq!(index.find_conflicting_claim(&claim, &driver), expected);
        }
        for (node, expected) in [
            (Some(build_gpu_node(None)), false),
            (Some(build_gpu_node(SHARES)), true),
            (None, false),
        ] {
            GpuNode::update_index(
                &mut index,
                NamespacedName::default().with_name("node-0"),
                node.as_ref(),
            );
            assert_eq!(index.has_unpublished_device(&claim, &driver), expected);
        }
    }

    const SHARES: Option<&[&str]> = Some(&["share-1024-0-0"]);

    #[test]
    fn only_published_devices_can_be_allocated() {
        assert!(is_allowed(None, json!({})));
        assert!(is_allowed(
            SHARES,
            json!({"device": "gpu-0-share-1024-0-0"})
        ));
        assert!(!is_allowed(
            SHARES,
            json!({"device": "gpu-0-share-1024-0-1"})
        ));
        assert!(!is_allowed(SHARES, json!({})));
    }

    #[test]
    fn exclusive_device_cannot_be_allocated_twice() {
        let has_no_conflict = |uid, new, existing| {
            let claims = AllocatedClaim::from_claim(&build_claim("a", new))
                .zip(AllocatedClaim::from_claim(&build_claim(uid, existing)));
            claims.is_none_or(|(claim, other)| {
                claim
                    .check_no_conflict(&other, &"gpu.kerf.dev".parse().unwrap())
                    .is_ok()
            })
        };
        assert!(!has_no_conflict("b", json!({}), json!({})));
        assert!(has_no_conflict("a", json!({}), json!({})));
        let share = json!({"consumedCapacity": {"memory": "1Gi"}});
        assert!(has_no_conflict("b", share.clone(), share));
        for other in [
            json!({"device": "gpu-1"}),
            json!({"pool": "node-1"}),
            json!({"driver": "other.example"}),
            json!({"adminAccess": true}),
        ] {
            assert!(
                has_no_conflict("b", other.clone(), json!({}))
                    && has_no_conflict("b", json!({}), other)
            );
        }
    }

    #[test]
    fn allocation_outside_plans_is_allowed() {
        assert!(is_allowed(SHARES, json!({"adminAccess": true})));
        assert!(is_allowed(SHARES, json!({"driver": "other.example"})));
        assert!(is_allowed(SHARES, json!({"device": "gpu-1"})));
    }
}
