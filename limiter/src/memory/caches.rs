//! Memory that CUDA caches for reuse: that of each pool, and of each device's graphs. A cache is
//! charged its whole reserved size, whether or not it is in use.

use super::{
    allocation_table::{AllocationTable, MemorySize},
    reservation::Reservation,
    round_up,
};
use crate::{
    cuda::{Device, Pool, with_relaxed_capture},
    interpose::{DriverResult, call_with_output},
    process::LimitedGpu,
};

/// Caches grow in steps of this size.
const CHUNK_BYTES: u64 = 32 << 20;
const POOL_RESERVED: u32 = 5;
const POOL_USED: u32 = 7;
const GRAPHS_RESERVED: u32 = 2;

imports! { CUDA, resolve_imports:
    fn cuDeviceGetGraphMemAttribute(device: Device, attribute: u32, value: &mut u64);
    fn cuDeviceGraphMemTrim(device: Device);
    fn cuMemPoolGetAttribute(pool: Pool, attribute: u32, value: &mut u64);
    fn cuMemPoolTrimTo(pool: Pool, bytes_to_keep: u64);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cache {
    Pool(Pool),
    Graphs(Device),
}

impl Cache {
    fn get_size(self) -> DriverResult<u64> {
        call_with_output(|bytes| match self {
            Self::Pool(pool) => cuMemPoolGetAttribute(pool, POOL_RESERVED, bytes),
            Self::Graphs(device) => cuDeviceGetGraphMemAttribute(device, GRAPHS_RESERVED, bytes),
        })
    }

    /// Returns the idle bytes. For graphs this is an upper bound: those that never run concurrently
    /// can share memory.
    pub fn get_reusable_bytes(self) -> u64 {
        let used_bytes = match self {
            Self::Pool(pool) => {
                call_with_output(|bytes| cuMemPoolGetAttribute(pool, POOL_USED, bytes))
                    .unwrap_or_default()
            }
            Self::Graphs(_) => 0,
        };
        self.get_size()
            .unwrap_or_default()
            .saturating_sub(used_bytes)
    }

    fn trim(self) -> DriverResult {
        with_relaxed_capture(|| match self {
            Self::Pool(pool) => cuMemPoolTrimTo(pool, 0),
            Self::Graphs(device) => cuDeviceGraphMemTrim(device),
        })
    }
}

impl AllocationTable {
    pub fn tracks_cache(&self, cache: Cache) -> bool {
        self.caches
            .iter()
            .any(|(tracked_cache, _)| *tracked_cache == cache)
    }

    pub fn track_cache(&mut self, cache: Cache, is_managed: bool) {
        if !self.tracks_cache(cache) {
            self.caches.push((
                cache,
                MemorySize {
                    bytes: 0,
                    is_managed,
                },
            ));
        }
    }

    #[inline]
    pub fn refresh_caches(&mut self) {
        (0..self.caches.len()).for_each(|index| self.refresh_cache(index));
    }

    fn refresh_cache(&mut self, index: usize) {
        let (cache, previous_size) = self.caches[index];
        if let Some(bytes) = cache
            .get_size()
            .ok()
            .filter(|bytes| *bytes != previous_size.bytes)
        {
            self.caches[index].1.bytes = bytes;
            let difference = MemorySize {
                bytes: bytes.abs_diff(previous_size.bytes),
                ..previous_size
            };
            if bytes > previous_size.bytes {
                self.track(difference)
            } else {
                self.untrack(difference)
            }
        }
    }
}

impl LimitedGpu {
    /// Trims every cache but `excluded`. Holds the table's lock, so that no pool is destroyed
    /// concurrently.
    pub(super) fn trim_caches(&self, excluded: Option<Cache>) {
        self.update_allocations(|table| {
            for (cache, _) in table
                .caches
                .iter()
                .filter(|(cache, _)| Some(*cache) != excluded)
            {
                let _ = cache.trim();
            }
            table.refresh_caches();
        });
    }
}

/// Memory reserved for the growth of a cache during one call.
pub struct CacheReservation<'a> {
    gpu: &'a LimitedGpu,
    cache: Cache,
    previous_bytes: u64,
    reservation: Reservation<'a>,
    /// Whether the call could allocate more than is reserved.
    pub is_partial: bool,
}

impl<'a> CacheReservation<'a> {
    /// Reserves for a call that needs between `min_bytes` and `max_bytes` from `cache`. Near the
    /// limit, assumes that idle memory is reused: otherwise a workload that fits could not use
    /// memory that it has freed.
    pub fn reserve(
        gpu: &'a LimitedGpu,
        cache: Cache,
        min_bytes: u64,
        max_bytes: u64,
    ) -> DriverResult<Self> {
        let max_bytes = round_up(max_bytes, CHUNK_BYTES);
        let get_required_bytes = || {
            round_up(
                min_bytes.saturating_sub(cache.get_reusable_bytes()),
                CHUNK_BYTES,
            )
        };
        let reservation = gpu
            .try_reserve(max_bytes)
            .or_else(|| gpu.try_reserve(get_required_bytes()));
        let reservation =
            reservation.map_or_else(|| gpu.reserve_after_reclaim(get_required_bytes), Ok)?;
        let is_partial = reservation.bytes < max_bytes;
        let previous_bytes = if is_partial { cache.get_size()? } else { 0 };
        Ok(Self {
            gpu,
            cache,
            previous_bytes,
            reservation,
            is_partial,
        })
    }

    /// Charges the cache's growth, and returns whether the claim is within its limit.
    pub fn commit(self) -> bool {
        let allowed_bytes = self.previous_bytes + self.reservation.bytes;
        self.reservation.commit(|table| {
            let index = table
                .caches
                .iter()
                .position(|(cache, _)| *cache == self.cache);
            index.inspect(|index| table.refresh_cache(*index));
        });
        let exceeds_reservation =
            self.is_partial && self.cache.get_size().is_ok_and(|size| size > allowed_bytes);
        // This cache is not trimmed: an uploaded graph's memory looks idle, but its launch needs
        // it.
        !(exceeds_reservation && self.gpu.is_over_limit(Some(self.cache)))
    }
}
