//! Virtual memory management.

use std::collections::{BTreeMap, HashMap};

use crate::{
    devices::to_resident,
    export::*,
    memory::{MAX_BYTES, PAGE_BYTES},
    process::ProcessState,
};

#[derive(Default)]
pub struct Vmm {
    allocations: HashMap<Handle, PhysicalAllocation>,
    /// Keyed by address.
    mappings: BTreeMap<u64, Handle>,
    reserved_bytes: u64,
}

struct PhysicalAllocation {
    device: Option<usize>,
    bytes: u64,
    handle_count: u32,
}

/// The leading fields of both `CUmemAllocationProp` and `CUmemPoolProps`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MemoryProperties {
    kinds: [u32; 2],
    location: [u32; 2],
}

const PINNED: u32 = 1;
const ON_DEVICE: u32 = 1;
const ON_HOST: u32 = 2;
const ON_NUMA_NODE: u32 = 3;

impl MemoryProperties {
    pub fn from_device(device: Option<usize>) -> Self {
        Self {
            kinds: [PINNED, 0],
            location: device.map_or([ON_HOST, 0], |device| [ON_DEVICE, device as u32]),
        }
    }
}

impl ProcessState {
    /// Returns the device in `properties`, or `None` for the host.
    pub fn resolve_location(
        &mut self,
        properties: Option<&MemoryProperties>,
    ) -> CudaResult<Option<usize>> {
        match properties
            .filter(|properties| properties.kinds[0] == PINNED)
            .ok_or(INVALID_VALUE)?
            .location
        {
            [ON_DEVICE, device] => self
                .get_device(device as i32)
                .map(|_| Some(device as usize)),
            [ON_HOST | ON_NUMA_NODE, _] => Ok(None),
            _ => Err(INVALID_VALUE),
        }
    }

    fn free_unreferenced(&mut self) -> CudaResult {
        let Vmm {
            allocations,
            mappings,
            ..
        } = &mut self.vmm;
        let is_mapped = |handle: &Handle| mappings.values().any(|mapped| mapped == handle);
        for (_, allocation) in allocations
            .extract_if(|handle, allocation| allocation.handle_count == 0 && !is_mapped(handle))
        {
            allocation.device.inspect(|device| {
                self.devices[*device].release_memory(to_resident(allocation.bytes))
            });
        }
        Ok(())
    }
}

impl Vmm {
    fn get_retained_allocation(&mut self, handle: Handle) -> CudaResult<&mut PhysicalAllocation> {
        self.allocations
            .get_mut(&handle)
            .filter(|allocation| allocation.handle_count > 0)
            .ok_or(INVALID_VALUE)
    }
}

exports! {
    cuMemGetAllocationGranularity @ 10020 =>
    (_, granularity: Output<u64>, _properties: usize, _option: u32) {
        write_output(granularity, PAGE_BYTES)
    }
    cuMemAddressReserve @ 10020 =>
    (process, address: Output<u64>, bytes: u64, _alignment: u64, _address_hint: u64, _flags: u64) {
        write_output(address, MAX_BYTES + process.vmm.reserved_bytes)
            .map(|()| process.vmm.reserved_bytes += bytes.min(MAX_BYTES))
    }
    cuMemAddressFree @ 10020 => (_, address: u64, _bytes: u64) {
        if address < MAX_BYTES {
            Err(INVALID_VALUE)
        } else {
            Ok(())
        }
    }

    cuMemCreate @ 10020 => (
        process, output: Output<Handle>, bytes: u64, properties: Option<&MemoryProperties>,
        _flags: u64
    ) {
        let output = output
            .filter(|_| bytes > 0 && bytes.is_multiple_of(PAGE_BYTES))
            .ok_or(INVALID_VALUE)?;
        let device = process.resolve_location(properties)?;
        device
            .map(|device| process.devices[device].allocate_memory(to_resident(bytes)))
            .transpose()?;
        *output = process.allocate_handle();
        process.vmm.allocations.insert(
            *output,
            PhysicalAllocation {
                device,
                bytes,
                handle_count: 1,
            },
        );
        Ok(())
    }
    cuMemRelease @ 10020 => (process, handle: Handle) {
        process.vmm.get_retained_allocation(handle)?.handle_count -= 1;
        process.free_unreferenced()
    }
    cuMemMap @ 10020 =>
    (process, address: u64, bytes: u64, _offset: u64, handle: Handle, _flags: u64) {
        if process.vmm.get_retained_allocation(handle)?.bytes != bytes
            || process.vmm.mappings.contains_key(&address)
        {
            return Err(INVALID_VALUE);
        }
        process.vmm.mappings.insert(address, handle);
        Ok(())
    }
    cuMemUnmap @ 10020 => (process, address: u64, bytes: u64) {
        process.vmm.mappings.get(&address).ok_or(INVALID_VALUE)?;
        process
            .vmm
            .mappings
            .retain(|start, _| !(address..address.saturating_add(bytes)).contains(start));
        process.free_unreferenced()
    }
    cuMemRetainAllocationHandle @ 11000 => (process, output: Output<Handle>, address: u64) {
        let (start, handle) = process
            .vmm
            .mappings
            .range(..=address)
            .next_back()
            .ok_or(INVALID_VALUE)?;
        let allocation = process
            .vmm
            .allocations
            .get_mut(handle)
            .filter(|allocation| address - start < allocation.bytes);
        let allocation = allocation.ok_or(INVALID_VALUE)?;
        write_output(output, *handle).map(|()| allocation.handle_count += 1)
    }
}
