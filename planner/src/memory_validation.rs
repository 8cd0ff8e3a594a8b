//! Validates a requested amount of GPU memory.

use anyhow::ensure;
use kerf_api::Bytes;

/// The approximate memory that one process's CUDA context needs on current GPUs.
const MAX_CUDA_CONTEXT_SIZE: Bytes = Bytes::from_mib(512);
const MAX_GPU_MEMORY: Bytes = Bytes(1 << 44);

/// Returns a warning if `memory` is valid but may be too small for a CUDA context.
pub fn validate_memory(memory: Bytes) -> anyhow::Result<Option<String>> {
    ensure!(
        memory > Bytes(0),
        "zero does not mean unlimited; for all of a GPU's memory, leave it out"
    );
    ensure!(
        memory >= Bytes::MIN_SHARE,
        "CUDA could not start in less than {}",
        Bytes::MIN_SHARE
    );
    ensure!(
        memory < MAX_GPU_MEMORY,
        "no GPU has that much memory; for all of it, leave it out"
    );
    Ok((memory < MAX_CUDA_CONTEXT_SIZE)
        .then(|| format!("a CUDA context alone can take up to {MAX_CUDA_CONTEXT_SIZE} of it")))
}
