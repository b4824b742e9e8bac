//! Work that waits for a counter: triggered operations, and the domain's deferred work queue.
//!
//! The lock here is taken under endpoints' locks, so work that is released must not take one.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use super::Counter;
use crate::base::{Error, Result, limits::DEFERRED_WORK};

pub struct Condition {
    pub counter: Arc<Counter>,
    pub threshold: u64,
    /// The address of the `fi_deferred_work`. Errors count towards the threshold only for such work.
    pub work: Option<usize>,
}

pub enum Action {
    Set(Arc<Counter>, u64),
    Add(Arc<Counter>, u64),
    /// `release` gets an error if the operation is cancelled.
    Post {
        endpoint: usize,
        context: u64,
        release: Box<dyn FnOnce(Result) + Send>,
    },
}

struct DeferredEntry {
    work: Option<usize>,
    action: Action,
}

/// A name by which an entry can be withdrawn.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum CancelKey {
    Work(usize),
    /// The endpoint and the context.
    Post(usize, u64),
}

impl DeferredEntry {
    fn names(&self) -> impl Iterator<Item = CancelKey> + use<> {
        let post = match self.action {
            Action::Post { endpoint, context, .. } => Some(CancelKey::Post(endpoint, context)),
            _ => None,
        };
        self.work.map(CancelKey::Work).into_iter().chain(post)
    }
}

/// Where an entry waits.
#[derive(Clone, Copy)]
struct Position {
    counter: usize,
    is_work: bool,
    threshold: u64,
}

struct CounterQueue {
    counter: Arc<Counter>,
    /// Triggered operations and deferred work, each by threshold and then in the order of posting.
    waiting: [BTreeMap<(u64, u64), DeferredEntry>; 2],
}

impl CounterQueue {
    /// With its number.
    fn take_due(&mut self) -> Option<(u64, DeferredEntry)> {
        let firsts = self.waiting.each_ref().map(|waiting| waiting.keys().next().copied());
        // Stored before the values are read, so that a change is seen either here or by its maker.
        self.counter.set_due_at(firsts.iter().flatten().map(|key| key.0).min().unwrap_or(u64::MAX));
        let [successes, errors] = self.counter.values();
        let reached = [successes, successes.saturating_add(errors)];
        let due = (0..2).filter(|&kind| firsts[kind].is_some_and(|key| key.0 <= reached[kind]));
        self.waiting[due.min_by_key(|&kind| firsts[kind])?].pop_first().map(|((_, number), it)| (number, it))
    }

    fn len(&self) -> usize {
        self.waiting.iter().map(BTreeMap::len).sum()
    }
}

#[derive(Default)]
struct DeferredQueues {
    /// By the counter's address. None is empty.
    all: BTreeMap<usize, CounterQueue>,
    /// By each name of an entry, and its number.
    positions: BTreeMap<(CancelKey, u64), Position>,
    len: usize,
    has_warned: bool,
    numbered: u64,
}

fn key(counter: &Counter) -> usize {
    std::ptr::from_ref(counter).addr()
}

impl DeferredQueues {
    /// Work on counters may release more, to any depth.
    fn release(&mut self, counter: &Counter) {
        let (mut current, mut changed) = (Some(key(counter)), Vec::new());
        while let Some(counter) = current {
            while let Some((number, waiting)) = self.all.get_mut(&counter).and_then(CounterQueue::take_due) {
                match self.unindex(number, waiting) {
                    Action::Post { release, .. } => release(Ok(())),
                    Action::Set(target, value) => changed.push(key(target.change(false, |_| value))),
                    Action::Add(target, amount) => {
                        changed.push(key(target.change(false, |old| old.wrapping_add(amount))))
                    }
                }
            }
            if self.all.get(&counter).is_some_and(|queue| queue.len() == 0) {
                self.all.remove(&counter);
            }
            current = changed.pop();
        }
    }

    /// Follows an entry's removal from its queue.
    fn unindex(&mut self, number: u64, waiting: DeferredEntry) -> Action {
        waiting.names().for_each(|name| _ = self.positions.remove(&(name, number)));
        self.len -= 1;
        waiting.action
    }

    fn withdraw_at(&mut self, number: u64, position: Position) -> Option<Action> {
        let queue = self.all.get_mut(&position.counter)?;
        let waiting = queue.waiting[usize::from(position.is_work)].remove(&(position.threshold, number))?;
        if queue.len() == 0 {
            self.all.remove(&position.counter);
        }
        Some(self.unindex(number, waiting))
    }

    /// Takes out the first entry that has one of the names.
    fn withdraw(&mut self, first: CancelKey, last: CancelKey) -> Option<Action> {
        let (&(_, number), &position) = self.positions.range((first, 0)..=(last, u64::MAX)).next()?;
        self.withdraw_at(number, position)
    }

    /// Drops all such entries, and says whether there were any.
    fn discard(&mut self, first: CancelKey, last: CancelKey) -> bool {
        std::iter::from_fn(|| self.withdraw(first, last)).count() > 0
    }
}

#[derive(Default)]
pub struct Deferred(Mutex<DeferredQueues>);

impl Deferred {
    /// The counter has been through [`Counter::prepare_for_deferred_work`].
    pub fn add(&self, Condition { counter, threshold, work }: Condition, action: Action) -> Result {
        let queues = &mut *self.0.lock();
        if queues.len >= DEFERRED_WORK {
            if !std::mem::replace(&mut queues.has_warned, true) {
                log::warn!(
                    "{DEFERRED_WORK} triggered operations and deferred work wait in one domain, which is the ceiling on \
                     deferred work; further ones get -FI_EAGAIN"
                );
            }
            return Err(Error::FI_EAGAIN);
        }
        (queues.len, queues.numbered) = (queues.len + 1, queues.numbered + 1);
        let queue = queues.all.entry(key(&counter));
        let queue = queue.or_insert_with(|| CounterQueue { counter: counter.clone(), waiting: Default::default() });
        let (waiting, number) = (DeferredEntry { work, action }, queues.numbered);
        let position = Position { counter: key(&counter), is_work: work.is_some(), threshold };
        queues.positions.extend(waiting.names().map(|name| ((name, number), position)));
        queue.waiting[usize::from(position.is_work)].insert((threshold, number), waiting);
        queues.release(&counter);
        Ok(())
    }

    pub(super) fn release(&self, counter: &Counter) {
        self.0.lock().release(counter);
    }

    /// Says whether the work was still waiting. It is dropped silently.
    pub fn cancel_work(&self, work: usize) -> bool {
        self.0.lock().discard(CancelKey::Work(work), CancelKey::Work(work))
    }

    /// Drops all deferred work, or all that waits for one counter.
    pub fn flush_work(&self, only: Option<&Counter>) {
        let mut queues = self.0.lock();
        let Some(counter) = only.map(key) else {
            queues.discard(CancelKey::Work(0), CancelKey::Work(usize::MAX));
            return;
        };
        while let Some((&(threshold, number), _)) =
            queues.all.get(&counter).and_then(|it| it.waiting[1].first_key_value())
        {
            queues.withdraw_at(number, Position { counter, is_work: true, threshold });
        }
    }

    /// Cancels one operation of an endpoint, and says whether there was one.
    pub fn cancel(&self, owner: usize, wanted: u64) -> bool {
        let taken = self.0.lock().withdraw(CancelKey::Post(owner, wanted), CancelKey::Post(owner, wanted));
        let Some(Action::Post { release, .. }) = taken else { return false };
        release(Err(Error::FI_ECANCELED));
        true
    }

    /// Drops the operations of an endpoint that is closing.
    pub fn forget(&self, owner: usize) {
        self.0.lock().discard(CancelKey::Post(owner, 0), CancelKey::Post(owner, u64::MAX));
    }
}
