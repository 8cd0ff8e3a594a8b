//! Leader election between the two drivers that run on a node during an upgrade. Both serve the
//! kubelet, but only the leader writes ResourceSlices and refreshes CDI specs.

use std::{
    fs::File,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::atomic_file;

pub struct LeaderLock {
    lock: File,
    is_leader: AtomicBool,
}

impl LeaderLock {
    pub fn open(plugin_dir: &Path) -> std::io::Result<Self> {
        Ok(Self {
            lock: atomic_file::open_shared(&plugin_dir.join("lead.lock"))?,
            is_leader: false.into(),
        })
    }

    /// Waits until the previous leader, if any, has exited.
    pub async fn acquire(&self) -> anyhow::Result<()> {
        atomic_file::wait_for_lock(&self.lock).await?;
        self.is_leader.store(true, Relaxed);
        Ok(())
    }

    pub fn is_held_by_other(&self) -> bool {
        self.lock.try_lock().map(|()| self.lock.unlock()).is_err()
    }

    pub fn is_leader(&self) -> bool {
        self.is_leader.load(Relaxed)
    }
}
