//! Unexpected messages: keeping one, and what can happen to it before a receive takes it.

use super::{
    Core,
    arrive::Arrival,
    handles::Handle,
    matching::Label,
    outbox::Reply,
    peers::Partial,
    wire::{self, Taken, Untaken},
};
use crate::{
    base::{Error, LazyIndex, List, ListNodes, PeerId},
    mem::View,
    transport::Record,
};

/// An unexpected message.
pub struct Kept {
    pub arrival: Arrival,
    /// As much as has come; for an offer, the words of what is granted.
    pub bytes: Vec<u8>,
    /// Why the rest will never come.
    pub lost: Option<Error>,
}

impl Kept {
    pub fn is_whole(&self) -> bool {
        !self.arrival.is_offer() && self.bytes.len() == self.arrival.len
    }
}

/// The unexpected messages whose senders wait for their match. Its slots are those of [`place`].
#[derive(Default)]
pub struct Awaiting {
    all: List,
    links: ListNodes,
    /// For each peer's own list.
    peer_links: ListNodes,
    by_handle: LazyIndex<(PeerId, Option<Handle>)>,
}

/// One number for a class and a slot in it.
fn place(class: usize, slot: usize) -> usize {
    2 * slot + class
}

impl Core {
    /// `data` is the message's first bytes, or for an offer the words of what is granted.
    pub(super) fn keep(&mut self, arrival: &Arrival, label: Label, data: View) -> Taken {
        let (peer, class) = (arrival.peer, arrival.class());
        // The rest is allocated as it comes, so that a false length costs nothing.
        let len = if arrival.is_offer() { data.len() } else { arrival.len.min(1 << 20).max(data.len()) };
        let mut bytes = self.can_keep(len).then(|| self.budget.buffer(len)).flatten().ok_or(Untaken::NoMemory)?;
        if !arrival.is_offer() && self.ignores_hold(peer, arrival.len) {
            return Err(Untaken::Nonsense);
        }
        data.append_to(&mut bytes);
        self.charge(peer, bytes.capacity());
        let slot = self.classes[class].unexpected.push(label, Kept { arrival: *arrival, bytes, lost: None });
        if let Some(to) = arrival.answer.filter(|_| arrival.awaits_match()) {
            let (awaiting, state) = (&mut self.awaiting, &mut self.peers[peer]);
            awaiting.links.push(&mut awaiting.all, place(class, slot));
            awaiting.peer_links.push(&mut state.awaiting, place(class, slot));
            awaiting.by_handle.add((peer, arrival.answer), place(class, slot));
            state.awaiting_count += 1;
            if arrival.flags & wire::ACKNOWLEDGE != 0 {
                self.reply(peer, Reply::Unexpected { to });
            }
        }
        if !arrival.is_offer() && (data.len() < arrival.len || arrival.answer.is_some()) {
            self.peers[peer].traffic.partial = Some(Partial::Unexpected { class, slot });
            self.extend_unexpected(class, slot, data.slice(0, 0))?;
        }
        Ok(())
    }

    pub(super) fn extend_unexpected(&mut self, class: usize, slot: usize, data: View) -> Taken {
        let Kept { arrival, bytes, .. } = self.classes[class].unexpected.get(slot);
        let (peer, before, needed) = (arrival.peer, bytes.capacity(), bytes.len() + data.len());
        if needed > arrival.len {
            return Err(Untaken::Nonsense);
        } else if needed > before {
            let wanted = arrival.len.min(needed.max(2 * before));
            self.grow_kept(class, slot, wanted)?;
        }
        let kept = self.classes[class].unexpected.get_mut(slot);
        data.append_to(&mut kept.bytes);
        if kept.is_whole() {
            let awaits_match = kept.arrival.awaits_match();
            let answer = kept.arrival.answer.take_if(|_| !awaits_match);
            self.peers[peer].traffic.partial = None;
            self.answer(peer, answer, Ok(()), None);
            self.peers.note_end(peer);
        }
        Ok(())
    }

    fn grow_kept(&mut self, class: usize, slot: usize, capacity: usize) -> Taken {
        let before = self.classes[class].unexpected.get(slot).bytes.capacity();
        let is_allowed = self.can_keep(capacity.saturating_sub(before));
        let Kept { arrival, bytes, .. } = self.classes[class].unexpected.get_mut(slot);
        if !is_allowed || bytes.try_reserve_exact(capacity.saturating_sub(bytes.len())).is_err() {
            return Err(Untaken::NoMemory);
        }
        let (peer, grown) = (arrival.peer, bytes.capacity() - before);
        self.charge_more(peer, grown);
        Ok(())
    }

    /// Takes a message out of the unexpected ones. Its bytes are still to be refunded.
    #[inline]
    pub(super) fn remove_kept(&mut self, class: usize, slot: usize) -> Kept {
        let kept = self.classes[class].unexpected.remove(slot);
        self.stop_awaiting(&kept.arrival, slot);
        if !kept.is_whole() {
            let this = |partial: &mut Partial| matches!(*partial, Partial::Unexpected { class: c, slot: s } if (c, s) == (class, slot));
            self.peers[kept.arrival.peer].traffic.partial.take_if(this);
        }
        kept
    }

    #[inline]
    fn stop_awaiting(&mut self, arrival: &Arrival, slot: usize) {
        if arrival.answer.is_some() && arrival.awaits_match() {
            let (awaiting, state, place) =
                (&mut self.awaiting, &mut self.peers[arrival.peer], place(arrival.class(), slot));
            awaiting.links.remove(&mut awaiting.all, place);
            awaiting.peer_links.remove(&mut state.awaiting, place);
            awaiting.by_handle.remove((arrival.peer, arrival.answer), place);
            state.awaiting_count -= 1;
        }
    }

    /// Notes that a message's sender waits for no answer any more.
    fn forget_sender(&mut self, class: usize, slot: usize) -> &mut Kept {
        let arrival = self.classes[class].unexpected.get(slot).arrival;
        self.stop_awaiting(&arrival, slot);
        let kept = self.classes[class].unexpected.get_mut(slot);
        kept.arrival.answer = None;
        kept
    }

    /// The class and the slot of a message whose sender waits for its match.
    fn find_awaiting(&mut self, peer: PeerId, handle: Handle) -> Option<(usize, usize)> {
        let Awaiting { all, links, by_handle, .. } = &mut self.awaiting;
        let all = links.iter(*all).map(|place| {
            let arrival = &self.classes[place % 2].unexpected.get(place / 2).arrival;
            ((arrival.peer, arrival.answer), place)
        });
        by_handle.find(&(peer, Some(handle)), all).next().map(|place| (place % 2, place / 2))
    }

    /// A message that a receive has met or a peek has claimed is past cancelling, and is answered as usual.
    pub(super) fn on_cancel(&mut self, peer: PeerId, handle: Handle) {
        if let Some((class, slot)) = self.find_awaiting(peer, handle)
            && !self.classes[class].unexpected.is_withdrawn(slot)
        {
            let kept = self.remove_kept(class, slot);
            self.refund(peer, kept.bytes);
            self.answer(peer, Some(handle), Err(Error::FI_ECANCELED), None);
        }
    }

    pub(super) fn on_fill(&mut self, peer: PeerId, record: &Record) -> Taken {
        let (handle, data) = (record.header.words[0], record.payload);
        let Some((class, slot)) = self.find_awaiting(peer, handle) else {
            self.fill_transfer(peer, handle, data);
            return Ok(());
        };
        let arrival = &self.classes[class].unexpected.get(slot).arrival;
        if arrival.len != data.len() || !arrival.is_offer() {
            return Err(Untaken::Nonsense);
        }
        self.grow_kept(class, slot, data.len())?;
        let kept = self.forget_sender(class, slot);
        kept.arrival.flags &= !wire::OFFER;
        kept.bytes.clear();
        data.append_to(&mut kept.bytes);
        Ok(())
    }

    /// Follows the end of all that a peer had begun. Its whole messages stay.
    pub(super) fn abandon_kept(&mut self, peer: PeerId, cause: Error) {
        if let Some(Partial::Unexpected { class, slot }) = self.peers[peer].traffic.partial.take() {
            self.abandon(class, slot, cause);
        }
        while let Some(place) = self.peers[peer].awaiting.first() {
            self.abandon(place % 2, place / 2, cause);
        }
    }

    fn abandon(&mut self, class: usize, slot: usize, cause: Error) {
        let claimed = self.classes[class].unexpected.is_withdrawn(slot);
        let kept = self.forget_sender(class, slot);
        if kept.is_whole() {
            return;
        }
        // A cancelled message was never sent. The receive for a dead peer's has to end rather than hang.
        kept.lost = Some(cause);
        if cause == Error::FI_ECANCELED && !claimed {
            let kept = self.remove_kept(class, slot);
            self.refund(kept.arrival.peer, kept.bytes);
        }
    }
}
