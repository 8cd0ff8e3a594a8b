//! The limiter's per-process state. A forked child starts with none, and loads its own.

use alloc::{boxed::Box, format, string::String, vec::Vec};
use core::{
    ptr::null_mut,
    sync::atomic::{AtomicPtr, AtomicU8, AtomicU32, Ordering::*},
};

use kerf_limiter_format::{CLAIMS_DIRECTORY, LIMITS_FILE, Limit, USAGE_FILE};

use crate::{
    background_thread::BackgroundThread,
    budget::Budget,
    compute::{KernelCosts, LaunchThrottle},
    cuda::Device,
    interpose::{DriverResult, Library},
    memory::{MemoryState, VmmTable},
    nvml,
    os::{self, File, Mutex},
    usage_file::{self, UsageHandle},
};

hooks! { CUDA:
    // Like every hook, this fails if the limits cannot be read.
    cuInit @ 2000 => (call, flags: u32) { call.forward().map(|()| resolve_imports()) }
}

/// Resolves the functions that are called under the limiter's locks. Resolving takes the dynamic
/// loader's lock, whose holder may be in a library's constructor, waiting for one of the limiter's.
pub fn resolve_imports() {
    crate::cuda::resolve_imports();
    crate::memory::resolve_imports();
    crate::compute::resolve_imports();
}

#[derive(Default)]
pub struct ProcessState {
    pub gpus: Vec<LimitedGpu>,
    /// `Some` only if a GPU has a compute limit.
    pub kernel_costs: Option<KernelCosts>,
    pub vmm_table: Mutex<VmmTable>,
    pub background_thread: BackgroundThread,
    /// By CUDA device ordinal, the index in `gpus` plus one. Zero means not yet looked up.
    gpu_index_cache: [AtomicU8; 32],
}

/// A GPU on which the container has limits.
#[derive(Default)]
pub struct LimitedGpu {
    pub uuid_text: String,
    uuid: u128,
    pub budget: Budget,
    pub memory: MemoryState,
    pub throttle: Mutex<LaunchThrottle>,
    /// This process's PID in NVML's lists, or zero until it is known.
    pub nvml_pid: AtomicU32,
}

/// The reason why the limits cannot be read.
pub struct LoadError(String);

impl LoadError {
    #[cold]
    pub fn log_and_get_code(self, library: &Library) -> u32 {
        log_warning!(
            "this container's GPU limits are unreadable, so it cannot use GPUs: {}",
            self.0
        );
        library.os_error_code
    }
}

static STATE_PAGE: AtomicPtr<AtomicPtr<ProcessState>> = AtomicPtr::new(null_mut());

impl ProcessState {
    #[inline]
    pub fn get() -> Result<&'static Self, LoadError> {
        Self::get_if_loaded().map_or_else(|| Self::load().map_err(LoadError), Ok)
    }

    #[inline]
    pub fn get_if_loaded() -> Option<&'static Self> {
        // SAFETY: each pointer is null, or points to memory that is never freed.
        unsafe { STATE_PAGE.load(Acquire).as_ref()?.load(Acquire).as_ref() }
    }

    /// Racing threads each read the limits, and all use the first result. A lock could stay held in
    /// a forked child.
    #[cold]
    fn load() -> Result<&'static Self, String> {
        let process = Box::into_raw(Box::new(Self::read_claims()?));
        let page = os::map_wipe_on_fork_page()
            .map_err(|error| format!("cannot map a page: {error}"))?
            .cast();
        let page = STATE_PAGE
            .compare_exchange(null_mut(), page, AcqRel, Acquire)
            .err()
            .unwrap_or(page);
        // SAFETY: a zeroed page holds a null pointer, and neither the page nor the state is ever
        // freed.
        Ok(unsafe {
            &*(*page)
                .compare_exchange(null_mut(), process, AcqRel, Acquire)
                .err()
                .unwrap_or(process)
        })
    }

    fn read_claims() -> Result<Self, String> {
        let (install_directory, _) = os::get_library_path()
            .and_then(|library_path| library_path.rsplit_once('/'))
            .ok_or("cannot find the path of libkerf.so")?;
        let claims_directory = format!("{install_directory}/{CLAIMS_DIRECTORY}");
        let mut process = Self::default();
        for claim in os::list_directory(&claims_directory)
            .map_err(|error| format!("cannot list {claims_directory}: {error}"))?
        {
            process.read_claim(&format!("{claims_directory}/{claim}"))?;
        }
        process.kernel_costs = process
            .gpus
            .iter()
            .any(|gpu| gpu.budget.has_compute_limit())
            .then(KernelCosts::default);
        if process.gpus.is_empty() {
            Err(format!("{claims_directory} is empty"))
        } else {
            Ok(process)
        }
    }

    fn read_claim(&mut self, directory: &str) -> Result<(), String> {
        let limits_path = format!("{directory}/{LIMITS_FILE}");
        let usage_path = format!("{directory}/{USAGE_FILE}");
        let text = File::open(&limits_path, libc::O_RDONLY).and_then(|file| file.read_to_string());
        let text = text.map_err(|error| format!("cannot read {limits_path}: {error}"))?;
        let limits: Vec<_> = Limit::parse_lines(&text)
            .collect::<Result<_, _>>()
            .map_err(|line| format!("{limits_path} has the malformed line {line:?}"))?;
        if limits.is_empty() {
            return Err(format!("{limits_path} is empty"));
        }
        let usage_blocks = usage_file::map_usage_blocks(&usage_path, limits.len())?;
        for (
            block_index,
            Limit {
                uuid: uuid_text,
                memory_bytes,
                cores_percent,
            },
        ) in limits.into_iter().enumerate()
        {
            let uuid = nvml::parse_uuid(uuid_text)
                .ok_or_else(|| format!("{uuid_text:?} in {limits_path} is not a GPU's UUID"))?;
            let gpu = match self.gpus.iter().position(|gpu| gpu.uuid == uuid) {
                Some(index) => &mut self.gpus[index],
                None => self.gpus.push_mut(LimitedGpu {
                    uuid_text: uuid_text.into(),
                    uuid,
                    ..LimitedGpu::default()
                }),
            };
            gpu.budget.add_claim(
                UsageHandle::new(&usage_path, usage_blocks, block_index, memory_bytes),
                cores_percent,
            );
        }
        Ok(())
    }

    pub fn find_gpu_by_uuid(&self, uuid: u128) -> Option<&LimitedGpu> {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid)
    }

    /// Returns `None` for a GPU without limits. A `device` that cannot be identified is an error,
    /// never unlimited.
    #[inline]
    pub fn find_gpu(&self, device: Device) -> DriverResult<Option<&LimitedGpu>> {
        let cache_entry = self.gpu_index_cache.get(device.0 as usize);
        if let Some(cached @ 1..) = cache_entry.map(|cache_entry| cache_entry.load(Relaxed)) {
            return Ok(self.gpus.get(usize::from(cached) - 1));
        }
        let uuid = device.get_uuid()?;
        let index = self.gpus.iter().take_while(|gpu| gpu.uuid != uuid).count();
        cache_entry.inspect(|cache_entry| {
            cache_entry.store(u8::try_from(index + 1).unwrap_or(0), Relaxed)
        });
        Ok(self.gpus.get(index))
    }
}
