//! The engine's transport over reliable queue pairs, one for each peer, made at the first send.
//!
//! Records are copied to registered buffers and sent to a receive queue that all links share. Credits ensure that
//! a buffer is waiting there, so nothing depends on receiver-not-ready retries, which iWARP lacks. Bulk data moves
//! by RDMA, on lanes. Only send, read and write are used, with one element each, so every device can do it.

mod connect;
mod progress;
mod rdma_qp;
mod links;
mod endpoint;
mod buffers;
mod link;
mod moves;
mod credits;
mod interface;
mod wire;

#[cfg(test)]
pub use wire::fuzz;

use endpoint::GOODBYE_AT;
pub use endpoint::Verbs;
use link::{LinkState, WorkId, WorkKind};

use super::device::{PostFlags, SendOpcode};
use crate::{
    base::PeerId,
    os::process::coarse_time,
    transport::{Outgoing, Sink},
};

impl Verbs {
    /// Polls, and says whether there was work or is some under way.
    #[inline]
    pub fn advance(&mut self, sink: &mut impl Sink) -> bool {
        let completions = self.take_completions(sink);
        // Reading events is a system call, so it waits for the clock to tick unless a link is being made.
        let is_dialling = !self.dials.is_empty() || self.dialling_lanes > 0;
        if is_dialling || coarse_time() != self.events_polled_at {
            self.poll_events(sink);
        }
        if !self.pending_links.is_empty() || self.urgent {
            self.serve_pending(sink);
        }
        completions > 0 || is_dialling
    }

    /// Sends a record and gives its ticket, if there is room.
    #[inline(always)]
    fn post(&mut self, peer: PeerId, record: &Outgoing) -> Option<u64> {
        let link = self.links.get_mut(*self.primaries.get(peer.index())?)?;
        if !link.can_post(&self.sends)
            || !link.credits.allow_record()
            || record.holdable && link.held
            || link.retirement.stops_records()
        {
            return None;
        }
        let (ticket, posted) = link.post(&mut self.sends, record);
        if let Err(failure) = posted {
            // The record is lost with the link, as if that had broken just after it.
            let index = link.index();
            self.fail_to_post(index, failure);
        }
        Some(ticket)
    }

    /// Tells the peer that the link is ending on purpose. Gives the request's id, if it could be posted.
    fn post_goodbye(&mut self, index: usize) -> Option<WorkId> {
        let link = &self.links[index];
        let (work, frame) =
            (link.work(WorkKind::Goodbye), self.probe_page.element(GOODBYE_AT, size_of_val(&wire::GOODBYE_FRAME)));
        let posted = link.connection.post(work.0, SendOpcode::Send { immediate: None }, &[frame], PostFlags::SIGNALED);
        posted.map_err(|failure| self.fail_to_post(index, failure)).ok().map(|()| work)
    }
}

impl Drop for Verbs {
    /// An injected message has no completion to wait for, so the application may close while it is on its way.
    fn drop(&mut self) {
        let up = self.links.iter().map(|(_, link)| link).filter(|link| link.state == LinkState::Up);
        let (frames, works): (Vec<_>, Vec<_>) =
            up.map(|link| (link.sending.count(), link.work(WorkKind::Frame))).unzip();
        self.await_work(frames.iter().sum(), |work| works.contains(&work));
        self.links.iter().for_each(|(_, link)| link.connection.disconnect());
    }
}
