//! Reports the memory limit as the GPU's total memory, in CUDA and NVML.

use core::{sync::atomic::Ordering::Relaxed, time::Duration};

use crate::{os, process::LimitedGpu};

/// Reaping costs one system call per live process.
const REAP_INTERVAL_NS: u64 = os::to_nanos(Duration::from_millis(1));

struct MemoryInfo {
    total: u64,
    used: u64,
    free: u64,
}

impl LimitedGpu {
    /// The reported free memory never exceeds `device_free_bytes`.
    fn get_memory_info(&self, device_free_bytes: u64) -> MemoryInfo {
        self.reconcile_overhead_if_stale();
        let own_bytes = self.update_allocations(|table| {
            table.refresh_caches();
            table.published_bytes
        });
        if self.budget.get_used_bytes() != own_bytes {
            let now_ns = os::monotonic_now_ns();
            if now_ns >= self.memory.last_reap_ns.load(Relaxed) + REAP_INTERVAL_NS {
                self.budget.reap_dead_processes();
                self.memory.last_reap_ns.store(now_ns, Relaxed);
            }
        }
        let total = self.budget.memory_bytes;
        let used = self.budget.get_used_bytes().min(total);
        MemoryInfo {
            total,
            used,
            free: device_free_bytes.min(total - used),
        }
    }
}

pub mod cuda {
    use crate::{
        cuda::Device,
        interpose::{Call, DriverResult, ForwardFn, Ptr},
    };

    hooks! { CUDA:
        cuMemGetInfo_v2 @ 3020 => (call, free: Ptr<u64>, total: Ptr<u64>) {
            rewrite_cuda_info(call, free, total)
        }
        cuMemGetInfo @ 2000 => (call, free: Ptr<u32>, total: Ptr<u32>) {
            rewrite_cuda_info(call, free, total)
        }
        cuDeviceTotalMem_v2 @ 3020 => (call, total: Ptr<u64>, device: Device) {
            rewrite_total(call, total, device)
        }
        cuDeviceTotalMem @ 2000 => (call, total: Ptr<u32>, device: Device) {
            rewrite_total(call, total, device)
        }
    }

    fn rewrite_cuda_info<Size: Copy + Ord + TryFrom<u64>>(
        call: &Call<impl ForwardFn>,
        free: Ptr<Size>,
        total: Ptr<Size>,
    ) -> DriverResult {
        let current = call.process.get_current_context()?;
        call.forward()?;
        if let Some(info) = current.map(|current| current.gpu.get_memory_info(u64::MAX)) {
            clamp_output(free, info.free);
            clamp_output(total, info.total);
        }
        Ok(())
    }

    fn rewrite_total<Size: Copy + Ord + TryFrom<u64>>(
        call: &Call<impl ForwardFn>,
        total: Ptr<Size>,
        device: Device,
    ) -> DriverResult {
        call.forward()?;
        call.process
            .find_gpu(device)?
            .inspect(|gpu| clamp_output(total, gpu.budget.memory_bytes));
        Ok(())
    }

    fn clamp_output<Size: Copy + Ord + TryFrom<u64>>(output: Ptr<Size>, bytes: u64) {
        output.update(|real_value| {
            Size::try_from(bytes).map_or(real_value, |limit| limit.min(real_value))
        });
    }
}

pub mod nvml {
    use super::MemoryInfo;
    use crate::{
        interpose::{Call, DriverResult, ForwardFn, Ptr},
        nvml::NvmlDevice,
    };

    #[derive(Clone, Copy)]
    #[repr(C)]
    struct NvmlMemory {
        total: u64,
        free: u64,
        used: u64,
    }

    #[derive(Clone, Copy)]
    #[repr(C)]
    struct NvmlMemoryV2 {
        version: u32,
        total: u64,
        reserved: u64,
        free: u64,
        used: u64,
    }

    hooks! { NVML:
        nvmlDeviceGetMemoryInfo @ 0 => (call, device: NvmlDevice, memory: Ptr<NvmlMemory>) {
            rewrite_nvml_info(
                call,
                device,
                memory,
                |real| real.free,
                |_, MemoryInfo { total, free, .. }| NvmlMemory {
                    total,
                    free,
                    used: total - free,
                },
            )
        }
        nvmlDeviceGetMemoryInfo_v2 @ 0 => (call, device: NvmlDevice, memory: Ptr<NvmlMemoryV2>) {
            rewrite_nvml_info(
                call,
                device,
                memory,
                |real| real.free,
                |real, MemoryInfo { total, used, free }| NvmlMemoryV2 {
                    total,
                    reserved: total - used - free,
                    free,
                    used,
                    ..real
                },
            )
        }
    }

    fn rewrite_nvml_info<T: Copy>(
        call: &Call<impl ForwardFn>,
        device: NvmlDevice,
        memory: Ptr<T>,
        get_free_bytes: fn(T) -> u64,
        build_output: fn(T, MemoryInfo) -> T,
    ) -> DriverResult {
        call.forward()?;
        if let Some(gpu) = device
            .get_uuid()?
            .and_then(|uuid| call.process.find_gpu_by_uuid(uuid))
        {
            memory.update(|real| build_output(real, gpu.get_memory_info(get_free_bytes(real))));
        }
        Ok(())
    }
}
