//! How writers get the attention of a reader that is not polling their rings: a doorbell if it is awake, and a
//! flag that asks for a wake-up if it may be asleep.

use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release, SeqCst};

use crate::mem::{Segment, Words};

pub type Doorbell = Segment<4096>;

const ANY: usize = 0;
const FIRST_SLOT: usize = 64;
/// Peers beyond this many share slots.
pub const SLOTS: usize = (4096 - FIRST_SLOT) / 8;

/// Rings with plain stores, so a writer that dies half way blocks nobody.
#[inline]
pub fn ring(bell: &impl Words, slot: usize) {
    // Release, twice: pairs with the exchanges in `answer`.
    bell.store(FIRST_SLOT + slot % SLOTS * 8, 1, Release);
    bell.store(ANY, 1, Release);
}

#[inline(always)]
pub fn is_ringing(bell: &impl Words) -> bool {
    bell.load(ANY, Relaxed) != 0
}

/// Resets the bell, and visits each of the first `slots` slots that was rung.
pub fn answer(bell: &impl Words, slots: usize, mut visit: impl FnMut(usize)) {
    // An exchange, unlike a store, cannot wipe out a ring whose record we then fail to see.
    let take = |offset| match bell.load(offset, Relaxed) {
        0 => false,
        rung => bell.replace(offset, rung, 0, AcqRel),
    };
    if take(ANY) {
        (0..slots.min(SLOTS)).filter(|slot| take(FIRST_SLOT + slot * 8)).for_each(&mut visit);
    }
}

/// Asks to be woken. Follow it, or a batch of them, with [`settle_requests`].
pub fn request_wake(memory: &impl Words, flag: usize) {
    if memory.load(flag, Relaxed) != 1 {
        memory.store(flag, 1, Relaxed);
    }
}

/// After this, whatever a look misses will cause a wake-up.
pub fn settle_requests(memory: &impl Words) {
    // Pairs with the fence in `take_wake_request`.
    memory.fence(SeqCst);
}

/// After publishing something: whether the other side has to be woken.
#[inline]
pub fn take_wake_request(memory: &impl Words, flag: usize) -> bool {
    memory.fence(SeqCst);
    let requested = memory.load(flag, Relaxed) != 0;
    if requested {
        // This may wipe out a newer request, but the wake-up that follows answers that one too.
        memory.store(flag, 0, Relaxed);
    }
    requested
}
