//! Files, their locks, and mappings.

use alloc::{ffi::CString, string::String, vec::Vec};
use core::{
    ffi::{CStr, c_void},
    ptr::null_mut,
};

use super::Errno;

pub struct File(i32);

#[derive(Clone, Copy)]
pub enum LockMode {
    Shared = libc::F_RDLCK as isize,
    Exclusive = libc::F_WRLCK as isize,
}

impl File {
    /// `access` is `O_RDONLY` or `O_RDWR`.
    pub fn open(path: &str, access: i32) -> Result<Self, Errno> {
        // SAFETY: the path is NUL-terminated.
        let descriptor =
            unsafe { libc::open(to_c_string(path)?.as_ptr(), access | libc::O_CLOEXEC) };
        if descriptor < 0 {
            Err(Errno::last())
        } else {
            Ok(Self(descriptor))
        }
    }

    pub fn get_size(&self) -> usize {
        // SAFETY: `lseek` takes no pointer. It replaces `fstat`, which older glibc does not export.
        unsafe { libc::lseek(self.0, 0, libc::SEEK_END) }.max(0) as usize
    }

    pub fn read_to_string(&self) -> Result<String, Errno> {
        let mut text = Vec::new();
        let mut chunk = [0; 512];
        loop {
            // SAFETY: the pointer and length are of one writable array.
            match unsafe { libc::read(self.0, chunk.as_mut_ptr().cast(), chunk.len()) } {
                0 => return Ok(String::from_utf8_lossy_owned(text)),
                ..0 => return Err(Errno::last()),
                count => text.extend(&chunk[..count as usize]),
            }
        }
    }

    /// Locks the byte at `offset`. Fails if another open file description, in any process, has a
    /// conflicting lock.
    pub fn try_lock(&self, offset: usize, mode: LockMode) -> bool {
        let range = libc::flock {
            l_type: mode as _,
            l_whence: 0,
            l_start: offset as _,
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: the command reads one `flock`.
        unsafe { libc::fcntl(self.0, libc::F_OFD_SETLK, &range) == 0 }
    }

    /// The mapping is never unmapped.
    pub fn map(&self, bytes: usize) -> Result<*mut c_void, Errno> {
        map(bytes, libc::MAP_SHARED, self.0, libc::MADV_NORMAL)
    }

    /// Keeps the file's locks until this process exits or execs. A mapping holds them instead of a
    /// descriptor, which the program might close and its children would inherit.
    pub fn retain_locks_until_exit(self) -> Result<(), Errno> {
        map(1, libc::MAP_SHARED, self.0, libc::MADV_DONTFORK).map(drop)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: `self` owns the descriptor.
        unsafe { libc::close(self.0) };
    }
}

/// Maps a zeroed page, which is zeroed again in a forked child.
pub fn map_wipe_on_fork_page() -> Result<*mut c_void, Errno> {
    map(
        1,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
        -1,
        libc::MADV_WIPEONFORK,
    )
}

fn map(bytes: usize, flags: i32, descriptor: i32, advice: i32) -> Result<*mut c_void, Errno> {
    // SAFETY: the kernel picks an unused address, and the advice is for that mapping alone.
    unsafe {
        let address = libc::mmap(
            null_mut(),
            bytes,
            libc::PROT_READ | libc::PROT_WRITE,
            flags,
            descriptor,
            0,
        );
        let has_failed = address == libc::MAP_FAILED || libc::madvise(address, bytes, advice) != 0;
        if has_failed {
            Err(Errno::last())
        } else {
            Ok(address)
        }
    }
}

/// Returns the sorted names in `directory`, without hidden files.
pub fn list_directory(directory: &str) -> Result<Vec<String>, Errno> {
    let mut names = Vec::new();
    // SAFETY: the stream is used only while open, and each name is copied before the next is read.
    unsafe {
        let directory_stream = libc::opendir(to_c_string(directory)?.as_ptr());
        if directory_stream.is_null() {
            return Err(Errno::last());
        }
        loop {
            let entry = libc::readdir(directory_stream);
            if entry.is_null() {
                break;
            }
            names.push(
                CStr::from_ptr((&raw const (*entry).d_name).cast())
                    .to_string_lossy()
                    .into_owned(),
            );
        }
        libc::closedir(directory_stream);
    }
    names.retain(|name| !name.starts_with('.'));
    names.sort_unstable();
    Ok(names)
}

fn to_c_string(path: &str) -> Result<CString, Errno> {
    CString::new(path).map_err(|_| Errno(libc::EINVAL))
}
