//! The copies that peers make in this process, and waiting for those that touch memory which is being given back.

use super::{
    Shm,
    channel::{Channel, GATE},
    claims::{Driver, Help},
    doorbell::{self, VISITS},
    gate,
    link::Link,
    ties::Ties,
};
use crate::base::PeerId;

/// A move that we have dropped, one chunk of which its helper was still copying.
pub struct Abandoned {
    pub driver: Driver,
    pub counter: usize,
    /// Whether the next close of a region has to wait for it: the close that dropped it, or any if it spans several.
    pub awaited: bool,
    pub spans_regions: bool,
}

enum Copying {
    /// The peer drives it, and this is its mark in the gate.
    Visit(u64),
    Help(Driver),
}

/// Copies that peers are making in this process. It borrows nothing, so it can be waited for with no lock held.
#[derive(Default)]
pub struct Visits(Vec<(Channel, Ties, Copying)>);

impl Visits {
    /// Returns when each copy has ended, or its peer has.
    pub fn wait(self) {
        for (channel, ties, copying) in self.0 {
            ties.wait_until(|| match &copying {
                Copying::Visit(mark) => gate::has_ended(&channel, GATE, *mark),
                Copying::Help(driver) => driver.help(&channel) != Help::Copying,
            });
        }
    }
}

impl Link {
    /// Whether the peer is copying in our memory, other than for a move that is in progress.
    pub(super) fn is_visited(&self) -> bool {
        gate::current_visit(&self.channel, GATE).is_some()
            || self.copies.abandoned.iter().any(|dropped| dropped.driver.help(&self.channel) == Help::Copying)
    }

    /// After taking exposed buffers back: the visit that may still be in one of them.
    pub(super) fn visit_to_buffers(&self) -> Option<u64> {
        gate::current_visit(&self.channel, GATE)
            .filter(|_| self.copies.may_be_entered && gate::regions(&self.channel, GATE).next().is_none())
    }

    /// After taking exposed buffers back: waits for a peer that is copying in one of them.
    pub(super) fn wait_for_buffers(&self) {
        if let Some(mark) = self.visit_to_buffers() {
            self.ties.wait_until(|| gate::has_ended(&self.channel, GATE, mark));
        }
    }

    fn add_visits(&mut self, key: u64, visits: &mut Visits) {
        let mut add = |copying| visits.0.push((self.channel.clone(), self.ties.clone(), copying));
        if let Some(mark) = gate::current_visit(&self.channel, GATE)
            && gate::regions(&self.channel, GATE).any(|visited| visited == key)
        {
            add(Copying::Visit(mark));
        }
        self.copies.abandoned.retain(|dropped| dropped.driver.help(&self.channel) == Help::Copying);
        for dropped in &mut self.copies.abandoned {
            if std::mem::replace(&mut dropped.awaited, dropped.spans_regions) {
                add(Copying::Help(dropped.driver.clone()));
            }
        }
    }
}

impl Shm {
    /// Lets the peer start no further chunk in what is exposed to it, and says whether it is still in the middle of
    /// one. After `false`, a revocation or the link's end does not wait for those buffers. Transfers that are left to
    /// go on do so in records.
    pub fn withdraw_exposed(&mut self, peer: PeerId) -> bool {
        self.links.get_mut(peer).is_some_and(Link::withdraw_exposed)
    }

    /// The same for the peer's help with the moves whose tokens are `wanted`, until the next poll.
    pub fn withdraw_help(&mut self, peer: PeerId, wanted: impl Fn(u64) -> bool) -> bool {
        self.links.get_mut(peer).is_some_and(|link| link.withdraw_help(wanted))
    }

    /// For a close: lets no peer start another chunk, and says whether any is still in the middle of one. After
    /// `false`, a drop does not wait. No poll may follow.
    pub fn shut_out_peers(&mut self) -> bool {
        let mut is_visited = false;
        for peer in self.links.peers() {
            is_visited |= self.links.get_mut(peer).is_some_and(Link::shut_out);
        }
        self.departed.iter_mut().fold(is_visited, |is_visited, link| is_visited | link.shut_out())
    }

    /// The peers' copies that may still be in a region which has been taken out of the table.
    pub fn take_visits(&mut self, key: u64) -> Visits {
        let mut visits = Visits::default();
        if self.poller.is_inherited() {
            return visits;
        }
        // A visitor rings before it reads the table, so it is heard here or finds the region gone.
        doorbell::settle_requests(&self.bell);
        VISITS.answer(&self.bell, self.links.slots(), |index| self.agenda.visitors.insert(PeerId(index as u32)));
        self.agenda.visitors.retain(|peer| {
            self.links.get_mut(peer).is_some_and(|link| {
                link.add_visits(key, &mut visits);
                link.is_visited()
            })
        });
        self.departed.iter_mut().for_each(|link| link.add_visits(key, &mut visits));
        visits
    }
}
