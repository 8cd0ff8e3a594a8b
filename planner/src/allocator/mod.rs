//! Finds devices for a pod's claims on one node, as the scheduler would, but also among the
//! unpublished devices that the GPUs could provide.

mod failure;
mod gpu_state;
mod hasher;
mod requests;
mod search;
mod selector_cache;

use std::{mem::take, sync::Arc, time::Duration};

use k8s_openapi::api::resource::v1::{Device, DeviceAttribute, DeviceTaint, DeviceToleration};
use kerf_api::{Bytes, DriverName, GpuDevice, resource_slice};

pub use self::{
    failure::AllocationFailure,
    gpu_state::{DeviceAllocation, GpuState},
    requests::{PodRequests, SubRequest, list_expressions, list_subrequests, selects_driver},
    search::{AllocationPlan, PlannedDevice},
};
use self::{
    requests::Constraint,
    search::{AllocationSearch, Candidate},
    selector_cache::SelectorCache,
};
use crate::{
    cache::{TaintRule, is_tolerated},
    clock::Clock,
};

/// Thread CPU time for one pod's selectors on one node. Typical selectors take 1% of it.
const SELECTOR_BUDGET: Duration = Duration::from_millis(500);

pub struct Allocator {
    driver: DriverName,
    pub taint_rules: Vec<TaintRule>,
    selector_cache: SelectorCache,
}

impl Allocator {
    pub fn new(driver: DriverName, clock: Arc<dyn Clock>) -> Self {
        Self {
            selector_cache: SelectorCache::new(driver.clone(), clock),
            driver,
            taint_rules: Vec::new(),
        }
    }

    /// Limits selector evaluation to `budget` of thread CPU time. After that, uncached evaluations
    /// fail with `SelectorTimeout`.
    pub fn set_selector_budget(&mut self, budget: Duration) {
        self.selector_cache.set_selector_budget(budget);
    }

    /// Lists the devices that match `subrequest`, including unpublished ones if `may_reconfigure`.
    /// A selector error is returned, since the scheduler also aborts on one.
    pub fn list_candidates(
        &mut self,
        node: &str,
        gpu_states: &[GpuState],
        subrequest: &SubRequest,
        constraints: &[Constraint],
        may_reconfigure: bool,
    ) -> Result<Vec<Candidate>, AllocationFailure> {
        let mut candidates = Vec::new();
        let needs_device = !constraints.is_empty() || !self.taint_rules.is_empty();
        for (index, gpu_state) in gpu_states.iter().enumerate() {
            let published = (!may_reconfigure || subrequest.is_admin || subrequest.count.is_none())
                .then(|| {
                    gpu_state
                        .plan
                        .devices
                        .iter()
                        .copied()
                        .filter(|gpu_device| gpu_state.is_published(*gpu_device))
                        .collect()
                });
            for allocation in self
                .selector_cache
                .select_devices(subrequest, gpu_state, published)?
                .iter()
                .filter_map(|selected| selected.allocation)
            {
                let attributes = match needs_device
                    .then(|| gpu_state.build_device(allocation.gpu_device))
                    .flatten()
                {
                    Some(device) => {
                        let pool = resource_slice::build_pool_name(
                            node,
                            (allocation.gpu_device != GpuDevice::Whole).then_some(gpu_state.index),
                        );
                        if !self.tolerates_device(subrequest, &pool, &device) {
                            continue;
                        }
                        constraints
                            .iter()
                            .map(|constraint| self.get_attribute(&device, constraint))
                            .collect()
                    }
                    None => Vec::new(),
                };
                candidates.push(Candidate {
                    state_index: index,
                    allocation,
                    attributes,
                });
            }
        }
        Ok(candidates)
    }

    /// Returns the largest memory of the selected devices, if `subrequest` exceeds the capacity of
    /// every one.
    fn find_max_memory(
        &mut self,
        gpu_states: &[GpuState],
        subrequest: &SubRequest,
    ) -> Option<Bytes> {
        let mut max_memory = None;
        for gpu_state in gpu_states {
            for selected in self
                .selector_cache
                .select_devices(subrequest, gpu_state, None)
                .ok()?
                .iter()
            {
                selected.allocation.is_none().then_some(())?;
                max_memory = max_memory.max(Some(selected.memory));
            }
        }
        max_memory
    }

    fn get_attribute(
        &self,
        device: &Device,
        Constraint { attribute, .. }: &Constraint,
    ) -> Option<DeviceAttribute> {
        let unqualified_name = attribute
            .strip_prefix(self.driver.as_str())
            .and_then(|name| name.strip_prefix('/'));
        device
            .attributes
            .as_ref()?
            .get(unqualified_name.unwrap_or(attribute))
            .cloned()
    }

    fn tolerates_device(&self, subrequest: &SubRequest, pool: &str, device: &Device) -> bool {
        let matches_field = |expected: &Option<String>, value: &str| {
            expected.as_ref().is_none_or(|expected| expected == value)
        };
        let rule_applies = |rule: &&TaintRule| {
            rule.device_selector.as_ref().is_some_and(|selector| {
                matches_field(&selector.driver, self.driver.as_str())
                    && matches_field(&selector.pool, pool)
                    && matches_field(&selector.device, &device.name)
            })
        };
        self.taint_rules.iter().filter(rule_applies).all(
            |TaintRule {
                 taint: DeviceTaint {
                     key, value, effect, ..
                 },
                 ..
             }| {
                let tolerations = subrequest.tolerations.iter().map(
                    |DeviceToleration {
                         key,
                         operator,
                         value,
                         effect,
                         ..
                     }| [key, operator, value, effect],
                );
                is_tolerated(key, value.as_deref(), effect, tolerations)
            },
        )
    }

    /// Returns an allocation for `pod_requests`. `gpu_states` is restored before returning.
    pub fn find_allocation(
        &mut self,
        node: &str,
        gpu_states: &mut [GpuState],
        pod_requests: &PodRequests,
        may_reconfigure: bool,
    ) -> Result<AllocationPlan, AllocationFailure> {
        self.set_selector_budget(SELECTOR_BUDGET);
        let mut candidates = Vec::new();
        let mut selector_failure = None;
        for subrequests in &pod_requests.requests {
            // The scheduler aborts at a failing selector, but only if it reaches that subrequest.
            let subrequest_candidates =
                Vec::from_iter(subrequests.iter().map_while(|subrequest| {
                    let found = self.list_candidates(
                        node,
                        gpu_states,
                        subrequest,
                        &pod_requests.constraints,
                        may_reconfigure,
                    );
                    found.map_err(|reason| selector_failure = Some(reason)).ok()
                }));
            if subrequest_candidates.iter().all(Vec::is_empty) {
                let request = subrequests[0].name.split('/').next().unwrap_or_default();
                return Err(selector_failure.unwrap_or_else(|| {
                    match self.find_max_memory(gpu_states, &subrequests[0]) {
                        Some(max_memory) => AllocationFailure::TooLarge(max_memory, request.into()),
                        None => AllocationFailure::NoSuchDevice(request.into()),
                    }
                }));
            }
            candidates.push(subrequest_candidates);
        }
        let search = |gpu_states: &mut [GpuState]| {
            AllocationSearch::run(gpu_states, pod_requests, &candidates)
        };
        if let Some(plan) = search(gpu_states) {
            return Ok(plan);
        }
        let saved_states = Vec::from_iter(gpu_states.iter_mut().map(|gpu_state| {
            (
                take(&mut gpu_state.allocations),
                take(&mut gpu_state.health),
                take(&mut gpu_state.is_draining),
            )
        }));
        let fits_when_idle = search(gpu_states).is_some();
        gpu_states
            .iter_mut()
            .zip(saved_states)
            .for_each(|(gpu_state, saved_state)| {
                (
                    gpu_state.allocations,
                    gpu_state.health,
                    gpu_state.is_draining,
                ) = saved_state
            });
        let is_fragmented = |candidates: &Vec<Candidate>| {
            candidates
                .iter()
                .all(|candidate| !gpu_states[candidate.state_index].fits(candidate.allocation))
                && candidates.iter().any(|candidate| {
                    candidate
                        .allocation
                        .gpu_device
                        .placement()
                        .is_some_and(|placement| {
                            gpu_states[candidate.state_index].is_too_fragmented_for(placement)
                        })
                })
        };
        let is_out_of_service = |candidate: &Candidate| {
            gpu_states[candidate.state_index].is_blocked(candidate.allocation.gpu_device)
        };
        let failure = match candidates.iter().flatten() {
            _ if !fits_when_idle => AllocationFailure::TooFewDevices,
            candidate_lists if candidate_lists.clone().flatten().any(is_out_of_service) => {
                AllocationFailure::OutOfService
            }
            candidate_lists if candidate_lists.clone().any(is_fragmented) => {
                AllocationFailure::Fragmented
            }
            _ => AllocationFailure::InUse,
        };
        Err(selector_failure.unwrap_or(failure))
    }
}
