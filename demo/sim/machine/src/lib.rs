//! The simulated GPUs of one machine.
//!
//! A state directory replaces the hardware and the kernel module. Every process on the machine can
//! access it, also from a container, and it holds all the shared state of the simulated NVML and
//! CUDA.

mod access;
pub mod capabilities;
mod machine;
pub mod mig;
mod model;
mod open_handle;
pub mod shared_state;
pub mod version_patch;

use std::path::PathBuf;

pub use access::{AttachError, CONTROL_MINOR, MAJOR};
pub use machine::{Condition, ErrorState, Fabric, Gpu, Machine, Module, Xid};
pub use model::{MODELS, Model};
pub use open_handle::OpenHandle;

pub fn get_state_directory() -> PathBuf {
    std::env::var_os("GPU_SIM_DIR").map_or("/var/lib/gpu-sim".into(), PathBuf::from)
}
