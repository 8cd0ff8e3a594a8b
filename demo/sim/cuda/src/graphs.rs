//! Graphs. Their nodes run in insertion order.

use std::collections::HashMap;

use crate::{
    export::*, memory::MAX_BYTES, pools::CHUNK_BYTES, process::ProcessState, vmm::MemoryProperties,
};

#[derive(Clone, Copy)]
pub enum Node {
    Kernel {
        nanoseconds: u64,
    },
    Allocation {
        device: Option<usize>,
        bytes: u64,
        address: Handle,
    },
    Free(Handle),
    EventRecord,
}

/// The device and the size of each allocation, keyed by address.
type Allocations = HashMap<Handle, (usize, u64)>;

#[derive(Default)]
pub struct Graphs {
    nodes_by_graph: HashMap<Handle, Vec<Handle>>,
    nodes: HashMap<Handle, Node>,
    executables: HashMap<Handle, Vec<Node>>,
    /// The allocations that launches have not freed.
    allocations: Allocations,
    /// Keyed by device.
    reserved_bytes: HashMap<usize, u64>,
}

struct UploadedGraph {
    duration_ns: u64,
    /// The allocations that would be live after a launch.
    allocations: Allocations,
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[repr(C)]
struct AllocationNodeParams {
    properties: MemoryProperties,
    unused_fields: [u64; 11],
    bytes: u64,
    address: Handle,
}

fn get_used_bytes(allocations: &Allocations, device: usize) -> u64 {
    allocations
        .values()
        .filter(|(owner, _)| *owner == device)
        .map(|(_, bytes)| bytes)
        .sum()
}

impl Graphs {
    pub fn free_address(&mut self, address: Handle) -> CudaResult {
        self.allocations
            .remove(&address)
            .map(drop)
            .ok_or(INVALID_VALUE)
    }

    fn get_node(&self, handle: Handle) -> CudaResult<Node> {
        self.nodes.get(&handle).copied().ok_or(INVALID_VALUE)
    }
}

impl ProcessState {
    pub fn create_graph(&mut self, nodes: Vec<Node>) -> CudaResult<Handle> {
        let graph = self.allocate_handle();
        self.graphs.nodes_by_graph.insert(graph, Vec::new());
        nodes
            .into_iter()
            .try_for_each(|node| self.add_node(graph, node).map(drop))
            .map(|()| graph)
    }

    fn add_node(&mut self, graph: Handle, node: Node) -> CudaResult<Handle> {
        let handle = self.allocate_handle();
        self.graphs
            .nodes_by_graph
            .get_mut(&graph)
            .ok_or(INVALID_VALUE)?
            .push(handle);
        self.graphs.nodes.insert(handle, node);
        Ok(handle)
    }

    fn instantiate_graph(&mut self, graph: Handle) -> CudaResult<Handle> {
        let nodes = self
            .graphs
            .nodes_by_graph
            .get(&graph)
            .ok_or(INVALID_VALUE)?
            .iter()
            .map(|node| self.graphs.nodes[node])
            .collect();
        let executable = self.allocate_handle();
        self.graphs.executables.insert(executable, nodes);
        Ok(executable)
    }

    /// Reserves the memory that a launch of `executable` needs.
    fn upload_graph(&mut self, executable: Handle) -> CudaResult<UploadedGraph> {
        let Graphs {
            executables,
            allocations,
            reserved_bytes,
            ..
        } = &mut self.graphs;
        let mut duration_ns = 0;
        let mut allocations = allocations.clone();
        let mut peaks = HashMap::new();
        for node in executables.get(&executable).ok_or(INVALID_VALUE)? {
            match *node {
                Node::Kernel { nanoseconds } => duration_ns += nanoseconds,
                Node::Allocation {
                    device: Some(device),
                    bytes,
                    address,
                } => {
                    allocations.insert(address, (device, bytes));
                    let peak = peaks.entry(device).or_default();
                    *peak = get_used_bytes(&allocations, device).max(*peak);
                }
                Node::Free(address) => _ = allocations.remove(&address),
                Node::Allocation { device: None, .. } | Node::EventRecord => {}
            }
        }
        for (device, peak) in peaks {
            let held_bytes = reserved_bytes.entry(device).or_default();
            self.devices[device].resize_allocation(
                held_bytes,
                peak.next_multiple_of(CHUNK_BYTES).max(*held_bytes),
            )?;
        }
        Ok(UploadedGraph {
            duration_ns,
            allocations,
        })
    }
}

exports! {
    cuGraphCreate @ 10000 => (process, graph: Output<Handle>, _flags: u32) {
        write_output(graph, process.create_graph(Vec::new())?)
    }
    cuGraphDestroy @ 10000 => (process, graph: Handle) {
        for node in process.graphs.nodes_by_graph.remove(&graph).ok_or(INVALID_VALUE)? {
            process.graphs.nodes.remove(&node);
        }
        Ok(())
    }
    cuGraphAddMemAllocNode @ 11040 => (
        process, node: Output<Handle>, graph: Handle, _dependencies: usize, _count: usize,
        parameters: Output<AllocationNodeParams>
    ) {
        let parameters = parameters.ok_or(INVALID_VALUE)?;
        let device = process.resolve_location(Some(&parameters.properties))?;
        let bytes = parameters.bytes.min(MAX_BYTES);
        parameters.address = process.allocate_handle();
        write_output(
            node,
            process.add_node(
                graph,
                Node::Allocation {
                    device,
                    bytes,
                    address: parameters.address,
                },
            )?,
        )
    }
    cuGraphAddMemFreeNode @ 11040 => (
        process, node: Output<Handle>, graph: Handle, _dependencies: usize, _count: usize,
        address: Handle
    ) {
        write_output(node, process.add_node(graph, Node::Free(address))?)
    }

    cuGraphGetNodes @ 10000 => (process, graph: Handle, list: *mut Handle, count: Output<usize>) {
        let (nodes, count) = process
            .graphs
            .nodes_by_graph
            .get(&graph)
            .zip(count)
            .ok_or(INVALID_VALUE)?;
        *count = if list.is_null() {
            nodes.len()
        } else {
            nodes.len().min(*count)
        };
        if !list.is_null() {
            // SAFETY: the CUDA API requires the caller to pass a buffer for `count` handles.
            unsafe { list.copy_from_nonoverlapping(nodes.as_ptr(), *count) };
        }
        Ok(())
    }
    cuGraphNodeGetType @ 10000 => (process, node: Handle, kind: Output<u32>) {
        write_output(kind, match process.graphs.get_node(node)? {
            Node::Kernel { .. } => 0,
            Node::EventRecord => 7,
            Node::Allocation { .. } => 10,
            Node::Free(_) => 11,
        })
    }
    cuGraphMemAllocNodeGetParams @ 11040 =>
    (process, node: Handle, output: Output<AllocationNodeParams>) {
        let Node::Allocation {
            device,
            bytes,
            address,
        } = process.graphs.get_node(node)?
        else {
            return Err(INVALID_VALUE);
        };
        write_output(
            output,
            AllocationNodeParams {
                properties: MemoryProperties::from_device(device),
                unused_fields: [0; _],
                bytes,
                address,
            },
        )
    }
    cuGraphMemFreeNodeGetParams @ 11040 => (process, node: Handle, output: Output<Handle>) {
        let Node::Free(address) = process.graphs.get_node(node)? else { return Err(INVALID_VALUE) };
        write_output(output, address)
    }

    cuGraphInstantiateWithFlags @ 11040 =>
    (process, executable: Output<Handle>, graph: Handle, _flags: u64) {
        write_output(executable, process.instantiate_graph(graph)?)
    }
    cuGraphInstantiateWithParams @ 12000 | cuGraphInstantiateWithParams_ptsz @ 12000 =>
    (process, output: Output<Handle>, graph: Handle, flags: Option<&u64>) {
        const UPLOAD: u64 = 2;
        let flags = flags.ok_or(INVALID_VALUE)?;
        let executable = process.instantiate_graph(graph)?;
        (flags & UPLOAD != 0).then(|| process.upload_graph(executable)).transpose()?;
        write_output(output, executable)
    }
    cuGraphExecDestroy @ 10000 => (process, executable: Handle) {
        process.graphs.executables.remove(&executable).map(drop).ok_or(INVALID_VALUE)
    }
    cuGraphUpload @ 11010 | cuGraphUpload_ptsz @ 11010 =>
    (process, executable: Handle, stream: Handle) {
        process
            .resolve_stream(stream)
            .and_then(|_| process.upload_graph(executable))
            .map(drop)
    }
    cuGraphLaunch @ 10000 | cuGraphLaunch_ptsz @ 10000 =>
    (process, executable: Handle, stream: Handle) {
        let stream = Some(process.resolve_stream(stream)?)
            .filter(|stream| !process.captures.contains_key(stream));
        let device = stream.ok_or(CAPTURE_UNSUPPORTED)?.device;
        let UploadedGraph {
            duration_ns,
            allocations,
        } = process.upload_graph(executable)?;
        process.graphs.allocations = allocations;
        process.submit(device, duration_ns)
    }

    cuDeviceGetGraphMemAttribute @ 11040 =>
    (process, device: i32, attribute: u32, value: Output<u64>) {
        process.get_device(device)?;
        write_output(
            value,
            match attribute {
                0 => get_used_bytes(&process.graphs.allocations, device as usize),
                2 => process
                    .graphs
                    .reserved_bytes
                    .get(&(device as usize))
                    .copied()
                    .unwrap_or_default(),
                _ => return Err(INVALID_VALUE),
            },
        )
    }
    cuDeviceGraphMemTrim @ 11040 => (process, device: i32) {
        process.check_not_capturing()?;
        process.get_device(device)?;
        let device = device as usize;
        let Graphs {
            allocations,
            reserved_bytes,
            ..
        } = &mut process.graphs;
        process.devices[device].resize_allocation(
            reserved_bytes.entry(device).or_default(),
            get_used_bytes(allocations, device).next_multiple_of(CHUNK_BYTES),
        )
    }
}
