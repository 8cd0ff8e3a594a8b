//! CUDA graphs. Their allocation nodes get memory when the graph is uploaded or launched.

use alloc::{vec, vec::Vec};

use hashbrown::HashMap;

use super::caches::{Cache, CacheReservation};
use crate::{
    compute,
    cuda::{Device, MemoryProperties, OUT_OF_MEMORY, Stream},
    interpose::{Call, DriverResult, ForwardFn, Ptr, call_with_output},
    process::ProcessState,
};

/// What a graph allocates on one device.
#[derive(Clone, Copy, Default)]
pub struct GraphMemoryUsage {
    device: Device,
    /// The maximum, if the nodes run in insertion order.
    peak_bytes: u64,
    /// The sum, if no memory is reused.
    total_bytes: u64,
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[derive(Default)]
#[repr(C)]
struct AllocationNodeParams {
    properties: MemoryProperties,
    unused_fields: [u64; 11],
    bytes: u64,
    address: u64,
}

hooks! { CUDA:
    cuGraphInstantiate @ 10000 | cuGraphInstantiate_v2 @ 11000 =>
    (call, executable: Ptr<usize>, graph: usize, error_node: usize, log: usize, log_size: usize) {
        instantiate_graph(call, executable, graph, false)
    }
    cuGraphInstantiateWithFlags @ 11040 =>
    (call, executable: Ptr<usize>, graph: usize, flags: u64) {
        instantiate_graph(call, executable, graph, false)
    }
    cuGraphInstantiateWithParams @ 12000 | cuGraphInstantiateWithParams_ptsz @ 12000 =>
    (call, executable: Ptr<usize>, graph: usize, flags: Ptr<u64>) {
        const UPLOAD: u64 = 2;
        instantiate_graph(
            call,
            executable,
            graph,
            flags.read().is_some_and(|flags| flags & UPLOAD != 0),
        )
    }
    cuGraphExecDestroy @ 10000 => (call, executable: usize) {
        for gpu in &call.process.gpus {
            gpu.update_allocations(|table| table.graphs.remove(&executable));
        }
        call.forward()
    }
    cuGraphUpload @ 11010 | cuGraphUpload_ptsz @ 11010 =>
    (call, executable: usize, stream: Stream) {
        run_graph(call, executable, call.resolve_stream(stream))
    }
    cuGraphLaunch @ 10000 | cuGraphLaunch_ptsz @ 10000 =>
    (call, executable: usize, stream: Stream) {
        let stream = call.resolve_stream(stream);
        compute::throttle_launch(call.process, stream, executable, [0; 3], || {
            run_graph(call, executable, stream)
        })
    }
}

mod real {
    use super::{AllocationNodeParams, Stream};

    imports! { CUDA:
        pub fn cuGraphChildGraphNodeGetGraph(node: usize, graph: &mut usize);
        pub fn cuGraphExecDestroy(executable: usize);
        pub fn cuGraphGetNodes(graph: usize, nodes: *mut usize, node_count: &mut usize);
        pub fn cuGraphMemAllocNodeGetParams(node: usize, allocation: &mut AllocationNodeParams);
        pub fn cuGraphMemFreeNodeGetParams(node: usize, address: &mut u64);
        pub fn cuGraphNodeGetType(node: usize, kind: &mut u32);
        pub fn cuGraphUpload(executable: usize, stream: Stream);
    }
}

fn instantiate_graph(
    call: &Call<impl ForwardFn>,
    executable: Ptr<usize>,
    graph: usize,
    should_upload: bool,
) -> DriverResult {
    let mut analyzer = GraphAnalyzer::default();
    analyzer.visit_graph(graph)?;
    let usages: Vec<_> = analyzer
        .devices
        .into_values()
        .map(|(usage, _)| usage)
        .collect();
    let reservations =
        reserve_graph_memory(call.process, if should_upload { &usages } else { &[] })?;
    call.forward()?;
    let executable = executable.read().unwrap_or_default();
    commit_graph_memory(call.process, reservations, || {
        real::cuGraphExecDestroy(executable)
    })?;
    for usage in usages {
        if let Some(gpu) = call.process.find_gpu(usage.device)? {
            gpu.update_allocations(|table| table.graphs.insert(executable, usage));
        }
    }
    Ok(())
}

fn run_graph(call: &Call<impl ForwardFn>, executable: usize, stream: Stream) -> DriverResult {
    let gpus = call.process.gpus.iter();
    let usages: Vec<_> = gpus
        .filter_map(|gpu| gpu.update_allocations(|table| table.graphs.get(&executable).copied()))
        .collect();
    if usages.is_empty() || !stream.executes_work() {
        return call.forward();
    }
    let reservations = reserve_graph_memory(call.process, &usages)?;
    if !reservations
        .iter()
        .any(|cache_reservation| cache_reservation.is_partial)
    {
        return call
            .forward()
            .and(commit_graph_memory(call.process, reservations, || Ok(())));
    }
    // A launch cannot be rolled back. An upload allocates the same memory, and can.
    real::cuGraphUpload(executable, stream).and(commit_graph_memory(
        call.process,
        reservations,
        || Ok(()),
    ))?;
    call.forward()
}

fn reserve_graph_memory<'a>(
    process: &'a ProcessState,
    usages: &[GraphMemoryUsage],
) -> DriverResult<Vec<CacheReservation<'a>>> {
    let mut reservations = Vec::new();
    for GraphMemoryUsage {
        device,
        peak_bytes,
        total_bytes,
    } in usages
    {
        if let Some(gpu) = process.find_gpu(*device)? {
            gpu.update_allocations(|table| table.track_cache(Cache::Graphs(*device), false));
            reservations.push(CacheReservation::reserve(
                gpu,
                Cache::Graphs(*device),
                *peak_bytes,
                *total_bytes,
            )?);
        }
    }
    Ok(reservations)
}

fn commit_graph_memory(
    process: &ProcessState,
    reservations: Vec<CacheReservation>,
    roll_back: impl FnOnce() -> DriverResult,
) -> DriverResult {
    if reservations
        .into_iter()
        .map(CacheReservation::commit)
        .filter(|fits| !fits)
        .count()
        == 0
    {
        return Ok(());
    }
    let _ = roll_back();
    process.gpus.iter().for_each(|gpu| gpu.trim_caches(None));
    Err(OUT_OF_MEMORY)
}

#[derive(Default)]
struct GraphAnalyzer {
    /// Each device's usage, with the bytes that are live at this point of the traversal.
    devices: HashMap<Device, (GraphMemoryUsage, u64)>,
    live_allocations: HashMap<u64, (Device, u64)>,
}

impl GraphAnalyzer {
    fn visit_graph(&mut self, graph: usize) -> DriverResult {
        const CHILD_GRAPH: u32 = 4;
        const ALLOCATION: u32 = 10;
        const FREE: u32 = 11;
        let mut node_count = call_with_output(|node_count| {
            real::cuGraphGetNodes(graph, core::ptr::null_mut(), node_count)
        })?;
        let mut nodes = vec![0; node_count];
        if node_count > 0 {
            real::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut node_count)?;
        }
        for node in nodes {
            // Some CUDA versions fail this query for a conditional node, which cannot allocate.
            match call_with_output(|kind| real::cuGraphNodeGetType(node, kind)) {
                Ok(CHILD_GRAPH) => self.visit_graph(call_with_output(|child| {
                    real::cuGraphChildGraphNodeGetGraph(node, child)
                })?)?,
                Ok(ALLOCATION) => self.visit_allocation_node(call_with_output(|parameters| {
                    real::cuGraphMemAllocNodeGetParams(node, parameters)
                })?),
                Ok(FREE) => self.visit_free_node(call_with_output(|address| {
                    real::cuGraphMemFreeNodeGetParams(node, address)
                })?),
                _ => {}
            }
        }
        Ok(())
    }

    fn visit_allocation_node(
        &mut self,
        AllocationNodeParams {
            properties,
            bytes,
            address,
            ..
        }: AllocationNodeParams,
    ) {
        let Some(device) = properties.location.device() else {
            return;
        };
        let (usage, live_bytes) = self.devices.entry(device).or_default();
        *live_bytes = live_bytes.saturating_add(bytes);
        *usage = GraphMemoryUsage {
            device,
            peak_bytes: usage.peak_bytes.max(*live_bytes),
            total_bytes: usage.total_bytes.saturating_add(bytes),
        };
        self.live_allocations.insert(address, (device, bytes));
    }

    fn visit_free_node(&mut self, address: u64) {
        if let Some((device, bytes)) = self.live_allocations.remove(&address) {
            self.devices
                .entry(device)
                .and_modify(|(_, live_bytes)| *live_bytes = live_bytes.saturating_sub(bytes));
        }
    }
}
