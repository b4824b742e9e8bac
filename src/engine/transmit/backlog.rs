//! Sending a peer's backlog, in order: each operation begins when nothing holds it up, with the protocol that is
//! chosen then.

use std::collections::VecDeque;

use super::{
    ANSWERED, Transmitter,
    answers::refusal,
    direct, eager, mapped,
    operation::{Operation, Stage},
    ordering::Standing,
    queue::Traffic,
    rendezvous,
};
use crate::{
    base::{Error, Flags, PeerId, Result, limits::INJECT_SIZE},
    engine::{
        ceilings::Ceiling,
        common::Common,
        handles::Handle,
        protocol::{Facts, OpKind, Protocol, choose},
        request::{Envelope, Transmit, class_of},
        wire::{self, NoRoom, Sent},
    },
    mem::Buffer,
    transport::{Transport, Urgency, Verdict},
};

/// Which try an inject is having within its call. The first takes only the room that any record would find.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Try {
    First,
    Later,
}

/// The flags that ask the target for an answer, if the operation needs one.
fn answer_flags(common: &Common, operation: &Operation, protocol: Protocol, verdict: Verdict) -> u8 {
    let flags = operation.envelope.flags;
    let level = if common.report.is_observed(flags) { flags & ANSWERED } else { Flags::empty() };
    match () {
        _ if protocol == Protocol::Rendezvous => wire::OFFER,
        _ if level.contains(Flags::MATCH_COMPLETE) && operation.kind == OpKind::Send => wire::ACKNOWLEDGE_MATCH,
        _ if !level.is_empty() || flags.contains(Flags::READ) || verdict < Verdict::Allowed => wire::ACKNOWLEDGE,
        // A second try may be behind the ping of a flush that covers it.
        _ if operation.kind == OpKind::Ping || operation.fallback.is_some() => wire::ACKNOWLEDGE,
        _ => 0,
    }
}

impl Transmitter {
    /// Whether the replies to a peer, which go first, hold up something that cannot wait for room.
    #[inline]
    pub fn is_urgent(&self, peer: PeerId) -> bool {
        let next = self.queues[peer].traffic.backlog.front().and_then(|&handle| self.operations.get(handle));
        self.is_closing || next.is_some_and(|next| next.has(Flags::INJECT))
    }

    /// Also gives `NoRoom` if an order or a fence holds the rest up.
    #[inline]
    pub fn send_backlog(
        &mut self,
        common: &mut Common,
        transport: &mut impl Transport,
        peer: PeerId,
        turn: Try,
    ) -> Sent {
        self.send_requests(transport, peer)?;
        while let Some(&handle) = self.queues[peer].traffic.backlog.front() {
            let traffic = &mut self.queues[peer].traffic;
            match self.operations.get_mut(handle).map(|operation| (operation.stage, operation)) {
                Some((Stage::Sending, operation)) => {
                    eager::send_rest(operation, transport, self.is_closing)?;
                    self.await_end(common, transport, handle);
                }
                Some((Stage::Queued, operation))
                    if !traffic.holds_up(self.rules, operation) || traffic.may_follow_moves(self.rules, operation) =>
                {
                    self.begin(common, transport, handle, turn)?
                }
                Some((Stage::Queued, operation)) if operation.has(Flags::FENCE) && traffic.in_flight.begun() == 0 => {
                    // Only an answer shows that the earlier writes have been executed.
                    let (ping, _, queue) = self.add(peer, Envelope::default(), Buffer::default(), Stage::Queued);
                    queue.traffic.backlog.push_front(ping);
                }
                Some((Stage::Queued, _)) => return Err(NoRoom),
                _ => drop(traffic.backlog.pop_front()),
            }
        }
        Ok(())
    }

    /// Sends the first record of a queued operation, or starts its direct copy, or ends it.
    fn begin(&mut self, common: &mut Common, transport: &mut impl Transport, handle: Handle, turn: Try) -> Sent {
        let Some(operation) = self.operations.get_mut(handle) else { return Ok(()) };
        let (peer, kind, len, flags) = (operation.peer, operation.kind, operation.len(), operation.envelope.flags);
        let (queue, is_inject) = (&mut self.queues[peer], flags.contains(Flags::INJECT));
        if flags.contains(Flags::FENCE) {
            queue.traffic.in_flight.note_fence();
            if let Some(error) = queue.lost_before_fence.take() {
                self.end(common, handle, Err(error));
                return Ok(());
            }
        }
        let verdict = operation.rma.as_ref().map_or(Verdict::Allowed, |rma| {
            let least = rma.iovs.iter().map(|iov| transport.check(peer, iov, rma.access(flags))).min();
            // The transport keeps only one mapped region at hand.
            least.unwrap_or(Verdict::Allowed).min(if rma.iovs.count() == 1 { Verdict::Mapped } else { Verdict::Direct })
        });
        let may_be_held = kind == OpKind::Send && !self.is_closing;
        let needs_target = flags.contains(Flags::REMOTE_CQ_DATA) || operation.fallback.is_some();
        let is_held = may_be_held && transport.is_held(peer);
        // The application has to hear when a lent buffer is its own again.
        let may_lend = may_be_held
            && len > INJECT_SIZE
            && common.report.is_observed(flags)
            && !flags.intersects(ANSWERED | Flags::INJECT)
            && operation.buffer.iovs().is_contiguous();
        let prefers_one_copy = operation.prefers_move || may_lend && transport.wants_loan(peer, len);
        let mut facts = Facts { kind, len, verdict, needs_target, is_held, prefers_one_copy };
        let urgency = match () {
            _ if self.is_closing => Urgency::Final,
            _ if is_inject && !(turn == Try::First && queue.traffic.backlog.len() == 1) => Urgency::Inject,
            _ => Urgency::Normal,
        };
        let traffic = &mut queue.traffic;
        let (protocol, standing, answer) = loop {
            let may_pass = || traffic.in_flight.allows_direct(self.rules, kind, operation.regions());
            let protocol = choose(facts, transport.capabilities(peer), may_pass);
            let is_eager = matches!(protocol, Protocol::Eager | Protocol::Lent);
            let in_steps = !is_eager && (protocol != Protocol::Reply || len > INJECT_SIZE);
            let standing = if in_steps && self.rules.is_followed(kind) { Standing::Steps } else { Standing::Records };
            let is_in_order = protocol == Protocol::Direct && facts.verdict == Verdict::Device;
            if !is_in_order && traffic.holds_up(self.rules, operation) {
                return Err(NoRoom);
            }
            let mut answer = answer_flags(common, operation, protocol, facts.verdict);
            if wire::awaits_match(answer)
                && kind == OpKind::Send
                && (standing == Standing::Steps || is_inject || operation.in_order)
            {
                answer |= wire::ACKNOWLEDGE;
            }
            let sent = match protocol {
                Protocol::Denied => {
                    self.end(common, handle, Err(refusal()));
                    return Ok(());
                }
                Protocol::Mapped if mapped::begin((traffic, self.rules), transport, operation) => {
                    self.end(common, handle, Ok(()));
                    return Ok(());
                }
                Protocol::Mapped => {
                    // This verdict asks for an answer, which shows that nothing is left for later accesses to pass.
                    facts.verdict = Verdict::Unknown;
                    continue;
                }
                Protocol::Direct
                    if direct::begin(operation, (transport, &mut self.spare_leases), self.rules, handle) =>
                {
                    let standing =
                        if is_in_order && standing == Standing::Steps { Standing::InOrder } else { standing };
                    traffic.in_flight.set(kind, &mut operation.standing, standing);
                    return Ok(());
                }
                Protocol::Direct => {
                    facts.needs_target = true;
                    continue;
                }
                Protocol::Lent => eager::lend(operation, transport, handle, (answer, urgency))
                    .map(|ticket| traffic.unconfirmed.extend((answer == 0).then_some((ticket, handle)))),
                Protocol::Rendezvous => rendezvous::begin(operation, transport, handle, (answer, urgency)),
                Protocol::Eager | Protocol::Reply => eager::begin(operation, transport, handle, (answer, urgency)),
            };
            match sent {
                // A hold that has just begun would cause no wake-up.
                Err(NoRoom) if is_eager && may_be_held && transport.is_held(peer) => facts.is_held = true,
                sent => break sent.map(|()| (protocol, standing, answer))?,
            }
        };
        let in_flight = &mut traffic.in_flight;
        match kind {
            _ if answer != 0 => {}
            OpKind::Send => in_flight.note_message(),
            _ => operation.regions().iter().for_each(|iov| in_flight.note_write(iov)),
        }
        in_flight.set(kind, &mut operation.standing, standing);
        (operation.answered, operation.covers) = (answer != 0, in_flight.unanswered());
        let awaits_match = kind == OpKind::Send && wire::awaits_match(answer);
        queue.queued -= usize::from(awaits_match && std::mem::take(&mut operation.is_queued));
        match protocol {
            Protocol::Lent if answer == 0 => operation.stage = Stage::Unconfirmed,
            Protocol::Eager if eager::has_fragments(operation) => operation.stage = Stage::Sending,
            _ => self.await_end(common, transport, handle),
        }
        Ok(())
    }

    /// Follows the last record that an operation sends unasked.
    fn await_end(&mut self, common: &mut Common, transport: &mut impl Transport, handle: Handle) {
        let Some(operation) = self.operations.get_mut(handle) else { return };
        operation.stage = Stage::Awaiting;
        if operation.answered {
            return;
        }
        let is_awaited = common.report.waits_for_ticket(operation.envelope.flags);
        match is_awaited.then(|| eager::ticket(transport, operation.peer, operation.envelope.flags)).flatten() {
            Some(ticket) => {
                operation.stage = Stage::Unconfirmed;
                self.queues[operation.peer].traffic.unconfirmed.push_back((ticket, handle));
            }
            None => self.end(common, handle, Ok(())),
        }
    }

    /// Ends a peer's turn to send, and says whether it has to have another although all has gone.
    #[inline]
    pub fn end_turn(&mut self, transport: &mut impl Transport, peer: PeerId, has_sent_all: bool) -> bool {
        let queue = &mut self.queues[peer];
        while let Some(granted) = queue.traffic.releasing.pop() {
            transport.release(peer, &granted);
        }
        let Traffic { in_flight, in_order, .. } = &queue.traffic;
        queue.clear =
            has_sent_all && !queue.is_flushed() && in_flight.is_open() && in_order.iter().all(VecDeque::is_empty);
        // It has to be seen whether an inject that was turned away gets its link.
        queue.traffic.deferred_inject = queue.traffic.deferred_inject && transport.is_connecting(peer);
        queue.traffic.deferred_inject
    }

    /// Frees the buffers of an inject that has not gone, by a copy. A copy is sent only when the application calls again,
    /// so the inject is taken back instead if its link is about to come up, or has taken all the injects that it should.
    /// The request then has its buffers again.
    pub fn release_inject(
        &mut self,
        common: &mut Common,
        transport: &mut impl Transport,
        (peer, handle, turn): (PeerId, Handle, Try),
        request: &mut Transmit,
    ) -> Result {
        let traffic = &mut self.queues[peer].traffic;
        traffic.deferred_inject = false;
        let Some(operation) = self.operations.get_mut(handle).filter(|it| it.stage == Stage::Queued) else {
            return Ok(());
        };
        let was_tried = traffic.backlog.front() == Some(&handle)
            && traffic.requests.is_empty()
            && !traffic.holds_up(self.rules, operation);
        traffic.deferred_inject = transport.is_connecting(peer);
        if traffic.deferred_inject || was_tried && turn == Try::First {
            // It has another try, after progress.
        } else if was_tried && transport.capabilities(peer).keeps_injects {
            common.ceilings.reach(Ceiling::TransmitQueue, common.config.transmit_size);
        } else if operation.take_copy().is_ok() {
            transport.note_kept_inject(peer);
            return Ok(());
        }
        traffic.backlog.pop_back();
        if operation.in_order {
            traffic.in_order[class_of(operation.envelope.flags)].pop_back();
        }
        *request.buffer = std::mem::take(&mut operation.buffer);
        if let (Some(theirs), Some(ours)) = (&mut request.rma, &mut operation.rma) {
            theirs.operands = ours.operands.take();
        }
        self.remove(common, peer, handle);
        Err(Error::FI_EAGAIN)
    }
}
