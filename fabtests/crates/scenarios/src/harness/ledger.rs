//! The account of one endpoint's operations. It fails the scenario when one ends twice or was never posted.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::fabric::{Buffer, Entry, FI_MULTI_RECV};

/// An operation, by its context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Op(pub u64);

impl Op {
    /// Stands for entries that belong to no local operation, such as remote CQ data.
    pub const REMOTE: Self = Self(0);

    /// No context is used twice, and none is a valid pointer.
    pub fn fresh() -> Self {
        Batch::new(1).op(0)
    }

    /// A context that the provider may write to, as `FI_CLAIM` needs.
    pub fn with_storage() -> Self {
        Self(Box::into_raw(Box::new([0u64; 8])) as u64)
    }
}

/// Consecutive contexts, which unlike a list can be handed to another process.
#[derive(Clone, Copy)]
pub struct Batch {
    pub first: u64,
    pub count: u64,
}

impl Batch {
    pub fn new(count: u64) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0x0BAD << 48);
        Self { first: NEXT.fetch_add(count, Ordering::Relaxed), count }
    }

    pub fn op(self, number: u64) -> Op {
        Op(self.first + number)
    }

    pub fn ops(self) -> impl Iterator<Item = Op> {
        (0..self.count).map(move |number| self.op(number))
    }
}

/// A completion, with the buffers of its operation.
pub struct Done {
    pub entry: Entry,
    pub buffers: Vec<Buffer>,
    /// Its place among the queue's entries.
    pub position: u64,
}

impl std::ops::Deref for Done {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.entry
    }
}

impl Done {
    pub fn ok(self) -> Self {
        assert!(self.error.is_none(), "the operation failed: {:?}", self.entry);
        self
    }

    pub fn memory(&self) -> Buffer {
        Buffer::gather(&self.buffers)
    }

    /// Checks that the operation brought exactly this payload, and wrote nothing behind it.
    pub fn holds(self, len: usize, seed: u64) -> Self {
        let (memory, done) = (self.memory(), self.ok());
        assert_eq!(done.len, len, "the length in {:?}", done.entry);
        memory.part(0, len).assert_holds(seed);
        assert!(memory.rest(len).is_blank(), "bytes behind a message of {len} changed");
        done
    }
}

struct Open {
    buffers: Vec<Buffer>,
    multi_recv: bool,
}

#[derive(Default)]
pub struct Ledger {
    open: HashMap<Op, Open>,
    done: BTreeMap<(Op, u64), Done>,
    entries: u64,
}

impl Ledger {
    pub fn open(&mut self, op: Op, buffers: Vec<Buffer>, multi_recv: bool) {
        assert!(self.open.insert(op, Open { buffers, multi_recv }).is_none());
    }

    pub fn refused(&mut self, op: Op) {
        assert!(self.open.remove(&op).is_some(), "an operation was refused and also completed");
    }

    pub fn record(&mut self, entry: Entry) {
        let op = Op(entry.context);
        let buffers = match self.open.get(&op) {
            Some(open) if open.multi_recv && entry.flags & FI_MULTI_RECV == 0 => open.buffers.clone(),
            Some(_) => self.open.remove(&op).unwrap().buffers,
            None if op == Op::REMOTE => Vec::new(),
            None => panic!("an entry for an operation that has ended or was never accepted: {entry:?}"),
        };
        self.entries += 1;
        self.done.insert((op, self.entries), Done { entry, buffers, position: self.entries });
    }

    fn first_entry(&self, op: Op) -> Option<(Op, u64)> {
        self.done.range((op, 0)..=(op, u64::MAX)).next().map(|(&key, _)| key)
    }

    pub fn has_entry(&self, op: Op) -> bool {
        self.first_entry(op).is_some()
    }

    pub fn take(&mut self, op: Op) -> Option<Done> {
        self.done.remove(&self.first_entry(op)?)
    }

    pub fn take_all(&mut self) -> Vec<Done> {
        std::mem::take(&mut self.done).into_values().collect()
    }

    pub fn buffers(&self, op: Op) -> Option<Vec<Buffer>> {
        self.open.get(&op).map(|open| open.buffers.clone())
    }

    pub fn is_settled(&self) -> bool {
        self.open.is_empty()
    }
}
