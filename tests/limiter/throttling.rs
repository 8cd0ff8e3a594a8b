//! The compute limit at process start and exit.

use gpu_sim::shared_state::now;
use kerf_tests::{
    c_programs::StubDriver, command::run_command, container::Host,
    cuda_client::format_launch_request, machine::Machine,
};

#[test]
fn short_lived_processes_are_debited_for_underestimated_kernels() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(4096, 10);
    let start_ns = now();
    for _ in 0..6 {
        let mut client = container.start_client();
        let kernel = client.call_ok("cuModuleLoadData & 'spin");
        for microseconds in [600, 18_000] {
            client.call_ok(&format_launch_request(kernel, 0, microseconds));
            client.call_ok("cuCtxSynchronize");
        }
        client.exit();
    }
    // Each process but the last delays its successor by ten times its GPU time.
    assert!(now() - start_ns >= 5 * 180_000_000);
}

#[test]
fn launch_from_a_library_constructor_does_not_deadlock() {
    let driver = StubDriver::new("");
    let library = driver.compile(
        "constructor.c",
        "constructor.so",
        "-shared -fPIC -l:libcuda.so.1",
    );
    let arguments = [
        "60",
        "python3",
        "-c",
        "import ctypes, sys; ctypes.CDLL(sys.argv[1])",
    ];
    run_command(
        driver
            .create_share_container(4096, 30)
            .build_command("timeout".as_ref())
            .args(arguments)
            .arg(library),
    );
}
