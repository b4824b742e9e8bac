//! Messages that wait for a receive. An index is made when a receive of its shape first has to search.

use slab::Slab;

use super::{
    Label, Pattern, SCAN,
    index::{Shape, TagIndex},
};
use crate::base::{List, ListNodes, limits::IDLE_TABLE};

/// Each index costs every message a hash. Receives of further shapes search one by one.
const MOST_INDICES: usize = 8;

pub struct UnexpectedQueue<T> {
    /// A withdrawn message has no label.
    messages: Slab<(Option<Label>, T)>,
    order: List,
    /// How many are in that list.
    unclaimed: usize,
    links: ListNodes,
    indices: Vec<(TagIndex, ListNodes)>,
}

impl<T> Default for UnexpectedQueue<T> {
    fn default() -> Self {
        Self {
            messages: Slab::new(),
            order: List::default(),
            unclaimed: 0,
            links: ListNodes::default(),
            indices: Vec::new(),
        }
    }
}

impl<T> UnexpectedQueue<T> {
    /// Whether there is nothing to match.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    /// Gives the message's slot, which is good until it is removed.
    #[inline]
    pub fn push(&mut self, label: Label, message: T) -> usize {
        let slot = self.messages.insert((Some(label), message));
        self.links.push(&mut self.order, slot);
        self.unclaimed += 1;
        self.indices.iter_mut().for_each(|(index, links)| index.push(links, label, slot));
        slot
    }

    pub fn unclaimed(&self) -> usize {
        self.unclaimed
    }

    /// Oldest first, without those that are withdrawn.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.links.iter(self.order).map(|slot| self.get(slot))
    }

    fn labels(&self) -> impl Iterator<Item = (usize, Label)> {
        self.links.iter(self.order).filter_map(|slot| Some((slot, self.messages[slot].0?)))
    }

    /// Whether an index shows that nothing matches.
    #[inline(never)]
    pub fn rules_out(&self, pattern: Pattern) -> bool {
        let index = self.indices.iter().find(|(index, _)| index.shape == Shape::of(&pattern));
        index.is_some_and(|(index, _)| index.first(pattern.label).is_none())
    }

    #[inline]
    pub fn find(&mut self, pattern: &Pattern) -> Option<usize> {
        let shape = Shape::of(pattern);
        if let Some((index, _)) = self.indices.iter().find(|(index, _)| index.shape == shape) {
            return index.first(pattern.label);
        }
        let reach = if self.indices.len() < MOST_INDICES { SCAN } else { usize::MAX };
        let (seen, (slot, _)) =
            self.labels().enumerate().find(|&(seen, (_, label))| seen == reach || pattern.matches(label))?;
        if seen < reach { Some(slot) } else { self.index_all(shape).first(pattern.label) }
    }

    #[inline(never)]
    fn index_all(&mut self, shape: Shape) -> &TagIndex {
        let (mut index, mut links) = (TagIndex::new(shape), ListNodes::default());
        self.labels().for_each(|(slot, label)| index.push(&mut links, label, slot));
        self.indices.push((index, links));
        &self.indices[self.indices.len() - 1].0
    }

    #[inline]
    pub fn get_mut(&mut self, slot: usize) -> &mut T {
        &mut self.messages[slot].1
    }

    pub fn get(&self, slot: usize) -> &T {
        &self.messages[slot].1
    }

    /// Withdrawn messages count too.
    #[inline]
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn is_withdrawn(&self, slot: usize) -> bool {
        self.messages[slot].0.is_none()
    }

    /// Keeps a message, but lets no receive match it.
    #[inline]
    pub fn withdraw(&mut self, slot: usize) {
        let Some(label) = self.messages[slot].0.take() else { return };
        self.links.remove(&mut self.order, slot);
        self.unclaimed -= 1;
        if self.order.is_empty() {
            self.indices.clear();
        }
        self.indices.iter_mut().for_each(|(index, links)| index.remove(links, label, slot));
    }

    #[inline]
    pub fn remove(&mut self, slot: usize) -> T {
        self.withdraw(slot);
        let (_, message) = self.messages.remove(slot);
        if self.messages.is_empty() && self.messages.capacity() > IDLE_TABLE {
            *self = Self::default();
        }
        message
    }
}
