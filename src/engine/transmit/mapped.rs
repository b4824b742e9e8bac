//! Writes, reads and atomics on a region that we have mapped. They are over when the call returns, and the target's
//! engine does not hear of them.

use std::sync::atomic::{Ordering::SeqCst, fence};

use super::{Transmitter, operation::Operation, ordering::Rules, queue::Traffic, quick::SPECIAL};
use crate::{
    base::{Flags, Path, PeerId, RmaIov},
    engine::{
        common::Common,
        protocol::OpKind,
        request::{Envelope, Rma, ShortAtomic},
        wire,
    },
    mem::{Buffer, Payload, TargetBuffer, View, ViewMut, atomic::Family},
    transport::{Copies, Verdict},
};

/// Runs `work` on the bytes of the region for which a check last said `Mapped`, unless that could pass something.
#[inline(always)]
fn enter(
    (traffic, rules): (&Traffic, Rules),
    transport: &mut impl Copies,
    (peer, flags): (PeerId, Flags),
    (kind, iov, access): (OpKind, RmaIov, Flags),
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

/// What an operation needs of its region, if it has just one and the target need not hear of it.
#[inline(always)]
fn access_of(flags: Flags, rma: &Rma) -> Option<(OpKind, RmaIov, Flags)> {
    let iov = rma.iovs.iter().next().filter(|_| rma.iovs.count() == 1 && !flags.contains(Flags::REMOTE_CQ_DATA))?;
    Some(match &rma.operands {
        Some(operands) => (OpKind::Atomic, iov, wire::atomic_access(operands.atomic.op, operands.family)),
        None if flags.contains(Flags::READ) => (OpKind::Read, iov, Flags::REMOTE_READ),
        None => (OpKind::Write, iov, Flags::REMOTE_WRITE),
    })
}

/// Does an operation to the region's bytes, or gives `false` and has done nothing.
#[inline(always)]
fn execute(kind: OpKind, buffer: &Buffer, rma: &Rma, bytes: ViewMut) -> bool {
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

/// Does a queued operation whose turn has come. Otherwise it gives the verdict with which the operation goes on.
pub fn begin(order: (&Traffic, Rules), transport: &mut impl Copies, operation: &mut Operation) -> Result<(), Verdict> {
    let (flags, rma) = (operation.envelope.flags, operation.rma.as_deref().ok_or(Verdict::Direct)?);
    let access = access_of(flags, rma).ok_or(Verdict::Direct)?;
    let work = |bytes: ViewMut| execute(access.0, &operation.buffer, rma, bytes);
    // This verdict asks for an answer, which shows that nothing is left for later accesses to pass.
    enter(order, transport, (operation.peer, flags), access, work).then_some(()).ok_or(Verdict::Unknown)?;
    operation.path = Some(Path::Mapped);
    Ok(())
}

impl Transmitter {
    /// The quick tier. It does nothing unless the region is the one that was last checked and found mapped.
    #[inline(always)]
    fn access_mapped(
        &mut self,
        common: &mut Common,
        transport: &mut impl Copies,
        &Envelope { destination, context, flags, .. }: &Envelope,
        access @ (kind, iov, _): (OpKind, RmaIov, Flags),
        work: impl FnOnce(ViewMut) -> bool,
    ) -> bool {
        let peer = common.peers.cached(destination);
        let queue =
            self.queues.get_mut(peer).filter(|queue| queue.clear && !flags.intersects(SPECIAL | Flags::REMOTE_CQ_DATA));
        let Some(queue) = queue else { return false };
        let is_done = enter((&queue.traffic, self.rules), transport, (peer, flags), access, work);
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
    pub fn is_mapping(&mut self, common: &Common, envelope: &Envelope) -> bool {
        self.queues.get_mut(common.peers.cached(envelope.destination)).is_some_and(|queue| queue.traffic.is_mapping)
    }

    #[inline(always)]
    pub fn write_mapped(
        &mut self,
        common: &mut Common,
        transport: &mut impl Copies,
        envelope: &Envelope,
        (data, iov): (View, RmaIov),
    ) -> bool {
        let access = (OpKind::Write, iov, Flags::REMOTE_WRITE);
        self.access_mapped(
            common,
            transport,
            envelope,
            access,
            #[inline(always)]
            |bytes| data.copy_to(bytes) == data.len(),
        )
    }

    #[inline(always)]
    pub fn read_mapped(
        &mut self,
        common: &mut Common,
        transport: &mut impl Copies,
        envelope: &Envelope,
        (buffer, iov): (&TargetBuffer, RmaIov),
    ) -> bool {
        let access = (OpKind::Read, iov, Flags::REMOTE_READ);
        self.access_mapped(
            common,
            transport,
            envelope,
            access,
            #[inline(always)]
            |bytes| {
                buffer.write(0, bytes.as_view());
                true
            },
        )
    }

    #[inline(always)]
    pub fn atomic_mapped(
        &mut self,
        common: &mut Common,
        transport: &mut impl Copies,
        envelope: &Envelope,
        (request, results): (&ShortAtomic, &TargetBuffer),
    ) -> bool {
        let &ShortAtomic { atomic, family, iov, values, compare } = request;
        let access = (OpKind::Atomic, iov, wire::atomic_access(atomic.op, family));
        self.access_mapped(
            common,
            transport,
            envelope,
            access,
            #[inline(always)]
            |bytes| atomic.apply_mapped(bytes, (values, compare), (family != Family::Base).then_some(results)),
        )
    }

    /// For any RMA or atomic. `None` if the region is not mapped, and otherwise whether the operation has been done.
    #[inline(always)]
    pub fn transmit_mapped(
        &mut self,
        common: &mut Common,
        transport: &mut impl Copies,
        envelope: &Envelope,
        (buffer, rma): (&Buffer, &Rma),
    ) -> Option<bool> {
        let access @ (kind, iov, rights) = access_of(envelope.flags, rma)?;
        let peer = common.peers.cached(envelope.destination);
        if transport.check(peer, iov, rights) != Verdict::Mapped {
            self.queues.get_mut(peer)?.traffic.is_mapping = false;
            return None;
        }
        Some(self.access_mapped(common, transport, envelope, access, |bytes| execute(kind, buffer, rma, bytes)))
    }
}
