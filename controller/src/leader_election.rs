//! Leader election: runs the planning loop while this replica holds the Lease.

use std::time::Duration;

use kerf_planner::keys::CONTROLLER_NAME;
use kube::Client;
use kube_lease_manager::LeaseManagerBuilder;
use tokio::time::timeout;
use tracing::info;

use crate::{config::Config, metrics, planning_loop::run_planning_loop, watch::Watches};

const LEASE_RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns after `shutdown` completes and the Lease is released.
pub async fn run<T>(
    config: &Config,
    client: Client,
    watches: &Watches,
    shutdown: impl Future<Output = T>,
) -> anyhow::Result<()> {
    let lease = LeaseManagerBuilder::new(client.clone(), CONTROLLER_NAME)
        .with_namespace(&config.namespace)
        .with_identity(&config.pod_name);
    let (mut is_leader, renewal) = lease
        .with_duration(15)
        .with_grace(5)
        .build()
        .await?
        .watch()
        .await;
    let election_loop = async {
        loop {
            is_leader.wait_for(|holds_lease| *holds_lease).await?;
            info!("leading");
            tokio::select! {
                result = run_planning_loop(config, watches) => return result,
                lost = is_leader.wait_for(|holds_lease| !holds_lease) => drop(lost?),
            }
            metrics::publish(None);
            watches.cache.lock().await.request_full_resync();
        }
    };
    let result = tokio::select! { result = election_loop => result, _ = shutdown => Ok(()) };
    drop(is_leader);
    let _ = timeout(LEASE_RELEASE_TIMEOUT, renewal).await;
    result
}
