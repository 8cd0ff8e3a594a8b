//! A claim's CDI spec and limiter files. They are derived from its checkpoint and the inventory,
//! and do not survive a reboot.

use std::{
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use kerf_api::{ClaimUid, DriverName};

use super::{
    cdi,
    container_device::ContainerDevice,
    limiter::{Limiter, truncate_shared_files},
};
use crate::{atomic_file, checkpoint::ClaimCheckpoint, discovery::Inventory};

pub struct ClaimFiles {
    driver: DriverName,
    pub limiter: Limiter,
    hook_path: PathBuf,
    cdi_directory: PathBuf,
    /// This path and `claims_directory` are the same on the host and in the driver's container.
    common_directory: PathBuf,
    claims_directory: PathBuf,
}

impl ClaimFiles {
    pub fn open(
        driver: &DriverName,
        limiter: Limiter,
        hook_path: &Path,
        cdi_dir: &Path,
        run_dir: &Path,
    ) -> io::Result<Self> {
        let common_directory = run_dir.join(driver.as_str());
        let claims_directory = common_directory.join("claims");
        fs_err::create_dir_all(cdi_dir)?;
        fs_err::create_dir_all(&claims_directory)?;
        // Some of the files are world-writable for containers, and must be inaccessible to host
        // users.
        fs_err::set_permissions(&common_directory, PermissionsExt::from_mode(0o700))?;
        Ok(Self {
            driver: driver.clone(),
            limiter,
            hook_path: hook_path.into(),
            cdi_directory: cdi_dir.into(),
            common_directory,
            claims_directory,
        })
    }

    /// Writes the spec last, so that it never refers to a missing file.
    pub fn write(
        &self,
        checkpoint: &ClaimCheckpoint,
        container_devices: &[ContainerDevice],
        inventory: &Inventory,
    ) -> io::Result<()> {
        let uid = &checkpoint.claim.uid;
        let limiter = self.limiter.write_files(
            uid,
            container_devices,
            &self.get_claim_directory(uid),
            &self.common_directory,
        )?;
        let spec = cdi::build_spec(
            &self.driver,
            &self.hook_path,
            checkpoint,
            container_devices,
            inventory,
            limiter,
        );
        atomic_file::update(&self.get_spec_path(uid), &serde_json::to_vec(&spec)?).map(drop)
    }

    pub fn truncate_oversized_files(&self) -> io::Result<()> {
        atomic_file::list_file_names(&self.claims_directory)?
            .iter()
            .try_for_each(|claim| truncate_shared_files(&self.claims_directory.join(claim)))
    }

    /// Prevents new containers from using the claim. Running containers are unaffected.
    pub fn remove_cdi_spec(&self, uid: &ClaimUid) -> io::Result<()> {
        atomic_file::remove(&self.get_spec_path(uid))
    }

    pub fn remove(&self, uid: &ClaimUid) -> io::Result<()> {
        self.remove_cdi_spec(uid)?;
        atomic_file::ignore_not_found(fs_err::remove_dir_all(self.get_claim_directory(uid)))
            .map(drop)
    }

    pub fn list_claims_with_specs(&self) -> io::Result<Vec<ClaimUid>> {
        let prefix = format!("{}-claim_", self.driver);
        let uid = |name: &String| name.strip_circumfix(&prefix, ".json")?.parse().ok();
        Ok(atomic_file::list_file_names(&self.cdi_directory)?
            .iter()
            .filter_map(uid)
            .collect())
    }

    pub fn get_claim_directory(&self, uid: &ClaimUid) -> PathBuf {
        self.claims_directory.join(uid.as_str())
    }

    fn get_spec_path(&self, uid: &ClaimUid) -> PathBuf {
        self.cdi_directory
            .join(format!("{}-claim_{uid}.json", self.driver))
    }
}

#[cfg(test)]
mod tests;
