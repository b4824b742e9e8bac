//! `FI_EP_RDM`: an engine and a transport under one lock, and the wake-ups that their work calls for.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Binding, Config, Endpoint, Envelope, FlushKind, Post, Receive, Shortcut, Transmit, Trigger, bindings::Bindings,
    extras::Extras,
};
use crate::{
    base::{Address, Error, Flags, Result, limits::MESSAGE_SIZE, refuse},
    domain::{Domain, Failure, Left, Member, Side, Waiter},
    engine::{Counted, Engine, WindDown},
    mem::{Entries, Guard, Lock, Payload, View},
    transport::{Transport, hybrid::Hybrid, verbs::device::Port},
};

/// How long a close waits for room to tell peers that their messages have arrived.
const LINGER: Duration = Duration::from_millis(100);

/// What an endpoint is opened with.
#[derive(Clone)]
pub struct Setup {
    pub config: Config,
    pub port: Option<Arc<Port>>,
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
    pub engine: Engine<Hybrid>,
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
        let stirred = self.engine.take_stirred();
        self.armed &= !stirred;
        self.watched = self.armed || is_active;
        for (waiter, side) in &self.waiters {
            if stirred || side.is_some_and(|side| !self.engine.report().queue(side).is_empty()) {
                waiter.wake();
            }
        }
    }

    pub fn arm(&mut self, side: Option<Side>) -> bool {
        let has_completions = side.is_some_and(|side| !self.engine.report().queue(side).is_empty());
        let has_mail = self.extras.as_ref().is_some_and(|extras| extras.released.mailbox.has_mail());
        // What was stirred before now has woken the waiters already, if any were armed.
        self.engine.take_stirred();
        (self.armed, self.watched) = (true, true);
        !has_completions && !has_mail && self.engine.arm()
    }
}

pub struct Reliable {
    pub(super) state: Lock<State>,
    pub(super) bindings: Mutex<Bindings>,
    setup: Setup,
    pub(super) domain: Arc<Domain>,
    owner: u32,
}

fn open_transport(domain: &Domain, setup: &Setup, source: Address) -> Result<Hybrid> {
    Hybrid::open(&domain.settings, &domain.regions.table, setup.port.as_ref(), source, setup.wants_port)
}

impl Reliable {
    pub fn open(domain: Arc<Domain>, setup: Setup) -> Result<Self> {
        let engine = Engine::new(open_transport(&domain, &setup, setup.source)?, setup.config, domain.regions.clone());
        let state = Lock::new(
            domain.threading,
            State { engine, extras: None, waiters: Vec::new(), armed: false, watched: false },
        );
        Ok(Self { state, bindings: Mutex::default(), setup, domain, owner: std::process::id() })
    }

    /// Runs a data call, and then wakes whoever sleeps on what it has changed.
    #[inline(always)]
    pub(super) fn with<R>(&self, work: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.data();
        let outcome = work(&mut state);
        if state.watched {
            state.attend();
        }
        outcome
    }

    /// The state, if that takes no mutex and nobody has to be woken afterwards.
    #[inline(always)]
    fn unwatched(&self) -> Option<Guard<'_, State>> {
        self.state.data_if_serial().filter(|state| !state.watched)
    }

    #[inline(never)]
    fn read_watched(&self, side: Side, entries: &mut Entries) -> Left {
        self.with(|state| state.engine.read(side, entries))
    }

    /// Runs a control call on the engine, and then wakes whoever sleeps on what it has changed.
    pub(super) fn control<R>(&self, work: impl FnOnce(&mut Engine<Hybrid>) -> R) -> R {
        let mut state = self.state.control();
        let outcome = work(&mut state.engine);
        state.attend();
        state.waiters.iter().for_each(|(waiter, _)| waiter.wake());
        outcome
    }

    #[inline(always)]
    fn check_size(&self, request: &Transmit) -> Result {
        let (len, largest) = (request.buffer.len(), self.setup.largest);
        if len > largest {
            return Err(refuse!(MESSAGE_SIZE, "a message of {len} bytes is over max_msg_size, {largest}"));
        }
        Ok(())
    }
}

impl Endpoint for Reliable {
    const TRIGGER: Flags = Flags::TRIGGER;

    #[inline(always)]
    fn send_quickly(&self, envelope: &Envelope, data: View, shortcut: Shortcut) -> bool {
        let Some(mut state) = self.unwatched() else { return false };
        let (engine, payload) = (&mut state.engine, Payload::Whole(data));
        match shortcut {
            Shortcut::Ring => engine.send_quickly(envelope, data),
            Shortcut::Device => engine.send_whole(envelope, payload, Hybrid::device).is_some(),
            Shortcut::Any => engine.send_whole(envelope, payload, |both| Some(both)).is_some(),
        }
    }

    #[inline(always)]
    fn write_quickly(&self, envelope: &Envelope, data: View, address: u64, key: u64) -> bool {
        let Some(mut state) = self.unwatched() else { return false };
        state.engine.write_quickly(envelope, data, address, key)
    }

    #[inline(always)]
    fn receive_quickly(&self, request: &Receive) -> bool {
        let Some(mut state) = self.state.data_if_serial() else { return false };
        state.engine.receive_quickly(request)
    }

    fn transmit(&self, request: &Transmit) -> Result {
        self.check_size(request)?;
        self.with(|state| state.engine.transmit(request))
    }

    fn receive(&self, request: &Receive) -> Result {
        self.with(|state| state.engine.receive(request))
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
        self.with(|state| state.engine.flush(destination, kind, context))
    }

    fn room(&self, side: Side) -> Result<usize> {
        self.state.data().engine.room(side)
    }

    fn bind(&self, binding: Binding, flags: Flags) -> Result {
        let (mut bindings, mut state) = (self.bindings.lock(), self.state.control());
        if state.engine.is_enabled() && !self.setup.is_context {
            return Err(refuse!(BAD_STATE, "nothing can be bound to an endpoint that is enabled"));
        }
        bindings.add(&self.domain, state.engine.report(), binding, flags)
    }

    fn enable(self: &Arc<Self>) -> Result {
        let (bindings, member) = (self.bindings.lock(), self.clone() as Arc<dyn Member>);
        if self.state.control().engine.is_enabled() {
            return bindings.join_watches(&member);
        }
        bindings.check(true)?;
        let addresses = bindings.addresses.clone().ok_or(Error::NO_ADDRESS_VECTOR)?;
        bindings.join(&self.domain, &member, || {
            let state = &mut *self.state.control();
            let counts =
                [Counted::RemoteRead, Counted::RemoteWrite].map(|kind| state.engine.report().counter(kind).is_some());
            if let Some(receives) = bindings.receives.clone() {
                state.engine.share(receives, Arc::downgrade(self) as _, &addresses)?;
            }
            let counts = counts.contains(&true) || self.setup.is_context && self.setup.has_events;
            state
                .engine
                .transport
                .enable(counts, self.setup.config.transmit_size)
                .inspect_err(|_| state.engine.stop_sharing())?;
            state.engine.enable(addresses);
            state.waiters.iter().for_each(|(waiter, _)| waiter.wake());
            Ok(())
        })
    }

    fn close(self: &Arc<Self>) {
        let (bindings, member) = (std::mem::take(&mut *self.bindings.lock()), self.clone() as Arc<dyn Member>);
        bindings.leave(&member);
        let mut state = self.state.control();
        Side::BOTH.into_iter().for_each(|side| self.forget_held(&mut state, side));
        let is_ours = self.owner == std::process::id();
        if is_ours {
            state.engine.stop_sharing();
        }
        let leftovers = bindings.leftovers(state.engine.report());
        let mut since = Instant::now();
        while is_ours && since.elapsed() < LINGER {
            match state.engine.wind_down() {
                WindDown::Finished => break,
                WindDown::Advancing => since = Instant::now(),
                WindDown::Waiting => std::thread::yield_now(),
            }
        }
        if is_ours && self.domain.settings.stats {
            state.engine.stats().print(self.domain.settings.flavor, state.engine.transport.address());
        }
        drop(state);
        self.domain.dismiss(&member);
        leftovers.into_iter().for_each(|(queue, completions)| queue.inherit(completions));
    }

    fn name(&self) -> Address {
        Address { context: 0, ..self.state.control().engine.transport.address() }
    }

    fn rename(&self, name: Address) -> Result {
        let engine = &mut self.state.control().engine;
        let own = engine.transport.address();
        if engine.is_enabled() {
            return Err(refuse!(BAD_STATE, "an endpoint keeps its name once it is enabled"));
        } else if name.local != 0 && name.place != own.place {
            return Err(refuse!(ADDRESS_NOT_AVAILABLE, "the name {name} belongs to another host or namespace"));
        } else if name.identity(own.place) != own.identity(own.place) {
            engine.transport = open_transport(&self.domain, &self.setup, Address { place: own.place, ..name })?;
        }
        Ok(())
    }

    fn min_multi_recv(&self, value: Option<usize>) -> usize {
        let mut state = self.state.control();
        let minimum = state.engine.min_multi_recv();
        *minimum = value.unwrap_or(*minimum);
        *minimum
    }

    fn reliable(self: &Arc<Self>) -> Option<&Arc<Self>> {
        Some(self).filter(|_| !self.setup.is_context && self.setup.largest == MESSAGE_SIZE)
    }

    fn path_counts(&self, path: usize) -> (u64, u64) {
        self.state.control().engine.stats().path(path)
    }
}

impl Member for Reliable {
    fn read(&self, side: Side, entries: &mut Entries) -> Left {
        let Some(mut state) = self.unwatched() else { return self.read_watched(side, entries) };
        state.engine.read(side, entries)
    }

    fn take_failure(&self, side: Side) -> Option<Failure> {
        self.state.data().engine.report().queue(side).take_failure()
    }

    fn progress(&self) {
        self.read(Side::Transmit, &mut Entries::none());
    }

    fn settle(&self) {
        self.with(|state| state.engine.progress_thoroughly());
    }

    fn arm(&self, side: Option<Side>) -> bool {
        self.state.data().arm(side)
    }

    fn attach(&self, waiter: &Arc<Waiter>, side: Option<Side>) -> Result {
        let mut state = self.state.control();
        if !state.waiters.iter().any(|(other, _)| Arc::ptr_eq(other, waiter)) {
            waiter.add(state.engine.transport.descriptor())?;
        }
        state.waiters.push((waiter.clone(), side));
        state.publish_waiters();
        Ok(())
    }

    fn detach(&self, waiter: &Arc<Waiter>) {
        let mut state = self.state.control();
        state.waiters.retain(|(other, _)| !Arc::ptr_eq(other, waiter));
        state.publish_waiters();
        waiter.remove(state.engine.transport.descriptor());
    }

    fn forget_region(&self, key: u64) {
        if self.owner == std::process::id() {
            let mut state = self.state.control();
            state.engine.forget_region(key);
            state.engine.transport.take_visits(key).wait();
            state.attend();
        }
    }

    fn forget_addresses(&self, indices: &[u64]) {
        self.state.control().engine.forget_addresses(indices);
    }
}
