//! The mapped path: which links may use their windows, and letting go of the windows of freed memory.
//!
//! An access passes the gate as a CMA copy does, so a region's close waits for it.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::{
    Shm,
    channel::{GATE, VISIT_SLOT},
    doorbell, gate,
    hello::Traits,
    windows,
};
use crate::{
    base::{Flags, PeerId, RmaIov},
    mem::{ViewMut, Words},
    os::process,
    transport::Verdict,
};

impl Shm {
    /// Maps a region that the peer offers for that, if this link may. `None` if it is not mapped.
    #[inline(never)]
    pub(super) fn select_window(&mut self, peer: PeerId, key: u64) -> Option<Verdict> {
        let link = self.links.get_mut(peer)?;
        let remote = link.remote.as_mut().filter(|remote| !remote.hello.traits.contains(Traits::COUNTS_RMA))?;
        let segments = remote.segments.as_ref()?;
        remote.windows.get_mut().select(&segments.regions, key).then_some(Verdict::Mapped)
    }

    /// See `Copies::with_mapped`.
    #[inline(always)]
    pub(super) fn enter_window(
        &mut self,
        peer: PeerId,
        (iov, access): (RmaIov, Flags),
        work: impl FnOnce(ViewMut) -> bool,
    ) -> Option<bool> {
        let link = self.links.get_mut(peer).filter(|link| link.ending.is_none())?;
        let remote = link.remote.as_mut()?;
        let segments = remote.segments.as_ref()?;
        link.copies.visits = link.copies.visits.wrapping_add(1);
        let (region, bytes) = remote.windows.get_mut().bytes(iov, access)?;
        gate::name_regions(&remote.channel, GATE, [iov.key].into_iter());
        gate::visit(
            &remote.channel,
            GATE,
            (link.copies.visits, region.needs_fence),
            #[inline(always)]
            |epoch| {
                doorbell::announce_visit(&segments.bell, remote.channel.load(VISIT_SLOT, Relaxed) as usize);
                (epoch != gate::SHUT && segments.regions.still_has(region.version)).then(|| work(bytes))
            },
        )
    }

    /// After taking regions back, and before a look for visits: stands for the fence that mapped visits leave out.
    pub(super) fn fence_visitors(&self) {
        if self.regions.has_allocations() {
            process::fence_peers();
        }
    }

    /// For a tick of the clock. It does its work once a second.
    pub(super) fn sweep_windows(&mut self, now: Duration) {
        if now.as_secs() != self.last_tick.as_secs() && windows::any_is_mapped() {
            for remote in self.links.peers().filter_map(|peer| self.links.get(peer)?.remote.as_ref()) {
                remote.segments.iter().for_each(|segments| remote.windows.borrow_mut().sweep(&segments.regions));
            }
        }
    }
}
