//! No checkpoint, claim or container-writable file can crash the driver or corrupt another claim's
//! checkpoint.

use kerf_api::{GpuIndex, crd::Rules};
use kerf_fixtures::{fuzz, stored_formats};
use kerf_limiter_format::{USAGE_BLOCK_BYTES, USAGE_FILE};
use serde_json::json;

use super::{
    allocation::parse_allocation, cdi, conflict::check_conflicts,
    container_device::resolve_devices, limiter,
};
use crate::{
    checkpoint::{Access, CheckpointStore, ClaimCheckpoint},
    fixtures::{build_checkpoint, build_gpu, build_inventory},
};

fn exercise_checkpoint(checkpoint: &ClaimCheckpoint, other_claim: &ClaimCheckpoint) {
    let inventory = build_inventory();
    for index in 0..4 {
        let _ = check_conflicts(
            checkpoint,
            GpuIndex(index),
            &build_gpu(index),
            &Rules::default(),
            [other_claim].into_iter(),
        );
        let _ = check_conflicts(
            other_claim,
            GpuIndex(index),
            &build_gpu(index),
            &Rules::default(),
            [checkpoint].into_iter(),
        );
    }
    if let Ok(prepared) = resolve_devices(checkpoint, &inventory) {
        cdi::build_spec(
            &"d".parse().unwrap(),
            "/hook".as_ref(),
            checkpoint,
            &prepared,
            &inventory,
            None,
        );
    }
}

#[test]
fn fuzzed_checkpoint_is_loaded_or_marked_corrupt() {
    let directory = tempfile::tempdir().unwrap();
    let mut valid = stored_formats::read_samples("claim-record.json").remove(0);
    let other_claim = build_checkpoint("neighbour", [(1, Access::Exclusive)]);
    let path = directory.path().join("claims/job");
    CheckpointStore::open(directory.path())
        .unwrap()
        .lock_blocking()
        .unwrap()
        .insert(other_claim.clone())
        .unwrap();
    valid["claim"]["uid"] = "job".into();
    fuzz::cases(|random| {
        let bytes = match random.u8(..4) {
            0 => fuzz::bytes(random, valid.to_string().as_bytes()),
            _ => fuzz::json(random, &valid).to_string().into(),
        };
        fs_err::write(path.with_extension("json"), bytes).unwrap();
        let checkpoints = CheckpointStore::open(directory.path()).unwrap();
        let mut guard = checkpoints.lock_blocking().unwrap();
        assert_eq!(
            (
                guard.checkpoints().len() + guard.list_lost_claims().count(),
                &guard.checkpoints()[&other_claim.claim.uid]
            ),
            (2, &other_claim)
        );
        guard
            .checkpoints()
            .values()
            .for_each(|checkpoint| exercise_checkpoint(checkpoint, &other_claim));
        guard.remove(&"job".parse().unwrap()).unwrap();
    });
}

#[test]
fn fuzzed_allocation_does_not_panic() {
    let result = |device| json!({"request": "r", "driver": "d", "pool": "n", "device": device, "consumedCapacity": {"memory": "1Gi", "cores": "5"}});
    let sharing = json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}});
    let parameters = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing});
    let valid = json!({
        "results": [result("gpu-0"), result("gpu-1-share-3000-30-0"), result("gpu-2-mig-1g10gb-19-6")],
        "config": [{"source": "FromClaim", "opaque": {"driver": "d", "parameters": parameters}}],
    });
    let other_claim = build_checkpoint("neighbour", [(1, Access::Exclusive)]);
    fuzz::cases(|random| {
        let claim = json!({"metadata": {}, "spec": {}, "status": {"allocation": {"devices": fuzz::json(random, &valid)}}});
        if let Ok(Ok(devices)) = serde_json::from_value(claim)
            .map(|claim| parse_allocation(&claim, &"d".parse().unwrap(), "n"))
        {
            exercise_checkpoint(
                &ClaimCheckpoint {
                    devices,
                    ..build_checkpoint("job", [])
                },
                &other_claim,
            );
        }
    });
}

#[test]
fn fuzzed_usage_file_yields_at_most_one_counter_set_per_block() {
    let own = tempfile::tempdir().unwrap();
    fuzz::cases(|random| {
        let mut bytes = vec![0; random.usize(..2 * USAGE_BLOCK_BYTES)];
        random.fill(&mut bytes);
        fs_err::write(own.path().join(USAGE_FILE), &bytes).unwrap();
        limiter::truncate_shared_files(own.path()).unwrap();
        assert!(
            limiter::read_counters(own.path()).count() <= bytes.len().div_ceil(USAGE_BLOCK_BYTES)
        );
    });
}
