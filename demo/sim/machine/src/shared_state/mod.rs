//! The memory and scheduling state of one GPU, in a file that every process maps.
//!
//! A process owns a slot by locking a byte of the file, and its resources are released when it
//! dies. There is no daemon: each access first advances the simulation to the current time.
#![allow(unsafe_code)]

mod engine;

use std::{
    fs::File,
    io,
    mem::zeroed,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    process,
    ptr::null_mut,
};

use self::engine::{Engine, WorkQueue};
pub use self::engine::{MAX_PENDING_TIMESTAMPS, ProcessUtilization, Progress, Utilization, now};

const SLOT_COUNT: usize = 1024;

#[repr(C)]
struct MappedFile {
    /// A robust mutex, which survives its owner's death. Unlike a kernel lock, a stopped process
    /// can hold it.
    lock: libc::pthread_mutex_t,
    state: State,
}

#[repr(C)]
struct State {
    /// The host's PID namespace.
    pid_namespace: u64,
    process_count: u32,
    used_slot_count: usize,
    last_reap_ns: u64,
    peak_bytes: u64,
    engine: Engine,
    process_slots: [SlotData; SLOT_COUNT],
}

#[repr(C)]
struct SlotData {
    /// Zero while the slot is free.
    host_pid: u32,
    memory: Memory,
    queue: WorkQueue,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Memory {
    pub resident: u64,
    /// NVML attributes managed memory to the GPU, but not to a process.
    pub managed: u64,
}

impl Memory {
    pub fn total(self) -> u64 {
        self.resident + self.managed
    }
}

/// A process on the GPU.
pub struct GpuProcess {
    pub host_pid: u32,
    /// The PID in the caller's namespace, if the process is in it.
    pub local_pid: Option<u32>,
    pub is_caller_on_host: bool,
    pub memory: Memory,
    slot: usize,
}

pub struct SharedGpuState {
    /// Never closed: closing any descriptor of the file would drop this process's lock.
    file: &'static File,
    mapping: *mut MappedFile,
    pid_namespace: u64,
}

// SAFETY: the mapping is used only under its own lock.
unsafe impl Send for SharedGpuState {}
// SAFETY: as above.
unsafe impl Sync for SharedGpuState {}

fn get_state_path(directory: &Path, state_index: usize) -> PathBuf {
    directory.join(format!("gpu-{state_index}.board"))
}

fn get_pid_namespace() -> u64 {
    Path::new("/proc/self/ns/pid")
        .metadata()
        .map_or(0, |link| link.ino())
}

impl SharedGpuState {
    /// Replaces the GPU's state file with an empty one. It is world-writable, because containers
    /// run as any user.
    pub fn reset(directory: &Path, state_index: usize) -> io::Result<()> {
        let temporary_path = directory.join("state.tmp");
        let file = fs_err::File::create(&temporary_path)?;
        file.set_len(size_of::<MappedFile>() as u64)?;
        file.set_permissions(PermissionsExt::from_mode(0o666))?;
        let shared_state = Self::map(&temporary_path)?;
        // SAFETY: the attributes are initialized before use, and no other process has the file yet.
        unsafe {
            let mut attributes = zeroed();
            libc::pthread_mutexattr_init(&mut attributes);
            libc::pthread_mutexattr_setpshared(&mut attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(&mut attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(&raw mut (*shared_state.mapping).lock, &attributes);
        }
        shared_state.with_lock(|state| state.pid_namespace = get_pid_namespace());
        fs_err::rename(temporary_path, get_state_path(directory, state_index))
    }

    pub fn open(directory: &Path, state_index: usize) -> io::Result<Self> {
        Self::map(&get_state_path(directory, state_index))
    }

    fn map(path: &Path) -> io::Result<Self> {
        let file: &File = Box::leak(Box::new(
            fs_err::File::options()
                .read(true)
                .write(true)
                .open(path)?
                .into(),
        ));
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks an unused address.
        match unsafe {
            libc::mmap(
                null_mut(),
                size_of::<MappedFile>(),
                access,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            )
        } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            mapping => Ok(Self {
                file,
                mapping: mapping.cast(),
                pid_namespace: get_pid_namespace(),
            }),
        }
    }

    fn with_lock<T>(&self, operation: impl FnOnce(&mut State) -> T) -> T {
        // SAFETY: `reset` initialized the mutex, any bytes are a valid `State`, and the mutex is
        // held during `operation`.
        unsafe {
            let lock = &raw mut (*self.mapping).lock;
            if libc::pthread_mutex_lock(lock) == libc::EOWNERDEAD {
                libc::pthread_mutex_consistent(lock);
            }
            let result = operation(&mut (*self.mapping).state);
            libc::pthread_mutex_unlock(lock);
            result
        }
    }

    fn lock_byte(&self, command: i32, slot: usize) -> Option<libc::flock> {
        let mut range = libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: 0,
            l_start: slot as _,
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: both commands that are used take one `flock`.
        (unsafe { libc::fcntl(self.file.as_raw_fd(), command, &mut range) } == 0).then_some(range)
    }

    /// Clears the slots of dead processes, and returns the live processes.
    fn reap_dead_processes(&self, state: &mut State) -> Vec<GpuProcess> {
        let mut processes = Vec::new();
        let is_caller_on_host = state.pid_namespace == self.pid_namespace;
        for (slot_index, slot) in state.process_slots[..state.used_slot_count]
            .iter_mut()
            .enumerate()
        {
            // Unlike F_GETLK, this command also reports the calling process's own lock.
            let holder = (slot.host_pid != 0)
                .then(|| self.lock_byte(libc::F_OFD_GETLK, slot_index))
                .flatten();
            match holder.filter(|holder| holder.l_type != libc::F_UNLCK as i16) {
                Some(holder) => {
                    let local_pid = Some(holder.l_pid as u32).filter(|pid| *pid != 0);
                    processes.push(GpuProcess {
                        host_pid: slot.host_pid,
                        local_pid,
                        is_caller_on_host,
                        memory: slot.memory,
                        slot: slot_index,
                    });
                }
                None => {
                    slot.host_pid = 0;
                    slot.memory = Memory::default();
                    slot.queue.cancel_pending_work();
                }
            }
        }
        processes
    }

    pub fn list_processes(&self) -> Vec<GpuProcess> {
        self.with_lock(|state| self.reap_dead_processes(state))
    }

    pub fn used_bytes(&self) -> u64 {
        self.list_processes()
            .iter()
            .map(|process| process.memory.total())
            .sum()
    }

    /// The maximum that `used_bytes` has reached.
    pub fn peak_bytes(&self) -> u64 {
        self.with_lock(|state| state.peak_bytes)
    }

    pub fn acquire_slot(self) -> Option<ProcessSlot> {
        let slot = self.with_lock(|state| {
            self.reap_dead_processes(state);
            let is_free = |slot: &usize| state.process_slots[*slot].host_pid == 0;
            let slot = (0..SLOT_COUNT)
                .filter(is_free)
                .find(|slot| self.lock_byte(libc::F_SETLK, *slot).is_some())?;
            state.process_count += 1;
            state.used_slot_count = state.used_slot_count.max(slot + 1);
            // A container cannot learn its host PID, so it gets one above the kernel's maximum.
            let is_on_host = state.pid_namespace == get_pid_namespace();
            state.process_slots[slot].host_pid = if is_on_host {
                process::id()
            } else {
                5_000_000 + state.process_count
            };
            state.process_slots[slot].queue = WorkQueue::EMPTY;
            Some(slot)
        })?;
        Some(ProcessSlot {
            shared_state: self,
            slot,
        })
    }
}

/// This process's slot in a GPU's shared state.
pub struct ProcessSlot {
    pub shared_state: SharedGpuState,
    slot: usize,
}

impl ProcessSlot {
    /// Returns false if `requested` does not fit in `capacity` bytes.
    pub fn try_allocate_memory(&self, requested: Memory, capacity: u64) -> bool {
        self.shared_state.with_lock(|state| {
            let used_bytes: u64 = self
                .shared_state
                .reap_dead_processes(state)
                .iter()
                .map(|process| process.memory.total())
                .sum();
            let fits = used_bytes.saturating_add(requested.total()) <= capacity;
            if fits {
                let slot_memory = &mut state.process_slots[self.slot].memory;
                *slot_memory = Memory {
                    resident: slot_memory.resident + requested.resident,
                    managed: slot_memory.managed + requested.managed,
                };
                state.peak_bytes = state.peak_bytes.max(used_bytes + requested.total());
            }
            fits
        })
    }

    pub fn release_memory(&self, freed: Memory) {
        self.shared_state.with_lock(|state| {
            let slot_memory = &mut state.process_slots[self.slot].memory;
            *slot_memory = Memory {
                resident: slot_memory.resident - freed.resident,
                managed: slot_memory.managed - freed.managed,
            };
        });
    }
}
