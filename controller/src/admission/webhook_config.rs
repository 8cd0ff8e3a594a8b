//! Builds the webhook configurations. Match conditions are as narrow as possible, so that few
//! requests depend on the controller.
//!
//! The conditions depend on cluster state, so the controller writes them, not the chart. No pod is
//! mutated before its first run.

use k8s_openapi::ByteString;
use kerf_api::{
    DriverName,
    extended_resources::{FAMILIES, MIG_PREFIX},
};
use kerf_planner::keys::{CONTROLLER_NAME, TRANSLATED_KEY};
use serde_json::{Value, json};

use super::{
    gpu_direct::list_ineffective_variables,
    visible_devices::{NO_GPU_VALUES, VISIBLE_DEVICES_VARIABLE},
    webhook_path::{NamespaceScope, WebhookPath},
    webhook_scope::WebhookScope,
};

/// A namespace label with the value `on` or `off`.
const TRANSLATE_LABEL: &str = "kerf.dev/translate";

pub struct WebhookConfigBuilder<'a> {
    pub driver: &'a DriverName,
    pub namespace: &'a str,
    pub certificate: ByteString,
    pub webhook_scope: &'a WebhookScope,
}

/// The namespaces and pods that a webhook of one `NamespaceScope` matches.
struct ScopeMatch {
    scope: NamespaceScope,
    namespaces: Value,
    /// A CEL expression.
    pod_condition: String,
}

fn build_any_container_cel(pod: &str, predicate: &str) -> String {
    format!(
        "({pod}.spec.containers + {pod}.spec.?initContainers.orValue([])).exists(c, {predicate})"
    )
}

fn build_any_limit_cel(predicate: &str) -> String {
    format!("(c.?resources.?limits.hasValue() && c.resources.limits.exists(name, {predicate}))")
}

fn build_requests_gpus_cel(pod: &str) -> String {
    let names = json!(Vec::from_iter(
        FAMILIES.iter().copied().flatten().map(|(name, _)| name)
    ));
    build_any_container_cel(
        pod,
        &build_any_limit_cel(&format!(
            "(name in {names} || name.startsWith('{MIG_PREFIX}')) && string(c.resources.limits[name]) != '0'"
        )),
    )
}

fn build_rule(group: &str, operations: &[&str], resources: &[&str]) -> Value {
    json!({"apiGroups": [group], "apiVersions": ["v1"], "operations": operations, "resources": resources, "scope": "*"})
}

impl WebhookConfigBuilder<'_> {
    /// Sets every field that the API server would default, so that the stored object compares
    /// equal.
    fn build_webhook(
        &self,
        path: WebhookPath,
        fails_closed: bool,
        rules: Vec<Value>,
        namespaces: &[Value],
        conditions: &[&str],
    ) -> Value {
        let conditions = conditions.iter().enumerate().map(
            |(index, expression)| json!({"name": format!("c{index}"), "expression": expression}),
        );
        json!({
            "name": format!("{}.kerf.dev", path.as_str().replace('/', "-")),
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": if fails_closed { "Fail" } else { "Ignore" },
            "timeoutSeconds": if fails_closed { 10 } else { 2 },
            "matchPolicy": "Equivalent",
            "reinvocationPolicy": "IfNeeded",
            "clientConfig": {
                "service": {"name": CONTROLLER_NAME, "namespace": self.namespace, "path": format!("/{path}"), "port": 443},
                "caBundle": self.certificate,
            },
            "rules": rules,
            "namespaceSelector": if namespaces.is_empty() { json!({}) } else { json!({"matchExpressions": namespaces}) },
            "objectSelector": {},
            "matchConditions": Vec::from_iter(conditions),
        })
    }

    /// `pod` is the CEL expression for the pod or pod template.
    fn list_scope_matches(&self, pod: &str) -> [ScopeMatch; 2] {
        let foreign_resources = json!(self.webhook_scope.foreign_resources);
        let is_unserved = format!(
            "!{}",
            build_any_container_cel(
                pod,
                &build_any_limit_cel(&format!(
                    "name in {foreign_resources} && string(c.resources.limits[name]) != '0'"
                ))
            )
        );
        [
            ScopeMatch {
                scope: NamespaceScope::Forced,
                namespaces: json!({"key": TRANSLATE_LABEL, "operator": "In", "values": ["on"]}),
                pod_condition: "true".into(),
            },
            ScopeMatch {
                scope: NamespaceScope::Unserved,
                namespaces: json!({"key": TRANSLATE_LABEL, "operator": "NotIn", "values": ["on", "off"]}),
                pod_condition: is_unserved,
            },
        ]
    }

    /// Returns the webhooks in invocation order.
    pub fn build_mutating_webhooks(&self) -> Value {
        let requests_gpus = build_requests_gpus_cel("object");
        let pods = |operations| vec![build_rule("", operations, &["pods"])];
        let is_not_static =
            "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()";
        let annotation = |pod: &str| {
            format!(
                "[{pod}.metadata.?labels[?'{TRANSLATED_KEY}'], {pod}.metadata.?annotations[?'{TRANSLATED_KEY}']]"
            )
        };
        let affects_annotation = format!(
            "request.operation == 'CREATE' || {} != {} || {requests_gpus}",
            annotation("object"),
            annotation("oldObject")
        );
        let mut translated_pods_webhook = self.build_webhook(
            WebhookPath::TranslatedPods,
            true,
            pods(&["CREATE", "UPDATE"]),
            &[],
            &[&affects_annotation],
        );
        translated_pods_webhook["objectSelector"] =
            json!({"matchExpressions": [{"key": TRANSLATED_KEY, "operator": "Exists"}]});
        translated_pods_webhook["reinvocationPolicy"] = "Never".into();
        let mut webhooks = vec![translated_pods_webhook];

        let sets_variable = build_any_container_cel(
            "object",
            &format!(
                "c.?env.orValue([]).exists(v, v.name == '{VISIBLE_DEVICES_VARIABLE}' && (has(v.valueFrom) || !(v.?value.orValue('') in {})))",
                json!(NO_GPU_VALUES)
            ),
        );
        let may_bypass_claims = if self.webhook_scope.has_visible_devices_bypass {
            "request.operation == 'CREATE'"
        } else {
            &sets_variable
        };
        let is_tenant_namespace = json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["kube-system", self.namespace]});
        for ScopeMatch {
            scope,
            namespaces,
            pod_condition,
        } in self.list_scope_matches("object")
        {
            webhooks.push(self.build_webhook(
                WebhookPath::Translate(scope),
                true,
                pods(&["CREATE"]),
                std::slice::from_ref(&namespaces),
                &[&requests_gpus, &pod_condition, is_not_static],
            ));
            if scope == NamespaceScope::Forced || self.webhook_scope.foreign_resources.is_empty() {
                let namespaces = [namespaces, is_tenant_namespace.clone()];
                webhooks.push(self.build_webhook(
                    WebhookPath::VisibleDevices(scope),
                    false,
                    pods(&["CREATE"]),
                    &namespaces,
                    &[may_bypass_claims, is_not_static],
                ));
            }
        }
        let was_voided = build_any_container_cel(
            "oldObject",
            &format!(
                "c.?env.orValue([]).exists(v, v.name == '{VISIBLE_DEVICES_VARIABLE}' && v.?value.orValue('') == 'void')"
            ),
        );
        webhooks.push(self.build_webhook(
            WebhookPath::VisibleDevicesUpdate,
            false,
            pods(&["UPDATE"]),
            &[],
            &[&sets_variable, &was_voided],
        ));
        for (path, namespaces, condition) in [
            (
                WebhookPath::GateClaims,
                &self.webhook_scope.claim_quota_namespaces,
                "has(object.spec.resourceClaims)",
            ),
            (
                WebhookPath::GateUntranslated,
                &self.webhook_scope.mixed_quota_namespaces,
                &requests_gpus,
            ),
        ] {
            let listed = json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": namespaces});
            let build_gate_webhook = || {
                self.build_webhook(
                    path,
                    true,
                    pods(&["CREATE"]),
                    &[listed],
                    &[condition, "!has(object.spec.nodeName)"],
                )
            };
            webhooks.extend((!namespaces.is_empty()).then(build_gate_webhook));
        }
        webhooks.into()
    }

    /// These webhooks only reject early what would fail later, so their failure policy is `Ignore`.
    pub fn build_validating_webhooks(&self) -> Value {
        let is_not_controller = format!(
            "request.userInfo.username != 'system:serviceaccount:{}:{CONTROLLER_NAME}'",
            self.namespace
        );
        let claims = vec![
            build_rule(
                "resource.k8s.io",
                &["CREATE"],
                &["resourceclaims", "resourceclaimtemplates"],
            ),
            build_rule("resource.k8s.io", &["CREATE", "UPDATE"], &["deviceclasses"]),
        ];
        // A claim generated from a template was validated with that template.
        let is_not_generated =
            "!object.metadata.?annotations[?'resource.kubernetes.io/pod-claim-name'].hasValue()";
        let mut webhooks = vec![self.build_webhook(
            WebhookPath::CheckClaims,
            false,
            claims,
            &[],
            &[&is_not_controller, is_not_generated],
        )];
        let is_allocated_for_a_pod =
            "!oldObject.?status.?allocation.hasValue() && object.?status.?reservedFor.hasValue()";
        let has_kerf_device = format!(
            "object.?status.?allocation.?devices.?results.orValue([]).exists(result, result.driver == {})",
            json!(self.driver.as_str())
        );
        webhooks.push(self.build_webhook(
            WebhookPath::CheckAllocations,
            false,
            vec![build_rule(
                "resource.k8s.io",
                &["UPDATE"],
                &["resourceclaims/status"],
            )],
            &[],
            &[is_allocated_for_a_pod, &has_kerf_device],
        ));
        let has_kerf_key = "object.?spec.?hard.orValue({}).exists(key, key.contains('kerf.dev/'))";
        webhooks.push(self.build_webhook(
            WebhookPath::CheckQuotas,
            false,
            vec![build_rule("", &["CREATE", "UPDATE"], &["resourcequotas"])],
            &[],
            &[has_kerf_key],
        ));
        let pod = "object.spec.?jobTemplate.orValue(object).spec.template";
        let operations = ["CREATE", "UPDATE"];
        let workloads = vec![
            build_rule(
                "apps",
                &operations,
                &["deployments", "statefulsets", "daemonsets"],
            ),
            build_rule("batch", &operations, &["jobs", "cronjobs"]),
        ];
        for ScopeMatch {
            scope,
            namespaces,
            pod_condition,
        } in self.list_scope_matches(pod)
        {
            webhooks.push(self.build_webhook(
                WebhookPath::CheckWorkloads(scope),
                false,
                workloads.clone(),
                &[namespaces],
                &[&build_requests_gpus_cel(pod), &pod_condition],
            ));
        }
        let [
            _,
            ScopeMatch {
                pod_condition: is_unserved,
                ..
            },
        ] = self.list_scope_matches(pod);
        let will_be_translated = format!("{} && {is_unserved}", build_requests_gpus_cel(pod));
        webhooks.push(self.build_device_check(
            WebhookPath::CheckWorkloadDevices,
            workloads,
            pod,
            &will_be_translated,
        ));
        webhooks.push(self.build_device_check(
            WebhookPath::CheckPodDevices,
            vec![build_rule("", &["CREATE"], &["pods"])],
            "object",
            "false",
        ));
        webhooks.into()
    }

    /// Matches a `pod` that sets an ineffective toolkit variable, and has claims or satisfies
    /// `will_be_translated`.
    fn build_device_check(
        &self,
        path: WebhookPath,
        rules: Vec<Value>,
        pod: &str,
        will_be_translated: &str,
    ) -> Value {
        let variables = list_ineffective_variables(&self.webhook_scope.missing_gpu_direct);
        let names = json!(Vec::from_iter(
            variables.into_iter().map(|variable| variable.name)
        ));
        let sets_variable = build_any_container_cel(
            pod,
            &format!(
                "c.?env.orValue([]).exists(v, v.name in {names} && v.?value.orValue('') == 'enabled')"
            ),
        );
        let has_claims = format!("has({pod}.spec.resourceClaims) || {will_be_translated}");
        self.build_webhook(path, false, rules, &[], &[&sets_variable, &has_claims])
    }
}
