//! Enforces a claim's memory limit.
//!
//! Memory is reserved before a call is forwarded to CUDA, and released after CUDA has freed it.
//! Sizes that a call's arguments do not give, such as a context's, are measured through NVML.

mod allocation_table;
mod arrays;
mod caches;
mod contexts;
mod graphs;
mod linear;
mod memory_info;
mod modules;
mod nvml_pid;
mod overhead;
mod pools;
mod reservation;
mod vmm;

use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use self::allocation_table::AllocationTable;
pub use self::{caches::resolve_imports, vmm::VmmTable};
use crate::{interpose::Hook, os::Mutex};

pub static HOOKS: &[&[&Hook]] = &[
    linear::HOOKS,
    arrays::HOOKS,
    contexts::HOOKS,
    graphs::HOOKS,
    modules::HOOKS,
    pools::HOOKS,
    memory_info::cuda::HOOKS,
    memory_info::nvml::HOOKS,
    vmm::HOOKS,
];

/// This process's memory on one GPU.
#[derive(Default)]
pub struct MemoryState {
    table: Mutex<AllocationTable>,
    /// Incremented when the overhead may be stale. While `reconciled_generation` is lower,
    /// allocations and queries measure it again.
    generation: AtomicU64,
    reconciled_generation: AtomicU64,
    /// Whether the background thread measures the overhead at its next poll.
    is_reconcile_requested: AtomicBool,
    /// A context that is in the table, or zero. It saves most calls from locking the table.
    cached_context: AtomicUsize,
    last_reap_ns: AtomicU64,
}

/// The size of the GPU's pages.
const PAGE_BYTES: u64 = 2 << 20;

/// Saturates, so that an oversized request is still refused.
fn round_up(bytes: u64, unit: u64) -> u64 {
    bytes.checked_next_multiple_of(unit).unwrap_or(u64::MAX)
}

/// Large allocations take whole pages, and small ones share them.
#[inline]
fn round_allocation_size(bytes: u64) -> u64 {
    if bytes > PAGE_BYTES / 2 {
        round_up(bytes, PAGE_BYTES)
    } else {
        round_up(bytes, 512)
    }
}
