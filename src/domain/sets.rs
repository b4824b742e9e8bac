//! Wait sets and poll sets: several queues and counters, watched in one call.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{CompletionQueue, Counter, EventQueue, WaitKind, Watch};
use crate::{
    base::{Error, Result, refuse},
    mem::Entries,
    os::poll::{self, Poller},
};

/// A queue or a counter.
pub trait Waitable: Send + Sync {
    fn watch(&self) -> &Watch;
    /// Whether the application may wait on the watch's descriptor.
    fn is_quiet(&self) -> bool;
}

macro_rules! waitable {
    ($($type:ty),*) => {$(
        impl Waitable for $type {
            fn watch(&self) -> &Watch {
                &self.watch
            }

            fn is_quiet(&self) -> bool {
                self.try_wait()
            }
        }
    )*};
}

waitable!(CompletionQueue, Counter, EventQueue);

/// Each member has a descriptor of its own, and the set's is readable while any of those is.
pub struct WaitSet {
    pub kind: WaitKind,
    poller: Poller,
    members: Mutex<Vec<Arc<dyn Waitable>>>,
}

/// A member's place in a wait set, which holds one reference to the member.
pub struct Membership(Arc<WaitSet>, Arc<dyn Waitable>);

impl WaitSet {
    pub fn new(kind: WaitKind) -> Result<Self> {
        let poller = Poller::new().map_err(Error::from);
        let poller = poller.inspect_err(|error| log::warn!("cannot make a wait set: {error}"))?;
        Ok(Self { kind, poller, members: Mutex::default() })
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        (self.kind == WaitKind::Sleep).then(|| self.poller.as_fd())
    }

    pub fn add(self: &Arc<Self>, member: Arc<dyn Waitable>) -> Result<Membership> {
        let added = member.watch().descriptor().map_or(Ok(()), |descriptor| self.poller.add(descriptor, 0));
        added.map_err(Error::from).inspect_err(|error| log::warn!("cannot add to a wait set: {error}"))?;
        self.members.lock().push(member.clone());
        // A thread that sleeps on the set has yet to arm the new member.
        member.watch().alert();
        Ok(Membership(self.clone(), member))
    }

    pub fn try_wait(&self) -> bool {
        self.members.lock().iter().all(|member| member.is_quiet())
    }

    /// Ends when a member may have news.
    pub fn wait(&self, timeout: Option<Duration>) -> Result {
        let started = Instant::now();
        while self.try_wait() {
            let left = timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
            match self.descriptor() {
                _ if left == Some(Duration::ZERO) => return Err(Error::TIMED_OUT),
                Some(descriptor) => drop(poll::wait_readable(descriptor, left)),
                None => std::thread::yield_now(),
            }
        }
        Ok(())
    }
}

impl Membership {
    /// The references to the member that it accounts for.
    pub const REFERENCES: usize = 2;
}

impl Drop for Membership {
    fn drop(&mut self) {
        let Self(set, member) = self;
        set.members.lock().retain(|other| !Arc::ptr_eq(other, member));
        member.watch().descriptor().into_iter().for_each(|descriptor| set.poller.remove(descriptor));
    }
}

pub enum Polled {
    Queue(Arc<CompletionQueue>),
    /// With its values at the last poll.
    Counter(Arc<Counter>, [u64; 2]),
}

impl Polled {
    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Queue(one), Self::Queue(other)) => Arc::ptr_eq(one, other),
            (Self::Counter(one, _), Self::Counter(other, _)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }

    fn has_news(&mut self) -> bool {
        match self {
            Self::Queue(queue) => queue.read(&mut Entries::none()) != Err(Error::AGAIN),
            Self::Counter(counter, seen) => {
                counter.progress();
                std::mem::replace(seen, counter.values()) != *seen
            }
        }
    }
}

/// Each member is there with its context.
#[derive(Default)]
pub struct PollSet(Mutex<Vec<(Polled, usize)>>);

impl PollSet {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn add(&self, member: Polled, context: usize) -> Result {
        let mut members = self.0.lock();
        if members.iter().any(|(other, _)| other.is(&member)) {
            return Err(refuse!(INVALID, "the object is already in the poll set"));
        }
        members.push((member, context));
        Ok(())
    }

    pub fn remove(&self, member: &Polled) -> Result {
        let removed = self.0.lock().extract_if(.., |(other, _)| other.is(member)).count();
        if removed == 0 { Err(refuse!(INVALID, "the object is not in the poll set")) } else { Ok(()) }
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
