//! Wait sets and poll sets: several queues and counters, watched in one call.

use std::{os::fd::RawFd, sync::Arc, task::Poll};

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::{
    Blocking, CompletionQueue, Counter, Domain, ProgressSet, WaitFd, WaitKind, blocking::Pause, wait_fd::Wakeup,
};
use crate::{
    base::{Error, Result, refuse},
    mem::Entries,
};

/// A queue or a counter.
pub trait Waitable: Send + Sync {
    fn progress_set(&self) -> &ProgressSet;
    fn domain(&self) -> Option<&Domain> {
        None
    }
    /// Whether it has news of its own, beside what its endpoints hold.
    fn take_news(&self) -> bool;

    /// Whether the application may sleep on the progress set's descriptor.
    fn try_wait(&self) -> Result<bool> {
        let wait_fd = &self.progress_set().wait_fd;
        wait_fd.try_wait(|wakeup| arm(self, wait_fd, wakeup))
    }
}

/// Arms for the application to sleep on a descriptor, the object's own or its wait set's. `false` if it should read.
fn arm(waitable: &(impl Waitable + ?Sized), wait_fd: &Arc<WaitFd>, wakeup: &Arc<Wakeup>) -> bool {
    waitable.progress_set().arm(|| waitable.progress_set().share_with(wait_fd, wakeup)) && !waitable.take_news()
}

/// One descriptor for all the members, which need none of their own.
pub struct WaitSet {
    pub kind: WaitKind,
    pub wait_fd: Arc<WaitFd>,
    /// By their addresses.
    members: Mutex<HashMap<usize, Arc<dyn Waitable>>>,
}

/// A member's place in a wait set, which holds one reference to the member.
pub struct Membership(Arc<WaitSet>, Arc<dyn Waitable>);

impl WaitSet {
    pub fn new(kind: WaitKind) -> Self {
        Self { kind, wait_fd: Arc::default(), members: Mutex::default() }
    }

    pub fn add(self: &Arc<Self>, member: Arc<dyn Waitable>) -> Membership {
        // The set belongs to the fabric, so the domain's threading level does not cover its calls.
        member.domain().inspect(|domain| domain.make_concurrent());
        member.progress_set().endpoints.make_concurrent();
        self.members.lock().insert(Arc::as_ptr(&member).addr(), member.clone());
        // A thread that sleeps on the set has yet to arm the new member.
        self.wait_fd.signal();
        Membership(self.clone(), member)
    }

    /// The descriptor for `FI_GETWAIT`.
    pub fn get_wait(&self) -> Result<RawFd> {
        self.wait_fd.get_wait(|wakeup| {
            self.members.lock().values().for_each(|member| member.progress_set().share_with(&self.wait_fd, wakeup));
        })
    }

    /// Whether the application may sleep on the descriptor.
    pub fn try_wait(&self) -> Result<bool> {
        self.wait_fd.try_wait(|wakeup| self.members.lock().values().all(|it| arm(&**it, &self.wait_fd, wakeup)))
    }

    /// One turn of a wait, which ends when a member may have news.
    pub fn wait(&self, blocking: &mut Blocking) -> Poll<Result> {
        if !self.try_wait()? {
            return Poll::Ready(Ok(()));
        }
        let sleeps = self.kind == WaitKind::Sleep;
        let pause = if sleeps { Pause::until_readable(self.wait_fd.descriptor()?) } else { Pause::Yield };
        blocking.pause(pause)
    }
}

impl Membership {
    /// The references to the member that it accounts for.
    pub const REFERENCES: usize = 2;
}

impl Drop for Membership {
    fn drop(&mut self) {
        let Self(set, member) = self;
        set.members.lock().remove(&Arc::as_ptr(member).addr());
        member.progress_set().release_wait_fd(&set.wait_fd);
    }
}

pub enum PollSetMember {
    Queue(Arc<CompletionQueue>),
    /// With its values at the last poll.
    Counter(Arc<Counter>, [u64; 2]),
}

impl PollSetMember {
    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Queue(one), Self::Queue(other)) => Arc::ptr_eq(one, other),
            (Self::Counter(one, _), Self::Counter(other, _)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }

    fn has_news(&mut self) -> bool {
        match self {
            Self::Queue(queue) => queue.read(&mut Entries::none()) != Err(Error::FI_EAGAIN),
            Self::Counter(counter, seen) => {
                counter.progress();
                std::mem::replace(seen, counter.values()) != *seen
            }
        }
    }
}

/// Each member is there with its context.
#[derive(Default)]
pub struct PollSet(Mutex<Vec<(PollSetMember, usize)>>);

impl PollSet {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn add(&self, member: PollSetMember, context: usize) -> Result {
        let mut members = self.0.lock();
        if members.iter().any(|(other, _)| other.is(&member)) {
            return Err(refuse!(FI_EINVAL, "the object is already in the poll set"));
        }
        members.push((member, context));
        Ok(())
    }

    pub fn remove(&self, member: &PollSetMember) -> Result {
        let removed = self.0.lock().extract_if(.., |(other, _)| other.is(member)).count();
        if removed == 0 { Err(refuse!(FI_EINVAL, "the object is not in the poll set")) } else { Ok(()) }
    }

    /// Gives the contexts of the members that have news. Those that did not fit come first the next time.
    pub fn poll(&self, contexts: &mut [usize]) -> usize {
        let (mut members, mut count, mut asked) = (self.0.lock(), 0, 0);
        for (member, context) in members.iter_mut() {
            let Some(place) = contexts.get_mut(count) else { break };
            asked += 1;
            if member.has_news() {
                *place = *context;
                count += 1;
            }
        }
        members.rotate_left(asked);
        count
    }
}
