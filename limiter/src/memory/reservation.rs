//! Reserves memory before a call is forwarded.

use core::time::Duration;

use super::{allocation_table::AllocationTable, caches::Cache};
use crate::{interpose::DriverResult, os, process::LimitedGpu};

/// Concurrent requests can all back off, and another call may reserve more than it finally uses.
const MAX_ATTEMPTS: u32 = 4;
const MAX_BACKOFF_US: u64 = 100;

/// Released when dropped.
pub struct Reservation<'a> {
    gpu: &'a LimitedGpu,
    pub bytes: u64,
}

impl Reservation<'_> {
    /// Atomically replaces the reservation with the real allocation, which `update` records.
    #[inline]
    pub fn commit<T>(self, update: impl FnOnce(&mut AllocationTable) -> T) -> T {
        let Self { gpu, bytes } = *core::mem::ManuallyDrop::new(self);
        gpu.update_allocations(|table| {
            table.reserved_bytes -= bytes;
            update(table)
        })
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.gpu
            .update_allocations(|table| table.reserved_bytes -= self.bytes);
    }
}

impl LimitedGpu {
    #[inline]
    pub(super) fn try_reserve(&self, bytes: u64) -> Option<Reservation<'_>> {
        self.reconcile_overhead_if_stale();
        self.memory.table.with(|table| {
            self.budget.try_reserve_memory(bytes).then(|| {
                table.reserved_bytes += bytes;
                table.published_bytes += bytes;
                table.changed_bytes = table.changed_bytes.wrapping_add(bytes);
                Reservation { gpu: self, bytes }
            })
        })
    }

    #[inline]
    pub(super) fn reserve(&self, bytes: u64) -> DriverResult<Reservation<'_>> {
        self.try_reserve(bytes)
            .map_or_else(|| self.reserve_after_reclaim(|| bytes), Ok)
    }

    /// Reclaims memory and retries. `get_required_bytes` is called again each time, because
    /// reclaiming can change its result.
    #[cold]
    pub(super) fn reserve_after_reclaim(
        &self,
        get_required_bytes: impl Fn() -> u64,
    ) -> DriverResult<Reservation<'_>> {
        self.reclaim_memory(None);
        let retry = |attempt| {
            if attempt > 0 {
                os::sleep(Duration::from_micros(os::get_random_below(
                    os::monotonic_now_ns(),
                    MAX_BACKOFF_US,
                )));
            }
            self.try_reserve(get_required_bytes())
        };
        (0..MAX_ATTEMPTS)
            .find_map(retry)
            .ok_or_else(|| self.budget.record_refusal())
    }

    fn reclaim_memory(&self, excluded: Option<Cache>) {
        self.budget.reap_dead_processes();
        self.trim_caches(excluded);
        self.reconcile_overhead();
    }

    /// Whether the claim exceeds its limit even after reclaiming from every cache but `excluded`.
    pub(super) fn is_over_limit(&self, excluded: Option<Cache>) -> bool {
        let is_over = || self.budget.get_used_bytes() > self.budget.memory_bytes;
        is_over() && {
            self.reclaim_memory(excluded);
            is_over()
        }
    }
}
