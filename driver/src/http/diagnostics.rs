//! The node diagnostics that `kubectl kerf doctor` cannot read from the API server.

use std::time::Duration;

use kerf_api::driver_http::Setup;
use kerf_proto::runtime::{StatusRequest, runtime_service_client::RuntimeServiceClient};
use serde::Deserialize;
use tokio::time::timeout;

use crate::{discovery::has_nvidia_gpus, host_fs::HostFs, inventory::InventoryStore};

/// The sockets of k3s and RKE2, k0s and MicroK8s come first, because their nodes may run a second
/// containerd.
const SOCKETS: [&str; 4] = [
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/run/containerd/containerd.sock",
];

#[derive(Default, Deserialize)]
struct ContainerdConfig {
    #[serde(rename = "enableCDI")]
    is_cdi_enabled: Option<bool>,
    #[serde(rename = "cdiSpecDirs")]
    cdi_dirs: Option<Vec<String>>,
}

pub async fn collect_diagnostics(host: &HostFs, store: &InventoryStore) -> Setup {
    let found = store.require_discovered();
    let runtime = timeout(Duration::from_secs(3), query_containerd(host)).await;
    let ContainerdConfig {
        is_cdi_enabled,
        cdi_dirs,
    } = runtime.ok().flatten().unwrap_or_default();
    Setup {
        version: env!("CARGO_PKG_VERSION").into(),
        has_nvidia_cards: has_nvidia_gpus(host),
        driver_root: found
            .as_ref()
            .ok()
            .map(|inventory| inventory.root.display().to_string()),
        waiting: found.err().map(|error| error.to_string()),
        is_cdi_enabled,
        cdi_dirs: cdi_dirs.unwrap_or_default(),
        non_persistent_gpus: store.list_non_persistent_gpus(),
    }
}

async fn query_containerd(host: &HostFs) -> Option<ContainerdConfig> {
    let socket = host.to_local_path(SOCKETS.iter().find_map(|socket| host.find("/", socket))?);
    let mut runtime = RuntimeServiceClient::connect(format!("unix://{}", socket.display()))
        .await
        .ok()?;
    serde_json::from_str(
        runtime
            .status(StatusRequest { verbose: true })
            .await
            .ok()?
            .into_inner()
            .info
            .get("config")?,
    )
    .ok()
}
