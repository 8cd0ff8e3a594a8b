//! The GPUs that are visible to a process.

use std::{collections::VecDeque, env, ffi::c_char};

use gpu_sim::{
    Gpu, Machine, OpenHandle,
    shared_state::{Memory, ProcessSlot, SharedGpuState},
};

use crate::{export::*, process::ProcessState};

#[derive(Default)]
pub struct Device {
    pub gpu: Gpu,
    /// The memory of the GPU or of its MIG instance, in bytes.
    pub capacity: u64,
    state_index: usize,
    _open_handle: Option<OpenHandle>,
    process_slot: Option<ProcessSlot>,
    pub primary: Option<Handle>,
    pub primary_retains: u32,
    /// The work offsets at which the queued launches end.
    pub launch_end_offsets: VecDeque<u64>,
    /// The events whose timestamps are unread, from index `timestamps_read` on, with their work
    /// offsets.
    pub pending_events: VecDeque<(Handle, u64)>,
    pub timestamps_read: u64,
}

impl Device {
    /// `CUDA_VISIBLE_DEVICES` selects and orders the GPUs, up to its first invalid entry.
    pub fn list_visible(machine: &Machine, attached: &[usize]) -> Vec<Self> {
        let find_gpu = |entry: &str| match entry.parse::<usize>() {
            Ok(index) => attached.get(index).copied(),
            Err(_) => attached
                .iter()
                .copied()
                .find(|gpu_index| machine.gpus[*gpu_index].uuid == entry),
        };
        let gpu_indices = match env::var("CUDA_VISIBLE_DEVICES") {
            Ok(list) => list.split(',').map_while(find_gpu).collect(),
            Err(_) => attached.to_vec(),
        };
        gpu_indices
            .into_iter()
            .filter_map(|gpu_index| Self::try_open(machine, gpu_index))
            .collect()
    }

    /// On a GPU in MIG mode, a process gets the first instance that it may use.
    fn try_open(machine: &Machine, gpu_index: usize) -> Option<Self> {
        let gpu = machine.gpus[gpu_index].clone();
        let _open_handle = OpenHandle::open(machine, gpu_index).ok();
        if !gpu.mig_enabled {
            return Some(Self {
                capacity: gpu.model().usable_bytes(),
                gpu,
                state_index: gpu_index,
                _open_handle,
                ..Self::default()
            });
        }
        let instance = machine.list_usable_instances(&gpu).into_iter().next()?;
        let capacity = gpu.profile(instance.profile)?.mib << 20;
        let state_index = instance.get_state_index(gpu_index);
        Some(Self {
            gpu: Gpu {
                uuid: instance.uuid?,
                ..gpu
            },
            capacity,
            state_index,
            _open_handle,
            ..Self::default()
        })
    }

    pub fn get_process_slot(&mut self) -> CudaResult<&ProcessSlot> {
        if self.process_slot.is_none() {
            self.process_slot =
                SharedGpuState::open(&gpu_sim::get_state_directory(), self.state_index)
                    .ok()
                    .and_then(SharedGpuState::acquire_slot);
        }
        self.process_slot.as_ref().ok_or(UNKNOWN)
    }

    pub fn get_max_thread_count(&self) -> u64 {
        (self.gpu.model().multiprocessors * self.gpu.model().threads_per_multiprocessor()) as u64
    }

    pub fn allocate_memory(&mut self, memory: Memory) -> CudaResult {
        let capacity = self.capacity;
        self.get_process_slot()?
            .try_allocate_memory(memory, capacity)
            .ok_or(OUT_OF_MEMORY)
    }

    pub fn release_memory(&mut self, memory: Memory) {
        self.process_slot
            .iter()
            .for_each(|process_slot| process_slot.release_memory(memory));
    }

    /// Allocates or releases memory so that `held_bytes` becomes `requested`.
    pub fn resize_allocation(&mut self, held_bytes: &mut u64, requested: u64) -> CudaResult {
        match requested.checked_sub(*held_bytes) {
            Some(0) => {}
            Some(extra_bytes) => self.allocate_memory(to_resident(extra_bytes))?,
            None => self.release_memory(to_resident(*held_bytes - requested)),
        }
        *held_bytes = requested;
        Ok(())
    }
}

pub fn to_resident(bytes: u64) -> Memory {
    Memory {
        resident: bytes,
        managed: 0,
    }
}

impl ProcessState {
    pub fn get_device(&mut self, ordinal: i32) -> CudaResult<&mut Device> {
        self.devices.get_mut(ordinal as usize).ok_or(INVALID_DEVICE)
    }
}

exports! {
    cuDeviceGetCount @ 2000 => (process, count: Output<i32>) {
        write_output(count, process.devices.len() as i32)
    }

    cuDeviceGet @ 2000 => (process, device: Output<i32>, ordinal: i32) {
        process.get_device(ordinal).and_then(|_| write_output(device, ordinal))
    }

    cuDeviceTotalMem_v2 @ 3020 => (process, bytes: Output<u64>, device: i32) {
        write_output(bytes, process.get_device(device)?.capacity)
    }

    cuDeviceGetUuid @ 9020 | cuDeviceGetUuid_v2 @ 11040 =>
    (process, uuid: Output<[u8; 16]>, device: i32) {
        let digits = process.get_device(device)?.gpu.uuid["GPU".len()..].replace('-', "");
        write_output(
            uuid,
            u128::from_str_radix(&digits, 16)
                .map_err(|_| UNKNOWN)?
                .to_be_bytes(),
        )
    }

    cuDeviceGetName @ 2000 => (process, name: *mut c_char, buffer_size: i32, device: i32) {
        let text = process.get_device(device)?.gpu.model().name.bytes();
        let buffer_size = usize::try_from(buffer_size - 1)
            .ok()
            .filter(|_| !name.is_null())
            .ok_or(INVALID_VALUE)?;
        for (index, byte) in text.take(buffer_size).chain([0]).enumerate() {
            // SAFETY: the CUDA API requires the caller to pass a buffer of that size.
            unsafe { name.add(index).write(byte as c_char) };
        }
        Ok(())
    }

    cuDeviceGetAttribute @ 2000 => (process, value: Output<i32>, attribute: u32, device: i32) {
        let model = process.get_device(device)?.gpu.model();
        write_output(value, match attribute {
            16 => model.multiprocessors,
            39 => model.threads_per_multiprocessor(),
            75 => model.compute_capability.0,
            76 => model.compute_capability.1,
            _ => return Err(INVALID_VALUE),
        })
    }

    cuDeviceCanAccessPeer @ 4000 => (process, can_access: Output<i32>, device: i32, peer: i32) {
        let model = process.get_device(device)?.gpu.model.clone();
        write_output(
            can_access,
            (device != peer && process.get_device(peer)?.gpu.model == model).into(),
        )
    }
}
