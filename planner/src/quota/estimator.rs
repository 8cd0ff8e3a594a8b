//! Computes the GPU memory and cores of an allocated claim, or an upper bound for an unallocated
//! one.

use std::{collections::HashMap, sync::Arc, time::Duration};

use k8s_openapi::api::resource::v1::DeviceClaim;

use crate::{
    allocator::{AllocationFailure, PodRequests, SubRequest, list_subrequests},
    cache::{ClaimSummary, GpuAmount},
    context::CycleContext,
};

/// If the selectors take longer than this, the request is estimated without its per-GPU selectors.
const SELECTOR_BUDGET: Duration = Duration::from_millis(100);
const MAX_CACHED_BOUNDS: usize = 50_000;

fn find_max_amount(sizes: impl Iterator<Item = GpuAmount>) -> Option<GpuAmount> {
    sizes.reduce(|a, b| GpuAmount {
        memory: a.memory.max(b.memory),
        cores: a.cores.max(b.cores),
    })
}

/// Keyed by request. Valid until the GPU inventory changes.
pub type UpperBoundCache = HashMap<(u64, String), Option<GpuAmount>>;

/// Estimates the claims of one namespace, within that namespace's time budget.
pub struct UsageEstimator<'a> {
    bounds: &'a mut UpperBoundCache,
    namespace: &'a Arc<str>,
    /// Whether an estimate was skipped because the time budget ran out.
    pub is_budget_exhausted: bool,
}

impl<'a> UsageEstimator<'a> {
    pub fn new(bounds: &'a mut UpperBoundCache, namespace: &'a Arc<str>) -> Self {
        Self {
            bounds,
            namespace,
            is_budget_exhausted: false,
        }
    }

    /// Returns `None` if `claim` is unallocated and no known GPU matches it.
    pub fn estimate_claim(
        &mut self,
        claim: &ClaimSummary,
        context: &mut CycleContext,
    ) -> Option<GpuAmount> {
        if let Some(pending_request) = &claim.pending_request {
            return self.estimate_pending_request(pending_request, context);
        }
        let node_info = claim.node().and_then(|node| context.node_index.get(node));
        let sizes = claim.list_devices(context.driver).filter_map(|device| {
            node_info?
                .get_gpu_state(device.gpu)
                .map(|gpu_state| gpu_state.compute_size(gpu_state.build_allocation(device)))
        });
        Some(sizes.sum())
    }

    fn estimate_pending_request(
        &mut self,
        pending_request: &DeviceClaim,
        context: &mut CycleContext,
    ) -> Option<GpuAmount> {
        let mut alternatives = pending_request
            .requests
            .iter()
            .flatten()
            .flat_map(list_subrequests);
        alternatives
            .all(|alternative| {
                context
                    .cache
                    .classes
                    .contains_key(&*alternative.device_class_name)
            })
            .then_some(())?;
        let pod_requests =
            PodRequests::from_claims([pending_request], &context.cache.classes, context.driver);
        let bounds = pod_requests.requests.iter().map(|subrequests| {
            find_max_amount(
                subrequests
                    .iter()
                    .filter_map(|subrequest| self.get_upper_bound(subrequest, context)),
            )
        });
        Some(bounds.collect::<Option<Vec<_>>>()?.into_iter().sum())
    }

    fn get_upper_bound(
        &mut self,
        subrequest: &SubRequest,
        context: &mut CycleContext,
    ) -> Option<GpuAmount> {
        if subrequest.is_admin {
            return Some(GpuAmount::default());
        }
        if self.bounds.len() > MAX_CACHED_BOUNDS {
            self.bounds.clear();
        }
        let key = (
            subrequest.fingerprint().hash,
            serde_json::json!([subrequest.count, subrequest.tolerations]).to_string(),
        );
        if let Some(cached) = self.bounds.get(&key) {
            return *cached;
        }
        let now = context.clock.now();
        self.is_budget_exhausted |= context
            .time_budgets
            .get_deadline(self.namespace, now)
            .is_some_and(|deadline| deadline <= now);
        if self.is_budget_exhausted {
            context
                .time_budgets
                .record_usage(self.namespace, Duration::ZERO, true);
            return None;
        }
        let started = context.clock.get_thread_cpu_time();
        let bound = compute_upper_bound(subrequest, context)
            .or_else(|_| compute_upper_bound(&subrequest.without_per_gpu_selectors(), context))
            .ok()
            .flatten();
        context.time_budgets.record_usage(
            self.namespace,
            context.clock.get_thread_cpu_time() - started,
            false,
        );
        *self.bounds.entry(key).or_insert(bound)
    }
}

fn compute_upper_bound(
    subrequest: &SubRequest,
    context: &mut CycleContext,
) -> Result<Option<GpuAmount>, AllocationFailure> {
    context.allocator.set_selector_budget(SELECTOR_BUDGET);
    let mut bound = None;
    for node_info in context.node_index.iter() {
        let candidates = match context.allocator.list_candidates(
            node_info.name(),
            &node_info.gpu_states,
            subrequest,
            &[],
            true,
        ) {
            Err(AllocationFailure::SelectorTimeout) => {
                return Err(AllocationFailure::SelectorTimeout);
            }
            other => other.unwrap_or_default(),
        };
        let device_bound = find_max_amount(candidates.iter().map(|candidate| {
            node_info.gpu_states[candidate.state_index].compute_size(candidate.allocation)
        }));
        let count = subrequest.count.unwrap_or(candidates.len()).min(32);
        bound = find_max_amount(bound.into_iter().chain(
            device_bound.map(|device_bound| std::iter::repeat_n(device_bound, count).sum()),
        ));
    }
    Ok(bound)
}
