//! Peers' operations whose data takes more than one record: the rest of an eager send or write, a rendezvous, or a
//! large read. A method that ends a transfer gives it back as [`Finished`], for its purpose's owner to report.

use std::collections::VecDeque;

use super::{
    handles::{Handle, Handles, Keyed},
    outbox::{Outbox, Reply},
    peers::PerPeer,
    wire::{self, NoRoom, Sent, Taken, Untaken},
};
use crate::{
    base::{Error, Flags, List, Path, PeerId, Result, RmaIovs},
    domain::Completion,
    mem::{Buffer, Loan, View},
    transport::{Direction, Move, Moved, Record, Transport},
};

/// Sets the handles of transfers apart from those of our own operations.
const MARK: u64 = 1 << 63;

#[inline]
pub fn is_transfer(handle: Handle) -> bool {
    handle & MARK != 0
}

/// A receive that has met its message.
#[derive(Clone, Copy)]
pub struct MatchedReceive {
    pub completion: Completion,
    /// The bytes that do not fit.
    pub overflow: usize,
    pub posted_with: Flags,
    /// The multi-recv buffer that it is part of.
    pub multi: Option<u32>,
}

/// A peer's access to our regions.
#[derive(Clone, Copy)]
pub struct RegionAccess {
    /// `REMOTE_READ` or `REMOTE_WRITE`, with `ATOMIC` for an atomic.
    pub kind: Flags,
    pub iovs: RmaIovs,
    pub changes: bool,
    pub data: Option<u64>,
}

#[derive(Clone, Copy)]
pub enum Purpose {
    Receive(MatchedReceive),
    Access(RegionAccess),
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum TransferStage {
    /// The data comes in the records that follow the first.
    Following,
    /// The same, but the sender has lent it, and the transport may be moving it.
    Borrowing,
    /// A move is to be tried once the poll is over.
    Beginning,
    /// `aborted`: the initiator has given up, so a failure is final.
    Moving { aborted: bool },
    /// A closing initiator has sent the data while a move was under way, so any end of that is a success.
    Filled,
    /// The data comes, or for a read goes, in records that name the transfer.
    Streaming,
}

struct Transfer {
    peer: PeerId,
    purpose: Purpose,
    stage: TransferStage,
    /// A source for a read, and a target otherwise. Bytes beyond it are dropped.
    buffer: Buffer,
    len: usize,
    done: usize,
    /// The initiator's handle, if it waits for an answer.
    answer: Option<Handle>,
    /// The same as it was at first.
    origin: Option<Handle>,
    /// The initiator's buffer, if it has granted that.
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
    fn is_moving(&self) -> bool {
        matches!(self.stage, TransferStage::Moving { .. } | TransferStage::Filled | TransferStage::Borrowing)
    }
}

#[must_use]
pub struct Finished {
    pub peer: PeerId,
    pub handle: Handle,
    pub purpose: Purpose,
    pub answer: Option<Handle>,
    pub outcome: Result,
    pub path: Option<Path>,
}

#[derive(Default)]
struct PeerTransfers {
    all: List,
    count: usize,
    /// Those that have yet to try a move.
    beginning: VecDeque<Handle>,
    /// The one that the peer's next fragment belongs to.
    following: Option<Handle>,
}

#[derive(Default)]
pub struct Transfers {
    table: Handles<Transfer, MARK>,
    peers: PerPeer<PeerTransfers>,
    /// How many are accesses to regions.
    accesses: usize,
}

impl Transfers {
    pub fn add_peer(&mut self, peer: PeerId) {
        self.peers.reset(peer);
    }

    #[inline]
    pub fn count(&self, peer: PeerId) -> usize {
        self.peers[peer].count
    }

    #[inline]
    pub fn awaits_fragment(&self, peer: PeerId) -> bool {
        self.peers[peer].following.is_some()
    }

    pub fn of_peer(&self, peer: PeerId) -> Vec<Handle> {
        self.table.listed(self.peers[peer].all)
    }

    pub fn receives(&self) -> Vec<Handle> {
        self.table.iter().filter(|(_, it)| matches!(it.purpose, Purpose::Receive(_))).map(|entry| entry.0).collect()
    }

    pub fn in_region(&self, key: u64) -> Vec<Handle> {
        let uses =
            |it: &Transfer| matches!(&it.purpose, Purpose::Access(to) if to.iovs.iter().any(|iov| iov.key == key));
        if self.accesses > 0 {
            self.table.iter().filter(|entry| uses(&entry.1)).map(|entry| entry.0).collect()
        } else {
            Vec::new()
        }
    }

    /// The peer, if the transfer has a move in the transport.
    pub fn moving_with(&self, handle: Handle) -> Option<PeerId> {
        self.table.get(handle).filter(|transfer| transfer.is_moving()).map(|transfer| transfer.peer)
    }

    #[inline(always)]
    fn add(&mut self, transfer: Transfer) -> Handle {
        let state = &mut self.peers[transfer.peer];
        state.count += 1;
        self.accesses += usize::from(matches!(transfer.purpose, Purpose::Access(_)));
        self.table.insert(&mut state.all, transfer).0
    }

    /// Expects the bytes from `done` to `len` in the peer's next fragments.
    pub fn follow(
        &mut self,
        peer: PeerId,
        (purpose, buffer): (Purpose, Buffer),
        (done, len): (usize, usize),
        answer: Option<Handle>,
    ) -> Handle {
        let (stage, granted) = (TransferStage::Following, RmaIovs::NONE);
        let handle = self.add(Transfer { peer, purpose, stage, buffer, len, done, answer, origin: answer, granted });
        *self.peers[peer].following.insert(handle)
    }

    /// The transfer that waits for the payload of the peer's last record, and the part of its buffer that is still empty.
    pub fn borrow(&mut self, peer: PeerId) -> Option<(Handle, Loan)> {
        let handle = self.peers[peer].following?;
        let transfer = self.table.get_mut(handle)?;
        transfer.stage = TransferStage::Borrowing;
        let whole = transfer.buffer.loan();
        Some((handle, if transfer.done == 0 { whole } else { whole.slice(transfer.done, usize::MAX) }))
    }

    pub fn end_following(&mut self, peer: PeerId, error: Error) -> Option<Finished> {
        self.end(self.peers[peer].following?, Err(error), None)
    }

    /// Fills a target buffer from what the peer has offered, or sends it a source buffer.
    pub fn exchange(
        &mut self,
        outbox: &mut Outbox,
        peer: PeerId,
        (purpose, buffer): (Purpose, Buffer),
        (to, granted): (Handle, &RmaIovs),
    ) -> Handle {
        let (stage, len, answer) = (TransferStage::Beginning, buffer.len(), Some(to));
        let granted = granted.slice(0, len);
        let handle = self.add(Transfer { peer, purpose, stage, buffer, len, done: 0, answer, origin: answer, granted });
        self.peers[peer].beginning.push_back(handle);
        outbox.schedule(peer);
        handle
    }

    pub fn end(&mut self, handle: Handle, outcome: Result, path: Option<Path>) -> Option<Finished> {
        let state = &mut self.peers[self.table.get(handle)?.peer];
        let Transfer { peer, purpose, answer, stage, .. } = self.table.remove(&mut state.all, handle);
        state.count -= 1;
        state.following.take_if(|following| *following == handle);
        self.accesses -= usize::from(matches!(purpose, Purpose::Access(_)));
        let outcome = if stage == TransferStage::Filled { Ok(()) } else { outcome };
        Some(Finished { peer, handle, purpose, answer, outcome, path })
    }

    /// Ends a transfer that the initiator has cancelled, unless a move may still be writing.
    pub fn abort(&mut self, handle: Handle) -> Option<Finished> {
        let transfer = self.table.get_mut(handle).filter(|transfer| transfer.stage != TransferStage::Filled)?;
        if !transfer.is_moving() {
            return self.end(handle, Err(Error::FI_ECANCELED), None);
        }
        (transfer.stage, transfer.answer) = (TransferStage::Moving { aborted: true }, None);
        None
    }

    fn fill(&mut self, handle: Handle, data: View) -> Taken<Option<Finished>> {
        let transfer = self.table.get_mut(handle).filter(|transfer| data.len() <= transfer.len - transfer.done);
        let transfer = transfer.ok_or(Untaken::Violation)?;
        transfer.buffer.target().ok_or(Untaken::Violation)?.write(transfer.done, data);
        transfer.done += data.len();
        Ok(if transfer.done == transfer.len { self.end(handle, Ok(()), None) } else { None })
    }

    /// Fragments of what has been refused or discarded are dropped.
    pub fn on_more(&mut self, peer: PeerId, data: View) -> Taken<Option<Finished>> {
        self.peers[peer].following.map_or(Ok(None), |handle| self.fill(handle, data))
    }

    pub fn on_data(&mut self, peer: PeerId, record: &Record) -> Taken<Option<Finished>> {
        let [handle, offset] = record.header.words;
        match self.table.get(handle) {
            Some(it) if (it.peer, it.stage, it.done as u64) == (peer, TransferStage::Streaming, offset) => {
                self.fill(handle, record.payload)
            }
            Some(_) => Err(Untaken::Violation),
            None => Ok(None),
        }
    }

    /// Gives the data of an offered inject to the receive that has met it, if that still waits.
    pub fn on_fill(&mut self, peer: PeerId, origin: Handle, data: View) -> Option<Finished> {
        let is_receive = |it: &Transfer| matches!(it.purpose, Purpose::Receive(_)) && it.len <= data.len();
        let handle = self.table.find(&(peer, Some(origin)), is_receive)?;
        let transfer = self.table.get_mut(handle)?;
        transfer.buffer.target()?.write(0, data);
        transfer.answer = None;
        if !transfer.is_moving() {
            return self.end(handle, Ok(()), None);
        }
        transfer.stage = TransferStage::Filled;
        None
    }

    pub fn on_moved(&mut self, outbox: &mut Outbox, handle: Handle, outcome: Moved) -> Option<Finished> {
        let transfer = self.table.get_mut(handle)?;
        match (outcome, transfer.stage) {
            (Moved::Done(path), _) => self.end(handle, Ok(()), Some(path)),
            (_, TransferStage::Moving { aborted: true } | TransferStage::Filled) => {
                self.end(handle, Err(Error::FI_ECANCELED), None)
            }
            // If the buffer was taken back, an abort or the link's end follows.
            _ => {
                use_records(outbox, handle, transfer, true);
                None
            }
        }
    }

    /// Starts the moves that are due with a peer, up to the first transfer that ends at once.
    #[inline]
    pub fn begin(&mut self, outbox: &mut Outbox, transport: &mut impl Transport, peer: PeerId) -> Option<Finished> {
        while let Some(handle) = self.peers[peer].beginning.pop_front() {
            let Some(transfer) = self.table.get_mut(handle) else { continue };
            if transfer.len == 0 {
                return self.end(handle, Ok(()), None);
            }
            let direction = if transfer.buffer.target().is_some() { Direction::Pull } else { Direction::Push };
            let remote = transfer.granted;
            let mut work = || Move::granted(handle, direction, transfer.buffer.loan(), remote);
            match remote.count() > 0 && transport.start_move(peer, work()) {
                true => transfer.stage = TransferStage::Moving { aborted: false },
                false => use_records(outbox, handle, transfer, false),
            }
        }
        None
    }

    /// Sends one fragment of a read. Says whether there are more, and gives the transfer after the last.
    pub fn send_fragment(&mut self, transport: &mut impl Transport, handle: Handle) -> Sent<(bool, Option<Finished>)> {
        let Some(transfer @ &mut Transfer { peer, len, done, answer: Some(to), .. }) = self.table.get_mut(handle)
        else {
            return Ok((false, None));
        };
        let part = transfer.buffer.part(done, transport.fragment(peer, len));
        // The flag tells the initiator that a move would have been better.
        let flags = if len > transport.capabilities(peer).eager_limit { wire::OFFER } else { 0 };
        transport.send(peer, wire::plain(wire::RESULT, flags, [to, done as u64], part, len)).ok_or(NoRoom)?;
        transfer.done += part.len();
        if transfer.done < len {
            return Ok((true, None));
        }
        // The last fragment is the answer.
        transfer.answer = None;
        Ok((false, self.end(handle, Ok(()), None)))
    }
}

/// Has the data of a transfer go in records. `refused` says that a move had begun.
fn use_records(outbox: &mut Outbox, handle: Handle, transfer: &mut Transfer, refused: bool) {
    transfer.stage = TransferStage::Streaming;
    if transfer.buffer.target().is_none() {
        outbox.add_stream(transfer.peer, handle);
    } else if let Some(to) = transfer.answer {
        outbox.reply(transfer.peer, Reply::Request { to, from: handle, len: transfer.len, refused });
    }
}
