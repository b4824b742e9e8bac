//! The traffic of each pattern between two endpoints, with the calls that fabtests makes. Member 0 leads.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::buffer::{Buffer, Buffers, CACHE_LINE};
use super::fabric::{Endpoint, Needs, Region};
use super::team::{Member, Team};
use super::turns::{self, Contender, Samples};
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

pub struct Link<'a> {
    pub endpoint: Endpoint,
    work: Work,
    buffers: &'a Buffers,
    signals: Buffers,
    leads: bool,
    peer: u64,
    region: Region,
    /// Counts messages alike on both sides. As in fabtests, no two have the same tag.
    tag: u64,
}

/// Measures `work` on each provider, with its backlog, in one pair of processes.
pub fn compare(team: &Team, work: Work, contenders: &[(&str, Backlog)], budget: Duration) -> Result<Samples> {
    team.run(|member| {
        let buffers = Buffers::new(work.span())?;
        let open = |&(provider, backlog)| Link::open(member, provider, work, &buffers, backlog, 1);
        turns::within(member, &mut contenders.iter().map(open).collect::<Result<Vec<_>>>()?, budget)
    })
}

impl<'a> Link<'a> {
    /// Connects the two members of a pair, with room for `peers` addresses.
    pub fn open(
        member: Member,
        provider: &str,
        work: Work,
        buffers: &'a Buffers,
        backlog: Backlog,
        peers: usize,
    ) -> Result<Self> {
        let receives = if let Backlog::Posted(count) = backlog { count + work.window() + 1 } else { 0 };
        let mut endpoint = Endpoint::alone(provider, Needs { rma: work.pattern.is_rma(), receives }, peers)?;
        let exposed = match work.pattern {
            Pattern::Write | Pattern::WriteBoth => endpoint.expose(&buffers.sink, work.span())?,
            Pattern::Read | Pattern::ReadBoth => endpoint.expose(&buffers.source, work.span())?,
            _ => Region::default(),
        };
        let (name, region) = member.swap(&(endpoint.name()?, exposed))?;
        let (peer, signals) = (endpoint.insert(&name)?, Buffers::new(SIGNAL_SIZE)?);
        let mut link = Self { endpoint, work, buffers, signals, leads: member.rank == 0, peer, region, tag: 0 };
        link.build(backlog).with_context(|| format!("building the backlog of {provider}"))?;
        link.exchange_signals()?;
        member.meet_while(|| link.progress())?;
        Ok(link)
    }

    fn build(&mut self, backlog: Backlog) -> Result<()> {
        let tags = |count: usize| BACKLOG_TAGS..BACKLOG_TAGS + count as u64;
        let Self { endpoint, signals, peer, .. } = self;
        match backlog {
            Backlog::None => Ok(()),
            Backlog::Posted(count) => {
                tags(count).try_for_each(|tag| endpoint.receive_nothing(&signals.sink, SIGNAL_SIZE, tag))
            }
            Backlog::Unexpected(count) => {
                tags(count).try_for_each(|tag| endpoint.send(&signals.source, SIGNAL_SIZE, *peer, tag))
            }
        }
    }

    fn expect_signal(&mut self) -> Result<()> {
        self.endpoint.receive(&self.signals.sink, SIGNAL_SIZE, SIGNAL_TAG)
    }

    fn signal(&mut self) -> Result<()> {
        self.endpoint.send(&self.signals.source, SIGNAL_SIZE, self.peer, SIGNAL_TAG)?;
        self.endpoint.finish_transmits()
    }

    fn exchange_signals(&mut self) -> Result<()> {
        self.expect_signal()?;
        self.signal()?;
        self.endpoint.finish_receives()
    }

    fn ping_pong(&mut self, round_trips: usize, touches: bool) -> Result<()> {
        let (Buffers { source, sink }, size) = (self.buffers, self.work.size);
        let tags = self.tag..self.tag + round_trips as u64;
        self.tag = tags.end;
        let send = |endpoint: &mut Endpoint, tag| {
            if touches {
                stamp(source, size, tag);
            }
            endpoint.send(source, size, self.peer, tag)?;
            endpoint.finish_transmits()
        };
        self.endpoint.receive(sink, size, tags.start)?;
        for tag in tags {
            if self.leads {
                send(&mut self.endpoint, tag)?;
            }
            self.endpoint.finish_receives()?;
            ensure!(!touches || is_stamped(sink, size, tag), "message {tag} arrived with a stale cache line");
            if tag + 1 < self.tag {
                self.endpoint.receive(sink, size, tag + 1)?;
            }
            if !self.leads {
                send(&mut self.endpoint, tag)?;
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
            tags.try_for_each(|tag| self.endpoint.send(source, size, self.peer, tag))?;
            self.endpoint.finish_transmits()?;
            self.endpoint.finish_receives()
        } else {
            tags.try_for_each(|tag| self.endpoint.receive(sink, size, tag))?;
            self.endpoint.finish_receives()?;
            self.signal()
        }
    }

    fn rma(&mut self, windows: usize) -> Result<()> {
        let (Work { pattern, size }, window) = (self.work, self.work.window());
        let stride = if pattern.is_two_way_rma() { size } else { 0 };
        let initiates = self.leads || pattern.is_two_way_rma();
        for _ in 0..if initiates { windows } else { 0 } {
            for offset in (0..window).map(|slot| slot * stride) {
                if matches!(pattern, Pattern::Write | Pattern::WriteBoth) {
                    self.endpoint.write(&self.buffers.source, offset, size, self.peer, self.region)?;
                } else {
                    self.endpoint.read(&self.buffers.sink, offset, size, self.peer, self.region)?;
                }
            }
            self.endpoint.finish_transmits()?;
        }
        // Injected writes have no completion, so the turn lasts until a message behind them has arrived.
        self.exchange_signals()
    }

    fn gets_data(&self) -> bool {
        match self.work.pattern {
            Pattern::Stream | Pattern::Write => !self.leads,
            Pattern::Read => self.leads,
            _ => true,
        }
    }
}

fn stamp(buffer: &Buffer, len: usize, value: u64) {
    (0..len).step_by(CACHE_LINE).for_each(|offset| buffer.word(offset).store(value, Relaxed));
}

fn is_stamped(buffer: &Buffer, len: usize, value: u64) -> bool {
    (0..len).step_by(CACHE_LINE).all(|offset| buffer.word(offset).load(Relaxed) == value)
}

impl Contender for Link<'_> {
    fn run(&mut self, repetitions: usize) -> Result<usize> {
        match self.work.pattern {
            Pattern::Latency => self.ping_pong(repetitions, false),
            Pattern::Touched => self.ping_pong(repetitions, true),
            Pattern::Stream => (0..repetitions).try_for_each(|_| self.stream_window()),
            _ => self.rma(repetitions),
        }?;
        Ok(repetitions * self.work.transfers())
    }

    fn progress(&mut self) -> Result<()> {
        self.endpoint.progress()
    }

    fn verify(&mut self, member: Member, seed: u64) -> Result<()> {
        self.buffers.source.fill(seed + member.rank as u64);
        member.meet()?;
        if self.work.pattern.is_ping_pong() { self.ping_pong(1, false) } else { self.run(1).map(drop) }?;
        member.meet_while(|| self.progress())?;
        let start = Instant::now();
        let may_lag = matches!(self.work.pattern, Pattern::Write | Pattern::WriteBoth);
        while self.gets_data() {
            match self.buffers.sink.check(seed + 1 - member.rank as u64, self.work.span()) {
                Ok(()) => break,
                Err(_) if may_lag && start.elapsed() < VISIBLE_WITHIN => self.progress()?,
                Err(error) => return Err(error),
            }
        }
        member.meet_while(|| self.progress())
    }
}
