//! The measured duration of each kernel, and the number of its launches to skip before the next
//! measurement.

use alloc::boxed::Box;
use core::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use crate::os::{self, HASH_MULTIPLIER};

const ENTRY_COUNT: usize = 8192;
/// A kernel is timed about once per `TIMING_INTERVAL_NS` of its GPU time, and at least about once
/// per `MAX_MEAN_SKIP_COUNT` launches.
const TIMING_INTERVAL_NS: u64 = os::to_nanos(Duration::from_micros(500));
const MAX_MEAN_SKIP_COUNT: u64 = 32;
/// With a smaller cost, integer division could stop the moving average from growing.
const MIN_COST_NS: u64 = 100;

/// A lock-free, direct-mapped cache. Threads that race for an entry at worst miscount a launch.
pub struct KernelCosts {
    entries: Box<[Entry]>,
    has_warned: AtomicBool,
}

#[derive(Default)]
struct Entry {
    key: AtomicU64,
    /// Zero until the kernel has been timed.
    cost_ns: AtomicU64,
    timing_count: AtomicU64,
    total_skips: AtomicU64,
    remaining_skips: AtomicU64,
}

impl Default for KernelCosts {
    fn default() -> Self {
        Self {
            entries: (0..ENTRY_COUNT).map(|_| Entry::default()).collect(),
            has_warned: false.into(),
        }
    }
}

impl KernelCosts {
    #[inline]
    pub fn get_kernel(
        &'static self,
        queue_handle: usize,
        function_or_graph: usize,
        [x, y, z]: [u32; 3],
    ) -> Kernel {
        let grid = u64::from(x) ^ u64::from(y) << 32 ^ u64::from(z) << 48;
        let hash_word =
            |key: u64, word: u64| (key.rotate_left(26) ^ word).wrapping_mul(HASH_MULTIPLIER);
        let key = [queue_handle as u64, function_or_graph as u64, grid]
            .into_iter()
            .fold(0, hash_word);
        Kernel {
            entry: &self.entries[(key >> (u64::BITS - ENTRY_COUNT.ilog2())) as usize],
            key,
        }
    }

    #[cold]
    pub fn warn_timing_failed(&self, code: u32) {
        if !self.has_warned.swap(true, Relaxed) {
            log_warning!(
                "cannot time a kernel (CUDA error {code}), so the cap on cores may not hold"
            );
        }
    }
}

/// A function with one grid on one stream, or a graph.
#[derive(Clone, Copy)]
pub struct Kernel {
    entry: &'static Entry,
    pub key: u64,
}

/// The GPU time to debit for a timed launch.
pub struct LaunchEstimate {
    /// The timed launch, plus the kernel's untimed launches since the previous timed one.
    pub launch_count: u64,
    pub cost_ns: Option<u64>,
    /// The cost of the untimed launches of the kernel that was evicted from the cache entry.
    pub evicted_cost_ns: u64,
}

impl Kernel {
    #[inline]
    pub fn try_skip_timing(self) -> bool {
        let remaining_count = self.entry.remaining_skips.load(Relaxed);
        let should_skip = remaining_count > 0 && self.entry.key.load(Relaxed) == self.key;
        if should_skip {
            self.entry
                .remaining_skips
                .store(remaining_count - 1, Relaxed);
        }
        should_skip
    }

    /// Also draws the number of launches to skip next. It is random, because a fixed number could
    /// alias with a periodic workload.
    pub fn estimate_launch(self, now_ns: u64) -> LaunchEstimate {
        let is_known = self.entry.key.load(Relaxed) == self.key;
        let cost_ns = self.entry.cost_ns.load(Relaxed);
        let mean_skip_count = TIMING_INTERVAL_NS
            .checked_div(cost_ns)
            .filter(|_| is_known)
            .unwrap_or(0);
        // The skip count grows slowly, because a kernel's first launches may be unlike its later
        // ones.
        let timing_count = if is_known {
            self.entry.timing_count.load(Relaxed) + 1
        } else {
            0
        };
        self.entry.timing_count.store(timing_count, Relaxed);
        let skip_count = self.reset_skips(os::get_random_below(
            now_ns,
            2 * mean_skip_count
                .min(timing_count / 4)
                .min(MAX_MEAN_SKIP_COUNT)
                + 1,
        ));
        if is_known {
            LaunchEstimate {
                launch_count: skip_count + 1,
                cost_ns: Some(cost_ns).filter(|cost_ns| *cost_ns > 0),
                evicted_cost_ns: 0,
            }
        } else {
            self.entry.cost_ns.store(0, Relaxed);
            LaunchEstimate {
                launch_count: 1,
                cost_ns: None,
                evicted_cost_ns: skip_count * cost_ns,
            }
        }
    }

    /// Skips timing on a GPU without a compute limit. The mark expires, because handles are reused.
    pub fn mark_unlimited(self) {
        self.entry.cost_ns.store(0, Relaxed);
        self.reset_skips(MAX_MEAN_SKIP_COUNT);
    }

    /// Sets the next `skip_count`, and returns the number of launches skipped since the last reset.
    fn reset_skips(self, skip_count: u64) -> u64 {
        let Entry {
            key,
            total_skips,
            remaining_skips,
            ..
        } = self.entry;
        let total_count = total_skips.load(Relaxed);
        let remaining_count = remaining_skips.load(Relaxed);
        total_skips.store(skip_count, Relaxed);
        remaining_skips.store(skip_count, Relaxed);
        key.store(self.key, Relaxed);
        total_count.saturating_sub(remaining_count)
    }

    /// Updates the cost with `elapsed_ns`, and returns `elapsed_ns` clamped to twice the average.
    /// Preemption only adds time, so the cost falls fast and rises slowly.
    pub fn record_duration(self, elapsed_ns: u64) -> u64 {
        let Entry { key, cost_ns, .. } = self.entry;
        if key.load(Relaxed) != self.key {
            return elapsed_ns;
        }
        let average_ns = cost_ns.load(Relaxed);
        let typical_ns = if average_ns == 0 {
            elapsed_ns
        } else {
            elapsed_ns.min(2 * average_ns)
        };
        cost_ns.store(
            update_moving_average(average_ns, typical_ns)
                .min(2 * typical_ns)
                .max(MIN_COST_NS),
            Relaxed,
        );
        typical_ns
    }
}

/// Returns an exponential moving average of at least 1. An `average_ns` of zero means no samples.
pub fn update_moving_average(average_ns: u64, sample_ns: u64) -> u64 {
    if average_ns == 0 {
        sample_ns.max(1)
    } else {
        ((3 * average_ns + sample_ns) / 4).max(1)
    }
}
