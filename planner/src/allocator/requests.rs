//! The device requests and constraints of a pod's claims.

use std::{
    collections::BTreeMap,
    hash::BuildHasher,
    sync::{LazyLock, OnceLock},
};

use k8s_openapi::{
    api::resource::v1::{
        DeviceClaim, DeviceClass, DeviceRequest, DeviceSelector, DeviceSubRequest, DeviceToleration,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kerf_api::{DriverName, ShareSize, opaque_config::applies_to_request};
use regex::Regex;
use serde::Serialize;

use super::hasher::HASHER;
use crate::{cache::DeviceClasses, selector::Selector};

/// The requests of all of a pod's claims. Requests for other drivers' devices are assumed to be
/// satisfiable.
#[derive(Default, Serialize)]
pub struct PodRequests {
    /// The subrequests of each request, in order of preference.
    pub requests: Vec<Vec<SubRequest>>,
    pub constraints: Vec<Constraint>,
}

#[derive(Clone, Serialize)]
pub struct SubRequest {
    pub claim: usize,
    /// `request`, or `request/subrequest`.
    pub name: String,
    /// The DeviceClass's selectors, followed by the request's.
    pub selectors: Vec<String>,
    /// `None` for allocation mode `All`.
    pub count: Option<usize>,
    pub capacity: BTreeMap<String, Quantity>,
    pub tolerations: Vec<DeviceToleration>,
    pub is_admin: bool,
    #[serde(skip)]
    fingerprint: OnceLock<RequestFingerprint>,
}

#[derive(Clone, Copy)]
pub struct RequestFingerprint {
    /// The hash of the request's selectors and capacity requests.
    pub hash: u64,
    /// Whether the selectors read only attributes that all GPUs of one model share.
    pub reads_model_only: bool,
}

#[derive(Serialize)]
pub struct Constraint {
    claim: usize,
    requests: Vec<String>,
    pub attribute: String,
    pub is_distinct: bool,
}

impl Constraint {
    pub fn covers(&self, subrequest: &SubRequest) -> bool {
        self.claim == subrequest.claim && applies_to_request(Some(&self.requests), &subrequest.name)
    }

    /// Whether the constraint forces equal share indices, which puts fixed shares of one size on
    /// different GPUs.
    pub fn requires_same_share_index(&self, subrequest: &SubRequest) -> bool {
        self.covers(subrequest) && !self.is_distinct && self.attribute.ends_with("/placement")
    }
}

impl SubRequest {
    pub fn fingerprint(&self) -> RequestFingerprint {
        *self.fingerprint.get_or_init(|| {
            let capacity =
                Vec::from_iter(self.capacity.iter().map(|(name, amount)| (name, &amount.0)));
            let reads_model_only = self
                .selectors
                .iter()
                .all(|selector| Selector::reads_model_only(selector));
            RequestFingerprint {
                hash: HASHER.hash_one((&self.selectors, capacity)),
                reads_model_only,
            }
        })
    }

    /// Returns a copy without the selectors that may distinguish GPUs of one model.
    pub fn without_per_gpu_selectors(&self) -> Self {
        let selectors = self
            .selectors
            .iter()
            .filter(|selector| Selector::reads_model_only(selector))
            .cloned()
            .collect();
        Self {
            selectors,
            fingerprint: OnceLock::new(),
            ..self.clone()
        }
    }

    /// Fixed shares can have any size, so only the sizes that appear in the selectors are
    /// considered.
    pub fn list_share_sizes(&self) -> impl Iterator<Item = ShareSize> {
        static SHARE_SIZE_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"\b(\d+Mi|all)-\d+c\b").expect("the regular expression is valid")
        });
        self.selectors
            .iter()
            .flat_map(|selector| SHARE_SIZE_PATTERN.find_iter(selector))
            .filter_map(|size| size.as_str().parse().ok())
            .take(8)
    }
}

pub fn list_expressions(selectors: &Option<Vec<DeviceSelector>>) -> impl Iterator<Item = String> {
    selectors
        .iter()
        .flatten()
        .filter_map(|selector| Some(selector.cel.as_ref()?.expression.clone()))
}

pub fn selects_driver(class: &DeviceClass, driver: &DriverName) -> bool {
    let quoted = ['"', '\''].map(|quote| format!("{quote}{driver}{quote}"));
    list_expressions(&class.spec.selectors)
        .any(|expression| quoted.iter().any(|name| expression.contains(name)))
}

impl PodRequests {
    /// A heuristic on the selectors' text, suitable only for hints in messages.
    pub fn mentions_mig(&self) -> bool {
        self.requests
            .iter()
            .flatten()
            .flat_map(|subrequest| &subrequest.selectors)
            .any(|selector| selector.contains("mig"))
    }

    /// Returns no requests if a DeviceClass is missing, which the scheduler reports itself.
    pub fn from_claims<'a>(
        claims: impl IntoIterator<Item = &'a DeviceClaim>,
        classes: &DeviceClasses,
        driver: &DriverName,
    ) -> Self {
        let mut pod_requests = Self::default();
        for (claim, devices) in claims.into_iter().enumerate() {
            for request in devices.requests.iter().flatten() {
                let mut subrequests = Vec::new();
                for alternative in list_subrequests(request) {
                    let Some(class) = classes.get(&*alternative.device_class_name) else {
                        return Self::default();
                    };
                    subrequests.extend(selects_driver(class, driver).then(|| {
                        SubRequest {
                            claim,
                            selectors: list_expressions(&class.spec.selectors)
                                .chain(list_expressions(&alternative.selectors))
                                .collect(),
                            count: (alternative.allocation_mode.as_deref() != Some("All"))
                                .then(|| alternative.count.unwrap_or(1) as usize),
                            capacity: alternative
                                .capacity
                                .and_then(|capacity| capacity.requests)
                                .unwrap_or_default(),
                            tolerations: alternative.tolerations.unwrap_or_default(),
                            is_admin: request
                                .exactly
                                .as_ref()
                                .is_some_and(|exactly| exactly.admin_access == Some(true)),
                            name: alternative.name,
                            fingerprint: OnceLock::new(),
                        }
                    }));
                }
                pod_requests
                    .requests
                    .extend(Some(subrequests).filter(|subrequests| !subrequests.is_empty()));
            }
            pod_requests.constraints.extend(
                devices
                    .constraints
                    .iter()
                    .flatten()
                    .cloned()
                    .filter_map(|constraint| {
                        Some(Constraint {
                            claim,
                            requests: constraint.requests.unwrap_or_default(),
                            is_distinct: constraint.distinct_attribute.is_some(),
                            attribute: constraint
                                .match_attribute
                                .or(constraint.distinct_attribute)?,
                        })
                    }),
            );
        }
        pod_requests
    }
}

pub fn list_subrequests(request: &DeviceRequest) -> Vec<DeviceSubRequest> {
    let exactly = request.exactly.clone().map(|exactly| DeviceSubRequest {
        name: request.name.clone(),
        device_class_name: exactly.device_class_name,
        selectors: exactly.selectors,
        allocation_mode: exactly.allocation_mode,
        count: exactly.count,
        capacity: exactly.capacity,
        tolerations: exactly.tolerations,
    });
    let qualify_name = |alternative: &DeviceSubRequest| DeviceSubRequest {
        name: format!("{}/{}", request.name, alternative.name),
        ..alternative.clone()
    };
    exactly
        .into_iter()
        .chain(request.first_available.iter().flatten().map(qualify_name))
        .collect()
}
