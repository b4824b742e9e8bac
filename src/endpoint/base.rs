//! What every active endpoint has, whatever carries its data: one lock, the bindings, the waiters, and a life that goes
//! from open through bind and enable to close.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::bindings::{Binding, Bindings};
use crate::{
    base::{Address, AuthKey, EndpointKind, Error, Flags, Result, Settings, refuse},
    domain::{Domain, Failure, Pollable, QueueHead, Side, Waiter},
    engine::{Config, Engine, Reporter, Stats},
    mem::{Entries, Lock, Poisonable, Threading},
    os::{cancel::Uncancellable, fork::Owner, poller::Source},
    transport::{Copies, PeerCopy, Withdraw, background::BackgroundProgress, routes::Routes},
};

/// What an endpoint is opened with.
#[derive(Clone)]
pub struct Setup {
    pub config: Config,
    pub source: Address,
    /// Whether its name has to be a socket address.
    pub wants_port: bool,
    /// The key that its peers on a network have to share.
    pub auth_key: Option<AuthKey>,
    /// Whether it is an RDM endpoint that has not been limited to `FI_LOCAL_COMM`.
    pub is_remote: bool,
    /// `max_msg_size`, which is at least the inject size.
    pub largest: usize,
    /// Whether it is two contexts of a scalable endpoint, of which one may be bound after the other is enabled.
    pub is_context: bool,
    /// Whether it has `FI_RMA_EVENT`, so that such a late counter may count peers' accesses.
    pub has_events: bool,
    /// Whether it has `FI_RMA`.
    pub has_rma: bool,
    /// What its `tclass` names, or else its domain's.
    pub traffic_class: Option<u8>,
}

impl Setup {
    /// The domain's settings, as they apply to this endpoint's transport.
    #[inline(never)]
    pub fn settings(&self, domain: &Domain) -> Arc<Settings> {
        let mut settings = domain.settings.clone();
        if self.traffic_class.is_some() {
            Arc::make_mut(&mut settings).traffic_class = self.traffic_class;
        }
        settings
    }
}

/// The quick tier does not apply to a call. It has done nothing, and the general path has to do it all.
pub struct Declined;

/// The outcome of a call, if the quick tier has taken it.
pub type Tried<T = Result> = std::result::Result<T, Declined>;

/// The waiters of the queues and counters that drive an endpoint, each with the side whose completions it waits for.
pub type Waiters = Vec<(Arc<Waiter>, Option<Side>)>;

pub fn wake_all(waiters: &Waiters) {
    waiters.iter().for_each(|(waiter, _)| waiter.wake());
}

/// An endpoint's state, as queues, counters and the domain drive it. A method that [`Pollable`] has too is described there.
pub trait Polled: Send + 'static {
    fn report(&mut self) -> &mut Reporter;
    fn read(&mut self, side: Side, entries: &mut Entries) -> QueueHead;
    fn progress_ready(&mut self);
    fn arm(&mut self, side: Option<Side>) -> bool;
    /// What a waiter sleeps on.
    fn sources(&self) -> impl Iterator<Item = Source>;
    fn change_waiters<R>(&mut self, change: impl FnOnce(&mut Waiters) -> R) -> R;
    /// Whether data calls have to end with [`Self::follow_up`].
    fn needs_follow_up(&self) -> bool {
        false
    }
    /// Does the work and wakes the waiters that a call has left due.
    fn follow_up(&mut self) {}
    /// Refuses a counter of these operations after `fi_enable`, if it could miscount them.
    fn check_late_counter(&self, counted: Flags) -> Result;
    /// What executes peers' accesses to regions, unless a device does that by itself.
    fn engine(&mut self) -> Option<&mut Engine<Routes>> {
        None
    }
    fn forget_addresses(&mut self, indices: &[u64]);
}

/// The steps of an endpoint's life that depend on what carries its data.
pub trait Lifecycle: Polled + Sized {
    fn address(&self, setup: &Setup) -> Address;
    /// It is not enabled yet.
    fn rename(&mut self, endpoint: &ActiveEndpoint<Self>, name: Address) -> Result;
    fn is_enabled(&self) -> bool;
    /// The last step of `fi_enable`. After a failure it is still not enabled.
    fn start(&mut self, endpoint: &Arc<ActiveEndpoint<Self>>, bindings: &Bindings) -> Result;
    /// The step of a close after which no completion is written.
    fn stop(endpoint: &ActiveEndpoint<Self>);
    /// The step of a close that waits for peers, once the queues have the unread completions.
    fn linger(_: &ActiveEndpoint<Self>) {}
    /// Stands for those two after a panic, when the state is not run again: it only keeps peers out of the application's
    /// memory. It is repeated for as long as it says that one is still copying.
    fn abandon(&mut self, _: &ActiveEndpoint<Self>) -> bool {
        false
    }
    fn stats(&self) -> &Stats;
}

/// An endpoint that transmits and receives: a state `S` under one lock.
///
/// It is bound, then enabled, which lets its queues, counters and domain drive it as a [`Pollable`], and at last closed.
/// There are three ways to the state: [`Self::quickly`] and [`Self::data`] for the calls that the threading level covers,
/// and [`Self::control`] for the others. A close takes the state away from all three, so that it can wait for peers
/// without holding up any caller, and so that nothing of the endpoint is live when it returns.
pub struct ActiveEndpoint<S> {
    /// Empty once a close has begun, or a call has panicked.
    state: Lock<Poisonable<Box<S>>>,
    /// The state during the close. Only the closes of regions look at it meanwhile.
    closing: Mutex<Option<Box<S>>>,
    pub(super) bindings: Mutex<Bindings>,
    pub(super) setup: Setup,
    pub(super) domain: Arc<Domain>,
    pub(super) background: Arc<BackgroundProgress>,
    owner: Owner,
}

#[cold]
pub fn closed() -> Error {
    refuse!(FI_EOPBADSTATE, "the endpoint has been closed, or an earlier call on it has failed on a bug in Weft")
}

/// The pause between looks at a peer that is in the middle of a chunk. No lock may be held.
pub fn pause_for_copy() {
    let _uncancellable = Uncancellable::begin();
    std::thread::sleep(Duration::from_micros(200));
}

impl<S: Polled> ActiveEndpoint<S> {
    pub(super) fn new(domain: &Arc<Domain>, setup: Setup, state: Box<S>) -> Arc<Self> {
        // Threads that each own a context call without a lock of their own, even under `FI_THREAD_DOMAIN`; see `base::quirks`.
        let threading =
            if setup.is_context && domain.threading.is_serial() { Threading::biased() } else { domain.threading };
        let (state, domain) =
            (Lock::new(threading, Poisonable { healthy: Some(state), poisoned: None }), domain.clone());
        let (closing, bindings, background) = Default::default();
        Arc::new(Self { state, closing, bindings, setup, domain, background, owner: Owner::current() })
    }

    /// Runs work of the quick tier, if the lock can be had with plain stores. This is the tier's only way to the state.
    #[inline(always)]
    pub(super) fn quickly<R>(&self, work: impl FnOnce(&mut S) -> Tried<R>) -> Tried<R> {
        let tried = self.state.if_serial(
            #[inline(always)]
            |state| work(state.healthy.as_deref_mut().ok_or(Declined)?),
        );
        tried.ok_or(Declined)?
    }

    /// Runs a data call on the general path. `None` after a close.
    #[inline(always)]
    pub(super) fn data<R>(&self, work: impl FnOnce(&mut S) -> R) -> Option<R> {
        let mut state = self.state.data();
        let state = state.healthy.as_deref_mut()?;
        let outcome = work(state);
        if state.needs_follow_up() {
            state.follow_up();
        }
        Some(outcome)
    }

    #[inline(always)]
    pub(super) fn try_data<R>(&self, work: impl FnOnce(&mut S) -> Result<R>) -> Result<R> {
        self.data(work).unwrap_or_else(|| Err(closed()))
    }

    /// Runs a control call, which may come from any thread. `None` after a close.
    pub(super) fn control<R>(&self, work: impl FnOnce(&mut S) -> R) -> Option<R> {
        let _control = self.domain.control_call();
        self.state.control().healthy.as_deref_mut().map(work)
    }

    pub(super) fn try_control<R>(&self, work: impl FnOnce(&mut S) -> Result<R>) -> Result<R> {
        self.control(work).unwrap_or_else(|| Err(closed()))
    }

    /// Runs a step of the close. `None` before and after one.
    pub(super) fn while_closing<R>(&self, work: impl FnOnce(&mut S) -> R) -> Option<R> {
        let _control = self.domain.control_call();
        self.closing.lock().as_deref_mut().map(work)
    }

    /// Whether it is a forked child's copy, which shared objects must leave alone.
    pub(super) fn is_inherited(&self) -> bool {
        self.owner.is_inherited()
    }

    /// Stands for the close in a forked child that cannot take its copy apart: queues and counters drive it no more.
    /// It takes no lock.
    pub(super) fn disown(&self) {
        self.state.bar_serial_path();
    }

    #[inline(never)]
    fn read_in_full(&self, side: Side, entries: &mut Entries) -> QueueHead {
        // A forked child may have closed it without being able to take it out of its queues.
        if self.is_inherited() {
            return QueueHead::Nothing;
        }
        self.data(|state| state.read(side, entries)).unwrap_or(QueueHead::Nothing)
    }
}

impl<S: Lifecycle> ActiveEndpoint<S> {
    pub(super) fn name(&self) -> Address {
        Address { context: 0, ..self.control(|state| state.address(&self.setup)).unwrap_or_default() }
    }

    pub(super) fn rename(&self, name: Address) -> Result {
        self.try_control(|state| match state.is_enabled() {
            true => Err(refuse!(FI_EOPBADSTATE, "an endpoint keeps its name once it is enabled")),
            false => state.rename(self, name),
        })
    }

    /// Runs a control call that binds something, if that is still allowed.
    pub(super) fn binding(&self, work: impl FnOnce(&mut S) -> Result) -> Result {
        self.try_control(|state| match state.is_enabled() && !self.setup.is_context {
            true => {
                Err(refuse!(FI_EOPBADSTATE, "only a counter or a shared transmit context can be bound after fi_enable"))
            }
            false => work(state),
        })
    }

    pub(super) fn bind(self: &Arc<Self>, binding: Binding, flags: Flags) -> Result {
        let mut bindings = self.bindings.lock();
        if !binding.may_follow_enable() {
            return self.binding(|state| bindings.add(&self.domain, state.report(), binding, flags));
        }
        let counted = if matches!(binding, Binding::Counter(_)) { flags } else { Flags::empty() };
        let is_enabled = self.try_control(|state| {
            let is_enabled = state.is_enabled();
            is_enabled.then(|| state.check_late_counter(counted)).transpose()?;
            bindings.add(&self.domain, state.report(), binding, flags)?;
            let counts_peers = is_enabled && counted.intersects(Flags::REMOTE_ACCESS);
            state.engine().filter(|_| counts_peers).into_iter().for_each(Engine::count_accesses);
            Ok(is_enabled)
        })?;
        if is_enabled {
            bindings.join_progress_sets(&(self.clone() as _));
        }
        Ok(())
    }

    /// A second call serves the context that was bound after its twin was enabled.
    pub(super) fn enable(self: &Arc<Self>) -> Result {
        let (bindings, member) = (self.bindings.lock(), self.clone() as Arc<dyn Pollable>);
        if self.try_control(|state| Ok(state.is_enabled()))? {
            bindings.join_progress_sets(&member);
            return Ok(());
        }
        bindings.check(self.setup.config.kind != EndpointKind::Msg)?;
        bindings.join(&self.domain, &member, || self.try_control(|state| state.start(self, &bindings)))
    }

    /// Lets go of all that it is bound to. Its operations are dropped silently.
    pub(super) fn close(self: &Arc<Self>) {
        self.background.stop();
        let (bindings, member) = (std::mem::take(&mut *self.bindings.lock()), self.clone() as Arc<dyn Pollable>);
        bindings.leave(&member);
        self.domain.stop_driving(&member);
        let (control, mut closing) = (self.domain.control_call(), self.closing.lock());
        *closing = self.state.control().healthy.take();
        let is_healthy = closing.as_deref_mut().map(remove_waiters).is_some();
        drop((closing, control));
        if is_healthy {
            self.wind_down(&bindings)
        } else {
            self.abandon()
        }
        *self.closing.lock() = None;
        self.domain.remove_endpoint(&member);
        // A read that drives a join may still hold the endpoint, and with it the domain.
        bindings.events.inspect(|events| events.wait_for_readers());
    }

    fn wind_down(&self, bindings: &Bindings) {
        S::stop(self);
        if self.is_inherited() {
            return;
        }
        let leftovers = self.while_closing(|state| bindings.leftovers(state.report()));
        leftovers.into_iter().flatten().for_each(|(queue, completions)| queue.inherit(completions));
        S::linger(self);
        if self.domain.settings.stats {
            self.while_closing(|state| {
                let methods = state.engine().map(|engine| engine.transport.describe()).unwrap_or_default();
                state.stats().print(self.domain.settings.profile, state.address(&self.setup), &methods)
            });
        }
    }

    fn abandon(&self) {
        self.state.control().poisoned.as_deref_mut().into_iter().for_each(remove_waiters);
        while self.state.control().poisoned.as_mut().is_some_and(|state| state.abandon(self)) {
            pause_for_copy();
        }
        self.state.control().poisoned = None;
    }
}

/// Those that are left at a close are of event queues, for joins that have not ended.
fn remove_waiters(state: &mut impl Polled) {
    for (waiter, _) in state.change_waiters(std::mem::take) {
        state.sources().for_each(|source| waiter.remove(source));
    }
}

impl<S: Polled> Pollable for ActiveEndpoint<S> {
    fn read(&self, side: Side, entries: &mut Entries) -> QueueHead {
        let read =
            self.quickly(|state| if state.needs_follow_up() { Err(Declined) } else { Ok(state.read(side, entries)) });
        read.unwrap_or_else(|Declined| self.read_in_full(side, entries))
    }

    fn take_failure(&self, side: Side) -> Option<Failure> {
        if self.is_inherited() {
            return None;
        }
        self.state.data().healthy.as_mut()?.report().queue(side).take_failure()
    }

    fn progress(&self) {
        self.read(Side::Transmit, &mut Entries::none());
    }

    fn progress_ready(&self) {
        self.data(S::progress_ready);
    }

    fn arm(&self, side: Option<Side>) -> bool {
        self.state.data().healthy.as_mut().is_none_or(|state| state.arm(side))
    }

    /// Attaching again changes nothing.
    fn attach(&self, waiter: &Arc<Waiter>, side: Option<Side>) {
        self.control(|state| {
            state.sources().for_each(|source| waiter.add(source));
            state.change_waiters(|waiters| {
                waiters.retain(|(other, its_side)| !Arc::ptr_eq(other, waiter) || *its_side != side);
                waiters.push((waiter.clone(), side));
            });
        });
    }

    fn detach(&self, waiter: &Arc<Waiter>) {
        self.control(|state| {
            state.change_waiters(|waiters| waiters.retain(|(other, _)| !Arc::ptr_eq(other, waiter)));
            state.sources().for_each(|source| waiter.remove(source));
        });
    }

    fn expect_control_calls(&self, are_coming: bool) {
        self.state.expect_control_calls(are_coming);
    }

    fn drain_arrivals(&self) {
        self.control(|state| {
            if let Some(engine) = state.engine().filter(|engine| engine.is_enabled()) {
                engine.progress_thoroughly();
                state.follow_up();
            }
        });
    }

    fn forget_region(&self, key: u64) -> Vec<PeerCopy> {
        let copies = |state: &mut S| state.engine().map_or(Vec::new(), |engine| engine.transport.copies_in_region(key));
        let forget = |state: &mut S| (state.engine().map(|engine| engine.forget_region(key)), copies(state)).1;
        let open = self.control(|state| (forget(state), state.follow_up()).0);
        // Peers may still be copying after a panic.
        let poisoned = || self.state.control().poisoned.as_deref_mut().map(copies);
        open.or_else(|| self.while_closing(forget)).or_else(poisoned).unwrap_or_default()
    }

    fn is_context(&self) -> bool {
        self.setup.is_context
    }

    fn make_concurrent(&self) {
        self.state.make_concurrent();
    }

    fn forget_addresses(&self, indices: &[u64]) {
        if !self.is_inherited() {
            self.control(|state| (state.forget_addresses(indices), state.follow_up()));
        }
    }
}
