//! The endpoints that a queue or a counter drives, and how a caller waits for them.

use std::{
    cell::Cell,
    os::fd::RawFd,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use super::{Failure, WaitFd, Waiter, blocking::Pause, wait_fd::Wakeup, waiter::Sleeper};
use crate::{
    base::{Flags, Result},
    mem::{Entries, Lock, Poison, Resolved, Threading},
    os::{fork::Owner, process::coarse_time},
    transport::PeerCopy,
};

/// Empty reads after which the core is offered to others, in case the peer is waiting for it.
const READS_PER_YIELD: u32 = 256;
/// The same once an offer has been taken, which is when it has lasted longer than `IDLE_YIELD`.
const READS_PER_WANTED_YIELD: u32 = 16;
const IDLE_YIELD: Duration = Duration::from_micros(5);
/// Less than a time slice.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// How long no offer is made after a slow one: at first, and at most.
const FIRST_RESPITE: Duration = Duration::from_micros(50);
const LONGEST_RESPITE: Duration = Duration::from_micros(3200);
/// In the first so many milliseconds of each period of the clock, every process makes its offers.
const COMMON_OFFERS: (u128, u128) = (8, 128);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Side {
    Transmit,
    Receive,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Transmit, Self::Receive];

    /// Picks the side's one of two values.
    pub fn of<T>(self, transmit: T, receive: T) -> T {
        if self == Self::Transmit { transmit } else { receive }
    }

    pub fn opposite(self) -> Self {
        self.of(Self::Receive, Self::Transmit)
    }

    /// The flags that bind a queue or a counter to the side.
    pub fn operations(self) -> Flags {
        self.of(Flags::SEND | Flags::READ | Flags::WRITE, Flags::RECV | Flags::REMOTE_ACCESS)
    }
}

/// What is at the head of an endpoint's completions after a read.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum QueueHead {
    Nothing,
    Entries,
    Failure,
    /// Nothing, now or ever: the endpoint has closed, and the queue drops it.
    Gone,
}

/// An endpoint, as the objects bound to it see it.
pub trait Pollable: Send + Sync {
    /// Moves completions into `entries`, and makes progress if they are not enough.
    fn read(&self, _: Side, _: &mut Entries) -> QueueHead {
        QueueHead::Nothing
    }
    fn take_failure(&self, _: Side) -> Option<Failure> {
        None
    }
    fn progress(&self) {}
    /// Makes progress on all that has made a descriptor readable.
    fn progress_ready(&self) {}
    /// Asks for a wake-up at the next news. `false` if there is work, or a completion on the side, already.
    fn arm(&self, side: Option<Side>) -> bool;
    /// Adds the endpoint's descriptors to a waiter, and wakes it for completions on the side from now on.
    fn attach(&self, _: &Arc<Waiter>, _: Option<Side>) {}
    fn detach(&self, _: &Arc<Waiter>) {}
    /// Brackets control calls on many endpoints, so that they share one fence of all threads.
    fn expect_control_calls(&self, _are_coming: bool) {}
    /// Executes all that has arrived, for a control call.
    fn drain_arrivals(&self) {}
    /// Stops its own access to a region that has been removed, and gives the peers' copies that may still be in it.
    fn forget_region(&self, _key: u64) -> Vec<PeerCopy> {
        Vec::new()
    }
    /// Whether it is a context of a scalable endpoint, which may have a thread of its own at any threading level.
    fn is_context(&self) -> bool {
        false
    }
    /// From now on its data calls may come from several threads at once.
    fn make_concurrent(&self) {}
    /// Drops what is remembered of entries of the address vector.
    fn forget_addresses(&self, _: &[u64]) {}
}

/// `wait_obj`: whether a blocking call is refused, yields the core, or sleeps on descriptors.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum WaitKind {
    None,
    Yield,
    Sleep,
}

#[derive(Default)]
pub(super) struct EndpointList {
    pub all: Vec<(Resolved<dyn Pollable>, Option<Side>)>,
    /// The endpoint that the next read starts at.
    pub turn: usize,
    /// The count of empty reads starts at `head_start`.
    empty_reads: u32,
    head_start: u32,
    owner: Owner,
}

/// A panic in one endpoint leaves the list whole, and the others usable.
impl Poison for EndpointList {
    const IS_NEEDED: bool = false;
}

impl EndpointList {
    /// A forked child that goes on with a queue or a counter must not drive its parent's endpoints.
    fn drop_inherited(&mut self) {
        if self.owner.is_inherited() {
            *self = Self::default();
        }
    }

    /// Counts a read, and says whether so many have found nothing that it is time to yield.
    #[inline]
    pub fn note(&mut self, found: bool) -> bool {
        self.empty_reads = if found { self.head_start } else { self.empty_reads + 1 };
        !found && self.empty_reads >= READS_PER_YIELD && self.start_count()
    }

    #[cold]
    #[inline(never)]
    fn start_count(&mut self) -> bool {
        self.head_start = if IS_CORE_WANTED.get() { READS_PER_YIELD - READS_PER_WANTED_YIELD } else { 0 };
        self.empty_reads = self.head_start;
        true
    }
}

thread_local! {
    /// Whether this thread's last offer was taken, and the core soon given back.
    static IS_CORE_WANTED: Cell<bool> = const { Cell::new(false) };
}

/// Offers the core to a peer that may be waiting for it. If it goes to a task that keeps it for a whole time slice
/// instead, the next offers are left out, or each short wait would cost that slice.
///
/// Ranks that share a core and leave their offers out look like such tasks to each other, and would never stop. So they
/// all try again at the same times.
#[inline(never)]
pub(super) fn yield_core() {
    thread_local! {
        /// Until when offers are left out, and how long that was.
        static RESPITE: Cell<(Option<Instant>, Duration)> = const { Cell::new((None, Duration::ZERO)) };
    }
    let ((end, last), started) = (RESPITE.get(), Instant::now());
    if end.is_some_and(|end| started < end) && coarse_time().as_millis() % COMMON_OFFERS.1 >= COMMON_OFFERS.0 {
        return;
    }
    std::thread::yield_now();
    let now = Instant::now();
    IS_CORE_WANTED.set((IDLE_YIELD..SLOW_YIELD).contains(&(now - started)));
    RESPITE.set(match now - started > SLOW_YIELD {
        true => {
            let respite = (2 * last).clamp(FIRST_RESPITE, LONGEST_RESPITE);
            (Some(now + respite), respite)
        }
        false => (None, last / 2),
    });
}

/// The endpoints that a completion queue, a counter or an event queue drives whenever it is read or waited on.
///
/// An endpoint joins when it is enabled and leaves when it closes. A blocking call arms them all and sleeps through the
/// [`Waiter`]; an application that sleeps by itself gets the [`WaitFd`].
pub struct ProgressSet {
    pub(super) endpoints: Lock<EndpointList>,
    pub waiter: Option<Arc<Waiter>>,
    pub(super) wait_fd: Arc<WaitFd>,
    /// The progress set of all the domain's endpoints, if this one drives those. Any number of progress sets can follow
    /// it, and no endpoint has to know them.
    pub(super) followed: OnceLock<Arc<ProgressSet>>,
    kind: WaitKind,
}

impl ProgressSet {
    pub fn new(threading: Threading, kind: WaitKind) -> Self {
        let (endpoints, waiter) =
            (Lock::new(threading, EndpointList::default()), (kind == WaitKind::Sleep).then(Arc::default));
        Self { endpoints, waiter, wait_fd: Arc::default(), followed: OnceLock::new(), kind }
    }

    pub fn kind(&self) -> WaitKind {
        self.kind
    }

    /// The progress set whose endpoints this one drives.
    #[inline]
    fn driven(&self) -> &Self {
        self.followed.get().map_or(self, Arc::as_ref)
    }

    fn waiters(&self) -> [Option<&Arc<Waiter>>; 2] {
        [self.waiter.as_ref(), self.followed.get().and_then(|all| all.waiter.as_ref())]
    }

    /// Joining again changes nothing.
    pub fn join(&self, endpoint: &Arc<dyn Pollable>, side: Option<Side>) {
        let mut endpoints = self.endpoints.control();
        endpoints.drop_inherited();
        if !endpoints.all.iter().any(|(other, _)| other.is(endpoint)) {
            self.waiter.iter().for_each(|waiter| endpoint.attach(waiter, side));
            endpoints.all.push((Resolved::new(endpoint.clone()), side));
            self.wake();
        }
        // The threads of several contexts may each read a queue or a counter that they share.
        if endpoints.all.len() > 1 && endpoint.is_context()
            || endpoints.all.len() == 2 && endpoints.all[0].0.is_context()
        {
            drop(endpoints);
            self.endpoints.make_concurrent();
        }
    }

    pub fn leave(&self, endpoint: &Arc<dyn Pollable>) {
        let mut endpoints = self.endpoints.control();
        if let Some(index) = endpoints.all.iter().position(|(other, _)| other.is(endpoint)) {
            endpoints.all.remove(index);
            self.waiter.iter().for_each(|waiter| endpoint.detach(waiter));
        }
    }

    /// Drives every endpoint once. `changed` then says whether that did the caller any good.
    #[inline]
    pub fn progress(&self, changed: impl FnOnce() -> bool) {
        let mut endpoints = self.driven().endpoints.data();
        endpoints.all.iter().for_each(|(endpoint, _)| endpoint.progress());
        if endpoints.note(changed()) {
            drop(endpoints);
            yield_core();
        }
    }

    /// To follow any change that a sleeper may be waiting for.
    #[inline]
    pub fn wake(&self) {
        if let Some(waiter) = &self.waiter {
            waiter.wake();
        }
    }

    /// Asks the endpoints for a wake-up at their next news. `false` if there is some already.
    pub(super) fn arm(&self, listen: impl FnOnce()) -> bool {
        let driven = self.driven();
        let mut endpoints = driven.endpoints.data();
        endpoints.drop_inherited();
        endpoints.all.iter().for_each(|(endpoint, _)| endpoint.progress_ready());
        listen();
        // It may have begun to follow before anybody listened.
        std::ptr::eq(driven, self.driven()) && endpoints.all.iter().all(|(endpoint, side)| endpoint.arm(*side))
    }

    /// Has the descriptor show the endpoints' descriptors, and the next wake-up.
    pub(super) fn share_with(&self, wait_fd: &Arc<WaitFd>, wakeup: &Arc<Wakeup>) {
        for waiter in self.waiters().into_iter().flatten() {
            if !waiter.share(wait_fd, std::ptr::from_ref(self).addr()) {
                wait_fd.end_sleep_soon();
            }
            waiter.listen(wakeup);
        }
    }

    /// The descriptor for `FI_GETWAIT`.
    pub fn get_wait(&self) -> Result<RawFd> {
        self.wait_fd.get_wait(|wakeup| self.share_with(&self.wait_fd, wakeup))
    }

    pub(super) fn release_wait_fd(&self, wait_fd: &Arc<WaitFd>) {
        let user = std::ptr::from_ref(self).addr();
        self.waiters().into_iter().flatten().for_each(|waiter| waiter.unshare(wait_fd, user));
    }

    /// Arms for a blocking call, which has to look once more before it pauses.
    pub(super) fn prepare_to_sleep(&self) -> (Option<Sleeper>, Pause) {
        if self.kind != WaitKind::Sleep {
            return (None, Pause::Yield);
        }
        let mut sleeper = None;
        let is_quiet = self.arm(|| sleeper = Sleeper::listen(self.waiters().map(Option::<&_>::cloned)));
        let pause = match &sleeper {
            _ if !is_quiet => Pause::None,
            Some(sleeper) => Pause::Until(sleeper.descriptors()),
            None => Pause::Nap,
        };
        (sleeper, pause)
    }
}

impl Drop for ProgressSet {
    fn drop(&mut self) {
        self.release_wait_fd(&self.wait_fd);
    }
}
