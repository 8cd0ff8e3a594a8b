//! A simulated NVML, with the symbols of driver 470. Error codes and preconditions follow `nvml.h`.
#![allow(unsafe_code, non_snake_case)]

pub mod device;
mod events;
mod health;
pub mod mig;
mod mig_lookup;
pub mod processes;
pub mod session;
mod system;

/// Exports NVML functions. Each body gets a [`session::CallContext`] with the current machine
/// state, after the initialization check and the injected latency, and returns a
/// [`session::NvmlResult`].
#[macro_export]
macro_rules! exports {
    ($(fn $name:ident($call:pat_param $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            let body = |$call: $crate::session::CallContext| -> $crate::session::NvmlResult { $body };
            $crate::session::CallContext::begin(stringify!($name)).and_then(body).err().unwrap_or(0)
        }
    )*};
}
