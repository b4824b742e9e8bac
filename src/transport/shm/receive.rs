//! Reading rings: a few hot ones on every poll, the rest when their doorbell rings, and one more now and then
//! in case a ring was missed.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::{
    Shm,
    channel::{self, Carrier, Channel, Frame, Ring},
    doorbell,
    link::{Heat, Link, Remote},
    pool::INJECT_BUFFER,
    ring::Geometry,
};
use crate::{
    base::{Error, Path, PeerId},
    mem::{View, Words},
    os::{poll::Timer, process},
    transport::{Flow, Glance, Header, PRIVATE_KINDS, Record, Sink},
};

const HOT_RINGS: usize = 8;
/// How far ahead a reader of one-line records fetches. Further, it would take lines that the writer is about to fill.
const LINES_AHEAD: usize = 3;
/// Polls without a record between looks at the sockets, if the clock has not ticked first.
const IDLE_POLLS_PER_LOOK: u64 = 1024;
/// Polls with records between readings of the clock.
const BUSY_POLLS_PER_CLOCK: u64 = 64;

/// Far longer than a store takes to become visible.
const FIRST_SLEEP: Duration = Duration::from_millis(1);

/// Why reading a ring stopped.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Stop {
    /// There was no record at all.
    Nothing,
    Empty,
    /// The sink has enough, or other rings should have a turn.
    Paused,
    /// The next record is in a staging segment whose descriptor waits in the socket.
    Unmapped,
    Nonsense,
}

/// Where a peer's next record is.
#[derive(Clone, Copy)]
struct Next<'a> {
    channel: &'a Channel,
    start: usize,
    word: u64,
}

impl Next<'_> {
    #[inline(always)]
    fn header(&self, frame: Frame) -> Header {
        let words = [self.channel.load(self.start + 8, Relaxed), self.channel.load(self.start + 16, Relaxed)];
        Header { kind: frame.kind, flags: frame.flags, words }
    }
}

impl Remote {
    /// `own` is our channel to the peer.
    #[inline(always)]
    fn next<'a>(&'a self, own: &'a Channel) -> Option<Next<'a>> {
        let (in_ring, channel) =
            (self.reader.peek::<Ring>(&self.channel), if self.hosts { own } else { &self.channel });
        match self.mailbox.peek(channel, self.reader.position()) {
            Some(word) => Some(Next { channel, start: channel::MAILBOX, word }),
            None => in_ring.map(|(start, word)| Next { channel: &self.channel, start, word }),
        }
    }

    /// Passes the record at `start`, and says whether that has published our position.
    #[inline(always)]
    fn pass(&mut self, start: usize, frame: Frame, urgent: bool) -> bool {
        if start == channel::MAILBOX {
            self.mailbox.advance();
            return false;
        }
        if frame.lines() == 1 {
            self.channel.prepare_read(self.reader.ahead::<Ring>(LINES_AHEAD));
        }
        let publishes = self.reader.advance::<Ring>(frame.lines()) || urgent;
        if publishes {
            self.reader.publish::<Ring>(&self.channel);
        }
        publishes
    }
}

impl Link {
    #[inline(always)]
    pub(super) fn has_record(&self) -> bool {
        let Some(remote) = &self.remote else { return false };
        remote.next(&self.channel).is_some()
    }

    /// Gives the sink at most a ring's worth of records.
    #[inline(always)]
    fn read(&mut self, peer: PeerId, sink: &mut impl Sink, own_timer: &Timer, eager: bool) -> Stop {
        for turn in 0..Ring::LINES {
            let Some(remote) = &self.remote else { return Stop::Nothing };
            let Some(next @ Next { channel, start, word }) = remote.next(&self.channel) else {
                return if turn == 0 { Stop::Nothing } else { Stop::Empty };
            };
            let Some(frame) = Frame::decode(word) else { return Stop::Nonsense };
            let body = start + frame.body();
            let (payload, path) = match (frame.carrier, &self.peer_staging) {
                (Carrier::Ring, _) => (Some(channel.view(body, frame.len)), Path::Inline),
                (Carrier::Pool, _) if frame.len > INJECT_BUFFER => return Stop::Nonsense,
                (Carrier::Pool, _) => (remote.pool.view(channel.load(body, Relaxed) as usize, frame.len), Path::Inject),
                (Carrier::Staging, Some(staging)) => {
                    (staging.view(channel.load(body, Relaxed) as usize, frame.len), Path::Mmap)
                }
                (Carrier::Staging, None) => return Stop::Unmapped,
            };
            let Some(payload) = payload else { return Stop::Nonsense };
            let header = next.header(frame);
            let record =
                Record { header, extra: channel.view(start + channel::HEADER, 8 * frame.extra_words), payload, path };

            let private = frame.kind >= PRIVATE_KINDS;
            let flow = if private { self.help(&record, sink, own_timer) } else { sink.record(peer, record) };
            let Some(remote) = self.remote.as_mut().filter(|_| flow != Flow::Reject) else { return Stop::Nonsense };
            // The writer waits for leased buffers, and for invitations to be read, so it hears of those at once.
            if remote.pass(start, frame, frame.carrier != Carrier::Ring || private) {
                self.offer_room(own_timer);
            }
            if flow == Flow::Enough && !eager {
                break;
            }
        }
        Stop::Paused
    }
}

impl Shm {
    /// Counts as a poll, but leaves to a real one each turn on which that would do more than read the hot rings.
    #[inline(always)]
    pub(super) fn glance_at_rings(&mut self, take: impl FnOnce(PeerId, Header, View) -> bool) -> Glance {
        for &peer in &self.hot {
            let Some(link) = self.links.get_mut(peer) else { continue };
            let Some(remote) = &mut link.remote else { continue };
            let Some(next) = remote.next(&link.channel) else { continue };
            let Some(frame) = Frame::decode_short(next.word) else { return Glance::Declined };
            let (start, payload) = (next.start, next.channel.view(next.start + frame.body(), frame.len));
            let is_routine = remote.heat == Heat::Busy && !(self.busy_polls + 1).is_multiple_of(BUSY_POLLS_PER_CLOCK);
            if !is_routine || !take(peer, next.header(frame), payload) {
                return Glance::Declined;
            }
            (self.busy_polls, self.idle_polls) = (self.busy_polls + 1, 0);
            if remote.pass(start, frame, false) {
                link.offer_room(&self.timer);
            }
            return Glance::Taken;
        }
        let due = (self.idle_polls + 1).is_multiple_of(IDLE_POLLS_PER_LOOK) || self.has_errands();
        if due || process::coarse_time() != self.last_tick {
            return Glance::Declined;
        }
        self.idle_polls += 1;
        Glance::Quiet
    }

    #[inline(always)]
    fn has_errands(&self) -> bool {
        self.must_look || !self.copying.is_empty() || doorbell::is_ringing(&self.bell)
    }

    #[inline(always)]
    pub(super) fn poll_rings(&mut self, sink: &mut impl Sink) {
        let mut found = false;
        let mut turn = 0;
        while let Some(&peer) = self.hot.get(turn) {
            turn += 1;
            let Some(link) = self.links.get_mut(peer).filter(|link| link.has_record()) else { continue };
            found = true;
            if let Some(remote) = &mut link.remote
                && remote.heat == Heat::Idle
            {
                remote.heat = Heat::Busy;
            }
            match link.read(peer, sink, &self.timer, false) {
                Stop::Nothing | Stop::Empty => {}
                Stop::Paused => {
                    // The next poll starts behind this ring, so that a busy one cannot starve the others.
                    if turn < self.hot.len() {
                        self.hot.rotate_left(turn);
                    }
                    break;
                }
                stop => self.recover(peer, stop, sink),
            }
        }
        if found {
            self.idle_polls = 0;
            self.busy_polls += 1;
        } else {
            self.idle_polls += 1;
        }
        let due = match found {
            true => self.busy_polls.is_multiple_of(BUSY_POLLS_PER_CLOCK),
            false => self.idle_polls.is_multiple_of(IDLE_POLLS_PER_LOOK) || process::coarse_time() != self.last_tick,
        };
        if due || self.has_errands() {
            self.poll_the_rest(sink);
        }
    }

    #[inline(never)]
    fn poll_the_rest(&mut self, sink: &mut impl Sink) {
        // Copies name processes by pid, so they come after the look that would show a death.
        let now = process::coarse_time();
        let ticked = now != self.last_tick;
        let sweep = ticked || (self.idle_polls > 0 && self.idle_polls.is_multiple_of(IDLE_POLLS_PER_LOOK));
        if sweep || self.must_look {
            self.look(sink);
        }
        if ticked {
            self.last_tick = now;
            self.cool();
            self.reclaim_departed();
        }
        self.answer_doorbell(sink);
        if sweep && self.links.slots() > self.hot.len() {
            self.swept = (self.swept + 1) % self.links.slots();
            self.visit_cold(PeerId(self.swept as u32), sink);
        }
        self.advance_copies(sink);
    }

    pub(super) fn poll_everything(&mut self, sink: &mut impl Sink) {
        self.look(sink);
        for turn in (0..self.hot.len()).rev() {
            if let Some(&peer) = self.hot.get(turn) {
                self.drain(peer, sink);
            }
        }
        self.answer_doorbell(sink);
        self.advance_copies(sink);
    }

    fn answer_doorbell(&mut self, sink: &mut impl Sink) {
        if !doorbell::is_ringing(&self.bell) {
            return;
        }
        let mut rung = std::mem::take(&mut self.rung);
        doorbell::answer(&self.bell, self.links.slots(), |slot| rung.push(slot));
        for slot in rung.drain(..) {
            for index in (slot..self.links.slots()).step_by(doorbell::SLOTS) {
                self.visit_cold(PeerId(index as u32), sink);
            }
        }
        self.rung = rung;
    }

    pub(super) fn visit_cold(&mut self, peer: PeerId, sink: &mut impl Sink) {
        let is_cold = |link: &Link| link.remote.as_ref().is_some_and(|remote| remote.heat == Heat::Cold);
        if self.links.get(peer).is_some_and(|link| is_cold(link) && link.has_record()) {
            self.warm(peer);
            if self.drain(peer, sink) {
                doorbell::ring(&self.bell, peer.index());
            }
        }
    }

    /// Reads all that was in a ring at the call. `true` if more may have come.
    #[inline(never)]
    pub(super) fn drain(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool {
        loop {
            match self.links.get_mut(peer).map(|link| link.read(peer, sink, &self.timer, true)) {
                None | Some(Stop::Nothing | Stop::Empty) => return false,
                Some(Stop::Paused) => return true,
                Some(stop) => self.recover(peer, stop, sink),
            }
            if self.links.get(peer).is_some_and(|link| link.peer_staging.is_none()) {
                return true;
            }
        }
    }

    #[cold]
    fn recover(&mut self, peer: PeerId, stop: Stop, sink: &mut impl Sink) {
        if stop == Stop::Unmapped && self.fetch_staging(peer) {
            return;
        }
        log::warn!("a shared-memory peer wrote a record that makes no sense, and is cut off");
        self.end_link(peer, Error::IO, sink);
    }

    /// Polls a cold ring from now on, if there is room for that.
    pub(super) fn warm(&mut self, peer: PeerId) {
        if let Some(remote) = self.links.get_mut(peer).and_then(|link| link.remote.as_mut())
            && self.hot.len() < HOT_RINGS
        {
            remote.heat = Heat::Busy;
            remote.signal(channel::COLD, false);
            self.hot.push(peer);
        }
    }

    /// Moves each hot ring a step towards cold, unless it is the only one.
    fn cool(&mut self) {
        let mut staying = self.hot.len();
        self.hot.retain(|&peer| {
            let Some(link) = self.links.get_mut(peer) else { return false };
            let unread = link.has_record();
            let Some(remote) = &mut link.remote else { return false };
            remote.heat = match remote.heat {
                Heat::Idle if staying > 1 => {
                    staying -= 1;
                    remote.signal(channel::COLD, true);
                    Heat::Cooling
                }
                Heat::Cooling if unread => Heat::Cooling,
                Heat::Cooling | Heat::Cold => Heat::Cold,
                Heat::Busy | Heat::Idle => Heat::Idle,
            };
            remote.heat != Heat::Cold
        });
    }

    /// Asks every peer for a wake-up, and says whether it is safe to sleep.
    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        if !std::mem::replace(&mut self.sleeps, true) {
            self.links.0.iter_mut().flatten().for_each(|link| link.announce_sleeping());
            // A peer in the middle of a send may miss this, and so not look for the request below.
            self.timer.start(FIRST_SLEEP);
        }
        for link in self.links.peers().filter_map(|peer| self.links.get(peer)) {
            if let Some(remote) = &link.remote {
                doorbell::request_wake(&remote.channel, channel::WANTS_RECORDS);
            }
            if link.blocked.is_some() {
                doorbell::request_wake(&link.channel, channel::WANTS_ROOM);
            }
        }
        doorbell::settle_requests(&self.bell);
        let mut quiet = !self.must_look;
        for peer in self.links.peers() {
            let Some(link) = self.links.get_mut(peer) else { continue };
            if link.has_record() {
                doorbell::ring(&self.bell, peer.index());
                quiet = false;
            }
            if link.blocked.is_some_and(|then| {
                then != (link.writer.refresh::<Ring>(&link.channel), link.signals() & channel::HOLD)
            }) {
                link.blocked = None;
                quiet = false;
            }
            quiet &= !link.can_advance_copies();
        }
        quiet
    }
}
