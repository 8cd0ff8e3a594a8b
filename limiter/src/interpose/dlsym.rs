//! Interposes `dlsym`.

use core::{
    arch::{global_asm, naked_asm},
    ffi::{CStr, c_char, c_void},
    mem::transmute,
    ptr::null_mut,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use super::{is_hook_needed, list_hooks, warn_if_newer};

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// Tail-calls the result of [`select_dlsym`]. glibc resolves `RTLD_NEXT` and `RTLD_DEFAULT` from
/// the return address, which must remain the program's.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "endbr64",
        "push rdi",
        "push rsi",
        "push rax", // aligns the stack
        "call {select_dlsym}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        select_dlsym = sym select_dlsym,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "hint #34", // bti c
        "stp x29, x30, [sp, #-32]!",
        "stp x0, x1, [sp, #16]",
        "bl {select_dlsym}",
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]",
        "ldp x29, x30, [sp], #32",
        "br x16",
        select_dlsym = sym select_dlsym,
    );
}

/// Allocators and sanitizers call `dlsym` during their initialization, so for their symbols this
/// must not allocate or call intercepted functions.
unsafe extern "C" fn select_dlsym(handle: *mut c_void, name: *const c_char) -> Dlsym {
    let starts_with = |prefix: &[u8]| {
        // SAFETY: `name` is NUL-terminated, and each byte is read only if no earlier one is NUL.
        (0..prefix.len()).all(|index| unsafe { *name.add(index) } == prefix[index] as c_char)
    };
    let may_be_hooked = handle != libc::RTLD_NEXT && (starts_with(b"cu") || starts_with(b"nvml"));
    // SAFETY: as above.
    if may_be_hooked && has_hooked_base_name(unsafe { CStr::from_ptr(name) }) {
        hooked_dlsym
    } else {
        get_real_dlsym()
    }
}

fn has_hooked_base_name(name: &CStr) -> bool {
    name.to_str().is_ok_and(|name| {
        list_hooks()
            .any(|hook| super::get_base_name(hook.real.name()) == super::get_base_name(name))
    })
}

/// The program's own lookup is made last, so that `dlerror` describes that lookup.
unsafe extern "C" fn hooked_dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: `name` is the program's argument to `dlsym`, and so NUL-terminated.
    let name_text = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    // SAFETY: as above, and the handle is the program's or `RTLD_NEXT`.
    let look_up = |handle| unsafe { get_real_dlsym()(handle, name) };
    let Some(hook) = list_hooks().find(|hook| hook.real.name() == name_text) else {
        let found = look_up(handle);
        if !found.is_null() {
            warn_if_newer(&name_text);
        }
        return found;
    };
    let real_address = hook.real.resolve_if_loaded();
    match (look_up(handle), real_address) {
        (found, Some(real_address)) if found == real_address.as_ptr() && is_hook_needed(hook) => {
            hook.replacement
        }
        // A program that probes for CUDA must not find the hook when NVIDIA's library is not
        // loaded.
        (found, None) if found == hook.replacement => match look_up(libc::RTLD_NEXT) {
            // SAFETY: the name is NUL-terminated. This lookup fails and sets `dlerror`, which older
            // glibc does not do for `RTLD_NEXT`.
            next if next.is_null() => unsafe {
                get_real_dlsym()(handle, c"NVIDIA's driver is not loaded".as_ptr())
            },
            next => next,
        },
        (found, _) => found,
    }
}

// musl has no `dlvsym`, and would refuse to start a program with a strong reference to it.
global_asm!(
    ".weak dlvsym",
    ".pushsection .data.rel.ro",
    ".balign 8",
    ".globl kerf_dlvsym",
    ".hidden kerf_dlvsym",
    "kerf_dlvsym: .quad dlvsym",
    ".popsection",
);

unsafe extern "C" {
    safe static kerf_dlvsym:
        Option<unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> *mut c_void>;
}

/// The first symbol version of `dlsym` on this architecture, which every glibc keeps.
const BASE_SYMBOL_VERSION: &CStr = if cfg!(target_arch = "x86_64") {
    c"GLIBC_2.2.5"
} else {
    c"GLIBC_2.17"
};

pub fn get_real_dlsym() -> Dlsym {
    static REAL_DLSYM: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    unsafe extern "C" fn null_dlsym(_: *mut c_void, _: *const c_char) -> *mut c_void {
        null_mut()
    }
    // SAFETY: the names are NUL-terminated, and the address is null or that of glibc's `dlsym`.
    unsafe {
        if let Some(dlvsym) = kerf_dlvsym.filter(|_| REAL_DLSYM.load(Relaxed).is_null()) {
            REAL_DLSYM.store(
                dlvsym(
                    libc::RTLD_NEXT,
                    c"dlsym".as_ptr(),
                    BASE_SYMBOL_VERSION.as_ptr(),
                ),
                Relaxed,
            );
        }
        transmute::<*mut c_void, Option<Dlsym>>(REAL_DLSYM.load(Relaxed)).unwrap_or(null_dlsym)
    }
}
