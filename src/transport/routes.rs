//! An endpoint's transports as one. Each peer has a link in at most one of them, and that is its route.
//!
//! A dial takes the most preferred transport that reaches the address, and the next if that one cannot get through.
//! A route changes only before its link has carried a record. When the two sides have chosen differently, the
//! preferred transport wins.

use std::os::fd::{AsFd, BorrowedFd};

use hashbrown::HashMap;

use super::{
    Capabilities, Copies, CopyMethod, Dial, Direction, Enabling, Flow, Header, Links, Move, Moved, Outgoing, PeerCopy,
    PollOutcome, Progress, Record, Records, Resources, Routable, Sink, Take, Verdict, Withdraw,
};
use crate::{
    base::{Address, Error, Flags, Path, PeerId, Place, Result, RmaIov, RmaIovs, Secret, Settings, refuse, refuse_if},
    mem::{Buffer, Loan, View, ViewMut},
    os::poll::Poller,
};

/// Defines [`AnyTransport`], and `on!(transport, |it| work)`, which matches on one.
macro_rules! transports {
    ($($name:ident($type:ty)),*) => {
        enum AnyTransport {
            $($name(Box<$type>)),*
        }
        const COUNT: usize = [$(stringify!($name)),*].len();
        const OPENERS: [fn(&Resources, &mut Address) -> Result<Option<AnyTransport>>; COUNT] =
            [$(|resources, address| Ok(<$type>::open(resources, address)?.map(AnyTransport::$name))),*];
        const OBSTACLES: [fn(&Settings, bool, Place, &Address) -> Option<String>; COUNT] = [$(<$type>::obstacle),*];
        macro_rules! on {
            ($transport:expr, |$it:ident| $work:expr) => {
                match $transport {
                    $(AnyTransport::$name($it) => $work),*
                }
            };
        }
    };
}

// All transports, in order of preference.
transports! {
    Shm(super::shm::Shm),
    Verbs(super::verbs::rdm::Verbs)
}

/// Port numbers that one transport picks and another finds taken, before an endpoint gives up.
const PORT_ATTEMPTS: usize = 64;
/// The transports but the first are idle after this many polls that found nothing, unless they have had work since the
/// first last did. They then get one poll in `IDLE_STRIDE`.
const POLLS_UNTIL_IDLE: u32 = 256;
const IDLE_STRIDE: u32 = 32;

/// Whether an endpoint with these settings could connect to an address, with a warning that says why not.
pub fn can_reach(settings: &Settings, has_device: bool, here: Place, address: &Address) -> Result {
    let obstacles: Option<Vec<_>> = OBSTACLES.iter().map(|find| find(settings, has_device, here, address)).collect();
    let Some(obstacles) = obstacles else { return Ok(()) };
    let peer = address.socket.map_or_else(|| address.to_string(), |socket| socket.to_string());
    Err(refuse!(FI_EHOSTUNREACH, "the peer at {peer} is {}", obstacles.join(", and ")))
}

/// The transport that has a peer's link, or had its last.
#[derive(Clone, Copy, Default)]
struct Route {
    /// Its place in [`Routes::transports`].
    transport: u8,
    capabilities: Capabilities,
}

#[derive(Default)]
struct RouteTable {
    /// By `PeerId`.
    routes: Vec<Route>,
    /// The addresses that we have dialled, and that a less preferred transport could try too.
    fallbacks: HashMap<PeerId, Address>,
}

impl RouteTable {
    #[inline(always)]
    fn get(&self, peer: PeerId) -> Route {
        self.routes.get(peer.index()).copied().unwrap_or_default()
    }

    fn set(&mut self, peer: PeerId, transport: usize, capabilities: Capabilities) {
        self.routes.resize(self.routes.len().max(peer.index() + 1), Route::default());
        self.routes[peer.index()] = Route { transport: transport as u8, capabilities };
    }

    /// Connects by the first of `transports` that gets through. They are those from place `first` on.
    fn connect(&mut self, transports: Transports, first: usize, peer: PeerId, address: &Address, dial: Dial) -> Result {
        let Some((Some(transport), later)) = transports.split_first_mut() else {
            return Err(refuse!(FI_EHOSTUNREACH, "none of the endpoint's transports can reach {address}"));
        };
        let has_fallback = later.iter().flatten().any(|other| on!(other, |it| it.reaches(address, false)) == Ok(true));
        if !on!(&transport, |it| it.reaches(address, has_fallback))? {
            return self.connect(later, first + 1, peer, address, dial);
        }
        self.fallbacks.extend(has_fallback.then_some((peer, *address)));
        self.set(peer, first, on!(&transport, |it| it.capabilities(peer)));
        let connected = on!(transport, |it| it.connect(peer, address, dial));
        connected.or_else(|error| self.fall_back(later, first + 1, peer, error))
    }

    /// Turns to the less preferred transports, if `error` says that a dial could not get to the peer at all.
    fn fall_back(&mut self, later: Transports, first: usize, peer: PeerId, error: Error) -> Result {
        let is_unreachable = matches!(error, Error::FI_EACCES | Error::FI_EHOSTUNREACH | Error(libc::EPERM));
        let address = self.fallbacks.remove(&peer).filter(|_| is_unreachable).ok_or(error)?;
        log::info!("cannot reach {address} ({error}); trying the next transport");
        self.connect(later, first, peer, &address, Dial::Once)
    }
}

type Transports<'a> = &'a mut [Option<AnyTransport>];

pub struct Routes {
    /// Those that the endpoint has come first, in order of preference. Only the first has the quick tier.
    transports: [Option<AnyTransport>; COUNT],
    table: RouteTable,
    /// Joins their descriptors, if there are several.
    poller: Option<Poller>,
    /// Polls that the transports but the first sit out before their next turn, and their turns that found nothing.
    rest: u32,
    fruitless_polls: u32,
    /// Whether they have had work since the first last did.
    are_others_busier: bool,
    address: Address,
}

/// Defines methods that call their namesakes on the peer's route.
macro_rules! routed {
    ($($(#[$attribute:meta])* fn $name:ident(&$($mut:ident)? $(, $argument:ident: $type:ty)*) $(-> $result:ty)?;)*) => {$(
        $(#[$attribute])*
        fn $name(&$($mut)? self, peer: PeerId $(, $argument: $type)*) $(-> $result)? {
            let transport = &$($mut)? self.transports[usize::from(self.table.get(peer).transport)];
            let Some(transport) = transport else { unreachable!("a route names an open transport") };
            on!(transport, |it| it.$name(peer $(, $argument)*))
        }
    )*};
}

impl Routes {
    /// Binds the endpoint's names. A name or port of 0 in `source` is chosen here.
    pub fn open(resources: &Resources, source: Address) -> Result<Self> {
        let is_named = source.local != 0 || source.socket.is_some_and(|socket| socket.port() != 0);
        // These keep their ports, so that the next attempt gets another.
        let mut rejected = Vec::new();
        let (mut opened, address) = loop {
            let (mut opened, mut address) = (Vec::new(), source);
            // The last comes first, since shared memory can take any port that a network has given.
            match OPENERS.iter().rev().try_for_each(|open| open(resources, &mut address).map(|it| opened.extend(it))) {
                Err(Error::FI_EADDRINUSE)
                    if !is_named && (1..PORT_ATTEMPTS).contains(&(rejected.len() + opened.len())) =>
                {
                    rejected.append(&mut opened)
                }
                outcome => break outcome.map(|()| (opened, address))?,
            }
        };
        refuse_if!(opened.is_empty(), FI_ENODATA, "the domain has no RDMA device");
        let poller = (opened.len() > 1).then(|| {
            let poller = Poller::new()?;
            opened.iter().try_for_each(|transport| poller.add(on!(transport, |it| it.descriptor()), 0)).map(|()| poller)
        });
        let poller = poller.transpose().map_err(Error::from);
        let poller = poller.inspect_err(|error| log::warn!("cannot open an RDM endpoint: {error}"))?;
        let (transports, table) = (std::array::from_fn(|_| opened.pop()), RouteTable::default());
        Ok(Self { transports, table, poller, rest: 0, fruitless_polls: 0, are_others_busier: false, address })
    }

    pub fn address(&self) -> Address {
        self.address
    }

    /// It is not enabled yet.
    pub fn set_secret(&mut self, secret: Secret) {
        self.address.secret = secret;
    }

    /// Starts to take connections. The last comes first, since a peer that falls back to it tries it only once.
    pub fn enable(&mut self, enabling: Enabling) -> Result {
        let address = self.address;
        self.all().rev().try_for_each(|transport| on!(transport, |it| it.enable(address, enabling)))
    }

    #[inline(always)]
    fn first(&self) -> &AnyTransport {
        self.transports[0].as_ref().unwrap_or_else(|| unreachable!("an endpoint has a transport"))
    }

    fn all(&mut self) -> impl DoubleEndedIterator<Item = &mut AnyTransport> {
        self.transports.iter_mut().flatten()
    }

    /// Gives a transport, and the sink to poll it with.
    #[inline(always)]
    fn split<'a, S>(
        &'a mut self,
        place: usize,
        engine: &'a mut S,
    ) -> Option<(&'a mut AnyTransport, RoutedSink<'a, S>)> {
        let (preferred, rest) = self.transports.split_at_mut(place);
        let (Some(transport), later) = rest.split_first_mut()? else { return None };
        let capabilities = on!(&transport, |it| it.capabilities(PeerId::ANY));
        Some((transport, RoutedSink { engine, table: &mut self.table, preferred, later, capabilities }))
    }

    #[inline(never)]
    fn check_elsewhere(&mut self, peer: PeerId, iov: RmaIov, access: Flags) -> Verdict {
        match (self.table.get(peer).transport, &mut self.transports) {
            (place @ 1.., all) => all[usize::from(place)]
                .as_mut()
                .map_or(Verdict::Unknown, |other| on!(other, |it| it.check(peer, iov, access))),
            _ => Verdict::Unknown,
        }
    }

    #[inline(never)]
    fn poll_transport(&mut self, place: usize, sink: &mut impl Sink) -> bool {
        self.split(place, sink).is_some_and(|(transport, mut sink)| on!(transport, |it| it.poll(&mut sink)))
    }

    #[inline(never)]
    fn poll_others(&mut self, is_first_busy: bool, sink: &mut impl Sink) -> bool {
        self.are_others_busier &= !is_first_busy;
        // The clock's tick serves an application that seldom polls.
        if self.rest > 0 && !self.all().skip(1).any(|transport| on!(transport, |it| it.is_poll_due())) {
            self.rest -= 1;
            return false;
        }
        let busy = (1..COUNT).fold(false, |busy, place| busy | self.poll_transport(place, sink));
        self.fruitless_polls = if busy { 0 } else { POLLS_UNTIL_IDLE.min(self.fruitless_polls + 1) };
        self.are_others_busier |= busy;
        self.rest =
            if self.fruitless_polls == POLLS_UNTIL_IDLE && !self.are_others_busier { IDLE_STRIDE - 1 } else { 0 };
        busy
    }
}

impl Drop for Routes {
    fn drop(&mut self) {
        for place in &mut self.transports {
            std::mem::forget(place.take_if(|transport| !on!(transport, |it| it.may_drop())));
        }
    }
}

impl Links for Routes {
    fn connect(&mut self, peer: PeerId, address: &Address, dial: Dial) -> Result {
        self.table.fallbacks.remove(&peer);
        self.table.connect(&mut self.transports, 0, peer, address, dial)
    }

    #[inline(always)]
    fn capabilities(&self, peer: PeerId) -> Capabilities {
        self.table.get(peer).capabilities
    }

    routed! {
        fn is_connecting(&) -> bool;
        fn retire(&mut);
        fn disconnect(&mut, error: Error);
    }
}

impl Records for Routes {
    #[inline(always)]
    fn send_inline(&mut self, peer: PeerId, header: Header, payload: View, holdable: bool) -> Option<Path> {
        let [Some(first), ..] = &mut self.transports else { return None };
        on!(first, |it| it.send_inline(peer, header, payload, holdable))
    }

    #[inline(never)]
    fn send(&mut self, peer: PeerId, record: Outgoing) -> Option<Path> {
        let place = usize::from(self.table.get(peer).transport);
        if place > 0 {
            (self.rest, self.fruitless_polls) = (0, 0);
        }
        let Some(transport) = &mut self.transports[place] else { unreachable!("a route names an open transport") };
        on!(transport, |it| it.send(peer, record))
    }

    routed! {
        fn fragment(&mut, total: usize) -> usize;
        #[inline]
        fn unconfirmed(&mut) -> Option<u64>;
        #[inline(always)]
        fn gather(&mut, is_on: bool);
        fn hold(&mut, hold: bool);
        fn is_held(&) -> bool;
    }
}

impl Copies for Routes {
    /// The first transport knows nothing of the others' peers, so it can be asked without a look at the route.
    #[inline(always)]
    fn check(&mut self, peer: PeerId, iov: RmaIov, access: Flags) -> Verdict {
        let [Some(first), ..] = &mut self.transports else { return Verdict::Unknown };
        match on!(first, |it| it.check(peer, iov, access)) {
            Verdict::Unknown => self.check_elsewhere(peer, iov, access),
            verdict => verdict,
        }
    }

    fn describe_methods(&self) -> String {
        self.transports.iter().flatten().map(|transport| on!(transport, |it| it.describe_methods())).collect()
    }

    #[inline(always)]
    fn with_mapped(&mut self, peer: PeerId, iov: RmaIov, access: Flags, work: impl FnOnce(ViewMut) -> bool) -> bool {
        let [Some(first), ..] = &mut self.transports else { return false };
        on!(first, |it| it.with_mapped(peer, iov, access, work))
    }

    routed! {
        fn choose_method(&mut, direction: Direction, len: usize) -> Option<CopyMethod>;
        fn give_up_method(&mut, direction: Direction, len: usize);
        fn await_execution(&mut) -> bool;
        fn move_at_once(&mut, direction: Direction, local: &Buffer, region: RmaIov) -> bool;
        fn wants_loan(&mut, len: usize) -> bool;
        fn lend(&mut, record: Outgoing, payload: Loan) -> Option<(u64, Path)>;
        fn grant(&mut, buffer: Loan, direction: Direction) -> Option<RmaIovs>;
        fn release(&mut, granted: &RmaIovs);
        fn revoke(&mut);
        fn start_move(&mut, work: Move) -> bool;
        fn stop_move(&mut, token: u64);
    }
}

impl Withdraw for Routes {
    fn withdraw_all(&mut self) -> bool {
        self.all().fold(false, |is_copying, transport| is_copying | on!(transport, |it| it.withdraw_all()))
    }

    fn copies_in_region(&mut self, key: u64) -> Vec<PeerCopy> {
        self.all().flat_map(|transport| on!(transport, |it| it.copies_in_region(key))).collect()
    }

    routed! {
        fn withdraw_granted(&mut) -> bool;
        fn withdraw_help(&mut, wanted: &dyn Fn(u64) -> bool) -> bool;
        fn abandon_move(&mut, token: u64);
    }
}

impl Progress for Routes {
    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let busy = self.poll_transport(0, sink);
        busy | (self.poller.is_some() && self.poll_others(busy, sink))
    }

    fn poll_thoroughly(&mut self, sink: &mut impl Sink) {
        for place in 0..COUNT {
            if let Some((transport, mut sink)) = self.split(place, sink) {
                on!(transport, |it| it.poll_thoroughly(&mut sink));
            }
        }
    }

    #[inline(always)]
    fn poll_one(&mut self, again: bool, take: impl FnMut(PeerId, Header, View) -> Take) -> PollOutcome {
        let [Some(first), second, ..] = &mut self.transports else { return PollOutcome::Declined };
        if second.is_some() {
            let Some(rest) = self.rest.checked_sub(1) else { return PollOutcome::Declined };
            self.rest = rest;
        }
        on!(first, |it| it.poll_one(again, take))
    }

    #[inline(always)]
    fn is_poll_due(&self) -> bool {
        on!(self.first(), |it| it.is_poll_due())
    }

    fn arm(&mut self) -> bool {
        // The first poll after a sleep has to find what ended it.
        self.rest = 0;
        self.all().fold(true, |is_quiet, transport| is_quiet & on!(transport, |it| it.arm()))
    }

    fn take_needs_rearm(&mut self) -> bool {
        self.all().fold(false, |needs, transport| needs | on!(transport, |it| it.take_needs_rearm()))
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_ref().map_or_else(|| on!(self.first(), |it| it.descriptor()), Poller::as_fd)
    }
}

/// The engine as one transport sees it: the links that begin and end there change the routes on the way.
struct RoutedSink<'a, S> {
    engine: &'a mut S,
    table: &'a mut RouteTable,
    /// The transports before the one that is polled, and those after it.
    preferred: Transports<'a>,
    later: Transports<'a>,
    capabilities: Capabilities,
}

/// Defines methods that call their namesakes on the engine.
macro_rules! forwarded {
    ($($(#[$attribute:meta])* fn $name:ident(&$($mut:ident)? $(, $argument:ident: $type:ty)*) $(-> $result:ty)?;)*) => {$(
        $(#[$attribute])*
        fn $name(&$($mut)? self $(, $argument: $type)*) $(-> $result)? {
            self.engine.$name($($argument),*)
        }
    )*};
}

impl<S: Sink> Sink for RoutedSink<'_, S> {
    fn admits(&self, peer: PeerId) -> bool {
        !self.preferred.iter().flatten().any(|transport| on!(transport, |it| it.is_established(peer)))
    }

    fn opened(&mut self, peer: PeerId) {
        let place = self.preferred.len();
        for other in self.preferred.iter_mut().chain(self.later.iter_mut()).flatten() {
            // A link that is up in another transport is to an earlier owner of the name.
            let was_up = on!(&other, |it| it.is_established(peer));
            on!(other, |it| it.disconnect(peer, Error::FI_ECONNRESET));
            if was_up {
                self.engine.closed(peer, Error::FI_ECONNRESET);
            }
        }
        self.table.fallbacks.remove(&peer);
        self.table.set(peer, place, self.capabilities);
        self.engine.opened(peer);
    }

    fn closed(&mut self, peer: PeerId, error: Error) {
        if let Err(error) = self.table.fall_back(self.later, self.preferred.len() + 1, peer, error) {
            self.engine.closed(peer, error);
        }
    }

    forwarded! {
        fn identify(&mut, address: &Address) -> PeerId;
        #[inline(always)]
        fn record(&mut, peer: PeerId, record: Record) -> Flow;
        fn confirmed(&mut, peer: PeerId, ticket: u64);
        fn moved(&mut, peer: PeerId, token: u64, outcome: Moved);
        fn withdrawn(&mut, peer: PeerId, ticket: u64);
        fn place_for_payload(&mut, peer: PeerId) -> Option<(u64, Loan)>;
        fn payload(&mut, peer: PeerId, data: View) -> Flow;
        fn payload_lost(&mut, peer: PeerId, error: Error);
        fn is_idle(&, peer: PeerId) -> bool;
        fn is_awaited(&mut, peer: PeerId) -> bool;
        fn retired(&mut, peer: PeerId);
        fn stayed(&mut, peer: PeerId);
        fn regions(&mut, iovs: &RmaIovs, access: Flags) -> Option<Loan>;
    }
}
