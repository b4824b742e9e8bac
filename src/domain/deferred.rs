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

/// A name by which an entry can be withdrawn.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Name {
    Work(usize),
    /// The endpoint and the context.
    Post(usize, u64),
}

impl Waiting {
    fn names(&self) -> impl Iterator<Item = Name> + use<> {
        let post = match self.action {
            Action::Post { endpoint, context, .. } => Some(Name::Post(endpoint, context)),
            _ => None,
        };
        self.work.map(Name::Work).into_iter().chain(post)
    }
}

/// Where an entry waits.
#[derive(Clone, Copy)]
struct Place {
    counter: usize,
    is_work: bool,
    threshold: u64,
}

struct List {
    counter: Arc<Counter>,
    /// Triggered operations and deferred work, each by threshold and then in the order of posting.
    waiting: [BTreeMap<(u64, u64), Waiting>; 2],
}

impl List {
    /// With its number.
    fn take_due(&mut self) -> Option<(u64, Waiting)> {
        let firsts = self.waiting.each_ref().map(|waiting| waiting.keys().next().copied());
        // Stored before the values are read, so that a change is seen either here or by its maker.
        self.counter.watch_for(firsts.iter().flatten().map(|key| key.0).min().unwrap_or(u64::MAX));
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
struct Lists {
    /// By the counter's address. None is empty.
    all: BTreeMap<usize, List>,
    /// By each name of an entry, and its number.
    places: BTreeMap<(Name, u64), Place>,
    len: usize,
    has_warned: bool,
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
            while let Some((number, waiting)) = self.all.get_mut(&counter).and_then(List::take_due) {
                match self.unlist(number, waiting) {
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

    /// Follows an entry's removal from its list.
    fn unlist(&mut self, number: u64, waiting: Waiting) -> Action {
        waiting.names().for_each(|name| _ = self.places.remove(&(name, number)));
        self.len -= 1;
        waiting.action
    }

    fn withdraw_at(&mut self, number: u64, place: Place) -> Option<Action> {
        let list = self.all.get_mut(&place.counter)?;
        let waiting = list.waiting[usize::from(place.is_work)].remove(&(place.threshold, number))?;
        if list.len() == 0 {
            self.all.remove(&place.counter);
        }
        Some(self.unlist(number, waiting))
    }

    /// Takes out the first entry that has one of the names.
    fn withdraw(&mut self, first: Name, last: Name) -> Option<Action> {
        let (&(_, number), &place) = self.places.range((first, 0)..=(last, u64::MAX)).next()?;
        self.withdraw_at(number, place)
    }

    /// Drops all such entries, and says whether there were any.
    fn discard(&mut self, first: Name, last: Name) -> bool {
        std::iter::from_fn(|| self.withdraw(first, last)).count() > 0
    }
}

#[derive(Default)]
pub struct Deferred(Mutex<Lists>);

impl Deferred {
    /// The counter has been through [`Counter::enlist`].
    pub fn add(&self, Condition { counter, threshold, work }: Condition, action: Action) -> Result {
        let lists = &mut *self.0.lock();
        if lists.len >= DEFERRED_WORK {
            if !std::mem::replace(&mut lists.has_warned, true) {
                log::warn!(
                    "{DEFERRED_WORK} triggered operations and deferred work wait in one domain, which is the ceiling on \
                     deferred work; further ones get -FI_EAGAIN"
                );
            }
            return Err(Error::FI_EAGAIN);
        }
        (lists.len, lists.numbered) = (lists.len + 1, lists.numbered + 1);
        let list = lists.all.entry(key(&counter));
        let list = list.or_insert_with(|| List { counter: counter.clone(), waiting: Default::default() });
        let (waiting, number) = (Waiting { work, action }, lists.numbered);
        let place = Place { counter: key(&counter), is_work: work.is_some(), threshold };
        lists.places.extend(waiting.names().map(|name| ((name, number), place)));
        list.waiting[usize::from(place.is_work)].insert((threshold, number), waiting);
        lists.release(&counter);
        Ok(())
    }

    pub(super) fn release(&self, counter: &Counter) {
        self.0.lock().release(counter);
    }

    /// Says whether the work was still waiting. It is dropped silently.
    pub fn cancel_work(&self, work: usize) -> bool {
        self.0.lock().discard(Name::Work(work), Name::Work(work))
    }

    /// Drops all deferred work, or all that waits for one counter.
    pub fn flush_work(&self, only: Option<&Counter>) {
        let mut lists = self.0.lock();
        let Some(counter) = only.map(key) else {
            lists.discard(Name::Work(0), Name::Work(usize::MAX));
            return;
        };
        while let Some((&(threshold, number), _)) =
            lists.all.get(&counter).and_then(|it| it.waiting[1].first_key_value())
        {
            lists.withdraw_at(number, Place { counter, is_work: true, threshold });
        }
    }

    /// Cancels one operation of an endpoint, and says whether there was one.
    pub fn cancel(&self, owner: usize, wanted: u64) -> bool {
        let taken = self.0.lock().withdraw(Name::Post(owner, wanted), Name::Post(owner, wanted));
        let Some(Action::Post { release, .. }) = taken else { return false };
        release(Err(Error::FI_ECANCELED));
        true
    }

    /// Drops the operations of an endpoint that is closing.
    pub fn forget(&self, owner: usize) {
        self.0.lock().discard(Name::Post(owner, 0), Name::Post(owner, u64::MAX));
    }
}
