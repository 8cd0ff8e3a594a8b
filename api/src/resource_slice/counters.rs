//! The shared counters with which the scheduler keeps a GPU's partitions from overlapping.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::resource::v1::{Counter, CounterSet},
    apimachinery::pkg::api::resource::Quantity,
};

use crate::{GpuIndex, Mig, SliceMask};

pub fn build_counter_set(index: GpuIndex, mig: &Mig) -> CounterSet {
    CounterSet {
        name: index.to_string(),
        counters: build_counters(mig, mig.get_combined_slice_mask(mig.list_placements())),
    }
}

/// What partitions with this `slice_mask` consume.
pub fn build_counters(mig: &Mig, slice_mask: SliceMask) -> BTreeMap<String, Counter> {
    let whole_gpu = mig.get_combined_slice_mask(mig.list_placements());
    let memory_slices = slice_mask
        .iter_bits()
        .filter(|bit| *bit < SliceMask::MAX_MEMORY_SLICES);
    let mut amounts =
        BTreeMap::from_iter(memory_slices.map(|slice| (format!("memory-slice-{slice}"), 1)));
    if slice_mask.has_bit(SliceMask::MEDIA) {
        amounts.insert("media-engines".into(), 1);
    }
    // The counter has a unit for each partition that could exist at once, and `+me.all` consumes them all.
    if whole_gpu.has_bit(SliceMask::ALL_MEDIA) && slice_mask.has_bit(SliceMask::SOME_MEDIA) {
        let amount = if slice_mask.has_bit(SliceMask::ALL_MEDIA) {
            whole_gpu.count_memory_slices()
        } else {
            1
        };
        amounts.insert("media-users".into(), amount);
    }
    amounts
        .into_iter()
        .map(|(name, amount)| {
            (
                name,
                Counter {
                    value: Quantity(amount.to_string()),
                },
            )
        })
        .collect()
}
