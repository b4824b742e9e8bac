//! Ending what cannot finish: a link's end, a peer's abort, and cancelling.

use super::{
    Core, Engine,
    handles::Handle,
    operation::{Operation, Stage},
    outbox::Reply,
    peers::{Link, Traffic},
    transfer::Purpose,
};
use crate::{
    base::{Error, PeerId, Result},
    transport::Transport,
};

impl Core {
    /// In the order in which they were posted.
    fn operations_to(&mut self, peer: PeerId) -> Vec<Handle> {
        self.recall_departed(peer);
        let to_peer = self.operations.iter().filter(|(_, operation)| operation.peer == peer);
        let mut found: Vec<_> = to_peer.map(|(handle, operation)| (operation.sequence, handle)).collect();
        found.sort_unstable();
        found.into_iter().map(|(_, handle)| handle).collect()
    }

    pub(super) fn cancel_receives(&mut self) {
        for class in 0..self.classes.len() {
            while let Some(place) = self.classes[class].posted.search(|_| true) {
                let context = self.classes[class].posted.get_mut(place).context;
                self.cancel_receive(context);
            }
        }
    }

    /// Ends what a peer has begun. With no `error` the peer has cancelled it, and the link goes on.
    pub(super) fn abandon_incoming(&mut self, peer: PeerId, error: Option<Error>) {
        let cause = error.unwrap_or(Error::CANCELED);
        if self.peers[peer].traffic.transfers > 0 {
            for handle in self.transfers.select(|transfer| transfer.peer == peer) {
                if error.is_some() { self.end_transfer(handle, Err(cause), None) } else { self.abort_transfer(handle) }
            }
        }
        self.peers[peer].traffic.partial = None;
        for class in (0..self.classes.len()).filter(|_| self.peers[peer].kept > 0).collect::<Vec<_>>() {
            let theirs = self.classes[class].unexpected.iter().filter(|(_, kept)| kept.arrival.peer == peer);
            for slot in theirs.map(|(slot, _)| slot).collect::<Vec<_>>() {
                let claimed = self.classes[class].unexpected.is_withdrawn(slot);
                let kept = self.classes[class].unexpected.get_mut(slot);
                kept.arrival.answer = None;
                if kept.is_whole() || kept.lost.is_some() {
                    continue;
                }
                // A cancelled message was never sent. The receive for a dead peer's has to end rather than hang.
                kept.lost = Some(cause);
                if cause == Error::CANCELED && !claimed {
                    let kept = self.remove_kept(class, slot);
                    self.refund(peer, kept.bytes);
                }
            }
        }
    }

    /// The transport has no link to the peer any more. `Error::CANCELED` is a reset, after which it may be tried again.
    pub(super) fn on_closed(&mut self, peer: PeerId, error: Error) {
        let cause = if error == Error::CANCELED { Error::CONNECTION_RESET } else { error };
        let operations = self.operations_to(peer);
        let (count, address) = (operations.len() + self.peers[peer].traffic.transfers, self.peers[peer].address);
        let level = if count > 0 { log::Level::Warn } else { log::Level::Info };
        log::log!(level, "the link to {address} has ended ({cause}), with {count} operations in progress");
        operations.into_iter().for_each(|handle| self.end_operation(handle, Err(cause)));
        self.abandon_incoming(peer, Some(error));
        let state = &mut self.peers[peer];
        state.lost_writes = state.lost_writes.or(state.traffic.unanswered.any().then_some(cause));
        state.link = if error == Error::CANCELED { Link::None } else { Link::Failed(error) };
        (state.clear, state.traffic) = (false, Traffic::default());
    }
}

impl<T: Transport> Engine<T> {
    /// Ends a link, which tells the peer that what it has begun will not be answered.
    pub(super) fn reset(&mut self, peer: PeerId) {
        self.transport.disconnect(peer, Error::CANCELED);
        self.core.on_closed(peer, Error::CANCELED);
    }

    /// Starts the link to an entry of the address vector, unless its peer has.
    pub fn reach(&mut self, index: u64) -> Result {
        self.progress_thoroughly();
        let peer = self.route(index)?;
        match self.core.peers[peer].link {
            Link::None => self.link(peer),
            _ => Ok(()),
        }
    }

    /// Takes in what has arrived, ends every link, and cancels all that is outstanding.
    pub fn sever(&mut self) {
        self.progress_thoroughly();
        for peer in self.core.peers.ids() {
            if self.core.peers[peer].link == Link::Made {
                self.transport.disconnect(peer, Error::CONNECTION_RESET);
                let operations = self.core.operations_to(peer);
                operations.into_iter().for_each(|handle| self.core.end_operation(handle, Err(Error::CANCELED)));
                self.core.on_closed(peer, Error::CONNECTION_RESET);
            }
        }
        self.core.cancel_receives();
    }

    /// Ends some of the peers' transfers now. Afterwards nothing touches their buffers.
    pub(super) fn end_transfers(&mut self, wanted: impl Fn(&Purpose) -> bool, error: Error) {
        for handle in self.core.transfers.select(|transfer| wanted(&transfer.purpose)) {
            let Some(transfer) = self.core.transfers.get_mut(handle) else { continue };
            let peer = transfer.peer;
            if transfer.is_moving() {
                self.transport.stop_move(peer, handle);
            }
            self.core.end_transfer(handle, Err(error), None);
        }
    }

    /// Cancels one receive that has not matched, or one transmit operation that has not begun.
    pub fn cancel(&mut self, context: u64) {
        let waits = |operation: &Operation| {
            operation.stage == Stage::Queued
                && !operation.is_internal()
                && operation.request.envelope.context == context
        };
        if !self.core.cancel_receive(context)
            && let Some(&handle) = self.core.operations.select(waits).first()
        {
            self.core.end_operation(handle, Err(Error::CANCELED));
            self.serve_if_due();
        }
    }

    /// Ends all our operations to a peer now, and takes their buffers back.
    pub(super) fn cancel_all(&mut self, peer: PeerId) {
        let (operations, begun) = (self.core.operations_to(peer), self.core.peers[peer].traffic.begun > 0);
        let mut exposes = false;
        for &handle in &operations {
            let Some(operation) = self.core.operations.get_mut(handle) else { continue };
            exposes |= operation.exposed.count() > 0;
            if operation.stage != Stage::Queued {
                // Its records may still be on their way, and must not land on top of a later direct copy.
                let unanswered = &mut self.core.peers[peer].traffic.unanswered;
                operation.request.remote.iter().for_each(|piece| unanswered.add(piece.address, piece.len));
            }
            if operation.stage == Stage::Moving {
                self.transport.stop_move(peer, handle);
            }
        }
        if exposes {
            self.transport.revoke(peer);
        }
        operations.into_iter().for_each(|handle| self.core.end_operation(handle, Err(Error::CANCELED)));
        let traffic = self.core.peers.busy(peer);
        if exposes {
            traffic.concealing.clear();
        }
        traffic.gets.clear();
        if begun {
            traffic.replies.push_back(Reply::Abort);
        }
        self.serve();
    }
}
