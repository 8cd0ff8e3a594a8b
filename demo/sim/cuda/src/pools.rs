//! Stream-ordered allocation. A pool keeps freed memory until a synchronization, and until then
//! only the stream that freed it can reuse it.

use std::collections::HashMap;

use crate::{
    export::*,
    graphs::Node,
    memory::{AllocationKind, MAX_BYTES},
    process::ProcessState,
    streams::Stream,
    vmm::MemoryProperties,
};

pub const CHUNK_BYTES: u64 = 32 << 20;

#[derive(Default)]
pub struct Pools {
    by_handle: HashMap<Handle, Pool>,
    /// Keyed by device.
    default_pools: HashMap<usize, Handle>,
    current_pools: HashMap<usize, Handle>,
    /// The pool and the size of each allocation, keyed by address.
    allocations: HashMap<Handle, (Handle, u64)>,
}

#[derive(Default)]
struct Pool {
    /// `None` for host memory.
    device: Option<usize>,
    reserved_bytes: u64,
    used_bytes: u64,
    pending_free_bytes: HashMap<Stream, u64>,
    release_threshold: u64,
    is_destroyed: bool,
}

impl ProcessState {
    fn create_pool(&mut self, device: Option<usize>) -> Handle {
        let handle = self.allocate_handle();
        self.pools.by_handle.insert(
            handle,
            Pool {
                device,
                ..Pool::default()
            },
        );
        handle
    }

    fn get_default_pool(&mut self, device: i32) -> CudaResult<Handle> {
        self.get_device(device)?;
        let device = device as usize;
        let handle = self
            .pools
            .default_pools
            .get(&device)
            .copied()
            .unwrap_or_else(|| self.create_pool(Some(device)));
        self.pools.default_pools.insert(device, handle);
        Ok(handle)
    }

    fn get_current_pool(&mut self, device: i32) -> CudaResult<Handle> {
        self.pools
            .current_pools
            .get(&(device as usize))
            .copied()
            .map_or_else(|| self.get_default_pool(device), Ok)
    }

    fn get_pool(&mut self, handle: Handle) -> CudaResult<&mut Pool> {
        self.pools
            .by_handle
            .get_mut(&handle)
            .filter(|pool| !pool.is_destroyed)
            .ok_or(INVALID_VALUE)
    }

    fn resize_pool(&mut self, handle: Handle, get_size: impl Fn(&Pool) -> u64) -> CudaResult {
        let pool = self.pools.by_handle.get_mut(&handle).ok_or(INVALID_VALUE)?;
        let requested = get_size(pool).next_multiple_of(CHUNK_BYTES);
        pool.device.map_or(Ok(()), |device| {
            self.devices[device].resize_allocation(&mut pool.reserved_bytes, requested)
        })
    }

    fn trim_pool(&mut self, pool: Handle, bytes_to_keep: u64) -> CudaResult {
        self.resize_pool(pool, |pool| {
            (pool.used_bytes + pool.pending_free_bytes.values().sum::<u64>())
                .max(bytes_to_keep)
                .min(pool.reserved_bytes)
        })
    }

    pub fn synchronize_pools(&mut self) -> CudaResult {
        let pools = self
            .pools
            .by_handle
            .iter_mut()
            .filter(|(_, pool)| pool.reserved_bytes > 0);
        let pools = pools.map(|(handle, pool)| {
            pool.pending_free_bytes.clear();
            (*handle, pool.release_threshold)
        });
        pools
            .collect::<Vec<_>>()
            .into_iter()
            .try_for_each(|(pool, threshold)| self.trim_pool(pool, threshold))
    }

    fn allocate_from_pool(
        &mut self,
        output: Output<Handle>,
        bytes: u64,
        handle: Handle,
        stream: Stream,
    ) -> CudaResult {
        let output = output.filter(|_| bytes > 0).ok_or(INVALID_VALUE)?;
        let device = self.get_pool(handle)?.device;
        let bytes = bytes.min(MAX_BYTES).next_multiple_of(512);
        let address = self.allocate_handle();
        *output = address;
        if self.try_capture(
            stream,
            Node::Allocation {
                device,
                bytes,
                address,
            },
        )? {
            return Ok(());
        }
        let get_other_streams_bytes = |pool: &Pool| {
            pool.pending_free_bytes
                .iter()
                .filter(|(owner, _)| **owner != stream)
                .map(|(_, bytes)| bytes)
                .sum::<u64>()
        };
        self.resize_pool(handle, |pool| {
            pool.reserved_bytes
                .max(pool.used_bytes + get_other_streams_bytes(pool) + bytes)
        })?;
        let pool = self.get_pool(handle)?;
        pool.used_bytes += bytes;
        pool.pending_free_bytes
            .entry(stream)
            .and_modify(|pending_free_bytes| {
                *pending_free_bytes = pending_free_bytes.saturating_sub(bytes)
            });
        self.pools.allocations.insert(address, (handle, bytes));
        Ok(())
    }

    /// Both `cuMemFree` and `cuMemFreeAsync` accept linear, pool and graph allocations.
    pub fn free_address(&mut self, address: Handle, stream: Option<Stream>) -> CudaResult {
        let Some((handle, bytes)) = self.pools.allocations.remove(&address) else {
            return self
                .graphs
                .free_address(address)
                .or_else(|_| self.release_allocation(address, AllocationKind::Linear));
        };
        let pool = self.pools.by_handle.get_mut(&handle).ok_or(UNKNOWN)?;
        pool.used_bytes -= bytes;
        if pool.is_destroyed {
            return self.trim_pool(handle, 0);
        }
        stream.inspect(|stream| *pool.pending_free_bytes.entry(*stream).or_default() += bytes);
        Ok(())
    }
}

exports! {
    cuMemAllocAsync @ 11020 | cuMemAllocAsync_ptsz @ 11020 =>
    (process, address: Output<Handle>, bytes: u64, stream: Handle) {
        let stream = process.resolve_stream(stream)?;
        let pool = process.get_current_pool(stream.device as i32)?;
        process.allocate_from_pool(address, bytes, pool, stream)
    }
    cuMemAllocFromPoolAsync @ 11020 | cuMemAllocFromPoolAsync_ptsz @ 11020 =>
    (process, address: Output<Handle>, bytes: u64, pool: Handle, stream: Handle) {
        process.allocate_from_pool(address, bytes, pool, process.resolve_stream(stream)?)
    }
    cuMemFreeAsync @ 11020 | cuMemFreeAsync_ptsz @ 11020 =>
    (process, address: Handle, stream: Handle) {
        let stream = process.resolve_stream(stream)?;
        if process.try_capture(stream, Node::Free(address))? {
            Ok(())
        } else {
            process.free_address(address, Some(stream))
        }
    }

    cuDeviceGetDefaultMemPool @ 11020 => (process, pool: Output<Handle>, device: i32) {
        write_output(pool, process.get_default_pool(device)?)
    }
    cuDeviceGetMemPool @ 11020 => (process, pool: Output<Handle>, device: i32) {
        write_output(pool, process.get_current_pool(device)?)
    }
    cuDeviceSetMemPool @ 11020 => (process, device: i32, pool: Handle) {
        let device = process
            .get_pool(pool)?
            .device
            .filter(|owner| *owner == device as usize)
            .ok_or(INVALID_VALUE)?;
        process.pools.current_pools.insert(device, pool);
        Ok(())
    }

    cuMemPoolCreate @ 11020 =>
    (process, pool: Output<Handle>, properties: Option<&MemoryProperties>) {
        let device = process.resolve_location(properties)?;
        write_output(pool, process.create_pool(device))
    }
    cuMemPoolDestroy @ 11020 => (process, handle: Handle) {
        let is_default = process
            .pools
            .default_pools
            .values()
            .any(|default| *default == handle);
        let pool = process
            .get_pool(handle)
            .ok()
            .filter(|_| !is_default)
            .ok_or(INVALID_VALUE)?;
        *pool = Pool {
            is_destroyed: true,
            pending_free_bytes: HashMap::new(),
            release_threshold: 0,
            ..*pool
        };
        process
            .pools
            .current_pools
            .retain(|_, current_pool| *current_pool != handle);
        process.trim_pool(handle, 0)
    }
    cuMemPoolTrimTo @ 11020 => (process, pool: Handle, bytes_to_keep: u64) {
        process.check_not_capturing()?;
        process.get_pool(pool)?;
        process.trim_pool(pool, bytes_to_keep)
    }
    cuMemPoolSetAttribute @ 11020 => (process, pool: Handle, attribute: u32, value: Option<&u64>) {
        const RELEASE_THRESHOLD: u32 = 4;
        process.get_pool(pool)?.release_threshold = *value
            .filter(|_| attribute == RELEASE_THRESHOLD)
            .ok_or(INVALID_VALUE)?;
        Ok(())
    }
    cuMemPoolGetAttribute @ 11020 => (process, pool: Handle, attribute: u32, value: Output<u64>) {
        let pool = process.get_pool(pool)?;
        write_output(value, match attribute {
            4 => pool.release_threshold,
            5 => pool.reserved_bytes,
            7 => pool.used_bytes,
            _ => return Err(INVALID_VALUE),
        })
    }
}
