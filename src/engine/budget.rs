//! The memory of unexpected messages, and the ceilings on what may wait.
//!
//! Unexpected messages have a budget for the endpoint and a reserve for each peer. A peer past both is told to hold its
//! data back and send only envelopes, so matching goes on. The budget also ends where the process runs short of memory.

use super::Core;
use crate::base::{
    Error, PeerId,
    limits::{INJECT_SIZE, TRANSMIT_QUEUE_SIZE},
};

/// What a peer may have waiting even when others have used up the budget.
const RESERVE: usize = 64 << 10;
/// More than a peer can have under way when it is told to hold, with no message counted as more than `RESERVE`.
const OVERRUN: usize = (64 << 20) + 4 * TRANSMIT_QUEUE_SIZE * (INJECT_SIZE + OVERHEAD);
/// What an entry and its index cost, beside its bytes.
const OVERHEAD: usize = 192;
const SMALL: usize = 256;
const SPARE_BYTES: usize = 2 << 20;
/// The growth that one look at the free memory allows.
const STEP: usize = 1 << 20;
/// Peers are held when less than this is free, which leaves room for what is under way and for the application.
const HEADROOM: usize = 33 << 20;

/// Whether this much could be allocated now. The tables that we use cannot fail to grow, so they are asked for here.
pub fn has_memory(bytes: usize) -> bool {
    let mut probe = Vec::<u8>::new();
    let reserved = probe.try_reserve_exact(bytes).is_ok();
    std::hint::black_box(probe);
    reserved
}

/// A limit that holds operations up.
#[derive(Clone, Copy)]
pub enum Ceiling {
    TransmitQueue,
    UnmatchedSends,
    PostedReceives,
    UnreadCompletions,
    Budget,
    Memory,
}

/// The ceilings that have been reached.
#[derive(Default)]
pub struct Ceilings(u8);

impl Ceilings {
    /// Warns the first time, and gives the error for the call.
    #[cold]
    pub fn reach(&mut self, ceiling: Ceiling, limit: usize) -> Error {
        let before = self.0;
        self.0 |= 1 << ceiling as u8;
        match ceiling {
            _ if self.0 == before => {}
            Ceiling::TransmitQueue => log::warn!(
                "{limit} operations wait for one peer to make progress, which is tx_attr.size (the parameter tx_size); \
                 further ones get -FI_EAGAIN until it does"
            ),
            Ceiling::UnmatchedSends => log::warn!(
                "{limit} sends to one peer wait for their match, which is the ceiling on unmatched sends; \
                 further operations get -FI_EAGAIN until it posts receives"
            ),
            Ceiling::PostedReceives => log::warn!(
                "{limit} receives are posted, which is the ceiling on posted receives; further ones get -FI_EAGAIN"
            ),
            Ceiling::UnreadCompletions => log::warn!(
                "{limit} receive completions are unread, which is the ceiling on unread completions; \
                 writes with remote data wait until the queue is read"
            ),
            Ceiling::Budget => log::warn!(
                "unexpected messages have used up their {limit} bytes (the parameter unexpected_budget); \
                 their senders keep the data until receives are posted"
            ),
            Ceiling::Memory => log::warn!(
                "memory is short after {limit} bytes of unexpected messages, see RLIMIT_AS (ulimit -v); \
                 their senders keep the data until receives are posted"
            ),
        }
        Error::FI_EAGAIN
    }
}

pub struct Budget {
    /// The parameter, and what applies now.
    configured: usize,
    limit: usize,
    used: usize,
    /// `used` can grow to this without a look at the free memory.
    assured: usize,
    held: Vec<PeerId>,
    /// Small buffers, and others.
    spares: [Vec<Vec<u8>>; 2],
    spare_bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        let (used, held, spares, spare_bytes) = Default::default();
        Self { configured: limit, limit, used, assured: STEP, held, spares, spare_bytes }
    }

    /// An empty buffer with room for `len` bytes, if there is memory for it.
    #[inline]
    pub fn buffer(&mut self, len: usize) -> Option<Vec<u8>> {
        let mut bytes = self.spares[usize::from(len > SMALL)].pop().unwrap_or_default();
        self.spare_bytes -= bytes.capacity();
        bytes.try_reserve_exact(len.max(24)).ok().map(|()| bytes)
    }

    #[inline]
    pub fn recycle(&mut self, mut bytes: Vec<u8>) {
        if self.spare_bytes + bytes.capacity() <= SPARE_BYTES {
            bytes.clear();
            self.spare_bytes += bytes.capacity();
            self.spares[usize::from(bytes.capacity() > SMALL)].push(bytes);
        }
    }
}

impl Core {
    /// Whether unexpected messages can take this much more, and one more entry.
    #[inline]
    pub(super) fn can_keep(&mut self, bytes: usize) -> bool {
        self.budget.used + bytes + OVERHEAD <= self.budget.assured || self.look_for_memory(bytes)
    }

    #[cold]
    fn look_for_memory(&mut self, bytes: usize) -> bool {
        let entries: usize = self.classes.iter().map(|class| class.unexpected.len()).sum();
        // Any table may double within the next step.
        let (budget, needed) = (&mut self.budget, bytes + 2 * STEP + entries * OVERHEAD);
        let is_plenty = has_memory(needed + HEADROOM);
        budget.limit = if is_plenty { budget.configured } else { budget.limit.min(budget.used) };
        if !is_plenty {
            self.ceilings.reach(Ceiling::Memory, budget.used);
        }
        let is_enough = is_plenty || has_memory(needed);
        if is_enough {
            budget.assured = budget.used + bytes + STEP;
        }
        is_enough
    }

    /// Accounts for an unexpected message with a buffer of this capacity.
    #[inline]
    pub(super) fn charge(&mut self, peer: PeerId, capacity: usize) {
        self.charge_more(peer, capacity + OVERHEAD);
    }

    /// The same for a buffer that has grown.
    #[inline]
    pub(super) fn charge_more(&mut self, peer: PeerId, bytes: usize) {
        self.budget.used += bytes;
        self.peers[peer].kept += bytes;
        if self.budget.used > self.budget.limit && self.peers[peer].kept > RESERVE && self.peers[peer].held.is_none() {
            self.hold(peer);
        }
    }

    #[cold]
    fn hold(&mut self, peer: PeerId) {
        if self.budget.limit == self.budget.configured {
            self.ceilings.reach(Ceiling::Budget, self.budget.limit);
        }
        self.peers[peer].held = Some(0);
        self.budget.held.push(peer);
        self.peers.busy(peer);
    }

    /// Counts a message that has come with its data. Says whether its peer has sent too many since it was held.
    #[inline]
    pub(super) fn ignores_hold(&mut self, peer: PeerId, len: usize) -> bool {
        let Some(overrun) = &mut self.peers[peer].held else { return false };
        *overrun += len.min(RESERVE) + OVERHEAD;
        let ignores = *overrun > OVERRUN;
        // A link that was still coming up could not be told.
        self.peers.busy(peer).told_to_hold = false;
        ignores
    }

    #[inline]
    pub(super) fn refund(&mut self, peer: PeerId, bytes: Vec<u8>) {
        self.budget.used -= bytes.capacity() + OVERHEAD;
        self.budget.assured = self.budget.assured.min(self.budget.used + 16 * STEP);
        self.peers[peer].kept -= bytes.capacity() + OVERHEAD;
        self.budget.recycle(bytes);
        if !self.budget.held.is_empty() {
            self.release(peer);
        }
    }

    #[cold]
    fn release(&mut self, relieved: PeerId) {
        // The gap keeps a peer from being held and released for every message.
        let eased = self.budget.used <= self.budget.limit - (self.budget.limit / 16).min(1 << 20);
        if eased || self.peers[relieved].held.is_some() && self.peers[relieved].kept <= RESERVE / 2 {
            for peer in self.budget.held.extract_if(.., |peer| eased || *peer == relieved) {
                self.peers[peer].held = None;
                self.peers.busy(peer).told_to_hold = true;
            }
        }
    }
}
