//! One peer as the shared-memory transport sees it: our channel to it, its segments, and the socket between us.

use std::{
    os::fd::BorrowedFd,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{
    channel::{self, Channel, Ring},
    copier::Copier,
    copies::CopyState,
    doorbell::{self, RECORDS},
    handles::PeerHandles,
    overflow,
    passing::Passing,
    pool::Leases,
    remote::PeerMappings,
    ring::RingWriter,
    tuner::Tuners,
};
use crate::{
    base::{Address, Error, PeerId},
    mem::{Extension, Words},
    os::poll::Timer,
    transport::dialler::Dialler,
};

/// How long to wait for a target that may be reading, each time that it has got further.
const READER_PAUSE: Duration = Duration::from_micros(10);

/// Whether our greeting has gone.
pub enum Greeting {
    /// The peer knows of no channel, so nothing can be written.
    Unsent {
        address: Address,
        dialler: Dialler,
    },
    Sent,
}

/// Our wish to retire a link, which `retire.rs` carries out.
pub struct RetirementRequest {
    /// The link's positions when we wished it. Any change keeps the link.
    pub activity: [u64; 4],
    /// When the signal was set.
    pub asked: Option<Instant>,
}

/// The link to one peer. Its two directions come up apart: we can write once `greeting` is sent (`dial.rs`), and read once
/// the peer's greeting has given us `remote` (`accept.rs`). It ends in `ending.rs`, or idle in `retire.rs`.
pub struct ShmLink {
    /// Private memory until the greeting has gone.
    pub channel: Channel,
    pub writer: RingWriter,
    pub overflow: overflow::OverflowWriter,
    pub greeting: Greeting,
    pub remote: Option<PeerMappings>,
    /// A link that the peer retired before this one began, until its records are delivered.
    pub earlier: Option<Box<ShmLink>>,
    pub handles: PeerHandles,
    pub passing: Passing,
    pub copier: Copier,
    pub tuners: Tuners,
    pub pool_leases: Leases,
    pub staging_leases: Leases,
    /// Whether the peer has been sent our staging segment.
    pub shares_staging: bool,
    /// How much the reader had read, and its signals, at the last send that found no room.
    pub blocked: (u64, u64),
    pub copies: CopyState,
    pub retirement: Option<RetirementRequest>,
    /// The error with which it ends once its records are delivered.
    pub ending: Option<Error>,
}

/// The signals that decide whether a send finds room.
pub const ROOM_SIGNALS: u64 = channel::HOLD | channel::HAS_POOL | channel::NO_STAGING;

impl ShmLink {
    #[inline(never)]
    pub fn new(greeting: Greeting) -> nix::Result<Box<Self>> {
        Ok(Box::new(Self {
            channel: Channel::private()?,
            writer: RingWriter::default(),
            overflow: overflow::OverflowWriter::default(),
            greeting,
            remote: None,
            earlier: None,
            handles: PeerHandles::default(),
            passing: Passing::default(),
            copier: Copier::default(),
            tuners: Tuners::default(),
            pool_leases: Leases::default(),
            staging_leases: Leases::default(),
            shares_staging: false,
            blocked: (0, 0),
            copies: CopyState::default(),
            retirement: None,
            ending: None,
        }))
    }

    /// Sets up the channel that the greeting is about to name.
    pub fn prepare(&self, channel: &Channel, peer: PeerId, sleeps: bool) {
        channel.store(channel::SIGNALS, channel::MAY_SLEEP, Relaxed);
        channel.store(channel::WRITER_SLEEPS, sleeps.into(), Relaxed);
        channel.store(channel::VISIT_SLOT, peer.index() as u64, Relaxed);
        self.copies.publish_epoch(channel);
    }

    pub fn begin(&mut self, channel: Channel, overflow: Extension) {
        (self.channel, self.overflow.memory, self.greeting) = (channel, Some(overflow), Greeting::Sent);
        // A send that waited for the greeting finds room now.
        self.blocked.0 = u64::MAX;
    }

    #[inline(always)]
    pub fn has_greeted(&self) -> bool {
        matches!(self.greeting, Greeting::Sent)
    }

    pub fn leave_remotes(&mut self, inbox: BorrowedFd, is_gone: bool) {
        self.earlier.take().into_iter().for_each(|mut earlier| earlier.leave_remotes(inbox, true));
        self.remote.take().into_iter().for_each(|remote| remote.leave(inbox, is_gone));
    }

    /// Whether the endpoint with this token has taken our channel, so that its records may answer ours.
    pub fn is_read_by(&self, token: u64) -> bool {
        self.channel.load(channel::READER, Relaxed) == channel::mark(token)
    }

    /// Looks at how much the reader has read. The number has no meaning but that it grows.
    pub fn refresh(&mut self) -> u64 {
        self.writer.refresh::<Ring>(&self.channel) + self.overflow.refresh(&self.channel)
    }

    pub fn is_still_blocked(&mut self) -> bool {
        (self.refresh(), self.signals() & ROOM_SIGNALS) == self.blocked
    }

    /// See `Copies::await_execution`.
    pub fn await_execution(&mut self) -> bool {
        let (Some(remote), end) = (&self.remote, self.writer.position()) else { return false };
        let mailbox = if remote.hosts { &self.channel } else { &remote.channel };
        if remote.mailbox.comes_before(mailbox, end) || self.writer.is_behind_marker() {
            return false;
        }
        // The reader says at once only that it has passed a record with a leased buffer.
        let will_say = self.pool_leases.last_position() == Some(end) && self.signals() & channel::COLD == 0;
        let (mut read, mut since) = (self.writer.refresh::<Ring>(&self.channel), Instant::now());
        while read != end && will_say && since.elapsed() < READER_PAUSE {
            std::hint::spin_loop();
            if std::mem::replace(&mut read, self.writer.refresh::<Ring>(&self.channel)) != read {
                since = Instant::now();
            }
        }
        read == end
    }

    #[inline]
    pub fn has_leases(&self) -> bool {
        !self.pool_leases.is_empty() || !self.staging_leases.is_empty()
    }

    #[inline(always)]
    pub fn signals(&self) -> u64 {
        self.channel.load(channel::SIGNALS, Relaxed)
    }

    /// Makes sure that the peer notices what we have just published. `false` if it has retired the link without it.
    #[inline(always)]
    pub fn notify(&self, own_timer: &Timer) -> bool {
        // The signals have to be read after the record is published, or a preempted writer could miss a change.
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        let signals = self.signals();
        signals & (channel::COLD | channel::MAY_SLEEP | channel::RETIRING) == 0 || self.ring_or_wake(signals, own_timer)
    }

    #[inline(never)]
    fn ring_or_wake(&self, signals: u64, own_timer: &Timer) -> bool {
        if signals & channel::RETIRING != 0 && !self.object_to_retirement() {
            return false;
        }
        let mut wake = false;
        if signals & channel::COLD != 0 {
            match self.remote.as_ref().and_then(|remote| remote.segments.as_ref()) {
                Some(segments) => RECORDS.ring(&segments.bell, self.channel.load(channel::BELL_SLOT, Relaxed) as usize),
                None => wake = true,
            }
        }
        if signals & channel::MAY_SLEEP != 0 {
            wake |= doorbell::take_wake_request(&self.channel, channel::WANTS_RECORDS);
        }
        if wake {
            self.handles.wake(own_timer);
        }
        true
    }

    /// Wakes the peer if it sleeps until it can send.
    #[inline]
    pub fn offer_room(&self, own_timer: &Timer) {
        // As in `notify`.
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        if let Some(remote) =
            self.remote.as_ref().filter(|remote| remote.channel.load(channel::WRITER_SLEEPS, Relaxed) != 0)
            && doorbell::take_wake_request(&remote.channel, channel::WANTS_ROOM)
        {
            self.handles.wake(own_timer);
        }
    }
}
