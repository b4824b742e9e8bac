//! Where the end of an operation goes: completion queues and counters.

use std::sync::Arc;

use crate::{
    base::{Address, Error, Flags, Result},
    domain::{Completion, Completions, Counter, Failure, Side},
};

/// The flags of an operation that its completion repeats.
const KINDS: Flags = Flags::MSG
    .union(Flags::TAGGED)
    .union(Flags::RMA)
    .union(Flags::ATOMIC)
    .union(Flags::COLLECTIVE)
    .union(Flags::SEND)
    .union(Flags::READ)
    .union(Flags::WRITE);

/// What a counter can be bound for.
#[derive(Clone, Copy)]
pub enum Counted {
    Send,
    Read,
    Write,
    Receive,
    RemoteRead,
    RemoteWrite,
}

impl Counted {
    pub const ALL: [(Self, Flags); 6] = [
        (Self::Send, Flags::SEND),
        (Self::Read, Flags::READ),
        (Self::Write, Flags::WRITE),
        (Self::Receive, Flags::RECV),
        (Self::RemoteRead, Flags::REMOTE_READ),
        (Self::RemoteWrite, Flags::REMOTE_WRITE),
    ];

    #[inline(always)]
    pub fn transmit(flags: Flags) -> Self {
        if flags.contains(Flags::SEND) {
            Self::Send
        } else if flags.contains(Flags::READ) {
            Self::Read
        } else {
            Self::Write
        }
    }
}

/// The end of an operation.
#[derive(Clone, Copy)]
pub struct Ended {
    pub completion: Completion,
    pub outcome: Result,
    /// The bytes that did not fit.
    pub overflow: usize,
}

impl Ended {
    /// For an operation that has brought no message, with the flags that it was posted with.
    pub fn bare(context: u64, flags: Flags, outcome: Result) -> Self {
        let completion = Completion::new(context, flags & (KINDS | Flags::RECV | Flags::MULTI_RECV));
        Self { completion, outcome, overflow: 0 }
    }
}

/// An endpoint's unread completions, and the counters that it is bound to. Completions wait here, under the
/// endpoint's own lock, until a read of the queue asks for them.
#[derive(Default)]
pub struct Reporter {
    queues: [Completions; 2],
    /// Whether both sides are bound to one completion queue, and so share the transmit side's list.
    joined: bool,
    /// For each side, the flag that earns an operation a completion. None, if the side has no queue.
    earning: [Flags; 2],
    counters: [Option<Arc<Counter>>; 6],
    /// The receive completions after which a poll has brought its caller enough.
    enough: usize,
    /// The ends of operations with `Flags::DIVERTED`, which go to no queue and no counter.
    pub diverted: Vec<Ended>,
}

impl Reporter {
    pub fn bind_queue(&mut self, side: Side, selective: bool, joined: bool) {
        self.earning[side as usize] = if selective { Flags::COMPLETION } else { Flags::REPORTABLE };
        if joined {
            // Only one side has had a queue until now, and its completions go on in the shared list.
            let unread = usize::from(side == Side::Transmit && !self.joined);
            self.queues.swap(0, unread);
        }
        self.joined = joined;
    }

    /// Gives the completions that the side's queue has yet to read.
    pub fn unbind_queue(&mut self, side: Side) -> Completions {
        let unread = std::mem::take(self.queue(side));
        (self.earning[side as usize], self.joined) = (Flags::empty(), false);
        unread
    }

    pub fn counter(&mut self, counted: Counted) -> &mut Option<Arc<Counter>> {
        &mut self.counters[counted as usize]
    }

    pub fn has_queue(&self, side: Side) -> bool {
        !self.earning[side as usize].is_empty()
    }

    pub fn is_bound(&self, side: Side) -> bool {
        let (transmit, receive) = self.counters.split_at(Counted::Receive as usize);
        self.has_queue(side) || [transmit, &receive[..1]][side as usize].iter().any(Option::is_some)
    }

    #[inline(always)]
    pub fn queue(&mut self, side: Side) -> &mut Completions {
        &mut self.queues[usize::from(side == Side::Receive && !self.joined)]
    }

    /// Lets polls stop early once this many completions wait on the side. Zero asks for all there is.
    #[inline(always)]
    pub fn aim(&mut self, side: Side, count: usize) {
        self.enough = if self.has_receives(side) { count } else { 0 };
    }

    /// Whether the completions of receives go to the side's queue.
    #[inline(always)]
    pub fn has_receives(&self, side: Side) -> bool {
        side == Side::Receive || self.joined
    }

    #[inline(always)]
    pub fn has_enough(&mut self) -> bool {
        self.queue(Side::Receive).len() > self.enough.wrapping_sub(1)
    }

    #[inline(always)]
    pub fn earns_entry(&self, side: Side, flags: Flags) -> bool {
        flags.intersects(self.earning[side as usize])
    }

    /// Whether the application can tell when a transmit operation succeeds.
    #[inline(always)]
    pub fn is_observed(&self, flags: Flags) -> bool {
        flags.intersects(self.earning[Side::Transmit as usize] | Flags::DIVERTED)
            || self.counters[Counted::transmit(flags) as usize].is_some()
    }

    /// Whether an operation is a write that a counter is to count only once it has landed, though its flags do not say so.
    #[inline(always)]
    pub fn awaits_landing(&self, flags: Flags) -> bool {
        #[cold]
        #[inline(never)]
        fn is_plain_write(flags: Flags) -> bool {
            flags & (Flags::WRITE | Flags::READ | Flags::DELIVERY_COMPLETE) == Flags::WRITE
                && flags & Flags::COMPLETION_LEVELS != Flags::INJECT_COMPLETE
        }
        self.counters[Counted::Write as usize].is_some() && is_plain_write(flags)
    }

    /// Whether an operation whose records have all gone is complete only once the transport confirms them.
    #[inline(always)]
    pub fn waits_for_ticket(&self, flags: Flags) -> bool {
        self.is_observed(flags) && flags & Flags::COMPLETION_LEVELS != Flags::INJECT_COMPLETE
    }

    #[inline(always)]
    pub fn count(&self, counted: Counted, failed: bool) {
        if let Some(counter) = &self.counters[counted as usize] {
            counter.note(failed);
        }
    }

    #[inline(always)]
    pub fn transmitted(&mut self, context: u64, flags: Flags) {
        if self.earns_entry(Side::Transmit, flags) {
            self.queue(Side::Transmit).push(Completion::new(context, flags & KINDS));
        }
        self.count(Counted::transmit(flags), false);
    }

    /// Reports the end of any operation, by the flags that it was posted with. A receive's have `Flags::RECV`.
    #[cold]
    pub fn conclude(&mut self, flags: Flags, ended: &Ended) {
        if flags.contains(Flags::DIVERTED) {
            return self.diverted.push(*ended);
        }
        self.enter(flags, ended);
        let counted = if flags.contains(Flags::RECV) { Counted::Receive } else { Counted::transmit(flags) };
        self.count(counted, ended.outcome.is_err());
    }

    /// The part of [`Self::conclude`] that concerns the queue.
    pub fn enter(&mut self, flags: Flags, ended: &Ended) {
        let side = if flags.contains(Flags::RECV) { Side::Receive } else { Side::Transmit };
        if ended.outcome.is_err() || self.earns_entry(side, flags) {
            self.write(side, ended.completion, ended.outcome, ended.overflow);
        }
    }

    /// Reports a message that has been received from a peer which is not in the address vector.
    #[cold]
    pub fn unknown_sender(&mut self, completion: Completion, sender: Address) {
        let (error, sender) = (Error::FI_EADDRNOTAVAIL, Some(Address { context: 0, ..sender }));
        if self.has_queue(Side::Receive) {
            self.queue(Side::Receive).push_failure(Failure { completion, error, overflow: 0, sender });
        }
    }

    /// Writes an entry that selective completion does not suppress.
    pub fn write(&mut self, side: Side, completion: Completion, outcome: Result, overflow: usize) {
        match outcome {
            _ if !self.has_queue(side) => {}
            Ok(()) => self.queue(side).push(completion),
            Err(error) => self.queue(side).push_failure(Failure { completion, error, overflow, sender: None }),
        }
    }
}
