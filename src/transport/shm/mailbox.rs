//! One cache line that a pair takes turns to write, for short records that answer each other.
//!
//! In a ring an answer needs a line that the other side is polling, which costs a trip between the cores. Here it
//! goes into the line that has just brought the question. Whoever has read the last record may write the next;
//! all other records take the ring. A record names the ring position that it comes before, which keeps the order.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::mem::Words;

/// The top bits of a record's first word, which its length leaves free.
const POSITION_SHIFT: u32 = 48;

#[derive(Clone, Copy, Default, Eq, PartialEq)]
enum Turn {
    /// A link to ourselves has no mailbox.
    #[default]
    Nobody,
    Ours,
    Theirs,
}

#[derive(Default)]
pub struct Mailbox<const OFFSET: usize> {
    turn: Turn,
    /// The records that have gone through, as the low byte of the last one has it.
    count: u8,
}

impl<const OFFSET: usize> Mailbox<OFFSET> {
    pub fn new(starts: bool) -> Self {
        Self { turn: if starts { Turn::Ours } else { Turn::Theirs }, count: 0 }
    }

    pub fn count(&self) -> u8 {
        self.count
    }

    #[inline(always)]
    pub fn is_ours(&self) -> bool {
        self.turn == Turn::Ours
    }

    /// Publishes the record that has been written to the line on our turn, ahead of a position of our ring.
    #[inline(always)]
    pub fn publish(&mut self, memory: &impl Words, position: u64, word: u64) {
        (self.turn, self.count) = (Turn::Theirs, self.count.wrapping_add(1));
        // Release: pairs with `peek`. It also puts our reads of the last record before the peer's next writes.
        memory.store(OFFSET, word | position << POSITION_SHIFT | u64::from(self.count), Release);
    }

    /// The first word of the record that comes before this position of the peer's ring. It has to be asked after
    /// the ring, so that a record there cannot pass one that was left here first.
    #[inline(always)]
    pub fn peek(&self, memory: &impl Words, position: u64) -> Option<u64> {
        if self.turn != Turn::Theirs {
            return None;
        }
        // Acquire: pairs with `publish`.
        let word = memory.load(OFFSET, Acquire) ^ position << POSITION_SHIFT;
        (word as u8 == self.count.wrapping_add(1) && word >> POSITION_SHIFT == 0).then_some(word)
    }

    /// Whether the last record here is ours, and comes right before this position of our ring.
    pub fn comes_before(&self, memory: &impl Words, position: u64) -> bool {
        let word = memory.load(OFFSET, Relaxed) ^ position << POSITION_SHIFT;
        self.turn == Turn::Theirs && word as u8 == self.count && word >> POSITION_SHIFT == 0
    }

    /// Passes the record, which makes it our turn.
    #[inline(always)]
    pub fn advance(&mut self) {
        (self.turn, self.count) = (Turn::Ours, self.count.wrapping_add(1));
    }
}
