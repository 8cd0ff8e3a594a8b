//! Injects a limiter, Kerf's or HAMi's, into the containers of a share.

use std::{
    io,
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use kerf_api::ClaimUid;
use kerf_cdi_hook::PRELOAD_LISTS;
use kerf_limiter_format::{
    CLAIMS_DIRECTORY, COUNTERS_OFFSET, INSTALL_DIRECTORY, LIBRARY_FILE, LIMITS_FILE, Limit,
    USAGE_BLOCK_BYTES, USAGE_FILE,
};

use super::{
    container_device::ContainerDevice,
    container_edits::{Edits, Mount},
    installed_binary::{InstalledBinary, read_binary},
    selinux::Selinux,
};
use crate::{atomic_file, config::Config, host_fs::HostFs};

const HAMI_LIBRARY: &str = "/usr/local/vgpu/libvgpu.so";
const HAMI_CACHE: &str = "hami.cache";
/// Exceeds the size that either limiter's shared file needs.
const MAX_SHARED_FILE_BYTES: u64 = 4 << 20;

pub struct Limiter {
    pub host: HostFs,
    pub library: Library,
}

pub enum Library {
    Kerf(InstalledBinary),
    /// At this path on the node.
    Hami(PathBuf),
}

/// The container edits that inject the limiter.
pub struct Injection {
    pub edits: Edits,
    /// The limiter's path in the container.
    pub library: PathBuf,
    pub has_selinux: bool,
}

struct LibraryPaths {
    host_path: PathBuf,
    container_path: PathBuf,
}

/// The limiter's counters for one GPU of a claim.
#[derive(Clone, Copy)]
pub struct LimiterCounters {
    pub throttled_ns: u64,
    pub refused_allocation_count: u64,
}

impl Limiter {
    pub fn new(config: &Config) -> Self {
        let library = match config.hami_library.clone() {
            Some(path) => Library::Hami(path),
            // Not under /run, which many nodes mount noexec.
            None => Library::Kerf(InstalledBinary::new(
                config.limiter.clone(),
                config.plugin_dir().join(LIBRARY_FILE),
            )),
        };
        Self {
            host: HostFs::new(&config.discovery.host_root),
            library,
        }
    }

    /// Writes the claim's files in `claim_directory`, and the files that all claims share in `common_directory`. Returns
    /// `None` if no GPU of the claim is limited.
    pub fn write_files(
        &self,
        uid: &ClaimUid,
        container_devices: &[ContainerDevice],
        claim_directory: &Path,
        common_directory: &Path,
    ) -> io::Result<Option<Injection>> {
        let limits: Vec<_> = container_devices.iter().filter_map(format_limit).collect();
        if limits.is_empty() {
            return Ok(None);
        }
        let LibraryPaths {
            host_path: library,
            container_path: container_library_path,
        } = self.install_library().map_err(|cause| {
            io::Error::other(format!(
                "the limiter cannot be injected, and a share never runs without it: {cause}"
            ))
        })?;
        let preload_list = common_directory.join("ld.so.preload");
        let container_directory = Path::new(INSTALL_DIRECTORY)
            .join(CLAIMS_DIRECTORY)
            .join(uid.as_str());
        fs_err::create_dir_all(claim_directory)?;
        atomic_file::install(
            &preload_list,
            format!("{}\n", container_library_path.display()).as_bytes(),
            0o444,
        )?;
        atomic_file::install(
            &claim_directory.join(LIMITS_FILE),
            limits.concat().as_bytes(),
            0o444,
        )?;

        let selinux = Selinux::read_mode(&self.host)?;
        let mut edits = Edits::default();
        edits
            .mounts
            .push(Mount::library(&library, container_library_path.clone()));
        edits
            .mounts
            .extend(PRELOAD_LISTS.map(|path| Mount::read_only(&preload_list, path.into())));
        edits.mounts.push(Mount::read_only(
            &claim_directory.join(LIMITS_FILE),
            container_directory.join(LIMITS_FILE),
        ));
        let (shared, bytes) = match self.library {
            Library::Kerf(_) => (USAGE_FILE, limits.len() * USAGE_BLOCK_BYTES),
            Library::Hami(_) => {
                let locks = common_directory.join("vgpulock");
                fs_err::create_dir_all(&locks)?;
                fs_err::set_permissions(&locks, PermissionsExt::from_mode(0o1777))?;
                selinux.label_for_containers(&[&locks])?;
                edits
                    .mounts
                    .push(Mount::writable(&locks, "/tmp/vgpulock".into()));
                edits.env.push(format!(
                    "CUDA_DEVICE_MEMORY_SHARED_CACHE={}",
                    container_directory.join(HAMI_CACHE).display()
                ));
                // Without this, libvgpu.so relies on HAMi's monitor to enable the compute limit.
                edits.env.push("GPU_CORE_UTILIZATION_POLICY=force".into());
                (HAMI_CACHE, 0)
            }
        };
        create_shared_file(&claim_directory.join(shared), bytes as u64)?;
        edits.mounts.push(Mount::writable(
            &claim_directory.join(shared),
            container_directory.join(shared),
        ));
        selinux.label_for_containers(&[
            &claim_directory.join(LIMITS_FILE),
            &claim_directory.join(shared),
        ])?;
        Ok(Some(Injection {
            edits,
            library: container_library_path,
            has_selinux: selinux != Selinux::Disabled,
        }))
    }

    pub fn check(&self) -> io::Result<()> {
        match &self.library {
            Library::Kerf(binary) => binary.check_source(),
            Library::Hami(_) => self.install_library().map(drop),
        }
    }

    /// Validates the library on every call, because the loader ignores a preloaded library that it
    /// cannot read.
    fn install_library(&self) -> io::Result<LibraryPaths> {
        match &self.library {
            Library::Kerf(binary) => {
                binary.install(|| Ok(()))?;
                Ok(LibraryPaths {
                    host_path: binary.path.clone(),
                    container_path: Path::new(INSTALL_DIRECTORY).join(LIBRARY_FILE),
                })
            }
            Library::Hami(path) => {
                let resolved = self.host.resolve(Path::new("/"), path)?;
                read_binary(&self.host.to_local_path(&resolved), path)?;
                Ok(LibraryPaths {
                    host_path: resolved,
                    container_path: HAMI_LIBRARY.into(),
                })
            }
        }
    }
}

fn format_limit(ContainerDevice { gpu, limit, .. }: &ContainerDevice) -> Option<String> {
    let uuid = gpu.uuid.as_str();
    let share = (*limit)?;
    Some(
        Limit {
            uuid,
            memory_bytes: share.memory.0,
            cores_percent: share.cores.0,
        }
        .to_string(),
    )
}

/// Never truncates the file, which running containers may have mapped.
fn create_shared_file(path: &Path, bytes: u64) -> io::Result<()> {
    let file = atomic_file::open_shared(path)?;
    if file.metadata()?.len() < bytes {
        // In a sparse file, a write to the mapping would raise SIGBUS if the file system is full.
        rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, bytes)?;
    }
    file.set_permissions(PermissionsExt::from_mode(0o666))
}

/// Containers can write arbitrary values to the file, so the counters are only for display.
pub fn read_counters(claim_directory: &Path) -> impl Iterator<Item = LimiterCounters> + use<> {
    let usage_file = std::fs::File::open(claim_directory.join(USAGE_FILE)).ok();
    (0..).map_while(move |block_index| {
        let mut counts = [[0; 8]; 2];
        usage_file
            .as_ref()?
            .read_exact_at(
                counts.as_flattened_mut(),
                (block_index * USAGE_BLOCK_BYTES + COUNTERS_OFFSET) as u64,
            )
            .ok()?;
        let [throttled_ns, refused_allocation_count] = counts.map(u64::from_ne_bytes);
        Some(LimiterCounters {
            throttled_ns,
            refused_allocation_count,
        })
    })
}

/// Containers can grow these files, which consume the node's memory.
pub fn truncate_shared_files(claim_directory: &Path) -> io::Result<()> {
    for path in [USAGE_FILE, HAMI_CACHE].map(|name| claim_directory.join(name)) {
        if let Some(file) = atomic_file::ignore_not_found(path.metadata())?
            .filter(|file| file.blocks() * 512 > MAX_SHARED_FILE_BYTES)
        {
            fs_err::File::options()
                .write(true)
                .open(path)?
                .set_len(file.len().min(MAX_SHARED_FILE_BYTES))?;
        }
    }
    Ok(())
}
