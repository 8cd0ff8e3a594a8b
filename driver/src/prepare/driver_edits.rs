//! The mounts and the hook configuration that give a container the NVIDIA driver's files.

use std::{
    collections::BTreeMap,
    env::consts::ARCH,
    path::{Path, PathBuf},
};

use super::{container_device::ContainerDevice, container_edits::Mount, limiter::Injection};
use crate::{
    checkpoint::{Access, ClaimCheckpoint},
    discovery::{DriverFiles, Inventory, NamedFile},
};

const PROGRAM_DIRECTORY: &str = "/usr/bin";
/// NVIDIA's forward compatibility libraries fail on these brands with CUDA error 804.
const CONSUMER_BRANDS: [&str; 2] = ["GeForce", "Titan"];
/// Paths below a library directory from which other libraries load the driver, with the SONAME.
const PLUGIN_PATHS: [(&str, &str); 2] = [
    ("gbm/nvidia-drm_gbm.so", "libnvidia-allocator.so.1"),
    ("vdpau/libvdpau_nvidia.so.1", "libvdpau_nvidia.so.1"),
];

/// The library directory of Red Hat and SUSE images.
const LIB64_DIRECTORY: &str = "/usr/lib64";
/// Names with their SONAMEs. A mount takes runc over ten times as long as a link takes the hook, so
/// only these are mounted in both library directories. They hide any stubs that the image has there.
const ESSENTIAL_LIBRARIES: [(&str, &str); 3] = [
    ("libcuda.so", "libcuda.so.1"),
    ("libcuda.so.1", "libcuda.so.1"),
    ("libnvidia-ml.so.1", "libnvidia-ml.so.1"),
];

/// Returns the library directory of Debian and Ubuntu images, where all of the driver's libraries
/// are mounted.
pub fn get_library_directory() -> PathBuf {
    format!("/usr/lib/{ARCH}-linux-gnu").into()
}

pub fn list_mounts(inventory: &Inventory) -> Vec<Mount> {
    let files = &inventory.files;
    let mut mounts = Vec::new();
    let mut mount_under = |directory: &Path, files: &[NamedFile]| {
        mounts.extend(
            files
                .iter()
                .map(|file| Mount::read_only(&file.host_path, directory.join(&file.name))),
        );
    };
    let essentials = Vec::from_iter(ESSENTIAL_LIBRARIES.into_iter().filter_map(
        |(name, soname)| {
            Some(NamedFile {
                name: name.into(),
                host_path: files.libraries.get(soname)?.host_path.clone(),
            })
        },
    ));
    let mut others = files.libraries.files.clone();
    others.retain(|library| !essentials.contains(library));
    mount_under(Path::new(LIB64_DIRECTORY), &essentials);
    mount_under(&get_library_directory(), &essentials);
    mount_under(&get_library_directory(), &others);
    for directory in ["/usr/lib/xorg/modules", "/usr/lib64/xorg/modules"] {
        mount_under(Path::new(directory), &files.x_modules);
    }
    mount_under(Path::new(PROGRAM_DIRECTORY), &files.programs);
    mount_under(Path::new("/lib/firmware"), &files.firmware);
    for files in [
        files.optix_data.as_slice(),
        &inventory.sockets,
        &inventory.gpu_direct.files,
    ] {
        mount_under(Path::new("/"), files);
    }
    mounts
}

pub fn build_hook_config(
    checkpoint: &ClaimCheckpoint,
    container_devices: &[ContainerDevice],
    inventory: &Inventory,
    limiter: Option<&Injection>,
) -> kerf_cdi_hook::Config {
    let files = &inventory.files;
    let library_directory = get_library_directory();
    let mut libraries = files.libraries.aliases.clone();
    libraries.extend(
        files
            .libraries
            .files
            .iter()
            .map(|file| (file.name.clone(), file.name.clone())),
    );
    let is_consumer_gpu = |container_device: &ContainerDevice| {
        CONSUMER_BRANDS
            .iter()
            .any(|brand| container_device.gpu.brand.starts_with(brand))
    };
    let drm_nodes = inventory.drm_nodes.values().flatten();
    kerf_cdi_hook::Config {
        claim_uid: checkpoint.claim.uid.to_string(),
        driver_version: files.version.clone(),
        supports_forward_compatibility: !container_devices.iter().any(is_consumer_gpu),
        links: list_links(files, &library_directory),
        files: files.loader_files.clone(),
        library_directory,
        libraries,
        limiter: limiter.map(|limiter| limiter.library.clone()),
        has_selinux: limiter.is_some_and(|limiter| limiter.has_selinux),
        hides_other_gpus: checkpoint
            .devices
            .iter()
            .any(|device| device.access != Access::Admin),
        drm_links: drm_nodes
            .map(|node| (node.name.clone(), node.link_name.clone()))
            .collect(),
    }
}

/// Targets by path, which is absolute or below the image's library directory.
fn list_links(files: &DriverFiles, library_directory: &Path) -> BTreeMap<PathBuf, PathBuf> {
    let libraries = &files.libraries;
    let mut sonames = BTreeMap::new();
    let aliases = libraries
        .aliases
        .iter()
        .map(|(alias, soname)| (alias.as_str(), soname.as_str()));
    sonames.extend(
        aliases
            .chain(PLUGIN_PATHS)
            .map(|(path, soname)| (PathBuf::from(path), soname)),
    );
    for NamedFile { name, .. } in &libraries.files {
        sonames.insert(Path::new(LIB64_DIRECTORY).join(name), name);
    }
    // Scripts, and NVIDIA's toolkit in a nested runtime, read the driver's version from these names.
    for (stem, soname) in [
        ("libcuda.so", "libcuda.so.1"),
        ("libnvidia-ml.so", "libnvidia-ml.so.1"),
    ] {
        sonames.insert(format!("{stem}.{}", files.version).into(), soname);
    }
    sonames.retain(|_, soname| libraries.get(soname).is_some());

    let mut links = BTreeMap::from_iter(
        sonames
            .into_iter()
            .map(|(path, soname)| (path, library_directory.join(soname))),
    );
    // Entry points that were written for GKE's device plugin call it there.
    if files
        .programs
        .iter()
        .any(|program| program.name == "nvidia-smi")
    {
        links.insert(
            "/usr/local/nvidia/bin/nvidia-smi".into(),
            Path::new(PROGRAM_DIRECTORY).join("nvidia-smi"),
        );
    }
    links
}
