//! Going to sleep. A request to be woken stands until the peer uses it, so only the links that have had traffic are
//! touched.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::{
    Shm, channel,
    doorbell::{self, RECORDS},
};
use crate::mem::Words;

/// Far longer than a store takes to become visible.
const FIRST_SLEEP: Duration = Duration::from_millis(1);

impl Shm {
    /// Asks peers for a wake-up, and says whether it is safe to sleep.
    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        if !std::mem::replace(&mut self.sleeps, true) {
            for peer in self.links.peers() {
                // The peer looks for our requests to be woken from now on.
                let Some(link) = self.links.get_mut(peer) else { continue };
                link.channel.store(channel::WRITER_SLEEPS, 1, Relaxed);
                link.remote.iter_mut().for_each(|remote| remote.signal(channel::MAY_SLEEP, true));
            }
            // A peer in the middle of a send may miss this, and so not look for the request below.
            self.timer.start(FIRST_SLEEP);
        }
        let Self { pending, links, .. } = self;
        // Our own wake-ups come through no socket.
        self.hot.iter().chain(&self.itself).for_each(|&peer| pending.unarmed.insert(peer));
        pending.unarmed.retain(|peer| {
            let remote = links.get(peer).and_then(|link| link.remote.as_ref());
            remote.inspect(|remote| doorbell::request_wake(&remote.channel, channel::WANTS_RECORDS)).is_some()
        });
        pending.blocked.retain(|peer| {
            links.get(peer).inspect(|link| doorbell::request_wake(&link.channel, channel::WANTS_ROOM)).is_some()
        });
        doorbell::settle_requests(&self.bell);

        let mut quiet = !self.must_poll_descriptors;
        pending.unarmed.retain(|peer| {
            let has_record = links.get(peer).is_some_and(|link| link.has_record());
            // The timer sees to a record that has to wait for memory.
            if has_record && !pending.deferred.contains(peer) {
                RECORDS.ring(&self.bell, peer.index());
                quiet = false;
            }
            has_record
        });
        pending.blocked.retain(|peer| {
            let is_blocked = links.get_mut(peer).is_some_and(|link| link.is_still_blocked());
            quiet &= is_blocked;
            is_blocked
        });
        let copying = || self.copying.iter().filter_map(|&peer| links.get(peer));
        quiet &= !copying().any(|link| link.can_advance_copies());
        // Nothing else would tell of the end of a visit to a withdrawn loan.
        if copying().any(|link| !link.copies.loans.open.is_empty() && link.copies.loans.visit.is_some()) {
            self.retry_later();
        }
        quiet
    }
}
