//! Delays, times and debits the launches on one GPU.

use alloc::{collections::VecDeque, vec::Vec};
use core::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::{
    calibration::Calibration,
    kernel_costs::{Kernel, LaunchEstimate, update_moving_average},
};
use crate::{
    budget::Budget,
    cuda::{Context, Event, NOT_READY, Stream, StreamOwner, with_relaxed_capture},
    interpose::{DriverResult, call_with_output},
    nvml, os,
    process::{LimitedGpu, ProcessState},
};

/// Bounds how far a process runs ahead of the GPU, and so how much it can queue on a wrong
/// estimate.
const MAX_QUEUED_NS: u64 = os::to_nanos(Duration::from_millis(20));
const MAX_QUEUED_LAUNCHES: u64 = 256;
/// A kernel that has never been timed counts as this many launches.
const UNKNOWN_KERNEL_WEIGHT: u64 = 16;
/// Queued work may depend on the launch that is waiting, so the wait needs a timeout.
const QUEUE_WAIT_TIMEOUT_NS: u64 = os::to_nanos(Duration::from_millis(200));
const MAX_PREEMPTION_NS: u64 = os::to_nanos(Duration::from_millis(20));
/// A launch call that takes longer than this has loaded or compiled its kernel.
const SLOW_CALL_THRESHOLD_NS: u64 = os::to_nanos(Duration::from_micros(200));

imports! { CUDA, resolve_imports:
    fn cuEventCreate(event: &mut Event, flags: u32);
    fn cuEventDestroy_v2(event: Event);
    fn cuEventElapsedTime(milliseconds: &mut f32, start: Event, end: Event);
    fn cuEventQuery(event: Event);
    fn cuEventRecord(event: Event, stream: Stream);
}

#[derive(Default)]
pub struct LaunchThrottle {
    pending_launches: VecDeque<TimedLaunch>,
    free_events: Vec<EventPair>,
    /// The estimate for a kernel that has never been timed.
    default_cost_ns: u64,
    calibration: Calibration,
}

#[derive(Clone, Copy)]
struct EventPair {
    context: Context,
    start: Event,
    end: Event,
}

struct TimedLaunch {
    events: EventPair,
    kernel: Kernel,
    launch_count: u64,
    is_known: bool,
    /// The expected duration, and the amount debited for it after calibration.
    estimated_ns: u64,
    debited_ns: f64,
    /// The time between the events in which the GPU was waiting for the launch call.
    idle_ns: u64,
    start_ns: u64,
}

/// A timed launch whose start event is recorded and whose end event is not.
pub struct LaunchTimer {
    gpu: &'static LimitedGpu,
    stream: Stream,
    launch: TimedLaunch,
}

/// Blocks until `kernel` may be launched on `stream`. Returns `None`, without blocking, if the
/// stream is being captured or its GPU has no compute limit.
#[cold]
pub fn begin_timed_launch(
    process: &'static ProcessState,
    kernel: Kernel,
    stream: Stream,
) -> DriverResult<Option<LaunchTimer>> {
    if !stream.executes_work() {
        return Ok(None);
    }
    let StreamOwner { context, device } = stream.get_owner()?;
    let Some(gpu) = process
        .find_gpu(device)?
        .filter(|gpu| gpu.budget.has_compute_limit())
    else {
        kernel.mark_unlimited();
        return Ok(None);
    };
    with_relaxed_capture(|| {
        gpu.wait_for_queue(|throttle| throttle.is_queue_full(kernel));
        let now_ns = os::monotonic_now_ns();
        let LaunchEstimate {
            launch_count,
            cost_ns,
            evicted_cost_ns,
        } = kernel.estimate_launch(now_ns);
        let (launch, allowed_start_ns) = gpu.throttle.with(|throttle| {
            let estimated_ns = launch_count * cost_ns.unwrap_or(throttle.default_cost_ns);
            let debit = throttle
                .calibration
                .debit_estimate(&gpu.budget, estimated_ns, now_ns);
            if evicted_cost_ns > 0 {
                throttle
                    .calibration
                    .correct_estimate(&gpu.budget, 0.0, evicted_cost_ns, 0);
            }
            let build_launch = |events| TimedLaunch {
                events,
                kernel,
                launch_count,
                is_known: cost_ns.is_some(),
                estimated_ns,
                debited_ns: debit.amount_ns,
                idle_ns: 0,
                start_ns: now_ns,
            };
            (
                throttle.acquire_events(context).map(build_launch),
                debit.start_ns,
            )
        });
        let launch = launch?;
        let start_ns = if allowed_start_ns > now_ns {
            gpu.budget
                .wait_for_start_time(allowed_start_ns, launch.debited_ns as i64)
        } else {
            now_ns
        };
        cuEventRecord(launch.events.start, stream)?;
        Ok(Some(LaunchTimer {
            gpu,
            stream,
            launch: TimedLaunch { start_ns, ..launch },
        }))
    })
}

impl LaunchTimer {
    #[cold]
    pub fn stop(self) {
        let Self {
            gpu,
            stream,
            mut launch,
        } = self;
        let call_duration_ns = os::monotonic_now_ns().saturating_sub(launch.start_ns);
        if call_duration_ns > SLOW_CALL_THRESHOLD_NS && launch.is_first_launch_on_idle_gpu() {
            launch.idle_ns = call_duration_ns;
        }
        if cuEventRecord(launch.events.end, stream).is_ok() {
            gpu.throttle
                .with(|throttle| throttle.pending_launches.push_back(launch));
        }
    }
}

impl TimedLaunch {
    fn is_first_launch_on_idle_gpu(&self) -> bool {
        !self.is_known && with_relaxed_capture(|| cuEventQuery(self.events.start)).is_ok()
    }
}

impl LaunchThrottle {
    /// Always allows two pending launches, so that the GPU does not idle between them.
    fn is_queue_full(&self, next_kernel: Kernel) -> bool {
        let get_weight = |launch: &TimedLaunch| match launch {
            TimedLaunch { is_known: true, .. } => launch.launch_count,
            TimedLaunch { kernel, .. } if kernel.key == next_kernel.key => MAX_QUEUED_LAUNCHES / 2,
            _ => UNKNOWN_KERNEL_WEIGHT,
        };
        self.pending_launches.len() >= 2
            && (self.pending_launches.iter().map(get_weight).sum::<u64>() >= MAX_QUEUED_LAUNCHES
                || self
                    .pending_launches
                    .iter()
                    .map(|launch| launch.estimated_ns)
                    .sum::<u64>()
                    >= MAX_QUEUED_NS)
    }

    fn acquire_events(&mut self, context: Context) -> DriverResult<EventPair> {
        if let Some(index) = self
            .free_events
            .iter()
            .rposition(|events| events.context == context)
        {
            return Ok(self.free_events.swap_remove(index));
        }
        let create_event = || call_with_output(|event| cuEventCreate(event, 0));
        context.with_current(|| {
            Ok(EventPair {
                context,
                start: create_event()?,
                end: create_event()?,
            })
        })
    }

    /// Debits the completed launches. Without `scan_all`, stops at the first incomplete one.
    fn collect_completed(&mut self, budget: &Budget, scan_all: bool) {
        let mut index = 0;
        while let Some(EventPair { start, end, .. }) =
            self.pending_launches.get(index).map(|launch| launch.events)
        {
            match cuEventQuery(end).and_then(|()| {
                call_with_output(|elapsed_ms| cuEventElapsedTime(elapsed_ms, start, end))
            }) {
                Err(NOT_READY) if scan_all => index += 1,
                Err(NOT_READY) => break,
                result => {
                    let Some(launch) = self.pending_launches.remove(index) else {
                        break;
                    };
                    self.free_events.push(launch.events);
                    if let Ok(milliseconds) = result {
                        self.debit_measured_time(budget, &launch, (milliseconds * 1e6) as u64);
                    }
                }
            }
        }
    }

    /// Part of an unusually long `elapsed_ns` may be other processes' time slices, so it is
    /// recorded as unattributed.
    fn debit_measured_time(&mut self, budget: &Budget, launch: &TimedLaunch, elapsed_ns: u64) {
        if launch.idle_ns > 0 {
            return self.calibration.correct_estimate(
                budget,
                launch.debited_ns,
                elapsed_ns.saturating_sub(launch.idle_ns),
                0,
            );
        }
        let typical_ns = launch.kernel.record_duration(elapsed_ns);
        let measured_ns = launch.launch_count * typical_ns
            + (elapsed_ns - typical_ns).saturating_sub(MAX_PREEMPTION_NS);
        self.default_cost_ns = update_moving_average(self.default_cost_ns, typical_ns);
        self.calibration.correct_estimate(
            budget,
            launch.debited_ns,
            measured_ns,
            launch.launch_count * elapsed_ns - measured_ns,
        );
    }
}

impl LimitedGpu {
    fn wait_for_queue(&self, predicate: impl Fn(&LaunchThrottle) -> bool) {
        let should_wait = |scan_all| {
            self.throttle.with(|throttle| {
                throttle.collect_completed(&self.budget, scan_all);
                predicate(throttle)
            })
        };
        if !should_wait(false) {
            return;
        }
        let start_ns = os::monotonic_now_ns();
        while should_wait(true) && os::monotonic_now_ns() - start_ns < QUEUE_WAIT_TIMEOUT_NS {
            os::sleep(Duration::from_nanos(
                ((os::monotonic_now_ns() - start_ns) / 4).min(1_000_000),
            ));
        }
    }

    /// Debits all outstanding GPU time at exit. Otherwise short-lived processes would evade the
    /// limit.
    pub fn flush_gpu_time(&self) {
        self.debit_completed_launches();
        self.throttle
            .with(|throttle| throttle.calibration.flush(&self.budget));
    }

    fn debit_completed_launches(&self) {
        if self.budget.has_compute_limit() {
            with_relaxed_capture(|| {
                self.throttle
                    .with(|throttle| throttle.collect_completed(&self.budget, true))
            });
        }
    }

    /// Must be called before a context is destroyed, because that invalidates its events.
    pub fn destroy_events(&self) {
        with_relaxed_capture(|| {
            self.wait_for_queue(|throttle| !throttle.pending_launches.is_empty());
            self.throttle.with(
                |LaunchThrottle {
                     pending_launches,
                     free_events,
                     ..
                 }| {
                    for EventPair { start, end, .. } in pending_launches
                        .drain(..)
                        .map(|launch| launch.events)
                        .chain(free_events.drain(..))
                    {
                        let _ = cuEventDestroy_v2(start).and(cuEventDestroy_v2(end));
                    }
                },
            );
        });
    }

    /// Debits completed launches and applies NVML's latest sample. The background thread calls
    /// this.
    pub fn poll_gpu_time(&self) {
        self.debit_completed_launches();
        let Some(since_us) = self
            .throttle
            .with(|throttle| throttle.calibration.last_sample_us())
        else {
            return;
        };
        let pid = self.nvml_pid.load(Relaxed);
        let samples = nvml::NvmlDevice::find(&self.uuid_text)
            .and_then(|device| device.list_utilization_samples(since_us))
            .unwrap_or_default();
        // This process's percentage may round to zero, but a list with only zeros is invalid.
        let is_valid = pid != 0 && samples.iter().any(|sample| sample.percent > 0);
        let own_samples = samples
            .into_iter()
            .filter(|sample| is_valid && sample.pid == pid && sample.timestamp_us > since_us);
        self.throttle.with(
            |LaunchThrottle {
                 calibration,
                 pending_launches,
                 ..
             }| {
                let pending_age_ns = pending_launches.front().map_or(0, |oldest| {
                    os::monotonic_now_ns().saturating_sub(oldest.start_ns)
                });
                calibration.apply_sample(
                    &self.budget,
                    own_samples.max_by_key(|sample| sample.timestamp_us),
                    pending_age_ns,
                );
            },
        );
    }
}
