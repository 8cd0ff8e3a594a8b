//! Parses a container's extended resources into device kinds and counts.

use anyhow::{Context, bail, ensure};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kerf_api::{
    Bytes,
    extended_resources::{self, FAMILIES, MIG_PREFIX, ResourceKind},
    parse_quantity,
};

use crate::{
    memory_validation::validate_memory,
    translation_annotation::{DeviceKind, ExtendedResources, MAX_CLAIM_DEVICES, ShareMemory},
};

pub struct DeviceCount {
    pub kind: DeviceKind,
    pub count: usize,
}

pub struct ResourceParser<'a> {
    /// Whether the pod's annotations request partitions instead of shares.
    pub requests_mig: bool,
    pub warnings: &'a mut Vec<String>,
}

impl ResourceParser<'_> {
    pub fn parse_resources(
        &mut self,
        resources: &ExtendedResources,
    ) -> anyhow::Result<Vec<DeviceCount>> {
        let mut device_counts = Vec::new();
        for (name, amount) in resources {
            let Some(profile) = name.strip_prefix(MIG_PREFIX) else {
                continue;
            };
            let kind =
                DeviceKind::Profile(parse_mig_profile(profile).with_context(|| name.clone())?);
            device_counts.push(DeviceCount {
                kind,
                count: parse_count(name, amount)?,
            });
        }
        let mut family_in_use = None;
        for family in FAMILIES {
            let find_resource = |meaning| {
                family
                    .iter()
                    .filter(|(_, resource_meaning)| *resource_meaning == meaning)
                    .find_map(|(name, _)| Some((*name, resources.get(*name)?)))
            };
            let Some((first, _)) = family.iter().find(|(name, _)| {
                resources
                    .get(*name)
                    .is_some_and(|amount| parse_quantity(amount) != Some(0.0))
            }) else {
                continue;
            };
            if let Some(other) = family_in_use.replace(first) {
                bail!("{other} and {first} both ask for GPUs; keep one of them");
            }
            let modifies_partition =
                !device_counts.is_empty() && find_resource(ResourceKind::Count).is_none();
            ensure!(
                !modifies_partition,
                "{first} does not apply to a MIG partition, whose profile gives its size; remove it"
            );
            device_counts.extend(self.parse_family(find_resource)?);
        }
        device_counts.retain(|request| request.count > 0);
        Ok(device_counts)
    }

    fn parse_family<'a>(
        &mut self,
        find_resource: impl Fn(ResourceKind) -> Option<(&'static str, &'a Quantity)>,
    ) -> anyhow::Result<Option<DeviceCount>> {
        if let Some((name, _)) = find_resource(ResourceKind::Replicas) {
            bail!(
                "{name} is not supported, because it does not say how much of a GPU it is; use {} with {}",
                extended_resources::GPU,
                extended_resources::HAMI_MEMORY
            );
        }
        if let Some((name, _)) = find_resource(ResourceKind::Priority) {
            self.warnings.push(format!(
                "{name} has no effect: Kerf has no priorities within a GPU"
            ));
        }
        // As in HAMi, zero counts as unset, and an amount overrides a percentage.
        let mut get_nonzero = |meaning| {
            let (name, amount) = find_resource(meaning)?;
            let is_zero = parse_quantity(amount) == Some(0.0);
            self.warnings
                .extend(is_zero.then(|| format!("{name} is 0, and counts as unset")));
            (!is_zero).then_some((name, amount))
        };
        let memory =
            match (
                get_nonzero(ResourceKind::Memory),
                get_nonzero(ResourceKind::MemoryPercent),
            ) {
                (Some((name, amount)), percentage) => {
                    self.warnings.extend(percentage.map(|(ignored, _)| {
                        format!("{ignored} has no effect together with {name}")
                    }));
                    Some(ShareMemory::Mib(self.parse_mebibytes(name, amount)?))
                }
                (None, Some((name, amount))) => {
                    Some(ShareMemory::Percent(parse_percent(name, amount, 1)?))
                }
                (None, None) => None,
            };
        let cores = find_resource(ResourceKind::Cores)
            .map(|(name, amount)| parse_percent(name, amount, 0))
            .transpose()?;
        let is_share = memory.is_some() || cores.is_some();
        let count = match find_resource(ResourceKind::Count) {
            Some((name @ "volcano.sh/gpu-number", _)) if is_share => {
                bail!(
                    "{name} is for whole GPUs, and volcano.sh/gpu-memory for a share of one; keep one of them"
                )
            }
            Some((name, amount)) => {
                let count = parse_count(name, amount)?;
                ensure!(
                    count > 0 || !is_share,
                    "{name} is 0, but memory or cores are asked for; set it to 1, or remove them"
                );
                count
            }
            None if is_share => 1,
            None => return Ok(None),
        };
        Ok(Some(DeviceCount {
            kind: self.choose_device_kind(
                memory.unwrap_or(ShareMemory::Percent(100)),
                cores.unwrap_or(0),
            )?,
            count,
        }))
    }

    fn choose_device_kind(&mut self, memory: ShareMemory, cores: u8) -> anyhow::Result<DeviceKind> {
        let mut add_warning = |text: &str| self.warnings.push(text.into());
        Ok(match (memory, self.requests_mig) {
            (ShareMemory::Percent(100), requests_mig) if cores.is_multiple_of(100) => {
                requests_mig.then(|| {
                    add_warning(
                        "vgpu-mode is mig, but all the memory is asked for, so the container gets whole GPUs",
                    )
                });
                DeviceKind::Whole
            }
            (ShareMemory::Mib(mib), true) => {
                (cores > 0).then(|| {
                    add_warning(
                        "cores have no effect where vgpu-mode is mig: a partition has its own",
                    )
                });
                DeviceKind::Partition(mib)
            }
            (ShareMemory::Percent(_), true) => {
                bail!("where vgpu-mode is mig, give the memory in MiB")
            }
            (memory, false) => {
                (cores == 100).then(|| {
                    add_warning(
                        "100 cores keep capped shares off the GPU, but not shares without a cap",
                    )
                });
                DeviceKind::Share { memory, cores }
            }
        })
    }

    fn parse_mebibytes(&mut self, name: &str, amount: &Quantity) -> anyhow::Result<u32> {
        let mib = parse_quantity(amount)
            .filter(|amount| amount.fract() == 0.0)
            .map(extended_resources::convert_to_mib);
        let mib = mib.with_context(|| {
            format!(
                "{name} is {:?}; give a whole number of MiB, as in 3000",
                amount.0
            )
        })?;
        let warning =
            validate_memory(Bytes((mib * f64::from(1 << 20)) as u64)).with_context(|| {
                format!("{name} counts MiB, as in 3000, and cannot be {}", amount.0)
            })?;
        self.warnings
            .extend(warning.map(|warning| format!("{name}: {warning}")));
        Ok(mib as u32)
    }
}

fn parse_integer(amount: &Quantity, min: u64, max: u64) -> Option<u64> {
    parse_quantity(amount)
        .filter(|amount| amount.fract() == 0.0 && (min as f64..=max as f64).contains(amount))
        .map(|amount| amount as u64)
}

fn parse_count(name: &str, amount: &Quantity) -> anyhow::Result<usize> {
    let count = parse_integer(amount, 0, MAX_CLAIM_DEVICES).map(|count| count as usize);
    count.with_context(|| {
        format!("{name} counts devices, from 0 to {MAX_CLAIM_DEVICES}, and cannot be {}; for part of a GPU, request memory as well", amount.0)
    })
}

fn parse_percent(name: &str, amount: &Quantity, min: u64) -> anyhow::Result<u8> {
    let percent = parse_integer(amount, min, 100).map(|percent| percent as u8);
    percent.with_context(|| {
        format!(
            "{name} is a whole percentage, from {min} to 100, and cannot be {}",
            amount.0
        )
    })
}

/// A resource name cannot contain `+`, so `1g.10gb+me` is written `1g.10gb.me`.
fn parse_mig_profile(resource_suffix: &str) -> anyhow::Result<String> {
    let is_number = |text: Option<&str>| text.is_some_and(|text| text.parse::<u16>().is_ok());
    match Vec::from_iter(resource_suffix.splitn(3, '.'))[..] {
        [.., "shared"] => {
            bail!("time-sliced partitions are not supported; let the pods share one ResourceClaim")
        }
        [first, ..] if is_number(first.strip_suffix('c')) => {
            bail!("compute instances are not supported; ask for a whole profile, such as 1g.10gb")
        }
        [compute, memory, ref extras @ ..]
            if is_number(compute.strip_suffix('g'))
                && is_number(memory.strip_suffix("gb").or(memory.strip_suffix("gb-me"))) =>
        {
            Ok(format!(
                "{compute}.{memory}{}",
                String::from_iter(extras.iter().map(|extra| format!("+{extra}")))
            ))
        }
        _ => bail!("it does not name a MIG profile, such as 1g.10gb"),
    }
}
