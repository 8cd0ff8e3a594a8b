//! Calibrates event timings against NVML's per-process utilization.
//!
//! The time between two events includes other processes' time slices, and overlapping streams count
//! twice. Sampling also misses some launches. NVML reports the process's real GPU time, but
//! coarsely and late. So events decide when to debit, and NVML corrects the total and sets the
//! scale factor. Without NVML samples, event timings count in full.

use crate::{budget::Budget, nvml::UtilizationSample, os};

const MIN_SCALE_FACTOR: f64 = 1.0 / 16.0;
/// The weight of each NVML sample in the moving averages.
const SMOOTHING_FACTOR: f64 = 0.25;
/// A larger excess would be credited as a burst when the other processes go idle.
const MAX_EXCESS_DEBIT_NS: f64 = 150e6;
/// NVML samples at least once a second.
const SAMPLE_TIMEOUT_US: u64 = 1_500_000;

#[derive(Default)]
pub struct Calibration {
    /// One minus the scale factor that converts measured time to debited time.
    scale_reduction: f64,
    /// The Unix time of the last NVML sample. `None` while the process is idle.
    last_sample_us: Option<u64>,
    /// The totals since that sample, and their values at the background thread's last poll.
    current_period: PeriodTotals,
    period_at_last_poll: PeriodTotals,
    last_poll_us: u64,
    /// Moving averages, per sample, of the time measured by events and the time reported by NVML.
    measured_ns: f64,
    utilized_ns: f64,
    excess_debit_ns: f64,
    /// Time measured since the last sample but not debited, because it may be other processes' time
    /// slices.
    unattributed_ns: f64,
}

#[derive(Clone, Copy, Default)]
struct PeriodTotals {
    measured_ns: f64,
    scaled_ns: f64,
}

pub struct Debit {
    pub amount_ns: f64,
    /// The CLOCK_MONOTONIC time at which the launch may start.
    pub start_ns: u64,
}

impl Calibration {
    /// Debits `estimated_ns`, scaled, before a launch.
    pub fn debit_estimate(&mut self, budget: &Budget, estimated_ns: u64, now_ns: u64) -> Debit {
        if self.last_sample_us.is_none() {
            self.last_poll_us = *self.last_sample_us.insert(os::unix_now_us());
        }
        let amount_ns = estimated_ns as f64 * (1.0 - self.scale_reduction);
        Debit {
            amount_ns,
            start_ns: budget.debit_gpu_time(amount_ns as i64, now_ns),
        }
    }

    /// Debits or credits the difference between `measured_ns`, scaled, and the earlier
    /// `debited_ns`.
    pub fn correct_estimate(
        &mut self,
        budget: &Budget,
        debited_ns: f64,
        measured_ns: u64,
        unattributed_ns: u64,
    ) {
        let scaled_ns = measured_ns as f64 * (1.0 - self.scale_reduction);
        self.current_period = PeriodTotals {
            measured_ns: self.current_period.measured_ns + measured_ns as f64,
            scaled_ns: self.current_period.scaled_ns + scaled_ns,
        };
        self.unattributed_ns += unattributed_ns as f64;
        budget.debit_gpu_time((scaled_ns - debited_ns) as i64, os::monotonic_now_ns());
    }

    pub fn last_sample_us(&self) -> Option<u64> {
        self.last_sample_us
    }

    /// Corrects the debited total by `sample`. `pending_age_ns` is the age of the oldest incomplete
    /// launch.
    pub fn apply_sample(
        &mut self,
        budget: &Budget,
        sample: Option<UtilizationSample>,
        pending_age_ns: u64,
    ) {
        let now_us = os::unix_now_us();
        let last_sample_us = self.last_sample_us.unwrap_or_default();
        match sample {
            Some(sample) => self.update_scale_factor(sample, last_sample_us, now_us),
            None if now_us.abs_diff(last_sample_us) > SAMPLE_TIMEOUT_US => {
                return self.flush(budget);
            }
            None => {}
        }
        let credit_ns = self
            .excess_debit_ns
            .clamp(0.0, budget.get_max_credit_ns(os::monotonic_now_ns()) as f64);
        let correction_ns = (-self.excess_debit_ns - pending_age_ns as f64).max(0.0) - credit_ns;
        budget.debit_gpu_time(correction_ns as i64, os::monotonic_now_ns());
        self.excess_debit_ns = MAX_EXCESS_DEBIT_NS.min(self.excess_debit_ns + correction_ns);
        self.period_at_last_poll = self.current_period;
        self.last_poll_us = now_us;
    }

    /// Debits the unattributed time and resets the calibration, when no further sample is expected.
    pub fn flush(&mut self, budget: &Budget) {
        let Self {
            last_sample_us: Some(last_sample_us),
            unattributed_ns,
            ..
        } = core::mem::take(self)
        else {
            return;
        };
        budget.debit_gpu_time(
            unattributed_ns.min(os::unix_now_us().saturating_sub(last_sample_us) as f64 * 1e3)
                as i64,
            os::monotonic_now_ns(),
        );
    }

    fn update_scale_factor(&mut self, sample: UtilizationSample, last_sample_us: u64, now_us: u64) {
        // The percentage may have been rounded down.
        let utilized_ns = (f64::from(sample.percent) + 0.5) / 100.0
            * (sample.timestamp_us - last_sample_us) as f64
            * 1e3;
        let PeriodTotals {
            measured_ns,
            scaled_ns,
        } = self.end_period(sample.timestamp_us, now_us);
        self.measured_ns += SMOOTHING_FACTOR * (measured_ns - self.measured_ns);
        self.utilized_ns += SMOOTHING_FACTOR * (utilized_ns - self.utilized_ns);
        self.scale_reduction =
            1.0 - (self.utilized_ns / self.measured_ns.max(1.0)).clamp(MIN_SCALE_FACTOR, 1.0);
        self.excess_debit_ns = self.excess_debit_ns + scaled_ns - utilized_ns;
        self.unattributed_ns = 0.0;
    }

    /// Removes and returns the totals up to `end_us`, interpolated between the last poll and
    /// `now_us`.
    fn end_period(&mut self, end_us: u64, now_us: u64) -> PeriodTotals {
        let fraction = (end_us.saturating_sub(self.last_poll_us) as f64
            / now_us.saturating_sub(self.last_poll_us).max(1) as f64)
            .min(1.0);
        let previous_period = self.period_at_last_poll;
        let current_period = self.current_period;
        let ended_period = PeriodTotals {
            measured_ns: previous_period.measured_ns
                + fraction * (current_period.measured_ns - previous_period.measured_ns),
            scaled_ns: previous_period.scaled_ns
                + fraction * (current_period.scaled_ns - previous_period.scaled_ns),
        };
        self.current_period = PeriodTotals {
            measured_ns: current_period.measured_ns - ended_period.measured_ns,
            scaled_ns: current_period.scaled_ns - ended_period.scaled_ns,
        };
        self.last_sample_us = Some(end_us);
        ended_period
    }
}
