//! A model-based test: random calls of every allocation API from several processes, with errors,
//! forks and kills. After each call, the claim's charged memory must equal the simulator's count.

use std::collections::BTreeMap;

use fastrand::Rng;
use kerf_tests::{
    container::{Host, MIB},
    cuda_client::{
        CudaClient, OUT_OF_MEMORY, format_allocation_properties, format_array_descriptor,
        format_launch_request,
    },
    machine::Machine,
    wait::wait_until,
};

const LIMIT_MIB: u64 = 2048;
/// The distance between the addresses of VMM mappings.
const MAPPING_STRIDE: u64 = 1 << 32;

/// The kinds of handle that a process holds. Some handles are stale, as in a program with bugs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum HandleKind {
    Pointer,
    Array,
    Pool,
    Physical,
    Mapping,
    Module,
    Graph,
    Context,
}

#[derive(Clone, Copy)]
struct Resource {
    handle: u64,
    bytes: u64,
}

struct GeneratedCall {
    line: String,
    /// The kind of handle that the call returns, if any.
    kind: Option<HandleKind>,
}

struct TestProcess {
    client: CudaClient,
    primary_context: u64,
    stream: u64,
    handles: BTreeMap<HandleKind, Vec<Resource>>,
}

impl TestProcess {
    fn start(mut client: CudaClient) -> Option<Self> {
        client.call_ok("cuInit 0");
        let mut process = Self {
            client,
            primary_context: 0,
            stream: 0,
            handles: BTreeMap::new(),
        };
        process.retain_context().then_some(process)
    }

    /// Returns false if the limit leaves no memory for a context.
    fn retain_context(&mut self) -> bool {
        let Ok(context) = self.client.call("cuDevicePrimaryCtxRetain & 0") else {
            return false;
        };
        self.primary_context = context[0];
        self.client
            .call_ok(&format!("cuCtxSetCurrent {}", self.primary_context));
        self.stream = self.client.call_ok("cuStreamCreate & 0");
        true
    }

    fn pick_handle(&mut self, kind: HandleKind, rng: &mut Rng, should_remove: bool) -> Resource {
        let handles = self.handles.entry(kind).or_default();
        match rng.choice(0..handles.len()) {
            Some(index) if should_remove && rng.u8(..20) > 0 => handles.swap_remove(index),
            Some(index) => handles[index],
            None => Resource {
                handle: 12345,
                bytes: MIB,
            },
        }
    }

    fn capture_graph(&mut self, rng: &mut Rng, bytes: u64) -> String {
        let stream = self.stream;
        self.client
            .call_ok(&format!("cuStreamBeginCapture_v2 {stream} 0"));
        for _ in 0..rng.u8(1..4) {
            let Ok(address) = self
                .client
                .call(&format!("cuMemAllocAsync & {bytes} {stream}"))
            else {
                continue;
            };
            if rng.u8(..8) == 0
                || self
                    .client
                    .call(&format!("cuMemFreeAsync {} {stream}", address[0]))
                    .is_err()
            {
                self.handles
                    .entry(HandleKind::Pointer)
                    .or_default()
                    .push(Resource {
                        handle: address[0],
                        bytes,
                    });
            }
        }
        let graph = self
            .client
            .call_ok(&format!("cuStreamEndCapture {stream} &"));
        format!(
            "cuGraphInstantiateWithParams & {graph} [{}]",
            rng.u8(..2) * 2
        )
    }

    fn generate_call(&mut self, rng: &mut Rng, bytes: u64) -> GeneratedCall {
        let stream = [0, self.stream][rng.usize(..2)];
        let suffix = ["", "_ptsz"][rng.usize(..2)];
        let location = format_allocation_properties((rng.u8(..8) > 0).then_some(0));
        let side = bytes.isqrt();
        let choice = rng.u8(..100);
        let mut pick = |kind| self.pick_handle(kind, rng, false);
        let (line, kind) = match choice {
            0..6 => (format!("cuMemAlloc_v2 & {bytes}"), HandleKind::Pointer),
            6..8 => (
                format!("cuMemAllocManaged & {bytes} 1"),
                HandleKind::Pointer,
            ),
            8..10 => (
                format!("cuMemAllocPitch_v2 & & {side} {side} 4"),
                HandleKind::Pointer,
            ),
            10..16 => (
                format!("cuMemAllocAsync{suffix} & {bytes} {stream}"),
                HandleKind::Pointer,
            ),
            16..20 => (
                format!(
                    "cuMemAllocFromPoolAsync{suffix} & {bytes} {} {stream}",
                    pick(HandleKind::Pool).handle
                ),
                HandleKind::Pointer,
            ),
            20 => (format!("cuMemPoolCreate & {location}"), HandleKind::Pool),
            21..25 => (
                format!("cuMemCreate & {bytes} {location} 0"),
                HandleKind::Physical,
            ),
            25 => (
                format!(
                    "cuMemRetainAllocationHandle & {}",
                    pick(HandleKind::Mapping).handle
                ),
                HandleKind::Physical,
            ),
            26 => (
                format!(
                    "cuArrayCreate_v2 & {}",
                    format_array_descriptor(&[side, side])
                ),
                HandleKind::Array,
            ),
            27 => (
                format!(
                    "cuMipmappedArrayCreate & {} 3",
                    format_array_descriptor(&[side, side / 4, 2])
                ),
                HandleKind::Array,
            ),
            28 => (format!("cuModuleLoadData & '{bytes}"), HandleKind::Module),
            29 => (self.capture_graph(rng, bytes), HandleKind::Graph),
            30 => ("cuCtxCreate_v2 & 0 0".into(), HandleKind::Context),
            _ => {
                return GeneratedCall {
                    line: self.generate_other_call(choice, rng, stream, suffix),
                    kind: None,
                };
            }
        };
        GeneratedCall {
            line,
            kind: Some(kind),
        }
    }

    fn generate_other_call(
        &mut self,
        choice: u8,
        rng: &mut Rng,
        stream: u64,
        suffix: &str,
    ) -> String {
        let address = rng.u64(1..1 << 20) * MAPPING_STRIDE;
        let mut pick = |kind, should_remove| self.pick_handle(kind, rng, should_remove);
        match choice {
            31..44 => format!("cuMemFree_v2 {}", pick(HandleKind::Pointer, true).handle),
            44..57 => format!(
                "cuMemFreeAsync{suffix} {} {stream}",
                pick(HandleKind::Pointer, true).handle
            ),
            57..64 => format!("cuMemRelease {}", pick(HandleKind::Physical, true).handle),
            64..68 => {
                let Resource { handle, bytes } = pick(HandleKind::Physical, false);
                self.handles
                    .entry(HandleKind::Mapping)
                    .or_default()
                    .push(Resource {
                        handle: address,
                        bytes,
                    });
                format!("cuMemMap {address} {bytes} 0 {handle} 0")
            }
            68..74 => {
                let Resource {
                    handle: address,
                    bytes,
                } = pick(HandleKind::Mapping, true);
                format!("cuMemUnmap {address} {bytes}")
            }
            74..78 => format!("cuArrayDestroy {}", pick(HandleKind::Array, true).handle),
            78..80 => format!("cuModuleUnload {}", pick(HandleKind::Module, true).handle),
            80 => format!("cuMemPoolDestroy {}", pick(HandleKind::Pool, true).handle),
            81 => format!("cuMemPoolTrimTo {} 0", pick(HandleKind::Pool, false).handle),
            82 => format!(
                "cuMemPoolSetAttribute {} 4 [{address}]",
                pick(HandleKind::Pool, false).handle
            ),
            83 => format!(
                "cuDeviceSetMemPool 0 {}",
                pick(HandleKind::Pool, false).handle
            ),
            84..87 => format!(
                "cuGraphLaunch{suffix} {} {stream}",
                pick(HandleKind::Graph, false).handle
            ),
            87 => format!(
                "cuGraphExecDestroy {}",
                pick(HandleKind::Graph, true).handle
            ),
            88 => "cuDeviceGraphMemTrim 0".into(),
            89..92 => format!("cuCtxDestroy_v2 {}", pick(HandleKind::Context, true).handle),
            92..94 => format_launch_request(pick(HandleKind::Module, false).handle, stream, 10),
            _ => "cuCtxSynchronize".into(),
        }
    }

    fn get_charged_bytes(&mut self) -> u64 {
        let memory_info = self.client.call("cuMemGetInfo_v2 & &").unwrap();
        memory_info[1] - memory_info[0]
    }
}

fn run_model(seed: u64, gpu: &str) {
    let machine = Machine::new(gpu);
    let mut rng = Rng::with_seed(seed);
    for call in [
        "cuMemAlloc_v2",
        "cuMemAllocAsync",
        "cuMemFreeAsync",
        "cuMemCreate",
        "cuMemRelease",
        "cuMemUnmap",
        "cuMemPoolDestroy",
    ] {
        machine.run_simulator(&format!("fail {call} {}", rng.u8(7..20)));
    }
    let container = machine.create_share_container(LIMIT_MIB, 90);
    let gpu_state = machine.open_shared_state(0);
    let mut processes = Vec::<TestProcess>::new();
    let mut counts_by_function = BTreeMap::<String, [u32; 2]>::new();
    for step in 0..50_000 {
        match rng.u16(..1000) {
            _ if processes.is_empty() => {
                processes.extend(TestProcess::start(container.start_uninitialized_client()))
            }
            0..5 if processes.len() < 3 => {
                processes.extend(TestProcess::start(container.start_uninitialized_client()))
            }
            5..8 => {
                drop(processes.swap_remove(rng.usize(..processes.len())));
                processes.iter_mut().for_each(|process| {
                    _ = wait_until(
                        || process.get_charged_bytes(),
                        |bytes| *bytes == gpu_state.used_bytes(),
                    )
                });
            }
            8 => assert!(processes[0].client.call("fork cuMemAlloc_v2 & 1").is_err()),
            9 => {
                processes[0].client.call_ok("cuDevicePrimaryCtxReset_v2 0");
                if !processes[0].retain_context() {
                    processes.clear();
                }
            }
            _ => {}
        }
        let Some(process) = rng.choice(&mut processes[..]) else {
            continue;
        };
        let bytes = if rng.bool() {
            rng.u64(1..200) * 2 * MIB
        } else {
            rng.u64(1..4 * MIB)
        };
        let GeneratedCall { line, kind } = process.generate_call(&mut rng, bytes);
        let reply = process.client.call(&line);
        let name = line.split([' ', '_']).next().unwrap();
        if let (Ok(outputs), Some(kind)) = (&reply, kind) {
            process.handles.entry(kind).or_default().push(Resource {
                handle: outputs[0],
                bytes,
            });
        }

        if name == "cuCtxDestroy" {
            process
                .client
                .call_ok(&format!("cuCtxSetCurrent {}", process.primary_context));
        }

        let expected_bytes = gpu_state.used_bytes();
        let context = format!("seed {seed}, step {step}: `{line}` gave {reply:?}");
        assert_eq!(process.get_charged_bytes(), expected_bytes, "{context}");
        assert!(
            name != "cuMemAlloc"
                || reply != Err(OUT_OF_MEMORY)
                || expected_bytes + bytes + 2 * MIB > LIMIT_MIB * MIB,
            "{context}"
        );
        let [success_count, refusal_count] = counts_by_function.entry(name.into()).or_default();
        *success_count += u32::from(reply.is_ok());
        *refusal_count += u32::from(reply == Err(OUT_OF_MEMORY));
    }
    assert!(
        counts_by_function
            .values()
            .all(|[success_count, _]| *success_count > 0),
        "{counts_by_function:?}"
    );
    assert!(
        counts_by_function
            .values()
            .filter(|[_, refusal_count]| *refusal_count > 0)
            .count()
            >= 12,
        "{counts_by_function:?}"
    );

    drop(processes);
    let mut last_process = TestProcess::start(container.start_uninitialized_client()).unwrap();
    wait_until(
        || last_process.get_charged_bytes(),
        |bytes| *bytes == gpu_state.used_bytes(),
    );
}

#[test]
fn charged_memory_matches_the_simulator() {
    run_model(1, "t4");
}

#[test]
fn charged_memory_matches_the_simulator_on_the_old_driver() {
    run_model(2, "v100");
}
