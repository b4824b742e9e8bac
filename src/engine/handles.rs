//! A table whose entries peers may name: by slot and generation, so that a stale or false name finds nothing.
//!
//! Each entry is also in a list of its peer's, in the order of insertion, and can be found by a key.

use std::hash::Hash;

use slab::Slab;

use crate::base::{LazyIndex, List, ListNodes, limits::IDLE_TABLE};

pub type Handle = u64;

/// The slots that are quick to read through.
const NEAR: usize = 64;

#[inline]
fn slot(handle: Handle) -> usize {
    handle as usize % (1 << 31)
}

pub trait Keyed {
    type Key: Eq + Hash;
    /// It must not change while the entry is in a table.
    fn key(&self) -> Self::Key;
}

/// `MARK` is the top bit of each handle, which tells two tables apart.
pub struct Handles<T: Keyed, const MARK: u64 = 0> {
    entries: Slab<(Handle, T)>,
    links: ListNodes,
    lookup: LazyIndex<T::Key>,
    generation: u32,
}

impl<T: Keyed, const MARK: u64> Default for Handles<T, MARK> {
    fn default() -> Self {
        Self { entries: Slab::new(), links: ListNodes::default(), lookup: LazyIndex::default(), generation: 1 }
    }
}

impl<T: Keyed, const MARK: u64> Handles<T, MARK> {
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub fn insert(&mut self, list: &mut List, value: T) -> (Handle, &mut T) {
        let slot = self.entries.vacant_key();
        let handle = MARK | u64::from(self.generation) << 31 | slot as u64;
        self.generation = self.generation.wrapping_add(1);
        self.lookup.add(value.key(), slot);
        self.links.push(list, slot);
        (handle, &mut self.entries.vacant_entry().insert((handle, value)).1)
    }

    #[inline]
    pub fn get(&self, handle: Handle) -> Option<&T> {
        self.entries.get(slot(handle)).filter(|entry| entry.0 == handle).map(|entry| &entry.1)
    }

    #[inline]
    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        self.entries.get_mut(slot(handle)).filter(|entry| entry.0 == handle).map(|entry| &mut entry.1)
    }

    /// Takes out the entry that [`Self::get_mut`] has found.
    #[inline(always)]
    pub fn remove(&mut self, list: &mut List, handle: Handle) -> T {
        let (_, value) = self.entries.remove(slot(handle));
        self.links.remove(list, slot(handle));
        self.lookup.remove(value.key(), slot(handle));
        if self.entries.is_empty() && (slot(handle) > NEAR || self.entries.capacity() > IDLE_TABLE) {
            self.restart();
        }
        value
    }

    /// Has an empty table use its first slots again, since a search reads up to the highest in use.
    #[inline(never)]
    fn restart(&mut self) {
        if self.entries.capacity() > IDLE_TABLE {
            *self = Self { generation: self.generation, ..Self::default() };
        }
        self.entries.clear();
    }

    /// The entries of one list, oldest first.
    pub fn listed(&self, list: List) -> Vec<Handle> {
        self.links.iter(list).map(|slot| self.entries[slot].0).collect()
    }

    pub fn first_of(&self, list: List) -> Option<&T> {
        list.first().map(|slot| &self.entries[slot].1)
    }

    pub fn find(&mut self, key: &T::Key, wanted: impl Fn(&T) -> bool) -> Option<Handle> {
        let entries = &self.entries;
        let all = entries.iter().take(entries.len()).map(|(slot, (_, value))| (value.key(), slot));
        self.lookup.find(key, all).map(|slot| &entries[slot]).find(|(_, value)| wanted(value)).map(|entry| entry.0)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Handle, T)> {
        self.entries.iter().take(self.entries.len()).map(|(_, entry)| entry)
    }
}
