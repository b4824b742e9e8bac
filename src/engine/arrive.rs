//! Records as they arrive, and the messages among them: each meets a receive or is kept as unexpected.

use super::{
    Core, Counted,
    handles::Handle,
    matching::Label,
    peers::{Link, Partial},
    transfer::{self, Purpose},
    wire::{self, Opening},
};
use crate::{
    base::{Address, Error, Flags, PeerId, Pieces},
    domain::{Completion, NO_ADDRESS, Side},
    mem::{Buffer, Entries, View},
    transport::{EXTRA_WORDS, Flow, Header, Moved, Record, Sink},
};

/// A message without its bytes.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub peer: PeerId,
    /// As on the wire.
    pub flags: u8,
    pub tag: u64,
    pub data: u64,
    pub len: usize,
    /// The sender's handle, while it waits for an answer.
    pub answer: Option<Handle>,
}

impl Arrival {
    #[inline(always)]
    fn new(peer: PeerId, Header { flags, words: [tag, data], .. }: Header, len: usize, answer: Option<Handle>) -> Self {
        Self { peer, flags, tag, data, len, answer }
    }

    #[inline(always)]
    pub fn class(&self) -> usize {
        usize::from(self.flags & wire::TAGGED)
    }

    #[inline(always)]
    fn label(&self) -> Label {
        Label { tag: self.tag, source: self.peer }
    }

    pub fn is_offer(&self) -> bool {
        self.flags & wire::OFFER != 0
    }
}

/// An unexpected message.
pub struct Kept {
    pub arrival: Arrival,
    /// As much as has come; for an offer, the words of what is exposed.
    pub bytes: Vec<u8>,
    /// Why the rest will never come.
    pub lost: Option<Error>,
}

impl Kept {
    pub fn is_whole(&self) -> bool {
        !self.arrival.is_offer() && self.bytes.len() == self.arrival.len
    }
}

impl Core {
    #[inline(always)]
    pub(super) fn source(&mut self, peer: PeerId) -> u64 {
        if self.config.with_source { self.peers.source(peer) } else { NO_ADDRESS }
    }

    /// The small-message path: a whole message that fits the oldest receive. Its completion goes to `direct`, or else
    /// to the queue.
    #[inline(always)]
    pub(super) fn deliver_quickly(
        &mut self,
        peer: PeerId,
        header: Header,
        data: View,
        direct: Option<&mut Entries>,
    ) -> bool {
        let source = if self.config.with_source { self.peers[peer].source } else { Some(NO_ADDRESS) };
        let (arrival, Some(source)) = (Arrival::new(peer, header, data.len(), None), source) else { return false };
        let posted = &mut self.classes[arrival.class()].posted;
        let Some(slot) = posted.first_if(arrival.label(), || self.peers.origin(peer)) else { return false };
        let target = slot.buffer.first_span();
        if slot.flags.intersects(Flags::MULTI_RECV | Flags::DIVERTED) || target.len() < data.len() {
            return false;
        }
        if self.report.earns_entry(Side::Receive, slot.flags) {
            let (context, flags, buffer) = (slot.context, wire::completion_flags(arrival.flags), slot.buffer.address());
            let completion =
                Completion { context, flags, len: data.len(), buffer, data: arrival.data, tag: arrival.tag, source };
            match direct {
                Some(entries) => completion.write(entries),
                None => self.report.queue(Side::Receive).push(completion),
            }
        }
        data.copy_to(target);
        posted.drop_first();
        self.report.count(Counted::Receive, false);
        true
    }

    /// `data` is the message's first bytes, or for an offer the words of what is exposed.
    #[inline(never)]
    fn on_message(&mut self, arrival: &Arrival, data: View) -> Option<()> {
        let (class, label) = (arrival.class(), Label { source: self.peers.origin(arrival.peer), ..arrival.label() });
        if let Some(place) = self.classes[class].posted.find(label) {
            let posted = &mut self.classes[class].posted;
            let (receipt, buffer, spent) =
                posted.get_mut(place).take(arrival, &mut self.multi_receives, self.min_multi_recv);
            if spent {
                posted.remove(place);
            }
            self.deliver(arrival, data, (Purpose::Receive(receipt), buffer));
            return Some(());
        } else if self.sharing.is_some()
            && let Some(mut part) = self.match_shared(arrival)
        {
            let (receipt, buffer, _) = part.take(arrival, &mut self.multi_receives, self.min_multi_recv);
            self.deliver(arrival, data, (Purpose::Receive(receipt), buffer));
            return Some(());
        }
        // The rest is allocated as it comes, so that a false length costs nothing.
        let mut bytes =
            self.budget.buffer(if arrival.is_offer() { data.len() } else { arrival.len.min(1 << 20).max(data.len()) });
        data.append_to(&mut bytes);
        let within_budget = self.charge(arrival.peer, bytes.capacity());
        let slot = self.classes[class].unexpected.push(label, Kept { arrival: *arrival, bytes, lost: None });
        if !arrival.is_offer() && (data.len() < arrival.len || arrival.answer.is_some()) {
            self.peers[arrival.peer].traffic.partial = Some(Partial::Unexpected { class, slot });
            self.extend_unexpected(class, slot, data.slice(0, 0))?;
        }
        within_budget.then_some(())
    }

    pub(super) fn extend_unexpected(&mut self, class: usize, slot: usize, data: View) -> Option<()> {
        let kept = self.classes[class].unexpected.get_mut(slot);
        let (peer, before) = (kept.arrival.peer, kept.bytes.capacity());
        if data.len() > kept.arrival.len - kept.bytes.len() {
            return None;
        }
        data.append_to(&mut kept.bytes);
        let grown = kept.bytes.capacity() - before;
        if kept.is_whole() {
            let answer = kept.arrival.answer.take_if(|_| kept.arrival.flags & wire::ACKNOWLEDGE_MATCH == 0);
            self.peers[peer].traffic.partial = None;
            self.answer(peer, answer, Ok(()), None);
        }
        (grown == 0 || self.charge_more(peer, grown)).then_some(())
    }

    /// Gives a matched receive what there is of a message, and sees to the rest.
    #[inline]
    pub(super) fn deliver(&mut self, arrival: &Arrival, data: View, target: (Purpose, Buffer)) {
        let Arrival { peer, len, answer, .. } = *arrival;
        if let (true, Some(to)) = (arrival.is_offer(), answer) {
            let exposed = data.read_words(&mut [0; EXTRA_WORDS]).and_then(Pieces::from_words).unwrap_or_default();
            return self.exchange(peer, target, to, &exposed);
        }
        target.1.write(0, data);
        match &target.0 {
            Purpose::Receive(receipt) if data.len() == len => {
                self.end_receive(peer, receipt, Ok(()));
                self.answer(peer, answer, Ok(()), None);
            }
            _ => self.follow(peer, target, (data.len(), len), answer),
        }
    }

    fn on_opening(&mut self, peer: PeerId, record: &Record) -> Option<()> {
        let (opening, data) = (Opening::decode(record)?, record.payload);
        let (kind, offer) = (opening.header.kind, opening.header.flags & wire::OFFER != 0);
        let traffic = &self.peers[peer].traffic;
        if traffic.is_flooded() || traffic.partial.is_some() || (kind != wire::ATOMIC && data.len() > opening.len) {
            return None;
        }
        match kind {
            wire::SEND => {
                let arrival = Arrival::new(peer, opening.header, opening.len, opening.answer());
                self.on_message(&arrival, if offer { opening.exposed.words().into() } else { data })?;
            }
            wire::WRITE => self.on_write(peer, &opening, data),
            wire::READ => self.on_read(peer, &opening),
            wire::ATOMIC => self.on_atomic(peer, &opening, data)?,
            _ => self.on_ping(peer, &opening),
        }
        Some(())
    }

    /// `None` for a record that makes no sense.
    #[inline(never)]
    fn on_other(&mut self, peer: PeerId, record: &Record) -> Option<()> {
        match record.header.kind {
            wire::SEND | wire::WRITE | wire::READ | wire::ATOMIC | wire::PING => self.on_opening(peer, record),
            wire::GETS => self.on_gets(peer, record),
            wire::GOTTEN => self.on_gotten(peer, record),
            wire::MORE => self.on_more(peer, record),
            wire::DONE => self.on_done(peer, record),
            wire::REQUEST => self.on_request(peer, record),
            wire::DATA => self.on_data(peer, record),
            wire::RESULT => self.on_result(peer, record),
            wire::ABORT => {
                self.abandon_incoming(peer, None);
                Some(())
            }
            _ => None,
        }
    }
}

impl Sink for Core {
    fn identify(&mut self, address: &Address) -> PeerId {
        self.peers.identify(address)
    }

    fn opened(&mut self, peer: PeerId) {
        if self.peers[peer].link != Link::Made {
            self.peers.note_link(peer);
            self.peers.busy(peer);
        }
    }

    #[inline(always)]
    fn record(&mut self, peer: PeerId, record: Record) -> Flow {
        let understood = match record.header.kind {
            wire::MESSAGE => {
                let header = Header { flags: record.header.flags & (wire::TAGGED | wire::HAS_DATA), ..record.header };

                self.deliver_quickly(peer, header, record.payload, None)
                    || self
                        .on_message(&Arrival::new(peer, header, record.payload.len(), None), record.payload)
                        .is_some()
            }
            wire::PUT => {
                self.on_put(peer, record.header, record.payload);
                return Flow::Continue;
            }
            _ => self.on_other(peer, &{ record }).is_some(),
        };
        match understood {
            false => Flow::Reject,
            true if self.report.has_enough() => Flow::Enough,
            true => Flow::Continue,
        }
    }

    fn confirmed(&mut self, peer: PeerId, ticket: u64) {
        self.on_confirmed(peer, ticket);
    }

    fn moved(&mut self, _: PeerId, token: u64, outcome: Moved) {
        if token & transfer::MARK == 0 { self.on_moved_directly(token, outcome) } else { self.on_moved(token, outcome) }
    }

    fn closed(&mut self, peer: PeerId, error: Error) {
        self.on_closed(peer, error);
    }

    fn is_idle(&self, peer: PeerId) -> bool {
        self.peers[peer].outstanding + self.peers[peer].traffic.transfers == 0
    }

    fn retired(&mut self, peer: PeerId) {
        self.on_closed(peer, Error::CANCELED);
    }

    fn regions(&mut self, pieces: &Pieces, access: Flags) -> Option<Buffer> {
        self.regions.admit(pieces, access)
    }
}
