//! The shared-memory transport: one single-writer ring for each direction of each talking pair.
//!
//! Endpoints find each other through Unix sockets, and their segments are anonymous files, so nothing is left
//! behind. A peer is not trusted to be correct: whatever it writes is copied once, and the copy is checked.

mod accept;
mod acceptor;
mod borrowing;
mod channel;
mod claims;
mod cma;
mod copier;
mod copies;
mod dial;
mod doorbell;
mod ending;
mod events;
mod gate;
pub mod handshake;
mod hello;
mod inbox;
mod interface;
mod lending;
mod link;
mod mailbox;
mod mapped;
mod overflow;
mod passing;
mod peers;
mod pool;
mod receive;
mod left_parts;
mod remote;
mod retire;
mod ring;
mod scarcity;
mod send;
mod sleep;
mod table;
mod tuner;
mod handles;
mod visits;
mod windows;
#[cfg(test)]
pub mod hostile;
#[cfg(test)]
mod models;
#[cfg(test)]
mod tests;

use std::{fmt::Display, os::fd::OwnedFd, sync::Arc, time::Duration};

use acceptor::Acceptor;
use doorbell::Doorbell;
use handles::{Processes, Watched};
use hello::Traits;
use link::ShmLink;
use nix::errno::Errno;
use peers::{LinkTable, PendingWork};
use pool::{InjectPool, Staging};
pub use table::{PublishedAllocation, RegionTable};

use crate::{
    base::{Address, Error, PeerId, Result, Settings, address, refuse},
    os::{
        host::refused,
        poll::Timer,
        poller::Poller,
        process,
        socket::{Listener, Socket},
    },
    transport::{Resources, dialler::Backoff},
};

/// The pace of the one timer that tries everything again, greetings included.
const RETRY: Backoff = Backoff { pause: Duration::from_micros(500), longest: Duration::from_millis(32) };

fn socket_name(address: &Address) -> String {
    format!("weft-{:x}-{}", address.local, address.context)
}

fn open_socket(settings: &Settings, address: &Address) -> nix::Result<Socket> {
    Socket::connect(settings.socket_dir.as_deref(), &socket_name(address))
}

/// The shared-memory transport of one endpoint: its segments, its listening socket, and a link to each peer.
///
/// The engine calls it through `interface.rs`, under the endpoint's lock. Records touch only shared memory (`send.rs`,
/// `receive.rs`). Sockets, the ends of processes and the timer share one poller, which is read about once in a tick of the
/// coarse clock (`events.rs`).
pub struct Shm {
    links: LinkTable,
    /// The rings that every poll reads.
    hot: Vec<PeerId>,
    /// The peers with moves or loans in progress.
    copying: Vec<PeerId>,
    /// Links that we have ended, whose peers may still read the buffers leased to them or be copying in a region.
    #[expect(clippy::vec_box, reason = "a link is too big to move over a small stack")]
    ended_links: Vec<Box<ShmLink>>,
    /// Our own number, while we have a link to ourselves.
    itself: Option<PeerId>,
    pending: Box<PendingWork>,
    bell: Doorbell,
    pool: InjectPool,
    staging: Option<Staging>,
    /// Those of the links that have ended.
    choices: Box<tuner::Choices>,

    idle_polls: u64,
    busy_polls: u64,
    /// A poll that finds a record reads the clock if `busy_polls` has none of these bits.
    clock_mask: u64,
    busy_polls_at_tick: u64,
    last_tick: Duration,
    /// A send has found its peer closed, so the next poll reads the poller whatever the clock says.
    must_poll_descriptors: bool,
    needs_rearm: bool,
    /// Whether peers have been told that we sleep, which costs them a fence for each record.
    sleeps: bool,
    /// The ring that was last swept.
    swept: usize,
    /// Scratch space for the doorbell's slots.
    rung: Vec<PeerId>,

    poller: Poller,
    acceptor: Acceptor,
    processes: Processes,
    timer: Timer,
    /// The timer's delay, and whether it runs for the sake of work that has to be tried again.
    retry: Backoff,
    retrying: bool,
    /// The descriptors that are not watched until the timer.
    postponed: Vec<(Watched, usize)>,
    /// Since when some of them have lacked descriptors or memory.
    starved_since: Option<Duration>,
    /// Closed to make room for a connection when there is no other.
    reserve: Option<OwnedFd>,
    warned_starved: bool,
    /// When we last asked after the processes that have no descriptor.
    processes_checked: Duration,

    address: Address,
    traits: Traits,
    /// Boxed, since peers read it by its address.
    token: Box<u64>,
    greetings: u64,
    /// How many injects a link takes beyond its ring.
    transmit_size: usize,
    inbox: OwnedFd,
    /// For [`inbox::find`].
    last_inbox: u32,
    left_parts: left_parts::LeftParts,
    regions: Arc<RegionTable>,
    settings: Arc<Settings>,
}

/// Takes the address's name. If it has none, it gets a token, or a port if `wants_port`.
pub fn bind(settings: &Settings, address: &mut Address, wants_port: bool) -> Result<Listener> {
    let bind = |address: &Address| Listener::bind(settings.socket_dir.as_deref(), &socket_name(address));
    let mut bound = Err(Errno::EADDRINUSE);
    if address.local != 0 {
        bound = bind(address);
    } else {
        for _ in 0..4096 {
            let bits = process::random().map_err(refused("getrandom"))?;
            address.local = if wants_port { 32768 + bits % 32768 } else { address::token(bits) };
            bound = bind(address);
            if !matches!(bound, Err(Errno::EADDRINUSE)) {
                break;
            }
        }
    }
    if let Some(socket) = address.socket.as_mut().filter(|socket| socket.port() == 0) {
        socket.set_port(u16::try_from(address.local).unwrap_or(0));
    }
    bound.map_err(|error| match (error, &settings.socket_dir) {
        (Errno::EADDRINUSE, _) => refuse!(FI_EADDRINUSE, "another endpoint already has the name {address}"),
        (Errno::ENOENT | Errno::EACCES | Errno::ENAMETOOLONG | Errno::ENOTDIR, Some(directory)) => {
            let variable = settings.profile.variable("socket_dir");
            refuse!(FI_EINVAL, "cannot make a socket in {variable}={directory:?}: {error}")
        }
        _ => unopened(error),
    })
}

/// Warns that we cannot do something, and gives the error.
fn cannot(action: impl Display, error: Errno) -> Error {
    log::warn!("cannot {action}: {}", Error::from(error));
    error.into()
}

fn unopened(error: Errno) -> Error {
    cannot("open a shared-memory endpoint", error)
}

impl Shm {
    /// `listener` is what [`bind`] gave for `address`. Peers can connect after `Routable::enable`.
    #[inline(never)]
    fn new(resources: &Resources, listener: Listener, address: Address) -> nix::Result<Box<Self>> {
        let (settings, regions) = (resources.settings.clone(), resources.regions.clone());
        let (bell, inbox) = inbox::create(&address)?;
        let mut traits = Traits::empty();
        traits.set(Traits::ALLOWS_CMA, !settings.disable_cma);
        traits.set(Traits::ALLOWS_DIRECT, !settings.disable_direct);
        Ok(Box::new(Self {
            links: LinkTable::default(),
            hot: Vec::new(),
            copying: Vec::new(),
            ended_links: Vec::new(),
            itself: None,
            pending: Box::default(),
            bell,
            pool: InjectPool::new("weft-pool")?,
            staging: None,
            choices: Box::default(),
            idle_polls: 0,
            busy_polls: 0,
            clock_mask: 0,
            busy_polls_at_tick: 0,
            last_tick: Duration::ZERO,
            must_poll_descriptors: false,
            needs_rearm: false,
            sleeps: false,
            swept: 0,
            rung: Vec::new(),
            poller: Poller::new().map_err(refused("epoll_create1"))?,
            acceptor: Acceptor::new(listener),
            processes: Processes::default(),
            timer: Timer::new().map_err(refused("timerfd_create"))?,
            retry: RETRY,
            retrying: false,
            postponed: Vec::new(),
            starved_since: None,
            reserve: Some(inbox.try_clone().map_err(|_| Errno::EMFILE)?),
            warned_starved: false,
            processes_checked: Duration::ZERO,
            address,
            traits,
            token: Box::new(process::random().map_err(refused("getrandom"))?),
            greetings: 0,
            transmit_size: 0,
            inbox,
            last_inbox: 0,
            left_parts: left_parts::LeftParts::default(),
            regions,
            settings,
        }))
    }

    #[inline]
    pub fn has_link(&self, peer: PeerId) -> bool {
        self.links.get(peer).is_some()
    }
}
