//! A hash table of slots, in arrival order, for one shape of receive.

use hashbrown::{HashMap, hash_map::Entry};

use super::{Label, Pattern};
use crate::base::{List, ListNodes, PeerId};

/// The parts of a label that a receive looks at.
#[derive(Clone, Copy, Eq, PartialEq)]
pub struct Shape {
    ignore: u64,
    directed: bool,
}

impl Shape {
    pub fn of(pattern: &Pattern) -> Self {
        Self { ignore: pattern.ignore, directed: pattern.label.source != PeerId::ANY }
    }

    fn key(self, label: Label) -> Label {
        Label { tag: label.tag & !self.ignore, source: if self.directed { label.source } else { PeerId::ANY } }
    }
}

pub struct TagIndex {
    pub shape: Shape,
    lists: HashMap<Label, List>,
}

impl TagIndex {
    pub fn new(shape: Shape) -> Self {
        Self { shape, lists: HashMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.lists.is_empty()
    }

    pub fn push(&mut self, links: &mut ListNodes, label: Label, slot: usize) {
        links.push(self.lists.entry(self.shape.key(label)).or_default(), slot);
    }

    pub fn remove(&mut self, links: &mut ListNodes, label: Label, slot: usize) {
        if let Entry::Occupied(mut list) = self.lists.entry(self.shape.key(label)) {
            links.remove(list.get_mut(), slot);
            if list.get().is_empty() {
                list.remove();
            }
        }
    }

    pub fn first(&self, label: Label) -> Option<usize> {
        self.lists.get(&self.shape.key(label))?.first()
    }
}
