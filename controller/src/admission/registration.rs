//! Maintains the webhook server's certificate and the webhook configurations.

use std::{
    fmt::Debug,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Context;
use axum_server::tls_rustls::RustlsConfig;
use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        core::v1::Secret,
        resource::v1::ResourceClaim,
    },
};
use kerf_planner::keys::CONTROLLER_NAME;
use kube::{Api, Client, Resource, api::PostParams};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{from_value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::warn;

use super::{
    capacity_rewrite::REWRITTEN_KEY, webhook_config::WebhookConfigBuilder,
    webhook_scope::WebhookScope,
};
use crate::{config::Config, watch::Watches};

const SCOPE_POLL_INTERVAL: Duration = Duration::from_millis(250);
const RECONCILE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Registration {
    client: Client,
    config: Config,
    watches: Arc<Watches>,
    pub tls: RustlsConfig,
    has_consumable_capacity: AtomicBool,
    registered_scope: watch::Sender<Arc<WebhookScope>>,
}

impl Registration {
    pub async fn start(
        config: &Config,
        client: Client,
        watches: Arc<Watches>,
    ) -> anyhow::Result<Arc<Self>> {
        let [certificate, key] = ensure_certificate(&client, &config.namespace).await?;
        let registration = Self {
            client,
            config: config.clone(),
            watches,
            tls: RustlsConfig::from_pem(certificate, key).await?,
            has_consumable_capacity: AtomicBool::default(),
            registered_scope: watch::Sender::default(),
        };
        registration.probe_consumable_capacity().await?;
        registration
            .reconcile_webhooks(&registration.compute_scope().await)
            .await
            .map(|()| registration.into())
    }

    pub fn has_consumable_capacity(&self) -> bool {
        self.has_consumable_capacity.load(Relaxed)
    }

    /// Returns the scope for which the webhooks were last configured.
    pub(super) fn get_registered_scope(&self) -> Arc<WebhookScope> {
        self.registered_scope.borrow().clone()
    }

    async fn compute_scope(&self) -> WebhookScope {
        WebhookScope::from_cache(&*self.watches.cache.lock().await, &self.config.driver_name)
    }

    pub async fn run_reconcile_loop(&self) -> ! {
        let mut probed_inputs = None;
        loop {
            let scope = self.compute_scope().await;
            let deadline = Instant::now() + RECONCILE_INTERVAL;
            // Feature gates change only when an API server restarts, which breaks watches and makes
            // the drivers probe again.
            let probe_inputs = Some((
                self.watches.failure_count(),
                scope.reported_consumable_capacity.clone(),
            ));
            if probed_inputs != probe_inputs {
                probed_inputs = self
                    .probe_consumable_capacity()
                    .await
                    .inspect_err(|error| warn!("{error:#}"))
                    .ok()
                    .and(probe_inputs);
            }
            let _ = self
                .reconcile_webhooks(&scope)
                .await
                .inspect_err(|error| warn!("{error:#}"));
            sleep(SCOPE_POLL_INTERVAL).await;
            while Instant::now() < deadline && self.compute_scope().await == scope {
                sleep(SCOPE_POLL_INTERVAL).await;
            }
        }
    }

    async fn reconcile_webhooks(&self, scope: &WebhookScope) -> anyhow::Result<()> {
        let [certificate, key] = ensure_certificate(&self.client, &self.config.namespace).await?;
        self.tls.reload_from_pem(certificate.clone(), key).await?;
        self.registered_scope.send_replace(scope.clone().into());

        let builder = WebhookConfigBuilder {
            driver: &self.config.driver_name,
            namespace: &self.config.namespace,
            certificate: ByteString(certificate),
            webhook_scope: scope,
        };
        let mutating = from_value(builder.build_mutating_webhooks())?;
        let validating = from_value(builder.build_validating_webhooks())?;
        self.update_configuration("kerf-pods", |stored: &mut MutatingWebhookConfiguration| {
            stored.webhooks = mutating
        })
        .await?;
        self.update_configuration(
            "kerf-checks",
            |stored: &mut ValidatingWebhookConfiguration| stored.webhooks = validating,
        )
        .await?;
        // Under `DRAConsumableCapacity`, only previously rewritten objects match, so that new
        // claims do not depend on the controller.
        let rewritten_selector =
            json!({"matchExpressions": [{"key": REWRITTEN_KEY, "operator": "Exists"}]});
        let selector = Some(if self.has_consumable_capacity() {
            from_value(rewritten_selector)?
        } else {
            Default::default()
        });
        self.update_configuration(
            CONTROLLER_NAME,
            |stored: &mut MutatingWebhookConfiguration| {
                for webhook in stored.webhooks.iter_mut().flatten() {
                    webhook.client_config.ca_bundle = Some(builder.certificate.clone());
                    webhook.object_selector = selector.clone();
                }
            },
        )
        .await
    }

    async fn update_configuration<K>(
        &self,
        name: &str,
        edit: impl FnOnce(&mut K),
    ) -> anyhow::Result<()>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + PartialEq + Serialize + DeserializeOwned,
    {
        let configurations = Api::<K>::all(self.client.clone());
        let stored = configurations
            .get(name)
            .await
            .with_context(|| format!("cannot read the webhooks of {name}"))?;
        let mut desired = stored.clone();
        edit(&mut desired);
        if desired == stored {
            return Ok(());
        }
        let options = PostParams {
            field_manager: Some(CONTROLLER_NAME.into()),
            ..Default::default()
        };
        match configurations.replace(name, &options, &desired).await {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
            other => other
                .map(drop)
                .with_context(|| format!("cannot register the webhooks of {name}")),
        }
    }

    /// Detects `DRAConsumableCapacity` with a dry-run claim, which the chart exempts from the
    /// webhook by name.
    async fn probe_consumable_capacity(&self) -> anyhow::Result<()> {
        let request = json!({"name": "probe", "exactly": {"deviceClassName": "probe", "capacity": {"requests": {"memory": "1"}}}});
        let claim: ResourceClaim = from_value(
            json!({"metadata": {"name": "kerf-probe"}, "spec": {"devices": {"requests": [request]}}}),
        )?;
        let dry_run = PostParams {
            dry_run: true,
            ..Default::default()
        };
        let claims = Api::namespaced(self.client.clone(), &self.config.namespace);
        let created = claims
            .create(&dry_run, &claim)
            .await
            .context("cannot probe the API server for DRAConsumableCapacity")?;
        let has_consumable_capacity = json!(created)
            .pointer("/spec/devices/requests/0/exactly/capacity")
            .is_some();
        self.has_consumable_capacity
            .store(has_consumable_capacity, Relaxed);
        self.watches
            .modify_cache(|cache| cache.has_consumable_capacity = has_consumable_capacity)
            .await;
        Ok(())
    }
}

/// Returns the PEM certificate and key that all replicas share. They do not expire; deleting the
/// Secret rotates them.
async fn ensure_certificate(client: &Client, namespace: &str) -> anyhow::Result<[Vec<u8>; 2]> {
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    if secrets.get_opt(CONTROLLER_NAME).await?.is_none() {
        let generated =
            rcgen::generate_simple_self_signed([format!("{CONTROLLER_NAME}.{namespace}.svc")])?;
        let data = json!({"tls.crt": generated.cert.pem(), "tls.key": generated.signing_key.serialize_pem()});
        let secret = from_value(
            json!({"metadata": {"name": CONTROLLER_NAME}, "type": "kubernetes.io/tls", "stringData": data}),
        )?;
        match secrets.create(&Default::default(), &secret).await {
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            other => drop(other.context("cannot store the webhook's certificate")?),
        }
    }
    let mut data = secrets.get(CONTROLLER_NAME).await?.data.unwrap_or_default();
    Ok(["tls.crt", "tls.key"].map(|name| data.remove(name).unwrap_or_default().0))
}
