//! Limits the search time of each namespace per cycle, so that one tenant's claims cannot delay
//! another's.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

/// A namespace that keeps exhausting its budget gets one more `base_budget` after each this many
/// cycles.
const CYCLES_PER_INCREMENT: u32 = 20;
const MAX_BUDGET_MULTIPLIER: u32 = 10;
/// An uninterruptible step can overrun the maximum budget. The namespace is then suspended for this
/// multiple of the overrun.
const OVERRUN_PENALTY_FACTOR: u32 = 10;

pub struct TimeBudgets {
    /// Per namespace and cycle. `None` is unlimited.
    base_budget: Option<Duration>,
    usages: HashMap<Arc<str>, BudgetUsage>,
}

#[derive(Default)]
struct BudgetUsage {
    spent: Duration,
    is_budget_exhausted: bool,
    exhausted_cycle_count: u32,
    suspended_until: Option<Instant>,
}

impl TimeBudgets {
    pub fn new(base_budget: Option<Duration>) -> Self {
        Self {
            base_budget,
            usages: HashMap::new(),
        }
    }

    /// Returns the deadline for work that starts at `now`, which is `now` if the budget of
    /// `namespace` is exhausted.
    pub fn get_deadline(&self, namespace: &str, now: Instant) -> Option<Instant> {
        let base_budget = self.base_budget?;
        Some(match self.usages.get(namespace) {
            None => now + base_budget,
            Some(usage) if usage.suspended_until.is_some_and(|until| until > now) => now,
            Some(BudgetUsage {
                spent,
                exhausted_cycle_count,
                ..
            }) => {
                now + (base_budget
                    * MAX_BUDGET_MULTIPLIER.min(1 + exhausted_cycle_count / CYCLES_PER_INCREMENT))
                .saturating_sub(*spent)
            }
        })
    }

    pub fn record_usage(
        &mut self,
        namespace: &Arc<str>,
        elapsed: Duration,
        is_budget_exhausted: bool,
    ) {
        let usage = self.usages.entry(namespace.clone()).or_default();
        usage.spent += elapsed;
        usage.is_budget_exhausted |= is_budget_exhausted;
    }

    pub fn start_cycle(&mut self, now: Instant) {
        let max_usage = self
            .base_budget
            .map(|base_budget| base_budget * 2 * MAX_BUDGET_MULTIPLIER);
        self.usages.retain(|_, usage| {
            let BudgetUsage {
                spent,
                is_budget_exhausted,
                exhausted_cycle_count,
                suspended_until,
            } = std::mem::take(usage);
            let suspension_end = max_usage
                .and_then(|max_usage| spent.checked_sub(max_usage))
                .map(|overrun| now + overrun * OVERRUN_PENALTY_FACTOR);
            usage.suspended_until = suspension_end
                .or(suspended_until)
                .filter(|until| *until > now);
            usage.exhausted_cycle_count = exhausted_cycle_count.saturating_add(1);
            is_budget_exhausted || usage.suspended_until.is_some()
        });
    }
}
