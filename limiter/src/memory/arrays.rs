//! CUDA arrays. Their memory layout is opaque, so their size is estimated first and measured
//! afterwards.

use super::{
    allocation_table::{AllocationKey, MemorySize},
    linear::{NewAllocation, create_allocation, free_allocation},
};
use crate::interpose::{Call, DriverResult, ForwardFn, Ptr};

/// `CUDA_ARRAY_DESCRIPTOR` with two dimensions, and `CUDA_ARRAY3D_DESCRIPTOR` with three and flags.
#[derive(Clone, Copy)]
#[repr(C)]
struct ArrayDescriptor<Size, const DIMENSIONS: usize, const FLAGS: usize> {
    extent: [Size; DIMENSIONS],
    format: u32,
    channel_count: u32,
    flags: [u32; FLAGS],
}

type Descriptor2d<Size> = Ptr<ArrayDescriptor<Size, 2, 0>>;
type Descriptor3d<Size> = Ptr<ArrayDescriptor<Size, 3, 1>>;

hooks! { CUDA:
    cuArrayCreate_v2 @ 3020 => (call, array: Ptr<usize>, descriptor: Descriptor2d<u64>) {
        create_array(call, array, estimate_array_bytes(descriptor, 1), cuArrayDestroy)
    }
    cuArray3DCreate_v2 @ 3020 => (call, array: Ptr<usize>, descriptor: Descriptor3d<u64>) {
        create_array(call, array, estimate_array_bytes(descriptor, 1), cuArrayDestroy)
    }
    cuMipmappedArrayCreate @ 5000 =>
    (call, array: Ptr<usize>, descriptor: Descriptor3d<u64>, level_count: u32) {
        create_array(
            call,
            array,
            estimate_array_bytes(descriptor, level_count),
            cuMipmappedArrayDestroy,
        )
    }
    cuArrayCreate @ 2000 => (call, array: Ptr<usize>, descriptor: Descriptor2d<u32>) {
        create_array(call, array, estimate_array_bytes(descriptor, 1), cuArrayDestroy)
    }
    cuArray3DCreate @ 2000 => (call, array: Ptr<usize>, descriptor: Descriptor3d<u32>) {
        create_array(call, array, estimate_array_bytes(descriptor, 1), cuArrayDestroy)
    }
    cuArrayDestroy @ 2000 | cuMipmappedArrayDestroy @ 5000 => (call, array: usize) {
        let owner = call.process.find_in_tables(|table| {
            table
                .allocations
                .contains_key(&AllocationKey::Array(array))
                .then_some(())
        });
        free_allocation(call, AllocationKey::Array(array)).inspect(|()| {
            owner
                .into_iter()
                .for_each(|owner| owner.gpu.reconcile_overhead())
        })
    }
}

fn create_array(
    call: &Call<impl ForwardFn>,
    array: Ptr<usize>,
    bytes: u64,
    destroy: extern "C" fn(usize) -> u32,
) -> DriverResult {
    let previous_overhead_bytes = call
        .process
        .get_current_context()?
        .map(|current| current.gpu.get_overhead_bytes());
    let gpu = create_allocation(call, bytes, || {
        Some(NewAllocation {
            key: AllocationKey::Array(array.read()?),
            size: MemorySize::resident(bytes),
        })
    })?;
    let Some(((gpu, previous_overhead_bytes), array)) =
        gpu.zip(previous_overhead_bytes).zip(array.read())
    else {
        return Ok(());
    };
    gpu.verify_or_roll_back(previous_overhead_bytes, || {
        crate::interpose::code_to_result(destroy(array))
    })
}

/// Returns the size of the elements of all mipmap levels, without padding.
fn estimate_array_bytes<Size: Copy + Into<u64>, const D: usize, const F: usize>(
    descriptor: Ptr<ArrayDescriptor<Size, D, F>>,
    level_count: u32,
) -> u64 {
    const LAYERED_OR_CUBEMAP: u32 = 0x01 | 0x04;
    const SPARSE_OR_MAPPED_LATER: u32 = 0x40 | 0x80;
    let Some(ArrayDescriptor {
        extent,
        format,
        channel_count,
        flags,
    }) = descriptor.read()
    else {
        return 0;
    };
    let has_flag = |mask| flags.iter().any(|flags| flags & mask != 0);
    if has_flag(SPARSE_OR_MAPPED_LATER) {
        return 0;
    }
    let count_level_elements = |level: u32| {
        let is_halved = |axis| axis < 2 || !has_flag(LAYERED_OR_CUBEMAP);
        let get_length =
            |axis: usize| (extent[axis].into() >> if is_halved(axis) { level } else { 0 }).max(1);
        (0..D).map(get_length).fold(1, u64::saturating_mul)
    };
    let element_count = (0..level_count.clamp(1, u64::BITS))
        .map(count_level_elements)
        .fold(0, u64::saturating_add);
    element_count.saturating_mul(get_element_bits(format, channel_count.into())) / 8
}

/// `format` is a `CUarray_format`.
fn get_element_bits(format: u32, channel_count: u64) -> u64 {
    match format {
        0x01 | 0x08 | 0xc0..=0xc2 | 0xc6..=0xc8 => 8 * channel_count,
        0x02 | 0x09 | 0x10 | 0xc3..=0xc5 | 0xc9..=0xcb => 16 * channel_count,
        0x03 | 0x0a | 0x20 => 32 * channel_count,
        // BC1 and BC4
        0x91 | 0x92 | 0x97 | 0x98 => 4,
        // The minimum of the other compressed and video formats. The NVML measurement adds the
        // rest.
        _ => 8,
    }
}
