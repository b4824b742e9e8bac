//! The memory of unexpected messages.
//!
//! They have a budget for the endpoint and a reserve for each peer. A peer past both is told to hold its data back and
//! send only envelopes, so matching goes on. The budget also ends where the process runs short of memory.

use super::posted::has_memory;
use crate::{
    base::{
        PeerId,
        limits::{INJECT_SIZE, TRANSMIT_QUEUE_SIZE},
    },
    engine::{ceilings::Ceiling, common::Common, peers::PerPeer},
};

/// What a peer may have waiting even when others have used up the budget.
const RESERVE: usize = 64 << 10;
/// More than a peer can have under way when it is told to hold, with no message counted as more than `RESERVE`.
const OVERRUN: usize = (64 << 20) + 4 * TRANSMIT_QUEUE_SIZE * (INJECT_SIZE + OVERHEAD);
/// The same over a stream, whose buffers an administrator may have set to hundreds of megabytes.
const STREAM_OVERRUN: usize = 32 * OVERRUN;
/// What an entry and its index cost, beside its bytes.
pub const OVERHEAD: usize = 192;
/// The growth that one look at the free memory allows.
const STEP: usize = 1 << 20;
/// Peers are held when less than this is free, which leaves room for what is under way and for the application.
const HEADROOM: usize = 33 << 20;

#[derive(Default)]
struct Account {
    /// The memory that the peer's unexpected messages take.
    used: usize,
    /// While that is too much, what it has sent since it was told so.
    held: Option<usize>,
    /// Whether its link has been told to hold.
    is_told: bool,
    /// What it may send after that. `None` until it has been told once.
    allowance: Option<usize>,
}

#[derive(Default)]
pub struct Budget {
    /// The parameter, and what applies now.
    configured: usize,
    limit: usize,
    used: usize,
    /// `used` can grow to this without a look at the free memory.
    assured: usize,
    accounts: PerPeer<Account>,
    held: Vec<PeerId>,
}

impl Budget {
    pub fn set_limit(&mut self, limit: usize) {
        (self.configured, self.limit, self.assured) = (limit, limit, STEP);
    }

    pub fn add_peer(&mut self, peer: PeerId) {
        self.accounts.reset(peer);
    }

    pub fn is_used_by(&self, peer: PeerId) -> bool {
        self.accounts[peer].used > 0
    }

    /// The memory that a peer's messages take, and whether it is held.
    pub fn account(&self, peer: PeerId) -> (usize, bool) {
        (self.accounts[peer].used, self.accounts[peer].held.is_some())
    }

    #[cfg(test)]
    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    /// Whether the peer is to hold, if its link has to be told that.
    #[inline]
    pub fn take_news(&mut self, peer: PeerId) -> Option<bool> {
        let account = &mut self.accounts[peer];
        let is_held = account.held.is_some();
        (std::mem::replace(&mut account.is_told, is_held) != is_held).then_some(is_held)
    }

    pub fn allow_overrun(&mut self, peer: PeerId, is_stream: bool) {
        self.accounts[peer].allowance = Some(if is_stream { STREAM_OVERRUN } else { OVERRUN });
    }

    pub fn on_link_end(&mut self, peer: PeerId) {
        let account = &mut self.accounts[peer];
        (account.held, account.is_told) = (account.held.map(|_| 0), false);
    }

    /// Whether unexpected messages can take this much more, and one more entry beside the `entries` that they have.
    #[inline]
    pub fn allows(&mut self, common: &mut Common, bytes: usize, entries: usize) -> bool {
        self.used + bytes + OVERHEAD <= self.assured || self.look_for_memory(common, bytes, entries)
    }

    #[cold]
    fn look_for_memory(&mut self, common: &mut Common, bytes: usize, entries: usize) -> bool {
        // Any table may double within the next step.
        let needed = bytes + 2 * STEP + entries * OVERHEAD;
        let is_plenty = has_memory(needed + HEADROOM);
        self.limit = if is_plenty { self.configured } else { self.limit.min(self.used) };
        if !is_plenty {
            common.ceilings.reach(Ceiling::Memory, self.used);
        }
        let is_enough = is_plenty || has_memory(needed);
        if is_enough {
            self.assured = self.used + bytes + STEP;
        }
        is_enough
    }

    #[inline]
    pub fn charge(&mut self, common: &mut Common, peer: PeerId, bytes: usize) {
        let account = &mut self.accounts[peer];
        (self.used, account.used) = (self.used + bytes, account.used + bytes);
        if self.used > self.limit && account.used > RESERVE && account.held.is_none() {
            if self.limit == self.configured {
                common.ceilings.reach(Ceiling::Budget, self.limit);
            }
            account.held = Some(0);
            self.held.push(peer);
            common.outbox.schedule(peer);
        }
    }

    /// Counts a message that has come with its data. Says whether its peer has sent too many since it was held.
    #[inline]
    pub fn ignores_hold(&mut self, common: &mut Common, peer: PeerId, len: usize) -> bool {
        let Account { held: Some(overrun), is_told, allowance, .. } = &mut self.accounts[peer] else { return false };
        // A link that was still coming up could not be told.
        (*overrun, *is_told) = (*overrun + len.min(RESERVE) + OVERHEAD, false);
        common.outbox.schedule(peer);
        allowance.is_some_and(|allowance| *overrun > allowance)
    }

    /// Takes back the bytes of a message that is no longer unexpected.
    #[inline]
    pub fn refund(&mut self, common: &mut Common, peer: PeerId, bytes: Vec<u8>) {
        self.used -= bytes.capacity() + OVERHEAD;
        self.assured = self.assured.min(self.used + 16 * STEP);
        self.accounts[peer].used -= bytes.capacity() + OVERHEAD;
        common.outbox.recycle(bytes);
        if !self.held.is_empty() {
            self.release(common, peer);
        }
    }

    #[cold]
    fn release(&mut self, common: &mut Common, relieved: PeerId) {
        // The gap keeps a peer from being held and released for every message.
        let eased = self.used <= self.limit - (self.limit / 16).min(1 << 20);
        if eased || self.accounts[relieved].held.is_some() && self.accounts[relieved].used <= RESERVE / 2 {
            for peer in self.held.extract_if(.., |peer| eased || *peer == relieved) {
                (self.accounts[peer].held, self.accounts[peer].is_told) = (None, true);
                common.outbox.schedule(peer);
            }
        }
    }
}
