//! The memory of unexpected messages: a budget for the endpoint, a reserve for each peer, and spare buffers.
//!
//! A peer past both is told to hold new messages back. Nothing is left unread, so replies still get through.

use super::Core;
use crate::base::PeerId;

/// What a peer may have waiting even when others have used up the budget.
const RESERVE: usize = 64 << 10;
/// More than a peer can have under way when it is told to hold. One that sends this much more is cut off.
const OVERRUN: usize = 64 << 20;
/// What an entry and its index cost, beside its bytes.
const OVERHEAD: usize = 192;
const SMALL: usize = 256;
const SPARE_BYTES: usize = 2 << 20;

pub struct Budget {
    limit: usize,
    used: usize,
    /// The peers that are held, each with what it had waiting at the time.
    held: Vec<(PeerId, usize)>,
    warned: bool,
    /// Small buffers, and others.
    spares: [Vec<Vec<u8>>; 2],
    spare_bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: 0, held: Vec::new(), warned: false, spares: Default::default(), spare_bytes: 0 }
    }

    /// An empty buffer with room for `len` bytes.
    #[inline]
    pub fn buffer(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = self.spares[usize::from(len > SMALL)].pop().unwrap_or_default();
        self.spare_bytes -= bytes.capacity();
        bytes.reserve_exact(len.max(32));
        bytes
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
    /// Accounts for an unexpected message with a buffer of this capacity. `false` if its peer ignores the hold.
    #[inline]
    pub(super) fn charge(&mut self, peer: PeerId, capacity: usize) -> bool {
        self.charge_more(peer, capacity + OVERHEAD)
    }

    /// The same for a buffer that has grown.
    #[inline]
    pub(super) fn charge_more(&mut self, peer: PeerId, bytes: usize) -> bool {
        self.budget.used += bytes;
        self.peers[peer].kept += bytes;
        self.budget.used <= self.budget.limit || self.peers[peer].kept <= RESERVE || self.hold(peer)
    }

    #[cold]
    fn hold(&mut self, peer: PeerId) -> bool {
        let (Budget { limit, held, warned, .. }, kept) = (&mut self.budget, self.peers[peer].kept);
        if !std::mem::replace(warned, true) {
            log::warn!(
                "unexpected messages have used up their {limit} bytes (the parameter unexpected_budget); \
                 their senders are held back until receives are posted"
            );
        }
        if std::mem::replace(&mut self.peers[peer].held, true) {
            return held.iter().all(|&(other, then)| other != peer || kept <= then + OVERRUN);
        }
        held.push((peer, kept));
        self.peers.busy(peer);
        true
    }

    #[inline]
    pub(super) fn refund(&mut self, peer: PeerId, bytes: Vec<u8>) {
        self.budget.used -= bytes.capacity() + OVERHEAD;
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
        if eased || self.peers[relieved].kept <= RESERVE / 2 {
            for (peer, _) in self.budget.held.extract_if(.., |(peer, _)| eased || *peer == relieved) {
                self.peers[peer].held = false;
                self.peers.busy(peer);
            }
        }
    }
}
