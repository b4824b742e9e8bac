//! Posting sends, RMA and atomics: the short cuts, and the limits on what may wait.

use super::{
    Engine, Envelope, Service, Transmit,
    budget::Ceiling,
    departed::UnackedSend,
    handles::Handle,
    operation::Stage,
    peers::{Link, Traffic},
    wire,
};
use crate::{
    base::{
        Error, Flags, Path, PeerId, Result, RmaIov,
        limits::{INJECT_SIZE, WAITING_OPERATIONS},
    },
    domain::Side,
    mem::{Payload, View},
    transport::{Header, Outgoing, Transport, Verdict},
};

/// The completion levels that need a word from the target.
pub const ANSWERED: Flags = Flags::DELIVERY_COMPLETE.union(Flags::MATCH_COMPLETE);
/// The polls for which an inject waits for room before it is copied: some round trips of a network.
const POLLS_FOR_ROOM: usize = 2000;
/// The flags that no short cut honours.
const SPECIAL: Flags = Flags::FENCE.union(Flags::TRIGGER).union(Flags::DIVERTED);

impl super::Core {
    /// The peer, if an operation can go to it as one record that wants no answer.
    #[inline(always)]
    fn quick_route(&mut self, envelope: &Envelope) -> Option<(PeerId, &mut Traffic)> {
        let flags = envelope.flags;
        if flags.intersects(ANSWERED | SPECIAL) && (flags.intersects(SPECIAL) || self.report.is_observed(flags)) {
            return None;
        }
        self.peers.clear_route(envelope.destination)
    }
}

impl<T: Transport> Engine<T> {
    /// The small-message path. `false` means that nothing was done, and [`Self::transmit`] has to do it.
    #[inline(always)]
    pub fn send_quickly(&mut self, envelope: &Envelope, data: View) -> bool {
        let Some((peer, traffic)) = self.core.quick_route(envelope) else { return false };
        let sent = self.transport.send_inline(peer, wire::message(envelope), data, true);
        if sent {
            traffic.in_flight.note_message();
            self.core.stats.note(Path::Inline, data.len());
            self.core.report.transmitted(envelope.context, envelope.flags);
        }
        sent
    }

    /// The same for a write without remote data, if the target has published that it is allowed.
    #[inline(always)]
    pub fn write_quickly(&mut self, envelope: &Envelope, data: View, address: u64, key: u64) -> bool {
        let Some((peer, traffic)) = self.core.quick_route(envelope) else { return false };
        let (piece, header) = (
            RmaIov { address, len: data.len() as u64, key },
            Header { kind: wire::PUT, flags: 0, words: [address, key] },
        );
        let sent = self.transport.check(peer, piece, Flags::REMOTE_WRITE) > Verdict::Unknown
            && self.transport.send_inline(peer, header, data, false);
        if sent {
            traffic.in_flight.note_write(piece);
            self.core.stats.note(Path::Inline, data.len());
            self.core.report.transmitted(envelope.context, envelope.flags);
        }
        sent
    }

    /// Sends a message as one record of any path, with no entry among the operations.
    #[inline(always)]
    fn send_whole(&mut self, envelope: &Envelope, payload: Payload) -> Option<()> {
        let (&Envelope { context, flags, .. }, total) = (envelope, payload.len());
        let (peer, traffic) = self.core.quick_route(envelope).filter(|_| total <= INJECT_SIZE)?;
        let path = self
            .transport
            .send(peer, Outgoing { holdable: true, ..Outgoing::new(wire::message(envelope), payload) })?;
        let ticket = self.transport.unconfirmed(peer);
        traffic.in_flight.note_message();
        self.core.stats.note(path, total);
        match ticket {
            Some(ticket) if self.core.report.waits_for_ticket(flags) => {
                self.core.peers[peer].traffic.departed.push(UnackedSend { ticket, context, flags })
            }
            _ => self.core.report.transmitted(context, flags),
        }
        Some(())
    }

    /// Posts any operation.
    #[inline(never)]
    pub fn transmit(&mut self, request: &Transmit) -> Result {
        let Envelope { destination, context, flags, .. } = request.envelope;
        if self.take_short_cut(request) {
            return Ok(());
        }
        self.check_enabled(Side::Transmit)?;
        let peer = self.route(destination)?;
        // An application may count on its posts to make progress once the queue is full.
        let state = &self.core.peers[peer];
        let is_full = state.outstanding + state.traffic.unlisted_reads() >= self.core.config.transmit_size;
        let mut posted = if is_full { Err(Error::FI_EAGAIN) } else { self.try_transmit(peer, request, true) };
        if posted == Err(Error::FI_EAGAIN) {
            posted = self.retry_transmit(peer, request);
        }
        match posted {
            Err(Error::FI_EHOSTUNREACH) if self.core.config.service == Service::Datagram => {
                self.core.report.conclude(flags, &super::Ended::bare(context, flags, Ok(())));
                Ok(())
            }
            posted => posted,
        }
    }

    #[inline(always)]
    fn take_short_cut(&mut self, Transmit { envelope, buffer, remote, .. }: &Transmit) -> bool {
        match (envelope.flags & (Flags::SEND | Flags::RMA | Flags::READ), remote.words()) {
            (Flags::SEND, _) => self.send_whole(envelope, buffer.payload()).is_some(),
            (kind, &[address, _, key]) if kind == Flags::RMA | Flags::READ => {
                self.read_quickly(envelope, buffer, address, key)
            }
            _ => false,
        }
    }

    /// Makes progress first, since the peer may be waiting for room as well.
    #[inline(never)]
    fn retry_transmit(&mut self, peer: PeerId, request: &Transmit) -> Result {
        let (state, flags) = (&self.core.peers[peer], request.envelope.flags);
        // Where we have to copy an inject, it goes only when the application calls again. A peer that polls makes room
        // in moments, so that is worth waiting for. Behind a copy that waits, it is not.
        let is_first_copy = flags.contains(Flags::INJECT | Flags::SEND) && state.link == Link::Made && state.clear;
        let is_patient = is_first_copy && !keeps_injects(&self.transport, peer) && !self.transport.is_held(peer);
        for _ in 0..if is_patient { POLLS_FOR_ROOM } else { 1 } {
            self.core.report.aim(Side::Transmit, 0);
            self.progress();
            if self.take_short_cut(request) {
                return Ok(());
            }
        }
        self.try_transmit(peer, request, false)
    }

    fn try_transmit(&mut self, peer: PeerId, request: &Transmit, is_first: bool) -> Result {
        let (flags, len) = (request.envelope.flags, request.len());
        let is_inject = flags.contains(Flags::INJECT);
        self.core.peers[peer].untold.take().filter(|_| is_inject).map_or(Ok(()), Err)?;
        self.link(peer)?;
        let awaits_match = flags.contains(Flags::SEND)
            && (len > INJECT_SIZE && len > self.transport.capabilities(peer).eager_limit
                || flags.contains(Flags::MATCH_COMPLETE) && self.core.report.is_observed(flags));
        // Each peer has a queue of its own, so that one which has stopped does not shut out the others.
        let (state, size) = (&self.core.peers[peer], self.core.config.transmit_size);
        if state.outstanding - state.queued >= WAITING_OPERATIONS {
            return Err(self.core.ceilings.reach(Ceiling::UnmatchedSends, WAITING_OPERATIONS));
        } else if state.queued + state.traffic.unlisted_reads() >= size && !awaits_match {
            return Err(self.core.ceilings.reach(Ceiling::TransmitQueue, size));
        }
        self.core.peers.note_unflushed(peer, true);
        self.core.first_try = is_first && is_inject;
        let handle = self.enqueue(peer, request, awaits_match);
        self.core.first_try = false;
        if is_inject { self.release_inject(peer, handle, is_first) } else { Ok(()) }
    }

    /// Adds an operation to a peer's backlog, and sends what can go.
    pub(super) fn enqueue(&mut self, peer: PeerId, request: &Transmit, awaits_match: bool) -> Handle {
        self.core.peers.note_unflushed(peer, false);
        let handle = self.core.add_to_backlog(peer, request, awaits_match);
        if !self.serve_peer(peer) {
            self.core.peers.busy(peer);
        }
        handle
    }

    /// Frees the buffer of an inject that has not gone, by a copy. A copy is sent only when the application calls again,
    /// so the inject is taken back instead if its link is about to come up, or has taken all the injects that it should.
    fn release_inject(&mut self, peer: PeerId, handle: Handle, is_first: bool) -> Result {
        let (core, transport) = (&mut self.core, &self.transport);
        let traffic = &mut core.peers[peer].traffic;
        traffic.deferred_inject = false;
        let Some(operation) = core.operations.get_mut(handle).filter(|operation| operation.stage == Stage::Queued)
        else {
            return Ok(());
        };
        let was_tried = traffic.backlog.front() == Some(&handle)
            && traffic.gets.is_empty()
            && !traffic.holds_up(core.rules, operation);
        traffic.deferred_inject = transport.is_connecting(peer);
        if was_tried && is_first {
            // It has a second try, after progress.
        } else if was_tried && keeps_injects(transport, peer) {
            core.ceilings.reach(Ceiling::TransmitQueue, core.config.transmit_size);
        } else if !traffic.deferred_inject && operation.take_copy().is_ok() {
            return Ok(());
        }
        traffic.backlog.pop_back();
        if operation.in_order {
            traffic.in_order[super::receive::class_of(operation.envelope.flags)].pop_back();
        }
        core.remove_operation(peer, handle);
        // Nothing waits for the peer any more, so its short cuts are open again.
        if was_tried && !self.serve_peer(peer) {
            self.core.peers.busy(peer);
        }
        Err(Error::FI_EAGAIN)
    }
}

fn keeps_injects(transport: &impl Transport, peer: PeerId) -> bool {
    transport.capabilities(peer).keeps_injects && !transport.is_connecting(peer)
}
