//! Our half of making a link. A `Dialler` decides when to try again and when to give up; this file turns what the
//! socket says into its events, and carries out its answers.

use std::time::Duration;

use super::{
    binding::{listener_of, tuning},
    endpoint::{CALLER_TIME_LIMIT, DialAttempt, DialStep, Greeting, PendingDial, Tcp, Watched},
    handshake::{ANSWER_LEN, Attempt, Flaw, Handshake, Request, Status, VERSION, check_beginning},
    link::Link,
    liveness::Liveness,
};
use crate::{
    base::{Address, Error, PeerId, Result, Secret, is_scarcity, refuse},
    os::{poller::Interest, process::random, tcp::Stream},
    transport::{
        Dial, Sink,
        dialler::{Backoff, DialAction, DialEvent, Dialler, LinkStage},
    },
};

const BACKOFF: Backoff = Backoff { pause: Duration::from_millis(1), longest: Duration::from_millis(128) };

/// How an attempt has failed.
enum Failure {
    Socket(Error),
    /// The peer has answered, and its own request is to win.
    Crossed,
    /// There is no use in another attempt, and the warning has been given.
    Final(Error),
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Socket(error.into())
    }
}

impl PendingDial {
    /// Until the response has gone, the peer cannot have taken the attempt for a link.
    pub fn stage(&self) -> LinkStage {
        match self.attempt.as_ref().map(|attempt| attempt.step) {
            None => LinkStage::None,
            Some(DialStep::Responded) => LinkStage::Requested,
            Some(_) => LinkStage::Preparing,
        }
    }
}

impl Tcp {
    pub(super) fn dial(&mut self, peer: PeerId, address: &Address, dial: Dial) -> Result {
        let listener = listener_of(address, self.socket).ok_or(Error::FI_EHOSTUNREACH)?;
        let cannot = |error: Error| {
            log::warn!("cannot connect to {listener}: {error}");
            error
        };
        if self.link(peer).is_some() || self.dials.contains_key(&peer) {
            return Ok(());
        }
        self.reserve().map_err(cannot)?;
        if listener == self.socket {
            return self.link_to_self(peer, address).map_err(cannot);
        }
        let dialler = Dialler::new(Some(dial), self.settings.connect_timeout, BACKOFF, self.now());
        self.dials
            .insert(peer, PendingDial { address: *address, listener, dialler, attempt: None, is_unwanted: false });
        self.needs_rearm = true;
        let error = match self.attempt(peer).and_then(|()| self.send_request(peer)) {
            Ok(()) => return Ok(()),
            Err(Failure::Socket(error)) if is_scarcity(error) => cannot(error),
            Err(failure) => match self.on_failure(peer, failure) {
                DialAction::GiveUp(error) => error,
                _ => return Ok(()),
            },
        };
        self.remove_dial(peer);
        Err(reported(error))
    }

    fn link_to_self(&mut self, peer: PeerId, address: &Address) -> Result {
        let [socket, far_end] = Stream::pair()?;
        let mut link = Link::new(socket, None, self.attempt);
        [&link.socket, &far_end]
            .into_iter()
            .try_for_each(|end| self.poller.add(end, Watched::Link(peer).token()))
            .inspect_err(|_| self.poller.remove(&link.socket))?;
        link.far_end = Some(far_end);
        self.add_link(peer, address, link);
        Ok(())
    }

    fn attempt(&mut self, peer: PeerId) -> Result<(), Failure> {
        let Some(&PendingDial { address, listener, .. }) = self.dials.get(&peer) else { return Ok(()) };
        // A new link must not pass the end of the old one.
        if self.closing.iter().any(|closing| closing.peer == peer) {
            self.advance_closing();
            if self.closing.iter().any(|closing| closing.peer == peer) {
                return Err(Failure::Crossed);
            }
        }
        let socket = Stream::connect(listener, tuning(&self.settings))?;
        self.attempt.serial += 1;
        let request = Request { nonce: random()?, attempt: self.attempt, address: self.address };
        let handshake = Handshake::new(self.key(address.secret), listener, request);
        self.poller.add(&socket, Watched::Dial(peer).token())?;
        let (greeting, step, liveness) = (Greeting::new(socket), DialStep::Connecting, Liveness::default());
        let began_at = self.now();
        let Some(dial) = self.dials.get_mut(&peer) else { return Ok(()) };
        let attempt =
            dial.attempt.insert(DialAttempt { greeting, handshake, step, began_at, connected_at: None, liveness });
        Ok(self.poller.watch(&attempt.greeting.socket, Watched::Dial(peer).token(), Interest::WRITE)?)
    }

    /// Does so if the connection has been made, and it has not gone yet.
    fn send_request(&mut self, peer: PeerId) -> Result<(), Failure> {
        let now = self.now();
        let Some(PendingDial { attempt: Some(attempt), dialler, .. }) = self.dials.get_mut(&peer) else {
            return Ok(());
        };
        if attempt.step == DialStep::Connecting && attempt.greeting.socket.is_connected()? {
            (attempt.step, attempt.connected_at) = (DialStep::Requested, Some(now));
            attempt.greeting.send(&attempt.handshake.request_bytes())?;
            self.poller.watch(&attempt.greeting.socket, Watched::Dial(peer).token(), Interest::READ)?;
            dialler.handle(DialEvent::Stepped, now);
        }
        Ok(())
    }

    /// Takes the listener's next answer, if that has come. Gives the listener's latest attempt once it has accepted.
    fn take_answer(&mut self, peer: PeerId) -> Result<Option<Attempt>, Failure> {
        let (now, variable) = (self.now(), self.settings.profile.variable("auth_key"));
        let Some(PendingDial { attempt: Some(attempt), dialler, address, listener, .. }) = self.dials.get_mut(&peer)
        else {
            return Ok(None);
        };
        let answer = match attempt.step {
            DialStep::Connecting => return Ok(None),
            _ => match attempt.greeting.receive::<ANSWER_LEN>()? {
                Some(bytes) => attempt.handshake.read_answer(&bytes),
                None => match check_beginning(&attempt.greeting.received) {
                    Ok(()) => return Ok(None),
                    Err(flaw) => Err(flaw),
                },
            },
        };
        Err(Failure::Final(match (answer, attempt.step) {
            (Ok((Status::Challenge, nonce, _)), DialStep::Requested) => {
                attempt.step = DialStep::Responded;
                attempt.greeting.send(&attempt.handshake.response(nonce))?;
                dialler.handle(DialEvent::Stepped, now);
                return Ok(None);
            }
            (Ok((Status::Accepted, _, remote)), DialStep::Responded) => return Ok(Some(remote)),
            (Ok((Status::Crossed, ..)), _) => return Err(Failure::Crossed),
            (Ok((Status::Unproved, ..)), _) => {
                let cause = match address.secret {
                    Secret::NONE => "it wants a secret, which only the address from its fi_getname has",
                    _ => "the secret in its address is wrong, or that of an earlier endpoint",
                };
                refuse!(
                    FI_EACCES,
                    "the peer at {listener} refuses us: {cause}; or its auth_key ({variable}) differs from ours"
                )
            }
            (Err(Flaw::Unproved), _) => {
                refuse!(
                    FI_EACCES,
                    "what answers at {listener} lacks the secret in its address, or its auth_key differs"
                )
            }
            (Ok((Status::Version, ..)) | Err(Flaw::Version), _) => {
                refuse!(
                    FI_EIO,
                    "the peer at {listener} does not speak version {VERSION} of Weft's protocol; use one release on both sides"
                )
            }
            _ => refuse!(FI_EIO, "what answers at {listener} is not an endpoint of Weft's"),
        }))
    }

    /// Follows news from the socket of an attempt.
    pub(super) fn on_dial_ready(&mut self, peer: PeerId, sink: &mut impl Sink) {
        match self.send_request(peer).and_then(|()| self.take_answer(peer)) {
            Ok(None) => {}
            Ok(Some(remote)) => {
                let Some(dial @ &mut PendingDial { address, listener, .. }) = self.dials.get_mut(&peer) else { return };
                let Some(mut attempt) = dial.attempt.take() else { return };
                attempt.liveness.rest(&attempt.greeting.socket);
                self.add_link(peer, &address, Link::new(attempt.greeting.socket, Some(listener), remote));
                self.receive_all(peer, sink);
            }
            Err(failure) => {
                let action = self.on_failure(peer, failure);
                self.carry_out(peer, action, sink);
            }
        }
    }

    /// Drops the attempt, and asks the dialler what follows.
    fn on_failure(&mut self, peer: PeerId, failure: Failure) -> DialAction {
        let now = self.now();
        let Some(dial) = self.dials.get_mut(&peer) else { return DialAction::Wait };
        let age = dial.attempt.as_ref().map(|attempt| now - attempt.began_at);
        dial.attempt.take().inspect(|attempt| self.poller.remove(&attempt.greeting.socket));
        self.needs_rearm = true;
        let event = match failure {
            Failure::Final(error) => return DialAction::GiveUp(error),
            Failure::Crossed => {
                // One side was away meanwhile, which must not use up the time in which the peer's own request comes.
                if age >= Some(self.settings.connect_timeout / 4) {
                    dial.dialler.handle(DialEvent::HostAnswered, now);
                }
                DialEvent::Failed(Error::FI_ECONNREFUSED)
            }
            Failure::Socket(error) => match error.0 {
                libc::ECONNREFUSED => DialEvent::NobodyListens,
                libc::ECONNRESET | libc::EPIPE => {
                    // The listener may have tired of an application that seldom calls, as it would again.
                    self.background.request();
                    if age >= Some(CALLER_TIME_LIMIT) {
                        dial.dialler.handle(DialEvent::HostAnswered, now);
                    }
                    DialEvent::Failed(Error::FI_ECONNRESET)
                }
                libc::ETIMEDOUT => DialEvent::Failed(error),
                // The kernel has no port left to connect from, or the route is gone for the moment.
                libc::EADDRNOTAVAIL | libc::EHOSTUNREACH | libc::EHOSTDOWN if dial.dialler.waits_for_peer() => {
                    DialEvent::Starved(error)
                }
                _ if is_scarcity(error) => DialEvent::Starved(error),
                _ => {
                    log::warn!("cannot connect to {}: {error}", dial.listener);
                    return DialAction::GiveUp(Error::FI_EHOSTUNREACH);
                }
            },
        };
        dial.dialler.handle(event, now)
    }

    fn carry_out(&mut self, peer: PeerId, mut action: DialAction, sink: &mut impl Sink) {
        if action == DialAction::Attempt {
            let attempted = self.attempt(peer).and_then(|()| self.send_request(peer));
            action = attempted.map_or_else(|failure| self.on_failure(peer, failure), |()| DialAction::Wait);
        }
        let now = self.now();
        let Some(dial) = self.dials.get_mut(&peer) else { return };
        match action {
            // Its kernel has the connection, and `check_dials` would notice its silence.
            DialAction::ProbeHost => _ = dial.dialler.handle(DialEvent::HostAnswered, now),
            DialAction::GiveUp(error) => {
                let is_expected = !dial.dialler.waits_for_peer() && error == Error::FI_EHOSTUNREACH;
                let variable = self.settings.profile.variable("connect_timeout");
                let cause =
                    format!("cannot connect to {}: {error} ({variable} sets how long that is tried)", dial.listener);
                let is_explained = is_expected || matches!(error, Error::FI_EACCES | Error::FI_EIO);
                self.remove_dial(peer);
                sink.unreachable(peer, reported(error), Some(cause.as_str()).filter(|_| !is_explained));
            }
            DialAction::Wait | DialAction::Attempt => {}
        }
    }

    pub(super) fn advance_dials(&mut self, sink: &mut impl Sink) {
        let now = self.now();
        let due = self.dials.iter().filter(|(_, dial)| dial.dialler.next_timeout() <= now).map(|(&peer, _)| peer);
        for peer in due.collect::<Vec<_>>() {
            // A poll takes only one batch of the sockets that have news.
            self.on_dial_ready(peer, sink);
            let now = self.now();
            let Some(dial) = self.dials.get_mut(&peer) else { continue };
            let is_connected = dial.attempt.as_ref().is_some_and(|attempt| attempt.connected_at.is_some());
            let stage = if is_connected { LinkStage::Requested } else { dial.stage() };
            let action = dial.dialler.handle(DialEvent::Timeout(stage), now);
            self.needs_rearm = true;
            self.carry_out(peer, action, sink);
        }
    }

    /// Gives up the dials whose peer's host has fallen silent in the handshake.
    pub(super) fn check_dials(&mut self, sink: &mut impl Sink) {
        let (now, limit) = (self.now(), self.settings.peer_timeout);
        let is_cut = |attempt: &mut DialAttempt| {
            attempt.connected_at.is_some() && attempt.liveness.is_cut(&attempt.greeting.socket, None, limit, now)
        };
        let cut =
            self.dials.iter_mut().filter_map(|(&peer, dial)| dial.attempt.as_mut().is_some_and(is_cut).then_some(peer));
        for peer in cut.collect::<Vec<_>>() {
            self.carry_out(peer, DialAction::GiveUp(Error::FI_ETIMEDOUT), sink);
        }
    }
}

/// What the application is told of a dial that has been given up.
fn reported(error: Error) -> Error {
    if matches!(error, Error::FI_EACCES | Error::FI_EIO) || is_scarcity(error) { error } else { Error::FI_EHOSTUNREACH }
}
