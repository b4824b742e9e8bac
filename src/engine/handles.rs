//! A table whose entries peers may name: by slot and generation, so that a stale or false name finds nothing.

use slab::Slab;

pub type Handle = u64;

#[inline]
fn slot(handle: Handle) -> usize {
    handle as usize % (1 << 31)
}

pub struct Handles<T> {
    entries: Slab<(Handle, T)>,
    generation: u32,
    /// The top bit of each handle, which tells two tables apart.
    mark: u64,
}

impl<T> Handles<T> {
    pub fn new(mark: u64) -> Self {
        Self { entries: Slab::new(), generation: 1, mark }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Handle {
        let handle = self.mark | u64::from(self.generation) << 31 | self.entries.vacant_key() as u64;
        self.generation = self.generation.wrapping_add(1);
        self.entries.insert((handle, value));
        handle
    }

    #[inline]
    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        self.entries.get_mut(slot(handle)).filter(|entry| entry.0 == handle).map(|entry| &mut entry.1)
    }

    /// Drops the entry that [`Self::get_mut`] has found.
    #[inline]
    pub fn remove(&mut self, handle: Handle) {
        self.entries.remove(slot(handle));
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        self.entries.iter().map(|(_, (handle, value))| (*handle, value))
    }

    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<Handle> {
        self.iter().filter(|(_, value)| wanted(value)).map(|(handle, _)| handle).collect()
    }
}
