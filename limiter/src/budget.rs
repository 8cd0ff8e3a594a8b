//! The container's limits on one GPU. The limits of several claims on one GPU are summed, and each
//! claim's own limit is still enforced, because other containers may use only that claim.

use alloc::vec::Vec;
use core::{sync::atomic::Ordering::Relaxed, time::Duration};

use crate::{cuda::OUT_OF_MEMORY, os, usage_file::UsageHandle};

/// The maximum wall time for which an idle claim accumulates credit.
const MAX_CREDIT_NS: u64 = os::to_nanos(Duration::from_millis(200));
const MAX_SLEEP_NS: u64 = os::to_nanos(Duration::from_millis(10));

#[derive(Default)]
pub struct Budget {
    usage_handles: Vec<UsageHandle>,
    pub memory_bytes: u64,
    /// The sum over the claims. A claim without a compute limit counts as 100.
    cores_percent: u64,
}

impl Budget {
    pub fn add_claim(&mut self, usage_handle: UsageHandle, cores_percent: u64) {
        self.memory_bytes = self.memory_bytes.saturating_add(usage_handle.memory_bytes);
        self.cores_percent += if cores_percent == 0 {
            100
        } else {
            cores_percent.min(100)
        };
        self.usage_handles.push(usage_handle);
    }

    #[inline]
    pub fn get_used_bytes(&self) -> u64 {
        self.usage_handles.iter().fold(0, |sum, usage_handle| {
            sum.saturating_add(usage_handle.get_used_bytes())
        })
    }

    /// Reserves all of `bytes` or nothing. Checks the free memory first, so that an oversized
    /// request cannot make a concurrent one fail.
    #[inline]
    pub fn try_reserve_memory(&self, bytes: u64) -> bool {
        if bytes > self.memory_bytes.saturating_sub(self.get_used_bytes()) {
            return false;
        }
        let missing_bytes = self.reserve_available_memory(bytes);
        if missing_bytes > 0 {
            self.release_memory(bytes - missing_bytes);
        }
        missing_bytes == 0
    }

    /// Adds `bytes` even beyond the limit, for memory that CUDA has already allocated.
    pub fn add_memory_unchecked(&self, bytes: u64) {
        if let (missing_bytes @ 1.., Some(last_handle)) = (
            self.reserve_available_memory(bytes),
            self.usage_handles.last(),
        ) {
            last_handle.add_bytes(missing_bytes);
        }
    }

    /// Reserves as much of `bytes` as the claims allow, and returns the remainder.
    #[inline]
    fn reserve_available_memory(&self, mut bytes: u64) -> u64 {
        for usage_handle in &self.usage_handles {
            let claim_bytes = bytes.min(
                usage_handle
                    .memory_bytes
                    .saturating_sub(usage_handle.get_used_bytes()),
            );
            if claim_bytes > 0 && usage_handle.add_bytes(claim_bytes) {
                bytes -= claim_bytes;
                if usage_handle.get_used_bytes() > usage_handle.memory_bytes {
                    usage_handle.subtract_bytes(claim_bytes);
                    bytes += claim_bytes;
                }
            }
        }
        bytes
    }

    #[inline]
    pub fn release_memory(&self, bytes: u64) {
        self.usage_handles
            .iter()
            .rfold(bytes, |remaining_bytes, usage_handle| {
                usage_handle.subtract_bytes(remaining_bytes)
            });
    }

    pub fn reap_dead_processes(&self) {
        self.usage_handles
            .iter()
            .for_each(UsageHandle::reap_dead_processes);
    }

    /// Increments each claim's refusal counter, and returns `CUDA_ERROR_OUT_OF_MEMORY`.
    #[cold]
    pub fn record_refusal(&self) -> u32 {
        self.usage_handles.iter().for_each(|usage_handle| {
            _ = usage_handle.usage_block.refusal_count.fetch_add(1, Relaxed)
        });
        OUT_OF_MEMORY
    }

    pub fn has_compute_limit(&self) -> bool {
        self.cores_percent < 100
    }

    /// Debits `gpu_time_ns` from each claim, or credits it if negative. Returns the CLOCK_MONOTONIC
    /// time at which the launch may start. One ns of GPU time costs `100 / cores_percent` ns of
    /// wall time.
    pub fn debit_gpu_time(&self, gpu_time_ns: i64, now_ns: u64) -> u64 {
        let wall_time_ns = self.to_wall_time_ns(gpu_time_ns);
        // A claim that has never launched has no credit.
        let get_min_start_ns = |next_start_ns| {
            if next_start_ns == 0 {
                now_ns
            } else {
                now_ns.saturating_sub(MAX_CREDIT_NS)
            }
        };
        let debit_claim = |usage_handle: &UsageHandle| {
            let advance = |next_start_ns: u64| {
                next_start_ns
                    .max(get_min_start_ns(next_start_ns))
                    .saturating_add_signed(wall_time_ns)
            };
            usage_handle
                .usage_block
                .next_start_ns
                .update(Relaxed, Relaxed, advance)
        };
        self.usage_handles
            .iter()
            .map(debit_claim)
            .max()
            .unwrap_or_default()
    }

    fn to_wall_time_ns(&self, gpu_time_ns: i64) -> i64 {
        gpu_time_ns.saturating_mul(100) / self.cores_percent as i64
    }

    fn get_next_start_ns(&self) -> u64 {
        self.usage_handles
            .iter()
            .map(|usage_handle| usage_handle.usage_block.next_start_ns.load(Relaxed))
            .max()
            .unwrap_or_default()
    }

    /// Returns the GPU time that can be credited before the claim reaches `MAX_CREDIT_NS`.
    pub fn get_max_credit_ns(&self, now_ns: u64) -> u64 {
        self.get_next_start_ns()
            .saturating_add(MAX_CREDIT_NS)
            .saturating_sub(now_ns)
            / 100
            * self.cores_percent
    }

    /// Sleeps until `start_ns`, the result of debiting `debited_ns`, and returns the current time.
    /// A concurrent credit shortens the sleep.
    pub fn wait_for_start_time(&self, start_ns: u64, debited_ns: i64) -> u64 {
        loop {
            let now_ns = os::monotonic_now_ns();
            let start_ns = start_ns.min(
                self.get_next_start_ns()
                    .saturating_add_signed(-self.to_wall_time_ns(debited_ns)),
            );
            if now_ns >= start_ns {
                return now_ns;
            }
            let wake_ns = start_ns.min(now_ns + MAX_SLEEP_NS);
            self.usage_handles.iter().for_each(|usage_handle| {
                _ = usage_handle
                    .usage_block
                    .throttled_ns
                    .fetch_add(wake_ns - now_ns, Relaxed)
            });
            os::sleep_until(wake_ns);
        }
    }
}
