//! The reasons why discovery finds no usable NVIDIA driver.

use std::path::PathBuf;

/// Why no GPU can be used yet.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum DiscoveryError {
    #[error("the nvidia kernel module is not loaded; install the NVIDIA driver on this node")]
    NoModule,
    #[error("NVIDIA driver {0} is too old; install {MIN_DRIVER_BRANCH} or later")]
    TooOld(String),
    #[error(
        "kernel module {version} is loaded, but libnvidia-ml.so.{version} is in none of {searched_paths}; \
         install the driver's libraries, or set nvidiaDriverRoot"
    )]
    NoLibraries {
        version: String,
        searched_paths: String,
    },
    #[error(
        "kernel module {version} is loaded, but the library is {found}; reload the module or reboot the node"
    )]
    VersionMismatch { version: String, found: PathBuf },
    #[error(
        "{0} has NVML but no libcuda.so.1 of the same version; install the driver's CUDA library"
    )]
    NoCuda(PathBuf),
    #[error(
        "the nvidia-uvm kernel module, which CUDA needs, is not loaded; run `modprobe nvidia-uvm` on this node"
    )]
    NoUvm,
    #[error("{0}")]
    Unreadable(String),
}

pub(super) const MIN_DRIVER_BRANCH: u32 = 470;

impl From<std::io::Error> for DiscoveryError {
    fn from(error: std::io::Error) -> Self {
        Self::Unreadable(error.to_string())
    }
}
