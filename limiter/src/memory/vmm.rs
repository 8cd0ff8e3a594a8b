//! Virtual memory management. A physical allocation lives until its last handle is released and its
//! last mapping is unmapped. It belongs to no context.

use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};

use hashbrown::HashMap;

use super::allocation_table::MemorySize;
use crate::{
    cuda::MemoryProperties,
    interpose::{Call, DriverResult, ForwardFn, Ptr},
    process::LimitedGpu,
};

#[derive(Default)]
pub struct VmmTable {
    /// One element for each `cuMemRelease` that the handle needs.
    handles: HashMap<u64, Vec<Arc<PhysicalAllocation>>>,
    /// The length and the allocation of each mapping, keyed by address.
    mappings: BTreeMap<u64, (u64, Arc<PhysicalAllocation>)>,
}

struct PhysicalAllocation {
    gpu: &'static LimitedGpu,
    bytes: u64,
}

impl Drop for PhysicalAllocation {
    fn drop(&mut self) {
        self.gpu
            .update_allocations(|table| table.untrack(MemorySize::resident(self.bytes)));
        // An exported handle or a sparse array may still keep the memory allocated.
        self.gpu.invalidate_overhead();
    }
}

hooks! { CUDA:
    cuMemCreate @ 10020 =>
    (call, handle: Ptr<u64>, bytes: u64, properties: Ptr<MemoryProperties>, flags: u64) {
        create_physical(call, handle, bytes, properties)
    }
    cuMemRelease @ 10020 => (call, handle: u64) { release_handle(call, handle) }
    cuMemMap @ 10020 => (call, address: u64, length: u64, offset: u64, handle: u64, flags: u64) {
        call.forward().map(|()| {
            call.process
                .vmm_table
                .with(|vmm| vmm.insert_mapping(address, length, handle))
        })
    }
    cuMemUnmap @ 10020 => (call, address: u64, length: u64) { unmap_range(call, address, length) }
    cuMemRetainAllocationHandle @ 11000 => (call, handle: Ptr<u64>, address: u64) {
        call.forward().map(|()| {
            call.process
                .vmm_table
                .with(|vmm| vmm.retain_handle(handle.read().unwrap_or_default(), address))
        })
    }
}

fn create_physical(
    call: &Call<impl ForwardFn>,
    handle: Ptr<u64>,
    bytes: u64,
    properties: Ptr<MemoryProperties>,
) -> DriverResult {
    let Some(device) = properties
        .read()
        .and_then(|requested| requested.location.device())
    else {
        return call.forward();
    };
    let Some(gpu) = call.process.find_gpu(device)? else {
        return call.forward();
    };
    let reservation = gpu.reserve(bytes)?;
    call.forward()?;
    reservation.commit(|table| table.track(MemorySize::resident(bytes)));
    let allocation = Arc::new(PhysicalAllocation { gpu, bytes });
    call.process
        .vmm_table
        .with(|vmm| vmm.insert_handle(handle.read().unwrap_or_default(), allocation));
    Ok(())
}

fn release_handle(call: &Call<impl ForwardFn>, handle: u64) -> DriverResult {
    let allocation = call.process.vmm_table.with(|vmm| vmm.remove_handle(handle));
    let result = forward_free(allocation.iter(), call);
    if let Some(allocation) = allocation.filter(|_| result.is_err()) {
        call.process
            .vmm_table
            .with(|vmm| vmm.insert_handle(handle, allocation));
    }
    result
}

fn unmap_range(call: &Call<impl ForwardFn>, address: u64, length: u64) -> DriverResult {
    let range = address..address.saturating_add(length);
    let unmapped: Vec<_> = call
        .process
        .vmm_table
        .with(|vmm| vmm.mappings.extract_if(range, |_, _| true).collect());
    let result = forward_free(unmapped.iter().map(|(_, (_, allocation))| allocation), call);
    result.inspect_err(|_| {
        call.process
            .vmm_table
            .with(|vmm| vmm.mappings.extend(unmapped))
    })
}

/// Forwards a call that may free `allocations`.
fn forward_free<'a>(
    allocations: impl Iterator<Item = &'a Arc<PhysicalAllocation>> + Clone,
    call: &Call<impl ForwardFn>,
) -> DriverResult {
    allocations.clone().for_each(|allocation| {
        allocation
            .gpu
            .update_allocations(|table| table.begin_freeing(allocation.bytes))
    });
    let result = call.forward();
    allocations.for_each(|allocation| {
        allocation
            .gpu
            .update_allocations(|table| table.freeing_bytes -= allocation.bytes)
    });
    result
}

impl VmmTable {
    fn insert_handle(&mut self, handle: u64, allocation: Arc<PhysicalAllocation>) {
        self.handles.entry(handle).or_default().push(allocation);
    }

    fn remove_handle(&mut self, handle: u64) -> Option<Arc<PhysicalAllocation>> {
        let mut references = self.handles.remove(&handle)?;
        let allocation = references.pop();
        if !references.is_empty() {
            self.handles.insert(handle, references);
        }
        allocation
    }

    fn insert_mapping(&mut self, address: u64, length: u64, handle: u64) {
        if let Some(allocation) = self
            .handles
            .get(&handle)
            .and_then(|references| references.last())
        {
            self.mappings.insert(address, (length, allocation.clone()));
        }
    }

    fn retain_handle(&mut self, handle: u64, address: u64) {
        let preceding_mapping = self.mappings.range(..=address).next_back();
        if let Some((_, (_, allocation))) =
            preceding_mapping.filter(|(start, (length, _))| address - **start < *length)
        {
            self.insert_handle(handle, allocation.clone());
        }
    }
}
