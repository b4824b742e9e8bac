//! Records as they arrive, and the messages among them: each meets a receive or is kept as unexpected.

use super::{
    Core, Counted,
    budget::Ceiling,
    handles::Handle,
    matching::Label,
    peers::Link,
    transfer::{self, Purpose},
    wire::{self, Opening, Taken, Untaken},
};
use crate::{
    base::{Address, Error, Flags, PeerId, RmaIovs, limits::WAITING_OPERATIONS},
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

    /// Whether its answer waits for a receive.
    #[inline]
    pub fn awaits_match(&self) -> bool {
        self.flags & (wire::OFFER | wire::ACKNOWLEDGE_MATCH) != 0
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
        let target = slot.buffer.first_iov();
        if slot.flags.intersects(Flags::MULTI_RECV | Flags::DIVERTED)
            || target.len() < data.len()
            || !self.landing.is_empty()
        {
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

    /// `data` is the message's first bytes, or for an offer the words of what is granted.
    #[inline(never)]
    fn on_message(&mut self, arrival: &Arrival, data: View) -> Taken {
        let (class, label) = (arrival.class(), Label { source: self.peers.origin(arrival.peer), ..arrival.label() });
        if let Some(place) = self.classes[class].posted.find(label) {
            let posted = &mut self.classes[class].posted;
            let (receipt, buffer, spent) =
                posted.get_mut(place).take(arrival, &mut self.multi_receives, self.min_multi_recv);
            if spent {
                posted.remove(place);
            }
            self.deliver(arrival, data, (Purpose::Receive(receipt), buffer));
            return Ok(());
        } else if self.sharing.is_some()
            && let Some(mut part) = self.match_shared(arrival)
        {
            let (receipt, buffer, _) = part.take(arrival, &mut self.multi_receives, self.min_multi_recv);
            self.deliver(arrival, data, (Purpose::Receive(receipt), buffer));
            return Ok(());
        }
        self.keep(arrival, label, data)
    }

    /// Gives a matched receive what there is of a message, and sees to the rest.
    #[inline]
    pub(super) fn deliver(&mut self, arrival: &Arrival, data: View, target: (Purpose, Buffer)) {
        let Arrival { peer, len, answer, .. } = *arrival;
        if let (true, Some(to)) = (arrival.is_offer(), answer) {
            let granted = data.read_words(&mut [0; EXTRA_WORDS]).and_then(RmaIovs::from_words).unwrap_or_default();
            return self.exchange(peer, target, to, &granted);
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

    fn on_opening(&mut self, peer: PeerId, record: &Record) -> Taken {
        let (opening, data) = (Opening::decode(record).ok_or(Untaken::Nonsense)?, record.payload);
        let (kind, offer) = (opening.header.kind, opening.header.flags & wire::OFFER != 0);
        let state = &self.peers[peer];
        if state.is_flooding() || state.traffic.partial.is_some() || (kind != wire::ATOMIC && data.len() > opening.len)
        {
            return Err(Untaken::Nonsense);
        }
        // No receive stands behind such a completion, so nothing else limits their number.
        if kind != wire::SEND && opening.data().is_some() && self.report.unread(Side::Receive) >= WAITING_OPERATIONS {
            self.ceilings.reach(Ceiling::UnreadCompletions, WAITING_OPERATIONS);
            return Err(Untaken::NoMemory);
        }
        match kind {
            wire::SEND => {
                let arrival = Arrival::new(peer, opening.header, opening.len, opening.answer());
                self.on_message(&arrival, if offer { opening.granted.words().into() } else { data })?;
            }
            wire::WRITE => self.on_write(peer, &opening, data),
            wire::READ => self.on_read(peer, &opening)?,
            wire::ATOMIC => self.on_atomic(peer, &opening, data)?,
            _ => self.on_ping(peer, &opening),
        }
        Ok(())
    }

    #[inline(never)]
    fn on_other(&mut self, peer: PeerId, record: &Record) -> Taken {
        let understood = |handled: Option<()>| handled.ok_or(Untaken::Nonsense);
        match record.header.kind {
            wire::SEND | wire::WRITE | wire::READ | wire::ATOMIC | wire::PING => self.on_opening(peer, record)?,
            wire::GETS => self.on_gets(peer, record)?,
            wire::MORE => self.on_more(peer, record)?,
            wire::FILL => self.on_fill(peer, record)?,
            wire::GOTTEN => understood(self.on_gotten(peer, record))?,
            wire::DONE => understood(self.on_done(peer, record))?,
            wire::UNEXPECTED => understood(self.on_unexpected(peer, record))?,
            wire::REQUEST => understood(self.on_request(peer, record))?,
            wire::DATA => understood(self.on_data(peer, record))?,
            wire::RESULT => understood(self.on_result(peer, record))?,
            wire::CANCEL => self.on_cancel(peer, record.header.words[0]),
            wire::REFUSED => self.on_refused(peer),
            wire::ABORT => self.abandon_incoming(peer, None),
            _ => return Err(Untaken::Nonsense),
        }
        Ok(())
    }
}

impl Sink for Core {
    fn identify(&mut self, address: &Address) -> PeerId {
        self.peers.identify(address)
    }

    fn opened(&mut self, peer: PeerId) {
        self.peers[peer].untold = None;
        if self.peers[peer].link != Link::Made {
            self.peers.note_link(peer);
            self.peers.busy(peer);
        }
    }

    #[inline(always)]
    fn record(&mut self, peer: PeerId, record: Record) -> Flow {
        let taken = match record.header.kind {
            wire::MESSAGE => {
                let header = Header { flags: record.header.flags & (wire::TAGGED | wire::HAS_DATA), ..record.header };
                match self.deliver_quickly(peer, header, record.payload, None) {
                    true => Ok(()),
                    false => self.on_message(&Arrival::new(peer, header, record.payload.len(), None), record.payload),
                }
            }
            wire::PUT => {
                self.on_put(peer, record.header, record.payload);
                return Flow::Continue;
            }
            _ => self.on_other(peer, &{ record }),
        };
        match taken {
            Ok(()) if self.report.has_enough() => Flow::Enough,
            Ok(()) => Flow::Continue,
            Err(Untaken::NoMemory) => Flow::Later,
            Err(Untaken::Nonsense) => Flow::Reject,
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
        self.peers[peer].is_idle()
    }

    fn stayed(&mut self, peer: PeerId) {
        self.peers[peer].unwanted = self.peers.entry(peer).is_none();
        self.peers.note_end(peer);
    }

    fn retired(&mut self, peer: PeerId) {
        self.on_retired(peer);
    }

    fn regions(&mut self, pieces: &RmaIovs, access: Flags) -> Option<Buffer> {
        self.regions.admit(pieces, access)
    }
}
