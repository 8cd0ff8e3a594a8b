//! Atomic, idempotent file operations, and file locks.

use std::{
    fs::TryLockError,
    io::{self, ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use fs_err::File;

/// Replaces the file atomically. The caller must exclude other writers.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<UnsyncedFile> {
    let temporary_path = get_temporary_path(path);
    let written = File::create(&temporary_path).and_then(|mut file| {
        file.write_all(contents)?;
        fs_err::rename(&temporary_path, path)?;
        Ok(UnsyncedFile {
            file,
            path: path.into(),
        })
    });
    written.inspect_err(|_| drop(fs_err::remove_file(&temporary_path)))
}

/// Like [`replace`], but skips a file that already has `contents`, which keeps its mounts valid.
pub fn update(path: &Path, contents: &[u8]) -> io::Result<UnsyncedFile> {
    match fs_err::read(path) {
        Ok(existing) if existing == contents => Ok(UnsyncedFile {
            file: File::open(path)?,
            path: path.into(),
        }),
        _ => replace(path, contents),
    }
}

/// Like [`update`], but sets `mode` and closes the file before the rename, so that it can be
/// executed immediately.
pub fn install(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let permissions = PermissionsExt::from_mode(mode);
    if fs_err::read(path).is_ok_and(|existing| existing == contents) {
        return fs_err::set_permissions(path, permissions);
    }
    let temporary_path = get_temporary_path(path);
    let installed = fs_err::write(&temporary_path, contents)
        .and_then(|()| fs_err::set_permissions(&temporary_path, permissions))
        .and_then(|()| fs_err::rename(&temporary_path, path));
    installed.inspect_err(|_| drop(fs_err::remove_file(&temporary_path)))
}

/// Removes the file, and any temporary file that a crash left behind.
pub fn remove(path: &Path) -> io::Result<()> {
    ignore_not_found(fs_err::remove_file(get_temporary_path(path)))?;
    ignore_not_found(fs_err::remove_file(path)).map(drop)
}

/// A written file that survives a crash of the driver, but not a power loss until `sync`.
pub struct UnsyncedFile {
    file: File,
    path: PathBuf,
}

impl UnsyncedFile {
    pub fn sync(self) -> io::Result<()> {
        self.file.sync_data()?;
        self.path.parent().map_or(Ok(()), sync_directory)
    }
}

pub fn sync_directory(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}

pub fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Returns the sorted file names in `directory`, or none if it does not exist.
pub fn list_file_names(directory: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in ignore_not_found(fs_err::read_dir(directory))?
        .into_iter()
        .flatten()
    {
        names.extend(entry?.file_name().into_string());
    }
    names.sort();
    Ok(names)
}

/// Opens or creates a file that other processes may have open too.
pub fn open_shared(path: &Path) -> io::Result<std::fs::File> {
    Ok(File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)?
        .into())
}

pub async fn wait_for_lock(file: &std::fs::File) -> io::Result<()> {
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(50)).await,
            other => return Ok(other?),
        }
    }
}

/// Runs `operation` on the blocking thread pool. Dropping the future does not cancel it.
pub async fn run_blocking<T: Send + 'static>(
    operation: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(operation)
        .await
        .map_err(io::Error::other)?
}

/// Container runtimes do not read files with this extension.
fn get_temporary_path(path: &Path) -> PathBuf {
    path.with_added_extension("tmp")
}
