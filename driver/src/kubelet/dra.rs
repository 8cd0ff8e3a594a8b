//! `NodePrepareResources` and `NodeUnprepareResources`. Each claim succeeds or fails independently.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Instant,
};

use futures::future::join_all;
use kerf_proto::dra::{
    Claim, Device, NodePrepareResourceResponse, NodePrepareResourcesRequest,
    NodePrepareResourcesResponse, NodeUnprepareResourceResponse, NodeUnprepareResourcesRequest,
    NodeUnprepareResourcesResponse, dra_plugin_server::DraPlugin,
};
use tonic::{Request, Response, Status};
use tracing::{info, warn};

use crate::{
    checkpoint::{ClaimCheckpoint, ClaimRef},
    metrics::CALL_DURATIONS,
    prepare::Preparer,
};

pub struct DraService(pub Arc<Preparer>);

#[tonic::async_trait]
impl DraPlugin for DraService {
    async fn node_prepare_resources(
        &self,
        request: Request<NodePrepareResourcesRequest>,
    ) -> Result<Response<NodePrepareResourcesResponse>, Status> {
        let prepare =
            |claim| async move { Ok(self.build_devices(&self.0.clone().prepare(claim).await?)) };
        let results = process_claims(request.into_inner().claims, "prepare", prepare).await;
        let claims = results.map(
            |ClaimResult {
                 uid,
                 output: devices,
                 error,
             }| { (uid, NodePrepareResourceResponse { devices, error }) },
        );
        Ok(Response::new(NodePrepareResourcesResponse {
            claims: claims.collect(),
        }))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<NodeUnprepareResourcesRequest>,
    ) -> Result<Response<NodeUnprepareResourcesResponse>, Status> {
        let unprepare =
            |claim: ClaimRef| async move { Ok(self.0.clone().unprepare(claim.uid).await?) };
        let results = process_claims(request.into_inner().claims, "unprepare", unprepare).await;
        let claims: HashMap<_, _> = results
            .map(|ClaimResult { uid, error, .. }| (uid, NodeUnprepareResourceResponse { error }))
            .collect();
        Ok(Response::new(NodeUnprepareResourcesResponse { claims }))
    }
}

impl DraService {
    /// Merges the shares of one GPU into one device. With `ResourceHealthStatus`, a duplicate CDI
    /// ID would make the pod's status invalid.
    fn build_devices(&self, checkpoint: &ClaimCheckpoint) -> Vec<Device> {
        let mut devices = BTreeMap::new();
        for prepared in &checkpoint.devices {
            let device = devices
                .entry(prepared.get_cdi_name())
                .or_insert_with(|| Device {
                    request_names: Vec::new(),
                    pool_name: self.0.get_pool_name(prepared),
                    device_name: prepared.device.clone(),
                    cdi_device_ids: vec![self.0.get_cdi_device_id(&checkpoint.claim.uid, prepared)],
                    share_id: prepared.share_id.clone(),
                });
            device.request_names.push(prepared.request.clone());
        }
        devices.into_values().collect()
    }
}

struct ClaimResult<T> {
    uid: String,
    output: T,
    /// Empty on success.
    error: String,
}

/// Runs `work` for all `claims` concurrently, and logs and times each.
async fn process_claims<T: Default, Work: Future<Output = anyhow::Result<T>>>(
    claims: Vec<Claim>,
    operation: &str,
    work: impl Fn(ClaimRef) -> Work,
) -> impl Iterator<Item = ClaimResult<T>> {
    let process_claim = async |Claim {
                                   namespace,
                                   uid,
                                   name,
                               }| {
        let start_time = Instant::now();
        let claim = format!("{namespace}/{name}");
        let result = async {
            work(ClaimRef {
                uid: uid.parse()?,
                namespace,
                name,
            })
            .await
        }
        .await;
        let result_label = if result.is_ok() { "ok" } else { "error" };
        CALL_DURATIONS
            .with_label_values(&[operation, result_label])
            .observe(start_time.elapsed().as_secs_f64());
        match result {
            Ok(output) => {
                info!(
                    claim,
                    uid,
                    microseconds = start_time.elapsed().as_micros() as u64,
                    "{operation}d"
                );
                ClaimResult {
                    uid,
                    output,
                    error: String::new(),
                }
            }
            Err(error) => {
                warn!(claim, uid, "cannot {operation}: {error:#}");
                ClaimResult {
                    uid,
                    output: T::default(),
                    error: format!("{error:#}"),
                }
            }
        }
    };
    join_all(claims.into_iter().map(process_claim))
        .await
        .into_iter()
}
