//! Nominates devices for pending pods, and reconciles the devices that each GPU publishes.

mod node_ranking;
mod nomination;
mod pending_pods;
mod queue;
mod stranded_pods;
mod transition;

pub use self::{
    pending_pods::PendingPods,
    stranded_pods::StrandedPodEvictor,
    transition::{GpuHistory, reconcile_plans, update_histories},
};
