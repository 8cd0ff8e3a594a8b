//! Computes the writes that turn a node's stored ResourceSlices into the desired ones.

use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::ResourceExt;

#[derive(Debug, PartialEq)]
pub enum SliceWrite {
    Create(Box<ResourceSlice>),
    Replace(Box<ResourceSlice>),
    Delete(String),
}

/// Assigns pool generations to `desired`. All slices of a pool change generation together. Deletes
/// come first, so that no GPU is ever published in two pools.
pub fn compute_writes(stored: &[ResourceSlice], desired: &[ResourceSlice]) -> Vec<SliceWrite> {
    let is_same = |a: &ResourceSlice, b: &ResourceSlice| {
        a.metadata.name == b.metadata.name && a.spec.pool.name == b.spec.pool.name
    };
    let obsolete = stored
        .iter()
        .filter(|slice| !desired.iter().any(|other| is_same(slice, other)));
    let mut writes = Vec::from_iter(obsolete.map(|slice| SliceWrite::Delete(slice.name_any())));
    for pool in desired.chunk_by(|a, b| a.spec.pool.name == b.spec.pool.name) {
        let pool_slices = stored
            .iter()
            .filter(|slice| slice.spec.pool.name == pool[0].spec.pool.name);
        let generation = pool_slices
            .map(|slice| slice.spec.pool.generation)
            .max()
            .unwrap_or(0);
        let with_generation = |generation| {
            pool.iter().cloned().map(move |mut slice| {
                slice.spec.pool.generation = generation;
                (stored.iter().find(|stored| is_same(stored, &slice)), slice)
            })
        };
        if with_generation(generation)
            .all(|(stored, slice)| stored.is_some_and(|stored| stored.spec == slice.spec))
        {
            continue;
        }
        writes.extend(
            with_generation(generation.saturating_add(1)).map(|(stored, slice)| match stored {
                Some(stored) => SliceWrite::Replace(
                    ResourceSlice {
                        metadata: stored.metadata.clone(),
                        ..slice
                    }
                    .into(),
                ),
                None => SliceWrite::Create(slice.into()),
            }),
        );
    }
    writes
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_slice(name: &str, generation: i64, devices: &[&str]) -> ResourceSlice {
        let devices: Vec<_> = devices.iter().map(|name| json!({"name": name})).collect();
        let pool = json!({"name": "node", "generation": generation, "resourceSliceCount": 1});
        let spec = json!({"driver": "gpu.kerf.dev", "pool": pool, "devices": devices});
        serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
    }

    #[test]
    fn unchanged_slices_need_no_write() {
        assert_eq!(
            compute_writes(
                &[build_slice("ours", 7, &["gpu-0"])],
                &[build_slice("ours", 0, &["gpu-0"])]
            ),
            []
        );
        assert_eq!(compute_writes(&[], &[]), []);
    }

    #[test]
    fn a_change_starts_a_new_generation() {
        let writes = compute_writes(
            &[build_slice("ours", 7, &["gpu-0"])],
            &[build_slice("ours", 0, &["gpu-1"])],
        );
        assert_eq!(
            writes,
            [SliceWrite::Replace(
                build_slice("ours", 8, &["gpu-1"]).into()
            )]
        );
    }

    #[test]
    fn change_to_one_slice_updates_the_whole_pool() {
        let writes = compute_writes(
            &[build_slice("a", 7, &["x"]), build_slice("b", 7, &["y"])],
            &[build_slice("a", 0, &["x"]), build_slice("b", 0, &["z"])],
        );
        assert_eq!(
            writes,
            [build_slice("a", 8, &["x"]), build_slice("b", 8, &["z"])]
                .map(|slice| SliceWrite::Replace(slice.into()))
        );
    }

    #[test]
    fn foreign_slice_is_deleted_before_the_create() {
        let writes = compute_writes(
            &[build_slice("theirs", 3, &["gpu-0"])],
            &[build_slice("ours", 0, &["gpu-0"])],
        );
        assert_eq!(
            writes,
            [
                SliceWrite::Delete("theirs".into()),
                SliceWrite::Create(build_slice("ours", 4, &["gpu-0"]).into())
            ]
        );
    }

    #[test]
    fn a_node_without_gpus_has_no_slice() {
        assert_eq!(
            compute_writes(&[build_slice("ours", 1, &["gpu-0"])], &[]),
            [SliceWrite::Delete("ours".into())]
        );
    }
}
