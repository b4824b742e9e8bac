//! What has to be sent once a poll is over: replies, and the list of peers that have work of any kind.
//!
//! Receiving never waits on sending. While the transport polls, the engine only notes things here.

use std::collections::VecDeque;

use super::{
    handles::Handle,
    peers::PerPeer,
    wire::{self, NoRoom, Sent},
};
use crate::{
    base::{Path, PeerId, Result},
    mem::Payload,
    transport::{Outgoing, Records, Urgency},
};

const SMALL: usize = 256;
const SPARE_BYTES: usize = 2 << 20;

/// A record that opens no operation. These go ahead of the backlog, in order. `wire` says what each means.
///
/// `Done` has a path if the data moved without records. `Result` has what a small read or an atomic found at its turn.
pub enum Reply {
    Done { to: Handle, outcome: Result, path: Option<Path> },
    Request { to: Handle, from: Handle, len: usize, refused: bool },
    Result { to: Handle, bytes: Vec<u8> },
    ShortReads { bytes: Vec<u8> },
    Unexpected { to: Handle },
    Refused,
    Cancel { from: Handle },
    Fill { from: Handle, bytes: Vec<u8> },
    Abort,
}

impl Reply {
    /// The data of a read waits for room unless it is `urgent`. All else is small, or has no later chance.
    #[inline]
    fn send(&self, transport: &mut impl Records, peer: PeerId, urgent: bool) -> Sent {
        let (none, mut extra): (&[u8], _) = (&[], None);
        let (kind, flags, words, bytes) = match *self {
            Self::Done { to, outcome, path } => {
                let code = outcome.err().map_or(0, |error| error.0 as u64);
                (wire::DONE, path.map_or(0, |path| 1 + path as u8), [to, code], none)
            }
            Self::Request { to, from, len, refused } => {
                extra = Some(len as u64);
                (wire::REQUEST, refused.into(), [to, from], none)
            }
            Self::Result { to, ref bytes } => (wire::RESULT, 0, [to, 0], &bytes[..]),
            Self::ShortReads { ref bytes } => (wire::READ_REPLIES, 0, [0; 2], &bytes[..]),
            Self::Abort => (wire::ABORT, 0, [0; 2], none),
            Self::Unexpected { to } => (wire::UNEXPECTED, 0, [to, 0], none),
            Self::Refused => (wire::REFUSED, 0, [0; 2], none),
            Self::Cancel { from } => (wire::CANCEL, 0, [from, 0], none),
            Self::Fill { from, ref bytes } => (wire::FILL, 0, [from, 0], &bytes[..]),
        };
        let can_wait = matches!(self, Self::Result { .. } | Self::ShortReads { .. }) && !urgent;
        let urgency = if can_wait { Urgency::Normal } else { Urgency::Final };
        let record = wire::plain(kind, flags, words, Payload::bytes(bytes), bytes.len());
        transport.send(peer, Outgoing { extra: extra.as_slice(), urgency, ..record }).map(drop).ok_or(NoRoom)
    }
}

#[derive(Default)]
struct Pending {
    is_scheduled: bool,
    replies: VecDeque<Reply>,
    /// The data in those that answer reads and atomics.
    reply_bytes: usize,
    /// Operations and transfers whose data goes out in records, in turn.
    streams: VecDeque<Handle>,
    /// We have refused a write that wanted no answer.
    has_refused: bool,
}

#[derive(Default)]
pub struct Outbox {
    pending: PerPeer<Pending>,
    /// The peers that have work.
    scheduled: Vec<PeerId>,
    /// Whether some of it waits for its next turn, and not for room, so that no wake-up would come.
    pub wants_turn: bool,
    /// Emptied byte buffers, small ones and others, so that a reply or an unexpected message allocates nothing.
    spares: [Vec<Vec<u8>>; 2],
    spare_bytes: usize,
}

impl Outbox {
    pub fn add_peer(&mut self, peer: PeerId) {
        self.pending.reset(peer);
    }

    /// Has the engine serve a peer after the poll, and after later ones until nothing is left to do for it.
    #[inline]
    pub fn schedule(&mut self, peer: PeerId) {
        if !std::mem::replace(&mut self.pending[peer].is_scheduled, true) {
            self.scheduled.push(peer);
        }
    }

    pub fn schedule_next_turn(&mut self, peer: PeerId) {
        self.schedule(peer);
        self.wants_turn = true;
    }

    #[inline(always)]
    pub fn scheduled(&self) -> &[PeerId] {
        &self.scheduled
    }

    pub fn is_scheduled(&self, peer: PeerId) -> bool {
        self.pending[peer].is_scheduled
    }

    /// The last scheduled peer takes the place of this one.
    #[inline]
    pub fn unschedule(&mut self, turn: usize) {
        self.pending[self.scheduled.swap_remove(turn)].is_scheduled = false;
    }

    #[inline]
    pub fn reply(&mut self, peer: PeerId, reply: Reply) {
        self.schedule(peer);
        let pending = &mut self.pending[peer];
        if let Reply::Result { bytes, .. } | Reply::ShortReads { bytes } = &reply {
            pending.reply_bytes += bytes.len();
        }
        pending.replies.push_back(reply);
    }

    /// Tells the initiator how its operation has ended, if it waits for that or the operation has failed.
    #[inline]
    pub fn answer(&mut self, peer: PeerId, to: Option<Handle>, outcome: Result, path: Option<Path>) {
        match to {
            Some(to) => self.reply(peer, Reply::Done { to, outcome, path }),
            None if outcome.is_err() => self.report_refusal(peer),
            None => {}
        }
    }

    /// The initiator has reported the write as a success. It is told now, and again by its next remote flush.
    #[cold]
    fn report_refusal(&mut self, peer: PeerId) {
        self.pending[peer].has_refused = true;
        if !matches!(self.pending[peer].replies.back(), Some(Reply::Refused)) {
            self.reply(peer, Reply::Refused);
        }
    }

    pub fn take_refusal(&mut self, peer: PeerId) -> bool {
        std::mem::take(&mut self.pending[peer].has_refused)
    }

    /// The replies that wait for a peer, and the data in them.
    #[inline]
    pub fn replies(&self, peer: PeerId) -> (usize, usize) {
        (self.pending[peer].replies.len(), self.pending[peer].reply_bytes)
    }

    /// `is_urgent` says whether something behind the replies cannot wait for room.
    #[inline]
    pub fn send_replies(&mut self, transport: &mut impl Records, peer: PeerId, is_urgent: impl Fn() -> bool) -> Sent {
        while let Some(reply) = self.pending[peer].replies.front() {
            reply.send(transport, peer, is_urgent())?;
            if let Some(Reply::Result { bytes, .. } | Reply::ShortReads { bytes }) =
                self.pending[peer].replies.pop_front()
            {
                self.pending[peer].reply_bytes -= bytes.len();
                self.recycle(bytes);
            }
        }
        Ok(())
    }

    pub fn add_stream(&mut self, peer: PeerId, handle: Handle) {
        self.schedule(peer);
        self.pending[peer].streams.push_back(handle);
    }

    #[inline]
    pub fn streams(&mut self, peer: PeerId) -> &mut VecDeque<Handle> {
        &mut self.pending[peer].streams
    }

    pub fn on_closed(&mut self, peer: PeerId) {
        self.pending[peer] = Pending { is_scheduled: self.is_scheduled(peer), ..Pending::default() };
    }

    /// The peer waits for no answer, and its handles may mean something else on the next link.
    pub fn on_retired(&mut self, peer: PeerId) {
        self.schedule(peer);
        self.pending[peer].replies.retain(|reply| matches!(reply, Reply::Refused));
        self.pending[peer].reply_bytes = 0;
    }

    /// An empty byte buffer with room for `len`, if there is memory for it.
    #[inline]
    pub fn bytes(&mut self, len: usize) -> wire::Taken<Vec<u8>> {
        let mut bytes = self.spares[usize::from(len > SMALL)].pop().unwrap_or_default();
        self.spare_bytes -= bytes.capacity();
        bytes.try_reserve_exact(len.max(24)).map(|()| bytes).map_err(|_| wire::Untaken::NoMemory)
    }

    #[inline]
    pub fn recycle(&mut self, mut bytes: Vec<u8>) {
        if self.spare_bytes + bytes.capacity() <= SPARE_BYTES {
            bytes.clear();
            self.spare_bytes += bytes.capacity();
            self.spares[usize::from(bytes.capacity() > SMALL)].push(bytes);
        }
    }
}
