//! Hooks: the exported replacements for NVIDIA's functions.

use core::ffi::c_void;

use super::{DriverResult, Import};
use crate::{cuda::Stream, process::ProcessState};

pub struct Hook {
    pub real: Import,
    pub replacement: *mut c_void,
    /// The CUDA version that introduced this signature, as in `cudaTypedefs.h`.
    pub since_version: i32,
}

// SAFETY: the pointer is to code.
unsafe impl Sync for Hook {}

/// One call of a hook.
pub struct Call<F> {
    pub process: &'static ProcessState,
    /// Whether the hook is a `_ptsz` variant, whose null stream is the per-thread default stream.
    pub is_per_thread: bool,
    pub forward: F,
}

/// Calls NVIDIA's function with the original arguments.
pub trait ForwardFn: Fn() -> DriverResult {}
impl<F: Fn() -> DriverResult> ForwardFn for F {}

impl<F: ForwardFn> Call<F> {
    #[inline]
    pub fn forward(&self) -> DriverResult {
        (self.forward)()
    }

    /// Returns a handle for `stream` that means the same in the legacy and the `_ptsz` variants.
    #[inline]
    pub fn resolve_stream(&self, stream: Stream) -> Stream {
        if self.is_per_thread && stream == Stream::NULL {
            Stream::PER_THREAD
        } else {
            stream
        }
    }
}

/// A pointer argument from the program. Only a C caller can construct one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ptr<T>(*mut T);

impl<T: Copy> Ptr<T> {
    #[inline]
    pub fn read(self) -> Option<T> {
        // SAFETY: the API has the caller pass a valid pointer, or null.
        (!self.0.is_null()).then(|| unsafe { self.0.read() })
    }

    #[inline]
    pub fn update(self, update: impl FnOnce(T) -> T) {
        if let Some(value) = self.read() {
            // SAFETY: used only for output parameters, which NVIDIA's function has just written.
            unsafe { self.0.write(update(value)) }
        }
    }

    pub fn element(self, index: usize) -> Self {
        Self(if self.0.is_null() {
            self.0
        } else {
            self.0.wrapping_add(index)
        })
    }
}

impl Ptr<u8> {
    pub fn read_str<'a>(self) -> Option<&'a str> {
        // SAFETY: the API requires null, or a NUL-terminated string that outlives the call.
        (!self.0.is_null())
            .then(|| unsafe { core::ffi::CStr::from_ptr(self.0.cast()) })?
            .to_str()
            .ok()
    }
}

/// Exports hooks, and lists them in `HOOKS`. Names with the same signature share a body:
/// `name @ version | variant @ version => (call, arguments) { body }`.
macro_rules! hooks {
    ($library:ident: $($($name:ident @ $since:literal)|+ => $signature:tt $body:block)*) => {
        $($(hook!($library, $name, $since, $signature, $body);)+)*
        pub static HOOKS: &[&$crate::interpose::Hook] = &[$($(&$name::HOOK),+),*];
    };
}

macro_rules! hook {
    ($library:ident, $name:ident, $since:literal, ($call:ident $(, $argument:ident: $type:ty)*), $body:block) => {
        mod $name {
            use $crate::interpose::{Hook, Import, $library};
            pub static HOOK: Hook = Hook {
                real: Import::new(&$library, concat!(stringify!($name), "\0")),
                replacement: super::$name as *mut _,
                since_version: $since,
            };
        }

        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            let run = move || {
                let real = $name::HOOK.real.resolve()?;
                let $call = &$crate::interpose::Call {
                    process: $crate::process::ProcessState::get().map_err(|error| error.log_and_get_code(&$crate::interpose::$library))?,
                    is_per_thread: const { matches!(stringify!($name).as_bytes(), [.., b'p', b't', b's', b'z']) },
                    forward: move || call_import!(real, $($argument: $type),*),
                };
                $body
            };
            run().err().unwrap_or(0)
        }
    };
}
