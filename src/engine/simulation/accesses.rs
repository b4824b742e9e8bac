//! RMA and atomics, against a plain array to which the operations are applied in the order of posting.
//!
//! Each initiator has memory of its own at each target, behind two regions with different addresses. Receives lie in it
//! too. It posts nothing whose outcome the manual leaves open.

use std::{ops::Range, sync::Arc};

use super::{
    LANDING, World,
    network::{NODES, bytes},
    node::{Entry, POISON},
    operations::Operation,
    requests::{SimOperands, SimReceive, SimTransmit},
};
use crate::{
    base::{Error, Flags, Order, Result, RmaIov, RmaIovs, limits::INJECT_SIZE},
    domain::{Completion, Region},
    mem::{
        Loan,
        atomic::{Atomic, Family, Op},
    },
    sys::FI_UINT64,
};

/// The words in a region.
const WORDS: usize = 4096;
/// The RMA address of each of an area's regions, and what its key has on top of the initiator's number.
const VIEWS: [(u64, u64); 2] = [(0, 0), (1 << 20, 10)];
/// In the tag of a send into an area. No other receive matches it, but those at the end of a run.
const INTO_AREA: u64 = 1 << 8;

pub struct Area {
    from: usize,
    to: usize,
    memory: Loan,
    /// `None` once it is closed.
    region: Option<[Arc<Region>; 2]>,
}

impl Area {
    fn joins(&self, operation: &Operation) -> bool {
        (self.from, self.to) == (operation.from, operation.to)
    }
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
    /// Whether the target has had its remote data, or for a send, the end of its receive.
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

/// Whether the manual has an operation take effect after an earlier one, by the flags that they were posted with.
fn is_ordered(order: Order, later: Flags, earlier: Flags) -> bool {
    // Each is the generic bit, then RMA's, for a later send, write and read after an earlier send, write and read.
    let none = Order::empty();
    let bits = [
        [(none, none), (Order::all(), none), (Order::SAR, none)],
        [(Order::WAS, none), (Order::WAW, Order::RMA_WAW), (Order::WAR, Order::RMA_WAR)],
        [(Order::RAS, none), (Order::RAW, Order::RMA_RAW), (Order::RAR, Order::RMA_RAR)],
    ];
    let kinds = |flags: Flags| match () {
        _ if flags.contains(Flags::SEND) => 0..1,
        _ if flags.contains(Flags::ATOMIC) => 1..3,
        _ if flags.contains(Flags::WRITE) => 1..2,
        _ => 2..3,
    };
    let both = later & earlier;
    let is_kept = |(generic, rma): (Order, Order)| {
        generic == Order::all() || order.intersects(generic) || both.contains(Flags::RMA) && order.intersects(rma)
    };
    both.contains(Flags::ATOMIC) || kinds(later).all(|row| kinds(earlier).all(|column| is_kept(bits[row][column])))
}

impl World<'_> {
    pub(super) fn is_allowed(&self, access: &Access) -> bool {
        access.valid && self.areas[access.area].region.is_some()
    }

    fn area(&self, from: usize, to: usize) -> usize {
        self.areas.iter().rposition(|area| (area.from, area.to) == (from, to)).unwrap()
    }

    pub(super) fn open_areas(&mut self, to: usize) {
        for from in 0..NODES {
            let memory = self.arena.take(8 * WORDS);
            let regions = VIEWS.map(|(base, key)| self.nodes[to].register(&memory, base, key + from as u64));
            self.areas.push(Area { from, to, memory, region: Some(regions) });
        }
    }

    pub(super) fn close_area(&mut self, from: usize, to: usize) {
        let area = self.area(from, to);
        // A close executes what has arrived. A write that loses the race against it has to be reported instead.
        let (drains, completed) =
            (self.rng.bool(), Vec::from_iter(self.operations.iter().map(|it| it.outcome.is_some())));
        if drains {
            self.nodes[to].engine.progress_thoroughly();
            self.collect(to);
        }
        let mut is_landing = false;
        for (number, operation) in self.operations.iter().enumerate() {
            let Some(access) = operation.access.as_ref().filter(|access| access.area == area) else { continue };
            if operation.has(Flags::SEND) {
                is_landing |= !access.announced;
            } else if operation.outcome == Some(Ok(()))
                && operation.has(Flags::REPORTABLE)
                && self.is_visible(number) == Some(false)
            {
                self.lost_writes.push((number, drains && completed[number]));
            }
        }
        if let Some(regions) = self.areas[area].region.take() {
            regions.iter().for_each(|region| self.nodes[to].close_region(region));
            if !is_landing {
                self.give_back(self.areas[area].memory.clone());
            }
        }
    }

    pub(super) fn on_write_lost(&mut self, node: usize, (completion, outcome, _): Entry) {
        assert_eq!((completion.flags, outcome), (Flags::RMA | Flags::WRITE, Err(Error::FI_EACCES)));
        assert!(self.areas.iter().any(|area| area.from == node && area.region.is_none()));
        self.refusals[node] += 1;
        self.note("completed write refused");
    }

    /// Whether the outcome would be open, since an earlier operation on the same words may not have taken effect.
    fn races(&self, access: &Access, flags: Flags) -> bool {
        let Area { from, to, .. } = self.areas[access.area];
        let mut fenced = flags.contains(Flags::FENCE);
        let earlier = self.operations.iter().rev().filter(|other| (other.from, other.to) == (from, to));
        let is_fence = |other: &Operation| other.has(Flags::FENCE) && other.outcome != Some(Err(Error::FI_ECANCELED));
        for other in earlier.take_while(|other| !std::mem::replace(&mut fenced, is_fence(other))) {
            let Some(theirs) = &other.access else { continue };
            let has_ended = if other.has(Flags::SEND) { theirs.announced } else { other.outcome.is_some() };
            let conflicts = theirs.overlaps(access) && (theirs.op, access.op) != (Op::Read, Op::Read);
            if conflicts && !has_ended && !is_ordered(self.config.order, flags, other.request.envelope.flags) {
                return true;
            }
        }
        false
    }

    pub(super) fn land(&mut self, from: usize, to: usize) {
        let count = if self.rng.bool() { self.rng.usize(1..100) } else { self.rng.usize(500..2500) };
        let (start, area, number) =
            (self.rng.usize(..WORDS - count), self.area(from, to), self.operations.len() as u64);
        let mut envelope = self.envelope(to, Flags::SEND | Flags::TAGGED, 8 * count);
        envelope.tag = number << 32 | INTO_AREA;
        let ranges = [start..start + count, 0..0];
        let access = Access { area, valid: true, ranges, op: Op::Write, fetched: None, announced: false };
        if self.areas[area].region.is_none() || self.races(&access, envelope.flags) {
            return;
        }
        let (context, buffer) = (LANDING | number, self.areas[area].memory.slice(8 * start, 8 * count));
        let (source, flags) = (from as u64, Flags::TAGGED | Flags::REPORTABLE);
        self.receive_at(to, &SimReceive { source, context, flags, tag: envelope.tag, ignore: 0, buffer });
        self.collect(to);
        let request = SimTransmit { envelope, buffer: self.filled(8 * count), ..SimTransmit::default() };
        if !self.post(from, request, Some(access)) {
            self.cancel_at(to, context);
            self.collect(to);
        }
    }

    pub(super) fn on_landed(&mut self, number: usize, outcome: Result) {
        // A send that was refused has no number.
        let Some(operation) = self.operations.get_mut(number) else { return };
        operation.access.as_mut().unwrap().announced = true;
        if outcome.is_ok() && self.check_visible(number) {
            self.note("send inside a region");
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
        let (base, key) = VIEWS[usize::from(self.rng.u8(..4) == 0)];
        let mut pieces: Vec<_> = (ranges.iter().filter(|range| !range.is_empty()))
            .map(|range| RmaIov {
                address: base + 8 * range.start as u64,
                len: 8 * range.len() as u64,
                key: key + from as u64,
            })
            .collect();
        match pieces.last_mut().filter(|_| !valid) {
            Some(piece) if self.rng.bool() => piece.key += 100,
            Some(piece) => piece.address = base + 8 * WORDS as u64 + 1 - piece.len,
            None => {}
        }

        let (len, fetches) = (8 * count, op == Op::Read || family.is_some_and(|family| family != Family::Base));
        let mut flags = if family.is_some() { Flags::ATOMIC } else { Flags::RMA };
        flags |= if fetches { Flags::READ } else { Flags::WRITE };
        flags.set(Flags::REMOTE_CQ_DATA, !fetches && self.rng.u8(..8) == 0);
        let envelope = self.envelope(to, flags, len);
        let access = Access { area: self.area(from, to), valid, ranges, op, fetched: None, announced: false };
        if self.races(&access, envelope.flags) {
            return;
        }

        let operands = family.map(|family| SimOperands {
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
            SimTransmit { envelope, buffer, remote: RmaIovs::collect(pieces).unwrap(), operands },
            Some(access),
        );
    }

    /// Checks that a write is in the target's memory. `false` if that cannot be told.
    pub(super) fn check_visible(&self, number: usize) -> bool {
        self.is_visible(number).inspect(|&is_visible| assert!(is_visible, "write {number:x} is not visible")).is_some()
    }

    fn is_visible(&self, number: usize) -> Option<bool> {
        let operation = &self.operations[number];
        let access = operation.access.as_ref().filter(|access| access.op == Op::Write)?;
        let mut later = self.operations[number + 1..].iter().filter_map(|other| other.access.as_ref());
        if operation.outcome.is_some_and(|outcome| outcome.is_err())
            || !self.is_allowed(access)
            || later.any(|other| other.op != Op::Read && other.overlaps(access))
        {
            return None;
        }
        let memory = &self.areas[access.area].memory;
        let found = access.ranges.clone().map(|range| bytes(&memory.slice(8 * range.start, 8 * range.len()))).concat();
        Some(found == self.payload(number, found.len()))
    }

    /// The same for the last few writes that a message has to follow.
    pub(super) fn check_writes_before(&self, number: usize) -> bool {
        let is_fenced = self.operations[number].has(Flags::FENCE);
        let earlier = self.before(number).rev().filter(|(_, other)| is_fenced || !other.has(Flags::SEND)).take(8);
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
        for &(number, drains) in &self.lost_writes {
            let operation @ &Operation { from, to, posted, .. } = &self.operations[number];
            assert!(!drains || !self.is_sure(operation), "the close has not executed write {number:x}");
            let could_hear = self.network.borrow().broken[from][to] < posted;
            assert!(self.refusals[from] > 0 || !could_hear, "a write is lost with no error");
        }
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
            if self.network.borrow().retirements > 0 {
                // What had not begun when its link was retired goes to whoever has the name at the next dial.
                let later = (access.area + 1..self.areas.len()).filter(|&area| self.areas[area].joins(operation));
                later.for_each(|area| access.words().for_each(|index| models[area][index] = None));
            }
            let (model, len) = (&mut models[access.area], operation.request.len());
            let sure = self.is_sure(operation);
            let owed = sure && self.is_allowed(access) && operation.has(Flags::REMOTE_CQ_DATA | Flags::SEND);
            assert!(access.announced || !owed, "the target never hears of {number:x}");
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
