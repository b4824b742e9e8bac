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
    /// A chunk that is ours and not copied yet.
    pub claimed: Option<u32>,
    /// Set once we have nothing more to copy.
    pub outcome: Option<Moved>,
    /// Since when only the helper's chunk has been missing.
    pub waiting_since: Option<Instant>,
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
    pub waiting: VecDeque<Move>,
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
    pub fn publish_epoch(&self, channel: &Channel) {
        gate::set_epoch(channel, GATE, self.epoch.into());
    }
}
