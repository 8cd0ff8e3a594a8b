//! A thread that polls for changes between hooked calls: kernels that load at their first launch,
//! pools that shrink at a synchronization, and launches that complete. It starts with the first
//! context.

use core::{
    ffi::c_void,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use crate::{
    cuda::with_relaxed_capture,
    os,
    process::{ProcessState, resolve_imports},
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// An idle process is reconciled with NVML once in this many polls, because the query is expensive.
const POLLS_PER_RECONCILE: u32 = 20;
const EXIT_TIMEOUT_NS: u64 = os::to_nanos(Duration::from_secs(1));

#[derive(Default)]
pub struct BackgroundThread {
    is_started: AtomicBool,
    is_polling: AtomicBool,
    is_exiting: AtomicBool,
}

impl BackgroundThread {
    pub fn start(&self) {
        if !self.is_started.swap(true, SeqCst) {
            resolve_imports();
            os::register_exit_handler(stop_poll_loop);
            if let Err(error) = os::spawn_thread(run_poll_loop) {
                log_warning!(
                    "cannot start the background thread, so memory overhead is charged late: {error}"
                );
            }
        }
    }
}

extern "C" fn run_poll_loop(_: *mut c_void) -> *mut c_void {
    let Some(ProcessState {
        background_thread,
        gpus,
        ..
    }) = ProcessState::get_if_loaded()
    else {
        return core::ptr::null_mut();
    };
    for remaining_polls in (0..POLLS_PER_RECONCILE).rev().cycle() {
        os::sleep(POLL_INTERVAL);
        background_thread.is_polling.store(true, SeqCst);
        if background_thread.is_exiting.load(SeqCst) {
            break;
        }
        for gpu in gpus {
            with_relaxed_capture(|| {
                gpu.poll_memory_usage(remaining_polls == 0);
                gpu.poll_gpu_time();
            });
        }
        background_thread.is_polling.store(false, SeqCst);
    }
    background_thread.is_polling.store(false, SeqCst);
    core::ptr::null_mut()
}

/// Runs at exit, because the thread must not be inside NVIDIA's libraries while they shut down.
extern "C" fn stop_poll_loop(_: usize) {
    let Some(ProcessState {
        background_thread,
        gpus,
        ..
    }) = ProcessState::get_if_loaded()
    else {
        return;
    };
    background_thread.is_exiting.store(true, SeqCst);
    let deadline_ns = os::monotonic_now_ns() + EXIT_TIMEOUT_NS;
    while background_thread.is_polling.load(SeqCst) && os::monotonic_now_ns() < deadline_ns {
        os::sleep(Duration::from_micros(100));
    }
    gpus.iter().for_each(|gpu| gpu.flush_gpu_time());
}
