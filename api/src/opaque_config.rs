//! The opaque parameters of claims and classes, which are those of NVIDIA's DRA driver.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The annotation of a claim whose devices must all be on different GPUs.
pub const DISTINCT_GPUS: &str = "kerf.dev/distinct-gpus";

const API_VERSION: &str = "resource.nvidia.com/v1beta1";

/// The length of each process's time slice on the GPU. The discriminants are nvidia-smi's values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum TimeSlice {
    #[default]
    Default = 0,
    Short = 1,
    Medium = 2,
    Long = 3,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Parameters {
    Gpu(TimeSlice),
    Partition,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidParameters {
    #[error("the parameters are not valid: {0}")]
    Malformed(String),
    #[error("{0} is not supported; {1}")]
    Unsupported(&'static str, &'static str),
    #[error(
        "a GPU's time slice applies to all who use it; set timeSlicingConfig only for a whole GPU"
    )]
    TimeSliceOnPartialGpu,
}

pub const NO_MPS: InvalidParameters = InvalidParameters::Unsupported(
    "MPS",
    "for limits on memory and GPU time, ask for a share with `capacity.requests`",
);
pub const NO_VFIO: InvalidParameters =
    InvalidParameters::Unsupported("VFIO passthrough", "keep such nodes on NVIDIA's DRA driver");
pub const NO_COMPUTE_DOMAINS: InvalidParameters = InvalidParameters::Unsupported(
    "ComputeDomain",
    "run NVIDIA's DRA driver beside Kerf, with only its compute domains enabled",
);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Config {
    api_version: String,
    kind: Kind,
    sharing: Option<Sharing>,
}

#[derive(Deserialize)]
enum Kind {
    GpuConfig,
    MigDeviceConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Sharing {
    #[serde(rename = "strategy")]
    _strategy: Strategy,
    time_slicing_config: Option<TimeSlicing>,
}

#[derive(Deserialize)]
enum Strategy {
    TimeSlicing,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TimeSlicing {
    interval: Option<TimeSlice>,
}

impl TryFrom<&Value> for Parameters {
    type Error = InvalidParameters;

    fn try_from(json: &Value) -> Result<Self, InvalidParameters> {
        match json["kind"].as_str().unwrap_or_default() {
            "VfioDeviceConfig" => return Err(NO_VFIO),
            kind if kind.starts_with("ComputeDomain") => return Err(NO_COMPUTE_DOMAINS),
            _ if json["sharing"]["strategy"] == "MPS"
                || !json["sharing"]["mpsConfig"].is_null() =>
            {
                return Err(NO_MPS);
            }
            _ => {}
        }
        let Config {
            api_version,
            kind,
            sharing,
        } = Config::deserialize(json).map_err(|error| {
            InvalidParameters::Malformed(error.to_string().escape_debug().take(300).collect())
        })?;
        if api_version != API_VERSION {
            return Err(InvalidParameters::Malformed(format!(
                "apiVersion must be {API_VERSION}"
            )));
        }
        match (
            kind,
            sharing.and_then(|sharing| sharing.time_slicing_config),
        ) {
            (Kind::GpuConfig, slicing) => Ok(Self::Gpu(
                slicing
                    .and_then(|slicing| slicing.interval)
                    .unwrap_or_default(),
            )),
            (Kind::MigDeviceConfig, None) => Ok(Self::Partition),
            (Kind::MigDeviceConfig, Some(_)) => Err(InvalidParameters::TimeSliceOnPartialGpu),
        }
    }
}

/// Whether a claim's config entry that lists `requests` applies to `request`, which may be `request/subrequest`.
pub fn applies_to_request(requests: Option<&[String]>, request: &str) -> bool {
    let is_named = |name: &String| name == request || Some(&**name) == request.split('/').next();
    requests.is_none_or(|names| names.is_empty() || names.iter().any(is_named))
}
