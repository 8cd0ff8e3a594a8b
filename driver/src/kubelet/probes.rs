//! The liveness probe calls the driver's sockets, and the readiness probe reports registration with
//! the kubelet. Neither depends on a GPU or the API server, because a restart would fix neither.

use std::{net::SocketAddr, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use axum::{Router, extract::State, http::StatusCode, routing::get};
use kerf_proto::{
    dra::{NodePrepareResourcesRequest, dra_plugin_client::DraPluginClient},
    registration::{InfoRequest, registration_client::RegistrationClient},
};
use tokio::{net::TcpListener, sync::watch, time::timeout};

use super::{KubeletPlugin, Sockets, registration::RegistrationState};
use crate::{
    discovery::{DiscoveryError, InventoryReceiver, InventoryState},
    leader_lock::LeaderLock,
    prepare::Preparer,
};

const SOCKET_PROBE_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone)]
struct ProbeState {
    sockets: Sockets,
    registration_state: watch::Receiver<RegistrationState>,
    readiness: ReadinessCheck,
}

#[derive(Clone)]
pub struct ReadinessCheck {
    pub inventory: InventoryReceiver,
    pub leader_lock: Arc<LeaderLock>,
    pub preparer: Arc<Preparer>,
}

impl ReadinessCheck {
    /// Keeps a new driver with a misconfigured path from replacing a working one.
    fn check(&self) -> anyhow::Result<()> {
        let state = self.inventory.borrow().clone();
        match state {
            InventoryState::Pending => Err(anyhow!("still looking for GPUs")),
            _ if self.leader_lock.is_leader() => Ok(()),
            InventoryState::Ready(_) => Ok(self.preparer.check_binaries()?),
            InventoryState::Failed(error @ DiscoveryError::NoLibraries { .. }) => Err(error.into()),
            InventoryState::Failed(_) => Ok(()),
        }
    }
}

pub async fn serve_http(
    address: SocketAddr,
    plugin: &KubeletPlugin,
    readiness: ReadinessCheck,
    other_routes: Router,
) -> anyhow::Result<()> {
    let probe_state = ProbeState {
        sockets: plugin.sockets.clone(),
        registration_state: plugin.registration_state.clone(),
        readiness,
    };
    let routes = Router::new()
        .route(
            "/healthz",
            get(async |State(probe_state): State<ProbeState>| {
                build_response(probe_state.check_liveness().await)
            }),
        )
        .route(
            "/readyz",
            get(async |State(probe_state): State<ProbeState>| {
                build_response(probe_state.check_readiness())
            }),
        )
        .with_state(probe_state)
        .merge(other_routes);
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))?;
    Ok(axum::serve(listener, routes).await?)
}

fn build_response(check: anyhow::Result<()>) -> (StatusCode, String) {
    match check {
        Ok(()) => (StatusCode::OK, "ok\n".into()),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n")),
    }
}

impl ProbeState {
    async fn check_liveness(&self) -> anyhow::Result<()> {
        let uri = |socket: &Path| format!("unix://{}", socket.display());
        let registration = async {
            anyhow::Ok(
                RegistrationClient::connect(uri(&self.sockets.registration))
                    .await?
                    .get_info(InfoRequest {})
                    .await?,
            )
        };
        let dra = async {
            let mut client = DraPluginClient::connect(uri(&self.sockets.dra)).await?;
            anyhow::Ok(
                client
                    .node_prepare_resources(NodePrepareResourcesRequest::default())
                    .await?,
            )
        };
        timeout(SOCKET_PROBE_TIMEOUT, registration)
            .await?
            .context("the registration socket does not answer")?;
        timeout(SOCKET_PROBE_TIMEOUT, dra)
            .await?
            .context("the DRA socket does not answer")?;
        Ok(())
    }

    /// A rolling update stops the old driver once this check passes on the new one.
    fn check_readiness(&self) -> anyhow::Result<()> {
        let status = self.registration_state.borrow().clone();
        match status {
            RegistrationState::Pending => {
                Err(anyhow!("the kubelet has not called; check kubeletDir"))
            }
            RegistrationState::Rejected(message) => {
                Err(anyhow!("the kubelet refused the driver: {message}"))
            }
            RegistrationState::Registered => self.readiness.check(),
        }
    }
}
