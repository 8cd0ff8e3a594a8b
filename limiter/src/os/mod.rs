//! The libc wrappers that the limiter needs. Linking std would raise the minimum glibc version.

mod file;
mod mutex;
#[cfg(panic = "abort")]
mod runtime;

use core::{ffi::CStr, fmt, ptr::null_mut, time::Duration};

pub use self::{
    file::{File, LockMode, list_directory, map_wipe_on_fork_page},
    mutex::Mutex,
};

/// Writes a line with the prefix `kerf:` to standard error.
macro_rules! log_warning {
    ($($text:tt)*) => {
        $crate::os::write_stderr(&alloc::format!("kerf: {}\n", format_args!($($text)*)))
    };
}

pub fn write_stderr(text: &str) {
    // SAFETY: the pointer and length are of one live slice.
    unsafe { libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len()) };
}

#[derive(Clone, Copy)]
pub struct Errno(i32);

impl Errno {
    fn last() -> Self {
        // SAFETY: `__errno_location` returns a valid thread-local pointer.
        Self(unsafe { *libc::__errno_location() })
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // SAFETY: `strerror` returns a NUL-terminated string for any number.
        f.write_str(&unsafe { CStr::from_ptr(libc::strerror(self.0)) }.to_string_lossy())
    }
}

/// Reads CLOCK_MONOTONIC, which all the node's containers share.
pub fn monotonic_now_ns() -> u64 {
    read_clock(libc::CLOCK_MONOTONIC)
}

/// Reads CLOCK_REALTIME, which NVML uses for the timestamps of its samples.
pub fn unix_now_us() -> u64 {
    read_clock(libc::CLOCK_REALTIME) / 1000
}

fn read_clock(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub const fn to_nanos(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}

pub fn sleep_until(deadline_ns: u64) {
    let time = libc::timespec {
        tv_sec: (deadline_ns / 1_000_000_000) as _,
        tv_nsec: (deadline_ns % 1_000_000_000) as _,
    };
    // SAFETY: `time` is readable, and an absolute sleep writes nothing.
    while unsafe {
        libc::clock_nanosleep(
            libc::CLOCK_MONOTONIC,
            libc::TIMER_ABSTIME,
            &time,
            null_mut(),
        )
    } == libc::EINTR
    {}
}

pub fn sleep(duration: Duration) {
    sleep_until(monotonic_now_ns() + to_nanos(duration));
}

/// Hashes `now_ns` to a number below `bound`. Suitable only for jitter and sampling.
pub fn get_random_below(now_ns: u64, bound: u64) -> u64 {
    (now_ns.wrapping_mul(HASH_MULTIPLIER) >> 32) % bound
}

/// The Fibonacci hashing constant, which mixes every bit of a number into the high bits.
pub const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

pub fn get_pid() -> u32 {
    // SAFETY: `getpid` has no preconditions.
    unsafe { libc::getpid() as u32 }
}

/// Whether `pid` exists in this PID namespace.
pub fn process_exists(pid: u32) -> bool {
    // SAFETY: `getsid` has no preconditions.
    unsafe { libc::getsid(pid as libc::pid_t) != -1 }
}

/// Starts a thread with all signals blocked, so that it receives none of the program's.
pub fn spawn_thread(
    thread_main: extern "C" fn(*mut libc::c_void) -> *mut libc::c_void,
) -> Result<(), Errno> {
    // SAFETY: zeroed sets and thread IDs are valid, and every pointer is to a live local.
    let code = unsafe {
        let mut all_signals = core::mem::zeroed();
        let mut previous_mask = core::mem::zeroed();
        let mut thread = core::mem::zeroed();
        libc::sigfillset(&mut all_signals);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all_signals, &mut previous_mask);
        let code = libc::pthread_create(&mut thread, core::ptr::null(), thread_main, null_mut());
        libc::pthread_sigmask(libc::SIG_SETMASK, &previous_mask, null_mut());
        code
    };
    if code == 0 { Ok(()) } else { Err(Errno(code)) }
}

/// Handlers run in reverse order, so `handler` runs before those of libraries that are already in
/// use.
pub fn register_exit_handler(handler: extern "C" fn(usize)) {
    unsafe extern "C" {
        // glibc has `atexit` only in a static library.
        safe fn __cxa_atexit(handler: extern "C" fn(usize), argument: usize, library: usize)
        -> i32;
    }
    __cxa_atexit(handler, 0, 0);
}

/// Returns the path from which the dynamic loader loaded this library.
pub fn get_library_path() -> Option<&'static str> {
    // SAFETY: a zeroed `Dl_info` is valid, and `dli_fname` lives as long as this library is loaded.
    unsafe {
        let mut info: libc::Dl_info = core::mem::zeroed();
        let found = libc::dladdr(get_library_path as *const _, &mut info) != 0;
        found.then(|| CStr::from_ptr(info.dli_fname))?.to_str().ok()
    }
}
