//! The copies that peers make in this process, and waiting for those that touch memory which is being given back.

use super::{
    Shm,
    channel::GATE,
    claims::Help,
    copies::{Abandoned, Job, Share},
    doorbell::{self, VISITS},
    gate,
    link::ShmLink,
};
use crate::{
    base::PeerId,
    transport::{PeerCopy, Withdraw},
};

impl ShmLink {
    /// Whether the peer is copying in our memory, other than for a move that is in progress.
    pub(super) fn is_visited(&self) -> bool {
        gate::current_visit(&self.channel, GATE).is_some()
            || self.copies.abandoned.iter().any(|dropped| dropped.driver.help(&self.channel) == Help::Copying)
    }

    /// After taking granted buffers back: the visit that may still be in one of them.
    fn visit_to_buffers(&self) -> Option<u64> {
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

impl Withdraw for Shm {
    fn withdraw_granted(&mut self, peer: PeerId) -> bool {
        let Some(link) = self.without_loans(peer).filter(|link| link.copies.may_be_entered) else { return false };
        link.begin_epoch();
        link.copies.may_be_entered = link.visit_to_buffers().is_some() && link.handles.is_there();
        link.copies.may_be_entered
    }

    fn withdraw_help(&mut self, peer: PeerId, wanted: &dyn Fn(u64) -> bool) -> bool {
        self.links.get_mut(peer).is_some_and(|link| link.withdraw_help(wanted))
    }

    fn withdraw_all(&mut self) -> bool {
        let links = self.links.peers().filter_map(|peer| self.links.get(peer));
        links.for_each(|link| gate::set_epoch(&link.channel, GATE, gate::SHUT));
        self.fence_visitors();
        let mut is_visited = false;
        for peer in self.links.peers() {
            is_visited |= self.without_loans(peer).is_some_and(ShmLink::shut_out);
        }
        self.ended_links.iter_mut().fold(is_visited, |is_visited, link| is_visited | link.shut_out())
    }

    fn abandon_move(&mut self, peer: PeerId, token: u64) {
        let Some(link) = self.links.get_mut(peer) else { return };
        if let Some(Job { share: Share::Shared(mut driver, counter), work, .. }) = link.take_job(token) {
            driver.claim(&link.channel, u32::MAX);
            let spans_regions = !work.local.iovs().is_contiguous();
            link.copies.abandoned.push(Abandoned { driver, counter, awaited: true, spans_regions });
        }
        self.pending.visitors.insert(peer);
    }

    fn copies_in_region(&mut self, key: u64) -> Vec<PeerCopy> {
        let mut visits = Vec::new();
        if self.poller.is_inherited() {
            return visits;
        }
        // A visitor rings before it reads the table, so it is heard here or finds the region gone.
        doorbell::settle_requests(&self.bell);
        VISITS.answer(&self.bell, self.links.slots(), |index| self.pending.visitors.insert(PeerId(index as u32)));
        self.fence_visitors();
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
