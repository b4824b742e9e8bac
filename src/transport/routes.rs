//! An endpoint's transports as one. Each peer has a link in at most one of them, and that is its route.
//!
//! A dial takes the most preferred transport that reaches the address, and the next if that one cannot get through.
//! A route changes only before its link has carried a record. When the two sides have chosen differently, the
//! preferred transport wins.

use hashbrown::HashMap;

use super::{
    Capabilities, Copies, CopyMethod, Dial, Direction, Enabling, Flow, Header, LinkFacts, Links, Move, Moved, Outgoing,
    PeerCopy, PollOutcome, Progress, Reach, Record, Records, Resources, Routable, Sink, Take, Verdict, Withdraw, proof,
    schedule::PollSchedule,
};
use crate::{
    base::{Address, Error, Flags, Path, PeerId, Result, RmaIov, RmaIovs, Secret, refuse},
    mem::{Buffer, Loan, View, ViewMut},
    os::poller::Source,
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
        const NAMES: [&str; COUNT] = [$(<$type>::NAME),*];
        const OBSTACLES: [fn(&Reach, &Address) -> Option<String>; COUNT] = [$(<$type>::obstacle),*];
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
    Verbs(super::verbs::rdm::Verbs),
    Tcp(super::tcp::Tcp)
}

/// Port numbers that one transport picks and another finds taken, before an endpoint gives up.
const PORT_ATTEMPTS: usize = 64;

impl Reach {
    /// For each transport, what stands in the way of an address.
    fn obstacles(&self, address: &Address) -> impl Iterator<Item = Option<String>> {
        NAMES.into_iter().zip(OBSTACLES).map(move |(transport, obstacle)| {
            let absence = self.absences.iter().find(|(name, _)| *name == transport);
            absence.map(|(_, reason)| reason.clone()).or_else(|| obstacle(self, address))
        })
    }

    /// Refuses an address that no transport could connect to.
    pub fn check(&self, address: &Address) -> Result {
        if self.obstacles(address).any(|obstacle| obstacle.is_none()) {
            return Ok(());
        }
        self.explain(address, "");
        Err(Error::FI_EHOSTUNREACH)
    }

    /// Warns that no transport reaches an address. `failure` is that of the last one that has tried.
    fn explain(&self, address: &Address, failure: &str) {
        let mut reasons = Vec::from_iter(self.obstacles(address));
        reasons.iter_mut().rfind(|reason| reason.is_none()).into_iter().for_each(|last| *last = Some(failure.into()));
        let reasons = reasons.into_iter().map(|reason| reason.unwrap_or_else(|| "its attempt has failed".into()));
        let reasons = Vec::from_iter(NAMES.iter().zip(reasons).map(|(name, reason)| format!("By {name}: {reason}.")));
        let socket = address.socket.filter(|socket| !socket.ip().is_loopback());
        let peer = socket.map_or_else(|| address.to_string(), |socket| socket.to_string());
        log::warn!("no transport reaches the peer at {peer}. {}", reasons.join(" "));
    }

    /// Takes in what another endpoint of the same domain can reach.
    pub fn widen(&mut self, other: &Self) {
        self.has_key |= other.has_key;
        self.absences.retain(|(name, _)| other.absences.iter().any(|(also, _)| also == name));
    }
}

/// The transport that has a peer's link, or had its last.
#[derive(Clone, Copy, Default)]
struct Route {
    /// Its place in [`Routes::transports`].
    transport: u8,
    capabilities: Capabilities,
}

struct RouteTable {
    /// By `PeerId`.
    routes: Vec<Route>,
    /// The addresses that we have dialled, each with whether a less preferred transport could try too.
    dialled: HashMap<PeerId, (Address, bool)>,
    reach: Reach,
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
            self.reach.explain(address, "this endpoint cannot use it");
            return Err(Error::FI_EHOSTUNREACH);
        };
        let has_fallback = later.iter().flatten().any(|other| on!(other, |it| it.reaches(address, false)) == Ok(true));
        if !on!(&transport, |it| it.reaches(address, has_fallback))? {
            return self.connect(later, first + 1, peer, address, dial);
        }
        // Only a network's attempts end with no word of why, so a link in shared memory alone costs no entry.
        self.dialled.extend((has_fallback || address.has_listener()).then_some((peer, (*address, has_fallback))));
        self.set(peer, first, on!(&transport, |it| it.capabilities(peer)));
        let connected = on!(transport, |it| it.connect(peer, address, dial));
        connected.or_else(|error| {
            if error.is_unreachable() { self.fall_back(later, first + 1, peer, error) } else { Err(error) }
        })
    }

    /// Turns to the less preferred transports, after a dial that has carried nothing has failed with `error`.
    fn fall_back(&mut self, later: Transports, first: usize, peer: PeerId, error: Error) -> Result {
        let Some((address, true)) = self.dialled.remove(&peer) else { return Err(error) };
        log::info!("cannot reach {address} ({error}); trying the next transport");
        self.connect(later, first, peer, &address, Dial::Once)
    }
}

type Transports<'a> = &'a mut [Option<AnyTransport>];

pub struct Routes {
    /// Those that the endpoint has come first, in order of preference. Only the first has the quick tier.
    transports: [Option<AnyTransport>; COUNT],
    table: RouteTable,
    schedule: PollSchedule<COUNT>,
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

/// The same for methods that may leave the transport work for its next poll.
macro_rules! waking {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        $(#[$attribute])*
        fn $name(&mut self, peer: PeerId $(, $argument: $type)*) $(-> $result)? {
            on!(self.wake(peer), |it| it.$name(peer $(, $argument)*))
        }
    )*};
}

impl Routes {
    /// Binds the endpoint's names. A name or port of 0 in `source` is chosen here.
    pub fn open(resources: &Resources, source: Address) -> Result<Self> {
        let is_named = source.local != 0 || source.socket.is_some_and(|socket| socket.port() != 0);
        // Peers may know a port that was asked for, or a socket address, without ever seeing the endpoint's name.
        let secret = match source.port() {
            _ if resources.wants_port || !resources.settings.profile.has_verbs => Secret::NONE,
            0 if source.context == 0 => proof::new_secret()?,
            _ => source.secret,
        };
        // These keep their ports, so that the next attempt gets another.
        let mut rejected = Vec::new();
        let (mut opened, absences, mut address) = loop {
            let (mut opened, mut absences, mut address) = (Vec::new(), Vec::new(), Address { secret, ..source });
            // The last comes first, since shared memory can take any port that a network has given.
            let outcome = (0..COUNT).rev().try_for_each(|kind| {
                opened.extend(OPENERS[kind](resources, &mut address)?);
                absences.extend(resources.absence.take().map(|reason| (NAMES[kind], reason)));
                Ok(())
            });
            match outcome {
                Err(Error::FI_EADDRINUSE)
                    if !is_named && (1..PORT_ATTEMPTS).contains(&(rejected.len() + opened.len())) =>
                {
                    rejected.append(&mut opened)
                }
                outcome => break outcome.map(|()| (opened, absences, address))?,
            }
        };
        if opened.is_empty() {
            let reason = absences.first().map_or("the domain has no RDMA device", |(_, reason)| reason);
            return Err(refuse!(FI_ENODATA, "the endpoint has no transport: {reason}"));
        } else if !address.has_listener() {
            address.secret = Secret::NONE;
        }
        let (has_device, has_key) = (resources.device.is_some(), resources.auth_key.is_some());
        let reach = Reach { settings: resources.settings.clone(), here: address.place, has_device, has_key, absences };
        let table = RouteTable { routes: Vec::new(), dialled: HashMap::new(), reach };
        Ok(Self { transports: std::array::from_fn(|_| opened.pop()), table, schedule: PollSchedule::new(), address })
    }

    pub fn reach(&self) -> &Reach {
        &self.table.reach
    }

    /// What a waiter sleeps on.
    pub fn sources(&self) -> impl Iterator<Item = Source> {
        self.transports.iter().flatten().map(|transport| on!(transport, |it| it.poller().source()))
    }

    pub fn address(&self) -> Address {
        self.address
    }

    /// It is not enabled yet.
    pub fn set_secret(&mut self, secret: Secret) {
        self.address.secret = secret;
    }

    /// Starts to take connections. The last comes first, since a peer that falls back to it tries it only once.
    pub fn enable(&mut self, enabling: &Enabling) -> Result {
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
        self.schedule.note_first(is_first_busy);
        // The clock's tick serves an application that seldom polls.
        if self.all().skip(1).any(|transport| on!(transport, |it| it.is_poll_due())) {
            self.schedule.wake_all();
        } else if let Some(rest) = self.schedule.rest.checked_sub(1) {
            self.schedule.rest = rest;
            return false;
        }
        let mut is_any_busy = false;
        for place in 1..COUNT {
            if self.schedule.has_turn(place) {
                let is_busy = self.poll_transport(place, sink);
                self.schedule.note(place, is_busy);
                is_any_busy |= is_busy;
            }
        }
        let has_links = self.all().skip(1).any(|transport| on!(transport, |it| it.has_links()));
        self.schedule.end_round(has_links, on!(self.first(), |it| it.idle_polls()));
        is_any_busy
    }

    /// The peer's transport, for a call that may leave it work.
    #[inline(always)]
    fn wake(&mut self, peer: PeerId) -> &mut AnyTransport {
        let place = usize::from(self.table.get(peer).transport);
        self.schedule.wake(place);
        self.transports[place].as_mut().unwrap_or_else(|| unreachable!("a route names an open transport"))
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
    fn count_accesses(&mut self) {
        self.all().for_each(|transport| on!(transport, |it| it.count_accesses()));
    }

    fn connect(&mut self, peer: PeerId, address: &Address, dial: Dial) -> Result {
        self.table.dialled.remove(&peer);
        self.table.connect(&mut self.transports, 0, peer, address, dial).inspect(|()| _ = self.wake(peer))
    }

    #[inline(always)]
    fn capabilities(&self, peer: PeerId) -> Capabilities {
        self.table.get(peer).capabilities
    }

    routed! {
        fn is_connecting(&) -> bool;
        fn facts(&) -> LinkFacts;
        fn disconnect(&mut, error: Error);
    }

    waking! {
        fn retire();
    }
}

impl Records for Routes {
    #[inline(always)]
    fn send_inline(&mut self, peer: PeerId, header: Header, payload: View, holdable: bool) -> Option<Path> {
        let [Some(first), ..] = &mut self.transports else { return None };
        on!(first, |it| it.send_inline(peer, header, payload, holdable))
    }

    fn has_unsent(&self) -> bool {
        self.transports.iter().flatten().any(|transport| on!(transport, |it| it.has_unsent()))
    }

    waking! {
        #[inline(never)]
        fn send(record: Outgoing) -> Option<Path>;
        fn unreceived() -> Option<u64>;
    }

    routed! {
        fn fragment(&mut, total: usize) -> usize;
        #[inline]
        fn unconfirmed(&mut) -> Option<u64>;
        #[inline(always)]
        fn gather(&mut, is_on: bool);
        fn note_kept_inject(&mut);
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

    fn describe(&self) -> String {
        self.transports.iter().flatten().map(|transport| on!(transport, |it| it.describe())).collect()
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
        fn grant(&mut, buffer: Loan, direction: Direction) -> Option<RmaIovs>;
        fn release(&mut, granted: &RmaIovs);
        fn revoke(&mut);
        fn stop_move(&mut, token: u64);
    }

    waking! {
        fn lend(record: Outgoing, payload: Loan) -> Option<(u64, Path)>;
        fn start_move(work: Move) -> bool;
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
        busy | (self.transports[1].is_some() && self.poll_others(busy, sink))
    }

    fn poll_thoroughly(&mut self, sink: &mut impl Sink) {
        // It may bring new links.
        self.schedule.wake_all();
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
            let Some(rest) = self.schedule.rest.checked_sub(1) else { return PollOutcome::Declined };
            self.schedule.rest = rest;
        }
        on!(first, |it| it.poll_one(again, take))
    }

    #[inline(always)]
    fn is_poll_due(&self) -> bool {
        on!(self.first(), |it| it.is_poll_due())
    }

    #[inline(always)]
    fn last_tick(&self) -> std::time::Duration {
        on!(self.first(), |it| it.last_tick())
    }

    fn arm(&mut self) -> bool {
        // The first poll after a sleep has to find what ended it.
        self.schedule.wake_all();
        self.all().fold(true, |is_quiet, transport| is_quiet & on!(transport, |it| it.arm()))
    }

    fn take_needs_rearm(&mut self) -> bool {
        self.all().fold(false, |needs, transport| needs | on!(transport, |it| it.take_needs_rearm()))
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
        self.table.dialled.remove(&peer);
        self.table.set(peer, place, self.capabilities);
        self.engine.opened(peer);
    }

    fn closed(&mut self, peer: PeerId, error: Error) {
        self.table.dialled.remove(&peer);
        self.engine.closed(peer, error);
    }

    fn unreachable(&mut self, peer: PeerId, error: Error, cause: Option<&str>) {
        if let Some(((address, false), cause)) = self.table.dialled.get(&peer).zip(cause) {
            self.table.reach.explain(address, cause);
        }
        if let Err(error) = self.table.fall_back(self.later, self.preferred.len() + 1, peer, error) {
            self.engine.closed(peer, error);
        }
    }

    fn retired(&mut self, peer: PeerId) {
        self.table.dialled.remove(&peer);
        self.engine.retired(peer);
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
        fn stayed(&mut, peer: PeerId);
        fn regions(&mut, iovs: &RmaIovs, access: Flags) -> Option<Loan>;
    }
}
