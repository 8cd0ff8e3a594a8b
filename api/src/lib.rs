//! The types that Kerf's components share. This crate does no I/O.

pub mod crd;
pub mod driver_http;
pub mod extended_resources;
mod features;
mod gpu;
mod gpu_device;
mod gpu_direct;
pub mod health;
mod identifiers;
mod lenient_json;
mod mig;
pub mod opaque_config;
pub mod resource_slice;
mod slice_mask;
mod units;

pub use gpu::{Gpu, NvidiaDriver, Pci, Version};
pub use gpu_device::{GpuDevice, ShareSize};
pub use gpu_direct::GpuDirect;
pub use identifiers::{
    ClaimUid, DriverName, GpuIndex, GpuUuid, ParseError, PciAddress, is_object_name,
};
pub use lenient_json::Lenient;
pub use mig::{Instance, Mig, Placement, Profile};
pub use slice_mask::SliceMask;
pub use units::{Bytes, Percent, parse_quantity};
