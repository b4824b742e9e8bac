//! `FI_EP_MSG` on any transport: the life of a connection, beside the endpoint that carries its data.
//!
//! A connection that is attempted gives `FI_CONNECTED` or one error. One that is made gives one `FI_SHUTDOWN`, whoever
//! ends it and however. Nothing follows a close.

use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering::Relaxed},
};

use parking_lot::{Mutex, MutexGuard};

use super::base::pause_for_copy;
use crate::{
    base::{Address, Error, Result, refuse, refuse_if},
    domain::{Event, EventQueue, EventSource, Subject},
    sys,
    transport::connector::{CmEvent, Connector},
};

/// The `fi_addr_t` by which the carrying endpoint knows the peer.
pub(super) const PEER: u64 = 0;

/// A transport's connector, joined to the endpoint that carries the connection's data.
pub trait MsgTransport: Send {
    fn connector(&mut self) -> &mut dyn Connector;
    fn enable(&mut self) -> Result;
    /// Follows [`CmEvent::Established`].
    fn begin(&mut self) -> Result {
        Ok(())
    }
    /// Answers [`CmEvent::Check`]: whether the connection still works, as far as is known.
    fn check(&mut self) -> bool {
        true
    }
    /// Delivers what has arrived, and cancels all that is outstanding. `false` if it has to be repeated, since the
    /// peer is still copying in a buffer.
    fn end(&mut self) -> bool;
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Phase {
    Idle,
    /// Made from a request, which is yet to be accepted.
    Requested,
    Connecting,
    Connected,
    Ended,
}

struct ConnectionState {
    transport: Box<dyn MsgTransport>,
    enabled: bool,
    peer: Option<Address>,
    events: Option<Arc<EventQueue>>,
    subject: Subject,
}

/// The connection of a MSG endpoint. It goes from `Idle` by `fi_connect`, or from `Requested` by `fi_accept`, through
/// `Connecting` and `Connected` to `Ended`. Reads of its event queue drive it, and data calls only ask for its phase.
pub struct MsgConnection {
    /// A [`Phase`], changed only under `state`. The endpoint's own lock orders what it stands for.
    phase: AtomicU8,
    state: Mutex<ConnectionState>,
    /// `FI_OPT_CM_DATA_SIZE`.
    pub data_size: usize,
}

/// The private data that a transport can carry. fi_cm(3) has the rest dropped without an error.
pub fn truncated(data: &[u8], limit: usize) -> &[u8] {
    if data.len() > limit {
        log::warn!("{} bytes of private data are cut to FI_OPT_CM_DATA_SIZE, {limit}", data.len());
    }
    &data[..data.len().min(limit)]
}

impl MsgConnection {
    /// `requester` is the peer whose request the connector was made from.
    pub(super) fn new(transport: Box<dyn MsgTransport>, data_size: usize, requester: Option<Address>) -> Arc<Self> {
        let phase = AtomicU8::new(if requester.is_some() { Phase::Requested } else { Phase::Idle } as u8);
        let state =
            ConnectionState { transport, enabled: false, peer: requester, events: None, subject: Subject::default() };
        Arc::new(Self { phase, state: Mutex::new(state), data_size })
    }

    #[inline(always)]
    fn is(&self, phase: Phase) -> bool {
        self.phase.load(Relaxed) == phase as u8
    }

    #[inline(always)]
    pub(super) fn is_up(&self) -> bool {
        self.is(Phase::Connected)
    }

    #[inline(always)]
    pub(super) fn has_ended(&self) -> bool {
        self.is(Phase::Ended)
    }

    fn enable_locked(&self, state: &mut ConnectionState) -> Result<Arc<EventQueue>> {
        let events = state.events.clone();
        let events = events.ok_or_else(|| refuse!(FI_ENOEQ, "a connected endpoint needs an event queue"))?;
        if !state.enabled {
            state.transport.enable()?;
            state.enabled = true;
        }
        Ok(events)
    }

    /// Connects or accepts, from the one phase that allows it.
    fn start(self: &Arc<Self>, from: Phase, step: impl FnOnce(&mut ConnectionState) -> Result) -> Result {
        let state = &mut self.state.lock();
        refuse_if!(
            !self.is(from),
            FI_EOPBADSTATE,
            "an endpoint connects once, or accepts the request that it was opened for"
        );
        let events = self.enable_locked(state)?;
        events.add(self.clone(), &state.transport.connector().source())?;
        step(state).inspect_err(|_| events.remove(&**self, &state.transport.connector().source()))?;
        self.phase.store(Phase::Connecting as u8, Relaxed);
        self.handle_events(state);
        Ok(())
    }

    fn handle_events(&self, state: &mut MutexGuard<ConnectionState>) {
        while (self.is(Phase::Connecting) || self.is(Phase::Connected))
            && let Some(event) = state.transport.connector().next()
        {
            let (error, data) = match event {
                CmEvent::Established(_) if self.is(Phase::Connected) => continue,
                CmEvent::Established(data) => match state.transport.begin() {
                    Ok(()) => {
                        self.phase.store(Phase::Connected as u8, Relaxed);
                        let event = Event::of_connection(sys::FI_CONNECTED, state.subject, 0, &data);
                        state.events.as_ref().inspect(|events| events.push(event));
                        continue;
                    }
                    Err(error) => (error, Vec::new()),
                },
                CmEvent::Rejected(data) => (Error::FI_ECONNREFUSED, data),
                CmEvent::Failed(error) => (error, Vec::new()),
                // The next check may be due already, and must not keep the reader here.
                CmEvent::Check if state.transport.check() => return,
                CmEvent::Check | CmEvent::Closed => (Error::FI_ECONNRESET, Vec::new()),
            };
            self.end(state, error, data);
        }
    }

    /// `error` and `data` are what an unfinished attempt reports.
    fn end(&self, state: &mut MutexGuard<ConnectionState>, error: Error, data: Vec<u8>) {
        let event = match self.is(Phase::Connected) {
            true => Event::of_connection(sys::FI_SHUTDOWN, state.subject, 0, &[]),
            false => Event { bytes: data, subject: state.subject, failure: Some(error), ..Event::default() },
        };
        self.phase.store(Phase::Ended as u8, Relaxed);
        self.end_data(state);
        state.transport.connector().hang_up();
        state.events.as_ref().inspect(|events| events.push(event));
    }

    /// Follows the change to [`Phase::Ended`], so that other callers leave the connection alone while it pauses.
    fn end_data(&self, state: &mut MutexGuard<ConnectionState>) {
        state.events.clone().inspect(|events| events.remove(self, &state.transport.connector().source()));
        while !state.transport.end() {
            MutexGuard::unlocked(state, pause_for_copy);
        }
    }

    /// Lets a transmit operation through only on a connection that is up.
    #[inline(always)]
    pub(super) fn check_up(&self) -> Result {
        if self.is(Phase::Connected) { Ok(()) } else { self.look_for_connection() }
    }

    /// A peer's first message may be read before the event, and be answered.
    #[cold]
    fn look_for_connection(&self) -> Result {
        self.advance();
        match () {
            _ if self.is(Phase::Connected) => Ok(()),
            _ if self.is(Phase::Connecting) => Err(Error::FI_EAGAIN),
            _ => Err(refuse!(FI_ENOTCONN, "the endpoint can transmit only between FI_CONNECTED and FI_SHUTDOWN")),
        }
    }
}

impl EventSource for MsgConnection {
    fn advance(&self) {
        self.handle_events(&mut self.state.lock());
    }
}

/// The calls of `fi_ops_cm`.
impl MsgConnection {
    /// Names the endpoint in its events.
    pub fn identify(&self, subject: Subject) {
        self.state.lock().subject = subject;
    }

    pub fn connect(self: &Arc<Self>, to: Address, data: &[u8]) -> Result {
        self.start(Phase::Idle, |state| {
            state.peer = Some(to);
            state.transport.connector().connect(to, truncated(data, self.data_size))
        })
    }

    pub fn accept(self: &Arc<Self>, data: &[u8]) -> Result {
        self.start(Phase::Requested, |state| {
            state.transport.connector().accept(truncated(data, self.data_size));
            Ok(())
        })
    }

    /// Refuses the request that it was opened for, and ends with no event.
    pub fn reject(&self, data: &[u8]) -> Result {
        let state = &mut self.state.lock();
        refuse_if!(!self.is(Phase::Requested), FI_EINVAL, "the connection request has been answered");
        state.transport.connector().reject(truncated(data, self.data_size));
        self.phase.store(Phase::Ended as u8, Relaxed);
        if state.enabled {
            self.end_data(state);
        }
        state.transport.connector().hang_up();
        Ok(())
    }

    pub fn shutdown(&self) -> Result {
        let state = &mut self.state.lock();
        if self.is(Phase::Idle) || self.is(Phase::Requested) {
            return Err(refuse!(FI_ENOTCONN, "the endpoint has no connection to shut down"));
        } else if !self.is(Phase::Ended) {
            self.end(state, Error::FI_ECANCELED, Vec::new());
        }
        Ok(())
    }

    pub fn peer(&self) -> Result<Address> {
        self.state.lock().peer.ok_or_else(|| refuse!(FI_ENOTCONN, "the endpoint has no peer yet"))
    }
}

/// The calls that every endpoint has, and that a connection answers for its own.
impl MsgConnection {
    pub(super) fn bind(&self, events: &Arc<EventQueue>) -> Result {
        events.expect_sources()?;
        let bound = &mut self.state.lock().events;
        refuse_if!(bound.is_some(), FI_EINVAL, "the endpoint is already bound to an event queue");
        *bound = Some(events.clone());
        Ok(())
    }

    pub(super) fn enable(&self) -> Result {
        self.enable_locked(&mut self.state.lock()).map(drop)
    }

    pub(super) fn close(&self, close_endpoint: impl FnOnce()) {
        let mut state = self.state.lock();
        self.phase.store(Phase::Ended as u8, Relaxed);
        // The endpoint's close may wait for the peer, and readers of the event queue must not wait with it.
        state.events.clone().inspect(|events| events.remove(self, &state.transport.connector().source()));
        MutexGuard::unlocked(&mut state, close_endpoint);
        state.transport.connector().hang_up();
        let events = state.events.take().inspect(|events| events.forget(state.subject));
        drop(state);
        events.inspect(|events| events.wait_for_readers());
    }

    pub(super) fn name(&self) -> Address {
        self.state.lock().transport.connector().name()
    }

    pub(super) fn rename(&self, name: Address) -> Result {
        let state = &mut *self.state.lock();
        refuse_if!(
            state.enabled || !self.is(Phase::Idle),
            FI_EOPBADSTATE,
            "an endpoint keeps its name once it is enabled, or if it serves a request"
        );
        state.transport.connector().rename(name)
    }
}
