//! Making links through rdma_cm: dialling until a deadline, accepting, and choosing between crossed requests.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use super::{
    endpoint::{Dial, Verbs, listening_port},
    link::{LinkRole, LinkState, RetirementState, VerbsLink},
    rdma_qp::LANE,
    wire::{self, Attempt, LinkAcceptance, LinkRequest, RejectReason, VERSION},
};
use crate::{
    base::{Address, Error, PeerId, Result, refuse},
    os::process::coarse_time,
    transport::{
        Sink,
        verbs::device::{CmId, RdmaEvent, RdmaEventKind, cannot},
    },
};

const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const LAST_BACKOFF: Duration = Duration::from_millis(320);
/// A refused dial stands for this long, so that operations to a peer that has gone do not each cost a queue pair.
const VACANCY: Duration = Duration::from_millis(20);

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

    fn add_dial(&mut self, peer: PeerId, socket: SocketAddr, backoff: Option<Duration>, patient: bool) {
        let (now, timeout) = (coarse_time(), self.settings.connect_timeout);
        let dial = Dial {
            socket,
            began: now,
            deadline: now + timeout,
            next: now + timeout / 2,
            backoff,
            patient,
            error: Error::FI_ETIMEDOUT,
        };
        self.schedule(dial.next);
        self.dials.insert(peer, dial);
    }

    pub(super) fn dial(&mut self, peer: PeerId, address: &Address, patient: bool) -> Result {
        if self.primary(peer).is_none() {
            let socket = self.destination(address)?;
            if !patient && self.absent_until.get(&socket).is_some_and(|&until| coarse_time() < until) {
                return Err(Error::FI_EHOSTUNREACH);
            }
            self.request(peer, socket, LinkRole::Primary)?;
            self.add_dial(peer, socket, Some(FIRST_BACKOFF), patient);
        }
        Ok(())
    }

    fn request(&mut self, peer: PeerId, socket: SocketAddr, role: LinkRole) -> Result {
        let what = format!("connect to {socket}");
        let id = Arc::new(CmId::new(&self.events, 0).map_err(cannot(&what))?);
        id.bind(self.port().address).map_err(cannot(&what))?;
        let index = self.add_link(id.clone(), peer, socket, role)?;
        id.resolve_address(socket, self.settings.connect_timeout)
            .map_err(cannot(&what))
            .inspect_err(|_| self.kill(index))
    }

    /// Ends a dial and its link, and tells the engine.
    fn give_up(&mut self, peer: PeerId, error: Error, sink: &mut impl Sink) {
        let dial = self.forget(peer).filter(|_| error != Error::FI_ECANCELED);
        if let Some(dial) = dial.as_ref().filter(|dial| !dial.patient && error == Error::FI_EHOSTUNREACH) {
            let now = coarse_time();
            self.absent_until.retain(|_, until| now < *until);
            self.absent_until.insert(dial.socket, now + VACANCY);
        } else if let Some(dial) = dial {
            let variable = self.settings.profile.variable("connect_timeout");
            log::warn!("cannot connect to {}: {error} ({variable} sets how long that is tried)", dial.socket);
        }
        sink.closed(peer, error);
    }

    /// Ends a link whose records have all been given. If it never came up, its dial may go on.
    pub(super) fn end(&mut self, index: usize, error: Error, sink: &mut impl Sink) {
        let VerbsLink { peer, role, retirement, ref sending, .. } = self.links[index];
        // The peer may end the link before its device has acknowledged the goodbye itself.
        let is_retired = retirement.stops_records() && error == Error::FI_ECANCELED
            || retirement == RetirementState::Agreed && error == Error::FI_ECONNRESET && sending.count() == 0;
        self.kill(index);
        if role != LinkRole::Primary {
            return;
        } else if is_retired {
            self.forget(peer);
            return sink.retired(peer);
        }
        // These mean that the peer is not listening yet, or that its own request is on its way.
        let passing = matches!(error, Error::FI_ECONNREFUSED | Error::FI_ECONNRESET | Error::FI_ETIMEDOUT);
        match self.dials.get_mut(&peer) {
            Some(Dial { backoff: Some(backoff), next, error: last, .. }) if passing => {
                let time = coarse_time() + *backoff;
                (*next, *backoff, *last) = (time, (*backoff * 2).min(LAST_BACKOFF), error);
                self.schedule(time);
            }
            Some(Dial { backoff: None, .. }) => self.give_up(peer, Error::FI_ECANCELED, sink),
            _ => self.give_up(peer, error, sink),
        }
    }

    /// Retries, knocks and gives up, as each dial's time comes.
    pub(super) fn tend_dials(&mut self, now: Duration, sink: &mut impl Sink) {
        let peers: Vec<_> = self.dials.keys().copied().collect();
        for peer in peers {
            let link = self.link(peer).map(|link| (link.state, link.companion));
            let Some(dial) = self.dials.get_mut(&peer) else { continue };
            let (mut socket, error, half) = (dial.socket, dial.error, self.settings.connect_timeout / 2);
            let outcome = if now < dial.next.min(dial.deadline) {
                Ok(())
            } else if now >= dial.deadline && (dial.next >= dial.deadline || now < dial.next + half / 2) {
                Err(error)
            } else {
                // The application was away for the step that was due, so that step gets its time now.
                if now >= dial.deadline {
                    dial.deadline = now + half;
                }
                dial.next = (now + half).min(dial.deadline);
                match link {
                    None => {
                        // The new attempt needs its knock answered before the deadline.
                        dial.next = dial.next.min(now + (dial.deadline - now) / 2);
                        self.request(peer, socket, LinkRole::Primary)
                    }
                    // A peer that is busy or stopped does not answer, and nor does a dead host. Nothing can listen
                    // on port 0, so a living host's kernel refuses that, and then we go on waiting.
                    Some((LinkState::Requested | LinkState::Accepted, None)) => {
                        socket.set_port(0);
                        self.request(peer, socket, LinkRole::HostProbe)
                    }
                    Some(_) => Ok(()),
                }
            };
            match outcome {
                Ok(()) => self.schedule(self.dials[&peer].next.min(self.dials[&peer].deadline)),
                Err(error) => self.give_up(peer, error, sink),
            }
        }
    }

    pub(super) fn handle_event(&mut self, event: RdmaEvent, sink: &mut impl Sink) {
        let index = event.token as usize;
        let outcome = match event.kind {
            RdmaEventKind::Request(id) => return self.answer(id, &event.data, sink),
            _ if event.token & LANE != 0 => return self.handle_lane_event(PeerId(event.token as u32), &event.kind),
            _ if self
                .links
                .get(index)
                .is_none_or(|link| matches!(link.state, LinkState::Failed(_) | LinkState::Dead)) =>
            {
                return;
            }
            RdmaEventKind::AddressResolved => {
                self.links[index].connection.id().resolve_route(self.settings.connect_timeout).map_err(Error::from)
            }
            RdmaEventKind::RouteResolved => {
                let link = &mut self.links[index];
                link.state = LinkState::Requested;
                let request =
                    LinkRequest { attempt: Attempt { serial: link.serial(), ..self.attempt }, address: self.address };
                match link.connection.connect(&request.encode()).map_err(Error::from) {
                    // Soft-iWARP refuses within the call.
                    Err(Error::FI_ECONNREFUSED) => Err(self.rejected(index, &[])),
                    asked => asked,
                }
            }
            RdmaEventKind::Response => {
                let established = self.links[index].connection.establish().map_err(|_| Error::FI_ECONNRESET);
                established.and_then(|()| self.take_acceptance(index, &event.data))
            }
            RdmaEventKind::Established if self.links[index].state == LinkState::Requested => {
                self.take_acceptance(index, &event.data)
            }
            RdmaEventKind::Established => Ok(()),
            RdmaEventKind::Rejected => Err(self.rejected(index, &event.data)),
            RdmaEventKind::Failed(libc::ECONNABORTED) | RdmaEventKind::Disconnected => Err(Error::FI_ECONNRESET),
            RdmaEventKind::Failed(libc::ETIMEDOUT) if self.links[index].state == LinkState::Resolving => {
                Err(Error::FI_EHOSTUNREACH)
            }
            RdmaEventKind::Failed(errno) => Err(Error(errno)),
        };
        if let Err(error) = outcome {
            self.fail(index, error);
        }
    }

    fn take_acceptance(&mut self, index: usize, data: &[u8]) -> Result {
        let link = &mut self.links[index];
        let Some(acceptance) = LinkAcceptance::decode(data).filter(|acceptance| link.credits.add(acceptance.credits))
        else {
            return Err(refuse!(FI_EIO, "what accepted our connection is not an RDM endpoint of this version of Weft"));
        };
        (link.remote, link.probe_page) = (acceptance.attempt, Some(acceptance.probe_page));
        self.come_up(index);
        Ok(())
    }

    pub(super) fn come_up(&mut self, index: usize) {
        let link = &mut self.links[index];
        if !matches!(link.state, LinkState::Failed(_)) {
            link.state = LinkState::Up;
            link.connection.shorten_receiver_backoff();
        }
        if link.role == LinkRole::Primary {
            self.dials.remove(&link.peer);
        }
        self.mark_pending(index);
    }

    fn rejected(&mut self, index: usize, data: &[u8]) -> Error {
        let link = &self.links[index];
        if let Some(dial) = self.dials.get_mut(&link.peer).filter(|_| link.role == LinkRole::HostProbe) {
            let (now, timeout) = (coarse_time(), self.settings.connect_timeout);
            (dial.next, dial.deadline) = (now + timeout / 2, now + timeout);
        }
        match RejectReason::decode(data) {
            None if self.dials.get(&link.peer).is_some_and(|dial| !dial.patient) => Error::FI_EHOSTUNREACH,
            None | Some(RejectReason::Crossed) => Error::FI_ECONNREFUSED,
            Some(RejectReason::Version) => {
                refuse!(FI_EIO, "the peer does not speak version {VERSION} of Weft's protocol")
            }
            Some(RejectReason::Limit) => {
                refuse!(FI_ENOBUFS, "the peer has no room for us; its own warning names the limit")
            }
        }
    }

    fn answer(&mut self, id: CmId, data: &[u8], sink: &mut impl Sink) {
        if let Some(epoch) = wire::read_rdma_qp_request(data) {
            return self.serve_lane(id, epoch);
        }
        let id = Arc::new(id);
        let accepted = match LinkRequest::decode(data) {
            Some(request) => self
                .settle_crossing(&request, sink)
                .and_then(|(peer, role)| self.accept(&id, &request, peer, role, sink)),
            None => {
                log::warn!(
                    "refusing a connection that is not from an RDM endpoint with version {VERSION} of the protocol"
                );
                Err(RejectReason::Version)
            }
        };
        if let Err(reason) = accepted {
            // This fails only if the peer has given up already.
            _ = id.reject(&reason.encode());
        }
    }

    /// Decides between a request and the link that we may have to its sender already.
    fn settle_crossing(
        &mut self,
        request: &LinkRequest,
        sink: &mut impl Sink,
    ) -> std::result::Result<(PeerId, LinkRole), RejectReason> {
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
        match link.state {
            LinkState::Requested if order.is_eq() && link.serial() == request.attempt.serial => {
                if let Some(probe) = link.companion {
                    self.kill(probe);
                }
                return Ok((peer, LinkRole::Loopback));
            }
            _ if order.is_eq() => return Err(RejectReason::Crossed),
            LinkState::Requested if order.is_gt() => return Err(RejectReason::Crossed),
            LinkState::Resolving | LinkState::Requested => self.kill(index),
            // It lost to ours, and has been slow to arrive.
            _ if request.attempt.precedes(link.remote) => return Err(RejectReason::Crossed),
            LinkState::Accepted => self.kill(index),
            // The old link's last records come first.
            _ if !link.deferred.is_empty() => return Err(RejectReason::Crossed),
            // The peer has dropped the old link, or is a new process under the old name.
            _ => {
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
    ) -> std::result::Result<(), RejectReason> {
        let socket = self.destination(&request.address).map_err(|_| RejectReason::Version)?;
        let index = self.add_link(id.clone(), peer, socket, role).map_err(|_| RejectReason::Limit)?;
        let link = &mut self.links[index];
        (link.state, link.remote) = (LinkState::Accepted, request.attempt);
        let acceptance = LinkAcceptance {
            attempt: self.attempt,
            credits: link.credits.take_grant(),
            probe_page: self.probe_page.remote(),
        };
        if let Err(failure) = link.connection.accept(&acceptance.encode()) {
            log::info!("cannot accept {socket}, which may have given up: {failure}");
            self.fail(index, Error::FI_ECONNRESET);
        }
        if role == LinkRole::Primary {
            if !self.dials.contains_key(&peer) {
                self.add_dial(peer, socket, None, false);
            }
            sink.opened(peer);
        }
        Ok(())
    }
}
