//! This process's allocations on one GPU.

use alloc::vec::Vec;

use hashbrown::HashMap;

use super::{caches::Cache, graphs::GraphMemoryUsage};
use crate::{
    cuda::Context,
    process::{LimitedGpu, ProcessState},
};

#[derive(Default)]
pub struct AllocationTable {
    /// Reserved for CUDA calls that are in progress.
    pub reserved_bytes: u64,
    /// The total of allocations, caches and VMM handles.
    tracked_bytes: u64,
    /// Tracked separately, because NVML does not attribute managed memory to a process.
    managed_bytes: u64,
    /// What NVML reports beyond `tracked_bytes`. An estimate until the first measurement.
    pub overhead_bytes: u64,
    /// The sum of the four fields above, as written to the usage file.
    pub published_bytes: u64,

    /// The part of `tracked_bytes` that calls in progress may already have freed.
    pub freeing_bytes: u64,
    /// The wrapping sum of all changes, which bounds how much changed during an NVML query.
    pub changed_bytes: u64,
    pub measurement_count: u64,
    pub last_applied_measurement: u64,

    pub allocations: HashMap<AllocationKey, Allocation>,
    pub contexts: Vec<ContextEntry>,
    pub primary_retain_count: u32,
    pub caches: Vec<(Cache, MemorySize)>,
    /// Whether a pool was destroyed with live allocations. Its size can no longer be queried.
    pub has_orphaned_allocations: bool,
    /// Keyed by executable graph handle.
    pub graphs: HashMap<usize, GraphMemoryUsage>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum AllocationKey {
    Address(u64),
    Array(usize),
}

#[derive(Clone, Copy)]
pub struct MemorySize {
    pub bytes: u64,
    pub is_managed: bool,
}

impl MemorySize {
    pub fn resident(bytes: u64) -> Self {
        Self {
            bytes,
            is_managed: false,
        }
    }
}

/// Memory that is released by a free call, or when its context is destroyed.
#[derive(Clone, Copy)]
pub struct Allocation {
    pub size: MemorySize,
    pub context: Context,
}

#[derive(Clone, Copy)]
pub struct ContextEntry {
    pub handle: Context,
    /// A green context counts as the primary context that it belongs to.
    pub is_primary: bool,
    pub estimated_bytes: u64,
}

impl AllocationTable {
    pub fn tracked_bytes(&self) -> u64 {
        self.tracked_bytes
    }

    #[inline]
    fn get_counter_mut(&mut self, size: MemorySize) -> &mut u64 {
        self.changed_bytes = self.changed_bytes.wrapping_add(size.bytes);
        if size.is_managed {
            &mut self.managed_bytes
        } else {
            &mut self.tracked_bytes
        }
    }

    #[inline]
    pub fn track(&mut self, size: MemorySize) {
        *self.get_counter_mut(size) += size.bytes;
    }

    #[inline]
    pub fn untrack(&mut self, size: MemorySize) {
        *self.get_counter_mut(size) -= size.bytes;
    }

    #[inline(always)]
    pub fn insert(&mut self, key: AllocationKey, allocation: Allocation) {
        self.track(allocation.size);
        // CUDA reuses a key only if its allocation was freed through a path that has no hook.
        if let Some(stale_allocation) = self.allocations.insert(key, allocation) {
            self.untrack(stale_allocation.size);
        }
    }

    #[inline]
    pub fn begin_freeing(&mut self, bytes: u64) {
        self.changed_bytes = self.changed_bytes.wrapping_add(bytes);
        self.freeing_bytes += bytes;
    }

    pub fn add_estimated_overhead(&mut self, bytes: u64) {
        self.changed_bytes = self.changed_bytes.wrapping_add(bytes);
        self.overhead_bytes += bytes;
    }

    #[inline]
    pub fn has_context(&self, handle: Context) -> bool {
        self.contexts.iter().any(|context| context.handle == handle)
    }

    pub fn remove_contexts(&mut self, predicate: impl Fn(&ContextEntry) -> bool) {
        for context in self
            .contexts
            .extract_if(.., |context| predicate(context))
            .collect::<Vec<_>>()
        {
            let allocations: Vec<_> = self
                .allocations
                .extract_if(|_, allocation| allocation.context == context.handle)
                .collect();
            allocations
                .into_iter()
                .for_each(|(_, allocation)| self.untrack(allocation.size));
            self.overhead_bytes = if self.contexts.is_empty() {
                0
            } else {
                self.overhead_bytes.saturating_sub(context.estimated_bytes)
            };
        }
    }
}

impl LimitedGpu {
    /// Applies `update` to the allocation table, and writes the new total to the usage file.
    #[inline]
    pub(super) fn update_allocations<T>(
        &self,
        update: impl FnOnce(&mut AllocationTable) -> T,
    ) -> T {
        self.memory.table.with(|table| {
            let result = update(table);
            let total_bytes = table.reserved_bytes
                + table.tracked_bytes
                + table.managed_bytes
                + table.overhead_bytes;
            if total_bytes > table.published_bytes {
                self.budget
                    .add_memory_unchecked(total_bytes - table.published_bytes);
            } else if total_bytes < table.published_bytes {
                self.budget
                    .release_memory(table.published_bytes - total_bytes);
            }
            table.published_bytes = total_bytes;
            result
        })
    }
}

/// The result of a lookup, and the GPU whose allocation table gave it.
pub(super) struct TableMatch<'a, T> {
    pub gpu: &'a LimitedGpu,
    pub value: T,
}

impl ProcessState {
    /// Calls `lookup` on each GPU's allocation table, until it returns `Some`.
    #[inline]
    pub(super) fn find_in_tables<T>(
        &self,
        mut lookup: impl FnMut(&mut AllocationTable) -> Option<T>,
    ) -> Option<TableMatch<'_, T>> {
        self.gpus.iter().find_map(|gpu| {
            Some(TableMatch {
                gpu,
                value: gpu.memory.table.with(&mut lookup)?,
            })
        })
    }
}
