//! Reproduces a container's limiter and claim files without Kubernetes.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use kerf_limiter_format::{
    CLAIMS_DIRECTORY, LIBRARY_FILE, LIMITS_FILE, Limit, USAGE_BLOCK_BYTES, USAGE_FILE,
};
use tempfile::TempDir;

use crate::{
    command::{BINARY_DIRECTORY, LIMITER_PATH},
    cuda_client::CudaClient,
};

pub const MIB: u64 = 1 << 20;

/// An environment that provides CUDA and NVML to programs.
pub trait Host: Sync {
    fn build_command(&self, program: &Path) -> Command;

    /// Starts a client with a context on the first GPU.
    fn start_client(&self) -> CudaClient {
        self.start_uninitialized_client().with_context(0)
    }

    /// Starts a client that has made no CUDA call.
    fn start_uninitialized_client(&self) -> CudaClient {
        CudaClient::start(&mut self.build_command(&BINARY_DIRECTORY.join("cuda-client")))
    }

    /// Starts a client with PID 1 in a new PID namespace, like a container's first process.
    fn start_client_in_pid_namespace(&self) -> CudaClient {
        let mut unshare = self.build_command("unshare".as_ref());
        CudaClient::start(
            unshare
                .args(["-Urp", "--kill-child"])
                .arg(BINARY_DIRECTORY.join("cuda-client")),
        )
        .with_context(0)
    }
}

#[derive(Clone)]
pub struct Claim(Arc<TempDir>);

impl Claim {
    /// Each of `shares` is a GPU's UUID, its memory limit in MiB and its compute limit in percent.
    pub fn from_limits(shares: &[(String, u64, u64)]) -> Self {
        let claim = Self(tempfile::tempdir().unwrap().into());
        let format_limit = |(uuid, mib, cores): &(String, u64, u64)| {
            Limit {
                uuid,
                memory_bytes: mib * MIB,
                cores_percent: *cores,
            }
            .to_string()
        };
        fs::write(
            claim.get_file_path(LIMITS_FILE),
            shares.iter().map(format_limit).collect::<String>(),
        )
        .unwrap();
        File::create(claim.get_file_path(USAGE_FILE))
            .unwrap()
            .set_len((shares.len() * USAGE_BLOCK_BYTES) as u64)
            .unwrap();
        claim
    }

    pub fn get_file_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}

pub struct Container<'a> {
    host: &'a dyn Host,
    directory: TempDir,
    pub claims: Vec<Claim>,
}

impl<'a> Container<'a> {
    pub fn new(host: &'a dyn Host, claims: &[&Claim]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        symlink(&*LIMITER_PATH, directory.path().join(LIBRARY_FILE)).unwrap();
        fs::create_dir(directory.path().join(CLAIMS_DIRECTORY)).unwrap();
        for (index, claim) in claims.iter().enumerate() {
            symlink(
                claim.0.path(),
                directory
                    .path()
                    .join(CLAIMS_DIRECTORY)
                    .join(index.to_string()),
            )
            .unwrap();
        }
        Self {
            host,
            directory,
            claims: claims.iter().copied().cloned().collect(),
        }
    }

    pub fn get_limiter_path(&self) -> PathBuf {
        self.directory.path().join(LIBRARY_FILE)
    }
}

impl Host for Container<'_> {
    fn build_command(&self, program: &Path) -> Command {
        let mut command = self.host.build_command(program);
        command.env("LD_PRELOAD", self.get_limiter_path());
        command
    }
}
