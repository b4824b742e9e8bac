//! Endpoints with an engine: `FI_EP_RDM`, and the other types in shared memory. Triggered operations and collectives
//! run above the engine, at the end of its calls.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    base::{ActiveEndpoint, Declined, Lifecycle, Polled, Setup, Tried, Waiters, pause_for_copy, wake_all},
    bindings::Bindings,
    collective::{Collective, Collectives},
    triggered::{PendingCompletion, Post, Poster, Released, Trigger},
};
use crate::{
    base::{
        Address, EndpointKind, Error, Flags, Order, Result, Secret, TcpPort, limits::INJECT_SIZE, refuse, refuse_if,
    },
    domain::{Action, Domain, Pollable, QueueHead, Side, StatusPage},
    engine::{Counted, Dispatcher, Ended, Engine, FlushKind, Reporter, SrxCall, SrxMember, Stats, Transmit, WindDown},
    mem::{Entries, SourceBuffer, TargetBuffer},
    os::poller::Source,
    transport::{Enabling, Resources, Withdraw, routes::Routes},
};

/// The first and the longest pause between attempts to send what peers would miss.
const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

pub type EngineEndpoint = ActiveEndpoint<EngineState>;

/// The operations that the endpoint posts by itself: triggered ones, and the steps of collectives.
#[derive(Default)]
pub struct ScheduledOperations {
    released: Released,
    pub collectives: Collectives,
    ended: Vec<Ended>,
}

impl ScheduledOperations {
    /// Goes on until all that is left waits for a peer or a counter, and says whether anything is left.
    pub fn advance(&mut self, engine: &mut Engine<Routes>) -> bool {
        loop {
            std::mem::swap(&mut self.ended, &mut engine.report().diverted);
            for ended in self.ended.drain(..) {
                let ticket = ended.completion.context as u32 as usize;
                if ended.completion.context == Poster::Collective.context(ticket) {
                    self.collectives.on_ended(ticket, &ended);
                } else {
                    self.released.on_ended(engine, ticket, ended);
                }
            }
            self.released.advance(engine);
            self.collectives.advance(engine);
            if engine.report().diverted.is_empty() && !self.released.mailbox.has_mail() {
                return self.collectives.is_active() || self.released.is_active();
            }
        }
    }
}

/// All that is under the lock of an [`EngineEndpoint`].
pub struct EngineState {
    pub engine: Engine<Routes>,
    /// Made at their first use. Dropped after the engine, which may still be using their memory.
    scheduled: Option<Box<ScheduledOperations>>,
    waiters: Waiters,
    /// Whether a waiter may be asleep on the strength of the engine's last arming.
    armed: bool,
    /// It is armed, or has scheduled operations.
    needs_follow_up: bool,
}

impl EngineState {
    /// The engine, for the quick tier, which leaves out the follow-up.
    #[inline(always)]
    pub fn quick_engine(&mut self) -> Tried<&mut Engine<Routes>> {
        if self.needs_follow_up { Err(Declined) } else { Ok(&mut self.engine) }
    }

    /// The call that uses them has to end with a follow-up.
    fn scheduled(&mut self) -> (&mut ScheduledOperations, &mut Engine<Routes>) {
        if self.scheduled.is_none() {
            self.scheduled = Some(Box::default());
            self.publish_waiters();
        }
        self.needs_follow_up = true;
        (self.scheduled.get_or_insert_default(), &mut self.engine)
    }

    /// Tells the counters that release triggered operations whom to wake.
    fn publish_waiters(&self) {
        if let Some(scheduled) = &self.scheduled {
            *scheduled.released.mailbox.waiters.lock() =
                self.waiters.iter().map(|(waiter, _)| waiter.clone()).collect();
        }
    }
}

impl Polled for EngineState {
    #[inline(always)]
    fn report(&mut self) -> &mut Reporter {
        self.engine.report()
    }

    #[inline(always)]
    fn read(&mut self, side: Side, entries: &mut Entries) -> QueueHead {
        self.engine.read(side, entries)
    }

    fn progress_ready(&mut self) {
        self.engine.progress_thoroughly();
    }

    fn arm(&mut self, side: Option<Side>) -> bool {
        let has_completions = side.is_some_and(|side| !self.engine.report().queue(side).is_empty());
        let has_mail = self.scheduled.as_ref().is_some_and(|scheduled| scheduled.released.mailbox.has_mail());
        // What called for a new arming before now has woken the waiters already, if any were armed.
        self.engine.take_needs_rearm();
        (self.armed, self.needs_follow_up) = (true, true);
        !has_completions && !has_mail && self.engine.arm()
    }

    fn sources(&self) -> impl Iterator<Item = Source> {
        self.engine.transport.sources()
    }

    fn change_waiters<R>(&mut self, change: impl FnOnce(&mut Waiters) -> R) -> R {
        (change(&mut self.waiters), self.publish_waiters()).0
    }

    #[inline(always)]
    fn needs_follow_up(&self) -> bool {
        self.needs_follow_up
    }

    #[inline(never)]
    fn follow_up(&mut self) {
        let is_active = self.scheduled.as_mut().is_some_and(|scheduled| scheduled.advance(&mut self.engine));
        let needs_rearm = self.engine.take_needs_rearm();
        self.armed &= !needs_rearm;
        self.needs_follow_up = self.armed || is_active;
        for (waiter, side) in &self.waiters {
            if needs_rearm || side.is_some_and(|side| !self.engine.report().queue(side).is_empty()) {
                waiter.wake();
            }
        }
    }

    fn check_late_counter(&self, counted: Flags) -> Result {
        let counts_peers = counted.intersects(Flags::REMOTE_ACCESS);
        if counts_peers { self.engine.check_counting_accesses() } else { Ok(()) }
    }

    fn engine(&mut self) -> Option<&mut Engine<Routes>> {
        Some(&mut self.engine)
    }

    fn forget_addresses(&mut self, indices: &[u64]) {
        self.engine.forget_addresses(indices);
    }
}

impl Lifecycle for EngineState {
    fn address(&self, _: &Setup) -> Address {
        self.engine.transport.address()
    }

    fn rename(&mut self, endpoint: &EngineEndpoint, name: Address) -> Result {
        let own = self.engine.transport.address();
        if name.local != 0 && name.place != own.place {
            return Err(refuse!(FI_EADDRNOTAVAIL, "the name {name} belongs to another host or namespace"));
        } else if name.identity(own.place) != own.identity(own.place) {
            let mut renamed = open_transport(&endpoint.domain, &endpoint.setup, Address { place: own.place, ..name })?;
            std::mem::swap(&mut self.engine.transport, &mut renamed);
        } else if own.has_listener() && name.socket.zip(own.socket).is_some_and(|(new, own)| new.port() == own.port()) {
            // A TCP port that is open must not be left with nothing to prove.
            if name.secret != Secret::NONE || own.tcp == TcpPort::None {
                self.engine.transport.set_secret(name.secret);
            }
        }
        Ok(())
    }

    fn is_enabled(&self) -> bool {
        self.engine.is_enabled()
    }

    fn start(&mut self, endpoint: &Arc<EngineEndpoint>, bindings: &Bindings) -> Result {
        let (engine, setup) = (&mut self.engine, &endpoint.setup);
        let addresses = bindings.addresses.clone().ok_or(Error::FI_ENOAV)?;
        let counts = [Counted::RemoteRead, Counted::RemoteWrite].map(|kind| engine.report().counter(kind).is_some());
        if let Some(receives) = bindings.receives.clone() {
            engine.share(receives, Arc::downgrade(endpoint) as _, &addresses)?;
        }
        let counts_rma = counts.contains(&true) || setup.is_context && setup.has_events;
        let (transmit_size, background) = (setup.config.transmit_size, endpoint.background.clone());
        let own = Arc::downgrade(endpoint);
        background.set_turn(move || own.upgrade().and_then(|own| own.progress_unattended()).unwrap_or(false));
        let enabling = Enabling { has_rma: setup.has_rma, transmit_size, background };
        engine.transport.enable(&enabling).inspect_err(|_| engine.stop_sharing())?;
        engine.enable(addresses);
        // No poll has told a peer otherwise yet.
        counts_rma.then(|| engine.count_accesses());
        match StatusPage::new() {
            Ok(page) => engine.show_status(page, &engine.transport.address()),
            Err(error) => log::warn!("weft status will not show this endpoint: {}", Error::from(error)),
        }
        wake_all(&self.waiters);
        Ok(())
    }

    fn stop(endpoint: &EngineEndpoint) {
        endpoint.while_closing(|state| Side::BOTH.map(|side| endpoint.forget_deferred(state, side)));
        if !endpoint.is_inherited() {
            endpoint.while_copying(|engine| {
                let is_copying = engine.withdraw_shared_receives();
                if !is_copying {
                    engine.stop_sharing();
                }
                is_copying
            });
        }
    }

    fn linger(endpoint: &EngineEndpoint) {
        endpoint.while_copying(|engine| {
            let is_copying = engine.withdraw_injects();
            // Other peers get their injects meanwhile.
            if is_copying {
                engine.wind_down();
            }
            is_copying
        });
        endpoint.send_remaining();
        endpoint.while_copying(|engine| engine.transport.withdraw_all());
    }

    fn abandon(&mut self, endpoint: &EngineEndpoint) -> bool {
        Side::BOTH.into_iter().for_each(|side| endpoint.forget_deferred(self, side));
        !endpoint.is_inherited() && self.engine.transport.withdraw_all()
    }

    fn stats(&self) -> &Stats {
        self.engine.stats()
    }
}

/// The engine and the transport are large. These two keep them in frames of their own, for the sake of small stacks.
#[inline(never)]
fn open_transport(domain: &Domain, setup: &Setup, source: Address) -> Result<Box<Routes>> {
    let regions = domain.regions.table()?;
    let (device, wants_port, auth_key) = (domain.device_regions(), setup.wants_port, setup.auth_key.as_ref());
    let (settings, regions, absence) = (&setup.settings(domain), &regions, Default::default());
    let Setup { is_remote, is_context, .. } = *setup;
    let resources = Resources { settings, regions, device, wants_port, auth_key, is_remote, is_context, absence };
    let routes = Box::new(Routes::open(&resources, source)?);
    if setup.config.kind == EndpointKind::Rdm {
        domain.widen_reach(routes.reach());
    }
    Ok(routes)
}

#[inline(never)]
#[allow(clippy::boxed_local)]
fn new_state(transport: Box<Routes>, parts: Box<Dispatcher>) -> Box<EngineState> {
    let place = Box::new_uninit();
    let engine = Engine::new(*transport, parts);
    Box::write(
        place,
        EngineState { engine, scheduled: None, waiters: Vec::new(), armed: false, needs_follow_up: false },
    )
}

/// Opening, and the calls that are not data calls.
impl EngineEndpoint {
    #[inline(never)]
    pub(super) fn open(domain: &Arc<Domain>, setup: Setup) -> Result<Arc<Self>> {
        let transport = open_transport(domain, &setup, setup.source)?;
        let state = new_state(transport, Dispatcher::new(setup.config, domain.regions.clone()));
        Ok(Self::new(domain, setup, state))
    }

    /// Runs a control call on the engine, and then wakes all waiters. `None` after a close.
    pub(super) fn control_engine<R>(&self, work: impl FnOnce(&mut Engine<Routes>) -> R) -> Option<R> {
        self.control(|state| {
            let outcome = work(&mut state.engine);
            state.follow_up();
            wake_all(&state.waiters);
            outcome
        })
    }

    /// The same for the scheduled operations. It wakes only the waiters that are due.
    pub(super) fn control_scheduled<R>(
        &self,
        work: impl FnOnce(&mut ScheduledOperations, &mut Engine<Routes>) -> R,
    ) -> Option<R> {
        self.control(|state| {
            let (scheduled, engine) = state.scheduled();
            let outcome = work(scheduled, engine);
            state.follow_up();
            outcome
        })
    }

    fn progress_unattended(&self) -> Option<bool> {
        self.control(|state| (state.engine.progress_unattended(), state.follow_up()).0)
    }

    /// From now on it also keeps these orders, and takes at least this many transmit operations.
    pub(super) fn require(&self, order: Order, transmit_size: usize) {
        self.control_engine(|engine| engine.require(order, transmit_size));
    }

    pub(super) fn min_multi_recv(&self, value: Option<usize>) -> usize {
        let minimum = self.control(|state| {
            let minimum = state.engine.min_multi_recv();
            *minimum = value.unwrap_or(*minimum);
            *minimum
        });
        minimum.unwrap_or_default()
    }
}

/// Data calls.
impl EngineEndpoint {
    #[inline(always)]
    fn check_size(&self, request: &Transmit) -> Result {
        let (len, largest) = (request.len(), self.setup.largest);
        if len > INJECT_SIZE && request.envelope.flags.contains(Flags::INJECT) {
            return Err(refuse!(FI_EMSGSIZE, "an inject of {len} bytes is over inject_size, {INJECT_SIZE}"));
        } else if len > largest {
            return Err(refuse!(FI_EMSGSIZE, "a message of {len} bytes is over max_msg_size, {largest}"));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn transmit(&self, request: &mut Transmit) -> Result {
        self.check_size(request)?;
        self.try_data(|state| state.engine.transmit(request))
    }

    pub(super) fn cancel(&self, context: u64) {
        self.data(|state| {
            if !self.cancel_deferred(state, context) {
                state.engine.cancel(context);
            }
        });
    }

    pub(super) fn flush(&self, destination: u64, kind: FlushKind, context: u64) -> Result {
        let attempt = |EngineState { engine, .. }: &mut EngineState| match kind {
            FlushKind::Cancel if engine.withdraw_destination(destination) => Ok(false),
            _ => engine.flush(destination, kind, context).map(|()| true),
        };
        while !self.try_data(attempt)? {
            pause_for_copy();
        }
        Ok(())
    }

    /// `lend` gives the input and the output, for their numbers of blocks.
    pub fn collective(
        &self,
        request: &Collective,
        lend: impl FnOnce([usize; 2]) -> Result<(SourceBuffer, TargetBuffer)>,
    ) -> Result {
        self.try_data(|state| state.scheduled().0.collectives.post(request, lend))
    }

    pub(super) fn defer(&self, mut post: Post, Trigger { condition, context, completion_counter }: Trigger) -> Result {
        if let Post::Transmit(operation) = &mut post {
            self.check_size(&operation.request())?;
        }
        let (side, is_work) = (post.side(), condition.work.is_some());
        let flags = (*post.context_and_flags().1 - Flags::TRIGGER) | side.of(Flags::empty(), Flags::RECV);
        refuse_if!(
            flags.contains(Flags::INJECT),
            FI_EBADFLAGS,
            "a triggered operation reads its buffer later, so it cannot have FI_INJECT"
        );
        if is_work && flags.intersects(Flags::MULTI_RECV | Flags::PEEK | Flags::CLAIM) {
            return Err(refuse!(FI_ENOSYS, "deferred work cannot have FI_MULTI_RECV, FI_PEEK or FI_CLAIM"));
        }
        condition.counter.prepare_for_deferred_work(&self.domain)?;
        completion_counter.iter().try_for_each(|counter| counter.prepare_for_deferred_work(&self.domain))?;
        let pending = PendingCompletion { context, flags, is_work, counter: completion_counter };
        self.try_data(|state| {
            let (scheduled, engine) = state.scheduled();
            engine.check_enabled(side)?;
            let mailbox = scheduled.released.mailbox.clone();
            let endpoint = mailbox.owner(side);
            let release = Box::new(move |outcome| mailbox.deliver(post, pending, outcome));
            self.domain.deferred.add(condition, Action::Post { endpoint, context, release })
        })
    }

    /// Says whether there was such an operation outside the engine.
    fn cancel_deferred(&self, EngineState { scheduled, engine, .. }: &mut EngineState, context: u64) -> bool {
        scheduled.as_mut().is_some_and(|scheduled| {
            let owners = Side::BOTH.map(|side| scheduled.released.mailbox.owner(side));
            owners.iter().any(|&owner| self.domain.deferred.cancel(owner, context))
                || scheduled.released.cancel(engine, context)
        })
    }

    /// Drops a side's triggered operations silently.
    fn forget_deferred(&self, state: &mut EngineState, side: Side) {
        if let Some(scheduled) = &mut state.scheduled {
            self.domain.deferred.forget(scheduled.released.mailbox.owner(side));
            scheduled.released.forget(side);
        }
    }
}

/// Closing.
impl EngineEndpoint {
    /// Repeats a step for as long as it finds a peer in the middle of a chunk.
    fn while_copying(&self, step: impl Fn(&mut Engine<Routes>) -> bool) {
        while self.while_closing(|state| step(&mut state.engine)) == Some(true) {
            pause_for_copy();
        }
    }

    /// Sends the injects and the answers that peers would miss, for as long as they keep taking some.
    fn send_remaining(&self) {
        let settings = &self.domain.settings;
        let (mut since, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            match self.while_closing(|state| state.engine.wind_down()) {
                Some(WindDown::Advancing) => (since, pause) = (Instant::now(), FIRST_PAUSE),
                Some(WindDown::Waiting) if since.elapsed() < settings.connect_timeout => {
                    std::thread::sleep(pause);
                    pause = LONGEST_PAUSE.min(2 * pause);
                }
                Some(WindDown::Waiting) => {
                    let (limit, name) = (settings.connect_timeout, settings.profile.variable("connect_timeout"));
                    log::warn!(
                        "a close drops injects or answers, since a peer has taken none for {limit:?}; see {name}"
                    );
                    break;
                }
                Some(WindDown::Finished) | None => break,
            }
        }
    }

    /// Closes one side of a context: it lets go of its queue and counters, and its operations are dropped silently.
    pub(super) fn close_side(self: &Arc<Self>, side: Side) {
        // The first look spares the twin from leaving its queues for each attempt.
        while self.control(|state| self.withdraw(state, side)) == Some(true) || !self.try_close_side(side) {
            pause_for_copy();
        }
    }

    /// Says whether a peer is still copying in the side's buffers.
    fn withdraw(&self, state: &mut EngineState, side: Side) -> bool {
        !self.is_inherited() && state.engine.withdraw_side(side)
    }

    fn try_close_side(self: &Arc<Self>, side: Side) -> bool {
        let (mut bindings, member) = (self.bindings.lock(), self.clone() as Arc<dyn Pollable>);
        bindings.leave_progress_sets(&member);
        let (mut is_copying, mut leftovers) = (false, None);
        let is_driven = self.control(|state| {
            is_copying = self.withdraw(state, side);
            if is_copying {
                return true;
            }
            let unread = bindings.remove(state.engine.report(), side);
            self.forget_deferred(state, side);
            // A forked child would take back what its parent has granted.
            if self.is_inherited() {
                return false;
            }
            state.engine.end_side(side);
            leftovers = unread;
            state.engine.is_enabled()
        });
        leftovers.into_iter().for_each(|(queue, completions)| queue.inherit(completions));
        if is_driven == Some(true) {
            bindings.join_progress_sets(&member);
        }
        !is_copying
    }
}

impl SrxMember for EngineEndpoint {
    fn run_srx_call(&self, call: &mut SrxCall) -> bool {
        !self.is_inherited() && self.data(|state| state.engine.run_srx_call(call)) == Some(true)
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;
    use crate::{
        base::{Profile, Settings, limits::MESSAGE_SIZE},
        engine::Config,
        mem::Threading,
        os::host,
    };

    #[test]
    fn after_a_panic_calls_fail_and_the_close_frees_the_engine() {
        let settings = Arc::new(Settings::read(&Profile::SHM, |_| None));
        let domain = Arc::new(Domain::new(settings, Threading::CONCURRENT, false, None).unwrap());
        let config = Config {
            kind: EndpointKind::Rdm,
            transmit_size: 8,
            receive_size: 8,
            order: Order::empty(),
            directed: false,
            with_source: false,
            source_errors: false,
            unexpected_budget: 0,
        };
        let source = Address { place: host::place(None), ..Address::default() };
        let (largest, [wants_port, is_context, has_events]) = (MESSAGE_SIZE, [false; 3]);
        let setup = Setup {
            config,
            source,
            wants_port,
            auth_key: None,
            is_remote: false,
            largest,
            is_context,
            has_events,
            has_rma: false,
            traffic_class: None,
        };
        let endpoint = EngineEndpoint::open(&domain, setup).unwrap();
        assert_eq!(endpoint.try_data(|_| Ok(())), Ok(()));
        assert!(catch_unwind(AssertUnwindSafe(|| endpoint.data(|_| panic!("on purpose")))).is_err());
        assert_eq!(endpoint.try_data(|_| Ok(())), Err(Error::FI_EOPBADSTATE));
        endpoint.close();
        // The engine held the other reference.
        assert_eq!(Arc::strong_count(&domain.regions), 1);
    }
}
