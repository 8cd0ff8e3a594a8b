//! Access to an untrusted directory tree. Every path, and every link on it, resolves inside the tree.

use std::{
    cell::Cell,
    fs::File,
    io::{Read, Write},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use pathrs::error::ErrorKind;
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags},
    io::Errno,
};

/// These two are for all reads of one [`Root`] together.
const MAX_READ_BYTES: usize = 16 << 20;
const MAX_LISTED_ENTRIES: usize = 100_000;

pub struct Root {
    tree: pathrs::Root,
    read_bytes: Cell<usize>,
    listed_entries: Cell<usize>,
}

impl Root {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let tree = pathrs::Root::open(path).with_context(|| format!("cannot open {path:?}"))?;
        Ok(Self {
            tree,
            read_bytes: Cell::new(0),
            listed_entries: Cell::new(0),
        })
    }

    /// Returns an `O_PATH` descriptor, or `None` if `path` leads nowhere.
    pub(crate) fn resolve(&self, path: impl AsRef<Path>) -> anyhow::Result<Option<OwnedFd>> {
        let path = path.as_ref();
        let is_absent = |kind| {
            [Errno::NOENT, Errno::NOTDIR, Errno::LOOP, Errno::NAMETOOLONG]
                .iter()
                .any(|errno| kind == ErrorKind::OsError(Some(errno.raw_os_error())))
        };
        match self.tree.resolve(path) {
            Ok(handle) => Ok(Some(handle.into())),
            Err(error) if is_absent(error.kind()) => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot resolve {path:?}")),
        }
    }

    pub(crate) fn resolve_as(
        &self,
        path: &Path,
        file_type: FileType,
    ) -> anyhow::Result<Option<OwnedFd>> {
        let Some(handle) = self.resolve(path)? else {
            return Ok(None);
        };
        let actual_type = FileType::from_raw_mode(fs::fstat(&handle)?.st_mode);
        Ok((actual_type == file_type).then_some(handle))
    }

    /// Returns `None` unless `path` is a regular file. Opening a FIFO would block, and opening a
    /// device can have effects.
    pub(crate) fn open_file(&self, path: &Path) -> anyhow::Result<Option<File>> {
        let handle = self.resolve_as(path, FileType::RegularFile)?;
        let file = handle.map(|handle| File::open(get_proc_path(&handle)));
        file.transpose()
            .with_context(|| format!("cannot open {path:?}"))
    }

    /// Returns `None` unless `path` is a regular file.
    pub(crate) fn read_file(&self, path: impl AsRef<Path>) -> anyhow::Result<Option<Vec<u8>>> {
        let path = path.as_ref();
        let Some(file) = self.open_file(path)? else {
            return Ok(None);
        };
        let max_bytes = MAX_READ_BYTES - self.read_bytes.get();
        let mut bytes = Vec::with_capacity(max_bytes.min(file.metadata()?.len() as usize) + 1);
        file.take(max_bytes as u64 + 1)
            .read_to_end(&mut bytes)
            .with_context(|| format!("cannot read {path:?}"))?;
        ensure!(
            bytes.len() <= max_bytes,
            "{path:?} is too large: at most {MAX_READ_BYTES} bytes are read from all files together"
        );
        self.read_bytes.update(|total| total + bytes.len());
        Ok(Some(bytes))
    }

    /// Returns the sorted UTF-8 names in `path`, and none if it is not a directory.
    pub(crate) fn list_directory(&self, path: impl AsRef<Path>) -> anyhow::Result<Vec<String>> {
        let path = path.as_ref();
        let Some(handle) = self.resolve_as(path, FileType::Directory)? else {
            return Ok(Vec::new());
        };
        let mut names = Vec::new();
        let entries = std::fs::read_dir(get_proc_path(&handle));
        for entry in entries.with_context(|| format!("cannot list {path:?}"))? {
            self.listed_entries.update(|total| total + 1);
            ensure!(
                self.listed_entries.get() <= MAX_LISTED_ENTRIES,
                "{path:?} is too large: at most {MAX_LISTED_ENTRIES} entries are listed in all directories together"
            );
            names.extend(entry?.file_name().into_string());
        }
        names.sort_unstable();
        Ok(names)
    }

    /// Creates `path` and its ancestors. Returns `None` if another kind of file is in the way.
    pub(crate) fn create_directory(&self, path: &Path) -> anyhow::Result<Option<Directory>> {
        let mut handle = self.resolve_as(path, FileType::Directory)?;
        if handle.is_none()
            && let Some((parent, name)) = path.parent().zip(path.file_name())
            && let Some(parent) = self.create_directory(parent)?
        {
            ignore_errno(
                fs::mkdirat(&parent.handle, name, Mode::from(0o755)),
                Errno::EXIST,
            )
            .with_context(|| format!("cannot create {path:?}"))?;
            handle = self.resolve_as(path, FileType::Directory)?;
        }
        Ok(handle.map(|handle| Directory {
            handle,
            path: path.into(),
        }))
    }

    /// Creates the parent directory too. Does nothing if the image has a file in the way of that.
    pub(crate) fn write_file(&self, path: &Path, contents: &[u8]) -> anyhow::Result<()> {
        if let Some((parent, name)) = path.parent().zip(path.file_name())
            && let Some(parent) = self.create_directory(parent)?
        {
            parent.replace_file(name, contents)?;
        }
        Ok(())
    }

    pub(crate) fn is_same_file(&self, first: &Path, second: &Path) -> anyhow::Result<bool> {
        let Some((first, second)) = self.resolve(first)?.zip(self.resolve(second)?) else {
            return Ok(false);
        };
        let get_inode = |handle| fs::fstat(handle).map(|stat| (stat.st_dev, stat.st_ino));
        Ok(get_inode(first)? == get_inode(second)?)
    }

    pub(crate) fn require_directory(&self, path: impl AsRef<Path>) -> anyhow::Result<Directory> {
        let path = path.as_ref();
        self.create_directory(path)?
            .with_context(|| format!("{path:?} is not a directory in the image"))
    }
}

/// A directory in a [`Root`]. Its methods take a single path component, and follow no link.
pub struct Directory {
    handle: OwnedFd,
    path: PathBuf,
}

impl Directory {
    /// Creates a new inode, so that nothing is written through a link or to a special file.
    /// Returns `None` if a volume of the pod is mounted on `name`.
    pub fn replace_file(
        &self,
        name: impl AsRef<Path>,
        contents: &[u8],
    ) -> anyhow::Result<Option<File>> {
        let name = name.as_ref();
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let handle = self.replace_entry(name, || {
            fs::openat(&self.handle, name, flags, Mode::from(0o644))
        })?;
        let Some(mut file) = handle.map(File::from) else {
            return Ok(None);
        };
        file.write_all(contents)
            .with_context(|| format!("cannot write {:?}", self.path.join(name)))?;
        Ok(Some(file))
    }

    pub fn has_entry(&self, name: impl AsRef<Path>) -> bool {
        fs::statat(&self.handle, name.as_ref(), AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    pub fn replace_link(&self, name: impl AsRef<Path>, target: &Path) -> anyhow::Result<()> {
        let name = name.as_ref();
        self.replace_entry(name, || fs::symlinkat(target, &self.handle, name))
            .map(drop)
    }

    fn replace_entry<T>(
        &self,
        name: &Path,
        create: impl Fn() -> Result<T, Errno>,
    ) -> anyhow::Result<Option<T>> {
        let created = match create() {
            Err(Errno::EXIST) => {
                fs::unlinkat(&self.handle, name, AtFlags::empty()).and_then(|()| create())
            }
            other => other,
        };
        match created {
            Err(Errno::BUSY) => Ok(None),
            other => other
                .map(Some)
                .with_context(|| format!("cannot replace {:?}", self.path.join(name))),
        }
    }
}

/// A path that leads to the open file, whatever has become of its name. Before `pivot_root`, `/proc` is the host's.
pub fn get_proc_path(handle: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_fd().as_raw_fd()).into()
}

fn ignore_errno(result: Result<(), Errno>, ignored: Errno) -> Result<(), Errno> {
    result.or_else(|errno| if errno == ignored { Ok(()) } else { Err(errno) })
}
