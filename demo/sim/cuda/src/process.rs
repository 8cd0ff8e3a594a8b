//! The per-process state of the simulated CUDA library.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::sleep,
    time::Duration,
};

use gpu_sim::{AttachError, Machine};

use crate::{
    capture::Capture,
    contexts::Context,
    devices::Device,
    export::*,
    graphs::Graphs,
    memory::Allocation,
    pools::Pools,
    streams::{Event, Stream},
    vmm::Vmm,
};

const SYSTEM_NOT_READY: u32 = 802;

#[derive(Default)]
pub struct ProcessState {
    pub devices: Vec<Device>,
    pub contexts: HashMap<Handle, Context>,
    /// Allocations, arrays and modules.
    pub allocations: HashMap<Handle, Allocation>,
    /// The size of each library.
    pub libraries: HashMap<Handle, u64>,
    /// The context of each stream.
    pub streams: HashMap<Handle, Handle>,
    pub events: HashMap<Handle, Event>,
    pub captures: HashMap<Stream, Capture>,
    pub graphs: Graphs,
    pub pools: Pools,
    pub vmm: Vmm,
    /// Whether the current call is a `_ptsz` variant.
    pub is_per_thread: bool,
    /// A device, and the work offset that it must reach before the current call returns.
    pub pending_wait: Option<(usize, u64)>,
    /// Reused soon, as real addresses are.
    pub freed_handles: Vec<Handle>,
    handle_count: u64,
    call_counts: BTreeMap<&'static str, u64>,
}

impl ProcessState {
    pub fn allocate_handle(&mut self) -> Handle {
        self.handle_count += 1;
        self.freed_handles.pop().unwrap_or(self.handle_count << 12)
    }
}

/// The `Machine` is a snapshot from `cuInit`.
static GLOBAL_STATE: OnceLock<(Machine, Mutex<ProcessState>)> = OnceLock::new();
/// CUDA cannot be used in a child that was forked after `cuInit`.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: u32) -> u32 {
    extern "C" fn mark_forked() {
        IS_FORKED.store(true, Relaxed);
    }
    let initialize = || {
        let machine = Machine::read().map_err(|_| NO_DEVICE)?;
        machine.inject_latency("cuInit");
        let attached = machine.attach().map_err(|error| match error {
            AttachError::VersionMismatch => SYSTEM_DRIVER_MISMATCH,
            AttachError::NoModule | AttachError::Forbidden => NO_DEVICE,
        })?;
        let devices = Device::list_visible(&machine, &attached);
        devices.first().ok_or(NO_DEVICE)?;
        if devices
            .iter()
            .any(|device| device.gpu.is_waiting_for_fabric())
        {
            return Err(SYSTEM_NOT_READY);
        }
        let _ = GLOBAL_STATE.set((
            machine,
            Mutex::new(ProcessState {
                devices,
                ..ProcessState::default()
            }),
        ));
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::pthread_atfork(None, None, Some(mark_forked)) };
        Ok(())
    };
    match GLOBAL_STATE.get() {
        Some(_) if IS_FORKED.load(Relaxed) => NOT_INITIALIZED,
        Some(_) => 0,
        None => initialize().err().unwrap_or(0),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: Output<i32>) -> u32 {
    let module = Machine::read().ok().and_then(|machine| machine.module);
    write_output(version, module.map_or(0, |module| module.cuda_version()))
        .err()
        .unwrap_or(0)
}

pub fn run_call(name: &'static str, body: impl FnOnce(&mut ProcessState) -> CudaResult) -> u32 {
    let Some((machine, mutex)) = GLOBAL_STATE.get().filter(|_| !IS_FORKED.load(Relaxed)) else {
        return NOT_INITIALIZED;
    };
    machine.inject_latency(name);
    let mut process = mutex.lock().unwrap();
    if let Some(period) = machine.failures.get(name) {
        let count = process
            .call_counts
            .entry(name)
            .and_modify(|count| *count += 1)
            .or_insert(1);
        if count.is_multiple_of(*period) {
            return UNKNOWN;
        }
    }
    process.is_per_thread = name.ends_with("_ptsz");
    let result = body(&mut process);
    if let Some((device, work_offset)) = process.pending_wait.take() {
        while let remaining_ns @ 1.. = work_offset.saturating_sub(process.poll_progress(device)) {
            drop(process);
            sleep(Duration::from_nanos(remaining_ns));
            process = mutex.lock().unwrap();
        }
    }
    result.err().unwrap_or(0)
}
