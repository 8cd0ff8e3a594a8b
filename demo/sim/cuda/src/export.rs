//! Exporting functions, and looking them up with `cuGetProcAddress`.

use std::ffi::{CStr, c_char};

use crate::{capture, contexts, devices, graphs, kernels, memory, pools, streams, vmm};

pub const INVALID_VALUE: u32 = 1;
pub const OUT_OF_MEMORY: u32 = 2;
pub const NOT_INITIALIZED: u32 = 3;
pub const NO_DEVICE: u32 = 100;
pub const INVALID_DEVICE: u32 = 101;
pub const INVALID_CONTEXT: u32 = 201;
pub const INVALID_HANDLE: u32 = 400;
pub const ILLEGAL_STATE: u32 = 401;
pub const NOT_FOUND: u32 = 500;
pub const NOT_READY: u32 = 600;
pub const CONTEXT_IS_DESTROYED: u32 = 709;
pub const SYSTEM_DRIVER_MISMATCH: u32 = 803;
pub const CAPTURE_UNSUPPORTED: u32 = 900;
pub const CAPTURE_INVALIDATED: u32 = 901;
pub const CAPTURED_EVENT: u32 = 907;
pub const UNKNOWN: u32 = 999;

pub type CudaResult<T = ()> = Result<T, u32>;
pub type Output<'a, T> = Option<&'a mut T>;
/// Also used as a device address. Handles are unique in a process, across all kinds of object.
pub type Handle = u64;

pub fn write_output<T>(output: Output<T>, value: T) -> CudaResult {
    output.map(|output| *output = value).ok_or(INVALID_VALUE)
}

pub struct Export {
    pub name: &'static str,
    /// The CUDA version that introduced the function.
    pub since_version: i32,
    pub address: *const (),
}

impl Export {
    pub const fn new(name: &'static str, since_version: i32, address: *const ()) -> Self {
        Self {
            name,
            since_version,
            address,
        }
    }
}

/// Exports functions, each declared as
/// `name @ version | variant @ version => (process, arguments) { body }`.
macro_rules! exports {
    ($($($name:ident @ $since:literal)|+ => $signature:tt $body:block)*) => {
        $($(export!($name, $signature, $body);)+)*
        pub const EXPORTS: &[$crate::export::Export] =
            &[$($($crate::export::Export::new(stringify!($name), $since, $name as *const ())),+),*];
    };
}

macro_rules! export {
    ($name:ident, ($process:pat_param $(, $argument:ident: $type:ty)*), $body:block) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            $crate::process::run_call(stringify!($name), |$process: &mut $crate::process::ProcessState| $body)
        }
    };
}

const BOOTSTRAP_EXPORTS: &[Export] = &[
    Export::new("cuInit", 2000, crate::process::cuInit as _),
    Export::new(
        "cuDriverGetVersion",
        2020,
        crate::process::cuDriverGetVersion as _,
    ),
    Export::new("cuGetProcAddress", 11030, cuGetProcAddress as _),
    Export::new("cuGetProcAddress_v2", 12000, cuGetProcAddress_v2 as _),
];
const ALL_EXPORTS: &[&[Export]] = &[
    BOOTSTRAP_EXPORTS,
    capture::EXPORTS,
    contexts::EXPORTS,
    devices::EXPORTS,
    graphs::EXPORTS,
    kernels::EXPORTS,
    memory::EXPORTS,
    pools::EXPORTS,
    streams::EXPORTS,
    vmm::EXPORTS,
];

/// Returns the newest function that `version` allows, in its `_ptsz` variant if `flags` requests an
/// existing one.
fn find_export(base_name: *const c_char, version: i32, flags: u64) -> Option<usize> {
    const PER_THREAD: u64 = 2;
    // SAFETY: the CUDA API requires the caller to pass a NUL-terminated string.
    let base_name = (!base_name.is_null())
        .then(|| unsafe { CStr::from_ptr(base_name) })?
        .to_str()
        .ok()?;
    let candidates = ALL_EXPORTS.iter().copied().flatten().filter(
        |Export {
             name,
             since_version,
             ..
         }| {
            name.split('_').next() == Some(base_name)
                && *since_version <= version
                && (flags == PER_THREAD || !name.ends_with("_ptsz"))
        },
    );
    candidates
        .max_by_key(|export| (export.name.ends_with("_ptsz"), export.since_version))
        .map(|export| export.address.addr())
}

#[unsafe(no_mangle)]
extern "C" fn cuGetProcAddress(
    base_name: *const c_char,
    function: Output<usize>,
    version: i32,
    flags: u64,
) -> u32 {
    find_export(base_name, version, flags)
        .ok_or(NOT_FOUND)
        .and_then(|found| write_output(function, found))
        .err()
        .unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetProcAddress_v2(
    base_name: *const c_char,
    function: Output<usize>,
    version: i32,
    flags: u64,
    status: Output<u32>,
) -> u32 {
    let found = find_export(base_name, version, flags);
    let _ = write_output(status, found.is_none().into());
    write_output(function, found.unwrap_or(0))
        .err()
        .unwrap_or(0)
}
