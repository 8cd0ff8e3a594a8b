//! Maps a host process to the share claims that it uses.

use kerf_api::ClaimUid;
use kerf_limiter_format::{CLAIMS_DIRECTORY, INSTALL_DIRECTORY, LIMITS_FILE};

use crate::host_fs::HostFs;

/// Returns the claims whose limits file `pid` has mounted, or `None` if its mounts are unreadable.
pub fn list_process_claims(host: &HostFs, pid: u32) -> Option<Vec<ClaimUid>> {
    let mounts = std::fs::read(host.to_local_path(format!("/proc/{pid}/mountinfo"))).ok()?;
    let directory = format!("{INSTALL_DIRECTORY}/{CLAIMS_DIRECTORY}/");
    let claim = |mount: &str| {
        mount
            .split(' ')
            .nth(4)?
            .split_once(&directory)?
            .1
            .strip_suffix(LIMITS_FILE)?
            .strip_suffix('/')?
            .parse()
            .ok()
    };
    Some(
        String::from_utf8_lossy(&mounts)
            .lines()
            .filter_map(claim)
            .collect(),
    )
}
