//! The gate through which a peer enters our memory by CMA, so that we can shut it out and know when it has left.
//!
//! The visitor marks its visit and then checks its permission; the owner withdraws the permission and then
//! looks for a mark. One of them sees the other.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::mem::Words;

/// Changes whenever the owner takes back the buffers that it has exposed.
const EPOCH: usize = 0;
const VISIT: usize = 64;
/// The epoch of a gate that is shut for good.
pub const SHUT: u64 = u64::MAX;
/// In the top half of a visit's mark, so that stray writes do not look like a visit and make the owner wait.
const VISITING: u64 = 0x5649_5349 << 32;

/// Runs `work`, which is given the epoch and checks its permission. `number` differs from visit to visit.
pub fn visit<T>(memory: &impl Words, gate: usize, number: u32, work: impl FnOnce(u64) -> T) -> T {
    // Release: an owner that sees this mark replace the last one takes the last visit to be over.
    memory.store(gate + VISIT, VISITING | u64::from(number), Release);
    // Pairs with the fence in `current_visit`.
    memory.fence(SeqCst);
    let outcome = work(memory.load(gate + EPOCH, Relaxed));
    // Release: pairs with the loads below.
    memory.store(gate + VISIT, 0, Release);
    outcome
}

pub fn set_epoch(memory: &impl Words, gate: usize, epoch: u64) {
    memory.store(gate + EPOCH, epoch, Relaxed);
}

/// After withdrawing a permission: the one visit that may have missed that.
pub fn current_visit(memory: &impl Words, gate: usize) -> Option<u64> {
    memory.fence(SeqCst);
    Some(memory.load(gate + VISIT, Acquire)).filter(|mark| mark >> 32 == VISITING >> 32)
}

pub fn has_ended(memory: &impl Words, gate: usize, visit: u64) -> bool {
    memory.load(gate + VISIT, Acquire) != visit
}
