//! Making links through rdma_cm. A `Dialler` decides when to try again and when to give up, and `Crossing` which of two
//! requests wins; this file turns rdma_cm's events into theirs, and carries out what they say.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use super::{
    endpoint::{HostProbe, PendingLink, Verbs, listening_port},
    link::{LinkRole, RetirementState, VerbsLink, VerbsLinkState},
    wire::{Attempt, LinkAcceptance, LinkRequest, RejectReason, VERSION},
};
use crate::{
    base::{Address, Error, PeerId, Result, Secret, refuse, refuse_if},
    os::process::{coarse_time, random},
    transport::{
        Dial, Sink,
        dialler::{Backoff, Crossing, DialAction, DialEvent, Dialler, LinkStage},
        verbs::{
            cm_driver,
            device::{self, CmId, CmOutcome, Connection, Depths, LinkLayer, Queues, RdmaEvent, RdmaEventKind, cannot},
        },
    },
};

const BACKOFF: Backoff = Backoff { pause: Duration::from_millis(10), longest: Duration::from_millis(320) };
/// A peer that was found gone is taken to be so for this long, so that operations to it do not each cost a queue pair.
const ABSENCE: Duration = Duration::from_millis(20);
/// The error of an attempt that found nothing listening. It stands for the event, and never reaches the engine.
const NOBODY_LISTENS: Error = Error(libc::ENOENT);
/// The same for an attempt whose query for a route has failed.
const NO_ROUTE: Error = Error(libc::ENOLINK);
/// In the token of a host probe. The rest is the peer.
const PROBE_TOKEN: u64 = 1 << 63;

type Admission<T> = std::result::Result<T, RejectReason>;

impl Verbs {
    /// Where to connect to for an address. A link-local scope means something only on its own host, so ours is used.
    fn destination(&self, address: &Address) -> Result<SocketAddr> {
        let Some(socket) = address.socket.filter(|_| address.rdma) else {
            return Err(refuse!(FI_EHOSTUNREACH, "the peer at {address} has no RDMA address"));
        };
        let port = listening_port(socket.port(), address.context)?;
        match (self.port().address, SocketAddr::new(socket.ip().to_canonical(), port)) {
            (SocketAddr::V4(_), socket @ SocketAddr::V4(_)) => Ok(socket),
            (SocketAddr::V6(own), SocketAddr::V6(mut socket)) => {
                socket.set_scope_id(own.scope_id());
                Ok(socket.into())
            }
            (own, _) => {
                Err(refuse!(FI_EHOSTUNREACH, "{socket} cannot be reached from {}: IP versions differ", own.ip()))
            }
        }
    }

    fn add_dial(&mut self, peer: PeerId, socket: SocketAddr, secret: Secret, dial: Option<Dial>) {
        let began = coarse_time();
        let dialler = Dialler::new(dial, self.settings.connect_timeout, BACKOFF, began);
        self.schedule(dialler.next_timeout());
        self.dials.insert(peer, PendingLink { socket, secret, began, dialler, probe: None });
    }

    pub(super) fn dial(&mut self, peer: PeerId, address: &Address, dial: Dial) -> Result {
        if self.primary(peer).is_none() {
            let socket = self.destination(address)?;
            if dial == Dial::Once && self.absent_until.get(&socket).is_some_and(|&until| coarse_time() < until) {
                return Err(Error::FI_EHOSTUNREACH);
            }
            self.request(peer, socket)?;
            self.add_dial(peer, socket, address.secret, Some(dial));
        }
        Ok(())
    }

    fn request(&mut self, peer: PeerId, socket: SocketAddr) -> Result {
        let what = format!("connect to {socket}");
        let id = Arc::new(CmId::unbound(&self.events, 0, self.port().address).map_err(cannot(&what))?);
        let index = self.add_link(id.clone(), peer, LinkRole::Primary)?;
        let started = id.resolve_address(socket, self.settings.connect_timeout);
        started.map_err(cannot(&what)).inspect_err(|_| self.kill(index))
    }

    /// Nothing can listen on port 0, so a living host's kernel refuses that.
    fn probe_host(&self, peer: PeerId, mut host: SocketAddr) -> device::Result<HostProbe> {
        let id = Arc::new(CmId::unbound(&self.events, PROBE_TOKEN | u64::from(peer.0), self.port().address)?);
        let connection = (self.port().link == LinkLayer::Iwarp).then(|| {
            let depths = Depths { sends: 1, receives: 1, send_elements: 1, receive_elements: 1, inline: 0 };
            let queues = Queues { shared_receives: None, ..self.queues.clone() };
            Connection::new(id.clone(), queues, depths, (&self.settings).into())
        });
        let probe = HostProbe { connection: connection.transpose()?, id };
        host.set_port(0);
        probe.id.resolve_address(host, self.settings.connect_timeout).map(|()| probe)
    }

    fn advance_probe(&mut self, peer: PeerId, event: &RdmaEvent, sink: &mut impl Sink) {
        let Some(pending) = self.dials.get_mut(&peer) else { return };
        let (Some(HostProbe { id, connection }), timeout) = (&pending.probe, self.settings.connect_timeout) else {
            return;
        };
        if matches!(event.kind, RdmaEventKind::NoRoute(_)) && cm_driver::query_route(id, timeout).is_ok() {
            return;
        }
        match cm_driver::advance(event, id, connection.as_ref(), timeout, Vec::new).map_err(|failure| failure.errno) {
            Ok(None) => self.advance_dial(peer, DialEvent::ProbeStepped, sink),
            // Soft-iWARP refuses within the call.
            Ok(Some(CmOutcome::Rejected)) | Err(libc::ECONNREFUSED) => {
                self.advance_dial(peer, DialEvent::HostAnswered, sink);
            }
            _ => pending.probe = None,
        }
    }

    /// Tells a peer's dialler of an event, and does what it says.
    fn advance_dial(&mut self, peer: PeerId, event: DialEvent, sink: &mut impl Sink) {
        let now = coarse_time();
        let Some(pending) = self.dials.get_mut(&peer) else { return };
        let action = pending.dialler.handle(event, now);
        if !matches!(event, DialEvent::Timeout(_) | DialEvent::Stepped | DialEvent::ProbeStepped) {
            pending.probe = None;
        }
        let (socket, dialler, is_probing) = (pending.socket, pending.dialler, pending.probe.is_some());
        let outcome = match action {
            DialAction::Attempt => self.request(peer, socket),
            DialAction::ProbeHost if !is_probing => {
                // The peer itself may yet answer.
                let probe = self.probe_host(peer, socket).map_err(cannot("ask whether a silent peer's host is alive"));
                self.dials.entry(peer).and_modify(|pending| pending.probe = probe.ok());
                Ok(())
            }
            DialAction::ProbeHost | DialAction::Wait => Ok(()),
            DialAction::GiveUp(error) => Err(error),
        };
        let Err(error) = outcome else { return self.schedule(dialler.next_timeout()) };
        if error == Error::FI_EHOSTUNREACH && !dialler.waits_for_peer() {
            self.absent_until.retain(|_, until| now < *until);
            self.absent_until.insert(socket, now + ABSENCE);
        } else if error == Error::FI_EACCES {
            log::warn!("cannot connect to {socket}: {error}");
        } else if error != Error::FI_ECANCELED {
            let variable = self.settings.profile.variable("connect_timeout");
            log::warn!("cannot connect to {socket}: {error} ({variable} sets how long that is tried)");
        }
        self.forget(peer);
        // A link that we had accepted may have carried the peer's records.
        if error == Error::FI_ECANCELED { sink.closed(peer, error) } else { sink.unreachable(peer, error, None) }
    }

    pub(super) fn advance_dials(&mut self, sink: &mut impl Sink) {
        for peer in self.dials.keys().copied().collect::<Vec<_>>() {
            let stage = self.link(peer).map_or(LinkStage::None, |link| link.stage());
            self.advance_dial(peer, DialEvent::Timeout(stage), sink);
        }
    }

    /// Ends a link whose records have all been given. If it never came up, its dial may go on.
    pub(super) fn end(&mut self, index: usize, error: Error, sink: &mut impl Sink) {
        // What the device has finished has not failed.
        self.rdma.poll(sink);
        let VerbsLink { peer, role, retirement, ref sending, .. } = self.links[index];
        // The peer may end the link before its device has acknowledged the goodbye itself.
        let is_retired = retirement.stops_records() && error == Error::FI_ECANCELED
            || retirement == RetirementState::Agreed && error == Error::FI_ECONNRESET && sending.count() == 0;
        self.kill(index);
        if role != LinkRole::Primary {
            return;
        } else if !is_retired && self.dials.contains_key(&peer) {
            let event = match error {
                NOBODY_LISTENS => DialEvent::NobodyListens,
                NO_ROUTE => DialEvent::NoRoute { jitter: random().unwrap_or(0) as u8 },
                _ => DialEvent::Failed(error),
            };
            return self.advance_dial(peer, event, sink);
        }
        self.forget(peer);
        if is_retired { sink.retired(peer) } else { sink.closed(peer, error) }
    }

    pub(super) fn handle_event(&mut self, event: RdmaEvent, sink: &mut impl Sink) {
        if let RdmaEventKind::Request(id) = event.kind {
            return self.answer(id, &event.data, sink);
        }
        if event.token >> 32 == PROBE_TOKEN >> 32 {
            return self.advance_probe(PeerId(event.token as u32), &event, sink);
        }
        let (index, timeout) = (event.token as usize, self.settings.connect_timeout);
        let request = self.request_data(index);
        let is_live = |link: &&mut VerbsLink| !matches!(link.state, VerbsLinkState::Failed(_) | VerbsLinkState::Dead);
        let Some(link) = self.links.get_mut(index).filter(is_live) else { return };
        let outcome = cm_driver::advance(&event, link.connection.id(), Some(&link.connection), timeout, || {
            link.state = VerbsLinkState::Requested;
            request
        });
        let peer = link.peer;
        let advanced = match (outcome, link.state) {
            (Ok(None), _) => return self.advance_dial(peer, DialEvent::Stepped, sink),
            _ if matches!(event.kind, RdmaEventKind::NoRoute(_)) => Err(NO_ROUTE),
            (Ok(Some(CmOutcome::Established)), VerbsLinkState::Requested) => self.take_acceptance(index, &event.data),
            (Ok(Some(CmOutcome::Established)), _) => Ok(()),
            (Ok(Some(CmOutcome::Rejected)), _) => Err(self.rejected(index, &event.data)),
            (Ok(Some(CmOutcome::Failed(libc::ECONNABORTED) | CmOutcome::Disconnected)), _) => Err(Error::FI_ECONNRESET),
            (Ok(Some(CmOutcome::Failed(libc::ETIMEDOUT))), VerbsLinkState::Resolving) => Err(Error::FI_EHOSTUNREACH),
            (Ok(Some(CmOutcome::Failed(errno))), _) => Err(Error(errno)),
            (Err(_), _) if matches!(event.kind, RdmaEventKind::Response) => Err(Error::FI_ECONNRESET),
            // Soft-iWARP refuses within the call.
            (Err(failure), VerbsLinkState::Requested) if failure.errno == libc::ECONNREFUSED => {
                Err(self.rejected(index, &[]))
            }
            (Err(failure), _) => Err(failure.into()),
        };
        advanced.unwrap_or_else(|error| self.fail(index, error));
    }

    fn take_acceptance(&mut self, index: usize, data: &[u8]) -> Result {
        let acceptance = self.check_acceptance(index, data)?;
        let link = &mut self.links[index];
        if !link.credits.add(acceptance.credits) {
            return Err(refuse!(FI_EIO, "what accepted our connection grants more credits than there are"));
        }
        (link.remote, link.probe_page) = (acceptance.attempt, Some(acceptance.probe_page));
        link.fragment = acceptance.fragment;
        refuse_if!(!self.rdma.take_note(index, acceptance.note), FI_EIO, "the peer's acceptance makes no sense");
        self.come_up(index);
        Ok(())
    }

    pub(super) fn come_up(&mut self, index: usize) {
        let link = &mut self.links[index];
        if !matches!(link.state, VerbsLinkState::Failed(_)) {
            link.state = VerbsLinkState::Up;
            link.connection.shorten_receiver_backoff();
        }
        if link.role == LinkRole::Primary {
            self.dials.remove(&link.peer);
        }
        self.mark_pending(index);
    }

    fn rejected(&self, index: usize, data: &[u8]) -> Error {
        match RejectReason::decode(data) {
            None if self.dials.contains_key(&self.links[index].peer) => NOBODY_LISTENS,
            None | Some(RejectReason::Crossed) => Error::FI_ECONNREFUSED,
            Some(RejectReason::Version) => {
                refuse!(FI_EIO, "the peer does not speak version {VERSION} of Weft's protocol")
            }
            Some(RejectReason::Unproved) => self.unproved(index),
            Some(RejectReason::Limit) => {
                refuse!(FI_ENOBUFS, "the peer has no room for us; its own warning names the limit")
            }
        }
    }

    fn answer(&mut self, id: CmId, data: &[u8], sink: &mut impl Sink) {
        let id = Arc::new(id);
        let accepted = self.check_request(&id, data).and_then(|request| {
            let (peer, role) = self.settle_crossing(&request, sink)?;
            self.accept(&id, &request, peer, role, sink)
        });
        if let Err(reason) = accepted {
            // This fails only if the peer has given up already.
            _ = id.reject(&reason.encode());
        }
    }

    /// Decides between a request and the link that we may have to its sender already.
    fn settle_crossing(&mut self, request: &LinkRequest, sink: &mut impl Sink) -> Admission<(PeerId, LinkRole)> {
        // A goodbye on the old link comes first.
        self.drain(sink);
        self.serve_pending(sink);
        let peer = sink.identify(&request.address);
        if !sink.admits(peer) {
            return Err(RejectReason::Crossed);
        }
        let rank = |attempt: Attempt, address: &Address| (attempt.endpoint, address.to_native());
        let order = rank(self.attempt, &self.address).cmp(&rank(request.attempt, &request.address));
        let Some(index) = self.primary(peer) else {
            return if order.is_eq() { Err(RejectReason::Crossed) } else { Ok((peer, LinkRole::Primary)) };
        };
        let link = &self.links[index];
        if order.is_eq() {
            // It is our own request, and only the current one is answered.
            if link.state != VerbsLinkState::Requested || link.serial() != request.attempt.serial {
                return Err(RejectReason::Crossed);
            }
            return Ok((peer, LinkRole::Loopback));
        }
        match Crossing::decide(link.stage(), order, request.attempt.precedes(link.remote)) {
            Crossing::KeepOurs => return Err(RejectReason::Crossed),
            Crossing::TakeTheirs => self.kill(index),
            // The old link's last records come first.
            Crossing::Restart if !link.deferred.is_empty() => return Err(RejectReason::Crossed),
            Crossing::Restart => {
                let same = request.attempt.endpoint == link.remote.endpoint;
                self.end(index, if same { Error::FI_ECANCELED } else { Error::FI_ECONNRESET }, sink);
                return Ok((sink.identify(&request.address), LinkRole::Primary));
            }
        }
        Ok((peer, LinkRole::Primary))
    }

    fn accept(
        &mut self,
        id: &Arc<CmId>,
        request: &LinkRequest,
        peer: PeerId,
        role: LinkRole,
        sink: &mut impl Sink,
    ) -> Admission<()> {
        let socket = self.destination(&request.address).map_err(|_| RejectReason::Version)?;
        let index = self.add_link(id.clone(), peer, role).map_err(|_| RejectReason::Limit)?;
        let link = &mut self.links[index];
        (link.state, link.remote) = (VerbsLinkState::Accepted, request.attempt);
        let acceptance = LinkAcceptance {
            attempt: self.attempt,
            credits: link.credits.take_grant(),
            fragment: self.fragment,
            probe_page: self.probe_page.remote(),
            note: self.rdma.accept_link(index),
        };
        if let Err(failure) = self.links[index].connection.accept(&self.acceptance_data(request, &acceptance)) {
            log::info!("cannot accept {socket}, which may have given up: {failure}");
            self.fail(index, Error::FI_ECONNRESET);
        }
        if role == LinkRole::Primary {
            if !self.dials.contains_key(&peer) {
                self.add_dial(peer, socket, request.address.secret, None);
            }
            self.advance_dial(peer, DialEvent::Stepped, sink);
            sink.opened(peer);
        }
        Ok(())
    }
}
