//! During an upgrade two drivers change the same GPUs. Each GPU's lock file holds a generation
//! number, by which a driver detects that the other has made its inventory stale.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use kerf_api::GpuIndex;

use crate::atomic_file;

pub struct GpuGenerations {
    directory: PathBuf,
    /// The generations that this driver's inventory reflects.
    observed: Mutex<BTreeMap<GpuIndex, u64>>,
}

impl GpuGenerations {
    /// Must precede the first discovery, which then observes every change that is not in progress.
    pub fn open(directory: &Path) -> io::Result<Self> {
        let generations = Self {
            directory: directory.into(),
            observed: Mutex::default(),
        };
        let names = atomic_file::list_file_names(directory)?;
        for index in names
            .iter()
            .filter_map(|name| name.strip_suffix(".lock")?.parse().ok())
        {
            let file = generations.open_lock_file(index)?;
            if file.try_lock().is_ok() {
                generations.mark_observed(index)?;
            }
        }
        Ok(generations)
    }

    pub(super) fn open_lock_file(&self, index: GpuIndex) -> io::Result<File> {
        atomic_file::open_shared(&self.get_lock_path(index))
    }

    pub fn is_stale(&self, index: GpuIndex) -> io::Result<bool> {
        Ok(*self.lock_observed().entry(index).or_default() != self.read_generation(index)?)
    }

    /// The caller holds the GPU's lock, and calls this before the change, so that a crash cannot
    /// hide the change.
    pub(super) fn increment(&self, index: GpuIndex) -> io::Result<()> {
        let mut observed = self.lock_observed();
        self.open_lock_file(index)?.write_all_at(
            &self.read_generation(index)?.wrapping_add(1).to_le_bytes(),
            0,
        )?;
        let observed = observed.entry(index).or_default();
        *observed = observed.wrapping_add(1);
        Ok(())
    }

    /// The caller holds the GPU's lock.
    pub(super) fn mark_observed(&self, index: GpuIndex) -> io::Result<()> {
        self.lock_observed()
            .insert(index, self.read_generation(index)?);
        Ok(())
    }

    fn read_generation(&self, index: GpuIndex) -> io::Result<u64> {
        let stored = atomic_file::ignore_not_found(fs_err::read(self.get_lock_path(index)))?
            .unwrap_or_default();
        Ok(stored.try_into().map_or(0, u64::from_le_bytes))
    }

    fn get_lock_path(&self, index: GpuIndex) -> PathBuf {
        self.directory.join(format!("{index}.lock"))
    }

    fn lock_observed(&self) -> MutexGuard<'_, BTreeMap<GpuIndex, u64>> {
        self.observed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GPU: GpuIndex = GpuIndex(3);

    #[test]
    fn other_drivers_change_is_stale_until_observed() {
        let directory = tempfile::tempdir().unwrap();
        let [old, new] = [(); 2].map(|()| GpuGenerations::open(directory.path()).unwrap());
        let list_staleness = || [&old, &new].map(|driver| driver.is_stale(GPU).unwrap());
        old.increment(GPU).unwrap();
        assert_eq!(list_staleness(), [false, true]);
        assert!(!new.is_stale(GpuIndex(0)).unwrap());
        new.increment(GPU).unwrap();
        assert_eq!(list_staleness(), [true, true]);
        new.mark_observed(GPU).unwrap();
        assert_eq!(list_staleness(), [true, false]);
    }

    #[test]
    fn new_driver_is_stale_only_for_a_change_in_progress() {
        let directory = tempfile::tempdir().unwrap();
        let open_generations = || GpuGenerations::open(directory.path()).unwrap();
        let old = open_generations();
        let lock = old.open_lock_file(GPU).unwrap();
        lock.lock().unwrap();
        old.increment(GPU).unwrap();
        assert!(open_generations().is_stale(GPU).unwrap());
        lock.unlock().unwrap();
        assert!(!open_generations().is_stale(GPU).unwrap());
    }
}
