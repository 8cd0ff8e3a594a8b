//! Labels the files that containers share with the driver.

use std::{io, path::Path};

use rustix::fs::{XattrFlags, setxattr};

use crate::{atomic_file, host_fs::HostFs};

/// Without categories, so that every pod of a claim can use the file.
const SHARED_LABEL: &str = "system_u:object_r:container_file_t:s0";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selinux {
    Disabled,
    Permissive,
    Enforcing,
}

impl Selinux {
    pub fn read_mode(host: &HostFs) -> io::Result<Self> {
        Ok(
            match atomic_file::ignore_not_found(fs_err::read(
                host.to_local_path("/sys/fs/selinux/enforce"),
            ))?
            .as_deref()
            {
                None => Self::Disabled,
                Some([b'0', ..]) => Self::Permissive,
                Some(_) => Self::Enforcing,
            },
        )
    }

    /// Fails only if the node enforces its policy.
    pub fn label_for_containers(self, paths: &[&Path]) -> io::Result<()> {
        for path in paths.iter().filter(|_| self != Self::Disabled) {
            let result = setxattr(
                *path,
                "security.selinux",
                SHARED_LABEL.as_bytes(),
                XattrFlags::empty(),
            );
            if let Err(errno) = result
                && self == Self::Enforcing
            {
                return Err(io::Error::other(format!(
                    "SELinux is enforcing, and {} cannot be labelled {SHARED_LABEL}: {errno}; \
                     install container-selinux on this node, or claim a whole GPU or a partition",
                    path.display()
                )));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_cannot_be_labelled_is_an_error_only_when_enforcing() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("sys/fs/selinux");
        // procfs has no extended attributes.
        let label_file = || {
            Selinux::read_mode(&HostFs::new(root.path()))?
                .label_for_containers(&[Path::new("/proc/self/comm")])
        };
        label_file().unwrap();
        fs_err::create_dir_all(&directory).unwrap();
        fs_err::write(directory.join("enforce"), "0").unwrap();
        label_file().unwrap();
        fs_err::write(directory.join("enforce"), "1").unwrap();
        assert!(
            label_file()
                .unwrap_err()
                .to_string()
                .starts_with("SELinux is enforcing, and /proc/self/comm")
        );
    }
}
