//! A simulated CUDA driver API. Error codes and preconditions follow `cuda.h`.
//!
//! Memory is counted but cannot be accessed, and a kernel runs for the number of nanoseconds in its
//! first parameter. The CUDA runtime rejects this library.
#![allow(unsafe_code, non_snake_case)]

#[macro_use]
mod export;

mod capture;
mod contexts;
mod devices;
mod graphs;
mod kernels;
mod memory;
mod pools;
mod process;
mod streams;
mod vmm;
