//! A poll: completions, control frames and connection events.

use std::time::{Duration, Instant};

use super::{
    buffers::GOODBYE_AT,
    endpoint::Verbs,
    link::{ControlOwed, LinkRole, RetirementState, VerbsLinkState},
    watch::WATCH_INTERVAL,
    wire::{self, ControlFrame, Frame},
    work_id::{WorkId, WorkKind},
};
use crate::{
    base::Error,
    mem::Payload,
    os::process::coarse_time,
    transport::{
        Flow, Outgoing, Pace, Sink,
        verbs::device::{PostFlags, SendOpcode, WorkCompletion, WorkCompletions, WorkStatus},
    },
};

const BATCH: usize = 16;
/// The longest that a call waits for the device, which answers in microseconds unless the link is cut.
pub const PATIENCE: Duration = Duration::from_secs(1);

impl Verbs {
    /// Handles one batch of completions, and says how many there were.
    #[inline]
    pub(super) fn take_completions(&mut self, sink: &mut impl Sink) -> usize {
        if !self.early_completions.is_empty() {
            std::mem::take(&mut self.early_completions).iter().for_each(|completion| self.complete(completion, sink));
        }
        let mut room = WorkCompletions::<BATCH>::default();
        let completions = self.queues.send_completions.poll(&mut room);
        for completion in completions {
            self.complete(completion, sink);
        }
        completions.len()
    }

    /// Handles every completion that is there now. Credits end it, since no grant is sent meanwhile.
    pub(super) fn drain(&mut self, sink: &mut impl Sink) {
        while self.take_completions(sink) == BATCH {}
    }

    /// Takes completions for a later poll, and says whether there were any.
    pub(super) fn take_early_completions(&mut self) -> bool {
        let mut room = WorkCompletions::<BATCH>::default();
        let completions = self.queues.send_completions.poll(&mut room);
        self.early_completions.extend_from_slice(completions);
        !completions.is_empty()
    }

    /// Waits, outside a poll, until `count` requests of those `wanted` have ended, or [`PATIENCE`] has.
    pub(super) fn await_work(&mut self, count: usize, wanted: impl Fn(WorkId) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while self.early_completions.iter().filter(|completion| wanted(WorkId(completion.id()))).count() < count {
            if !self.take_early_completions() {
                if Instant::now() > deadline {
                    return;
                }
                std::thread::sleep(Duration::from_micros(20));
            }
        }
    }

    fn complete(&mut self, completion: &WorkCompletion, sink: &mut impl Sink) {
        self.needs_rearm = true;
        let work = WorkId(completion.id());
        let index = work.index();
        if work.kind() == WorkKind::Receive {
            return self.receive(index, completion, sink);
        }
        let Some(link) = self.links.get_mut(index).filter(|link| link.serial() == work.serial()) else { return };
        let (ticket, status) = (link.sending.end_through(&mut self.sends, work), completion.status());
        link.probing &= work.kind() != WorkKind::Probe;
        if link.is_dead() {
            return;
        }
        // An unsignalled frame that fails has a completion too, so all before the first failure have arrived.
        if link.role == LinkRole::Primary && !link.is_flushing {
            let has_failed = !status.is_success() && work.kind() == WorkKind::Frame;
            sink.confirmed(link.peer, ticket.saturating_sub(has_failed.into()));
        }
        if !status.is_success() {
            link.is_flushing = true;
            return self.fail_with_status(index, status);
        }
        link.activity.completed = true;
        match work.kind() {
            WorkKind::Probe if std::mem::take(&mut link.wants_probe) => self.confirm(index),
            // All our frames are with the peer, which may not be polling.
            WorkKind::Goodbye if link.retirement == RetirementState::Agreed => self.fail(index, Error::FI_ECANCELED),
            _ => {}
        }
    }

    /// Gives the device the frames that have been waiting for more.
    #[inline]
    pub(super) fn post_chain(&mut self) {
        if let Some(index) = self.chained.take() {
            self.post_frames(index);
        }
    }

    #[inline(never)]
    pub(super) fn post_frames(&mut self, index: usize) {
        if let Some(link) = self.links.get_mut(index).filter(|link| link.state == VerbsLinkState::Up)
            && let Err(failure) = link.sending.post(&mut self.sends, &link.connection)
        {
            // The records are lost with the link, as if that had broken just after them.
            self.fail_to_post(index, failure);
        }
    }

    #[cold]
    fn fail_with_status(&mut self, index: usize, status: WorkStatus) {
        if status.is_flushed() {
            return self.fail(index, Error::FI_ECONNRESET);
        }
        let link = &self.links[index];
        if let Some(socket) = link.connection.id().peer_address().filter(|_| link.state == VerbsLinkState::Up) {
            log::warn!("the link to {} has failed: {status}", socket.ip());
        }
        self.fail(index, if status.errno() == libc::ETIMEDOUT { Error::FI_ETIMEDOUT } else { Error::FI_EIO });
    }

    #[inline(always)]
    fn receive(&mut self, frame: usize, completion: &WorkCompletion, sink: &mut impl Sink) {
        let index = self.by_queue_pair.get(&completion.queue_pair()).copied();
        let index = index.filter(|&index| !self.links[index].is_dead());
        match index {
            None => {}
            // An event is on its way, which says why, and decides on the frames that wait.
            Some(index) if completion.status().is_flushed() && self.links[index].is_unproved() => {
                // The link's own queue would only flush the buffer again.
                return self.repost(None, frame);
            }
            Some(index) if !completion.status().is_success() => self.fail_with_status(index, completion.status()),
            Some(index)
                if self.links[index].deferred.is_empty() && self.take(index, frame, completion.length(), sink) => {}
            Some(index) => {
                self.links[index].deferred.push_back((frame, completion.length()));
                return self.mark_pending(index);
            }
        }
        self.repost(index, frame);
    }

    /// Has a buffer posted again, with the next batch. Those of a dead link's own queue go back with the link.
    #[inline(always)]
    pub(super) fn repost(&mut self, index: Option<usize>, frame: usize) {
        if self.receives.queue.is_some() {
            self.receives.unposted.push(frame as u32);
            self.receives.post_if_due();
        } else if let Some(index) = index {
            let link = &mut self.links[index];
            link.own_receives.unposted.push(frame as u32);
            link.credits.unposted += 1;
            if 4 * link.credits.unposted > link.credits.window() {
                self.post_own_receives(index);
            }
        }
    }

    pub(super) fn post_own_receives(&mut self, index: usize) {
        let link = &mut self.links[index];
        // A queue pair that has failed would flush them, again and again.
        if matches!(link.state, VerbsLinkState::Failed(_) | VerbsLinkState::Dead) {
            return;
        }
        link.credits.unposted = 0;
        if let Err(failure) = self.receives.post_own(&mut link.own_receives, &link.connection) {
            self.fail_to_post(index, failure);
        }
    }

    /// `false` if the engine wants the frame later. Its credit is then not counted, since its buffer stays in use.
    #[inline(always)]
    fn take(&mut self, index: usize, frame: usize, len: usize, sink: &mut impl Sink) -> bool {
        let link = &mut self.links[index];
        if link.is_unproved() {
            // The frame has overtaken the acceptance, and goes if that is refused.
            return matches!(link.state, VerbsLinkState::Failed(_));
        }
        let sound = match wire::read(self.receives.frames.view(frame).slice(0, len)) {
            Some((_, Frame::Goodbye)) => {
                link.state = VerbsLinkState::Failed(Error::FI_ECANCELED);
                self.mark_pending(index);
                return true;
            }
            Some((stamp, Frame::Record(record))) => {
                (link.held, link.activity.received) = (stamp.hold, true);
                match sink.record(link.peer, record) {
                    Flow::Later => return false,
                    flow => flow != Flow::Reject && link.credits.receive(stamp.grant),
                }
            }
            Some((stamp, Frame::Control(control))) if link.credits.receive(stamp.grant) => {
                link.held = stamp.hold;
                self.take_control(index, control)
            }
            Some((stamp, Frame::Note(words))) if link.credits.receive(stamp.grant) => {
                link.held = stamp.hold;
                self.rdma.take_note(index, words)
            }
            _ => false,
        };
        if !sound {
            self.cut_off(index, sink);
        } else if self.links[index].needs_control() {
            self.mark_pending(index);
        }
        true
    }

    /// Offers the engine the frames that it has put off, and says whether it has taken them all.
    #[cold]
    fn take_deferred(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        while let Some((frame, len)) = self.links[index].deferred.pop_front() {
            if !self.take(index, frame, len, sink) {
                self.links[index].deferred.push_front((frame, len));
                return false;
            }
            self.repost(Some(index), frame);
        }
        true
    }

    /// Tells the peer that the link is ending on purpose. Gives the request's id, if it could be posted.
    pub(super) fn post_goodbye(&mut self, index: usize) -> Option<WorkId> {
        self.post_chain();
        let link = &mut self.links[index];
        let work = link.work(WorkKind::Goodbye).with_ticket(link.sending.written);
        let frame = self.probe_page.element(GOODBYE_AT, size_of_val(&wire::GOODBYE_FRAME));
        let posted = link.connection.post(work.0, SendOpcode::Send { immediate: None }, &[frame], PostFlags::SIGNALED);
        posted.map_err(|failure| self.fail_to_post(index, failure)).ok().map(|()| work)
    }

    /// Answers a peer that wants to retire the link. The peer ends the link when it reads the goodbye.
    #[cold]
    fn answer_leave(&mut self, index: usize, sink: &mut impl Sink) {
        let link = &mut self.links[index];
        if link.state == VerbsLinkState::Up && sink.is_idle(link.peer) {
            link.retirement = RetirementState::Agreed;
            // The goodbye's own completion may never come.
            self.confirm(index);
            self.post_goodbye(index);
        } else {
            link.owed.stay = true;
        }
    }

    #[cold]
    fn cut_off(&mut self, index: usize, sink: &mut impl Sink) {
        let socket = self.links[index].connection.id().peer_address();
        log::warn!("cutting off the peer at {:?}, which broke the protocol", socket.map(|socket| socket.ip()));
        self.end(index, Error::FI_EIO, sink);
    }

    fn take_control(&mut self, index: usize, control: ControlFrame) -> bool {
        let link = &mut self.links[index];
        link.owed.surrender |= control.recall;
        link.fragment = control.fragment;
        if control.stay && link.retirement == RetirementState::Asked {
            link.retirement = RetirementState::Declined;
        }
        link.peer_leaving |= control.leave && link.role == LinkRole::Primary;
        let honest = link.credits.take_back(control.surrendered, &mut self.receives.spare);
        if link.probe_page.replace(control.probe_page).is_none() && link.state != VerbsLinkState::Requested {
            self.come_up(index);
        } else if control.leave {
            self.mark_pending(index);
        }
        honest
    }

    /// Sends the control frame that a link owes. `false` if it must wait for a credit or a buffer.
    pub(super) fn send_control(&mut self, index: usize) -> bool {
        let links = self.links.len();
        let link = &mut self.links[index];
        if !link.needs_control() || link.is_dead() {
            return true;
        }
        self.post_own_receives(index);
        let link = &mut self.links[index];
        if !link.can_post(&self.sends) || !link.credits.allow_control() {
            return false;
        }
        let ControlOwed { recall, surrender, leave, stay, .. } = std::mem::take(&mut link.owed);
        if link.activity.received && !recall {
            self.receives.lend(&mut link.credits, links);
        }
        let surrendered = if surrender { link.credits.surrender() } else { 0 };
        let (probe_page, fragment) = (self.probe_page.remote(), self.fragment);
        let header = ControlFrame { probe_page, fragment, recall, surrendered, leave, stay }.header();
        // A link that has sent nothing else is then closed with no probe.
        let frame = Outgoing { pace: Pace::Awaited, ..Outgoing::new(header, Payload::bytes(&[])) };
        link.post(&mut self.sends, &frame).map_err(|failure| self.fail_to_post(index, failure)).is_ok()
    }

    /// Goes through the pending links: reports failed links, and sends control frames.
    #[inline(never)]
    pub(super) fn serve_pending(&mut self, sink: &mut impl Sink) {
        self.urgent = false;
        let mut at = 0;
        while let Some(&index) = self.pending_links.get(at) {
            if matches!(self.links[index].state, VerbsLinkState::Failed(_)) {
                self.drain(sink);
                self.flush_probe(index, sink);
            }
            if !self.links[index].deferred.is_empty() && !self.take_deferred(index, sink) {
                // No event will say that there is memory again.
                (self.urgent, at) = (true, at + 1);
                continue;
            }
            if std::mem::take(&mut self.links[index].peer_leaving) {
                self.answer_leave(index, sink);
            }
            // Draining may have brought a goodbye, or ended the link.
            if let VerbsLinkState::Failed(error) = self.links[index].state {
                self.end(index, error, sink);
            }
            if self.send_control(index) {
                self.links[index].is_pending = false;
                self.pending_links.swap_remove(at);
            } else {
                at += 1;
            }
        }
    }

    /// Reads connection events, and does what the clock asks for.
    #[inline(never)]
    pub(super) fn poll_events(&mut self, sink: &mut impl Sink) {
        while let Some(event) = self.events.next() {
            self.needs_rearm = true;
            self.handle_event(event, sink);
        }
        self.rdma.poll_events();
        let now = coarse_time();
        self.events_polled_at = now;
        if now >= self.next_timeout {
            (self.next_timeout, self.needs_rearm) = (Duration::MAX, true);
            self.drain(sink);
            self.serve_pending(sink);
            self.destroy_dead_links(now, sink);
            self.advance_dials(sink);
        }
        if now >= self.next_watch && !self.links.is_empty() {
            (self.next_watch, self.needs_rearm) = (now + WATCH_INTERVAL, true);
            self.drain(sink);
            self.watch(sink);
        }
    }
}
