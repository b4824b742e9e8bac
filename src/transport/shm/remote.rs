//! What a peer's greeting gives us: its channel to us, and its endpoint's segments.

use std::{
    cell::RefCell,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::Ordering::Relaxed,
};

use nix::errno::Errno;

use super::{
    channel::{self, Channel},
    doorbell::Doorbell,
    hello::{Hello, Traits},
    inbox::{self, Location},
    mailbox::Mailbox,
    overflow,
    pool::{INJECT_POOL, STAGING},
    ring::RingReader,
    table::PeerRegions,
    windows::PeerWindows,
};
use crate::{
    base::{Path, RmaIovs, is_scarcity},
    mem::{Buffer, ReadOnly, Words},
    os::cma::{self, Direction},
};

/// How closely we watch a peer's ring.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Heat {
    /// Polled, and it has had records since the last tick.
    Busy,
    Idle,
    /// Polled for one more tick, while the writer starts to ring the doorbell.
    Cooling,
    Cold,
}

/// What an endpoint shares with all its peers. A link works without them, only more slowly.
pub struct Segments {
    pub bell: Doorbell,
    pub pool: ReadOnly<INJECT_POOL>,
    pub regions: PeerRegions,
}

impl Segments {
    pub fn map([bell, pool, regions]: [BorrowedFd; 3]) -> nix::Result<Self> {
        Ok(Self { bell: Doorbell::open(bell)?, pool: ReadOnly::open(pool)?, regions: PeerRegions::open(regions)? })
    }

    /// Opens them through `/proc`. `None` if the peer has gone, or has to be asked for them.
    pub fn fetch(hello: &Hello, pid: i32) -> nix::Result<Option<Self>> {
        let fetch = || {
            let [bell, pool, regions] = hello.files.map(|file| file.open(pid));
            Self::map([bell?.as_fd(), pool?.as_fd(), regions?.as_fd()])
        };
        match fetch() {
            Err(error) if is_scarcity(error) => Err(error),
            fetched => Ok(fetched.ok()),
        }
    }
}

/// The peer's staging segment.
pub enum PeerStaging {
    Mapped(ReadOnly<STAGING>),
    /// There was no address space for it. What the peer put there before it heard of that is read from the file.
    File(OwnedFd),
}

/// The receiving half of a link: the peer's channel with our cursors in it, and whatever else of the peer's we have mapped.
pub struct PeerMappings {
    pub channel: Channel,
    pub reader: RingReader,
    pub mailbox: Mailbox<{ channel::MAILBOX }>,
    /// Whether the mailbox is in our channel.
    pub hosts: bool,
    pub heat: Heat,
    /// Our copy of what we have put in the channel's signal word.
    signals: u64,
    pub segments: Option<Segments>,
    /// A cell, since our help with a copy maps memory while a record of the channel is in hand.
    pub windows: RefCell<PeerWindows>,
    /// Whether the peer has been asked for them.
    pub has_asked: bool,
    pub staging: Option<PeerStaging>,
    pub overflow: overflow::OverflowReader,
    pub hello: Hello,
    /// The process as the kernel names it, while CMA reaches it.
    pub pid: Option<i32>,
}

impl PeerMappings {
    /// Maps the peer's channel and marks it as ours to read. This may be repeated.
    pub fn map(hello: &Hello, location: &Location, pid: i32, own: &Hello, inbox: BorrowedFd) -> nix::Result<Self> {
        let (channel, overflow) = inbox::open_channel(inbox, location, hello.token)?;
        let mark = channel::mark(own.token);
        channel.replace(channel::READER, 0, mark, Relaxed);
        if ![mark, channel::RETIRED_UNREAD].contains(&channel.load(channel::READER, Relaxed)) {
            return Err(Errno::EPROTO);
        }
        let wanted = (hello.traits & own.traits).contains(Traits::ALLOWS_CMA);
        let reached = wanted && pid > 0 && cma::peek(pid, hello.token_address) == Ok(hello.token);
        if wanted && !reached {
            log::info!("CMA cannot reach peer {}; large transfers take SAR or mmap (try `weft doctor`)", hello.address);
        }
        Ok(Self {
            channel,
            reader: RingReader::default(),
            mailbox: if own.token == hello.token { Mailbox::default() } else { Mailbox::new(own.token > hello.token) },
            hosts: own.token > hello.token,
            heat: Heat::Cold,
            signals: 0,
            segments: None,
            windows: PeerWindows::new(pid).into(),
            has_asked: false,
            staging: None,
            overflow: overflow::OverflowReader::new(overflow),
            hello: *hello,
            pid: reached.then_some(pid),
        })
    }

    /// Whether the peer has memory that we could map.
    #[inline]
    pub fn has_allocations(&self) -> bool {
        self.segments.as_ref().is_some_and(|segments| segments.regions.has_allocations())
    }

    /// How we can copy to and from these virtual addresses of the peer's, if at all.
    pub fn path_to(&self, theirs: &RmaIovs) -> Option<Path> {
        let is_mapped = self.segments.as_ref().filter(|_| self.has_allocations()).is_some_and(|segments| {
            theirs.iter().all(|iov| self.windows.borrow_mut().view(&segments.regions, iov).is_some())
        });
        if is_mapped { Some(Path::Mapped) } else { self.pid.map(|_| Path::Cma) }
    }

    /// Copies between those and our buffer from `offset` on.
    pub fn copy(&self, local: &Buffer, mut offset: usize, direction: Direction, theirs: &RmaIovs) -> nix::Result<Path> {
        let (Some(Path::Mapped), Some(segments), false) = (self.path_to(theirs), &self.segments, local.has_ended())
        else {
            return local.copy_across(offset, self.pid.ok_or(Errno::EFAULT)?, direction, theirs).map(|()| Path::Cma);
        };
        for iov in theirs.iter() {
            let mut windows = self.windows.borrow_mut();
            let bytes = windows.view(&segments.regions, iov).ok_or(Errno::EFAULT)?;
            match direction {
                Direction::Pull => local.target().ok_or(Errno::EFAULT)?.write(offset, bytes.as_view()),
                Direction::Push => local.part(offset, bytes.len()).copy_to(bytes),
            }
            offset += iov.len as usize;
        }
        Ok(Path::Mapped)
    }

    pub fn has_signal(&self, signal: u64) -> bool {
        self.signals & signal != 0
    }

    pub fn signal(&mut self, signal: u64, on: bool) {
        self.signals = if on { self.signals | signal } else { self.signals & !signal };
        self.channel.store(channel::SIGNALS, self.signals, Relaxed);
    }

    /// Whether the peer gave the link up before we came to it. Its records are still to be read.
    pub fn was_retired_unread(&self) -> bool {
        self.channel.load(channel::READER, Relaxed) == channel::RETIRED_UNREAD
    }

    /// Tells the writer that we read no more, and frees what it cannot need.
    pub fn leave(mut self, inbox: BorrowedFd, writer_is_gone: bool) {
        self.signal(channel::CLOSED, true);
        inbox::discard(inbox, self.hello.part, channel::leave(&self.channel) || writer_is_gone);
    }
}
