//! The direct protocol: we move the data of a write or a read ourselves, and the target's engine does not hear of it.
//!
//! On a device all go this way that can. In shared memory, those within the eager limit do if their link has measured it to be faster. They end within their call, so
//! that the link can time them.

use super::{
    Transmitter,
    operation::{Operation, Stage},
    ordering::Rules,
    quick::SPECIAL,
};
use crate::{
    base::{Flags, Path, PeerId, RmaIov},
    engine::{
        common::Common,
        handles::Handle,
        protocol::{Facts, OpKind, Protocol, choose},
        request::Transmit,
    },
    mem::{Buffer, SpareLeases},
    transport::{Copies, CopyMethod, Direction, Move, Transport, Verdict},
};

/// Says whether the move has started.
pub fn begin(
    operation: &mut Operation,
    (transport, leases): (&mut impl Copies, &mut SpareLeases),
    rules: Rules,
    token: Handle,
) -> bool {
    // If the move is refused, the data is needed again after the call.
    if operation.has(Flags::INJECT) && !operation.is_copied {
        let Ok(copy) = leases.copy(&operation.buffer) else { return false };
        (operation.buffer, operation.is_copied) = (Buffer::Source(copy), true);
    }
    let direction = if operation.kind == OpKind::Read { Direction::Pull } else { Direction::Push };
    let (local, remote) = (leases.lend(&mut operation.buffer), *operation.regions());
    let (is_ordered, must_land) = (rules.orders_accesses(), operation.has(Flags::DELIVERY_COMPLETE));
    let is_inject = operation.has(Flags::INJECT);
    let work = Move { token, direction, local, remote, remote_is_regions: true, is_ordered, must_land, is_inject };
    let started = transport.start_move(operation.peer, work);
    if started {
        // If the copy is refused, its second try must not wait for what was posted after it.
        operation.envelope.flags -= Flags::FENCE;
        operation.stage = Stage::Moving;
    }
    started
}

/// What has become of an operation that might be copied at once.
pub enum AtOnce {
    /// Nothing. It takes the general path.
    Declined,
    Completed,
    /// It is at the head of the backlog, for a move that the target's core helps with.
    Posted(Handle),
}

impl Transmitter {
    /// For a write or a read of one region without remote data, whose verdict is `Direct`. With `must_land` it is
    /// copied whatever the link has measured.
    #[inline]
    pub fn move_at_once(
        &mut self,
        common: &mut Common,
        transport: &mut impl Transport,
        request: &mut Transmit,
        (peer, iov, must_land): (PeerId, RmaIov, bool),
    ) -> AtOnce {
        let (flags, len) = (request.envelope.flags, iov.len as usize);
        let is_plain = request.buffer.iovs().is_contiguous() && !flags.intersects(SPECIAL);
        let Some(queue) = self.queues.get_mut(peer).filter(|queue| is_plain && queue.clear) else {
            return AtOnce::Declined;
        };
        let (kind, route) = (OpKind::of(flags), transport.capabilities(peer));
        let direction = if kind == OpKind::Read { Direction::Pull } else { Direction::Push };
        if len > route.eager_limit {
            return AtOnce::Declined;
        }
        let method = if must_land { Some(CopyMethod::Cma) } else { transport.choose_method(peer, direction, len) };
        let Some(method @ (CopyMethod::Cma | CopyMethod::SharedCma)) = method else { return AtOnce::Declined };
        let (traffic, rules, buffer) = (&mut queue.traffic, self.rules, &*request.buffer);
        let may_pass = || {
            let Some(rma) = request.rma.as_ref().filter(|_| traffic.unlisted_reads() == 0) else { return false };
            let in_flight = &mut traffic.in_flight;
            in_flight.allows_direct(rules, kind, &rma.iovs)
                || transport.await_execution(peer) && {
                    let all = in_flight.unanswered();
                    in_flight.note_answer(all);
                    in_flight.allows_direct(rules, kind, &rma.iovs)
                }
        };
        let facts =
            Facts { kind, len, verdict: Verdict::Direct, needs_target: false, is_held: false, prefers_one_copy: true };
        if choose(facts, route, may_pass) == Protocol::Direct {
            if method == CopyMethod::Cma && transport.move_at_once(peer, direction, buffer, iov) {
                common.stats.note(Path::Cma, len);
                common.report.transmitted(request.envelope.context, flags);
                return AtOnce::Completed;
            } else if method == CopyMethod::SharedCma
                && !flags.contains(Flags::INJECT)
                && let Ok(handle) = self.post(common, peer, request, false)
            {
                self.operations.get_mut(handle).into_iter().for_each(|operation| operation.prefers_move = true);
                return AtOnce::Posted(handle);
            }
        }
        if !must_land {
            transport.give_up_method(peer, direction, len);
        }
        AtOnce::Declined
    }

    pub fn is_moving(&self, handle: Handle) -> bool {
        self.operations.get(handle).is_some_and(|operation| operation.stage == Stage::Moving)
    }
}
