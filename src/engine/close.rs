//! Giving memory back: the close of an endpoint, a context, a connection or a region.
//!
//! A peer that is stopped in the middle of a chunk stays in its buffer for any length of time. So each `withdraw_*`
//! step only keeps peers from starting another chunk, and gives `true` while one is still in the buffers at stake. The
//! caller then pauses with no lock held, and repeats it. After `false` it ends the operations, under the same lock.

use super::{Engine, dispatch::Dispatcher, handles::Handle, transfer::is_transfer};
use crate::{
    base::{Error, PeerId},
    domain::{NO_ADDRESS, Side},
    transport::{Sink, Transport},
};

/// How a close stands.
pub enum WindDown {
    Finished,
    Advancing,
    /// For a peer to read.
    Waiting,
}

/// Unlike `Iterator::any`, it takes the step for every item.
fn any_of<T>(items: impl IntoIterator<Item = T>, step: impl FnMut(T) -> bool) -> bool {
    items.into_iter().map(step).filter(|&is_copying| is_copying).count() > 0
}

impl<T: Transport> Engine<T> {
    fn linked_peers(&self) -> Vec<PeerId> {
        self.parts.common.peers.ids().filter(|&peer| self.parts.common.peers[peer].is_linked()).collect()
    }

    fn withdraw(&mut self, peer: PeerId, moves: &dyn Fn(u64) -> bool) -> bool {
        self.transport.withdraw_granted(peer) | self.transport.withdraw_help(peer, moves)
    }

    /// Comes before a cancelling flush.
    pub fn withdraw_destination(&mut self, destination: u64) -> bool {
        let peers = match destination {
            NO_ADDRESS => self.parts.transmitter.peers_with_buffers(),
            _ => Vec::from_iter(self.is_enabled().then(|| self.peer(destination).ok()).flatten()),
        };
        any_of(peers, |peer| self.withdraw(peer, &|token| !is_transfer(token)))
    }

    /// Comes before [`Self::end_side`].
    pub fn withdraw_side(&mut self, side: Side) -> bool {
        match side {
            Side::Transmit => self.withdraw_destination(NO_ADDRESS),
            Side::Receive => any_of(self.linked_peers(), |peer| {
                self.parts.transfers.count(peer) > 0 && self.withdraw(peer, &|_| true)
            }),
        }
    }

    /// Ends all the operations of one side, and takes their buffers back. Injects that have been accepted still go.
    pub fn end_side(&mut self, side: Side) {
        for peer in self.linked_peers() {
            if side == Side::Transmit {
                self.parts.transmitter.cancel_all_but_injects(&mut self.parts.common, &mut self.transport, peer);
            } else if self.parts.transfers.count(peer) > 0 {
                // The reset tells the peer that what it has begun will not be answered.
                self.transport.disconnect(peer, Error::FI_ECANCELED);
                self.parts.closed(peer, Error::FI_ECANCELED);
            }
        }
        if side == Side::Receive {
            self.parts.receiver.cancel_all(&mut self.parts.common.report);
        }
        self.serve();
    }

    /// The transfers into receives that may be a shared context's, which outlives the endpoint.
    fn shared_transfers(&self) -> Vec<Handle> {
        if self.parts.receiver.is_sharing() { self.parts.transfers.receives() } else { Vec::new() }
    }

    /// Comes before [`Self::stop_sharing`].
    pub fn withdraw_shared_receives(&mut self) -> bool {
        any_of(self.shared_transfers(), |handle| {
            let peer = self.parts.transfers.moving_with(handle);
            peer.is_some_and(|peer| self.transport.withdraw_help(peer, &|token| token == handle))
        })
    }

    pub fn stop_sharing(&mut self) {
        self.end_transfers(self.shared_transfers(), T::stop_move, Error::FI_ECANCELED);
        self.parts.receiver.stop_sharing();
    }

    /// Ends the accesses in progress to a region that is being closed.
    pub fn forget_region(&mut self, key: u64) {
        self.parts.target.regions.forget(key);
        self.end_transfers(self.parts.transfers.in_region(key), T::abandon_move, Error::FI_EACCES);
        self.serve_if_due();
    }

    /// Afterwards `stop` is all that may keep a peer from their buffers.
    fn end_transfers(&mut self, handles: Vec<Handle>, stop: fn(&mut T, PeerId, u64), error: Error) {
        for handle in handles {
            self.parts.transfers.moving_with(handle).inspect(|&peer| stop(&mut self.transport, peer, handle));
            let finished = self.parts.transfers.end(handle, Err(error), None);
            self.parts.finish(finished);
        }
    }

    /// Comes before [`Self::wind_down`], and hands their injects over to the peers that are not copying.
    pub fn withdraw_injects(&mut self) -> bool {
        let Dispatcher { common, transmitter, .. } = &mut self.parts;
        transmitter.is_closing = true;
        any_of(transmitter.peers_with_offered_injects(), |peer| {
            let is_copying = self.transport.withdraw_granted(peer);
            if !is_copying {
                transmitter.hand_over_injects(common, &mut self.transport, peer);
            }
            is_copying
        })
    }

    /// One step of a close: sends the answers that peers wait for, and the injects that we have kept.
    pub fn wind_down(&mut self) -> WindDown {
        let before = self.owed();
        if before == 0 {
            return WindDown::Finished;
        }
        self.parts.common.outbox.scheduled().iter().for_each(|&peer| self.parts.transmitter.pass_unmatched_sends(peer));
        self.progress_thoroughly();
        match self.owed() {
            0 => WindDown::Finished,
            after if after < before => WindDown::Advancing,
            _ => WindDown::Waiting,
        }
    }

    /// Makes progress for an application that may never call again, and says whether there is more for which it would
    /// not wait.
    pub fn progress_unattended(&mut self) -> bool {
        self.progress_thoroughly();
        self.transport.has_unsent() || self.owed() > 0
    }

    fn owed(&self) -> usize {
        let Dispatcher { common, transmitter, .. } = &self.parts;
        let owed = |&peer: &PeerId| common.outbox.replies(peer).0 + transmitter.unsent_injects(peer);
        common.outbox.scheduled().iter().map(owed).sum::<usize>() + transmitter.moving_injects()
    }

    /// Ends every link and cancels all that is outstanding, after an exchange of what needs no waiting. `false` if it
    /// has to be repeated, since a peer is copying.
    pub fn try_sever(&mut self) -> bool {
        self.progress_thoroughly();
        if self.withdraw_injects() {
            return false;
        }
        self.wind_down();
        if any_of(self.linked_peers(), |peer| self.withdraw(peer, &|_| true)) {
            return false;
        }
        for peer in self.linked_peers() {
            self.transport.disconnect(peer, Error::FI_ECONNRESET);
            self.parts.transmitter.end_all(&mut self.parts.common, peer, Err(Error::FI_ECANCELED));
            self.parts.closed(peer, Error::FI_ECONNRESET);
        }
        self.parts.receiver.cancel_all(&mut self.parts.common.report);
        true
    }
}
