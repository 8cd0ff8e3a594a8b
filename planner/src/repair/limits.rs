//! Cluster-wide limits on repairs.

use std::num::NonZeroUsize;

#[derive(Clone, Copy)]
pub struct RepairLimits {
    /// The maximum number of GPUs that are drained, reset or verified concurrently.
    pub concurrent_repairs: NonZeroUsize,
    /// The circuit breaker opens when this many GPUs fail within `FAILURE_WINDOW`.
    pub breaker_gpus: NonZeroUsize,
    /// The same threshold as a percentage of the cluster's GPUs. The larger threshold applies.
    pub breaker_percent: usize,
}

impl Default for RepairLimits {
    fn default() -> Self {
        let [concurrent_repairs, breaker_gpus] =
            [3, 4].map(|count| NonZeroUsize::new(count).expect("the count is nonzero"));
        Self {
            concurrent_repairs,
            breaker_gpus,
            breaker_percent: 10,
        }
    }
}
