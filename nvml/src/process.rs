//! Spawns a worker, and reads its messages from stdout and its error output from stderr.

use std::{io, process::Stdio};

use tokio::{
    io::{AsyncBufReadExt, BufReader, Split},
    process::{Child, ChildStderr, ChildStdout, Command},
};

use crate::protocol::{WorkerMessage, WorkerRequest};

/// The worker's `argv[0]`. Drivers of other releases recognise workers by it.
pub const WORKER_PROCESS_NAME: &str = "kerf-helper";
pub const WORKER_SUBCOMMAND: &str = "nvml-worker";

/// Dropping a `WorkerProcess` kills the worker.
pub struct WorkerProcess {
    child: Child,
    stdout: Split<BufReader<ChildStdout>>,
    stderr: Split<BufReader<ChildStderr>>,
    is_stdout_open: bool,
    is_stderr_open: bool,
    last_stderr_line: String,
}

impl WorkerProcess {
    pub fn spawn(request: &WorkerRequest) -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0(WORKER_PROCESS_NAME)
            .arg(WORKER_SUBCOMMAND)
            .arg(serde_json::to_string(request)?);
        Self::spawn_command(command)
    }

    fn spawn_command(mut command: Command) -> io::Result<Self> {
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn()?;
        Ok(Self {
            stdout: BufReader::new(child.stdout.take().expect("stdout is piped")).split(b'\n'),
            stderr: BufReader::new(child.stderr.take().expect("stderr is piped")).split(b'\n'),
            child,
            is_stdout_open: true,
            is_stderr_open: true,
            last_stderr_line: String::new(),
        })
    }

    /// Returns `None` once the worker has closed both streams. This method is cancel safe.
    pub async fn receive_message(&mut self) -> Option<WorkerMessage> {
        loop {
            tokio::select! {
                line = self.stdout.next_segment(), if self.is_stdout_open => match line {
                    // NVML itself may print to stdout, so a line that does not parse is skipped.
                    Ok(Some(line)) => if let Ok(message) = serde_json::from_slice(&line) {
                        return Some(message);
                    },
                    _ => self.is_stdout_open = false,
                },
                line = self.stderr.next_segment(), if self.is_stderr_open => match line {
                    Ok(Some(line)) => self.last_stderr_line = String::from_utf8_lossy(&line).into(),
                    _ => self.is_stderr_open = false,
                },
                else => return None,
            }
        }
    }

    /// Kills the worker, waits for its exit, and returns the last line read from its stderr.
    pub async fn terminate(mut self) -> io::Result<String> {
        self.child.kill().await.map(|()| self.last_stderr_line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn stderr_is_never_parsed_as_a_message() {
        let script = r#"message='{"Xid":{"address":"0000:1a:00.0","xid":%d}}\n'
            printf "$message" 13 >&2; echo banner; printf "$message" 79; echo failure >&2"#;
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        let mut worker = WorkerProcess::spawn_command(command).unwrap();
        let message = worker.receive_message().await;
        assert!(matches!(message, Some(WorkerMessage::Xid(event)) if event.xid == 79));
        assert!(worker.receive_message().await.is_none());
        assert_eq!(worker.terminate().await.unwrap(), "failure");
    }
}
