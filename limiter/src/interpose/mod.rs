//! Symbol interposition, for all three ways of finding NVIDIA's functions: linking, `dlsym` and
//! `cuGetProcAddress`. The real lookup always runs first, and only NVIDIA's own addresses are
//! replaced.

#[macro_use]
mod import;
#[macro_use]
mod hook;
mod dlsym;
mod proc_address;

pub use self::{
    hook::{Call, ForwardFn, Hook, Ptr},
    import::{CUDA, DriverResult, Import, Library, NVML, call_with_output, code_to_result},
};
use crate::{compute, memory, process::ProcessState};

fn list_hooks() -> impl Iterator<Item = &'static Hook> + Clone {
    let other_hooks = [proc_address::HOOKS, crate::process::HOOKS, compute::HOOKS];
    memory::HOOKS
        .iter()
        .copied()
        .chain(other_hooks)
        .flatten()
        .copied()
}

/// Kernel launches are not hooked unless a GPU has a compute limit.
fn is_hook_needed(hook: &Hook) -> bool {
    !compute::HOOKS
        .iter()
        .any(|launch_hook| core::ptr::eq(*launch_hook, hook))
        || !ProcessState::get().is_ok_and(|process| process.kernel_costs.is_none())
}

/// The base name of `cuLaunchKernel_v2_ptsz` is `cuLaunchKernel`.
fn get_base_name(name: &str) -> &str {
    name.split('_').next().unwrap_or(name)
}

/// Warns if `name`, which has no hook, is another version of a hooked function.
fn warn_if_newer(name: &str) {
    if list_hooks()
        .any(|hook| get_base_name(hook.real.name()) == get_base_name(name) && is_hook_needed(hook))
    {
        log_warning!(
            "this form of {name} is newer than the limiter, and will not be limited; upgrade Kerf"
        );
    }
}

/// Without this, programs built with AddressSanitizer refuse to start after a preloaded library.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const core::ffi::c_char {
    c"verify_asan_link_order=0".as_ptr()
}
