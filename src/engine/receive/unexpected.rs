//! Unexpected messages: keeping one, and what can happen to it before a receive takes it.

use super::{
    budget::{Budget, OVERHEAD},
    matching::{Label, Pattern, UnexpectedQueue},
    posted::Arrival,
};
use crate::{
    base::{Error, LazyIndex, List, ListNodes, PeerId},
    engine::{
        common::Common,
        handles::Handle,
        outbox::Reply,
        peers::PerPeer,
        wire::{self, Taken, Untaken},
    },
    mem::View,
};

pub struct UnexpectedMessage {
    pub arrival: Arrival,
    /// As much as has come; for a rendezvous, the words of what its sender has granted.
    pub bytes: Vec<u8>,
    /// Why the rest will never come.
    pub lost: Option<Error>,
}

impl UnexpectedMessage {
    fn is_whole(&self) -> bool {
        !self.arrival.is_offer() && self.bytes.len() == self.arrival.len
    }
}

/// Names an unexpected message until it is removed: twice its slot in its queue, plus its class.
#[derive(Clone, Copy, Eq, PartialEq)]
pub struct MessageId(usize);

#[derive(Default)]
struct FromPeer {
    /// Its messages for whose match it waits, and how many they are.
    awaiting: List,
    awaiting_count: usize,
    /// The message that its next fragment belongs to.
    growing: Option<MessageId>,
}

/// An endpoint's unexpected messages, untagged and tagged.
#[derive(Default)]
pub struct UnexpectedMessages {
    queues: [UnexpectedQueue<UnexpectedMessage>; 2],
    pub budget: Budget,
    peers: PerPeer<FromPeer>,
    /// All that wait for their match, with the links of that list and of the peers' own.
    awaiting: List,
    links: [ListNodes; 2],
    by_handle: LazyIndex<(PeerId, Option<Handle>)>,
}

impl UnexpectedMessages {
    pub fn add_peer(&mut self, peer: PeerId) {
        self.peers.reset(peer);
        self.budget.add_peer(peer);
    }

    /// How many of a peer's messages wait for their match, and whether one still lacks fragments.
    #[inline]
    pub fn open_messages(&self, peer: PeerId) -> (usize, bool) {
        (self.peers[peer].awaiting_count, self.peers[peer].growing.is_some())
    }

    /// How many of a class wait for a receive, and those, oldest first.
    pub fn oldest(&self, class: usize) -> (usize, impl Iterator<Item = &Arrival>) {
        (self.queues[class].unclaimed(), self.queues[class].iter().map(|message| &message.arrival))
    }

    /// Whether there is nothing to match.
    pub fn is_empty(&self) -> bool {
        self.queues.iter().all(UnexpectedQueue::is_empty)
    }

    /// Whether it is easily seen that nothing matches.
    #[inline(always)]
    pub fn rules_out(&self, class: usize, pattern: Pattern) -> bool {
        self.queues[class].is_empty() || self.queues[class].rules_out(pattern)
    }

    #[inline]
    pub fn find(&mut self, class: usize, pattern: &Pattern) -> Option<MessageId> {
        self.queues[class].find(pattern).map(|slot| MessageId(2 * slot + class))
    }

    pub fn get(&mut self, MessageId(id): MessageId) -> &mut UnexpectedMessage {
        self.queues[id % 2].get_mut(id / 2)
    }

    /// Keeps a message for the peek that has claimed it.
    pub fn claim(&mut self, MessageId(id): MessageId) {
        self.queues[id % 2].withdraw(id / 2);
    }

    fn is_claimed(&self, MessageId(id): MessageId) -> bool {
        self.queues[id % 2].is_withdrawn(id / 2)
    }

    fn check_budget(&mut self, common: &mut Common, bytes: usize) -> Taken {
        let entries = self.queues[0].len() + self.queues[1].len();
        self.budget.allows(common, bytes, entries).then_some(()).ok_or(Untaken::NoMemory)
    }

    /// `data` is the message's first bytes, or for a rendezvous the words of what is granted.
    pub fn keep(&mut self, common: &mut Common, arrival: &Arrival, label: Label, data: View) -> Taken {
        let (peer, class) = (arrival.peer, arrival.class());
        // The rest is allocated as it comes, so that a false length costs nothing.
        let len = if arrival.is_offer() { data.len() } else { arrival.len.min(1 << 20).max(data.len()) };
        self.check_budget(common, len)?;
        let mut bytes = common.outbox.bytes(len)?;
        if !arrival.is_offer() && self.budget.ignores_hold(common, peer, arrival.len) {
            return Err(Untaken::Violation);
        }
        data.append_to(&mut bytes);
        self.budget.charge(common, peer, bytes.capacity() + OVERHEAD);
        let id = 2 * self.queues[class].push(label, UnexpectedMessage { arrival: *arrival, bytes, lost: None }) + class;
        if let Some(to) = arrival.answer.filter(|_| arrival.awaits_match()) {
            self.links[0].push(&mut self.awaiting, id);
            self.links[1].push(&mut self.peers[peer].awaiting, id);
            self.by_handle.add((peer, arrival.answer), id);
            self.peers[peer].awaiting_count += 1;
            if arrival.flags & wire::ACKNOWLEDGE != 0 {
                common.outbox.reply(peer, Reply::Unexpected { to });
            }
        }
        if !arrival.is_offer() && (data.len() < arrival.len || arrival.answer.is_some()) {
            self.peers[peer].growing = Some(MessageId(id));
            self.on_more(common, peer, data.slice(0, 0))?;
        }
        Ok(())
    }

    pub fn on_more(&mut self, common: &mut Common, peer: PeerId, data: View) -> Taken {
        let Some(id) = self.peers[peer].growing else { return Ok(()) };
        let UnexpectedMessage { arrival, bytes, .. } = self.get(id);
        let (len, capacity, needed) = (arrival.len, bytes.capacity(), bytes.len() + data.len());
        if needed > len {
            return Err(Untaken::Violation);
        } else if needed > capacity {
            self.grow(common, id, len.min(needed.max(2 * capacity)))?;
        }
        let message = self.get(id);
        data.append_to(&mut message.bytes);
        if message.is_whole() {
            let awaits_match = message.arrival.awaits_match();
            common.outbox.answer(peer, message.arrival.answer.take_if(|_| !awaits_match), Ok(()), None);
            self.peers[peer].growing = None;
            common.note_end(peer);
        }
        Ok(())
    }

    fn grow(&mut self, common: &mut Common, id: MessageId, capacity: usize) -> Taken {
        let before = self.get(id).bytes.capacity();
        self.check_budget(common, capacity.saturating_sub(before))?;
        let UnexpectedMessage { arrival, bytes, .. } = self.get(id);
        bytes.try_reserve_exact(capacity.saturating_sub(bytes.len())).map_err(|_| Untaken::NoMemory)?;
        let (peer, grown) = (arrival.peer, bytes.capacity() - before);
        self.budget.charge(common, peer, grown);
        Ok(())
    }

    /// Takes a message out. Its bytes are still to be refunded.
    #[inline]
    pub fn remove(&mut self, id: MessageId) -> UnexpectedMessage {
        let message = self.queues[id.0 % 2].remove(id.0 / 2);
        self.stop_awaiting(&message.arrival, id);
        self.peers[message.arrival.peer].growing.take_if(|growing| *growing == id);
        message
    }

    pub fn discard(&mut self, common: &mut Common, id: MessageId) {
        let message = self.remove(id);
        self.budget.refund(common, message.arrival.peer, message.bytes);
    }

    #[inline]
    fn stop_awaiting(&mut self, arrival: &Arrival, MessageId(id): MessageId) {
        if arrival.awaits_match() {
            self.links[0].remove(&mut self.awaiting, id);
            self.links[1].remove(&mut self.peers[arrival.peer].awaiting, id);
            self.by_handle.remove((arrival.peer, arrival.answer), id);
            self.peers[arrival.peer].awaiting_count -= 1;
        }
    }

    /// Notes that a message's sender waits for no answer any more.
    fn forget_sender(&mut self, id: MessageId) -> &mut UnexpectedMessage {
        let arrival = self.get(id).arrival;
        self.stop_awaiting(&arrival, id);
        self.get(id).arrival.answer = None;
        self.get(id)
    }

    /// The message whose sender waits for its match under this handle.
    pub fn find_awaiting(&mut self, peer: PeerId, handle: Handle) -> Option<MessageId> {
        let all = self.links[0].iter(self.awaiting).map(|id| {
            let arrival = &self.queues[id % 2].get(id / 2).arrival;
            ((arrival.peer, arrival.answer), id)
        });
        self.by_handle.find(&(peer, Some(handle)), all).next().map(MessageId)
    }

    /// A message that a receive has met or a peek has claimed is past cancelling, and is answered as usual.
    pub fn on_cancel(&mut self, common: &mut Common, peer: PeerId, handle: Handle) {
        if let Some(id) = self.find_awaiting(peer, handle).filter(|&id| !self.is_claimed(id)) {
            self.discard(common, id);
            common.outbox.answer(peer, Some(handle), Err(Error::FI_ECANCELED), None);
        }
    }

    /// Gives a rendezvous its data, from a sender that is closing.
    pub fn fill(&mut self, common: &mut Common, id: MessageId, data: View) -> Taken {
        let arrival = &self.get(id).arrival;
        if arrival.len != data.len() || !arrival.is_offer() {
            return Err(Untaken::Violation);
        }
        self.grow(common, id, data.len())?;
        let message = self.forget_sender(id);
        message.arrival.flags &= !wire::OFFER;
        message.bytes.clear();
        data.append_to(&mut message.bytes);
        Ok(())
    }

    /// The rest of the peer's last message will never come.
    pub fn lose_growing(&mut self, peer: PeerId, cause: Error) {
        self.peers[peer].growing.take().into_iter().for_each(|id| self.forget_sender(id).lost = Some(cause));
    }

    /// Follows the end of all that a peer had begun. Its whole messages stay.
    pub fn abandon(&mut self, common: &mut Common, peer: PeerId, cause: Error) {
        while let Some(id) = self.peers[peer].growing.take().or(self.peers[peer].awaiting.first().map(MessageId)) {
            let message = self.forget_sender(id);
            if !message.is_whole() {
                // A cancelled message was never sent. The receive for a dead peer's has to end rather than hang.
                message.lost = Some(cause);
                if cause == Error::FI_ECANCELED && !self.is_claimed(id) {
                    self.discard(common, id);
                }
            }
        }
    }
}
