//! The gate through which a peer enters our memory by CMA or a mapping, so that we can shut it out and know when it
//! has left.
//!
//! The visitor marks its visit and then checks its permission; the owner withdraws the permission and then
//! looks for a mark. One of them sees the other.

use std::sync::atomic::{
    Ordering::{Acquire, Relaxed, Release, SeqCst},
    compiler_fence,
};

use crate::{base::limits::VECTORS, mem::Words};

/// Changes whenever the owner takes back the buffers that it has granted.
const EPOCH: usize = 0;
/// The ring position up to which the owner has withdrawn its lent messages.
pub const WITHDRAWN: usize = 8;
const VISIT: usize = 64;
/// How many regions the visit is in, and then their keys. A visit to a granted buffer has none.
pub const REGIONS: usize = 72;
/// The epoch of a gate that is shut for good.
pub const SHUT: u64 = u64::MAX;
/// In the top half of a visit's mark, so that stray writes do not look like a visit and make the owner wait.
const VISITING: u64 = 0x5649_5349 << 32;

/// Says which regions the next visit is in.
#[inline(always)]
pub fn name_regions(memory: &impl Words, gate: usize, keys: impl ExactSizeIterator<Item = u64>) {
    for (index, word) in std::iter::once(keys.len() as u64).chain(keys).enumerate() {
        // Release: an owner that sees this word replace the last visit's takes that visit to be over.
        memory.store(gate + REGIONS + 8 * index, word, Release);
    }
}

/// After [`current_visit`]: the regions of that visit, unless it is over.
pub fn regions(memory: &impl Words, gate: usize) -> impl Iterator<Item = u64> {
    // Acquire: pairs with `name_regions`.
    let word = move |index: usize| memory.load(gate + REGIONS + 8 * index, Acquire);
    (1..=VECTORS.min(word(0) as usize)).map(word)
}

/// Runs `work`, which is given the epoch and checks its permission. `number` differs from visit to visit. A visit needs
/// no fence if the owner fences this process before it looks for the mark.
#[inline(always)]
pub fn visit<T>(
    memory: &impl Words,
    gate: usize,
    (number, needs_fence): (u32, bool),
    work: impl FnOnce(u64) -> T,
) -> T {
    // Release: an owner that sees this mark replace the last one takes the last visit to be over.
    memory.store(gate + VISIT, VISITING | u64::from(number), Release);
    // Pairs with the fence in `current_visit`, or with `fence_visitors`.
    if needs_fence {
        memory.fence(SeqCst)
    } else {
        compiler_fence(SeqCst)
    }
    let outcome = work(memory.load(gate + EPOCH, Relaxed));
    // Release: pairs with the loads below.
    memory.store(gate + VISIT, 0, Release);
    outcome
}

pub fn set_epoch(memory: &impl Words, gate: usize, epoch: u64) {
    memory.store(gate + EPOCH, epoch, Relaxed);
}

/// Follows the filling of the pool buffers that stand in for the lent messages up to `position`.
pub fn withdraw_loans(memory: &impl Words, gate: usize, position: u64) {
    // Release: pairs with `is_withdrawn`.
    memory.store(gate + WITHDRAWN, position, Release);
}

/// Whether the lent message whose record ends at `position` is in the pool, and its buffer out of bounds.
pub fn is_withdrawn(memory: &impl Words, gate: usize, position: u64) -> bool {
    memory.load(gate + WITHDRAWN, Acquire) >= position
}

/// After withdrawing a permission: the one visit that may have missed that.
pub fn current_visit(memory: &impl Words, gate: usize) -> Option<u64> {
    memory.fence(SeqCst);
    Some(memory.load(gate + VISIT, Acquire)).filter(|mark| mark >> 32 == VISITING >> 32)
}

pub fn has_ended(memory: &impl Words, gate: usize, visit: u64) -> bool {
    memory.load(gate + VISIT, Acquire) != visit
}
