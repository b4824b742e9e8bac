//! Doubly linked lists over the slots of a table, and an index of such slots that is made at first need.

use std::{hash::Hash, num::NonZeroU32};

use hashbrown::{HashMap, hash_map::Entry};

/// A slot, stored plus one so that `Option<SlotId>` takes four bytes.
#[derive(Clone, Copy)]
struct SlotId(NonZeroU32);

impl SlotId {
    #[inline(always)]
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

#[derive(Clone, Copy, Default)]
pub struct List {
    first: Option<SlotId>,
    last: Option<SlotId>,
}

impl List {
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.first.is_none()
    }

    #[inline]
    pub fn first(self) -> Option<usize> {
        self.first.map(SlotId::index)
    }
}

/// Each slot's neighbours, as `first` for the earlier and `last` for the later. A slot is in at most one list.
#[derive(Default)]
pub struct ListNodes(Vec<List>);

impl ListNodes {
    #[inline]
    pub fn push(&mut self, list: &mut List, slot: usize) {
        if slot >= self.0.len() {
            self.0.resize(slot + 1, List::default());
        }
        self.0[slot] = List { first: list.last, last: None };
        match std::mem::replace(&mut list.last, NonZeroU32::new(slot as u32 + 1).map(SlotId)) {
            Some(earlier) => self.0[earlier.index()].last = list.last,
            None => list.first = list.last,
        }
    }

    #[inline]
    pub fn remove(&mut self, list: &mut List, slot: usize) {
        let List { first: earlier, last: later } = self.0[slot];
        *earlier.map_or(&mut list.first, |earlier| &mut self.0[earlier.index()].last) = later;
        *later.map_or(&mut list.last, |later| &mut self.0[later.index()].first) = earlier;
    }

    #[inline]
    pub fn iter(&self, list: List) -> impl Iterator<Item = usize> {
        std::iter::successors(list.first, |slot| self.0[slot.index()].last).map(SlotId::index)
    }
}

/// Finds a table's slots by a key that few programs search for, such as the context that `fi_cancel` names.
///
/// It costs the table one branch until the first search. That indexes all the entries, and the index is then kept up
/// until the table is empty. So no entry is indexed twice, and a search costs the same in a table of any size.
pub struct LazyIndex<K> {
    lists: HashMap<K, List>,
    links: ListNodes,
}

impl<K> Default for LazyIndex<K> {
    fn default() -> Self {
        Self { lists: HashMap::new(), links: ListNodes::default() }
    }
}

impl<K: Eq + Hash> LazyIndex<K> {
    /// Follows each insertion into the table.
    #[inline(always)]
    pub fn add(&mut self, key: K, slot: usize) {
        if !self.lists.is_empty() {
            self.index(key, slot);
        }
    }

    #[inline(never)]
    fn index(&mut self, key: K, slot: usize) {
        self.links.push(self.lists.entry(key).or_default(), slot);
    }

    /// Follows each removal.
    #[inline(always)]
    pub fn remove(&mut self, key: K, slot: usize) {
        if !self.lists.is_empty() {
            self.unindex(key, slot);
        }
    }

    #[inline(never)]
    fn unindex(&mut self, key: K, slot: usize) {
        if let Entry::Occupied(mut list) = self.lists.entry(key) {
            self.links.remove(list.get_mut(), slot);
            if list.get().is_empty() {
                list.remove();
            }
        }
    }

    /// The slots with a key. `all` is the whole table, and is read only if there is no index.
    pub fn find<A: Iterator<Item = (K, usize)>>(
        &mut self,
        key: &K,
        all: A,
    ) -> impl Iterator<Item = usize> + use<'_, K, A> {
        if self.lists.is_empty() {
            all.for_each(|(key, slot)| self.index(key, slot));
        }
        self.links.iter(self.lists.get(key).copied().unwrap_or_default())
    }
}
