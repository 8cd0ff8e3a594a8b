//! The two views of a container's root, and the mounts that the hook adds to it.

use std::{os::fd::AsFd, path::Path};

use anyhow::Context;
use rustix::{
    fs::{StatVfsMountFlags, statvfs},
    io::Errno,
    mount::{self, MountFlags, MountPropagationFlags},
};

use crate::root::{Root, get_proc_path};

/// Holds the files that the hook generates.
pub const KERF_DIRECTORY: &str = "/usr/lib/kerf";

pub struct Container {
    /// The tree that the container's processes will see, with its volumes.
    pub mounted: Root,
    /// The image and its writable layer, without any mount. A write here cannot reach a volume.
    pub image: Root,
}

impl Container {
    /// Binds `rootfs` on the host's `mount_point`, from where `pivot_root` detaches it again.
    pub fn open(rootfs: &Path, mount_point: &Path) -> anyhow::Result<Self> {
        bind_writable(rootfs, mount_point)
            .with_context(|| format!("cannot bind {rootfs:?} on {mount_point:?}"))?;
        Ok(Self {
            mounted: Root::open(rootfs)?,
            image: Root::open(mount_point)?,
        })
    }

    /// Covers `target` with a read-only file that has `contents`. The file is in the writable layer,
    /// as `name` in [`KERF_DIRECTORY`], and so has the container's own SELinux label.
    pub fn cover_file(&self, target: &Path, name: &str, contents: &[u8]) -> anyhow::Result<()> {
        let file = self
            .image
            .require_directory(KERF_DIRECTORY)?
            .replace_file(name, contents)?;
        let file =
            file.with_context(|| format!("a volume is mounted on {KERF_DIRECTORY}/{name}"))?;
        self.bind_read_only(&file, target, MountFlags::empty())
    }

    pub fn bind_read_only(
        &self,
        source: &impl AsFd,
        target: &Path,
        flags: MountFlags,
    ) -> anyhow::Result<()> {
        let resolve = |path| self.mounted.resolve(path)?.context("it does not exist");
        let bind = || {
            for ancestor in target.ancestors() {
                if stop_propagation(&get_proc_path(&resolve(ancestor)?))? {
                    break;
                }
            }
            mount::mount_bind_recursive(get_proc_path(source), get_proc_path(&resolve(target)?))?;
            // Only a new descriptor refers to the new mount.
            anyhow::Ok(remount(
                &get_proc_path(&resolve(target)?),
                flags | MountFlags::RDONLY,
            )?)
        };
        bind().with_context(|| format!("cannot mount on {target:?}"))
    }
}

fn bind_writable(source: &Path, target: &Path) -> Result<(), Errno> {
    for ancestor in target.ancestors() {
        if stop_propagation(ancestor)? {
            break;
        }
    }
    mount::mount_bind(source, target)?;
    // Some versions of crun apply `root.readonly` before they run hooks.
    remount(target, MountFlags::empty())
}

/// Returns false if `path` is not the root of a mount. In a pod with a bidirectional volume, mounts
/// are peers of the host's, and a new mount on one of them would appear on the host too.
fn stop_propagation(path: &Path) -> Result<bool, Errno> {
    match mount::mount_change(path, MountPropagationFlags::DOWNSTREAM) {
        Err(Errno::INVAL) => Ok(false),
        other => other.map(|()| true),
    }
}

/// Keeps the mount's other restrictions, which a user namespace may not lift.
fn remount(path: &Path, mut flags: MountFlags) -> Result<(), Errno> {
    let current_flags = statvfs(path)?.f_flag;
    for (current_flag, flag) in [
        (StatVfsMountFlags::NOSUID, MountFlags::NOSUID),
        (StatVfsMountFlags::NODEV, MountFlags::NODEV),
        (StatVfsMountFlags::NOEXEC, MountFlags::NOEXEC),
    ] {
        if current_flags.contains(current_flag) {
            flags |= flag;
        }
    }
    mount::mount_remount(path, flags | MountFlags::BIND, "")
}
