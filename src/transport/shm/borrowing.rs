//! The receiver's side of a lent message (`lending.rs`). The ring stays at its record until all its data is here, so
//! to the engine it is an eager message.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{
    channel::{self, GATE, RingFrame},
    copies::{Borrowing, Job, LENT, Share},
    gate,
    link::ShmLink,
    pool::{self, INJECT_BUFFER},
    tuner::{self, Tuned},
};
use crate::{
    base::{Path, PeerId, RmaIov, RmaIovs},
    mem::{Buffer, Payload, TargetBuffer, Words},
    os::poll::Timer,
    transport::{CopyMethod, Direction, Flow, Header, Move, Moved, Record, Sink},
};

/// How long a poll waits for the sender's half of a copy.
const PATIENCE: Duration = Duration::from_micros(20);

impl ShmLink {
    /// Counts a message that could have been lent, and tells the sender whether to lend the next of its size.
    pub(super) fn note_message(&mut self, method: CopyMethod, len: usize) {
        let Some(remote) = self.remote.as_mut().filter(|_| self.handles.socket.is_some()) else { return };
        let tuner = self.tuners.get(Tuned::Receive, len);
        let can_borrow = remote.pid.is_some() || remote.has_allocations();
        if can_borrow {
            tuner.note(method, len, Instant::now);
        }
        let wants_loans = can_borrow && tuner.wanted() != CopyMethod::TwoCopies;
        let signal = channel::wants_loans(tuner::class(len));
        if wants_loans != remote.has_signal(signal) {
            remote.signal(signal, wants_loans);
        }
    }

    /// Gives the sink a lent message, or goes on with it. After `Flow::Later` it has to be called again.
    #[inline(never)]
    pub(super) fn borrow(
        &mut self,
        peer: PeerId,
        sink: &mut impl Sink,
        own_timer: &Timer,
        (start, frame): (usize, RingFrame),
    ) -> Flow {
        let Some(remote) = self.remote.as_ref().filter(|_| (1..=tuner::LONGEST).contains(&frame.len)) else {
            return Flow::Reject;
        };
        let word = |offset| remote.channel.load(start + offset, Relaxed);
        let (address, reserved) = (word(frame.body()), word(frame.body() + 8));
        let end = remote.reader.position() + frame.lines() as u64;
        if self.copies.borrowing == Borrowing::Nothing {
            let header = Header { kind: frame.kind, flags: frame.flags, words: [word(8), word(16)] };
            let extra = remote.channel.view(start + channel::HEADER, 8 * frame.extra_words);
            let record = Record { header, extra, payload: extra.slice(0, 0), path: Path::Cma };
            if let refusal @ (Flow::Later | Flow::Reject) = sink.record(peer, record) {
                return refusal;
            }
            self.copies.borrowing = Borrowing::Opened;
        }
        let source = RmaIov { address, len: frame.len as u64, key: LENT | end };
        let flow = match self.copies.borrowing {
            Borrowing::Opened => self.begin_borrowing(peer, sink, own_timer, source),
            Borrowing::Shared => self.await_help(peer, sink),
            _ => None,
        };
        let flow = flow.unwrap_or_else(|| self.read_withdrawn(peer, sink, source, reserved));
        if flow != Flow::Later {
            self.copies.borrowing = Borrowing::Nothing;
        }
        flow
    }

    /// `None` if the data has to come through the pool.
    fn begin_borrowing(&mut self, peer: PeerId, sink: &mut impl Sink, timer: &Timer, source: RmaIov) -> Option<Flow> {
        let len = source.len as usize;
        let is_shared = self.tuners.get(Tuned::Receive, len).wanted() == CopyMethod::SharedCma;
        // It is timed as it begins. One that is withdrawn costs its wait, so a receiver that is often late stops asking.
        self.note_message(if is_shared { CopyMethod::SharedCma } else { CopyMethod::Cma }, len);
        // The pid of a peer that has gone may name another process.
        (self.ending.is_none() && self.is_alive()).then_some(())?;
        let Some((token, local)) = sink.place_for_payload(peer) else {
            let Ok(copy) = TargetBuffer::zeroed(len).map(Buffer::Target) else { return Some(Flow::Later) };
            self.copy_range(&copy, (&RmaIovs::collect([source])?, false), Direction::Pull, (0, len)).ok()?;
            let Payload::Whole(data) = copy.payload() else { return None };
            return Some(sink.payload(peer, data));
        };
        let remote = RmaIovs::collect([source])?.slice(0, local.len());
        if !is_shared {
            let path = self.copy_range(&local, (&remote, false), Direction::Pull, (0, len)).ok()?;
            sink.moved(peer, token, Moved::Done(path));
            return Some(Flow::Enough);
        }
        let mut job = Job::new(Move::granted(token, Direction::Pull, local, remote));
        self.drive(&mut job, &mut { usize::MAX }, timer);
        (self.copies.borrowed, self.copies.borrowing) = (Some(job), Borrowing::Shared);
        let started = Instant::now();
        loop {
            match self.await_help(peer, sink) {
                Some(Flow::Later) if started.elapsed() < PATIENCE => std::hint::spin_loop(),
                flow => return flow,
            }
        }
    }

    fn await_help(&mut self, peer: PeerId, sink: &mut impl Sink) -> Option<Flow> {
        // The engine has ended the receive.
        let Some(mut job) = self.copies.borrowed.take() else { return Some(Flow::Continue) };
        match self.conclude(&mut job) {
            Some(done @ Moved::Done(_)) => {
                sink.moved(peer, job.work.token, done);
                Some(Flow::Enough)
            }
            None if matches!(job.share, Share::Shared(..)) && !(self.ending.is_some() && self.handles.is_gone()) => {
                self.copies.borrowed = Some(job);
                Some(Flow::Later)
            }
            _ => None,
        }
    }

    /// Reads the message from the pool, once its sender has put it there.
    fn read_withdrawn(&mut self, peer: PeerId, sink: &mut impl Sink, source: RmaIov, reserved: u64) -> Flow {
        let mut next = if let Borrowing::FromPool(next) = self.copies.borrowing { next } else { 0 };
        self.copies.borrowing = Borrowing::FromPool(next);
        let Some(remote) = &self.remote else { return Flow::Reject };
        if !gate::is_withdrawn(&remote.channel, GATE, source.key & !LENT) {
            let Some(error) = self.ending else { return Flow::Later };
            sink.payload_lost(peer, error);
            return Flow::Continue;
        }
        while let Some(left) = (source.len as usize).checked_sub(next * INJECT_BUFFER).filter(|&left| left > 0) {
            let offset = pool::reserved_offset(reserved, next);
            let data = remote.segments.as_ref().and_then(|it| it.pool.view(offset, left.min(INJECT_BUFFER)));
            if let refusal @ (Flow::Later | Flow::Reject) = data.map_or(Flow::Reject, |data| sink.payload(peer, data)) {
                return refusal;
            }
            next += 1;
            self.copies.borrowing = Borrowing::FromPool(next);
        }
        Flow::Enough
    }
}
