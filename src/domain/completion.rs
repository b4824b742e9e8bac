//! Completion queues. Each endpoint keeps its own completions, under its own lock, and a read collects them.
//! They grow as needed, so a full queue loses nothing.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::Poll,
};

use parking_lot::Mutex;

use super::{
    Blocking, Domain, NO_ADDRESS, Pollable, ProgressSet, QueueHead, Side, WaitKind, Waitable,
    progress_set::{EndpointList, yield_core},
};
use crate::{
    base::{Address, Error, Fifo, Flags, Result, refuse},
    mem::{Entries, Guard},
};

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Completion {
    pub context: u64,
    pub flags: Flags,
    pub len: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
    pub source: u64,
}

impl Completion {
    #[inline(always)]
    pub fn new(context: u64, flags: Flags) -> Self {
        Self { context, flags, len: 0, buffer: 0, data: 0, tag: 0, source: NO_ADDRESS }
    }

    #[inline(always)]
    pub fn write(&self, entries: &mut Entries) {
        let Self { context, flags, len, buffer, data, tag, source } = *self;
        entries.push([context, flags.bits(), len as u64, buffer as u64, data, tag], || source);
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Failure {
    pub completion: Completion,
    pub error: Error,
    /// The bytes that did not fit.
    pub overflow: usize,
    /// For `FI_SOURCE_ERR`, the peer that is not in the address vector.
    pub sender: Option<Address>,
}

/// One endpoint's unread completions and failures for one queue, in order.
#[derive(Default)]
pub struct Completions {
    /// An entry with the flag `FAILED` stands for the next failure.
    entries: Fifo<Completion>,
    failures: VecDeque<Failure>,
}

impl Completions {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline(always)]
    pub fn push(&mut self, completion: Completion) {
        self.entries.push(completion);
    }

    #[cold]
    pub fn push_failure(&mut self, failure: Failure) {
        self.entries.push(Completion::new(0, Flags::FAILED));
        self.failures.push_back(failure);
    }

    #[inline(always)]
    pub fn read(&mut self, entries: &mut Entries) -> QueueHead {
        // A ping-pong should not pay for setting the loop up.
        if self.len() == 1
            && let Some(only) = self.entries.first().filter(|_| self.failures.is_empty() && entries.room() > 0)
        {
            only.write(entries);
            self.entries.drop_first();
            return QueueHead::Nothing;
        }
        let ready = if self.failures.is_empty() { self.len() } else { self.first_failure() };
        let count = ready.min(entries.room());
        entries.in_registers(
            #[inline(always)]
            |entries| {
                self.entries.pop_each(
                    count,
                    #[inline(always)]
                    |completion| completion.write(entries),
                )
            },
        );
        match ready - count {
            0 if self.failures.is_empty() => QueueHead::Nothing,
            0 => QueueHead::Failure,
            _ => QueueHead::Entries,
        }
    }

    /// The number of entries before the first failure.
    #[cold]
    fn first_failure(&self) -> usize {
        self.entries.iter().take_while(|entry| !entry.flags.contains(Flags::FAILED)).count()
    }

    /// The first failure, even from behind other entries: an application that counts may never read those.
    pub fn take_failure(&mut self) -> Option<Failure> {
        let failure = self.failures.pop_front()?;
        self.entries.remove(self.first_failure());
        Some(failure)
    }
}

/// What a closed endpoint had left unread.
struct ClosedEndpoint(Mutex<Completions>);

impl Pollable for ClosedEndpoint {
    fn read(&self, _: Side, entries: &mut Entries) -> QueueHead {
        Some(self.0.lock().read(entries)).filter(|&left| left != QueueHead::Nothing).unwrap_or(QueueHead::Gone)
    }

    fn take_failure(&self, _: Side) -> Option<Failure> {
        self.0.lock().take_failure()
    }

    fn arm(&self, _: Option<Side>) -> bool {
        self.0.lock().is_empty()
    }
}

/// `fid_cq`. It holds no entries: a read asks each bound endpoint in turn for its [`Completions`].
pub struct CompletionQueue {
    pub progress_set: ProgressSet,
    /// Twice the number of signals, plus one while the last has not been heard.
    signals: AtomicU64,
    pub domain: Arc<Domain>,
}

impl CompletionQueue {
    pub fn new(domain: Arc<Domain>, wait: WaitKind) -> Self {
        Self { progress_set: ProgressSet::new(domain.threading, wait), signals: AtomicU64::new(0), domain }
    }

    /// Keeps a closing endpoint's completions readable.
    pub fn inherit(&self, completions: Completions) {
        if !completions.is_empty() {
            self.progress_set.join(&(Arc::new(ClosedEndpoint(Mutex::new(completions))) as _), Some(Side::Receive));
        }
    }

    #[inline(always)]
    pub fn read(&self, entries: &mut Entries) -> Result<usize> {
        let room = entries.room();
        let Some(mut endpoints) = self.progress_set.endpoints.data_if_serial() else {
            return self.read_locked(entries);
        };
        let left = read_endpoints(&mut endpoints, entries);
        // An endpoint that has gone says so again at the next read.
        if entries.room() < room {
            endpoints.note(true);
            return Ok(room - entries.room());
        }
        conclude(endpoints, left, 0)
    }

    #[inline(never)]
    fn read_locked(&self, entries: &mut Entries) -> Result<usize> {
        let (room, mut endpoints) = (entries.room(), self.progress_set.endpoints.data());
        let left = read_endpoints(&mut endpoints, entries);
        conclude(endpoints, left, room - entries.room())
    }

    pub fn take_failure(&self) -> Option<Failure> {
        self.progress_set.endpoints.data().all.iter().find_map(|(endpoint, side)| endpoint.take_failure((*side)?))
    }

    /// One turn of a blocking read. Gives `Error::FI_EAGAIN` when the time is up, or a signal of either kind has come.
    pub fn wait(&self, entries: &mut Entries, blocking: &mut Blocking) -> Poll<Result<usize>> {
        if self.progress_set.kind() == WaitKind::None {
            return Poll::Ready(Err(refuse!(FI_EINVAL, "a blocking read needs a completion queue with a wait object")));
        }
        let before = *blocking.baseline.get_or_insert_with(|| self.signals.load(SeqCst) & !1);
        let attempt =
            || Some(self.read(entries)).filter(|read| *read != Err(Error::FI_EAGAIN) || self.hear_signals() != before);
        blocking.turn(&self.progress_set, attempt).map(|ended| ended.unwrap_or(Err(Error::FI_EAGAIN)))
    }

    fn hear_signals(&self) -> u64 {
        self.signals.fetch_and(!1, SeqCst)
    }

    /// Ends every wait in progress, or else the next.
    pub fn signal(&self) {
        // The closure never declines.
        let _ = self.signals.fetch_update(SeqCst, SeqCst, |signals| Some((signals + 2) | 1));
        self.progress_set.wake();
    }
}

impl Waitable for CompletionQueue {
    fn progress_set(&self) -> &ProgressSet {
        &self.progress_set
    }

    fn domain(&self) -> Option<&Domain> {
        Some(&self.domain)
    }

    fn take_news(&self) -> bool {
        self.hear_signals() & 1 != 0
    }
}

#[inline(always)]
fn read_endpoints(endpoints: &mut EndpointList, entries: &mut Entries) -> QueueHead {
    match endpoints.all.as_slice() {
        [(endpoint, Some(side))] => endpoint.read(*side, entries),
        _ => read_in_turn(endpoints, entries),
    }
}

#[inline(always)]
fn conclude(mut endpoints: Guard<EndpointList>, left: QueueHead, count: usize) -> Result<usize> {
    if left == QueueHead::Gone {
        forget_endpoints(&mut endpoints);
    }
    if endpoints.note(count > 0) {
        drop(endpoints);
        yield_core();
    }
    match left {
        _ if count > 0 => Ok(count),
        QueueHead::Entries => Ok(0),
        QueueHead::Failure => Err(Error::FI_EAVAIL),
        QueueHead::Nothing | QueueHead::Gone => Err(Error::FI_EAGAIN),
    }
}

/// Out of line, so that a read saves no registers for it.
#[cold]
#[inline(never)]
fn forget_endpoints(endpoints: &mut EndpointList) {
    endpoints.all.clear();
}

/// Each read starts behind the endpoint that the last one ended at, so that a busy one cannot starve the others.
#[inline(never)]
fn read_in_turn(endpoints: &mut EndpointList, entries: &mut Entries) -> QueueHead {
    let room = entries.room();
    let mut found = QueueHead::Nothing;
    for _ in 0..endpoints.all.len() {
        let index = if endpoints.turn < endpoints.all.len() { endpoints.turn } else { 0 };
        let Some((endpoint, Some(side))) = endpoints.all.get(index) else { break };
        endpoints.turn = index + 1;
        match endpoint.read(*side, entries) {
            QueueHead::Gone => {
                endpoints.all.remove(index);
                endpoints.turn = index;
            }
            QueueHead::Failure => {
                endpoints.turn = index;
                return QueueHead::Failure;
            }
            QueueHead::Entries => found = QueueHead::Entries,
            QueueHead::Nothing => {}
        }
        if room > 0 && entries.room() == 0 {
            break;
        }
    }
    found
}
