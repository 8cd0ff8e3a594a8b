//! The informer cache, with the set of objects that changed since the last planning cycle.
//!
//! Pods, claims and nodes are stored as summaries. That bounds memory use, and an update to any
//! other field triggers no planning.

mod cached_resource;
mod claim;
mod cluster_cache;
mod gpu_amount;
mod name;
mod node;
mod node_constraints;
mod pod;
mod quota_attributes;
mod quota_limits;
mod resource_list;
mod taint_rules;

pub use self::{
    claim::{AllocatedDevice, ClaimAllocation, ClaimSummary},
    cluster_cache::{CacheChanges, CachedResource, ClusterCache, DeviceClasses, list_in_namespace},
    gpu_amount::GpuAmount,
    name::{NamespacedName, NodeName},
    node::NodeSummary,
    node_constraints::{NodeConstraints, is_tolerated, matches_node_selector},
    pod::{PodSummary, QueueKey, has_condition, has_started},
    quota_attributes::QuotaAttributes,
    quota_limits::{QuotaLimit, QuotaResource, limits_all_claims, list_limits},
    resource_list::{ResourceList, combine_resources, compute_pod_requests, fits_resources},
    taint_rules::TaintRule,
};
