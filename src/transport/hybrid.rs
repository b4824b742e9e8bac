//! Two transports as one: shared memory for the peers that it can reach, and verbs for the others.
//!
//! A peer has a link in at most one of them, and that is its route. The route changes only before the link has
//! carried a record. When the two sides have chosen differently, shared memory wins.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Duration,
};

use hashbrown::HashMap;

use super::{
    Dial, Direction, Flow, Glance, Header, Move, Moved, Outgoing, Record, Sink, Take, Transport, Verdict,
    shm::{self, RegionTable, Shm, Visits},
    verbs::{device::Port, rdm::Verbs},
};
use crate::{
    base::{Address, Error, Flags, Path, PeerId, Piece, Pieces, Place, Result, Settings, refuse},
    mem::{Buffer, Payload, View},
    os::{host, poll::Poller},
};

/// Ports that the device offers, and shared memory finds taken, before an endpoint gives up.
const PORT_ATTEMPTS: usize = 64;
/// The device is idle after this many polls that found nothing. It then gets one poll in `IDLE_STRIDE`.
const POLLS_UNTIL_IDLE: u32 = 256;
const IDLE_STRIDE: u32 = 32;

/// Whether an endpoint with these settings could connect to an address, with a warning that says why not.
pub fn can_reach(settings: &Settings, has_device: bool, here: Place, address: &Address) -> Result {
    let flavor = settings.flavor;
    if flavor.has_shm() && address.is_near(here) || has_device && address.rdma {
        return Ok(());
    }
    let place = if !flavor.has_shm() {
        "reachable only by RDMA"
    } else if address.place.host != here.host {
        "on another host"
    } else if address.local == 0 {
        "without shared memory"
    } else {
        "in another network namespace or socket directory"
    };
    let lack = if !flavor.has_verbs() {
        format!("the provider {} has only shared memory", flavor.name())
    } else if has_device {
        "it has no RDMA address".into()
    } else {
        "this domain has no RDMA device".into()
    };
    let peer = address.socket.map_or_else(|| address.to_string(), |socket| socket.to_string());
    Err(refuse!(HOST_UNREACHABLE, "the peer at {peer} is {place}, and {lack}"))
}

/// What an endpoint needs only if it has both transports.
#[derive(Default)]
struct Junction {
    poller: Option<Poller>,
    /// The addresses that shared memory was asked to connect to, and that verbs could try instead.
    alternatives: HashMap<PeerId, Address>,
    /// Polls to skip before the device's next turn.
    rest: u32,
    fruitless_polls: u32,
    /// Shared memory's last reading of the clock, as of the device's last turn.
    tick: Duration,
}

pub struct Hybrid {
    shm: Option<Box<Shm>>,
    verbs: Option<Box<Verbs>>,
    junction: Box<Junction>,
    address: Address,
}

/// Calls a method of the transport that has the peer's link, or gives the last argument.
macro_rules! routed {
    ($shm:expr, $verbs:expr, $method:ident($peer:ident $(, $argument:expr)*), $otherwise:expr) => {
        match ($shm, $verbs) {
            (Some(shm), _) if shm.has_link($peer) => shm.$method($peer $(, $argument)*),
            (_, Some(verbs)) => verbs.$method($peer $(, $argument)*),
            _ => $otherwise,
        }
    };
}

/// Apart, so that the device's state is on the stack for this call only.
#[inline(never)]
fn open_device(port: &Arc<Port>, service: u16, context: u8, settings: &Arc<Settings>) -> Result<Box<Verbs>> {
    Verbs::open(port, service, context, settings).map(Box::new)
}

impl Hybrid {
    /// Binds the endpoint's names. A name or port of 0 in `source` is chosen here. With `wants_port` the two are one
    /// number, so that a socket address says it all.
    pub fn open(
        settings: &Arc<Settings>,
        regions: &Arc<RegionTable>,
        port: Option<&Arc<Port>>,
        source: Address,
        wants_port: bool,
    ) -> Result<Self> {
        let given = source.socket.map(|socket| socket.port()).filter(|&service| service != 0);
        let service = given.or(u16::try_from(source.local).ok()).unwrap_or(0);
        // These keep their ports, so that the next attempt gets another.
        let mut rejected = Vec::new();
        loop {
            let verbs = port.map(|port| open_device(port, service, source.context, settings)).transpose()?;
            let mut address = verbs.as_ref().map_or(Address { rdma: false, ..source }, |verbs| verbs.address(source));
            if !settings.flavor.has_shm() {
                let verbs = verbs.ok_or_else(|| refuse!(NO_DATA, "the domain has no RDMA device"))?;
                address.local = 0;
                return Ok(Self { shm: None, verbs: Some(verbs), junction: Box::default(), address });
            }
            if wants_port && address.local == 0 {
                address.local = address.socket.map_or(0, |socket| socket.port().into());
            }
            let may_retry = verbs.is_some() && service == 0 && source.local == 0 && rejected.len() < PORT_ATTEMPTS;
            match shm::bind(settings, &mut address, wants_port) {
                Err(Error::ADDRESS_IN_USE) if may_retry => rejected.push(verbs),
                bound => {
                    return Self::join(Shm::new(settings.clone(), regions.clone(), bound?, address)?, verbs, address);
                }
            }
        }
    }

    fn join(shm: Box<Shm>, verbs: Option<Box<Verbs>>, address: Address) -> Result<Self> {
        let poller = verbs.as_ref().map(|verbs| {
            let poller = Poller::new()?;
            poller.add(shm.descriptor(), 0).and(poller.add(verbs.descriptor(), 0)).map(|()| poller)
        });
        let poller = poller.transpose().map_err(Error::from);
        let poller = poller.inspect_err(|error| log::warn!("cannot open an RDM endpoint: {error}"))?;
        Ok(Self { shm: Some(shm), verbs, junction: Box::new(Junction { poller, ..Junction::default() }), address })
    }

    pub fn address(&self) -> Address {
        self.address
    }

    #[inline(always)]
    pub fn device(&mut self) -> Option<&mut Verbs> {
        self.verbs.as_deref_mut()
    }

    /// Starts to take connections. The arguments are those of [`Shm::enable`].
    pub fn enable(&mut self, counts_rma: bool, transmit_size: usize) -> Result {
        // The device comes first: a peer that shared memory turns away tries it only once.
        self.verbs.as_mut().map_or(Ok(()), |verbs| verbs.listen(self.address))?;
        self.shm.as_mut().map_or(Ok(()), |shm| shm.enable(counts_rma, transmit_size))
    }

    /// See [`Shm::withdraw_exposed`].
    pub fn withdraw_exposed(&mut self, peer: PeerId) -> bool {
        self.shm.as_mut().is_some_and(|shm| shm.withdraw_exposed(peer))
    }

    /// See [`Shm::withdraw_help`].
    pub fn withdraw_help(&mut self, peer: PeerId, wanted: impl Fn(u64) -> bool) -> bool {
        self.shm.as_mut().is_some_and(|shm| shm.withdraw_help(peer, wanted))
    }

    /// See [`Shm::shut_out_peers`].
    pub fn shut_out_peers(&mut self) -> bool {
        self.shm.as_mut().is_some_and(|shm| shm.shut_out_peers())
    }

    /// The peers' copies that may still be in a region which has been taken out of the table.
    pub fn take_visits(&mut self, key: u64) -> Visits {
        self.shm.as_mut().map(|shm| shm.take_visits(key)).unwrap_or_default()
    }

    #[inline(never)]
    fn poll_with_device(&mut self, sink: &mut impl Sink) {
        let (Some(verbs), junction) = (&mut self.verbs, &mut self.junction) else { return };
        let Some(shm) = &mut self.shm else { return verbs.poll(sink) };
        shm.poll(&mut Near { sink, verbs, alternatives: &mut junction.alternatives });
        // The clock's tick serves an application that seldom polls.
        if junction.rest == 0 || junction.tick != shm.last_tick() {
            junction.poll_device(verbs, shm, sink);
        } else {
            junction.rest -= 1;
        }
    }
}

impl Junction {
    #[inline(never)]
    fn poll_device(&mut self, verbs: &mut Verbs, shm: &mut Shm, sink: &mut impl Sink) {
        self.tick = shm.last_tick();
        let busy = verbs.advance(&mut Far { sink, shm });
        self.fruitless_polls = if busy { 0 } else { POLLS_UNTIL_IDLE.min(self.fruitless_polls + 1) };
        self.rest = if self.fruitless_polls == POLLS_UNTIL_IDLE { IDLE_STRIDE - 1 } else { 0 };
    }
}

impl Drop for Hybrid {
    fn drop(&mut self) {
        // The device would take a forked child's word for its parent's, and end the parent's links.
        std::mem::forget(self.verbs.take_if(|verbs| verbs.is_inherited()));
    }
}

impl Transport for Hybrid {
    fn connect(&mut self, peer: PeerId, address: &Address, dial: Dial) -> Result {
        let near = address.is_near(self.address.place);
        match (&mut self.shm, &mut self.verbs) {
            (Some(shm), Some(verbs)) if near && address.rdma => {
                // Virtual machines resumed from one snapshot share a boot id, and differ only in their addresses.
                let is_shared_directory = verbs.settings().socket_dir.is_some();
                if !is_shared_directory && !address.socket.map_or(Ok(true), host::is_own)? {
                    return verbs.connect(peer, address, dial);
                }
                match shm.connect(peer, address, dial) {
                    Ok(()) => _ = self.junction.alternatives.insert(peer, *address),
                    Err(error) => try_instead(verbs, peer, address, error)?,
                }
                Ok(())
            }
            (Some(shm), _) if near => shm.connect(peer, address, dial),
            (_, Some(verbs)) => verbs.connect(peer, address, dial),
            _ => Err(refuse!(HOST_UNREACHABLE, "shared memory cannot reach {address}, and there is no RDMA device")),
        }
    }

    fn disconnect(&mut self, peer: PeerId, error: Error) {
        self.junction.alternatives.remove(&peer);
        routed!(&mut self.shm, &mut self.verbs, disconnect(peer, error), ());
    }

    #[inline(always)]
    fn send(&mut self, peer: PeerId, record: Outgoing) -> Option<Path> {
        routed!(&mut self.shm, &mut self.verbs, send(peer, record), None)
    }

    #[inline(always)]
    fn send_short(&mut self, peer: PeerId, header: Header, payload: View, holdable: bool) -> bool {
        let Some(shm) = &mut self.shm else { return false };
        shm.send_short(peer, header, payload, holdable)
    }

    #[inline(always)]
    fn send_message(&mut self, peer: PeerId, header: Header, payload: Payload) -> Option<(Path, Option<u64>)> {
        routed!(&mut self.shm, &mut self.verbs, send_message(peer, header, payload), None)
    }

    fn fragment(&mut self, peer: PeerId, total: usize) -> usize {
        routed!(&mut self.shm, &mut self.verbs, fragment(peer, total), crate::base::limits::INJECT_SIZE)
    }

    #[inline]
    fn eager_limit(&mut self, peer: PeerId, len: usize) -> usize {
        routed!(&mut self.shm, &mut self.verbs, eager_limit(peer, len), crate::base::limits::INJECT_SIZE)
    }

    #[inline(always)]
    fn unconfirmed(&self, peer: PeerId) -> Option<u64> {
        self.verbs.as_ref()?.unconfirmed(peer)
    }

    fn hold(&mut self, peer: PeerId, hold: bool) {
        routed!(&mut self.shm, &mut self.verbs, hold(peer, hold), ());
    }

    fn is_held(&self, peer: PeerId) -> bool {
        routed!(&self.shm, &self.verbs, is_held(peer), false)
    }

    fn is_connecting(&self, peer: PeerId) -> bool {
        routed!(&self.shm, &self.verbs, is_connecting(peer), false)
    }

    fn keeps_injects(&self, peer: PeerId) -> bool {
        routed!(&self.shm, &self.verbs, keeps_injects(peer), false)
    }

    fn retire(&mut self, peer: PeerId) {
        routed!(&mut self.shm, &mut self.verbs, retire(peer), ());
    }

    fn abandon_move(&mut self, peer: PeerId, token: u64) {
        routed!(&mut self.shm, &mut self.verbs, abandon_move(peer, token), ());
    }

    #[inline(always)]
    fn is_poll_due(&self) -> bool {
        match &self.shm {
            Some(shm) => shm.is_poll_due(),
            None => self.verbs.as_deref().is_some_and(Verbs::is_poll_due),
        }
    }

    fn expose(&mut self, peer: PeerId, buffer: &Buffer, direction: Direction) -> Option<Pieces> {
        routed!(&mut self.shm, &mut self.verbs, expose(peer, buffer, direction), None)
    }

    fn conceal(&mut self, peer: PeerId, exposed: &Pieces) {
        routed!(&mut self.shm, &mut self.verbs, conceal(peer, exposed), ());
    }

    fn revoke(&mut self, peer: PeerId) {
        routed!(&mut self.shm, &mut self.verbs, revoke(peer), ());
    }

    #[inline(always)]
    fn check(&mut self, peer: PeerId, piece: Piece, access: Flags) -> Verdict {
        let Some(shm) = &mut self.shm else { return Verdict::Unknown };
        shm.check(peer, piece, access)
    }

    fn start_move(&mut self, peer: PeerId, work: &Move) -> bool {
        routed!(&mut self.shm, &mut self.verbs, start_move(peer, work), false)
    }

    fn stop_move(&mut self, peer: PeerId, token: u64) {
        routed!(&mut self.shm, &mut self.verbs, stop_move(peer, token), ());
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) {
        if self.verbs.is_some() {
            self.poll_with_device(sink);
        } else if let Some(shm) = &mut self.shm {
            shm.poll(sink);
        }
    }

    #[inline(always)]
    fn glance(&mut self, again: bool, take: impl FnMut(PeerId, Header, View) -> Take) -> Glance {
        let Some(shm) = &mut self.shm else { return Glance::Declined };
        if self.verbs.is_some() {
            let Some(rest) = self.junction.rest.checked_sub(1) else { return Glance::Declined };
            self.junction.rest = rest;
        }
        shm.glance(again, take)
    }

    fn poll_thoroughly(&mut self, sink: &mut impl Sink) {
        match (&mut self.shm, &mut self.verbs) {
            (Some(shm), Some(verbs)) => {
                shm.poll_thoroughly(&mut Near { sink, verbs, alternatives: &mut self.junction.alternatives });
                verbs.poll_thoroughly(&mut Far { sink, shm });
            }
            (Some(shm), None) => shm.poll_thoroughly(sink),
            (None, verbs) => verbs.iter_mut().for_each(|verbs| verbs.poll_thoroughly(sink)),
        }
    }

    fn arm(&mut self) -> bool {
        // The first poll after a sleep has to find what ended it.
        self.junction.rest = 0;
        self.shm.as_deref_mut().is_none_or(Shm::arm) & self.verbs.as_deref_mut().is_none_or(Verbs::arm)
    }

    #[inline]
    fn take_stirred(&mut self) -> bool {
        self.shm.as_deref_mut().is_some_and(Shm::take_stirred)
            | self.verbs.as_deref_mut().is_some_and(Verbs::take_stirred)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        let single = || self.shm.as_deref().map(Shm::descriptor).or(self.verbs.as_deref().map(Verbs::descriptor));
        self.junction.poller.as_ref().map(Poller::as_fd).or_else(single).expect("`open` makes at least one transport")
    }
}

/// Turns to the device, if `error` says that shared memory could not get to the peer at all.
fn try_instead(verbs: &mut Verbs, peer: PeerId, address: &Address, error: Error) -> Result {
    if !matches!(error, Error::ACCESS | Error::HOST_UNREACHABLE | Error(libc::EPERM)) {
        return Err(error);
    }
    log::info!("shared memory cannot reach {address}; trying RDMA");
    verbs.connect(peer, address, Dial::Once)
}

/// The methods of [`Sink`] that have no bearing on routes.
macro_rules! pass_on {
    () => {
        fn identify(&mut self, address: &Address) -> PeerId {
            self.sink.identify(address)
        }

        #[inline(always)]
        fn record(&mut self, peer: PeerId, record: Record) -> Flow {
            self.sink.record(peer, record)
        }

        #[inline]
        fn confirmed(&mut self, peer: PeerId, ticket: u64) {
            self.sink.confirmed(peer, ticket);
        }

        fn moved(&mut self, peer: PeerId, token: u64, outcome: Moved) {
            self.sink.moved(peer, token, outcome);
        }

        fn stayed(&mut self, peer: PeerId) {
            self.sink.stayed(peer);
        }

        fn is_idle(&self, peer: PeerId) -> bool {
            self.sink.is_idle(peer)
        }

        fn regions(&mut self, pieces: &Pieces, access: Flags) -> Option<Buffer> {
            self.sink.regions(pieces, access)
        }
    };
}

/// The engine as shared memory sees it, when there is a device too.
struct Near<'a, S> {
    sink: &'a mut S,
    verbs: &'a mut Verbs,
    alternatives: &'a mut HashMap<PeerId, Address>,
}

impl<S: Sink> Sink for Near<'_, S> {
    pass_on!();

    fn opened(&mut self, peer: PeerId) {
        // A link on the device that is up is to an earlier owner of the name.
        let was_up = self.verbs.is_up(peer);
        self.verbs.disconnect(peer, Error::CONNECTION_RESET);
        if was_up {
            self.sink.closed(peer, Error::CONNECTION_RESET);
        }
        self.sink.opened(peer);
    }

    fn retired(&mut self, peer: PeerId) {
        self.alternatives.remove(&peer);
        self.sink.retired(peer);
    }

    fn closed(&mut self, peer: PeerId, error: Error) {
        let alternative = self.alternatives.remove(&peer).ok_or(error);
        if let Err(error) = alternative.and_then(|address| try_instead(self.verbs, peer, &address, error)) {
            self.sink.closed(peer, error);
        }
    }
}

/// The engine as the device sees it, when there is shared memory too.
struct Far<'a, S> {
    sink: &'a mut S,
    shm: &'a mut Shm,
}

impl<S: Sink> Sink for Far<'_, S> {
    pass_on!();

    fn admits(&self, peer: PeerId) -> bool {
        !self.shm.has_met(peer)
    }

    fn opened(&mut self, peer: PeerId) {
        self.shm.disconnect(peer, Error::CANCELED);
        self.sink.opened(peer);
    }

    fn retired(&mut self, peer: PeerId) {
        self.sink.retired(peer);
    }

    fn closed(&mut self, peer: PeerId, error: Error) {
        self.sink.closed(peer, error);
    }
}
