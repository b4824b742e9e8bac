//! How two processes share the chunks of one copy. The driver claims from the front and the helper from the
//! back, one at a time, so the driver can finish alone and waits for at most one chunk.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::mem::Words;

/// Generation, first unclaimed chunk, and one past the last unclaimed chunk.
const UNCLAIMED: usize = 0;
/// Generation, whether a chunk failed, and the lowest chunk that the helper has finished.
const HELPED: usize = 8;
const BITS: u32 = 22;
pub const MOST_CHUNKS: usize = (1 << BITS) - 1;

fn pack(generation: u32, middle: u32, low: u32) -> u64 {
    u64::from(generation) << (2 * BITS) | u64::from(middle) << BITS | u64::from(low)
}

/// The other two fields, if the word is of this generation.
fn unpack(word: u64, generation: u32) -> Option<(u32, u32)> {
    let field = |shift: u32| (word >> shift) as u32 & MOST_CHUNKS as u32;
    ((word ^ pack(generation, 0, 0)) >> (2 * BITS) == 0).then(|| (field(BITS), field(0)))
}

/// The generation after `last`. It skips one that a helper would take for `invited`, whose invitation may be
/// unread however many copies have gone by.
pub fn next_generation(last: u32, invited: u32) -> u32 {
    let next = last.wrapping_add(1);
    next.wrapping_add(unpack(pack(next, 0, 0), invited).is_some().into())
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Help {
    Copying,
    Finished,
    /// The helper could not copy a chunk, or the counters are damaged.
    Failed,
}

/// The driver's side of one copy.
#[derive(Clone)]
pub struct Driver {
    offset: usize,
    generation: u32,
    front: u32,
    back: u32,
    damaged: bool,
}

impl Driver {
    /// The record that invites the helper publishes these stores.
    pub fn start(memory: &impl Words, offset: usize, generation: u32, chunks: u32) -> Self {
        memory.store(offset + HELPED, pack(generation, 0, chunks), Relaxed);
        memory.store(offset + UNCLAIMED, pack(generation, 0, chunks), Relaxed);
        Self { offset, generation, front: 0, back: chunks, damaged: false }
    }

    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// The chunks that nobody had claimed at the last look.
    pub fn unclaimed(&self) -> u32 {
        self.back - self.front
    }

    /// Looks at the helper's claims, and gives [`Self::unclaimed`].
    pub fn look(&mut self, memory: &impl Words) -> u32 {
        // Acquire: pairs with the helper's claim.
        match unpack(memory.load(self.offset + UNCLAIMED, Acquire), self.generation) {
            Some((front, back)) if front == self.front && (front..=self.back).contains(&back) => self.back = back,
            _ => (self.back, self.damaged) = (self.front, true),
        }
        self.unclaimed()
    }

    /// Claims up to `most` chunks and gives the first.
    pub fn claim(&mut self, memory: &impl Words, most: u32) -> Option<u32> {
        while self.unclaimed() > 0 && self.look(memory) > 0 {
            let end = self.back.min(self.front.saturating_add(most));
            let [old, new] = [self.front, end].map(|front| pack(self.generation, front, self.back));
            if memory.replace(self.offset + UNCLAIMED, old, new, Relaxed) {
                return Some(std::mem::replace(&mut self.front, end));
            }
        }
        None
    }

    /// How the helper's share stands, once `claim` has given `None`.
    pub fn help(&self, memory: &impl Words) -> Help {
        // Acquire: pairs with the store in `help`, so the helper's bytes are in place.
        match unpack(memory.load(self.offset + HELPED, Acquire), self.generation) {
            Some((0, lowest)) if !self.damaged && lowest == self.back => Help::Finished,
            Some((0, lowest)) if !self.damaged && lowest == self.back + 1 => Help::Copying,
            _ => Help::Failed,
        }
    }
}

/// Copies chunks from the back while any are left, up to `most`. `false` if `copy` failed; that copy may not
/// be helped again.
pub fn help(
    memory: &impl Words,
    offset: usize,
    generation: u32,
    most: usize,
    mut copy: impl FnMut(u32) -> bool,
) -> bool {
    // Lost races count too, so that a wild driver cannot keep us here.
    for _ in 0..most {
        let word = memory.load(offset + UNCLAIMED, Relaxed);
        let Some((front, back)) = unpack(word, generation).filter(|(front, back)| front < back) else { break };
        // Release: a driver that sees this claim sees that the chunk before it is finished.
        if memory.replace(offset + UNCLAIMED, word, pack(generation, front, back - 1), Release) {
            let copied = copy(back - 1);
            memory.store(offset + HELPED, pack(generation, (!copied).into(), back - 1), Release);
            if !copied {
                return false;
            }
        }
    }
    true
}
