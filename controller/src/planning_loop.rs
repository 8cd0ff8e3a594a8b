//! The leader's loop, which runs a planning cycle and executes its actions.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;
use kerf_planner::{
    clock::SystemClock,
    cycle::{Planner, PlannerSettings},
};
use tokio::time::{sleep, timeout_at};

use crate::{
    config::Config,
    executor::Executor,
    metrics::{self, CYCLE_DURATION, ClusterMetrics},
    watch::Watches,
};

const NAMESPACE_TIME_BUDGET: Duration = Duration::from_millis(5);
const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(10);
/// The polling interval for repairs and stranded pods.
const MAX_CYCLE_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run_planning_loop(config: &Config, watches: &Watches) -> anyhow::Result<()> {
    let settings = PlannerSettings {
        idle_timeout: config.idle_timeout.into(),
        stranded_timeout: config.stranded_timeout.into(),
        repairs: config.repairs.into(),
        namespace_time_budget: Some(NAMESPACE_TIME_BUDGET),
    };
    let mut planner = Planner::new(config.driver_name.clone(), settings, Arc::new(SystemClock));
    let executor = Executor::connect().await?;
    loop {
        let mut cache = watches.cache.clone().lock_owned().await;
        let started = Instant::now();
        cache.time = Timestamp::now();
        let actions;
        (actions, planner) =
            tokio::task::spawn_blocking(move || (planner.run_cycle(&mut cache, started), planner))
                .await?;
        let elapsed = started.elapsed();
        CYCLE_DURATION.observe(elapsed.as_secs_f64());
        metrics::publish(Some(ClusterMetrics::from_cycle(&planner, &actions)));
        let next_cycle = actions
            .requeue_at
            .into_iter()
            .fold(started + MAX_CYCLE_INTERVAL, Instant::min);
        executor.execute(actions).await;
        let _ = timeout_at(next_cycle.into(), watches.changed.notified()).await;
        // Batches bursts of changes, and limits planning to half a core.
        sleep(elapsed.max(DEBOUNCE_INTERVAL)).await;
    }
}
