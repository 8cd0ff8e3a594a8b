//! The kubelet's plugin registration service.

use kerf_api::DriverName;
use kerf_proto::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
    registration_server::Registration,
};
use tokio::sync::watch;
use tonic::{Request, Response, Status};
use tracing::{error, info};

/// The result that the kubelet last sent in `NotifyRegistrationStatus`.
#[derive(Clone)]
pub enum RegistrationState {
    Pending,
    Registered,
    Rejected(String),
}

pub struct RegistrationService {
    driver: DriverName,
    endpoint: String,
    pub registration_state: watch::Sender<RegistrationState>,
}

impl RegistrationService {
    pub fn new(driver: DriverName, endpoint: String) -> Self {
        Self {
            driver,
            endpoint,
            registration_state: watch::Sender::new(RegistrationState::Pending),
        }
    }
}

#[tonic::async_trait]
impl Registration for RegistrationService {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(PluginInfo {
            r#type: "DRAPlugin".into(),
            name: self.driver.to_string(),
            endpoint: self.endpoint.clone(),
            supported_versions: [
                "v1.DRAPlugin",
                "v1.DRAResourceHealth",
                "v1alpha1.DRAResourceHealth",
            ]
            .map(String::from)
            .into(),
        }))
    }

    async fn notify_registration_status(
        &self,
        status: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let RegistrationStatus {
            plugin_registered,
            error,
        } = status.into_inner();
        if plugin_registered {
            info!("registered with the kubelet");
        } else {
            error!("the kubelet refused to register the driver: {error}");
        }
        self.registration_state.send_replace(if plugin_registered {
            RegistrationState::Registered
        } else {
            RegistrationState::Rejected(error)
        });
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
