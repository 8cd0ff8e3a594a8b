//! The files of the NVIDIA driver that a container needs.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use super::{driver_root::DriverRoot, graphics, libraries::Libraries, named_file::NamedFile};
use crate::{atomic_file::list_file_names, host_fs::HostFs};

const PROGRAMS: [&str; 8] = [
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
    "nvidia-xconfig",
];
const FIRMWARE_PREFIXES: [&str; 2] = ["gsp", "ucodes"];
const FIRMWARE_DIRECTORIES: [&str; 4] = [
    "lib/firmware/updates",
    "lib/firmware",
    "usr/lib/firmware",
    "firmware",
];
const SOCKETS: [&str; 2] = [
    "run/nvidia-persistenced/socket",
    "run/nvidia-fabricmanager/socket",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DriverFiles {
    /// The driver version, as in the libraries' file names.
    pub version: String,
    pub libraries: Libraries,
    pub programs: Vec<NamedFile>,
    /// Named relative to the firmware directory.
    pub firmware: Vec<NamedFile>,
    pub x_modules: Vec<NamedFile>,
    pub optix_data: Option<NamedFile>,
    /// Contents by path in the container.
    pub loader_files: BTreeMap<PathBuf, String>,
}

impl DriverFiles {
    pub fn list(host: &HostFs, root: &DriverRoot, version: &str) -> io::Result<Self> {
        let program = |name: &str| {
            Some(NamedFile {
                name: name.into(),
                host_path: root.find_program(host, name)?,
            })
        };
        let directories = root.list_library_directories(host);
        Ok(Self {
            version: version.into(),
            libraries: Libraries::list(host, root, &directories, version)?,
            programs: PROGRAMS.into_iter().filter_map(program).collect(),
            firmware: list_firmware(host, root, version)?,
            x_modules: graphics::list_x_modules(host, root, &directories, version),
            optix_data: graphics::find_optix_data(host, root, &directories),
            loader_files: graphics::read_loader_files(host, root),
        })
    }
}

/// Returns the sockets of NVIDIA's running daemons, named relative to the root.
pub fn list_sockets(host: &HostFs, root: &DriverRoot) -> Vec<NamedFile> {
    let socket = |name: &str| {
        let host_path = [root.path.join(name), Path::new("/").join(name)]
            .into_iter()
            .find(|path| host.to_local_path(path).exists());
        Some(NamedFile {
            name: name.into(),
            host_path: host_path?,
        })
    };
    SOCKETS.into_iter().filter_map(socket).collect()
}

fn list_firmware(host: &HostFs, root: &DriverRoot, version: &str) -> io::Result<Vec<NamedFile>> {
    let relative_directory = format!("nvidia/{version}");
    let found = FIRMWARE_DIRECTORIES
        .iter()
        .find_map(|directory| host.find(&root.path, format!("{directory}/{relative_directory}")));
    let Some(directory) = found else {
        return Ok(Vec::new());
    };
    let is_image = |name: &String| {
        FIRMWARE_PREFIXES
            .iter()
            .any(|prefix| name.starts_with(prefix))
    };
    let images = list_file_names(&host.to_local_path(&directory))?
        .into_iter()
        .filter(is_image);
    Ok(images
        .map(|name| NamedFile {
            host_path: directory.join(&name),
            name: format!("{relative_directory}/{name}"),
        })
        .collect())
}
