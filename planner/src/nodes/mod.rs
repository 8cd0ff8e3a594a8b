//! The planner's view of each GPU node, derived from the cluster cache.

mod cluster_totals;
mod node_index;
mod node_info;

pub use self::{
    cluster_totals::{ClusterTotals, MemorySizeCount, ModelMetric},
    node_index::{NodeChange, NodeIndex, Version},
    node_info::{ClaimedDevice, GpuKey, NodeInfo, StrandedClaim},
};
