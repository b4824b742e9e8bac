//! An RDM endpoint on a device as a transport: what the engine and the routes call.

use std::time::{Duration, Instant};

use super::{
    endpoint::Verbs,
    link::{LinkRole, RetirementState, VerbsLinkState},
    progress::PATIENCE,
    wire,
    work_id::{WorkId, WorkKind},
};
use crate::{
    base::{Address, Error, Flags, Path, PeerId, Result, RmaIov, RmaIovs, Settings},
    mem::Loan,
    os::poller::Poller,
    os::process::coarse_time,
    transport::{
        Capabilities, Copies, Dial, Direction, Enabling, LinkFacts, Links, Move, Outgoing, Pace, PeerCopy, Progress,
        Reach, Records, Resources, Routable, Sink, Verdict, Withdraw,
        dialler::LinkStage,
        verbs::device::{CmOutcome, RdmaEventKind, cannot},
    },
};

const BACKLOG: i32 = 1024;
/// The coarse clock may lag the timer by this much.
const CLOCK_LAG: Duration = Duration::from_millis(10);
/// A link that takes longer to come up is waiting for a peer that computes.
const USUAL_DIAL: Duration = Duration::from_millis(500);

impl Routable for Verbs {
    const NAME: &str = "verbs";

    fn open(resources: &Resources, address: &mut Address) -> Result<Option<Box<Self>>> {
        let service = address.port();
        let settings = Settings { auth_key: resources.auth_key.cloned(), ..Settings::clone(resources.settings) };
        let open = |regions| Self::new(regions, service, address.context, &settings).map(Box::new);
        let verbs = resources.device.map(open).transpose()?;
        address.socket = verbs.as_ref().map_or(address.socket, |verbs| verbs.address.socket);
        address.rdma = verbs.is_some();
        Ok(verbs)
    }

    fn enable(&mut self, address: Address, enabling: &Enabling) -> Result {
        self.rdma.enable(enabling);
        self.address = Address { socket: self.address.socket, rdma: true, ..address };
        self.listener.listen(BACKLOG).map_err(cannot("listen for RDMA connections"))
    }

    fn obstacle(Reach { settings, has_device, .. }: &Reach, address: &Address) -> Option<String> {
        match has_device {
            true => (!address.rdma).then(|| "it has no RDMA address".into()),
            false if settings.has_verbs() => Some("this domain has no RDMA device".into()),
            false if settings.profile.has_verbs => {
                Some(format!("{} leaves it out", settings.profile.variable("transports")))
            }
            false => Some(format!("the provider {} has only shared memory", settings.profile.name)),
        }
    }

    fn reaches(&self, address: &Address, _: bool) -> Result<bool> {
        Ok(address.rdma)
    }

    fn is_established(&self, peer: PeerId) -> bool {
        self.primary(peer).is_some() && !self.dials.contains_key(&peer)
    }

    fn has_links(&self) -> bool {
        !self.links.is_empty() || !self.dials.is_empty()
    }

    fn poller(&self) -> &Poller {
        &self.poller
    }

    /// The device would take a forked child's word for its parent's.
    fn may_drop(&self) -> bool {
        !self.poller.is_inherited()
    }
}

impl Links for Verbs {
    fn count_accesses(&mut self) {
        self.rdma.count_accesses();
    }

    fn facts(&self, peer: PeerId) -> LinkFacts {
        LinkFacts { transport: Self::NAME, is_up: self.is_established(peer), process: 0 }
    }

    fn connect(&mut self, peer: PeerId, address: &Address, dial: Dial) -> Result {
        self.dial(peer, address, dial)
    }

    fn is_connecting(&self, peer: PeerId) -> bool {
        self.dials.get(&peer).is_some_and(|dial| coarse_time() < dial.began + USUAL_DIAL)
    }

    #[inline]
    fn capabilities(&self, _: PeerId) -> Capabilities {
        Capabilities {
            eager_limit: self.settings.rdma_threshold,
            copy_limit: usize::MAX,
            one_sided: true,
            keeps_injects: false,
            is_stream: false,
        }
    }

    fn retire(&mut self, peer: PeerId) {
        let Some(index) = self.primary(peer) else { return };
        let link = &mut self.links[index];
        // A link to ourselves has a second end.
        if link.companion.is_some() || link.retirement.stops_records() {
            return;
        }
        if link.state == VerbsLinkState::Up {
            (link.retirement, link.owed.leave) = (RetirementState::Asked, true);
            self.mark_pending(index);
            self.send_control(index);
        } else {
            link.retirement = RetirementState::Declined;
        }
    }

    fn disconnect(&mut self, peer: PeerId, error: Error) {
        let up = self.primary(peer).filter(|&index| self.links[index].state == VerbsLinkState::Up);
        if let Some(work) = up.filter(|_| error == Error::FI_ECANCELED).and_then(|index| self.post_goodbye(index)) {
            self.await_work(1, |other| other == work);
        }
        self.forget(peer);
    }
}

impl Verbs {
    #[inline(always)]
    fn can_send(&self, index: usize, record: &Outgoing) -> bool {
        let link = &self.links[index];
        let is_stopped = record.holdable && link.held || link.retirement.stops_records();
        link.can_post(&self.sends)
            && link.credits.allow_record()
            && !is_stopped
            && (wire::frame_len(record) <= link.connection.inline_size() || link.sending.may_keep_buffer(&self.sends))
    }

    /// Takes in what says that frames have arrived or never will, at a close. Says whether any are left.
    fn has_unconfirmed(&mut self) -> bool {
        while self.take_early_completions() {}
        for completion in std::mem::take(&mut self.early_completions) {
            let work = WorkId(completion.id());
            let is_send = matches!(work.kind(), WorkKind::Frame | WorkKind::Probe);
            if let Some(link) = self.links.get_mut(work.index()).filter(|it| is_send && it.serial() == work.serial()) {
                link.sending.end_through(&mut self.sends, work);
                link.probing &= work.kind() != WorkKind::Probe;
                if !completion.status().is_success() {
                    self.fail(work.index(), Error::FI_EIO);
                }
            }
        }
        while let Some(event) = self.events.next() {
            let index = event.token as usize;
            if matches!(event.kind, RdmaEventKind::Outcome(CmOutcome::Disconnected)) && self.links.contains(index) {
                self.fail(index, Error::FI_ECONNRESET);
            }
        }
        let open = self.links.iter().filter(|(_, link)| link.state == VerbsLinkState::Up && link.sending.count() > 0);
        let open: Vec<_> = open.map(|(index, _)| index).collect();
        open.iter().for_each(|&index| self.confirm(index));
        self.post_chain();
        !open.is_empty()
    }
}

impl Records for Verbs {
    /// Out of line, so that it does not weigh on the shared-memory path beside it.
    #[inline(never)]
    fn send(&mut self, peer: PeerId, record: Outgoing) -> Option<Path> {
        let index = self.primary(peer)?;
        if !self.rdma.noting().is_empty() && !self.send_notes_of(index) {
            return None;
        }
        if self.chained.is_some_and(|other| {
            other != index || self.links[index].sending.is_chain_full() || !self.can_send(index, &record)
        }) {
            self.post_chain();
        }
        if !self.can_send(index, &record) {
            return None;
        }
        self.links[index].write(&mut self.sends, &record);
        if self.is_gathering || record.pace == Pace::More {
            self.chained = Some(index);
            // A thread that sleeps may be the only one to poll.
            self.needs_rearm |= !self.is_gathering;
        } else {
            self.chained = None;
            self.post_frames(index);
        }
        Some(Path::VerbsSend)
    }

    fn fragment(&mut self, peer: PeerId, _: usize) -> usize {
        let theirs = self.link(peer).map_or(0, |link| link.fragment);
        theirs.clamp(wire::LEAST_FRAGMENT, self.fragment).into()
    }

    #[inline]
    fn unconfirmed(&mut self, peer: PeerId) -> Option<u64> {
        let index = self.primary(peer)?;
        self.confirm(index);
        let sending = &self.links[index].sending;
        (sending.count() > 0).then_some(sending.written)
    }

    fn gather(&mut self, _: PeerId, is_on: bool) {
        self.is_gathering = is_on;
        if !is_on {
            self.post_chain();
        }
    }

    fn hold(&mut self, peer: PeerId, hold: bool) {
        let Some(primary) = self.primary(peer) else { return };
        let loopback = self.links[primary].companion.filter(|&index| self.links[index].role == LinkRole::Loopback);
        let index = loopback.unwrap_or(primary);
        let link = &mut self.links[index];
        link.owed.announce_hold |= std::mem::replace(&mut link.holding, hold) != hold;
        if !self.send_control(index) {
            self.mark_pending(index);
        }
    }

    fn is_held(&self, peer: PeerId) -> bool {
        self.primary(peer).is_some_and(|index| self.links[index].held)
    }
}

impl Copies for Verbs {
    fn grant(&mut self, peer: PeerId, buffer: Loan, direction: Direction) -> Option<RmaIovs> {
        // A message that is offered only because its receiver is short of memory is not worth a registration.
        if buffer.len() <= self.settings.rdma_threshold {
            return None;
        }
        let granted = self.rdma.grant(peer, self.link_if_up(peer), buffer, direction);
        self.send_notes();
        granted
    }

    fn release(&mut self, peer: PeerId, granted: &RmaIovs) {
        self.rdma.release(peer, granted);
    }

    fn revoke(&mut self, peer: PeerId) {
        let has_carried_records = |index: &usize| self.links[*index].stage() == LinkStage::Established;
        self.rdma.revoke(peer, self.primary(peer).filter(has_carried_records));
        self.send_notes();
    }

    /// Out of line, so that it does not weigh on the shared-memory path beside it. Any question that it leaves goes
    /// ahead of the records that carry the access instead.
    #[inline(never)]
    fn check(&mut self, peer: PeerId, iov: RmaIov, access: Flags) -> Verdict {
        let reaches = self.link_if_up(peer).is_some_and(|index| self.rdma.reaches(index, iov, access));
        if reaches { Verdict::Device } else { Verdict::Unknown }
    }

    fn start_move(&mut self, peer: PeerId, work: Move) -> bool {
        let started = self.link_if_up(peer).is_some_and(|index| self.rdma.start_move(index, work));
        self.send_notes();
        started
    }

    fn stop_move(&mut self, peer: PeerId, token: u64) {
        self.rdma.stop_move(peer, self.primary(peer), token);
        self.send_notes();
    }
}

/// Only the device copies, and that never stops half way.
impl Withdraw for Verbs {
    fn copies_in_region(&mut self, key: u64) -> Vec<PeerCopy> {
        // The note goes with the next poll or record, which is before the key can be said to name another region.
        self.rdma.on_region_closed(key);
        Vec::new()
    }
}

impl Progress for Verbs {
    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.post_chain();
        let completions = self.take_completions(sink);
        // Reading events is a system call, so it waits for the clock to tick unless a link is being made.
        let (is_dialling, is_moving) = (!self.dials.is_empty(), self.rdma.is_busy());
        if is_dialling || self.is_poll_due() {
            self.poll_events(sink);
        }
        if !self.pending_links.is_empty() || self.urgent {
            self.serve_pending(sink);
        }
        if is_moving {
            self.rdma.poll(sink);
        }
        self.send_notes();
        completions > 0 || is_dialling || is_moving
    }

    fn poll_thoroughly(&mut self, sink: &mut impl Sink) {
        self.post_chain();
        self.poll_events(sink);
        self.drain(sink);
        self.serve_pending(sink);
        self.rdma.poll(sink);
        self.send_notes();
    }

    #[inline(always)]
    fn is_poll_due(&self) -> bool {
        self.chained.is_some() || coarse_time() != self.events_polled_at
    }

    #[inline(always)]
    fn last_tick(&self) -> Duration {
        self.events_polled_at
    }

    fn arm(&mut self) -> bool {
        self.post_chain();
        self.notifications.drain();
        if self.queues.send_completions.arm().is_err() {
            return false;
        }
        self.take_early_completions();
        match if self.links.is_empty() { self.next_timeout } else { self.next_timeout.min(self.next_watch) } {
            Duration::MAX => self.timer.stop(),
            time => self.timer.start(time.saturating_sub(coarse_time()) + CLOCK_LAG),
        }
        self.rdma.arm() && self.early_completions.is_empty() && !self.urgent
    }

    fn take_needs_rearm(&mut self) -> bool {
        std::mem::take(&mut self.needs_rearm) | self.rdma.take_needs_rearm()
    }
}

impl Drop for Verbs {
    /// An injected message has no completion to wait for, so the application may close while it is on its way.
    fn drop(&mut self) {
        let deadline = Instant::now() + PATIENCE;
        while self.has_unconfirmed() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(20));
        }
        self.links.iter().for_each(|(_, link)| link.connection.prepare_to_drop());
    }
}
