//! What the layers above the engine need of it, beyond the application's calls.

use super::{Engine, peers::Link};
use crate::{base::Result, domain::Side, transport::Transport};

impl<T: Transport> Engine<T> {
    /// Makes sure that the end of a peer will be noticed, and fails if it has been.
    pub fn keep_linked(&mut self, index: u64) -> Result {
        let peer = self.route(index)?;
        self.link(peer)
    }

    /// Says whether there was such a receive that had not matched.
    pub fn cancel_receive(&mut self, context: u64) -> bool {
        self.core.cancel_receive(context)
    }

    /// Ends all the operations of one side, and takes their buffers back.
    pub fn end_side(&mut self, side: Side) {
        for peer in self.core.peers.ids() {
            match side {
                _ if self.core.peers[peer].link != Link::Made => {}
                Side::Transmit => self.cancel_all(peer),
                Side::Receive if self.core.peers[peer].traffic.transfers > 0 => self.reset(peer),
                Side::Receive => {}
            }
        }
        if side == Side::Receive {
            self.core.cancel_receives();
        }
    }
}
