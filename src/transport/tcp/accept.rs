//! The listener's half of making a link. Until a caller has answered our challenge, the engine does not hear of it.
//!
//! A caller gets one request's worth of bytes and a limited time. Those whose request has not passed share a few
//! places, and the oldest makes way for a new one, so strangers can neither use up descriptors nor keep a peer out.

use std::{os::fd::AsFd, time::Duration};

use nix::errno::Errno;

use super::{
    binding::listener_of,
    endpoint::{CALLER_TIME_LIMIT, Caller, Greeting, Tcp, Watched},
    handshake::{Attempt, Flaw, Handshake, REQUEST_LEN, Request, Status, VERSION, check_beginning, refusal},
    link::{Ending, Link},
};
use crate::{
    base::{Error, PeerId, Result, is_scarcity},
    os::{poll::is_hung_up, poller::Interest, process::random},
    transport::{
        Sink,
        dialler::{Crossing, LinkStage},
    },
};

/// The callers whose request has not passed, and all callers.
const MOST_STRANGERS: usize = 32;
const MOST_CALLERS: usize = 1024;
const ACCEPTS_PER_POLL: usize = 64;
/// The pause after the process has run out of descriptors.
const PAUSE: Duration = Duration::from_millis(20);

/// Why a caller is dropped.
enum Dismissal {
    Gone,
    Flawed(Flaw),
}

impl From<Error> for Dismissal {
    fn from(_: Error) -> Self {
        Self::Gone
    }
}

impl From<Flaw> for Dismissal {
    fn from(flaw: Flaw) -> Self {
        Self::Flawed(flaw)
    }
}

impl Tcp {
    pub(super) fn accept(&mut self, sink: &mut impl Sink) {
        for _ in 0..ACCEPTS_PER_POLL {
            let number = self.last_caller + 1;
            let accepted = self.listener.accept();
            match accepted.and_then(|(socket, from)| {
                self.poller.add(&socket, Watched::Caller(number).token()).map(|()| (socket, from))
            }) {
                Ok((socket, from)) => {
                    let (greeting, deadline) = (Greeting::new(socket), self.now() + CALLER_TIME_LIMIT);
                    self.callers.insert(number, Caller { greeting, from, deadline, challenged: None });
                    (self.last_caller, self.needs_rearm) = (number, true);
                    self.on_caller_ready(number, sink);
                    self.keep_limits(sink);
                }
                Err(Errno::EAGAIN) => return,
                Err(error) if is_scarcity(error) || error == Errno::ENOBUFS => match self.oldest_stranger() {
                    Some(number) => self.dismiss(number),
                    None => return self.pause_accepting(error.into()),
                },
                // That connection has ended already.
                Err(_) => {}
            }
        }
    }

    fn oldest_stranger(&self) -> Option<u64> {
        self.callers.iter().find(|(_, caller)| caller.challenged.is_none()).map(|(&number, _)| number)
    }

    fn keep_limits(&mut self, sink: &mut impl Sink) {
        let strangers = self.callers.values().filter(|caller| caller.challenged.is_none()).count();
        let oldest = match () {
            _ if strangers > MOST_STRANGERS => self.oldest_stranger(),
            _ => self.callers.keys().next().copied().filter(|_| self.callers.len() > MOST_CALLERS),
        };
        oldest
            .into_iter()
            .for_each(|number| self.dismiss_unless_advancing(number, "too many others are waiting", sink));
    }

    /// What it has sent may not have been read yet.
    fn dismiss_unless_advancing(&mut self, number: u64, cause: &str, sink: &mut impl Sink) {
        let state = |this: &Self| this.callers.get(&number).map(|caller| (caller.from, caller.challenged.is_some()));
        let before = state(self);
        self.on_caller_ready(number, sink);
        if let Some((from, is_challenged)) = state(self).filter(|&after| Some(after) == before) {
            // One that has been challenged is a peer that computes, and will call again.
            if !is_challenged {
                self.refusals.warn(from, format_args!("it has proved nothing, and {cause}"));
            }
            self.dismiss(number);
        }
    }

    fn dismiss(&mut self, number: u64) {
        self.callers.remove(&number).inspect(|caller| self.poller.remove(&caller.greeting.socket));
    }

    /// Drops the requests that a peer gave up for the link that it now has with us. Their ends may be slow to show.
    pub(super) fn dismiss_until(&mut self, latest: Attempt) {
        self.callers.retain(|_, Caller { greeting, challenged, .. }| {
            let is_given_up = challenged.as_ref().is_some_and(|(theirs, _)| theirs.request.attempt.precedes(latest));
            if is_given_up {
                self.poller.remove(&greeting.socket);
            }
            !is_given_up
        });
    }

    fn pause_accepting(&mut self, error: Error) {
        self.refusals.warn("a peer, for now", error);
        (self.accept_at, self.needs_rearm) = (Some(self.now() + PAUSE), true);
        // After a failure the listener stays readable, which only keeps a waiter awake.
        _ = self.poller.watch(&self.listener, Watched::Listener.token(), Interest::NONE);
    }

    pub(super) fn expire_callers(&mut self, sink: &mut impl Sink) {
        let now = self.now();
        let late = self.callers.iter().filter(|(_, caller)| caller.deadline <= now).map(|(&number, _)| number);
        late.collect::<Vec<_>>()
            .into_iter()
            .for_each(|number| self.dismiss_unless_advancing(number, "its time is up", sink));
        if self.accept_at.is_some_and(|time| time <= now)
            && self.poller.watch(&self.listener, Watched::Listener.token(), Interest::READ).is_ok()
        {
            self.accept_at = None;
        }
    }

    pub(super) fn on_caller_ready(&mut self, number: u64, sink: &mut impl Sink) {
        match self.read_caller(number) {
            Ok(false) => {}
            Ok(true) => self.callers.remove(&number).into_iter().for_each(|caller| self.admit(caller, sink)),
            Err(Dismissal::Gone) => self.dismiss(number),
            Err(Dismissal::Flawed(flaw)) => {
                let Some(Caller { greeting, from, .. }) = self.callers.get(&number) else { return };
                let (status, cause) = match flaw {
                    Flaw::Foreign => (None, "it is not an endpoint of Weft's".into()),
                    Flaw::Version => {
                        (Some(Status::Version), format!("it does not speak version {VERSION} of the protocol"))
                    }
                    Flaw::Unproved => (
                        Some(Status::Unproved),
                        "it lacks the secret in this endpoint's address, or its auth_key differs".into(),
                    ),
                };
                self.refusals.warn(from, cause);
                // It may have gone already.
                status.map(|status| greeting.send(&refusal(status)));
                self.dismiss(number);
            }
        }
    }

    /// Takes a caller's next message, and says whether it has now proved itself.
    fn read_caller(&mut self, number: u64) -> Result<bool, Dismissal> {
        let (key, now) = (self.key(self.address.secret), self.now());
        let Some(caller) = self.callers.get_mut(&number) else { return Ok(false) };
        if let Some((handshake, challenge)) = &caller.challenged {
            let Some(response) = caller.greeting.receive()? else { return Ok(false) };
            return Ok(handshake.check_response(*challenge, &response).map(|()| true)?);
        }
        let Some(request) = caller.greeting.receive::<REQUEST_LEN>()? else {
            return Ok(check_beginning(&caller.greeting.received).map(|()| false)?);
        };
        let (handshake, challenge) =
            (Handshake::from_request(key, self.socket, &request)?, random().map_err(Error::from)?);
        caller.greeting.send(&handshake.answer(Status::Challenge, challenge, self.attempt))?;
        (caller.challenged, caller.deadline) = (Some((handshake, challenge)), now + CALLER_TIME_LIMIT);
        Ok(false)
    }

    /// Gives a caller that has proved itself its verdict.
    fn admit(&mut self, Caller { greeting, challenged, .. }: Caller, sink: &mut impl Sink) {
        let Some((handshake, challenge)) = challenged else { return };
        let Request { attempt, address, .. } = handshake.request;
        let has_room = self.reserve().is_ok();
        let peer = has_room.then(|| self.settle_crossing(&handshake.request, &greeting, sink)).flatten();
        let status = if peer.is_some() { Status::Accepted } else { Status::Crossed };
        let answered = greeting.send(&handshake.answer(status, challenge, self.attempt));
        let (Some(peer), Ok(())) = (peer, answered) else { return self.poller.remove(&greeting.socket) };
        self.add_link(peer, &address, Link::new(greeting.socket, listener_of(&address, self.socket), attempt));
        sink.opened(peer);
    }

    /// Decides between a request and the link that we may have to its sender already. Gives the peer if the request wins.
    fn settle_crossing(&mut self, request: &Request, greeting: &Greeting, sink: &mut impl Sink) -> Option<PeerId> {
        let peer = sink.identify(&request.address);
        // The peer may have taken our attempt, or ended our link, before it called.
        self.on_dial_ready(peer, sink);
        self.receive_all(peer, sink);
        let (stage, is_stale) = match self.link(peer) {
            Some(link) if link.is_deferred => return None,
            Some(link) => (LinkStage::Established, request.attempt.precedes(link.remote)),
            None => (self.dials.get(&peer).map_or(LinkStage::None, |dial| dial.stage()), false),
        };
        match Crossing::decide(stage, self.attempt.endpoint.cmp(&request.attempt.endpoint), is_stale) {
            // One that has given up must not take the place of a link, not even of one that has come and gone just now.
            _ if is_hung_up(greeting.socket.as_fd()) || !sink.admits(peer) => return None,
            Crossing::KeepOurs => return None,
            Crossing::TakeTheirs => {}
            Crossing::Restart => {
                let is_same = self.link(peer).is_some_and(|link| link.remote.endpoint == request.attempt.endpoint);
                self.end(peer, Ending::Failed(if is_same { Error::FI_ECANCELED } else { Error::FI_ECONNRESET }), sink);
            }
        }
        Some(sink.identify(&request.address))
    }
}
