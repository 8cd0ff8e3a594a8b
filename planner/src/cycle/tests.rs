//! Tests of the planner on an in-memory cluster, whose driver applies each plan immediately.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::{
    core::v1::{Node, Pod},
    resource::v1::{DeviceClass, ResourceClaim},
};
use kerf_api::{
    Gpu, GpuDevice, GpuIndex,
    crd::{GpuNode, GpuNodeStatus, GpuPolicy, GpuStatus},
    resource_slice::Features,
};
use kerf_fixtures::gpus::{build_h100, build_h100_mig, build_rtx_pro_mig};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    actions::GpuNodePatch,
    cache::{CachedResource, ClusterCache, NamespacedName},
    clock::SystemClock,
    cycle::{Planner, PlannerSettings},
    nodes::{ModelMetric, NodeInfo},
};

const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

struct TestCluster {
    cache: ClusterCache,
    planner: Planner,
    now: Instant,
    event_messages: Vec<String>,
}

fn parse_object<T: DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).unwrap()
}

fn build_request(kind: &str, profile: &str) -> Value {
    json!({"deviceClassName": kind, "selectors": [{"cel": {"expression": format!("device.attributes['d'].profile == '{profile}'")}}]})
}

fn build_planner(namespace_time_budget: Option<Duration>) -> Planner {
    Planner::new(
        "d".parse().unwrap(),
        PlannerSettings {
            idle_timeout: IDLE_TIMEOUT,
            stranded_timeout: IDLE_TIMEOUT,
            namespace_time_budget,
            ..PlannerSettings::default()
        },
        Arc::new(SystemClock),
    )
}

impl TestCluster {
    fn with_gpus(gpus: u32) -> Self {
        let mut cache = ClusterCache::default();
        cache.extend(["gpu", "mig", "share"].map(|kind| {
            let selector =
                json!({"cel": {"expression": format!("device.attributes['d'].type == '{kind}'")}});
            parse_object::<DeviceClass>(
                json!({"metadata": {"name": kind}, "spec": {"selectors": [selector]}}),
            )
        }));
        let mut cluster = Self {
            cache,
            planner: build_planner(None),
            now: Instant::now(),
            event_messages: Vec::new(),
        };
        cluster.add_node("n", gpus);
        cluster
    }

    fn add_node(&mut self, name: &str, gpus: u32) {
        let gpus = (0..gpus).map(|number| {
            (
                GpuIndex(number),
                GpuStatus {
                    gpu: build_h100(number),
                    reconfiguration_error: None,
                },
            )
        });
        let features = Features {
            minor_version: 35,
            ..Features::default()
        };
        let status = GpuNodeStatus {
            gpus: gpus.collect(),
            features,
            ..Default::default()
        };
        self.cache.apply(GpuNode {
            status: Some(status),
            ..GpuNode::new(name, Default::default())
        });
        let metadata = json!({"name": name, "labels": {"zone": "a"}});
        let allocatable = json!({"pods": "99", "cpu": "4"});
        self.cache.apply(parse_object::<Node>(
            json!({"metadata": metadata, "status": {"allocatable": allocatable}}),
        ));
    }

    /// `name` may have the form `namespace/name`.
    fn add_pending_pod(&mut self, name: &str, request: Value, mut spec: Value) {
        let (namespace, name) = name.split_once('/').unwrap_or(("", name));
        spec["resourceClaims"] = json!([{"name": "c", "resourceClaimName": name}]);
        let metadata = json!({"namespace": namespace, "name": name, "uid": name});
        let status = json!({"conditions": [{"type": "PodScheduled", "status": "False"}]});
        self.cache.apply(parse_object::<Pod>(
            json!({"metadata": metadata, "spec": spec, "status": status}),
        ));
        let devices = json!({"requests": [{"name": "r", "exactly": request}]});
        self.cache.apply(parse_object::<ResourceClaim>(
            json!({"metadata": metadata, "spec": {"devices": devices}}),
        ));
    }

    fn allocate(&mut self, device: &str) {
        self.allocate_on("n", device);
    }

    fn allocate_on(&mut self, node: &str, device: &str) {
        let results = json!([{"request": "r", "driver": "d", "pool": node, "device": device}]);
        let metadata = json!({"name": format!("{node}-{device}")});
        let allocation = json!({"devices": {"results": results}});
        self.cache.apply(parse_object::<ResourceClaim>(
            json!({"metadata": metadata, "spec": {}, "status": {"allocation": allocation}}),
        ));
    }

    fn remove<K: CachedResource>(&mut self, name: &str) {
        K::update_cache(
            &mut self.cache,
            NamespacedName::default().with_name(name),
            None,
        );
    }

    fn run_cycle(&mut self) {
        self.now += Duration::from_millis(100);
        let actions = self.planner.run_cycle(&mut self.cache, self.now);
        self.event_messages
            .extend(actions.events.into_iter().map(|event| event.message));
        for (
            name,
            GpuNodePatch {
                generation, plans, ..
            },
        ) in actions.gpu_node_patches
        {
            let mut node = GpuNode::clone(&self.cache.gpu_nodes[&name]);
            let status = node.status.as_mut().unwrap();
            for (index, plan) in &plans {
                status
                    .gpus
                    .get_mut(index)
                    .unwrap()
                    .gpu
                    .mig
                    .as_mut()
                    .unwrap()
                    .enabled = plan.mig;
            }
            node.metadata.generation = Some(generation + 1);
            status.observed_generation = generation + 1;
            node.spec.plans = plans;
            self.cache.apply(node);
        }
    }

    /// Returns the devices that each GPU of the first node publishes afterwards.
    fn run_for_ms(&mut self, milliseconds: u64) -> Vec<String> {
        (0..milliseconds / 100).for_each(|_| self.run_cycle());
        let gpu_states = NodeInfo::list_from_cache(&self.cache, &self.planner.driver)
            .remove(0)
            .gpu_states;
        gpu_states
            .iter()
            .map(|gpu_state| {
                Vec::from_iter(gpu_state.plan.devices.iter().map(GpuDevice::to_string)).join(" ")
            })
            .collect()
    }
}

#[test]
fn gpu_is_unpublished_for_grace_period_before_partitioning() {
    let mut cluster = TestCluster::with_gpus(2);
    cluster.add_pending_pod("a", build_request("mig", "1g.10gb"), json!({}));
    assert_eq!(cluster.run_for_ms(900), ["", "whole"]);
    assert_eq!(cluster.run_for_ms(500), ["mig-19-6", "whole"]);
}

#[test]
fn allocation_during_grace_period_takes_precedence() {
    let mut cluster = TestCluster::with_gpus(2);
    cluster.add_pending_pod("a", build_request("mig", "1g.10gb"), json!({}));
    assert_eq!(cluster.run_for_ms(500), ["", "whole"]);
    cluster.allocate("gpu-0");
    assert_eq!(cluster.run_for_ms(2000), ["whole", "mig-19-6"]);
}

#[test]
fn pending_pods_fill_one_gpu_in_priority_order() {
    let mut cluster = TestCluster::with_gpus(1);
    for (name, profile, priority) in [
        ("a", "7g.80gb", 0),
        ("b", "1g.10gb", 9),
        ("c", "2g.20gb", 9),
        ("d", "4g.40gb", 9),
    ] {
        cluster.add_pending_pod(
            name,
            build_request("mig", profile),
            json!({"priority": priority}),
        );
    }
    assert_eq!(cluster.run_for_ms(1400), ["mig-5-0 mig-14-4 mig-19-6"]);
    assert!(
        cluster
            .event_messages
            .iter()
            .any(|message| message.contains("in use"))
    );
}

#[test]
fn memory_request_gets_smallest_profile_on_partitioned_gpu() {
    let mut cluster = TestCluster::with_gpus(2);
    cluster.allocate("gpu-1-mig-3g40gb-9-4");
    cluster.add_pending_pod(
        "a",
        json!({"deviceClassName": "mig", "capacity": {"requests": {"memory": "15Gi"}}}),
        json!({}),
    );
    let offers = cluster.run_for_ms(2000);
    assert!(
        offers[0] == "whole" && offers[1].starts_with("mig-9-4 mig-15-"),
        "{offers:?}"
    );
}

#[test]
fn shares_are_packed_up_to_memory_and_core_capacity() {
    let mut cluster = TestCluster::with_gpus(2);
    for name in ["a", "b", "c"] {
        cluster.add_pending_pod(name, build_request("share", "1000Mi-40c"), json!({}));
    }
    assert_eq!(
        cluster.run_for_ms(2000),
        ["share-1000-40-0 share-1000-40-1", "share-1000-40-0"]
    );
}

#[test]
fn unsatisfiable_pod_gets_event_and_changes_no_plan() {
    let containers = json!([{"name": "c", "resources": {"requests": {"cpu": "4500m"}}}]);
    for (request, spec, expected_message) in [
        (build_request("mig", "9g.1gb"), json!({}), "matches no GPU"),
        (
            json!({"deviceClassName": "mig", "count": 8}),
            json!({}),
            "enough GPUs",
        ),
        (
            json!({"deviceClassName": "mig", "selectors": [{"cel": {"expression": "device.attributes['d'].x"}}]}),
            json!({}),
            "No such key",
        ),
        (
            build_request("mig", "1g.10gb"),
            json!({"nodeSelector": {"zone": "b"}}),
            "no node",
        ),
        (
            build_request("mig", "1g.10gb"),
            json!({"containers": containers}),
            "no node",
        ),
    ] {
        let mut cluster = TestCluster::with_gpus(1);
        cluster.add_pending_pod("a", request, spec);
        assert_eq!(cluster.run_for_ms(200), ["whole"]);
        assert!(
            cluster.event_messages[0].contains(expected_message),
            "{:?}",
            cluster.event_messages
        );
    }
}

#[test]
fn fragmentation_is_reported_without_moving_partitions() {
    let mut cluster = TestCluster::with_gpus(1);
    [0, 1, 5]
        .into_iter()
        .for_each(|start| cluster.allocate(&format!("gpu-0-mig-1g10gb-19-{start}")));
    cluster.add_pending_pod("a", build_request("mig", "3g.40gb"), json!({}));
    assert_eq!(cluster.run_for_ms(2000), ["mig-19-0 mig-19-1 mig-19-5"]);
    assert!(cluster.event_messages[0].contains("fragmented"));
}

#[test]
fn idle_gpu_keeps_mig_mode_until_timeout_or_whole_gpu_request() {
    for is_requested_whole in [false, true] {
        let mut cluster = TestCluster::with_gpus(1);
        cluster.allocate("gpu-0-mig-1g10gb-19-6");
        cluster.run_for_ms(2000);
        cluster.remove::<ResourceClaim>("n-gpu-0-mig-1g10gb-19-6");
        assert_eq!(cluster.run_for_ms(100_000), [""]);
        is_requested_whole
            .then(|| cluster.add_pending_pod("a", json!({"deviceClassName": "gpu"}), json!({})));
        assert_eq!(
            cluster.run_for_ms(if is_requested_whole { 200 } else { 21_000 }),
            ["whole"]
        );
    }
}

#[test]
fn unused_nomination_times_out() {
    let mut cluster = TestCluster::with_gpus(1);
    cluster.add_pending_pod("a", build_request("share", "1000Mi-0c"), json!({}));
    assert_eq!(cluster.run_for_ms(20_000), ["share-1000-0-0"]);
    assert_eq!(cluster.run_for_ms(22_000), ["whole"]);
}

#[test]
fn policy_applies_only_to_idle_gpu() {
    let mut cluster = TestCluster::with_gpus(2);
    cluster.allocate("gpu-1");
    cluster.cache.apply(parse_object::<GpuPolicy>(json!({"metadata": {}, "spec": {"selector": {"models": ["h100"]}, "migLayout": ["3g.40gb", "4g.40gb"]}})));
    assert_eq!(cluster.run_for_ms(2000), ["mig-5-0 mig-9-4", ""]);
    assert!(!cluster.cache.gpu_nodes["n"].spec.plans[&GpuIndex(1)].mig);
    cluster.remove::<ResourceClaim>("n-gpu-1");
    assert_eq!(cluster.run_for_ms(2000), ["mig-5-0 mig-9-4"; 2]);
}

#[test]
fn oversized_request_is_not_reported_as_in_use() {
    let mut cluster = TestCluster::with_gpus(2);
    cluster.allocate("gpu-0");
    cluster.add_pending_pod(
        "a",
        json!({"deviceClassName": "gpu", "count": 2}),
        json!({}),
    );
    cluster.add_pending_pod(
        "b",
        json!({"deviceClassName": "gpu", "count": 3}),
        json!({}),
    );
    cluster.run_for_ms(100);
    assert!(
        cluster.event_messages[0].contains("in use")
            && cluster.event_messages[1].contains("even when idle"),
        "{:?}",
        cluster.event_messages
    );
}

#[test]
fn change_rebuilds_only_its_node() {
    let mut cluster = TestCluster::with_gpus(1);
    for node in (0..50).map(|number| format!("other-{number}")) {
        cluster.add_node(&node, 1);
        cluster.allocate_on(&node, "gpu-0");
    }
    cluster.add_pending_pod(
        "a",
        json!({"deviceClassName": "gpu", "count": 2}),
        json!({}),
    );
    cluster.run_for_ms(2000);
    let before = cluster.planner.node_index.version();
    cluster.allocate("gpu-0");
    cluster.run_for_ms(2000);
    assert_eq!(
        (
            cluster.planner.node_index.version() - before,
            cluster.event_messages.len()
        ),
        (1, 1)
    );
}

#[test]
fn expensive_selectors_time_out_without_blocking_other_namespaces() {
    let mut cluster = TestCluster {
        planner: build_planner(Some(Duration::from_millis(5))),
        ..TestCluster::with_gpus(8)
    };
    let ten = "[0,1,2,3,4,5,6,7,8,9]";
    for number in 0..100 {
        let start = format!("device.attributes['d'].uuid != '{number}'");
        let costly = "abc"
            .chars()
            .fold(start, |inner, name| format!("{ten}.all({name}, {inner})"));
        let selectors = vec![json!({"cel": {"expression": costly}}); 32];
        cluster.add_pending_pod(
            &format!("greedy/{number}"),
            json!({"deviceClassName": "mig", "selectors": selectors}),
            json!({"priority": 1}),
        );
    }
    cluster.add_pending_pod("greedy/a", build_request("share", "1000Mi-0c"), json!({}));
    cluster.add_pending_pod("modest/a", build_request("share", "1000Mi-0c"), json!({}));
    cluster.run_for_ms(500);
    assert!(
        cluster.event_messages[0].contains("too long"),
        "{:?}",
        cluster.event_messages
    );
    assert!(
        cluster
            .event_messages
            .iter()
            .any(|message| message.contains("setting up"))
            && cluster.event_messages.len() < 10,
        "{:?}",
        cluster.event_messages
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, ..Default::default() })]

    #[test]
    fn incremental_planning_matches_full_resync(
        steps in vec((0..9u8, 0..3usize, 0..6usize), 1..40)
    ) {
        let mut cluster = TestCluster::with_gpus(2);
        let nodes = ["n", "o", "p"];
        let devices = ["gpu-0", "gpu-1", "gpu-0-share-1000-60-0", "gpu-1-mig-3g40gb-9-4", "gpu-1-mig-1g10gb-19-0", "gpu-5"];
        let requests = [
            json!({"deviceClassName": "gpu"}),
            json!({"deviceClassName": "gpu", "count": 2}),
            build_request("share", "1000Mi-60c"),
            build_request("mig", "4g.40gb"),
        ];
        for (change, node, variant) in steps {
            let pod = format!("pod-{variant}");
            let device = devices[variant];
            let containers = json!([{"name": "c", "resources": {"requests": {"cpu": format!("{}", variant % 2 * 3)}}}]);
            match change {
                0..=2 => cluster.add_pending_pod(&pod, requests[(node + variant) % 4].clone(), json!({"priority": change, "containers": containers})),
                3 => cluster.remove::<Pod>(&pod),
                4 | 5 => cluster.allocate_on(nodes[node], device),
                6 => cluster.remove::<ResourceClaim>(&format!("{}-{device}", nodes[node])),
                7 => cluster.add_node(nodes[node], 2),
                _ => cluster.remove::<Node>(nodes[node]),
            }
            let mut fresh = build_planner(None);
            let had_no_nomination = cluster.planner.nominated_nodes.is_empty();
            fresh.run_cycle(&mut cluster.cache.clone(), cluster.now);
            cluster.run_cycle();
            // A nomination stays on its node, whereas a new planner may choose another.
            if had_no_nomination {
                prop_assert_eq!(&cluster.planner.pending_statuses, &fresh.pending_statuses);
            }
            let allocated_bytes = |Planner { totals, .. }: &Planner| totals.list_models().map(|model| totals.get_model_total(model, ModelMetric::MemoryAllocated)).sum::<u64>();
            prop_assert_eq!(allocated_bytes(&cluster.planner), allocated_bytes(&fresh));
        }
    }
}

#[test]
fn share_is_nominated_on_node_with_nearest_cpu_ratio() {
    for (cpu, node) in [("2", "node n"), ("250m", "node many")] {
        let mut cluster = TestCluster::with_gpus(1);
        cluster.add_node("many", 8);
        let containers = json!([{"name": "c", "resources": {"requests": {"cpu": cpu}}}]);
        cluster.add_pending_pod(
            "a",
            build_request("share", "40000Mi-50c"),
            json!({"containers": containers}),
        );
        cluster.run_cycle();
        assert!(
            cluster.event_messages[0].contains(node),
            "{:?}",
            cluster.event_messages
        );
    }
}

#[test]
fn nomination_stays_on_its_node() {
    let mut cluster = TestCluster::with_gpus(1);
    cluster.add_pending_pod("a", build_request("share", "1000Mi-10c"), json!({}));
    cluster.run_for_ms(500);
    cluster.add_node("tighter", 1);
    cluster.allocate_on("tighter", "gpu-0-share-70000-10-0");
    assert_eq!(
        (cluster.run_for_ms(2000), cluster.event_messages.len()),
        (vec!["share-1000-10-0".into()], 1)
    );
}

#[test]
fn nominated_share_has_longer_grace_period() {
    let mut cluster = TestCluster::with_gpus(1);
    cluster.add_pending_pod("a", build_request("share", "1000Mi-60c"), json!({}));
    assert_eq!(cluster.run_for_ms(2000), ["share-1000-60-0"]);
    cluster.remove::<Pod>("a");
    cluster.add_pending_pod("b", build_request("share", "1000Mi-50c"), json!({}));
    assert_eq!(cluster.run_for_ms(9000), [""]);
    assert_eq!(cluster.run_for_ms(2000), ["share-1000-50-0"]);
}

#[test]
fn nomination_is_discarded_at_the_end_of_the_cycle() {
    let mut cluster = TestCluster::with_gpus(1);
    cluster.add_pending_pod("a", build_request("share", "1000Mi-60c"), json!({}));
    assert_eq!(cluster.run_for_ms(2000), ["share-1000-60-0"]);
    let node_info = cluster.planner.node_index.get("n").unwrap();
    assert!(node_info.gpu_states[0].allocations.is_empty());
    assert_eq!(node_info.free_resources, node_info.node.allocatable);
}

impl TestCluster {
    fn edit_status(&mut self, edit: impl FnOnce(&mut GpuNodeStatus)) {
        let mut node = GpuNode::clone(&self.cache.gpu_nodes["n"]);
        edit(node.status.as_mut().unwrap());
        self.cache.apply(node);
    }

    fn with_one_gpu(gpu: Gpu) -> Self {
        let mut cluster = Self::with_gpus(1);
        cluster.edit_status(|status| status.gpus.get_mut(&GpuIndex(0)).unwrap().gpu = gpu);
        cluster
    }
}

#[test]
fn all_media_partition_is_planned_only_beside_no_media_partitions() {
    let mig = build_rtx_pro_mig();
    let mut cluster = TestCluster::with_one_gpu(Gpu {
        mig: Some(mig),
        ..build_h100(0)
    });
    cluster.add_pending_pod(
        "a",
        build_request("mig", "1g.24gb+me.all"),
        json!({"priority": 9}),
    );
    for (name, profile) in [
        ("b", "1g.24gb"),
        ("c", "1g.24gb+gfx"),
        ("d", "2g.48gb+me.all"),
        ("e", "1g.24gb-me"),
    ] {
        cluster.add_pending_pod(name, build_request("mig", profile), json!({}));
    }
    assert_eq!(cluster.run_for_ms(1400), ["mig-65-0 mig-67-3"]);
    assert!(
        cluster
            .event_messages
            .iter()
            .any(|message| message.contains("are in use; wait, or ask for less"))
    );
    assert!(
        cluster
            .event_messages
            .iter()
            .all(|message| !message.contains("fragmented"))
    );
}

#[test]
fn no_share_is_planned_on_unified_memory() {
    for (has_unified_memory, expected) in [(false, "share-3000-0-0"), (true, "whole")] {
        let mut cluster = TestCluster::with_one_gpu(Gpu {
            has_unified_memory,
            ..build_h100(0)
        });
        cluster.add_pending_pod("a", build_request("share", "3000Mi-0c"), json!({}));
        assert_eq!(cluster.run_for_ms(2000), [expected]);
    }
}

#[test]
fn mode_of_a_vgpu_is_never_planned_to_change() {
    for is_read_only in [false, true] {
        let mig = kerf_api::Mig {
            enabled: true,
            is_read_only,
            ..build_h100_mig()
        };
        let mut cluster = TestCluster::with_one_gpu(Gpu {
            mig: Some(mig),
            ..build_h100(0)
        });
        cluster.add_pending_pod("a", json!({"deviceClassName": "gpu"}), json!({}));
        assert_eq!(
            cluster.run_for_ms(2000),
            [if is_read_only { "" } else { "whole" }]
        );
    }
}

#[test]
fn claim_is_not_stranded_by_an_unready_fabric() {
    for (fault_code, stranded_count) in [("unreadable", 1), ("fabric", 0)] {
        let mut cluster = TestCluster::with_gpus(1);
        let fault =
            json!({"symptom": fault_code, "remedy": "Withhold", "since": "2027-01-01T00:00:00Z"});
        let health = parse_object(json!({"state": "Withheld", "faults": [fault]}));
        cluster.edit_status(|status| status.health = [(GpuIndex(0), health)].into());
        cluster.allocate("gpu-0");
        assert_eq!(
            NodeInfo::list_from_cache(&cluster.cache, &cluster.planner.driver)[0]
                .stranded
                .len(),
            stranded_count
        );
    }
}
