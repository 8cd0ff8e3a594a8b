//! NVIDIA's device nodes, described by major and minor because they may not exist on the host yet.

use std::path::{Path, PathBuf};

use anyhow::Context;
use kerf_api::PciAddress;

use crate::host_fs::HostFs;

/// Assigned to NVIDIA in the kernel's list of devices.
const MAJOR: u32 = 195;
const CONTROL_MINOR: u32 = 255;
const MODESET_MINOR: u32 = 254;

#[derive(Clone, Debug, PartialEq)]
pub struct DeviceNode {
    /// The same path in the container and on the host.
    pub path: PathBuf,
    pub major: u32,
    pub minor: u32,
}

impl DeviceNode {
    pub fn new(name: &str, major: u32, minor: u32) -> Self {
        Self {
            path: Path::new("/dev").join(name),
            major,
            minor,
        }
    }

    pub fn for_gpu(minor: u32) -> Self {
        Self::new(&format!("nvidia{minor}"), MAJOR, minor)
    }
}

/// Returns the device number of the GPU. If `minor` is `None`, reads it from procfs, which can hang
/// on a faulty GPU.
pub fn get_device_number(
    host: &HostFs,
    address: &PciAddress,
    minor: Option<u32>,
) -> anyhow::Result<u64> {
    let read_minor = || {
        let information = host
            .read(format!("/proc/driver/nvidia/gpus/{address}/information"))
            .ok()?;
        information
            .lines()
            .find_map(|line| line.strip_prefix("Device Minor:")?.trim().parse().ok())
    };
    Ok(rustix::fs::makedev(
        MAJOR,
        minor
            .or_else(read_minor)
            .context("the kernel does not name its device node")?,
    ))
}

/// Returns the nodes that every container with a GPU needs.
pub fn list_control_nodes(uvm_major: u32, has_modeset: bool) -> Vec<DeviceNode> {
    let mut nodes = vec![
        DeviceNode::new("nvidiactl", MAJOR, CONTROL_MINOR),
        DeviceNode::new("nvidia-uvm", uvm_major, 0),
        DeviceNode::new("nvidia-uvm-tools", uvm_major, 1),
    ];
    nodes.extend(has_modeset.then(|| DeviceNode::new("nvidia-modeset", MAJOR, MODESET_MINOR)));
    nodes
}
