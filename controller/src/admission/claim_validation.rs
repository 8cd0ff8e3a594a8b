//! Validates ResourceClaims, ResourceClaimTemplates and DeviceClasses at admission.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use k8s_openapi::{
    api::resource::v1::{DeviceClaim, DeviceClass, DeviceSubRequest, OpaqueDeviceConfiguration},
    apimachinery::pkg::api::resource::Quantity,
};
use kerf_api::{
    Bytes, DriverName,
    opaque_config::{
        InvalidParameters, NO_COMPUTE_DOMAINS, NO_VFIO, Parameters, TimeSlice, applies_to_request,
    },
    parse_quantity,
    resource_slice::{CORES, MEMORY, SHARERS},
};
use kerf_planner::{
    allocator::{list_expressions, list_subrequests, selects_driver},
    memory_validation::validate_memory,
};

use super::capacity_rewrite::find_device_type;

const GPU_CAPACITIES: [&str; 3] = [MEMORY, CORES, SHARERS];
const PARTITION_CAPACITIES: [&str; 7] = [
    MEMORY,
    "multiprocessors",
    "copyEngines",
    "decoders",
    "encoders",
    "jpegEngines",
    "ofaEngines",
];
/// The domains under which other drivers publish the attributes of GPUs.
const OTHER_DOMAINS: [&str; 3] = [
    "gpu.nvidia.com",
    "hami-core-gpu.project-hami.io",
    "gpu.kerf.dev",
];

fn parse_parameters(
    opaque: &Option<OpaqueDeviceConfiguration>,
    driver: &DriverName,
) -> Result<Option<Parameters>, InvalidParameters> {
    opaque
        .iter()
        .find(|opaque| opaque.driver == driver.as_str())
        .map(|driver_config| Parameters::try_from(&driver_config.parameters.0))
        .transpose()
}

pub fn validate_class(class: &DeviceClass, driver: &DriverName) -> anyhow::Result<()> {
    Ok(class
        .spec
        .config
        .iter()
        .flatten()
        .try_for_each(|entry| parse_parameters(&entry.opaque, driver).map(drop))?)
}

/// Returns warnings for amounts and selectors that are valid but probably unintended.
pub fn validate_claim(
    devices: &DeviceClaim,
    classes: &BTreeMap<String, DeviceClass>,
    driver: &DriverName,
) -> anyhow::Result<Vec<String>> {
    let mut time_slices = Vec::new();
    for entry in devices.config.iter().flatten() {
        if let Some(Parameters::Gpu(time_slice)) = parse_parameters(&entry.opaque, driver)? {
            time_slices.push((entry.requests.as_deref(), time_slice));
        }
    }
    let mut warnings = Vec::new();
    for request in devices.requests.iter().flatten() {
        let is_admin = request
            .exactly
            .as_ref()
            .is_some_and(|exactly| exactly.admin_access == Some(true));
        for subrequest in list_subrequests(request) {
            let time_slice = time_slices
                .iter()
                .rfind(|(requests, _)| applies_to_request(*requests, &subrequest.name))
                .map(|(_, time_slice)| *time_slice);
            let result = validate_subrequest(
                &subrequest,
                classes.get(&subrequest.device_class_name),
                is_admin,
                time_slice.unwrap_or_default(),
                driver,
            );
            let name = format!("request {:?}", subrequest.name);
            warnings.extend(
                result
                    .context(name.clone())?
                    .into_iter()
                    .map(|warning| format!("{name}: {warning}")),
            );
        }
    }
    Ok(warnings)
}

fn validate_subrequest(
    subrequest: &DeviceSubRequest,
    class: Option<&DeviceClass>,
    is_admin: bool,
    time_slice: TimeSlice,
    driver: &DriverName,
) -> anyhow::Result<Vec<String>> {
    let class = match (class, &*subrequest.device_class_name) {
        (Some(class), _) if selects_driver(class, driver) => class,
        (None, "vfio.gpu.nvidia.com") if driver.as_str() == OTHER_DOMAINS[0] => bail!(NO_VFIO),
        (None, name)
            if driver.as_str() == OTHER_DOMAINS[0]
                && (name.starts_with("compute-domain") || name.starts_with("imex.")) =>
        {
            bail!(NO_COMPUTE_DOMAINS)
        }
        _ => return Ok(Vec::new()),
    };
    let is_read_by_selector = |domain: &&&str| {
        **domain != driver.as_str()
            && list_expressions(&subrequest.selectors).any(|selector| selector.contains(**domain))
    };
    let mut warnings = Vec::from_iter(OTHER_DOMAINS.iter().filter(is_read_by_selector).map(
        |domain| {
            format!("a selector reads {domain}, but these devices' attributes are under {driver}")
        },
    ));
    let supported = match find_device_type(class).as_deref() {
        Some("gpu") => GPU_CAPACITIES.to_vec(),
        Some("mig") => PARTITION_CAPACITIES.to_vec(),
        _ => [&GPU_CAPACITIES[1..], &PARTITION_CAPACITIES].concat(),
    };
    let capacity = subrequest
        .capacity
        .as_ref()
        .and_then(|capacity| capacity.requests.clone())
        .unwrap_or_default();
    for (name, amount) in &capacity {
        ensure!(
            name != "shares",
            "`shares` is not supported, because it sets no limit; ask for `memory`, and cap the number of sharers in a GpuPolicy"
        );
        ensure!(
            supported.contains(&name.as_str()),
            "these devices have no capacity {name:?}; ask for {}",
            supported.join(", ")
        );
        warnings.extend(match &**name {
            MEMORY if !is_admin => validate_memory_request(amount)?,
            CORES => validate_cores_request(amount)?,
            _ => None,
        });
    }
    ensure!(
        time_slice == TimeSlice::Default
            || capacity.is_empty() && !is_admin
            || supported == PARTITION_CAPACITIES,
        InvalidParameters::TimeSliceOnPartialGpu
    );
    Ok(warnings)
}

fn validate_memory_request(amount: &Quantity) -> anyhow::Result<Option<String>> {
    // The API server has already parsed `amount`, so a parse failure here means overflow.
    let bytes = parse_quantity(amount).unwrap_or(f64::MAX);
    let text = &amount.0;
    ensure!(bytes >= 0.0, "`memory` is {text}, which is negative");
    if let Some(digits) = text.strip_suffix('m') {
        bail!(
            "`memory` is {text}, which is thousandths of a byte; for mebibytes, write {digits}Mi"
        );
    }
    ensure!(
        bytes == 0.0 || bytes >= 1e6,
        "`memory` is {bytes} bytes; give it a unit, as in {bytes}Mi"
    );
    validate_memory(Bytes(bytes as u64)).with_context(|| format!("`memory` cannot be {text}"))
}

fn validate_cores_request(amount: &Quantity) -> anyhow::Result<Option<String>> {
    let percent = parse_quantity(amount).filter(|percent| (0.0..=100.0).contains(percent));
    let percent = percent.with_context(|| {
        format!(
            "`cores` is a percentage of one GPU's time, from 0 to 100, and cannot be {}",
            amount.0
        )
    })?;
    Ok((percent.fract() != 0.0).then(|| {
        format!(
            "`cores` is a whole percentage, so {percent} counts as {}",
            percent.ceil()
        )
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn validate_example(
        class: &str,
        capacity: Value,
        parameters: Value,
    ) -> anyhow::Result<Vec<String>> {
        let build_class = |kind| {
            let selector = json!({"cel": {"expression": format!("device.attributes['gpu.nvidia.com'].type == '{kind}'")}});
            (
                String::from(kind),
                from_value(json!({"metadata": {}, "spec": {"selectors": [selector]}})).unwrap(),
            )
        };
        let config = Vec::from_iter(parameters.as_object().map(|fields| {
            let mut parameters =
                json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"});
            parameters.as_object_mut().unwrap().extend(fields.clone());
            json!({"opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}})
        }));
        let request = json!({"name": "r", "exactly": {"deviceClassName": class, "capacity": {"requests": capacity}}});
        validate_claim(
            &from_value(json!({"requests": [request], "config": config}))?,
            &["gpu", "mig"].map(build_class).into(),
            &"gpu.nvidia.com".parse()?,
        )
    }

    #[test]
    fn invalid_claim_is_rejected_with_fix() {
        let memory = |amount| json!({"memory": amount});
        let none = Value::Null;
        let slicing =
            |config| json!({"sharing": {"strategy": "TimeSlicing", "timeSlicingConfig": config}});
        for (class, capacity, parameters, fix) in [
            ("gpu", memory("3k"), &none, "as in 3000Mi"),
            ("mig", memory("1024"), &none, "as in 1024Mi"),
            ("gpu", memory("500m"), &none, "write 500Mi"),
            ("gpu", memory("0"), &none, "does not mean unlimited"),
            ("gpu", memory("16Mi"), &none, "CUDA could not start"),
            ("gpu", memory("1Ei"), &none, "no GPU has that much"),
            ("gpu", json!({"cores": "101"}), &none, "from 0 to 100"),
            ("gpu", json!({"cores": "-1"}), &none, "from 0 to 100"),
            ("gpu", json!({"mem": "1Gi"}), &none, "ask for memory, cores"),
            (
                "mig",
                json!({"cores": "10"}),
                &none,
                "ask for memory, multiprocessors",
            ),
            (
                "gpu",
                json!({}),
                &json!({"sharin": {}}),
                "unknown field `sharin`, expected one of",
            ),
            (
                "gpu",
                json!({}),
                &slicing(json!({"interval": "long"})),
                "expected one of `Default`, `Short`",
            ),
            (
                "gpu",
                memory("1Gi"),
                &slicing(json!({"interval": "Long"})),
                "only for a whole GPU",
            ),
            (
                "gpu",
                json!({}),
                &json!({"sharing": {"strategy": "MPS"}}),
                "MPS is not supported",
            ),
            (
                "gpu",
                json!({}),
                &json!({"kind": "VfioDeviceConfig"}),
                "VFIO passthrough is not supported",
            ),
            (
                "compute-domain-default-channel.nvidia.com",
                json!({}),
                &none,
                "ComputeDomain is not supported",
            ),
        ] {
            let error_message = format!(
                "{:#}",
                validate_example(class, capacity, parameters.clone()).unwrap_err()
            );
            assert!(error_message.contains(fix), "{error_message}");
        }
    }

    #[test]
    fn valid_claim_passes_and_questionable_amounts_warn() {
        let warnings = |class, capacity| {
            validate_example(
                class,
                capacity,
                json!({"sharing": {"strategy": "TimeSlicing"}}),
            )
            .unwrap()
            .len()
        };
        assert_eq!(
            warnings("gpu", json!({"memory": "1024Mi", "cores": "100"})),
            0
        );
        assert_eq!(warnings("another-drivers", json!({"memory": "1"})), 0);
        assert_eq!(
            warnings("gpu", json!({"memory": "100Mi", "cores": "300m"})),
            2
        );
    }
}
