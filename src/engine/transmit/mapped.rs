//! Writes, reads and atomics on a region that we have mapped. They are over when the call returns, and the target's
//! engine does not hear of them.

use std::sync::atomic::{Ordering::SeqCst, fence};

use super::{Transmitter, operation::Operation, ordering::Rules, queue::Traffic, quick::SPECIAL};
use crate::{
    base::{Flags, Path, PeerId, RmaIov},
    engine::{
        common::Common,
        protocol::OpKind,
        request::{Envelope, Rma},
    },
    mem::{Buffer, Payload, ViewMut, atomic::Family},
    transport::Copies,
};

/// What an operation is, where, and the rights that it needs there.
pub type MappedAccess = (OpKind, RmaIov, Flags);

/// Runs `work` on the bytes of the region for which a check last said `Mapped`, unless that could pass something.
#[inline(always)]
fn enter(
    (traffic, rules): (&Traffic, Rules),
    transport: &mut impl Copies,
    (peer, flags): (PeerId, Flags),
    (kind, iov, access): MappedAccess,
    work: impl FnOnce(ViewMut) -> bool,
) -> bool {
    let is_done = traffic.reads.is_empty()
        && traffic.in_flight.allows_mapped(rules, kind)
        && transport.with_mapped(peer, iov, access, work);
    if is_done && flags.contains(Flags::DELIVERY_COMPLETE) {
        // The stores are visible to all before the completion is. The application's own synchronisation is the partner.
        fence(SeqCst);
    }
    is_done
}

/// Does an operation to the region's bytes, or gives `false` and has done nothing.
#[inline(always)]
pub fn execute_mapped(kind: OpKind, buffer: &Buffer, rma: &Rma, bytes: ViewMut) -> bool {
    match &rma.operands {
        Some(operands) => {
            let old = buffer.target().filter(|_| operands.family != Family::Base);
            let (Payload::Whole(values), Payload::Whole(compare)) =
                (operands.values.payload(), operands.compare.payload())
            else {
                return false;
            };
            operands.atomic.apply_mapped(bytes, (values, compare), old)
        }
        None if kind == OpKind::Read => buffer.target().map(|buffer| buffer.write(0, bytes.as_view())).is_some(),
        None => {
            buffer.payload().copy_to(bytes);
            true
        }
    }
}

/// Does a queued operation whose turn has come, or gives `false` and has done nothing.
pub fn begin(order: (&Traffic, Rules), transport: &mut impl Copies, operation: &mut Operation) -> bool {
    let (Some(rma), Some(iov)) = (operation.rma.as_deref(), operation.regions().iter().next()) else { return false };
    let (kind, flags) = (operation.kind, operation.envelope.flags);
    let work = |bytes: ViewMut| execute_mapped(kind, &operation.buffer, rma, bytes);
    let is_done = enter(order, transport, (operation.peer, flags), (kind, iov, rma.access(flags)), work);
    operation.path = is_done.then_some(Path::Mapped);
    is_done
}

impl Transmitter {
    /// The quick tier. It does nothing unless the region is the one that was last checked and found mapped.
    #[inline(always)]
    pub fn access_mapped(
        &mut self,
        common: &mut Common,
        transport: &mut impl Copies,
        (peer, &Envelope { context, flags, .. }): (PeerId, &Envelope),
        access @ (kind, iov, _): MappedAccess,
        work: impl FnOnce(ViewMut) -> bool,
    ) -> bool {
        let queue =
            self.queues.get_mut(peer).filter(|queue| queue.clear && !flags.intersects(SPECIAL | Flags::REMOTE_CQ_DATA));
        let Some(queue) = queue else { return false };
        let level = if common.report.awaits_landing(flags) { Flags::DELIVERY_COMPLETE } else { flags };
        let is_done = enter((&queue.traffic, self.rules), transport, (peer, level), access, work);
        if queue.traffic.is_mapping != is_done {
            queue.traffic.is_mapping = is_done;
        }
        if is_done {
            common.stats.note(Path::Mapped, iov.len as usize);
            common.stats.atomics += u64::from(kind == OpKind::Atomic);
            common.report.transmitted(context, flags);
        }
        is_done
    }

    /// Whether the last access to the peer was in mapped memory, so that the next is worth trying there before any check.
    #[inline(always)]
    pub fn is_mapping(&mut self, peer: PeerId) -> bool {
        self.queues.get_mut(peer).is_some_and(|queue| queue.traffic.is_mapping)
    }

    /// Follows a check that has found a region not to be mapped.
    #[inline(always)]
    pub fn note_unmapped(&mut self, peer: PeerId) {
        self.queues.get_mut(peer).into_iter().for_each(|queue| queue.traffic.is_mapping = false);
    }
}
