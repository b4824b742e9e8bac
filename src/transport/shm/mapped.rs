//! The mapped path: which links may use their windows, and letting go of the windows of freed memory.

use std::time::Duration;

use super::{Shm, hello::Traits, link::ShmLink};
use crate::{
    base::{Flags, PeerId, RmaIov},
    mem::ViewMut,
    transport::Verdict,
};

impl Shm {
    /// The verdict on an allowed access to a region that the peer offers for mapping.
    #[inline(never)]
    pub(super) fn select_window(&mut self, peer: PeerId, key: u64) -> Verdict {
        let Some(ShmLink { remote: Some(remote), handles, .. }) = self.links.get_mut(peer) else {
            return Verdict::Direct;
        };
        let Some(segments) = remote.segments.as_ref().filter(|_| !remote.hello.traits.contains(Traits::COUNTS_RMA))
        else {
            return Verdict::Direct;
        };
        self.pending.mapping.insert(peer);
        let pid = || if self.itself == Some(peer) { std::process::id() as i32 } else { handles.pid };
        if remote.windows.select(&segments.regions, pid, key) { Verdict::Mapped } else { Verdict::Direct }
    }

    #[inline(always)]
    pub(super) fn enter_window(
        &mut self,
        peer: PeerId,
        access: (RmaIov, Flags),
        work: impl FnOnce(ViewMut) -> bool,
    ) -> Option<bool> {
        let link = self.links.get_mut(peer).filter(|link| link.ending.is_none())?;
        let remote = link.remote.as_ref()?;
        let segments = remote.segments.as_ref()?;
        link.copies.visits = link.copies.visits.wrapping_add(1);
        remote.windows.enter((&remote.channel, &segments.bell, &segments.regions), link.copies.visits, access, work)
    }

    /// For a tick of the clock. It does its work once a second.
    pub(super) fn sweep_windows(&mut self, now: Duration) {
        if now.as_secs() != self.last_tick.as_secs() {
            self.pending.mapping.retain(|peer| {
                let Some(ShmLink { remote: Some(remote), .. }) = self.links.get_mut(peer) else { return false };
                remote.segments.as_ref().is_some_and(|segments| remote.windows.sweep(&segments.regions))
            });
        }
    }
}
