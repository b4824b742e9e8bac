//! The state of an RDM endpoint on a device, and the making and ending of its links.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use hashbrown::HashMap;
use slab::Slab;

use super::{
    buffers::{ReceivePool, SEND_FRAMES, SendPool},
    credits::MIN_WINDOW,
    lanes::{Lane, UNHEARD},
    link::{FRAMES_IN_FLIGHT, Link, Role, State, Work, WorkKind},
    moves::{CHUNKS_IN_FLIGHT, Exposed, Pass},
    wire::{Attempt, GOODBYE_FRAME},
};
use crate::{
    base::{Address, Error, PeerId, Result, Settings, refuse},
    mem::View,
    os::{
        poll::{Poller, Timer},
        process::{coarse_time, random},
    },
    transport::verbs::device::{
        Access, Block, CmChannel, CmId, CompletionChannel, CompletionQueue, Connection, Depths, Failure, Port,
        ProtectionDomain, Queues, WorkCompletion,
    },
};

/// Besides frames, a link may have a probe and a goodbye on their way.
const LINK_WORK: usize = 2;
const OTHER_WORK: usize = LINK_WORK + CHUNKS_IN_FLIGHT;
const DEPTHS: Depths = Depths {
    sends: (FRAMES_IN_FLIGHT + LINK_WORK) as u32,
    receives: 0,
    send_elements: 1,
    receive_elements: 1,
    inline: 160,
};
/// Links beyond `max_peers`: those that are dying, knocks, and a mirror.
const SPARE_LINKS: usize = 64;
const BACKLOG: i32 = 1024;
/// How long a dead link's queue pair is kept for its flushed receives to show.
const LINGER: Duration = Duration::from_millis(100);
const NO_LINK: usize = usize::MAX;

/// A page that peers read as a probe. It also holds the goodbye frame, and takes what our own probes read.
pub type Beacon = Block<4096>;
pub const GOODBYE_AT: usize = 64;
pub const PROBE_AT: usize = 128;

/// A link that is not up yet, over all its attempts.
pub struct Dial {
    pub socket: SocketAddr,
    pub deadline: Duration,
    /// When to try again, or to knock if an attempt is under way.
    pub next: Duration,
    /// The wait after the next failed attempt. `None` if the peer began, so that we do not try ourselves.
    pub backoff: Option<Duration>,
    /// Whether to go on when nothing listens there yet.
    pub patient: bool,
    /// What the engine hears if the deadline comes.
    pub error: Error,
}

pub struct Verbs {
    pub(super) links: Slab<Link>,
    /// Each peer's primary link.
    pub(super) primaries: Vec<usize>,
    pub(super) by_queue_pair: HashMap<u32, usize>,
    pub(super) dials: HashMap<PeerId, Dial>,
    /// Not part of a link, because one that is not up may be replaced unknown to the engine.
    pub(super) exposed: HashMap<PeerId, Exposed>,
    /// The latest that was given out.
    pub(super) pass: Pass,
    pub(super) lanes: HashMap<PeerId, Lane>,
    pub(super) dialling_lanes: usize,
    /// Moves that have lost their lane, which the engine has yet to hear.
    pub(super) refused: Vec<(PeerId, u64)>,
    /// Links that have failed or owe a control frame.
    pub(super) agenda: Vec<usize>,
    /// Completions that were taken from the queue outside a poll.
    pub(super) stash: Vec<WorkCompletion>,
    pub(super) sends: SendPool,
    pub(super) receives: ReceivePool,
    pub(super) beacon: Beacon,
    pub(super) queues: Queues,
    pub(super) notifications: Arc<CompletionChannel>,
    pub(super) events: Arc<CmChannel>,
    listener: CmId,
    pub(super) poller: Poller,
    pub(super) timer: Timer,
    pub(super) address: Address,
    /// Our name, and the serial of our latest link.
    pub(super) attempt: Attempt,
    pub(super) settings: Settings,
    max_peers: usize,
    /// When events were last read.
    pub(super) looked: Duration,
    /// The earliest time at which a dial or a dead link needs something.
    pub(super) next_chore: Duration,
    pub(super) next_watch: Duration,
    /// Something happened outside a poll that the next one must deal with.
    pub(super) urgent: bool,
    pub(super) stirred: bool,
    warned_of_memory: bool,
}

pub(super) fn warn(what: &str) -> impl Fn(Failure) -> Error {
    move |failure| {
        log::warn!("cannot {what}: {failure}");
        failure.into()
    }
}

pub(super) fn listening_port(service: u16, context: u8) -> Result<u16> {
    let port = service.checked_add(context.into()).filter(|_| service != 0 || context == 0);
    port.ok_or_else(|| refuse!(ADDRESS_NOT_AVAILABLE, "an endpoint at port {service} cannot have a context {context}"))
}

/// The shared receive buffers and the peers that the settings ask for and the device's queues have room for.
fn capacity(port: &Port, settings: &Settings) -> Option<(usize, usize)> {
    let completions = port.limits.completion_depth.checked_sub(SEND_FRAMES)?;
    let receives = port.limits.shared_depth.min(Work::INDICES);
    let shared = settings.receive_buffers.min(receives.min(completions) / 2);
    // The pool rounds up to whole blocks, and the depth for no link at all covers that.
    let fixed = ReceivePool::depth(shared, 0) + ReceivePool::depth(0, 0);
    let window = usize::from(MIN_WINDOW);
    let links = (receives.checked_sub(fixed)? / window).min(completions.checked_sub(fixed)? / (window + OTHER_WORK));
    Some((shared, settings.max_peers.min(links.checked_sub(SPARE_LINKS)?)))
}

impl Verbs {
    /// Whether a port has what an RDM endpoint needs.
    pub fn runs_on(port: &Port, settings: &Settings) -> bool {
        capacity(port, settings).is_some() && port.limits.reads_issued > 0
    }

    /// Binds `service` on the port's address, or a free one for 0. Peers are refused until [`Self::listen`].
    /// A context of a scalable endpoint listens that many ports above the one in its address.
    pub fn open(port: &Arc<Port>, service: u16, context: u8, settings: &Settings) -> Result<Self> {
        let Some((shared, max_peers)) = capacity(port, settings) else {
            return Err(refuse!(NOT_SUPPORTED, "{} has no shared receive queue, or too small a one", port.device));
        };
        let links = max_peers + SPARE_LINKS;
        let failed = warn("open an RDM endpoint on the RDMA device");
        let events = CmChannel::new().map_err(&failed)?;
        let listener = CmId::new(&events, UNHEARD).map_err(&failed)?;
        let mut socket = port.address;
        socket.set_port(listening_port(service, context)?);
        listener.bind(socket).map_err(warn(&format!("bind {socket}")))?;
        socket.set_port(listener.local_address().filter(|_| service == 0).map_or(service, |bound| bound.port()));

        let domain = ProtectionDomain::new(port).map_err(&failed)?;
        let notifications = CompletionChannel::new(port).map_err(&failed)?;
        let depth = ReceivePool::depth(shared, links) + SEND_FRAMES + OTHER_WORK * links;
        let completions = CompletionQueue::new(port, depth, Some(&notifications)).map_err(&failed)?;
        let receives = ReceivePool::new(&domain, shared, links).map_err(&failed)?;
        let mut beacon = Beacon::new(&domain, Access::REMOTE_READ | Access::read_sink(port)).map_err(&failed)?;
        View::from(&GOODBYE_FRAME[..]).copy_to(beacon.view_mut(GOODBYE_AT, size_of_val(&GOODBYE_FRAME)));

        let waiting = || -> nix::Result<_> {
            let (poller, timer) = (Poller::new()?, Timer::new()?);
            poller.add(&*events, 0)?;
            poller.add(&*notifications, 0)?;
            poller.add(&timer, 0)?;
            Ok((poller, timer, random()?))
        };
        let (poller, timer, name) =
            waiting().map_err(Error::from).inspect_err(|error| log::warn!("cannot open an RDM endpoint: {error}"))?;
        Ok(Self {
            links: Slab::new(),
            primaries: Vec::new(),
            by_queue_pair: HashMap::new(),
            dials: HashMap::new(),
            exposed: HashMap::new(),
            pass: Pass((name >> 32) as u32),
            lanes: HashMap::new(),
            dialling_lanes: 0,
            refused: Vec::new(),
            agenda: Vec::new(),
            stash: Vec::new(),
            sends: SendPool::default(),
            queues: Queues {
                domain,
                send_completions: completions.clone(),
                receive_completions: completions,
                shared_receives: Some(receives.queue.clone()),
            },
            receives,
            beacon,
            notifications,
            events,
            listener,
            poller,
            timer,
            address: Address { socket: Some(socket), rdma: true, ..Address::default() },
            attempt: Attempt { endpoint: name as u32, serial: 0 },
            settings: settings.clone(),
            max_peers,
            looked: Duration::ZERO,
            next_chore: Duration::MAX,
            next_watch: Duration::ZERO,
            urgent: false,
            stirred: false,
            warned_of_memory: false,
        })
    }

    /// `base` with our listener in it.
    pub fn address(&self, base: Address) -> Address {
        Address { socket: self.address.socket, rdma: true, ..base }
    }

    /// Starts to take connections. Peers will know us as [`Self::address`] of `base`.
    pub fn listen(&mut self, base: Address) -> Result {
        self.address = self.address(base);
        self.listener.listen(BACKLOG).map_err(warn("listen for RDMA connections"))
    }

    pub(super) fn port(&self) -> &Port {
        self.queues.domain.port()
    }

    #[inline]
    pub(super) fn primary(&self, peer: PeerId) -> Option<usize> {
        self.primaries.get(peer.index()).copied().filter(|&index| index != NO_LINK)
    }

    #[inline]
    pub(super) fn link(&mut self, peer: PeerId) -> Option<&mut Link> {
        self.links.get_mut(*self.primaries.get(peer.index())?)
    }

    /// Says once that the device has run out of something, and what follows from that.
    pub(super) fn warn_of_memory(&mut self, failure: Failure, consequence: &str) {
        if !std::mem::replace(&mut self.warned_of_memory, true) {
            log::warn!("{consequence}: {failure}");
        }
    }

    /// Grows the pools for one more link, in turns so that a low limit leaves some of each. Gives its window.
    fn admit(&mut self) -> Result<u16> {
        let (domain, links) = (self.queues.domain.clone(), self.links.len() + 1);
        let mut grow = || {
            while self.sends.grow(&domain)? | self.receives.grow(&domain, links)? {}
            Ok(())
        };
        let grown = grow();
        let window = if self.sends.exists() { self.receives.admit(links) } else { None };
        match (window, grown) {
            (Some(window), Ok(())) => Ok(window),
            (Some(window), Err(failure)) => {
                self.warn_of_memory(failure, "running with few buffers");
                Ok(window)
            }
            (None, Err(failure)) => Err(warn("register buffers for another peer")(failure)),
            (None, Ok(())) => Err(refuse!(NO_BUFFERS, "no receive buffer is left for another peer")),
        }
    }

    pub(super) fn next_serial(&mut self) -> u32 {
        self.attempt.serial = (self.attempt.serial + 1) % Attempt::SERIALS;
        self.attempt.serial
    }

    /// Makes a link on an id that is bound to our device.
    pub(super) fn add_link(&mut self, id: Arc<CmId>, peer: PeerId, listener: SocketAddr, role: Role) -> Result<usize> {
        if self.links.len() >= self.max_peers + SPARE_LINKS {
            let (limit, variable) = (self.max_peers, self.settings.flavor.variable("max_peers"));
            return Err(refuse!(
                NO_BUFFERS,
                "the endpoint has {limit} peers; {variable} and the device's queues limit that"
            ));
        }
        let index = self.links.vacant_key();
        id.set_token(index as u64);
        let connection = Connection::new(id, self.queues.clone(), DEPTHS, (&self.settings).into())
            .map_err(warn("make a queue pair"))?;
        let window = self.admit()?;
        let name = Work::new(WorkKind::Frame, index, self.next_serial());
        self.by_queue_pair.insert(connection.number(), index);
        self.links.insert(Link::new(connection, (peer, listener), role, name, window));
        if role == Role::Primary {
            self.primaries.resize(self.primaries.len().max(peer.index() + 1), NO_LINK);
            self.primaries[peer.index()] = index;
        } else if let Some(primary) = self.link(peer) {
            primary.companion = Some(index);
        }
        Ok(index)
    }

    pub(super) fn schedule(&mut self, time: Duration) {
        self.next_chore = self.next_chore.min(time);
        self.stirred = true;
    }

    /// Has the next poll look at a link.
    pub(super) fn note(&mut self, index: usize) {
        self.urgent = true;
        if !std::mem::replace(&mut self.links[index].on_agenda, true) {
            self.agenda.push(index);
        }
    }

    /// Marks a link as broken. The engine hears of it once all its records are given.
    #[cold]
    pub(super) fn fail(&mut self, index: usize, error: Error) {
        let link = &mut self.links[index];
        if !matches!(link.state, State::Failed(_) | State::Dead(_)) {
            link.state = State::Failed(error);
            self.note(index);
        }
    }

    #[cold]
    pub(super) fn fail_to_post(&mut self, index: usize, failure: Failure) {
        // A device may refuse work for a queue pair that the peer has just shut down.
        log::info!("a link is lost: {failure}");
        self.fail(index, Error::CONNECTION_RESET);
    }

    /// Drops all that concerns a peer. Nothing touches the application's memory on its behalf afterwards.
    pub(super) fn forget(&mut self, peer: PeerId) -> Option<Dial> {
        if let Some(index) = self.primary(peer) {
            self.kill(index);
        }
        self.exposed.remove(&peer);
        self.drop_lane(peer);
        self.refused.retain(|refused| refused.0 != peer);
        self.dials.remove(&peer)
    }

    /// Ends a link at once, with no word to the engine.
    pub(super) fn kill(&mut self, index: usize) {
        let retirement = coarse_time() + LINGER;
        let link = &mut self.links[index];
        if link.is_dead() {
            return;
        }
        link.state = State::Dead(retirement);
        link.connection.disconnect();
        let (peer, role, companion) = (link.peer, link.role, link.companion.take());
        if role == Role::Primary {
            self.primaries[peer.index()] = NO_LINK;
        } else if let Some(primary) = self.link(peer) {
            primary.companion = None;
        }
        if let Some(companion) = companion {
            self.kill(companion);
        }
        self.schedule(retirement);
    }

    /// Destroys a dead link, after the completion queue has been emptied.
    pub(super) fn retire(&mut self, index: usize) {
        let mut link = self.links.remove(index);
        self.by_queue_pair.remove(&link.connection.number());
        self.agenda.retain(|&other| other != index);
        self.sends.free.extend(std::iter::from_fn(|| link.sending.pop()));
        self.receives.spare += usize::from(link.credits.window());
    }
}
