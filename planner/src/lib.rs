//! Kerf's decision logic: which devices each GPU publishes, which pods quota releases, and each repair's next step.
//!
//! The crate performs no I/O, and reads time only from its arguments and an injected [`clock::Clock`]. Each module
//! imports only modules on its own line or below, without cycles:
//!
//! - `cycle`
//! - `scheduling`, `quota`, `repair`, `translate`
//! - `context`, `actions`, `nodes`, `time_budget`
//! - `allocator`, `selector`
//! - `cache`
//! - `translation_annotation`, `json_edit`, `memory_validation`, `keys`, `display`, `clock`

pub mod actions;
pub mod allocator;
pub mod cache;
pub mod clock;
mod context;
pub mod cycle;
pub mod display;
pub mod json_edit;
pub mod keys;
pub mod memory_validation;
pub mod nodes;
pub mod quota;
pub mod repair;
mod scheduling;
pub mod selector;
mod time_budget;
pub mod translate;
pub mod translation_annotation;
