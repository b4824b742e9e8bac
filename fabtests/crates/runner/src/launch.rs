//! Starts the processes of one case, watches them, and says how it went.

use std::io::{Read, Seek, Write};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;
use weft_process::{Guard, Variant};

use crate::cases::{Case, Kind};
use crate::options::Options;
use crate::ready;

const POLL: Duration = Duration::from_millis(5);
/// How long the others get to say their piece once one process has failed.
const GRACE: Duration = Duration::from_secs(2);
const SHOWN_LINES: usize = 40;
/// `FI_ENODATA` and `FI_ENOSYS`.
const UNSUPPORTED: [i32; 2] = [61, 38];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Pass,
    Unsupported,
    Fail,
    Hang,
    Panic,
}

impl Outcome {
    /// Whether it fails the run. A panic does even in a case that is not expected to pass.
    pub fn fails(self, is_expected: bool) -> bool {
        self == Self::Panic || is_expected && self != Self::Pass
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

struct Process {
    command: String,
    guard: Guard,
    log: fs::File,
}

impl Process {
    fn output(&mut self) -> Result<String> {
        let mut bytes = Vec::new();
        self.log.rewind()?;
        self.log.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

pub struct Launch<'a> {
    options: &'a Options,
    /// The first of this case's two ports. They lie below the range that the kernel hands out.
    port: usize,
    parameters: Vec<(&'a str, &'a str)>,
    processes: Vec<Process>,
}

impl<'a> Launch<'a> {
    pub fn new(options: &'a Options, variant: Variant, serial: usize) -> Self {
        let port = 10_000 + 2 * ((std::process::id() as usize * 499 + serial) % 10_000);
        Self { options, port, parameters: variant.parameters().to_vec(), processes: Vec::new() }
    }

    /// Returns the outcome, and the end of each process's output.
    pub fn run(mut self, case: &'a Case) -> Result<(Outcome, String)> {
        let address = &self.options.address.to_string();
        let (port, management_port) = (&self.port.to_string(), &(self.port + 1).to_string());
        let (command, parameters) = case.command.split_once(" with ").unwrap_or((&case.command, ""));
        self.parameters.extend(parameters.split(' ').filter_map(|parameter| parameter.split_once('=')));
        let mut words: Vec<&str> = command.split(' ').map(|word| if word == "ADDR" { address } else { word }).collect();
        let mut limit = Duration::from_secs(self.options.timeout);
        let mut configuration = NamedTempFile::new()?;
        if case.kind != Kind::Uber {
            words.splice(1..1, ["-p", &self.options.provider]);
        }
        match case.kind {
            Kind::Unit => self.start(&words, &[])?,
            Kind::Pair | Kind::Spoken => {
                self.start_server(&words, &["-B", port, "-s", address])?;
                let own = &self.options.client_address.unwrap_or(self.options.address).to_string();
                self.start_under(self.options.client_wrap.as_deref(), &words, &["-P", port, "-s", own, address])?;
            }
            Kind::Stress => {
                let script = &self.options.cases.join("stress.json").to_string_lossy().into_owned();
                self.start_server(&words, &["-B", port, "-s", address])?;
                self.start(&words, &["-u", script, "-P", port, address])?;
            }
            Kind::Multinode => {
                let arguments = ["-n", "3", "-s", address];
                self.start_server(&words, &arguments)?;
                self.start(&words, &arguments)?;
                self.start(&words, &arguments)?;
            }
            Kind::Uber => {
                limit *= 10;
                let name = words.get(1).context("fi_ubertest needs a configuration")?;
                configuration.write_all(self.configuration(name)?.as_bytes())?;
                let path = &configuration.path().to_string_lossy();
                words.remove(1);
                self.start_server(&words[..1], &["-x", "-q", management_port, "-s", address])?;
                self.start(&words, &["-u", path, "-q", management_port, "-P", port, address])?;
            }
        }

        // A stress server runs until it is stopped.
        let endless = usize::from(case.kind == Kind::Stress);
        let statuses = self.wait(limit, endless);
        let has_stopped = statuses[..endless].iter().any(Option::is_some);
        let mut outcome = if has_stopped { Outcome::Fail } else { judge(&statuses[endless..]) };
        let mut report = String::new();
        for (process, status) in self.processes.iter_mut().zip(statuses) {
            process.guard.kill();
            let output = process.output()?;
            if case.kind == Kind::Uber && outcome == Outcome::Pass {
                outcome = judge_summary(&output);
            } else if case.kind == Kind::Stress && process.command.contains(" -u ") && outcome == Outcome::Pass {
                outcome = judge_clients(&output);
            } else if case.kind == Kind::Spoken && outcome == Outcome::Pass && !output.contains("GOOD") {
                outcome = Outcome::Fail;
            }
            outcome = judge_panics(outcome, &output);
            let ending = status.map_or("killed by the runner".into(), |status| status.to_string());
            report += &format!("    ---- {} ({ending})\n", process.command);
            let lines: Vec<&str> = output.lines().collect();
            report.extend(lines[lines.len().saturating_sub(SHOWN_LINES)..].iter().map(|line| format!("    {line}\n")));
        }
        Ok((outcome, report))
    }

    /// One of upstream's configurations of fi_ubertest, with our provider in place of theirs.
    fn configuration(&self, name: &str) -> Result<String> {
        let path = self.options.bin.join("../share/fabtests/test_configs").join(name);
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(text.contains("prov_name:"), "{} names no provider", path.display());
        let ours = format!("prov_name: {},", self.options.provider);
        let lines = text.lines().map(|line| if line.trim().starts_with("prov_name:") { &ours } else { line });
        Ok(lines.collect::<Vec<_>>().join("\n"))
    }

    fn start(&mut self, words: &[&str], more: &[&str]) -> Result<()> {
        self.start_under(None, words, more)
    }

    fn start_under(&mut self, outer: Option<&str>, words: &[&str], more: &[&str]) -> Result<()> {
        let program = self.options.bin.join(words[0]).to_string_lossy().into_owned();
        let wrapper = outer.unwrap_or_default().split_whitespace().chain(self.options.wrap.split_whitespace());
        let line: Vec<&str> = wrapper.chain([&*program]).chain(words[1..].iter().chain(more).copied()).collect();
        let log = tempfile::tempfile()?;
        let mut command = Command::new(line[0]);
        command.args(&line[1..]).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
        for (name, value) in &self.parameters {
            command.env(weft_process::parameter(&self.options.provider, name), value);
        }
        command.envs(self.options.env.iter().cloned());
        let guard = Guard::spawn(&mut command).with_context(|| format!("cannot start {}", line[0]))?;
        self.processes.push(Process { command: line.join(" "), guard, log });
        Ok(())
    }

    fn start_server(&mut self, words: &[&str], more: &[&str]) -> Result<()> {
        self.start(words, more)?;
        let server = &mut self.processes[0].guard;
        let (started, patience) = (Instant::now(), Duration::from_secs(self.options.patience));
        while server.status().is_none() && !ready::listens(server.pid().as_raw()) && started.elapsed() < patience {
            // Looking is costly in an emulated guest, where servers are also slow to start.
            thread::sleep(POLL + started.elapsed() / 8);
        }
        Ok(())
    }

    fn wait(&mut self, limit: Duration, endless: usize) -> Vec<Option<ExitStatus>> {
        let mut deadline = Instant::now() + limit;
        loop {
            let statuses: Vec<_> = self.processes.iter_mut().map(|process| process.guard.status()).collect();
            if statuses[endless..].iter().all(Option::is_some) || Instant::now() > deadline {
                return statuses;
            }
            if statuses.iter().flatten().any(|status| !status.success()) {
                deadline = deadline.min(Instant::now() + GRACE);
            }
            thread::sleep(POLL);
        }
    }
}

/// The provider turns a panic into an error code, which a test may ignore, or take for the one that it expects.
fn judge_panics(outcome: Outcome, output: &str) -> Outcome {
    if output.contains("panicked at") { Outcome::Panic } else { outcome }
}

/// `fi_rdm_stress` ignores how its forked clients end, so each has to be seen to reach the script's last step.
fn judge_clients(output: &str) -> Outcome {
    let [started, finished] = [") running", "rpc op exit"].map(|text| output.matches(text).count());
    if started > 0 && started == finished { Outcome::Pass } else { Outcome::Fail }
}

/// The server's status comes first. If it finds a feature missing, its client fails in some other way.
fn judge(statuses: &[Option<ExitStatus>]) -> Outcome {
    match statuses.iter().flatten().find(|status| !status.success()) {
        Some(status) if status.code().is_some_and(|code| UNSUPPORTED.contains(&code)) => Outcome::Unsupported,
        Some(_) => Outcome::Fail,
        None if statuses.contains(&None) => Outcome::Hang,
        None => Outcome::Pass,
    }
}

/// fi_ubertest exits with success whatever its tests did. "Skipped" counts senseless combinations.
fn judge_summary(output: &str) -> Outcome {
    let count = |label: &str| {
        let mut fields = output.lines().rev().filter_map(|line| line.split_once(':'));
        fields.find(|(name, _)| name.trim() == label).and_then(|(_, count)| count.trim().parse::<u32>().ok())
    };
    match ["Success", "ENODATA", "ENOSYS", "EIO", "ERROR"].map(count) {
        [Some(1..), Some(0), Some(0), Some(0), Some(0)] => Outcome::Pass,
        [Some(_), Some(_), Some(_), Some(0), Some(0)] => Outcome::Unsupported,
        _ => Outcome::Fail,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use clap::Parser;

    use super::*;

    #[test]
    fn only_success_of_every_process_is_a_pass() {
        let exit = |code: i32| Some(ExitStatus::from_raw(code << 8));
        assert_eq!(judge(&[exit(0), exit(0)]), Outcome::Pass);
        assert_eq!(judge(&[exit(0), None]), Outcome::Hang);
        assert_eq!(judge(&[None, exit(1)]), Outcome::Fail);
        assert_eq!(judge(&[exit(61), exit(111)]), Outcome::Unsupported);
        assert_eq!(judge(&[Some(ExitStatus::from_raw(11)), exit(61)]), Outcome::Fail);
    }

    #[test]
    fn a_panic_in_the_provider_fails_a_case_whose_processes_succeed() {
        let run = |script: &str| {
            let bin = tempfile::tempdir().unwrap();
            fs::write(bin.path().join("fi_mock"), script).unwrap();
            let folder = bin.path().to_str().unwrap();
            let options = Options::parse_from(["runner", "--provider", "mock", "--bin", folder, "--wrap", "sh"]);
            let case = Case { command: "fi_mock".into(), kind: Kind::Unit, expected: false };
            let outcome = Launch::new(&options, options.variant[0], 0).run(&case).unwrap().0;
            (outcome, outcome.fails(case.expected))
        };
        assert_eq!(run("echo done"), (Outcome::Pass, false));
        assert_eq!(run("echo \"thread '<unnamed>' panicked at src/lib.rs:1:1:\" >&2"), (Outcome::Panic, true));
    }

    #[test]
    fn ubertest_passes_only_if_every_sensible_test_ran_and_succeeded() {
        let summary = |success, missing, wrong| {
            judge_summary(&format!(
                "Success: {success}\nSkipped: 2\nENODATA: {missing}\nENOSYS : 0\nEIO    : {wrong}\nERROR  : 0\n"
            ))
        };
        assert_eq!(summary(9, 0, 0), Outcome::Pass);
        assert_eq!(summary(9, 1, 0), Outcome::Unsupported);
        assert_eq!(summary(0, 0, 0), Outcome::Unsupported);
        assert_eq!(summary(9, 0, 1), Outcome::Fail);
        assert_eq!(judge_summary(""), Outcome::Fail);
    }
}
