//! The node's file system, as seen from inside the driver's container.

use std::{
    io,
    path::{Path, PathBuf},
};

#[derive(Clone)]
pub struct HostFs {
    mounted_at: PathBuf,
}

impl HostFs {
    pub fn new(mounted_at: &Path) -> Self {
        Self {
            mounted_at: mounted_at.into(),
        }
    }

    /// Maps a host path, which must have no absolute symbolic link, into this container.
    pub fn to_local_path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.mounted_at.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Follows symbolic links as a process confined to `root` would, and returns the node's path.
    /// An absolute link would otherwise lead into this container.
    pub fn resolve(&self, root: impl AsRef<Path>, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let root = Path::new("/").join(safe_path::scoped_resolve(&self.mounted_at, root)?);
        Ok(root.join(safe_path::scoped_resolve(self.to_local_path(&root), path)?))
    }

    pub fn find(&self, root: impl AsRef<Path>, path: impl AsRef<Path>) -> Option<PathBuf> {
        self.resolve(root, path)
            .ok()
            .filter(|found| self.to_local_path(found).exists())
    }

    pub fn read(&self, path: impl AsRef<Path>) -> io::Result<String> {
        fs_err::read_to_string(self.to_local_path(self.resolve("/", path)?))
    }
}
