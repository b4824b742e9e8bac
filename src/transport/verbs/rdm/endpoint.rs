//! The state of an RDM endpoint on a device, and its opening.

use std::{collections::VecDeque, net::SocketAddr, os::fd::AsFd, sync::Arc, time::Duration};

use hashbrown::HashMap;
use slab::Slab;

use super::{
    buffers::{self, GOODBYE_AT, ProbePage, ReceivePool, SendPool},
    link::VerbsLink,
    sending::ALL_FRAMES_IN_FLIGHT,
    wire::{Attempt, GOODBYE_FRAME},
    work_id::WorkId,
};
use crate::{
    base::{Address, Error, PeerId, Result, Secret, Settings, refuse},
    mem::View,
    os::{poll::Timer, poller::Poller, process::random},
    transport::dialler::Dialler,
    transport::proof::Refusals,
    transport::verbs::device::{
        AccessFlags, AsyncEvents, CmChannel, CmId, CompletionChannel, Connection, DeviceCompletionQueue, DeviceError,
        Fault, Port, Queues, WorkCompletion, cannot,
    },
    transport::verbs::rdma::{DeviceRegions, Rdma},
};

/// Besides frames, a link may have a probe and a goodbye on their way.
pub const LINK_WORK: usize = 2;
/// A link's completions besides those of receives and of [`ALL_FRAMES_IN_FLIGHT`].
const OTHER_WORK: usize = 1 + LINK_WORK;
/// The listener's, whose events name no link.
const IGNORED_TOKEN: u64 = u32::MAX as u64;
/// Links beyond `max_peers`: those that are dying, and a loopback end.
pub const SPARE_LINKS: usize = 64;

/// A link that is not up yet.
pub struct PendingLink {
    pub socket: SocketAddr,
    pub secret: Secret,
    pub began: Duration,
    pub dialler: Dialler,
    pub probe: Option<HostProbe>,
}

/// A request that the peer's kernel is bound to refuse, which shows that its host is alive.
pub struct HostProbe {
    /// Only iWARP needs a queue pair for that.
    pub connection: Option<Connection>,
    pub id: Arc<CmId>,
}

/// The verbs transport of one RDM endpoint: a listener, one completion queue and, if it can, one receive queue for all its
/// links, and the links. The engine calls it through `interface.rs`, under the endpoint's lock.
pub struct Verbs {
    pub(super) links: Slab<VerbsLink>,
    /// Each peer's primary link.
    pub(super) primaries: Vec<usize>,
    /// Links that have ended, each with the time at which it can be destroyed.
    pub(super) dead: VecDeque<(Duration, usize)>,
    /// Where a peer has just been found gone, and until when that is believed.
    pub(super) absent_until: HashMap<SocketAddr, Duration>,
    pub(super) by_queue_pair: HashMap<u32, usize>,
    pub(super) dials: HashMap<PeerId, PendingLink>,
    pub(super) rdma: Rdma,
    /// Links that have failed or owe a control frame.
    pub(super) pending_links: Vec<usize>,
    /// Completions that were taken from the queue outside a poll.
    pub(super) early_completions: Vec<WorkCompletion>,
    /// The link that has frames which the device has not been given, and whether the engine's next ones join them.
    pub(super) chained: Option<usize>,
    pub(super) is_gathering: bool,
    pub(super) async_events: AsyncEvents,
    /// What was wrong with the device when its events were last read.
    pub(super) fault: Option<Fault>,
    /// The payload that its buffers take.
    pub(super) fragment: u16,
    pub(super) sends: SendPool,
    pub(super) receives: ReceivePool,
    pub(super) probe_page: Arc<ProbePage>,
    pub(super) queues: Queues,
    pub(super) notifications: Arc<CompletionChannel>,
    pub(super) events: Arc<CmChannel>,
    pub(super) listener: CmId,
    pub(super) refusals: Refusals,
    pub(super) poller: Poller,
    pub(super) timer: Timer,
    pub(super) address: Address,
    /// Our name, and the serial of our latest link.
    pub(super) attempt: Attempt,
    pub(super) settings: Settings,
    pub(super) max_peers: usize,
    /// When events were last read.
    pub(super) events_polled_at: Duration,
    /// The earliest time at which a dial or a dead link needs something.
    pub(super) next_timeout: Duration,
    pub(super) next_watch: Duration,
    /// Something happened outside a poll that the next one must deal with.
    pub(super) urgent: bool,
    pub(super) needs_rearm: bool,
    warned_of_memory: bool,
}

pub(super) fn listening_port(service: u16, context: u8) -> Result<u16> {
    let port = service.checked_add(context.into()).filter(|_| service != 0 || context == 0);
    port.ok_or_else(|| refuse!(FI_EADDRNOTAVAIL, "an endpoint at port {service} cannot have a context {context}"))
}

fn has_shared_queue(port: &Port) -> bool {
    port.limits.shared_depth > 0
}

/// The shared receive buffers and the peers that the settings ask for and the device's queues have room for.
fn capacity(port: &Port, settings: &Settings) -> Option<(usize, usize)> {
    let completions = port.limits.completion_depth.checked_sub(ALL_FRAMES_IN_FLIGHT)?;
    let receives = if has_shared_queue(port) { port.limits.shared_depth.min(WorkId::INDICES) } else { WorkId::INDICES };
    let shared = settings.receive_buffers.min(receives.min(completions) / 2);
    let (fixed, each) = (ReceivePool::fixed(shared), ReceivePool::for_each_link(has_shared_queue(port)));
    let links = (receives.checked_sub(fixed)? / each).min(completions.checked_sub(fixed)? / (each + OTHER_WORK));
    Some((shared, settings.max_peers.min(links.checked_sub(SPARE_LINKS)?)))
}

impl Verbs {
    /// Whether a port has what an RDM endpoint needs.
    pub fn runs_on(port: &Port, settings: &Settings) -> bool {
        capacity(port, settings).is_some() && port.limits.reads_issued > 0
    }

    /// Binds `service` on the port's address, or a free one for 0. Peers are refused until it is enabled.
    /// A context of a scalable endpoint listens that many ports above the one in its address.
    pub fn new(regions: &Arc<DeviceRegions>, service: u16, context: u8, settings: &Settings) -> Result<Self> {
        let (port, domain) = (regions.protection().port(), regions.protection().clone());
        let Some((shared, max_peers)) = capacity(port, settings) else {
            return Err(refuse!(FI_EOPNOTSUPP, "the queues of {} are too small for an RDM endpoint", port.device));
        };
        let links = max_peers + SPARE_LINKS;
        let failed = cannot("open an RDM endpoint on the RDMA device");
        let events = CmChannel::new().map_err(&failed)?;
        let mut socket = port.address;
        socket.set_port(listening_port(service, context)?);
        let listener = CmId::new(&events, IGNORED_TOKEN, socket).map_err(cannot(&format!("bind {socket}")))?;
        socket.set_port(listener.local_address().filter(|_| service == 0).map_or(service, |bound| bound.port()));

        let notifications = CompletionChannel::new(port).map_err(&failed)?;
        let each = ReceivePool::for_each_link(has_shared_queue(port)) + OTHER_WORK;
        let depth = ReceivePool::fixed(shared) + ALL_FRAMES_IN_FLIGHT + each * links;
        let completions = DeviceCompletionQueue::new(port, depth, Some(&notifications)).map_err(&failed)?;
        let fragment = buffers::fragment(settings);
        let receives = ReceivePool::new(&domain, (shared, fragment), links, has_shared_queue(port)).map_err(&failed)?;
        let mut probe_page =
            ProbePage::new(&domain, AccessFlags::REMOTE_READ | AccessFlags::read_sink(port)).map_err(&failed)?;
        View::from(&GOODBYE_FRAME[..]).copy_to(probe_page.view_mut(GOODBYE_AT, size_of_val(&GOODBYE_FRAME)));

        let probe_page = Arc::new(probe_page);
        let rdma = Rdma::new(regions, probe_page.clone(), settings).map_err(&failed)?;

        let descriptors = Vec::from_iter([events.as_fd(), notifications.as_fd()].into_iter().chain(rdma.descriptors()));
        let made = Poller::with_timer(&descriptors).and_then(|set| Ok((set, random()?)));
        let ((poller, timer), name) =
            made.map_err(Error::from).inspect_err(|error| log::warn!("cannot open an RDM endpoint: {error}"))?;
        let shared_receives = receives.queue.clone();
        let queues =
            Queues { domain, send_completions: completions.clone(), receive_completions: completions, shared_receives };
        Ok(Self {
            links: Slab::new(),
            primaries: Vec::new(),
            dead: VecDeque::new(),
            absent_until: HashMap::new(),
            by_queue_pair: HashMap::new(),
            dials: HashMap::new(),
            rdma,
            pending_links: Vec::new(),
            early_completions: Vec::new(),
            chained: None,
            is_gathering: false,
            async_events: AsyncEvents::new(&queues),
            fault: None,
            fragment,
            sends: SendPool::new(fragment),
            queues,
            receives,
            probe_page,
            notifications,
            events,
            listener,
            refusals: Refusals::default(),
            poller,
            timer,
            address: Address { socket: Some(socket), rdma: true, ..Address::default() },
            attempt: Attempt { endpoint: name as u32, serial: 0 },
            settings: settings.clone(),
            max_peers,
            events_polled_at: Duration::ZERO,
            next_timeout: Duration::MAX,
            next_watch: Duration::ZERO,
            urgent: false,
            needs_rearm: false,
            warned_of_memory: false,
        })
    }

    pub(super) fn port(&self) -> &Port {
        self.queues.domain.port()
    }

    /// Says once that the device has run out of something, and what follows from that.
    pub(super) fn warn_of_memory(&mut self, failure: DeviceError, consequence: &str) {
        if !std::mem::replace(&mut self.warned_of_memory, true) {
            log::warn!("{consequence}: {failure}");
        }
    }
}
