//! The reasons for which an allocation fails on a node.

use std::sync::Arc;

use kerf_api::Bytes;

/// Ordered from least to most informative for a user. A `String` is the name of the request.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AllocationFailure {
    NoSuchDevice(String),
    /// `Bytes` is the memory of the largest device that the request's selectors match.
    TooLarge(Bytes, String),
    TooFewDevices,
    InUse,
    Fragmented,
    OutOfService,
    BadSelector(Arc<str>),
    SelectorTimeout,
}
