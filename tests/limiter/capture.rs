//! Throttling does not interfere with stream capture or with context resets.

use std::{fs::File, os::unix::fs::FileExt};

use kerf_tests::{
    container::Host,
    cuda_client::{CudaClient, format_launch_request},
    machine::Machine,
};

const HOUR_US: u64 = 3_600_000_000;

fn load_kernel(client: &mut CudaClient) -> u64 {
    client.call_ok("cuModuleLoadData & 'spin")
}

fn create_stream(client: &mut CudaClient) -> u64 {
    client.call_ok("cuStreamCreate & 0")
}

#[test]
fn captured_launches_are_not_throttled_and_add_no_nodes() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(4096, 1);
    let mut client = container.start_client();
    let kernel = load_kernel(&mut client);
    let stream = create_stream(&mut client);
    client.call_ok(&format_launch_request(kernel, stream, 1));
    // Sets `next_start_ns` far in the future, so that a throttled launch would never return.
    let usage_file = File::options()
        .write(true)
        .open(container.claims[0].get_file_path(kerf_limiter_format::USAGE_FILE))
        .unwrap();
    usage_file
        .write_all_at(&(u64::MAX / 2).to_le_bytes(), 8)
        .unwrap();

    client.call_ok(&format!("cuStreamBeginCapture_v2 {stream} 0"));
    (0..1000).for_each(|_| _ = client.call_ok(&format_launch_request(kernel, stream, HOUR_US)));
    let graph = client.call_ok(&format!("cuStreamEndCapture {stream} &"));
    assert_eq!(
        client.call_ok(&format!("cuGraphGetNodes {graph} 0 &")),
        1000
    );
}

#[test]
fn timing_another_stream_does_not_invalidate_a_global_capture() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(4096, 50);
    let mut client = container.start_client();
    let kernel = load_kernel(&mut client);
    let captured_stream = create_stream(&mut client);
    let other_stream = create_stream(&mut client);
    let graph = client.capture_graph(captured_stream, |client| {
        // Long enough for the limiter's background thread to poll during the capture.
        for _ in 0..200 {
            client.call_ok(&format_launch_request(kernel, captured_stream, 1));
            client.call_ok(&format_launch_request(kernel, other_stream, 1000));
            client.call_ok(&format!(
                "thread {}",
                format_launch_request(kernel, other_stream, 1000)
            ));
        }
    });
    client.call_ok(&format!("cuGraphLaunch {graph} {captured_stream}"));
}

#[test]
fn launches_succeed_after_a_context_reset() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(4096, 50);
    let mut client = container.start_client();
    for _ in 0..3 {
        let kernel = load_kernel(&mut client);
        let stream = create_stream(&mut client);
        (0..20).for_each(|_| _ = client.call_ok(&format_launch_request(kernel, stream, 1000)));
        client.call_ok("cuDevicePrimaryCtxReset_v2 0");
        client.use_device(0);
    }
    assert_eq!(client.read_stderr(), "");
}
