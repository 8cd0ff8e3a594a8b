//! The allocator and the panic handler, which std would otherwise provide.

use core::{
    alloc::{GlobalAlloc, Layout},
    panic::PanicInfo,
    ptr::null_mut,
};

struct Malloc;

// SAFETY: `posix_memalign` returns memory of the layout, or leaves the pointer null.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut memory = null_mut();
        // SAFETY: the alignment is a power of two, and no less than a pointer's.
        unsafe {
            libc::posix_memalign(
                &mut memory,
                layout.align().max(size_of::<usize>()),
                layout.size(),
            )
        };
        memory.cast()
    }

    unsafe fn dealloc(&self, memory: *mut u8, _: Layout) {
        // SAFETY: `memory` was returned by `alloc`.
        unsafe { libc::free(memory.cast()) }
    }
}

#[global_allocator]
static ALLOCATOR: Malloc = Malloc;

#[panic_handler]
fn abort(panic: &PanicInfo) -> ! {
    super::write_stderr(&alloc::format!("kerf: {panic}\n"));
    // SAFETY: `abort` has no preconditions.
    unsafe { libc::abort() }
}

// The precompiled `core` and `alloc` reference these symbols, but never call them with panic=abort.
core::arch::global_asm!(
    ".globl rust_eh_personality, _Unwind_Resume",
    ".hidden rust_eh_personality, _Unwind_Resume",
    "rust_eh_personality:",
    "_Unwind_Resume:",
);
