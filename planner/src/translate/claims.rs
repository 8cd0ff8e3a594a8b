//! Builds the ResourceClaims that a translated pod's annotation describes.

use std::{cmp::Reverse, collections::BTreeMap};

use k8s_openapi::api::resource::v1::ResourceClaim;
use kerf_api::{Bytes, DriverName, ShareSize, opaque_config::DISTINCT_GPUS};
use serde_json::{Value, json};

use crate::{
    cache::PodSummary,
    keys::TRANSLATED_KEY,
    nodes::MemorySizeCount,
    translation_annotation::{
        DeviceKind, MAX_CLAIM_DEVICES, ShareMemory, TranslatedClaim, TranslationAnnotation,
    },
};

/// The API's limit on `firstAvailable`.
const MAX_SUBREQUESTS: usize = 8;

pub struct ClaimBuilder<'a> {
    pub driver: &'a DriverName,
    pub has_consumable_capacity: bool,
    pub memory_sizes: &'a [MemorySizeCount],
}

pub fn format_request_name(number: usize) -> String {
    format!("gpu-{number}")
}

impl ClaimBuilder<'_> {
    /// Builds the ResourceClaim for `claim`, an entry of the `annotation` of `pod`.
    pub fn build_claim(
        &self,
        annotation: &TranslationAnnotation,
        claim: &TranslatedClaim,
        pod: &PodSummary,
    ) -> Result<ResourceClaim, String> {
        let mut subrequests =
            self.build_subrequests(&claim.kind, &annotation.filter.build_selectors(self.driver));
        let body = match subrequests.len() {
            0 => {
                return Err(
                    "the requested memory percentage is too small for CUDA on every known GPU"
                        .into(),
                );
            }
            1 => ("exactly", subrequests.remove(0)),
            _ => {
                subrequests
                    .iter_mut()
                    .enumerate()
                    .for_each(|(index, subrequest)| {
                        subrequest["name"] = format!("size-{index}").into()
                    });
                ("firstAvailable", subrequests.into())
            }
        };
        let requests = Vec::from_iter(
            (0..claim.count.min(MAX_CLAIM_DEVICES as usize))
                .map(|number| json!({"name": format_request_name(number), body.0: body.1})),
        );
        let driver = self.driver;
        let needs_distinct_gpus = claim.count > 1 && claim.kind.needs_distinct_gpus();
        // Without `distinctAttribute`, equal placements imply different GPUs.
        let distinct_constraint = match self.has_consumable_capacity {
            true => json!({"distinctAttribute": format!("{driver}/parentUUID")}),
            false => json!({"matchAttribute": format!("{driver}/placement")}),
        };
        // The standard NUMA attribute is absent on a node without NUMA, where any GPUs are
        // acceptable.
        let numa_constraint = json!({"matchAttribute": format!("{driver}/numaNode")});
        let constraints = Vec::from_iter(
            needs_distinct_gpus
                .then_some(distinct_constraint)
                .into_iter()
                .chain(
                    (claim.count > 1 && annotation.filter.is_numa_bound).then_some(numa_constraint),
                ),
        );
        let metadata = json!({
            "name": claim.name,
            "namespace": pod.name.namespace,
            "labels": {TRANSLATED_KEY: "true"},
            "annotations": BTreeMap::from_iter([(TRANSLATED_KEY, json!(annotation).to_string())].into_iter().chain(needs_distinct_gpus.then(|| (DISTINCT_GPUS, "true".into())))),
            "ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": pod.name.name, "uid": pod.uid}],
        });
        let spec = json!({"devices": {"requests": requests, "constraints": constraints}});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec}))
            .map_err(|error| error.to_string())
    }

    fn build_subrequests(&self, kind: &DeviceKind, filter: &[String]) -> Vec<Value> {
        let driver = self.driver;
        let profile = |name: &str| {
            format!(
                r#"device.attributes["{driver}"].profile == {}"#,
                json!(name)
            )
        };
        let memory = |operator: &str, size: Bytes| {
            format!(
                r#"device.capacity["{driver}"].memory.compareTo(quantity("{size}")) {operator} 0"#
            )
        };
        let subrequest = |class: String, own_selectors: Vec<String>| {
            let selectors = own_selectors
                .iter()
                .chain(filter)
                .map(|expression| json!({"cel": {"expression": expression}}));
            json!({"deviceClassName": class, "selectors": Vec::from_iter(selectors)})
        };
        let share = |size: ShareSize, gpu_memory: Option<Bytes>| {
            let memory_selector = gpu_memory.map(|gpu_memory| memory("==", gpu_memory));
            if !self.has_consumable_capacity {
                return subrequest(
                    driver.get_class_name("share"),
                    [profile(&size.to_string())]
                        .into_iter()
                        .chain(memory_selector)
                        .collect(),
                );
            }
            let mut share = subrequest(driver.to_string(), Vec::from_iter(memory_selector));
            share["capacity"]["requests"]["cores"] = size.cores.to_string().into();
            if size.mib > 0 {
                share["capacity"]["requests"]["memory"] = format!("{}Mi", size.mib).into();
            }
            share
        };
        match *kind {
            DeviceKind::Whole => vec![subrequest(driver.to_string(), Vec::new())],
            DeviceKind::Profile(ref name) => {
                vec![subrequest(
                    driver.get_class_name("mig"),
                    vec![profile(name)],
                )]
            }
            DeviceKind::Partition(mib) => {
                vec![subrequest(
                    driver.get_class_name("mig"),
                    vec![memory(">=", Bytes::from_mib(mib.into()))],
                )]
            }
            DeviceKind::Share {
                memory: ShareMemory::Mib(mib),
                cores,
            } => {
                vec![share(ShareSize { mib, cores }, None)]
            }
            DeviceKind::Share {
                memory: ShareMemory::Percent(100),
                cores,
            } => {
                vec![share(ShareSize { mib: 0, cores }, None)]
            }
            // A capacity request is an absolute amount, so a percentage needs one subrequest per
            // GPU memory size.
            DeviceKind::Share {
                memory: ShareMemory::Percent(percent),
                cores,
            } => {
                let mut memory_sizes = self.memory_sizes.to_vec();
                memory_sizes.sort_by_key(|size| (Reverse(size.gpu_count), size.memory));
                let share_sizes = memory_sizes
                    .into_iter()
                    .map(|size| (size.memory, size.memory.to_mib() * u64::from(percent) / 100));
                let usable = share_sizes
                    .filter(|(_, mib)| Bytes::from_mib(*mib) >= Bytes::MIN_SHARE)
                    .take(MAX_SUBREQUESTS);
                usable
                    .map(|(gpu_memory, mib)| {
                        share(
                            ShareSize {
                                mib: mib as u32,
                                cores,
                            },
                            Some(gpu_memory),
                        )
                    })
                    .collect()
            }
        }
    }
}
