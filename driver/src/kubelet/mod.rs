//! The registration and DRA sockets that the kubelet connects to.
//!
//! Each driver process has its own pair, so that an old and a new driver can serve concurrently.

mod authority;
mod dra;
mod health;
mod probes;
mod registration;

use std::{
    hash::{BuildHasher, RandomState},
    io::{self, ErrorKind},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use futures::TryStreamExt;
use kerf_proto::{
    dra::dra_plugin_server::DraPluginServer, registration::registration_server::RegistrationServer,
    v1, v1alpha1,
};
use tokio::{net::UnixListener, sync::watch, task::JoinHandle, time::timeout};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::Server;
use tracing::warn;

pub use self::probes::{ReadinessCheck, serve_http};
use self::registration::{RegistrationService, RegistrationState};
use crate::{atomic_file, config::Config, prepare::Preparer};

/// The time for calls in flight to finish, which is less than the pod's grace period.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
/// A link to the newest DRA socket, for tools that expect the conventional name.
const DEFAULT_SOCKET_NAME: &str = "dra.sock";

#[derive(Clone)]
struct Sockets {
    registration: PathBuf,
    dra: PathBuf,
}

pub struct KubeletPlugin {
    sockets: Sockets,
    registration_state: watch::Receiver<RegistrationState>,
    stopping: CancellationToken,
    dra_server: JoinHandle<Result<(), tonic::transport::Error>>,
}

impl KubeletPlugin {
    pub fn start(config: &Config, preparer: Arc<Preparer>) -> anyhow::Result<Self> {
        // The kubelet would send that driver's claims here, and each would delete the other's
        // slices.
        let default_socket = config
            .kubelet_dir
            .join(format!("plugins_registry/{}-reg.sock", config.driver_name));
        anyhow::ensure!(
            UnixStream::connect(default_socket).is_err(),
            "another DRA driver named {} runs on this node; remove it first",
            config.driver_name
        );
        let instance_id = format!("{:08x}", RandomState::new().hash_one(()) as u32);
        let BoundSocket {
            path: dra,
            incoming,
        } = bind_socket(&config.plugin_dir(), "dra-", &instance_id, ".sock")?;
        let stopping = CancellationToken::new();
        let health = health::HealthService {
            preparer: preparer.clone(),
            stopping: stopping.clone(),
        };
        let services = Server::builder()
            .add_service(DraPluginServer::new(dra::DraService(preparer)))
            .add_service(
                v1::dra_resource_health_server::DraResourceHealthServer::new(health.clone()),
            )
            .add_service(
                v1alpha1::dra_resource_health_server::DraResourceHealthServer::new(health),
            );
        let dra_server = tokio::spawn(
            services.serve_with_incoming_shutdown(incoming, stopping.clone().cancelled_owned()),
        );
        let link = dra.with_file_name(DEFAULT_SOCKET_NAME);
        atomic_file::remove(&link)?;
        fs_err::os::unix::fs::symlink(dra.strip_prefix(config.plugin_dir())?, link)?;

        // Last, because the kubelet calls as soon as this socket appears.
        let registry = config.kubelet_dir.join("plugins_registry");
        let BoundSocket {
            path: registration,
            incoming,
        } = bind_socket(
            &registry,
            &format!("{}-", config.driver_name),
            &instance_id,
            "-reg.sock",
        )?;
        let service =
            RegistrationService::new(config.driver_name.clone(), dra.display().to_string());
        let registration_state = service.registration_state.subscribe();
        tokio::spawn(Server::builder().serve_with_incoming(
            RegistrationServer::new(service),
            incoming.map_ok(authority::adapt_connection),
        ));
        Ok(Self {
            sockets: Sockets { registration, dra },
            registration_state,
            stopping,
            dra_server,
        })
    }

    pub async fn stop(self) {
        let remove =
            |path: &Path| atomic_file::remove(path).unwrap_or_else(|error| warn!("{error}"));
        remove(&self.sockets.registration);
        self.stopping.cancel();
        if timeout(DRAIN_TIMEOUT, self.dra_server).await.is_err() {
            warn!("calls are still in flight; the kubelet will repeat them");
        }
        remove(&self.sockets.dra);
        let link = self.sockets.dra.with_file_name(DEFAULT_SOCKET_NAME);
        if !link.exists() {
            remove(&link);
        }
    }
}

struct BoundSocket {
    path: PathBuf,
    incoming: UnixListenerStream,
}

/// Binds this process's socket, after removing the stale sockets of crashed processes.
fn bind_socket(
    directory: &Path,
    prefix: &str,
    instance_id: &str,
    suffix: &str,
) -> anyhow::Result<BoundSocket> {
    let is_driver_socket = |name: &&String| {
        let other_id = name.strip_circumfix(prefix, suffix);
        other_id.is_some_and(|other| {
            other.len() == instance_id.len() && u32::from_str_radix(other, 16).is_ok()
        })
    };
    for name in atomic_file::list_file_names(directory)?
        .iter()
        .filter(is_driver_socket)
    {
        let refused = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
        if UnixStream::connect(directory.join(name)).is_err_and(refused) {
            atomic_file::remove(&directory.join(name))?;
        }
    }
    let path = directory.join(format!("{prefix}{instance_id}{suffix}"));
    let listener = UnixListener::bind(&path)
        .with_context(|| format!("cannot listen on {}", path.display()))?;
    Ok(BoundSocket {
        path,
        incoming: UnixListenerStream::new(listener),
    })
}
