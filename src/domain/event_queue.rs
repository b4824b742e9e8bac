//! Event queues: news of connections, and what the application writes itself.

use std::{collections::VecDeque, sync::Arc, task::Poll};

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::{Blocking, Pollable, ProgressSet, Side, WaitKind, Waitable, Waiter};
use crate::{
    base::{Error, Result, refuse},
    mem::Threading,
    os::poller::{Events, Poller, Source},
    sys,
};

/// The object that an event is about, as the application knows it.
#[derive(Clone, Copy, Default)]
pub struct Subject {
    pub fid: usize,
    pub context: usize,
}

#[derive(Clone, Default)]
pub struct Event {
    pub kind: u32,
    /// The entry as the application reads it. For a failure, the peer's private data.
    pub bytes: Vec<u8>,
    /// The bytes at the end that are cut off if there is no room for them.
    pub optional: usize,
    pub subject: Subject,
    pub failure: Option<Error>,
    /// Frees what the entry points to, if the application will never read it.
    pub discard: Option<Arc<dyn Fn() + Send + Sync>>,
}

impl Event {
    /// An `fi_eq_cm_entry`.
    pub fn of_connection(kind: u32, subject: Subject, info: usize, data: &[u8]) -> Self {
        const { assert!(size_of::<sys::fi_eq_cm_entry>() == 2 * size_of::<usize>()) };
        let bytes = [&subject.fid.to_ne_bytes()[..], &info.to_ne_bytes(), data].concat();
        Self { kind, bytes, optional: data.len(), subject, ..Self::default() }
    }
}

/// A connection or a listener.
pub trait EventSource: Send + Sync {
    /// Pushes the events behind its readable descriptor.
    fn advance(&self);
    fn is_listener(&self) -> bool {
        false
    }
}

/// The sources in one set, so that a read costs one system call however many there are.
struct EventSources {
    poller: Poller,
    by_token: Mutex<HashMap<u64, Arc<dyn EventSource>>>,
}

impl EventSources {
    fn advance(&self, is_wanted: impl Fn(&dyn EventSource) -> bool) {
        if self.poller.is_inherited() {
            return;
        }
        for token in self.poller.ready(&mut Events::default()) {
            // The lock is let go first, since a source may leave.
            let source = self.by_token.lock().get(&token).cloned();
            source.filter(|source| is_wanted(&**source)).inspect(|source| source.advance());
        }
    }
}

impl Pollable for EventSources {
    fn progress(&self) {
        self.advance(|_| true);
    }

    fn arm(&self, _: Option<Side>) -> bool {
        true
    }

    fn attach(&self, waiter: &Arc<Waiter>, _: Option<Side>) {
        waiter.add(self.poller.source());
    }
}

/// `fid_eq`. A read first advances each [`EventSource`] whose descriptor is readable, and those push their events.
pub struct EventQueue {
    events: Mutex<VecDeque<Event>>,
    sources: Mutex<Option<Arc<EventSources>>>,
    pub progress_set: ProgressSet,
}

fn token(source: &dyn EventSource) -> u64 {
    std::ptr::from_ref(source).addr() as u64
}

fn unwatched(error: nix::Error) -> Error {
    log::warn!("cannot join an endpoint to an event queue: {}", Error::from(error));
    error.into()
}

impl EventQueue {
    pub fn new(wait: WaitKind) -> Self {
        let progress_set = ProgressSet::new(Threading::CONCURRENT, wait);
        Self { events: Mutex::default(), sources: Mutex::default(), progress_set }
    }

    /// Readies the queue for [`Self::add`]. The caller must not hold a source's lock.
    pub fn expect_sources(&self) -> Result {
        let mut slot = self.sources.lock();
        let sources = match slot.clone() {
            Some(sources) if !sources.poller.is_inherited() => sources,
            _ => Arc::new(EventSources { poller: Poller::new().map_err(unwatched)?, by_token: Mutex::default() }),
        };
        *slot = Some(sources.clone());
        drop(slot);
        self.progress_set.join(&(sources as _), None);
        Ok(())
    }

    /// From now on, reads advance the source when the descriptor is readable.
    pub fn add(&self, source: Arc<dyn EventSource>, descriptor: &Source) -> Result {
        // Those of a forked child's parent do not count.
        let sources = self.sources.lock().clone().filter(|sources| !sources.poller.is_inherited());
        let (sources, token) = (sources.ok_or(Error::FI_ENOEQ)?, token(&*source));
        let mut by_token = sources.by_token.lock();
        sources
            .poller
            .include(descriptor, token)
            .inspect_err(|_| sources.poller.exclude(descriptor))
            .map_err(unwatched)?;
        by_token.insert(token, source);
        Ok(())
    }

    pub fn remove(&self, source: &dyn EventSource, descriptor: &Source) {
        let sources = self.sources.lock().clone();
        if let Some(sources) = sources.filter(|sources| sources.by_token.lock().remove(&token(source)).is_some()) {
            sources.poller.exclude(descriptor);
        }
    }

    /// For a listener that has a request to push. A client that connects several endpoints in turn has finished the last
    /// before it asks again, and its server expects the events in that order.
    pub fn advance_connections(&self) {
        let sources = self.sources.lock().clone();
        sources.inspect(|sources| sources.advance(|source| !source.is_listener()));
    }

    /// Waits until no read holds a source that has been removed, so that its closer is the one to drop it. The caller
    /// must not hold a source's lock.
    pub fn wait_for_readers(&self) {
        drop(self.progress_set.endpoints.data());
    }

    /// Drops the unread events of an object that is being closed.
    pub fn forget(&self, subject: Subject) {
        let mut events = self.events.lock();
        let (theirs, others): (VecDeque<_>, _) = events.drain(..).partition(|event| event.subject.fid == subject.fid);
        *events = others;
        theirs.into_iter().filter_map(|event| event.discard).for_each(|discard| discard());
    }

    pub fn push(&self, event: Event) {
        self.events.lock().push_back(event);
        self.progress_set.wake();
    }

    /// The next event, cut to `room`. It stays queued if it cannot be cut that short, or with `peek`.
    pub fn read(&self, room: usize, peek: bool) -> Result<Event> {
        self.progress_set.progress(|| !self.events.lock().is_empty());
        let mut events = self.events.lock();
        let next = events.front().ok_or(Error::FI_EAGAIN)?;
        let least = next.bytes.len() - next.optional;
        if next.failure.is_some() {
            return Err(Error::FI_EAVAIL);
        } else if least > room {
            return Err(refuse!(FI_ETOOSMALL, "the next event has {least} bytes, and the buffer {room}"));
        }
        let mut event = if peek { events.front().cloned() } else { events.pop_front() }.ok_or(Error::FI_EAGAIN)?;
        event.bytes.truncate(room);
        Ok(event)
    }

    /// The first failure, even from behind other events.
    pub fn read_failure(&self, peek: bool) -> Option<Event> {
        let mut events = self.events.lock();
        let index = events.iter().position(|event| event.failure.is_some())?;
        if peek { events.get(index).cloned() } else { events.remove(index) }
    }

    /// One turn of a blocking read. Gives `Error::FI_EAGAIN` when the time is up or a signal has come.
    pub fn wait(&self, room: usize, peek: bool, blocking: &mut Blocking) -> Poll<Result<Event>> {
        if self.progress_set.kind() == WaitKind::None {
            return Poll::Ready(Err(refuse!(FI_EINVAL, "a blocking read needs an event queue with a wait object")));
        }
        let attempt = || Some(self.read(room, peek)).filter(|read| !matches!(read, Err(Error::FI_EAGAIN)));
        blocking.turn(&self.progress_set, attempt).map(|ended| ended.unwrap_or(Err(Error::FI_EAGAIN)))
    }
}

impl Waitable for EventQueue {
    fn progress_set(&self) -> &ProgressSet {
        &self.progress_set
    }

    fn take_news(&self) -> bool {
        !self.events.lock().is_empty()
    }
}
