//! Contexts. Each takes hundreds of MiB, and its destruction frees its allocations.

use core::sync::atomic::Ordering::Relaxed;

use super::{
    allocation_table::{AllocationTable, ContextEntry, TableMatch},
    nvml_pid::{self, MAX_PROBE_BYTES},
};
use crate::{
    cuda::{Context, Device},
    interpose::{Call, DriverResult, ForwardFn, Ptr, call_with_output},
    process::{LimitedGpu, ProcessState},
};

hooks! { CUDA:
    cuDevicePrimaryCtxRetain @ 7000 => (call, context: Ptr<Context>, device: Device) {
        let Some(gpu) = call.process.find_gpu(device)? else {
            return call.forward();
        };
        retain_primary_context(call.process, gpu, device, || {
            call.forward().map(|()| context.read().unwrap_or_default())
        })
    }
    cuDevicePrimaryCtxRelease @ 7000 | cuDevicePrimaryCtxRelease_v2 @ 11000 =>
    (call, device: Device) {
        let Some(gpu) = call.process.find_gpu(device)? else {
            return call.forward();
        };
        let retain_count = gpu.update_allocations(|table| {
            table.primary_retain_count = table.primary_retain_count.saturating_sub(1);
            table.primary_retain_count
        });
        if retain_count > 0 {
            call.forward()
        } else {
            forward_and_remove_inactive_primaries(call)
        }
    }
    cuDevicePrimaryCtxReset @ 7000 | cuDevicePrimaryCtxReset_v2 @ 11000 => (call, device: Device) {
        forward_and_remove_inactive_primaries(call)
    }

    // A green context retains the primary context, and may be the first to do so.
    cuGreenCtxCreate @ 12040 =>
    (call, green_context: usize, resources: usize, device: Device, flags: u32) {
        let Some(gpu) = call.process.find_gpu(device)? else {
            return call.forward();
        };
        retain_primary_context(call.process, gpu, device, || {
            call_with_output(|context| real::cuDevicePrimaryCtxRetain(context, device))
        })?;
        let result = call.forward();
        cuDevicePrimaryCtxRelease_v2(device);
        result
    }
    cuGreenCtxDestroy @ 12040 => (call, green_context: usize) {
        forward_and_remove_inactive_primaries(call)
    }

    cuCtxCreate @ 2000 | cuCtxCreate_v2 @ 3020 | cuGLCtxCreate @ 2000 | cuGLCtxCreate_v2 @ 3020 =>
    (call, context: Ptr<Context>, flags: u32, device: Device) {
        create_context(call, context, device)
    }
    cuCtxCreate_v3 @ 11040 =>
    (call, context: Ptr<Context>, affinity: usize, count: i32, flags: u32, device: Device) {
        create_context(call, context, device)
    }
    cuCtxCreate_v4 @ 12050 =>
    (call, context: Ptr<Context>, parameters: usize, flags: u32, device: Device) {
        create_context(call, context, device)
    }
    cuVDPAUCtxCreate @ 3010 | cuVDPAUCtxCreate_v2 @ 3020 =>
    (call, context: Ptr<Context>, flags: u32, device: Device, vdpau: u32, lookup: usize) {
        create_context(call, context, device)
    }
    cuCtxDestroy @ 2000 | cuCtxDestroy_v2 @ 4000 | cuCtxDetach @ 2000 => (call, context: Context) {
        let owner = call.process.find_in_tables(|table| table.has_context(context).then_some(()));
        let Some(TableMatch { gpu, .. }) = owner else { return call.forward() };
        gpu.destroy_events();
        call.forward().map(|()| gpu.remove_contexts(|entry| entry.handle == context))
    }
}

mod real {
    use super::{Context, Device};

    imports! { CUDA:
        pub fn cuCtxDestroy_v2(context: Context);
        pub fn cuDevicePrimaryCtxGetState(device: Device, flags: &mut u32, is_active: &mut i32);
        pub fn cuDevicePrimaryCtxRelease_v2(device: Device);
        pub fn cuDevicePrimaryCtxRetain(context: &mut Context, device: Device);
    }
}

/// Most of a context's memory is one stack for each resident thread.
fn estimate_context_bytes(device: Device) -> u64 {
    device.get_max_thread_count() * 2048 + (32 << 20) + MAX_PROBE_BYTES
}

fn create_context(
    call: &Call<impl ForwardFn>,
    context: Ptr<Context>,
    device: Device,
) -> DriverResult {
    let Some(gpu) = call.process.find_gpu(device)? else {
        return call.forward();
    };
    let create = || call.forward().map(|()| context.read().unwrap_or_default());
    create_within_limit(
        call.process,
        gpu,
        device,
        false,
        create,
        real::cuCtxDestroy_v2,
    )
}

fn retain_primary_context(
    process: &ProcessState,
    gpu: &LimitedGpu,
    device: Device,
    retain: impl Fn() -> DriverResult<Context>,
) -> DriverResult {
    if is_primary_active(device) {
        retain()?;
    } else {
        create_within_limit(process, gpu, device, true, retain, |_| {
            real::cuDevicePrimaryCtxRelease_v2(device)
        })?;
    }
    gpu.update_allocations(|table| table.primary_retain_count += 1);
    Ok(())
}

fn is_primary_active(device: Device) -> bool {
    call_with_output(|is_active| real::cuDevicePrimaryCtxGetState(device, &mut 0, is_active))
        .is_ok_and(|is_active| is_active != 0)
}

fn create_within_limit(
    process: &ProcessState,
    gpu: &LimitedGpu,
    device: Device,
    is_primary: bool,
    create: impl FnOnce() -> DriverResult<Context>,
    destroy: impl FnOnce(Context) -> DriverResult,
) -> DriverResult {
    let reservation = gpu.reserve(estimate_context_bytes(device))?;
    let context = ContextEntry {
        handle: create()?,
        is_primary,
        estimated_bytes: reservation.bytes,
    };
    let expected_overhead_bytes = reservation.commit(|table| table.insert_context(context));
    process.start_overhead_tracking(gpu, context.handle);
    gpu.verify_or_roll_back(expected_overhead_bytes, || {
        destroy(context.handle)
            .map(|()| gpu.remove_contexts(|entry| entry.handle == context.handle))
    })
}

/// Forwards a call that may destroy a primary context.
fn forward_and_remove_inactive_primaries(call: &Call<impl ForwardFn>) -> DriverResult {
    call.process
        .gpus
        .iter()
        .for_each(LimitedGpu::destroy_events);
    call.forward()?;
    for device in Device::list_all().filter(|device| !is_primary_active(*device)) {
        if let Ok(Some(gpu)) = call.process.find_gpu(device) {
            gpu.remove_contexts(|entry| entry.is_primary);
        }
    }
    Ok(())
}

impl AllocationTable {
    /// Returns the overhead, including the estimate for `context`.
    fn insert_context(&mut self, context: ContextEntry) -> u64 {
        if !self.has_context(context.handle) {
            self.contexts.push(context);
            self.add_estimated_overhead(context.estimated_bytes);
        }
        self.overhead_bytes
    }
}

impl LimitedGpu {
    fn remove_contexts(&self, predicate: impl Fn(&ContextEntry) -> bool) {
        self.memory.cached_context.store(0, Relaxed);
        self.update_allocations(|table| table.remove_contexts(predicate));
        self.reconcile_overhead();
    }
}

pub(super) struct CurrentContext<'a> {
    pub gpu: &'a LimitedGpu,
    pub handle: Context,
}

impl ProcessState {
    /// Returns `None` on a GPU without limits, and without a current context, which CUDA then
    /// reports.
    #[inline(always)]
    pub(super) fn get_current_context(&self) -> DriverResult<Option<CurrentContext<'_>>> {
        let handle = Context::current();
        if handle == Context::default() {
            return Ok(None);
        }
        let device = Device::current()?;
        let Some(gpu) = self.find_gpu(device)? else {
            return Ok(None);
        };
        if gpu.memory.cached_context.load(Relaxed) != handle.0 {
            self.register_unknown_context(gpu, device, handle);
        }
        Ok(Some(CurrentContext { gpu, handle }))
    }

    /// Adds `handle` to the table if it was created through a path that has no hook.
    #[cold]
    fn register_unknown_context(&self, gpu: &LimitedGpu, device: Device, handle: Context) {
        gpu.memory.cached_context.store(handle.0, Relaxed);
        if gpu.memory.table.with(|table| table.has_context(handle)) {
            return;
        }
        gpu.update_allocations(|table| {
            let estimated_bytes = if table.contexts.is_empty() {
                estimate_context_bytes(device)
            } else {
                0
            };
            table.insert_context(ContextEntry {
                handle,
                is_primary: true,
                estimated_bytes,
            })
        });
        self.start_overhead_tracking(gpu, handle);
        gpu.reconcile_overhead();
    }

    fn start_overhead_tracking(&self, gpu: &LimitedGpu, context: Context) {
        if gpu.nvml_pid.load(Relaxed) == 0 {
            match context.with_current(|| Ok(nvml_pid::find_nvml_pid(&gpu.uuid_text))) {
                Ok(Some(pid)) => gpu.nvml_pid.store(pid, Relaxed),
                _ => log_warning!(
                    "NVML does not list this process, so contexts are charged by estimate, and code not at all"
                ),
            }
        }
        self.background_thread.start();
    }
}
