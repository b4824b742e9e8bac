//! `FI_EP_MSG` on any transport: the life of a connection, around the endpoint that carries its data.
//!
//! A connection that is attempted gives `FI_CONNECTED` or one error. One that is made gives one `FI_SHUTDOWN`, whoever
//! ends it and however. Nothing follows a close.

use std::{
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};

use parking_lot::{Mutex, MutexGuard};

use super::{
    Binding, Descriptors, Endpoint, Envelope, FlushKind, Post, Receive, Require, Shortcut, Transmit, Trigger,
    pause_for_copy,
};
use crate::{
    base::{Address, Error, Flags, Order, Result, refuse},
    domain::{Event, EventQueue, EventSource, NO_ADDRESS, Side, Subject},
    mem::{Buffer, View},
    sys,
    transport::connector::{CmEvent, Connector},
};

/// The `fi_addr_t` by which the carrying endpoint knows the peer.
pub(super) const PEER: u64 = 0;

/// Joins a transport's line to the endpoint that carries the data.
pub trait MsgTransport: Send + 'static {
    type Connector: Connector;
    type Data: Endpoint;

    fn line(&mut self) -> &mut Self::Connector;
    fn enable(&mut self, data: &Arc<Self::Data>) -> Result;
    /// Follows [`CmEvent::Established`].
    fn begin(&mut self, data: &Self::Data) -> Result;
    /// Answers [`CmEvent::Check`]: whether the connection still works, as far as is known.
    fn check(&mut self, _: &Self::Data) -> bool {
        true
    }
    /// Delivers what has arrived, and cancels all that is outstanding. `false` if it has to be repeated, since the
    /// peer is still copying in a buffer.
    fn end(&mut self, data: &Self::Data) -> bool;
}

/// The calls of `fi_ops_cm` that only a connected endpoint has.
pub trait Connect: Send + Sync {
    /// Names the endpoint in its events.
    fn identify(&self, subject: Subject);
    fn data_size(&self) -> usize;
    fn connect(self: Arc<Self>, to: Address, data: &[u8]) -> Result;
    fn accept(self: Arc<Self>, data: &[u8]) -> Result;
    /// Refuses the request that it was opened for, and ends with no event.
    fn reject(&self, data: &[u8]) -> Result;
    fn shutdown(&self) -> Result;
    fn peer(&self) -> Result<Address>;
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Phase {
    Idle,
    /// Made from a request, which is yet to be accepted.
    Asked,
    Connecting,
    Connected,
    Ended,
}

struct Control<C> {
    carrier: C,
    enabled: bool,
    peer: Option<Address>,
    events: Option<Arc<EventQueue>>,
    subject: Subject,
}

pub struct Connected<C: MsgTransport> {
    data: Arc<C::Data>,
    /// A [`Phase`], changed only under `control`. The data's own lock orders what it stands for.
    phase: AtomicU8,
    control: Mutex<Control<C>>,
}

/// The private data that a transport can carry. fi_cm(3) has the rest dropped without an error.
pub fn truncated(data: &[u8], limit: usize) -> &[u8] {
    if data.len() > limit {
        log::warn!("{} bytes of private data are cut to FI_OPT_CM_DATA_SIZE, {limit}", data.len());
    }
    &data[..data.len().min(limit)]
}

impl<C: MsgTransport> Connected<C> {
    /// `caller` is the peer whose request the line was made from.
    pub(super) fn new(carrier: C, data: Arc<C::Data>, caller: Option<Address>) -> Self {
        let phase = AtomicU8::new(if caller.is_some() { Phase::Asked } else { Phase::Idle } as u8);
        let control = Control { carrier, enabled: false, peer: caller, events: None, subject: Subject::default() };
        Self { data, phase, control: Mutex::new(control) }
    }

    #[inline(always)]
    fn is(&self, phase: Phase) -> bool {
        self.phase.load(Relaxed) == phase as u8
    }

    fn enable_locked(&self, control: &mut Control<C>) -> Result<Arc<EventQueue>> {
        let events = control.events.clone();
        let events = events.ok_or_else(|| refuse!(FI_ENOEQ, "a connected endpoint needs an event queue"))?;
        if !control.enabled {
            control.carrier.enable(&self.data)?;
            control.enabled = true;
        }
        Ok(events)
    }

    /// Connects or accepts, from the one phase that allows it.
    fn start(self: Arc<Self>, from: Phase, step: impl FnOnce(&mut Control<C>) -> Result) -> Result {
        let control = &mut self.control.lock();
        if !self.is(from) {
            return Err(refuse!(
                FI_EOPBADSTATE,
                "an endpoint connects once, or accepts the request that it was opened for"
            ));
        }
        let events = self.enable_locked(control)?;
        events.add(self.clone(), control.carrier.line().as_fd())?;
        step(control).inspect_err(|_| events.remove(&*self, control.carrier.line().as_fd()))?;
        self.phase.store(Phase::Connecting as u8, Relaxed);
        self.hear(control);
        Ok(())
    }

    fn hear(&self, control: &mut MutexGuard<Control<C>>) {
        while (self.is(Phase::Connecting) || self.is(Phase::Connected))
            && let Some(signal) = control.carrier.line().next()
        {
            let (error, data) = match signal {
                CmEvent::Established(_) if self.is(Phase::Connected) => continue,
                CmEvent::Established(data) => match control.carrier.begin(&self.data) {
                    Ok(()) => {
                        self.phase.store(Phase::Connected as u8, Relaxed);
                        control.report(Event::of_connection(sys::FI_CONNECTED, control.subject, 0, &data));
                        continue;
                    }
                    Err(error) => (error, Vec::new()),
                },
                CmEvent::Rejected(data) => (Error::FI_ECONNREFUSED, data),
                CmEvent::Failed(error) => (error, Vec::new()),
                // The next check may be due already, and must not keep the reader here.
                CmEvent::Check if control.carrier.check(&self.data) => return,
                CmEvent::Check | CmEvent::Closed => (Error::FI_ECONNRESET, Vec::new()),
            };
            self.end(control, error, data);
        }
    }

    /// `error` and `data` are what an unfinished attempt reports.
    fn end(&self, control: &mut MutexGuard<Control<C>>, error: Error, data: Vec<u8>) {
        let event = match self.is(Phase::Connected) {
            true => Event::of_connection(sys::FI_SHUTDOWN, control.subject, 0, &[]),
            false => Event { bytes: data, subject: control.subject, failure: Some(error), ..Event::default() },
        };
        self.phase.store(Phase::Ended as u8, Relaxed);
        self.end_data(control);
        self.hang_up(control);
        control.report(event);
    }

    /// Follows the change to [`Phase::Ended`], so that other callers leave the connection alone while it pauses.
    fn end_data(&self, control: &mut MutexGuard<Control<C>>) {
        control.events.clone().inspect(|events| events.remove(self, control.carrier.line().as_fd()));
        while !control.carrier.end(&self.data) {
            MutexGuard::unlocked(control, pause_for_copy);
        }
    }

    fn hang_up(&self, control: &mut Control<C>) {
        let line = control.carrier.line();
        control.events.iter().for_each(|events| events.remove(self, line.as_fd()));
        line.hang_up();
    }

    /// Lets a transmit operation through only on a connection that is up.
    #[inline(always)]
    fn check_connected(&self) -> Result {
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

impl<C> Control<C> {
    fn report(&self, event: Event) {
        if let Some(events) = &self.events {
            events.push(event);
        }
    }
}

impl<C: MsgTransport> EventSource for Connected<C> {
    fn advance(&self) {
        self.hear(&mut self.control.lock());
    }
}

impl<C: MsgTransport> Connect for Connected<C> {
    fn identify(&self, subject: Subject) {
        self.control.lock().subject = subject;
    }

    fn data_size(&self) -> usize {
        C::Connector::DATA_SIZE
    }

    fn connect(self: Arc<Self>, to: Address, data: &[u8]) -> Result {
        self.start(Phase::Idle, |control| {
            control.peer = Some(to);
            control.carrier.line().connect(to, truncated(data, C::Connector::DATA_SIZE))
        })
    }

    fn accept(self: Arc<Self>, data: &[u8]) -> Result {
        self.start(Phase::Asked, |control| {
            control.carrier.line().accept(truncated(data, C::Connector::DATA_SIZE));
            Ok(())
        })
    }

    fn reject(&self, data: &[u8]) -> Result {
        let control = &mut self.control.lock();
        if !self.is(Phase::Asked) {
            return Err(refuse!(FI_EINVAL, "the connection request has been answered"));
        }
        control.carrier.line().reject(truncated(data, C::Connector::DATA_SIZE));
        self.phase.store(Phase::Ended as u8, Relaxed);
        if control.enabled {
            self.end_data(control);
        }
        self.hang_up(control);
        Ok(())
    }

    fn shutdown(&self) -> Result {
        let control = &mut self.control.lock();
        if self.is(Phase::Idle) || self.is(Phase::Asked) {
            return Err(refuse!(FI_ENOTCONN, "the endpoint has no connection to shut down"));
        } else if !self.is(Phase::Ended) {
            self.end(control, Error::FI_ECANCELED, Vec::new());
        }
        Ok(())
    }

    fn peer(&self) -> Result<Address> {
        self.control.lock().peer.ok_or_else(|| refuse!(FI_ENOTCONN, "the endpoint has no peer yet"))
    }
}

#[inline(always)]
fn to_peer(envelope: &Envelope) -> Envelope {
    Envelope { destination: PEER, ..*envelope }
}

impl<C: MsgTransport> Require for Connected<C> {
    fn require(&self, order: Order, transmit_size: usize) {
        self.data.require(order, transmit_size);
    }
}

impl<C: MsgTransport> Endpoint for Connected<C> {
    const TRIGGER: Flags = C::Data::TRIGGER;
    const IS_NATIVE: bool = C::Data::IS_NATIVE;
    const TAKES_NULL: bool = true;

    #[inline(always)]
    fn send_quickly(&self, envelope: &Envelope, data: View, shortcut: Shortcut) -> bool {
        self.is(Phase::Connected) && self.data.send_quickly(&to_peer(envelope), data, shortcut)
    }

    #[inline(always)]
    fn write_quickly(&self, envelope: &Envelope, data: View, address: u64, key: u64) -> bool {
        self.is(Phase::Connected) && self.data.write_quickly(&to_peer(envelope), data, address, key)
    }

    #[inline(always)]
    fn read_quickly(&self, envelope: &Envelope, buffer: &Buffer, address: u64, key: u64) -> bool {
        self.is(Phase::Connected) && self.data.read_quickly(&to_peer(envelope), buffer, address, key)
    }

    #[inline(always)]
    fn receive_quickly(&self, request: &Receive) -> bool {
        !self.is(Phase::Ended) && self.data.receive_quickly(&Receive { source: NO_ADDRESS, ..*request })
    }

    fn transmit(&self, request: &Transmit) -> Result {
        self.check_connected()?;
        self.data.transmit(&Transmit { envelope: to_peer(&request.envelope), ..*request })
    }

    /// After the end, a receive takes a message that had arrived, or is cancelled.
    fn receive(&self, request: &Receive) -> Result {
        self.data.receive(&Receive { source: NO_ADDRESS, ..*request })?;
        if self.is(Phase::Ended) {
            self.data.cancel(request.context);
        }
        Ok(())
    }

    #[inline(always)]
    fn transmit_described(&self, request: &Transmit, descriptors: &Descriptors, quick: bool) -> Result {
        if !self.is(Phase::Connected) {
            if quick { Err(Error::FI_EAGAIN) } else { self.look_for_connection() }?;
        }
        self.data.transmit_described(request, descriptors, quick)
    }

    #[inline(always)]
    fn receive_described(&self, request: &Receive, descriptors: &Descriptors, quick: bool) -> Result {
        self.data.receive_described(request, descriptors, quick)
    }

    fn defer(&self, mut post: Post, trigger: Trigger) -> Result {
        if let Post::Transmit(request) = &mut post {
            self.check_connected()?;
            request.envelope.destination = PEER;
        }
        self.data.defer(post, trigger)
    }

    fn cancel(&self, context: u64) {
        self.data.cancel(context);
    }

    fn flush(&self, _: u64, kind: FlushKind, context: u64) -> Result {
        self.check_connected()?;
        self.data.flush(PEER, kind, context)
    }

    fn room(&self, side: Side) -> Result<usize> {
        self.data.room(side)
    }

    fn bind(&self, binding: Binding, flags: Flags) -> Result {
        match binding {
            Binding::Events(events) => {
                events.expect_sources()?;
                let bound = &mut self.control.lock().events;
                if bound.is_some() {
                    return Err(refuse!(FI_EINVAL, "the endpoint is already bound to an event queue"));
                }
                *bound = Some(events);
                Ok(())
            }
            // Programs that serve several kinds of endpoint bind one to all of them.
            Binding::Addresses(..) => Ok(()),
            Binding::Counter(counter) => {
                // A read of the event queue, which no threading level covers, may end operations.
                counter.expect_threads();
                self.data.bind(Binding::Counter(counter), flags)
            }
            other => self.data.bind(other, flags),
        }
    }

    fn enable(self: &Arc<Self>) -> Result {
        self.enable_locked(&mut self.control.lock()).map(drop)
    }

    fn close(self: &Arc<Self>) {
        let mut control = self.control.lock();
        self.phase.store(Phase::Ended as u8, Relaxed);
        // The data's close may wait for the peer, and readers of the event queue must not wait with it.
        control.events.clone().inspect(|events| events.remove(&**self, control.carrier.line().as_fd()));
        MutexGuard::unlocked(&mut control, || self.data.close());
        self.hang_up(&mut control);
        let events = control.events.take().inspect(|events| events.forget(control.subject));
        drop(control);
        events.inspect(|events| events.wait_for_readers());
    }

    fn disown(&self) {
        self.data.disown();
    }

    fn name(&self) -> Address {
        self.control.lock().carrier.line().name()
    }

    fn rename(&self, name: Address) -> Result {
        let control = &mut *self.control.lock();
        if control.enabled || !self.is(Phase::Idle) {
            return Err(refuse!(
                FI_EOPBADSTATE,
                "an endpoint keeps its name once it is enabled, or if it serves a request"
            ));
        }
        control.carrier.line().rename(name)
    }

    fn min_multi_recv(&self, value: Option<usize>) -> usize {
        self.data.min_multi_recv(value)
    }

    fn path_counts(&self, path: usize) -> (u64, u64) {
        self.data.path_counts(path)
    }

    fn connection(self: &Arc<Self>) -> Option<Arc<dyn Connect>> {
        Some(self.clone())
    }
}
