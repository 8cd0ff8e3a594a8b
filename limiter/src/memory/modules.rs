//! Modules, libraries, and a context's stack and heap limits. All are charged as overhead.

use crate::{
    cuda::Device,
    interpose::{Call, DriverResult, ForwardFn, Ptr, call_with_output, code_to_result},
};

hooks! { CUDA:
    cuModuleLoad @ 2000 | cuModuleLoadData @ 2000 | cuModuleLoadFatBinary @ 2000 =>
    (call, module: Ptr<usize>, image: usize) {
        load_code(call, module, cuModuleUnload)
    }
    cuModuleLoadDataEx @ 2010 =>
    (call, module: Ptr<usize>, image: usize, option_count: u32, options: usize, values: usize) {
        load_code(call, module, cuModuleUnload)
    }
    cuLibraryLoadData @ 12000 | cuLibraryLoadFromFile @ 12000 => (
        call, library: Ptr<usize>, image: usize, jit_options: usize, jit_values: usize,
        jit_count: u32, options: usize, values: usize, option_count: u32
    ) {
        load_code(call, library, cuLibraryUnload)
    }
    cuModuleUnload @ 2000 | cuLibraryUnload @ 12000 | cuFuncLoad @ 12040 => (call, code: usize) {
        call.forward().map(|()| call.process.gpus.iter().for_each(|gpu| gpu.invalidate_overhead()))
    }
    cuCtxSetLimit @ 3010 => (call, limit: u32, value: u64) { set_context_limit(call, limit, value) }
}

fn load_code(
    call: &Call<impl ForwardFn>,
    handle: Ptr<usize>,
    unload: extern "C" fn(usize) -> u32,
) -> DriverResult {
    grow_overhead(call, 0, || {
        code_to_result(unload(handle.read().unwrap_or_default()))
    })
}

fn set_context_limit(call: &Call<impl ForwardFn>, limit: u32, value: u64) -> DriverResult {
    imports! { CUDA:
        fn cuCtxGetLimit(value: &mut u64, limit: u32);
        fn cuCtxSetLimit(limit: u32, value: u64);
    }
    const STACK: u32 = 0;
    const PRINTF_BUFFER: u32 = 1;
    const HEAP: u32 = 2;
    let Ok(previous_value) = call_with_output(|value| cuCtxGetLimit(value, limit)) else {
        return call.forward();
    };
    let multiplier = match limit {
        STACK => Device::current()?.get_max_thread_count(),
        PRINTF_BUFFER | HEAP => 1,
        _ => 0,
    };
    grow_overhead(
        call,
        value
            .saturating_sub(previous_value)
            .saturating_mul(multiplier),
        || cuCtxSetLimit(limit, previous_value),
    )
}

fn grow_overhead(
    call: &Call<impl ForwardFn>,
    estimated_bytes: u64,
    roll_back: impl FnOnce() -> DriverResult,
) -> DriverResult {
    let Some(gpu) = call
        .process
        .get_current_context()?
        .map(|current| current.gpu)
    else {
        return call.forward();
    };
    let reservation = gpu.reserve(estimated_bytes)?;
    let expected_overhead_bytes = gpu.get_overhead_bytes() + estimated_bytes;
    call.forward()?;
    reservation.commit(|table| table.add_estimated_overhead(estimated_bytes));
    gpu.verify_or_roll_back(expected_overhead_bytes, roll_back)
}
