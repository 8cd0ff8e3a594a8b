//! NVIDIA's real functions, resolved lazily.

use core::{
    ffi::{CStr, c_void},
    ptr::{NonNull, null_mut},
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use super::dlsym::get_real_dlsym;

/// The error is a `CUresult` or an `nvmlReturn_t`.
pub type DriverResult<T = ()> = Result<T, u32>;

pub fn code_to_result(code: u32) -> DriverResult {
    if code == 0 { Ok(()) } else { Err(code) }
}

pub struct Library {
    soname: &'static CStr,
    /// The library's error code for a missing function.
    not_found_code: u32,
    /// The library's error code for an operating system failure.
    pub os_error_code: u32,
    handle: AtomicPtr<c_void>,
}

pub static CUDA: Library = Library::new(c"libcuda.so.1", 500, 304);
pub static NVML: Library = Library::new(c"libnvidia-ml.so.1", 13, 17);

impl Library {
    const fn new(soname: &'static CStr, not_found_code: u32, os_error_code: u32) -> Self {
        Self {
            soname,
            not_found_code,
            os_error_code,
            handle: AtomicPtr::new(null_mut()),
        }
    }
}

pub struct Import {
    pub library: &'static Library,
    /// Includes the terminating NUL.
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Import {
    pub const fn new(library: &'static Library, name: &'static str) -> Self {
        Self {
            library,
            name,
            address: AtomicPtr::new(null_mut()),
        }
    }

    pub fn name(&self) -> &'static str {
        &self.name[..self.name.len() - 1]
    }

    /// Loads the library if the program has not: a hook may have replaced a stub that would have
    /// loaded it.
    #[inline]
    pub fn resolve(&self) -> DriverResult<NonNull<c_void>> {
        NonNull::new(self.address.load(Relaxed))
            .or_else(|| self.look_up_symbol(0))
            .ok_or(self.library.not_found_code)
    }

    pub fn resolve_if_loaded(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Relaxed)).or_else(|| self.look_up_symbol(libc::RTLD_NOLOAD))
    }

    #[cold]
    fn look_up_symbol(&self, flags: i32) -> Option<NonNull<c_void>> {
        let Library { soname, handle, .. } = self.library;
        // SAFETY: both names are NUL-terminated, and the handle is never closed.
        let address = unsafe {
            if handle.load(Relaxed).is_null() {
                handle.store(
                    NonNull::new(libc::dlopen(soname.as_ptr(), libc::RTLD_LAZY | flags))?.as_ptr(),
                    Relaxed,
                );
            }
            get_real_dlsym()(handle.load(Relaxed), self.name.as_ptr().cast())
        };
        self.address.store(address, Relaxed);
        NonNull::new(address)
    }
}

/// Calls the address of an [`Import`] with the given arguments and types.
macro_rules! call_import {
    ($address:expr, $($argument:ident: $type:ty),*) => {
        // SAFETY: the signature is the one in NVIDIA's header. Pointers are references, or the
        // program's own, and the driver checks handles as it does the program's.
        $crate::interpose::code_to_result(unsafe {
            core::mem::transmute::<core::ptr::NonNull<core::ffi::c_void>, unsafe extern "C" fn($($type),*) -> u32>(
                $address,
            )($($argument),*)
        })
    };
}

/// Declares NVIDIA functions that the limiter itself calls. The optional second identifier names a
/// generated function that resolves them all.
macro_rules! imports {
    ($library:ident, $resolve:ident: $($visibility:vis fn $name:ident $arguments:tt;)*) => {
        imports!($library: $($visibility fn $name $arguments;)*);

        pub fn $resolve() {
            $(let _ = $name::IMPORT.resolve();)*
        }
    };
    ($library:ident: $($visibility:vis fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        mod $name {
            use $crate::interpose::{Import, $library};
            pub static IMPORT: Import = Import::new(&$library, concat!(stringify!($name), "\0"));
        }

        #[inline]
        $visibility fn $name($($argument: $type),*) -> $crate::interpose::DriverResult {
            let address = $name::IMPORT.resolve()?;
            call_import!(address, $($argument: $type),*)
        }
    )*};
}

/// Calls `call` with an output parameter, and returns the value written to it.
#[inline]
pub fn call_with_output<T: Default>(call: impl FnOnce(&mut T) -> DriverResult) -> DriverResult<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}
