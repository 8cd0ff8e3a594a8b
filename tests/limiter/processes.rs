//! A claim's processes share one limit, also when they race, die, stop or fork.

use std::{fs, os::unix::fs::FileExt, thread};

use gpu_sim::shared_state::now;
use kerf_limiter_format::USAGE_FILE;
use kerf_tests::{
    c_programs::StubDriver,
    command::{build_command, run_command},
    container::{Container, Host, MIB},
    cuda_client::{CudaClient, OUT_OF_MEMORY},
    machine::Machine,
    wait::wait_until,
};

fn send_signal(client: &CudaClient, name: &str) {
    run_command(build_command("sh").args(["-c", &format!("kill -{name} {}", client.pid())]));
}

fn read_proc_file(client: &CudaClient, file: &str) -> String {
    fs::read_to_string(format!("/proc/{}/{file}", client.pid())).unwrap()
}

#[test]
fn exactly_one_of_two_concurrent_allocations_succeeds() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(4096, 0);
    let mut clients = [container.start_client(), container.start_client()];
    for _ in 0..2000 {
        let line = format!("at {} cuMemAlloc_v2 & {}", now() + 200_000, 2400 * MIB);
        clients.iter_mut().for_each(|client| client.send(&line));
        match clients.each_mut().map(|client| client.read_reply()) {
            [Ok(outputs), Err(OUT_OF_MEMORY)] => {
                clients[0].call_ok(&format!("cuMemFree_v2 {}", outputs[0]))
            }
            [Err(OUT_OF_MEMORY), Ok(outputs)] => {
                clients[1].call_ok(&format!("cuMemFree_v2 {}", outputs[0]))
            }
            other => panic!("{other:?}"),
        };
    }
    assert!(machine.open_shared_state(0).peak_bytes() <= 4096 * MIB);
}

#[test]
fn processes_with_pid_1_share_one_limit_on_old_and_new_drivers() {
    for gpu in ["v100", "a30"] {
        let machine = Machine::new(gpu);
        let claim = machine.create_claim(&[(0, 8192, 0)]);
        let containers = [(); 12].map(|()| Container::new(&machine, &[&claim]));
        let mut clients: Vec<_> = thread::scope(|scope| {
            containers
                .each_ref()
                .map(|container| scope.spawn(|| container.start_client_in_pid_namespace()))
                .map(|thread| thread.join().unwrap())
                .into()
        });
        clients[0].call_ok(&format!("cuModuleLoadData & '{}", 100 * MIB));
        clients[1].allocate(3000).unwrap();
        assert_eq!(clients[2].allocate(3000), Err(OUT_OF_MEMORY));
        assert_eq!(
            (8192 - clients[3].get_free_mib()) * MIB,
            machine.open_shared_state(0).used_bytes(),
            "{gpu}"
        );
    }
}

#[test]
fn live_process_stays_charged_when_others_exit_and_start() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(4096, 0);
    let [first, second, mut remaining_client] = [(); 3].map(|()| container.start_client());
    remaining_client.allocate(3000).unwrap();
    drop([first, second]);
    let mut new_client = container.start_client();
    assert_eq!(
        [remaining_client.allocate(3000), new_client.allocate(3000)],
        [Err(OUT_OF_MEMORY); 2]
    );
}

#[test]
fn killed_process_releases_its_memory_even_with_a_live_child() {
    let machine = Machine::new("t4");
    let container = machine.create_share_container(4096, 0);
    let mut killed_client = container.start_client();
    let mut other_client = container.start_client();
    killed_client.allocate(3000).unwrap();
    assert_eq!(
        killed_client.call("fork cuInit 0"),
        Err(3),
        "as without the limiter"
    );
    assert_eq!(other_client.allocate(3000), Err(OUT_OF_MEMORY));
    send_signal(&killed_client, "KILL");
    wait_until(|| other_client.allocate(3000), Result::is_ok).unwrap();
}

#[test]
fn closing_all_descriptors_releases_no_memory() {
    let driver = StubDriver::new("");
    let container = driver.create_share_container(4096, 0);
    let mut daemon = container.start_client();
    daemon.allocate(3000).unwrap();
    daemon.call_ok("close");
    assert_eq!(container.start_client().allocate(3000), Err(OUT_OF_MEMORY));
}

#[test]
fn process_blocked_or_killed_in_a_call_blocks_no_other() {
    for call in [
        "cuInit",
        "cuDevicePrimaryCtxRetain",
        "cuMemAlloc_v2",
        "cuMemFree_v2",
        "cuMemGetInfo_v2",
    ] {
        let machine = Machine::new("t4");
        let container = machine.create_share_container(4096, 50);
        machine.run_simulator(&format!("latency {call} 1h"));
        let mut blocked_client = container.start_uninitialized_client();
        // The simulator's handles count up from 4096.
        for line in [
            "cuInit 0",
            "cuDevicePrimaryCtxRetain & 0",
            "cuCtxSetCurrent 4096",
            "cuMemAlloc_v2 & 1",
            "cuMemFree_v2 8192",
            "cuMemGetInfo_v2 & &",
        ] {
            blocked_client.send(line);
            if line.starts_with(call) {
                break;
            }
            blocked_client.read_reply().unwrap();
        }
        wait_until(
            || read_proc_file(&blocked_client, "syscall"),
            |call| call.starts_with(&format!("{} ", libc::SYS_clock_nanosleep)),
        );
        machine.run_simulator(&format!("latency {call} 0s"));
        container.start_client().allocate(3000).unwrap();
        drop(blocked_client);
        let mut new_client = container.start_client();
        assert_eq!(
            (4096 - new_client.get_free_mib()) * MIB,
            machine.open_shared_state(0).used_bytes(),
            "{call}"
        );
    }
}

/// With the no-op library, a worker spends nearly all its time inside the limiter.
#[test]
fn workers_stopped_killed_or_forked_at_any_point_block_no_other() {
    let driver = StubDriver::new("");
    let container = driver.create_share_container(4096, 50);
    let workload = driver.compile("workload.c", "workload", "-l:libcuda.so.1");
    let start = || {
        let mut worker = CudaClient::start(container.build_command(&workload).arg("churn"));
        worker.read_reply().unwrap();
        send_signal(&worker, "STOP");
        worker
    };
    let mut workers = Vec::from_iter((0..16).map(|_| start()));
    let mut observer = container.start_client();
    for iteration in 0..100 {
        let worker = &mut workers[iteration % 16];
        send_signal(worker, "CONT");
        let address = observer.allocate(3000).unwrap();
        send_signal(worker, "STOP");
        observer.call_ok(&format!("cuMemFree_v2 {address}"));
        assert!(
            !read_proc_file(worker, "stat").contains(") Z"),
            "a worker failed"
        );
        if iteration % 3 == 0 {
            *worker = start();
        }
    }
    drop(workers);
    wait_until(|| observer.get_free_mib(), |free_mib| *free_mib == 4096);
}

#[test]
fn fifty_pods_of_six_processes_start_concurrently() {
    let machine = Machine::new("b200:2");
    let containers = Vec::from_iter(
        (0..50)
            .map(|pod| Container::new(&machine, &[&machine.create_claim(&[(pod % 2, 4096, 0)])])),
    );
    let mut clients = Vec::from_iter(
        containers
            .iter()
            .flat_map(|container| [(); 6].map(|()| container.start_uninitialized_client())),
    );
    for (index, client) in clients.iter_mut().enumerate() {
        client.send(&format!(
            "cuInit 0\ncuDevicePrimaryCtxRetain & {}\ncuCtxSetCurrent 4096",
            index / 6 % 2
        ));
    }
    clients.iter_mut().for_each(|client| {
        assert!(
            [(); 3]
                .map(|()| client.read_reply())
                .iter()
                .all(Result::is_ok)
        )
    });
    let mib_per_pod = machine.open_shared_state(0).used_bytes() / 25 / MIB;
    clients
        .iter_mut()
        .for_each(|client| assert_eq!(client.get_free_mib(), 4096 - mib_per_pod));
}

#[test]
fn claims_on_one_gpu_are_summed_and_each_keeps_its_limit() {
    let machine = Machine::new("t4:3");
    let [claim_a, claim_b, claim_c] =
        [(0, 1024, 0), (0, 2048, 0), (1, 512, 0)].map(|share| machine.create_claim(&[share]));
    let all_claims = Container::new(&machine, &[&claim_a, &claim_b, &claim_c]);
    let only_claim_b = Container::new(&machine, &[&claim_b]);
    let mut client = all_claims.start_client();
    assert_eq!(client.call("cuMemGetInfo_v2 & &").unwrap()[1], 3072 * MIB);
    let address = client.allocate_all_but(500);
    let mut claim_b_client = only_claim_b.start_client();
    assert_eq!(
        [claim_b_client.allocate(500), client.allocate(500)],
        [Err(OUT_OF_MEMORY); 2]
    );
    client.call_ok(&format!("cuMemFree_v2 {address}"));
    claim_b_client.allocate(1800).unwrap();

    client.use_device(1);
    assert_eq!(client.allocate(512), Err(OUT_OF_MEMORY));
    client.use_device(2);
    client
        .allocate(10_000)
        .expect("a GPU without a claim has no limit");
}

#[test]
fn fuzzed_usage_file_does_not_affect_another_claim() {
    let machine = Machine::new("h100");
    let fuzzed_container = machine.create_share_container(4096, 0);
    let other_container = machine.create_share_container(4096, 0);
    let mut fuzzed_client = fuzzed_container.start_client();
    let mut other_client = other_container.start_client();
    let usage_file = fs::File::options()
        .write(true)
        .open(fuzzed_container.claims[0].get_file_path(USAGE_FILE))
        .unwrap();
    let free_mib = other_client.get_free_mib();
    kerf_fixtures::fuzz::cases(|random| {
        let word_index = if random.bool() {
            random.u64(..8)
        } else {
            random.u64(..4096)
        };
        let random_value = random.u64(..);
        let value =
            kerf_fixtures::fuzz::pick(random, &[0, 0, 0, 1, u64::MAX, 1 << 63, random_value]);
        usage_file
            .write_all_at(&value.to_ne_bytes(), 8 * word_index)
            .unwrap();
        match fuzzed_client.allocate(64) {
            Ok(memory) => _ = fuzzed_client.call_ok(&format!("cuMemFree_v2 {memory}")),
            Err(code) => assert_eq!(code, OUT_OF_MEMORY),
        }
        assert!(fuzzed_client.get_free_mib() <= 4096 && other_client.get_free_mib() == free_mib);
    });
    assert!(other_client.allocate(free_mib).is_ok() && other_client.allocate(64).is_err());
}
