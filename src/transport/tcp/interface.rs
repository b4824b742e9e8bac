//! The TCP transport as the engine and the routes call it.

use std::time::Duration;

use super::{
    binding::{self, has_port_for},
    closing::ClosingLink,
    endpoint::{Tcp, Watched},
    frame,
    link::{Link, Retirement},
};
use crate::{
    base::{Address, Error, Path, PeerId, Result, RmaIov, RmaIovs, TcpPort},
    mem::Loan,
    os::poller::Poller,
    transport::{
        Capabilities, Copies, Dial, Direction, Enabling, LinkFacts, Links, Move, Outgoing, Pace, Reach, Records,
        Resources, Routable, Withdraw,
    },
};

/// A peer that takes longer to answer is computing.
const USUAL_ANSWER: Duration = Duration::from_millis(200);
const CLOSING_PAUSE: Duration = Duration::from_micros(200);

impl Routable for Tcp {
    const NAME: &str = "tcp";

    fn open(resources: &Resources, address: &mut Address) -> Result<Option<Box<Self>>> {
        let bound = resources.settings.has_tcp().then(|| binding::bind(resources, address)).transpose()?;
        let absence = match bound {
            Some(Ok(listener)) => {
                let opened = Self::new(resources, listener, *address).map_err(Error::from);
                return opened.map(Some).inspect_err(|error| log::warn!("cannot open a TCP endpoint: {error}"));
            }
            other => other.and_then(Result::err),
        };
        resources.absence.set(absence.inspect(|absence| log::info!("the endpoint has no TCP port: {absence}")));
        address.tcp = TcpPort::None;
        Ok(None)
    }

    fn enable(&mut self, address: Address, enabling: &Enabling) -> Result {
        (self.address, self.background) = (address, enabling.background.clone());
        self.poller.remove(&self.listener);
        Ok(self.poller.add(&self.listener, Watched::Listener.token())?)
    }

    fn obstacle(reach: &Reach, address: &Address) -> Option<String> {
        let profile = reach.settings.profile;
        let (key, transports) = (profile.variable("auth_key"), profile.variable("transports"));
        Some(match address.tcp_socket() {
            _ if !profile.has_tcp => format!("the provider {} has none; use weft", profile.name),
            _ if !reach.settings.has_tcp() => format!("{transports} leaves it out"),
            None => format!("it has no TCP port, for its provider, its hints, {transports} or the lack of {key}"),
            Some(_) if !has_port_for(address.secret, reach.has_key) => {
                format!("its address has no secret, so both sides need {key}")
            }
            Some(socket) if socket.ip().is_loopback() && address.place.host != reach.here.host => {
                format!("it listens only at {socket}; its host needs a route, or {}", profile.variable("iface"))
            }
            Some(_) => return None,
        })
    }

    fn reaches(&self, address: &Address, _: bool) -> Result<bool> {
        let is_routable =
            |socket: std::net::SocketAddr| !socket.ip().is_loopback() || address.place.host == self.address.place.host;
        Ok(address.tcp_socket().is_some_and(is_routable) && has_port_for(address.secret, self.has_key()))
    }

    fn is_established(&self, peer: PeerId) -> bool {
        self.link(peer).is_some()
    }

    fn has_links(&self) -> bool {
        self.has_connections()
    }

    fn poller(&self) -> &Poller {
        &self.poller
    }
}

impl Links for Tcp {
    fn facts(&self, peer: PeerId) -> LinkFacts {
        let process = self.link(peer).map(|link| link.remote.process());
        LinkFacts { transport: Self::NAME, is_up: process.is_some(), process: process.unwrap_or(0) }
    }

    fn connect(&mut self, peer: PeerId, address: &Address, dial: Dial) -> Result {
        self.dial(peer, address, dial)
    }

    fn is_connecting(&self, peer: PeerId) -> bool {
        let since = match (self.dials.get(&peer), self.link(peer).map(|link| link.retirement)) {
            (Some(dial), _) => dial.attempt.as_ref().and_then(|attempt| attempt.connected_at),
            (_, Some(Retirement::Asked(time))) => Some(time),
            // The caller is about to get the error.
            _ => return self.link(peer).is_some_and(|link| link.failure.is_some()),
        };
        since.is_none_or(|since| self.now() < since + USUAL_ANSWER)
    }

    #[inline]
    fn capabilities(&self, _: PeerId) -> Capabilities {
        let (eager_limit, copy_limit) =
            (self.settings.tcp_threshold.min(frame::LONGEST_PAYLOAD), frame::LONGEST_COPIED);
        Capabilities { eager_limit, copy_limit, one_sided: false, keeps_injects: false, is_stream: true }
    }

    fn retire(&mut self, peer: PeerId) {
        let now = self.now();
        self.with_link(peer, |link| {
            // A link to ourselves has nobody to agree.
            if link.retirement == Retirement::None && link.listener.is_some() {
                link.retirement = Retirement::Asked(now);
                link.say(frame::LEAVE, 0);
            }
        });
        self.dials.get_mut(&peer).into_iter().for_each(|dial| dial.is_unwanted = true);
    }

    fn disconnect(&mut self, peer: PeerId, error: Error) {
        self.remove_dial(peer);
        if let Some(link) =
            self.remove_link(peer).filter(|link| error == Error::FI_ECANCELED && link.listener.is_some())
        {
            self.close_with(peer, link, frame::RESET);
        }
    }
}

impl Tcp {
    fn ticket(&mut self, peer: PeerId, is_remote: bool) -> Option<u64> {
        self.issue_ticket(peer, |link| link.ticket(is_remote))
    }

    /// A new ticket starts a sleeper's naps anew, however long the older ones have been held up.
    fn issue_ticket(&mut self, peer: PeerId, issue: impl FnOnce(&mut Link) -> Option<u64>) -> Option<u64> {
        let ticket = issue(self.link_mut(peer)?);
        self.stalled_since.take_if(|_| ticket.is_some());
        self.follow_up(peer);
        ticket
    }

    /// Follows records that nobody may wait for.
    #[inline]
    fn see_to_sending(&mut self, peer: PeerId) {
        if self.link(peer).is_some_and(|link| link.is_full && link.output.promised() > link.output.written()) {
            self.background.request();
        }
    }
}

impl Records for Tcp {
    /// Out of line, so that it does not weigh on the shared-memory path beside it.
    #[inline(never)]
    fn send(&mut self, peer: PeerId, record: Outgoing) -> Option<Path> {
        let link = self.links.get_mut(peer.index())?.as_deref_mut()?;
        let path = link.send(&record, self.is_gathering || record.pace == Pace::More, &mut self.scratch);
        self.follow_up(peer);
        if path.is_some() && record.pace == Pace::Plain && !self.is_gathering {
            self.see_to_sending(peer);
        }
        path
    }

    fn fragment(&mut self, _: PeerId, _: usize) -> usize {
        frame::LONGEST_COPIED
    }

    #[inline(never)]
    fn unconfirmed(&mut self, peer: PeerId) -> Option<u64> {
        self.ticket(peer, false)
    }

    #[inline(never)]
    fn unreceived(&mut self, peer: PeerId) -> Option<u64> {
        self.ticket(peer, true)
    }

    #[inline(never)]
    fn gather(&mut self, peer: PeerId, is_on: bool) {
        self.is_gathering = is_on;
        let promised = self.link(peer).map_or(0, |link| link.output.promised());
        if is_on {
            self.promised_before = promised;
        } else if promised > self.promised_before {
            self.with_link(peer, |link| link.write_records());
            self.see_to_sending(peer);
        }
    }

    fn note_kept_inject(&mut self, _: PeerId) {
        self.background.request();
    }

    fn has_unsent(&self) -> bool {
        self.full_links > 0 || !self.dials.is_empty() || !self.closing.is_empty()
    }

    fn hold(&mut self, peer: PeerId, hold: bool) {
        self.with_link(peer, |link| {
            if std::mem::replace(&mut link.is_holding, hold) != hold {
                link.say(frame::HOLD, hold.into());
            }
        });
    }

    fn is_held(&self, peer: PeerId) -> bool {
        self.link(peer).is_some_and(|link| link.is_held)
    }
}

impl Copies for Tcp {
    fn grant(&mut self, peer: PeerId, buffer: Loan, direction: Direction) -> Option<RmaIovs> {
        self.last_key += 1;
        let (key, len) = (self.last_key, buffer.len() as u64);
        self.link_mut(peer).filter(|_| buffer.len() > frame::LONGEST_COPIED)?.moves.grant(key, buffer, direction);
        RmaIovs::collect([RmaIov { address: 0, len, key }])
    }

    fn release(&mut self, peer: PeerId, granted: &RmaIovs) {
        let (Some(link), Some(RmaIov { key, .. })) = (self.link_mut(peer), granted.iter().next()) else { return };
        link.moves.release(key);
        link.input.stop_grant(Some(key));
    }

    fn revoke(&mut self, peer: PeerId) {
        self.with_link(peer, |link| {
            link.input.stop_grant(None);
            let revoked = link.moves.revoke(&mut link.output).and_then(|()| link.output.copy_loans(|_| true));
            link.check(revoked);
        });
    }

    fn lend(&mut self, peer: PeerId, record: Outgoing, payload: Loan) -> Option<(u64, Path)> {
        Some((self.issue_ticket(peer, |link| link.lend(&record, payload))?, Path::Tcp))
    }

    fn describe(&self) -> String {
        self.without_verbs.iter().map(|peer| format!("weft: tcp_instead_of_verbs peer={peer}\n")).collect()
    }

    fn start_move(&mut self, peer: PeerId, work: Move) -> bool {
        let &[0, _, key] = work.remote.words() else { return false };
        let started = self.with_link(peer, |link| {
            let started = link.failure.map_or_else(|| link.moves.start(&mut link.output, key, work), Err);
            link.check(started);
            link.write_now();
        });
        // A link that has failed ends its moves with it.
        started.is_some()
    }

    fn stop_move(&mut self, peer: PeerId, token: u64) {
        self.with_link(peer, |link| {
            link.input.stop_move(token);
            if link.moves.stop(token) {
                let copied = link.output.copy_loans(|_| true);
                link.check(copied);
            }
        });
    }
}

/// Only our own calls copy, so nothing has to be waited for.
impl Withdraw for Tcp {
    fn withdraw_all(&mut self) -> bool {
        self.links.iter_mut().flatten().for_each(|link| link.give_back_buffers());
        false
    }
}

impl Drop for Tcp {
    /// Injects may still be in our kernel, and any packet may have to be repeated.
    fn drop(&mut self) {
        if self.poller.is_inherited() {
            return;
        }
        let now = self.now();
        let links = std::mem::take(&mut self.links).into_iter().flatten().filter(|link| link.listener.is_some());
        self.closing.extend(links.map(|link| ClosingLink::new(PeerId::ANY, link, now)));
        self.advance_closing();
        while !self.closing.is_empty() {
            std::thread::sleep(CLOSING_PAUSE);
            self.advance_closing();
        }
    }
}
