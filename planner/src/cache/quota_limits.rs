//! Parses the GPU limits of a ResourceQuota.

use k8s_openapi::api::core::v1::ResourceQuota;
use kerf_api::{
    extended_resources::{self, HAMI_CORES, HAMI_MEMORY, ResourceKind},
    parse_quantity,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QuotaResource<'a> {
    /// An extended resource, summed over containers as Kubernetes does.
    Resource(&'a str),
    /// As HAMi counts: the total over all GPUs, for pods that request HAMi's resources.
    HamiMemory,
    HamiCores,
    /// The total over all claims, translated or not.
    Memory,
    Cores,
}

#[derive(Clone, Copy)]
pub struct QuotaLimit<'a> {
    pub key: &'a str,
    pub resource: QuotaResource<'a>,
    /// Memory is in MiB.
    pub max: u64,
}

impl QuotaLimit<'_> {
    pub fn format_amount(&self, amount: u64) -> String {
        format!(
            "{amount}{}",
            if self.resource == QuotaResource::Memory {
                "Mi"
            } else {
                ""
            }
        )
    }
}

pub fn list_limits(quota: &ResourceQuota) -> impl Iterator<Item = QuotaLimit<'_>> {
    quota
        .spec
        .iter()
        .flat_map(|spec| spec.hard.iter().flatten())
        .filter_map(|(key, amount)| {
            let limits_suffix = key.strip_prefix("limits.");
            let amount = parse_quantity(amount)?;
            let resource = limits_suffix
                .or(key.strip_prefix("requests."))
                .unwrap_or(key);
            let quota_resource = match (resource, limits_suffix) {
                ("kerf.dev/memory", _) => QuotaResource::Memory,
                ("kerf.dev/cores", _) => QuotaResource::Cores,
                (HAMI_MEMORY, Some(_)) => QuotaResource::HamiMemory,
                (HAMI_CORES, Some(_)) => QuotaResource::HamiCores,
                _ => extended_resources::classify_resource(resource)
                    .filter(|_| resource != key)
                    .map(|_| QuotaResource::Resource(resource))?,
            };
            let max = match quota_resource {
                QuotaResource::Memory => extended_resources::convert_to_mib(amount),
                // A namespace's total in MiB can be far above the memory of one GPU.
                _ if extended_resources::classify_resource(resource)
                    == Some(ResourceKind::Memory)
                    && amount >= 1e9 =>
                {
                    extended_resources::convert_to_mib(amount)
                }
                _ => amount,
            };
            Some(QuotaLimit {
                key,
                resource: quota_resource,
                max: max as u64,
            })
        })
}

pub fn limits_all_claims(quota: &ResourceQuota) -> bool {
    list_limits(quota)
        .any(|limit| matches!(limit.resource, QuotaResource::Memory | QuotaResource::Cores))
}
