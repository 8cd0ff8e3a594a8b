//! Runs NVIDIA's client libraries against the simulator, so that the simulator and Kerf cannot
//! share a misreading of NVIDIA's APIs.

mod nvml_variant;
mod recording;

use kerf_tests::{
    command::{TOOLS_DIRECTORY, run_command},
    container::Host,
    machine::Machine,
};

fn run_python_tests(host: &impl Host, file: &str, class: &str) {
    run_command(
        host.build_command(&TOOLS_DIRECTORY.join("python/bin/python"))
            .args([&format!("tests/clients/{file}"), class]),
    );
}

#[test]
fn nvidia_ml_py_reads_every_model() {
    run_python_tests(
        &Machine::new("t4,l4,a30,a100-40gb,a100-80gb,h100,h200,b200"),
        "nvml.py",
        "CurrentDriver",
    );
}

#[test]
fn old_driver_lacks_newer_symbols() {
    run_python_tests(&Machine::new("v100"), "nvml.py", "OldDriver");
}

#[test]
fn simulator_supports_nvidia_dra_driver_calls() {
    run_python_tests(&Machine::new("h100,t4"), "dra_driver.py", "DraDriver");
}

#[test]
fn python_libraries_report_the_limit() {
    run_python_tests(
        &Machine::new("t4:2").create_share_container(3000, 30),
        "limited.py",
        "Share",
    );
}

/// The CUDA runtime looks up every function that it knows, and only then rejects the simulated
/// library.
#[test]
fn limiter_does_not_change_cuda_runtime_startup() {
    let script = "import ctypes, sysconfig
print(ctypes.CDLL(sysconfig.get_path('purelib') + '/nvidia/cu13/lib/libcudart.so.13').cudaFree(None))";
    let machine = Machine::new("t4");
    let run_script = |host: &dyn Host| {
        host.build_command(&TOOLS_DIRECTORY.join("python/bin/python"))
            .args(["-c", script])
            .output()
            .unwrap()
    };
    let limited_output = run_script(&machine.create_share_container(3000, 30));
    assert!(limited_output.status.success(), "{limited_output:?}");
    assert_eq!(limited_output, run_script(&machine));
}
