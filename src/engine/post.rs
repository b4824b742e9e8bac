//! The application's calls that post or cancel an operation. A `*_quickly` method is the quick tier: it does the whole
//! job or nothing, and after `false` the general method has to do it.

use std::sync::{Arc, Weak};

use super::{
    Engine,
    dispatch::Dispatcher,
    peers::LinkState,
    protocol::{OpKind, is_large},
    receive::{Pattern, SharedReceives, SrxCall, SrxMember},
    report::Ended,
    request::{Envelope, Receive, ShortAtomic, Transmit, atomic_access},
    transmit::{AtOnce, FlushKind, MappedAccess, Try, execute_mapped},
};
use crate::{
    base::{EndpointKind, Error, Flags, PeerId, Result, RmaIov, limits::INJECT_SIZE, refuse},
    domain::{AddressVector, NO_ADDRESS, Side},
    mem::{Buffer, TargetBuffer, View, ViewMut, atomic::Family},
    transport::{Transport, Verdict},
};

/// The polls for which an inject waits for room before it is copied: some round trips of a network.
const POLLS_FOR_ROOM: usize = 2000;

/// The polls for which a call waits for the target's half of a short move: some tens of microseconds.
const POLLS_FOR_HELP: usize = 256;

impl<T: Transport> Engine<T> {
    #[inline(always)]
    pub fn send_quickly(&mut self, envelope: &Envelope, data: View) -> bool {
        self.parts.transmitter.send_quickly(&mut self.parts.common, &mut self.transport, envelope, data)
    }

    #[inline(always)]
    fn access_mapped(
        &mut self,
        to: (PeerId, &Envelope),
        access: MappedAccess,
        work: impl FnOnce(ViewMut) -> bool,
    ) -> bool {
        self.parts.transmitter.access_mapped(&mut self.parts.common, &mut self.transport, to, access, work)
    }

    /// For a write to one region, without remote data.
    #[inline(always)]
    pub fn write_quickly(&mut self, envelope: &Envelope, data: View, address: u64, key: u64) -> bool {
        let iov = RmaIov { address, len: data.len() as u64, key };
        let Dispatcher { common, transmitter, .. } = &mut self.parts;
        let peer = common.peers.cached(envelope.destination);
        if transmitter.is_mapping(peer) {
            return data.len() <= INJECT_SIZE
                && self.access_mapped(
                    (peer, envelope),
                    (OpKind::Write, iov, Flags::REMOTE_WRITE),
                    #[inline(always)]
                    |bytes| data.copy_to(bytes) == data.len(),
                );
        }
        transmitter.write_quickly(common, &mut self.transport, envelope, (peer, data, iov))
    }

    #[inline(always)]
    pub fn read_quickly(&mut self, envelope: &Envelope, buffer: &mut TargetBuffer, address: u64, key: u64) -> bool {
        let iov = RmaIov { address, len: buffer.len() as u64, key };
        let Dispatcher { common, transmitter, .. } = &mut self.parts;
        let peer = common.peers.cached(envelope.destination);
        if transmitter.is_mapping(peer) {
            return buffer.len() <= INJECT_SIZE
                && self.access_mapped(
                    (peer, envelope),
                    (OpKind::Read, iov, Flags::REMOTE_READ),
                    #[inline(always)]
                    |bytes| {
                        buffer.write(0, bytes.as_view());
                        true
                    },
                );
        }
        // The general path finds its way to mapped memory, and to a device.
        !matches!(self.transport.check(peer, iov, Flags::REMOTE_READ), Verdict::Mapped | Verdict::Device)
            && transmitter.read_quickly(common, &mut self.transport, envelope, (peer, buffer, iov))
    }

    /// `results` is empty unless the atomic fetches.
    #[inline(always)]
    pub fn atomic_quickly(&mut self, envelope: &Envelope, request: &ShortAtomic, results: &mut TargetBuffer) -> bool {
        let Dispatcher { common, transmitter, .. } = &mut self.parts;
        let peer = common.peers.cached(envelope.destination);
        if transmitter.is_mapping(peer) {
            let &ShortAtomic { atomic, family, iov, values, compare } = request;
            return self.access_mapped(
                (peer, envelope),
                (OpKind::Atomic, iov, atomic_access(atomic.op, family)),
                #[inline(always)]
                |bytes| atomic.apply_mapped(bytes, (values, compare), (family != Family::Base).then_some(results)),
            );
        }
        !common.report.awaits_landing(envelope.flags)
            && transmitter.atomic_quickly(common, &mut self.transport, envelope, (peer, request, results))
    }

    /// Posts any send, RMA or atomic.
    #[inline(never)]
    pub fn transmit(&mut self, request: &mut Transmit) -> Result {
        let Envelope { destination, context, flags, .. } = request.envelope;
        if self.transmit_unqueued(request, Try::First) {
            return Ok(());
        }
        self.check_enabled(Side::Transmit)?;
        let peer = self.peer(destination)?;
        // An application may count on its posts to make progress once the queue is full.
        let is_full = self.parts.transmitter.outstanding(peer) >= self.parts.common.config.transmit_size;
        let mut posted = if is_full { Err(Error::FI_EAGAIN) } else { self.enqueue(peer, request, Try::First) };
        if posted == Err(Error::FI_EAGAIN) {
            posted = self.retry(peer, request);
        }
        if !self.parts.transmitter.is_idle(peer) {
            self.status.on_change(&mut self.parts, &self.transport);
        }
        match posted {
            Err(Error::FI_EHOSTUNREACH) if self.parts.common.config.kind == EndpointKind::Dgram => {
                self.report().conclude(flags, &Ended::bare(context, flags, Ok(())));
                Ok(())
            }
            posted => posted,
        }
    }

    /// Gives a call that could not use the quick tier, for its lock or its transport, the same savings.
    #[inline(always)]
    fn transmit_unqueued(&mut self, request: &mut Transmit, turn: Try) -> bool {
        let Transmit { envelope, buffer, rma: None } = request else { return self.rma_unqueued(request, turn) };
        let Dispatcher { common, transmitter, .. } = &mut self.parts;
        transmitter.send_whole(common, &mut self.transport, envelope, (buffer.payload(), None))
    }

    /// Takes an access to one region that needs no turn in the backlog, and says whether it has. One check serves all
    /// the ways. An operation that joins the backlog is checked again at its turn, since regions may close meanwhile.
    #[inline(never)]
    fn rma_unqueued(&mut self, request: &mut Transmit, turn: Try) -> bool {
        // A third process may be told of such a write next; see `base::quirks`. The application has not asked to wait
        // for the target, so the data is copied directly if it can be.
        let must_land = self.report().awaits_landing(request.envelope.flags);
        if must_land {
            request.envelope.flags |= Flags::DELIVERY_COMPLETE;
        }
        let (envelope, Dispatcher { common, transmitter, .. }) = (&request.envelope, &mut self.parts);
        let (flags, peer) = (envelope.flags, common.peers.cached(envelope.destination));
        let Some(rma) = request.rma.as_deref().filter(|_| !flags.contains(Flags::REMOTE_CQ_DATA)) else { return false };
        let &[address, len, key] = rma.iovs.words() else { return false };
        let (kind, iov, access) = (OpKind::of(flags), RmaIov { address, len, key }, rma.access(flags));
        let verdict = self.transport.check(peer, iov, access);
        if verdict == Verdict::Mapped {
            let work = |bytes: ViewMut| execute_mapped(kind, request.buffer, rma, bytes);
            return self.access_mapped((peer, envelope), (kind, iov, access), work);
        }
        transmitter.note_unmapped(peer);
        if verdict == Verdict::Device {
            return false;
        } else if let (OpKind::Read, Buffer::Target(buffer)) = (kind, &mut *request.buffer)
            && transmitter.read_quickly(common, &mut self.transport, envelope, (peer, buffer, iov))
        {
            return true;
        } else if kind == OpKind::Atomic || turn == Try::Later || verdict < Verdict::Allowed {
            return false;
        }
        let at_once = match verdict {
            Verdict::Direct => transmitter.move_at_once(common, &mut self.transport, request, (peer, iov, must_land)),
            _ => AtOnce::Declined,
        };
        match at_once {
            AtOnce::Declined if kind == OpKind::Read => return false,
            AtOnce::Declined => {
                let data = (request.buffer.payload(), Some(iov));
                return transmitter.send_whole(common, &mut self.transport, &request.envelope, data);
            }
            AtOnce::Completed => {}
            AtOnce::Posted(handle) => {
                self.serve_or_schedule(peer, Try::First);
                self.report().aim(Side::Transmit, 0);
                for _ in 0..POLLS_FOR_HELP {
                    if !self.parts.transmitter.is_moving(handle) {
                        break;
                    }
                    self.progress();
                }
            }
        }
        true
    }

    /// Makes progress first, since the peer may be waiting for room as well.
    #[inline(never)]
    fn retry(&mut self, peer: PeerId, request: &mut Transmit) -> Result {
        // Where we have to copy an inject, it goes only when the application calls again. A peer that polls makes room
        // in moments, so that is worth waiting for, as is a device that ends the writes before it. Behind a copy that waits, it is not.
        let flags = request.envelope.flags;
        let is_patient = flags.contains(Flags::INJECT)
            && (flags.contains(Flags::SEND) && self.parts.transmitter.is_clear(peer)
                || self.parts.transmitter.has_only_moves(peer))
            && (!self.transport.capabilities(peer).keeps_injects || self.transport.is_connecting(peer))
            && !self.transport.is_held(peer);
        for _ in 0..if is_patient { POLLS_FOR_ROOM } else { 1 } {
            self.report().aim(Side::Transmit, 0);
            self.progress();
            if self.transmit_unqueued(request, Try::Later) {
                return Ok(());
            }
        }
        self.enqueue(peer, request, Try::Later)
    }

    /// Adds an operation to a peer's backlog, and sends what can go.
    fn enqueue(&mut self, peer: PeerId, request: &mut Transmit, turn: Try) -> Result {
        let flags = request.envelope.flags;
        let is_inject = flags.contains(Flags::INJECT);
        self.parts.transmitter.take_untold(peer).filter(|_| is_inject).map_or(Ok(()), Err)?;
        self.link(peer)?;
        let awaits_match = flags.contains(Flags::SEND)
            && (is_large(request.len(), self.transport.capabilities(peer))
                || flags.contains(Flags::MATCH_COMPLETE) && self.report().is_observed(flags));
        let handle = self.parts.transmitter.post(&mut self.parts.common, peer, request, awaits_match)?;
        self.serve_or_schedule(peer, turn);
        if !is_inject {
            return Ok(());
        }
        let Dispatcher { common, transmitter, .. } = &mut self.parts;
        // If it is taken back, nothing may wait for the peer any more, which opens the quick tier again.
        (transmitter.release_inject(common, &mut self.transport, (peer, handle, turn), request))
            .inspect_err(|_| self.serve_or_schedule(peer, Try::Later))
    }

    fn serve_or_schedule(&mut self, peer: PeerId, turn: Try) {
        if !self.serve_peer(peer, turn) {
            self.parts.common.outbox.schedule(peer);
        }
    }

    pub fn flush(&mut self, destination: u64, kind: FlushKind, context: u64) -> Result {
        self.check_enabled(Side::Transmit)?;
        if !self.report().has_queue(Side::Transmit) {
            return Err(refuse!(FI_ENOCQ, "a flush needs a completion queue for transmit operations"));
        }
        let scope = if destination == NO_ADDRESS { PeerId::ANY } else { self.peer(destination)? };
        let has_failed = scope != PeerId::ANY && matches!(self.parts.common.peers[scope].link, LinkState::Failed(_));
        if has_failed && kind != FlushKind::Cancel {
            self.link(scope)?;
        }
        self.parts.transmitter.flush(&mut self.parts.common, &mut self.transport, scope, (kind, context));
        self.serve_if_due();
        Ok(())
    }

    /// Cancels one receive that has not matched, or else one transmit operation.
    pub fn cancel(&mut self, context: u64) {
        if !self.cancel_receive(context) {
            self.parts.transmitter.cancel(&mut self.parts.common, context);
            self.serve_if_due();
        }
    }

    /// Says whether there was such a receive that had not matched.
    pub fn cancel_receive(&mut self, context: u64) -> bool {
        self.parts.receiver.cancel(&mut self.parts.common.report, context)
    }

    #[inline(always)]
    fn is_directed(&self, request: &Receive) -> bool {
        self.parts.common.config.directed && request.source != NO_ADDRESS
    }

    #[inline]
    fn pattern(&mut self, request: &Receive) -> Result<Pattern> {
        if !self.is_directed(request) && !request.flags.contains(Flags::COLLECTIVE) {
            return Ok(Pattern::new(request, PeerId::ANY));
        }
        let peer = self.peer(request.source)?;
        Ok(Pattern::new(request, self.parts.common.peers.origin(peer)))
    }

    #[inline(always)]
    pub fn receive_quickly(&mut self, request: &mut Receive) -> bool {
        let peers = &self.parts.common.peers;
        let source = if self.is_directed(request) { peers.cached_origin(request.source) } else { Some(PeerId::ANY) };
        let Some(source) = source else { return false };
        self.parts.receiver.post_quickly(request, Pattern::new(request, source))
    }

    #[inline(never)]
    pub fn receive(&mut self, request: &mut Receive) -> Result {
        if self.receive_quickly(request) {
            return Ok(());
        } else if !self.parts.receiver.has_started() {
            self.check_enabled(Side::Receive)?;
            self.parts.receiver.start(self.parts.common.config.receive_size);
        }
        let is_claim = request.flags & (Flags::PEEK | Flags::CLAIM) == Flags::CLAIM;
        let pattern = if is_claim { Pattern::default() } else { self.pattern(request)? };
        if request.flags.contains(Flags::PEEK) && !self.parts.receiver.has_match(request, &pattern) {
            self.progress_thoroughly();
        }
        let Dispatcher { common, receiver, transfers, .. } = &mut self.parts;
        let posted = match () {
            _ if is_claim => receiver.claim(common, transfers, request),
            _ if request.flags.contains(Flags::PEEK) => receiver.peek(common, request, &pattern),
            _ => receiver.post(common, transfers, request, &pattern),
        };
        if posted == Err(Error::FI_EAGAIN) {
            self.report().aim(Side::Receive, 0);
            self.progress();
        }
        self.serve_if_due();
        self.status.on_receive(&mut self.parts, &self.transport);
        posted
    }

    /// Binds the engine to a shared receive context, before the first message.
    pub fn share(
        &mut self,
        context: Arc<SharedReceives>,
        own: Weak<dyn SrxMember>,
        addresses: &Arc<AddressVector>,
    ) -> Result {
        self.parts.receiver.share(context, own, self.parts.common.config.directed.then_some(addresses))
    }

    /// Says whether the call is done.
    pub fn run_srx_call(&mut self, call: &mut SrxCall) -> bool {
        let done = match call {
            _ if !self.parts.receiver.is_sharing() => false,
            SrxCall::Offer(request, whole) => self.pattern(request).is_ok_and(|pattern| {
                self.parts.receiver.offer(&mut self.parts.common, &mut self.parts.transfers, &pattern, whole)
            }),
            SrxCall::Search(request, outcome) => {
                let has_it = if request.flags.contains(Flags::PEEK) {
                    self.progress_thoroughly();
                    self.pattern(request).is_ok_and(|pattern| self.parts.receiver.has_match(request, &pattern))
                } else {
                    self.parts.receiver.has_claim(request.context)
                };
                has_it.then(|| **outcome = self.receive(request)).is_some()
            }
            SrxCall::Report(flags, ended) => {
                self.report().conclude(*flags, ended);
                true
            }
        };
        self.serve_if_due();
        done
    }
}
