//! The hasher for request and GPU fingerprints.

use std::{hash::RandomState, sync::LazyLock};

/// Randomly keyed, so that a tenant cannot craft a request with the fingerprint of another
/// tenant's.
pub static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
