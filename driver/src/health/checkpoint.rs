//! The health records on disk, so that a restart does not clear a fault. Later releases must be
//! able to read this format.

use std::{collections::BTreeMap, io, path::Path};

use kerf_api::{GpuIndex, health::Health};
use serde::{Deserialize, Serialize};

use super::record::HealthRecord;
use crate::atomic_file;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HealthCheckpoint {
    format: u32,
    /// The boot and the kernel module instance in which the GPUs were last seen.
    #[serde(rename = "boot")]
    pub boot_id: String,
    #[serde(rename = "load")]
    pub module_instance_id: u64,
    /// The sequence number of the first unprocessed record in that boot's kernel log.
    pub next_record: u64,
    #[serde(rename = "charts")]
    pub records: BTreeMap<GpuIndex, HealthRecord>,
}

impl HealthCheckpoint {
    pub fn new(
        boot_id: String,
        module_instance_id: u64,
        known: BTreeMap<GpuIndex, Health>,
    ) -> Self {
        let records = known
            .into_iter()
            .map(|(index, health)| {
                (
                    index,
                    HealthRecord {
                        health,
                        ..HealthRecord::default()
                    },
                )
            })
            .collect();
        Self {
            format: FORMAT,
            boot_id,
            module_instance_id,
            next_record: 0,
            records,
        }
    }

    /// Returns `None` if the file is missing or corrupt.
    pub fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice(&fs_err::read(path).ok()?).ok()
    }

    pub fn write(&self, path: &Path) -> io::Result<()> {
        atomic_file::replace(path, &serde_json::to_vec(self)?)?.sync()
    }

    pub fn collect_health(&self) -> BTreeMap<GpuIndex, Health> {
        self.records
            .iter()
            .map(|(index, record)| (*index, record.health.clone()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use kerf_api::health::FaultCode;
    use kerf_fixtures::{fuzz, stored_formats};

    use super::*;

    #[test]
    fn stored_samples_round_trip() {
        stored_formats::assert_round_trips::<HealthCheckpoint>("health.json");
    }

    #[test]
    fn fuzzed_checkpoint_does_not_mask_a_new_fault() {
        let valid = stored_formats::read_samples("health.json").remove(0);
        fuzz::cases(|random| {
            let Ok(HealthCheckpoint { records, .. }) =
                serde_json::from_value(fuzz::json(random, &valid))
            else {
                return;
            };
            for mut record in records.into_values() {
                record.apply_poll_result(vec![FaultCode::RESET_NEEDED.into()]);
                record.health.update_state(&Default::default(), false);
                assert!(
                    !record.health.state.is_in_service()
                        && !record.health.describe_state().is_empty()
                );
            }
        });
    }
}
