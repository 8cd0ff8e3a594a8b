//! The files that the Vulkan, EGL, OpenCL, OptiX and X loaders need besides the driver's libraries.

use std::{
    collections::BTreeMap,
    env::consts::ARCH,
    path::{Path, PathBuf},
};

use kerf_api::PciAddress;

use super::{device_nodes::DeviceNode, driver_root::DriverRoot, named_file::NamedFile};
use crate::{atomic_file::list_file_names, host_fs::HostFs};

/// Relative to the driver root. GKE's installer uses the last two.
const DATA_DIRECTORIES: [&str; 5] = ["etc", "usr/local/share", "usr/share", "share", ""];
const X_MODULE_DIRECTORIES: [&str; 7] = [
    "nvidia/xorg",
    "xorg/modules/drivers",
    "xorg/modules/extensions",
    "xorg/modules/updates/drivers",
    "xorg/modules/updates/extensions",
    "nvidia/current", // Debian
    "",
];

/// A DRM device node of a GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct DrmNode {
    pub node: DeviceNode,
    pub name: String,
    /// The name of udev's link in `/dev/dri/by-path`.
    pub link_name: String,
}

/// Returns nothing unless `nvidia-drm` is loaded.
pub fn list_drm_nodes(host: &HostFs, address: &PciAddress) -> Vec<DrmNode> {
    let directory = host
        .to_local_path("/sys/bus/pci/devices")
        .join(address.as_str())
        .join("drm");
    let read_node = |name: String| {
        let kind = ["card", "render"]
            .into_iter()
            .find(|kind| name.starts_with(kind))?;
        let numbers = std::fs::read_to_string(directory.join(&name).join("dev")).ok()?;
        let (major, minor) = numbers.trim().split_once(':')?;
        let path = Path::new("/dev/dri").join(&name);
        let node = DeviceNode {
            path,
            major: major.parse().ok()?,
            minor: minor.parse().ok()?,
        };
        Some(DrmNode {
            node,
            name,
            link_name: format!("pci-{address}-{kind}"),
        })
    };
    list_file_names(&directory)
        .unwrap_or_default()
        .into_iter()
        .filter_map(read_node)
        .collect()
}

/// The contents of the files that register the driver with each loader, by their paths in the container.
pub fn read_loader_files(host: &HostFs, root: &DriverRoot) -> BTreeMap<PathBuf, String> {
    let architecture_icd = format!("vulkan/icd.d/nvidia_icd.{ARCH}.json");
    let files = [
        ("/etc", "OpenCL/vendors/nvidia.icd"),
        ("/etc", "vulkan/icd.d/nvidia_icd.json"),
        ("/etc", &architecture_icd),
        ("/etc", "vulkan/icd.d/nvidia_layers.json"),
        ("/etc", "vulkan/implicit_layer.d/nvidia_layers.json"),
        ("/usr/share", "glvnd/egl_vendor.d/10_nvidia.json"),
        (
            "/usr/share",
            "egl/egl_external_platform.d/09_nvidia_wayland2.json",
        ),
        (
            "/usr/share",
            "egl/egl_external_platform.d/10_nvidia_wayland.json",
        ),
        (
            "/usr/share",
            "egl/egl_external_platform.d/15_nvidia_gbm.json",
        ),
        (
            "/usr/share",
            "egl/egl_external_platform.d/20_nvidia_xcb.json",
        ),
        (
            "/usr/share",
            "egl/egl_external_platform.d/20_nvidia_xlib.json",
        ),
        ("/usr/share", "X11/xorg.conf.d/10-nvidia.conf"),
        ("/usr/share", "X11/xorg.conf.d/nvidia-drm-outputclass.conf"),
    ];
    let read_file = |(container_directory, path): (&str, &str)| {
        let text = host.read(find_data_file(host, root, path)?).ok()?;
        Some((
            Path::new(container_directory).join(path),
            strip_library_directory(text),
        ))
    };
    files.into_iter().filter_map(read_file).collect()
}

pub fn find_optix_data(
    host: &HostFs,
    root: &DriverRoot,
    library_directories: &[PathBuf],
) -> Option<NamedFile> {
    // Debian keeps it beside the libraries.
    let find_beside_libraries = || {
        library_directories
            .iter()
            .find_map(|directory| host.find(&root.path, directory.join("nvoptix.bin")))
    };
    let host_path =
        find_data_file(host, root, "nvidia/nvoptix.bin").or_else(find_beside_libraries)?;
    Some(NamedFile {
        name: "/usr/share/nvidia/nvoptix.bin".into(),
        host_path,
    })
}

fn find_data_file(host: &HostFs, root: &DriverRoot, path: &str) -> Option<PathBuf> {
    DATA_DIRECTORIES
        .iter()
        .find_map(|directory| host.find(&root.path, Path::new(directory).join(path)))
}

/// Some installers name the library by a path of the node, which the container does not have.
fn strip_library_directory(text: String) -> String {
    // OpenCL's file holds only the library. The others are JSON.
    let library = match text.split_once("\"library_path\"") {
        Some((_, rest)) => rest.split('"').nth(1).unwrap_or_default(),
        None => text.trim(),
    };
    match library.rsplit_once('/') {
        Some((_, name)) if library.starts_with('/') => text.replace(library, name),
        _ => text,
    }
}

/// Returns the X server's driver and GLX modules, named relative to its module directory.
pub fn list_x_modules(
    host: &HostFs,
    root: &DriverRoot,
    library_directories: &[PathBuf],
    version: &str,
) -> Vec<NamedFile> {
    let find_module = |(name, file): (&str, &str)| {
        let mut candidates = library_directories
            .iter()
            .flat_map(|base| X_MODULE_DIRECTORIES.map(|directory| base.join(directory).join(file)));
        let host_path = candidates.find_map(|candidate| host.find(&root.path, candidate))?;
        Some(NamedFile {
            name: name.into(),
            host_path,
        })
    };
    let modules = [
        ("drivers/nvidia_drv.so", "nvidia_drv.so"),
        (
            "extensions/libglxserver_nvidia.so",
            &format!("libglxserver_nvidia.so.{version}"),
        ),
    ];
    modules.into_iter().filter_map(find_module).collect()
}
