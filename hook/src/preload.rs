//! Preloads the limiter, followed by the image's own preloaded libraries.
//!
//! The spec already mounts the limiter and lists that name only it, so a runtime that skips hooks
//! still limits the share. Under SELinux, both are replaced by copies in the writable layer: glibc
//! ignores a preload that it may not read, and a container can always read its own layer.

use std::{os::unix::ffi::OsStrExt, path::Path};

use anyhow::Context;

use crate::mounts::Container;

/// Unlike `LD_PRELOAD`, these survive a login, and musl ignores them. Nix's glibc reads the second.
pub const PRELOAD_LISTS: [&str; 2] = ["/etc/ld.so.preload", "/etc/ld-nix.so.preload"];

pub fn preload_limiter(
    container: &Container,
    limiter: &Path,
    has_selinux: bool,
) -> anyhow::Result<()> {
    let describe_absence = || format!("a volume or a link in the image hides {limiter:?}");
    if has_selinux {
        let library = container
            .mounted
            .read_file(limiter)?
            .with_context(describe_absence)?;
        container.cover_file(limiter, ".limiter", &library)?;
    } else {
        container
            .mounted
            .open_file(limiter)?
            .with_context(describe_absence)?;
    }
    for list in PRELOAD_LISTS {
        let image_entries = container.image.read_file(list)?.unwrap_or_default();
        let entries = [limiter.as_os_str().as_bytes(), b"\n", &image_entries].concat();
        if has_selinux || container.mounted.read_file(list)?.as_ref() != Some(&entries) {
            container.cover_file(Path::new(list), &list.replace("/etc/", "."), &entries)?;
        }
    }
    Ok(())
}
