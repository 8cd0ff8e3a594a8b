//! A client of the driver's DRA gRPC service, for programs that run on the node.

use anyhow::{Context, ensure};
use kerf_proto::dra::{
    Claim, NodePrepareResourcesRequest, NodeUnprepareResourcesRequest,
    dra_plugin_client::DraPluginClient,
};
use tonic::transport::Channel;

use crate::objects::DRIVER;

#[derive(Clone)]
pub struct Kubelet(DraPluginClient<Channel>);

impl Kubelet {
    pub async fn connect() -> anyhow::Result<Self> {
        Ok(Self(
            DraPluginClient::connect(format!("unix:///var/lib/kubelet/plugins/{DRIVER}/dra.sock"))
                .await?,
        ))
    }

    /// Returns the CDI devices.
    pub async fn prepare(&self, claim: &Claim) -> anyhow::Result<Vec<String>> {
        let request = NodePrepareResourcesRequest {
            claims: vec![claim.clone()],
        };
        let mut responses = self
            .0
            .clone()
            .node_prepare_resources(request)
            .await?
            .into_inner()
            .claims;
        let response = responses
            .remove(&claim.uid)
            .context("the response omits the claim")?;
        ensure!(response.error.is_empty(), "{}", response.error);
        Ok(response
            .devices
            .into_iter()
            .flat_map(|device| device.cdi_device_ids)
            .collect())
    }

    pub async fn unprepare(&self, claim: &Claim) -> anyhow::Result<()> {
        let request = NodeUnprepareResourcesRequest {
            claims: vec![claim.clone()],
        };
        let mut responses = self
            .0
            .clone()
            .node_unprepare_resources(request)
            .await?
            .into_inner()
            .claims;
        let response = responses
            .remove(&claim.uid)
            .context("the response omits the claim")?;
        ensure!(response.error.is_empty(), "{}", response.error);
        Ok(())
    }
}
