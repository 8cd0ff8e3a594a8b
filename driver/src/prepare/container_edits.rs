//! The `containerEdits` of a CDI spec.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::discovery::DeviceNode;

const HOOK_TIMEOUT_SECONDS: u32 = 30;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Edits {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub device_nodes: Vec<Node>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hooks: Vec<HookCall>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HookCall {
    hook_name: &'static str,
    path: PathBuf,
    args: [String; 2],
    env: [&'static str; 1],
    timeout: u32,
}

impl HookCall {
    pub fn new(path: &Path, config: &kerf_cdi_hook::Config) -> Self {
        Self {
            hook_name: "createContainer",
            path: path.into(),
            args: [
                path.display().to_string(),
                serde_json::json!(config).to_string(),
            ],
            // Given no variables, some versions of runc pass the container's own to the hook.
            env: ["LANG=C"],
            timeout: HOOK_TIMEOUT_SECONDS,
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    path: PathBuf,
    r#type: &'static str,
    major: u32,
    minor: u32,
    file_mode: u32,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    host_path: PathBuf,
    container_path: PathBuf,
    options: &'static [&'static str],
}

impl Mount {
    pub fn read_only(host_path: &Path, container_path: PathBuf) -> Self {
        Self {
            host_path: host_path.into(),
            container_path,
            options: &["ro", "nosuid", "nodev", "bind"],
        }
    }

    /// Mounts with `exec`, so that the library loads even from a file system that is mounted
    /// noexec.
    pub fn library(host_path: &Path, container_path: PathBuf) -> Self {
        Self {
            options: &["ro", "nosuid", "nodev", "exec", "bind"],
            ..Self::read_only(host_path, container_path)
        }
    }

    pub fn writable(host_path: &Path, container_path: PathBuf) -> Self {
        Self {
            options: &["rw", "nosuid", "nodev", "noexec", "bind"],
            ..Self::read_only(host_path, container_path)
        }
    }
}

pub fn convert_node(node: &DeviceNode) -> Node {
    let DeviceNode { path, major, minor } = node.clone();
    Node {
        path,
        r#type: "c",
        major,
        minor,
        file_mode: 0o666,
    }
}
