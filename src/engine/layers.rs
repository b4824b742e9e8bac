//! What the layers above the engine need of it, beyond the application's calls.

use super::{Engine, ordering::Rules};
use crate::{
    base::{Order, Result},
    transport::Transport,
};

impl<T: Transport> Engine<T> {
    /// Makes sure that the end of a peer will be noticed, and fails if it is known to be gone.
    pub fn keep_linked(&mut self, index: u64) -> Result {
        let peer = self.route(index)?;
        self.link(peer)
    }

    /// How many links to an entry have failed. A change means that what was sent before it may be lost.
    pub fn link_failures(&mut self, index: u64) -> Result<u64> {
        self.route(index).map(|peer| self.core.peers[peer].failures)
    }

    /// Says whether there was such a receive that had not matched.
    pub fn cancel_receive(&mut self, context: u64) -> bool {
        self.core.cancel_receive(context)
    }

    /// Adds to the orders that are kept, and makes the transmit queue at least this large.
    pub fn require(&mut self, order: Order, transmit_size: usize) {
        let config = &mut self.core.config;
        (config.order, config.transmit_size) = (config.order | order, config.transmit_size.max(transmit_size));
        self.core.rules = Rules::new(config.order);
    }
}
