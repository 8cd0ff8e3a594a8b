//! Submits pods to the cluster, and collects their scheduling results.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    pin::pin,
    time::Duration,
};

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{
    core::v1::{Event, Pod},
    resource::v1::ResourceClaim,
};
use kerf_api::GpuDevice;
use kerf_fixtures::gpus::build_h100;
use kerf_tests::objects;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Patch},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{from_value, json};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use crate::{
    capacity_model::CapacityModel,
    trace::{Job, MILLI_PER_GPU},
};

const SCHEDULING_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Submitter {
    client: Client,
    pods: Api<Pod>,
    claims: Api<ResourceClaim>,
    /// Receives the node of each pod in flight, or `None` if the pod is unschedulable.
    result_senders: RefCell<HashMap<String, oneshot::Sender<Option<String>>>>,
    pub conflict_count: Cell<usize>,
}

#[derive(Default)]
pub struct ReplayResult {
    pub scheduled: Vec<(String, Job)>,
    pub unscheduled: Vec<Job>,
}

impl Submitter {
    pub fn new(client: &Client) -> Self {
        let pods = Api::default_namespaced(client.clone());
        let claims = Api::default_namespaced(client.clone());
        Self {
            client: client.clone(),
            pods,
            claims,
            result_senders: RefCell::default(),
            conflict_count: Cell::new(0),
        }
    }

    /// No job terminates, so a job that does not fit in `capacity_model` can never be scheduled, and is skipped.
    pub async fn replay(
        &self,
        jobs: &[Job],
        concurrency: usize,
        capacity_model: &RefCell<CapacityModel>,
    ) -> anyhow::Result<ReplayResult> {
        let submit_job = async |(index, job): (usize, &Job)| {
            if index % 500 == 0 {
                eprintln!(
                    "{index} of {} pods, {:.1}% allocated",
                    jobs.len(),
                    capacity_model.borrow().percent_allocated()
                );
            }
            let name = format!("job-{index}");
            let has_capacity = capacity_model.borrow().has_capacity_for(*job);
            let is_scheduled = has_capacity
                && self
                    .schedule_job(&name, *job, capacity_model)
                    .await
                    .context(name.clone())?;
            anyhow::Ok((name, *job, is_scheduled))
        };
        let submissions = stream::iter(jobs.iter().enumerate())
            .map(submit_job)
            .buffer_unordered(concurrency);
        let result = submissions.try_fold(
            ReplayResult::default(),
            async |mut result, (name, job, is_scheduled)| {
                if is_scheduled {
                    result.scheduled.push((name, job));
                } else {
                    result.unscheduled.push(job);
                }
                Ok(result)
            },
        );
        tokio::select! {
            result = result => result,
            () = self.watch_results() => anyhow::bail!("the watches have ended"),
        }
    }

    async fn schedule_job(
        &self,
        name: &str,
        job: Job,
        capacity_model: &RefCell<CapacityModel>,
    ) -> anyhow::Result<bool> {
        let (sender, receiver) = oneshot::channel();
        self.result_senders.borrow_mut().insert(name.into(), sender);
        self.create_pod(name, job).await?;
        let Some(node) = timeout(SCHEDULING_TIMEOUT, receiver)
            .await
            .context("timed out waiting for a scheduling result")??
        else {
            // The scheduler would otherwise retry the pod on every cluster change.
            return self.remove(name, job).await.map(|()| false);
        };
        let mut gpus = Vec::new();
        let mut devices = Vec::new();
        if job.gpus > 0 {
            let status = self.claims.get(name).await?.status;
            for result in status
                .and_then(|status| status.allocation?.devices?.results)
                .unwrap_or_default()
            {
                gpus.push(GpuDevice::from_device_name(&result.device)?.0.0 as usize);
                devices.push(result.device);
            }
        }
        if capacity_model
            .borrow_mut()
            .try_allocate(job, &node, &gpus)?
        {
            return Ok(true);
        }
        eprintln!(
            "{name} was given {} of {node}, which lacks the capacity",
            devices.join(", ")
        );
        self.conflict_count.update(|count| count + 1);
        timeout(
            SCHEDULING_TIMEOUT,
            self.wait_for_stranded_events(self.conflict_count.get()),
        )
        .await
        .context("the controller did not report the conflicting allocation")??;
        self.remove(name, job).await.map(|()| false)
    }

    /// Waits for `count` GpuStranded events. The controller must report each allocation of an unpublished device.
    async fn wait_for_stranded_events(&self, count: usize) -> anyhow::Result<()> {
        let events = Api::<Event>::all(self.client.clone());
        let stranded = ListParams::default().fields("reason=GpuStranded");
        while events.list_metadata(&stranded).await?.items.len() < count {
            sleep(Duration::from_secs(2)).await;
        }
        Ok(())
    }

    /// The controller may still reconfigure a GPU for a pod with a claim, so only its event marks such a pod
    /// unschedulable.
    async fn watch_results(&self) {
        let pods = watcher(self.pods.clone(), Default::default())
            .default_backoff()
            .applied_objects();
        let pod_results = pods.filter_map(async |pod| {
            let (name, Pod { spec, status, .. }) = pod.ok().map(|pod| (pod.name_any(), pod))?;
            let spec = spec?;
            let has_conditions = status?.conditions.is_some();
            (spec.node_name.is_some() || has_conditions && spec.resource_claims.is_none())
                .then_some((name, spec.node_name))
        });
        let event_filter = watcher::Config::default().fields("reason=WaitingForGpu");
        let events = watcher(Api::<Event>::all(self.client.clone()), event_filter)
            .default_backoff()
            .applied_objects();
        let event_results =
            events.filter_map(async |event| Some((event.ok()?.involved_object.name?, None)));
        let mut results = pin!(stream::select(pod_results, event_results));
        while let Some((name, node)) = results.next().await {
            self.result_senders
                .borrow_mut()
                .remove(&name)
                .map(|sender| sender.send(node));
        }
    }

    async fn create_pod(&self, name: &str, job: Job) -> anyhow::Result<()> {
        let mut pod = objects::build_pod(name, &[name][..job.gpus.min(1)]);
        pod["spec"]["containers"][0]["resources"]["requests"] = json!({"cpu": format!("{}m", job.cpu_milli), "memory": format!("{}Mi", job.memory_mib)});
        if job.gpus > 0 {
            let mib = build_h100(0).memory.to_mib() * job.gpu_milli / MILLI_PER_GPU;
            let mut request = match job.gpu_milli {
                MILLI_PER_GPU => objects::build_gpu_request(),
                gpu_milli => objects::build_share_request(
                    &format!("{mib}Mi"),
                    (100 * gpu_milli / MILLI_PER_GPU) as u32,
                ),
            };
            request["count"] = job.gpus.into();
            self.claims
                .create(
                    &Default::default(),
                    &from_value(objects::build_claim(name, &[request]))?,
                )
                .await?;
        }
        Ok(self
            .pods
            .create(&Default::default(), &from_value(pod)?)
            .await
            .map(drop)?)
    }

    /// Creates a pod with the Unschedulable condition that the stopped scheduler would have set.
    pub async fn create_pending_pod(&self, name: &str, job: Job) -> anyhow::Result<()> {
        self.create_pod(name, job).await?;
        let condition =
            json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        let patch = Patch::Merge(json!({"status": {"conditions": [condition]}}));
        Ok(self
            .pods
            .patch_status(name, &Default::default(), &patch)
            .await
            .map(drop)?)
    }

    /// Deletes the pod and its claim, including the cleanup of the kubelet and kube-controller-manager.
    pub async fn remove(&self, name: &str, job: Job) -> anyhow::Result<()> {
        self.pods
            .delete(name, &DeleteParams::default().grace_period(0))
            .await?;
        if job.gpus > 0 {
            let remove_finalizers = Patch::Merge(json!({"metadata": {"finalizers": null}}));
            self.claims
                .patch(name, &Default::default(), &remove_finalizers)
                .await?;
            self.claims.delete(name, &Default::default()).await?;
        }
        Ok(())
    }
}
