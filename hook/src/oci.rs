//! The parts of a container's OCI state and spec that the hook uses. The environment is not among them.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use rustix::fs::{Dev, major, minor};
use serde::{Deserialize, de::DeserializeOwned};

/// The kubelet's requests to the runtime, from which the spec is made, are limited to 16 MiB.
const MAX_JSON_BYTES: u64 = 32 << 20;

#[derive(Deserialize)]
struct State {
    bundle: PathBuf,
}

#[derive(Deserialize)]
pub struct Spec {
    pub root: RootFileSystem,
    #[serde(default)]
    mounts: Vec<Mount>,
    #[serde(default)]
    hooks: Hooks,
    #[serde(default)]
    linux: Linux,
}

#[derive(Deserialize)]
pub struct RootFileSystem {
    pub path: PathBuf,
}

#[derive(Deserialize)]
struct Mount {
    destination: PathBuf,
    r#type: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Hooks {
    create_container: Vec<Hook>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Hook {
    args: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Linux {
    resources: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    devices: Vec<DeviceRule>,
}

#[derive(Deserialize)]
struct DeviceRule {
    allow: bool,
    r#type: Option<String>,
    major: Option<i64>,
    minor: Option<i64>,
}

impl Spec {
    /// Reads the spec of the container that `state` describes. The root's path is made absolute.
    pub fn read(state: impl Read) -> anyhow::Result<Self> {
        let State { bundle } =
            parse_json(state).context("cannot read the container's OCI state")?;
        let path = bundle.join("config.json");
        let mut spec: Self = File::open(&path)
            .map_err(anyhow::Error::from)
            .and_then(parse_json)
            .with_context(|| format!("cannot read {path:?}"))?;
        spec.root.path = bundle.join(&spec.root.path);
        Ok(spec)
    }

    /// The argument of each call of `program`, in the order of the calls.
    pub fn list_hook_arguments(&self, program: &str) -> Vec<&str> {
        let calls = self.hooks.create_container.iter();
        calls
            .filter_map(|hook| match &hook.args[..] {
                [name, argument] if name == program => Some(argument.as_str()),
                _ => None,
            })
            .collect()
    }

    /// Whether `/dev` is the runtime's tmpfs, rather than a volume of the pod.
    pub fn has_private_dev(&self) -> bool {
        let top_mount = self
            .mounts
            .iter()
            .rfind(|mount| mount.destination == Path::new("/dev"));
        top_mount.is_some_and(|mount| mount.r#type.as_deref() == Some("tmpfs"))
    }

    /// Whether a cgroup rule names this character device. CDI adds one for each device that it
    /// injects, whereas a privileged container gets the host's other devices through a wildcard.
    pub fn is_device_assigned(&self, device: Dev) -> bool {
        self.linux.resources.devices.iter().any(|rule| {
            rule.allow
                && rule.r#type.as_deref() == Some("c")
                && rule.major == Some(major(device).into())
                && rule.minor == Some(minor(device).into())
        })
    }
}

fn parse_json<T: DeserializeOwned>(reader: impl Read) -> anyhow::Result<T> {
    let mut bytes = Vec::with_capacity(64 << 10);
    reader.take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_JSON_BYTES,
        "it is larger than {MAX_JSON_BYTES} bytes"
    );
    Ok(serde_json::from_slice(&bytes)?)
}
