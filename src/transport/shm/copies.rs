//! What a link keeps for the CMA path. `cma.rs` makes the copies, and `visits.rs` waits for the peer's.

use std::{
    cell::Cell,
    collections::VecDeque,
    time::{Duration, Instant},
};

use slab::Slab;

use super::{
    channel::{CLAIMS, Channel, GATE},
    claims::Driver,
    gate,
};
use crate::{
    base::Path,
    mem::Loan,
    transport::{Direction, Move, Moved},
};

/// Whether the peer helps with a move.
pub enum Share {
    Unstarted,
    /// The next chunk.
    Alone(usize),
    /// With the index of its counter.
    Shared(Driver, usize),
}

/// A move that has begun.
pub struct Job {
    pub work: Move,
    pub share: Share,
    /// Whether only the helper can copy it: we have no CMA, and it can map our buffer.
    pub is_helpers: bool,
    /// That of our own chunks.
    pub path: Path,
    /// A chunk that is ours and not copied yet.
    pub claimed: Option<u32>,
    /// Set once we have nothing more to copy.
    pub outcome: Option<Moved>,
    /// Since when it has waited for the helper alone.
    pub waiting_since: Option<Instant>,
}

impl Job {
    pub fn new(work: Move) -> Self {
        Self {
            work,
            share: Share::Unstarted,
            is_helpers: false,
            path: Path::Cma,
            claimed: None,
            outcome: None,
            waiting_since: None,
        }
    }
}

/// In the key of a lent buffer, with the position behind its record. No epoch gets that far.
pub const LENT: u64 = 1 << 63;

/// A message that we have lent.
pub struct Lent {
    /// The ring position behind its record.
    pub end: u64,
    pub buffer: Loan,
    /// Its buffers in the pool, and whether they have been filled.
    pub reserved: u64,
    pub is_withdrawn: bool,
}

/// One link's lent messages, which `lending.rs` looks after.
#[derive(Default)]
pub struct Loans {
    /// Those that are not confirmed, oldest first.
    pub open: VecDeque<Lent>,
    /// Since when the peer has shown no sign of reading, and its visit at the last look.
    pub since: Option<Instant>,
    pub seen_visit: Option<u64>,
    /// The visit that may have missed the last withdrawal.
    pub visit: Option<u64>,
    /// The messages still to go in records because of that withdrawal, and how many it would be after another.
    pub pause: u32,
    pub next_pause: u32,
}

impl Loans {
    pub fn has_unwithdrawn(&self) -> bool {
        self.open.back().is_some_and(|lent| !lent.is_withdrawn)
    }
}

/// How far we are with the lent message at the head of the peer's ring.
#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub enum Borrowing {
    #[default]
    Nothing,
    /// The engine has its record.
    Opened,
    /// The sender is copying its half.
    Shared,
    /// It comes from the pool, from this buffer on.
    FromPool(usize),
}

/// A move that we have dropped, one chunk of which its helper was still copying.
pub struct Abandoned {
    pub driver: Driver,
    pub counter: usize,
    /// Whether the next close of a region has to wait for it: the close that dropped it, or any if it spans several.
    pub awaited: bool,
    pub spans_regions: bool,
}

/// One link's moves, and what we have granted for the peer's.
#[derive(Default)]
pub struct CopyState {
    /// Those that have begun, and those that wait.
    pub jobs: VecDeque<Job>,
    pub waiting: VecDeque<Job>,
    pub loans: Loans,
    pub borrowing: Borrowing,
    /// The move of a lent message, while its sender helps.
    pub borrowed: Option<Job>,
    pub abandoned: Vec<Abandoned>,
    pub generation: u32,
    /// For each counter, the ring position behind its last invitation, and that one's generation.
    pub invited: [(u64, u32); CLAIMS.len()],
    /// When the peer was last seen alive before we helped it.
    pub seen_alive: Cell<Duration>,
    pub visits: u32,
    /// What the peer may copy, and which way. A key is the epoch and then the index here.
    pub granted: Slab<(Loan, Direction)>,
    pub epoch: u32,
    /// Whether anything has been granted since the peer was last seen to have left all that was.
    pub may_be_entered: bool,
    /// Set when help has failed, in either role.
    pub alone: Cell<bool>,
    /// Whether both sides allow help and direct writes.
    pub direct: bool,
}

impl CopyState {
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty() && self.waiting.is_empty() && self.loans.open.is_empty()
    }

    pub fn publish_epoch(&self, channel: &Channel) {
        gate::set_epoch(channel, GATE, self.epoch.into());
    }
}
