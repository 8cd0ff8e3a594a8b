//! Stream-ordered allocations, and their memory pools.

use super::{
    allocation_table::TableMatch,
    caches::{Cache, CacheReservation},
};
use crate::{
    cuda::{Device, MemoryLocation, MemoryProperties, Pool, Stream, with_relaxed_capture},
    interpose::{Call, DriverResult, ForwardFn, Ptr, call_with_output},
    process::{LimitedGpu, ProcessState},
};

const ALLOCATION_TYPE_MANAGED: u32 = 2;

hooks! { CUDA:
    // A captured allocation belongs to its graph, and is charged when the graph runs.
    cuMemAllocAsync @ 11020 | cuMemAllocAsync_ptsz @ 11020 =>
    (call, address: Ptr<u64>, bytes: u64, stream: Stream) {
        let stream = call.resolve_stream(stream);
        if !stream.executes_work() {
            return call.forward();
        }
        let device = stream.get_owner()?.device;
        let Some(gpu) = call.process.find_gpu(device)? else {
            return call.forward();
        };
        allocate_from_pool(
            call,
            gpu,
            call_with_output(|pool| cuDeviceGetMemPool(pool, device))?,
            address,
            bytes,
        )
    }
    cuMemAllocFromPoolAsync @ 11020 | cuMemAllocFromPoolAsync_ptsz @ 11020 =>
    (call, address: Ptr<u64>, bytes: u64, pool: Pool, stream: Stream) {
        match find_pool_gpu(call.process, pool)? {
            Some(gpu) if call.resolve_stream(stream).executes_work() => {
                allocate_from_pool(call, gpu, pool, address, bytes)
            }
            _ => call.forward(),
        }
    }

    cuMemPoolCreate @ 11020 => (call, pool: Ptr<Pool>, properties: Ptr<MemoryProperties>) {
        let MemoryProperties {
            allocation_type,
            location,
            ..
        } = properties.read().unwrap_or_default();
        track_pool(call, pool, location, allocation_type)
    }
    cuMemGetDefaultMemPool @ 13000 | cuMemGetMemPool @ 13000 =>
    (call, pool: Ptr<Pool>, location: Ptr<MemoryLocation>, allocation_type: u32) {
        track_pool(call, pool, location.read().unwrap_or_default(), allocation_type)
    }
    cuMemPoolDestroy @ 11020 => (call, pool: Pool) { destroy_pool(call, Cache::Pool(pool)) }
    cuMemPoolTrimTo @ 11020 => (call, pool: Pool, bytes_to_keep: u64) { forward_trim(call) }
    cuDeviceGraphMemTrim @ 11040 => (call, device: Device) { forward_trim(call) }
}

imports! { CUDA:
    fn cuDeviceGetDefaultMemPool(pool: &mut Pool, device: Device);
    fn cuDeviceGetMemPool(pool: &mut Pool, device: Device);
    fn cuMemFree_v2(address: u64);
}

fn allocate_from_pool(
    call: &Call<impl ForwardFn>,
    gpu: &LimitedGpu,
    pool: Pool,
    address: Ptr<u64>,
    bytes: u64,
) -> DriverResult {
    gpu.update_allocations(|table| table.track_cache(Cache::Pool(pool), false));
    let cache_reservation = CacheReservation::reserve(gpu, Cache::Pool(pool), bytes, bytes)?;
    let result = call.forward();
    if cache_reservation.commit() || result.is_err() {
        return result;
    }
    let _ = with_relaxed_capture(|| cuMemFree_v2(address.read().unwrap_or_default()));
    gpu.trim_caches(None);
    Err(gpu.budget.record_refusal())
}

/// `None` for a pool of the host, of a GPU without limits, or of another process.
fn find_pool_gpu(process: &ProcessState, pool: Pool) -> DriverResult<Option<&LimitedGpu>> {
    if let Some(TableMatch { gpu, .. }) =
        process.find_in_tables(|table| table.tracks_cache(Cache::Pool(pool)).then_some(()))
    {
        return Ok(Some(gpu));
    }
    let device = Device::list_all().find(|device| {
        call_with_output(|default| cuDeviceGetDefaultMemPool(default, *device)) == Ok(pool)
    });
    device.map_or(Ok(None), |device| process.find_gpu(device))
}

/// Managed memory migrates, so a managed pool without a device `location` is charged to the current
/// GPU.
fn track_pool(
    call: &Call<impl ForwardFn>,
    pool: Ptr<Pool>,
    location: MemoryLocation,
    allocation_type: u32,
) -> DriverResult {
    call.forward()?;
    let is_managed = allocation_type == ALLOCATION_TYPE_MANAGED;
    let device = location
        .device()
        .or_else(|| is_managed.then(|| Device::current().unwrap_or_default()));
    if let Some((device, pool)) = device.zip(pool.read()) {
        call.process.find_gpu(device)?.inspect(|gpu| {
            gpu.update_allocations(|table| table.track_cache(Cache::Pool(pool), is_managed))
        });
    }
    Ok(())
}

/// Live allocations outlive `pool`, and are charged as overhead from then on.
fn destroy_pool(call: &Call<impl ForwardFn>, pool: Cache) -> DriverResult {
    let found = call.process.find_in_tables(|table| {
        table.refresh_caches();
        let index = table.caches.iter().position(|(cache, _)| *cache == pool)?;
        let (_, size) = table.caches.swap_remove(index);
        table.begin_freeing(size.bytes);
        Some((size, size.bytes.saturating_sub(pool.get_reusable_bytes())))
    });
    let result = call.forward();
    let Some(TableMatch {
        gpu,
        value: (size, used_bytes),
    }) = found
    else {
        return result;
    };
    gpu.update_allocations(|table| {
        table.freeing_bytes -= size.bytes;
        if result.is_err() {
            return table.caches.push((pool, size));
        }
        table.untrack(size);
        table.add_estimated_overhead(used_bytes);
        table.has_orphaned_allocations |= used_bytes > 0;
    });
    gpu.reconcile_overhead();
    result
}

/// Refreshes the cache sizes at once, so that the claim's other processes can use the freed memory.
fn forward_trim(call: &Call<impl ForwardFn>) -> DriverResult {
    call.forward().map(|()| {
        call.process
            .gpus
            .iter()
            .for_each(|gpu| gpu.update_allocations(|table| table.refresh_caches()))
    })
}
