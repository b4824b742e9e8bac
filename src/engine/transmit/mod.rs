//! Our own sends, RMA and atomics, from their posting to their completion.
//!
//! An operation joins its peer's backlog (here), begins at its turn with the protocol that `protocol::choose` picks
//! (`backlog`, with `eager`, `rendezvous`, `direct` and `mapped`), and ends once (here), by an answer (`answers`), a
//! ticket of the transport's, a cancel (`cancel`) or the end of its link. What needs no waiting skips all that
//! (`quick`, `short_reads`, `short_atomics`).

mod answers;
mod backlog;
mod cancel;
mod direct;
mod eager;
mod flush;
mod mapped;
mod operation;
mod ordering;
mod queue;
mod quick;
mod rendezvous;
mod short_atomics;
mod short_reads;

pub use backlog::Try;
pub use direct::AtOnce;
pub use flush::FlushKind;
use flush::Flushes;
pub use mapped::{MappedAccess, execute_mapped};
use operation::{Operation, Stage};
use ordering::{Rules, Standing};
use queue::{Queue, Traffic, UnackedSend};

use super::{
    ceilings::Ceiling,
    common::Common,
    handles::{Handle, Handles},
    peers::PerPeer,
    protocol::OpKind,
    report::Ended,
    request::{Envelope, Rma, Transmit, class_of},
};
use crate::{
    base::{EndpointKind, Error, Flags, Order, PeerId, Result, RmaIovs, limits::WAITING_OPERATIONS, status},
    mem::{Buffer, SpareLeases},
    transport::Moved,
};

/// The completion levels that need a word from the target.
const ANSWERED: Flags = Flags::DELIVERY_COMPLETE.union(Flags::MATCH_COMPLETE);

/// The transmit side of an engine. Each peer has a queue of its own, so one that has stopped does not shut out the rest.
#[derive(Default)]
pub struct Transmitter {
    queues: PerPeer<Queue>,
    operations: Handles<Operation>,
    /// The short reads that are not among the operations.
    unlisted_reads: usize,
    /// So that an RMA allocates nothing.
    #[expect(clippy::vec_box)]
    spare_rmas: Vec<Box<Rma>>,
    spare_leases: SpareLeases,
    flushes: Flushes,
    /// The number of the latest operation.
    sequence: u64,
    rules: Rules,
    /// Whether this is the last chance to send, so that records take whatever room there is.
    pub is_closing: bool,
}

impl Transmitter {
    pub fn new(order: Order) -> Self {
        Self { rules: Rules::new(order), ..Self::default() }
    }

    pub fn add_peer(&mut self, peer: PeerId) {
        self.queues.reset(peer);
    }

    pub fn set_order(&mut self, order: Order) {
        self.rules = Rules::new(order);
    }

    /// The operations that have not ended.
    pub fn len(&self) -> usize {
        self.operations.len() + self.unlisted_reads
    }

    pub fn outstanding(&self, peer: PeerId) -> usize {
        self.queues[peer].outstanding + self.queues[peer].traffic.unlisted_reads()
    }

    /// The same with the messages that wait only for a ticket.
    pub fn in_progress(&self, peer: PeerId) -> usize {
        self.outstanding(peer) + self.queues[peer].traffic.unacked.len()
    }

    /// The transmit side's fields of the status page.
    pub fn describe(&self, peer: PeerId) -> status::Peer {
        let queue = &self.queues[peer];
        let oldest = match self.operations.first_of(queue.operations) {
            Some(operation) => operation.describe(),
            None if queue.traffic.unlisted_reads() > 0 => status::Operation {
                kind: OpKind::Read as u64,
                waits_for: status::number(&status::WAITS, "an answer"),
                tag: 0,
                len: 0,
            },
            None => {
                status::Operation { waits_for: status::number(&status::WAITS, "room"), ..status::Operation::default() }
            }
        };
        let (open, unmatched) = (self.in_progress(peer) as u64, (queue.outstanding - queue.queued) as u64);
        status::Peer { open, unmatched, oldest, ..status::Peer::default() }
    }

    pub fn is_idle(&self, peer: PeerId) -> bool {
        self.queues[peer].is_idle()
    }

    pub fn is_clear(&self, peer: PeerId) -> bool {
        self.queues[peer].clear
    }

    /// Whether all that a new operation could have to wait for is the device's moves.
    pub fn has_only_moves(&self, peer: PeerId) -> bool {
        let Traffic { in_flight, backlog, .. } = &self.queues[peer].traffic;
        backlog.is_empty() && in_flight.has_only_moves()
    }

    /// The failure of a link that a refused inject was waiting for.
    pub fn take_untold(&mut self, peer: PeerId) -> Option<Error> {
        self.queues[peer].untold.take()
    }

    /// Puts an operation at the end of its peer's backlog and takes its buffers, unless a ceiling is reached.
    #[inline]
    pub fn post(
        &mut self,
        common: &mut Common,
        peer: PeerId,
        request: &mut Transmit,
        awaits_match: bool,
    ) -> Result<Handle> {
        let (queue, size) = (&self.queues[peer], common.config.transmit_size);
        if queue.outstanding - queue.queued >= WAITING_OPERATIONS {
            return Err(common.ceilings.reach(Ceiling::UnmatchedSends, WAITING_OPERATIONS));
        } else if queue.queued + queue.traffic.unlisted_reads() >= size && !awaits_match {
            return Err(common.ceilings.reach(Ceiling::TransmitQueue, size));
        }
        self.flushes.note_unflushed(peer, &mut self.queues[peer], [true; 2]);
        self.list_quick(peer);
        let rma = request.rma.as_mut().map(|rma| {
            let mut own = self.spare_rmas.pop().unwrap_or_default();
            (own.iovs, own.operands) = (rma.iovs, rma.operands.take());
            own
        });
        let (handle, operation, queue) =
            self.add(peer, request.envelope, std::mem::take(request.buffer), Stage::Queued);
        operation.rma = rma;
        queue.traffic.backlog.push_back(handle);
        (operation.is_queued, queue.queued) = (!awaits_match, queue.queued - usize::from(awaits_match));
        if operation.kind == OpKind::Send && common.config.kind == EndpointKind::Msg {
            operation.in_order = true;
            queue.traffic.in_order[class_of(operation.envelope.flags)].push_back(handle);
        }
        Ok(handle)
    }

    #[inline(always)]
    fn add(
        &mut self,
        peer: PeerId,
        envelope: Envelope,
        buffer: Buffer,
        stage: Stage,
    ) -> (Handle, &mut Operation, &mut Queue) {
        self.sequence += 1;
        let (queue, kind, sequence) = (&mut self.queues[peer], OpKind::of(envelope.flags), self.sequence);
        (queue.outstanding, queue.queued) = (queue.outstanding + 1, queue.queued + 1);
        let operation =
            Operation { envelope, buffer, peer, kind, sequence, stage, is_queued: true, ..Operation::default() };
        let (handle, operation) = self.operations.insert(&mut queue.operations, operation);
        (handle, operation, queue)
    }

    /// Adds an operation whose records have gone, and which ends when the transport confirms the ticket.
    #[inline(never)]
    fn await_ticket(&mut self, peer: PeerId, envelope: Envelope, ticket: u64) {
        let (handle, operation, queue) = self.add(peer, envelope, Buffer::default(), Stage::Unconfirmed);
        queue.traffic.in_flight.set(operation.kind, &mut operation.standing, Standing::Records);
        queue.traffic.unconfirmed.push_back((ticket, handle));
    }

    /// Makes operations of what the quick tier has under way, for a later operation to wait for or an error to end.
    #[inline]
    fn list_quick(&mut self, peer: PeerId) {
        if self.queues[peer].traffic.unlisted_reads() > 0 {
            self.list_reads(peer);
        }
        while let Some(&UnackedSend { ticket, context, flags }) = self.queues[peer].traffic.unacked.first() {
            self.queues[peer].traffic.unacked.drop_first();
            self.await_ticket(peer, Envelope { context, flags, ..Envelope::default() }, ticket);
        }
    }

    /// In the order in which they were posted.
    fn operations_to(&mut self, peer: PeerId) -> Vec<Handle> {
        self.list_quick(peer);
        self.operations.listed(self.queues[peer].operations)
    }

    /// Takes an operation out of the tables, with no word to the application.
    #[inline(always)]
    fn remove(&mut self, common: &mut Common, peer: PeerId, handle: Handle) {
        let queue = &mut self.queues[peer];
        let mut operation = self.operations.remove(&mut queue.operations, handle);
        queue.outstanding -= 1;
        queue.queued -= usize::from(operation.is_queued);
        if operation.standing >= Standing::Steps || operation.in_order || !operation.granted.is_empty() {
            common.outbox.schedule(peer);
        }
        common.note_end(peer);
        queue.traffic.in_flight.set(operation.kind, &mut operation.standing, Standing::None);
        if !operation.granted.is_empty() {
            queue.traffic.releasing.extend(RmaIovs::collect(operation.granted));
        }
        if operation.stage == Stage::Moving {
            self.spare_leases.take_back(operation.buffer, common.config.transmit_size);
        }
        if let Some(mut rma) = operation.rma.filter(|_| self.spare_rmas.len() < common.config.transmit_size) {
            rma.operands = None;
            self.spare_rmas.push(rma);
        }
    }

    fn end(&mut self, common: &mut Common, handle: Handle, outcome: Result) {
        let Some(operation) = self.operations.get_mut(handle) else { return };
        if !operation.in_order {
            return self.report(common, handle, outcome);
        }
        let (peer, class) = (operation.peer, class_of(operation.envelope.flags));
        if outcome.is_ok() {
            operation.stage = Stage::Succeeded;
            self.queues[peer].queued -= usize::from(std::mem::take(&mut operation.is_queued));
            self.queues[peer].traffic.in_flight.set(operation.kind, &mut operation.standing, Standing::None);
        } else if operation.stage != Stage::Succeeded {
            self.report(common, handle, outcome);
        }
        self.report_in_order(common, peer, class);
    }

    /// Reports the sends of a connection that no earlier one holds up any more.
    fn report_in_order(&mut self, common: &mut Common, peer: PeerId, class: usize) {
        common.outbox.schedule(peer);
        while let Some(&handle) = self.queues[peer].traffic.in_order[class].front() {
            match self.operations.get(handle).filter(|operation| operation.in_order) {
                Some(operation) if operation.stage != Stage::Succeeded => return,
                Some(_) => self.report(common, handle, Ok(())),
                None => {}
            }
            self.queues[peer].traffic.in_order[class].pop_front();
        }
    }

    fn report(&mut self, common: &mut Common, handle: Handle, outcome: Result) {
        let Some(operation) = self.operations.get(handle) else { return };
        let (&Operation { peer, sequence, kind, .. }, Envelope { context, flags, .. }) =
            (operation, operation.envelope);
        if outcome.is_ok() && kind != OpKind::Ping {
            operation.path.into_iter().for_each(|path| common.stats.note(path, operation.len()));
            operation.fallback.into_iter().for_each(|fallback| common.stats.fallbacks[fallback as usize] += 1);
            common.stats.atomics += u64::from(kind == OpKind::Atomic);
        }
        // The buffers go before the application can hear that they are its own again.
        self.remove(common, peer, handle);
        match outcome {
            _ if kind == OpKind::Ping => {}
            Ok(()) if !flags.contains(Flags::DIVERTED) => common.report.transmitted(context, flags),
            _ => common.report.conclude(flags, &Ended::bare(context, flags, outcome)),
        }
        let is_write = flags.contains(Flags::WRITE) || kind == OpKind::Ping;
        let outcome = if outcome == Err(Error::FI_EACCES) && !is_write { Ok(()) } else { outcome };
        self.flushes.on_ended(&mut common.report, peer, sequence, outcome);
    }

    pub fn on_confirmed(&mut self, common: &mut Common, peer: PeerId, ticket: u64) {
        while let Some(&(_, handle)) = self.queues[peer].traffic.unconfirmed.front().filter(|front| front.0 <= ticket) {
            self.queues[peer].traffic.unconfirmed.pop_front();
            self.end(common, handle, Ok(()));
        }
        let unacked = &mut self.queues[peer].traffic.unacked;
        while let Some(&message) = unacked.first().filter(|front| front.ticket <= ticket) {
            unacked.drop_first();
            common.report.transmitted(message.context, message.flags);
        }
        common.note_end(peer);
    }

    /// Ends every operation to a peer.
    pub fn end_all(&mut self, common: &mut Common, peer: PeerId, outcome: Result) {
        self.operations_to(peer).into_iter().for_each(|handle| self.end(common, handle, outcome));
    }

    /// The link has failed with `cause`. With `drops`, its operations count as sent, as datagrams do.
    pub fn on_closed(&mut self, common: &mut Common, peer: PeerId, cause: Error, drops: bool) {
        self.end_all(common, peer, if drops { Ok(()) } else { Err(cause) });
        let queue = &mut self.queues[peer];
        let in_flight = &queue.traffic.in_flight;
        if in_flight.has_unanswered_writes() {
            queue.lost_before_fence = Some(cause);
        }
        if in_flight.has_unanswered() {
            queue.lost_before_flush.get_or_insert(cause);
        }
        queue.untold = Some(cause).filter(|_| queue.traffic.deferred_inject && !drops);
        (queue.clear, queue.traffic) = (false, Traffic::default());
    }

    /// The link has gone with nothing lost. What had not begun goes on over a new one.
    pub fn on_retired(&mut self, common: &mut Common, peer: PeerId) {
        for handle in self.operations_to(peer).into_iter().rev() {
            let Some(operation) = self.operations.get_mut(handle) else { continue };
            operation.granted.clear();
            if operation.stage == Stage::Moving {
                self.on_moved(common, handle, Moved::Revoked);
            }
        }
        self.on_confirmed(common, peer, u64::MAX);
        self.queues[peer].clear = false;
        self.queues[peer].traffic.releasing.clear();
    }
}
