//! Runs other people's benchmarks, each with a time limit.

use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use weft_process::Guard;

const TIME_LIMIT: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(20);

/// A started program, ended when dropped.
pub struct Running {
    guard: Guard,
    log: File,
    deadline: Instant,
    description: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Result<Self> {
        let (description, log) = (format!("{command:?}"), tempfile::tempfile()?);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
        let guard = Guard::spawn(command).with_context(|| format!("starting {description}"))?;
        Ok(Self { guard, log, deadline: Instant::now() + TIME_LIMIT, description })
    }

    /// Waits a little, and says whether the program has ended or run out of time.
    fn is_over_within(&mut self, pause: Duration) -> bool {
        // One sleep, since every wake-up takes a core from the benchmark.
        std::thread::sleep(pause);
        self.guard.status().is_some() || Instant::now() > self.deadline
    }

    /// Waits until something listens on a TCP port in its network, or it has ended.
    pub fn await_listening(&mut self, port: u16) {
        let (table, entry) = (format!("/proc/{}/net/tcp", self.guard.pid()), format!(":{port:04X} 00000000:0000 0A"));
        while !self.is_over_within(PAUSE / 4) && !std::fs::read_to_string(&table).is_ok_and(|all| all.contains(&entry))
        {
        }
    }

    /// As `output`, for a client. Its server has to succeed too, and may fail first and leave it waiting.
    pub fn output_against(mut self, mut server: Self) -> Result<String> {
        while server.guard.status().is_none_or(|status| status.success()) {
            if self.is_over_within(PAUSE) {
                return self.output().and_then(|output| server.output().map(|_| output));
            }
        }
        server.output()
    }

    /// Waits for success, and returns all that the program printed.
    pub fn output(mut self) -> Result<String> {
        while self.guard.status().is_none() && !self.is_over_within(PAUSE) {}
        let status = self.guard.status();
        self.guard.kill();
        let mut bytes = Vec::new();
        self.log.rewind()?;
        self.log.read_to_end(&mut bytes)?;
        let output = String::from_utf8_lossy(&bytes).into_owned();
        match status {
            Some(status) if status.success() => Ok(output),
            Some(status) => bail!("{} ended with {status}: {}", self.description, output.trim()),
            None => bail!("{} was not done after {TIME_LIMIT:?}: {}", self.description, output.trim()),
        }
    }
}
