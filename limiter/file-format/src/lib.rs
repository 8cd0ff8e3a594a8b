//! The formats of the files that the driver writes for the limiter. Their paths in a container:
//!
//! ```text
//! /usr/lib/kerf/libkerf.so
//! /usr/lib/kerf/claims/<uid>/limits    read-only; a line for each limited GPU
//! /usr/lib/kerf/claims/<uid>/ledger    the usage file: writable; a zeroed usage block for each
//! line
//! ```
//!
//! The limiter resolves them relative to its own path, so no environment variable can redirect it.
#![no_std]

use core::fmt;

/// The mount point. It is not under /run, which a container's init may cover with its own mount.
pub const INSTALL_DIRECTORY: &str = "/usr/lib/kerf";
pub const LIBRARY_FILE: &str = "libkerf.so";
pub const CLAIMS_DIRECTORY: &str = "claims";
pub const LIMITS_FILE: &str = "limits";
pub const USAGE_FILE: &str = "ledger";
pub const USAGE_BLOCK_BYTES: usize = 32 << 10;
/// The offset in a usage block of two `u64` counters: nanoseconds throttled, and allocations
/// refused.
pub const COUNTERS_OFFSET: usize = 32_024;

/// A line of a limits file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limit<'a> {
    pub uuid: &'a str,
    pub memory_bytes: u64,
    /// Zero means no compute limit.
    pub cores_percent: u64,
}

impl fmt::Display for Limit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            f,
            "{} memory={} cores={}",
            self.uuid, self.memory_bytes, self.cores_percent
        )
    }
}

impl<'a> Limit<'a> {
    /// Parses each line of `text`. An `Err` holds the malformed line.
    pub fn parse_lines(text: &'a str) -> impl Iterator<Item = Result<Self, &'a str>> {
        text.split_inclusive('\n')
            .map(|line| Self::parse_line(line).ok_or(line))
    }

    /// Ignores unknown fields, which a later release may add. Rejects a `line` without a newline,
    /// because it may be truncated.
    fn parse_line(line: &'a str) -> Option<Self> {
        let (uuid, fields) = line.strip_suffix('\n')?.split_once(' ')?;
        let parse_field = |name| {
            fields
                .split(' ')
                .find_map(|field| field.strip_prefix(name))?
                .parse()
                .ok()
        };
        Some(Self {
            uuid,
            memory_bytes: parse_field("memory=")?,
            cores_percent: parse_field("cores=")?,
        })
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::string::ToString;

    use super::*;

    const LIMIT: Limit = Limit {
        uuid: "GPU-1",
        memory_bytes: 3 << 30,
        cores_percent: 30,
    };

    #[test]
    fn limits_round_trip_and_unknown_fields_are_ignored() {
        let file = LIMIT.to_string() + "GPU-1 later=yes cores=30 memory=3221225472\n";
        assert!(Limit::parse_lines(&file).eq([Ok(LIMIT); 2]));
    }

    #[test]
    fn truncated_or_malformed_lines_are_rejected() {
        for line in [
            "GPU-1 memory=1 cores=3",
            "GPU-1 memory=4Gi cores=0\n",
            "GPU-1 memory=1\n",
            "\n",
        ] {
            assert!(Limit::parse_lines(line).eq([Err(line)]));
        }
    }
}
