//! Receives that wait for a message. They are indexed only once a message has had to search among them.

use slab::Slab;

use super::{
    Label, Pattern, SCAN,
    index::{Index, Links, Shape},
};
use crate::base::{Fifo, PeerId};

/// Empty indices that are kept for their memory.
const SPARE_INDICES: usize = 4;

/// Where a receive is, until the next change.
#[derive(Clone, Copy)]
pub enum Place {
    Fresh(usize),
    Indexed(usize),
}

pub struct Posted<T> {
    /// All younger than those in `indexed`.
    fresh: Fifo<(Pattern, T)>,
    /// With their posting numbers.
    indexed: Slab<(Pattern, T, u64)>,
    indices: Vec<Index>,
    links: Links,
    numbered: u64,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self { fresh: Fifo::default(), indexed: Slab::new(), indices: Vec::new(), links: Links::default(), numbered: 0 }
    }
}

impl<T: Copy + Default> Posted<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.fresh.len() + self.indexed.len()
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, receive: T) {
        self.fresh.push((pattern, receive));
    }

    /// The oldest fresh receive, if it is the one to match. [`Self::drop_first`] then removes it.
    /// `origin` gives the source as receives name it, where that differs from the label's.
    #[inline(always)]
    pub fn first_if(&self, label: Label, origin: impl FnOnce() -> PeerId) -> Option<&T> {
        let (pattern, receive) = self.fresh.first()?;
        let is_oldest = || self.indexed.is_empty() || self.misses_indexed(Label { source: origin(), ..label });
        (pattern.matches(label) && is_oldest()).then_some(receive)
    }

    #[inline(never)]
    fn misses_indexed(&self, label: Label) -> bool {
        self.indices.iter().all(|index| index.first(label).is_none())
    }

    #[inline(always)]
    pub fn drop_first(&mut self) {
        self.fresh.drop_first();
    }

    #[inline]
    pub fn find(&mut self, label: Label) -> Option<Place> {
        self.look_up(label).or_else(|| {
            let near = self.fresh.iter().take(SCAN).position(|(pattern, _)| pattern.matches(label));
            if near.is_none() && self.fresh.len() > SCAN {
                self.index_all();
                return self.look_up(label);
            }
            near.map(Place::Fresh)
        })
    }

    #[inline]
    fn look_up(&self, label: Label) -> Option<Place> {
        let firsts = self.indices.iter().filter_map(|index| index.first(label));
        firsts.min_by_key(|&slot| self.indexed[slot].2).map(Place::Indexed)
    }

    #[inline(never)]
    fn index_all(&mut self) {
        while let Some(&(pattern, receive)) = self.fresh.first() {
            self.fresh.drop_first();
            self.numbered += 1;
            let (slot, shape) = (self.indexed.insert((pattern, receive, self.numbered)), Shape::of(&pattern));
            let at = self.indices.iter().position(|index| index.shape == shape).unwrap_or_else(|| {
                self.indices.push(Index::new(shape));
                self.indices.len() - 1
            });
            self.indices[at].push(&mut self.links, pattern.label, slot);
        }
    }

    /// Finds a receive by something other than its pattern, slowly.
    pub fn search(&self, wanted: impl Fn(&T) -> bool) -> Option<Place> {
        let indexed = self.indexed.iter().find(|(_, (_, receive, _))| wanted(receive));
        let fresh = || self.fresh.iter().position(|(_, receive)| wanted(receive)).map(Place::Fresh);
        indexed.map(|(slot, _)| Place::Indexed(slot)).or_else(fresh)
    }

    pub fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.fresh.iter().map(|entry| &entry.0).chain(self.indexed.iter().map(|(_, entry)| &entry.0))
    }

    #[inline]
    pub fn get_mut(&mut self, place: Place) -> &mut T {
        match place {
            Place::Fresh(at) => &mut self.fresh.get_mut(at).1,
            Place::Indexed(slot) => &mut self.indexed[slot].1,
        }
    }

    #[inline]
    pub fn remove(&mut self, place: Place) -> T {
        let slot = match place {
            Place::Fresh(at) => return self.fresh.remove(at).1,
            Place::Indexed(slot) => slot,
        };
        let (pattern, receive, _) = self.indexed.remove(slot);
        if let Some(at) = self.indices.iter().position(|index| index.shape == Shape::of(&pattern)) {
            self.indices[at].remove(&mut self.links, pattern.label, slot);
            if self.indices[at].is_empty() && self.indices.len() > SPARE_INDICES {
                self.indices.swap_remove(at);
            }
        }
        receive
    }
}
