//! What all parts of the engine use.

use super::{ceilings::Ceilings, outbox::Outbox, peers::Peers, report::Reporter, stats::Stats};
use crate::{
    base::{EndpointKind, Order, PeerId},
    domain::NO_ADDRESS,
};

/// What the endpoint was asked to be.
#[derive(Clone, Copy)]
pub struct Config {
    /// On `Msg`, messages complete in order and the link's end is final. `Dgram` drops what nobody is there for.
    pub kind: EndpointKind,
    pub transmit_size: usize,
    pub receive_size: usize,
    pub order: Order,
    /// Whether receives look at their source address, and whether completions give one.
    pub directed: bool,
    pub with_source: bool,
    /// Whether a message from a peer that is not in the address vector ends in an error that names the peer.
    pub source_errors: bool,
    pub unexpected_budget: usize,
}

pub struct Common {
    pub config: Config,
    pub peers: Peers,
    pub outbox: Outbox,
    pub report: Reporter,
    pub stats: Stats,
    pub ceilings: Ceilings,
}

impl Common {
    pub fn new(config: Config) -> Self {
        let (peers, outbox, report, stats, ceilings) = Default::default();
        Self { config, peers, outbox, report, stats, ceilings }
    }

    /// The `fi_addr_t` for a completion.
    #[inline(always)]
    pub fn source(&mut self, peer: PeerId) -> u64 {
        if self.config.with_source { self.peers.source(peer) } else { NO_ADDRESS }
    }

    /// Follows the end of something that may have kept an unwanted link from being retired.
    #[inline]
    pub fn note_end(&mut self, peer: PeerId) {
        if self.peers[peer].is_unwanted {
            self.outbox.schedule(peer);
        }
    }
}
