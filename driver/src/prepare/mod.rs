//! Prepares allocated claims for containers, and unprepares them.

mod allocation;
mod cdi;
mod claim_files;
mod conflict;
mod consumers;
mod container_device;
mod container_edits;
mod driver_edits;
#[cfg(test)]
mod fuzz;
mod garbage_collector;
mod hook;
mod host_nodes;
mod installed_binary;
mod limiter;
mod partitions;
mod recovery;
mod selinux;
mod time_slice;
mod transaction;

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::api::resource::v1::ResourceClaim;
use kerf_api::{
    ClaimUid, DriverName, GpuIndex, GpuUuid, Lenient,
    health::{FaultAction, FaultCode, HealthState},
    resource_slice::build_pool_name,
};
use kube::{Api, Client};
use tokio::{sync::Semaphore, time::timeout};

use self::{
    allocation::{InvalidAllocation, parse_allocation},
    claim_files::ClaimFiles,
    conflict::Conflict,
    consumers::Consumers,
    container_device::DeviceUnavailable,
    hook::Hook,
    limiter::{Limiter, LimiterCounters},
    transaction::ClaimTransactions,
};
pub use self::{cdi::build_sample_spec, container_device::resolve_devices};
use crate::{
    checkpoint::{CheckpointGuard, CheckpointStore, ClaimCheckpoint, ClaimRef, PreparedDevice},
    config::Config,
    discovery::{DiscoveryError, InventoryReceiver},
    events::EventSender,
    gpu_node::GpuNodeReceiver,
    hardware::GpuManager,
    host_fs::HostFs,
};

/// The timeout of each step. The kubelet's timeout for a whole call is 45 s.
const PREPARE_STEP_TIMEOUT: Duration = Duration::from_secs(20);
/// Each fetch in flight needs a connection, and a handshake costs more than waiting for one.
const CONCURRENT_FETCHES: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot fetch the claim")]
    Fetch(#[source] kube::Error),
    #[error("the API server did not answer")]
    Timeout,
    #[error("the claim has been deleted")]
    Deleted,
    #[error(transparent)]
    InvalidAllocation(#[from] InvalidAllocation),
    #[error("cannot list claims to rebuild this node's corrupt checkpoints")]
    Rebuild(#[source] kube::Error),
    #[error("a claim checkpoint of this node is corrupt, and must be rebuilt first")]
    CorruptCheckpoint,
    #[error("the driver is still looking for GPUs")]
    DiscoveryPending,
    #[error("another driver has changed {0}")]
    StaleInventory(GpuIndex),
    #[error("waiting for the NVIDIA driver")]
    DiscoveryError(#[from] DiscoveryError),
    #[error(transparent)]
    DeviceUnavailable(#[from] DeviceUnavailable),
    #[error("{gpu} is {state}, because {cause}")]
    OutOfService {
        gpu: GpuIndex,
        state: HealthState,
        cause: String,
    },
    #[error(transparent)]
    Conflict(#[from] Conflict),
    #[error(transparent)]
    Hardware(#[from] anyhow::Error),
    #[error("cannot update the node's files")]
    Files(#[from] io::Error),
}

/// A device's identity in the node's ResourceSlices.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceId {
    pub pool_name: String,
    pub device_name: String,
}

pub struct Preparer {
    driver: DriverName,
    node: String,
    client: Client,
    events: EventSender,
    transactions: Arc<ClaimTransactions>,
    manager: Arc<GpuManager>,
    fetch_permits: Semaphore,
    /// Whether the search for lost checkpoints has run since the driver started.
    rebuilt: tokio::sync::Mutex<bool>,
    consumers: Mutex<BTreeMap<ClaimUid, Consumers>>,
}

impl Preparer {
    pub fn open(
        config: &Config,
        client: Client,
        checkpoints: Arc<CheckpointStore>,
        inventory: InventoryReceiver,
        manager: Arc<GpuManager>,
        gpu_node: GpuNodeReceiver,
        events: EventSender,
    ) -> io::Result<Self> {
        let hook = Hook::new(config);
        let claim_files = ClaimFiles::open(
            &config.driver_name,
            Limiter::new(config),
            hook.get_path(),
            &config.cdi_dir,
            &config.run_dir,
        )?;
        Ok(Self {
            driver: config.driver_name.clone(),
            node: config.node_name.clone(),
            client,
            events,
            transactions: Arc::new(ClaimTransactions {
                checkpoints,
                claim_files,
                hook,
                host: HostFs::new(&config.discovery.host_root),
                inventory,
                generations: manager.generations.clone(),
                gpu_node,
            }),
            manager,
            fetch_permits: Semaphore::new(CONCURRENT_FETCHES),
            rebuilt: false.into(),
            consumers: Mutex::default(),
        })
    }

    /// Fetches the claim even if it has a checkpoint, because it may have been reallocated.
    pub async fn prepare(self: Arc<Self>, claim: ClaimRef) -> Result<ClaimCheckpoint, Error> {
        let _ = timeout(
            PREPARE_STEP_TIMEOUT,
            self.transactions
                .inventory
                .clone()
                .wait_for(|state| !state.is_pending()),
        )
        .await;
        self.rebuild_lost_checkpoints().await?;
        let checkpoint = self.fetch_claim(claim).await?;
        let checkpoint = self
            .retry_on_stale_inventory(|| self.commit_claim(checkpoint.clone()))
            .await?;
        self.set_time_slices(&checkpoint).await?;
        Ok(checkpoint)
    }

    async fn commit_claim(
        self: &Arc<Self>,
        checkpoint: ClaimCheckpoint,
    ) -> Result<ClaimCheckpoint, Error> {
        let has_partitions =
            |checkpoint: &ClaimCheckpoint| checkpoint.partitions().next().is_some();
        let uid = checkpoint.claim.uid.clone();
        let had_partitions = move |guard: &CheckpointGuard| {
            guard.checkpoints().get(&uid).is_some_and(has_partitions)
        };
        if has_partitions(&checkpoint) || self.transactions.checkpoints.read(had_partitions).await?
        {
            // Check before any call that could hang on the GPU.
            let checkpoint = self
                .run_transaction(|transactions| {
                    transactions
                        .check_health(&transactions.checkpoints.lock_blocking()?, &checkpoint)
                        .map(|()| checkpoint)
                })
                .await?;
            let preparer = self.clone();
            run_uncancellable(async move { preparer.prepare_partitions(checkpoint).await }).await
        } else {
            self.run_transaction(|transactions| transactions.commit_claim(checkpoint))
                .await
        }
    }

    /// Runs `work`, and on `Error::StaleInventory` queries the changed GPU and retries.
    async fn retry_on_stale_inventory<T, Work: Future<Output = Result<T, Error>>>(
        &self,
        work: impl Fn() -> Work,
    ) -> Result<T, Error> {
        loop {
            let gpu = match work().await {
                Err(Error::StaleInventory(gpu)) => gpu,
                other => return other,
            };
            self.manager.lock_gpu(gpu).await?.query_gpu(None).await?;
        }
    }

    /// Needs neither the API server nor a GPU.
    pub async fn unprepare(self: Arc<Self>, uid: ClaimUid) -> Result<(), Error> {
        run_uncancellable(async move { self.release_claim(uid, None).await.map(drop) }).await
    }

    /// Does nothing if `expected_generation` is set and differs from the store's generation.
    /// Returns whether the checkpoint was removed.
    async fn release_claim(
        &self,
        uid: ClaimUid,
        expected_generation: Option<u64>,
    ) -> Result<bool, Error> {
        if let Some(checkpoint) = self.find_or_recover_checkpoint(&uid).await? {
            self.restore_time_slices(&checkpoint).await;
        }
        let can_release_without_nvml = move |guard: &CheckpointGuard, uid: &ClaimUid| {
            expected_generation.is_none_or(|expected| guard.get_generation() == expected)
                && guard
                    .checkpoints()
                    .get(uid)
                    .is_none_or(|checkpoint| checkpoint.managed_partitions().next().is_none())
        };
        let owned_uid = uid.clone();
        let released = self
            .run_transaction(move |transactions| {
                Ok(transactions.release_if(&owned_uid, |guard| {
                    can_release_without_nvml(guard, &owned_uid)
                })?)
            })
            .await?;
        Ok(released || self.unprepare_partitions(&uid, expected_generation).await?)
    }

    /// Returns the checkpoint of `uid`. If it is lost, it is first rebuilt from the claim's markers.
    async fn find_or_recover_checkpoint(
        &self,
        uid: &ClaimUid,
    ) -> Result<Option<ClaimCheckpoint>, Error> {
        if let Some(checkpoint) = self.read_checkpoint(uid).await? {
            return Ok(Some(checkpoint));
        }
        let owned_uid = uid.clone();
        self.run_transaction(
            move |transactions| Ok(transactions.recover_from_markers(&owned_uid)?),
        )
        .await?;
        self.read_checkpoint(uid).await
    }

    async fn read_checkpoint(&self, uid: &ClaimUid) -> Result<Option<ClaimCheckpoint>, Error> {
        let uid = uid.clone();
        Ok(self
            .transactions
            .checkpoints
            .read(move |guard| guard.checkpoints().get(&uid).cloned())
            .await?)
    }

    async fn list_claims(&self) -> io::Result<Vec<ClaimRef>> {
        self.transactions
            .checkpoints
            .read(|guard| {
                guard
                    .checkpoints()
                    .values()
                    .map(|checkpoint| checkpoint.claim.clone())
                    .collect()
            })
            .await
    }

    async fn list_prepared_devices(&self) -> io::Result<Vec<PreparedDevice>> {
        self.transactions
            .checkpoints
            .read(|guard| {
                guard
                    .checkpoints()
                    .values()
                    .flat_map(|checkpoint| checkpoint.devices.clone())
                    .collect()
            })
            .await
    }

    /// Returns the counters of each limited GPU of the claim, in PCI order.
    pub fn read_limiter_counters(
        &self,
        uid: &ClaimUid,
    ) -> impl Iterator<Item = LimiterCounters> + use<> {
        limiter::read_counters(&self.transactions.claim_files.get_claim_directory(uid))
    }

    pub fn check_binaries(&self) -> io::Result<()> {
        self.transactions
            .hook
            .install()
            .and_then(|()| self.transactions.claim_files.limiter.check())
    }

    /// Returns each prepared device, with a description of its fault if it has one.
    pub async fn list_device_faults(&self) -> BTreeMap<DeviceId, Option<String>> {
        let devices = self.list_prepared_devices().await.unwrap_or_default();
        let state = self.transactions.inventory.borrow().clone();
        let Some(inventory) = state.as_ready() else {
            return BTreeMap::new();
        };
        let fault = |device: &PreparedDevice| {
            let mut faults = inventory.health.get(&device.gpu)?.faults.iter();
            let fault = faults.find(|fault| {
                fault.action > FaultAction::Warn
                    && ![FaultCode::REQUESTED, FaultCode::CONTESTED].contains(&fault.code)
                    && fault.affects_device(inventory.get_gpu(device.gpu), device.gpu_device())
            });
            fault.map(ToString::to_string)
        };
        let get_id = |device: &PreparedDevice| DeviceId {
            pool_name: self.get_pool_name(device),
            device_name: device.device.clone(),
        };
        devices
            .iter()
            .map(|device| (get_id(device), fault(device)))
            .collect()
    }

    pub fn get_pool_name(&self, device: &PreparedDevice) -> String {
        build_pool_name(
            &self.node,
            (device.device != device.gpu.to_string()).then_some(device.gpu),
        )
    }

    pub fn get_cdi_device_id(&self, claim: &ClaimUid, device: &PreparedDevice) -> String {
        cdi::format_device_id(&self.driver, claim, &device.get_cdi_name())
    }

    /// Returns the UUID that the checkpoints associate with each GPU index.
    pub async fn list_checkpointed_gpus(&self) -> io::Result<BTreeMap<GpuIndex, GpuUuid>> {
        let devices = self.list_prepared_devices().await?;
        Ok(devices
            .into_iter()
            .filter_map(|device| Some((device.gpu, device.uuid?)))
            .collect())
    }

    async fn fetch_claim(&self, reference: ClaimRef) -> Result<ClaimCheckpoint, Error> {
        let claims =
            Api::<Lenient<ResourceClaim>>::namespaced(self.client.clone(), &reference.namespace);
        let fetch_claim = async {
            let _permit = self.fetch_permits.acquire().await;
            claims.get_opt(&reference.name).await
        };
        let claim = timeout(PREPARE_STEP_TIMEOUT, fetch_claim)
            .await
            .map_err(|_| Error::Timeout)?
            .map_err(Error::Fetch)?;
        // A different UID means that the claim was recreated under the same name.
        let claim = claim
            .map(|Lenient(claim)| claim)
            .filter(|claim| claim.metadata.uid.as_deref() == Some(reference.uid.as_str()));
        let claim = claim.ok_or(Error::Deleted)?;
        self.record_consumers(&reference.uid, &claim);
        Ok(self.parse_claim(reference, &claim)?)
    }

    fn parse_claim(
        &self,
        reference: ClaimRef,
        claim: &ResourceClaim,
    ) -> Result<ClaimCheckpoint, InvalidAllocation> {
        Ok(ClaimCheckpoint::new(
            reference,
            parse_allocation(claim, &self.driver, &self.node)?,
        ))
    }

    /// `work` runs to completion even if the kubelet cancels its call.
    async fn run_transaction<T: Send + 'static>(
        &self,
        work: impl FnOnce(&ClaimTransactions) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let transactions = self.transactions.clone();
        tokio::task::spawn_blocking(move || work(&transactions))
            .await
            .map_err(io::Error::other)?
    }
}

/// `work` runs to completion even if the kubelet cancels its call.
async fn run_uncancellable<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    tokio::spawn(work).await.map_err(io::Error::other)?
}
