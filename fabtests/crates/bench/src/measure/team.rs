//! Forked, pinned worker processes that meet and swap values in shared memory, outside any provider.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, wait, waitpid};
use nix::unistd::{ForkResult, Pid, alarm, fork};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::buffer::Buffer;

/// Shared words are this far apart, so that the prefetcher does not pair their cache lines.
const SPACING: usize = 128;
const TEAM_BARRIER: usize = 0;
const PAIR_BARRIER: usize = 1;
const DECISION: usize = 2;
const PING: usize = 3;
const MAILBOXES: usize = 4096;
const MAILBOX: usize = 1 << 20;

/// How to start a team. Member `n` is pinned to `cores[n % 2]`.
pub struct Team {
    pub size: usize,
    pub cores: [usize; 2],
    pub time_limit_seconds: u32,
    pub environment: Vec<(String, String)>,
}

#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub rank: usize,
    pub size: usize,
    board: &'a Buffer,
    barrier: usize,
}

impl Team {
    pub fn pair(cores: [usize; 2]) -> Self {
        Self { size: 2, cores, time_limit_seconds: 15, environment: Vec::new() }
    }

    pub fn crowd(size: usize, cores: [usize; 2]) -> Self {
        Self { size, time_limit_seconds: 60, ..Self::pair(cores) }
    }

    /// Runs `job` in every member and returns member 0's result. The first failure ends them all.
    pub fn run<T: Serialize + DeserializeOwned>(&self, job: impl Fn(Member) -> Result<T>) -> Result<T> {
        let board = Buffer::shared(MAILBOXES + self.size * MAILBOX)?;
        let member = |rank| Member { rank, size: self.size, board: &board, barrier: TEAM_BARRIER };
        let mut running = Running(Vec::new());
        for rank in 0..self.size {
            // SAFETY: this process has one thread.
            match unsafe { fork() }.context("fork")? {
                ForkResult::Parent { child } => running.0.push((child, rank)),
                ForkResult::Child => self.serve(member(rank), &job),
            }
        }
        while !running.0.is_empty() {
            let status = wait()?;
            let Some(index) = running.0.iter().position(|&(pid, _)| Some(pid) == status.pid()) else { continue };
            let (_, rank) = running.0.swap_remove(index);
            match status {
                WaitStatus::Exited(_, 0) => {}
                WaitStatus::Exited(_, REPORTED) => bail!("process {rank}: {}", member(0).collect::<String>(rank)?),
                WaitStatus::Signaled(_, Signal::SIGALRM, _) => bail!("not done after {} s", self.time_limit_seconds),
                other => bail!("process {rank} ended with {other:?}"),
            }
        }
        member(0).collect(0)
    }

    fn serve<T: Serialize>(&self, member: Member, job: impl Fn(Member) -> Result<T>) -> ! {
        let work = || self.prepare(member.rank).and_then(|()| member.post(&job(member)?));
        let status = match catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("panicked"))) {
            Ok(()) => 0,
            Err(error) => member.post(&format!("{error:#}")).map_or(1, |()| REPORTED),
        };
        // SAFETY: ends the child without running what the parent registered for its own exit.
        unsafe { libc::_exit(status) }
    }

    fn prepare(&self, rank: usize) -> Result<()> {
        set_pdeathsig(Signal::SIGKILL)?;
        alarm::set(self.time_limit_seconds);
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        pin(self.cores[rank % 2])?;
        for (name, value) in &self.environment {
            // SAFETY: the child has one thread.
            unsafe { std::env::set_var(name, value) };
        }
        Ok(())
    }
}

/// Keeps the calling thread on `core`.
pub fn pin(core: usize) -> Result<()> {
    let mut mask = CpuSet::new();
    mask.set(core)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &mask)?)
}

/// The exit status of a member that left an error message in its mailbox.
const REPORTED: i32 = 70;

/// Children that have not been reaped, with their ranks.
struct Running(Vec<(Pid, usize)>);

impl Drop for Running {
    fn drop(&mut self) {
        for &(pid, _) in &self.0 {
            let _ = kill(pid, Signal::SIGKILL);
        }
        for &(pid, _) in &self.0 {
            let _ = waitpid(pid, None);
        }
    }
}

impl Member<'_> {
    /// Members 0 and 1 as a team of their own.
    pub fn pair(self) -> Option<Self> {
        (self.rank < 2).then_some(Self { size: 2, barrier: PAIR_BARRIER, ..self })
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        self.board.word(index * SPACING)
    }

    /// Waits for all members, calling `idle` meanwhile.
    pub fn meet_while(&self, mut idle: impl FnMut() -> Result<()>) -> Result<()> {
        let arrivals = self.word(self.barrier);
        let complete = (arrivals.fetch_add(1, AcqRel) + 1).next_multiple_of(self.size as u64);
        while arrivals.load(Acquire) < complete {
            idle()?;
        }
        Ok(())
    }

    /// Waits for all members, leaving the core to others if there are any.
    pub fn meet(&self) -> Result<()> {
        self.meet_while(|| {
            match self.size {
                2 => std::hint::spin_loop(),
                3..=8 => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_millis(20)),
            }
            Ok(())
        })
    }

    /// Returns member 0's `value` to all.
    pub fn agree(&self, value: u64) -> Result<u64> {
        if self.rank == 0 {
            self.word(DECISION).store(value, Release);
        }
        self.meet()?;
        let agreed = self.word(DECISION).load(Acquire);
        self.meet()?;
        Ok(agreed)
    }

    /// Returns every member's `value`, by rank.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        self.post(value)?;
        self.meet()?;
        let values = (0..self.size).map(|rank| self.collect(rank)).collect();
        self.meet()?;
        values
    }

    /// Returns the `value` of the other member of a pair.
    pub fn swap<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<T> {
        Ok(self.gather(value)?.swap_remove(1 - self.rank))
    }

    /// The nanoseconds that a cache line now takes from one core of a pair to the other.
    pub fn crossing(&self) -> Result<f64> {
        const ROUND_TRIPS: u64 = 200;
        let (mine, theirs) = (self.word(PING + self.rank), self.word(PING + 1 - self.rank));
        let first = mine.load(Acquire) + 1;
        self.meet()?;
        let start = Instant::now();
        for ping in first..first + ROUND_TRIPS {
            if self.rank == 0 {
                mine.store(ping, Release);
            }
            while theirs.load(Acquire) < ping {}
            if self.rank == 1 {
                mine.store(ping, Release);
            }
        }
        Ok(start.elapsed().as_nanos() as f64 / (2 * ROUND_TRIPS) as f64)
    }

    fn post<T: Serialize>(&self, value: &T) -> Result<()> {
        let (bytes, mailbox) = (serde_json::to_vec(value)?, MAILBOXES + self.rank * MAILBOX);
        ensure!(bytes.len() <= MAILBOX - 8, "a value of {} bytes does not fit a mailbox", bytes.len());
        self.board.write(mailbox + 8, &bytes);
        self.board.word(mailbox).store(bytes.len() as u64, Release);
        Ok(())
    }

    fn collect<T: DeserializeOwned>(&self, rank: usize) -> Result<T> {
        let mailbox = MAILBOXES + rank * MAILBOX;
        let len = self.board.word(mailbox).load(Acquire) as usize;
        Ok(serde_json::from_slice(&self.board.read(mailbox + 8, len))?)
    }
}
