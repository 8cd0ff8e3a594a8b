//! Reads the state of NVIDIA's kernel modules and GPUs from procfs and sysfs, without opening a
//! GPU.

use std::{io, os::unix::fs::MetadataExt, path::Path};

use kerf_api::{Pci, PciAddress};

use crate::{
    atomic_file::{ignore_not_found, list_file_names},
    host_fs::HostFs,
};

/// One loaded instance of the `nvidia` kernel module.
#[derive(Clone, Debug, PartialEq)]
pub struct KernelModule {
    /// The driver version, as in the libraries' file names.
    pub version: String,
    pub addresses: Vec<PciAddress>,
    pub uvm_major: Option<u32>,
    pub capabilities_major: Option<u32>,
    pub has_modeset: bool,
    /// The sysfs inode, which changes on a reload. A reload may renumber the GPUs.
    pub module_instance_id: u64,
}

impl KernelModule {
    pub fn read(host: &HostFs) -> io::Result<Option<Self>> {
        let version_file = host.to_local_path("/sys/module/nvidia/version");
        let Some(version) = ignore_not_found(fs_err::read_to_string(&version_file))? else {
            return Ok(None);
        };
        let devices = fs_err::read_to_string(host.to_local_path("/proc/devices"))?;
        let addresses = list_file_names(&host.to_local_path("/proc/driver/nvidia/gpus"))?;
        Ok(Some(Self {
            version: version.trim().into(),
            addresses: addresses
                .iter()
                .filter_map(|name| name.parse().ok())
                .collect(),
            uvm_major: find_character_major(&devices, "nvidia-uvm"),
            capabilities_major: find_character_major(&devices, "nvidia-caps"),
            has_modeset: find_character_major(&devices, "nvidia-modeset").is_some(),
            module_instance_id: fs_err::metadata(version_file)?.ino(),
        }))
    }

    pub fn is_same_instance(&self, other: &Self) -> bool {
        (self.module_instance_id, &self.version) == (other.module_instance_id, &other.version)
    }
}

fn find_character_major(devices: &str, name: &str) -> Option<u32> {
    let mut character = devices.lines().take_while(|line| *line != "Block devices:");
    character.find_map(|line| line.strip_suffix(name)?.trim().parse().ok())
}

/// Whether the PCI bus has an NVIDIA GPU, regardless of the driver that is bound to it.
pub fn has_nvidia_gpus(host: &HostFs) -> bool {
    let devices = host.to_local_path("/sys/bus/pci/devices");
    let has_prefix = |name: &String, file, start| {
        std::fs::read_to_string(devices.join(name).join(file))
            .is_ok_and(|text| text.starts_with(start))
    };
    list_file_names(&devices).is_ok_and(|names| {
        names
            .iter()
            .any(|name| has_prefix(name, "vendor", "0x10de") && has_prefix(name, "class", "0x03"))
    })
}

/// Checks the `driver` link, which an unbind removes before it waits for the GPU to be closed.
pub fn is_bound(host: &HostFs, address: &PciAddress) -> bool {
    let link = host
        .to_local_path("/sys/bus/pci/devices")
        .join(address.as_str())
        .join("driver");
    link.read_link()
        .is_ok_and(|driver| driver.ends_with("nvidia"))
}

pub fn read_pci_topology(host: &HostFs, address: &PciAddress) -> Pci {
    let device = host
        .to_local_path("/sys/bus/pci/devices")
        .join(address.as_str());
    let sysfs_path = fs_err::read_link(&device).unwrap_or_default();
    // The kernel writes -1 where there is no NUMA.
    let numa_node = fs_err::read_to_string(device.join("numa_node"))
        .ok()
        .and_then(|text| text.trim().parse().ok());
    Pci {
        address: address.clone(),
        root: find_root_complex(&sysfs_path, address),
        numa_node,
    }
}

/// A GPU without a known root complex uses its own bus, so that it matches no other device.
fn find_root_complex(sysfs_path: &Path, address: &PciAddress) -> String {
    let root = sysfs_path
        .iter()
        .filter_map(|component| component.to_str())
        .find(|component| component.starts_with("pci") && component.contains(':'));
    let own_bus = || {
        format!(
            "pci{}",
            address.as_str().rsplit_once(':').unwrap_or_default().0
        )
    };
    root.map_or_else(own_bus, String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn majors_come_from_character_devices_with_exactly_that_name() {
        let devices = "Character devices:\n  1 mem\n195 nvidia\n510 nvidia-uvm\n\nBlock devices:\n259 blkext\n";
        let majors = ["nvidia", "nvidia-uvm", "uvm", "blkext"]
            .map(|name| find_character_major(devices, name));
        assert_eq!(majors, [Some(195), Some(510), None, None]);
    }

    #[test]
    fn root_complex_is_the_first_bus_in_the_sysfs_path() {
        let address = "0001:3b:00.0".parse().unwrap();
        for (sysfs_path, root) in [
            (
                "../../../devices/pci0001:3a/0001:3a:00.0/0001:3b:00.0",
                "pci0001:3a",
            ),
            (
                "../../../devices/LNXSYSTM:00/VMBUS:01/47505500-0001/pci0001:00/0001:3b:00.0",
                "pci0001:00",
            ),
            ("", "pci0001:3b"),
        ] {
            assert_eq!(find_root_complex(Path::new(sysfs_path), &address), root);
        }
    }
}
