//! The checkpoints of all prepared claims: one file each, cached in memory.
//!
//! During an upgrade two drivers share the files. They serialize access with a lock file, which
//! also holds a generation number that invalidates the other driver's cache.
//!
//! A checkpoint can be rebuilt from the API server, except for which GPU instances Kerf created and
//! must destroy. Each of those also has an empty marker file.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError},
};

use kerf_api::{ClaimUid, GpuDevice, GpuIndex};
use tracing::warn;

use super::format::{Access, ClaimCheckpoint, ClaimRef, Partition};
use crate::atomic_file::{self, UnsyncedFile};

pub struct CheckpointStore {
    directory: PathBuf,
    lock: File,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    /// The generation that the cache reflects, or `None` before the first load.
    generation: Option<u64>,
    checkpoints: BTreeMap<ClaimUid, ClaimCheckpoint>,
    corrupt: BTreeSet<ClaimUid>,
    markers: BTreeSet<Marker>,
}

/// An empty file whose name records that Kerf created `partition` for the claim `uid`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Marker {
    uid: ClaimUid,
    partition: Partition,
}

impl CheckpointStore {
    pub fn open(plugin_dir: &Path) -> io::Result<Self> {
        let directory = plugin_dir.join("claims");
        fs_err::create_dir_all(&directory)?;
        atomic_file::sync_directory(plugin_dir)?;
        Ok(Self {
            directory,
            lock: atomic_file::open_shared(&plugin_dir.join("claims.lock"))?,
            cache: Mutex::default(),
        })
    }

    /// Blocks until no other thread or process holds the lock. Async code uses [`Self::read`].
    pub fn lock_blocking(&self) -> io::Result<CheckpointGuard<'_>> {
        let cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        self.lock.lock()?;
        self.create_guard(cache)
    }

    /// Runs `reader` under the lock. If the lock is contended, it waits on the blocking thread pool.
    pub async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        reader: impl FnOnce(&CheckpointGuard) -> T + Send + 'static,
    ) -> io::Result<T> {
        if let Some(guard) = self.try_lock()? {
            return Ok(reader(&guard));
        }
        let store = self.clone();
        atomic_file::run_blocking(move || Ok(reader(&store.lock_blocking()?))).await
    }

    fn try_lock(&self) -> io::Result<Option<CheckpointGuard<'_>>> {
        let cache = match self.cache.try_lock() {
            Ok(cache) => cache,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return Ok(None),
        };
        match self.lock.try_lock() {
            Ok(()) => self.create_guard(cache).map(Some),
            Err(std::fs::TryLockError::WouldBlock) => Ok(None),
            Err(std::fs::TryLockError::Error(error)) => Err(error),
        }
    }

    /// Reloads `cache` if another process has changed the files. The caller holds the file lock.
    fn create_guard<'a>(&'a self, cache: MutexGuard<'a, Cache>) -> io::Result<CheckpointGuard<'a>> {
        let mut guard = CheckpointGuard { store: self, cache };
        let mut count = [0; 8];
        self.lock.read_at(&mut count, 0)?;
        let generation = Some(u64::from_le_bytes(count));
        if guard.cache.generation != generation {
            *guard.cache = Cache {
                generation,
                ..self.load()?
            };
        }
        Ok(guard)
    }

    /// Makes removals durable across a power loss.
    pub fn sync(&self) -> io::Result<()> {
        atomic_file::sync_directory(&self.directory)
    }

    fn load(&self) -> io::Result<Cache> {
        let mut cache = Cache::default();
        for name in atomic_file::list_file_names(&self.directory)? {
            let path = self.directory.join(&name);
            match name
                .split_once('.')
                .and_then(|(uid, extension)| Some((uid.parse::<ClaimUid>().ok()?, extension)))
            {
                Some((uid, "json")) => {
                    match serde_json::from_slice::<ClaimCheckpoint>(&fs_err::read(&path)?) {
                        Ok(checkpoint) if checkpoint.claim.uid == uid => {
                            drop(cache.checkpoints.insert(uid, checkpoint))
                        }
                        invalid => {
                            let cause = invalid
                                .err()
                                .map_or("its UID differs from its file name".into(), |error| {
                                    error.to_string()
                                });
                            warn!(path = %path.display(), "renaming a corrupt checkpoint: {cause}");
                            fs_err::rename(&path, path.with_extension("damaged"))?;
                            cache.corrupt.insert(uid);
                        }
                    }
                }
                Some((uid, "damaged")) => drop(cache.corrupt.insert(uid)),
                Some((_, "json.tmp")) => fs_err::remove_file(&path)?,
                Some((uid, marker)) => {
                    let device = marker
                        .strip_suffix(".made")
                        .and_then(|name| GpuDevice::from_device_name(name).ok());
                    let partition = device.and_then(|(gpu, gpu_device)| {
                        Some(Partition {
                            gpu,
                            placement: gpu_device.placement()?,
                        })
                    });
                    cache
                        .markers
                        .extend(partition.map(|partition| Marker { uid, partition }));
                }
                None => {}
            }
        }
        Ok(cache)
    }

    fn get_checkpoint_path(&self, uid: &ClaimUid) -> PathBuf {
        self.directory.join(format!("{uid}.json"))
    }

    fn get_marker_path(&self, marker: &Marker) -> PathBuf {
        let Marker {
            uid,
            partition: Partition { gpu, placement },
        } = marker;
        self.directory.join(format!(
            "{uid}.{gpu}-{}.made",
            GpuDevice::Partition(*placement)
        ))
    }
}

pub struct CheckpointGuard<'a> {
    store: &'a CheckpointStore,
    cache: MutexGuard<'a, Cache>,
}

impl CheckpointGuard<'_> {
    pub fn checkpoints(&self) -> &BTreeMap<ClaimUid, ClaimCheckpoint> {
        &self.cache.checkpoints
    }

    pub fn list_claims_on_gpu(
        &self,
        gpu: GpuIndex,
        predicate: impl Fn(Access) -> bool,
    ) -> impl Iterator<Item = &ClaimRef> {
        let uses_gpu = move |checkpoint: &&ClaimCheckpoint| {
            checkpoint
                .devices
                .iter()
                .any(|device| device.gpu == gpu && predicate(device.access))
        };
        self.checkpoints()
            .values()
            .filter(|checkpoint| !checkpoint.is_released)
            .filter(uses_gpu)
            .map(|checkpoint| &checkpoint.claim)
    }

    /// Returns the claims whose checkpoint is corrupt or missing, and has not been rebuilt.
    pub fn list_lost_claims(&self) -> impl Iterator<Item = &ClaimUid> {
        let marked = self.cache.markers.iter().map(|marker| &marker.uid);
        self.cache
            .corrupt
            .iter()
            .chain(marked)
            .filter(|uid| !self.cache.checkpoints.contains_key(uid))
    }

    /// Returns the partitions that Kerf created, including those whose checkpoint is lost.
    pub fn list_managed_partitions(&self) -> impl Iterator<Item = Partition> {
        let checkpointed = self
            .checkpoints()
            .values()
            .flat_map(ClaimCheckpoint::managed_partitions);
        checkpointed.chain(self.cache.markers.iter().map(|marker| marker.partition))
    }

    /// Like [`Self::list_managed_partitions`], for the claim `uid` only.
    pub fn list_claim_partitions(&self, uid: &ClaimUid) -> impl Iterator<Item = Partition> {
        let checkpointed = self
            .checkpoints()
            .get(uid)
            .into_iter()
            .flat_map(ClaimCheckpoint::managed_partitions);
        let markers = self
            .cache
            .markers
            .iter()
            .filter(move |marker| marker.uid == *uid);
        checkpointed.chain(markers.map(|marker| marker.partition))
    }

    pub fn get_generation(&self) -> u64 {
        self.cache.generation.unwrap_or_default()
    }

    /// The caller must sync the result, preferably after dropping the guard.
    pub fn insert(&mut self, checkpoint: ClaimCheckpoint) -> io::Result<UnsyncedFile> {
        self.increment_generation()?;
        let written = atomic_file::update(
            &self.store.get_checkpoint_path(&checkpoint.claim.uid),
            &serde_json::to_vec(&checkpoint)?,
        )?;
        let uid = checkpoint.claim.uid.clone();
        let markers = Vec::from_iter(checkpoint.managed_partitions().map(|partition| Marker {
            uid: uid.clone(),
            partition,
        }));
        self.cache.checkpoints.insert(uid, checkpoint);
        for marker in markers {
            atomic_file::open_shared(&self.store.get_marker_path(&marker))?;
            self.cache.markers.insert(marker);
        }
        Ok(written)
    }

    pub fn remove(&mut self, uid: &ClaimUid) -> io::Result<()> {
        self.increment_generation()?;
        for marker in Vec::from_iter(
            self.cache
                .markers
                .iter()
                .filter(|marker| marker.uid == *uid)
                .cloned(),
        ) {
            atomic_file::remove(&self.store.get_marker_path(&marker))?;
            self.cache.markers.remove(&marker);
        }
        let path = self.store.get_checkpoint_path(uid);
        if self.cache.corrupt.contains(uid) {
            atomic_file::remove(&path.with_extension("damaged"))?;
            self.cache.corrupt.remove(uid);
        }
        atomic_file::remove(&path)?;
        self.cache.checkpoints.remove(uid);
        Ok(())
    }

    /// Must precede the write, so that a crash cannot hide a change from another driver.
    fn increment_generation(&mut self) -> io::Result<()> {
        let generation = self.get_generation().wrapping_add(1);
        self.store.lock.write_all_at(&generation.to_le_bytes(), 0)?;
        self.cache.generation = Some(generation);
        Ok(())
    }
}

impl Drop for CheckpointGuard<'_> {
    fn drop(&mut self) {
        let _ = self.store.lock.unlock();
    }
}

#[cfg(test)]
mod tests {
    use kerf_api::Placement;

    use super::*;
    use crate::fixtures::build_checkpoint;

    fn insert(store: &CheckpointStore, name: &str) {
        store
            .lock_blocking()
            .unwrap()
            .insert(build_checkpoint(name, [(0, Access::Exclusive)]))
            .unwrap();
    }

    fn list_uids(store: &CheckpointStore) -> Vec<String> {
        store
            .lock_blocking()
            .unwrap()
            .checkpoints()
            .keys()
            .map(ToString::to_string)
            .collect()
    }

    #[tokio::test]
    async fn contended_read_yields_to_the_runtime_and_sees_the_writers_change() {
        let directory = tempfile::tempdir().unwrap();
        let writer = CheckpointStore::open(directory.path()).unwrap();
        let reader = Arc::new(CheckpointStore::open(directory.path()).unwrap());
        let mut guard = writer.lock_blocking().unwrap();
        let mut read = std::pin::pin!(reader.read(|guard| guard.checkpoints().len()));
        assert!(futures::FutureExt::now_or_never(&mut read).is_none());
        guard
            .insert(build_checkpoint("a", [(0, Access::Exclusive)]))
            .unwrap();
        drop(guard);
        assert_eq!(read.await.unwrap(), 1);
    }

    #[test]
    fn lock_excludes_other_threads_and_processes_until_it_is_dropped() {
        let directory = tempfile::tempdir().unwrap();
        let stores = [(); 2].map(|()| CheckpointStore::open(directory.path()).unwrap());
        let try_lock_all = || {
            stores
                .each_ref()
                .map(|store| store.try_lock().unwrap().is_some())
        };
        let guard = stores[0].lock_blocking().unwrap();
        assert_eq!(try_lock_all(), [false, false]);
        drop(guard);
        assert_eq!(try_lock_all(), [true, true]);
    }

    #[test]
    fn generation_advances_even_if_the_write_fails() {
        let directory = tempfile::tempdir().unwrap();
        let store = CheckpointStore::open(directory.path()).unwrap();
        let mut guard = store.lock_blocking().unwrap();
        fs_err::create_dir(directory.path().join("claims/a.json.tmp")).unwrap();
        assert!(
            guard
                .insert(build_checkpoint("a", [(0, Access::Exclusive)]))
                .is_err()
        );
        assert_eq!(guard.get_generation(), 1);
        assert!(guard.checkpoints().is_empty());
    }

    #[test]
    fn checkpoint_with_another_claims_uid_counts_as_lost() {
        let directory = tempfile::tempdir().unwrap();
        insert(&CheckpointStore::open(directory.path()).unwrap(), "a");
        fs_err::rename(
            directory.path().join("claims/a.json"),
            directory.path().join("claims/b.json"),
        )
        .unwrap();
        let store = CheckpointStore::open(directory.path()).unwrap();
        let guard = store.lock_blocking().unwrap();
        assert!(guard.checkpoints().is_empty());
        assert!(guard.list_lost_claims().eq([&"b".parse().unwrap()]));
    }

    #[test]
    fn released_claim_keeps_its_partition_but_no_longer_uses_the_gpu() {
        let directory = tempfile::tempdir().unwrap();
        let store = CheckpointStore::open(directory.path()).unwrap();
        let placement = Placement {
            profile: 19,
            start: 6,
        };
        let prepared = build_checkpoint(
            "job",
            [(
                3,
                Access::Partition {
                    placement,
                    is_managed: true,
                },
            )],
        );
        let mut guard = store.lock_blocking().unwrap();
        guard.insert(prepared.clone()).unwrap();
        assert_eq!(guard.list_claims_on_gpu(GpuIndex(3), |_| true).count(), 1);
        guard
            .insert(ClaimCheckpoint {
                is_released: true,
                ..prepared
            })
            .unwrap();
        assert_eq!(guard.list_claims_on_gpu(GpuIndex(3), |_| true).count(), 0);
        assert_eq!(
            guard.list_managed_partitions().next(),
            Some(Partition {
                gpu: GpuIndex(3),
                placement
            })
        );
    }

    #[test]
    fn two_drivers_see_each_others_changes() {
        let directory = tempfile::tempdir().unwrap();
        let [old, new] = [(); 2].map(|()| CheckpointStore::open(directory.path()).unwrap());
        insert(&old, "a");
        insert(&new, "b");
        assert_eq!(list_uids(&old), ["a", "b"]);
        old.lock_blocking()
            .unwrap()
            .remove(&"b".parse().unwrap())
            .unwrap();
        assert_eq!(list_uids(&new), ["a"]);
    }

    #[test]
    fn partition_stays_managed_after_its_checkpoint_is_lost() {
        let directory = tempfile::tempdir().unwrap();
        let placement = Placement {
            profile: 19,
            start: 6,
        };
        let restart = || CheckpointStore::open(directory.path()).unwrap();
        let partition = build_checkpoint(
            "job",
            [(
                3,
                Access::Partition {
                    placement,
                    is_managed: true,
                },
            )],
        );
        let uid = partition.claim.uid.clone();
        restart()
            .lock_blocking()
            .unwrap()
            .insert(partition)
            .unwrap();
        fs_err::remove_file(directory.path().join("claims/job.json")).unwrap();
        let store = restart();
        let mut guard = store.lock_blocking().unwrap();
        assert!(
            guard.list_lost_claims().eq([&uid])
                && guard.list_claim_partitions(&uid).eq([Partition {
                    gpu: GpuIndex(3),
                    placement
                }])
        );
        assert!(
            guard
                .list_managed_partitions()
                .eq(guard.list_claim_partitions(&uid))
        );
        guard.remove(&uid).unwrap();
        assert_eq!(
            atomic_file::list_file_names(&directory.path().join("claims")).unwrap(),
            [""; 0]
        );
    }

    #[test]
    fn corrupt_checkpoint_is_renamed_and_tracked_until_removal() {
        let directory = tempfile::tempdir().unwrap();
        let restart = || CheckpointStore::open(directory.path()).unwrap();
        let list_files = || atomic_file::list_file_names(&directory.path().join("claims")).unwrap();
        insert(&restart(), "good");
        fs_err::write(directory.path().join("claims/bad.json"), "{\"form").unwrap();
        fs_err::write(directory.path().join("claims/unfinished.json.tmp"), "").unwrap();
        assert_eq!(list_uids(&restart()), ["good"]);
        assert_eq!(list_files(), ["bad.damaged", "good.json"]);

        let store = restart();
        let bad = "bad".parse().unwrap();
        let mut guard = store.lock_blocking().unwrap();
        assert_eq!(guard.list_lost_claims().collect::<Vec<_>>(), [&bad]);
        guard.remove(&bad).unwrap();
        assert_eq!(list_files(), ["good.json"]);
    }
}
