//! What holds for every transmit operation: it ends once, fails only for a cause, and obeys fence and flush.

use super::{FLUSH, OPERATION, World, accesses::Access, node::Entry, requests::SimTransmit};
use crate::{
    base::{Error, Flags, Result, limits::INJECT_SIZE},
    domain::NO_ADDRESS,
    engine::{Envelope, FlushKind},
    mem::Loan,
};

/// The outcome of what was dropped with its node.
const DROPPED: Result = Err(Error::FI_EOTHER);

pub struct Operation {
    pub from: usize,
    pub to: usize,
    pub posted: u64,
    pub request: SimTransmit,
    /// `None` for a message.
    pub access: Option<Access>,
    /// An inject has none until it fails or a flush covers it.
    pub outcome: Option<Result>,
    /// Whether the application has been told that it no longer depends on the sender.
    durable: bool,
    /// By `fi_cancel`, and by a flush.
    cancelled: bool,
    flushed: bool,
    /// The receive that has taken the message, and where in its buffer.
    pub taken: Option<(usize, usize)>,
}

impl Operation {
    pub fn has(&self, flags: Flags) -> bool {
        self.request.envelope.flags.intersects(flags)
    }

    /// Whether `fi_cancel` has ended it, which means that it has had no effect.
    pub fn was_withdrawn(&self) -> bool {
        self.outcome == Some(Err(Error::FI_ECANCELED)) && !self.flushed
    }
}

pub struct Flushing {
    from: usize,
    to: Option<usize>,
    kind: FlushKind,
    /// The operations before it.
    end: usize,
    ended: bool,
}

impl Flushing {
    fn covers(&self, from: usize, to: usize) -> bool {
        self.from == from && self.to.is_none_or(|peer| peer == to)
    }
}

impl World<'_> {
    pub(super) fn payload(&self, number: usize, len: usize) -> &[u8] {
        &self.noise[number * 97..][..len]
    }

    /// A buffer with the next operation's payload.
    pub(super) fn filled(&mut self, len: usize) -> Loan {
        let buffer = self.arena.scatter(&mut self.rng, len);
        buffer.target().unwrap().write(0, self.payload(self.operations.len(), len).into());
        buffer
    }

    /// The next operation's envelope, with any flags that go with its kind.
    pub(super) fn envelope(&mut self, to: usize, mut flags: Flags, len: usize) -> Envelope {
        let levels = [Flags::empty(), Flags::INJECT_COMPLETE, Flags::DELIVERY_COMPLETE, Flags::MATCH_COMPLETE];
        let injects = len <= INJECT_SIZE && !flags.contains(Flags::READ) && self.rng.u8(..4) == 0;
        flags |= if injects { Flags::INJECT } else { Flags::REPORTABLE };
        flags |= levels.get(self.rng.usize(..8)).copied().unwrap_or(Flags::TRANSMIT_COMPLETE);
        flags.set(Flags::FENCE, self.rng.u8(..16) == 0);
        let number = self.operations.len() as u64;
        Envelope { destination: to as u64, context: OPERATION | number, flags, tag: 0, data: number }
    }

    /// Says whether the operation was accepted.
    pub(super) fn post(&mut self, from: usize, request: SimTransmit, access: Option<Access>) -> bool {
        let (to, flags) = (request.envelope.destination as usize, request.envelope.flags);
        let posted = request.post(&mut self.nodes[from].engine);
        trace!(
            "    {:x} {flags:?} of {} at {:?}: {posted:?}",
            request.envelope.context,
            request.len(),
            request.remote.words()
        );
        match posted {
            Ok(()) => {
                let (posted, outcome, durable, cancelled, taken) = (self.now(), None, false, false, None);
                self.operations.push(Operation {
                    from,
                    to,
                    posted,
                    request: request.clone(),
                    access,
                    outcome,
                    durable,
                    cancelled,
                    flushed: false,
                    taken,
                });
                if flags.contains(Flags::INJECT) {
                    self.free_buffers(&request);
                }
            }
            Err(Error::FI_EAGAIN) => self.note("no room"),
            Err(error) => panic!("refused with {error:?}, though {to} is there"),
        }
        posted.is_ok()
    }

    fn free_buffers(&mut self, request: &SimTransmit) {
        self.give_back(request.buffer.clone());
        for operands in request.operands.iter() {
            self.give_back(operands.values.clone());
            self.give_back(operands.compare.clone());
        }
    }

    /// Whether an operation has certainly reached its target, or will.
    pub(super) fn is_sure(&self, operation: &Operation) -> bool {
        let (network, &Operation { from, to, posted, .. }) = (self.network.borrow(), operation);
        let lost = network.lost[from][to] >= posted || !operation.durable && network.dropped[from][to] >= posted;
        operation.outcome == Some(Ok(())) && !lost
    }

    /// The operations to the same peer that were posted before one.
    pub(super) fn before(&self, number: usize) -> impl DoubleEndedIterator<Item = (usize, &Operation)> {
        let Operation { from, to, .. } = self.operations[number];
        self.operations[..number].iter().enumerate().filter(move |(_, other)| (other.from, other.to) == (from, to))
    }

    pub(super) fn on_transmitted(&mut self, number: usize, (completion, outcome, _): Entry) {
        let operation = &mut self.operations[number];
        assert_eq!(operation.outcome.replace(outcome), None, "{number:x} has ended twice");
        operation.durable = !operation.has(Flags::INJECT_COMPLETE);
        let operation @ &Operation { from, to, posted, .. } = &self.operations[number];
        let request = operation.request.clone();
        assert!(request.envelope.flags.contains(completion.flags) && !completion.flags.is_empty());
        match outcome {
            Ok(()) => assert!(operation.has(Flags::REPORTABLE)),
            Err(Error::FI_ECANCELED) => assert!(operation.cancelled || operation.flushed),
            Err(Error::FI_EACCES) => assert!(operation.access.as_ref().is_some_and(|access| !self.is_allowed(access))),
            // A fence also fails for the writes that an earlier link may have lost.
            Err(Error::FI_ECONNRESET) if operation.has(Flags::FENCE) => {
                assert!(self.network.borrow().broken[from][to] > 0)
            }
            Err(Error::FI_ECONNRESET) => assert!(self.network.borrow().broken[from][to] >= posted),
            Err(error) => panic!("{number:x} has failed with {error:?}"),
        }
        if outcome.is_ok() && operation.has(Flags::FENCE) {
            // A close drops the sends that wait for their match.
            let is_dropped = |other: &Operation| self.is_closing && other.has(Flags::SEND);
            let has_ended =
                |other: &Operation| other.outcome.is_some() || other.has(Flags::INJECT) || is_dropped(other);
            assert!(self.before(number).all(|(_, other)| has_ended(other)));
        }
        match (outcome, operation.access.is_some()) {
            (Ok(()), true) => self.on_accessed(number),
            (Err(Error::FI_ECANCELED), false) if !operation.flushed => self.note("send cancelled"),
            (Ok(()), false) => assert!(!operation.has(Flags::MATCH_COMPLETE) || operation.taken.is_some()),
            (Err(Error::FI_ECANCELED), _) => self.note("operation cancelled"),
            (Err(Error::FI_EACCES), _) => self.note("access refused"),
            (Err(_), _) => self.note("operation failed"),
        }
        self.free_buffers(&request);
    }

    pub(super) fn cancel_operation(&mut self, node: usize) {
        // Later operations may count on a fence.
        let waits = |other: &&mut Operation| other.from == node && other.outcome.is_none() && !other.has(Flags::FENCE);
        let mut waiting = self.operations.iter_mut().rev().filter(waits);
        if let Some(operation) = waiting.nth(self.rng.usize(..4)) {
            operation.cancelled = true;
            self.nodes[node].engine.cancel(operation.request.envelope.context);
        }
    }

    pub(super) fn flush(&mut self, from: usize, peer: usize, kind: FlushKind) {
        let (to, number) = (Some(peer).filter(|_| self.rng.u8(..4) > 0), self.flushes.len());
        let destination = to.map_or(NO_ADDRESS, |to| to as u64);
        trace!("    {number:x} {kind:?} to {to:?}");
        self.nodes[from].engine.flush(destination, kind, FLUSH | number as u64).unwrap();
        let flush = Flushing { from, to, kind, end: self.operations.len(), ended: false };
        for operation in self.operations.iter_mut().filter(|other| flush.covers(other.from, other.to)) {
            operation.flushed |= kind == FlushKind::Cancel;
        }
        self.flushes.push(flush);
        self.collect(from);
        assert!(kind != FlushKind::Cancel || self.flushes[number].ended, "a cancel waits");
    }

    pub(super) fn on_flushed(&mut self, number: usize, outcome: Result) {
        assert!(!std::mem::replace(&mut self.flushes[number].ended, true) && (outcome.is_ok() || self.troubled));
        let (earlier, flush @ &Flushing { kind, end, .. }) = (&self.flushes[..number], &self.flushes[number]);
        let born = self.nodes[flush.from].born;
        for index in 0..end {
            let operation = &mut self.operations[index];
            if !flush.covers(operation.from, operation.to) || operation.posted < born {
                continue;
            }
            assert!(operation.outcome.is_some() || operation.has(Flags::INJECT), "a flush has passed {index:x}");
            operation.outcome.get_or_insert(Ok(()));
            // A loss is reported once, perhaps to an earlier flush.
            let is_first = !earlier.iter().any(|other| {
                other.kind == FlushKind::Remote && other.end > index && other.covers(operation.from, operation.to)
            });
            if kind == FlushKind::Remote && outcome.is_ok() && is_first && self.check_visible(index) {
                *self.tally.entry("visible after a flush").or_default() += 1;
            }
        }
    }

    pub(super) fn note_injects_sent(&mut self, node: usize) {
        for operation in
            self.operations.iter_mut().filter(|it| it.from == node && it.has(Flags::INJECT) && it.access.is_none())
        {
            if operation.outcome.is_none() {
                operation.outcome = Some(Ok(()));
                *self.tally.entry("inject outlives its sender").or_default() += 1;
            }
        }
    }

    pub(super) fn drop_operations(&mut self, node: usize) {
        for operation in self.operations.iter_mut().filter(|operation| operation.from == node) {
            operation.outcome.get_or_insert(DROPPED);
        }
        for flush in self.flushes.iter_mut().filter(|flush| flush.from == node) {
            flush.ended = true;
        }
    }

    pub(super) fn check_operations(&mut self) {
        assert!(self.flushes.iter().all(|flush| flush.ended), "a flush never ends");
        for (number, operation) in self.operations.iter_mut().enumerate() {
            assert!(operation.outcome.is_some() || operation.has(Flags::INJECT), "{number:x} never ends");
            operation.outcome.get_or_insert(Ok(()));
        }
    }
}
