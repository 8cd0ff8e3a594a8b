//! Finds where NVIDIA's user-space driver is installed.

use std::{
    collections::BTreeSet,
    env::consts::ARCH,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use kerf_cdi_hook::{Root, ld_cache, ld_conf};
use tracing::debug;

use super::error::DiscoveryError;
use crate::{atomic_file::list_file_names, host_fs::HostFs};

const ROOTS: [&str; 4] = [
    "/run/nvidia/driver",          // GPU Operator
    "/home/kubernetes/bin/nvidia", // GKE
    "/var/lib/nvidia",             // Container-Optimized OS
    "/",                           // host packages, Talos
];
const PROGRAM_DIRECTORIES: [&str; 5] = [
    "usr/bin",
    "bin",
    "usr/local/bin",
    "usr/lib/nvidia/current",       // Debian
    "usr/libexec/nvidia/tesla/bin", // Bottlerocket
];
const NVML: &str = "libnvidia-ml.so.";

/// Returns the standard library directories and then those that the loader of `root` is configured
/// with, relative to `root`.
fn list_search_directories(host: &HostFs, root: &Path) -> Vec<PathBuf> {
    let mut directories = Vec::from([
        format!("usr/lib/{ARCH}-linux-gnu").into(),
        format!("usr/lib/{ARCH}-linux-gnu/nvidia/current").into(), // Debian
        "usr/lib64".into(),
        "lib64".into(),
        "usr/lib".into(),
        "usr/local/glibc/usr/lib".into(), // Talos
        "usr/lib/nvidia/tesla".into(),    // Bottlerocket
        PathBuf::new(),
    ]);
    for read_directories in [ld_conf::read_directories, ld_cache::read_directories] {
        let Some(resolved_root) = host.find(root, "") else {
            break;
        };
        match Root::open(&host.to_local_path(resolved_root))
            .and_then(|tree| read_directories(&tree))
        {
            Ok(paths) => directories.extend(
                paths
                    .iter()
                    .filter_map(|path| Some(path.strip_prefix("/").ok()?.into())),
            ),
            Err(error) => {
                debug!(root = %root.display(), "cannot read the loader's configuration: {error:#}")
            }
        }
    }
    let mut seen = BTreeSet::new();
    directories.retain(|directory| seen.insert(directory.clone()));
    directories
}

#[derive(Clone, PartialEq)]
pub struct FileFingerprint {
    inode: u64,
    mtime: i64,
    mtime_nsec: i64,
}

/// An installation whose version is the kernel module's. Paths are the node's.
#[derive(Clone, Debug, PartialEq)]
pub struct DriverRoot {
    pub path: PathBuf,
    /// The directory of `nvml`.
    pub libraries: PathBuf,
    pub nvml: PathBuf,
}

impl DriverRoot {
    pub fn find(
        host: &HostFs,
        configured: Option<&Path>,
        version: &str,
    ) -> Result<Self, DiscoveryError> {
        let roots = configured.map_or(ROOTS.map(Path::new).to_vec(), |root| vec![root]);
        let mut searched_paths = Vec::new();
        let mut candidates = Vec::new();
        for root in roots {
            for directory in list_search_directories(host, root) {
                searched_paths.push(root.join(&directory).display().to_string());
                let Some(libraries) = host.find(root, &directory) else {
                    continue;
                };
                if let Some(nvml) = host.find(root, directory.join(format!("{NVML}{version}"))) {
                    return Ok(Self {
                        path: root.into(),
                        libraries,
                        nvml,
                    });
                }
                candidates.push(libraries);
            }
        }
        let version = version.into();
        Err(
            match candidates
                .into_iter()
                .find_map(|libraries| find_other_version(host, libraries))
            {
                Some(found) => DiscoveryError::VersionMismatch { version, found },
                None => DiscoveryError::NoLibraries {
                    version,
                    searched_paths: searched_paths.join(", "),
                },
            },
        )
    }

    /// Returns the existing library directories, deduplicated and relative to the root. An
    /// installation can span several.
    pub fn list_library_directories(&self, host: &HostFs) -> Vec<PathBuf> {
        let candidates = list_search_directories(host, &self.path).into_iter();
        let mut seen = BTreeSet::new();
        candidates
            .flat_map(|directory| [directory.clone(), directory.join("vdpau")])
            .filter(|directory| {
                let resolved = host.find(&self.path, directory);
                resolved.is_some_and(|resolved| {
                    host.to_local_path(&resolved).is_dir() && seen.insert(resolved)
                })
            })
            .collect()
    }

    pub fn find_program(&self, host: &HostFs, name: &str) -> Option<PathBuf> {
        PROGRAM_DIRECTORIES
            .iter()
            .find_map(|directory| host.find(&self.path, format!("{directory}/{name}")))
    }

    /// Returns a value that changes when files are added to the installation or removed from it.
    pub fn read_fingerprint(&self, host: &HostFs) -> Vec<Option<FileFingerprint>> {
        let programs = PROGRAM_DIRECTORIES.map(|directory| self.path.join(directory));
        let read_one = |path: &PathBuf| {
            host.to_local_path(path)
                .metadata()
                .ok()
                .map(|dir| FileFingerprint {
                    inode: dir.ino(),
                    mtime: dir.mtime(),
                    mtime_nsec: dir.mtime_nsec(),
                })
        };
        // Installing a package in any library directory rewrites this.
        let loader_cache = self.path.join("etc/ld.so.cache");
        programs
            .iter()
            .chain([&self.libraries, &loader_cache])
            .map(read_one)
            .collect()
    }
}

fn find_other_version(host: &HostFs, libraries: PathBuf) -> Option<PathBuf> {
    let names = list_file_names(&host.to_local_path(&libraries)).ok()?;
    let versioned = names.iter().find(|name| {
        name.strip_prefix(NVML)
            .is_some_and(|version| version.contains('.'))
    });
    Some(libraries.join(versioned?))
}
