//! Which operations to one peer may pass which.
//!
//! The target executes records in order, so only two things can break an order. A transfer that takes several steps
//! (a rendezvous, or a large read) can be passed by the records behind it. A direct copy can pass records that the target
//! has not read. [`Rules`] says what the endpoint has promised, and [`InFlight`] what is there to pass.

use std::ops::Range;

use crate::{
    base::{Order, RmaIov, RmaIovs},
    engine::protocol::OpKind,
};

/// The kinds that an order can be about.
const ORDERED: [OpKind; 4] = [OpKind::Send, OpKind::Write, OpKind::Read, OpKind::Atomic];

/// The `msg_order` that was granted.
#[derive(Clone, Copy, Default)]
pub struct Rules(Order);

impl Rules {
    /// A send follows a write whatever was asked for.
    pub fn new(order: Order) -> Self {
        Self(order | crate::base::quirks::IMPLIED_ORDER)
    }

    /// Whether one kind has to take effect after another. Sends among themselves are only matched in order, and atomics
    /// are single records, so neither needs a rule. An atomic counts as a read and as a write.
    pub fn follows(self, later: OpKind, earlier: OpKind) -> bool {
        use OpKind::{Atomic, Read, Send, Write};
        self.0.intersects(match (later, earlier) {
            (Send, Write) => Order::SAW,
            (Send, Read) => Order::SAR,
            (Write, Send) => Order::WAS,
            (Write, Write) => Order::WAW | Order::RMA_WAW,
            (Write, Read) => Order::WAR | Order::RMA_WAR,
            (Write, Atomic) => Order::WAW | Order::WAR,
            (Read, Send) => Order::RAS,
            (Read, Write) => Order::RAW | Order::RMA_RAW,
            (Read, Read) => Order::RAR | Order::RMA_RAR,
            (Read, Atomic) => Order::RAW | Order::RAR,
            (Atomic, Send) => Order::WAS | Order::RAS,
            (Atomic, Write) => Order::WAW | Order::RAW,
            (Atomic, Read) => Order::WAR | Order::RAR,
            _ => Order::empty(),
        })
    }

    /// Whether any write or read has to follow another.
    pub fn orders_accesses(self) -> bool {
        let kinds = [OpKind::Write, OpKind::Read];
        kinds.into_iter().any(|later| kinds.into_iter().any(|earlier| self.follows(later, earlier)))
    }

    /// Whether any kind has to wait for this one.
    pub fn is_followed(self, earlier: OpKind) -> bool {
        ORDERED.into_iter().any(|later| self.follows(later, earlier))
    }
}

/// How an operation that has begun holds later ones up.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Standing {
    /// It has not begun, or nothing waits for it any more.
    #[default]
    None,
    /// The target has kept it as an unexpected message, so only a fence waits for it.
    Unexpected,
    /// The target executes it when it reads its records.
    Records,
    /// It takes several steps, which later records could pass.
    Steps,
    /// The same, but it is a device's move, which the device's later ones do not pass.
    InOrder,
}

/// Marks how many writes and messages have gone to the peer with no answer wanted. The answer to a later operation covers them.
#[derive(Clone, Copy, Default)]
pub struct Unanswered {
    writes: u64,
    messages: u64,
}

/// The memory of writes that have completed here, and that the target may not have executed.
struct Written {
    /// `None` for several regions. Two regions can be the same memory, even at different addresses.
    key: Option<u64>,
    span: Range<u64>,
}

/// What a later operation to one peer could pass.
#[derive(Default)]
pub struct InFlight {
    /// Operations with any standing, and by kind those with at least `Records`, at least `Steps`, and `InOrder`.
    begun: usize,
    unexecuted: [usize; 5],
    in_steps: [usize; 5],
    in_order: [usize; 5],
    sent: Unanswered,
    /// Whether each count has grown since it was last read. It need not grow again until then, which saves the
    /// small-message path a store.
    has_new_writes: bool,
    has_new_messages: bool,
    /// How many of the messages are covered by an answer, and how many came before the latest fence.
    answered_messages: u64,
    fenced_messages: u64,
    written: Option<Written>,
}

impl InFlight {
    /// Changes an operation's standing.
    #[inline(always)]
    pub fn set(&mut self, kind: OpKind, standing: &mut Standing, new: Standing) {
        let old = std::mem::replace(standing, new);
        let change = |count: &mut usize, least: Standing| {
            *count = *count + usize::from(new as u8 >= least as u8) - usize::from(old as u8 >= least as u8);
        };
        change(&mut self.begun, Standing::Unexpected);
        change(&mut self.unexecuted[kind as usize], Standing::Records);
        change(&mut self.in_steps[kind as usize], Standing::Steps);
        change(&mut self.in_order[kind as usize], Standing::InOrder);
    }

    /// The operations that a fence waits for.
    #[inline]
    pub fn begun(&self) -> usize {
        self.begun
    }

    /// Whether no record could have to wait.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.in_steps == [0; 5]
    }

    #[inline(always)]
    pub fn note_message(&mut self) {
        if !self.has_new_messages {
            (self.sent.messages, self.has_new_messages) = (self.sent.messages + 1, true);
        }
    }

    #[inline(always)]
    pub fn note_write(&mut self, RmaIov { address, len, key }: RmaIov) {
        let end = address.saturating_add(len);
        if !self.has_new_writes {
            (self.sent.writes, self.has_new_writes) = (self.sent.writes + 1, true);
        }
        match &mut self.written {
            Some(Written { key: earlier, span }) => {
                if earlier.is_some_and(|earlier| earlier != key) || address < span.start || end > span.end {
                    (*earlier, *span) =
                        (earlier.filter(|&earlier| earlier == key), span.start.min(address)..span.end.max(end));
                }
            }
            None => self.written = Some(Written { key: Some(key), span: address..end }),
        }
    }

    /// No direct copy passes the messages so far, whatever the rules.
    pub fn note_fence(&mut self) {
        self.fenced_messages = self.sent.messages;
    }

    /// What the answer to an operation that begins now will cover.
    #[inline]
    pub fn unanswered(&mut self) -> Unanswered {
        (self.has_new_writes, self.has_new_messages) = (false, false);
        self.sent
    }

    #[inline]
    pub fn note_answer(&mut self, covered: Unanswered) {
        self.written.take_if(|_| covered.writes == self.sent.writes);
        self.answered_messages = self.answered_messages.max(covered.messages);
    }

    pub fn has_unanswered_writes(&self) -> bool {
        self.written.is_some()
    }

    pub fn has_unanswered(&self) -> bool {
        self.has_unanswered_writes() || self.has_unanswered_messages()
    }

    fn has_unanswered_messages(&self) -> bool {
        self.answered_messages < self.sent.messages
    }

    /// Whether an operation of this kind has to wait for a transfer to end.
    #[inline]
    pub fn holds_up(&self, rules: Rules, kind: OpKind) -> bool {
        ORDERED.into_iter().any(|earlier| self.in_steps[earlier as usize] > 0 && rules.follows(kind, earlier))
    }

    /// The device's moves of one kind that it keeps ahead of a later one. A write can pass a read there.
    fn kept_ahead(&self, later: OpKind, earlier: OpKind) -> usize {
        if (later, earlier) == (OpKind::Write, OpKind::Read) { 0 } else { self.in_order[earlier as usize] }
    }

    /// As [`Self::holds_up`], for a move of the device's.
    pub fn holds_up_move(&self, rules: Rules, kind: OpKind) -> bool {
        let is_ahead = |earlier: OpKind| self.in_steps[earlier as usize] > self.kept_ahead(kind, earlier);
        ORDERED.into_iter().any(|earlier| is_ahead(earlier) && rules.follows(kind, earlier))
    }

    /// Whether there are transfers in steps, and all end with no word from the peer's engine.
    pub fn has_only_moves(&self) -> bool {
        !self.is_open() && self.in_steps == self.in_order
    }

    /// Whether an access may be made in mapped memory now. It passes no other access, and only such messages as a direct
    /// copy may.
    #[inline(always)]
    pub fn allows_mapped(&self, rules: Rules, kind: OpKind) -> bool {
        let [sends, writes, reads, atomics, _] = self.unexecuted;
        self.written.is_none()
            && writes | reads | atomics == 0
            && self.answered_messages >= self.fenced_messages
            && !(rules.follows(kind, OpKind::Send) && (sends > 0 || self.has_unanswered_messages()))
    }

    /// Whether a read or a write may be a direct copy now.
    pub fn allows_direct(&self, rules: Rules, kind: OpKind, regions: &RmaIovs) -> bool {
        let is_pending = |earlier: OpKind| {
            self.unexecuted[earlier as usize] > self.kept_ahead(kind, earlier)
                || earlier == OpKind::Send && self.has_unanswered_messages()
                || matches!(earlier, OpKind::Write | OpKind::Atomic) && self.written.is_some()
        };
        let may_overlap = |Written { key, span }: &Written| {
            let meets =
                |piece: RmaIov| piece.address < span.end && span.start < piece.address.saturating_add(piece.len);
            regions.iter().any(|piece| *key != Some(piece.key) || meets(piece))
        };
        self.answered_messages >= self.fenced_messages
            && !self.written.as_ref().is_some_and(may_overlap)
            && !ORDERED.into_iter().any(|earlier| rules.follows(kind, earlier) && is_pending(earlier))
    }
}
