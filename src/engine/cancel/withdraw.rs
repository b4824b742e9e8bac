//! Taking buffers back from peers that copy in this process, without waiting for them.
//!
//! A peer that is stopped in the middle of a chunk stays in its buffer for any length of time. So each step here only
//! keeps peers from starting another chunk, and gives `true` while one is still in the buffers at stake. The caller
//! then pauses with no lock held, and repeats it. After `false` it ends the operations, before it lets go of the lock.

use super::{Engine, Link, Operation, Purpose, Stage};
use crate::{
    base::PeerId,
    domain::{NO_ADDRESS, Side},
    engine::transfer::MARK,
    transport::Transport,
};

/// Unlike `Iterator::any`, it takes the step for every item.
fn any_of<T>(items: impl IntoIterator<Item = T>, step: impl FnMut(T) -> bool) -> bool {
    items.into_iter().map(step).filter(|&is_copying| is_copying).count() > 0
}

impl<T: Transport> Engine<T> {
    /// The peers that have such operations of ours.
    fn peers_with(&mut self, wanted: impl Fn(&Operation) -> bool) -> Vec<PeerId> {
        let handles = self.core.operations.select(wanted).into_iter();
        let mut peers = Vec::from_iter(handles.filter_map(|handle| Some(self.core.operations.get_mut(handle)?.peer)));
        peers.sort_unstable_by_key(|peer| peer.0);
        peers.dedup();
        peers
    }

    fn withdraw_operations(&mut self, peer: PeerId) -> bool {
        self.transport.withdraw_granted(peer) | self.transport.withdraw_help(peer, &|token| token & MARK == 0)
    }

    fn withdraw_link(&mut self, peer: PeerId) -> bool {
        self.transport.withdraw_granted(peer) | self.transport.withdraw_help(peer, &|_| true)
    }

    /// Comes before a cancelling flush.
    pub fn withdraw_destination(&mut self, destination: u64) -> bool {
        if destination == NO_ADDRESS {
            let peers = self.peers_with(|it| !it.granted.is_empty() || it.stage == Stage::Moving);
            return any_of(peers, |peer| self.withdraw_operations(peer));
        }
        self.is_enabled() && self.route(destination).is_ok_and(|peer| self.withdraw_operations(peer))
    }

    /// Comes before [`Self::end_side`].
    pub fn withdraw_side(&mut self, side: Side) -> bool {
        match side {
            Side::Transmit => self.withdraw_destination(NO_ADDRESS),
            Side::Receive => any_of(self.core.peers.ids(), |peer| {
                let state = &self.core.peers[peer];
                state.link == Link::Made && state.transfer_count > 0 && self.withdraw_link(peer)
            }),
        }
    }

    /// Comes before [`Self::stop_sharing`].
    pub fn withdraw_shared_receives(&mut self) -> bool {
        let is_shared = self.core.sharing.is_some();
        let receives = self.core.transfers.select(|it| is_shared && matches!(it.purpose, Purpose::Receive(_)));
        any_of(receives, |handle| {
            let peer = self.core.transfers.get_mut(handle).map(|transfer| transfer.peer);
            peer.is_some_and(|peer| self.transport.withdraw_help(peer, &|token| token == handle))
        })
    }

    /// Comes before [`Self::wind_down`], and hands their injects over to the peers that are not copying.
    pub fn withdraw_injects(&mut self) -> bool {
        self.core.closing = true;
        any_of(self.peers_with(Operation::is_offered_inject), |peer| {
            let is_copying = self.transport.withdraw_granted(peer);
            if !is_copying {
                self.hand_over(peer);
            }
            is_copying
        })
    }

    /// Ends every link and cancels all that is outstanding, after an exchange of what needs no waiting. `false` if it
    /// has to be repeated, since a peer is copying.
    pub fn try_sever(&mut self) -> bool {
        self.progress_thoroughly();
        if self.withdraw_injects() {
            return false;
        }
        self.wind_down();
        let is_copying = any_of(self.core.peers.ids(), |peer| self.withdraw_link(peer));
        if !is_copying {
            self.sever();
        }
        !is_copying
    }
}
