//! RMA and atomics, against a plain array to which the operations are applied in the order of posting.
//!
//! Each initiator has a region of its own at each target, and posts nothing whose outcome the manual leaves open.

use std::{ops::Range, sync::Arc};

use super::{
    World,
    network::{NODES, bytes},
    node::POISON,
    operations::Operation,
};
use crate::{
    base::{Flags, Order, Piece, Pieces, limits::INJECT_SIZE},
    domain::{Completion, Region},
    engine::{Operands, Transmit},
    mem::{
        Buffer,
        atomic::{Atomic, Family, Op},
    },
    sys::FI_UINT64,
};

/// The words in a region.
const WORDS: usize = 4096;

pub struct Area {
    from: usize,
    to: usize,
    memory: Buffer,
    /// `None` once it is closed.
    region: Option<Arc<Region>>,
}

pub struct Access {
    area: usize,
    /// Whether its key and its bounds are right.
    valid: bool,
    /// Indices of words.
    ranges: [Range<usize>; 2],
    /// `Op::Read` and `Op::Write` stand for RMA too.
    op: Op,
    fetched: Option<Vec<u64>>,
    announced: bool,
}

impl Access {
    fn words(&self) -> impl Iterator<Item = usize> {
        self.ranges.clone().into_iter().flatten()
    }

    fn overlaps(&self, other: &Self) -> bool {
        let meets = |one: &Range<usize>| other.ranges.iter().any(|two| one.start.max(two.start) < one.end.min(two.end));
        self.area == other.area && self.ranges.iter().any(meets)
    }
}

fn words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect()
}

impl World<'_> {
    pub(super) fn is_ordered(&self) -> bool {
        self.config.order != Order::FREE
    }

    pub(super) fn is_allowed(&self, access: &Access) -> bool {
        access.valid && self.areas[access.area].region.is_some()
    }

    fn area(&self, from: usize, to: usize) -> usize {
        self.areas.iter().rposition(|area| (area.from, area.to) == (from, to)).unwrap()
    }

    pub(super) fn open_areas(&mut self, to: usize) {
        for from in 0..NODES {
            let memory = self.arena.take(8 * WORDS);
            self.areas.push(Area { from, to, memory, region: Some(self.nodes[to].register(memory, from as u64)) });
        }
    }

    pub(super) fn close_area(&mut self, from: usize, to: usize) {
        let area = self.area(from, to);
        if let Some(region) = self.areas[area].region.take() {
            self.nodes[to].close_region(&region);
            self.give_back(self.areas[area].memory);
        }
    }

    pub(super) fn drop_areas(&mut self, to: usize) {
        self.areas.iter_mut().filter(|area| area.to == to).for_each(|area| area.region = None);
    }

    pub(super) fn access(&mut self, from: usize, to: usize, valid: bool) {
        let (op, family) = match self.rng.u8(..12) {
            0 => (Op::Sum, Some(Family::Base)),
            1 => (Op::Sum, Some(Family::Fetch)),
            2 => (Op::SwapUnequal, Some(Family::Compare)),
            3 => (Op::Read, Some(Family::Fetch)),
            4..7 => (Op::Read, None),
            _ => (Op::Write, None),
        };
        let count =
            if family.is_some() || self.rng.bool() { self.rng.usize(1..100) } else { self.rng.usize(500..1800) };
        let (start, split) = (self.rng.usize(..WORDS - count - 8), self.rng.usize(1..=4 * count).min(count));
        let ranges = [start..start + split, start + split + 8..start + count + 8];
        let mut pieces: Vec<_> = (ranges.iter().filter(|range| !range.is_empty()))
            .map(|range| Piece { address: 8 * range.start as u64, len: 8 * range.len() as u64, key: from as u64 })
            .collect();
        match pieces.last_mut().filter(|_| !valid) {
            Some(piece) if self.rng.bool() => piece.key += 100,
            Some(piece) => piece.address = 8 * WORDS as u64 + 1 - piece.len,
            None => {}
        }

        let (len, fetches) = (8 * count, op == Op::Read || family.is_some_and(|family| family != Family::Base));
        let mut flags = if family.is_some() { Flags::ATOMIC } else { Flags::RMA };
        flags |= if fetches { Flags::READ } else { Flags::WRITE };
        flags.set(Flags::REMOTE_CQ_DATA, !fetches && self.rng.u8(..8) == 0);
        let envelope = self.envelope(to, flags, len);
        let access = Access { area: self.area(from, to), valid, ranges, op, fetched: None, announced: false };
        let races = |other: &Operation| {
            let conflicts = |theirs: &Access| theirs.overlaps(&access) && (theirs.op, op) != (Op::Read, Op::Read);
            let both_atomic = family.is_some() && other.has(Flags::ATOMIC);
            other.outcome.is_none() && !both_atomic && other.access.as_ref().is_some_and(conflicts)
        };
        if !self.is_ordered() && !envelope.flags.contains(Flags::FENCE) && self.operations.iter().any(races) {
            return;
        }

        let operands = family.map(|family| Operands {
            atomic: Atomic::new(family, FI_UINT64, op as u32).unwrap(),
            family,
            values: self.filled(if op == Op::Read { 0 } else { len }),
            compare: self.arena.take(if family == Family::Compare { len } else { 0 }),
        });
        let buffer = match fetches {
            true => self.arena.scatter(&mut self.rng, len),
            false => self.filled(if family.is_some() { 0 } else { len }),
        };
        self.post(
            from,
            Transmit { envelope, buffer, remote: Pieces::collect(pieces).unwrap(), operands },
            Some(access),
        );
    }

    /// Checks that a write is in the target's memory. `false` if that cannot be told.
    pub(super) fn check_visible(&self, number: usize) -> bool {
        let operation = &self.operations[number];
        let Some(access) = operation.access.as_ref().filter(|access| access.op == Op::Write) else { return false };
        let mut later = self.operations[number + 1..].iter().filter_map(|other| other.access.as_ref());
        if operation.outcome.is_some_and(|outcome| outcome.is_err())
            || !self.is_allowed(access)
            || later.any(|other| other.op != Op::Read && other.overlaps(access))
        {
            return false;
        }
        let memory = self.areas[access.area].memory;
        let found = access.ranges.clone().map(|range| bytes(&memory.slice(8 * range.start, 8 * range.len()))).concat();
        assert!(found == self.payload(number, found.len()), "write {number:x} is not visible");
        true
    }

    /// The same for the last few writes that an operation has to follow.
    pub(super) fn check_writes_before(&self, number: usize) -> bool {
        let earlier = self.before(number).rev().take(8);
        earlier.filter(|&(index, other)| self.is_sure(other) && self.check_visible(index)).count() > 0
    }

    pub(super) fn on_accessed(&mut self, number: usize) {
        let operation = &mut self.operations[number];
        let fetched = operation.has(Flags::READ).then(|| words(&bytes(&operation.request.buffer)));
        operation.access.as_mut().unwrap().fetched = fetched;
        if operation.has(Flags::DELIVERY_COMPLETE) && self.check_visible(number) {
            self.note("visible on delivery");
        }
    }

    pub(super) fn on_remote_data(&mut self, completion: Completion) {
        let (number, operation) = (completion.data as usize, &mut self.operations[completion.data as usize]);
        assert!(operation.has(Flags::REMOTE_CQ_DATA) && completion.flags.contains(Flags::REMOTE_WRITE));
        assert_eq!((completion.len, completion.source), (operation.request.len(), operation.from as u64));
        assert!(!std::mem::replace(&mut operation.access.as_mut().unwrap().announced, true));
        self.check_visible(number);
        self.note("remote data");
    }

    pub(super) fn check_areas(&mut self) {
        let poison = u64::from_ne_bytes([POISON; 8]);
        // `None` is a word that a failed operation may have changed.
        let mut models = vec![vec![Some(poison); WORDS]; self.areas.len()];
        let mut checked = [false; 2];
        for (number, operation) in self.operations.iter().enumerate() {
            let Some(access) = &operation.access else { continue };
            if !access.valid {
                assert!(operation.outcome != Some(Ok(())), "{number:x} should have been refused");
                continue;
            }
            let (model, len) = (&mut models[access.area], operation.request.len());
            let sure = self.is_sure(operation);
            let owed = sure && self.is_allowed(access) && operation.has(Flags::REMOTE_CQ_DATA);
            assert!(access.announced || !owed, "the remote data of {number:x} is lost");
            for (index, found) in access.words().zip(access.fetched.iter().flatten()) {
                assert!(model[index].is_none_or(|word| word == *found), "{number:x} has fetched a wrong word {index}");
                checked[usize::from(len > INJECT_SIZE)] |= model[index].is_some_and(|word| word != poison);
            }
            for (index, operand) in access.words().zip(words(self.payload(number, len))) {
                model[index] = match access.op {
                    Op::Read => break,
                    _ if !sure => None,
                    Op::Write => Some(operand),
                    Op::Sum => model[index].map(|word| word.wrapping_add(operand)),
                    _ => model[index].map(|word| if word == poison { word } else { operand }),
                };
            }
        }
        for (area, model) in self.areas.iter().zip(models).filter(|(area, _)| area.region.is_some()) {
            let found = words(&bytes(&area.memory));
            let wrong = (0..WORDS).find(|&index| model[index].is_some_and(|word| word != found[index]));
            assert_eq!(wrong, None, "a wrong word in the region of {} for {}", area.to, area.from);
        }
        ["small fetch", "large fetch"]
            .into_iter()
            .zip(checked)
            .filter(|seen| seen.1)
            .for_each(|seen| self.note(seen.0));
    }
}
