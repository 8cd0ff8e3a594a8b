//! Names and keys that are stored in the cluster. Their values must not change.

/// The name of the controller's Lease, TLS Secret, Service, claim webhook configuration and event source.
pub const CONTROLLER_NAME: &str = "kerf-controller";
/// The scheduling gate that holds a pod until its namespace's quotas allow it.
pub const QUOTA_GATE: &str = "kerf.dev/quota";
/// The node condition that requests a reboot from the cluster's reboot tooling.
pub const REBOOT_CONDITION: &str = "GpuRebootRequired";
/// The chart's admission policy rejects new consumers of an allocated claim that has this label.
pub const CLOSED_LABEL: &str = "kerf.dev/closed";
/// The label on a translated pod and its claims, and the annotation that stores the `TranslationAnnotation`.
pub const TRANSLATED_KEY: &str = "kerf.dev/translated";
