//! `FI_EP_RDM`: an engine and a transport under one lock, and the wake-ups that their work calls for.

mod close;

use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    Binding, Config, Endpoint, Envelope, FlushKind, Post, Receive, Shortcut, Transmit, Trigger, bindings::Bindings,
    extras::Extras, pause_for_copy,
};
use crate::{
    base::{Address, Error, Flags, Result, limits::MESSAGE_SIZE, refuse},
    domain::{Domain, Failure, Pollable, QueueHead, Side, Waiter},
    engine::{Counted, Engine},
    mem::{Buffer, Entries, Lock, Poisonable, View},
    os::fork::Owner,
    transport::{Enabling, PeerCopy, Progress, Resources, Withdraw, routes::Routes},
};

/// What an endpoint is opened with.
#[derive(Clone)]
pub struct Setup {
    pub config: Config,
    pub source: Address,
    /// Whether its name has to be a socket address.
    pub wants_port: bool,
    /// `max_msg_size`, which is at least the inject size.
    pub largest: usize,
    /// Whether it is two contexts of a scalable endpoint, of which one may be bound after the other is enabled.
    pub is_context: bool,
    /// Whether it has `FI_RMA_EVENT`, so that such a late counter may count peers' accesses.
    pub has_events: bool,
}

pub(super) struct State {
    pub engine: Engine<Routes>,
    /// Dropped after the engine, which may still be using their memory.
    pub extras: Option<Box<Extras>>,
    pub waiters: Vec<(Arc<Waiter>, Option<Side>)>,
    /// Whether a waiter may be asleep on the strength of the engine's last arming.
    armed: bool,
    /// Whether calls have to end with [`Self::attend`]: it is armed, or its extras have work.
    pub watched: bool,
}

impl State {
    #[inline(never)]
    pub fn attend(&mut self) {
        let is_active = self.extras.as_mut().is_some_and(|extras| extras.advance(&mut self.engine));
        let needs_rearm = self.engine.take_needs_rearm();
        self.armed &= !needs_rearm;
        self.watched = self.armed || is_active;
        for (waiter, side) in &self.waiters {
            if needs_rearm || side.is_some_and(|side| !self.engine.report().queue(side).is_empty()) {
                waiter.wake();
            }
        }
    }

    pub fn arm(&mut self, side: Option<Side>) -> bool {
        let has_completions = side.is_some_and(|side| !self.engine.report().queue(side).is_empty());
        let has_mail = self.extras.as_ref().is_some_and(|extras| extras.released.mailbox.has_mail());
        // What called for a new arming before now has woken the waiters already, if any were armed.
        self.engine.take_needs_rearm();
        (self.armed, self.watched) = (true, true);
        !has_completions && !has_mail && self.engine.arm()
    }
}

pub struct EngineEndpoint {
    /// Empty once a close has begun, or a call has panicked.
    state: Lock<Poisonable<Box<State>>>,
    /// The state during the close. Only the closes of regions look at it meanwhile.
    closing: Mutex<Option<Box<State>>>,
    pub(super) bindings: Mutex<Bindings>,
    setup: Setup,
    pub(super) domain: Arc<Domain>,
    owner: Owner,
}

/// The engine and the transport are large. These two keep them in frames of their own, for the sake of small stacks.
#[inline(never)]
fn open_transport(domain: &Domain, setup: &Setup, source: Address) -> Result<Box<Routes>> {
    let regions = domain.regions.table()?;
    let (protection, wants_port) = (domain.protection(), setup.wants_port);
    Routes::open(&Resources { settings: &domain.settings, regions: &regions, protection, wants_port }, source)
        .map(Box::new)
}

#[inline(never)]
#[allow(clippy::boxed_local)]
fn new_state(domain: &Domain, setup: &Setup, transport: Box<Routes>) -> Box<State> {
    let place = Box::new_uninit();
    let engine = Engine::new(*transport, setup.config, domain.regions.clone());
    Box::write(place, State { engine, extras: None, waiters: Vec::new(), armed: false, watched: false })
}

#[cold]
fn closed() -> Error {
    refuse!(FI_EOPBADSTATE, "the endpoint has been closed, or an earlier call on it has failed on a bug in Weft")
}

impl EngineEndpoint {
    pub fn open(domain: Arc<Domain>, setup: Setup) -> Result<Self> {
        let state = new_state(&domain, &setup, open_transport(&domain, &setup, setup.source)?);
        let (state, closing) =
            (Lock::new(domain.threading, Poisonable { healthy: Some(state), poisoned: None }), Mutex::default());
        Ok(Self { state, closing, bindings: Mutex::default(), setup, domain, owner: Owner::current() })
    }

    /// Runs a data call, and then wakes whoever sleeps on what it has changed. `None` after a close.
    #[inline(always)]
    pub(super) fn with<R>(&self, work: impl FnOnce(&mut State) -> R) -> Option<R> {
        let mut state = self.state.data();
        let state = state.healthy.as_deref_mut()?;
        let outcome = work(state);
        if state.watched {
            state.attend();
        }
        Some(outcome)
    }

    /// Runs a small-message path if that needs no mutex, and says whether it has taken the operation.
    #[inline(always)]
    fn quickly(&self, work: impl FnOnce(&mut State) -> bool) -> bool {
        self.state.if_serial(
            #[inline(always)]
            |state| match &mut state.healthy {
                Some(state) => work(state),
                None => false,
            },
        ) == Some(true)
    }

    #[inline(always)]
    pub(super) fn try_with<R>(&self, work: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.with(work).unwrap_or_else(|| Err(closed()))
    }

    #[inline(never)]
    fn read_watched(&self, side: Side, entries: &mut Entries) -> QueueHead {
        // A forked child may have closed it without being able to take it out of its queues.
        if self.is_inherited() {
            return QueueHead::Nothing;
        }
        self.with(|state| state.engine.read(side, entries)).unwrap_or(QueueHead::Nothing)
    }

    /// Runs a control call, which may come from any thread. `None` after a close.
    pub(super) fn with_state<R>(&self, work: impl FnOnce(&mut State) -> R) -> Option<R> {
        let _control = self.domain.control_call();
        self.state.control().healthy.as_deref_mut().map(work)
    }

    pub(super) fn try_with_state<R>(&self, work: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.with_state(work).unwrap_or_else(|| Err(closed()))
    }

    /// Runs a control call on the engine, and then wakes whoever sleeps on what it has changed.
    pub(super) fn control<R>(&self, work: impl FnOnce(&mut Engine<Routes>) -> R) -> Option<R> {
        self.with_state(|state| {
            let outcome = work(&mut state.engine);
            state.attend();
            state.waiters.iter().for_each(|(waiter, _)| waiter.wake());
            outcome
        })
    }

    /// Whether it is a forked child's copy, which shared objects must leave alone.
    pub(super) fn is_inherited(&self) -> bool {
        self.owner.is_inherited()
    }

    #[inline(always)]
    fn check_size(&self, request: &Transmit) -> Result {
        let (len, largest) = (request.buffer.len(), self.setup.largest);
        if len > largest {
            return Err(refuse!(FI_EMSGSIZE, "a message of {len} bytes is over max_msg_size, {largest}"));
        }
        Ok(())
    }
}

impl Endpoint for EngineEndpoint {
    const TRIGGER: Flags = Flags::TRIGGER;

    #[inline(always)]
    fn send_quickly(&self, envelope: &Envelope, data: View, shortcut: Shortcut) -> bool {
        self.quickly(
            #[inline(always)]
            |State { engine, watched, .. }| {
                !*watched && shortcut == Shortcut::Ring && engine.send_quickly(envelope, data)
            },
        )
    }

    #[inline(always)]
    fn write_quickly(&self, envelope: &Envelope, data: View, address: u64, key: u64) -> bool {
        self.quickly(
            #[inline(always)]
            |State { engine, watched, .. }| !*watched && engine.write_quickly(envelope, data, address, key),
        )
    }

    #[inline(always)]
    fn read_quickly(&self, envelope: &Envelope, buffer: &Buffer, address: u64, key: u64) -> bool {
        self.quickly(
            #[inline(always)]
            |State { engine, watched, .. }| !*watched && engine.read_quickly(envelope, buffer, address, key),
        )
    }

    #[inline(always)]
    fn receive_quickly(&self, request: &Receive) -> bool {
        self.quickly(
            #[inline(always)]
            |state| state.engine.receive_quickly(request),
        )
    }

    fn transmit(&self, request: &Transmit) -> Result {
        self.check_size(request)?;
        self.try_with(|state| state.engine.transmit(request))
    }

    fn receive(&self, request: &Receive) -> Result {
        self.try_with(|state| state.engine.receive(request))
    }

    fn defer(&self, post: Post, trigger: Trigger) -> Result {
        if let Post::Transmit(request) = &post {
            self.check_size(request)?;
        }
        self.hold_back(post, trigger)
    }

    fn cancel(&self, context: u64) {
        self.with(|state| {
            if !self.cancel_held(state, context) {
                state.engine.cancel(context);
            }
        });
    }

    fn flush(&self, destination: u64, kind: FlushKind, context: u64) -> Result {
        let attempt = |State { engine, .. }: &mut State| match kind {
            FlushKind::Cancel if engine.withdraw_destination(destination) => Ok(false),
            _ => engine.flush(destination, kind, context).map(|()| true),
        };
        while !self.try_with(attempt)? {
            pause_for_copy();
        }
        Ok(())
    }

    fn room(&self, side: Side) -> Result<usize> {
        self.try_with(|state| state.engine.room(side))
    }

    fn bind(&self, binding: Binding, flags: Flags) -> Result {
        let mut bindings = self.bindings.lock();
        self.try_with_state(|state| {
            if state.engine.is_enabled() && !self.setup.is_context {
                return Err(refuse!(FI_EOPBADSTATE, "nothing can be bound to an endpoint that is enabled"));
            }
            bindings.add(&self.domain, state.engine.report(), binding, flags)
        })
    }

    fn enable(self: &Arc<Self>) -> Result {
        let (bindings, member) = (self.bindings.lock(), self.clone() as Arc<dyn Pollable>);
        if self.try_with_state(|state| Ok(state.engine.is_enabled()))? {
            return bindings.join_watches(&member);
        }
        bindings.check(true)?;
        let addresses = bindings.addresses.clone().ok_or(Error::FI_ENOAV)?;
        bindings.join(&self.domain, &member, || {
            self.try_with_state(|state| {
                let counts = [Counted::RemoteRead, Counted::RemoteWrite]
                    .map(|kind| state.engine.report().counter(kind).is_some());
                if let Some(receives) = bindings.receives.clone() {
                    state.engine.share(receives, Arc::downgrade(self) as _, &addresses)?;
                }
                let counts = counts.contains(&true) || self.setup.is_context && self.setup.has_events;
                state
                    .engine
                    .transport
                    .enable(Enabling { counts_rma: counts, transmit_size: self.setup.config.transmit_size })
                    .inspect_err(|_| state.engine.stop_sharing())?;
                state.engine.enable(addresses);
                state.waiters.iter().for_each(|(waiter, _)| waiter.wake());
                Ok(())
            })
        })
    }

    fn close(self: &Arc<Self>) {
        self.tear_down();
    }

    fn disown(&self) {
        self.state.bar_serial_path();
    }

    fn name(&self) -> Address {
        Address { context: 0, ..self.with_state(|state| state.engine.transport.address()).unwrap_or_default() }
    }

    fn rename(&self, name: Address) -> Result {
        self.try_with_state(|State { engine, .. }| {
            let own = engine.transport.address();
            if engine.is_enabled() {
                return Err(refuse!(FI_EOPBADSTATE, "an endpoint keeps its name once it is enabled"));
            } else if name.local != 0 && name.place != own.place {
                return Err(refuse!(FI_EADDRNOTAVAIL, "the name {name} belongs to another host or namespace"));
            } else if name.identity(own.place) != own.identity(own.place) {
                let mut renamed = open_transport(&self.domain, &self.setup, Address { place: own.place, ..name })?;
                std::mem::swap(&mut engine.transport, &mut renamed);
            }
            Ok(())
        })
    }

    fn min_multi_recv(&self, value: Option<usize>) -> usize {
        let minimum = self.with_state(|state| {
            let minimum = state.engine.min_multi_recv();
            *minimum = value.unwrap_or(*minimum);
            *minimum
        });
        minimum.unwrap_or_default()
    }

    fn reliable(self: &Arc<Self>) -> Option<&Arc<Self>> {
        Some(self).filter(|_| !self.setup.is_context && self.setup.largest == MESSAGE_SIZE)
    }

    fn path_counts(&self, path: usize) -> (u64, u64) {
        self.with_state(|state| state.engine.stats().path(path)).unwrap_or_default()
    }
}

impl Pollable for EngineEndpoint {
    fn read(&self, side: Side, entries: &mut Entries) -> QueueHead {
        let head = self.state.if_serial(
            #[inline(always)]
            |state| match state.healthy.as_deref_mut() {
                Some(State { engine, watched: false, .. }) => Some(engine.read(side, entries)),
                _ => None,
            },
        );
        head.flatten().unwrap_or_else(|| self.read_watched(side, entries))
    }

    fn take_failure(&self, side: Side) -> Option<Failure> {
        if self.is_inherited() {
            return None;
        }
        self.state.data().healthy.as_mut()?.engine.report().queue(side).take_failure()
    }

    fn progress(&self) {
        self.read(Side::Transmit, &mut Entries::none());
    }

    fn progress_ready(&self) {
        self.with(|state| state.engine.progress_thoroughly());
    }

    fn arm(&self, side: Option<Side>) -> bool {
        self.state.data().healthy.as_mut().is_none_or(|state| state.arm(side))
    }

    /// Attaching again changes nothing.
    fn attach(&self, waiter: &Arc<Waiter>, side: Option<Side>) -> Result {
        let attached = self.with_state(|state| {
            if !state.waiters.iter().any(|(other, its_side)| Arc::ptr_eq(other, waiter) && *its_side == side) {
                waiter.add(state.engine.transport.descriptor())?;
                state.waiters.push((waiter.clone(), side));
                state.publish_waiters();
            }
            Ok(())
        });
        attached.unwrap_or(Ok(()))
    }

    fn detach(&self, waiter: &Arc<Waiter>) {
        self.with_state(|state| {
            state.waiters.retain(|(other, _)| !Arc::ptr_eq(other, waiter));
            state.publish_waiters();
            waiter.remove(state.engine.transport.descriptor());
        });
    }

    fn expect_control_calls(&self, are_coming: bool) {
        self.state.expect_control_calls(are_coming);
    }

    fn drain_arrivals(&self) {
        self.with_state(|state| {
            if state.engine.is_enabled() {
                state.engine.progress_thoroughly();
                state.attend();
            }
        });
    }

    fn forget_region(&self, key: u64) -> Vec<PeerCopy> {
        let forget = |state: &mut State| {
            state.engine.forget_region(key);
            state.engine.transport.copies_in_region(key)
        };
        let open = self.with_state(|state| (forget(state), state.attend()).0);
        let poisoned = || Some(self.state.control().poisoned.as_mut()?.engine.transport.copies_in_region(key));
        open.or_else(|| self.with_closing(forget)).or_else(poisoned).unwrap_or_default()
    }

    fn make_concurrent(&self) {
        self.state.make_concurrent();
    }

    fn forget_addresses(&self, indices: &[u64]) {
        if !self.is_inherited() {
            self.with_state(|state| {
                state.engine.forget_addresses(indices);
                state.attend();
            });
        }
    }
}
