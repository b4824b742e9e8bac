//! Writes and reads within the eager limit that go directly, since their link has measured that to be faster. They end
//! within their call, so that the link can time them.

use super::{Transmitter, operation::Stage, quick::SPECIAL};
use crate::{
    base::{Flags, Path, PeerId, RmaIov},
    engine::{
        common::Common,
        handles::Handle,
        protocol::{Facts, OpKind, Protocol, choose},
        request::Transmit,
    },
    transport::{CopyMethod, Direction, Transport, Verdict},
};

/// What has become of an operation that might be copied at once.
pub enum AtOnce {
    /// Nothing. It takes the general path.
    Declined,
    Completed,
    /// It is at the head of the backlog, for a move that the target's core helps with.
    Posted(PeerId, Handle),
}

impl Transmitter {
    #[inline]
    pub fn move_at_once(
        &mut self,
        common: &mut Common,
        transport: &mut impl Transport,
        request: &mut Transmit,
    ) -> AtOnce {
        let (flags, peer) = (request.envelope.flags, common.peers.cached(request.envelope.destination));
        let Some(&[address, len, key]) = request.rma.as_ref().map(|rma| rma.iovs.words()) else {
            return AtOnce::Declined;
        };
        let is_plain = flags.contains(Flags::RMA)
            && request.buffer.iovs().is_contiguous()
            && !flags.intersects(SPECIAL | Flags::REMOTE_CQ_DATA);
        let Some(queue) = self.queues.get_mut(peer).filter(|queue| is_plain && queue.clear) else {
            return AtOnce::Declined;
        };
        let (kind, iov, len) = (OpKind::of(flags), RmaIov { address, len, key }, len as usize);
        let (direction, access) = match kind {
            OpKind::Read => (Direction::Pull, Flags::REMOTE_READ),
            _ => (Direction::Push, Flags::REMOTE_WRITE),
        };
        let route = transport.capabilities(peer);
        if len > route.eager_limit || transport.check(peer, iov, access) != Verdict::Direct {
            return AtOnce::Declined;
        }
        let Some(method @ (CopyMethod::Cma | CopyMethod::SharedCma)) = transport.choose_method(peer, direction, len)
        else {
            return AtOnce::Declined;
        };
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
                self.operations.get_mut(handle).into_iter().for_each(|operation| operation.is_one_copy = true);
                return AtOnce::Posted(peer, handle);
            }
        }
        transport.give_up_method(peer, direction, len);
        AtOnce::Declined
    }

    pub fn is_moving(&self, handle: Handle) -> bool {
        self.operations.get(handle).is_some_and(|operation| operation.stage == Stage::Moving)
    }
}
