//! Tests of quota evaluation on an in-memory cluster with one idle GPU node.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use k8s_openapi::api::{
    core::v1::{Node, Pod, ResourceQuota},
    resource::v1::{DeviceClass, ResourceClaim},
};
use kerf_api::{
    GpuIndex,
    crd::{GpuNode, GpuNodeStatus, GpuStatus},
    resource_slice::Features,
};
use kerf_fixtures::gpus::build_h100;
use serde_json::{Value, from_value, json};

use super::validation::validate_quota_keys;
use crate::{
    actions::{Actions, PendingReason},
    cache::{CachedResource, ClusterCache, NamespacedName},
    clock::{Clock, SystemClock},
    cycle::{Planner, PlannerSettings},
    keys::QUOTA_GATE,
    translate::translate_pod,
};

const NAMESPACE: &str = "team";

struct TestCluster {
    cache: ClusterCache,
    planner: Planner,
}

/// A clock on which the first measured operation takes 1 ms of CPU time, and no other time passes.
#[derive(Default)]
struct FakeClock {
    read_count: AtomicU64,
}

impl Clock for FakeClock {
    fn now(&self) -> Instant {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        *EPOCH
    }

    fn get_thread_cpu_time(&self) -> Duration {
        Duration::from_millis(self.read_count.fetch_add(1, Relaxed).min(1))
    }
}

impl TestCluster {
    fn with_quota(spec: Value) -> Self {
        let planner = Planner::new(
            "d".parse().unwrap(),
            PlannerSettings::default(),
            Arc::new(SystemClock),
        );
        let mut cluster = Self {
            cache: ClusterCache::default(),
            planner,
        };
        let features = Features {
            consumable_capacity: true,
            minor_version: 36,
            ..Features::default()
        };
        let gpus = [(
            GpuIndex(0),
            GpuStatus {
                gpu: build_h100(0),
                reconfiguration_error: None,
            },
        )];
        let status = GpuNodeStatus {
            gpus: gpus.into(),
            features,
            ..Default::default()
        };
        cluster.cache.has_consumable_capacity = true;
        cluster.cache.apply(GpuNode {
            status: Some(status),
            ..GpuNode::new("n", Default::default())
        });
        cluster.apply::<Node>(json!({"metadata": {"name": "n"}}));
        let selector = json!({"cel": {"expression": "device.attributes['d'].type == 'gpu'"}});
        cluster.apply::<DeviceClass>(
            json!({"metadata": {"name": "d"}, "spec": {"selectors": [selector]}}),
        );
        cluster.apply::<ResourceQuota>(json!({"metadata": build_metadata("q"), "spec": spec}));
        cluster
    }

    fn with_memory_quota(max_memory: &str) -> Self {
        Self::with_quota(json!({"hard": {"kerf.dev/memory": max_memory}}))
    }

    fn apply<K: CachedResource>(&mut self, object: Value) {
        self.cache.apply(from_value::<K>(object).unwrap());
    }

    fn add_claim(&mut self, name: &str, memory: &str) {
        let request = json!({"deviceClassName": "d", "capacity": {"requests": {"memory": memory}}});
        let spec = json!({"devices": {"requests": [{"name": "r", "exactly": request}]}});
        self.apply::<ResourceClaim>(json!({"metadata": build_metadata(name), "spec": spec}));
    }

    fn add_pod(&mut self, name: &str, claim_name: &str, mut spec: Value) {
        spec["resourceClaims"] = json!([{"name": "c", "resourceClaimName": claim_name}]);
        self.apply::<Pod>(json!({"metadata": build_metadata(name), "spec": spec}));
    }

    /// Adds a pod with the quota scheduling gate, and a claim of the same `name` for `memory`.
    fn add_gated_pod(&mut self, name: &str, memory: &str, mut spec: Value) {
        spec["schedulingGates"] = json!([{"name": QUOTA_GATE}]);
        self.add_claim(name, memory);
        self.add_pod(name, name, spec);
    }

    fn run_cycle(&mut self) -> Actions {
        self.planner.run_cycle(&mut self.cache, Instant::now())
    }
}

fn build_metadata(name: &str) -> Value {
    json!({"namespace": NAMESPACE, "name": name, "uid": name})
}

fn list_released_pods(actions: &Actions) -> Vec<&str> {
    actions
        .pod_releases
        .iter()
        .map(|release| &*release.pod.name.name)
        .collect()
}

#[test]
fn pods_are_released_in_priority_order_up_to_the_limit() {
    let mut cluster = TestCluster::with_memory_quota("20Gi");
    for (name, priority) in [("a", 0), ("b", 2), ("c", 1)] {
        cluster.add_gated_pod(name, "10Gi", json!({"priority": priority}));
    }
    let actions = cluster.run_cycle();
    assert_eq!(list_released_pods(&actions), ["b", "c"]);
    assert_eq!(actions.quota_updates[0].used, "20480Mi");
    let [event] = &actions.events[..] else {
        panic!("expected 1 event, got {}", actions.events.len())
    };
    assert_eq!(event.object.name.as_deref(), Some("a"));
    assert_eq!(event.pending_reason, Some(PendingReason::OverQuota));
    assert!(
        event
            .message
            .contains("quota q limits kerf.dev/memory to 20480Mi"),
        "{}",
        event.message
    );
}

#[test]
fn released_pod_counts_until_it_is_deleted() {
    let mut cluster = TestCluster::with_memory_quota("10Gi");
    cluster.add_gated_pod("first", "10Gi", json!({}));
    assert_eq!(list_released_pods(&cluster.run_cycle()), ["first"]);
    // The cache still shows the gate of "first", so its release is repeated.
    cluster.add_gated_pod("urgent", "10Gi", json!({"priority": 9}));
    assert_eq!(list_released_pods(&cluster.run_cycle()), ["first"]);
    let name = NamespacedName {
        namespace: NAMESPACE.into(),
        name: "first".into(),
    };
    Pod::update_cache(&mut cluster.cache, name, None);
    assert_eq!(list_released_pods(&cluster.run_cycle()), ["urgent"]);
}

#[test]
fn admitted_pod_is_counted_above_the_limit() {
    let mut cluster = TestCluster::with_memory_quota("1Gi");
    cluster.add_claim("a", "2Gi");
    cluster.add_pod("a", "a", json!({}));
    let actions = cluster.run_cycle();
    assert_eq!(actions.quota_updates[0].used, "2048Mi");
    assert!(actions.events.is_empty());
}

#[test]
fn shared_claim_is_counted_once() {
    let mut cluster = TestCluster::with_memory_quota("10Gi");
    cluster.add_gated_pod("a", "10Gi", json!({}));
    cluster.add_pod("b", "a", json!({"schedulingGates": [{"name": QUOTA_GATE}]}));
    let actions = cluster.run_cycle();
    assert_eq!(list_released_pods(&actions), ["a", "b"]);
    assert_eq!(actions.quota_updates[0].used, "10240Mi");
}

#[test]
fn gated_pod_is_blocked_until_its_claim_exists() {
    let mut cluster = TestCluster::with_memory_quota("10Gi");
    cluster.add_pod("a", "a", json!({"schedulingGates": [{"name": QUOTA_GATE}]}));
    assert!(cluster.run_cycle().pod_releases.is_empty());
    cluster.add_claim("a", "1Gi");
    assert_eq!(list_released_pods(&cluster.run_cycle()), ["a"]);
}

#[test]
fn claim_that_matches_no_gpu_is_blocked() {
    let mut cluster = TestCluster::with_memory_quota("10Ti");
    cluster.add_gated_pod("a", "1Ti", json!({}));
    let actions = cluster.run_cycle();
    assert!(actions.pod_releases.is_empty());
    assert_eq!(
        actions.events[0].pending_reason,
        Some(PendingReason::NoMatch)
    );
}

#[test]
fn quota_applies_only_to_pods_in_its_scope() {
    let mut cluster = TestCluster::with_quota(
        json!({"hard": {"kerf.dev/memory": "0"}, "scopes": ["NotTerminating"]}),
    );
    cluster.add_gated_pod("job", "1Gi", json!({"activeDeadlineSeconds": 60}));
    cluster.add_gated_pod("service", "1Gi", json!({}));
    assert_eq!(list_released_pods(&cluster.run_cycle()), ["job"]);
}

#[test]
fn claims_are_created_only_for_translated_pods_within_the_limit() {
    let mut cluster = TestCluster::with_quota(json!({"hard": {"requests.nvidia.com/gpu": "1"}}));
    for name in ["a", "b"] {
        let container = json!({"name": "main", "resources": {"limits": {"nvidia.com/gpu": "1"}}});
        let mut pod =
            json!({"metadata": build_metadata(name), "spec": {"containers": [container]}});
        translate_pod(&mut pod, "salt").unwrap();
        cluster.apply::<Pod>(pod);
    }
    let actions = cluster.run_cycle();
    assert_eq!(list_released_pods(&actions), ["a"]);
    assert_eq!(
        actions.pod_releases[0].claims[0].metadata.name.as_deref(),
        Some("a-gpu-0-salt")
    );
    assert!(
        actions.quota_updates.is_empty(),
        "Kubernetes writes the usage of `requests.` keys"
    );
}

#[test]
fn evaluation_resumes_after_the_time_budget_is_exhausted() {
    let mut cluster = TestCluster::with_memory_quota("20Gi");
    let settings = PlannerSettings {
        namespace_time_budget: Some(Duration::from_millis(1)),
        ..Default::default()
    };
    cluster.planner = Planner::new(
        "d".parse().unwrap(),
        settings,
        Arc::new(FakeClock::default()),
    );
    cluster.add_gated_pod("a", "1Gi", json!({}));
    cluster.add_gated_pod("b", "2Gi", json!({}));
    let actions = cluster.run_cycle();
    assert_eq!(list_released_pods(&actions), ["a"]);
    assert!(actions.requeue_at.is_some());
    assert!(actions.events.is_empty());
    assert_eq!(list_released_pods(&cluster.run_cycle()), ["a", "b"]);
}

#[test]
fn misspelled_kerf_key_is_rejected() {
    for (key, expected) in [
        ("kerf.dev/memory", true),
        ("limits.kerf.dev/cores", true),
        ("kerf.dev/mem", false),
        ("cpu", true),
    ] {
        let quota = from_value(json!({"metadata": {}, "spec": {"hard": {key: "1"}}})).unwrap();
        assert_eq!(validate_quota_keys(&quota).is_ok(), expected, "{key}");
    }
}
