//! Modules, libraries and kernel launches. A module or library has one kernel, with the same
//! handle.

use std::ffi::{CStr, c_char};

use crate::{
    devices::to_resident,
    export::*,
    graphs::Node,
    memory::{Allocation, AllocationKind, MAX_BYTES, PAGE_BYTES},
    process::ProcessState,
};

type Parameters<'a> = Option<&'a Option<&'a u64>>;

/// The leading fields of `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    sizes: [u32; 7],
    stream: Handle,
}

/// An `image` that is a decimal number takes that many bytes. Any other takes one page.
fn get_image_bytes(image: *const c_char) -> CudaResult<u64> {
    // SAFETY: the simulator supports only images that are NUL-terminated text.
    let text = (!image.is_null())
        .then(|| unsafe { CStr::from_ptr(image) })
        .ok_or(INVALID_VALUE)?;
    Ok(text
        .to_string_lossy()
        .parse()
        .unwrap_or(PAGE_BYTES)
        .min(MAX_BYTES)
        .next_multiple_of(PAGE_BYTES))
}

impl ProcessState {
    fn launch_kernel(
        &mut self,
        function: Handle,
        stream: Handle,
        parameters: Parameters,
    ) -> CudaResult {
        let stream = self.resolve_stream(stream)?;
        let nanoseconds = *parameters.copied().flatten().ok_or(INVALID_VALUE)?;
        if self
            .allocations
            .get(&function)
            .is_none_or(|allocation| allocation.kind != AllocationKind::Code)
        {
            let memory = to_resident(*self.libraries.get(&function).ok_or(INVALID_HANDLE)?);
            self.devices[stream.device].allocate_memory(memory)?;
            self.allocations.insert(
                function,
                Allocation {
                    context: stream.context,
                    device: stream.device,
                    memory,
                    kind: AllocationKind::Code,
                },
            );
        }
        if self.try_capture(stream, Node::Kernel { nanoseconds })? {
            Ok(())
        } else {
            self.submit(stream.device, nanoseconds)
        }
    }
}

exports! {
    cuModuleLoadData @ 2000 | cuModuleLoadFatBinary @ 2000 =>
    (process, module: Output<Handle>, image: *const c_char) {
        process.allocate(
            module,
            AllocationKind::Code,
            to_resident(get_image_bytes(image)?),
        )
    }
    cuModuleUnload @ 2000 => (process, module: Handle) {
        process.release_allocation(module, AllocationKind::Code)
    }

    // A library allocates its memory at its first launch.
    cuLibraryLoadData @ 12000 => (process, library: Output<Handle>, image: *const c_char) {
        let bytes = get_image_bytes(image)?;
        let handle = process.allocate_handle();
        process.libraries.insert(handle, bytes);
        write_output(library, handle)
    }
    cuLibraryUnload @ 12000 => (process, library: Handle) {
        process.libraries.remove(&library).ok_or(INVALID_HANDLE)?;
        process.release_allocation(library, AllocationKind::Code).or(Ok(()))
    }
    cuModuleGetFunction @ 2000 | cuLibraryGetKernel @ 12000 =>
    (_, function: Output<Handle>, code: Handle, _name: usize) {
        write_output(function, code)
    }

    cuLaunchKernel @ 4000
    | cuLaunchKernel_ptsz @ 7000
    | cuLaunchCooperativeKernel @ 9000
    | cuLaunchCooperativeKernel_ptsz @ 9000 => (
        process, function: Handle, _x: u32, _y: u32, _z: u32, _block_x: u32, _block_y: u32,
        _block_z: u32, _shared_bytes: u32, stream: Handle, parameters: Parameters
    ) {
        process.launch_kernel(function, stream, parameters)
    }
    cuLaunchKernelEx @ 11060 | cuLaunchKernelEx_ptsz @ 11060 =>
    (process, config: Option<&LaunchConfig>, function: Handle, parameters: Parameters) {
        process.launch_kernel(function, config.ok_or(INVALID_VALUE)?.stream, parameters)
    }
}
