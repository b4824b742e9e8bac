//! A peer's operation whose data takes more than one record: the rest of an eager send or write, an offer that
//! we fetch, or a large read.

use super::{
    Core, Engine, Service,
    handles::{Handle, Keyed},
    outbox::Reply,
    peers::Partial,
    receive::{Landing, Receipt},
    target::Access,
    wire::{self, Taken, Untaken},
};
use crate::{
    base::{Error, Flags, Path, PeerId, Result, RmaIovs},
    mem::{Buffer, View},
    transport::{Direction, Move, Moved, Record, Transport},
};

/// Sets the handles of transfers apart from those of operations.
pub const MARK: u64 = 1 << 63;

#[derive(Clone, Copy)]
pub enum Purpose {
    Receive(Receipt),
    Access(Access),
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Stage {
    /// The data comes in the records that follow the opening.
    Following,
    Beginning,
    /// `aborted`: the initiator has given up, so a failure is final.
    Moving {
        aborted: bool,
    },
    /// A closing initiator has sent the data while a move was under way, so any end of that is a success.
    Filled,
    /// The data comes, or for a read goes, in records that name the transfer.
    Streaming,
}

pub struct Transfer {
    pub peer: PeerId,
    pub purpose: Purpose,
    stage: Stage,
    /// Bytes beyond it are dropped.
    buffer: Buffer,
    len: usize,
    done: usize,
    /// The initiator's handle, if it waits for an answer.
    answer: Option<Handle>,
    /// The same as it was at first.
    origin: Option<Handle>,
    granted: RmaIovs,
}

impl Keyed for Transfer {
    type Key = (PeerId, Option<Handle>);

    #[inline(always)]
    fn key(&self) -> Self::Key {
        (self.peer, self.origin)
    }
}

impl Transfer {
    pub fn is_moving(&self) -> bool {
        matches!(self.stage, Stage::Moving { .. } | Stage::Filled)
    }

    fn is_read(&self) -> bool {
        matches!(self.purpose, Purpose::Access(Access { kind: Flags::REMOTE_READ, .. }))
    }
}

impl Core {
    /// Expects the bytes from `done` to `len` in the peer's next fragments.
    pub(super) fn follow(
        &mut self,
        peer: PeerId,
        (purpose, buffer): (Purpose, Buffer),
        (done, len): (usize, usize),
        answer: Option<Handle>,
    ) {
        let (stage, granted) = (Stage::Following, RmaIovs::default());
        let handle =
            self.add_transfer(Transfer { peer, purpose, stage, buffer, len, done, answer, origin: answer, granted });
        self.peers[peer].traffic.partial = Some(Partial::Transfer(handle));
    }

    #[inline(always)]
    fn add_transfer(&mut self, transfer: Transfer) -> Handle {
        let (state, is_receive) = (&mut self.peers[transfer.peer], matches!(transfer.purpose, Purpose::Receive(_)));
        state.transfer_count += 1;
        self.accesses += usize::from(!is_receive);
        let handle = self.transfers.insert(&mut state.transfers, transfer);
        if is_receive && self.config.service == Service::Connected {
            self.landing.push_back(Landing::Transfer(handle));
        }
        handle
    }

    /// Fills a buffer from what the peer has offered, or sends it to the peer for a read.
    pub(super) fn exchange(
        &mut self,
        peer: PeerId,
        (purpose, buffer): (Purpose, Buffer),
        to: Handle,
        granted: &RmaIovs,
    ) {
        let (stage, len, granted) = (Stage::Beginning, buffer.len(), granted.slice(0, buffer.len()));
        let (answer, origin) = (Some(to), Some(to));
        let handle =
            self.add_transfer(Transfer { peer, purpose, stage, buffer, len, done: 0, answer, origin, granted });
        self.peers.busy(peer).beginning.push(handle);
    }

    pub(super) fn end_transfer(&mut self, handle: Handle, outcome: Result, path: Option<Path>) {
        let Some(transfer) = self.transfers.get_mut(handle) else { return };
        let (peer, purpose, answer, stage) = (transfer.peer, transfer.purpose, transfer.answer, transfer.stage);
        let outcome = if stage == Stage::Filled { Ok(()) } else { outcome };
        let state = &mut self.peers[peer];
        self.transfers.remove(&mut state.transfers, handle);
        state.transfer_count -= 1;
        state.traffic.partial.take_if(|_| stage == Stage::Following);
        self.accesses -= usize::from(matches!(purpose, Purpose::Access(_)));
        self.peers.note_end(peer);
        match (purpose, outcome) {
            (Purpose::Receive(receipt), _) => self.land(peer, handle, &receipt, outcome),
            (Purpose::Access(access), Ok(())) => self.note_access(peer, &access),
            (Purpose::Access(_), Err(_)) => {}
        }
        // After any other error the initiator has given up or is gone.
        if matches!(outcome, Ok(()) | Err(Error::FI_EACCES)) {
            self.answer(peer, answer, outcome, path);
        }
    }

    /// Ends a transfer that the initiator has cancelled, unless a move may still be writing.
    pub(super) fn abort_transfer(&mut self, handle: Handle) {
        match self.transfers.get_mut(handle) {
            Some(transfer) if transfer.stage == Stage::Filled => {}
            Some(transfer) if transfer.is_moving() => {
                (transfer.stage, transfer.answer) = (Stage::Moving { aborted: true }, None);
            }
            _ => self.end_transfer(handle, Err(Error::FI_ECANCELED), None),
        }
    }

    fn fill(&mut self, handle: Handle, data: View) -> Option<()> {
        let transfer = self.transfers.get_mut(handle).filter(|transfer| data.len() <= transfer.len - transfer.done)?;
        transfer.buffer.write(transfer.done, data);
        transfer.done += data.len();
        if transfer.done == transfer.len {
            self.end_transfer(handle, Ok(()), None);
        }
        Some(())
    }

    /// Gives the data of an offered inject to the receive that has met it, if that still waits.
    pub(super) fn fill_transfer(&mut self, peer: PeerId, origin: Handle, data: View) {
        let is_receive =
            |transfer: &Transfer| matches!(transfer.purpose, Purpose::Receive(_)) && transfer.len <= data.len();
        let Some(handle) = self.transfers.find(&(peer, Some(origin)), is_receive) else { return };
        let Some(transfer) = self.transfers.get_mut(handle) else { return };
        transfer.buffer.write(0, data);
        transfer.answer = None;
        if transfer.is_moving() { transfer.stage = Stage::Filled } else { self.end_transfer(handle, Ok(()), None) }
    }

    /// Fragments of what has been refused or discarded are dropped.
    pub(super) fn on_more(&mut self, peer: PeerId, record: &Record) -> Taken {
        match self.peers[peer].traffic.partial {
            Some(Partial::Transfer(handle)) => self.fill(handle, record.payload).ok_or(Untaken::Nonsense),
            Some(Partial::Unexpected { class, slot }) => self.extend_unexpected(class, slot, record.payload),
            None => Ok(()),
        }
    }

    pub(super) fn on_data(&mut self, peer: PeerId, record: &Record) -> Option<()> {
        let [handle, offset] = record.header.words;
        let Some(transfer) = self.transfers.get_mut(handle) else { return Some(()) };
        let awaited = transfer.peer == peer && transfer.stage == Stage::Streaming && !transfer.is_read();
        (awaited && offset == transfer.done as u64).then(|| self.fill(handle, record.payload))?
    }

    pub(super) fn on_moved(&mut self, handle: Handle, outcome: Moved) {
        match (outcome, self.transfers.get_mut(handle).map(|transfer| transfer.stage)) {
            (Moved::Done(path), _) => self.end_transfer(handle, Ok(()), Some(path)),
            (_, Some(Stage::Moving { aborted: true } | Stage::Filled)) => {
                self.end_transfer(handle, Err(Error::FI_ECANCELED), None)
            }
            // If the buffer was taken back, an abort or the link's end follows.
            _ => self.stream(handle, true),
        }
    }

    fn stream(&mut self, handle: Handle, refused: bool) {
        let Some(transfer) = self.transfers.get_mut(handle) else { return };
        transfer.stage = Stage::Streaming;
        let traffic = self.peers.busy(transfer.peer);
        if transfer.is_read() {
            traffic.streams.push_back(handle);
        } else if let Some(to) = transfer.answer {
            traffic.replies.push_back(Reply::Request { to, from: handle, len: transfer.len, refused });
        }
    }
}

impl<T: Transport> Engine<T> {
    pub(super) fn begin_transfer(&mut self, handle: Handle) {
        let Some(transfer) = self.core.transfers.get_mut(handle) else { return };
        if transfer.len == 0 {
            return self.core.end_transfer(handle, Ok(()), None);
        }
        let direction = if transfer.is_read() { Direction::Push } else { Direction::Pull };
        let work = Move {
            token: handle,
            direction,
            local: transfer.buffer,
            remote: transfer.granted,
            remote_is_regions: false,
        };
        if transfer.granted.count() > 0 && self.transport.start_move(transfer.peer, &work) {
            transfer.stage = Stage::Moving { aborted: false };
        } else {
            self.core.stream(handle, false);
        }
    }

    /// Sends one fragment of a read, and says whether there are more. `None` for no room.
    pub(super) fn stream_read(&mut self, handle: Handle) -> Option<bool> {
        let Some(transfer @ &mut Transfer { peer, len, done, answer: Some(to), .. }) =
            self.core.transfers.get_mut(handle)
        else {
            return Some(false);
        };
        let part = transfer.buffer.slice(done, self.transport.fragment(peer, len));
        // The flag tells the initiator that a move would have been better.
        let flags = if len > self.transport.capabilities(peer).eager_limit { wire::OFFER } else { 0 };
        self.transport.send(peer, wire::plain(wire::RESULT, flags, [to, done as u64], part.payload(), len))?;
        transfer.done += part.len();
        if transfer.done < len {
            return Some(true);
        }
        // The last fragment is the answer.
        transfer.answer = None;
        self.core.end_transfer(handle, Ok(()), None);
        Some(false)
    }
}
