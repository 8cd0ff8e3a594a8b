//! One GPU's health record, and how observations change it.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kerf_api::{
    PciAddress, Placement,
    health::{AdminRequests, Fault, FaultAction, FaultCode, Health, HealthRules},
};
use kerf_nvml::DetectedFault;
use serde::{Deserialize, Serialize};

const MAX_FAULT_COUNT: usize = 32;
/// Only a reset clears these faults, so their disappearance implies an external reset.
const CLEARED_BY_RESET: [FaultCode; 4] = [
    FaultCode::OFF_BUS,
    FaultCode::RESET_NEEDED,
    FaultCode::RESET_ADVISED,
    FaultCode::BUS_RESET,
];
/// NVML reports one recovery action per GPU, and a required reboot masks these.
const MASKED_BY_REBOOT: [FaultCode; 4] = [
    FaultCode::RESET_NEEDED,
    FaultCode::RESET_ADVISED,
    FaultCode::BUS_RESET,
    FaultCode::IMEX,
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HealthRecord {
    pub address: Option<PciAddress>,
    pub health: Health,
    #[serde(skip)]
    pub rules: HealthRules,
}

impl HealthRecord {
    pub fn raise_fault(
        &mut self,
        fault_code: FaultCode,
        detail: String,
        partition: Option<Placement>,
    ) {
        let fault_action = self.rules.get_fault_action(&fault_code);
        let partition = partition.filter(|_| fault_code.can_be_confined());
        let is_same = |fault: &Fault| fault.code == fault_code && fault.partition == partition;
        let faults = &self.health.faults;
        let has_capacity = faults.len() < MAX_FAULT_COUNT || fault_action > FaultAction::Warn;
        if fault_action >= FaultAction::Warn
            && has_capacity
            && !faults
                .iter()
                .any(|fault| is_same(fault) && !fault.is_pending_verification)
        {
            self.health.resolve_faults(is_same);
            // The API server truncates timestamps to seconds.
            let since =
                Time(Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default());
            self.health.faults.push(Fault {
                code: fault_code,
                action: fault_action,
                since,
                detail,
                partition,
                is_pending_verification: false,
            });
        }
    }

    /// Updates the faults from the result of one poll.
    pub fn apply_poll_result(&mut self, detected_faults: Vec<DetectedFault>) {
        let is_unreachable = detected_faults
            .iter()
            .any(|detected| detected.fault_code.prevents_polling());
        let needs_reboot = detected_faults
            .iter()
            .any(|detected| detected.fault_code == FaultCode::REBOOT_NEEDED);
        let is_resolved = |fault: &Fault| {
            let is_detectable =
                !is_unreachable || fault.code.prevents_polling() && !fault.needs_repair();
            fault.code.is_polled()
                && is_detectable
                && !(needs_reboot && MASKED_BY_REBOOT.contains(&fault.code))
                && detected_faults
                    .iter()
                    .all(|detected| detected.fault_code != fault.code)
        };
        let implies_reset = |fault: &Fault| {
            is_resolved(fault)
                && !fault.is_pending_verification
                && CLEARED_BY_RESET.contains(&fault.code)
        };
        if self.health.faults.iter().any(implies_reset)
            && detected_faults
                .iter()
                .all(|detected| detected.fault_code.get_default_action() < FaultAction::Reset)
        {
            self.mark_faults_reset(|fault_code| !fault_code.is_synthetic());
        }
        self.health
            .resolve_faults(|fault| is_resolved(fault) && !fault.needs_repair());
        self.health
            .faults
            .iter_mut()
            .for_each(|fault| fault.is_pending_verification |= is_resolved(fault));
        for DetectedFault { fault_code, detail } in detected_faults {
            // Registration can go from pending to failed within one fault.
            if fault_code == FaultCode::FABRIC
                && let Some(fault) = self
                    .health
                    .faults
                    .iter_mut()
                    .find(|fault| fault.code == fault_code)
            {
                fault.detail.clone_from(&detail);
            }
            self.raise_fault(fault_code, detail, None);
        }
    }

    /// Records a reset for the faults that match `predicate`. A fault that needs repair remains
    /// until a verification passes.
    pub fn mark_faults_reset(&mut self, predicate: impl Fn(&FaultCode) -> bool) {
        self.health.resolve_faults(|fault| {
            predicate(&fault.code) && !fault.needs_repair() && !fault.code.is_polled()
        });
        self.health.faults.iter_mut().for_each(|fault| {
            fault.is_pending_verification |= predicate(&fault.code) && fault.needs_repair()
        });
    }

    pub fn apply_admin_requests(&mut self, requested: AdminRequests) {
        let served = std::mem::replace(&mut self.health.observed_requests, requested);
        for (requested, served, fault_code) in [
            (requested.repair, served.repair, FaultCode::REQUESTED),
            (requested.drill, served.drill, FaultCode::DRILL),
        ] {
            match requested {
                Some(_) if requested != served => self.raise_fault(fault_code, String::new(), None),
                Some(_) => {}
                None => self.health.resolve_faults(|fault| fault.code == fault_code),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_faults(fault_codes: &[FaultCode]) -> Vec<DetectedFault> {
        fault_codes
            .iter()
            .map(|fault_code| fault_code.clone().into())
            .collect()
    }

    fn list_active_faults(record: &HealthRecord) -> Vec<&str> {
        record
            .health
            .faults
            .iter()
            .filter(|fault| !fault.is_pending_verification)
            .map(|fault| fault.code.as_str())
            .collect()
    }

    fn build_record_with_xid(number: u32) -> HealthRecord {
        let mut record = HealthRecord::default();
        record.raise_fault(FaultCode::from_xid(number), String::new(), None);
        record
    }

    #[test]
    fn xid_survives_a_clean_poll_and_a_later_xid() {
        let mut record = build_record_with_xid(119);
        record.raise_fault(FaultCode::from_xid(13), String::new(), None);
        record.apply_poll_result(build_faults(&[FaultCode::HUNG]));
        record.apply_poll_result(build_faults(&[]));
        assert_eq!(list_active_faults(&record), ["xid-119"]);
    }

    #[test]
    fn gpu_that_returns_to_the_bus_is_pending_verification() {
        let mut record = build_record_with_xid(79);
        record.apply_poll_result(build_faults(&[FaultCode::OFF_BUS]));
        record.apply_poll_result(build_faults(&[FaultCode::UNREADABLE]));
        assert_eq!(
            list_active_faults(&record),
            ["xid-79", "off-bus", "unreadable"]
        );
        record.apply_poll_result(build_faults(&[]));
        assert_eq!(
            (
                list_active_faults(&record).len(),
                record.health.list_faults_to_repair().count()
            ),
            (0, 2)
        );
    }

    #[test]
    fn fault_that_persists_after_a_reset_is_active_again() {
        let mut record = build_record_with_xid(48);
        record.apply_poll_result(build_faults(&[FaultCode::REMAP_FAILED, FaultCode::ECC]));
        record.mark_faults_reset(|_| true);
        record.apply_poll_result(build_faults(&[FaultCode::REMAP_FAILED]));
        assert_eq!(list_active_faults(&record), ["remap-failed"]);
    }

    #[test]
    fn request_applies_once_per_id_and_is_cancelled_by_removal() {
        let mut record = HealthRecord::default();
        let drill = |number| AdminRequests {
            drill: number,
            ..AdminRequests::default()
        };
        record.apply_admin_requests(drill(Some(1)));
        record.health.resolve_faults(|_| true);
        record.apply_admin_requests(drill(Some(1)));
        assert!(record.health.faults.is_empty());
        record.apply_admin_requests(drill(Some(2)));
        assert_eq!(list_active_faults(&record), ["drill"]);
        record.apply_admin_requests(drill(None));
        assert!(record.health.faults.is_empty());
    }

    #[test]
    fn node_wide_reboot_action_does_not_clear_a_gpus_own_faults() {
        let mut record = build_record_with_xid(119);
        record.apply_poll_result(build_faults(&[FaultCode::REBOOT_NEEDED]));
        record.apply_poll_result(build_faults(&[]));
        assert_eq!(list_active_faults(&record), ["xid-119"]);

        record.apply_poll_result(build_faults(&[FaultCode::RESET_NEEDED]));
        record.apply_poll_result(build_faults(&[FaultCode::REBOOT_NEEDED]));
        assert_eq!(
            list_active_faults(&record),
            ["xid-119", "reset-needed", "reboot-needed"]
        );
    }
}
