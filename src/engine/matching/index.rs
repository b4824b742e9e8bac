//! Lists of slots in arrival order, and a hash table of them for one shape of receive.

use hashbrown::{HashMap, hash_map::Entry};

use super::{Label, Pattern};
use crate::base::PeerId;

#[derive(Clone, Copy, Default)]
pub struct List {
    first: Option<u32>,
    last: Option<u32>,
}

impl List {
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.first.is_none()
    }
}

/// Each slot's neighbours, as `first` for the earlier and `last` for the later.
#[derive(Default)]
pub struct Links(Vec<List>);

impl Links {
    #[inline]
    pub fn push(&mut self, list: &mut List, slot: usize) {
        if slot >= self.0.len() {
            self.0.resize(slot + 1, List::default());
        }
        self.0[slot] = List { first: list.last, last: None };
        match list.last.replace(slot as u32) {
            Some(earlier) => self.0[earlier as usize].last = list.last,
            None => list.first = list.last,
        }
    }

    #[inline]
    pub fn remove(&mut self, list: &mut List, slot: usize) {
        let List { first: earlier, last: later } = self.0[slot];
        *earlier.map_or(&mut list.first, |earlier| &mut self.0[earlier as usize].last) = later;
        *later.map_or(&mut list.last, |later| &mut self.0[later as usize].first) = earlier;
    }

    #[inline]
    pub fn iter(&self, list: List) -> impl Iterator<Item = usize> {
        std::iter::successors(list.first, |&slot| self.0[slot as usize].last).map(|slot| slot as usize)
    }
}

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

pub struct Index {
    pub shape: Shape,
    lists: HashMap<Label, List>,
}

impl Index {
    pub fn new(shape: Shape) -> Self {
        Self { shape, lists: HashMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.lists.is_empty()
    }

    pub fn push(&mut self, links: &mut Links, label: Label, slot: usize) {
        links.push(self.lists.entry(self.shape.key(label)).or_default(), slot);
    }

    pub fn remove(&mut self, links: &mut Links, label: Label, slot: usize) {
        if let Entry::Occupied(mut list) = self.lists.entry(self.shape.key(label)) {
            links.remove(list.get_mut(), slot);
            if list.get().is_empty() {
                list.remove();
            }
        }
    }

    pub fn first(&self, label: Label) -> Option<usize> {
        self.lists.get(&self.shape.key(label))?.first.map(|slot| slot as usize)
    }
}
