//! `libkerf.so` enforces a container's GPU memory and compute limits, by interposing CUDA and NVML.
//!
//! The library is preloaded into every program in the container, so it does nothing until a CUDA or
//! NVML function is looked up or called. It never holds a lock across a call that can block, nor
//! any lock that another process waits for.
#![cfg_attr(panic = "abort", no_std)]
#![allow(unsafe_code, non_snake_case)]

extern crate alloc;

#[macro_use]
mod os;
#[macro_use]
mod interpose;

mod background_thread;
mod budget;
mod compute;
mod cuda;
mod memory;
mod nvml;
mod process;
mod usage_file;
