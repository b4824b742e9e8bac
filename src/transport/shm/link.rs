//! One peer as the shared-memory transport sees it: our channel to it, its segments, and the socket between us.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use nix::errno::Errno;

use super::{
    channel::{self, Channel},
    cma::Copies,
    copier::Copier,
    doorbell::{self, Doorbell},
    hello::{self, Hello, Traits},
    mailbox::Mailbox,
    pool::{INJECT_POOL, Leases, STAGING},
    ring::{Reader, Writer},
    table::PeerRegions,
};
use crate::{
    base::Address,
    mem::{ReadOnly, Words},
    os::{
        cma,
        poll::{self, Timer},
        socket::Socket,
    },
};

pub enum Greeting {
    /// The channel's descriptor has not gone out, so nothing written would outlive us.
    Unsent {
        channel: OwnedFd,
        address: Address,
        deadline: Duration,
    },
    Sent,
}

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

/// What came with the peer's greeting.
pub struct Remote {
    pub channel: Channel,
    pub reader: Reader,
    pub mailbox: Mailbox<{ channel::MAILBOX }>,
    /// Whether the mailbox is in our channel.
    pub hosts: bool,
    pub heat: Heat,
    /// Our copy of what we have put in the channel's signal word.
    signals: u64,
    pub traits: Traits,
    pub bell: Doorbell,
    pub pool: ReadOnly<INJECT_POOL>,
    pub regions: PeerRegions,
    /// The process as the kernel names it, while CMA reaches it.
    pub pid: Option<i32>,
}

impl Remote {
    /// Gives `ECONNRESET` if the peer has abandoned the channel.
    pub fn map(hello: &Hello, files: &[OwnedFd], pid: i32, own: &Hello) -> nix::Result<Self> {
        let [channel, bell, pool, regions] = files else { return Err(Errno::EPROTO) };
        let (channel, ours) = (Channel::open(channel.as_fd())?, own.traits);
        // The mark is there already if an earlier attempt ran out of memory.
        let mark = channel::reader_mark(own.token);
        if !channel.replace(channel::READER, 0, mark, Relaxed) && channel.load(channel::READER, Relaxed) != mark {
            return Err(Errno::ECONNRESET);
        }
        let wanted = (hello.traits & ours).contains(Traits::ALLOWS_CMA);
        let reached = wanted && pid > 0 && cma::peek(pid, hello.token_address) == Ok(hello.token);
        if wanted && !reached {
            log::info!("CMA cannot reach peer {}; large transfers take SAR or mmap (try `weft doctor`)", hello.address);
        }
        Ok(Self {
            channel,
            reader: Reader::default(),
            mailbox: if own.token == hello.token { Mailbox::default() } else { Mailbox::new(own.token > hello.token) },
            hosts: own.token > hello.token,
            heat: Heat::Cold,
            signals: 0,
            traits: hello.traits,
            bell: Doorbell::open(bell.as_fd())?,
            pool: ReadOnly::open(pool.as_fd())?,
            regions: PeerRegions::open(regions.as_fd())?,
            pid: reached.then_some(pid),
        })
    }

    pub fn signal(&mut self, signal: u64, on: bool) {
        self.signals = if on { self.signals | signal } else { self.signals & !signal };
        self.channel.store(channel::SIGNALS, self.signals, Relaxed);
    }
}

/// The descriptors that tie us to a peer. A link to ourselves has none.
#[derive(Default)]
pub struct Ties {
    pub socket: Option<Socket>,
    /// After crossed connects, the socket that the peer made, until the peer closes it.
    pub spare: Option<Socket>,
    pub process: Option<OwnedFd>,
}

impl Ties {
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.socket.iter().chain(&self.spare).map(AsFd::as_fd).chain(self.process.iter().map(AsFd::as_fd))
    }

    #[cold]
    pub fn wake(&self, own_timer: &Timer) {
        match &self.socket {
            // A full socket will wake it anyway, and a closed one needs no waking.
            Some(socket) => drop(socket.send(hello::WAKE, &[])),
            None => own_timer.start(Duration::ZERO),
        }
    }

    pub fn is_gone(&self) -> bool {
        self.socket.as_ref().is_some_and(|socket| poll::is_hung_up(socket.as_fd()))
            || self.process.as_ref().is_some_and(|process| poll::wait_readable(process.as_fd(), Some(Duration::ZERO)))
    }

    /// Waits for something that the peer does within one chunk's copy, or for its end.
    pub fn wait_until(&self, done: impl Fn() -> bool) {
        let backoff = crossbeam_utils::Backoff::new();
        while !done() {
            if !backoff.is_completed() {
                backoff.snooze();
            } else if self.socket.is_none() || self.is_gone() {
                return;
            } else {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
    }
}

pub struct Link {
    pub channel: Channel,
    pub writer: Writer,
    pub greeting: Greeting,
    pub remote: Option<Remote>,
    pub ties: Ties,
    pub copier: Copier,
    pub pool_leases: Leases,
    pub staging_leases: Leases,
    /// Whether the peer has been sent our staging segment.
    pub shares_staging: bool,
    pub peer_staging: Option<ReadOnly<STAGING>>,
    /// The reader's position and hold signal at the last send, if that failed.
    pub blocked: Option<(u64, u64)>,
    pub copies: Copies,
}

impl Link {
    pub fn new(address: &Address, sleeps: bool, deadline: Duration) -> nix::Result<Box<Self>> {
        let (channel, file) = Channel::create("weft-channel")?;
        channel.store(channel::SIGNALS, channel::MAY_SLEEP, Relaxed);
        channel.store(channel::WRITER_SLEEPS, sleeps.into(), Relaxed);
        Ok(Box::new(Self {
            channel,
            writer: Writer::default(),
            greeting: Greeting::Unsent { channel: file, address: *address, deadline },
            remote: None,
            ties: Ties::default(),
            copier: Copier::default(),
            pool_leases: Leases::default(),
            staging_leases: Leases::default(),
            shares_staging: false,
            peer_staging: None,
            blocked: None,
            copies: Copies::default(),
        }))
    }

    /// Whether the endpoint with this token has taken our channel, so that its records may answer ours.
    pub fn is_read_by(&self, token: u64) -> bool {
        self.channel.load(channel::READER, Relaxed) == channel::reader_mark(token)
    }

    #[inline]
    pub fn has_leases(&self) -> bool {
        !self.pool_leases.is_empty() || !self.staging_leases.is_empty()
    }

    #[inline(always)]
    pub fn signals(&self) -> u64 {
        self.channel.load(channel::SIGNALS, Relaxed)
    }

    /// Makes sure that the peer notices what we have just published.
    #[inline(always)]
    pub fn notify(&self, own_timer: &Timer) {
        // The signals have to be read after the record is published, or a preempted writer could miss a change.
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        let signals = self.signals();
        if signals & (channel::COLD | channel::MAY_SLEEP) != 0 {
            self.call_attention(signals, own_timer);
        }
    }

    #[inline(never)]
    fn call_attention(&self, signals: u64, own_timer: &Timer) {
        let mut wake = false;
        if signals & channel::COLD != 0 {
            match &self.remote {
                Some(remote) => doorbell::ring(&remote.bell, self.channel.load(channel::BELL_SLOT, Relaxed) as usize),
                // The doorbell comes with the peer's greeting.
                None => wake = true,
            }
        }
        if signals & channel::MAY_SLEEP != 0 {
            wake |= doorbell::take_wake_request(&self.channel, channel::WANTS_RECORDS);
        }
        if wake {
            self.ties.wake(own_timer);
        }
    }

    /// Tells the peer to look for our requests to be woken, from now on.
    pub fn announce_sleeping(&mut self) {
        self.channel.store(channel::WRITER_SLEEPS, 1, Relaxed);
        self.remote.iter_mut().for_each(|remote| remote.signal(channel::MAY_SLEEP, true));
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
            self.ties.wake(own_timer);
        }
    }
}
