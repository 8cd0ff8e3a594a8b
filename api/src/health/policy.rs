//! The health rules of a GpuPolicy.

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{FaultAction, FaultCode};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HealthRules {
    /// The action for each fault code, such as {xid-109: TellPod, inforom: Withhold}.
    #[serde(
        rename = "remedies",
        default,
        skip_serializing_if = "BTreeMap::is_empty"
    )]
    #[schemars(extend("maxProperties" = 256, "x-kubernetes-validations" = build_fault_code_validation()))]
    pub fault_actions: BTreeMap<String, FaultAction>,
    /// Which pods are evicted from a GPU that needs repair. The default, Broken, evicts the pods whose workloads the fault has stopped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evict: Option<EvictionPolicy>,
    /// Failed GPUs are still taken out of service, but nothing is evicted, reset or rebooted without an administrator's request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub report_only: Option<bool>,
    /// A GPU that needs more repairs than this in a day is retired. By default, 3.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub max_repairs: Option<u32>,
    /// The delay before a second repair in a day. It doubles each time. By default, 30.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 3600))]
    pub backoff_seconds: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum EvictionPolicy {
    #[default]
    Broken,
    Always,
    Never,
}

fn build_fault_code_validation() -> serde_json::Value {
    let fixed = [
        FaultCode::DRAINED,
        FaultCode::UNBOUND,
        FaultCode::REQUESTED,
        FaultCode::DRILL,
    ];
    let names = FaultCode::NAMES
        .iter()
        .copied()
        .filter(|name| fixed.iter().all(|fixed| fixed.as_str() != *name));
    let names = Vec::from_iter(names);
    serde_json::json!([{
        "rule": format!("self.all(name, name in {names:?} || name.matches('^xid-[1-9][0-9]{{0,3}}$'))"),
        "message": format!("a symptom is xid-N, or one of {}", names.join(", ")),
    }])
}

impl HealthRules {
    pub fn overridden_by(self, later: &Self) -> Self {
        Self {
            fault_actions: self
                .fault_actions
                .into_iter()
                .chain(later.fault_actions.clone())
                .collect(),
            evict: later.evict.or(self.evict),
            report_only: later.report_only.or(self.report_only),
            max_repairs: later.max_repairs.or(self.max_repairs),
            backoff_seconds: later.backoff_seconds.or(self.backoff_seconds),
        }
    }

    pub fn get_fault_action(&self, code: &FaultCode) -> FaultAction {
        let action = self
            .fault_actions
            .get(code.as_str())
            .copied()
            .unwrap_or(code.get_default_action());
        // An unready fabric is no evidence against a GPU, so no policy may repair one for it.
        if *code == FaultCode::FABRIC {
            action.min(FaultAction::Withhold)
        } else {
            action
        }
    }

    pub fn get_max_repairs(&self) -> usize {
        self.max_repairs.unwrap_or(3) as usize
    }

    pub fn get_backoff(&self, earlier_repair_count: usize) -> Duration {
        let factor = earlier_repair_count
            .checked_sub(1)
            .map_or(0, |doublings| 1 << doublings.min(6));
        Duration::from_secs(self.backoff_seconds.unwrap_or(30).into()) * factor
    }
}
