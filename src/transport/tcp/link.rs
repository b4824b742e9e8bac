//! One link that is up: its socket, and what goes into it and comes out of it.

use std::{collections::VecDeque, net::SocketAddr, os::fd::AsFd, time::Duration};

use super::{
    frame::{self, Head, Marks},
    handshake::Attempt,
    input::{Consumers, Input, Stop},
    liveness::Liveness,
    moves::Moves,
    output::Output,
    pacing::Pacing,
};
use crate::{
    base::{Error, Path, PeerId, Result},
    mem::{Loan, Payload, Scatter},
    os::{poller::Interest, tcp::Stream},
    transport::{Moved, Outgoing, Sink, Urgency},
};

/// What one read takes beside a payload that has a buffer, and the room for it behind a part of a frame.
const READ_SIZE: usize = 128 << 10;
pub const STAGING_SIZE: usize = READ_SIZE + frame::LONGEST_WHOLE;
/// The same where a streamed payload is likely, whose beginning would have to be copied.
const SHORT_READ_SIZE: usize = 512;
/// A payload up to this long is copied behind its head, since a write of one vector is cheaper than one of two.
const JOINED_PAYLOAD: usize = 1024;
const CHUNKS_PER_TURN: usize = 8;
/// New messages wait for a read once this much has been sent since the last. A sender that never polls would otherwise
/// never hear that it has to hold.
const SENT_PER_READ: u64 = 1 << 20;

/// How far a link has come in retiring, by our wish.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Retirement {
    None,
    /// We asked at this time, and send no record until the answer.
    Asked(Duration),
    /// The engine has yet to hear that it stays.
    Declined,
}

/// How a link ends.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Ending {
    Failed(Error),
    /// If the peer has asked, it still has to get our agreement.
    Retired {
        owes_agreement: bool,
    },
}

impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        Self::Failed(match error.0 {
            libc::EPIPE | libc::ECONNABORTED | libc::ENOTCONN | libc::ECONNREFUSED => Error::FI_ECONNRESET,
            // The kernel has given up, and names the last obstacle that it met.
            libc::EHOSTUNREACH | libc::ENETUNREACH | libc::EHOSTDOWN | libc::ENETDOWN => Error::FI_ETIMEDOUT,
            _ => error,
        })
    }
}

/// The places in the stream that the engine waits for.
///
/// That our kernel has a record is not enough. If the process is killed with unread input, or gets some afterwards, the
/// kernel resets the connection and drops what it has not sent.
#[derive(Default)]
struct Tickets {
    /// The end of the latest record, the latest ticket, and the latest confirmation.
    record_end: u64,
    given: u64,
    confirmed: u64,
    /// Those that wait for the peer's host, and not only for our kernel to send them.
    remote: VecDeque<u64>,
}

pub struct Link {
    pub socket: Stream,
    /// What our link to ourselves reads.
    pub far_end: Option<Stream>,
    /// Where the peer listens. `None` for our link to ourselves.
    pub listener: Option<SocketAddr>,
    /// The peer's latest attempt when the link was made.
    pub remote: Attempt,
    pub output: Output,
    pub input: Input,
    pub moves: Moves,
    pub pacing: Pacing,
    pub liveness: Liveness,
    pub retirement: Retirement,
    /// Whether the peer has told us to hold new messages back, and whether we have told it.
    pub is_held: bool,
    pub is_holding: bool,
    /// Whether the endpoint has it on its list for the next poll, and what its poller watches the socket for.
    pub is_pending: bool,
    pub interest: Interest,
    /// Whether the socket has refused some of the last write.
    pub is_full: bool,
    /// Whether the socket is to show when the kernel has sent all that it has.
    pub is_draining: bool,
    /// Whether the engine has left a record for later.
    pub is_deferred: bool,
    /// Why nothing more can be written. The link ends once all has been read.
    pub failure: Option<Error>,
    /// What has been read and not taken.
    unread: Vec<u8>,
    /// Where the output ended at the last read.
    end_at_read: u64,
    tickets: Tickets,
}

impl Link {
    pub fn new(socket: Stream, listener: Option<SocketAddr>, remote: Attempt) -> Box<Self> {
        let (output, input, moves, liveness, unread, tickets) = Default::default();
        let pacing = Pacing::new(&socket);
        Box::new(Self {
            socket,
            far_end: None,
            listener,
            remote,
            output,
            input,
            moves,
            pacing,
            liveness,
            retirement: Retirement::None,
            is_held: false,
            is_holding: false,
            is_pending: false,
            interest: Interest::READ,
            is_full: false,
            is_draining: false,
            is_deferred: false,
            failure: None,
            unread,
            end_at_read: 0,
            tickets,
        })
    }

    /// Notes a failure on the way out. Says whether there was none.
    #[inline]
    pub fn check(&mut self, outcome: Result) -> bool {
        if let Err(error) = outcome {
            self.failure.get_or_insert(error);
            // What has arrived is still read, into the buffers that it is for.
            self.moves.stop_sending();
            self.is_full = false;
            self.output.clear();
        }
        outcome.is_ok()
    }

    #[inline]
    pub fn must_read(&self) -> bool {
        self.output.end() - self.end_at_read > SENT_PER_READ
    }

    #[inline]
    fn accepts(&self, record: &Outgoing) -> bool {
        (self.output.has_room() || record.urgency == Urgency::Final)
            && !(record.holdable && (self.is_held || self.must_read()))
            && !matches!(self.retirement, Retirement::Asked(_))
            && self.failure.is_none()
    }

    /// `may_wait` leaves the record for [`Self::write_records`]. `scratch` is room for the start of its frame.
    #[inline]
    pub fn send(&mut self, record: &Outgoing, may_wait: bool, scratch: &mut Vec<u8>) -> Option<Path> {
        if !self.accepts(record) {
            return None;
        }
        let (mut payload, marks) = (record.payload, self.pacing.marks());
        let head = Head { header: record.header, extra_words: 0, len: payload.len(), marks };
        let sent = if may_wait || !self.output.is_empty() {
            self.output.push(&head, record.extra, payload)
        } else {
            scratch.clear();
            head.append_to(record.extra, scratch);
            if payload.len() <= JOINED_PAYLOAD {
                std::mem::replace(&mut payload, Payload::bytes(&[])).append_to(scratch);
            }
            self.set_draining(false);
            self.pacing.before_write(&self.socket, scratch.len() + payload.len());
            self.output
                .write_through(self.socket.as_fd(), scratch, payload)
                .map(|()| self.is_full = !self.output.is_empty())
        };
        self.output.promise_all();
        self.tickets.record_end = self.output.end();
        if !may_wait || !self.output.has_room() {
            self.write_records();
        }
        self.check(sent).then_some(Path::Tcp)
    }

    /// Writes the records that have been left to wait.
    #[inline]
    pub fn write_records(&mut self) {
        if !self.output.is_empty() && !self.is_full {
            self.pacing.before_write(&self.socket, (self.output.end() - self.output.written()) as usize);
            self.write();
        }
    }

    /// Gives the ticket for the payload.
    pub fn lend(&mut self, record: &Outgoing, payload: Loan) -> Option<u64> {
        let head = Head { header: record.header, extra_words: 0, len: payload.len(), marks: Marks::STREAMED };
        let pushed = self.accepts(record).then(|| self.output.push_lent(&head, record.extra, payload))?;
        self.check(pushed).then_some(())?;
        self.output.note_lent_record();
        self.tickets.record_end = self.output.end();
        self.tickets.given = self.tickets.record_end;
        self.write_now();
        Some(self.tickets.given)
    }

    /// Sends a frame about the link itself.
    pub fn say(&mut self, kind: u8, word: u64) {
        if self.failure.is_none() {
            let pushed = self.output.push(&Head::of(kind, [word, 0]), &[], Payload::bytes(&[]));
            self.check(pushed);
            self.write_now();
        }
    }

    /// Writes what has been added, with no joining.
    pub fn write_now(&mut self) {
        match self.is_full || self.output.is_empty() {
            true => self.pacing.end_run(&self.socket),
            false => self.pacing.before_write(&self.socket, usize::MAX),
        }
        if !self.is_full {
            self.write();
        }
    }

    /// Writes what waits and the next chunks of moves, until the socket is full.
    pub fn write(&mut self) {
        self.set_draining(false);
        let mut turn = || {
            for _ in 0..CHUNKS_PER_TURN {
                let has_chunk = self.moves.is_sending() && self.moves.feed(&mut self.output)?;
                self.output.flush(self.socket.as_fd())?;
                if !self.output.is_empty() || !has_chunk {
                    break;
                }
            }
            Ok(())
        };
        let written = turn();
        self.is_full = !self.output.is_empty();
        self.check(written);
    }

    #[inline]
    fn set_draining(&mut self, is_on: bool) {
        if std::mem::replace(&mut self.is_draining, is_on) != is_on {
            self.socket.set_full_until_sent(is_on);
        }
    }

    /// Before a sleep: has the socket show when the kernel has sent what tickets wait for, and says whether that is new.
    pub fn start_draining(&mut self) -> bool {
        // A deferred link cannot end, so after a reset its socket would be ready for ever.
        let is_watched = self.is_full || self.is_draining || self.is_deferred;
        let is_due = self.awaits_kernel() && !is_watched && self.socket.unsent() > 0;
        self.set_draining(self.is_draining || is_due);
        is_due
    }

    /// A ticket for the latest record, unless our kernel has sent it, or with `is_remote` the peer's has it.
    pub fn ticket(&mut self, is_remote: bool) -> Option<u64> {
        let ticket = Some(self.tickets.record_end).filter(|&end| end > 0)?;
        // Each look is a system call. One at the next poll serves a whole run of sends.
        let may_have_gone = self.output.written() >= ticket && !self.pacing.is_joining() && !self.awaits_kernel();
        if may_have_gone && ticket <= if is_remote { self.acknowledged() } else { self.sent() } {
            return None;
        }
        let tickets = &mut self.tickets;
        if is_remote {
            tickets.remote.extend(Some(ticket).filter(|ticket| tickets.remote.back() != Some(ticket)));
        }
        (tickets.given, tickets.confirmed) = (ticket, tickets.confirmed.min(ticket - 1));
        Some(ticket)
    }

    /// How much of the stream has left our kernel.
    fn sent(&self) -> u64 {
        self.output.written().saturating_sub(self.socket.unsent())
    }

    /// How much of the stream the peer's host has.
    pub fn acknowledged(&self) -> u64 {
        self.output.written().saturating_sub(self.socket.unacknowledged())
    }

    fn has_delivered(&self) -> bool {
        self.acknowledged() >= self.output.promised()
    }

    /// Whether a ticket may wait for nothing but our kernel or the peer's.
    #[inline]
    pub fn awaits_kernel(&self) -> bool {
        self.tickets.confirmed < self.tickets.given.min(self.output.written())
    }

    /// Tells the engine of what has gone, and says whether there was any.
    #[inline]
    pub fn confirm(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool {
        let pushed = self.moves.take_written(&self.output);
        pushed.into_iter().for_each(|token| sink.moved(peer, token, Moved::Done(Path::Tcp)));
        if !self.awaits_kernel() {
            return pushed.is_some();
        } else if !self.tickets.remote.is_empty() {
            let acknowledged = self.acknowledged();
            self.tickets.remote.drain(..self.tickets.remote.partition_point(|&ticket| ticket <= acknowledged));
        }
        let ticket = self.sent().min(self.tickets.remote.front().map_or(u64::MAX, |ticket| ticket - 1));
        let is_news = self.tickets.confirmed < ticket;
        if is_news {
            self.tickets.confirmed = ticket;
            sink.confirmed(peer, ticket);
        }
        is_news || pushed.is_some()
    }

    /// Whether a poll has something to do that no descriptor and no timer would show.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.is_full && (!self.output.is_empty() || self.moves.is_sending())
            || self.failure.is_some() && !self.is_deferred
            || self.must_read()
    }

    /// Reads and hands over about `budget` bytes at most, and says whether there were any. `is_greedy` goes on when the
    /// engine has what it came for.
    #[inline]
    pub fn receive(
        &mut self,
        (peer, sink): (PeerId, &mut impl Sink),
        staging: &mut [u8],
        (mut budget, is_greedy): (usize, bool),
    ) -> Result<bool, Ending> {
        let mut has_read = false;
        (self.input.has_enough, self.end_at_read) = (false, self.output.end());
        loop {
            let kept = self.unread.len();
            let (count, staged, is_drained) = match self.is_deferred {
                true => (0, 0, false),
                false => self.read((peer, sink), &mut staging[kept..])?,
            };
            if count == 0 && !self.is_deferred {
                return Ok(has_read);
            }
            staging[..kept].copy_from_slice(&self.unread);
            self.take(&staging[..kept + staged], peer, sink)?;
            if count > 0 {
                has_read = true;
                // Within a long payload the kernel acknowledges by itself.
                if !self.input.is_within_payload() {
                    self.pacing.on_read(&self.socket, self.input.latest);
                }
            }
            budget = budget.saturating_sub(count);
            if is_drained || self.is_deferred || budget == 0 || self.input.has_enough && !is_greedy {
                return Ok(has_read || !self.is_deferred);
            }
        }
    }

    /// One read. Gives the bytes that it got, those of them that are in `room`, and whether more is unlikely.
    #[inline]
    fn read(&mut self, (peer, sink): (PeerId, &mut impl Sink), room: &mut [u8]) -> Result<(usize, usize, bool)> {
        let source = self.far_end.as_ref().unwrap_or(&self.socket).as_fd();
        if !self.input.is_within_payload() {
            let expects_stream = self.input.latest.contains(Marks::STREAMED);
            let room = &mut room[..if expects_stream { SHORT_READ_SIZE } else { READ_SIZE }];
            let (size, count) = (room.len(), Scatter::default().with(room).read(source)?);
            return Ok((count, count, count < size));
        }
        self.input.find_place(peer, sink)?;
        let (scatter, placed, size) = match self.input.place() {
            Some((buffer, offset, len)) => (Scatter::of(buffer, offset, len), len, SHORT_READ_SIZE),
            None => (Scatter::default(), 0, READ_SIZE),
        };
        let count = scatter.with(&mut room[..size]).read(source)?;
        self.input.advance(count.min(placed), peer, sink);
        Ok((count, count.saturating_sub(placed), count < placed + size))
    }

    #[inline]
    fn take(&mut self, mut bytes: &[u8], peer: PeerId, sink: &mut impl Sink) -> Result<(), Ending> {
        let stop = loop {
            let mut consumers = Consumers { peer, moves: &mut self.moves, output: &mut self.output, sink };
            match self.input.take(&mut bytes, &mut consumers)? {
                Stop::Control(kind, word) => self.on_control(kind, word, peer, sink)?,
                stop => break stop,
            }
        };
        self.is_deferred = stop == Stop::Later;
        self.unread.clear();
        if bytes.is_empty() {
            self.unread.shrink_to(frame::HEAD);
        }
        self.unread.try_reserve(bytes.len()).map_err(|_| Error::FI_ENOMEM)?;
        self.unread.extend_from_slice(bytes);
        Ok(())
    }

    #[inline(never)]
    fn on_control(&mut self, kind: u8, word: u64, peer: PeerId, sink: &mut impl Sink) -> Result<(), Ending> {
        match (kind, self.retirement) {
            (frame::HOLD, _) => self.is_held = word != 0,
            (frame::RESET, _) => return Err(Ending::Failed(Error::FI_ECANCELED)),
            (frame::AGREE, Retirement::Asked(_)) => return Err(Ending::Retired { owes_agreement: false }),
            // A closing link has only so much patience, and the peer may compute for longer. So we wait for its answer.
            (frame::LEAVE, Retirement::Asked(_)) if !self.has_delivered() => self.say(frame::AGREE, 0),
            (frame::LEAVE, Retirement::Asked(_)) => return Err(Ending::Retired { owes_agreement: true }),
            (frame::LEAVE, _) => {
                self.confirm(peer, sink);
                if sink.is_idle(peer) && self.moves.is_idle() && self.has_delivered() {
                    return Err(Ending::Retired { owes_agreement: true });
                }
                self.say(frame::STAY, 0);
            }
            (frame::STAY, Retirement::Asked(_)) => self.retirement = Retirement::Declined,
            _ => return Err(Ending::Failed(Error::FI_EIO)),
        }
        Ok(())
    }

    /// From now on it touches none of the engine's buffers.
    pub fn give_back_buffers(&mut self) {
        (self.moves, self.input) = Default::default();
        let copied = self.output.copy_loans(|_| true);
        self.check(copied);
    }
}
