//! Validates the Kerf keys of a ResourceQuota at admission.

use k8s_openapi::api::core::v1::ResourceQuota;

use crate::cache::list_limits;

/// Rejects a misspelled `kerf.dev/` key, which would limit nothing.
pub fn validate_quota_keys(quota: &ResourceQuota) -> anyhow::Result<()> {
    let keys = quota
        .spec
        .iter()
        .flat_map(|spec| spec.hard.iter().flatten())
        .map(|(key, _)| key);
    let mut kerf_keys = keys.filter(|key| {
        key.trim_start_matches("requests.")
            .trim_start_matches("limits.")
            .starts_with("kerf.dev/")
    });
    match kerf_keys.find(|key| list_limits(quota).all(|limit| limit.key != *key)) {
        Some(key) => {
            anyhow::bail!(
                "{key:?} would limit nothing; Kerf's keys are kerf.dev/memory and kerf.dev/cores"
            )
        }
        None => Ok(()),
    }
}
