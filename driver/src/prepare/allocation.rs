//! Converts a claim's allocation results into prepared devices.

use std::collections::BTreeSet;

use k8s_openapi::api::resource::v1::{
    DeviceAllocationResult, DeviceRequestAllocationResult, ResourceClaim,
};
use kerf_api::{
    Bytes, DriverName, GpuDevice, GpuIndex, ParseError, Percent,
    opaque_config::{DISTINCT_GPUS, InvalidParameters, Parameters, TimeSlice, applies_to_request},
    resource_slice::{CORES, MEMORY, build_pool_name, get_consumed_capacity, padding},
};
use kube::ResourceExt;

use crate::checkpoint::{Access, PreparedDevice, Share};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidAllocation {
    #[error("the claim is not allocated")]
    Unallocated,
    #[error("the claim was allocated no device of {driver} on node {node}")]
    WrongNode { driver: DriverName, node: String },
    #[error(
        "request {request:?} was allocated {device}, a placeholder with no GPU behind it; \
         make its DeviceClass select devices whose type is 'gpu'"
    )]
    Padding { request: String, device: String },
    #[error(transparent)]
    Parameters(#[from] InvalidParameters),
    #[error(
        "the claim needs different GPUs, but was allocated {0} twice; delete the pod to have it scheduled again"
    )]
    Duplicate(GpuIndex),
    #[error(
        "a share of {0} has no memory to speak of, and CUDA could not start in it; give `memory` a unit, as in 3000Mi"
    )]
    NoMemory(Bytes),
    #[error(transparent)]
    Malformed(#[from] ParseError),
}

/// The returned devices have no UUIDs yet, and every partition is unmanaged.
pub fn parse_allocation(
    claim: &ResourceClaim,
    driver: &DriverName,
    node: &str,
) -> Result<Vec<PreparedDevice>, InvalidAllocation> {
    let allocation = claim
        .status
        .as_ref()
        .and_then(|status| status.allocation.as_ref())
        .ok_or(InvalidAllocation::Unallocated)?;
    let devices = allocation
        .devices
        .as_ref()
        .ok_or(InvalidAllocation::Unallocated)?;
    let own: Vec<_> = devices
        .results
        .iter()
        .flatten()
        .filter(|result| result.driver == driver.as_str())
        .collect();
    let is_on_node = |result: &&DeviceRequestAllocationResult| {
        let gpu = GpuDevice::from_device_name(&result.device)
            .ok()
            .map(|(gpu, _)| gpu);
        result.pool == node
            || result.pool == build_pool_name(node, gpu)
            || padding::is_padding(&result.device)
    };
    if own.is_empty() || !own.iter().all(is_on_node) {
        return Err(InvalidAllocation::WrongNode {
            driver: driver.clone(),
            node: node.into(),
        });
    }
    let prepared_devices = own
        .into_iter()
        .map(|result| parse_result(result, parse_time_slice(devices, result)?))
        .collect::<Result<Vec<_>, _>>()?;
    let mut gpus = BTreeSet::new();
    match prepared_devices
        .iter()
        .find(|device| !gpus.insert(device.gpu))
    {
        Some(duplicate) if claim.annotations().contains_key(DISTINCT_GPUS) => {
            Err(InvalidAllocation::Duplicate(duplicate.gpu))
        }
        _ => Ok(prepared_devices),
    }
}

/// The claim's parameters override those of its classes, and later entries override earlier ones.
fn parse_time_slice(
    devices: &DeviceAllocationResult,
    result: &DeviceRequestAllocationResult,
) -> Result<TimeSlice, InvalidAllocation> {
    let mut entries = Vec::from_iter(devices.config.iter().flatten());
    entries.sort_by_key(|entry| entry.source == "FromClaim");
    let mut slice = TimeSlice::Default;
    for entry in entries
        .into_iter()
        .filter(|entry| applies_to_request(entry.requests.as_deref(), &result.request))
    {
        let own = entry
            .opaque
            .as_ref()
            .filter(|opaque| opaque.driver == result.driver);
        if let Some(Parameters::Gpu(configured)) = own
            .map(|own| Parameters::try_from(&own.parameters.0))
            .transpose()?
        {
            slice = configured;
        }
    }
    Ok(slice)
}

fn parse_result(
    result: &DeviceRequestAllocationResult,
    slice: TimeSlice,
) -> Result<PreparedDevice, InvalidAllocation> {
    if padding::is_padding(&result.device) {
        return Err(InvalidAllocation::Padding {
            request: result.request.clone(),
            device: result.device.clone(),
        });
    }
    let (gpu, gpu_device) = GpuDevice::from_device_name(&result.device)?;
    let access = parse_access(result, gpu_device)?;
    let is_applicable = matches!(access, Access::Exclusive | Access::Share(_));
    Ok(PreparedDevice {
        time_slice: Some(slice).filter(|slice| is_applicable && *slice != TimeSlice::Default),
        request: result.request.split('/').next().unwrap_or_default().into(),
        device: result.device.clone(),
        gpu,
        uuid: None,
        access,
        share_id: result.share_id.clone(),
    })
}

/// Reads `consumedCapacity`, which is the request after the scheduler's rounding and defaults.
fn parse_access(
    result: &DeviceRequestAllocationResult,
    gpu_device: GpuDevice,
) -> Result<Access, InvalidAllocation> {
    if result.admin_access == Some(true) {
        return Ok(Access::Admin);
    }
    match gpu_device {
        GpuDevice::Partition(placement) => {
            return Ok(Access::Partition {
                placement,
                is_managed: false,
            });
        }
        GpuDevice::Share(size, _) => {
            return Ok(Access::Share(Share {
                memory: size.get_memory(Share::ALL_MEMORY),
                cores: size.cores(),
            }));
        }
        GpuDevice::Whole if result.share_id.is_none() && result.consumed_capacity.is_none() => {
            return Ok(Access::Exclusive);
        }
        GpuDevice::Whole => {}
    }
    let consumed = |name| get_consumed_capacity(result, name);
    let share = Share {
        memory: consumed(MEMORY)
            .map(TryInto::try_into)
            .transpose()?
            .unwrap_or_default(),
        cores: consumed(CORES)
            .map(Percent::try_from)
            .transpose()?
            .unwrap_or_default(),
    };
    if share.memory < Bytes::MIN_SHARE {
        return Err(InvalidAllocation::NoMemory(share.memory));
    }
    Ok(Access::Share(share))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::prepare::allocation::parse_allocation;

    fn parse_test_claim(
        overrides: Value,
        config: Value,
    ) -> Result<Vec<PreparedDevice>, InvalidAllocation> {
        let mut own =
            json!({"request": "gpu", "driver": "gpu.kerf.dev", "pool": "node", "device": "gpu-1"});
        own.as_object_mut()
            .unwrap()
            .extend(overrides.as_object().unwrap().clone());
        let foreign = json!({"request": "nic", "driver": "net.example.com", "pool": "fabric", "device": "eth0"});
        let status =
            json!({"allocation": {"devices": {"results": [foreign, own], "config": config}}});
        let claim =
            serde_json::from_value(json!({"metadata": {}, "spec": {}, "status": status})).unwrap();
        parse_allocation(&claim, &"gpu.kerf.dev".parse().unwrap(), "node")
    }

    fn parse_single_device(overrides: Value) -> PreparedDevice {
        <[_; 1]>::try_from(parse_test_claim(overrides, json!([])).unwrap())
            .map(|[device]| device)
            .unwrap()
    }

    #[test]
    fn access_follows_the_allocation() {
        let consumed = json!({"memory": "3000Mi", "cores": "30"});
        let share = Share {
            memory: Bytes::from_mib(3000),
            cores: Percent(30),
        };
        assert_eq!(parse_single_device(json!({})).access, Access::Exclusive);
        assert_eq!(
            parse_single_device(json!({"shareID": "s", "consumedCapacity": consumed})).access,
            Access::Share(share)
        );
        assert_eq!(
            parse_single_device(json!({"adminAccess": true, "consumedCapacity": consumed})).access,
            Access::Admin
        );
    }

    #[test]
    fn subrequest_uses_the_parent_request_name() {
        assert_eq!(
            parse_single_device(json!({"request": "gpu/small"})).request,
            "gpu"
        );
    }

    #[test]
    fn invalid_allocation_is_rejected_with_its_cause() {
        for (overrides, expected_message) in [
            (json!({"device": "padding-3"}), "padding-3, a placeholder"),
            (json!({"device": "../gpu-0"}), "is not the name of a GPU"),
            (
                json!({"pool": "other-node"}),
                "no device of gpu.kerf.dev on node node",
            ),
            (json!({"shareID": "s"}), "has no memory"),
            (
                json!({"consumedCapacity": {"memory": "1Mi"}}),
                "has no memory",
            ),
            (
                json!({"consumedCapacity": {"memory": "-1Gi"}}),
                "is not a quantity",
            ),
        ] {
            let error = parse_test_claim(overrides, json!([]))
                .unwrap_err()
                .to_string();
            assert!(error.contains(expected_message), "{error}");
        }
    }

    #[test]
    fn claim_time_slice_overrides_class_and_ignores_other_drivers() {
        let entry = |source, driver, interval| {
            let sharing =
                json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}});
            let parameters = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing});
            json!({"source": source, "opaque": {"driver": driver, "parameters": parameters}})
        };
        let config = [
            ("FromClaim", "gpu.kerf.dev", "Long"),
            ("FromClass", "gpu.kerf.dev", "Short"),
            ("FromClaim", "net.example.com", "?"),
        ];
        let config = config.map(|(source, driver, interval)| entry(source, driver, interval));
        assert_eq!(
            parse_test_claim(json!({}), json!(config)).unwrap()[0].time_slice,
            Some(TimeSlice::Long)
        );
        std::assert_matches!(
            parse_test_claim(json!({}), json!([entry("FromClaim", "gpu.kerf.dev", "?")])),
            Err(InvalidAllocation::Parameters(_))
        );
    }

    #[test]
    fn distinct_gpus_claim_rejects_a_duplicate_gpu() {
        let result = |share_index| json!({"request": "r", "driver": "d", "pool": "node/gpu-1", "device": format!("gpu-1-share-3000-0-{share_index}")});
        let status = json!({"allocation": {"devices": {"results": [result(0), result(1)]}}});
        let claim = json!({"metadata": {"annotations": {DISTINCT_GPUS: "true"}}, "spec": {}, "status": status});
        assert_eq!(
            parse_allocation(
                &serde_json::from_value(claim).unwrap(),
                &"d".parse().unwrap(),
                "node"
            ),
            Err(InvalidAllocation::Duplicate(GpuIndex(1)))
        );
    }

    #[test]
    fn capacity_names_may_have_the_drivers_prefix() {
        let consumed = json!({"gpu.kerf.dev/memory": "3000Mi", "gpu.kerf.dev/cores": "30"});
        let expected = Share {
            memory: Bytes::from_mib(3000),
            cores: Percent(30),
        };
        assert_eq!(
            parse_single_device(json!({"consumedCapacity": consumed})).access,
            Access::Share(expected)
        );
        let foreign = json!({"consumedCapacity": {"other.example/memory": "3000Mi"}});
        assert_eq!(
            parse_test_claim(foreign, json!([])),
            Err(InvalidAllocation::NoMemory(Bytes(0)))
        );
    }
}
