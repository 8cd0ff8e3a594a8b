//! Leaves the container only the GPU device nodes that it was assigned.
//!
//! The device cgroup does that for most containers. A privileged one gets every node of the host,
//! and its CUDA programs would take another tenant's GPU for device 0.

use std::path::Path;

use anyhow::Context;
use rustix::{
    fs::{self, AtFlags, Dev, FileType},
    mount::MountFlags,
};

use crate::{Config, mounts::Container, oci::Spec};

const CAPABILITY_DIRECTORY: &str = "/dev/nvidia-caps";
const DRM_DIRECTORY: &str = "/dev/dri";
const MODULE_PARAMETERS: &str = "/proc/driver/nvidia/params";
const PROFILE_PATH: &str = "/etc/nvidia/nvidia-application-profiles-rc.d/10-kerf.conf";

struct Devices<'a> {
    container: &'a Container,
    spec: &'a Spec,
    hides_other_gpus: bool,
    /// The file system of `/dev`, unless that is a volume of the pod.
    private_file_system: Option<Dev>,
}

pub fn configure_devices(
    container: &Container,
    spec: &Spec,
    config: &Config,
) -> anyhow::Result<()> {
    let dev = container
        .mounted
        .resolve("/dev")?
        .context("the container has no /dev")?;
    let devices = Devices {
        container,
        spec,
        hides_other_gpus: config.hides_other_gpus,
        private_file_system: spec.has_private_dev().then_some(fs::fstat(dev)?.st_dev),
    };
    let mut gpu_mask = 0u64;
    for name in container.mounted.list_directory("/dev")? {
        if let Some(minor) = name
            .strip_prefix("nvidia")
            .and_then(|digits| digits.parse().ok())
            && devices.filter_node("/dev", &name)?
        {
            gpu_mask |= 1u64.unbounded_shl(minor);
        }
    }
    for name in container.mounted.list_directory(CAPABILITY_DIRECTORY)? {
        devices.filter_node(CAPABILITY_DIRECTORY, &name)?;
    }
    for (name, link) in &config.drm_links {
        if devices.filter_node(DRM_DIRECTORY, name)? && devices.is_private(DRM_DIRECTORY)? {
            let directory = container
                .mounted
                .require_directory(Path::new(DRM_DIRECTORY).join("by-path"))?;
            directory.replace_link(link, &Path::new("..").join(name))?;
        }
    }
    if config.libraries.contains_key("libEGL_nvidia.so.0") && gpu_mask != 0 {
        write_application_profile(container, gpu_mask)?;
    }
    if config.hides_other_gpus {
        devices.disable_node_creation()
    } else {
        Ok(())
    }
}

impl Devices<'_> {
    /// Hides the node unless the container may use it, and returns whether it is still visible.
    fn filter_node(&self, directory: &str, name: &str) -> anyhow::Result<bool> {
        let path = Path::new(directory).join(name);
        let root = &self.container.mounted;
        let Some(node) = root.resolve_as(&path, FileType::CharacterDevice)? else {
            return Ok(false);
        };
        if !self.hides_other_gpus || self.spec.is_device_assigned(fs::fstat(&node)?.st_rdev) {
            return Ok(true);
        }
        match root.resolve(directory)? {
            Some(parent) if self.is_private(directory)? && self.is_private(&path)? => {
                fs::unlinkat(parent, name, AtFlags::empty())
                    .with_context(|| format!("cannot remove {path:?}"))?
            }
            // The node is in a hostPath volume, so removing it would remove the host's.
            _ => self
                .container
                .bind_read_only(&node, &path, MountFlags::NODEV)?,
        }
        Ok(false)
    }

    fn is_private(&self, path: impl AsRef<Path>) -> anyhow::Result<bool> {
        let Some(handle) = self.container.mounted.resolve(path)? else {
            return Ok(false);
        };
        Ok(self.private_file_system == Some(fs::fstat(handle)?.st_dev))
    }

    /// NVIDIA's libraries create the nodes that they miss, unless the module's parameters forbid it.
    /// Those parameters do not cover the capability nodes of MIG instances.
    fn disable_node_creation(&self) -> anyhow::Result<()> {
        let container = self.container;
        if let Some(parameters) = container.mounted.read_file(MODULE_PARAMETERS)? {
            let parameters = String::from_utf8_lossy(&parameters)
                .replace("ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0");
            container.cover_file(
                Path::new(MODULE_PARAMETERS),
                ".nvidia-params",
                parameters.as_bytes(),
            )?;
        }
        let path = Path::new(CAPABILITY_DIRECTORY);
        let directory = container.mounted.resolve_as(path, FileType::Directory)?;
        directory.map_or(Ok(()), |directory| {
            container.bind_read_only(&directory, path, MountFlags::empty())
        })
    }
}

/// NVIDIA's EGL and Vulkan drivers enumerate the GPUs whose minor numbers are in this mask.
fn write_application_profile(container: &Container, gpu_mask: u64) -> anyhow::Result<()> {
    let profile = format!(
        r#"{{"rules": [{{"pattern": [], "profile": "kerf"}}], "profiles": [{{"name": "kerf", "settings": ["EGLVisibleDGPUDevices", {gpu_mask:#x}]}}]}}"#
    );
    container
        .image
        .write_file(Path::new(PROFILE_PATH), profile.as_bytes())
}
