//! Checks a claim against the node's other prepared claims, independently of the scheduler.

use std::fmt;

use kerf_api::{Bytes, Gpu, GpuIndex, Percent, SliceMask, crd::Rules};

use crate::checkpoint::{Access, ClaimCheckpoint, ClaimRef, Share};

/// Usable memory differs slightly between NVIDIA driver versions. This tolerance lets a claim that
/// was allocated all of a GPU's memory be prepared after an upgrade.
const RESERVED_MEMORY_TOLERANCE: Bytes = Bytes::from_mib(1024);
const MAX_LISTED_CLAIMS: usize = 5;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Conflict {
    #[error("{gpu} is in use by {claims}; this claim will be prepared once the GPU is free")]
    InUse { gpu: GpuIndex, claims: ClaimList },
    #[error(
        "{gpu} would be overcommitted: {requested} of its {capacity} would be used by this claim and {claims}"
    )]
    Overcommitted {
        gpu: GpuIndex,
        requested: String,
        capacity: String,
        claims: ClaimList,
    },
    #[error("the claim was allocated the same part of {0} more than once")]
    Duplicate(GpuIndex),
    #[error("{0} uses the node's memory, where a share cannot be enforced; request the whole GPU")]
    NotShareable(GpuIndex),
}

#[derive(Debug, PartialEq)]
pub struct ClaimList(Vec<ClaimRef>);

impl fmt::Display for ClaimList {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let named: Vec<_> = self
            .0
            .iter()
            .take(MAX_LISTED_CLAIMS)
            .map(|claim| format!("claim {claim}"))
            .collect();
        match self.0.len() {
            0 => f.write_str("no other"),
            1..=MAX_LISTED_CLAIMS => f.write_str(&named.join(", ")),
            all => write!(
                f,
                "{} and {} more",
                named.join(", "),
                all - MAX_LISTED_CLAIMS
            ),
        }
    }
}

/// Checks `claim`'s use of one GPU against the other prepared claims.
pub fn check_conflicts<'a>(
    claim: &'a ClaimCheckpoint,
    index: GpuIndex,
    gpu: &Gpu,
    rules: &Rules,
    prepared: impl Iterator<Item = &'a ClaimCheckpoint>,
) -> Result<(), Conflict> {
    let allocations = |checkpoint: &'a ClaimCheckpoint| {
        let on_gpu = checkpoint
            .devices
            .iter()
            .filter(|device| device.gpu == index || device.uuid.as_ref() == Some(&gpu.uuid));
        on_gpu
            .filter(|device| device.access != Access::Admin)
            .map(|device| (&checkpoint.claim, device.access))
    };
    let own: Vec<_> = allocations(claim).collect();
    if own.is_empty() {
        return Ok(());
    }
    if gpu.has_unified_memory
        && own
            .iter()
            .any(|(_, access)| matches!(access, Access::Share(_)))
    {
        return Err(Conflict::NotShareable(index));
    }
    let others: Vec<_> = prepared
        .filter(|checkpoint| checkpoint.claim.uid != claim.claim.uid)
        .flat_map(allocations)
        .collect();
    let claims = || {
        ClaimList(
            others
                .chunk_by(|a, b| a.0 == b.0)
                .map(|allocations| allocations[0].0.clone())
                .collect(),
        )
    };

    let slice_mask = |access: &Access| match (access, &gpu.mig) {
        (Access::Partition { placement, .. }, Some(mig)) => mig.get_slice_mask(*placement),
        _ => SliceMask(u32::MAX),
    };
    if own
        .iter()
        .any(|(_, access)| matches!(access, Access::Partition { .. }))
    {
        let mut occupied = SliceMask(0);
        for slice_mask in own.iter().map(|(_, access)| slice_mask(access)) {
            if occupied.overlaps(slice_mask) {
                return Err(Conflict::Duplicate(index));
            }
            occupied = occupied.union(slice_mask);
        }
        let overlapping = Vec::from_iter(
            others
                .iter()
                .filter(|(_, access)| slice_mask(access).overlaps(occupied))
                .map(|(claim, _)| (*claim).clone()),
        );
        return if overlapping.is_empty() {
            Ok(())
        } else {
            Err(Conflict::InUse {
                gpu: index,
                claims: ClaimList(overlapping),
            })
        };
    }

    let shares = own.iter().chain(&others).map(|(_, access)| match access {
        Access::Share(share) => Some(*share),
        _ => None,
    });
    let Some(shares) = shares.collect::<Option<Vec<Share>>>() else {
        return match (own.len(), others.len()) {
            (1, 0) => Ok(()),
            (_, 0) => Err(Conflict::Duplicate(index)),
            _ => Err(Conflict::InUse {
                gpu: index,
                claims: claims(),
            }),
        };
    };
    let build_overcommit_error = |requested, capacity| {
        Err(Conflict::Overcommitted {
            gpu: index,
            requested,
            capacity,
            claims: claims(),
        })
    };
    let memory: Bytes = shares.iter().map(|share| share.memory).sum();
    let capacity = gpu.memory.max(rules.get_shareable_memory(gpu));
    if memory
        > capacity
            + if shares.len() == 1 {
                RESERVED_MEMORY_TOLERANCE
            } else {
                Bytes(0)
            }
    {
        return build_overcommit_error(memory.to_string(), format!("{capacity} of memory"));
    }
    let cores: Percent = shares.iter().map(|share| share.cores).sum();
    if cores > rules.get_shareable_cores() {
        return build_overcommit_error(
            cores.to_string(),
            format!("{} cores", rules.get_shareable_cores()),
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use kerf_fixtures::gpus::build_rtx_pro_mig;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::fixtures::{build_checkpoint, build_gpu, build_share};

    fn try_prepare(claim: &[Access], prepared: &[ClaimCheckpoint]) -> Result<(), String> {
        let claim = build_checkpoint("new", claim.iter().map(|access| (0, *access)));
        check_conflicts(
            &claim,
            GpuIndex(0),
            &build_gpu(0),
            &Rules::default(),
            prepared.iter(),
        )
        .map_err(|conflict| conflict.to_string())
    }

    #[test]
    fn partition_coexists_only_with_disjoint_partitions() {
        let build_partition = |profile, start| Access::Partition {
            placement: kerf_api::Placement { profile, start },
            is_managed: true,
        };
        let half = [build_checkpoint("old", [(0, build_partition(9, 4))])];
        assert_eq!(
            try_prepare(&[build_partition(19, 0), build_partition(14, 2)], &half),
            Ok(())
        );
        for access in [
            build_partition(19, 6),
            build_partition(9, 4),
            build_partition(0, 0),
            Access::Exclusive,
            build_share(1, 0),
        ] {
            assert!(
                try_prepare(&[access], &half)
                    .unwrap_err()
                    .contains("team/old"),
                "{access:?}"
            );
        }
        assert!(
            try_prepare(
                &[build_partition(19, 0)],
                &[build_checkpoint("old", [(0, build_share(1, 0))])]
            )
            .is_err()
        );
        assert!(try_prepare(&[build_partition(19, 0), build_partition(14, 0)], &[]).is_err());
    }

    #[test]
    fn all_media_partition_conflicts_with_all_but_no_media_partitions() {
        let gpu = Gpu {
            mig: Some(build_rtx_pro_mig()),
            ..build_gpu(0)
        };
        let build_record = |name, profile, start| {
            let placement = kerf_api::Placement { profile, start };
            build_checkpoint(
                name,
                [(
                    0,
                    Access::Partition {
                        placement,
                        is_managed: true,
                    },
                )],
            )
        };
        let all_media = build_record("all-media", 65, 0);
        for (profile, is_admitted) in [
            (14, false),
            (21, false),
            (47, false),
            (64, false),
            (67, true),
        ] {
            let other = build_record("other", profile, 6);
            for (new, old) in [(&all_media, &other), (&other, &all_media)] {
                let result =
                    check_conflicts(new, GpuIndex(0), &gpu, &Rules::default(), [old].into_iter());
                assert_eq!(result.is_ok(), is_admitted, "profile {profile}");
            }
        }
    }

    #[test]
    fn share_of_unified_memory_is_refused() {
        let gpu = Gpu {
            has_unified_memory: true,
            ..build_gpu(0)
        };
        let check_access = |access| {
            check_conflicts(
                &build_checkpoint("new", [(0, access)]),
                GpuIndex(0),
                &gpu,
                &Rules::default(),
                [].iter(),
            )
        };
        assert_eq!(
            check_access(build_share(1024, 0)),
            Err(Conflict::NotShareable(GpuIndex(0)))
        );
        assert_eq!(check_access(Access::Exclusive), Ok(()));
    }

    #[test]
    fn whole_gpu_coexists_only_with_admin_access() {
        let whole = [build_checkpoint("old", [(0, Access::Exclusive)])];
        for access in [Access::Exclusive, build_share(1, 0)] {
            assert!(
                try_prepare(&[access], &whole)
                    .unwrap_err()
                    .starts_with("gpu-0 is in use by claim team/old (old)")
            );
        }
        assert!(
            try_prepare(
                &[Access::Exclusive],
                &[build_checkpoint("old", [(0, build_share(1, 0))])]
            )
            .is_err()
        );
        assert_eq!(try_prepare(&[Access::Admin], &whole), Ok(()));
        assert_eq!(
            try_prepare(
                &[Access::Exclusive],
                &[build_checkpoint(
                    "old",
                    [(0, Access::Admin), (1, Access::Exclusive)]
                )]
            ),
            Ok(())
        );
    }

    #[test]
    fn claim_ignores_its_own_checkpoint_but_rejects_duplicate_devices() {
        assert_eq!(
            try_prepare(
                &[Access::Exclusive],
                &[build_checkpoint("new", [(0, Access::Exclusive)])]
            ),
            Ok(())
        );
        assert!(
            try_prepare(&[Access::Exclusive; 2], &[])
                .unwrap_err()
                .contains("more than once")
        );
    }

    #[test]
    fn shares_may_fill_a_gpu_exactly() {
        let half = [build_checkpoint("old", [(0, build_share(12 << 10, 50))])];
        assert_eq!(try_prepare(&[build_share(12 << 10, 50)], &half), Ok(()));
        assert_eq!(
            try_prepare(&[build_share((12 << 10) + 1, 0)], &half).unwrap_err(),
            "gpu-0 would be overcommitted: 24577Mi of its 24Gi of memory would be used by this claim and claim team/old (old)"
        );
        assert!(
            try_prepare(&[build_share(1, 51)], &half)
                .unwrap_err()
                .contains("101 of its 100 cores")
        );
    }

    #[test]
    fn full_memory_share_fits_after_reserved_memory_grows() {
        assert_eq!(
            try_prepare(&[build_share((24 << 10) + 300, 0)], &[]),
            Ok(())
        );
        assert!(try_prepare(&[build_share(40 << 10, 0)], &[]).is_err());
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

            #[test]
            fn a_share_is_admitted_exactly_when_it_fits(requests in vec((1..12_000u64, 0..50u64), 1..20)) {
    let mut prepared = Vec::new();
    let mut free = (24 << 10, 100);
                for (mib, cores) in requests {
                    let fits = mib <= free.0 && cores <= free.1;
                    prop_assert_eq!(try_prepare(&[build_share(mib, cores)], &prepared).is_ok(), fits);
                    if fits {
                        free = (free.0 - mib, free.1 - cores);
                        prepared.push(build_checkpoint(&prepared.len().to_string(), [(0, build_share(mib, cores))]));
                    }
                }
            }
        }
}
