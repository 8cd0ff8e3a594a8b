//! The usage of one limit of a ResourceQuota.

use std::{collections::HashSet, sync::Arc};

use k8s_openapi::api::core::v1::ResourceQuota;
use kerf_api::parse_quantity;
use kube::ResourceExt;

use crate::{
    actions::QuotaUpdate,
    cache::{QuotaLimit, QuotaResource, list_limits},
};

pub struct QuotaUsage<'a> {
    pub quota: &'a ResourceQuota,
    pub limit: QuotaLimit<'a>,
    pub used: u64,
    /// The claims already counted, so that a claim shared by several pods counts once.
    pub claims: HashSet<Arc<str>>,
}

impl<'a> QuotaUsage<'a> {
    pub fn list_from_quota(quota: &'a ResourceQuota) -> impl Iterator<Item = Self> {
        list_limits(quota).map(move |limit| Self {
            quota,
            limit,
            used: 0,
            claims: HashSet::new(),
        })
    }

    pub fn describe_excess(&self, amount: u64) -> String {
        let next_step = if amount > self.limit.max {
            "ask for less, or have the quota raised"
        } else {
            "it waits until that fits"
        };
        let [amount, used, max] =
            [amount, self.used, self.limit.max].map(|amount| self.limit.format_amount(amount));
        let quota = self.quota.name_any();
        let key = self.limit.key;
        format!(
            "quota {quota} limits {key} to {max}, of which {used} is in use, and this pod could take {amount}; {next_step}"
        )
    }

    /// Returns an update if `status.used` differs. Skips `requests.` keys, whose usage Kubernetes
    /// would overwrite.
    pub fn build_status_update(&self) -> Option<QuotaUpdate> {
        let reported = self
            .quota
            .status
            .as_ref()
            .and_then(|status| status.used.as_ref()?.get(self.limit.key))
            .and_then(parse_quantity);
        let unit = if self.limit.resource == QuotaResource::Memory {
            1 << 20
        } else {
            1
        };
        let has_changed = !self.limit.key.starts_with("requests.")
            && reported != Some(self.used.saturating_mul(unit) as f64);
        has_changed.then(|| QuotaUpdate {
            namespace: self.quota.namespace().unwrap_or_default(),
            quota: self.quota.name_any(),
            key: self.limit.key.into(),
            used: self.limit.format_amount(self.used),
        })
    }
}
