//! The device nodes that give access to MIG instances.

use std::{collections::BTreeMap, io, path::PathBuf};

use kerf_api::GpuIndex;

use super::{device_nodes::DeviceNode, inventory::Inventory};
use crate::host_fs::HostFs;

/// Returns the capability nodes of each GPU instance that has a compute instance, together with
/// those of its compute instances.
pub fn read_capability_nodes(
    host: &HostFs,
    inventory: &Inventory,
) -> io::Result<BTreeMap<(GpuIndex, u32), Vec<DeviceNode>>> {
    let instances = inventory
        .instances
        .iter()
        .flat_map(|(index, all)| all.iter().map(move |(start, ids)| (*index, *start, ids)));
    let mut usable = instances
        .filter(|(.., ids)| !ids.compute.is_empty())
        .peekable();
    let Some(major) = usable.peek().and(inventory.capabilities_major) else {
        return Ok(BTreeMap::new());
    };
    let minors = fs_err::read_to_string(host.to_local_path("/proc/driver/nvidia-caps/mig-minors"))?;
    let node = |capability: String| {
        let minor = minors.lines().find_map(|line| {
            line.strip_prefix(&capability)?
                .strip_prefix("/access ")?
                .parse()
                .ok()
        })?;
        let path = PathBuf::from(format!("/dev/nvidia-caps/nvidia-cap{minor}"));
        Some(DeviceNode { path, major, minor })
    };
    let nodes = usable.filter_map(|(index, start, ids)| {
        let instance = format!("gpu{}/gi{}", inventory.gpus.get(&index)?.minor, ids.id);
        let compute = ids.compute.iter().map(|id| format!("{instance}/ci{id}"));
        Some((
            (index, start),
            [instance.clone()]
                .into_iter()
                .chain(compute)
                .map(node)
                .collect::<Option<_>>()?,
        ))
    });
    Ok(nodes.collect())
}
