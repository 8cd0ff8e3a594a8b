//! Enforces a claim's compute limit: its percentage of the GPU's time.
//!
//! The GPU is time-sliced between processes, so a limit can only delay launches. Each launch is
//! debited its kernel's previous duration, and waits until the claim has that much credit. CUDA
//! events time every long launch and a random sample of the short ones, and the estimate is
//! corrected afterwards.

mod calibration;
mod kernel_costs;
mod throttle;

pub use self::{
    kernel_costs::KernelCosts,
    throttle::{LaunchThrottle, resolve_imports},
};
use crate::{
    cuda::{Context, Stream},
    interpose::{DriverResult, Ptr},
    process::ProcessState,
};

/// The leading fields of `CUlaunchConfig`, which are also the middle fields of
/// `CUDA_LAUNCH_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: Stream,
}

/// `CUDA_LAUNCH_PARAMS`.
#[derive(Clone, Copy)]
#[repr(C)]
struct LaunchParams {
    function: usize,
    config: LaunchConfig,
    parameters: usize,
}

// Graph launches are hooked in `memory::graphs`, because they allocate even without a compute
// limit.
hooks! { CUDA:
    cuLaunchKernel @ 4000 | cuLaunchKernel_ptsz @ 7000 => (
        call, function: usize, x: u32, y: u32, z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Stream, parameters: usize, extra: usize
    ) {
        throttle_launch(
            call.process,
            call.resolve_stream(stream),
            function,
            [x, y, z],
            call.forward,
        )
    }
    cuLaunchCooperativeKernel @ 9000 | cuLaunchCooperativeKernel_ptsz @ 9000 => (
        call, function: usize, x: u32, y: u32, z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Stream, parameters: usize
    ) {
        throttle_launch(
            call.process,
            call.resolve_stream(stream),
            function,
            [x, y, z],
            call.forward,
        )
    }
    cuLaunchKernelEx @ 11060 | cuLaunchKernelEx_ptsz @ 11060 =>
    (call, config: Ptr<LaunchConfig>, function: usize, parameters: usize, extra: usize) {
        let Some(config) = config.read() else {
            return call.forward();
        };
        throttle_launch(
            call.process,
            call.resolve_stream(config.stream),
            function,
            config.grid,
            call.forward,
        )
    }
    cuLaunchCooperativeKernelMultiDevice @ 9000 =>
    (call, launch_list: Ptr<LaunchParams>, device_count: u32, flags: u32) {
        throttle_multi_device_launch(
            call.process,
            launch_list,
            device_count as usize,
            &call.forward,
        )
    }
    cuLaunch @ 2000 => (call, function: usize) {
        throttle_launch(call.process, Stream::NULL, function, [1; 3], call.forward)
    }
    cuLaunchGrid @ 2000 => (call, function: usize, x: u32, y: u32) {
        throttle_launch(call.process, Stream::NULL, function, [x, y, 1], call.forward)
    }
    cuLaunchGridAsync @ 2000 => (call, function: usize, x: u32, y: u32, stream: Stream) {
        throttle_launch(call.process, stream, function, [x, y, 1], call.forward)
    }
}

fn throttle_multi_device_launch(
    process: &'static ProcessState,
    launch_list: Ptr<LaunchParams>,
    device_count: usize,
    launch: &dyn Fn() -> DriverResult,
) -> DriverResult {
    let Some(LaunchParams {
        function, config, ..
    }) = device_count
        .checked_sub(1)
        .and_then(|last| launch_list.element(last).read())
    else {
        return launch();
    };
    throttle_launch(process, config.stream, function, config.grid, || {
        throttle_multi_device_launch(process, launch_list, device_count - 1, launch)
    })
}

/// Waits until the compute limit allows the launch on `stream`, and then calls `launch`.
#[inline]
pub fn throttle_launch(
    process: &'static ProcessState,
    stream: Stream,
    function_or_graph: usize,
    grid: [u32; 3],
    launch: impl Fn() -> DriverResult,
) -> DriverResult {
    let Some(kernel_costs) = &process.kernel_costs else {
        return launch();
    };
    // Since CUDA 12, one handle can identify a kernel on every GPU, so the key includes the
    // context.
    let queue_handle = if stream.is_default() {
        Context::current().0
    } else {
        stream.0
    };
    let kernel = kernel_costs.get_kernel(queue_handle, function_or_graph, grid);
    if kernel.try_skip_timing() {
        return launch();
    }
    let timer = throttle::begin_timed_launch(process, kernel, stream);
    let result = launch();
    match timer {
        Ok(Some(timer)) => timer.stop(),
        Err(code) if result.is_ok() => kernel_costs.warn_timing_failed(code),
        _ => {}
    }
    result
}
