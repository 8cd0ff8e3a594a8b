//! Interposes `cuGetProcAddress`. CUDA selects the version and the stream variant, and the hook is
//! matched by the returned address, so it always has the signature that the caller expects.

use alloc::ffi::CString;
use core::ffi::c_char;

use super::{
    Call, DriverResult, ForwardFn, Hook, Ptr, call_with_output, get_base_name, is_hook_needed,
    list_hooks, warn_if_newer,
};

const LEGACY_STREAM: u64 = 1;
const PER_THREAD_STREAM: u64 = 2;

hooks! { CUDA:
    cuGetProcAddress @ 11030 =>
    (call, name: Ptr<u8>, function: Ptr<usize>, version: i32, flags: u64) {
        substitute_hook(call, name, function)
    }
    cuGetProcAddress_v2 @ 12000 =>
    (call, name: Ptr<u8>, function: Ptr<usize>, version: i32, flags: u64, status: usize) {
        substitute_hook(call, name, function)
    }
}

fn substitute_hook(
    call: &Call<impl ForwardFn>,
    name: Ptr<u8>,
    function: Ptr<usize>,
) -> DriverResult {
    call.forward()?;
    let Some((name, found_address @ 1..)) = name.read_str().zip(function.read()) else {
        return Ok(());
    };
    // A base name can resolve to a longer name, as `cuGraphInstantiate` does.
    let mut candidates =
        list_hooks().filter(|hook| hook.real.name().starts_with(get_base_name(name)));
    let exported = candidates.clone().find(|hook| {
        hook.real
            .resolve()
            .is_ok_and(|real| real.addr().get() == found_address)
    });
    match exported
        .or_else(|| candidates.find(|hook| query_proc_address(hook) == Some(found_address)))
    {
        Some(hook) if is_hook_needed(hook) => function.update(|_| hook.replacement.addr()),
        Some(_) => {}
        None => warn_if_newer(name),
    }
    Ok(())
}

/// `cuGetProcAddress` is not guaranteed to return the address of the exported symbol.
fn query_proc_address(hook: &Hook) -> Option<usize> {
    imports!(CUDA: fn cuGetProcAddress(name: *const c_char, function: &mut usize, version: i32, flags: u64););
    let name = CString::new(get_base_name(hook.real.name())).ok()?;
    let flags = if hook.real.name().ends_with("_ptsz") {
        PER_THREAD_STREAM
    } else {
        LEGACY_STREAM
    };
    call_with_output(|function| {
        cuGetProcAddress(name.as_ptr(), function, hook.since_version, flags)
    })
    .ok()
}
