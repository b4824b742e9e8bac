//! How writers get the attention of a reader that is not polling their rings: a doorbell if it is awake, and a
//! flag that asks for a wake-up if it may be asleep.

use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release, SeqCst};

use crate::mem::{Segment, Words};

pub const LEN: usize = 36 << 10;
pub type Doorbell = Segment<LEN>;

const GROUP: usize = 32;
const GROUPS: usize = 64;
/// Peers beyond this many share slots.
const SLOTS: usize = GROUP * GROUPS;

/// A word for each slot, one for each group of slots and one for all, so that an answer reads few of them.
#[derive(Clone, Copy)]
pub struct BellLayout {
    /// The word for all. Those of the groups follow it.
    any: usize,
    first_slot: usize,
}

/// Rung by the writer of a cold ring.
pub const RECORDS: BellLayout = BellLayout { any: 0, first_slot: 1280 };
/// Rung by a peer that is about to copy in a region.
pub const VISITS: BellLayout = BellLayout { any: 640, first_slot: 1280 + 8 * SLOTS };

impl BellLayout {
    /// The offsets of a slot's word, its group's and that for all.
    #[inline(always)]
    pub fn words(self, slot: usize) -> [usize; 3] {
        [self.first_slot + slot % SLOTS * 8, self.any + 8 + slot % SLOTS / GROUP * 8, self.any]
    }

    /// Rings with plain stores, so a writer that dies half way blocks nobody.
    #[inline]
    pub fn ring(self, memory: &impl Words, slot: usize) {
        // Release: pairs with the exchanges in `answer`.
        self.words(slot).into_iter().for_each(|word| memory.store(word, 1, Release));
    }

    #[inline(always)]
    pub fn is_ringing(self, memory: &impl Words) -> bool {
        memory.load(self.any, Relaxed) != 0
    }

    /// Resets the bell, and visits each of the first `peers` peer numbers whose slot was rung.
    pub fn answer(self, memory: &impl Words, peers: usize, mut visit: impl FnMut(usize)) {
        // An exchange, unlike a store, cannot wipe out a ring whose record we then fail to see.
        let take = |offset| match memory.load(offset, Relaxed) {
            0 => false,
            rung => memory.replace(offset, rung, 0, AcqRel),
        };
        if take(self.any) {
            let groups = (0..peers.min(SLOTS)).step_by(GROUP).filter(|&first| take(self.words(first)[1]));
            for slot in groups.flat_map(|first| first..peers.min(first + GROUP)) {
                if take(self.words(slot)[0]) {
                    (slot..peers).step_by(SLOTS).for_each(&mut visit);
                }
            }
        }
    }
}

/// Within a visit, before a look at the owner's table: makes sure that a region's close looks for the visit.
#[inline(always)]
pub fn announce_visit(bell: &Doorbell, slot: usize) {
    // An owner that resets the bell after these loads goes on to find our mark. Ringing each time would have all
    // visitors write to one line.
    let [own, group, any] = VISITS.words(slot);
    if bell.load(own, Relaxed) & bell.load(group, Relaxed) & bell.load(any, Relaxed) == 0 {
        VISITS.ring(bell, slot);
        // Pairs with the fence in `copies_in_region`.
        bell.fence(SeqCst);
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
