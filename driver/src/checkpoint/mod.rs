//! The checkpoints of prepared claims: their stored format, and the store that owns the files.

mod format;
mod store;

pub use self::{
    format::{Access, ClaimCheckpoint, ClaimRef, Partition, PreparedDevice, Share},
    store::{CheckpointGuard, CheckpointStore},
};
