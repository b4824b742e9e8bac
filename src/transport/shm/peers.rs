//! Collections by peer number, with which no call has to walk over idle peers.

use super::link::ShmLink;
use crate::base::PeerId;

/// The links, by peer number.
#[derive(Default)]
pub struct LinkTable(Vec<Option<Box<ShmLink>>>);

impl LinkTable {
    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&ShmLink> {
        self.0.get(peer.index())?.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut ShmLink> {
        self.0.get_mut(peer.index())?.as_deref_mut()
    }

    pub fn insert(&mut self, peer: PeerId, link: Box<ShmLink>) {
        self.0.resize_with(self.0.len().max(peer.index() + 1), || None);
        self.0[peer.index()] = Some(link);
    }

    pub fn remove(&mut self, peer: PeerId) -> Option<Box<ShmLink>> {
        self.0.get_mut(peer.index())?.take()
    }

    pub fn slots(&self) -> usize {
        self.0.len()
    }

    /// Every number that may have a link.
    pub fn peers(&self) -> impl Iterator<Item = PeerId> + use<> {
        (0..self.0.len() as u32).map(PeerId)
    }
}

/// A set that takes constant time to change, and time for its members alone to walk.
#[derive(Default)]
pub struct PeerSet {
    members: Vec<PeerId>,
    /// By peer number: one more than the index in `members`, or zero.
    places: Vec<u32>,
}

impl PeerSet {
    #[inline]
    pub fn contains(&self, peer: PeerId) -> bool {
        self.places.get(peer.index()).is_some_and(|&place| place != 0)
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    #[inline]
    pub fn insert(&mut self, peer: PeerId) {
        if !self.contains(peer) {
            self.places.resize(self.places.len().max(peer.index() + 1), 0);
            self.members.push(peer);
            self.places[peer.index()] = self.members.len() as u32;
        }
    }

    pub fn remove(&mut self, peer: PeerId) {
        if self.contains(peer) {
            let place = std::mem::take(&mut self.places[peer.index()]);
            self.members.swap_remove(place as usize - 1);
            if let Some(moved) = self.members.get(place as usize - 1) {
                self.places[moved.index()] = place;
            }
        }
    }

    pub fn retain(&mut self, mut keep: impl FnMut(PeerId) -> bool) {
        for index in (0..self.members.len()).rev() {
            if !keep(self.members[index]) {
                self.remove(self.members[index]);
            }
        }
    }

    /// For a walk during which the set may change.
    pub fn to_vec(&self) -> Vec<PeerId> {
        self.members.clone()
    }
}

/// Defines [`PendingWork`], so that no set can be left out of `forget`.
macro_rules! pending_work {
    ($($(#[$doc:meta])* $set:ident,)*) => {
        /// The links that have each kind of work, for the timer, a tick of the clock, or going to sleep.
        #[derive(Default)]
        pub struct PendingWork {
            $($(#[$doc])* pub $set: PeerSet,)*
        }

        impl PendingWork {
            pub fn forget(&mut self, peer: PeerId) {
                $(self.$set.remove(peer);)*
            }
        }
    };
}

pending_work! {
    /// Our greeting has yet to go.
    ungreeted,
    /// The peer has no standing request to wake us, or may have used it.
    unarmed,
    /// A send has found no room.
    blocked,
    /// The next record cannot be taken yet, for want of memory or descriptors.
    deferred,
    /// They may hold buffers of our pools.
    leasing,
    /// Their overflow areas hold pages.
    overflowing,
    /// The peer may be copying in one of our regions.
    visitors,
    /// We may have mapped memory that the peer has allocated.
    retiring,
    /// They hold permits to pass descriptors, or wait for one.
    passing,
    /// Our greeting waits for a permit, or for the peer's answer.
    unpermitted,
    /// An answer or a request found the socket full.
    owing,
    /// The kernel has no descriptor for the peer's process.
    unwatched,
}
