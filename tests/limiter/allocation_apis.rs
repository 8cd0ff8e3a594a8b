//! Every allocation API is charged, fails beyond the limit, and is released when freed.

use kerf_tests::{
    container::{Container, Host, MIB},
    cuda_client::{
        CudaClient, OUT_OF_MEMORY, format_allocation_properties, format_array_descriptor,
        format_launch_request,
    },
    machine::Machine,
    wait::wait_until,
};

const GIB: u64 = 1024 * MIB;

#[test]
fn each_allocation_api_is_charged_limited_and_released() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(2048, 0);
    let gpu_state = machine.open_shared_state(0);
    let mut client = container.start_client();
    let device = format_allocation_properties(Some(0));
    let baseline_bytes = gpu_state.used_bytes();
    let pool = client.call_ok(&format!("cuMemPoolCreate & {device}"));
    for (allocate_call, free_function) in [
        (format!("cuMemAlloc_v2 & {GIB}"), "cuMemFree_v2"),
        (format!("cuMemAlloc_v2 & {GIB}"), "cuMemFreeAsync"),
        (format!("cuMemAllocManaged & {GIB} 1"), "cuMemFree_v2"),
        (
            format!("cuMemAllocPitch_v2 & & 1 {} 4", GIB / 512),
            "cuMemFree_v2",
        ),
        (format!("cuMemAllocAsync & {GIB} 0"), "cuMemFreeAsync"),
        (format!("cuMemAllocAsync_ptsz & {GIB} 0"), "cuMemFree_v2"),
        (
            format!("cuMemAllocFromPoolAsync & {GIB} {pool} 0"),
            "cuMemFreeAsync_ptsz",
        ),
        (
            format!("cuMemAllocFromPoolAsync_ptsz & {GIB} {pool} 0"),
            "cuMemFreeAsync",
        ),
        (format!("cuMemCreate & {GIB} {device} 0"), "cuMemRelease"),
        (
            format!(
                "cuArrayCreate_v2 & {}",
                format_array_descriptor(&[32 << 10, 32 << 10])
            ),
            "cuArrayDestroy",
        ),
        (
            format!(
                "cuArray3DCreate_v2 & {}",
                format_array_descriptor(&[1024; 3])
            ),
            "cuArrayDestroy",
        ),
        (
            format!(
                "cuMipmappedArrayCreate & {} 4",
                format_array_descriptor(&[1024; 3])
            ),
            "cuMipmappedArrayDestroy",
        ),
    ] {
        let handle = client.call_ok(&allocate_call);
        assert_eq!(
            client.get_free_mib(),
            2048 - gpu_state.used_bytes().div_ceil(MIB),
            "{allocate_call}"
        );
        assert_eq!(
            client.call(&allocate_call),
            Err(OUT_OF_MEMORY),
            "{allocate_call}"
        );
        client.call_ok(&format!("{free_function} {handle}"));
        client.call_ok("cuCtxSynchronize");
        assert_eq!(
            (gpu_state.used_bytes(), client.get_free_mib()),
            (baseline_bytes, 2048 - baseline_bytes / MIB),
            "{allocate_call}"
        );
    }
    assert!(gpu_state.peak_bytes() <= 2 * GIB);
    assert_eq!(
        client.call(&format!("cuMemAlloc_v2 & {}", u64::MAX)),
        Err(OUT_OF_MEMORY)
    );
}

#[test]
fn allocations_of_unknown_size_are_measured_and_rolled_back() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(1024, 0);
    let gpu_state = machine.open_shared_state(0);
    let mut client = container.start_client();
    let free_mib = client.get_free_mib();
    for call in [
        format!("cuModuleLoadData & '{GIB}"),
        // Nearly all padding.
        format!(
            "cuArray3DCreate_v2 & {}",
            format_array_descriptor(&[1, 4, 1 << 20])
        ),
        format!("cuCtxSetLimit 0 {}", 64 << 10),
        format!("cuCtxSetLimit 2 {GIB}"),
    ] {
        assert_eq!(
            (client.call(&call), client.get_free_mib()),
            (Err(OUT_OF_MEMORY), free_mib),
            "{call}"
        );
        assert_eq!(gpu_state.used_bytes() / MIB, 1024 - free_mib);
    }
    let module = client.call_ok(&format!("cuModuleLoadData & '{}", 100 * MIB));
    assert_eq!(client.get_free_mib(), free_mib - 100);
    client.call_ok(&format!("cuModuleUnload {module}"));
    assert_eq!(client.get_free_mib(), free_mib);
}

#[test]
fn lazily_loaded_code_is_charged_without_a_further_call() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(1024, 0);
    let mut lazy_client = container.start_client();
    let mut observer = container.start_client();
    let library = lazy_client.call_ok(&format!("cuLibraryLoadData & '{} 0 0 0 0 0 0", 300 * MIB));
    let free_mib = observer.get_free_mib();
    lazy_client.call_ok(&format_launch_request(library, 0, 1));
    wait_until(
        || observer.get_free_mib(),
        |current_mib| *current_mib == free_mib - 300,
    );
}

#[test]
fn contexts_are_charged_and_release_their_allocations() {
    let machine = Machine::new("h100");
    let container = machine.create_share_container(1400, 0);
    let gpu_state = machine.open_shared_state(0);
    let mut client = container.start_client();
    let free_mib = client.get_free_mib();
    assert_eq!((1400 - free_mib) * MIB, gpu_state.used_bytes());

    let second_context = client.call_ok("cuCtxCreate_v4 & 0 0 0");
    client.allocate(100).unwrap();
    assert_eq!(client.call("cuCtxCreate_v2 & 0 0"), Err(OUT_OF_MEMORY));
    client.call_ok(&format!("cuCtxDestroy_v2 {second_context}"));
    assert_eq!(client.get_free_mib(), free_mib);

    client.allocate(500).unwrap();
    client.use_device(0);
    client.call_ok("cuDevicePrimaryCtxRelease_v2 0");
    assert_eq!(client.get_free_mib(), free_mib - 500, "one retain is left");
    client.call_ok("cuDevicePrimaryCtxReset_v2 0");
    client.use_device(0);
    assert_eq!(client.get_free_mib(), free_mib);
    assert!(gpu_state.peak_bytes() <= 1400 * MIB);
}

#[test]
fn green_context_is_charged_for_the_primary_context() {
    let machine = Machine::new("h100");
    let container = machine.create_share_container(1400, 0);
    let mut observer = container.start_client();
    let mut green_client = container.start_uninitialized_client();
    let free_mib = observer.get_free_mib();
    green_client.call_ok("cuInit 0");
    let context = green_client.call_ok("cuGreenCtxCreate & 0 0 1");
    assert_eq!(1400 - observer.get_free_mib(), 2 * (1400 - free_mib));
    green_client.call_ok(&format!("cuGreenCtxDestroy {context}"));
    assert_eq!(observer.get_free_mib(), free_mib);
}

#[test]
fn physical_memory_is_charged_until_released_and_unmapped() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(2048, 0);
    let mut client = container.start_client();
    let mut observer = container.start_client();
    let free_mib = observer.get_free_mib();
    let address = client.call_ok(&format!("cuMemAddressReserve & {GIB} 0 0 0"));
    let handle = client.call_ok(&format!(
        "cuMemCreate & {GIB} {} 0",
        format_allocation_properties(Some(0))
    ));
    for call in [
        format!("cuMemMap {address} {GIB} 0 {handle} 0"),
        format!("cuMemRelease {handle}"),
        format!("cuMemRetainAllocationHandle & {}", address + MIB),
        format!("cuMemUnmap {address} {GIB}"),
    ] {
        client.call_ok(&call);
        assert_eq!(observer.get_free_mib(), free_mib - 1024, "{call}");
    }
    client.call_ok(&format!("cuMemRelease {handle}"));
    assert_eq!(observer.get_free_mib(), free_mib);
}

#[test]
fn allocation_without_a_context_charges_only_the_specified_device() {
    let machine = Machine::new("t4:2");
    let container = Container::new(
        &machine,
        &[&machine.create_claim(&[(0, 2048, 0), (1, 2048, 0)])],
    );
    let mut client = container.start_client();
    let free_mib = client.get_free_mib();
    client.call_ok(&format!(
        "thread cuMemCreate & {} {} 0",
        8 * GIB,
        format_allocation_properties(None)
    ));
    client.call_ok(&format!(
        "thread cuMemCreate & {GIB} {} 0",
        format_allocation_properties(Some(1))
    ));
    assert_eq!(client.get_free_mib(), free_mib);
    client.use_device(1);
    assert_eq!(client.get_free_mib(), free_mib - 1024);
}

#[test]
fn idle_pool_memory_is_reused_and_trimmed_near_the_limit() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(2048, 0);
    let gpu_state = machine.open_shared_state(0);
    let mut client = container.start_client();
    let pool = client.call_ok("cuDeviceGetDefaultMemPool & 0");
    let stream = client.call_ok("cuStreamCreate & 0");
    client.call_ok(&format!("cuMemPoolSetAttribute {pool} 4 [{}]", u64::MAX));
    for _ in 0..3 {
        let address = client.call_ok(&format!("cuMemAllocAsync & {} 0", 1536 * MIB));
        client.call_ok(&format!("cuMemFreeAsync {address} 0"));
    }
    assert!(gpu_state.peak_bytes() <= 2 * GIB);
    // Another stream cannot reuse that memory before a synchronization.
    assert_eq!(
        client.call(&format!("cuMemAllocAsync & {GIB} {stream}")),
        Err(OUT_OF_MEMORY)
    );
    assert!(gpu_state.used_bytes() <= 2 * GIB);
    client.call_ok("cuCtxSynchronize");
    assert!(client.get_free_mib() < 512);
    client.allocate(1536).unwrap();
}

#[test]
fn graph_is_charged_its_peak_usage_at_launch_or_upload() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(2048, 0);
    let gpu_state = machine.open_shared_state(0);
    let mut client = container.start_client();
    let stream = client.call_ok("cuStreamCreate & 0");
    let free_mib = client.get_free_mib();
    let allocate_temporaries = |bytes: u64| {
        move |client: &mut CudaClient| {
            for _ in 0..5 {
                let address = client.call_ok(&format!("cuMemAllocAsync & {bytes} {stream}"));
                client.call_ok(&format!("cuMemFreeAsync {address} {stream}"));
            }
        }
    };
    let [small_graph, oversized_graph] =
        [GIB, 3 * GIB].map(|bytes| client.capture_graph(stream, allocate_temporaries(bytes)));
    assert_eq!(client.get_free_mib(), free_mib);
    for call in [
        "cuGraphLaunch",
        "cuGraphLaunch_ptsz",
        "cuGraphUpload",
        "cuGraphUpload_ptsz",
    ] {
        assert_eq!(
            client.call(&format!("{call} {oversized_graph} {stream}")),
            Err(OUT_OF_MEMORY)
        );
        client.call_ok(&format!("{call} {small_graph} {stream}"));
        assert_eq!(client.get_free_mib(), free_mib - 1024);
    }
    client
        .allocate(1536)
        .expect("the graphs' idle memory is trimmed");
    assert!(gpu_state.peak_bytes() <= 2 * GIB);
}
