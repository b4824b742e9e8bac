//! What a transport's poll reports, handed to the part of the engine that it concerns.

use std::sync::Arc;

use super::{
    ceilings::Ceiling,
    common::{Common, Config},
    handles::Handle,
    outbox::Reply,
    receive::{Arrival, Receiver},
    rma::{self, RmaTarget},
    transfer::{Finished, Purpose, Transfers, is_transfer},
    transmit::Transmitter,
    wire::{self, Opening, Taken, Untaken},
};
use crate::{
    base::{
        Address, EndpointKind, Error, Flags, PeerId, RmaIovs,
        limits::{INJECT_SIZE, TRANSMIT_QUEUE_SIZE, WAITING_OPERATIONS},
    },
    domain::{Regions, Side},
    mem::{Loan, View},
    transport::{Flow, Header, Moved, Record, Sink},
};

/// All of the engine but its transport, and so all that a poll may change.
pub struct Dispatcher {
    pub common: Common,
    pub transmitter: Transmitter,
    pub receiver: Receiver,
    pub target: RmaTarget,
    pub transfers: Transfers,
}

impl Dispatcher {
    #[inline(never)]
    pub fn new(config: Config, regions: Arc<Regions>) -> Box<Self> {
        let (transmitter, mut receiver) = (Transmitter::new(config.order), Receiver::default());
        let (common, target, transfers) = (Common::new(config), RmaTarget::new(regions), Transfers::default());
        receiver.unexpected.budget.set_limit(config.unexpected_budget);
        Box::new(Self { common, transmitter, receiver, target, transfers })
    }

    /// Gives the peers that are new, or have been swept, their state in each part.
    pub fn add_fresh_peers(&mut self) {
        while let Some(peer) = self.common.peers.next_fresh() {
            self.common.outbox.add_peer(peer);
            self.transmitter.add_peer(peer);
            self.receiver.unexpected.add_peer(peer);
            self.transfers.add_peer(peer);
        }
    }

    #[inline]
    pub fn sweep_peers(&mut self) {
        let Common { peers, outbox, .. } = &mut self.common;
        if peers.wants_sweep() {
            peers.sweep(self.receiver.awaited_peers(), |peer| {
                outbox.is_scheduled(peer) || self.receiver.unexpected.budget.is_used_by(peer)
            });
            self.add_fresh_peers();
            self.transmitter.forget_swept();
        }
    }

    /// Reports a transfer that has ended, if one has, to the application and to its initiator.
    pub fn finish(&mut self, finished: Option<Finished>) {
        let Some(Finished { peer, handle, purpose, answer, outcome, path }) = finished else { return };
        self.common.note_end(peer);
        match &purpose {
            Purpose::Receive(matched) => self.receiver.land(&mut self.common, (peer, handle), matched, outcome),
            Purpose::Access(access) if outcome.is_ok() => self.target.report(&mut self.common, peer, access),
            Purpose::Access(_) => {}
        }
        // After any other error the initiator has given up or is gone.
        if matches!(outcome, Ok(()) | Err(Error::FI_EACCES)) {
            self.common.outbox.answer(peer, answer, outcome, path);
        }
    }

    /// What the application is told when a link fails with `error`.
    pub fn cause(&self, peer: PeerId, error: Error) -> Error {
        let has_gone = self.common.peers[peer].was_there && self.common.config.kind != EndpointKind::Dgram;
        match error {
            Error::FI_EHOSTUNREACH if has_gone => Error::FI_ECONNRESET,
            Error::FI_ECANCELED => Error::FI_ECONNRESET,
            error => error,
        }
    }

    /// Ends what a peer has begun. With no `error` the peer has cancelled it, and the link goes on.
    #[inline(never)]
    fn abandon_incoming(&mut self, peer: PeerId, error: Option<Error>) {
        for handle in self.transfers.of_peer(peer) {
            let finished = match error {
                Some(error) => self.transfers.end(handle, Err(error), None),
                None => self.transfers.abort(handle),
            };
            self.finish(finished);
        }
        self.receiver.unexpected.abandon(&mut self.common, peer, error.unwrap_or(Error::FI_ECANCELED));
    }

    /// What a peer waits for from us, and whether its last operation still lacks fragments.
    #[inline]
    fn open_incoming(&self, peer: PeerId) -> (usize, bool) {
        let (awaiting, is_growing) = self.receiver.unexpected.open_messages(peer);
        let count = self.common.outbox.replies(peer).0 + self.transfers.count(peer) + awaiting;
        (count, is_growing || self.transfers.awaits_fragment(peer))
    }

    /// A peer may not open an operation in the middle of another, nor have more outstanding than an honest one can,
    /// even just after it has cancelled a full queue.
    #[inline]
    fn check_may_open(&self, peer: PeerId, is_short_read: bool) -> Taken {
        let ((count, is_partial), (_, bytes)) = (self.open_incoming(peer), self.common.outbox.replies(peer));
        let is_flooding = count > 4 * WAITING_OPERATIONS || bytes > 4 * TRANSMIT_QUEUE_SIZE * INJECT_SIZE;
        if is_flooding || is_partial && !is_short_read { Err(Untaken::Violation) } else { Ok(()) }
    }

    fn on_opening(&mut self, peer: PeerId, record: &Record) -> Taken {
        self.check_may_open(peer, false)?;
        let (opening, data) = (Opening::decode(record).ok_or(Untaken::Violation)?, record.payload);
        let (Self { common, receiver, target, transfers, .. }, kind) = (self, opening.header.kind);
        if kind != wire::ATOMIC && data.len() > opening.len {
            return Err(Untaken::Violation);
        }
        // No receive stands behind such a completion, so nothing else limits their number.
        let has_own_completion = kind != wire::SEND && opening.data().is_some();
        if has_own_completion && common.report.queue(Side::Receive).len() >= WAITING_OPERATIONS {
            common.ceilings.reach(Ceiling::UnreadCompletions, WAITING_OPERATIONS);
            return Err(Untaken::NoMemory);
        }
        match kind {
            wire::SEND => {
                let arrival = Arrival::new(peer, opening.header, opening.len, opening.answer());
                let data = if arrival.is_offer() { opening.granted.words().into() } else { data };
                receiver.on_message(common, transfers, &arrival, data)?;
            }
            wire::WRITE => target.on_write(common, transfers, peer, &opening, data),
            wire::READ => target.on_read(common, transfers, peer, &opening)?,
            wire::ATOMIC => target.on_atomic(common, peer, &opening, data)?,
            _ => rma::on_ping(common, peer, &opening),
        }
        Ok(())
    }

    /// This and the next two are out of line, since a `Finished` would add to the stack of every other record.
    #[inline(never)]
    fn on_more(&mut self, peer: PeerId, data: View) -> Taken {
        match self.transfers.awaits_fragment(peer) {
            true => self.transfers.on_more(peer, data).map(|finished| self.finish(finished)),
            false => self.receiver.unexpected.on_more(&mut self.common, peer, data),
        }
    }

    #[inline(never)]
    fn on_data(&mut self, peer: PeerId, record: &Record) -> Taken {
        self.transfers.on_data(peer, record).map(|finished| self.finish(finished))
    }

    /// The offered inject is unexpected still, or has met a receive.
    #[inline(never)]
    fn on_fill(&mut self, peer: PeerId, handle: Handle, data: View) -> Taken {
        if let Some(id) = self.receiver.unexpected.find_awaiting(peer, handle) {
            return self.receiver.unexpected.fill(&mut self.common, id, data);
        }
        let finished = self.transfers.on_fill(peer, handle, data);
        self.finish(finished);
        Ok(())
    }

    #[inline(always)]
    fn flow(&mut self, taken: Taken) -> Flow {
        match taken {
            Ok(()) if self.common.report.has_enough() => Flow::Enough,
            Ok(()) => Flow::Continue,
            Err(Untaken::NoMemory) => Flow::Later,
            Err(Untaken::Violation) => Flow::Reject,
        }
    }

    #[inline(never)]
    fn on_other(&mut self, peer: PeerId, record: &Record) -> Taken {
        let (Self { common, transmitter, receiver, .. }, data) = (&mut *self, record.payload);
        let [handle, _] = record.header.words;
        match record.header.kind {
            wire::SEND | wire::WRITE | wire::READ | wire::ATOMIC | wire::PING => self.on_opening(peer, record)?,
            wire::DONE | wire::UNEXPECTED | wire::REQUEST | wire::RESULT => {
                transmitter.on_answer(common, peer, record)?
            }
            wire::SHORT_READS => {
                self.check_may_open(peer, true)?;
                let bytes = self.target.on_short_reads(&mut self.common, data)?;
                self.common.outbox.reply(peer, Reply::ShortReads { bytes });
            }
            wire::SHORT_ATOMIC => {
                self.check_may_open(peer, false)?;
                let reply = self.target.on_short_atomic(&mut self.common, peer, record.header.words, data)?;
                reply.into_iter().for_each(|bytes| self.common.outbox.reply(peer, Reply::ShortReads { bytes }));
            }
            wire::READ_REPLIES => transmitter.on_read_replies(common, peer, record)?,
            wire::MORE => self.on_more(peer, data)?,
            wire::DATA => self.on_data(peer, record)?,
            wire::FILL => self.on_fill(peer, handle, data)?,
            wire::CANCEL => receiver.unexpected.on_cancel(common, peer, handle),
            wire::REFUSED => Transmitter::on_refused(common, peer),
            wire::ABORT => self.abandon_incoming(peer, None),
            _ => return Err(Untaken::Violation),
        }
        Ok(())
    }
}

impl Sink for Dispatcher {
    fn identify(&mut self, address: &Address) -> PeerId {
        let peer = self.common.peers.identify(address);
        self.add_fresh_peers();
        peer
    }

    fn opened(&mut self, peer: PeerId) {
        self.transmitter.take_untold(peer);
        if !self.common.peers[peer].is_linked() {
            self.common.peers.note_link(peer);
            self.common.outbox.schedule(peer);
        }
    }

    #[inline(always)]
    fn record(&mut self, peer: PeerId, record: Record) -> Flow {
        let (Self { common, receiver, transfers, .. }, data) = (&mut *self, record.payload);
        let taken = match record.header.kind {
            wire::MESSAGE => {
                let header = Header { flags: record.header.flags & (wire::TAGGED | wire::HAS_DATA), ..record.header };
                match receiver.deliver_quickly(common, (peer, header, data), None) {
                    true => Ok(()),
                    false => {
                        receiver.on_message(common, transfers, &Arrival::new(peer, header, data.len(), None), data)
                    }
                }
            }
            wire::PUT => {
                self.target.on_put(&mut self.common, peer, record.header, data);
                return Flow::Continue;
            }
            _ => self.on_other(peer, &{ record }),
        };
        self.flow(taken)
    }

    fn withdrawn(&mut self, peer: PeerId, ticket: u64) {
        self.transmitter.on_withdrawn(peer, ticket);
    }

    fn place_for_payload(&mut self, peer: PeerId) -> Option<(u64, Loan)> {
        self.transfers.borrow(peer)
    }

    fn payload(&mut self, peer: PeerId, data: View) -> Flow {
        let taken = self.on_more(peer, data);
        self.flow(taken)
    }

    fn payload_lost(&mut self, peer: PeerId, error: Error) {
        self.receiver.unexpected.lose_growing(peer, error);
        let finished = self.transfers.end_following(peer, error);
        self.finish(finished);
    }

    fn confirmed(&mut self, peer: PeerId, ticket: u64) {
        self.transmitter.on_confirmed(&mut self.common, peer, ticket);
    }

    fn moved(&mut self, _: PeerId, token: u64, outcome: Moved) {
        if !is_transfer(token) {
            return self.transmitter.on_moved(&mut self.common, token, outcome);
        }
        let finished = self.transfers.on_moved(&mut self.common.outbox, token, outcome);
        self.finish(finished);
    }

    /// `FI_ECANCELED` is a reset, which does not end a connection.
    fn closed(&mut self, peer: PeerId, error: Error) {
        let (cause, address) = (self.cause(peer, error), self.common.peers[peer].address);
        let drops = self.common.config.kind == EndpointKind::Dgram
            && matches!(cause, Error::FI_ECONNRESET | Error::FI_EHOSTUNREACH);
        let count = self.transmitter.in_progress(peer) + self.transfers.count(peer);
        let level = if count > 0 && !drops { log::Level::Warn } else { log::Level::Info };
        log::log!(level, "the link to {address} has ended ({cause}), with {count} operations in progress");
        self.transmitter.on_closed(&mut self.common, peer, cause, drops);
        self.abandon_incoming(peer, Some(error));
        self.receiver.unexpected.budget.on_link_end(peer);
        self.common.outbox.on_closed(peer);
        self.common.peers.note_failure(peer, error, cause);
    }

    fn is_idle(&self, peer: PeerId) -> bool {
        self.transmitter.is_idle(peer) && self.open_incoming(peer) == (0, false)
    }

    fn is_awaited(&mut self, peer: PeerId) -> bool {
        self.common.peers.set_watched(peer, false) || !self.is_idle(peer)
    }

    fn stayed(&mut self, peer: PeerId) {
        self.common.peers.set_unwanted(peer, self.common.peers.entry(peer).is_none());
        self.common.note_end(peer);
    }

    fn retired(&mut self, peer: PeerId) {
        self.transmitter.on_retired(&mut self.common, peer);
        // The peer was idle, so it has cancelled whatever move of its data was still under way here.
        self.abandon_incoming(peer, Some(Error::FI_ECANCELED));
        self.receiver.unexpected.budget.on_link_end(peer);
        self.common.outbox.on_retired(peer);
        self.common.peers.note_retirement(peer);
    }

    fn regions(&mut self, iovs: &RmaIovs, access: Flags) -> Option<Loan> {
        self.target.regions.admit(iovs, access)
    }
}
