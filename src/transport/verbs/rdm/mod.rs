//! The engine's transport over reliable queue pairs, one for each peer, made at the first send.
//!
//! Records are copied to registered buffers and sent to a receive queue that all links share. Credits ensure that
//! a buffer is waiting there, so nothing depends on receiver-not-ready retries, which iWARP lacks. Bulk data moves
//! by RDMA, on lanes. Only send, read and write are used, with one element each, so every device can do it.

mod connect;
mod progress;
mod lanes;
mod roster;
mod endpoint;
mod buffers;
mod link;
mod moves;
mod credits;
mod wire;

#[cfg(test)]
pub use wire::fuzz;

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use endpoint::GOODBYE_AT;
pub use endpoint::Verbs;
use lanes::WITHOUT_RDMA;
use link::{Retirement, Role, State, Work, WorkKind};
use moves::{Exposed, Pass};

use super::device::{Operation, PostFlags};
use crate::{
    base::{Address, Error, Flags, Path, PeerId, Piece, Pieces, Result, Settings},
    mem::{Buffer, Payload},
    os::process::coarse_time,
    transport::{Dial, Direction, Header, Move, Outgoing, Sink, Transport, Urgency, Verdict},
};

/// The coarse clock may lag the timer by this much.
const CLOCK_LAG: Duration = Duration::from_millis(10);
/// A link that takes longer to come up is waiting for a peer that computes.
const USUAL_DIAL: Duration = Duration::from_millis(500);

impl Verbs {
    /// Whether the peer's link may have carried records.
    pub fn is_up(&self, peer: PeerId) -> bool {
        self.primary(peer).is_some() && !self.dials.contains_key(&peer)
    }

    /// Whether this is a forked child's copy, which must be neither used nor dropped.
    pub fn is_inherited(&self) -> bool {
        self.poller.is_inherited()
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Polls, and says whether there was work or is some under way.
    #[inline]
    pub fn advance(&mut self, sink: &mut impl Sink) -> bool {
        let completions = self.take_completions(sink);
        // Reading events is a system call, so it waits for the clock to tick unless a link is being made.
        let is_dialling = !self.dials.is_empty() || self.dialling_lanes > 0;
        if is_dialling || coarse_time() != self.looked {
            self.look_around(sink);
        }
        if !self.agenda.is_empty() || self.urgent {
            self.attend(sink);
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
    fn post_goodbye(&mut self, index: usize) -> Option<Work> {
        let link = &self.links[index];
        let (work, frame) =
            (link.work(WorkKind::Goodbye), self.beacon.element(GOODBYE_AT, size_of_val(&wire::GOODBYE_FRAME)));
        let posted = link.connection.post(work.0, Operation::Send { immediate: None }, &[frame], PostFlags::SIGNALED);
        posted.map_err(|failure| self.fail_to_post(index, failure)).ok().map(|()| work)
    }
}

impl Transport for Verbs {
    fn connect(&mut self, peer: PeerId, address: &Address, dial: Dial) -> Result {
        self.dial(peer, address, dial == Dial::UntilTimeout)
    }

    fn is_connecting(&self, peer: PeerId) -> bool {
        self.dials.get(&peer).is_some_and(|dial| coarse_time() < dial.began + USUAL_DIAL)
    }

    fn retire(&mut self, peer: PeerId) {
        let Some(index) = self.primary(peer) else { return };
        let link = &mut self.links[index];
        // A link to ourselves has a mirror.
        if link.companion.is_some() || link.retirement.stops_records() {
            return;
        }
        if link.state == State::Up {
            (link.retirement, link.errands.leave) = (Retirement::Asked, true);
            self.note(index);
            self.send_control(index);
        } else {
            link.retirement = Retirement::Declined;
        }
    }

    fn disconnect(&mut self, peer: PeerId, error: Error) {
        let up = self.primary(peer).filter(|&index| self.links[index].state == State::Up);
        if let Some(work) = up.filter(|_| error == Error::CANCELED).and_then(|index| self.post_goodbye(index)) {
            self.await_work(1, |other| other == work);
        }
        self.forget(peer);
    }

    /// Out of line, so that it does not weigh on the shared-memory path beside it.
    #[inline(never)]
    fn send(&mut self, peer: PeerId, record: Outgoing) -> Option<Path> {
        self.post(peer, &record).map(|_| Path::VerbsSend)
    }

    #[inline(always)]
    fn send_message(&mut self, peer: PeerId, header: Header, payload: Payload) -> Option<(Path, Option<u64>)> {
        let record =
            Outgoing { header, extra: &[], payload, total: payload.len(), holdable: true, urgency: Urgency::Normal };
        self.post(peer, &record).map(|ticket| (Path::VerbsSend, Some(ticket)))
    }

    fn fragment(&mut self, _: PeerId, _: usize) -> usize {
        wire::FRAGMENT
    }

    fn eager_limit(&mut self, _: PeerId, _: usize) -> usize {
        self.settings.rdma_threshold
    }

    #[inline]
    fn unconfirmed(&self, peer: PeerId) -> Option<u64> {
        let link = self.links.get(self.primary(peer)?)?;
        (link.sending.count() > 0).then_some(link.sending.posted)
    }

    fn hold(&mut self, peer: PeerId, hold: bool) {
        let Some(primary) = self.primary(peer) else { return };
        let mirror = self.links[primary].companion.filter(|&index| self.links[index].role == Role::Mirror);
        let index = mirror.unwrap_or(primary);
        let link = &mut self.links[index];
        link.errands.announce_hold |= std::mem::replace(&mut link.holding, hold) != hold;
        if !self.send_control(index) {
            self.note(index);
        }
    }

    fn is_held(&self, peer: PeerId) -> bool {
        self.primary(peer).is_some_and(|index| self.links[index].held)
    }

    #[inline(always)]
    fn is_poll_due(&self) -> bool {
        coarse_time() != self.looked
    }

    fn expose(&mut self, peer: PeerId, buffer: &Buffer, direction: Direction) -> Option<Pieces> {
        // A message that is offered only because its receiver is short of memory is not worth a registration.
        if buffer.len() <= self.settings.rdma_threshold {
            return None;
        }
        let all = self.exposed.entry(peer).or_insert_with(|| {
            self.pass = Pass(self.pass.0.wrapping_add(1));
            Exposed::new(self.pass)
        });
        let exposed = all.add(&self.queues.domain, buffer, direction);
        exposed.map_err(|failure| self.warn_of_memory(failure, WITHOUT_RDMA)).ok()?
    }

    fn conceal(&mut self, peer: PeerId, exposed: &Pieces) {
        if let Some(all) = self.exposed.get_mut(&peer) {
            all.remove(exposed);
        }
    }

    fn revoke(&mut self, peer: PeerId) {
        self.exposed.remove(&peer);
    }

    #[inline]
    fn check(&mut self, _: PeerId, _: Piece, _: Flags) -> Verdict {
        Verdict::Unknown
    }

    fn start_move(&mut self, peer: PeerId, work: &Move) -> bool {
        !work.remote_is_regions && (1..=work.remote.len()).contains(&work.local.len()) && self.add_move(peer, work)
    }

    fn stop_move(&mut self, peer: PeerId, token: u64) {
        self.remove_move(peer, token);
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) {
        self.advance(sink);
    }

    fn poll_thoroughly(&mut self, sink: &mut impl Sink) {
        self.look_around(sink);
        self.drain(sink);
        self.attend(sink);
    }

    fn arm(&mut self) -> bool {
        self.notifications.drain();
        if self.queues.send_completions.arm().is_err() {
            return false;
        }
        self.stash_completions();
        match if self.links.is_empty() { self.next_chore } else { self.next_chore.min(self.next_watch) } {
            Duration::MAX => self.timer.stop(),
            time => self.timer.start(time.saturating_sub(coarse_time()) + CLOCK_LAG),
        }
        self.stash.is_empty() && !self.urgent
    }

    fn take_stirred(&mut self) -> bool {
        std::mem::take(&mut self.stirred)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Drop for Verbs {
    /// An injected message has no completion to wait for, so the application may close while it is on its way.
    fn drop(&mut self) {
        let up = self.links.iter().map(|(_, link)| link).filter(|link| link.state == State::Up);
        let (frames, works): (Vec<_>, Vec<_>) =
            up.map(|link| (link.sending.count(), link.work(WorkKind::Frame))).unzip();
        self.await_work(frames.iter().sum(), |work| works.contains(&work));
        self.links.iter().for_each(|(_, link)| link.connection.disconnect());
    }
}
