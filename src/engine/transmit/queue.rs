//! One peer's transmit queue.

use std::collections::VecDeque;

use super::{
    operation::Operation,
    ordering::{InFlight, Rules, Unanswered},
};
use crate::{
    base::{Error, Fifo, Flags, List, RmaIov, RmaIovs, limits::INJECT_SIZE},
    engine::{handles::Handle, protocol::OpKind},
    mem::TargetBuffer,
};

/// A message that went in one record and waits only for the transport's ticket. An [`Operation`] costs more to make
/// than such a message does to send, so it gets one only when something else has to see it.
#[derive(Clone, Copy, Default)]
pub struct UnackedSend {
    pub ticket: u64,
    pub context: u64,
    pub flags: Flags,
}

/// The same for a short read, or a short atomic that fetches, that has no answer yet.
#[derive(Default)]
pub struct ShortRead {
    pub buffer: TargetBuffer,
    pub context: u64,
    pub flags: Flags,
    pub covers: Unanswered,
    /// Its operation, once it has one. That owns the buffer from then on.
    pub handle: Handle,
    /// The memory that an atomic works on. It means nothing for a read.
    pub changed: RmaIov,
}

/// The part of a queue that is dropped when the link fails.
#[derive(Default)]
pub struct Traffic {
    pub in_flight: InFlight,
    /// The operations that have yet to begin, or to send their last fragment, in order. Ended ones are skipped.
    pub backlog: VecDeque<Handle>,
    /// The first `listed_reads` are operations too.
    pub reads: Fifo<ShortRead>,
    pub listed_reads: usize,
    /// The requests of the last of them, which have yet to go. They are older than all in the backlog.
    pub requests: Vec<[u64; 3]>,
    /// What ended operations had granted.
    pub releasing: Vec<RmaIovs>,
    /// The operations that wait for a ticket of the transport's, and the younger messages that do.
    pub unconfirmed: VecDeque<(u64, Handle)>,
    pub unacked: Fifo<UnackedSend>,
    /// On a connection, the untagged and the tagged sends, which complete in this order.
    pub in_order: [VecDeque<Handle>; 2],
    /// An inject has been turned away while the link was coming up, so no entry will tell of a failure.
    pub deferred_inject: bool,
    /// Whether the last try at an access in mapped memory succeeded.
    pub is_mapping: bool,
}

impl Traffic {
    /// The short reads that are not operations.
    #[inline(always)]
    pub fn unlisted_reads(&self) -> usize {
        self.reads.len() - self.listed_reads
    }

    /// Whether an order or a fence keeps an operation from beginning.
    #[inline]
    pub fn holds_up(&self, rules: Rules, operation: &Operation) -> bool {
        let in_flight = &self.in_flight;
        if operation.has(Flags::FENCE) {
            return in_flight.begun() > 0 || in_flight.has_unanswered_writes();
        }
        // A short write with remote data tells the target of earlier writes, as a send does.
        let is_notice = operation.has(Flags::REMOTE_CQ_DATA) && operation.len() <= INJECT_SIZE;
        !in_flight.is_open()
            && (in_flight.holds_up(rules, operation.kind) || is_notice && in_flight.holds_up(rules, OpKind::Send))
    }

    /// Whether an operation that is held up could begin all the same, as a move of the device's.
    pub fn may_follow_moves(&self, rules: Rules, operation: &Operation) -> bool {
        matches!(operation.kind, OpKind::Write | OpKind::Read)
            && !operation.envelope.flags.intersects(Flags::FENCE | Flags::REMOTE_CQ_DATA)
            && !self.in_flight.holds_up_move(rules, operation.kind)
    }
}

#[derive(Default)]
pub struct Queue {
    /// Linked, with nothing that a new operation has to wait behind. Only then may the quick tier be used.
    pub clear: bool,
    pub traffic: Traffic,
    /// The operations that have not ended, and how many they are.
    pub operations: List,
    pub outstanding: usize,
    /// Those of them that count against `tx_attr.size`: all that need only the peer's progress, and no match.
    pub queued: usize,
    /// Whether we have posted to the peer since the last local flush of all peers, and since the last remote one.
    pub unflushed: [bool; 2],
    /// Why sends or writes that had completed may never have arrived, until a remote flush has said so.
    pub lost_before_flush: Option<Error>,
    /// The same for writes, until a fenced operation has.
    pub lost_before_fence: Option<Error>,
    /// The error that the next inject is refused with.
    pub untold: Option<Error>,
}

impl Queue {
    pub fn is_idle(&self) -> bool {
        self.outstanding + self.traffic.unacked.len() + self.traffic.reads.len() == 0
    }

    /// Whether an operation of the quick tier would be missed by a flush of all peers.
    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.unflushed != [true; 2]
    }
}
