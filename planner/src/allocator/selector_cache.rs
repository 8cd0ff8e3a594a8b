//! Caches selector results. A selector is evaluated once per GPU model, unless it can distinguish
//! GPUs of one model.

use std::{cell::LazyCell, collections::HashMap, sync::Arc, time::Duration};

use k8s_openapi::api::resource::v1::Device;
use kerf_api::{
    Bytes, DriverName, GpuDevice, Percent,
    crd::Mode,
    parse_quantity,
    resource_slice::{CORES, MEMORY, SHARERS},
};

use super::{
    failure::AllocationFailure,
    gpu_state::{DeviceAllocation, GpuState},
    requests::{RequestFingerprint, SubRequest},
};
use crate::{cache::GpuAmount, clock::Clock, selector::Selector};

/// The cache is cleared when its estimated size exceeds this.
const MAX_CACHE_BYTES: usize = 24 << 20;
const ENTRY_BYTES: usize = 100;

pub struct SelectedDevice {
    /// `None` if the device lacks a requested capacity, or has too little of it.
    pub allocation: Option<DeviceAllocation>,
    pub memory: Bytes,
}

type MatchResult = Result<bool, Arc<str>>;
type SelectionResult = Result<Arc<[SelectedDevice]>, AllocationFailure>;

pub struct SelectorCache {
    driver: DriverName,
    clock: Arc<dyn Clock>,
    /// Keyed by request fingerprint, GPU fingerprint and, if the selection was restricted, the
    /// published devices.
    selections: HashMap<(u64, u64, Option<Vec<GpuDevice>>), SelectionResult>,
    /// Keyed by CEL expression.
    selectors: HashMap<String, Result<CompiledSelector, String>>,
    cached_bytes: usize,
    remaining_budget: Duration,
}

struct CompiledSelector {
    selector: Selector,
    /// Keyed by model fingerprint and device. `None` if the selector reads per-GPU attributes.
    results: Option<HashMap<(u64, GpuDevice), MatchResult>>,
}

impl SelectorCache {
    pub fn new(driver: DriverName, clock: Arc<dyn Clock>) -> Self {
        Self {
            driver,
            clock,
            selections: HashMap::new(),
            selectors: HashMap::new(),
            cached_bytes: 0,
            remaining_budget: Duration::MAX,
        }
    }

    pub fn set_selector_budget(&mut self, budget: Duration) {
        self.remaining_budget = budget;
    }

    /// Selects among the `published` devices or, with `None`, among all that the GPU could publish.
    pub fn select_devices(
        &mut self,
        subrequest: &SubRequest,
        gpu_state: &GpuState,
        published: Option<Vec<GpuDevice>>,
    ) -> SelectionResult {
        let RequestFingerprint {
            hash,
            reads_model_only,
        } = subrequest.fingerprint();
        let key = (hash, gpu_state.fingerprint(reads_model_only), published);
        if let Some(cached) = self.selections.get(&key) {
            return cached.clone();
        }
        if self.cached_bytes > MAX_CACHE_BYTES {
            self.selections = HashMap::new();
            self.selectors = HashMap::new();
            self.cached_bytes = 0;
        }
        let parts = key.2.clone().unwrap_or_else(|| {
            let shares = subrequest
                .list_share_sizes()
                .filter(|_| gpu_state.allows(Mode::Compute))
                .map(|size| GpuDevice::Share(size, 0));
            gpu_state
                .list_possible_parts()
                .into_iter()
                .chain(shares)
                .collect()
        });
        let selected = parts.into_iter().filter_map(|gpu_device| {
            self.select_device(subrequest, gpu_state, gpu_device)
                .transpose()
        });
        let selection: SelectionResult = selected.collect();
        if !matches!(selection, Err(AllocationFailure::SelectorTimeout)) {
            self.cached_bytes +=
                ENTRY_BYTES * (1 + selection.as_ref().map_or(3, |devices| devices.len()));
            self.selections.insert(key, selection.clone());
        }
        selection
    }

    fn select_device(
        &mut self,
        subrequest: &SubRequest,
        gpu_state: &GpuState,
        gpu_device: GpuDevice,
    ) -> Result<Option<SelectedDevice>, AllocationFailure> {
        let device = LazyCell::new(|| gpu_state.build_device(gpu_device));
        for expression in &subrequest.selectors {
            if !self.selectors.contains_key(expression) {
                let selector = run_within_budget(&*self.clock, &mut self.remaining_budget, || {
                    Selector::compile(expression)
                })?;
                let results = Selector::reads_model_only(expression).then(HashMap::new);
                self.selectors.insert(
                    expression.clone(),
                    selector.map(|selector| CompiledSelector { selector, results }),
                );
                self.cached_bytes += ENTRY_BYTES * expression.len();
            }
            let Some(compiled) = self.selectors.get_mut(expression) else {
                continue;
            };
            let CompiledSelector { selector, results } = compiled
                .as_mut()
                .map_err(|reason| AllocationFailure::BadSelector(reason.as_str().into()))?;
            let key = (gpu_state.fingerprint(true), gpu_device);
            let result = match results.as_ref().and_then(|cached| cached.get(&key)) {
                Some(cached) => cached.clone(),
                None => {
                    let Some(device) = &*device else {
                        return Ok(None);
                    };
                    let result =
                        run_within_budget(&*self.clock, &mut self.remaining_budget, || {
                            selector.matches(self.driver.as_str(), device, &*self.clock)
                        })?;
                    let result = result.map_err(Arc::from);
                    if let Some(cached) = results {
                        cached.insert(key, result.clone());
                        self.cached_bytes += ENTRY_BYTES * if result.is_ok() { 1 } else { 4 };
                    }
                    result
                }
            };
            if !result.map_err(AllocationFailure::BadSelector)? {
                return Ok(None);
            }
        }
        Ok(device.as_ref().map(|device| {
            let memory = device
                .capacity
                .as_ref()
                .and_then(|capacity| Bytes::try_from(&capacity.get(MEMORY)?.value).ok());
            SelectedDevice {
                allocation: compute_consumption(subrequest, gpu_state, gpu_device, device),
                memory: memory.unwrap_or_default(),
            }
        }))
    }
}

/// Measures thread CPU time, so that CPU contention does not make a selector time out.
fn run_within_budget<T>(
    clock: &dyn Clock,
    remaining_budget: &mut Duration,
    work: impl FnOnce() -> T,
) -> Result<T, AllocationFailure> {
    if remaining_budget.is_zero() {
        return Err(AllocationFailure::SelectorTimeout);
    }
    let started = clock.get_thread_cpu_time();
    let result = work();
    *remaining_budget = remaining_budget.saturating_sub(clock.get_thread_cpu_time() - started);
    Ok(result)
}

fn compute_consumption(
    subrequest: &SubRequest,
    gpu_state: &GpuState,
    gpu_device: GpuDevice,
    device: &Device,
) -> Option<DeviceAllocation> {
    for (name, requested) in &subrequest.capacity {
        let available = parse_quantity(&device.capacity.as_ref()?.get(name)?.value)?;
        (parse_quantity(requested)? <= if name == SHARERS { 1.0 } else { available })
            .then_some(())?;
    }
    if device.allow_multiple_allocations != Some(true) {
        let allocation = gpu_state.build_fixed_allocation(gpu_device);
        return gpu_state.fits_with(&[], allocation).then_some(allocation);
    }
    let get_requested = |name| {
        subrequest
            .capacity
            .get(name)
            .and_then(parse_quantity)
            .map(|amount| amount.ceil() as u64)
    };
    let memory = get_requested(MEMORY).map_or(
        gpu_state.rules.get_shareable_memory(&gpu_state.gpu),
        |bytes| Bytes(bytes.next_multiple_of(1 << 20)),
    );
    Some(DeviceAllocation {
        gpu_device,
        amount: Some(GpuAmount {
            memory,
            cores: Percent(get_requested(CORES).unwrap_or(0)),
        }),
    })
}
