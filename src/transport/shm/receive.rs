//! Reading rings: a few hot ones on every poll, the rest when their doorbell rings, and one more now and then
//! in case a ring was missed.

use std::{os::fd::AsFd, sync::atomic::Ordering::Relaxed, time::Duration};

use super::{
    Shm,
    channel::{self, Channel, PayloadPlace, Ring, RingFrame},
    doorbell::RECORDS,
    events::{PACKETS_PER_TURN, SocketState},
    link::ShmLink,
    overflow::OverflowEntry,
    pool::{INJECT_BUFFER, STAGING_BUFFER},
    remote::{Heat, PeerMappings, PeerStaging},
    ring::Geometry,
};
use crate::{
    base::{Error, Path, PeerId, limits::INJECT_SIZE},
    mem::{View, Words},
    os::{poll::Timer, process},
    transport::{CopyMethod, Flow, Header, PRIVATE_KINDS, PollOutcome, Record, Sink, Take},
};

const HOT_RINGS: usize = 8;
/// How far ahead a reader of one-line records fetches. Further, it would take lines that the writer is about to fill.
const LINES_AHEAD: usize = 3;
/// Polls without a record between looks at the sockets, if the clock has not ticked first.
const IDLE_POLLS_PER_SWEEP: u64 = 1024;
/// Polls with records between looks at the doorbell.
const BUSY_POLLS_PER_BELL: u64 = 64;
/// Each quick poll reads the clock, except in a stream: there the clock would take a good part of a record's time, and one
/// in this many reads it. A stream is so many polls with records between two ticks that are close together.
const STREAM_POLLS_PER_CLOCK: u64 = 8;
const STREAM_POLLS: u64 = 256;
const CLOSE_TICKS: Duration = Duration::from_millis(20);

/// What is left after a ring was read.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Drained {
    Wholly,
    /// Records that came after the call, if any.
    Mostly,
    /// A record that cannot be taken now.
    Deferred,
}

/// Why reading a ring stopped.
#[derive(Clone, Copy, Eq, PartialEq)]
enum ReadEnd {
    /// There was no record at all.
    Nothing,
    Empty,
    /// The sink has enough, or other rings should have a turn.
    Paused,
    /// The next record is in a staging segment whose descriptor waits in the socket.
    Unmapped,
    /// There is no memory for the next record.
    Deferred,
    Nonsense,
}

/// Where a peer's next record is.
#[derive(Clone, Copy)]
struct NextRecord<'a> {
    channel: &'a Channel,
    start: usize,
    word: u64,
}

impl NextRecord<'_> {
    #[inline(always)]
    fn header(&self, frame: RingFrame) -> Header {
        let words = [self.channel.load(self.start + 8, Relaxed), self.channel.load(self.start + 16, Relaxed)];
        Header { kind: frame.kind, flags: frame.flags, words }
    }
}

impl PeerMappings {
    /// `own` is our channel to the peer.
    #[inline(always)]
    fn next<'a>(&'a self, own: &'a Channel) -> Option<NextRecord<'a>> {
        let (in_ring, channel) =
            (self.reader.peek::<Ring>(&self.channel), if self.hosts { own } else { &self.channel });
        match self.mailbox.peek(channel, self.reader.position()) {
            Some(word) => Some(NextRecord { channel, start: channel::MAILBOX, word }),
            None => in_ring.map(|(start, word)| NextRecord { channel: &self.channel, start, word }),
        }
    }

    /// The record's payload, if it is a whole message in the pool, and too short to be lent.
    #[inline(always)]
    fn pooled_message(&self, NextRecord { channel, start, word }: NextRecord) -> Option<(RingFrame, View<'_>)> {
        let is_plain = |frame: &RingFrame| frame.place == PayloadPlace::Pool && frame.extra_words == 0;
        let frame = RingFrame::decode(word).filter(|frame| is_plain(frame) && frame.len <= INJECT_SIZE)?;
        let place =
            Some(channel.load(start + frame.body(), Relaxed)).filter(|place| place >> 32 == frame.len as u64)?;
        Some((frame, self.segments.as_ref()?.pool.view(place as u32 as usize, frame.len)?))
    }

    /// Passes the record at `start`, and says whether that has published our position.
    #[inline(always)]
    fn pass(&mut self, start: usize, frame: RingFrame, urgent: bool) -> bool {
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

impl ShmLink {
    #[inline(always)]
    pub(super) fn has_record(&self) -> bool {
        let Some(remote) = &self.remote else { return false };
        remote.next(&self.channel).is_some()
    }

    /// Gives the sink at most a ring's worth of records.
    #[inline(always)]
    fn read(&mut self, peer: PeerId, sink: &mut impl Sink, own_timer: &Timer, eager: bool) -> ReadEnd {
        for turn in 0..Ring::LINES + 2 {
            let Some(remote) = &self.remote else { return ReadEnd::Nothing };
            let Some(next @ NextRecord { channel, start, word }) = remote.next(&self.channel) else {
                return if turn == 0 { ReadEnd::Nothing } else { ReadEnd::Empty };
            };
            let Some(frame) = RingFrame::decode(word) else { return ReadEnd::Nonsense };
            let body = start + frame.body();
            let offset = || channel.load(body, Relaxed) as u32 as usize;
            let (payload, path) = match (frame.place, &remote.staging) {
                (PayloadPlace::Ring, _) => (Some(channel.view(body, frame.len)), Path::Inline),
                (PayloadPlace::Pool, _) if frame.len > INJECT_BUFFER => return ReadEnd::Nonsense,
                (PayloadPlace::Pool, _) => (
                    remote.segments.as_ref().and_then(|segments| segments.pool.view(offset(), frame.len)),
                    Path::Inject,
                ),
                (PayloadPlace::Staging, Some(PeerStaging::Mapped(staging))) => {
                    (staging.view(offset(), frame.len), Path::Mmap)
                }
                (PayloadPlace::Staging | PayloadPlace::Overflow | PayloadPlace::Lent, _) => {
                    match self.read_elsewhere(peer, sink, own_timer, (start, frame), eager) {
                        Some(stop) => return stop,
                        None => continue,
                    }
                }
            };
            let Some(payload) = payload else { return ReadEnd::Nonsense };
            let header = next.header(frame);
            let record =
                Record { header, extra: channel.view(start + channel::HEADER, 8 * frame.extra_words), payload, path };

            let announced = if path == Path::Inject { (channel.load(body, Relaxed) >> 32) as usize } else { 0 };
            let private = frame.kind >= PRIVATE_KINDS;
            let flow = if private { self.help(&record, sink, own_timer) } else { sink.record(peer, record) };
            let (Some(remote), Flow::Continue | Flow::Enough) = (&mut self.remote, flow) else {
                return if flow == Flow::Later { ReadEnd::Deferred } else { ReadEnd::Nonsense };
            };
            // The writer waits for leased buffers, and for invitations to be read, so it hears of those at once.
            if remote.pass(start, frame, frame.place != PayloadPlace::Ring || private) {
                self.offer_room(own_timer);
            }
            if announced > INJECT_SIZE {
                self.note_message(CopyMethod::TwoCopies, announced);
            }
            if flow == Flow::Enough && !eager {
                break;
            }
        }
        ReadEnd::Paused
    }

    #[inline(never)]
    fn read_all(&mut self, peer: PeerId, sink: &mut impl Sink, own_timer: &Timer) -> ReadEnd {
        self.read(peer, sink, own_timer, true)
    }

    /// Reads a record whose content is in no mapping yet. `None` if it is passed, and reading can go on.
    #[inline(never)]
    fn read_elsewhere(
        &mut self,
        peer: PeerId,
        sink: &mut impl Sink,
        own_timer: &Timer,
        (start, frame): (usize, RingFrame),
        eager: bool,
    ) -> Option<ReadEnd> {
        let Some(remote) = self.remote.as_mut().filter(|_| start != channel::MAILBOX) else {
            return Some(ReadEnd::Nonsense);
        };
        let stop = match frame.place {
            PayloadPlace::Lent => refusal(self.borrow(peer, sink, own_timer, (start, frame))),
            PayloadPlace::Overflow => remote.read_batch(peer, sink, start, eager),
            _ => remote.read_from_file(peer, sink, start, frame),
        };
        if let (None, Some(remote)) = (stop, &mut self.remote) {
            remote.pass(start, frame, true);
        }
        self.offer_room(own_timer);
        // The caller should hear of one message before the next is copied.
        stop.or((frame.place == PayloadPlace::Lent && !eager).then_some(ReadEnd::Paused))
    }
}

/// `None` if the sink has taken the record.
fn refusal(flow: Flow) -> Option<ReadEnd> {
    match flow {
        Flow::Continue | Flow::Enough => None,
        Flow::Later => Some(ReadEnd::Deferred),
        Flow::Reject => Some(ReadEnd::Nonsense),
    }
}

impl PeerMappings {
    /// Gives the sink the records of a marker, or unless `eager` a turn's worth. `None` if the batch has ended.
    fn read_batch(&mut self, peer: PeerId, sink: &mut impl Sink, marker: usize, eager: bool) -> Option<ReadEnd> {
        self.reader.publish::<Ring>(&self.channel);
        let Some(unread) = self.overflow.unread(&self.channel, marker) else { return Some(ReadEnd::Nonsense) };
        for turn in 1..=unread {
            let (flow, end) = match self.overflow.next() {
                OverflowEntry::Record(record, end) => (sink.record(peer, record), end),
                OverflowEntry::Unmapped => return Some(ReadEnd::Deferred),
                OverflowEntry::Nonsense => return Some(ReadEnd::Nonsense),
            };
            if let Some(stop) = refusal(flow) {
                return Some(stop);
            }
            self.overflow.pass(&self.channel, end);
            if !eager && (flow == Flow::Enough || turn == Ring::LINES as u64) {
                return Some(ReadEnd::Paused);
            }
        }
        (!self.overflow.finish(&self.channel, marker)).then_some(ReadEnd::Paused)
    }

    /// Gives the sink a record whose payload is in a staging segment that could not be mapped.
    fn read_from_file(
        &mut self,
        peer: PeerId,
        sink: &mut impl Sink,
        start: usize,
        frame: RingFrame,
    ) -> Option<ReadEnd> {
        let Some(PeerStaging::File(file)) = &self.staging else { return Some(ReadEnd::Unmapped) };
        let mut bytes = Vec::new();
        if frame.len > STAGING_BUFFER {
            return Some(ReadEnd::Nonsense);
        } else if bytes.try_reserve_exact(frame.len).is_err() {
            return Some(ReadEnd::Deferred);
        }
        bytes.resize(frame.len, 0);
        if nix::sys::uio::pread(file, &mut bytes, self.channel.load(start + frame.body(), Relaxed) as _)
            != Ok(frame.len)
        {
            return Some(ReadEnd::Nonsense);
        }
        let header = NextRecord { channel: &self.channel, start, word: 0 }.header(frame);
        let extra = self.channel.view(start + channel::HEADER, 8 * frame.extra_words);
        refusal(sink.record(peer, Record { header, extra, payload: View::from(&bytes[..]), path: Path::Mmap }))
    }
}

impl Shm {
    /// Counts as a poll, but leaves to a real one each turn on which that would do more than read the hot rings.
    #[inline(always)]
    pub(super) fn poll_hot_rings(
        &mut self,
        again: bool,
        mut take: impl FnMut(PeerId, Header, View) -> Take,
    ) -> PollOutcome {
        for &peer in &self.hot {
            let Some(link) = self.links.get_mut(peer) else { continue };
            let Some(remote) = &mut link.remote else { continue };
            let Some(mut next) = remote.next(&link.channel) else { continue };
            if remote.heat != Heat::Busy {
                return PollOutcome::Declined;
            }
            loop {
                let (start, (frame, payload)) = match RingFrame::decode_short(next.word) {
                    Some(frame) => (next.start, (frame, next.channel.view(next.start + frame.body(), frame.len))),
                    None => match again.then(|| remote.pooled_message(next)).flatten() {
                        Some(pooled) => (next.start, pooled),
                        None => return PollOutcome::Declined,
                    },
                };
                let polls = self.busy_polls + 1;
                let is_routine = match again {
                    true => !polls.is_multiple_of(BUSY_POLLS_PER_BELL),
                    false => {
                        polls & self.clock_mask != 0
                            || !polls.is_multiple_of(BUSY_POLLS_PER_BELL) && process::coarse_time() == self.last_tick
                    }
                };
                let taken = if is_routine { take(peer, next.header(frame), payload) } else { Take::Left };
                if taken == Take::Left {
                    return PollOutcome::Declined;
                }
                let was_awaited = !again && start == channel::MAILBOX && self.idle_polls > 0;
                (self.busy_polls, self.idle_polls) = (polls, 0);
                if remote.pass(start, frame, frame.place != PayloadPlace::Ring) {
                    link.offer_room(&self.timer);
                    return PollOutcome::Taken;
                }
                if was_awaited {
                    return PollOutcome::Awaited;
                }
                let following = if taken == Take::More { remote.next(&link.channel) } else { None };
                let Some(following) = following else { return PollOutcome::Taken };
                next = following;
            }
        }
        let due = (self.idle_polls + 1).is_multiple_of(IDLE_POLLS_PER_SWEEP) || self.has_other_work();
        if due || process::coarse_time() != self.last_tick {
            return PollOutcome::Declined;
        }
        self.idle_polls += 1;
        PollOutcome::Quiet
    }

    #[inline(always)]
    fn has_other_work(&self) -> bool {
        self.must_poll_descriptors || !self.copying.is_empty() || RECORDS.is_ringing(&self.bell)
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
                ReadEnd::Nothing | ReadEnd::Empty => {}
                ReadEnd::Paused => {
                    // The next poll starts behind this ring, so that a busy one cannot starve the others.
                    if turn < self.hot.len() {
                        self.hot.rotate_left(turn);
                    }
                    break;
                }
                stop => _ = self.recover(peer, stop, sink),
            }
        }
        if found {
            self.idle_polls = 0;
            self.busy_polls += 1;
        } else {
            self.idle_polls += 1;
        }
        let due =
            !found && self.idle_polls.is_multiple_of(IDLE_POLLS_PER_SWEEP) || process::coarse_time() != self.last_tick;
        if due || self.has_other_work() {
            self.poll_the_rest(sink);
        }
    }

    #[inline(never)]
    fn poll_the_rest(&mut self, sink: &mut impl Sink) {
        // Copies name processes by pid, so they come after the look that would show a death.
        let now = process::coarse_time();
        let ticked = now != self.last_tick;
        let sweep = ticked || (self.idle_polls > 0 && self.idle_polls.is_multiple_of(IDLE_POLLS_PER_SWEEP));
        if sweep || self.must_poll_descriptors {
            self.poll_descriptors(sink);
        }
        if ticked {
            self.on_tick(now);
        }
        self.answer_doorbell(sink);
        if sweep && self.links.slots() > 0 {
            self.swept = (self.swept + 1) % self.links.slots();
            let peer = PeerId(self.swept as u32);
            self.visit_cold(peer, sink);
            // A kernel with no descriptors for processes does not show a death while a forked child has the socket.
            if ticked && self.links.get(peer).is_some_and(|link| link.handles.lacks_process()) {
                self.check_alive(peer, sink);
            }
        }
        self.advance_copies(sink);
    }

    fn on_tick(&mut self, now: Duration) {
        self.sweep_windows(now);
        let streams = self.busy_polls - self.busy_polls_at_tick >= STREAM_POLLS && now - self.last_tick <= CLOSE_TICKS;
        self.clock_mask = if streams { STREAM_POLLS_PER_CLOCK - 1 } else { 0 };
        (self.last_tick, self.busy_polls_at_tick) = (now, self.busy_polls);
        self.cool();
        self.reclaim_ended_links();
        self.left_parts.sweep(self.inbox.as_fd());
        if !self.pending.passing.is_empty() {
            self.advance_passing();
        }
        self.pending.overflowing.retain(|peer| {
            self.links.get_mut(peer).is_some_and(|link| !link.overflow.trim(&link.channel, &link.writer, now))
        });
    }

    pub(super) fn poll_everything(&mut self, sink: &mut impl Sink) {
        let now = process::coarse_time();
        self.poll_descriptors(sink);
        for turn in (0..self.hot.len()).rev() {
            if let Some(&peer) = self.hot.get(turn) {
                self.drain(peer, sink);
            }
        }
        self.pending.deferred.to_vec().into_iter().for_each(|peer| _ = self.drain(peer, sink));
        self.answer_doorbell(sink);
        self.advance_copies(sink);
        if now != self.last_tick {
            self.on_tick(now);
        }
    }

    fn answer_doorbell(&mut self, sink: &mut impl Sink) {
        if !RECORDS.is_ringing(&self.bell) {
            return;
        }
        let mut rung = std::mem::take(&mut self.rung);
        RECORDS.answer(&self.bell, self.links.slots(), |index| rung.push(PeerId(index as u32)));
        rung.drain(..).for_each(|peer| self.visit_cold(peer, sink));
        self.rung = rung;
    }

    pub(super) fn visit_cold(&mut self, peer: PeerId, sink: &mut impl Sink) {
        let is_cold = |link: &ShmLink| link.remote.as_ref().is_some_and(|remote| remote.heat == Heat::Cold);
        if self.links.get(peer).is_some_and(|link| is_cold(link) && link.has_record()) {
            self.warm(peer);
            if self.drain(peer, sink) != Drained::Wholly {
                RECORDS.ring(&self.bell, peer.index());
            }
        }
    }

    /// Reads all that the peer had sent at the call.
    #[inline(never)]
    pub(super) fn drain(&mut self, peer: PeerId, sink: &mut impl Sink) -> Drained {
        // One that is ending stays with the timer, which ends it.
        if self.links.get(peer).is_some_and(|link| link.ending.is_none()) {
            self.pending.deferred.remove(peer);
        }
        while let Some(link) = self.links.get_mut(peer) {
            let stop = link.earlier.as_deref_mut().map(|earlier| earlier.read_all(peer, sink, &self.timer));
            // Unlike a retired link, one that was ended may have left work half done, which the engine would go on
            // with over ours. Only the end of the link makes it drop that.
            let was_ended = |earlier: &ShmLink| stop != Some(ReadEnd::Nothing) && !earlier.is_retired();
            if link.ending.is_none() && link.earlier.as_deref().is_some_and(was_ended) && !sink.is_idle(peer) {
                self.peer_ended(peer, sink);
                return if self.has_link(peer) { Drained::Deferred } else { Drained::Wholly };
            }
            let stop = match stop {
                None => link.read_all(peer, sink, &self.timer),
                Some(ReadEnd::Deferred) => ReadEnd::Deferred,
                Some(_) => {
                    link.earlier
                        .take()
                        .into_iter()
                        .for_each(|mut earlier| earlier.leave_remotes(self.inbox.as_fd(), true));
                    continue;
                }
            };
            match stop {
                ReadEnd::Nothing | ReadEnd::Empty => break,
                ReadEnd::Paused => return Drained::Mostly,
                stop if self.recover(peer, stop, sink) => {}
                _ if self.links.get(peer).is_some() => return Drained::Deferred,
                _ => break,
            }
        }
        Drained::Wholly
    }

    /// Deals with a record that could not be read, and says whether it can be now.
    #[cold]
    #[inline(never)]
    fn recover(&mut self, peer: PeerId, stop: ReadEnd, sink: &mut impl Sink) -> bool {
        self.needs_rearm |= stop == ReadEnd::Unmapped;
        let packets = (stop == ReadEnd::Unmapped).then(|| self.read_socket(peer, PACKETS_PER_TURN));
        let has_staging = self.links.get(peer).and_then(|link| link.remote.as_ref()?.staging.as_ref()).is_some();
        match (stop, packets) {
            (_, Some(Ok(_))) if has_staging => return true,
            (ReadEnd::Deferred, _) | (_, Some(Ok(SocketState::Unfinished))) => self.defer(peer),
            (_, Some(Err(error))) => self.end_link(peer, error, sink),
            _ => {
                log::warn!("a shared-memory peer wrote a record that makes no sense, and is cut off");
                self.end_link(peer, Error::FI_EIO, sink);
            }
        }
        false
    }

    /// Has the timer come back to a link, in case nobody polls.
    pub(super) fn defer(&mut self, peer: PeerId) {
        self.pending.deferred.insert(peer);
        self.retry_later();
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
}
