//! Releases pods to the scheduler, in queue order, as far as their namespace's quotas allow.
//!
//! A translated pod is blocked by not creating its claims, and any other pod by a scheduling gate.

mod candidate;
mod estimator;
mod scopes;
#[cfg(test)]
mod tests;
mod usage;
mod validation;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use self::validation::validate_quota_keys;
use self::{
    candidate::QuotaCandidate,
    estimator::{UpperBoundCache, UsageEstimator},
    usage::QuotaUsage,
};
use crate::{
    actions::PodRelease,
    cache::{NamespacedName, list_in_namespace},
    context::CycleContext,
    translate::ClaimBuilder,
};

#[derive(Default)]
pub struct QuotaController {
    /// The value is the pod's UID if the pod has been released, but the cache does not show that
    /// yet.
    blocked_pods: BTreeMap<NamespacedName, Option<String>>,
    /// The namespaces that had pending writes or ran out of budget in the previous cycle.
    dirty_namespaces: BTreeSet<Arc<str>>,
    bounds: UpperBoundCache,
}

/// The result of evaluating one namespace in one cycle.
#[derive(PartialEq)]
enum NamespaceResult {
    UpToDate,
    WritesPending,
    BudgetExhausted,
}

impl QuotaController {
    /// Recomputes the usage of each namespace in which a pod, claim or quota has changed.
    pub fn run_cycle(&mut self, context: &mut CycleContext) {
        let cache = context.cache;
        let memory_sizes = Vec::from_iter(context.totals.list_memory_sizes());
        let claim_builder = ClaimBuilder {
            driver: context.driver,
            has_consumable_capacity: cache.has_consumable_capacity,
            memory_sizes: &memory_sizes,
        };
        let mut namespaces =
            &std::mem::take(&mut self.dirty_namespaces) | &context.changes.namespaces;
        if context.has_inventory_changed {
            self.bounds.clear();
            let names = cache
                .quotas
                .keys()
                .chain(self.blocked_pods.keys())
                .chain(&context.changes.pods);
            namespaces.extend(names.map(|name| name.namespace.clone()));
        }
        for namespace in namespaces {
            let usages = Vec::from_iter(
                list_in_namespace(&cache.quotas, &namespace).flat_map(QuotaUsage::list_from_quota),
            );
            let blocked_pods = BTreeMap::from_iter(
                self.blocked_pods
                    .extract_if(NamespacedName::namespace_range(&namespace), |_, _| true),
            );
            let pods = if usages.is_empty() {
                let changed = context
                    .changes
                    .pods
                    .range(NamespacedName::namespace_range(&namespace));
                let names = BTreeSet::from_iter(changed.chain(blocked_pods.keys()));
                let pods = names.into_iter().filter_map(|name| cache.pods.get(name));
                Vec::from_iter(pods.filter(|pod| pod.is_gated || pod.annotation.is_some()))
            } else {
                list_in_namespace(&cache.pods, &namespace).collect()
            };
            let mut candidates = Vec::from_iter(pods.into_iter().map(|pod| {
                let mut candidate = QuotaCandidate::new(pod, cache, &claim_builder);
                candidate.is_admitted |= blocked_pods
                    .get(&pod.name)
                    .is_some_and(|uid| uid.as_ref() == Some(&pod.uid));
                candidate
            }));
            candidates.sort_by_cached_key(|candidate| {
                (!candidate.is_admitted).then(|| candidate.pod.queue_key())
            });
            let result = self.evaluate_namespace(&namespace, candidates, usages, context);
            if result == NamespaceResult::BudgetExhausted {
                blocked_pods
                    .into_iter()
                    .for_each(|(name, uid)| _ = self.blocked_pods.entry(name).or_insert(uid));
                context.actions.requeue_by(context.now);
            }
            if result != NamespaceResult::UpToDate {
                self.dirty_namespaces.insert(namespace);
            }
        }
    }

    fn evaluate_namespace(
        &mut self,
        namespace: &Arc<str>,
        candidates: Vec<QuotaCandidate>,
        mut usages: Vec<QuotaUsage>,
        context: &mut CycleContext,
    ) -> NamespaceResult {
        let count_writes = |context: &CycleContext| {
            context.actions.pod_releases.len() + context.actions.quota_updates.len()
        };
        let initial_write_count = count_writes(context);
        let mut estimator = UsageEstimator::new(&mut self.bounds, namespace);
        for candidate in candidates {
            let pod = candidate.pod;
            let result = candidate.add_usage(&mut usages, &mut estimator, context);
            if estimator.is_budget_exhausted {
                return NamespaceResult::BudgetExhausted;
            }
            if !candidate.is_blocked() || pod.is_deleted {
                continue;
            }
            self.blocked_pods.insert(
                pod.name.clone(),
                (result == Ok(true)).then(|| pod.uid.clone()),
            );
            match &result {
                Err(status) => context.set_pending_reason(pod, status.reason, &status.message),
                Ok(_) => context.clear_pending_reason(&pod.name),
            }
            if result == Ok(true) {
                context.actions.pod_releases.push(PodRelease {
                    pod: pod.clone(),
                    claims: candidate.missing_claims.unwrap_or_default(),
                });
            }
        }
        context
            .actions
            .quota_updates
            .extend(usages.iter().filter_map(QuotaUsage::build_status_update));
        if count_writes(context) > initial_write_count {
            NamespaceResult::WritesPending
        } else {
            NamespaceResult::UpToDate
        }
    }
}
