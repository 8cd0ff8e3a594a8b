//! Which GPUs a process may use. As on real machines, its device cgroup decides.

use std::{os::fd::OwnedFd, path::Path, process, thread};

use rustix::{
    fs::{self, CWD, FileType, Mode, OFlags},
    io::Errno,
};

use crate::{
    Condition, Gpu, Machine,
    mig::{Instance, get_capability_minor},
    version_patch,
};

pub const MAJOR: u32 = 195;
pub const CONTROL_MINOR: u32 = 255;

pub enum AttachError {
    NoModule,
    /// The library's version differs from the kernel module's.
    VersionMismatch,
    /// The device cgroup forbids `/dev/nvidiactl`.
    Forbidden,
}

impl Machine {
    /// Returns the indices in `gpus` of the GPUs that the calling process can use.
    pub fn attach(&self) -> Result<Vec<usize>, AttachError> {
        let module = self.module.as_ref().ok_or(AttachError::NoModule)?;
        match self.try_open("nvidiactl", MAJOR, CONTROL_MINOR) {
            Err(Errno::PERM) => return Err(AttachError::Forbidden),
            Err(_) => return Err(AttachError::NoModule),
            Ok(()) if !version_patch::is_compatible_with(&module.version) => {
                return Err(AttachError::VersionMismatch);
            }
            Ok(()) => {}
        }
        let usable = self.gpus.iter().enumerate().filter(|(_, gpu)| {
            !matches!(gpu.condition, Condition::Drained | Condition::Unbound)
                && self
                    .try_open(&format!("nvidia{}", gpu.minor), MAJOR, gpu.minor)
                    .is_ok()
        });
        Ok(usable.map(|(gpu_index, _)| gpu_index).collect())
    }

    /// Returns the instances of `gpu` that have a compute instance, and whose capabilities the
    /// caller has.
    pub fn list_usable_instances(&self, gpu: &Gpu) -> Vec<Instance> {
        let major = self
            .module
            .as_ref()
            .map_or(0, |module| module.get_capabilities_major());
        let has_capability = |minor| {
            self.try_open(&format!("nvidia-caps/nvidia-cap{minor}"), major, minor)
                .is_ok()
        };
        let is_usable = |instance: &&Instance| {
            let first_minor = get_capability_minor(gpu.minor, instance.id());
            instance.uuid.is_some()
                && has_capability(first_minor)
                && has_capability(first_minor + 1)
        };
        gpu.instances.iter().filter(is_usable).cloned().collect()
    }

    fn try_open(&self, name: &str, major: u32, minor: u32) -> Result<(), Errno> {
        let flags = if major == MAJOR {
            OFlags::RDWR
        } else {
            OFlags::RDONLY
        };
        // A device node that the cgroup allows fails with ENXIO, because no kernel driver backs it.
        match self.open(name, major, minor, flags) {
            Ok(_) | Err(Errno::NXIO) => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn open(
        &self,
        name: &str,
        major: u32,
        minor: u32,
        flags: OFlags,
    ) -> Result<OwnedFd, Errno> {
        if self.unguarded {
            return Err(Errno::NXIO);
        }
        let open = |path: &Path| fs::open(path, flags | OFlags::CLOEXEC, Mode::empty());
        let path = Path::new("/dev").join(name);
        match open(&path) {
            // NVIDIA's libraries create missing device nodes, if permitted.
            Err(Errno::NOENT) if may_create_node(major) => {
                let directory = path
                    .parent()
                    .filter(|parent| parent.exists())
                    .unwrap_or(Path::new("/dev"));
                let temporary_node = directory.join(format!(
                    ".nvidia-{}-{:?}-{major}-{minor}",
                    process::id(),
                    thread::current().id()
                ));
                let mode = Mode::RUSR | Mode::WUSR;
                fs::mknodat(
                    CWD,
                    &temporary_node,
                    FileType::CharacterDevice,
                    mode,
                    fs::makedev(major, minor),
                )?;
                let opened = open(&temporary_node);
                fs::unlink(&temporary_node).and(opened)
            }
            other => other,
        }
    }
}

/// As in `nvidia-modprobe`, `ModifyDeviceFiles` does not apply to capability nodes.
fn may_create_node(major: u32) -> bool {
    let parameters = std::fs::read_to_string("/proc/driver/nvidia/params").unwrap_or_default();
    major != MAJOR || !parameters.contains("ModifyDeviceFiles: 0")
}
