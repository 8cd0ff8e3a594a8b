//! Calls NVML in a worker process, because a call can hang or crash and a session holds GPUs open.
//!
//! The worker is the calling program itself, which must pass the argument of its
//! [`WORKER_SUBCOMMAND`] to [`run_worker`].

mod client;
mod process;
mod protocol;
mod supervisor;
mod worker;

pub use self::{
    client::{NvmlClient, QueryResults},
    process::{WORKER_PROCESS_NAME, WORKER_SUBCOMMAND, WorkerProcess},
    protocol::{
        DetectedFault, GpuOperation, InstanceIds, NvmlGpuInfo, Telemetry, WorkerMessage,
        WorkerRequest, XidEvent,
    },
    supervisor::{TimedOutCall, TimeoutKind, TimeoutSupervisor, compute_open_allowance},
    worker::run_worker,
};
