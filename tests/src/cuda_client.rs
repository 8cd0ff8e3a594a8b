//! Controls a `cuda-client` process. That program's source documents the request syntax.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

use tempfile::NamedTempFile;

use crate::container::MIB;

pub const OUT_OF_MEMORY: u64 = 2;

/// The call's output parameters, or its error code.
pub type Reply = Result<Vec<u64>, u64>;

/// A `cuda-client` process, which is killed on drop.
pub struct CudaClient {
    process: Child,
    replies: BufReader<ChildStdout>,
    stderr_file: NamedTempFile,
}

impl CudaClient {
    pub fn start(command: &mut Command) -> Self {
        let stderr_file = NamedTempFile::new().unwrap();
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(stderr_file.reopen().unwrap());
        let mut process = command.spawn().unwrap();
        Self {
            replies: BufReader::new(process.stdout.take().unwrap()),
            process,
            stderr_file,
        }
    }

    #[track_caller]
    pub fn with_context(mut self, device: u32) -> Self {
        self.call_ok("cuInit 0");
        self.use_device(device);
        self
    }

    #[track_caller]
    pub fn use_device(&mut self, device: u32) {
        let context = self.call_ok(&format!("cuDevicePrimaryCtxRetain & {device}"));
        self.call_ok(&format!("cuCtxSetCurrent {context}"));
    }

    pub fn send(&mut self, line: &str) {
        self.process
            .stdin
            .as_ref()
            .unwrap()
            .write_all(format!("{line}\n").as_bytes())
            .unwrap();
    }

    #[track_caller]
    pub fn read_reply(&mut self) -> Reply {
        let mut line = String::new();
        self.replies.read_line(&mut line).unwrap();
        let mut numbers = line
            .split_whitespace()
            .map(|number| number.parse().unwrap());
        match numbers
            .next()
            .unwrap_or_else(|| panic!("cuda-client has exited: {}", self.read_stderr()))
        {
            0 => Ok(numbers.collect()),
            code => Err(code),
        }
    }

    #[track_caller]
    pub fn call(&mut self, line: &str) -> Reply {
        self.send(line);
        self.read_reply()
    }

    /// Makes a call that must succeed. Returns its first output parameter, or 0 if it has none.
    #[track_caller]
    pub fn call_ok(&mut self, line: &str) -> u64 {
        match self.call(line) {
            Ok(outputs) => outputs.first().copied().unwrap_or_default(),
            Err(code) => panic!("`{line}` failed with {code}"),
        }
    }

    #[track_caller]
    pub fn allocate(&mut self, mib: u64) -> Result<u64, u64> {
        self.call(&format!("cuMemAlloc_v2 & {}", mib * MIB))
            .map(|outputs| outputs[0])
    }

    #[track_caller]
    pub fn get_free_mib(&mut self) -> u64 {
        self.call_ok("cuMemGetInfo_v2 & &") / MIB
    }

    /// Allocates all free memory except `mib`, and returns the address.
    #[track_caller]
    pub fn allocate_all_but(&mut self, mib: u64) -> u64 {
        let allocation_mib = self.get_free_mib() - mib;
        self.allocate(allocation_mib).unwrap()
    }

    /// Returns an executable graph of the calls that `make_calls` makes in `stream`.
    #[track_caller]
    pub fn capture_graph(&mut self, stream: u64, make_calls: impl FnOnce(&mut Self)) -> u64 {
        self.call_ok(&format!("cuStreamBeginCapture_v2 {stream} 0"));
        make_calls(self);
        let graph = self.call_ok(&format!("cuStreamEndCapture {stream} &"));
        self.call_ok(&format!("cuGraphInstantiateWithFlags & {graph} 0"))
    }

    /// Returns everything that the process has written to stderr.
    pub fn read_stderr(&self) -> String {
        fs::read_to_string(&self.stderr_file).unwrap()
    }

    /// Closes stdin, and waits for the process to exit successfully.
    pub fn exit(mut self) {
        assert!(self.process.wait().unwrap().success());
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }
}

impl Drop for CudaClient {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// `CUmemAllocationProp` or `CUmemPoolProps` for pinned memory on a device, or on the host.
pub fn format_allocation_properties(device: Option<u64>) -> String {
    format!("[1,{}]", device.map_or(2, |device| 1 | device << 32))
}

/// `CUDA_ARRAY_DESCRIPTOR` or `CUDA_ARRAY3D_DESCRIPTOR` with elements of one byte.
pub fn format_array_descriptor(extent: &[u64]) -> String {
    format!(
        "[{}{}]",
        extent
            .iter()
            .map(|length| format!("{length},"))
            .collect::<String>(),
        1u64 | 1 << 32
    )
}

/// Formats a request that launches a simulated kernel.
pub fn format_launch_request(function: u64, stream: u64, microseconds: u64) -> String {
    format!(
        "cuLaunchKernel {function} 1 1 1 1 1 1 0 {stream} *{} 0",
        microseconds * 1000
    )
}
