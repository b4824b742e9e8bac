//! The traffic of each pattern between two ports. Member 0 leads.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::buffer::{Buffer, Buffers, CACHE_LINE};
use super::fabric::Endpoint;
use super::port::{Port, Region};
use super::team::Member;
use super::turns::Contender;
use super::work::{Pattern, Work};

const SIGNAL_TAG: u64 = 1 << 61;
const SIGNAL_SIZE: usize = 4;
const BACKLOG_TAGS: u64 = 1 << 60;
/// A write's completion does not promise that the target can see it yet.
const VISIBLE_WITHIN: Duration = Duration::from_secs(1);

/// Entries with other tags that both matchers hold throughout.
#[derive(Clone, Copy)]
pub enum Backlog {
    None,
    Posted(usize),
    Unexpected(usize),
}

pub struct Link<'a, P> {
    pub port: P,
    work: Work,
    buffers: &'a Buffers,
    /// What the peer reaches, if that is not one of `buffers`, which all contenders share.
    window: Option<Buffer>,
    signals: Buffers,
    leads: bool,
    peer: u64,
    region: Region,
    /// Counts messages alike on both sides. As in fabtests, no two have the same tag.
    tag: u64,
    /// The fetch-and-adds so far.
    sum: u64,
}

impl Link<'_, Endpoint> {
    pub fn with_backlog(mut self, member: Member, backlog: Backlog) -> Result<Self> {
        self.build(backlog).context("building the backlog")?;
        self.settle(member)
    }

    fn build(&mut self, backlog: Backlog) -> Result<()> {
        let tags = |count: usize| BACKLOG_TAGS..BACKLOG_TAGS + count as u64;
        let Self { port, signals, peer, .. } = self;
        match backlog {
            Backlog::None => Ok(()),
            Backlog::Posted(count) => {
                tags(count).try_for_each(|tag| port.receive_nothing(&signals.sink, SIGNAL_SIZE, tag))
            }
            Backlog::Unexpected(count) => {
                tags(count).try_for_each(|tag| port.send(&signals.source, SIGNAL_SIZE, *peer, tag))
            }
        }
    }
}

impl<'a, P: Port> Link<'a, P> {
    /// Connects the two members of a pair. With `mapped`, the library allocates what RMA reaches.
    pub fn open(member: Member, mut port: P, work: Work, buffers: &'a Buffers, mapped: bool) -> Result<Self> {
        let len = work.span();
        let (window, exposed) = match work.pattern {
            Pattern::Latency | Pattern::Touched | Pattern::Stream => (None, Region::default()),
            _ if mapped => port.expose_mapped(len).map(|(window, region)| (Some(window), region))?,
            Pattern::Write | Pattern::WriteBoth => (None, port.expose(&buffers.sink, len)?),
            Pattern::Read | Pattern::ReadOne | Pattern::ReadBoth => (None, port.expose(&buffers.source, len)?),
            Pattern::FetchAdd => {
                let counter = Buffer::private(len)?;
                let region = port.expose(&counter, len)?;
                (Some(counter), region)
            }
        };
        let (name, region) = member.swap(&(port.name()?, exposed))?;
        let (peer, signals, leads) = (port.insert(&name)?, Buffers::new(SIGNAL_SIZE)?, member.rank == 0);
        Self { port, work, buffers, window, signals, leads, peer, region, tag: 0, sum: 0 }.settle(member)
    }

    fn settle(mut self, member: Member) -> Result<Self> {
        self.exchange_signals()?;
        member.meet_while(|| self.progress())?;
        Ok(self)
    }

    fn writes(&self) -> bool {
        matches!(self.work.pattern, Pattern::Write | Pattern::WriteBoth)
    }

    /// Where this side's payload comes from.
    fn source(&self) -> &Buffer {
        self.window.as_ref().filter(|_| !self.writes()).unwrap_or(&self.buffers.source)
    }

    /// Where the other side's payload ends up.
    fn sink(&self) -> &Buffer {
        self.window.as_ref().filter(|_| self.writes()).unwrap_or(&self.buffers.sink)
    }

    fn expect_signal(&mut self) -> Result<()> {
        self.port.receive(&self.signals.sink, SIGNAL_SIZE, SIGNAL_TAG)
    }

    fn signal(&mut self) -> Result<()> {
        self.port.send(&self.signals.source, SIGNAL_SIZE, self.peer, SIGNAL_TAG)?;
        self.port.finish_transmits()
    }

    fn exchange_signals(&mut self) -> Result<()> {
        self.expect_signal()?;
        self.signal()?;
        self.port.finish_receives()
    }

    fn ping_pong(&mut self, round_trips: usize, touches: bool) -> Result<()> {
        let (Buffers { source, sink }, size) = (self.buffers, self.work.size);
        let tags = self.tag..self.tag + round_trips as u64;
        self.tag = tags.end;
        let send = |port: &mut P, tag| {
            if touches {
                stamp(source, size, tag);
            }
            port.send(source, size, self.peer, tag)?;
            port.finish_transmits()
        };
        self.port.receive(sink, size, tags.start)?;
        for tag in tags {
            if self.leads {
                send(&mut self.port, tag)?;
            }
            self.port.finish_receives()?;
            ensure!(!touches || is_stamped(sink, size, tag), "message {tag} arrived with a stale cache line");
            if tag + 1 < self.tag {
                self.port.receive(sink, size, tag + 1)?;
            }
            if !self.leads {
                send(&mut self.port, tag)?;
            }
        }
        Ok(())
    }

    fn stream_window(&mut self) -> Result<()> {
        let (Buffers { source, sink }, size) = (self.buffers, self.work.size);
        let mut tags = self.tag..self.tag + self.work.window() as u64;
        self.tag = tags.end;
        if self.leads {
            self.expect_signal()?;
            tags.try_for_each(|tag| self.port.send(source, size, self.peer, tag))?;
            self.port.finish_transmits()?;
            self.port.finish_receives()
        } else {
            tags.try_for_each(|tag| self.port.receive(sink, size, tag))?;
            self.port.finish_receives()?;
            self.signal()
        }
    }

    fn rma(&mut self, windows: usize) -> Result<()> {
        let (Work { pattern, size }, window) = (self.work, self.work.window());
        let stride = if pattern.is_two_way_rma() { size } else { 0 };
        let writes = self.writes();
        let initiates = self.leads || pattern.is_two_way_rma();
        for _ in 0..if initiates { windows } else { 0 } {
            for offset in (0..window).map(|slot| slot * stride) {
                if writes {
                    self.port.write(&self.buffers.source, offset, size, self.peer, self.region)?;
                } else {
                    self.port.read(&self.buffers.sink, offset, size, self.peer, self.region)?;
                }
            }
            self.port.finish_transmits()?;
        }
        if writes && initiates {
            self.port.flush()?;
        }
        // Injected writes have no completion, so the turn lasts until a message behind them has arrived.
        self.exchange_signals()
    }

    fn fetch_adds(&mut self, count: usize) -> Result<()> {
        let (result, sums) = (&self.buffers.sink, self.sum..self.sum + count as u64);
        self.sum = sums.end;
        if self.leads {
            for sum in sums {
                self.port.fetch_add(result, self.peer, self.region)?;
                self.port.finish_transmits()?;
                let fetched = result.word(0).load(Relaxed);
                ensure!(fetched == sum, "fetched {fetched} after {sum} additions");
            }
        }
        self.exchange_signals()
    }

    fn verify_sum(&mut self, member: Member) -> Result<()> {
        self.fetch_adds(2)?;
        let found = self.source().word(0).load(Relaxed);
        ensure!(self.leads || found == self.sum, "the target holds {found} after {} additions", self.sum);
        member.meet_while(|| self.progress())
    }

    fn gets_data(&self) -> bool {
        match self.work.pattern {
            Pattern::Stream | Pattern::Write => !self.leads,
            Pattern::Read | Pattern::ReadOne => self.leads,
            _ => true,
        }
    }
}

fn stamp(buffer: &Buffer, len: usize, value: u64) {
    (0..len).step_by(CACHE_LINE).for_each(|offset| buffer.byte(offset).store(value as u8, Relaxed));
}

fn is_stamped(buffer: &Buffer, len: usize, value: u64) -> bool {
    (0..len).step_by(CACHE_LINE).all(|offset| buffer.byte(offset).load(Relaxed) == value as u8)
}

impl<P: Port> Contender for Link<'_, P> {
    fn run(&mut self, repetitions: usize) -> Result<usize> {
        match self.work.pattern {
            Pattern::Latency => self.ping_pong(repetitions, false),
            Pattern::Touched => self.ping_pong(repetitions, true),
            Pattern::Stream => (0..repetitions).try_for_each(|_| self.stream_window()),
            Pattern::FetchAdd => self.fetch_adds(repetitions),
            _ => self.rma(repetitions),
        }?;
        Ok(repetitions * self.work.transfers())
    }

    fn progress(&mut self) -> Result<()> {
        self.port.progress()
    }

    fn verify(&mut self, member: Member, seed: u64) -> Result<()> {
        if self.work.pattern == Pattern::FetchAdd {
            return self.verify_sum(member);
        }
        self.source().fill(seed + member.rank as u64);
        member.meet()?;
        if self.work.pattern.is_ping_pong() { self.ping_pong(1, false) } else { self.run(1).map(drop) }?;
        member.meet_while(|| self.progress())?;
        let start = Instant::now();
        while self.gets_data() {
            match self.sink().check(seed + 1 - member.rank as u64, self.work.span()) {
                Ok(()) => break,
                Err(_) if self.writes() && start.elapsed() < VISIBLE_WITHIN => self.progress()?,
                Err(error) => return Err(error),
            }
        }
        member.meet_while(|| self.progress())
    }
}
