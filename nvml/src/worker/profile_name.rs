//! Derives the name of a MIG profile, for when NVML does not give it.

use kerf_api::Bytes;
use nvml_wrapper_sys::bindings::nvmlGpuInstanceProfileInfo_t;

const GIB: u64 = 1 << 30;

/// `index` is one of nvml.h's NVML_GPU_INSTANCE_PROFILE_*. Returns `None` for a later one.
pub(super) fn derive_name(
    index: u32,
    info: &nvmlGpuInstanceProfileInfo_t,
    gpu_memory: Bytes,
) -> Option<String> {
    let size = compute_nominal_size(Bytes::from_mib(info.memorySizeMB), gpu_memory);
    Some(format!(
        "{}g.{size}gb{}",
        info.sliceCount,
        get_suffix(index)?
    ))
}

fn get_suffix(index: u32) -> Option<&'static str> {
    match index {
        0x0..=0x6 | 0x9 => Some(""),
        0x7 | 0x8 => Some("+me"),
        0xa..=0xc | 0x11 => Some("+gfx"),
        0xd | 0xe => Some("-me"),
        0xf | 0x10 => Some("+me.all"),
        _ => None,
    }
}

/// A name counts whole eighths of the GPU's memory, which is first rounded up to GiB.
fn compute_nominal_size(profile_memory: Bytes, gpu_memory: Bytes) -> u64 {
    let eighths = (8 * profile_memory.0).div_ceil(gpu_memory.0.max(1)).min(8);
    (eighths * gpu_memory.0.div_ceil(GIB) + 4) / 8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nominal_sizes_match_nvidias_names() {
        // An A100, an H100, an H200 and an RTX PRO 6000.
        for (gpu_mib, profile_mib, expected) in [
            (40_960, 4864, 5),
            (81_559, 81_152, 80),
            (143_771, 16_384, 18),
            (143_771, 71_168, 71),
            (97_887, 24_192, 24),
        ] {
            assert_eq!(
                compute_nominal_size(Bytes::from_mib(profile_mib), Bytes::from_mib(gpu_mib)),
                expected
            );
        }
    }
}
