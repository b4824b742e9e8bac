//! The quick tier: an operation that goes as one record and wants no answer never becomes an `Operation`.
//! Each function does the whole job or nothing, and says which.

use super::{
    ANSWERED, Transmitter, eager,
    queue::{Traffic, UnackedSend},
};
use crate::{
    base::{Flags, Path, PeerId, RmaIov, limits::INJECT_SIZE},
    engine::{common::Common, request::Envelope, wire},
    mem::{Payload, View},
    transport::{Header, Outgoing, Pace, Transport, Verdict},
};

/// The flags that only the general path honours.
pub const SPECIAL: Flags = Flags::FENCE.union(Flags::TRIGGER).union(Flags::DIVERTED);

impl Transmitter {
    /// The peer's traffic, if nothing stands between an operation and its link.
    #[inline(always)]
    pub(super) fn quick_traffic(&mut self, common: &Common, peer: PeerId, flags: Flags) -> Option<&mut Traffic> {
        if flags.intersects(ANSWERED | SPECIAL) && (flags.intersects(SPECIAL) || common.report.is_observed(flags)) {
            return None;
        }
        self.queues.get_mut(peer).filter(|queue| queue.clear).map(|queue| &mut queue.traffic)
    }

    #[inline(always)]
    pub fn send_quickly(
        &mut self,
        common: &mut Common,
        transport: &mut impl Transport,
        envelope: &Envelope,
        data: View,
    ) -> bool {
        let peer = common.peers.cached(envelope.destination);
        let Some(traffic) = self.quick_traffic(common, peer, envelope.flags) else { return false };
        let Some(path) = transport.send_inline(peer, wire::message(envelope), data, true) else { return false };
        traffic.in_flight.note_message();
        common.stats.note(path, data.len());
        common.report.transmitted(envelope.context, envelope.flags);
        true
    }

    /// For a write without remote data, if the target has published that it is allowed.
    #[inline(always)]
    pub fn write_quickly(
        &mut self,
        common: &mut Common,
        transport: &mut impl Transport,
        envelope: &Envelope,
        (peer, data, iov): (PeerId, View, RmaIov),
    ) -> bool {
        let Some(traffic) = self.quick_traffic(common, peer, envelope.flags) else { return false };
        let sent = !common.report.awaits_landing(envelope.flags)
            && matches!(transport.check(peer, iov, Flags::REMOTE_WRITE), Verdict::Allowed | Verdict::Direct)
            && transport.send_inline(peer, put(iov), data, false).is_some();
        if sent {
            traffic.in_flight.note_write(iov);
            common.stats.note(Path::Inline, data.len());
            common.report.transmitted(envelope.context, envelope.flags);
        }
        sent
    }

    /// For a message, or an allowed write to `region` without remote data, that is one record of any path, on any transport.
    #[inline(always)]
    pub fn send_whole(
        &mut self,
        common: &mut Common,
        transport: &mut impl Transport,
        envelope: &Envelope,
        (payload, region): (Payload, Option<RmaIov>),
    ) -> bool {
        let (&Envelope { context, flags, .. }, len) = (envelope, payload.len());
        let peer = common.peers.cached(envelope.destination);
        let Some(traffic) = self.quick_traffic(common, peer, envelope.flags) else { return false };
        let is_whole = len <= INJECT_SIZE
            || len <= transport.capabilities(peer).eager_limit
                && len <= transport.fragment(peer, len)
                && (region.is_some() || !transport.wants_loan(peer, len));
        let record = match region {
            _ if !is_whole => return false,
            None => Outgoing { holdable: true, ..Outgoing::new(wire::message(envelope), payload) },
            Some(iov) => Outgoing::new(put(iov), payload),
        };
        let is_awaited = common.report.waits_for_ticket(flags);
        let pace = match () {
            // The batch may end on another transport, so only a send that is polled for is held back.
            _ if !is_awaited => Pace::Plain,
            _ if flags.contains(Flags::MORE) => Pace::More,
            _ => Pace::Awaited,
        };
        let Some(path) = transport.send(peer, Outgoing { pace, ..record }) else { return false };
        match region {
            None => traffic.in_flight.note_message(),
            Some(iov) => traffic.in_flight.note_write(iov),
        }
        common.stats.note(path, len);
        match is_awaited.then(|| eager::ticket(transport, peer, flags)).flatten() {
            Some(ticket) => traffic.unacked.push(UnackedSend { ticket, context, flags }),
            None => common.report.transmitted(context, flags),
        }
        true
    }
}

#[inline(always)]
fn put(iov: RmaIov) -> Header {
    Header { kind: wire::PUT, flags: 0, words: [iov.address, iov.key] }
}
