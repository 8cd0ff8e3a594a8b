//! A file of the NVIDIA driver that containers get.

use std::path::PathBuf;

/// A host file, and its name in containers.
#[derive(Clone, Debug, PartialEq)]
pub struct NamedFile {
    pub name: String,
    pub host_path: PathBuf,
}
