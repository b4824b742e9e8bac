//! Short atomics on one region, each of which is one small record. One that fetches nothing goes as a quick write
//! does. One that fetches waits for its answer among the short reads.

use super::{Transmitter, quick::SPECIAL};
use crate::{
    base::{Flags, Path, PeerId},
    engine::{
        common::Common,
        request::{Envelope, ShortAtomic, atomic_access},
        wire::{
            self,
            short_atomic::{HEAD, LEN_SHIFT, LONGEST},
        },
    },
    mem::{TargetBuffer, View, ViewMut, atomic::Family},
    transport::{Header, Transport, Verdict},
};

impl Transmitter {
    /// The quick tier of an atomic. It takes the buffer for the results, or gives `false` and has done nothing.
    #[inline(always)]
    pub fn atomic_quickly(
        &mut self,
        common: &mut Common,
        transport: &mut impl Transport,
        envelope: &Envelope,
        (peer, request, results): (PeerId, &ShortAtomic, &mut TargetBuffer),
    ) -> bool {
        let (&Envelope { context, flags, .. }, &ShortAtomic { atomic, family, iov, values, compare }) =
            (envelope, request);
        if flags.intersects(SPECIAL | Flags::REMOTE_CQ_DATA) || !(1..=LONGEST as u64).contains(&iov.len) {
            return false;
        }
        let mut bytes = [0; HEAD + 2 * LONGEST];
        bytes[..HEAD].copy_from_slice(&(wire::encode_atomic(atomic, family) | iov.len << LEN_SHIFT).to_ne_bytes());
        values.copy_to(ViewMut::from(&mut bytes[..]).skip(HEAD));
        compare.copy_to(ViewMut::from(&mut bytes[..]).skip(HEAD + values.len()));
        let payload = View::from(&bytes[..]).slice(0, HEAD + values.len() + compare.len());
        let header = Header { kind: wire::SHORT_ATOMIC, flags: 0, words: [iov.address, iov.key] };
        let mut send = |least: Verdict| {
            (least..=Verdict::Direct).contains(&transport.check(peer, iov, atomic_access(atomic.op, family)))
                && transport.send_inline(peer, header, payload, false).is_some()
        };
        if family == Family::Base {
            let Some(traffic) = self.quick_traffic(common, peer, flags) else { return false };
            if !send(Verdict::Allowed) {
                return false;
            }
            traffic.in_flight.note_write(iov);
            common.stats.note(Path::Inline, iov.len as usize);
            common.stats.atomics += 1;
            common.report.transmitted(context, flags);
            return true;
        }
        let Some(queue) = self.queues.get_mut(peer).filter(|queue| queue.clear) else { return false };
        if queue.queued + queue.traffic.unlisted_reads() >= common.config.transmit_size || !send(Verdict::Unknown) {
            return false;
        }
        let covers = queue.traffic.in_flight.unanswered();
        let read = queue.traffic.reads.push_slot();
        (read.context, read.flags, read.covers, read.handle, read.changed) = (context, flags, covers, 0, iov);
        read.buffer.take_from(results);
        self.unlisted_reads += 1;
        true
    }
}
