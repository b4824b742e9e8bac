//! The protocol of an endpoint, over any transport: matching, multi-recv, rendezvous, RMA and atomics at the target,
//! ordering and flush. It does no I/O of its own and reads no clock.
//!
//! An accepted operation ends exactly once. Receiving never waits on sending: while the transport polls, what has to
//! be sent is only noted in the outbox, and each peer is served afterwards.

mod ceilings;
mod close;
mod common;
mod dispatch;
mod handles;
mod outbox;
mod peers;
mod post;
mod protocol;
mod read;
mod receive;
mod report;
mod request;
mod rma;
#[cfg(test)]
pub mod simulation;
mod stats;
mod status;
mod transfer;
mod transmit;
mod wire;

use std::sync::Arc;

pub use close::WindDown;
pub use common::Config;
pub use dispatch::Dispatcher;
use peers::LinkState;
pub use receive::{SharedReceives, SrxCall, SrxMember};
pub use report::{Counted, Ended, Reporter};
pub use request::{Envelope, Operands, Receive, Rma, ShortAtomic, Transmit};
pub use stats::Stats;
use status::Status;
pub use transmit::FlushKind;
use transmit::Try;
use wire::{NoRoom, Sent};

use crate::{
    base::{Address, EndpointKind, Order, PeerId, Result, refuse, refuse_if},
    domain::{AddressVector, Side, StatusPage},
    transport::{Dial, Sink, Transport},
};

/// Fragments that one peer's streams send in one turn, so that a huge transfer does not shut out the rest.
const FRAGMENTS_PER_TURN: usize = 64;

/// One endpoint's protocol and its transport. The endpoint calls it under its lock: to post (`post.rs`), to read
/// completions (`read.rs`) and to close (`close.rs`). This file has what they all do: finding and dialling a peer,
/// polling, and serving the peers that have something to send.
pub struct Engine<T> {
    parts: Dispatcher,
    pub transport: T,
    enabled: bool,
    /// Whether peers have been told that it has to hear of each access.
    counts_accesses: bool,
    /// Reads that have found completions waiting.
    ready_reads: u8,
    status: Status,
}

impl<T: Transport> Engine<T> {
    /// The parts come in a box, so that a small stack does not hold them while they are made and again here.
    #[inline(always)]
    #[allow(clippy::boxed_local)]
    pub fn new(transport: T, parts: Box<Dispatcher>) -> Self {
        Self {
            parts: *parts,
            transport,
            enabled: false,
            counts_accesses: false,
            ready_reads: 0,
            status: Status::default(),
        }
    }

    pub fn enable(&mut self, addresses: Arc<AddressVector>) {
        self.parts.common.peers.enable(addresses);
        self.enabled = true;
    }

    /// From now on it shows its state there.
    pub fn show_status(&mut self, page: StatusPage, own: &Address) {
        self.status.begin(page, own);
        self.status.write(&mut self.parts, &self.transport);
    }

    pub fn check_counting_accesses(&self) -> Result {
        let Dispatcher { common, .. } = &self.parts;
        let may_bypass = |peer| common.peers[peer].is_linked() && self.transport.capabilities(peer).one_sided;
        refuse_if!(
            !self.counts_accesses && common.peers.ids().any(may_bypass),
            FI_EOPBADSTATE,
            "peers can reach this endpoint's regions unseen by now; bind a counter of their accesses before the first transfer"
        );
        Ok(())
    }

    /// From now on it hears of each access by a peer, for a counter of those.
    pub fn count_accesses(&mut self) {
        self.counts_accesses = true;
        self.transport.count_accesses();
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    pub fn check_enabled(&self, side: Side) -> Result {
        if !self.is_enabled() {
            Err(refuse!(FI_EOPBADSTATE, "the endpoint is not enabled; call fi_enable first"))
        } else if !self.parts.common.report.is_bound(side) {
            Err(refuse!(FI_ENOCQ, "the endpoint has no completion queue or counter for {side:?} operations"))
        } else {
            Ok(())
        }
    }

    #[inline(always)]
    pub fn report(&mut self) -> &mut Reporter {
        &mut self.parts.common.report
    }

    pub fn stats(&self) -> &Stats {
        &self.parts.common.stats
    }

    pub fn min_multi_recv(&mut self) -> &mut usize {
        &mut self.parts.receiver.multis.minimum
    }

    /// How many more operations are sure to be accepted.
    pub fn room(&self, side: Side) -> Result<usize> {
        self.check_enabled(side)?;
        let Dispatcher { common, transmitter, receiver, .. } = &self.parts;
        Ok(match side {
            Side::Transmit => common.config.transmit_size.saturating_sub(transmitter.len()),
            Side::Receive => common.config.receive_size.saturating_sub(receiver.len()),
        })
    }

    /// Adds to the orders that are kept, and makes the transmit queue at least this large.
    pub fn require(&mut self, order: Order, transmit_size: usize) {
        let config = &mut self.parts.common.config;
        (config.order, config.transmit_size) = (config.order | order, config.transmit_size.max(transmit_size));
        self.parts.transmitter.set_order(config.order);
    }

    /// The peer behind an `fi_addr_t`.
    #[inline(always)]
    fn peer(&mut self, fi_addr: u64) -> Result<PeerId> {
        match self.parts.common.peers.cached(fi_addr) {
            PeerId::ANY => self.resolve(fi_addr),
            peer => Ok(peer),
        }
    }

    #[cold]
    fn resolve(&mut self, fi_addr: u64) -> Result<PeerId> {
        self.parts.sweep_peers();
        let (peer, is_younger) = self.parts.common.peers.resolve(fi_addr)?;
        self.parts.add_fresh_peers();
        if is_younger && self.parts.common.peers[peer].is_linked() {
            // The link may be to an earlier owner of the name, whose end has not been noticed.
            self.progress_thoroughly();
        }
        Ok(peer)
    }

    /// Dials at the first operation, and again after each end of the link.
    #[inline]
    fn link(&mut self, peer: PeerId) -> Result {
        if self.parts.common.peers[peer].is_linked() { Ok(()) } else { self.dial(peer) }
    }

    #[cold]
    fn dial(&mut self, peer: PeerId) -> Result {
        let (state, kind) = (&self.parts.common.peers[peer], self.parts.common.config.kind);
        if let (LinkState::Failed(error), EndpointKind::Msg) = (state.link, kind) {
            return Err(error);
        }
        let dial = if state.was_there || kind == EndpointKind::Dgram { Dial::Once } else { Dial::UntilTimeout };
        self.transport.connect(peer, &state.address, dial).map_err(|error| self.parts.cause(peer, error))?;
        self.parts.common.peers.note_link(peer);
        Ok(())
    }

    /// Starts the link to an entry of the address vector, unless its peer has.
    pub fn reach(&mut self, fi_addr: u64) -> Result {
        self.progress_thoroughly();
        let peer = self.peer(fi_addr)?;
        if self.parts.common.peers[peer].link == LinkState::None { self.dial(peer) } else { Ok(()) }
    }

    /// Makes sure that the end of a peer will be noticed, and fails if it is known to be gone.
    pub fn keep_linked(&mut self, fi_addr: u64) -> Result {
        let peer = self.peer(fi_addr)?;
        self.parts.common.peers.set_watched(peer, true);
        self.link(peer)
    }

    /// How many links to an entry have failed. A change means that what was sent before it may be lost.
    pub fn link_failures(&mut self, fi_addr: u64) -> Result<u64> {
        self.peer(fi_addr).map(|peer| self.parts.common.peers[peer].failures)
    }

    /// Follows a change of entries in the address vector, or their removal.
    pub fn forget_addresses(&mut self, indices: &[u64]) {
        let common = &mut self.parts.common;
        indices.iter().for_each(|&index| common.peers.forget(index, |peer| common.outbox.schedule(peer)));
        self.serve_if_due();
    }

    /// Takes in what has arrived, and sends what has been waiting.
    #[inline(never)]
    pub fn progress(&mut self) {
        let has_found_work = self.transport.poll(&mut self.parts);
        self.serve_if_due();
        self.status.on_progress(&mut self.parts, &self.transport, has_found_work);
    }

    /// As [`Self::progress`], but misses nothing that was sent before the call.
    #[inline(never)]
    pub fn progress_thoroughly(&mut self) {
        self.transport.poll_thoroughly(&mut self.parts);
        self.serve_if_due();
        self.status.on_progress(&mut self.parts, &self.transport, true);
    }

    /// Whether it is safe to sleep on the transport's descriptor.
    pub fn arm(&mut self) -> bool {
        let is_quiet = !self.parts.common.outbox.wants_turn && self.transport.arm();
        if is_quiet {
            self.status.on_sleep(&mut self.parts, &self.transport);
        }
        is_quiet
    }

    /// Whether a thread that sleeps on the descriptor has to look again.
    #[inline]
    pub fn take_needs_rearm(&mut self) -> bool {
        self.transport.take_needs_rearm() | self.parts.common.outbox.wants_turn
    }

    #[inline(always)]
    fn serve_if_due(&mut self) {
        if !self.parts.common.outbox.scheduled().is_empty() {
            self.serve();
        }
    }

    #[inline(never)]
    fn serve(&mut self) {
        self.parts.common.outbox.wants_turn = false;
        let mut turn = 0;
        while let Some(&peer) = self.parts.common.outbox.scheduled().get(turn) {
            if self.serve_peer(peer, Try::Later) { self.parts.common.outbox.unschedule(turn) } else { turn += 1 }
        }
        self.parts.sweep_peers();
    }

    /// Sends a peer what can go: replies first, then the backlog, then streams. Says whether nothing is left to do.
    fn serve_peer(&mut self, peer: PeerId, turn: Try) -> bool {
        self.status.mark(peer);
        if !self.parts.common.peers[peer].is_linked() {
            // Only a retired link leaves operations behind.
            if self.parts.transmitter.outstanding(peer) == 0 {
                return true;
            } else if let Err(error) = self.dial(peer) {
                self.parts.closed(peer, error);
                return true;
            }
        }
        let Self { parts, transport, .. } = self;
        if let Some(hold) = parts.receiver.unexpected.budget.take_news(peer) {
            transport.hold(peer, hold);
            parts.receiver.unexpected.budget.allow_overrun(peer, transport.capabilities(peer).is_stream);
        }
        while let finished @ Some(_) = parts.transfers.begin(&mut parts.common.outbox, transport, peer) {
            parts.finish(finished);
        }
        transport.gather(peer, true);
        let replied = parts.common.outbox.send_replies(transport, peer, || parts.transmitter.is_urgent(peer));
        let begun = replied.and_then(|()| parts.transmitter.send_backlog(&mut parts.common, transport, peer, turn));
        let streamed = replied.and_then(|()| send_streams(parts, transport, peer));
        transport.gather(peer, false);
        let is_awaited = parts.transmitter.end_turn(transport, peer, begun.is_ok());
        if parts.common.peers[peer].is_unwanted && parts.is_idle(peer) {
            parts.common.peers.set_unwanted(peer, false);
            transport.retire(peer);
        }
        begun.and(streamed).is_ok() && !is_awaited
    }
}

#[inline]
fn send_streams(parts: &mut Dispatcher, transport: &mut impl Transport, peer: PeerId) -> Sent {
    for _ in 0..FRAGMENTS_PER_TURN {
        let Some(&handle) = parts.common.outbox.streams(peer).front() else { return Ok(()) };
        let (has_more, finished) = match transfer::is_transfer(handle) {
            true => parts.transfers.send_fragment(transport, handle)?,
            false => (parts.transmitter.send_fragment(transport, handle)?, None),
        };
        parts.finish(finished);
        if !has_more {
            parts.common.outbox.streams(peer).pop_front();
        }
    }
    parts.common.outbox.schedule_next_turn(peer);
    Err(NoRoom)
}
