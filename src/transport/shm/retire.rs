//! Giving up an idle link with no loss, and with no help from the peer.
//!
//! The leaver sets a signal in the peer's channel and waits a moment. By then each record of the peer's is either
//! visible, or its writer will see the signal just after publishing it. Such a writer and the leaver race to change one
//! word. If the writer wins, the link stays. If the leaver wins, the word says how far it has read, so the writer knows
//! whether its record arrived.

use std::{
    sync::atomic::Ordering::{Relaxed, SeqCst},
    time::{Duration, Instant},
};

use super::{
    Shm,
    channel::{self, RETIREMENT},
    link::{RetirementRequest, ShmLink},
};
use crate::{base::PeerId, mem::Words, transport::Sink};

/// Far longer than a store takes to become visible.
const NOTICE: Duration = Duration::from_millis(1);
const STAYS: u64 = 0;
const ASKED: u64 = 1;
/// With the leaver's position in the ring, and below that its count of the mailbox.
const RETIRED: u64 = 1 << 63;

enum RetirementStep {
    Waiting,
    Stays,
    Retired,
}

impl ShmLink {
    /// Changes with each record in either direction.
    fn activity(&self) -> [u64; 4] {
        let read = self.remote.as_ref().map_or(0, |remote| remote.reader.position());
        [self.writer.position(), self.overflow.written(), read, self.mailbox_count().into()]
    }

    fn mailbox_count(&self) -> u8 {
        self.remote.as_ref().map_or(0, |remote| remote.mailbox.count())
    }

    /// Whether the peer has retired the link.
    pub(super) fn is_retired(&self) -> bool {
        self.channel.load(RETIREMENT, Relaxed) & RETIRED != 0
            || self.remote.as_ref().is_some_and(|remote| remote.was_retired_unread())
    }

    /// For a writer that sees the signal: whether the record that it has just published is delivered.
    #[cold]
    pub(super) fn object_to_retirement(&self) -> bool {
        // Pairs with the fence before the signal is set.
        self.channel.fence(SeqCst);
        self.channel.replace(RETIREMENT, ASKED, STAYS, Relaxed);
        let word = self.channel.load(RETIREMENT, Relaxed);
        let (position, count) = ((word & !RETIRED) >> 8, word as u8);
        word & RETIRED == 0 || position == self.writer.position() && count != self.mailbox_count().wrapping_sub(1)
    }

    fn advance_retirement(&mut self, is_idle: bool) -> RetirementStep {
        let (activity, is_busy) = (self.activity(), self.has_record() || self.is_copying() || self.earlier.is_some());
        let is_quiet = is_idle && !is_busy && self.ending.is_none();
        let Some(retirement) = self.retirement.as_mut().filter(|asked| is_quiet && asked.activity == activity) else {
            return RetirementStep::Stays;
        };
        let Some(remote) = &mut self.remote else {
            // A peer that has taken our channel is about to greet us.
            let is_unread =
                !self.has_greeted() || self.channel.replace(channel::READER, 0, channel::RETIRED_UNREAD, Relaxed);
            return if is_unread { RetirementStep::Retired } else { RetirementStep::Waiting };
        };
        let Some(asked) = retirement.asked else {
            remote.channel.store(RETIREMENT, ASKED, Relaxed);
            // A writer that sees the signal has to find the word set.
            remote.channel.fence(SeqCst);
            remote.signal(channel::RETIRING, true);
            remote.channel.fence(SeqCst);
            retirement.asked = Some(Instant::now());
            return RetirementStep::Waiting;
        };
        if asked.elapsed() < NOTICE {
            return RetirementStep::Waiting;
        }
        let verdict = RETIRED | remote.reader.position() << 8 | u64::from(remote.mailbox.count());
        let retires = |link: &Self| {
            link.remote.as_ref().is_some_and(|remote| remote.channel.replace(RETIREMENT, ASKED, verdict, Relaxed))
        };
        // Only a look at the ring after the notice has run out counts.
        if !self.has_record() && retires(self) { RetirementStep::Retired } else { RetirementStep::Stays }
    }
}

impl Shm {
    pub(super) fn start_retirement(&mut self, peer: PeerId) {
        let Some(link) = self.links.get_mut(peer) else { return };
        link.retirement = Some(RetirementRequest { activity: link.activity(), asked: None });
        if link.remote.is_some() {
            link.advance_retirement(true);
        }
        self.pending.retiring.insert(peer);
        self.retry_soon();
    }

    #[inline(never)]
    pub(super) fn advance_retirements(&mut self, sink: &mut impl Sink) {
        for peer in self.pending.retiring.to_vec() {
            let Some(link) = self.links.get_mut(peer) else { continue };
            match link.advance_retirement(sink.is_idle(peer)) {
                RetirementStep::Waiting => self.retry_later(),
                RetirementStep::Stays => {
                    link.retirement = None;
                    link.remote.iter_mut().for_each(|remote| remote.signal(channel::RETIRING, false));
                    self.pending.retiring.remove(peer);
                    sink.stayed(peer);
                }
                RetirementStep::Retired => {
                    self.remove_link(peer);
                    sink.retired(peer);
                }
            }
        }
    }
}
