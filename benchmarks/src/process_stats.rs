//! The resource usage of Kerf's processes, from the node's `/proc`.

use std::{fs, ops::RangeInclusive, time::Duration};

use anyhow::Context;
use kerf_tests::cluster::build_pid_query;

use crate::shell::run_shell;

/// The unit of the times in `/proc`.
const CLOCK_TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq)]
pub struct Process {
    pub pid: u32,
}

impl Process {
    /// Finds the process of `name`, which is `driver` or `controller`. Fails unless exactly one runs.
    pub fn find(name: &str) -> anyhow::Result<Self> {
        Ok(Self {
            pid: run_shell(&build_pid_query(name))?.parse()?,
        })
    }

    fn read_proc_file(self, file: &str) -> std::io::Result<String> {
        fs::read_to_string(format!("/proc/{}/{file}", self.pid))
    }

    /// Includes the CPU time of child processes that have exited.
    pub fn read_cpu_time(self) -> anyhow::Result<Duration> {
        Ok(CLOCK_TICK * self.sum_stat_fields(14..=17)?)
    }

    pub fn read_uptime(self) -> anyhow::Result<Duration> {
        let uptime = fs::read_to_string("/proc/uptime")?
            .split(' ')
            .next()
            .unwrap_or_default()
            .parse()?;
        Ok(Duration::from_secs_f64(uptime) - CLOCK_TICK * self.sum_stat_fields(22..=22)?)
    }

    /// Sums `fields` of `/proc/PID/stat`, numbered as in proc_pid_stat(5).
    fn sum_stat_fields(self, fields: RangeInclusive<usize>) -> anyhow::Result<u32> {
        let stat = self.read_proc_file("stat")?;
        let selected = (1..)
            .zip(stat.split(' '))
            .filter(|(field_number, _)| fields.contains(field_number));
        Ok(selected
            .map(|(_, field)| field.parse::<u32>())
            .sum::<Result<_, _>>()?)
    }

    pub fn read_rss_mib(self) -> anyhow::Result<f64> {
        self.read_status_mib("VmRSS:")
    }

    pub fn read_peak_rss_mib(self) -> anyhow::Result<f64> {
        self.read_status_mib("VmHWM:")
    }

    fn read_status_mib(self, field: &str) -> anyhow::Result<f64> {
        let status = self.read_proc_file("status")?;
        let kib = status
            .lines()
            .find_map(|line| line.strip_circumfix(field, "kB"));
        Ok(kib
            .context("the process has exited")?
            .trim()
            .parse::<f64>()?
            / 1024.0)
    }

    pub fn count_descriptors(self) -> anyhow::Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.pid))?.count())
    }
}
