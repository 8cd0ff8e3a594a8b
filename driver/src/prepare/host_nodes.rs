//! Creates a claim's device nodes in the host's `/dev`, as `nvidia-modprobe` would.
//!
//! A runtime cannot create nodes in a user namespace. It binds the host's node of the same path.

use std::{
    io,
    os::unix::fs::{PermissionsExt, chown},
    path::Path,
};

use rustix::fs::{CWD, FileType, Mode, lstat, makedev, mknodat};

use crate::{atomic_file, discovery::DeviceNode, host_fs::HostFs};

/// A node with other numbers is replaced: the majors of UVM and the capabilities change between loads.
pub fn create_missing_nodes<'a>(
    host: &HostFs,
    nodes: impl Iterator<Item = &'a DeviceNode>,
) -> io::Result<()> {
    for node in nodes {
        let path = host.to_local_path(&node.path);
        if !lstat(&path).is_ok_and(|stat| stat.st_rdev == makedev(node.major, node.minor)) {
            create_node(host, node, &path).map_err(|cause| {
                io::Error::other(format!(
                    "cannot create {} on the node: {cause}",
                    node.path.display()
                ))
            })?;
        }
    }
    Ok(())
}

fn create_node(host: &HostFs, node: &DeviceNode, path: &Path) -> io::Result<()> {
    let parameters =
        atomic_file::ignore_not_found(host.read("/proc/driver/nvidia/params"))?.unwrap_or_default();
    let read_parameter = |name| {
        parameters
            .lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse::<u32>().ok())
    };
    let mode = read_parameter("DeviceFileMode:").unwrap_or(0o666);
    // Capabilities are opened for reading.
    let mode = if node.path.starts_with("/dev/nvidia-caps") {
        mode & 0o444
    } else {
        mode
    };

    path.parent().map_or(Ok(()), fs_err::create_dir_all)?;
    let temporary_path = path.with_file_name(".kerf-node");
    atomic_file::ignore_not_found(fs_err::remove_file(&temporary_path))?;
    mknodat(
        CWD,
        &temporary_path,
        FileType::CharacterDevice,
        Mode::empty(),
        makedev(node.major, node.minor),
    )?;
    chown(
        &temporary_path,
        read_parameter("DeviceFileUID:"),
        read_parameter("DeviceFileGID:"),
    )?;
    fs_err::set_permissions(&temporary_path, PermissionsExt::from_mode(mode))?;
    fs_err::rename(temporary_path, path)
}
