//! Receives that wait for a message. They are indexed only once a message has had to search among them.

use std::mem::offset_of;

use slab::Slab;

use super::{
    Label, Pattern, SCAN,
    index::{Shape, TagIndex},
};
use crate::{
    base::{Fifo, LazyIndex, List, ListNodes, PeerId, status},
    engine::handles::Keyed,
};

/// Empty indices that are kept for their memory.
const SPARE_INDICES: usize = 4;

/// Where a receive is, until the next change.
#[derive(Clone, Copy)]
pub enum Position {
    Fresh(usize),
    Indexed(usize),
}

/// The key of a receive is its context, by which `fi_cancel` names it.
#[derive(Default)]
pub struct PostedQueue<T> {
    /// All younger than those in `indexed`.
    fresh: Fifo<(Pattern, T)>,
    /// With their posting numbers.
    indexed: Slab<(Pattern, T, u64)>,
    /// Those in the order of their posting.
    order: (List, ListNodes),
    indices: Vec<TagIndex>,
    links: ListNodes,
    by_context: LazyIndex<u64>,
    numbered: u64,
}

impl<T: Default + Keyed<Key = u64>> PostedQueue<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.fresh.len() + self.indexed.len()
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, receive: T) {
        self.fresh.push((pattern, receive));
    }

    /// The same for a receive that is to be written in place, unless the queue would have to grow.
    #[inline(always)]
    pub fn push_slot(&mut self, pattern: Pattern) -> Option<&mut T> {
        let slot = self.fresh.try_push_slot()?;
        slot.0 = pattern;
        Some(&mut slot.1)
    }

    /// The oldest fresh receive, if it is the one to match. [`Self::drop_first`] then removes it.
    /// `origin` gives the source as receives name it, where that differs from the label's.
    #[inline(always)]
    pub fn first_if(&self, label: Label, origin: impl FnOnce() -> PeerId) -> Option<&T> {
        let (pattern, receive) = self.fresh.first()?;
        if !pattern.matches(label)
            || !self.indexed.is_empty() && !self.misses_indexed(Label { source: origin(), ..label })
        {
            return None;
        }
        Some(receive)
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
    pub fn find(&mut self, label: Label) -> Option<Position> {
        self.look_up(label).or_else(|| {
            let near = self.fresh.iter().take(SCAN).position(|(pattern, _)| pattern.matches(label));
            if near.is_none() && self.fresh.len() > SCAN {
                self.index_all();
                return self.look_up(label);
            }
            near.map(Position::Fresh)
        })
    }

    #[inline]
    fn look_up(&self, label: Label) -> Option<Position> {
        let firsts = self.indices.iter().filter_map(|index| index.first(label));
        firsts.min_by_key(|&slot| self.indexed[slot].2).map(Position::Indexed)
    }

    #[inline(never)]
    fn index_all(&mut self) {
        while !self.fresh.is_empty() {
            let (pattern, receive) = self.fresh.remove(0);
            let context = receive.key();
            self.numbered += 1;
            let (slot, shape) = (self.indexed.insert((pattern, receive, self.numbered)), Shape::of(&pattern));
            let at = self.indices.iter().position(|index| index.shape == shape).unwrap_or_else(|| {
                self.indices.push(TagIndex::new(shape));
                self.indices.len() - 1
            });
            self.indices[at].push(&mut self.links, pattern.label, slot);
            self.order.1.push(&mut self.order.0, slot);
            self.by_context.add(context, slot);
        }
    }

    /// Takes out a receive that has this context.
    pub fn cancel(&mut self, context: u64) -> Option<T> {
        if self.fresh.len() > SCAN {
            self.index_all();
        }
        let all = self.indexed.iter().take(self.indexed.len()).map(|(slot, entry)| (entry.1.key(), slot));
        let fresh = || self.fresh.iter().position(|(_, receive)| receive.key() == context).map(Position::Fresh);
        let place = self.by_context.find(&context, all).next().map(Position::Indexed).or_else(fresh)?;
        Some(self.remove(place))
    }

    /// Takes out all the receives, oldest first.
    pub fn take_all(&mut self) -> Vec<T> {
        let Self { mut fresh, mut indexed, .. } = std::mem::take(self);
        let mut older: Vec<_> = indexed.drain().collect();
        older.sort_unstable_by_key(|entry| entry.2);
        older.into_iter().map(|entry| entry.1).chain((0..fresh.len()).map(|_| fresh.remove(0).1)).collect()
    }

    /// A number that changes whenever a receive leaves.
    pub fn departures(&self) -> u64 {
        (self.fresh.pops() as u64).wrapping_sub(self.indexed.len() as u64)
    }

    /// Oldest first.
    pub fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        let older = self.order.1.iter(self.order.0).map(|slot| &self.indexed[slot].0);
        older.chain(self.fresh.iter().map(|entry| &entry.0))
    }

    /// Where another process can read the fresh ones, for as long as the queue does not move.
    #[inline]
    pub fn ring(&self) -> status::Ring {
        let fields = [offset_of!(Pattern, label.tag), offset_of!(Pattern, ignore), offset_of!(Pattern, label.source)];
        status::Ring {
            indexed_at: (&raw const self.numbered).expose_provenance() as u64,
            indexed: self.numbered,
            older: self.indexed.len() as u64,
            offsets: fields.map(|field| (offset_of!((Pattern, T), 0) + field) as u64),
            ..self.fresh.ring()
        }
    }

    #[inline]
    pub fn get_mut(&mut self, place: Position) -> &mut T {
        match place {
            Position::Fresh(at) => &mut self.fresh.get_mut(at).1,
            Position::Indexed(slot) => &mut self.indexed[slot].1,
        }
    }

    #[inline]
    pub fn remove(&mut self, place: Position) -> T {
        let slot = match place {
            Position::Fresh(at) => return self.fresh.remove(at).1,
            Position::Indexed(slot) => slot,
        };
        let (pattern, receive, _) = self.indexed.remove(slot);
        self.order.1.remove(&mut self.order.0, slot);
        self.by_context.remove(receive.key(), slot);
        if let Some(at) = self.indices.iter().position(|index| index.shape == Shape::of(&pattern)) {
            self.indices[at].remove(&mut self.links, pattern.label, slot);
            if self.indices[at].is_empty() && self.indices.len() > SPARE_INDICES {
                self.indices.swap_remove(at);
            }
        }
        if self.indexed.is_empty() {
            // A search reads the slots up to the highest in use.
            self.indexed.clear();
        }
        receive
    }
}
