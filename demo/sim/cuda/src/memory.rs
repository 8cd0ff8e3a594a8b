//! Linear allocations and arrays, which are freed with their context.

use gpu_sim::shared_state::Memory;

use crate::{contexts::CurrentContext, devices::to_resident, export::*, process::ProcessState};

pub const PAGE_BYTES: u64 = 2 << 20;
const PITCH_BYTES: u64 = 512;
/// Larger than any GPU's memory, and small enough that sums do not overflow.
pub const MAX_BYTES: u64 = 1 << 48;

pub struct Allocation {
    pub context: Handle,
    pub device: usize,
    pub memory: Memory,
    pub kind: AllocationKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum AllocationKind {
    Linear,
    Array,
    Code,
}

/// `CUDA_ARRAY_DESCRIPTOR`, or `CUDA_ARRAY3D_DESCRIPTOR` without its flags.
#[repr(C)]
struct ArrayDescriptor<const DIMENSIONS: usize> {
    extent: [u64; DIMENSIONS],
    format: u32,
    channels: u32,
}

fn round_allocation_size(bytes: u64) -> CudaResult<u64> {
    match bytes {
        0 => Err(INVALID_VALUE),
        MAX_BYTES.. => Err(OUT_OF_MEMORY),
        _ => Ok(bytes.next_multiple_of(if bytes > PAGE_BYTES / 2 {
            PAGE_BYTES
        } else {
            512
        })),
    }
}

impl ProcessState {
    pub fn allocate(
        &mut self,
        output: Output<Handle>,
        kind: AllocationKind,
        memory: Memory,
    ) -> CudaResult {
        let CurrentContext {
            handle: context,
            device,
        } = self.get_current_context()?;
        let output = output.ok_or(INVALID_VALUE)?;
        self.check_not_capturing()?;
        self.devices[device].allocate_memory(memory)?;
        *output = self.allocate_handle();
        self.allocations.insert(
            *output,
            Allocation {
                context,
                device,
                memory,
                kind,
            },
        );
        Ok(())
    }

    pub fn release_allocation(&mut self, handle: Handle, kind: AllocationKind) -> CudaResult {
        self.allocations
            .get(&handle)
            .filter(|allocation| allocation.kind == kind)
            .ok_or(INVALID_VALUE)?;
        self.allocations.remove(&handle).inspect(|allocation| {
            self.devices[allocation.device].release_memory(allocation.memory)
        });
        self.freed_handles.push(handle);
        Ok(())
    }

    /// Each row of each level is padded.
    fn create_array<const D: usize>(
        &mut self,
        array: Output<Handle>,
        descriptor: Option<&ArrayDescriptor<D>>,
        level_count: u32,
    ) -> CudaResult {
        let ArrayDescriptor {
            extent,
            format,
            channels,
        } = descriptor
            .filter(|descriptor| descriptor.extent[0] > 0)
            .ok_or(INVALID_VALUE)?;
        let element_bytes = u64::from(*channels)
            * match format {
                0x01 | 0x08 => 1,
                0x02 | 0x09 | 0x10 => 2,
                0x03 | 0x0a | 0x20 => 4,
                _ => return Err(INVALID_VALUE),
            };
        let get_level_bytes = |level: u32| {
            let lengths = extent.map(|length| (length.min(1 << 20) >> level).max(1));
            lengths[1..].iter().fold(
                (lengths[0] * element_bytes).next_multiple_of(PITCH_BYTES),
                |bytes, length| bytes.saturating_mul(*length),
            )
        };
        let bytes = (0..level_count.clamp(1, 20))
            .map(get_level_bytes)
            .fold(0, u64::saturating_add);
        self.allocate(
            array,
            AllocationKind::Array,
            to_resident(round_allocation_size(bytes)?),
        )
    }
}

exports! {
    cuMemGetInfo_v2 @ 3020 => (process, free: Output<u64>, total: Output<u64>) {
        let device = process.get_device(process.get_current_context()?.device as i32)?;
        let capacity = device.capacity;
        write_output(
            free,
            capacity - device.get_process_slot()?.shared_state.used_bytes(),
        )
        .and(write_output(total, capacity))
    }

    cuMemAlloc_v2 @ 3020 => (process, address: Output<Handle>, bytes: u64) {
        process.allocate(
            address,
            AllocationKind::Linear,
            to_resident(round_allocation_size(bytes)?),
        )
    }
    // The 32-bit version requires a context that was created by the 32-bit API.
    cuMemAlloc @ 2000 => (_, _address: Output<u32>, _bytes: u32) { Err(INVALID_CONTEXT) }
    cuMemAllocManaged @ 6000 => (process, address: Output<Handle>, bytes: u64, _flags: u32) {
        process.allocate(
            address,
            AllocationKind::Linear,
            Memory {
                resident: 0,
                managed: round_allocation_size(bytes)?,
            },
        )
    }
    cuMemAllocPitch_v2 @ 3020 => (
        process, address: Output<Handle>, pitch: Output<u64>, width: u64, row_count: u64,
        _element: u32
    ) {
        let row_bytes = width.min(MAX_BYTES).next_multiple_of(PITCH_BYTES);
        write_output(pitch, row_bytes)?;
        process.allocate(
            address,
            AllocationKind::Linear,
            to_resident(round_allocation_size(row_bytes.saturating_mul(row_count))?),
        )
    }
    cuMemFree_v2 @ 3020 => (process, address: Handle) {
        process.check_not_capturing()?;
        if address == 0 { Ok(()) } else { process.free_address(address, None) }
    }

    cuMemsetD8_v2 @ 3020 => (process, address: Handle, _value: u8, bytes: u64) {
        process
            .allocations
            .get(&address)
            .filter(|allocation| bytes <= allocation.memory.total())
            .map(drop)
            .ok_or(INVALID_VALUE)
    }

    cuArrayCreate_v2 @ 3020 =>
    (process, array: Output<Handle>, descriptor: Option<&ArrayDescriptor<2>>) {
        process.create_array(array, descriptor, 1)
    }
    cuArray3DCreate_v2 @ 3020 =>
    (process, array: Output<Handle>, descriptor: Option<&ArrayDescriptor<3>>) {
        process.create_array(array, descriptor, 1)
    }
    cuMipmappedArrayCreate @ 5000 =>
    (process, array: Output<Handle>, descriptor: Option<&ArrayDescriptor<3>>, level_count: u32) {
        process.create_array(array, descriptor, level_count)
    }
    cuArrayDestroy @ 2000 | cuMipmappedArrayDestroy @ 5000 => (process, array: Handle) {
        process.release_allocation(array, AllocationKind::Array)
    }
}
