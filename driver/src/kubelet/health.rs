//! Streams the health of prepared devices to the kubelet, for their pods' status.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream, stream::BoxStream};
use k8s_openapi::jiff::Timestamp;
use kerf_proto::{
    health::{
        DeviceHealth, DeviceIdentifier, HealthStatus, NodeWatchResourcesRequest,
        NodeWatchResourcesResponse,
    },
    v1, v1alpha1,
};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use crate::prepare::{DeviceId, Preparer};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The kubelet expires a device's health after 30 s without a report.
const RESEND_INTERVAL: Duration = Duration::from_secs(10);

type ReportStream = BoxStream<'static, Result<NodeWatchResourcesResponse, Status>>;

#[derive(Clone)]
pub struct HealthService {
    pub preparer: Arc<Preparer>,
    pub stopping: CancellationToken,
}

impl HealthService {
    async fn list_devices(&self) -> Vec<DeviceHealth> {
        let devices = self.preparer.list_device_faults().await.into_iter().map(
            |(
                DeviceId {
                    pool_name,
                    device_name,
                },
                fault,
            )| DeviceHealth {
                device: Some(DeviceIdentifier {
                    pool_name,
                    device_name,
                }),
                health: if fault.is_some() {
                    HealthStatus::Unhealthy
                } else {
                    HealthStatus::Healthy
                }
                .into(),
                message: fault.unwrap_or_default(),
                last_updated_time: 0,
            },
        );
        devices.collect()
    }

    fn stream_reports(&self) -> ReportStream {
        let reports = stream::unfold((self.clone(), None), async |(service, sent)| {
            let started = Instant::now();
            while Some(service.list_devices().await) == sent && started.elapsed() < RESEND_INTERVAL
            {
                sleep(POLL_INTERVAL).await;
            }
            let devices = service.list_devices().await;
            let last_updated_time = Timestamp::now().as_second();
            let timestamped = devices
                .iter()
                .map(|device| DeviceHealth {
                    last_updated_time,
                    ..device.clone()
                })
                .collect();
            Some((
                Ok(NodeWatchResourcesResponse {
                    devices: timestamped,
                }),
                (service, Some(devices)),
            ))
        });
        reports
            .take_until(self.stopping.clone().cancelled_owned())
            .boxed()
    }
}

macro_rules! serve {
    ($version:ident) => {
        #[tonic::async_trait]
        impl $version::dra_resource_health_server::DraResourceHealth for HealthService {
            type NodeWatchResourcesStream = ReportStream;

            async fn node_watch_resources(
                &self,
                _: Request<NodeWatchResourcesRequest>,
            ) -> Result<Response<ReportStream>, Status> {
                Ok(Response::new(self.stream_reports()))
            }
        }
    };
}

serve!(v1);
serve!(v1alpha1);
