//! The endpoints that a queue or a counter drives, and how a caller waits for them.

use std::{
    cell::Cell,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Failure, Waiter};
use crate::{
    base::{Error, Flags, Result},
    mem::{Entries, Guard, Lock, Threading},
};

/// An answer often comes sooner than a sleep and a wake-up would take.
const SPIN: Duration = Duration::from_micros(20);
/// Fruitless reads after which the core is offered to others, in case the peer is waiting for it.
const READS_PER_YIELD: u32 = 256;
const SLOW_YIELD: Duration = Duration::from_micros(500);
const MOST_RELUCTANCE: u32 = 128;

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
        self.of(Flags::SEND | Flags::READ | Flags::WRITE, Flags::RECV | Flags::REMOTE_READ | Flags::REMOTE_WRITE)
    }
}

/// What is at the head of an endpoint's completions after a read.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Left {
    Nothing,
    Entries,
    Failure,
    /// Nothing, now or ever.
    Gone,
}

/// An endpoint, as the objects bound to it see it.
pub trait Member: Send + Sync {
    /// Moves completions into `entries`, and makes progress if they are not enough.
    fn read(&self, _: Side, _: &mut Entries) -> Left {
        Left::Nothing
    }
    fn take_failure(&self, _: Side) -> Option<Failure> {
        None
    }
    fn progress(&self) {}
    /// Makes progress on all that has made a descriptor readable.
    fn settle(&self) {}
    /// Asks for a wake-up at the next news. `false` if there is work, or a completion on the side, already.
    fn arm(&self, side: Option<Side>) -> bool;
    /// Adds the endpoint's descriptors to a waiter, and wakes it for completions on the side from now on.
    fn attach(&self, _: &Arc<Waiter>, _: Option<Side>) -> Result {
        Ok(())
    }
    fn detach(&self, _: &Arc<Waiter>) {}
    /// Stops all access to a region that has been removed, by peers too.
    fn forget_region(&self, _key: u64) {}
    /// Drops what is remembered of entries of the address vector.
    fn forget_addresses(&self, _: &[u64]) {}
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum WaitKind {
    None,
    Yield,
    Sleep,
}

#[derive(Default)]
pub(super) struct Roster {
    pub members: Vec<(Arc<dyn Member>, Option<Side>)>,
    /// The member that the next read starts at.
    pub turn: usize,
    fruitless: u32,
}

impl Roster {
    /// Says whether it is time to yield.
    #[inline]
    pub fn note(&mut self, found: bool) -> bool {
        self.fruitless = if found { 0 } else { self.fruitless.wrapping_add(1) };
        !found && self.fruitless.is_multiple_of(READS_PER_YIELD)
    }
}

/// Offers the core to a peer that may be waiting for it. If it goes to a task that keeps it for a whole time slice
/// instead, the next offers are left out, or each short wait would cost that slice.
#[inline(never)]
pub(super) fn give_way() {
    thread_local! {
        /// The offers still to leave out, and how many that were last time.
        static RELUCTANCE: Cell<(u32, u32)> = const { Cell::new((0, 0)) };
    }
    let (skip, last) = RELUCTANCE.get();
    if skip > 0 {
        return RELUCTANCE.set((skip - 1, last));
    }
    let started = Instant::now();
    std::thread::yield_now();
    let next = if started.elapsed() > SLOW_YIELD { MOST_RELUCTANCE.min(2 * last + 8) } else { last / 2 };
    RELUCTANCE.set((next, next));
}

pub struct Watch {
    roster: Lock<Roster>,
    waiter: Option<Arc<Waiter>>,
    kind: WaitKind,
}

impl Watch {
    pub fn new(threading: Threading, kind: WaitKind) -> Result<Self> {
        let waiter = (kind == WaitKind::Sleep).then(Waiter::new).transpose().map_err(Error::from);
        let waiter = waiter.inspect_err(|error| log::warn!("cannot make a wait object: {error}"))?;
        Ok(Self { roster: Lock::new(threading, Roster::default()), waiter: waiter.map(Arc::new), kind })
    }

    pub fn kind(&self) -> WaitKind {
        self.kind
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.waiter.as_deref().map(Waiter::as_fd)
    }

    #[inline(always)]
    pub(super) fn roster(&self) -> Guard<'_, Roster> {
        self.roster.data()
    }

    #[inline(always)]
    pub(super) fn roster_if_serial(&self) -> Option<Guard<'_, Roster>> {
        self.roster.data_if_serial()
    }

    /// Joining again changes nothing.
    pub fn join(&self, member: &Arc<dyn Member>, side: Option<Side>) -> Result {
        let mut roster = self.roster.control();
        if !roster.members.iter().any(|(other, _)| Arc::ptr_eq(other, member)) {
            self.waiter.as_ref().map_or(Ok(()), |waiter| member.attach(waiter, side))?;
            roster.members.push((member.clone(), side));
            self.wake();
        }
        Ok(())
    }

    pub fn leave(&self, member: &Arc<dyn Member>) {
        let mut roster = self.roster.control();
        if let Some(index) = roster.members.iter().position(|(other, _)| Arc::ptr_eq(other, member)) {
            roster.members.remove(index);
            self.waiter.iter().for_each(|waiter| member.detach(waiter));
        }
    }

    /// Drives every member once. `changed` then says whether that did the caller any good.
    #[inline]
    pub fn progress(&self, changed: impl FnOnce() -> bool) {
        let mut roster = self.roster();
        roster.members.iter().for_each(|(member, _)| member.progress());
        if roster.note(changed()) {
            drop(roster);
            give_way();
        }
    }

    /// To follow any change that a sleeper may be waiting for.
    #[inline]
    pub fn wake(&self) {
        if let Some(waiter) = &self.waiter {
            waiter.wake();
        }
    }

    /// Makes the descriptor readable, armed or not.
    pub(super) fn alert(&self) {
        self.waiter.iter().for_each(|waiter| waiter.reset());
        self.wake();
    }

    /// Prepares for the application to wait on the descriptor. `false` if it should read instead.
    pub fn try_wait(&self) -> bool {
        self.waiter.as_ref().is_some_and(|waiter| self.arm(|| waiter.reset()).1)
    }

    fn arm<R>(&self, arm_waiter: impl FnOnce() -> R) -> (R, bool) {
        let roster = self.roster();
        roster.members.iter().for_each(|(member, _)| member.settle());
        (arm_waiter(), roster.members.iter().all(|(member, side)| member.arm(*side)))
    }

    /// Repeats `attempt` until it gives something or the time is up, sleeping in between if there is a waiter.
    pub fn wait<R>(&self, timeout: Option<Duration>, mut attempt: impl FnMut() -> Option<R>) -> Option<R> {
        let mut started = None;
        loop {
            if let Some(outcome) = attempt() {
                return Some(outcome);
            }
            let elapsed = started.get_or_insert_with(Instant::now).elapsed();
            if timeout.is_some_and(|timeout| elapsed >= timeout) {
                return None;
            }
            match &self.waiter {
                _ if elapsed < SPIN => std::hint::spin_loop(),
                None => std::thread::yield_now(),
                Some(waiter) => {
                    let (round, quiet) = self.arm(|| waiter.arm());
                    if let Some(outcome) = attempt() {
                        return Some(outcome);
                    }
                    if quiet {
                        waiter.sleep(round, timeout.map(|timeout| timeout - elapsed));
                    }
                }
            }
        }
    }
}
