//! Linear memory: plain, pitched and managed allocations.

use super::{
    allocation_table::{Allocation, AllocationKey, MemorySize, TableMatch},
    contexts::CurrentContext,
    round_allocation_size, round_up,
};
use crate::{
    cuda::Stream,
    interpose::{Call, DriverResult, ForwardFn, Ptr},
    process::LimitedGpu,
};

/// An allocation as CUDA has returned it, before its size is rounded.
pub struct NewAllocation {
    pub key: AllocationKey,
    pub size: MemorySize,
}

struct AddressRange {
    address: u64,
    bytes: u64,
}

hooks! { CUDA:
    cuMemAlloc_v2 @ 3020 => (call, address: Ptr<u64>, bytes: u64) {
        allocate_linear(call, MemorySize::resident(bytes), || {
            Some(AddressRange {
                address: address.read()?,
                bytes,
            })
        })
    }
    cuMemAllocManaged @ 6000 => (call, address: Ptr<u64>, bytes: u64, flags: u32) {
        let read_range = || Some(AddressRange { address: address.read()?, bytes });
        allocate_linear(call, MemorySize { bytes, is_managed: true }, read_range)
    }
    cuMemAllocPitch_v2 @ 3020 =>
    (call, address: Ptr<u64>, pitch: Ptr<u64>, width: u64, row_count: u64, element_bytes: u32) {
        let read_range = || {
            Some(AddressRange {
                address: address.read()?,
                bytes: pitch.read()? * row_count,
            })
        };
        allocate_linear(call, estimate_pitched_size(width, row_count), read_range)
    }
    cuMemFree_v2 @ 3020 => (call, address: u64) {
        free_allocation(call, AllocationKey::Address(address))
    }
    cuMemFreeAsync @ 11020 | cuMemFreeAsync_ptsz @ 11020 => (call, address: u64, stream: Stream) {
        free_allocation(call, AllocationKey::Address(address))
    }

    // The 32-bit versions, which a lookup by the unversioned name returns.
    cuMemAlloc @ 2000 => (call, address: Ptr<u32>, bytes: u32) {
        let read_range = || {
            Some(AddressRange {
                address: address.read()?.into(),
                bytes: bytes.into(),
            })
        };
        allocate_linear(call, MemorySize::resident(bytes.into()), read_range)
    }
    cuMemAllocPitch @ 2000 =>
    (call, address: Ptr<u32>, pitch: Ptr<u32>, width: u32, row_count: u32, element_bytes: u32) {
        let read_range = || {
            let address = address.read()?.into();
            Some(AddressRange {
                address,
                bytes: u64::from(pitch.read()?) * u64::from(row_count),
            })
        };
        allocate_linear(
            call,
            estimate_pitched_size(width.into(), row_count.into()),
            read_range,
        )
    }
    cuMemFree @ 2000 => (call, address: u32) {
        free_allocation(call, AllocationKey::Address(address.into()))
    }
}

fn estimate_pitched_size(width: u64, row_count: u64) -> MemorySize {
    MemorySize::resident(round_up(width, 512).saturating_mul(row_count))
}

/// `read_range` is called after CUDA has written the call's outputs.
#[inline]
fn allocate_linear(
    call: &Call<impl ForwardFn>,
    requested: MemorySize,
    read_range: impl Fn() -> Option<AddressRange>,
) -> DriverResult {
    let read_allocation = || {
        let AddressRange { address, bytes } = read_range()?;
        Some(NewAllocation {
            key: AllocationKey::Address(address),
            size: MemorySize { bytes, ..requested },
        })
    };
    create_allocation(call, requested.bytes, read_allocation).map(drop)
}

/// Forwards a call that allocates in the current context, and returns the GPU that was charged.
#[inline]
pub fn create_allocation(
    call: &Call<impl ForwardFn>,
    expected_bytes: u64,
    read_allocation: impl Fn() -> Option<NewAllocation>,
) -> DriverResult<Option<&'static LimitedGpu>> {
    let Some(CurrentContext {
        gpu,
        handle: context,
    }) = call.process.get_current_context()?
    else {
        return call.forward().map(|()| None);
    };
    let reservation = gpu.reserve(round_allocation_size(expected_bytes))?;
    call.forward()?;
    if let Some(NewAllocation { key, size }) = read_allocation() {
        let size = MemorySize {
            bytes: round_allocation_size(size.bytes),
            ..size
        };
        reservation.commit(|table| table.insert(key, Allocation { size, context }));
    }
    Ok(Some(gpu))
}

#[inline]
pub fn free_allocation(call: &Call<impl ForwardFn>, key: AllocationKey) -> DriverResult {
    // Remove the entry first: once CUDA has freed the address, it may give it to another thread.
    let found = call.process.find_in_tables(|table| {
        let allocation = table.allocations.remove(&key)?;
        table.begin_freeing(allocation.size.bytes);
        Some(allocation)
    });
    let result = call.forward();
    match found {
        Some(TableMatch {
            gpu,
            value: allocation,
        }) => gpu.update_allocations(|table| {
            table.freeing_bytes -= allocation.size.bytes;
            table.untrack(allocation.size);
            if result.is_err() {
                table.insert(key, allocation);
            }
        }),
        None => {
            let gpus_with_orphans = call
                .process
                .gpus
                .iter()
                .filter(|gpu| gpu.update_allocations(|table| table.has_orphaned_allocations));
            gpus_with_orphans.for_each(LimitedGpu::invalidate_overhead);
        }
    }
    result
}
