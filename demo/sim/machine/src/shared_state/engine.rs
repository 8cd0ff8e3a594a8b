//! Time slicing. Processes with queued work run round-robin on the whole GPU, and each runs its own
//! work in order, regardless of streams. Times are Unix nanoseconds. A work offset is the total
//! duration, in nanoseconds, of a process's work up to some point.

use std::time::{SystemTime, UNIX_EPOCH};

use super::{GpuProcess, ProcessSlot, SharedGpuState, SlotData, State};

const TIME_SLICE_NS: u64 = 2_000_000;
const CONTEXT_SWITCH_NS: u64 = 25_000;
/// NVML's shortest sampling period.
const SAMPLE_PERIOD_NS: u64 = 166_667_000;
const RETAINED_PERIOD_COUNT: u64 = 16;
const REAP_INTERVAL_NS: u64 = 10_000_000;
/// The maximum number of timestamps that a process has recorded and not yet read.
pub const MAX_PENDING_TIMESTAMPS: u64 = 512;

/// Returns the Unix time in nanoseconds.
pub fn now() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_nanos() as u64
}

pub struct Progress {
    pub work_offset: u64,
    /// The completion times of the requested timestamps.
    pub timestamps: Vec<u64>,
}

pub struct Utilization {
    /// The end of the last complete sampling period.
    pub end_ns: u64,
    pub processes: Vec<ProcessUtilization>,
}

pub struct ProcessUtilization {
    pub process: GpuProcess,
    /// Rounded down.
    pub percent: u32,
}

#[repr(C)]
pub struct Engine {
    clock_ns: u64,
    running_slot: usize,
    slice_remaining_ns: u64,
}

#[repr(C)]
pub struct WorkQueue {
    submitted_ns: u64,
    executed_ns: u64,
    timestamps_recorded: u64,
    timestamps_completed: u64,
    /// A ring buffer. Each entry is a work offset, which is replaced by the time at which it is
    /// reached.
    timestamps: [u64; MAX_PENDING_TIMESTAMPS as usize],
    /// A ring buffer of sampling periods, each with its index and the process's run time in it.
    periods: [[u64; 2]; RETAINED_PERIOD_COUNT as usize],
}

impl WorkQueue {
    pub const EMPTY: Self = Self {
        submitted_ns: 0,
        executed_ns: 0,
        timestamps_recorded: 0,
        timestamps_completed: 0,
        timestamps: [0; _],
        periods: [[0; 2]; _],
    };

    pub fn cancel_pending_work(&mut self) {
        self.submitted_ns = self.executed_ns;
    }

    fn get_pending_ns(&self) -> u64 {
        self.submitted_ns - self.executed_ns
    }

    /// The interval from `start_ns` must lie within one sampling period.
    fn execute(&mut self, start_ns: u64, duration_ns: u64) {
        while self.timestamps_completed < self.timestamps_recorded {
            let timestamp =
                &mut self.timestamps[(self.timestamps_completed % MAX_PENDING_TIMESTAMPS) as usize];
            if *timestamp > self.executed_ns + duration_ns {
                break;
            }
            *timestamp = start_ns + (*timestamp - self.executed_ns);
            self.timestamps_completed += 1;
        }
        self.executed_ns += duration_ns;
        let period = start_ns / SAMPLE_PERIOD_NS;
        self.periods[(period % RETAINED_PERIOD_COUNT) as usize] =
            [period, self.get_run_time_ns(period) + duration_ns];
    }

    fn get_run_time_ns(&self, period: u64) -> u64 {
        let [period_index, time] = self.periods[(period % RETAINED_PERIOD_COUNT) as usize];
        if period_index == period { time } else { 0 }
    }
}

impl Engine {
    fn advance(&mut self, process_slots: &mut [SlotData], now_ns: u64) {
        while self.clock_ns < now_ns {
            let has_work = |slot: &usize| {
                process_slots
                    .get(*slot)
                    .is_some_and(|slot| slot.queue.get_pending_ns() > 0)
            };
            if self.slice_remaining_ns > 0 && has_work(&self.running_slot) {
                let queue = &mut process_slots[self.running_slot].queue;
                let duration_ns = (now_ns - self.clock_ns)
                    .min(self.slice_remaining_ns)
                    .min(queue.get_pending_ns())
                    .min(SAMPLE_PERIOD_NS - self.clock_ns % SAMPLE_PERIOD_NS);
                queue.execute(self.clock_ns, duration_ns);
                self.clock_ns += duration_ns;
                self.slice_remaining_ns -= duration_ns;
            } else if let Some(next) = (1..=process_slots.len())
                .map(|step| (self.running_slot + step) % process_slots.len())
                .find(has_work)
            {
                self.clock_ns += if next == self.running_slot {
                    0
                } else {
                    CONTEXT_SWITCH_NS
                };
                self.running_slot = next;
                self.slice_remaining_ns = TIME_SLICE_NS;
            } else {
                self.clock_ns = now_ns;
            }
        }
    }
}

impl SharedGpuState {
    fn with_current_state<T>(&self, operation: impl FnOnce(&mut State, u64) -> T) -> T {
        self.with_lock(|state| {
            let now_ns = now();
            if now_ns.abs_diff(state.last_reap_ns) > REAP_INTERVAL_NS {
                self.reap_dead_processes(state);
                state.last_reap_ns = now_ns;
            }
            state
                .engine
                .advance(&mut state.process_slots[..state.used_slot_count], now_ns);
            operation(state, now_ns)
        })
    }

    /// Returns each process's percentage of the sampling periods that ended after `since_ns`.
    pub fn get_utilization(&self, since_ns: u64) -> Utilization {
        self.with_current_state(|state, now_ns| {
            let processes = self.reap_dead_processes(state);
            let periods = (since_ns / SAMPLE_PERIOD_NS)
                .max(now_ns / SAMPLE_PERIOD_NS - (RETAINED_PERIOD_COUNT - 1))
                ..now_ns / SAMPLE_PERIOD_NS;
            let get_process_utilization = |process: GpuProcess| {
                let run_time_ns: u64 = periods
                    .clone()
                    .map(|period| {
                        state.process_slots[process.slot]
                            .queue
                            .get_run_time_ns(period)
                    })
                    .sum();
                (run_time_ns > 0).then(|| {
                    let percent = (100 * run_time_ns
                        / ((periods.end - periods.start) * SAMPLE_PERIOD_NS))
                        as u32;
                    ProcessUtilization { process, percent }
                })
            };
            Utilization {
                end_ns: periods.end * SAMPLE_PERIOD_NS,
                processes: processes
                    .into_iter()
                    .filter_map(get_process_utilization)
                    .collect(),
            }
        })
    }
}

impl ProcessSlot {
    fn with_queue<T>(&self, operation: impl FnOnce(&mut WorkQueue, u64) -> T) -> T {
        self.shared_state.with_current_state(|state, now_ns| {
            operation(&mut state.process_slots[self.slot].queue, now_ns)
        })
    }

    /// Queues work of that duration, and returns the work offset at which it ends.
    pub fn submit(&self, nanoseconds: u64) -> u64 {
        self.with_queue(|queue, _| {
            queue.submitted_ns += nanoseconds;
            queue.submitted_ns
        })
    }

    /// Queues a timestamp after the submitted work, and returns its index.
    pub fn record_timestamp(&self) -> u64 {
        self.with_queue(|queue, now_ns| {
            let is_idle = queue.get_pending_ns() == 0;
            queue.timestamps[(queue.timestamps_recorded % MAX_PENDING_TIMESTAMPS) as usize] =
                if is_idle { now_ns } else { queue.submitted_ns };
            queue.timestamps_completed += u64::from(is_idle);
            queue.timestamps_recorded += 1;
            queue.timestamps_recorded - 1
        })
    }

    /// Returns the current work offset, and the completed timestamps from `first_index` on.
    pub fn get_progress(&self, first_index: u64) -> Progress {
        self.with_queue(|queue, _| {
            let timestamps = (first_index..queue.timestamps_completed)
                .map(|timestamp| queue.timestamps[(timestamp % MAX_PENDING_TIMESTAMPS) as usize]);
            Progress {
                work_offset: queue.executed_ns,
                timestamps: timestamps.collect(),
            }
        })
    }
}
