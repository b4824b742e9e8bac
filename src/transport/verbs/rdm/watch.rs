//! Finding out what no completion would tell: that a link is cut, that unsignalled frames have arrived, and that the
//! device has failed.

use std::time::Duration;

use super::{
    buffers::PROBE_AT,
    credits::MIN_WINDOW,
    endpoint::Verbs,
    link::{RetirementState, VerbsLinkState},
    work_id::WorkKind,
};
use crate::{
    base::Error,
    transport::{
        Sink,
        verbs::device::{Fault, PostFlags, SendOpcode},
    },
};

pub const WATCH_INTERVAL: Duration = Duration::from_secs(1);

impl Verbs {
    /// Sees to it that a completion follows a link's last frame.
    #[inline]
    pub(super) fn confirm(&mut self, index: usize) {
        let sending = &mut self.links[index].sending;
        sending.signal_last();
        if sending.has_silent_tail() {
            self.probe(index);
        }
    }

    /// Posts a read behind all frames. The peer's device answers it, so a stopped process stays alive.
    #[inline(never)]
    fn probe(&mut self, index: usize) {
        self.post_chain();
        let link = &mut self.links[index];
        let Some(from) = link.probe_page.filter(|_| link.state == VerbsLinkState::Up) else { return };
        if link.probing {
            link.wants_probe = true;
            return;
        }
        let (work, sink) = (link.sending.cover(link.work(WorkKind::Probe)), self.probe_page.element(PROBE_AT, 1));
        match link.connection.post(work.0, SendOpcode::Read { from }, &[sink], PostFlags::SIGNALED) {
            Ok(()) => link.probing = true,
            Err(failure) => self.fail_to_post(index, failure),
        }
    }

    /// A peer may take our last frames and close before a probe confirms them. The probe's flush then does.
    #[cold]
    pub(super) fn flush_probe(&mut self, index: usize, sink: &mut impl Sink) {
        let link = &self.links[index];
        let is_open = link.probing && link.sending.count() > 0 && !link.is_flushing;
        if is_open && link.state == VerbsLinkState::Failed(Error::FI_ECONNRESET) && link.connection.fail().is_ok() {
            let serial = link.serial();
            self.await_work(1, |work| (work.kind(), work.index(), work.serial()) == (WorkKind::Probe, index, serial));
            self.drain(sink);
        }
    }

    /// Fails every link if the device or one of our queues is broken for good.
    pub(super) fn read_async_events(&mut self) {
        let known = std::mem::replace(&mut self.fault, self.async_events.read());
        let Some(fault) = self.fault.filter(|_| self.fault != known) else { return };
        log::warn!("{} reports {fault}", self.port().device);
        if fault != Fault::PortDown {
            let all: Vec<_> = self.links.iter().map(|(index, _)| index).collect();
            all.into_iter().for_each(|index| self.fail(index, Error::FI_EIO));
        }
    }

    /// Probes the silent links that something waits on, since a side with nothing outstanding never hears of a cut.
    /// The others are left alone, and so outlast an outage. Also takes credits back from idle links.
    pub(super) fn watch(&mut self, sink: &mut impl Sink) {
        self.read_async_events();
        let recall = std::mem::take(&mut self.receives.is_short);
        self.receives.busy_links = 0;
        let up = self.links.iter().filter(|(_, link)| link.state == VerbsLinkState::Up).map(|(index, _)| index);
        for index in up.collect::<Vec<_>>() {
            let link = &mut self.links[index];
            if link.retirement == RetirementState::Declined {
                link.retirement = RetirementState::None;
                sink.stayed(link.peer);
            }
            let activity = std::mem::take(&mut link.activity);
            let is_awaited = sink.is_awaited(link.peer) || link.retirement.stops_records();
            let waiting = link.probing || link.sending.expects_completion();
            self.receives.busy_links += usize::from(activity.received);
            link.stalled = if waiting && !activity.completed { link.stalled + 1 } else { 0 };
            link.owed.recall |= recall && !activity.received && link.credits.window() > MIN_WINDOW + 1;
            if link.stalled > 1 && self.fault == Some(Fault::PortDown) {
                self.fail(index, Error(libc::ENETDOWN));
            } else if link.stalled > 1 && WATCH_INTERVAL * link.stalled >= self.settings.peer_timeout {
                let variable = self.settings.profile.variable("peer_timeout");
                log::warn!("a peer's device has not answered for {} s, the limit that {variable} sets", link.stalled);
                self.fail(index, Error::FI_ETIMEDOUT);
            } else {
                if link.owed.recall {
                    self.mark_pending(index);
                }
                if is_awaited && !waiting && !activity.completed {
                    self.probe(index);
                }
            }
        }
    }
}
