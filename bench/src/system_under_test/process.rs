//! Child process management, and resource usage read from /proc.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

const START_TIMEOUT: Duration = Duration::from_secs(60);
const LOG_TAIL_LINE_COUNT: usize = 10;

pub struct Process {
    child: Child,
    log_path: PathBuf,
    stop_signal: Signal,
}

impl Process {
    /// Spawns `command` with its output redirected to `log_path`. Dropping the result sends
    /// `stop_signal`.
    pub fn start(command: &mut Command, log_path: PathBuf, stop_signal: Signal) -> Result<Self> {
        let log_file = fs::File::create(&log_path)?;
        command.stdin(Stdio::null()).stdout(log_file.try_clone()?).stderr(log_file);
        let program = Path::new(command.get_program()).display().to_string();
        let child = command.spawn().with_context(|| format!("cannot start {program}"))?;
        Ok(Self { child, log_path, stop_signal })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Calls `probe` with the current log contents until it returns `Some`. Fails if the process
    /// exits or `START_TIMEOUT` elapses.
    pub async fn wait_until_ready<T>(
        &mut self,
        probe: impl AsyncFn(&str) -> Option<T>,
    ) -> Result<T> {
        let start_time = Instant::now();
        loop {
            if let Some(status) = self.child.try_wait()? {
                bail!("process {} exited with {status}. {}", self.pid(), self.read_log_tail());
            }
            if let Some(value) = probe(&self.read_log()).await {
                return Ok(value);
            }
            ensure!(
                start_time.elapsed() < START_TIMEOUT,
                "process {} was not ready within {START_TIMEOUT:?}. {}",
                self.pid(),
                self.read_log_tail()
            );
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    pub fn read_log_tail(&self) -> String {
        let log = self.read_log();
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(LOG_TAIL_LINE_COUNT)..].join("\n");
        format!("Last {LOG_TAIL_LINE_COUNT} lines of {}:\n{tail}", self.log_path.display())
    }

    pub fn read_log(&self) -> String {
        String::from_utf8_lossy_owned(fs::read(&self.log_path).unwrap_or_default())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Do not signal a child that was already reaped: its pid may have been reused.
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&self.child), self.stop_signal);
            let _ = self.child.wait();
        }
    }
}

/// Returns the fields of /proc/PID/stat, starting at the fourth (the parent pid).
fn read_stat_fields(pid: u32) -> Option<Vec<u64>> {
    let line = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields = line.rsplit_once(')')?.1.split_whitespace().skip(1);
    Some(fields.map(|field| field.parse().unwrap_or(0)).collect())
}

pub fn read_parent_pid(pid: u32) -> Option<u32> {
    read_stat_fields(pid)?.first().copied()?.try_into().ok()
}

fn list_pid_and_children(pid: u32) -> Result<Vec<u32>> {
    let entries = fs::read_dir("/proc")?.flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(pids
        .filter(|candidate| *candidate == pid || read_parent_pid(*candidate) == Some(pid))
        .collect())
}

/// Returns the user and system time of `pid` and its running or exited children: the sum of the
/// fields utime, stime, cutime and cstime.
pub fn read_cpu_time(pid: u32) -> Result<Duration> {
    let stats = list_pid_and_children(pid)?.into_iter().filter_map(read_stat_fields);
    const UTIME_INDEX: usize = 10;
    const CPU_TIME_FIELD_COUNT: usize = 4;
    let ticks: u64 = stats
        .map(|fields| fields.iter().skip(UTIME_INDEX).take(CPU_TIME_FIELD_COUNT).sum::<u64>())
        .sum();
    Ok(Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64))
}

/// Returns the value after `field_prefix`, such as `VmRSS:`, in /proc/PID/status, summed over `pid`
/// and its children.
pub fn read_memory_usage_bytes(pid: u32, field_prefix: &str) -> Result<u64> {
    let read_kibibytes = |pid: u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.split_once(field_prefix)?.1.split_whitespace().next()?.parse::<u64>().ok()
    };
    Ok(list_pid_and_children(pid)?.into_iter().filter_map(read_kibibytes).sum::<u64>() * 1024)
}
