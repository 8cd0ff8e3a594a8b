//! The usage file, which every process of a claim maps. It has one usage block per GPU.
//!
//! Each process writes one counter, and every change is one atomic write, so a process may be
//! killed or stopped at any point. A process owns its counter by locking a byte of the file. The
//! kernel releases that lock when the process dies, in any container.

use alloc::{format, string::String};
use core::{
    slice,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::*},
};

use kerf_limiter_format::{COUNTERS_OFFSET, USAGE_BLOCK_BYTES};

use crate::os::{File, LockMode};

const FORMAT_VERSION: u64 = 1;
const SLOT_COUNT: usize = 4000;

#[repr(C, align(1024))]
pub struct UsageBlock {
    format: AtomicU64,
    /// The CLOCK_MONOTONIC time before which the claim may not launch.
    pub next_start_ns: AtomicU64,
    /// One more than the highest slot index that has ever been used.
    used_slot_count: AtomicUsize,
    bytes_by_slot: [AtomicU64; SLOT_COUNT],
    pub throttled_ns: AtomicU64,
    pub refusal_count: AtomicU64,
}

const _: () = assert!(
    size_of::<UsageBlock>() == USAGE_BLOCK_BYTES
        && core::mem::offset_of!(UsageBlock, throttled_ns) == COUNTERS_OFFSET
);

/// Maps the usage file at `path`, which must have at least `block_count` usage blocks.
pub fn map_usage_blocks(path: &str, block_count: usize) -> Result<&'static [UsageBlock], String> {
    let file =
        File::open(path, libc::O_RDWR).map_err(|error| format!("cannot open {path}: {error}"))?;
    if file.get_size() < block_count * USAGE_BLOCK_BYTES {
        return Err(format!(
            "{path} is truncated: expected {block_count} blocks of {USAGE_BLOCK_BYTES} bytes"
        ));
    }
    let start = file
        .map(block_count * USAGE_BLOCK_BYTES)
        .map_err(|error| format!("cannot map {path}: {error}"))?;
    // SAFETY: the mapping has that length and is never unmapped, and any bytes are valid atomics.
    let usage_blocks: &[UsageBlock] = unsafe { slice::from_raw_parts(start.cast(), block_count) };
    let has_known_format = |usage_block: &UsageBlock| {
        matches!(
            usage_block
                .format
                .compare_exchange(0, FORMAT_VERSION, SeqCst, SeqCst),
            Ok(_) | Err(FORMAT_VERSION)
        )
    };
    if usage_blocks.iter().all(has_known_format) {
        Ok(usage_blocks)
    } else {
        Err(format!(
            "{path} is damaged, or its format version is not {FORMAT_VERSION}"
        ))
    }
}

/// This process's counter in a usage block. Changes require the lock of the allocation table.
pub struct UsageHandle {
    pub usage_block: &'static UsageBlock,
    pub memory_bytes: u64,
    path: String,
    /// The offset of the file byte that is locked to own slot 0 of the block.
    first_lock_offset: usize,
    /// `SLOT_COUNT`, which is out of range, until a slot is acquired.
    slot: AtomicUsize,
}

impl UsageHandle {
    pub fn new(
        path: &str,
        usage_blocks: &'static [UsageBlock],
        block_index: usize,
        memory_bytes: u64,
    ) -> Self {
        Self {
            usage_block: &usage_blocks[block_index],
            memory_bytes,
            path: path.into(),
            first_lock_offset: block_index * SLOT_COUNT,
            slot: AtomicUsize::new(SLOT_COUNT),
        }
    }

    #[inline]
    fn get_counters(&self) -> &[AtomicU64] {
        &self.usage_block.bytes_by_slot[..self
            .usage_block
            .used_slot_count
            .load(SeqCst)
            .min(SLOT_COUNT)]
    }

    /// Returns the sum over all the claim's processes.
    #[inline]
    pub fn get_used_bytes(&self) -> u64 {
        self.get_counters()
            .iter()
            .fold(0, |sum, counter| sum.saturating_add(counter.load(SeqCst)))
    }

    /// Returns false if no slot is available. Of two processes that add concurrently, at least one
    /// then sees the other in [`Self::get_used_bytes`].
    #[inline]
    pub fn add_bytes(&self, bytes: u64) -> bool {
        let own_counter = self
            .usage_block
            .bytes_by_slot
            .get(self.slot.load(Relaxed))
            .or_else(|| self.acquire_slot());
        own_counter
            .map(|own_counter| own_counter.fetch_add(bytes, SeqCst))
            .is_some()
    }

    /// Subtracts `bytes`, up to this process's counter, and returns the remainder.
    #[inline]
    pub fn subtract_bytes(&self, bytes: u64) -> u64 {
        let Some(own_counter) = self.usage_block.bytes_by_slot.get(self.slot.load(Relaxed)) else {
            return bytes;
        };
        let held_bytes = own_counter.load(Relaxed);
        own_counter.store(held_bytes.saturating_sub(bytes), Release);
        bytes.saturating_sub(held_bytes)
    }

    #[cold]
    fn acquire_slot(&self) -> Option<&AtomicU64> {
        let try_acquire = || {
            let file = File::open(&self.path, libc::O_RDWR).map_err(|error| format!("{error}"))?;
            let slot = (0..SLOT_COUNT)
                .find(|slot| file.try_lock(self.first_lock_offset + slot, LockMode::Exclusive));
            let slot = slot.ok_or_else(|| {
                format!("a claim can have at most {SLOT_COUNT} processes on a GPU")
            })?;
            file.retain_locks_until_exit()
                .map(|()| slot)
                .map_err(|error| format!("{error}"))
        };
        let slot = try_acquire()
            .inspect_err(|error| log_warning!("cannot join {}: {error}", self.path))
            .ok()?;
        self.usage_block.bytes_by_slot[slot].store(0, SeqCst);
        self.usage_block.used_slot_count.fetch_max(slot + 1, SeqCst);
        self.slot.store(slot, Relaxed);
        Some(&self.usage_block.bytes_by_slot[slot])
    }

    /// Clears the counters of dead processes. The lock is shared, so a process that is stopped here
    /// blocks only a new owner of that slot, and not other callers of this function.
    pub fn reap_dead_processes(&self) {
        let own_slot = self.slot.load(Relaxed);
        let counters = self.get_counters().iter().enumerate();
        let mut other_counters = counters
            .filter(|(slot, bytes)| *slot != own_slot && bytes.load(Relaxed) > 0)
            .peekable();
        let Some(Ok(file)) = other_counters
            .peek()
            .map(|_| File::open(&self.path, libc::O_RDONLY))
        else {
            return;
        };
        for (_, bytes) in other_counters
            .filter(|(slot, _)| file.try_lock(self.first_lock_offset + slot, LockMode::Shared))
        {
            bytes.store(0, SeqCst);
        }
    }
}
