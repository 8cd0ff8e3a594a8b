//! Keeps each GPU's index stable across reboots, and when other GPUs are added or removed.

use std::{collections::BTreeMap, io, path::PathBuf};

use kerf_api::{GpuIndex, GpuUuid, PciAddress};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::atomic_file;

const FORMAT: u32 = 1;

/// The GPUs in the machine. An unresponsive GPU has no UUID, but keeps its index.
pub type PresentGpus = BTreeMap<PciAddress, Option<GpuUuid>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct IndexEntry {
    index: GpuIndex,
    uuid: Option<GpuUuid>,
    address: Option<PciAddress>,
}

#[derive(Serialize, Deserialize)]
struct IndexFile {
    format: u32,
    gpus: Vec<IndexEntry>,
}

#[derive(Clone, Default)]
pub struct GpuIndexStore {
    /// If `None`, indices are not persisted.
    path: Option<PathBuf>,
    entries: Vec<IndexEntry>,
}

impl GpuIndexStore {
    /// `recorded` has the indices that prepared claims use, as a fallback if the file is lost.
    pub fn new(path: PathBuf, recorded: BTreeMap<GpuIndex, GpuUuid>) -> Self {
        let entries = recorded.into_iter().map(|(index, uuid)| IndexEntry {
            index,
            uuid: Some(uuid),
            address: None,
        });
        Self {
            path: Some(path),
            entries: entries.collect(),
        }
    }

    /// Assigns an index to each GPU in `present`, and persists the assignment.
    pub async fn assign_indices(
        &mut self,
        present: PresentGpus,
    ) -> io::Result<BTreeMap<PciAddress, GpuIndex>> {
        let mut store = self.clone();
        let indices;
        (*self, indices) = atomic_file::run_blocking(move || {
            let indices = store.assign_indices_blocking(&present)?;
            Ok((store, indices))
        })
        .await?;
        Ok(indices)
    }

    fn assign_indices_blocking(
        &mut self,
        present: &PresentGpus,
    ) -> io::Result<BTreeMap<PciAddress, GpuIndex>> {
        let Some(path) = &self.path else {
            return Ok(compute_indices(&mut self.entries, present));
        };
        // During an upgrade, two drivers share the file.
        let lock = atomic_file::open_shared(&path.with_extension("lock"))?;
        lock.lock()?;
        match atomic_file::ignore_not_found(fs_err::read(path))?
            .map(|json| serde_json::from_slice(&json))
        {
            Some(Ok(IndexFile { gpus, .. })) => self.entries = gpus,
            Some(Err(error)) => warn!(path = %path.display(), "rebuilding a corrupt file: {error}"),
            None => {}
        }
        let assigned = compute_indices(&mut self.entries, present);
        let json = serde_json::to_vec(&IndexFile {
            format: FORMAT,
            gpus: self.entries.clone(),
        })?;
        atomic_file::update(path, &json)?.sync()?;
        Ok(assigned)
    }
}

/// A GPU with a known UUID keeps its index at any address. Any other GPU takes the index of the GPU
/// that it replaces at its address, or else an index that has never been used.
fn compute_indices(
    entries: &mut Vec<IndexEntry>,
    present: &PresentGpus,
) -> BTreeMap<PciAddress, GpuIndex> {
    let mut assigned = BTreeMap::new();
    for (address, uuid) in present.iter().filter(|(_, uuid)| uuid.is_some()) {
        let unused = |entry: &&IndexEntry| !assigned.values().any(|index| *index == entry.index);
        let entry = entries
            .iter()
            .filter(unused)
            .find(|entry| entry.uuid == *uuid);
        assigned.extend(entry.map(|entry| (address.clone(), entry.index)));
    }
    for address in present.keys() {
        if assigned.contains_key(address) {
            continue;
        }
        let unused = |entry: &&IndexEntry| !assigned.values().any(|index| *index == entry.index);
        let at_address = entries
            .iter()
            .filter(unused)
            .find(|entry| entry.address.as_ref() == Some(address));
        let index = at_address.map(|entry| entry.index).unwrap_or_else(|| {
            let index = (0..)
                .map(GpuIndex)
                .find(|index| entries.iter().all(|entry| entry.index != *index));
            let index = index.expect("an unused index exists");
            entries.push(IndexEntry {
                index,
                uuid: None,
                address: None,
            });
            index
        });
        assigned.insert(address.clone(), index);
    }
    for entry in entries {
        if let Some((address, _)) = assigned.iter().find(|(_, index)| **index == entry.index) {
            entry.address = Some(address.clone());
            entry.uuid = present[address].clone().or(entry.uuid.take());
        }
    }
    assigned
}

#[cfg(test)]
mod tests {
    use kerf_fixtures::{fuzz, stored_formats};

    use super::*;

    /// `gpu_list` lists each GPU as `bus=uuid`, or as `bus=?` if it is unresponsive.
    fn assign_from_text(store: &mut GpuIndexStore, gpu_list: &str) -> Vec<u32> {
        let parse_gpu = |(bus, uuid)| {
            (
                format!("0000:{bus}:00.0").parse().unwrap(),
                format!("GPU-{uuid}").parse().ok(),
            )
        };
        let present = gpu_list
            .split(' ')
            .map(|text| parse_gpu(text.split_once('=').unwrap()))
            .collect();
        store
            .assign_indices_blocking(&present)
            .unwrap()
            .values()
            .map(|index| index.0)
            .collect()
    }

    fn replay_history(history: &[&str]) -> Vec<u32> {
        let directory = tempfile::tempdir().unwrap();
        let restart = |gpu_list: &&str| {
            assign_from_text(
                &mut GpuIndexStore::new(directory.path().join("names.json"), [].into()),
                gpu_list,
            )
        };
        history
            .iter()
            .map(restart)
            .collect::<Vec<_>>()
            .pop()
            .unwrap()
    }

    #[test]
    fn index_survives_removal_of_other_gpus_and_address_change() {
        assert_eq!(replay_history(&["01=a 02=b 03=c", "02=b 03=c"]), [1, 2]);
        assert_eq!(replay_history(&["01=a 02=b", "01=b 02=a"]), [1, 0]);
    }

    #[test]
    fn replacement_gpu_reuses_the_index_and_added_gpu_gets_a_new_one() {
        assert_eq!(
            replay_history(&["02=a 03=b", "01=new 02=other 03=b"]),
            [2, 0, 1]
        );
        assert_eq!(
            replay_history(&["01=a 02=b", "02=b 03=new", "01=a 02=b 03=new"]),
            [0, 1, 2]
        );
    }

    #[test]
    fn unresponsive_gpu_keeps_its_index() {
        assert_eq!(replay_history(&["01=? 02=b", "01=a 02=b"]), [0, 1]);
        assert_eq!(
            replay_history(&["01=a 02=b", "01=? 02=b", "02=b 03=a"]),
            [1, 0]
        );
    }

    #[test]
    fn indices_in_use_survive_file_corruption() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("names.json");
        fs_err::write(&path, "{\"form").unwrap();
        let mut store = GpuIndexStore::new(path, [(GpuIndex(0), "GPU-b".parse().unwrap())].into());
        assert_eq!(assign_from_text(&mut store, "01=a 02=b"), [1, 0]);
    }

    #[test]
    fn stored_samples_round_trip() {
        stored_formats::assert_round_trips::<IndexFile>("names.json");
    }

    #[test]
    fn fuzzed_file_never_yields_duplicate_indices() {
        let valid = stored_formats::read_samples("names.json").remove(0);
        let parse_gpu = |bus| {
            (
                format!("0000:0{bus}:00.0").parse().unwrap(),
                format!("GPU-{bus}").parse().ok(),
            )
        };
        let present = PresentGpus::from([1, 2, 9].map(parse_gpu));
        fuzz::cases(|random| {
            let Ok(IndexFile { mut gpus, .. }) = serde_json::from_value(fuzz::json(random, &valid))
            else {
                return;
            };
            assert_eq!(
                std::collections::BTreeSet::from_iter(
                    compute_indices(&mut gpus, &present).into_values()
                )
                .len(),
                3
            );
        });
    }
}
