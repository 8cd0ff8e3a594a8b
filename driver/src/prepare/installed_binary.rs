//! A binary of the driver's image that is copied to the node, where the container runtime can reach it.

use std::{
    fmt::Display,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use elf::{ElfBytes, abi::ET_DYN, endian::AnyEndian};

use crate::atomic_file;

/// The inode and its change time, which differ once a file has been replaced or changed in any way.
#[derive(PartialEq)]
struct FileVersion {
    inode: u64,
    ctime: i64,
    ctime_nsec: i64,
}

pub struct InstalledBinary {
    source: PathBuf,
    /// The same on the node as in the driver's container.
    pub path: PathBuf,
    installed_version: Mutex<Option<FileVersion>>,
}

impl InstalledBinary {
    pub fn new(source: PathBuf, path: PathBuf) -> Self {
        Self {
            source,
            path,
            installed_version: None.into(),
        }
    }

    pub fn check_source(&self) -> io::Result<()> {
        read_binary(&self.source, &self.source).map(drop)
    }

    /// Copies the binary unless the last copy is untouched. `set_up_directory` runs before each copy.
    pub fn install(&self, set_up_directory: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let read_version = || {
            self.path.metadata().ok().map(|file| FileVersion {
                inode: file.ino(),
                ctime: file.ctime(),
                ctime_nsec: file.ctime_nsec(),
            })
        };
        let mut installed_version = self
            .installed_version
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if installed_version.is_none() || *installed_version != read_version() {
            let contents = read_binary(&self.source, &self.source)?;
            set_up_directory()?;
            atomic_file::install(&self.path, &contents, 0o555)?;
            *installed_version = read_version();
        }
        Ok(())
    }
}

/// Reads a shared library or a position-independent program. Errors call it `display_path`.
pub fn read_binary(path: &Path, display_path: &Path) -> io::Result<Vec<u8>> {
    let build_error =
        |cause: &dyn Display| io::Error::other(format!("{}: {cause}", display_path.display()));
    let bytes = std::fs::read(path).map_err(|cause| build_error(&cause))?;
    // The section headers come last, so this also fails for a truncated file.
    if !ElfBytes::<AnyEndian>::minimal_parse(&bytes).is_ok_and(|elf| elf.ehdr.e_type == ET_DYN) {
        return Err(build_error(&"it is not a shared library or a program"));
    }
    if path.metadata()?.mode() & 0o004 == 0 {
        return Err(build_error(&"not every user may read it"));
    }
    Ok(bytes)
}
