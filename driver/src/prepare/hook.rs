//! Installs `kerf-cdi-hook` on the node.

use std::{
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use kerf_cdi_hook::{IMAGE_MOUNT_POINT, PROGRAM_NAME};
use rustix::mount::{MountFlags, mount};

use super::installed_binary::InstalledBinary;
use crate::{config::Config, host_fs::HostFs};

pub struct Hook {
    host: HostFs,
    directory: PathBuf,
    binary: InstalledBinary,
}

impl Hook {
    /// The runtime runs the hook as the root of the pod's user namespace, which cannot enter the
    /// kubelet's directories or the driver's own. No driver has an underscore in its name.
    pub fn new(config: &Config) -> Self {
        let directory = config.run_dir.join(format!("{}_hook", config.driver_name));
        let binary = InstalledBinary::new(config.hook.clone(), directory.join(PROGRAM_NAME));
        Self {
            host: HostFs::new(&config.discovery.host_root),
            directory,
            binary,
        }
    }

    pub fn get_path(&self) -> &Path {
        &self.binary.path
    }

    pub fn install(&self) -> io::Result<()> {
        let result = self.binary.install(|| self.set_up_directory());
        result.map_err(|cause| io::Error::other(format!("cannot install {PROGRAM_NAME}: {cause}")))
    }

    fn set_up_directory(&self) -> io::Result<()> {
        fs_err::create_dir_all(&self.directory)?;
        // Mount a separate tmpfs, because many nodes mount /run noexec.
        if fs_err::metadata(&self.directory)?.dev()
            == fs_err::metadata(self.directory.join(".."))?.dev()
        {
            let flags = MountFlags::NOSUID | MountFlags::NODEV;
            mount(
                "kerf-hook",
                &self.directory,
                "tmpfs",
                flags,
                c"mode=755,size=32m",
            )?;
        }
        let mount_point = self.directory.join(IMAGE_MOUNT_POINT);
        fs_err::create_dir_all(&mount_point)?;
        for directory in mount_point.ancestors().take(3) {
            fs_err::set_permissions(directory, PermissionsExt::from_mode(0o755))?;
        }
        if self.host.find("/", &mount_point).is_none() {
            return Err(io::Error::other(format!(
                "the node does not see {}; mount its parent in the driver's pod with mountPropagation: Bidirectional",
                self.directory.display()
            )));
        }
        Ok(())
    }
}
