//! Backtracking search for one combination of candidate devices that satisfies all requests and constraints.

use k8s_openapi::api::resource::v1::DeviceAttribute;
use kerf_api::{GpuDevice, ShareSize};

use super::{
    gpu_state::{DeviceAllocation, GpuState},
    requests::{Constraint, PodRequests, SubRequest},
};

/// The maximum number of devices that one search tries.
const MAX_SEARCH_STEPS: u32 = 5000;
const MAX_DEVICES_PER_CLAIM: usize = 32;

pub struct Candidate {
    /// The index into the node's `GpuState` list.
    pub state_index: usize,
    /// For a fixed share, the share index is not assigned yet.
    pub allocation: DeviceAllocation,
    /// The device's attribute value for each constraint of the `PodRequests`.
    pub attributes: Vec<Option<DeviceAttribute>>,
}

pub struct PlannedDevice {
    /// The index into the node's `GpuState` list.
    pub state_index: usize,
    pub allocation: DeviceAllocation,
}

pub struct AllocationPlan {
    pub devices: Vec<PlannedDevice>,
    /// The index of the chosen subrequest, for each request.
    pub subrequest_indices: Vec<usize>,
    /// Zero if all the devices are already published.
    pub cost: u64,
}

/// A depth-first search that tries the cheapest candidate first.
pub struct AllocationSearch<'a> {
    gpu_states: &'a mut [GpuState],
    pod_requests: &'a PodRequests,
    /// Indexed by request, then by subrequest.
    candidates: &'a [Vec<Vec<Candidate>>],
    selections: Vec<Selection<'a>>,
    subrequest_indices: Vec<usize>,
    remaining_steps: u32,
}

struct Selection<'a> {
    subrequest: &'a SubRequest,
    candidate: &'a Candidate,
    allocation: DeviceAllocation,
    cost: u64,
}

impl<'a> AllocationSearch<'a> {
    /// `candidates` is indexed by request, then by subrequest. `gpu_states` is restored before returning.
    pub fn run(
        gpu_states: &'a mut [GpuState],
        pod_requests: &'a PodRequests,
        candidates: &'a [Vec<Vec<Candidate>>],
    ) -> Option<AllocationPlan> {
        Self {
            gpu_states,
            pod_requests,
            candidates,
            selections: Vec::new(),
            subrequest_indices: Vec::new(),
            remaining_steps: MAX_SEARCH_STEPS,
        }
        .search_request(0)
    }

    fn search_request(&mut self, index: usize) -> Option<AllocationPlan> {
        let Some(subrequests) = self.pod_requests.requests.get(index) else {
            let devices = self
                .selections
                .iter()
                .filter(|selection| !selection.subrequest.is_admin)
                .map(|selection| PlannedDevice {
                    state_index: selection.candidate.state_index,
                    allocation: selection.allocation,
                })
                .collect();
            return Some(AllocationPlan {
                devices,
                subrequest_indices: self.subrequest_indices.clone(),
                cost: self.selections.iter().map(|selection| selection.cost).sum(),
            });
        };
        subrequests
            .iter()
            .zip(&self.candidates[index])
            .enumerate()
            .find_map(|(subrequest_index, (subrequest, candidates))| {
                let count = subrequest.count.unwrap_or(candidates.len().max(1));
                let selected_count = self
                    .selections
                    .iter()
                    .filter(|selection| selection.subrequest.claim == subrequest.claim)
                    .count();
                (count <= MAX_DEVICES_PER_CLAIM - selected_count).then_some(())?;
                self.remaining_steps =
                    self.remaining_steps
                        .max(if index == 0 { MAX_SEARCH_STEPS } else { 0 });
                self.subrequest_indices.push(subrequest_index);
                let plan =
                    self.select_devices(index, subrequest, candidates.iter().collect(), count);
                self.subrequest_indices.pop();
                plan
            })
    }

    fn select_devices(
        &mut self,
        request: usize,
        subrequest: &'a SubRequest,
        candidates: Vec<&'a Candidate>,
        remaining_count: usize,
    ) -> Option<AllocationPlan> {
        if remaining_count == 0 {
            return self.search_request(request + 1);
        }
        let mut fitting = Vec::from_iter(
            candidates
                .into_iter()
                .filter_map(|candidate| self.try_candidate(subrequest, candidate)),
        );
        if fitting.len() < remaining_count
            && !fitting.iter().any(|selection| self.may_repeat(selection))
        {
            return None;
        }
        fitting.sort_by_key(|selection| selection.cost);
        // A candidate that failed at this depth is not retried at a greater depth.
        let mut untried = Vec::from_iter(fitting.iter().map(|selection| selection.candidate));
        for selection in fitting {
            self.remaining_steps = self.remaining_steps.checked_sub(1)?;
            let state_index = selection.candidate.state_index;
            let allocation = selection.allocation;
            let others = untried[usize::from(!self.may_repeat(&selection))..].to_vec();
            self.gpu_states[state_index]
                .allocations
                .extend((!subrequest.is_admin).then_some(allocation));
            self.selections.push(selection);
            let plan = self.select_devices(request, subrequest, others, remaining_count - 1);
            self.selections.pop();
            self.gpu_states[state_index]
                .allocations
                .pop_if(|_| !subrequest.is_admin);
            if plan.is_some() {
                return plan;
            }
            untried.remove(0);
        }
        None
    }

    fn may_repeat(
        &self,
        Selection {
            subrequest,
            candidate,
            allocation,
            ..
        }: &Selection,
    ) -> bool {
        subrequest.count.is_some()
            && !subrequest.is_admin
            && allocation.amount.is_some()
            && (allocation.gpu_device != GpuDevice::Whole
                || self.gpu_states[candidate.state_index]
                    .features
                    .minor_version
                    < 36)
    }

    /// Returns a free fixed share of `size`, preferring one that is already published.
    fn find_free_share(
        &self,
        subrequest: &SubRequest,
        gpu_state: &GpuState,
        size: ShareSize,
    ) -> Option<GpuDevice> {
        let is_free_on = |gpu_state: &GpuState, gpu_device: &GpuDevice| {
            gpu_state
                .allocations
                .iter()
                .all(|used| used.gpu_device != *gpu_device)
        };
        let has_same_size = |gpu_device: &GpuDevice| matches!(gpu_device, GpuDevice::Share(other, _) if *other == size);
        let constraint = self
            .pod_requests
            .constraints
            .iter()
            .find(|constraint| constraint.requires_same_share_index(subrequest));
        let earlier = constraint.and_then(|constraint| {
            self.selections
                .iter()
                .find(|selection| constraint.covers(selection.subrequest))
        });
        if let Some(GpuDevice::Share(_, index)) =
            earlier.map(|selection| selection.allocation.gpu_device)
        {
            return Some(GpuDevice::Share(size, index))
                .filter(|gpu_device| is_free_on(gpu_state, gpu_device));
        }
        let mut shares = gpu_state
            .plan
            .devices
            .iter()
            .copied()
            .filter(has_same_size)
            .chain((0..).map(|index| GpuDevice::Share(size, index)));
        shares.find(|gpu_device| match constraint {
            Some(_) => self
                .gpu_states
                .iter()
                .all(|gpu_state| is_free_on(gpu_state, gpu_device)),
            None => is_free_on(gpu_state, gpu_device),
        })
    }

    fn try_candidate(
        &self,
        subrequest: &'a SubRequest,
        candidate: &'a Candidate,
    ) -> Option<Selection<'a>> {
        let gpu_state = &self.gpu_states[candidate.state_index];
        let mut allocation = candidate.allocation;
        if let (GpuDevice::Share(size, _), true) =
            (allocation.gpu_device, subrequest.count.is_some())
        {
            allocation.gpu_device = self.find_free_share(subrequest, gpu_state, size)?;
        }
        let satisfies = |(index, constraint): (usize, &Constraint)| {
            let attribute = &candidate.attributes[index];
            let mut others = self
                .selections
                .iter()
                .filter(|selection| constraint.covers(selection.subrequest))
                .map(|selection| &selection.candidate.attributes[index]);
            !constraint.covers(subrequest)
                || attribute.is_some()
                    && others.all(|other| (other == attribute) != constraint.is_distinct)
        };
        let fits = (subrequest.is_admin || gpu_state.fits(allocation))
            && self
                .pod_requests
                .constraints
                .iter()
                .enumerate()
                .all(satisfies);
        fits.then(|| Selection {
            subrequest,
            candidate,
            allocation,
            cost: gpu_state.compute_cost(allocation),
        })
    }
}
