//! The devices of GDRCopy and GPUDirect Storage, which containers get where the administrator allows it.

use std::{
    collections::BTreeSet,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
};

use kerf_api::GpuDirect;
use rustix::fs::{major, minor};

use super::{device_nodes::DeviceNode, driver_root::DriverRoot, named_file::NamedFile};
use crate::{atomic_file::list_file_names, host_fs::HostFs};

/// cuFile reads its settings from the first, and the properties of block devices from the second.
const STORAGE_FILES: [&str; 2] = ["/etc/cufile.json", "/run/udev/data"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuDirectDevices {
    /// The allowed features whose kernel modules have created their nodes.
    pub available: BTreeSet<GpuDirect>,
    pub nodes: Vec<DeviceNode>,
    /// Named by their paths in the container.
    pub files: Vec<NamedFile>,
}

impl GpuDirectDevices {
    pub fn find(host: &HostFs, root: &DriverRoot, allowed: &[GpuDirect]) -> Self {
        let roots = [&root.path, Path::new("/")];
        let mut devices = Self::default();
        for &feature in allowed {
            let mut candidates = roots
                .iter()
                .map(|root| list_nodes(host, root, feature.get_node_prefix()));
            if let Some(nodes) = candidates.find(|nodes| !nodes.is_empty())
                && devices.available.insert(feature)
            {
                devices.nodes.extend(nodes);
            }
        }
        if devices.available.contains(&GpuDirect::Storage) {
            devices
                .files
                .extend(STORAGE_FILES.into_iter().filter_map(|name| {
                    let host_path = roots.iter().find_map(|root| host.find(root, name))?;
                    Some(NamedFile {
                        name: name.into(),
                        host_path,
                    })
                }));
        }
        devices
    }
}

fn list_nodes(host: &HostFs, root: &Path, prefix: &str) -> Vec<DeviceNode> {
    let Some(directory) = host.find(root, "dev").map(|path| host.to_local_path(path)) else {
        return Vec::new();
    };
    let read_node = |name: String| {
        let metadata = directory.join(&name).symlink_metadata().ok()?;
        let path = Path::new("/dev").join(name);
        let node = DeviceNode {
            path,
            major: major(metadata.rdev()),
            minor: minor(metadata.rdev()),
        };
        metadata.file_type().is_char_device().then_some(node)
    };
    let names = list_file_names(&directory).unwrap_or_default().into_iter();
    names
        .filter(|name| name.starts_with(prefix))
        .filter_map(read_node)
        .collect()
}
