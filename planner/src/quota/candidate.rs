//! A pod under quota evaluation, and its contribution to each quota's usage.

use std::sync::Arc;

use k8s_openapi::api::resource::v1::ResourceClaim;
use kerf_api::extended_resources::{self, GPU};

use super::{estimator::UsageEstimator, scopes::matches_scopes, usage::QuotaUsage};
use crate::{
    actions::{PendingReason, PendingStatus},
    cache::{ClaimSummary, ClusterCache, GpuAmount, NamespacedName, PodSummary, QuotaResource},
    context::CycleContext,
    translate::ClaimBuilder,
    translation_annotation::TranslationAnnotation,
};

pub struct QuotaCandidate<'a> {
    pub pod: &'a Arc<PodSummary>,
    /// Whether the pod has already been released to the scheduler.
    pub is_admitted: bool,
    /// The pod's translated claims that do not exist yet, or why they cannot be built.
    pub missing_claims: Result<Vec<ResourceClaim>, String>,
    /// The existing claims and `missing_claims`.
    claims: Vec<Arc<ClaimSummary>>,
    /// Read from a claim, because a copy made by `kubectl debug` has the claims but not the
    /// annotation.
    original_annotation: Option<TranslationAnnotation>,
}

impl<'a> QuotaCandidate<'a> {
    pub fn new(
        pod: &'a Arc<PodSummary>,
        cache: &ClusterCache,
        claim_builder: &ClaimBuilder,
    ) -> Self {
        let annotated_claims = pod.annotation.iter().flat_map(|annotation| {
            annotation
                .claims
                .iter()
                .map(move |claim| (annotation, claim))
        });
        let missing_claims: Result<Vec<_>, _> = annotated_claims
            .filter(|(_, claim)| {
                pod.node.is_none() && !cache.claims.contains_key(&pod.name.with_name(&claim.name))
            })
            .map(|(annotation, claim)| claim_builder.build_claim(annotation, claim, pod))
            .collect();
        let mut claims = Vec::from_iter(cache.list_pod_claims(pod).flatten().cloned());
        let mut annotations = claims
            .iter()
            .filter(|_| pod.annotation.is_none())
            .filter_map(|claim| claim.annotation.as_ref());
        let original_annotation =
            annotations.find_map(|annotation| serde_json::from_str(annotation).ok());
        claims.extend(missing_claims.iter().flatten().map(|claim| {
            ClaimSummary::from_claim(NamespacedName::from_object(claim), claim.clone()).into()
        }));
        let mut candidate = Self {
            pod,
            is_admitted: false,
            missing_claims,
            claims,
            original_annotation,
        };
        candidate.is_admitted = !candidate.is_blocked();
        candidate
    }

    fn annotation(&self) -> Option<&TranslationAnnotation> {
        self.pod
            .annotation
            .as_deref()
            .or(self.original_annotation.as_ref())
    }

    pub fn is_blocked(&self) -> bool {
        self.pod.is_gated || !self.missing_claims.as_ref().is_ok_and(Vec::is_empty)
    }

    /// Adds the pod's GPU usage to each quota in `usages` whose scope matches it. Returns
    /// `Ok(false)` while a gated pod's claims do not all exist. An admitted pod's usage is added
    /// even if it exceeds the quota.
    pub fn add_usage(
        &self,
        usages: &mut [QuotaUsage],
        estimator: &mut UsageEstimator,
        context: &mut CycleContext,
    ) -> Result<bool, PendingStatus> {
        self.missing_claims
            .as_ref()
            .map_err(|reason| PendingStatus::new(PendingReason::NoMatch, reason))?;
        let mut usages = Vec::from_iter(
            usages
                .iter_mut()
                .filter(|usage| matches_scopes(usage.quota, &self.pod.quota_attributes)),
        );
        if self.pod.is_gated
            && self.claims.len() < self.pod.claims.len()
            && !self.is_admitted
            && !usages.is_empty()
        {
            return Ok(false);
        }
        let mut amounts = Vec::new();
        for usage in &usages {
            let estimate = |get_field: fn(GpuAmount) -> u64| {
                let uncounted = self
                    .claims
                    .iter()
                    .filter(|claim| !usage.claims.contains(&claim.name.name));
                uncounted
                    .map(|claim| {
                        estimator
                            .estimate_claim(claim, context)
                            .map(get_field)
                            .or(self.is_admitted.then_some(0))
                    })
                    .sum()
            };
            let unknown = "no GPU matches its claims, so its quota usage cannot be estimated";
            let amount = self
                .compute_amount(usage, estimate)
                .ok_or_else(|| PendingStatus::new(PendingReason::NoMatch, unknown))?;
            if !self.is_admitted
                && amount > 0
                && usage.used.saturating_add(amount) > usage.limit.max
            {
                return Err(PendingStatus::new(
                    PendingReason::OverQuota,
                    usage.describe_excess(amount),
                ));
            }
            amounts.push(amount);
        }
        for (usage, amount) in usages.iter_mut().zip(amounts) {
            usage.used = usage.used.saturating_add(amount);
            usage
                .claims
                .extend(self.claims.iter().map(|claim| claim.name.name.clone()));
        }
        Ok(true)
    }

    fn compute_amount(
        &self,
        usage: &QuotaUsage,
        estimate: impl FnOnce(fn(GpuAmount) -> u64) -> Option<u64>,
    ) -> Option<u64> {
        let mut annotated_claims = self
            .annotation()
            .into_iter()
            .flat_map(|annotation| &annotation.claims);
        match usage.limit.resource {
            QuotaResource::Resource(_)
                if annotated_claims.any(|claim| usage.claims.contains(&*claim.name)) =>
            {
                Some(0)
            }
            QuotaResource::Resource(name) => Some(self.get_requested(name)),
            QuotaResource::HamiMemory if self.annotation().is_none() => {
                Some(self.pod.quota_attributes.hami_memory)
            }
            QuotaResource::HamiCores if self.annotation().is_none() => {
                Some(self.pod.quota_attributes.hami_cores)
            }
            QuotaResource::HamiMemory | QuotaResource::HamiCores
                if self.get_requested(GPU) == 0 =>
            {
                Some(0)
            }
            QuotaResource::HamiMemory | QuotaResource::Memory => {
                estimate(|size| size.memory.to_mib())
            }
            QuotaResource::HamiCores | QuotaResource::Cores => estimate(|size| size.cores.0),
        }
    }

    /// Returns the requested amount of an extended resource, also for pods that a device plugin
    /// serves.
    fn get_requested(&self, resource: &str) -> u64 {
        match self.annotation() {
            Some(annotation) => annotation.counted.get(resource).copied(),
            None => self
                .pod
                .requests
                .get(resource)
                .map(|amount| extended_resources::convert_to_mib(*amount) as u64),
        }
        .unwrap_or_default()
    }
}
