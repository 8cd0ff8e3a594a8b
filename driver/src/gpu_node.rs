//! Watches this node's GpuNode, whose spec holds the controller's plans.

use std::{pin::pin, sync::Arc};

use futures::StreamExt;
use kerf_api::{
    Gpu, GpuIndex,
    crd::{GpuNode, Plan},
};
use kube::{
    Api, Client,
    runtime::{WatchStreamExt, watcher},
};
use tokio::sync::watch;
use tracing::warn;

pub type GpuNodeReceiver = watch::Receiver<GpuNodeState>;

#[derive(Clone, Default)]
pub enum GpuNodeState {
    /// The API server has not responded yet.
    #[default]
    Pending,
    /// The object has not existed since the driver started.
    Absent,
    Present(Arc<GpuNode>),
    /// The object was deleted. This replacement has its last spec, and is to be created.
    Deleted(Arc<GpuNode>),
}

impl GpuNodeState {
    pub fn is_pending(&self) -> bool {
        matches!(self, Self::Pending)
    }

    pub fn get_object(&self) -> Option<&GpuNode> {
        match self {
            Self::Pending | Self::Absent => None,
            Self::Present(object) | Self::Deleted(object) => Some(object),
        }
    }

    /// Returns the plan for `index`, unless it was made for another GPU than `gpu`.
    pub fn find_plan(&self, index: GpuIndex, gpu: &Gpu) -> Option<&Plan> {
        self.get_object()?
            .spec
            .plans
            .get(&index)
            .filter(|plan| plan.uuid == gpu.uuid)
    }
}

pub async fn watch_gpu_node(client: Client, node: &str, sender: watch::Sender<GpuNodeState>) -> ! {
    let mut changes =
        pin!(watcher::watch_object(Api::<GpuNode>::all(client), node).default_backoff());
    while let Some(change) = changes.next().await {
        match change {
            Ok(object) => sender.send_modify(|state| {
                *state = match (object, state.get_object()) {
                    (Some(object), _) => GpuNodeState::Present(object.into()),
                    // The spec's cordons, retirements and rules must survive the deletion.
                    (None, Some(last)) => {
                        GpuNodeState::Deleted(GpuNode::new(node, last.spec.clone()).into())
                    }
                    (None, None) => GpuNodeState::Absent,
                };
            }),
            Err(error) => warn!("cannot watch this node's GpuNode: {error}"),
        }
    }
    std::future::pending().await
}
