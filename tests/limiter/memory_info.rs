//! The memory sizes and errors that programs get from the limiter.

use std::fs;

use kerf_limiter_format::{LIMITS_FILE, USAGE_FILE};
use kerf_tests::{
    assertions::assert_contains,
    command::{BINARY_DIRECTORY, try_run_command},
    container::{Container, Host, MIB},
    cuda_client::{OUT_OF_MEMORY, format_launch_request},
    machine::Machine,
    wait::wait_until,
};

#[test]
fn reported_free_memory_never_exceeds_the_physical_free_memory() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(4096, 0);
    let mut client = container.start_client();
    let mut unlimited_client = machine.start_client();
    unlimited_client.allocate_all_but(100);
    assert_eq!(
        (client.get_free_mib(), client.allocate(200)),
        (unlimited_client.get_free_mib(), Err(OUT_OF_MEMORY))
    );
    drop(unlimited_client);
    assert_eq!(
        (4096 - client.get_free_mib()) * MIB,
        machine.open_shared_state(0).used_bytes()
    );
}

#[test]
fn free_memory_saturates_at_zero_beyond_the_limit() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(1024, 0);
    let mut client = container.start_client();
    let library = client.call_ok(&format!("cuLibraryLoadData & '{} 0 0 0 0 0 0", 2000 * MIB));
    client.call_ok(&format_launch_request(library, 0, 1));
    wait_until(|| client.get_free_mib(), |free_mib| *free_mib == 0);
    let gpu = client.call_ok("nvmlDeviceGetHandleByIndex_v2 0 &");
    assert_eq!(
        client.call(&format!("nvmlDeviceGetMemoryInfo {gpu} [0,0,0]")),
        Ok(vec![1024 * MIB, 0, 1024 * MIB])
    );
    assert_eq!(client.allocate(2), Err(OUT_OF_MEMORY));
}

#[test]
fn invalid_calls_return_the_same_errors_as_without_the_limiter() {
    let machine = Machine::new("a30:2");
    let container = Container::new(
        &machine,
        &[&machine.create_claim(&[(0, 4096, 30), (1, 4096, 30)])],
    );
    let mut unlimited_client = machine.start_uninitialized_client();
    let mut limited_client = container.start_uninitialized_client();
    for line in [
        "cuMemAlloc_v2 & 1",
        "cuDevicePrimaryCtxRetain & 0",
        "cuInit 0",
        "cuMemAlloc_v2 & 1",
        "cuMemAllocAsync & 1 0",
        "cuMemGetInfo_v2 & &",
        &format_launch_request(1, 0, 1),
        "cuDevicePrimaryCtxRetain & 7",
        "cuDevicePrimaryCtxRetain 0 0",
        "cuDevicePrimaryCtxRelease_v2 0",
        "cuCtxCreate_v2 & 0 0",
        "cuDeviceCanAccessPeer & 0 1",
        "cuMemAlloc_v2 0 1",
        "cuMemAlloc_v2 & 0",
        "cuMemAlloc & 1",
        "cuMemFree_v2 0",
        "cuMemFree_v2 12345",
        "cuMemFreeAsync 12345 0",
        "cuMemRelease 12345",
        "cuMemUnmap 12345 1",
        "cuMemCreate & 2097152 0 0",
        "cuMemPoolDestroy 12345",
        "cuArrayCreate_v2 & 0",
        "cuArrayDestroy 12345",
        "cuMemGetInfo_v2 0 0",
        "cuGraphInstantiateWithFlags & 12345 0",
        "cuGraphLaunch 12345 0",
        "cuLaunchKernelEx 0 0 0 0",
        &format_launch_request(1, 0, 1),
        &format_launch_request(1, 12345, 1),
    ] {
        assert_eq!(
            limited_client.call(line),
            unlimited_client.call(line),
            "{line}"
        );
    }
}

#[test]
fn environment_variables_cannot_disable_or_redirect_a_limit() {
    let machine = Machine::new("t4:2");
    let container = Container::new(&machine, &[&machine.create_claim(&[(1, 1024, 0)])]);
    let mut probe = container.build_command(&BINARY_DIRECTORY.join("gpu-probe"));
    probe
        .env("CUDA_VISIBLE_DEVICES", "1,0")
        .env("CUDA_DISABLE_CONTROL", "true");
    probe
        .env("CUDA_DEVICE_MEMORY_LIMIT_0", "abc")
        .env("CUDA_DEVICE_MEMORY_LIMIT", "8g");
    assert_contains(
        &try_run_command(probe.args(["allocate", "2Gi"]), "").unwrap_err(),
        "CUDA_ERROR_OUT_OF_MEMORY",
    );
}

#[test]
fn unreadable_limits_fail_cuinit_and_log_the_reason() {
    let machine = Machine::new("t4");
    let uuid = machine.read_gpu_uuid(0);
    for (file, contents, expected_message) in [
        (LIMITS_FILE, None, "limits: No such file"),
        (LIMITS_FILE, Some(String::new()), "limits is empty"),
        (
            LIMITS_FILE,
            Some(format!("{uuid} memory=4Gi cores=0\n")),
            "memory=4Gi",
        ),
        (
            LIMITS_FILE,
            Some(format!("{uuid} memory=abc cores=0\n")),
            "memory=abc",
        ),
        (
            LIMITS_FILE,
            Some("0 memory=1 cores=0\n".into()),
            "is not a GPU's UUID",
        ),
        (USAGE_FILE, None, "ledger: No such file"),
        (USAGE_FILE, Some(String::new()), "is truncated"),
        (USAGE_FILE, Some("x".repeat(1 << 20)), "damaged"),
    ] {
        let container = machine.create_share_container(1024, 0);
        let path = container.claims[0].get_file_path(file);
        contents
            .map_or_else(
                || fs::remove_file(&path),
                |contents| fs::write(&path, contents),
            )
            .unwrap();
        let mut client = container.start_uninitialized_client();
        assert_eq!(client.call("cuInit 0"), Err(304));
        assert_contains(&client.read_stderr(), expected_message);
    }
    assert_eq!(
        Container::new(&machine, &[])
            .start_uninitialized_client()
            .call("cuInit 0"),
        Err(304)
    );
}
