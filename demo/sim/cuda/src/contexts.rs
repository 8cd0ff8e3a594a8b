//! Contexts. Each allocates memory for itself, its kernels' stacks and its heap.

use std::cell::RefCell;

use crate::{export::*, memory::PAGE_BYTES, process::ProcessState};

pub struct Context {
    pub device: usize,
    /// Indexed by `CUlimit`: the sizes of one thread's stack, the printf buffer and the heap.
    limits: [u64; 3],
    bytes: u64,
}

pub struct CurrentContext {
    pub handle: Handle,
    pub device: usize,
}

thread_local!(static CONTEXT_STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) });

fn get_top_context() -> Handle {
    CONTEXT_STACK.with_borrow(|stack| stack.last().copied().unwrap_or(0))
}

impl ProcessState {
    pub fn get_current_context(&self) -> CudaResult<CurrentContext> {
        match get_top_context() {
            0 => Err(INVALID_CONTEXT),
            handle => Ok(CurrentContext {
                handle,
                device: self
                    .contexts
                    .get(&handle)
                    .ok_or(CONTEXT_IS_DESTROYED)?
                    .device,
            }),
        }
    }

    fn apply_limits(&mut self, handle: Handle, limits: [u64; 3]) -> CudaResult {
        let context = self.contexts.get_mut(&handle).ok_or(INVALID_CONTEXT)?;
        let device = &mut self.devices[context.device];
        let [stack, printf, heap] = limits.map(|bytes| bytes.min(1 << 40));
        let required_bytes =
            (24 << 20) + device.get_max_thread_count() * (768 + stack) + printf + heap;
        device
            .resize_allocation(
                &mut context.bytes,
                required_bytes.next_multiple_of(PAGE_BYTES),
            )
            .map(|()| context.limits = limits)
    }

    fn insert_context(&mut self, handle: Handle, device: i32) -> CudaResult {
        self.get_device(device)?;
        self.contexts.insert(
            handle,
            Context {
                device: device as usize,
                limits: [0; 3],
                bytes: 0,
            },
        );
        self.apply_limits(handle, [1024, 1 << 20, 8 << 20])
            .inspect_err(|_| _ = self.contexts.remove(&handle))
    }

    fn destroy_context(&mut self, handle: Handle) -> CudaResult {
        let mut context = self.contexts.remove(&handle).ok_or(INVALID_CONTEXT)?;
        let device = &mut self.devices[context.device];
        self.allocations
            .extract_if(|_, allocation| allocation.context == handle)
            .for_each(|(_, allocation)| device.release_memory(allocation.memory));
        self.streams.retain(|_, owner| *owner != handle);
        self.events.retain(|_, event| event.context != handle);
        device.resize_allocation(&mut context.bytes, 0)
    }

    fn create_context(&mut self, context: Output<Handle>, device: i32) -> CudaResult {
        let handle = self.allocate_handle();
        write_output(context, handle).and_then(|()| self.insert_context(handle, device))?;
        CONTEXT_STACK.with_borrow_mut(|stack| stack.push(handle));
        Ok(())
    }

    fn get_active_primary(&mut self, device: i32) -> CudaResult<Option<Handle>> {
        Ok(self
            .get_device(device)?
            .primary
            .filter(|handle| self.contexts.contains_key(handle)))
    }

    /// A primary context keeps its handle when it is destroyed and created again.
    fn retain_primary(&mut self, device: i32) -> CudaResult<Handle> {
        let handle = self
            .get_device(device)?
            .primary
            .unwrap_or_else(|| self.allocate_handle());
        if self.get_active_primary(device)?.is_none() {
            self.insert_context(handle, device)?;
        }
        let device = self.get_device(device)?;
        device.primary_retains += 1;
        Ok(*device.primary.insert(handle))
    }

    fn release_primary(&mut self, device: i32) -> CudaResult {
        let retain_count = &mut self.get_device(device)?.primary_retains;
        *retain_count = retain_count.checked_sub(1).ok_or(INVALID_CONTEXT)?;
        if *retain_count == 0 {
            self.reset_primary(device)
        } else {
            Ok(())
        }
    }

    fn reset_primary(&mut self, device: i32) -> CudaResult {
        self.get_active_primary(device)?
            .map_or(Ok(()), |handle| self.destroy_context(handle))
    }
}

exports! {
    cuDevicePrimaryCtxRetain @ 7000 => (process, context: Output<Handle>, device: i32) {
        context.as_ref().ok_or(INVALID_VALUE)?;
        write_output(context, process.retain_primary(device)?)
    }
    cuDevicePrimaryCtxRelease @ 7000 | cuDevicePrimaryCtxRelease_v2 @ 11000 =>
    (process, device: i32) {
        process.release_primary(device)
    }
    cuDevicePrimaryCtxReset @ 7000 | cuDevicePrimaryCtxReset_v2 @ 11000 => (process, device: i32) {
        process.reset_primary(device)
    }
    cuDevicePrimaryCtxGetState @ 7000 =>
    (process, device: i32, flags: Output<u32>, is_active: Output<i32>) {
        write_output(flags, 0).and(write_output(
            is_active,
            process.get_active_primary(device)?.is_some().into(),
        ))
    }

    // A green context's handle is its device ordinal plus one.
    cuGreenCtxCreate @ 12040 =>
    (process, green_context: Output<Handle>, _resources: usize, device: i32, _flags: u32) {
        write_output(green_context, device as Handle + 1)
            .and_then(|()| process.retain_primary(device))
            .map(drop)
    }
    cuGreenCtxDestroy @ 12040 => (process, green_context: Handle) {
        process.release_primary(green_context as i32 - 1)
    }

    cuCtxCreate_v2 @ 3020 => (process, context: Output<Handle>, _flags: u32, device: i32) {
        process.create_context(context, device)
    }
    cuCtxCreate_v3 @ 11040 =>
    (process, context: Output<Handle>, _affinity: usize, _count: i32, _flags: u32, device: i32) {
        process.create_context(context, device)
    }
    cuCtxCreate_v4 @ 12050 =>
    (process, context: Output<Handle>, _parameters: usize, _flags: u32, device: i32) {
        process.create_context(context, device)
    }
    cuCtxDestroy_v2 @ 4000 => (process, context: Handle) {
        process.destroy_context(context)?;
        CONTEXT_STACK.with_borrow_mut(|stack| stack.pop_if(|top| *top == context));
        Ok(())
    }

    cuCtxGetCurrent @ 4000 => (_, context: Output<Handle>) {
        write_output(context, get_top_context())
    }
    cuCtxGetDevice @ 2000 => (process, device: Output<i32>) {
        write_output(device, process.get_current_context()?.device as i32)
    }
    cuCtxSetCurrent @ 4000 => (_, context: Handle) {
        CONTEXT_STACK.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend((context != 0).then_some(context));
        });
        Ok(())
    }
    cuCtxPushCurrent_v2 @ 4000 => (process, context: Handle) {
        process
            .contexts
            .get(&context)
            .ok_or(INVALID_CONTEXT)
            .map(|_| CONTEXT_STACK.with_borrow_mut(|stack| stack.push(context)))
    }
    cuCtxPopCurrent_v2 @ 4000 => (_, context: Output<Handle>) {
        write_output(
            context,
            CONTEXT_STACK
                .with_borrow_mut(Vec::pop)
                .ok_or(INVALID_CONTEXT)?,
        )
        .or(Ok(()))
    }

    cuCtxGetLimit @ 3010 => (process, value: Output<u64>, limit: u32) {
        write_output(
            value,
            *process.contexts[&process.get_current_context()?.handle]
                .limits
                .get(limit as usize)
                .ok_or(INVALID_VALUE)?,
        )
    }
    cuCtxSetLimit @ 3010 => (process, limit: u32, value: u64) {
        let context = process.get_current_context()?.handle;
        let mut limits = process.contexts[&context].limits;
        *limits.get_mut(limit as usize).ok_or(INVALID_VALUE)? = value;
        process.apply_limits(context, limits)
    }
}
