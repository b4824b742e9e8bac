//! `weft status`: what running processes are waiting for.

mod finding;
#[path = "../../../base/status.rs"]
mod layout;
mod process;
mod show;

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
    thread::sleep,
    time::Duration,
};

pub use layout::PATHS;
use process::Process;

/// Two looks this far apart tell a process that is stuck from one whose messages flow.
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// One look at the processes.
pub struct Report {
    pub processes: Vec<Process>,
    /// Those that cannot be shown, each with the reason.
    pub failures: Vec<(u32, String)>,
    pub finding: String,
}

fn look(pids: &[u32]) -> Report {
    let earlier: Vec<_> = pids.iter().filter_map(|&pid| Process::read(pid).ok()).collect();
    sleep(if earlier.is_empty() { Duration::ZERO } else { BETWEEN_LOOKS });
    let (mut processes, mut failures) = (Vec::new(), Vec::new());
    for &pid in pids {
        match Process::read(pid) {
            Ok(process) => processes.push(process.compared_with(earlier.iter().find(|it| it.pid == pid))),
            Err(reason) => failures.push((pid, reason)),
        }
    }
    // A peer on this host may be the cause, though nobody has asked for it.
    let mut others: Vec<u32> =
        processes.iter().flat_map(Process::neighbours).filter(|pid| !pids.contains(pid)).collect();
    others.sort_unstable();
    others.dedup();
    let others: Vec<_> = others.into_iter().filter_map(|pid| Process::read(pid).ok()).collect();
    let finding = finding::sentence(&processes, &others);
    Report { processes, failures, finding }
}

pub fn run(pids: &[u32], is_json: bool, watches: bool) -> ExitCode {
    let mut has_shown = false;
    loop {
        let report = look(pids);
        let text = match (is_json, watches) {
            (true, true) => format!("{}\n", show::json(&report)),
            (true, false) => format!("{:#}\n", show::json(&report)),
            (false, true) if io::stdout().is_terminal() => format!("\x1b[H\x1b[2J{}", show::text(&report)),
            (false, _) => show::text(&report),
        };
        let is_read = io::stdout().write_all(text.as_bytes()).is_ok();
        if !watches || !is_read || report.processes.is_empty() {
            return u8::from(!report.failures.is_empty() && !has_shown).into();
        }
        has_shown = true;
        sleep(WATCH_INTERVAL - BETWEEN_LOOKS);
    }
}
