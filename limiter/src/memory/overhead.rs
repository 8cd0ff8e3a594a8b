//! Charges overhead: the memory that NVML attributes to the process beyond its tracked allocations.
//! This covers contexts, code, kernel stacks and CUDA's rounding.

use core::sync::atomic::Ordering::Relaxed;

use crate::{interpose::DriverResult, nvml, process::LimitedGpu};

/// The state of the allocation table just before an NVML query.
struct TableSnapshot {
    measurement_index: u64,
    tracked_bytes: u64,
    in_flight_bytes: u64,
    changed_bytes: u64,
}

impl LimitedGpu {
    #[inline]
    pub(super) fn reconcile_overhead_if_stale(&self) {
        if self.memory.reconciled_generation.load(Relaxed) < self.memory.generation.load(Relaxed) {
            self.reconcile_overhead();
        }
    }

    /// Schedules a measurement, after a call that may change the overhead but is too frequent to
    /// measure each time.
    pub(super) fn invalidate_overhead(&self) {
        self.memory.generation.fetch_add(1, Relaxed);
        self.memory.is_reconcile_requested.store(true, Relaxed);
    }

    /// Refreshes the cache sizes, and the overhead if it is due. The background thread calls this.
    pub fn poll_memory_usage(&self, is_reconcile_due: bool) {
        if is_reconcile_due || self.memory.is_reconcile_requested.load(Relaxed) {
            self.reconcile_overhead();
        } else {
            self.update_allocations(|table| table.refresh_caches());
            self.memory.generation.fetch_add(1, Relaxed);
        }
    }

    #[cold]
    pub(super) fn reconcile_overhead(&self) {
        let generation = self.memory.generation.load(Relaxed);
        self.memory.is_reconcile_requested.store(false, Relaxed);
        self.measure_overhead();
        self.memory
            .reconciled_generation
            .fetch_max(generation, Relaxed);
    }

    fn measure_overhead(&self) {
        let before = self.update_allocations(|table| {
            table.refresh_caches();
            table.measurement_count += 1;
            TableSnapshot {
                measurement_index: table.measurement_count,
                tracked_bytes: table.tracked_bytes(),
                in_flight_bytes: table.reserved_bytes + table.freeing_bytes,
                changed_bytes: table.changed_bytes,
            }
        });
        let Some(measured_bytes) = self.query_nvml_bytes() else {
            return;
        };
        self.update_allocations(|table| {
            table.refresh_caches();
            // NVML's value may or may not include other threads' concurrent calls, so it gives only
            // bounds.
            let uncertain_bytes =
                before.in_flight_bytes + table.changed_bytes.wrapping_sub(before.changed_bytes);
            let min_bytes = measured_bytes.saturating_sub(before.tracked_bytes + uncertain_bytes);
            let max_bytes = (measured_bytes + uncertain_bytes).saturating_sub(before.tracked_bytes);
            if before.measurement_index > table.last_applied_measurement {
                table.overhead_bytes = table.overhead_bytes.clamp(min_bytes, max_bytes);
                table.last_applied_measurement = before.measurement_index;
            }
        });
    }

    fn query_nvml_bytes(&self) -> Option<u64> {
        let pid = Some(self.nvml_pid.load(Relaxed)).filter(|pid| *pid != 0)?;
        let processes = nvml::NvmlDevice::find(&self.uuid_text)
            .and_then(nvml::NvmlDevice::list_process_memory)
            .ok()?;
        let listed_bytes = processes
            .iter()
            .find(|process| process.pid == pid)
            .map(|process| process.bytes);
        listed_bytes.or_else(|| {
            self.memory
                .table
                .with(|table| table.contexts.is_empty())
                .then_some(0)
        })
    }

    pub(super) fn get_overhead_bytes(&self) -> u64 {
        self.memory.table.with(|table| table.overhead_bytes)
    }

    /// Measures the overhead after a call of unknown size. Calls `roll_back` and fails if the
    /// overhead exceeds `expected_overhead_bytes` and the claim exceeds its limit.
    pub(super) fn verify_or_roll_back(
        &self,
        expected_overhead_bytes: u64,
        roll_back: impl FnOnce() -> DriverResult,
    ) -> DriverResult {
        self.reconcile_overhead();
        if self.get_overhead_bytes() <= expected_overhead_bytes || !self.is_over_limit(None) {
            return Ok(());
        }
        let _ = roll_back();
        self.reconcile_overhead();
        Err(self.budget.record_refusal())
    }
}
