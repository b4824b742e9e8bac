//! The state of an endpoint's TCP transport, and the tables of its sockets.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use hashbrown::HashMap;

use super::{
    closing::ClosingLink,
    handshake::{Attempt, Handshake},
    link::{Link, Retirement, STAGING_SIZE},
    liveness::Liveness,
};
use crate::{
    base::{Address, AuthKey, Error, PeerId, Result, Secret, Settings},
    mem::{Gather, Payload, Scatter},
    os::{
        poll::Timer,
        poller::{Interest, Poller},
        process,
        tcp::{Listener, Stream},
    },
    transport::{
        Resources,
        background::BackgroundProgress,
        dialler::Dialler,
        proof::{ProofKey, Refusals},
    },
};

/// What a listener gives a caller for its request, and again for its response.
pub const CALLER_TIME_LIMIT: Duration = Duration::from_secs(5);
/// The peers that get a warning each, and those that the statistics name, for having TCP where verbs was possible.
const WARNED_PEERS: usize = 8;
const NAMED_PEERS: usize = 1024;

/// What an event of the poller is about.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Watched {
    Listener,
    Timer,
    Link(PeerId),
    Dial(PeerId),
    Caller(u64),
}

impl Watched {
    const SHIFT: u32 = 3;

    pub fn token(self) -> u64 {
        let (kind, number) = match self {
            Self::Listener => (0, 0),
            Self::Timer => (1, 0),
            Self::Link(peer) => (2, peer.0.into()),
            Self::Dial(peer) => (3, peer.0.into()),
            Self::Caller(number) => (4, number),
        };
        number << Self::SHIFT | kind
    }

    pub fn from_token(token: u64) -> Self {
        let number = token >> Self::SHIFT;
        match token % (1 << Self::SHIFT) {
            0 => Self::Listener,
            1 => Self::Timer,
            2 => Self::Link(PeerId(number as u32)),
            3 => Self::Dial(PeerId(number as u32)),
            _ => Self::Caller(number),
        }
    }
}

/// A connection whose handshake is under way.
pub struct Greeting {
    pub socket: Stream,
    /// As much of the next message as has come.
    pub received: Vec<u8>,
}

impl Greeting {
    pub fn new(socket: Stream) -> Self {
        Self { socket, received: Vec::new() }
    }

    /// Reads no further than the message's end, and gives it once it is whole.
    pub fn receive<const LEN: usize>(&mut self) -> Result<Option<[u8; LEN]>> {
        let mut room = [0; LEN];
        let count = Scatter::default().with(&mut room[self.received.len()..]).read(self.socket.as_fd())?;
        self.received.extend_from_slice(&room[self.received.len()..][..count]);
        Ok(self.received.first_chunk().copied().inspect(|_| self.received.clear()))
    }

    /// A socket that has carried so little has room for any of the messages.
    pub fn send(&self, message: &[u8]) -> Result {
        let count = Gather::default().with(Payload::bytes(message)).write(self.socket.as_fd())?;
        if count == message.len() { Ok(()) } else { Err(Error::FI_ECONNRESET) }
    }
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum DialStep {
    Connecting,
    /// The request has gone, and then the response.
    Requested,
    Responded,
}

pub struct DialAttempt {
    pub greeting: Greeting,
    pub handshake: Handshake,
    pub step: DialStep,
    pub began_at: Duration,
    /// When the peer's kernel took the connection.
    pub connected_at: Option<Duration>,
    pub liveness: Liveness,
}

/// A link of ours that is not up yet.
pub struct PendingDial {
    pub address: Address,
    pub listener: SocketAddr,
    pub dialler: Dialler,
    /// `None` between two attempts.
    pub attempt: Option<DialAttempt>,
    /// The engine has asked to retire the link, and has to hear that it stays.
    pub is_unwanted: bool,
}

/// A connection that we have accepted, from somebody who has proved nothing yet.
pub struct Caller {
    pub greeting: Greeting,
    pub from: SocketAddr,
    pub deadline: Duration,
    /// Once its request has passed: that, and our challenge.
    pub challenged: Option<(Handshake, u64)>,
}

/// The TCP transport of one RDM endpoint: a listener, and a socket for each peer that it talks to.
///
/// The engine calls it through `interface.rs`, under the endpoint's lock. A record is written within the call that sends
/// it. All sockets share one poller, which an endpoint with no connection reads only once in a tick of the coarse clock.
pub struct Tcp {
    pub(super) settings: Arc<Settings>,
    auth_key: Option<AuthKey>,
    pub(super) address: Address,
    pub(super) listener: Listener,
    /// Where that is.
    pub(super) socket: SocketAddr,
    pub(super) poller: Poller,
    pub(super) timer: Timer,
    pub(super) attempt: Attempt,
    /// By `PeerId`, and how many there are.
    pub(super) links: Vec<Option<Box<Link>>>,
    pub(super) link_count: usize,
    /// The links that the next poll has to look at whatever their sockets say, and how many others wait for room.
    pub(super) pending: Vec<PeerId>,
    pub(super) full_links: usize,
    pub(super) dials: HashMap<PeerId, PendingDial>,
    /// By a number that grows, so the oldest comes first.
    pub(super) callers: BTreeMap<u64, Caller>,
    pub(super) last_caller: u64,
    /// When to accept again, after the process has run out of descriptors.
    pub(super) accept_at: Option<Duration>,
    pub(super) closing: Vec<ClosingLink>,
    pub(super) refusals: Refusals,
    /// What every link reads into. Empty until the first comes up.
    pub(super) staging: Vec<u8>,
    pub(super) scratch: Vec<u8>,
    /// The key of the latest grant.
    pub(super) last_key: u64,
    /// The link that last had data, and how many times in a row.
    pub(super) hot: (PeerId, u32),
    pub(super) polls: u32,
    /// The coarse time of the last look at timeouts, and the time of the next look for cut links.
    pub(super) last_tick: Duration,
    pub(super) next_check: Duration,
    /// Whether a run of records is being gathered, and where the link's stream ended when that began.
    pub(super) is_gathering: bool,
    pub(super) promised_before: u64,
    pub(super) needs_rearm: bool,
    /// Since when a sleeper has waited for the kernel to send, with no ticket confirmed.
    pub(super) stalled_since: Option<Duration>,
    pub(super) background: Arc<BackgroundProgress>,
    /// Whether the domain has an RDMA device, and the peers that have one and still got TCP.
    has_device: bool,
    pub(super) without_verbs: Vec<SocketAddr>,
    epoch: Instant,
}

impl Tcp {
    #[inline(never)]
    pub(super) fn new(resources: &Resources, listener: Listener, address: Address) -> nix::Result<Box<Self>> {
        let (poller, timer) = (Poller::new()?, Timer::new()?);
        poller.add(&timer, Watched::Timer.token())?;
        let (links, pending, dials, callers, closing, refusals, staging, scratch, background, without_verbs) =
            Default::default();
        Ok(Box::new(Self {
            settings: resources.settings.clone(),
            auth_key: resources.auth_key.cloned(),
            address,
            socket: listener.address()?,
            listener,
            poller,
            timer,
            attempt: Attempt::first(process::random()?),
            links,
            link_count: 0,
            pending,
            full_links: 0,
            dials,
            callers,
            last_caller: 0,
            accept_at: None,
            closing,
            refusals,
            staging,
            scratch,
            // What another transport had granted before a change of route is then no key of ours.
            last_key: process::random()? / 2,
            hot: (PeerId::ANY, 0),
            polls: 0,
            last_tick: Duration::ZERO,
            next_check: Duration::ZERO,
            is_gathering: false,
            promised_before: 0,
            needs_rearm: false,
            stalled_since: None,
            background,
            has_device: resources.device.is_some(),
            without_verbs,
            epoch: Instant::now(),
        }))
    }

    pub(super) fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    pub(super) fn has_key(&self) -> bool {
        self.auth_key.is_some()
    }

    pub(super) fn key(&self, listener: Secret) -> ProofKey {
        ProofKey::new(listener, self.auth_key.as_ref())
    }

    #[inline]
    pub(super) fn link(&self, peer: PeerId) -> Option<&Link> {
        self.links.get(peer.index())?.as_deref()
    }

    #[inline]
    pub(super) fn link_mut(&mut self, peer: PeerId) -> Option<&mut Link> {
        self.links.get_mut(peer.index())?.as_deref_mut()
    }

    /// Runs work on a link, and sees to what that leaves to do.
    #[inline]
    pub(super) fn with_link<R>(&mut self, peer: PeerId, work: impl FnOnce(&mut Link) -> R) -> Option<R> {
        let outcome = work(self.link_mut(peer)?);
        self.follow_up(peer);
        Some(outcome)
    }

    /// Has the poller, or the list of pending links, show what a link waits for.
    #[inline]
    pub(super) fn follow_up(&mut self, peer: PeerId) {
        let Some(link) = self.links.get_mut(peer.index()).and_then(Option::as_deref_mut) else { return };
        let interest = Interest { read: !link.is_deferred, write: link.is_full || link.is_draining };
        if interest != link.interest {
            self.full_links = self.full_links + usize::from(interest.write) - usize::from(link.interest.write);
            self.stalled_since = self.stalled_since.filter(|_| interest.write);
            self.needs_rearm |= link.is_deferred;
            link.interest = interest;
            let watch = |socket, interest| self.poller.watch(socket, Watched::Link(peer).token(), interest);
            let far_end = link.far_end.iter().try_for_each(|end| watch(end, Interest { write: false, ..interest }));
            let watched = watch(&link.socket, interest).and(far_end);
            link.check(watched.map_err(Error::from));
        }
        let (has_work, awaits_kernel) = (link.has_work(), link.awaits_kernel());
        // A sleeper that has its timer for a ticket or a deferred link must not be woken by its own last poll.
        self.needs_rearm |=
            has_work || link.pacing.owes_acknowledgement() || awaits_kernel && self.stalled_since.is_none();
        let is_due = has_work || link.is_deferred || awaits_kernel || link.pacing.is_active();
        if is_due && !std::mem::replace(&mut link.is_pending, true) {
            self.pending.push(peer);
        }
    }

    /// Makes sure that a link can be added.
    pub(super) fn reserve(&mut self) -> Result {
        self.staging.try_reserve_exact(STAGING_SIZE - self.staging.len()).map_err(|_| Error::FI_ENOMEM)?;
        self.staging.resize(STAGING_SIZE, 0);
        Ok(())
    }

    /// It takes the place of any dial. The socket is in the poller already.
    pub(super) fn add_link(&mut self, peer: PeerId, address: &Address, mut link: Box<Link>) {
        if self.dials.get(&peer).is_some_and(|dial| dial.is_unwanted) {
            link.retirement = Retirement::Declined;
        }
        self.remove_dial(peer);
        self.dismiss_until(link.remote);
        let watched = self.poller.watch(&link.socket, Watched::Link(peer).token(), Interest::READ);
        link.check(watched.map_err(Error::from));
        link.listener.into_iter().for_each(|listener| self.note_without_verbs(address, listener));
        self.links.resize_with(self.links.len().max(peer.index() + 1), || None);
        self.links[peer.index()] = Some(link);
        (self.link_count, self.hot, self.needs_rearm) = (self.link_count + 1, (peer, 0), true);
        self.follow_up(peer);
    }

    pub(super) fn remove_link(&mut self, peer: PeerId) -> Option<Box<Link>> {
        let link = self.links.get_mut(peer.index())?.take()?;
        link.far_end.iter().chain([&link.socket]).for_each(|socket| self.poller.remove(socket));
        (self.link_count, self.full_links) = (self.link_count - 1, self.full_links - usize::from(link.interest.write));
        Some(link)
    }

    /// Ends a link with one last frame, which the peer is to get behind all the others.
    pub(super) fn close_with(&mut self, peer: PeerId, mut link: Box<Link>, last: u8) {
        link.give_back_buffers();
        link.say(last, 0);
        link.output.promise_all();
        self.closing.push(ClosingLink::new(peer, link, self.now()));
        self.needs_rearm = true;
    }

    pub(super) fn advance_closing(&mut self) {
        let (now, variable) = (self.now(), self.settings.profile.variable("connect_timeout"));
        let patience = (self.settings.connect_timeout, variable.as_str());
        self.closing.retain_mut(|closing| closing.advance(&mut self.staging, patience, now));
    }

    pub(super) fn remove_dial(&mut self, peer: PeerId) {
        self.dials.remove(&peer).and_then(|dial| dial.attempt).inspect(|it| self.poller.remove(&it.greeting.socket));
    }

    fn note_without_verbs(&mut self, address: &Address, listener: SocketAddr) {
        // A bare socket address does not say whether its host has a device.
        let is_known = address.rdma && address.place.host != 0;
        let could_have =
            is_known && self.settings.has_verbs() && (self.has_device || crate::os::host::has_rdma_device());
        let socket = address.socket.unwrap_or(listener);
        if !could_have || self.without_verbs.len() == NAMED_PEERS || self.without_verbs.contains(&socket) {
            return;
        }
        self.without_verbs.push(socket);
        if self.without_verbs.len() <= WARNED_PEERS {
            let cause = match self.has_device {
                true => "no link could be made between the devices",
                false => "this domain has none; see weft doctor, and the parameters iface and device_name",
            };
            log::warn!(
                "the peer at {socket} is reached by TCP, which is slower, though both hosts have an RDMA device: {cause}"
            );
        }
    }
}
