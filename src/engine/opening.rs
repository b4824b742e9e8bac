//! Beginning an operation that has reached the head of its backlog: choosing how it travels, and its first records.

use super::{
    Engine, Envelope,
    handles::Handle,
    operation::{Operation, Stage},
    ordering::{Kind, Rules, Standing},
    peers::Traffic,
    target::{access_of, refusal},
    transmit::ANSWERED,
    wire::{self, Opening},
};
use crate::{
    base::{
        Flags, Path, PeerId,
        limits::{ATOMIC_SIZE, INJECT_SIZE},
    },
    mem::{Payload, ViewMut},
    transport::{Direction, EXTRA_WORDS, Header, Move, Outgoing, Transport, Urgency, Verdict},
};

impl Traffic {
    /// Whether an order or a fence keeps an operation from beginning.
    #[inline]
    pub fn holds_up(&self, rules: Rules, operation: &Operation) -> bool {
        let in_flight = &self.in_flight;
        if operation.has(Flags::FENCE) {
            return in_flight.begun() > 0 || in_flight.has_unanswered_writes();
        }
        // A short write with remote data tells the target of earlier writes, as a send does.
        let is_notice = operation.has(Flags::REMOTE_CQ_DATA) && operation.len() <= INJECT_SIZE;
        !in_flight.is_open()
            && (in_flight.holds_up(rules, operation.kind) || is_notice && in_flight.holds_up(rules, Kind::Send))
    }
}

impl<T: Transport> Engine<T> {
    /// Sends the first record of a queued operation, or starts its direct copy, or ends it. `None` for no room.
    pub(super) fn open(&mut self, peer: PeerId, handle: Handle) -> Option<()> {
        let (core, transport) = (&mut self.core, &mut self.transport);
        let (operation, state) = (core.operations.get_mut(handle)?, &mut core.peers[peer]);
        let (flags, kind, len) = (operation.envelope.flags, operation.kind, operation.len());

        let access = access_of(flags, operation.operands());
        let checks = operation.regions().iter().map(|piece| transport.check(peer, piece, access));
        let verdict = checks.min().unwrap_or(Verdict::Allowed);
        if flags.contains(Flags::FENCE) {
            state.traffic.in_flight.note_fence();
        }
        let lost = state.lost_before_fence.take_if(|_| flags.contains(Flags::FENCE));
        if let Some(error) = lost.or_else(|| (verdict == Verdict::Denied).then(refusal)) {
            core.end_operation(handle, Err(error));
            return Some(());
        }
        let in_flight = &mut state.traffic.in_flight;
        let large = len > INJECT_SIZE && len > transport.capabilities(peer).eager_limit;
        // A read has no eager form: its alternative to a direct copy is a round trip.
        let in_steps = large || kind == Kind::Read && len > INJECT_SIZE;
        let standing = if in_steps && core.rules.is_followed(kind) { Standing::Steps } else { Standing::Records };
        let unheard = verdict == Verdict::Direct && !flags.contains(Flags::REMOTE_CQ_DATA);
        if in_steps
            && unheard
            && operation.fallback.is_none()
            && in_flight.allows_direct(core.rules, kind, operation.regions())
        {
            let direction = if kind == Kind::Read { Direction::Pull } else { Direction::Push };
            let (local, remote) = (operation.buffer, *operation.regions());
            if transport.start_move(peer, &Move { token: handle, direction, local, remote, remote_is_regions: true }) {
                // If the copy is refused, its second try must not wait for what was posted after it.
                (operation.stage, operation.envelope.flags) = (Stage::Moving, flags - Flags::FENCE);
                in_flight.set(kind, &mut operation.standing, standing);
                return Some(());
            }
        }
        let may_be_held = kind == Kind::Send && !large && !core.closing;
        let was_held = may_be_held && transport.is_held(peer);
        self.send_first(peer, handle, verdict, large || was_held).or_else(|| {
            // A hold that has just begun would cause no wake-up.
            (may_be_held && !was_held && self.transport.is_held(peer))
                .then(|| self.send_first(peer, handle, verdict, true))?
        })
    }

    /// With `offers`, the data stays here until the target fetches it. `None` for no room.
    fn send_first(&mut self, peer: PeerId, handle: Handle, verdict: Verdict, offers: bool) -> Option<()> {
        let (core, transport) = (&mut self.core, &mut self.transport);
        let (operation, state) = (core.operations.get_mut(handle)?, &mut core.peers[peer]);
        let (flags, kind, len) = (operation.envelope.flags, operation.kind, operation.len());
        let (fetches, is_inject) = (flags.contains(Flags::READ), flags.contains(Flags::INJECT));
        if offers && is_inject {
            operation.take_copy().ok()?;
        }
        if offers && len > 0 && operation.granted.is_empty() {
            let direction = if fetches { Direction::Push } else { Direction::Pull };
            operation.granted.extend(transport.grant(peer, &operation.buffer, direction).unwrap_or_default().iter());
        }
        let in_steps = offers || kind == Kind::Read && len > INJECT_SIZE;
        let standing = if in_steps && core.rules.is_followed(kind) { Standing::Steps } else { Standing::Records };

        let level = if core.report.is_observed(flags) { flags & ANSWERED } else { Flags::empty() };
        let mut answer = match () {
            _ if offers => wire::OFFER,
            _ if level.contains(Flags::MATCH_COMPLETE) && kind == Kind::Send => wire::ACKNOWLEDGE_MATCH,
            _ if !level.is_empty() || fetches || verdict == Verdict::Unknown => wire::ACKNOWLEDGE,
            // A second try may be behind the ping of a flush that covers it.
            _ if kind == Kind::Ping || operation.fallback.is_some() => wire::ACKNOWLEDGE,
            _ => 0,
        };
        let awaits_match = kind == Kind::Send && answer & (wire::OFFER | wire::ACKNOWLEDGE_MATCH) != 0;
        if awaits_match && (standing == Standing::Steps || is_inject || operation.in_order) {
            answer |= wire::ACKNOWLEDGE;
        }
        let urgency = match () {
            _ if core.closing => Urgency::Final,
            _ if is_inject && !(core.first_try && state.traffic.backlog.len() == 1) => Urgency::Inject,
            _ => Urgency::Normal,
        };
        let (path, sent) = send_opening(transport, handle, operation, answer, urgency)?;

        let in_flight = &mut state.traffic.in_flight;
        match kind {
            _ if answer != 0 => {}
            Kind::Send => in_flight.note_message(),
            _ => operation.regions().iter().for_each(|piece| in_flight.note_write(piece)),
        }
        in_flight.set(kind, &mut operation.standing, standing);
        (operation.answered, operation.covers, operation.done) = (answer != 0, in_flight.unanswered(), sent);
        state.queued -= usize::from(awaits_match && std::mem::take(&mut operation.is_queued));
        operation.path = Some(path).filter(|_| !offers && !fetches);
        let more = !offers && matches!(kind, Kind::Send | Kind::Write) && sent < len;
        operation.stage = if more { Stage::Sending } else { Stage::Awaiting };
        if !more && answer == 0 {
            self.sent(peer, handle);
        }
        Some(())
    }

    /// Sends the fragments that follow an opening. `None` for no room.
    pub(super) fn send_rest(&mut self, peer: PeerId, handle: Handle) -> Option<()> {
        let operation = self.core.operations.get_mut(handle)?;
        let total = operation.buffer.len();
        while operation.done < total {
            // Only a record of an inject's size is sure to find room that the peer has not made.
            let (len, urgency) = match self.core.closing {
                true => (INJECT_SIZE, Urgency::Final),
                false => (self.transport.fragment(peer, total), Urgency::Normal),
            };
            let part = operation.buffer.slice(operation.done, len);
            let record = Outgoing { urgency, ..wire::plain(wire::MORE, 0, [0; 2], part.payload(), total) };
            operation.note_path(self.transport.send(peer, record)?);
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
        let Some(operation) = self.core.operations.get_mut(handle) else { return };
        match self.transport.unconfirmed(peer).filter(|_| self.core.report.waits_for_ticket(operation.envelope.flags)) {
            Some(ticket) => {
                operation.stage = Stage::Unconfirmed;
                self.core.peers[peer].traffic.unconfirmed.push_back((ticket, handle));
            }
            None => self.core.end_operation(handle, Ok(())),
        }
    }
}

/// Gives the path, and how much of the buffer has gone.
fn send_opening(
    transport: &mut impl Transport,
    handle: Handle,
    operation: &Operation,
    answer: u8,
    urgency: Urgency,
) -> Option<(Path, usize)> {
    let (Envelope { flags, tag, data, .. }, len, peer) = (operation.envelope, operation.len(), operation.peer);
    let kind = match operation.kind {
        Kind::Send => wire::SEND,
        Kind::Write => wire::WRITE,
        Kind::Read => wire::READ,
        Kind::Atomic => wire::ATOMIC,
        Kind::Ping => wire::PING,
    };
    let offers = answer & wire::OFFER != 0;
    let tag = operation.operands().map_or(tag, |operands| wire::encode_atomic(operands.atomic, operands.family));
    let (mut header, mut words) =
        (Header { kind, flags: wire::message_flags(flags) | answer, words: [tag, data] }, [0; EXTRA_WORDS]);
    let first = match kind {
        wire::SEND | wire::WRITE if offers => 0,
        wire::SEND | wire::WRITE if len <= INJECT_SIZE || urgency == Urgency::Final => len.min(INJECT_SIZE),
        wire::SEND | wire::WRITE => transport.fragment(peer, len).min(len),
        _ => 0,
    };
    let extra = if kind == wire::SEND && answer == 0 && first == len {
        header.kind = wire::MESSAGE;
        &[]
    } else {
        let granted = if offers { &operation.granted[..] } else { &[] };
        Opening::encode(&mut header, (handle, len), (operation.regions(), granted), &mut words)
    };
    let holdable = kind == wire::SEND && !offers && urgency != Urgency::Final;
    let mut send =
        |payload: Payload| transport.send(peer, Outgoing { header, extra, payload, total: len, holdable, urgency });
    let path = match operation.operands() {
        None => send(operation.buffer.slice(0, first).payload()),
        Some(operands) if operands.compare.len() == 0 => send(operands.values.payload()),
        Some(operands) => send_both(operands, send),
    };
    Some((path?, first))
}

/// Apart, so that only a compare has the operands on its stack.
#[inline(never)]
fn send_both(operands: &super::Operands, send: impl FnOnce(Payload) -> Option<Path>) -> Option<Path> {
    if let Some(both) = operands.values.join(&operands.compare) {
        return send(both.payload());
    }
    let (mut both, split) = (vec![0; ATOMIC_SIZE], operands.values.len());
    operands.values.payload().copy_to(both.as_mut_slice().into());
    operands.compare.payload().copy_to(ViewMut::from(both.as_mut_slice()).skip(split));
    send(Payload::bytes(&both[..split + operands.compare.len()]))
}
