//! The `createContainer` hook of Kerf's CDI specs. The runtime runs it in the container's mount
//! namespace, after making the spec's mounts and before `pivot_root`.
//!
//! It runs as root on files that a tenant chose. It therefore executes nothing, ignores the
//! container's environment, and reaches the container's files only through [`Root`].

mod compat;
mod config;
mod devices;
pub mod ld_cache;
pub mod ld_conf;
mod loader;
mod mounts;
mod oci;
mod preload;
mod root;

use std::{io::Read, path::Path};

use anyhow::Context;
use rustix::fs::Mode;

pub use self::{
    config::{Config, IMAGE_MOUNT_POINT, PROGRAM_NAME},
    preload::PRELOAD_LISTS,
    root::Root,
};
use self::{mounts::Container, oci::Spec};

/// `arguments` are the hook's path and a [`Config`] as JSON. `state` is the OCI state of the container.
pub fn run(mut arguments: impl Iterator<Item = String>, state: impl Read) -> anyhow::Result<()> {
    let (program, argument) = arguments
        .next()
        .zip(arguments.next())
        .context("a container runtime runs this program, with its configuration as the argument")?;
    let spec = Spec::read(state)?;
    let all_arguments = spec.list_hook_arguments(&program);
    // The runtime calls the hook once for each claim. The first call serves them all.
    if all_arguments
        .first()
        .is_some_and(|first| *first != argument)
    {
        return Ok(());
    }
    let config = Config::parse_and_merge(&argument, &all_arguments)?;

    rustix::process::umask(Mode::WGRP | Mode::WOTH);
    let mount_point = Path::new(&program).with_file_name(IMAGE_MOUNT_POINT);
    let container = Container::open(&spec.root.path, &mount_point)?;
    loader::configure_loader(&container, &config)
        .context("cannot configure the container's loader")?;
    if let Some(limiter) = &config.limiter {
        preload::preload_limiter(&container, limiter, config.has_selinux)
            .context("cannot preload the limiter, and a share never runs without it")?;
    }
    devices::configure_devices(&container, &spec, &config)
        .context("cannot configure the container's devices")
}
