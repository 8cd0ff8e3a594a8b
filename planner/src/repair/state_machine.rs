//! The state machine of one GPU's repair. All its state is in the GpuNode.

use std::time::Duration;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kerf_api::health::{
    FaultAction, FaultCode, Health, HealthRules, HealthState, OperationResult, OperationStatus,
    Repair, RepairStep,
};

const REPAIR_HISTORY_WINDOW: Duration = Duration::from_secs(24 * 3600);
/// After this many consecutive failed resets, the repair requests a reboot.
const MAX_FAILED_RESETS: u32 = 2;
const MIN_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

/// The next step of a repair, and the message to store with it.
struct StepChange {
    step: RepairStep,
    message: String,
}

impl StepChange {
    fn new(step: RepairStep, message: impl Into<String>) -> Self {
        Self {
            step,
            message: message.into(),
        }
    }
}

pub struct RepairInput<'a> {
    pub health: &'a Health,
    pub rules: &'a HealthRules,
    /// The number of devices allocated on the GPU. `eviction_count` of them require eviction.
    pub claim_count: usize,
    pub eviction_count: usize,
    pub is_breaker_open: bool,
    /// Whether the concurrency limit allows this repair to be active.
    pub may_be_active: bool,
    pub now: Timestamp,
}

impl RepairInput<'_> {
    fn is_requested(&self) -> bool {
        self.health
            .has_fault(|fault_code| *fault_code == FaultCode::REQUESTED)
    }

    /// Whether any fault is specific to this GPU, unlike a synthetic fault or a node-wide reboot
    /// request.
    fn has_own_fault(&self) -> bool {
        self.health
            .list_faults_to_repair()
            .any(|fault| !fault.code.is_synthetic() && !fault.is_node_wide())
    }

    fn is_treated(&self) -> bool {
        self.health
            .list_faults_to_repair()
            .all(|fault| fault.is_pending_verification)
    }

    fn needs_remedy(&self, fault_action: FaultAction) -> bool {
        self.health
            .list_faults_to_repair()
            .any(|fault| fault.action == fault_action && !fault.is_pending_verification)
    }

    /// Returns why evictions, resets and reboots are blocked, if they are.
    pub fn find_blocking_reason(&self) -> Option<&'static str> {
        match () {
            () if self.health.has_fault(FaultCode::is_intentional) => {
                Some("its repair is suspended while it is drained, unbound or contested")
            }
            () if self.is_requested() => None,
            () if self.rules.report_only == Some(true) => {
                Some("its policy is reportOnly; `kubectl kerf repair` overrides that")
            }
            () if self.is_breaker_open => Some(
                "many GPUs have failed together, so repairs have stopped; find the common cause with `kubectl kerf gpus -o wide`, then run `kubectl kerf repair` for each",
            ),
            () => None,
        }
    }

    pub fn needs_reboot(&self, repair: &Repair) -> bool {
        let is_needed = self.needs_remedy(FaultAction::Reboot)
            || repair.failed_reset_count >= MAX_FAILED_RESETS && !self.is_treated();
        is_needed && self.find_blocking_reason().is_none() && repair.step != RepairStep::Retired
    }

    pub fn compute_next_repair(&self, previous: Option<&Repair>) -> Option<Repair> {
        let needs_repair = self.health.list_faults_to_repair().next().is_some();
        let mut repair = match previous {
            Some(previous) => previous.clone(),
            None if needs_repair => self.build_initial_repair(),
            None => return None,
        };
        let outcome = self
            .health
            .last_operation
            .as_ref()
            .filter(|outcome| outcome.operation_id == repair.operation_id);
        let StepChange { step, message } = match (repair.step, outcome) {
            (RepairStep::Returned, _) if !needs_repair => return Some(repair),
            (RepairStep::Returned, _) => self.quarantine(&mut repair),
            (RepairStep::Retired, _)
                if self.is_requested()
                    && self.health.observed_requests.repair != repair.request =>
            {
                repair.attempts.clear();
                self.quarantine(&mut repair)
            }
            (RepairStep::Retired, _) => return Some(repair),
            (RepairStep::Verifying, Some(_)) if !needs_repair => StepChange::new(
                RepairStep::Returned,
                "it passed its check, and is back in service",
            ),
            _ if !needs_repair => {
                StepChange::new(RepairStep::Returned, "it no longer needs repair")
            }
            (RepairStep::Verifying, None)
                if self.health.is_waiting_for_fabric()
                    && !self.health.has_fault(FaultCode::is_intentional) =>
            {
                let message = "its check waits until it is registered with the NVSwitch fabric; \
                               check nvidia-fabricmanager on the node";
                StepChange::new(RepairStep::Verifying, message)
            }
            (RepairStep::Resetting | RepairStep::Verifying, None)
                if !self.health.has_fault(FaultCode::is_intentional) =>
            {
                return Some(repair);
            }
            (RepairStep::Resetting, Some(outcome)) => {
                self.handle_reset_result(&mut repair, outcome)
            }
            (RepairStep::Verifying, Some(outcome)) => self.back_off(
                &mut repair,
                format!("it failed its check: {}", outcome.message),
            ),
            (RepairStep::AwaitingReboot, _)
                if self.health.reload_count != repair.reload_count && !self.is_treated() =>
            {
                self.count_try(&mut repair);
                self.back_off(
                    &mut repair,
                    format!("the reboot did not help: {}", self.health.describe_state()),
                )
            }
            _ => match self.choose_next_step(&repair) {
                Some(next) => next,
                None => return Some(repair),
            },
        };
        Some(self.enter_step(repair, step, message))
    }

    fn build_initial_repair(&self) -> Repair {
        Repair {
            step: RepairStep::Returned,
            since: self.build_timestamp(Duration::ZERO),
            message: String::new(),
            operation_id: 0,
            attempts: Vec::new(),
            failed_reset_count: 0,
            not_before: None,
            reload_count: 0,
            request: None,
        }
    }

    /// Returns `now + delay`, truncated to the whole seconds that the API server stores.
    fn build_timestamp(&self, delay: Duration) -> Time {
        Time(Timestamp::from_second((self.now + delay).as_second()).unwrap_or_default())
    }

    fn enter_step(&self, mut repair: Repair, step: RepairStep, message: String) -> Repair {
        if step != repair.step {
            if matches!(step, RepairStep::Resetting | RepairStep::Verifying) {
                repair.operation_id = repair.operation_id.max(
                    self.health
                        .last_operation
                        .as_ref()
                        .map_or(0, |outcome| outcome.operation_id),
                ) + 1;
            }
            if step == RepairStep::Verifying {
                self.count_try(&mut repair);
            }
            repair.since = self.build_timestamp(Duration::ZERO);
            repair.reload_count = self.health.reload_count;
            repair.request = self.health.observed_requests.repair;
        }
        Repair {
            step,
            message,
            ..repair
        }
    }

    /// Only the GPU's own faults count towards `maxRepairs`.
    fn count_try(&self, repair: &mut Repair) {
        repair.attempts.extend(
            self.has_own_fault()
                .then(|| self.build_timestamp(Duration::ZERO)),
        );
    }

    fn quarantine(&self, repair: &mut Repair) -> StepChange {
        repair
            .attempts
            .retain(|tried| tried.0 + REPAIR_HISTORY_WINDOW > self.now);
        repair.failed_reset_count = 0;
        self.back_off(repair, self.health.describe_state())
    }

    fn back_off(&self, repair: &mut Repair, message: String) -> StepChange {
        let retry_time = repair
            .attempts
            .last()
            .map(|last| Time(last.0 + self.rules.get_backoff(repair.attempts.len())));
        repair.not_before = retry_time.filter(|retry_time| {
            retry_time.0 > self.now && self.has_own_fault() && !self.is_requested()
        });
        let backoff_note = repair.not_before.as_ref().map(|retry_time| {
            format!(
                "; it has failed before, so its repair waits until {}",
                retry_time.0
            )
        });
        StepChange::new(
            RepairStep::Quarantined,
            message + &backoff_note.unwrap_or_default(),
        )
    }

    fn handle_reset_result(
        &self,
        repair: &mut Repair,
        OperationStatus {
            result, message, ..
        }: &OperationStatus,
    ) -> StepChange {
        match result {
            OperationResult::Done => {
                repair.failed_reset_count = 0;
                StepChange::new(
                    RepairStep::Verifying,
                    "it has been reset, and is being checked",
                )
            }
            OperationResult::Blocked => {
                let first_fault_time = self
                    .health
                    .list_faults_to_repair()
                    .map(|fault| fault.since.0)
                    .min()
                    .unwrap_or(self.now);
                let delay = (self.now.duration_since(first_fault_time).unsigned_abs() / 4)
                    .clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
                repair.not_before = Some(self.build_timestamp(delay));
                StepChange::new(
                    RepairStep::Quarantined,
                    format!(
                        "it cannot be reset while {message}; stop that, and the repair resumes"
                    ),
                )
            }
            OperationResult::Failed if self.is_treated() => StepChange::new(
                RepairStep::Verifying,
                format!("it could not be reset, and is being checked as it is: {message}"),
            ),
            OperationResult::Failed => {
                repair.failed_reset_count += 1;
                let is_last = repair.failed_reset_count >= MAX_FAILED_RESETS;
                repair.not_before =
                    (!is_last).then(|| self.build_timestamp(self.rules.get_backoff(1)));
                StepChange::new(
                    RepairStep::Quarantined,
                    format!("it could not be reset: {message}"),
                )
            }
        }
    }

    /// Chooses a step while the driver has no operation in progress. `None` leaves `repair`
    /// unchanged.
    fn choose_next_step(&self, repair: &Repair) -> Option<StepChange> {
        let stay_quarantined = |reason: &str| {
            Some(StepChange::new(
                RepairStep::Quarantined,
                format!("{}; {reason}", self.health.describe_state()),
            ))
        };
        let has_backoff_elapsed = repair
            .not_before
            .as_ref()
            .is_none_or(|retry_time| retry_time.0 <= self.now)
            || self.health.observed_requests.repair != repair.request;
        let needs_replacement = self.needs_remedy(FaultAction::Replace)
            && !(self.is_requested() && repair.attempts.is_empty());
        let exceeds_repair_limit =
            repair.attempts.len() >= self.rules.get_max_repairs() && self.has_own_fault();
        let blocking_reason = self.find_blocking_reason();
        let concurrency_message = "it waits for other repairs to finish";
        match blocking_reason {
            None if self.eviction_count > 0 && !self.may_be_active => {
                stay_quarantined(concurrency_message)
            }
            None if self.eviction_count > 0 => Some(StepChange::new(
                RepairStep::Draining,
                format!("{}; evicting its pods", self.health.describe_state()),
            )),
            Some(reason) if self.health.has_fault(FaultCode::is_intentional) => {
                stay_quarantined(reason)
            }
            _ if needs_replacement || exceeds_repair_limit => {
                let reason = if needs_replacement {
                    "a reset cannot fix that fault".into()
                } else {
                    format!("it has had {} repairs in a day", repair.attempts.len())
                };
                Some(StepChange::new(
                    RepairStep::Retired,
                    format!(
                        "{}; {reason}; replace the card, or try again with `kubectl kerf repair`",
                        self.health.describe_state()
                    ),
                ))
            }
            _ if !has_backoff_elapsed && repair.step == RepairStep::Quarantined => None,
            _ if !has_backoff_elapsed => {
                stay_quarantined("it has failed before, so its repair waits")
            }
            _ if self.is_treated() => Some(StepChange::new(
                RepairStep::Verifying,
                "it has been reinitialized, and is being checked",
            )),
            _ if self.needs_reboot(repair) => Some(StepChange::new(
                RepairStep::AwaitingReboot,
                format!(
                    "{}; reboot the node, and it will be checked and returned",
                    self.health.describe_state()
                ),
            )),
            Some(reason) => stay_quarantined(reason),
            None if self.claim_count > 0 && self.health.state == HealthState::Degraded => {
                stay_quarantined(
                    "its other memory slices stay in service unless it is cordoned, and it will be reset when the pods that use it have finished",
                )
            }
            None if self.claim_count > 0 => {
                stay_quarantined("it will be reset when the pods that use it have finished")
            }
            None if !self.may_be_active => stay_quarantined(concurrency_message),
            None => Some(StepChange::new(
                RepairStep::Resetting,
                "it has no pods, and is being reset",
            )),
        }
    }
}
