//! Work that waits for a counter: triggered operations, and the domain's deferred work queue.
//!
//! The lock here is taken under endpoints' locks, so work that is released must not take one.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use parking_lot::Mutex;

use super::Counter;
use crate::base::{Error, Result, limits::DEFERRED_WORK};

/// When a triggered operation, or deferred work, is due.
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
    condition: Condition,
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
        self.condition.work.map(CancelKey::Work).into_iter().chain(post)
    }
}

/// Where an entry waits. The order of the fields puts each counter's triggered operations, and then its deferred work,
/// in the order in which they are due.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct DueOrder {
    counter: usize,
    is_work: bool,
    threshold: u64,
    /// Counts the entries in the order of posting.
    number: u64,
}

#[derive(Default)]
struct DeferredQueue {
    entries: BTreeMap<DueOrder, DeferredEntry>,
    /// By each name of an entry, and its number.
    positions: BTreeMap<(CancelKey, u64), DueOrder>,
    has_warned: bool,
    numbered: u64,
}

impl DeferredQueue {
    /// The entry of one kind that is next for a counter.
    fn first(&self, counter: &Counter, is_work: bool) -> Option<DueOrder> {
        let start = DueOrder { counter: std::ptr::from_ref(counter).addr(), is_work, threshold: 0, number: 0 };
        self.entries.range(start..=DueOrder { threshold: u64::MAX, number: u64::MAX, ..start }).next().map(|it| *it.0)
    }

    fn take_due(&mut self, counter: &Counter) -> Option<Action> {
        let firsts = [false, true].map(|is_work| self.first(counter, is_work)).into_iter().flatten();
        // Stored before the values are read, so that a change is seen either here or by its maker.
        counter.due_at.store(firsts.clone().map(|first| first.threshold).min().unwrap_or(u64::MAX), SeqCst);
        let [successes, errors] = counter.values();
        let due = firsts.filter(|it| it.threshold <= successes.saturating_add(if it.is_work { errors } else { 0 }));
        self.take(due.min_by_key(|first| (first.threshold, first.number))?)
    }

    /// Work on counters may release more, to any depth.
    fn release(&mut self, counter: &Counter) {
        let (mut changed, mut current) = (Vec::new(), None::<Arc<Counter>>);
        loop {
            match self.take_due(current.as_deref().unwrap_or(counter)) {
                Some(Action::Post { release, .. }) => release(Ok(())),
                Some(Action::Set(target, value)) => {
                    target.change(false, |_| value);
                    changed.push(target);
                }
                Some(Action::Add(target, amount)) => {
                    target.change(false, |old| old.wrapping_add(amount));
                    changed.push(target);
                }
                None if changed.is_empty() => return,
                None => current = changed.pop(),
            }
        }
    }

    fn take(&mut self, position: DueOrder) -> Option<Action> {
        let entry = self.entries.remove(&position)?;
        entry.names().for_each(|name| _ = self.positions.remove(&(name, position.number)));
        Some(entry.action)
    }

    /// Takes out the first entry that has one of the names.
    fn withdraw(&mut self, first: CancelKey, last: CancelKey) -> Option<Action> {
        self.take(*self.positions.range((first, 0)..=(last, u64::MAX)).next()?.1)
    }

    /// Drops all such entries, and says whether there were any.
    fn discard(&mut self, first: CancelKey, last: CancelKey) -> bool {
        std::iter::from_fn(|| self.withdraw(first, last)).count() > 0
    }
}

/// All of a domain's work that waits for counters. A counter calls [`Self::release`] when it passes the lowest
/// threshold.
#[derive(Default)]
pub struct Deferred(Mutex<DeferredQueue>);

impl Deferred {
    /// The counter has been through [`Counter::prepare_for_deferred_work`].
    pub fn add(&self, condition: Condition, action: Action) -> Result {
        let queue = &mut *self.0.lock();
        if queue.entries.len() >= DEFERRED_WORK {
            if !std::mem::replace(&mut queue.has_warned, true) {
                log::warn!(
                    "{DEFERRED_WORK} triggered operations and deferred work wait in one domain, which is the ceiling on \
                     deferred work; further ones get -FI_EAGAIN"
                );
            }
            return Err(Error::FI_EAGAIN);
        }
        queue.numbered += 1;
        let (counter, threshold, number) = (condition.counter.clone(), condition.threshold, queue.numbered);
        let position =
            DueOrder { counter: Arc::as_ptr(&counter).addr(), is_work: condition.work.is_some(), threshold, number };
        let entry = DeferredEntry { condition, action };
        queue.positions.extend(entry.names().map(|name| ((name, number), position)));
        queue.entries.insert(position, entry);
        queue.release(&counter);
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
        let mut queue = self.0.lock();
        match only {
            Some(counter) => while queue.first(counter, true).and_then(|first| queue.take(first)).is_some() {},
            None => _ = queue.discard(CancelKey::Work(0), CancelKey::Work(usize::MAX)),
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
