//! A futex-based mutex for one process. Calls to pthread's mutex would be a third of a hooked
//! allocation's cost.

use core::{
    cell::UnsafeCell,
    sync::atomic::{AtomicU32, Ordering::*},
};

const UNLOCKED: u32 = 0;
const LOCKED: u32 = 1;
const CONTENDED: u32 = 2;

#[derive(Default)]
pub struct Mutex<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: `with` gives the value to one thread at a time.
unsafe impl<T: Send> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    #[inline(always)]
    pub fn with<R>(&self, critical_section: impl FnOnce(&mut T) -> R) -> R {
        if self
            .state
            .compare_exchange(UNLOCKED, LOCKED, Acquire, Relaxed)
            .is_err()
        {
            while self.state.swap(CONTENDED, Acquire) != UNLOCKED {
                call_futex(&self.state, libc::FUTEX_WAIT, CONTENDED);
            }
        }
        // SAFETY: this thread holds the lock for as long as it has the value.
        let result = critical_section(unsafe { &mut *self.value.get() });
        if self.state.swap(UNLOCKED, Release) == CONTENDED {
            call_futex(&self.state, libc::FUTEX_WAKE, 1);
        }
        result
    }
}

#[cold]
fn call_futex(word: &AtomicU32, operation: i32, value: u32) {
    // SAFETY: the word is live, and there is no timeout to read.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            word.as_ptr(),
            operation | libc::FUTEX_PRIVATE_FLAG,
            value,
            0usize,
        )
    };
}
