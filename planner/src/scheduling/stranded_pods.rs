//! Evicts pods that are bound to a device that cannot be prepared. A binding is permanent, so such
//! a pod must be replaced.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use crate::{
    actions::PendingReason,
    cache::{NamespacedName, NodeName},
    context::CycleContext,
    nodes::{GpuKey, StrandedClaim},
};

pub struct StrandedPodEvictor {
    timeout: Duration,
    /// Keyed by pod name and UID.
    stranded_since: HashMap<(NamespacedName, String), Instant>,
}

impl StrandedPodEvictor {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            stranded_since: HashMap::new(),
        }
    }

    /// `nodes` must include every node with a stranded claim. No pod is evicted from
    /// `eviction_blocked_gpus`.
    pub fn run_cycle<'a>(
        &mut self,
        nodes: impl Iterator<Item = &'a NodeName>,
        eviction_blocked_gpus: &HashSet<GpuKey>,
        context: &mut CycleContext,
    ) {
        let previous = std::mem::take(&mut self.stranded_since);
        let mut timed_out_pods = Vec::new();
        for node_info in nodes.filter_map(|name| context.node_index.get(name)) {
            let is_evictable = |stranded: &&StrandedClaim| {
                stranded.failed_gpu.is_none_or(|gpu| {
                    !eviction_blocked_gpus.contains(&GpuKey {
                        node: node_info.name().clone(),
                        index: gpu,
                    })
                })
            };
            for StrandedClaim { claim, reason, .. } in
                node_info.stranded.iter().filter(is_evictable)
            {
                for pod in context
                    .cache
                    .list_consumers(claim)
                    .filter(|pod| !pod.has_started && !pod.is_deleted)
                {
                    let key = (pod.name.clone(), pod.uid.clone());
                    let stranded_since = previous.get(&key).copied().unwrap_or(context.now);
                    if self.stranded_since.insert(key, stranded_since).is_none()
                        && context.now - stranded_since >= self.timeout
                    {
                        timed_out_pods.push((pod.clone(), reason.clone()));
                    }
                }
            }
        }
        previous
            .keys()
            .filter(|key| !self.stranded_since.contains_key(key))
            .for_each(|(name, _)| context.clear_pending_reason(name));
        for (pod, reason) in timed_out_pods {
            let next_step = if pod.has_controller {
                "evicting the pod, for its controller to replace"
            } else {
                "delete the pod and create it again"
            };
            context.set_pending_reason(
                &pod,
                PendingReason::Stranded,
                &format!("{reason}; {next_step}"),
            );
            context
                .actions
                .evictions
                .extend(pod.has_controller.then_some(pod));
        }
    }
}
