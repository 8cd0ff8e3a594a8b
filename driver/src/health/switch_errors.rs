//! Fatal NVSwitch errors (SXids) in the kernel's log.
//!
//! An SXid names a switch and no GPU, so it is only reported. A GPU that it affects raises its own Xid.

use std::{collections::BTreeSet, fmt};

use kerf_api::PciAddress;

/// Bounds the memory and the events that a flood of distinct errors can cost.
const MAX_ERRORS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SwitchError {
    address: PciAddress,
    sxid: u32,
}

impl SwitchError {
    /// `nvidia-nvswitch3: SXid (PCI:0000:04:00.0): 20034, Fatal, Link 30 LTSSM Fault Up`
    pub fn parse(message: &str) -> Option<Self> {
        let (_, rest) = message
            .strip_prefix("nvidia-nvswitch")?
            .split_once(": SXid (PCI:")?;
        let (address, rest) = rest.split_once("): ")?;
        let (sxid, description) = rest.split_once(", ")?;
        description.starts_with("Fatal").then_some(())?;
        Some(Self {
            address: address.parse().ok()?,
            sxid: sxid.parse().ok()?,
        })
    }
}

impl fmt::Display for SwitchError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "the NVSwitch at {} reported fatal SXid {}, so jobs that use NVLink may fail; \
             read the log of nvidia-fabricmanager, then drain and reboot the node",
            self.address, self.sxid
        )
    }
}

/// Yields each distinct error once.
#[derive(Default)]
pub struct SwitchErrors {
    seen: BTreeSet<SwitchError>,
    new: Vec<SwitchError>,
}

impl SwitchErrors {
    pub fn insert(&mut self, error: SwitchError) {
        if self.seen.len() < MAX_ERRORS && self.seen.insert(error.clone()) {
            self.new.push(error);
        }
    }

    pub fn take_new(&mut self) -> Vec<SwitchError> {
        std::mem::take(&mut self.new)
    }
}
