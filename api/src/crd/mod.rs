//! The custom resources. Later releases must read what is stored in them.

mod gpu_node;
mod gpu_policy;

pub use self::{
    gpu_node::{GpuNode, GpuNodeSpec, GpuNodeStatus, GpuStatus, Plan},
    gpu_policy::{GpuPolicy, GpuPolicySpec, GpuSelector, Mode, Rules},
};
