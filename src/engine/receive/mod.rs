//! Receives and the messages that meet them: posting, matching, multi-recv, peek, claim and discard.

mod budget;
mod matching;
mod posted;
mod report;
mod shared;
mod unexpected;

use std::collections::VecDeque;

use hashbrown::HashMap;
use matching::PostedQueue;
pub use matching::{Label, Pattern};
pub use posted::Arrival;
use posted::{MultiReceives, PostedReceive, more_room};
use report::Landing;
use shared::SrxBinding;
pub use shared::{SharedReceives, SrxCall, SrxMember};
use unexpected::{MessageId, UnexpectedMessage, UnexpectedMessages};

use super::{
    common::Common,
    report::Counted,
    request::{Receive, class_of},
    transfer::{MatchedReceive, Purpose, Transfers},
    wire::Taken,
};
use crate::{
    base::{EndpointKind, Error, Flags, PeerId, Result, RmaIovs, refuse, status},
    domain::{Completion, NO_ADDRESS, Side},
    mem::{Buffer, Entries, TargetBuffer, View},
    transport::{EXTRA_WORDS, Header},
};

/// The flags of a receive that only the general path honours.
const SPECIAL: Flags =
    Flags::PEEK.union(Flags::CLAIM).union(Flags::MULTI_RECV).union(Flags::TRIGGER).union(Flags::DIVERTED);

fn unclaimed() -> Error {
    refuse!(FI_EINVAL, "no message has been claimed with this context by FI_PEEK | FI_CLAIM")
}

/// The receive side of an engine. A message meets the oldest posted receive that matches, or else one of a shared
/// context, or is kept as unexpected. If its data is not all there at the match, a transfer brings the rest.
#[derive(Default)]
pub struct Receiver {
    /// Untagged and tagged.
    posted: [PostedQueue<PostedReceive>; 2],
    pub unexpected: UnexpectedMessages,
    /// The receives that a class may hold without a look at the limits: none until [`Self::start`].
    room: usize,
    /// On a connection, the receives from the oldest whose data has not all come.
    landing: VecDeque<Landing>,
    pub multis: MultiReceives,
    /// Messages that a peek has reserved, by its context.
    claimed: HashMap<u64, MessageId>,
    srx: Option<SrxBinding>,
}

impl Receiver {
    pub fn has_started(&self) -> bool {
        self.room > 0
    }

    /// The endpoint has been found ready for receives.
    pub fn start(&mut self, room: usize) {
        self.room = room;
    }

    /// The receives that have met no message.
    pub fn len(&self) -> usize {
        self.posted.iter().map(PostedQueue::len).sum()
    }

    /// For the status page.
    pub fn describe(&self, class: usize) -> status::Class {
        let (posted, (unexpected, kept)) = (&self.posted[class], self.unexpected.oldest(class));
        let mut shown = status::Class {
            posted: posted.len() as u64,
            received: posted.departures(),
            unexpected: unexpected as u64,
            ring: posted.ring(),
            ..Default::default()
        };
        for (slot, &Pattern { label, ignore }) in shown.oldest_posted.iter_mut().zip(posted.patterns()) {
            *slot = status::Wanted { tag: label.tag, ignore, peer: label.source.0.into() };
        }
        for (slot, arrival) in shown.oldest_unexpected.iter_mut().zip(kept) {
            *slot = status::Kept { tag: arrival.tag, len: arrival.len as u64, peer: arrival.peer.0.into() };
        }
        shown
    }

    pub fn has_unexpected(&self) -> bool {
        !self.unexpected.is_empty()
    }

    /// Where the latest receives of each class are.
    #[inline]
    pub fn slots(&self) -> [u64; 2] {
        self.posted.each_ref().map(|posted| posted.ring().slots)
    }

    /// The peers that posted receives name.
    pub fn awaited_peers(&self) -> impl Iterator<Item = PeerId> {
        self.posted.iter().flat_map(PostedQueue::patterns).map(|pattern| pattern.label.source)
    }

    /// The quick tier: a plain receive that is easily seen to match no unexpected message. After `false`, nothing has
    /// been done.
    #[inline(always)]
    pub fn post_quickly(&mut self, request: &mut Receive, pattern: Pattern) -> bool {
        let class = class_of(request.flags);
        if request.flags.intersects(SPECIAL)
            || self.posted[class].len() >= self.room
            || !self.unexpected.rules_out(class, pattern)
        {
            return false;
        }
        let Some(PostedReceive { buffer, context, flags, multi }) = self.posted[class].push_slot(pattern) else {
            return false;
        };
        (*context, *flags, *multi) = (request.context, request.flags, None);
        buffer.take_from(&mut request.buffer);
        true
    }

    #[inline]
    pub fn post(
        &mut self,
        common: &mut Common,
        transfers: &mut Transfers,
        request: &mut Receive,
        pattern: &Pattern,
    ) -> Result {
        let class = class_of(request.flags);
        let mut found = self.unexpected.find(class, pattern);
        let is_full = self.posted[class].len() >= self.room && !request.flags.contains(Flags::COLLECTIVE);
        if is_full && (found.is_none() || request.flags.contains(Flags::MULTI_RECV)) {
            self.room = more_room(self.room, &mut common.ceilings)?;
        }
        let mut receive = PostedReceive::new(request, self.multis.add(request.flags));
        while let Some(id) = found {
            if self.meet(common, transfers, id, &mut receive) {
                return Ok(());
            }
            found = self.unexpected.find(class, pattern);
        }
        self.posted[class].push(*pattern, receive);
        Ok(())
    }

    pub fn has_match(&mut self, request: &Receive, pattern: &Pattern) -> bool {
        self.unexpected.find(class_of(request.flags), pattern).is_some()
    }

    pub fn has_claim(&self, context: u64) -> bool {
        self.claimed.contains_key(&context)
    }

    pub fn peek(&mut self, common: &mut Common, request: &Receive, pattern: &Pattern) -> Result {
        let Receive { context, flags, tag, .. } = *request;
        let claims = flags & (Flags::CLAIM | Flags::DISCARD) == Flags::CLAIM;
        if claims && (context == 0 || self.has_claim(context)) {
            return Err(refuse!(FI_EINVAL, "FI_CLAIM needs a context that holds no other claimed message"));
        }
        let Some(id) = self.unexpected.find(class_of(flags), pattern) else {
            let flags = flags & (Flags::MSG | Flags::TAGGED | Flags::MULTI_RECV) | Flags::RECV;
            let completion = Completion { tag, ..Completion::new(context, flags) };
            common.report.write(Side::Receive, completion, Err(Error::FI_ENOMSG), 0);
            return Ok(());
        };
        if claims {
            self.unexpected.claim(id);
            self.claimed.insert(context, id);
        }
        self.show(common, id, request);
        Ok(())
    }

    pub fn claim(&mut self, common: &mut Common, transfers: &mut Transfers, request: &mut Receive) -> Result {
        match self.claimed.remove(&request.context) {
            None => return Err(unclaimed()),
            Some(id) if request.flags.contains(Flags::DISCARD) => self.show(common, id, request),
            Some(id) => _ = self.meet(common, transfers, id, &mut PostedReceive::new(request, None)),
        }
        Ok(())
    }

    /// Reports an unexpected message without receiving it, and drops it for `FI_DISCARD`.
    fn show(&mut self, common: &mut Common, id: MessageId, request: &Receive) {
        let arrival = self.unexpected.get(id).arrival;
        let completion = Completion { source: common.source(arrival.peer), ..arrival.completion(request.context) };
        common.report.write(Side::Receive, completion, Ok(()), 0);
        if request.flags.contains(Flags::DISCARD) {
            common.outbox.answer(arrival.peer, arrival.answer, Ok(()), None);
            self.unexpected.discard(common, id);
        }
    }

    /// Gives an unexpected message to a receive, and says whether the receive is used up.
    #[inline]
    fn meet(
        &mut self,
        common: &mut Common,
        transfers: &mut Transfers,
        id: MessageId,
        receive: &mut PostedReceive,
    ) -> bool {
        let UnexpectedMessage { arrival, bytes, lost } = self.unexpected.remove(id);
        let (matched, buffer, spent) = receive.take(&arrival, &mut self.multis);
        match lost {
            Some(error) => self.end(common, arrival.peer, &matched, Err(error)),
            None => self.deliver(common, transfers, (&arrival, bytes.as_slice().into()), (matched, buffer)),
        }
        self.unexpected.budget.refund(common, arrival.peer, bytes);
        spent
    }

    /// The quick tier: a whole message that fits the oldest receive. Its completion goes to `direct`, or else to the
    /// queue. After `false`, nothing has been done.
    #[inline(always)]
    pub fn deliver_quickly(
        &mut self,
        common: &mut Common,
        (peer, header, data): (PeerId, Header, View),
        direct: Option<&mut Entries>,
    ) -> bool {
        let source = if common.config.with_source { common.peers[peer].source } else { Some(NO_ADDRESS) };
        let (arrival, Some(source)) = (Arrival::new(peer, header, data.len(), None), source) else { return false };
        let (posted, label) = (&mut self.posted[arrival.class()], Label { tag: arrival.tag, source: peer });
        let Some(receive) = posted.first_if(label, || common.peers.origin(peer)) else { return false };
        let Some(target) = receive.buffer.first_iov().filter(|target| target.len() >= data.len()) else { return false };
        if receive.flags.intersects(Flags::MULTI_RECV | Flags::DIVERTED) || !self.landing.is_empty() {
            return false;
        }
        if common.report.earns_entry(Side::Receive, receive.flags) {
            let completion =
                Completion { buffer: receive.buffer.address(), source, ..arrival.completion(receive.context) };
            match direct {
                Some(entries) => completion.write(entries),
                None => common.report.queue(Side::Receive).push(completion),
            }
        }
        data.copy_to(target);
        posted.drop_first();
        common.report.count(Counted::Receive, false);
        true
    }

    /// `data` is the message's first bytes, or for a rendezvous the words of what is granted.
    #[inline(never)]
    pub fn on_message(
        &mut self,
        common: &mut Common,
        transfers: &mut Transfers,
        arrival: &Arrival,
        data: View,
    ) -> Taken {
        let label = Label { tag: arrival.tag, source: common.peers.origin(arrival.peer) };
        let posted = &mut self.posted[arrival.class()];
        let (matched, buffer, _) = if let Some(place) = posted.find(label) {
            let taken @ (.., spent) = posted.get_mut(place).take(arrival, &mut self.multis);
            spent.then(|| posted.remove(place));
            taken
        } else if let Some(mut part) = self.srx.as_mut().and_then(|srx| srx.find(common, arrival, &mut self.multis)) {
            part.take(arrival, &mut self.multis)
        } else {
            return self.unexpected.keep(common, arrival, label, data);
        };
        self.deliver(common, transfers, (arrival, data), (matched, buffer));
        Ok(())
    }

    /// Gives a matched receive what there is of a message, and sees to the rest.
    #[inline]
    fn deliver(
        &mut self,
        common: &mut Common,
        transfers: &mut Transfers,
        (arrival, data): (&Arrival, View),
        (matched, buffer): (MatchedReceive, TargetBuffer),
    ) {
        let (&Arrival { peer, len, answer, .. }, purpose) = (arrival, Purpose::Receive(matched));
        let transfer = if let (true, Some(to)) = (arrival.is_offer(), answer) {
            let granted = data.read_words(&mut [0; EXTRA_WORDS]).and_then(RmaIovs::from_words).unwrap_or_default();
            transfers.exchange(&mut common.outbox, peer, (purpose, Buffer::Target(buffer)), (to, &granted))
        } else {
            buffer.write(0, data);
            if data.len() == len {
                self.end(common, peer, &matched, Ok(()));
                return common.outbox.answer(peer, answer, Ok(()), None);
            }
            transfers.follow(peer, (purpose, Buffer::Target(buffer)), (data.len(), len), answer)
        };
        if common.config.kind == EndpointKind::Msg {
            self.landing.push_back(Landing::Transfer(transfer));
        }
    }
}
