//! Every kind of symbol lookup returns the hook, with the signature that the caller expects.

use kerf_tests::{
    c_programs::StubDriver,
    command::run_command,
    container::{Host, MIB},
    cuda_client::OUT_OF_MEMORY,
    machine::Machine,
};

const OVERSIZED_BYTES: u64 = 8192 * MIB;

#[test]
fn linked_program_is_limited() {
    let driver = StubDriver::new("");
    let workload = driver.compile("workload.c", "workload", "-l:libcuda.so.1");
    let allocate = |mib| {
        run_command(
            driver
                .create_share_container(4096, 0)
                .build_command(&workload)
                .args(["allocate", mib]),
        )
    };
    assert_eq!([allocate("4096"), allocate("4098")], ["0", "2"]);
}

#[test]
fn proc_address_returns_the_hook_for_each_version_and_stream_variant() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(4096, 50);
    let mut client = container.start_client();
    for lookup in ["13000@0", "11030@0@old", "13000@2", "12000@2@old"] {
        for call in ["cuMemAlloc", "cuMemAllocAsync", "cuMemAllocManaged"] {
            assert_eq!(
                client.call(&format!("{call}@{lookup} & {OVERSIZED_BYTES} 0")),
                Err(OUT_OF_MEMORY),
                "{call}@{lookup}"
            );
        }
    }
    // Only the version's own `device` argument is 0, so a hook with another signature would fail.
    for call in [
        "cuCtxCreate@3020@0 & 9 0 9 9",
        "cuCtxCreate@11040@0 & 9 9 9 0",
        "cuCtxCreate@13000@0 & 9 9 0 9",
    ] {
        let free_mib = client.get_free_mib();
        client.call_ok(call);
        assert!(client.get_free_mib() < free_mib, "{call}");
    }
    // The per-thread default stream is being captured, so an allocation on it is not charged yet.
    client.call_ok("cuStreamBeginCapture@13000@2 0 2");
    client.call_ok(&format!("cuMemAllocAsync@13000@2 & {OVERSIZED_BYTES} 0"));
    assert_eq!(
        client.call(&format!("cuMemAllocAsync@13000@1 & {OVERSIZED_BYTES} 0")),
        Err(OUT_OF_MEMORY)
    );
}

#[test]
fn proc_address_is_hooked_when_it_differs_from_the_exported_address() {
    let driver = StubDriver::new("-DRELOCATED");
    let container = driver.create_share_container(4096, 0);
    assert_eq!(
        container
            .start_client()
            .call(&format!("cuMemAlloc@13000@0 & {OVERSIZED_BYTES}")),
        Err(OUT_OF_MEMORY)
    );
}

#[test]
fn unknown_functions_pass_through_and_newer_versions_of_hooks_log_a_warning() {
    let driver = StubDriver::new("");
    let container = driver.create_share_container(4096, 0);
    let mut client = container.start_client();
    for line in [
        "cuSomethingNew &",
        "cuSomethingNew@14000@0 &",
        "cuSomethingNew@14000@0@old &",
    ] {
        assert_eq!(
            (client.call_ok(line), client.read_stderr()),
            (42, String::new())
        );
    }
    assert_eq!(
        [
            client.call_ok("cuMemAlloc_v3 1 &"),
            client.call_ok("cuMemAlloc@14000@0 1 &")
        ],
        [3, 3]
    );
    assert_eq!(
        client
            .read_stderr()
            .matches("is newer than the limiter")
            .count(),
        2
    );
}

#[test]
fn launches_are_not_hooked_without_a_compute_limit() {
    let driver = StubDriver::new("");
    for (cores, is_hooked) in [(0, false), (100, false), (99, true)] {
        let container = driver.create_share_container(4096, cores);
        let mut client = container.start_client();
        let [launch_address, real_address] = ["cuLaunchKernel", "cuSomethingNew"]
            .map(|name| client.call_ok(&format!("cuGetProcAddress_v2 '{name} & 14000 0 0")));
        assert_eq!(
            launch_address.abs_diff(real_address) > 8192,
            is_hooked,
            "with {cores} cores"
        );
    }
}
