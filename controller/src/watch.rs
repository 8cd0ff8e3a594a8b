//! Watches the API server, and updates the planner's cache and the allocation webhook's index.

use std::{
    collections::HashSet,
    pin::pin,
    sync::{
        Arc, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::{
    core::v1::{Node, Pod, ResourceQuota},
    resource::v1::{DeviceClass, ResourceClaim},
};
use kerf_api::{
    Lenient,
    crd::{GpuNode, GpuPolicy},
};
use kerf_planner::cache::{CachedResource, ClusterCache, NamespacedName, TaintRule};
use kube::{
    Api, Client,
    api::DynamicObject,
    runtime::{WatchStreamExt, watcher, watcher::Event},
};
use tokio::{
    sync::{Mutex, Notify, mpsc, oneshot},
    time::sleep,
};
use tracing::warn;

use crate::allocation_index::{AllocationIndex, IndexedResource};

/// Bounds memory use, because a list page is held in memory in addition to the summaries.
const LIST_PAGE_SIZE: u32 = 200;
/// The number of events by which the allocation index can run ahead of the cache during a planning cycle.
const MAX_QUEUED_EVENTS: usize = 1024;
const TAINT_RULE_POLL_INTERVAL: Duration = Duration::from_secs(10);

type WatchEvent<K> = watcher::Result<Event<Lenient<K>>>;

#[derive(Default)]
pub struct Watches {
    /// Locked for the whole of a planning cycle.
    pub cache: Arc<Mutex<ClusterCache>>,
    pub changed: Notify,
    allocation_index: std::sync::Mutex<AllocationIndex>,
    failure_count: AtomicU64,
}

impl Watches {
    /// Returns after the initial list of every resource type.
    pub async fn start(client: &Client) -> anyhow::Result<Arc<Self>> {
        let watches = Arc::new(Self::default());
        let initial_lists = [
            watches.spawn_cache_updater(watch_resource::<Pod>(client)),
            watches.spawn_cache_updater(watches.spawn_index_updater::<ResourceClaim>(client)),
            watches.spawn_cache_updater(watch_resource::<DeviceClass>(client)),
            watches.spawn_cache_updater(watch_resource::<ResourceQuota>(client)),
            watches.spawn_cache_updater(watch_resource::<Node>(client)),
            watches.spawn_cache_updater(watches.spawn_index_updater::<GpuNode>(client)),
            watches.spawn_cache_updater(watch_resource::<GpuPolicy>(client)),
        ];
        watches.poll_taint_rules(client).await;
        futures::future::try_join_all(initial_lists).await?;
        let poller = watches.clone();
        let client = client.clone();
        tokio::spawn(async move {
            loop {
                sleep(TAINT_RULE_POLL_INTERVAL).await;
                poller.poll_taint_rules(&client).await;
            }
        });
        Ok(watches)
    }

    /// The number of watch errors so far, which increases when the API server restarts.
    pub fn failure_count(&self) -> u64 {
        self.failure_count.load(Relaxed)
    }

    /// Applies `modify` to the cache, and wakes the planning loop if the cache has unprocessed changes.
    pub async fn modify_cache(&self, modify: impl FnOnce(&mut ClusterCache)) {
        let mut cache = self.cache.lock().await;
        modify(&mut cache);
        if cache.has_changes() {
            self.changed.notify_one();
        }
    }

    pub(crate) fn lock_allocation_index(&self) -> MutexGuard<'_, AllocationIndex> {
        self.allocation_index
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    async fn poll_taint_rules(&self, client: &Client) {
        let Some(rules) = list_taint_rules(client).await else {
            return;
        };
        self.modify_cache(|cache| {
            if cache.taint_rules != rules {
                cache.taint_rules = rules;
                cache.request_full_resync();
            }
        })
        .await;
    }

    /// Watches `K`, applies each event to the allocation index, and then forwards it to the returned stream.
    fn spawn_index_updater<K: CachedResource + IndexedResource>(
        self: &Arc<Self>,
        client: &Client,
    ) -> impl Stream<Item = WatchEvent<K>> + use<K> {
        let events = watch_resource::<K>(client);
        let watches = self.clone();
        let (sender, mut receiver) = mpsc::channel(MAX_QUEUED_EVENTS);
        tokio::spawn(async move {
            let mut events = pin!(events);
            let mut stale_names = HashSet::new();
            while let Some(event) = events.next().await {
                if let Ok(event) = &event {
                    apply_to_index(
                        &mut watches.lock_allocation_index(),
                        event,
                        &mut stale_names,
                    );
                }
                if sender.send(event).await.is_err() {
                    return;
                }
            }
        });
        stream::poll_fn(move |context| receiver.poll_recv(context))
    }

    /// Applies `events` to the cache. The returned channel is signalled after the initial list.
    fn spawn_cache_updater<K: CachedResource>(
        self: &Arc<Self>,
        events: impl Stream<Item = WatchEvent<K>> + Send + 'static,
    ) -> oneshot::Receiver<()> {
        let watches = self.clone();
        let (synced_sender, synced_receiver) = oneshot::channel();
        tokio::spawn(async move {
            let mut events = pin!(events);
            let mut synced_sender = Some(synced_sender);
            let mut stale_names = HashSet::new();
            while let Some(event) = events.next().await {
                let apply_event = |cache: &mut ClusterCache| match event {
                    Ok(Event::Init) => stale_names = HashSet::from_iter(K::list_names(cache)),
                    Ok(Event::InitApply(object) | Event::Apply(object)) => {
                        stale_names.remove(&NamespacedName::from_object(&object));
                        cache.apply(object.0);
                    }
                    Ok(Event::InitDone) => {
                        std::mem::take(&mut stale_names)
                            .into_iter()
                            .for_each(|name| K::update_cache(cache, name, None));
                        synced_sender.take().map(|sender| sender.send(()));
                    }
                    Ok(Event::Delete(object)) => {
                        K::update_cache(cache, NamespacedName::from_object(&object), None)
                    }
                    Err(error) => {
                        watches.failure_count.fetch_add(1, Relaxed);
                        warn!("cannot watch {}: {error}", K::plural(&()));
                    }
                };
                watches.modify_cache(apply_event).await;
            }
        });
        synced_receiver
    }
}

fn watch_resource<K: CachedResource>(
    client: &Client,
) -> impl Stream<Item = WatchEvent<K>> + Send + use<K> {
    let config = watcher::Config::default()
        .fields(K::FIELD_SELECTOR)
        .page_size(LIST_PAGE_SIZE);
    watcher(Api::<Lenient<K>>::all(client.clone()), config).default_backoff()
}

/// `stale_names` holds the indexed objects that the relist in progress has not returned yet.
fn apply_to_index<K: CachedResource + IndexedResource>(
    index: &mut AllocationIndex,
    event: &Event<Lenient<K>>,
    stale_names: &mut HashSet<NamespacedName>,
) {
    match event {
        Event::Init => *stale_names = K::list_indexed_names(index),
        Event::InitApply(object) | Event::Apply(object) => {
            let name = NamespacedName::from_object(object);
            stale_names.remove(&name);
            K::update_index(index, name, Some(&object.0));
        }
        Event::InitDone => std::mem::take(stale_names)
            .into_iter()
            .for_each(|name| K::update_index(index, name, None)),
        Event::Delete(object) => K::update_index(index, NamespacedName::from_object(object), None),
    }
}

/// Returns `None` if the API server serves no version of DeviceTaintRule.
async fn list_taint_rules(client: &Client) -> Option<Vec<TaintRule>> {
    for resource in TaintRule::list_api_resources() {
        if let Ok(rules) = Api::<DynamicObject>::all_with(client.clone(), &resource)
            .list(&Default::default())
            .await
        {
            return Some(rules.iter().filter_map(TaintRule::from_object).collect());
        }
    }
    None
}
