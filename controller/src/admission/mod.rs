//! The admission webhook server. No webhook has side effects.

mod capacity_rewrite;
mod claim_validation;
mod dispatch;
#[cfg(test)]
mod fuzz;
mod gpu_direct;
mod registration;
mod visible_devices;
mod webhook_config;
mod webhook_path;
mod webhook_scope;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, Path, State},
    routing::{get, post},
};
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim};
use kerf_api::{DriverName, Lenient, crd::GpuNode};
use kube::{
    Api, Client,
    api::DynamicObject,
    core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
use serde_json::{from_value, json};

pub use self::registration::Registration;
use self::{dispatch::AdmissionContext, webhook_path::WebhookPath};
use crate::{
    allocation_index::{AllocatedClaim, PublishedDevices},
    config::Config,
    metrics::{self, AdmissionResult},
    watch::Watches,
};

/// The API server accepts objects of up to 3 MiB, and an update's review contains two.
const MAX_REVIEW_BYTES: usize = 8 << 20;

type Request = AdmissionRequest<DynamicObject>;

struct WebhookServer {
    driver: DriverName,
    client: Client,
    watches: Arc<Watches>,
    registration: Arc<Registration>,
}

/// Runs on every replica, whether or not it is the leader.
pub async fn serve(
    config: &Config,
    client: Client,
    watches: Arc<Watches>,
    registration: Arc<Registration>,
) -> anyhow::Result<()> {
    let server = axum_server::bind_rustls(
        std::net::SocketAddr::from((config.pod_ip, config.port)),
        registration.tls.clone(),
    );
    let webhook_server = WebhookServer {
        driver: config.driver_name.clone(),
        client,
        watches,
        registration,
    };
    let routes = Router::new()
        .route("/healthz", get("ok\n"))
        .route("/{*hook}", post(handle_review));
    let routes = routes
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
        .with_state(Arc::new(webhook_server));
    Ok(server
        .map(|tls| tls.acceptor(axum_server::accept::NoDelayAcceptor))
        .serve(routes.into_make_service())
        .await?)
}

async fn handle_review(
    State(webhook_server): State<Arc<WebhookServer>>,
    Path(raw_path): Path<String>,
    body: Bytes,
) -> Json<AdmissionReview<DynamicObject>> {
    let path = WebhookPath::parse(&raw_path);
    let response = match serde_json::from_slice::<AdmissionReview<DynamicObject>>(&body)
        .map(TryInto::try_into)
    {
        Ok(Ok(request)) => {
            let started = Instant::now();
            let result = match path {
                Some(path) => webhook_server.admit_request(path, &request).await,
                None => Err(anyhow::anyhow!(
                    "there is no webhook {raw_path:?} for this operation"
                )),
            };
            let result_label = if result.is_ok() {
                AdmissionResult::Allowed
            } else {
                AdmissionResult::Denied
            };
            metrics::observe_webhook(
                path.map(WebhookPath::metric_label),
                result_label,
                started.elapsed(),
            );
            result.unwrap_or_else(|reason| {
                AdmissionResponse::from(&request).deny(format!("{reason:#}"))
            })
        }
        Ok(Err(error)) => AdmissionResponse::invalid(error),
        Err(error) => respond_to_unparsable_review(path, &body, error),
    };
    Json(response.into_review())
}

/// A validating webhook allows an unparsable object, which may belong to another driver. A mutating
/// one denies it.
fn respond_to_unparsable_review(
    path: Option<WebhookPath>,
    body: &[u8],
    error: serde_json::Error,
) -> AdmissionResponse {
    let reason = format!(
        "Kerf cannot read it, and takes JSON that is at most about 120 levels deep: {error}"
    );
    let review = serde_json::from_slice::<Lenient<AdmissionReview<DynamicObject>>>(body).ok();
    match review
        .and_then(|review| review.0.try_into().ok())
        .map(|request: Request| AdmissionResponse::from(&request))
    {
        Some(mut response) if path.is_some_and(WebhookPath::is_validating) => {
            response.warnings = Some(vec![reason]);
            response
        }
        Some(response) => response.deny(reason),
        None => AdmissionResponse::invalid(reason),
    }
}

impl WebhookServer {
    async fn admit_request(
        &self,
        path: WebhookPath,
        request: &Request,
    ) -> anyhow::Result<AdmissionResponse> {
        if path == WebhookPath::CheckAllocations {
            return self
                .check_allocation(request)
                .await
                .map(|()| request.into());
        }
        let original = json!(request.object);
        let old = request.old_object.as_ref().map(|old| json!(old));
        let scope = self.registration.get_registered_scope();
        let review = AdmissionContext {
            path,
            old: old.as_ref(),
            uid: &request.uid,
            driver: &self.driver,
            has_consumable_capacity: self.registration.has_consumable_capacity(),
            has_visible_devices_bypass: scope.has_visible_devices_bypass,
            missing_gpu_direct: &scope.missing_gpu_direct,
        };
        // Reads from the API server, because the cache may not have a DeviceClass that was just
        // created.
        let mut classes = BTreeMap::new();
        for name in review.list_required_classes(&original)? {
            classes.extend(
                Api::<DeviceClass>::all(self.client.clone())
                    .get_opt(&name)
                    .await?
                    .map(|class| (name, class)),
            );
        }
        let mut object = original.clone();
        let mut response = AdmissionResponse::from(request);
        response.warnings = Some(review.apply(&mut object, &classes)?);
        Ok(if object == original {
            response
        } else {
            response.with_patch(json_patch::diff(&original, &object))?
        })
    }

    /// Allows any allocation that cannot be evaluated, because the driver validates it again in
    /// `NodePrepareResources`.
    async fn check_allocation(&self, request: &Request) -> anyhow::Result<()> {
        let Ok(claim) = from_value::<ResourceClaim>(json!(request.object)) else {
            return Ok(());
        };
        let Some(claim) = AllocatedClaim::from_claim(&claim) else {
            return Ok(());
        };
        let node = claim.node();
        let appears_unpublished = self
            .watches
            .lock_allocation_index()
            .has_unpublished_device(&claim, &self.driver);
        let holder = self
            .watches
            .lock_allocation_index()
            .find_conflicting_claim(&claim, &self.driver)
            .cloned();
        // This replica's watches may lag behind the scheduler's, so a rejection is confirmed
        // against the API server.
        if appears_unpublished
            && let Ok(latest) = Api::<GpuNode>::all(self.client.clone()).get(node).await
        {
            claim.check_published(&PublishedDevices::from_node(&latest), &self.driver)?;
        }
        if let Some(holder) = holder
            && let Ok(latest) =
                Api::<ResourceClaim>::namespaced(self.client.clone(), &holder.namespace)
                    .get(&holder.name)
                    .await
            && let Some(other) = AllocatedClaim::from_claim(&latest)
        {
            claim.check_no_conflict(&other, &self.driver)?;
        }
        Ok(())
    }
}
