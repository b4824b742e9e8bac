//! The copies that peers make in this process, and waiting for those that touch memory which is being given back.

use super::{
    Shm,
    channel::GATE,
    claims::Help,
    doorbell::{self, VISITS},
    gate,
    link::ShmLink,
};
use crate::{base::PeerId, transport::PeerCopy};

impl ShmLink {
    /// Whether the peer is copying in our memory, other than for a move that is in progress.
    pub(super) fn is_visited(&self) -> bool {
        gate::current_visit(&self.channel, GATE).is_some()
            || self.copies.abandoned.iter().any(|dropped| dropped.driver.help(&self.channel) == Help::Copying)
    }

    /// After taking granted buffers back: the visit that may still be in one of them.
    pub(super) fn visit_to_buffers(&self) -> Option<u64> {
        gate::current_visit(&self.channel, GATE)
            .filter(|_| self.copies.may_be_entered && gate::regions(&self.channel, GATE).next().is_none())
    }

    /// After taking granted buffers back: waits for a peer that is copying in one of them.
    pub(super) fn wait_for_buffers(&self) {
        if let Some(mark) = self.visit_to_buffers() {
            self.handles.wait_until(|| gate::has_ended(&self.channel, GATE, mark));
        }
    }

    fn add_visits(&mut self, key: u64, visits: &mut Vec<PeerCopy>) {
        if let Some(mark) = gate::current_visit(&self.channel, GATE)
            && gate::regions(&self.channel, GATE).any(|visited| visited == key)
        {
            let (channel, handles) = (self.channel.clone(), self.handles.clone());
            visits.push(Box::new(move || handles.wait_until(|| gate::has_ended(&channel, GATE, mark))));
        }
        self.copies.abandoned.retain(|dropped| dropped.driver.help(&self.channel) == Help::Copying);
        for dropped in &mut self.copies.abandoned {
            if std::mem::replace(&mut dropped.awaited, dropped.spans_regions) {
                let (channel, handles, driver) = (self.channel.clone(), self.handles.clone(), dropped.driver.clone());
                visits.push(Box::new(move || handles.wait_until(|| driver.help(&channel) != Help::Copying)));
            }
        }
    }
}

impl Shm {
    /// For a close: lets no peer start another chunk, and says whether any is still in the middle of one. After
    /// `false`, a drop does not wait. No poll may follow.
    pub fn shut_out_peers(&mut self) -> bool {
        let mut is_visited = false;
        for peer in self.links.peers() {
            is_visited |= self.without_loans(peer).is_some_and(ShmLink::shut_out);
        }
        self.ended_links.iter_mut().fold(is_visited, |is_visited, link| is_visited | link.shut_out())
    }

    /// The peers' copies that may still be in a region which has been taken out of the table.
    pub fn take_visits(&mut self, key: u64) -> Vec<PeerCopy> {
        let mut visits = Vec::new();
        if self.poller.is_inherited() {
            return visits;
        }
        // A visitor rings before it reads the table, so it is heard here or finds the region gone.
        doorbell::settle_requests(&self.bell);
        VISITS.answer(&self.bell, self.links.slots(), |index| self.pending.visitors.insert(PeerId(index as u32)));
        self.pending.visitors.retain(|peer| {
            self.links.get_mut(peer).is_some_and(|link| {
                link.add_visits(key, &mut visits);
                link.is_visited()
            })
        });
        self.ended_links.iter_mut().for_each(|link| link.add_visits(key, &mut visits));
        visits
    }
}
