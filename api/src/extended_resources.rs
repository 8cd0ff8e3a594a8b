//! The extended resources through which pods request NVIDIA GPUs from device plugins.

pub const GPU: &str = "nvidia.com/gpu";
pub const MIG_PREFIX: &str = "nvidia.com/mig-";
pub const HAMI_MEMORY: &str = "nvidia.com/gpumem";
pub const HAMI_CORES: &str = "nvidia.com/gpucores";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ResourceKind {
    Count,
    Memory,
    MemoryPercent,
    Cores,
    Priority,
    /// A count of the time-sliced replicas that NVIDIA's plugin advertises, which have no limits.
    Replicas,
}

/// The resources of one family are served by one plugin, and together form one request.
pub const FAMILIES: [&[(&str, ResourceKind)]; 4] = [
    &[
        (GPU, ResourceKind::Count),
        (HAMI_MEMORY, ResourceKind::Memory),
        ("nvidia.com/gpumem-percentage", ResourceKind::MemoryPercent),
        (HAMI_CORES, ResourceKind::Cores),
        ("nvidia.com/priority", ResourceKind::Priority),
    ],
    &[("nvidia.com/gpu.shared", ResourceKind::Replicas)],
    &[
        ("volcano.sh/gpu-number", ResourceKind::Count),
        ("volcano.sh/gpu-memory", ResourceKind::Memory),
    ],
    &[
        ("volcano.sh/vgpu-number", ResourceKind::Count),
        ("volcano.sh/vgpu-memory", ResourceKind::Memory),
        (
            "volcano.sh/vgpu-memory-percentage",
            ResourceKind::MemoryPercent,
        ),
        ("volcano.sh/vgpu-cores", ResourceKind::Cores),
    ],
];

pub fn find_family(resource: &str) -> Option<&'static [(&'static str, ResourceKind)]> {
    FAMILIES
        .into_iter()
        .find(|family| family.iter().any(|(name, _)| *name == resource))
}

pub fn classify_resource(resource: &str) -> Option<ResourceKind> {
    let listed =
        find_family(resource).and_then(|family| family.iter().find(|(name, _)| *name == resource));
    listed.map(|(_, kind)| *kind).or(resource
        .starts_with(MIG_PREFIX)
        .then_some(ResourceKind::Count))
}

/// Takes `memory` for MiB below one million, and for bytes otherwise.
/// Quantities reach admission in canonical form, so a suffix does not show that a unit was typed.
pub fn convert_to_mib(memory: f64) -> f64 {
    if memory < 1e6 {
        memory
    } else {
        (memory / f64::from(1 << 20)).ceil()
    }
}
