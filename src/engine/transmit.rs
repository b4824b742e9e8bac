//! Posting sends, RMA and atomics, and choosing how each one travels.

use super::{
    Engine, Envelope, Transmit,
    departed::Departed,
    handles::Handle,
    operation::Stage,
    peers::Link,
    target::{access_of, refusal},
    wire::{self, Opening},
};
use crate::{
    base::{
        Error, Flags, Order, Path, PeerId, Piece, Pieces, Result,
        limits::{ATOMIC_SIZE, INJECT_SIZE},
    },
    domain::Side,
    mem::{Payload, View, ViewMut},
    transport::{Dial, Direction, EXTRA_WORDS, Header, Move, Outgoing, Transport, Urgency, Verdict},
};

/// The completion levels that need a word from the target.
const ANSWERED: Flags = Flags::DELIVERY_COMPLETE.union(Flags::MATCH_COMPLETE);
/// The flags that no short cut honours.
const SPECIAL: Flags = Flags::FENCE.union(Flags::TRIGGER).union(Flags::DIVERTED);

impl<T: Transport> Engine<T> {
    /// The peer, if an operation can go to it as one record that wants no answer.
    #[inline(always)]
    fn quick_route(&self, envelope: &Envelope) -> Option<PeerId> {
        let flags = envelope.flags;
        if flags.intersects(ANSWERED | SPECIAL) && (flags.intersects(SPECIAL) || self.core.report.is_observed(flags)) {
            return None;
        }
        self.core.peers.clear_route(envelope.destination)
    }

    /// The small-message path. `false` means that nothing was done, and [`Self::transmit`] has to do it.
    #[inline(always)]
    pub fn send_quickly(&mut self, envelope: &Envelope, data: View) -> bool {
        let Some(peer) = self.quick_route(envelope) else { return false };
        let sent = self.transport.send_short(peer, wire::message(envelope), data, true);
        if sent {
            self.core.stats.note(Path::Inline, data.len());
            self.core.report.transmitted(envelope.context, envelope.flags);
        }
        sent
    }

    /// The same for a write without remote data, if the target has published that it is allowed.
    #[inline(always)]
    pub fn write_quickly(&mut self, envelope: &Envelope, data: View, address: u64, key: u64) -> bool {
        let Some(peer) = self.quick_route(envelope) else { return false };
        let (piece, header) = (
            Piece { address, len: data.len() as u64, key },
            Header { kind: wire::PUT, flags: 0, words: [address, key] },
        );
        let sent = self.transport.check(peer, piece, Flags::REMOTE_WRITE) > Verdict::Unknown
            && self.transport.send_short(peer, header, data, false);
        if sent {
            self.core.peers[peer].traffic.unanswered.add(address, piece.len);
            self.core.stats.note(Path::Inline, data.len());
            self.core.report.transmitted(envelope.context, envelope.flags);
        }
        sent
    }

    /// Sends a message as one record of any path, with no entry among the operations. `part` chooses the part of the
    /// transport that is tried.
    #[inline(always)]
    pub fn send_whole<P: Transport>(
        &mut self,
        envelope: &Envelope,
        payload: Payload,
        part: impl FnOnce(&mut T) -> Option<&mut P>,
    ) -> Option<()> {
        let (&Envelope { context, flags, .. }, total) = (envelope, payload.len());
        let peer = self.quick_route(envelope).filter(|_| total <= INJECT_SIZE)?;
        let departed = &mut self.core.peers[peer].traffic.departed;
        let (path, ticket) = part(&mut self.transport)?.send_message(peer, wire::message(envelope), payload)?;
        self.core.stats.note(path, total);
        match ticket {
            Some(ticket) if self.core.report.waits_for_ticket(flags) => {
                departed.push(Departed { ticket, context, flags })
            }
            _ => self.core.report.transmitted(context, flags),
        }
        Some(())
    }

    /// Posts any operation. One with `FI_INJECT` is accepted only if it can go now: the application may never
    /// call again, and would not know that it had to.
    #[inline(never)]
    pub fn transmit(&mut self, request: &Transmit) -> Result {
        let is_message = request.envelope.flags.contains(Flags::SEND);
        if is_message && self.send_whole(&request.envelope, request.buffer.payload(), |all| Some(all)).is_some()
            || self.get(request).is_some()
        {
            return Ok(());
        }
        self.check_enabled(Side::Transmit)?;
        let peer = self.route(request.envelope.destination)?;
        match self.try_transmit(peer, request) {
            Err(Error::AGAIN) => {
                self.core.report.aim(Side::Transmit, 0);
                self.progress();
                self.try_transmit(peer, request)
            }
            posted => posted,
        }
    }

    fn try_transmit(&mut self, peer: PeerId, request: &Transmit) -> Result {
        self.link(peer)?;
        // Each peer has a queue of its own, so that one which has stopped does not shut out the others.
        if self.core.peers[peer].outstanding >= self.core.config.transmit_size {
            return Err(Error::AGAIN);
        }
        let handle = self.enqueue(peer, request);
        let unsent = self.core.operations.get_mut(handle).is_some_and(|operation| operation.stage == Stage::Queued);
        if unsent && request.envelope.flags.contains(Flags::INJECT) {
            self.core.operations.remove(handle);
            self.core.peers[peer].outstanding -= 1;
            self.core.peers[peer].traffic.backlog.pop_back();
            return Err(Error::AGAIN);
        }
        Ok(())
    }

    /// Adds an operation to a linked peer's backlog, and sends what can go.
    pub(super) fn enqueue(&mut self, peer: PeerId, request: &Transmit) -> Handle {
        self.core.recall_departed(peer);
        let handle = self.core.add_operation(peer, request, Stage::Queued);
        let traffic = &mut self.core.peers[peer].traffic;
        traffic.used = true;
        traffic.backlog.push_back(handle);
        if !self.serve_peer(peer) {
            self.core.peers.busy(peer);
        }
        handle
    }

    #[inline(always)]
    pub(super) fn route(&mut self, index: u64) -> Result<PeerId> {
        self.core.peers.routed_with_context(index).map_or_else(|| self.route_anew(index), Ok)
    }

    #[cold]
    fn route_anew(&mut self, index: u64) -> Result<PeerId> {
        self.sweep_peers();
        let (peer, younger) = self.core.peers.route(index)?;
        if younger && self.core.peers[peer].link == Link::Made {
            // The link may be to an earlier owner of the name, whose end has not been noticed.
            self.progress_thoroughly();
        }
        if let (true, Link::Failed(_)) = (younger, self.core.peers[peer].link) {
            self.core.peers[peer].link = Link::None;
        }
        Ok(peer)
    }

    #[inline]
    pub(super) fn link(&mut self, peer: PeerId) -> Result {
        match self.core.peers[peer].link {
            Link::Made => Ok(()),
            Link::Failed(error) => Err(error),
            Link::None => {
                self.transport.connect(peer, &self.core.peers[peer].address, Dial::UntilTimeout)?;
                self.core.peers.note_link(peer);
                Ok(())
            }
        }
    }

    /// Sends the first record of a queued operation, or starts its direct copy, or ends it. `None` for no room.
    pub(super) fn open(&mut self, peer: PeerId, handle: Handle) -> Option<()> {
        let (core, transport) = (&mut self.core, &mut self.transport);
        let (operation, traffic) = (core.operations.get_mut(handle)?, &mut core.peers[peer].traffic);
        let (request, flags) = (&operation.request, operation.request.envelope.flags);
        let (len, is_rma, fetches) = (request.len(), operation.is_rma(), flags.contains(Flags::READ));

        let checks =
            request.remote.iter().map(|piece| transport.check(peer, piece, access_of(flags, request.operands)));
        let verdict = checks.min().unwrap_or(Verdict::Allowed);
        if verdict == Verdict::Denied {
            core.end_operation(handle, Err(refusal()));
            return Some(());
        }
        let large = len > INJECT_SIZE && len > transport.eager_limit(peer, len);
        // A read has no eager form: its alternative to a direct copy is a round trip.
        let in_steps = is_rma && (large || fetches && len > INJECT_SIZE);
        let direction = if fetches { Direction::Pull } else { Direction::Push };
        let ordered = !Order::FREE.contains(core.config.order);

        let may_pass = match ordered {
            true => !traffic.unanswered.any() && traffic.begun_rma == 0,
            false => !traffic.unanswered.may_overlap(&request.remote),
        };
        let unheard = verdict == Verdict::Direct && !flags.contains(Flags::REMOTE_CQ_DATA);
        let direct = in_steps && unheard && may_pass && operation.fallback.is_none() && {
            let (local, remote) = (request.buffer, request.remote);
            transport.start_move(peer, &Move { token: handle, direction, local, remote, remote_is_regions: true })
        };
        if direct {
            operation.stage = Stage::Moving;
        } else {
            if large && operation.exposed.count() == 0 {
                let direction = if fetches { Direction::Push } else { Direction::Pull };
                operation.exposed = transport.expose(peer, &request.buffer, direction).unwrap_or_default();
            }
            let level = if core.report.is_observed(flags) { flags & ANSWERED } else { Flags::empty() };
            let answer = match () {
                _ if large => wire::OFFER,
                _ if level.contains(Flags::MATCH_COMPLETE) && !is_rma => wire::ACKNOWLEDGE_MATCH,
                _ if !level.is_empty() || fetches || verdict == Verdict::Unknown => wire::ACKNOWLEDGE,
                // A second try may be behind the ping of a flush that covers it.
                _ if operation.is_internal() || operation.fallback.is_some() => wire::ACKNOWLEDGE,
                _ => 0,
            };
            let (path, sent) = send_opening(transport, peer, handle, request, &operation.exposed, answer)?;
            if is_rma && answer == 0 {
                request.remote.iter().for_each(|piece| traffic.unanswered.add(piece.address, piece.len));
            }
            (operation.answered, operation.covers, operation.done) = (answer != 0, traffic.unanswered.count, sent);
            operation.path = Some(path).filter(|_| !large && !fetches);
            let more = !large && !fetches && operation.request.operands.is_none();
            operation.stage = if more { Stage::Sending } else { Stage::Awaiting };
        }
        traffic.begun += 1;
        traffic.begun_rma += usize::from(is_rma);
        if ordered && in_steps {
            traffic.barrier = Some(handle);
        }
        if !direct && !operation.answered && operation.stage == Stage::Awaiting {
            self.sent(peer, handle);
        }
        Some(())
    }

    /// Sends the fragments that follow an opening. `None` for no room.
    pub(super) fn send_rest(&mut self, peer: PeerId, handle: Handle) -> Option<()> {
        let operation = self.core.operations.get_mut(handle)?;
        let total = operation.request.buffer.len();
        while operation.done < total {
            let part = operation.request.buffer.slice(operation.done, self.transport.fragment(peer, total));
            let path = self.transport.send(peer, wire::plain(wire::MORE, 0, [0; 2], part.payload(), total))?;
            operation.note_path(path);
            operation.done += part.len();
        }
        operation.stage = Stage::Awaiting;
        if !operation.answered {
            self.sent(peer, handle);
        }
        Some(())
    }

    /// Follows the last record of an operation that gets no answer.
    fn sent(&mut self, peer: PeerId, handle: Handle) {
        let flags = self.core.operations.get_mut(handle).map_or(Flags::empty(), |operation| operation.flags());
        let ticket = self.transport.unconfirmed(peer).filter(|_| self.core.report.waits_for_ticket(flags));
        match (ticket, self.core.operations.get_mut(handle)) {
            (Some(ticket), Some(operation)) => {
                operation.stage = Stage::Unconfirmed;
                self.core.peers[peer].traffic.unconfirmed.push_back((ticket, handle));
            }
            _ => self.core.end_operation(handle, Ok(())),
        }
    }
}

/// Gives the path, and how much of the buffer has gone.
fn send_opening(
    transport: &mut impl Transport,
    peer: PeerId,
    handle: Handle,
    request: &Transmit,
    exposed: &Pieces,
    answer: u8,
) -> Option<(Path, usize)> {
    let (Envelope { flags, tag, data, .. }, len) = (request.envelope, request.len());
    let kind = match () {
        _ if flags.contains(Flags::SEND) => wire::SEND,
        _ if flags.contains(Flags::ATOMIC) => wire::ATOMIC,
        _ if flags.contains(Flags::WRITE) => wire::WRITE,
        _ if flags.contains(Flags::READ) => wire::READ,
        _ => wire::PING,
    };
    let tag = request.operands.map_or(tag, |operands| wire::encode_atomic(operands.atomic, operands.family));
    let (mut header, mut words) =
        (Header { kind, flags: wire::message_flags(flags) | answer, words: [tag, data] }, [0; EXTRA_WORDS]);
    let first = match kind {
        wire::SEND | wire::WRITE if answer == wire::OFFER => 0,
        wire::SEND | wire::WRITE if len > INJECT_SIZE => transport.fragment(peer, len).min(len),
        wire::SEND | wire::WRITE => len,
        _ => 0,
    };
    let extra = if kind == wire::SEND && answer == 0 && first == len {
        header.kind = wire::MESSAGE;
        &[]
    } else {
        Opening::encode(&mut header, (handle, len), (&request.remote, exposed), &mut words)
    };
    let mut send = |payload: Payload| {
        transport.send(
            peer,
            Outgoing { header, extra, payload, total: len, holdable: kind == wire::SEND, urgency: Urgency::Normal },
        )
    };
    let path = match &request.operands {
        None => send(request.buffer.slice(0, first).payload()),
        Some(operands) if operands.compare.len() == 0 => send(operands.values.payload()),
        Some(operands) => {
            let (mut both, split) = ([0; ATOMIC_SIZE], operands.values.len());
            operands.values.payload().copy_to(both.as_mut_slice().into());
            operands.compare.payload().copy_to(ViewMut::from(both.as_mut_slice()).skip(split));
            send(Payload::bytes(&both[..split + operands.compare.len()]))
        }
    };
    Some((path?, first))
}
