//! Ranks nodes for a pod's requests, and re-ranks only the nodes that have changed.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};

use crate::{
    allocator::{AllocationFailure, AllocationPlan, Allocator, PlannedDevice, PodRequests},
    cache::{NodeName, ResourceList},
    clock::Clock,
    nodes::{NodeChange, NodeIndex, NodeInfo, Version},
};

/// Each ranking takes about 200 bytes per node.
const MAX_RANKINGS: usize = 48;

/// Ordered best first: preferred subrequests at the lowest cost, then the most informative failure.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// `size` is the allocated memory, in thousandths of a GPU.
    Fits {
        subrequest_indices: Vec<usize>,
        cost: u64,
        size: u64,
    },
    Fails(Reverse<AllocationFailure>),
}

/// The ratio of CPU to GPUs, on a logarithmic scale.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct CpuRatio(i32);

impl CpuRatio {
    fn from_resources(resources: &ResourceList, gpu_permille: u64) -> Self {
        let cpu = resources.get("cpu").map_or(0.0, |cores| cores.max(0.0));
        Self((100.0 * ((1000.0 * cpu + 1.0) / (gpu_permille as f64 + 1.0)).ln()) as i32)
    }

    fn from_free_resources(node_info: &NodeInfo) -> Self {
        let free = node_info.gpu_states.iter().map(|gpu_state| {
            1000u64.saturating_sub(gpu_state.to_gpu_permille(gpu_state.sum_allocated().memory))
        });
        Self::from_resources(&node_info.free_resources, free.sum())
    }
}

#[derive(Default)]
pub struct Ranking {
    checked_version: Version,
    last_used: u64,
    /// Once set, the selectors are not evaluated on the remaining nodes.
    has_selector_timeout: bool,
    by_node: HashMap<NodeName, (Rank, CpuRatio)>,
    sorted: BTreeSet<(Rank, CpuRatio, NodeName)>,
}

#[derive(Clone)]
pub struct RankedNode {
    pub rank: Rank,
    pub node: NodeName,
}

/// A ranking that is up to date with `node_index`.
pub struct RankedIndex<'a> {
    pub ranking: &'a Ranking,
    pub node_index: &'a NodeIndex,
}

/// The time budget ran out. Partial results are kept for the next cycle.
pub struct DeadlineExceeded;

impl DeadlineExceeded {
    fn check(deadline: Option<Instant>, clock: &dyn Clock) -> Result<(), Self> {
        if deadline.is_some_and(|deadline| clock.now() >= deadline) {
            Err(Self)
        } else {
            Ok(())
        }
    }
}

/// `PodRequests` with their serialization, which identifies them in caches.
pub struct KeyedRequests {
    pub pod_requests: PodRequests,
    pub cache_key: Arc<str>,
}

pub struct NodeRanker<'a> {
    pub node_index: &'a mut NodeIndex,
    pub allocator: &'a mut Allocator,
    pub rankings: &'a mut Rankings,
    pub deadline: Option<Instant>,
    pub clock: &'a dyn Clock,
}

#[derive(Default)]
pub struct Rankings {
    by_cache_key: HashMap<Arc<str>, Ranking>,
    use_count: u64,
}

fn rank_node(
    node_index: &mut NodeIndex,
    allocator: &mut Allocator,
    pod_requests: &PodRequests,
    name: &NodeName,
) -> Option<Rank> {
    let gpu_states = &mut node_index.get_for_search(name)?.gpu_states;
    Some(
        match allocator.find_allocation(name, gpu_states, pod_requests, true) {
            Ok(AllocationPlan {
                devices,
                subrequest_indices,
                cost,
            }) => {
                let get_size = |device: &PlannedDevice| {
                    let gpu_state = &gpu_states[device.state_index];
                    gpu_state.to_gpu_permille(gpu_state.compute_size(device.allocation).memory)
                };
                let size = devices.iter().map(get_size).sum();
                Rank::Fits {
                    subrequest_indices,
                    cost,
                    size,
                }
            }
            Err(failure) => Rank::Fails(Reverse(failure)),
        },
    )
}

impl NodeRanker<'_> {
    pub fn check_deadline(&self) -> Result<(), DeadlineExceeded> {
        DeadlineExceeded::check(self.deadline, self.clock)
    }

    pub fn update_ranking(
        &mut self,
        keyed_requests: &KeyedRequests,
    ) -> Result<RankedIndex<'_>, DeadlineExceeded> {
        let Rankings {
            by_cache_key,
            use_count,
        } = &mut *self.rankings;
        if by_cache_key.len() >= MAX_RANKINGS
            && !by_cache_key.contains_key(&keyed_requests.cache_key)
        {
            let oldest = by_cache_key.values().map(|ranking| ranking.last_used).min();
            by_cache_key.retain(|_, ranking| Some(ranking.last_used) != oldest);
        }
        *use_count += 1;
        let ranking = by_cache_key
            .entry(keyed_requests.cache_key.clone())
            .or_default();
        ranking.last_used = *use_count;
        while let Some(NodeChange { version, name }) =
            self.node_index.get_next_change(ranking.checked_version)
        {
            let timeout_rank = Rank::Fails(Reverse(AllocationFailure::SelectorTimeout));
            let new = match ranking.has_selector_timeout {
                true => self.node_index.get(&name).map(|_| timeout_rank.clone()),
                false => rank_node(
                    self.node_index,
                    self.allocator,
                    &keyed_requests.pod_requests,
                    &name,
                ),
            };
            ranking.has_selector_timeout |= new == Some(timeout_rank);
            ranking.set_node_rank(
                &name,
                new.zip(
                    self.node_index
                        .get(&name)
                        .map(CpuRatio::from_free_resources),
                ),
            );
            ranking.checked_version = version;
            if version < self.node_index.version() {
                DeadlineExceeded::check(self.deadline, self.clock)?;
            }
        }
        Ok(RankedIndex {
            ranking,
            node_index: self.node_index,
        })
    }

    /// Does not create a ranking, because most pending pods need only the ranks of the few nodes
    /// that changed.
    pub fn get_node_rank(
        &mut self,
        keyed_requests: &KeyedRequests,
        name: &NodeName,
    ) -> Result<Option<Rank>, DeadlineExceeded> {
        if self
            .rankings
            .by_cache_key
            .contains_key(&keyed_requests.cache_key)
        {
            return Ok(self
                .update_ranking(keyed_requests)?
                .ranking
                .by_node
                .get(name)
                .map(|(rank, _)| rank.clone()));
        }
        Ok(rank_node(
            self.node_index,
            self.allocator,
            &keyed_requests.pod_requests,
            name,
        ))
    }
}

impl Ranking {
    fn set_node_rank(&mut self, name: &NodeName, entry: Option<(Rank, CpuRatio)>) {
        self.by_node
            .remove(name)
            .map(|(rank, cpu_ratio)| self.sorted.remove(&(rank, cpu_ratio, name.clone())));
        if let Some((rank, cpu_ratio)) = entry {
            self.by_node.insert(name.clone(), (rank.clone(), cpu_ratio));
            self.sorted.insert((rank, cpu_ratio, name.clone()));
        }
    }

    /// Among equally ranked nodes, picks the one whose ratio of free CPU to free GPUs is nearest to
    /// the pod's. Both resources then run out together, and neither is stranded.
    pub fn find_best_node(
        &self,
        requests: &ResourceList,
        is_eligible: impl Fn(&NodeName) -> bool,
    ) -> Option<RankedNode> {
        let (rank, _, first) = self.sorted.iter().find(|(.., name)| is_eligible(name))?;
        let Rank::Fits { size, .. } = rank else {
            return Some(RankedNode {
                rank: rank.clone(),
                node: first.clone(),
            });
        };
        let ideal = (
            rank.clone(),
            CpuRatio::from_resources(requests, *size),
            NodeName::default(),
        );
        let above = self
            .sorted
            .range(&ideal..)
            .take_while(|(entry_rank, ..)| entry_rank == rank)
            .find(|(.., name)| is_eligible(name));
        let below = self
            .sorted
            .range(..&ideal)
            .rev()
            .take_while(|(entry_rank, ..)| entry_rank == rank)
            .find(|(.., name)| is_eligible(name));
        let (.., nearest) = above
            .into_iter()
            .chain(below)
            .min_by_key(|(_, cpu_ratio, _)| cpu_ratio.0.abs_diff(ideal.1.0))?;
        Some(RankedNode {
            rank: rank.clone(),
            node: nearest.clone(),
        })
    }
}
