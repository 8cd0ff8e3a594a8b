//! Builders for unit tests.

use kerf_api::{Bytes, Gpu, GpuIndex, Percent};
use kerf_fixtures::gpus::build_h100;

use crate::{
    checkpoint::{Access, ClaimCheckpoint, ClaimRef, PreparedDevice, Share},
    discovery::{DeviceNode, DriverFiles, Inventory, Libraries, NamedFile},
};

/// Builds a 24 GiB GPU. Minors and PCI addresses descend as indices ascend, to expose any mix-up.
pub fn build_gpu(index: u32) -> Gpu {
    Gpu {
        uuid: format!("GPU-{index}").parse().unwrap(),
        minor: 7 - index,
        memory: Bytes::from_mib(24 << 10),
        ..build_h100(9 - index)
    }
}

pub fn build_inventory() -> Inventory {
    let file = |name: &str| {
        vec![NamedFile {
            name: name.into(),
            host_path: format!("/driver/{name}").into(),
        }]
    };
    let mut inventory = Inventory {
        files: DriverFiles {
            libraries: Libraries {
                files: file("libcuda.so.1"),
                ..Libraries::default()
            },
            programs: file("nvidia-smi"),
            firmware: file("nvidia/1/gsp.bin"),
            ..DriverFiles::default()
        },
        control_nodes: vec![DeviceNode::new("nvidiactl", 195, 255)],
        ..Inventory::default()
    };
    for index in 0..3 {
        inventory.insert_gpu(GpuIndex(index), build_gpu(index));
    }
    inventory
}

pub fn build_share(mib: u64, cores: u64) -> Access {
    Access::Share(Share {
        memory: Bytes::from_mib(mib),
        cores: Percent(cores),
    })
}

/// The claim's name is also its UID.
pub fn build_checkpoint(
    name: &str,
    devices: impl IntoIterator<Item = (u32, Access)>,
) -> ClaimCheckpoint {
    let build_device = |(index, access)| PreparedDevice {
        request: "gpu".into(),
        device: GpuIndex(index).to_string(),
        gpu: GpuIndex(index),
        uuid: Some(build_gpu(index).uuid),
        access,
        share_id: None,
        time_slice: None,
    };
    let claim = ClaimRef {
        uid: name.parse().unwrap(),
        namespace: "team".into(),
        name: name.into(),
    };
    ClaimCheckpoint::new(claim, devices.into_iter().map(build_device).collect())
}
