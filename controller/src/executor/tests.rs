//! Tests of the executor against an in-process mock API server.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::Bytes,
    http::{Method, StatusCode, Uri},
};
use k8s_openapi::api::{core::v1::Pod, resource::v1::ResourceClaim};
use kerf_planner::{
    actions::{Actions, EventReason, GpuNodePatch, PendingReason, PlannedEvent, PodRelease},
    cache::{NamespacedName, PodSummary},
    keys::QUOTA_GATE,
};
use kube::Client;
use serde_json::{Value, from_value, json};
use tokio::{sync::mpsc, time::timeout};

use super::{Executor, RateLimitCache, RateLimitKind};

const GPU_NODE_PATH: &str = "/apis/kerf.dev/v1alpha1/gpunodes/n";
const CLAIMS_PATH: &str = "/apis/resource.k8s.io/v1/namespaces/team/resourceclaims";
const POD_PATH: &str = "/api/v1/namespaces/team/pods/p";
const EVICTION_PATH: &str = "/api/v1/namespaces/team/pods/p/eviction";
const POD_EVENTS_PATH: &str = "/api/v1/namespaces/team/events";
const NODE_EVENTS_PATH: &str = "/api/v1/namespaces/default/events";

struct RecordedRequest {
    method: Method,
    path: String,
    body: Value,
}

struct MockApiServer {
    requests: mpsc::UnboundedReceiver<RecordedRequest>,
    executor: Arc<Executor>,
}

impl MockApiServer {
    /// Requests for a path in `failures` get that status code. All others succeed.
    fn start(failures: &'static [(&str, u16)]) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        let handle_request = move |method: Method, uri: Uri, body: Bytes| async move {
            let path = uri.path().to_owned();
            let failure = failures
                .iter()
                .find(|(failing_path, _)| *failing_path == path);
            let code = failure.map_or(200, |(_, code)| *code);
            let response = match failure {
                Some(_) => {
                    json!({"status": "Failure", "code": code, "message": "injected failure"})
                }
                None => json!({"metadata": {}, "spec": {}, "involvedObject": {}}),
            };
            let _ = sender.send(RecordedRequest {
                method,
                path,
                body: serde_json::from_slice(&body).unwrap(),
            });
            (StatusCode::from_u16(code).unwrap(), response.to_string())
        };
        let router: Router = Router::new().fallback(handle_request);
        Self {
            requests,
            executor: Executor::new(Client::new(router, "default")),
        }
    }

    /// Returns the body of the next request, which must have `method` and `path`.
    async fn expect_request(&mut self, method: Method, path: &str) -> Value {
        let received = timeout(Duration::from_secs(60), self.requests.recv()).await;
        let request = received
            .unwrap_or_else(|_| panic!("timed out waiting for {method} {path}"))
            .unwrap();
        assert_eq!((request.method, &*request.path), (method, path));
        request.body
    }

    /// Drops the executor, so that the channel closes when its background tasks have finished.
    async fn expect_no_more_requests(mut self) {
        drop(self.executor);
        let received = timeout(Duration::from_secs(60), self.requests.recv()).await;
        assert_eq!(
            received
                .expect("a background task is still running")
                .map(|request| request.path),
            None
        );
    }
}

fn build_pod() -> Arc<PodSummary> {
    let metadata = json!({"namespace": "team", "name": "p", "uid": "pod-uid"});
    let spec = json!({"nodeName": "n", "schedulingGates": [{"name": QUOTA_GATE}]});
    let pod: Pod = from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
    Arc::new(PodSummary::from_pod(
        NamespacedName::from_object(&pod),
        &pod,
    ))
}

fn build_patch_actions() -> Actions {
    let patch = GpuNodePatch {
        generation: 7,
        plans: BTreeMap::new(),
        repair_spec: BTreeMap::new(),
        steps: Vec::new(),
        events: vec![PlannedEvent::for_node(
            "n",
            EventReason::GpuReturned,
            "returned".into(),
        )],
    };
    Actions {
        gpu_node_patches: [("n".into(), patch)].into(),
        ..Actions::default()
    }
}

fn build_release_actions() -> Actions {
    let release = PodRelease {
        pod: build_pod(),
        claims: vec![ResourceClaim::default()],
    };
    Actions {
        pod_releases: vec![release],
        ..Actions::default()
    }
}

#[tokio::test]
async fn gpu_node_patch_tests_generation_and_then_sends_its_events() {
    let mut server = MockApiServer::start(&[]);
    server.executor.execute(build_patch_actions()).await;
    let expected = json!([
        {"op": "test", "path": "/metadata/generation", "value": 7},
        {"op": "add", "path": "/spec/plans", "value": {}},
        {"op": "add", "path": "/spec/care", "value": {}},
    ]);
    assert_eq!(
        server.expect_request(Method::PATCH, GPU_NODE_PATH).await,
        expected
    );
    let event = server.expect_request(Method::POST, NODE_EVENTS_PATH).await;
    assert_eq!(
        [&event["reason"], &event["type"]],
        ["GpuReturned", "Normal"]
    );
    server.expect_no_more_requests().await;
}

#[tokio::test]
async fn failed_gpu_node_patch_sends_no_events() {
    let mut server = MockApiServer::start(&[(GPU_NODE_PATH, 422)]);
    server.executor.execute(build_patch_actions()).await;
    server.expect_request(Method::PATCH, GPU_NODE_PATH).await;
    server.expect_no_more_requests().await;
}

#[tokio::test]
async fn release_removes_gate_when_claim_is_created_or_already_exists() {
    for failures in [&[][..], &[(CLAIMS_PATH, 409)]] {
        let mut server = MockApiServer::start(failures);
        server.executor.execute(build_release_actions()).await;
        server.expect_request(Method::POST, CLAIMS_PATH).await;
        let patch = server.expect_request(Method::PATCH, POD_PATH).await;
        assert_eq!(patch["metadata"]["uid"], "pod-uid");
        assert_eq!(
            patch["spec"]["schedulingGates"],
            json!([{"$patch": "delete", "name": QUOTA_GATE}])
        );
        server.expect_no_more_requests().await;
    }
}

#[tokio::test]
async fn release_keeps_gate_and_reports_failed_claim_creation() {
    let mut server = MockApiServer::start(&[(CLAIMS_PATH, 403)]);
    server.executor.execute(build_release_actions()).await;
    server.expect_request(Method::POST, CLAIMS_PATH).await;
    let event = server.expect_request(Method::POST, POD_EVENTS_PATH).await;
    assert_eq!(
        event["message"],
        "cannot create its claim: injected failure"
    );
    server.expect_no_more_requests().await;
}

#[tokio::test]
async fn blocked_eviction_is_reported_on_node_and_pod() {
    let mut server = MockApiServer::start(&[(EVICTION_PATH, 429)]);
    server
        .executor
        .execute(Actions {
            evictions: vec![build_pod()],
            ..Actions::default()
        })
        .await;
    let eviction = server.expect_request(Method::POST, EVICTION_PATH).await;
    assert!(
        eviction
            .to_string()
            .contains(r#""preconditions":{"uid":"pod-uid"}"#),
        "{eviction}"
    );
    for path in [NODE_EVENTS_PATH, POD_EVENTS_PATH] {
        assert_eq!(
            server.expect_request(Method::POST, path).await["reason"],
            "GpuEvictionBlocked"
        );
    }
    server.expect_no_more_requests().await;
}

#[tokio::test]
async fn eviction_of_deleted_pod_sends_no_events() {
    let mut server = MockApiServer::start(&[(EVICTION_PATH, 404)]);
    server
        .executor
        .execute(Actions {
            evictions: vec![build_pod()],
            ..Actions::default()
        })
        .await;
    server.expect_request(Method::POST, EVICTION_PATH).await;
    server.expect_no_more_requests().await;
}

#[tokio::test]
async fn pending_event_is_sent_only_when_the_reason_changes() {
    use PendingReason::{InUse, OverQuota};
    let mut server = MockApiServer::start(&[]);
    let events = [
        (InUse, "in use"),
        (InUse, "in use"),
        (OverQuota, "1 used"),
        (OverQuota, "2 used"),
        (InUse, "in use"),
    ]
    .map(|(reason, message)| PlannedEvent::for_pending_pod(&build_pod(), reason, message.into()));
    server
        .executor
        .execute(Actions {
            events: events.into(),
            ..Actions::default()
        })
        .await;
    for expected in ["InUse", "OverQuota", "InUse"] {
        assert_eq!(
            server.expect_request(Method::POST, POD_EVENTS_PATH).await["action"],
            expected
        );
    }
    server.expect_no_more_requests().await;
}

#[test]
fn rate_limit_expires_after_its_interval() {
    let mut rate_limits = RateLimitCache::default();
    let start = Instant::now();
    for (uid, elapsed_secs, expected) in [
        ("a", 0, true),
        ("a", 4, false),
        ("b", 4, true),
        ("a", 5, true),
    ] {
        let now = start + Duration::from_secs(elapsed_secs);
        let is_allowed = rate_limits.try_acquire(
            uid,
            RateLimitKind::Eviction,
            "",
            Duration::from_secs(5),
            now,
        );
        assert_eq!(is_allowed, expected, "{uid} after {elapsed_secs} s");
    }
}
