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

struct Waiting {
    work: Option<usize>,
    action: Action,
}

struct List {
    counter: Arc<Counter>,
    /// Triggered operations and deferred work, each by threshold and then in the order of posting.
    waiting: [BTreeMap<(u64, u64), Waiting>; 2],
}

impl List {
    fn take_due(&mut self) -> Option<Action> {
        let firsts = self.waiting.each_ref().map(|waiting| waiting.keys().next().copied());
        // Stored before the values are read, so that a change is seen either here or by its maker.
        self.counter.watch_for(firsts.iter().flatten().map(|key| key.0).min().unwrap_or(u64::MAX));
        let [successes, errors] = self.counter.values();
        let reached = [successes, successes.saturating_add(errors)];
        let due = (0..2).filter(|&kind| firsts[kind].is_some_and(|key| key.0 <= reached[kind]));
        Some(self.waiting[due.min_by_key(|&kind| firsts[kind])?].pop_first()?.1.action)
    }

    fn len(&self) -> usize {
        self.waiting.iter().map(BTreeMap::len).sum()
    }
}

#[derive(Default)]
struct Lists {
    /// By the counter's address. None is empty.
    all: BTreeMap<usize, List>,
    len: usize,
    numbered: u64,
}

fn key(counter: &Counter) -> usize {
    std::ptr::from_ref(counter).addr()
}

impl Lists {
    /// Work on counters may release more, to any depth.
    fn release(&mut self, counter: &Counter) {
        let (mut current, mut changed) = (Some(key(counter)), Vec::new());
        while let Some(counter) = current {
            while let Some(action) = self.all.get_mut(&counter).and_then(List::take_due) {
                self.len -= 1;
                match action {
                    Action::Post { release, .. } => release(Ok(())),
                    Action::Set(target, value) => changed.push(key(target.change(false, |_| value))),
                    Action::Add(target, amount) => {
                        changed.push(key(target.change(false, |old| old.wrapping_add(amount))))
                    }
                }
            }
            if self.all.get(&counter).is_some_and(|list| list.len() == 0) {
                self.all.remove(&counter);
            }
            current = changed.pop();
        }
    }

    /// Takes out up to `most` of the entries that are wanted.
    fn withdraw(&mut self, most: usize, wanted: impl Fn(&Counter, &Waiting) -> bool) -> Vec<Action> {
        let mut taken = Vec::new();
        self.all.retain(|_, list| {
            for waiting in &mut list.waiting {
                let found = waiting.iter().filter(|(_, it)| wanted(&list.counter, it)).map(|(&key, _)| key);
                let keys: Vec<_> = found.take(most - taken.len()).collect();
                taken.extend(keys.iter().filter_map(|key| waiting.remove(key)).map(|it| it.action));
            }
            list.len() > 0
        });
        self.len -= taken.len();
        taken
    }
}

#[derive(Default)]
pub struct Deferred(Mutex<Lists>);

impl Deferred {
    /// The counter has been through [`Counter::enlist`].
    pub fn add(&self, Condition { counter, threshold, work }: Condition, action: Action) -> Result {
        let lists = &mut *self.0.lock();
        if lists.len >= DEFERRED_WORK {
            return Err(Error::AGAIN);
        }
        (lists.len, lists.numbered) = (lists.len + 1, lists.numbered + 1);
        let list = lists.all.entry(key(&counter));
        let list = list.or_insert_with(|| List { counter: counter.clone(), waiting: Default::default() });
        list.waiting[usize::from(work.is_some())].insert((threshold, lists.numbered), Waiting { work, action });
        lists.release(&counter);
        Ok(())
    }

    pub(super) fn release(&self, counter: &Counter) {
        self.0.lock().release(counter);
    }

    /// Says whether the work was still waiting. It is dropped silently.
    pub fn cancel_work(&self, work: usize) -> bool {
        !self.0.lock().withdraw(usize::MAX, |_, it| it.work == Some(work)).is_empty()
    }

    /// Drops all deferred work, or all that waits for one counter.
    pub fn flush_work(&self, only: Option<&Counter>) {
        let is_meant = |counter: &Counter| only.is_none_or(|only| std::ptr::eq(only, counter));
        self.0.lock().withdraw(usize::MAX, |counter, it| it.work.is_some() && is_meant(counter));
    }

    /// Cancels one operation of an endpoint, and says whether there was one.
    pub fn cancel(&self, owner: usize, wanted: u64) -> bool {
        let is_meant = |it: &Action| matches!(*it, Action::Post { endpoint, context, .. } if (endpoint, context) == (owner, wanted));
        let taken = self.0.lock().withdraw(1, |_, it| is_meant(&it.action)).pop();
        let Some(Action::Post { release, .. }) = taken else { return false };
        release(Err(Error::CANCELED));
        true
    }

    /// Drops the operations of an endpoint that is closing.
    pub fn forget(&self, owner: usize) {
        self.0
            .lock()
            .withdraw(usize::MAX, |_, it| matches!(it.action, Action::Post { endpoint, .. } if endpoint == owner));
    }
}
