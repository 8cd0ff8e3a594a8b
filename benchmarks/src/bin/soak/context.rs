//! The state that workers share: cluster clients, the lifecycle limit, and counters.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::bail;
use kerf_tests::kubelet::Kubelet;
use kube::Client;
use tokio::time::{sleep, timeout};

/// The limit for all attempts of one operation. The kubelet alone may back off for 90 s.
const RETRY_TIMEOUT: Duration = Duration::from_secs(240);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(45);

pub struct SoakContext {
    pub client: Client,
    pub kubelet: Kubelet,
    lifecycle_limit: Cell<usize>,
    completed_count: Cell<usize>,
    in_flight_count: Cell<usize>,
    counters: RefCell<BTreeMap<String, usize>>,
}

/// Retries `operation` on any error until `RETRY_TIMEOUT`, because any component may be down.
pub async fn retry<T>(
    label: &str,
    mut operation: impl AsyncFnMut() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let start_time = Instant::now();
    loop {
        match timeout(ATTEMPT_TIMEOUT, operation())
            .await
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
        {
            Ok(result) => return Ok(result),
            Err(error) if start_time.elapsed() > RETRY_TIMEOUT => {
                bail!("timed out waiting for {label}: {error:#}")
            }
            Err(_) => {
                sleep(
                    (start_time.elapsed() / 4)
                        .clamp(Duration::from_millis(100), Duration::from_secs(1)),
                )
                .await
            }
        }
    }
}

pub async fn retry_until(
    label: &str,
    mut predicate: impl AsyncFnMut() -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    retry(label, async || {
        if predicate().await? {
            Ok(())
        } else {
            bail!("the condition is false")
        }
    })
    .await
}

/// Treats the HTTP status `code` as success: the response to an earlier, successful attempt may have been lost.
pub fn ignore_status_code<T>(code: u16, result: kube::Result<T>) -> anyhow::Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.code == code => Ok(()),
        other => Ok(other.map(drop)?),
    }
}

impl SoakContext {
    pub async fn start() -> anyhow::Result<Self> {
        let mut config = kube::Config::infer().await?;
        config.default_retry = false;
        Ok(Self {
            client: config.try_into()?,
            kubelet: retry("the driver", Kubelet::connect).await?,
            lifecycle_limit: Cell::new(0),
            completed_count: Cell::new(0),
            in_flight_count: Cell::new(0),
            counters: RefCell::default(),
        })
    }

    /// Pauses new lifecycles once `lifecycles` have completed.
    pub fn set_lifecycle_limit(&self, lifecycles: usize) {
        self.lifecycle_limit.set(lifecycles);
    }

    pub fn completed_count(&self) -> usize {
        self.completed_count.get()
    }

    pub fn has_reached_limit(&self) -> bool {
        self.completed_count.get() >= self.lifecycle_limit.get()
    }

    pub fn is_idle(&self) -> bool {
        self.has_reached_limit() && self.in_flight_count.get() == 0
    }

    /// Runs `lifecycle_future`, which returns whether its claim was prepared. Only then does it count as completed.
    pub async fn track_lifecycle(
        &self,
        kind: &str,
        lifecycle_future: impl Future<Output = anyhow::Result<bool>>,
    ) -> anyhow::Result<()> {
        while self.has_reached_limit() {
            sleep(Duration::from_millis(20)).await;
        }
        self.in_flight_count.update(|count| count + 1);
        let was_prepared = lifecycle_future.await?;
        self.in_flight_count.update(|count| count - 1);
        self.completed_count
            .update(|count| count + usize::from(was_prepared));
        self.increment_counter(if was_prepared {
            kind
        } else {
            "refused or evicted"
        });
        Ok(())
    }

    pub fn increment_counter(&self, label: &str) {
        *self.counters.borrow_mut().entry(label.into()).or_default() += 1;
    }

    pub fn format_summary(&self) -> String {
        format!(
            "{} lifecycles: {:?}",
            self.completed_count(),
            self.counters.borrow()
        )
    }
}
