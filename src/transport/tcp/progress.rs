//! Polling the sockets, and sleeping on them.

use std::time::Duration;

use super::{
    endpoint::{Tcp, Watched},
    frame,
    link::{Ending, Retirement},
    liveness::CHECK_INTERVAL,
};
use crate::{
    base::{Error, PeerId},
    os::{
        poller::{Events, Poller},
        process::coarse_time,
    },
    transport::{Progress, Sink},
};

/// The bytes that one link may bring in an ordinary poll, and in a thorough one, which is more than a socket holds.
const BUDGET: (usize, bool) = (4 << 20, false);
const THOROUGH_BUDGET: (usize, bool) = (64 << 20, true);
/// A link that has been the only one with data this many times in a row is read without asking the poller, which saves
/// each of its messages a system call. The poller is then asked once in as many polls.
const HOT_STREAK: u32 = 8;
/// How often a sleeper looks for what no descriptor shows.
const NAP: Duration = Duration::from_millis(1);
/// The same for a ticket, at first. A socket shows only when all has been sent, and never when it has been acknowledged.
/// Each further nap is as long as the wait so far, since a peer that computes can hold a ticket up for any time.
const FIRST_TICKET_NAP: Duration = Duration::from_micros(50);

impl Tcp {
    #[inline]
    pub(super) fn has_connections(&self) -> bool {
        self.link_count > 0 || self.is_making_links()
    }

    #[inline]
    fn is_making_links(&self) -> bool {
        !self.dials.is_empty() || !self.callers.is_empty()
    }

    /// Says whether anything came.
    #[inline]
    fn receive(&mut self, peer: PeerId, budget: (usize, bool), sink: &mut impl Sink) -> bool {
        let Some(link) = self.links.get_mut(peer.index()).and_then(Option::as_deref_mut) else { return false };
        match link.receive((peer, sink), &mut self.staging, budget) {
            Ok(false) if !link.is_deferred => return false,
            Ok(_) => {
                // The peer may have asked for data.
                if link.moves.is_sending() || !link.output.is_empty() {
                    link.write_now();
                }
                self.hot = (peer, if self.hot.0 == peer { self.hot.1.saturating_add(1) } else { 0 });
                self.follow_up(peer);
            }
            Err(ending) => self.end(peer, ending, sink),
        }
        true
    }

    /// Takes all that the peer has written, which its kernel may be holding back for our acknowledgement.
    pub(super) fn receive_all(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool {
        let has_read = self.receive(peer, THOROUGH_BUDGET, sink);
        if has_read {
            self.with_link(peer, |link| link.pacing.settle(&link.socket));
            self.receive(peer, THOROUGH_BUDGET, sink);
        }
        has_read
    }

    /// Ends a link whose records have all been given.
    #[inline(never)]
    pub(super) fn end(&mut self, peer: PeerId, ending: Ending, sink: &mut impl Sink) {
        let Some(mut link) = self.remove_link(peer) else { return };
        link.confirm(peer, sink);
        match ending {
            Ending::Retired { owes_agreement } => {
                if owes_agreement {
                    self.close_with(peer, link, frame::AGREE);
                }
                sink.retired(peer);
            }
            Ending::Failed(error) => {
                let at = link.listener.unwrap_or(self.socket);
                match error {
                    Error::FI_ECONNRESET | Error::FI_ECANCELED => {}
                    Error::FI_EIO => log::warn!("the peer at {at} has broken the protocol, and is cut off"),
                    _ => log::warn!("the connection to {at} has failed: {error}"),
                }
                // What is still in the kernel must not reach the peer after we have reported it lost.
                link.socket.reset_at_close();
                drop(link);
                sink.closed(peer, error);
            }
        }
    }

    /// Says whether there was anything to do, beside pacing.
    #[inline]
    fn serve_pending(&mut self, sink: &mut impl Sink) -> bool {
        let (mut is_busy, count) = (false, self.pending.len());
        for turn in 0..count {
            let peer = self.pending[turn];
            let Some(link) = self.link_mut(peer).filter(|link| link.is_pending) else { continue };
            link.is_pending = false;
            link.pacing.on_poll(&link.socket);
            if link.has_work() || link.is_deferred {
                is_busy = true;
                self.serve_link(peer, sink);
            } else if link.confirm(peer, sink) {
                (is_busy, self.stalled_since) = (true, None);
            }
            self.follow_up(peer);
        }
        self.pending.drain(..count);
        is_busy
    }

    #[inline(never)]
    fn serve_link(&mut self, peer: PeerId, sink: &mut impl Sink) {
        let Some(link) = self.link_mut(peer) else { return };
        if !link.is_full && (!link.output.is_empty() || link.moves.is_sending()) {
            link.write();
        }
        link.confirm(peer, sink);
        if link.is_deferred || link.failure.is_some() {
            self.receive(peer, THOROUGH_BUDGET, sink);
        } else if link.must_read() {
            self.receive(peer, BUDGET, sink);
        }
        if let Some(error) = self.link(peer).filter(|link| !link.is_deferred).and_then(|link| link.failure) {
            self.end(peer, error.into(), sink);
        }
    }

    fn on_link_ready(&mut self, peer: PeerId, is_thorough: bool, sink: &mut impl Sink) {
        if let Some(link) = self.link_mut(peer).filter(|link| link.is_full || link.is_draining) {
            let before = link.output.written();
            link.write();
            link.confirm(peer, sink);
            if link.output.written() > before {
                self.background.note_advance();
            }
            self.follow_up(peer);
        }
        _ = if is_thorough { self.receive_all(peer, sink) } else { self.receive(peer, BUDGET, sink) };
    }

    /// Gives the number of events.
    #[inline(never)]
    fn poll_events(&mut self, is_thorough: bool, sink: &mut impl Sink) -> usize {
        let mut events = Events::default();
        let events = self.poller.ready(&mut events);
        let count = events.len();
        for token in events {
            match Watched::from_token(token) {
                Watched::Link(peer) => self.on_link_ready(peer, is_thorough, sink),
                Watched::Dial(peer) => self.on_dial_ready(peer, sink),
                Watched::Caller(number) => self.on_caller_ready(number, sink),
                Watched::Listener => self.accept(sink),
                Watched::Timer => {
                    self.timer.stop();
                    // Off the clock's grid, so that the next poll is due.
                    (self.needs_rearm, self.last_tick) = (true, self.last_tick.saturating_sub(Duration::from_nanos(1)));
                }
            }
        }
        count
    }

    /// Does what is due by the clock.
    #[inline(never)]
    fn keep_time(&mut self, sink: &mut impl Sink) {
        self.last_tick = coarse_time();
        if !self.closing.is_empty() {
            self.advance_closing();
        }
        if !self.has_connections() && self.accept_at.is_none() {
            return;
        }
        self.expire_callers(sink);
        self.advance_dials(sink);
        if self.now() >= self.next_check {
            self.next_check = self.now() + CHECK_INTERVAL;
            self.check_dials(sink);
            (0..self.links.len() as u32).for_each(|peer| self.check_link(PeerId(peer), sink));
        }
    }

    fn check_link(&mut self, peer: PeerId, sink: &mut impl Sink) {
        let (now, limit) = (self.now(), self.settings.peer_timeout);
        let Some(link) = self.link_mut(peer) else { return };
        if link.retirement == Retirement::Declined {
            link.retirement = Retirement::None;
            sink.stayed(peer);
        }
        let is_awaited = sink.is_awaited(peer) || !link.output.is_empty() || link.retirement != Retirement::None;
        if !is_awaited || link.is_deferred {
            link.liveness.rest(&link.socket);
        } else if link.liveness.is_cut(&link.socket, link.listener, limit, now) {
            let variable = self.settings.profile.variable("peer_timeout");
            log::warn!("a peer's host has not answered for {limit:?}, the limit that {variable} sets");
            self.receive(peer, THOROUGH_BUDGET, sink);
            self.end(peer, Ending::Failed(Error::FI_ETIMEDOUT), sink);
        }
    }

    #[inline(never)]
    fn poll_sockets(&mut self, is_tick: bool, sink: &mut impl Sink) -> bool {
        let mut is_busy = !self.pending.is_empty() && self.serve_pending(sink);
        self.polls = self.polls.wrapping_add(1);
        let (hot, streak) = self.hot;
        let has_hot = !is_tick && self.full_links == 0 && !self.is_making_links() && self.link(hot).is_some();
        is_busy |=
            match has_hot && (self.link_count == 1 || streak >= HOT_STREAK && !self.polls.is_multiple_of(HOT_STREAK)) {
                true => self.receive(hot, BUDGET, sink),
                false => self.poll_events(false, sink) > 0,
            };
        if is_tick {
            self.keep_time(sink);
        }
        is_busy
    }
}

impl Progress for Tcp {
    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let is_tick = self.is_poll_due();
        (is_tick || self.has_connections()) && self.poll_sockets(is_tick, sink)
    }

    fn poll_thoroughly(&mut self, sink: &mut impl Sink) {
        for turn in 0..self.pending.len() {
            self.link_mut(self.pending[turn]).into_iter().for_each(|link| link.pacing.settle(&link.socket));
        }
        self.serve_pending(sink);
        // The kernel moves the sockets that it has named to the end of its list.
        for _ in 0..=(self.link_count + self.dials.len() + self.callers.len()) / Poller::BATCH {
            if self.poll_events(true, sink) < Poller::BATCH {
                break;
            }
        }
        if self.is_poll_due() {
            self.keep_time(sink);
        }
    }

    #[inline(always)]
    fn is_poll_due(&self) -> bool {
        coarse_time() != self.last_tick
    }

    #[inline(always)]
    fn last_tick(&self) -> Duration {
        self.last_tick
    }

    fn arm(&mut self) -> bool {
        let (mut is_quiet, mut naps, mut awaits_kernel) = (true, !self.closing.is_empty(), false);
        for turn in 0..self.pending.len() {
            let Some(link) = self.link_mut(self.pending[turn]) else { continue };
            link.pacing.settle(&link.socket);
            is_quiet &= !link.has_work();
            naps |= link.is_deferred;
            awaits_kernel |= link.awaits_kernel();
            if link.start_draining() {
                self.follow_up(self.pending[turn]);
            }
        }
        if naps || self.has_connections() || self.accept_at.is_some() {
            let now = self.now();
            self.stalled_since = awaits_kernel.then(|| self.stalled_since.unwrap_or(now));
            let ticket = self.stalled_since.map(|since| now + FIRST_TICKET_NAP.max(now - since));
            let dials = self.dials.values().map(|dial| dial.dialler.next_timeout());
            let times = dials.chain(self.callers.values().map(|caller| caller.deadline)).chain(self.accept_at);
            let check = self.has_connections().then_some(self.next_check);
            let next = times.chain(check).chain(ticket).chain(naps.then_some(now + NAP)).min();
            self.timer.start(next.unwrap_or(now).saturating_sub(now));
        }
        is_quiet
    }

    fn take_needs_rearm(&mut self) -> bool {
        std::mem::take(&mut self.needs_rearm)
    }
}
