//! Who the peers are: how an `fi_addr_t` or an address leads to a [`PeerId`], and how each peer's link stands.

use std::{hash::BuildHasher, sync::Arc};

use hashbrown::{HashMap, HashSet};

use crate::{
    base::{Address, Error, Identity, PeerId, Place, Result, Secret},
    domain::{AddressVector, NO_ADDRESS},
};

/// Peers below this number are never swept.
const FIRST_SWEEP: usize = 64;
/// Places in the table of peers that have been swept after their end.
const REMEMBERED: usize = 4096;

/// A value for each peer.
#[derive(Default)]
pub struct PerPeer<T>(Vec<T>);

impl<T: Default> PerPeer<T> {
    /// Gives a new peer its value.
    pub fn reset(&mut self, peer: PeerId) {
        self.0.resize_with(self.0.len().max(peer.index() + 1), T::default);
        self[peer] = T::default();
    }

    /// `None` for `PeerId::ANY`.
    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut T> {
        self.0.get_mut(peer.index())
    }
}

impl<T> std::ops::Index<PeerId> for PerPeer<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, peer: PeerId) -> &T {
        &self.0[peer.index()]
    }
}

impl<T> std::ops::IndexMut<PeerId> for PerPeer<T> {
    #[inline(always)]
    fn index_mut(&mut self, peer: PeerId) -> &mut T {
        &mut self.0[peer.index()]
    }
}

#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub enum LinkState {
    #[default]
    None,
    /// Up, or on its way.
    Made,
    /// The next operation dials again.
    Failed(Error),
}

#[derive(Default)]
pub struct Peer {
    pub link: LinkState,
    /// Its `fi_addr_t`, once that is known.
    pub source: Option<u64>,
    /// For a context of a scalable endpoint but the first, the first: receives name that one.
    origin: Option<PeerId>,
    /// Whether a link to it has been up. If so, it is not waited for when it is not there.
    pub was_there: bool,
    /// How many of its links have failed.
    pub failures: u64,
    /// Its address has been removed, so its link goes once that is idle.
    pub is_unwanted: bool,
    /// Something outside the engine has waited on it since the transport last asked.
    is_watched: bool,
    pub address: Address,
    /// The address vector's count of insertions when the link began.
    linked_at: u64,
    /// The same count from when we learnt its secret, if it has one.
    secret_at: Option<u64>,
}

impl Peer {
    #[inline]
    pub fn is_linked(&self) -> bool {
        self.link == LinkState::Made
    }
}

/// The table of peers. Others can read a [`Peer`] by indexing, and change it only through the methods here.
pub struct Peers {
    /// By `fi_addr_t`. `PeerId::ANY` is an entry that has not been used yet.
    by_fi_addr: Vec<PeerId>,
    /// The same for each receive context but the first, and where an `fi_addr_t` has that.
    by_context: Vec<Vec<PeerId>>,
    context_shift: u32,
    all: PerPeer<Peer>,
    known: HashMap<Identity, PeerId>,
    /// The peers that are new or swept, and so need fresh state in the rest of the engine.
    fresh: Vec<PeerId>,
    /// The highest context among them.
    last_context: u8,
    /// Hashes of swept peers that were there once. A later one may take the place of an earlier.
    gone: Vec<u64>,
    free: Vec<PeerId>,
    sweep_at: usize,
    addresses: Arc<AddressVector>,
}

impl Default for Peers {
    fn default() -> Self {
        let (by_fi_addr, by_context, all, known, fresh, last_context, gone, free) = Default::default();
        let (context_shift, sweep_at, addresses) = (63, FIRST_SWEEP, Arc::new(AddressVector::new(Place::default())));
        Self { by_fi_addr, by_context, context_shift, all, known, fresh, last_context, gone, free, sweep_at, addresses }
    }
}

impl std::ops::Index<PeerId> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, peer: PeerId) -> &Peer {
        &self.all[peer]
    }
}

impl Peers {
    pub fn enable(&mut self, addresses: Arc<AddressVector>) {
        self.context_shift = 64 - addresses.options.context_bits.max(1);
        self.addresses = addresses;
    }

    pub fn ids(&self) -> impl ExactSizeIterator<Item = PeerId> + use<> {
        (0..self.all.0.len() as u32).map(PeerId)
    }

    /// The peer behind an entry that has been used before, and otherwise `PeerId::ANY`.
    #[inline(always)]
    pub fn cached(&self, fi_addr: u64) -> PeerId {
        let of_context = || {
            crate::base::cold_path();
            let context = fi_addr >> self.context_shift;
            self.by_context.get(context as usize)?.get((fi_addr ^ context << self.context_shift) as usize).copied()
        };
        self.by_fi_addr.get(fi_addr as usize).copied().or_else(of_context).unwrap_or(PeerId::ANY)
    }

    /// As [`Self::cached`], unless the `fi_addr_t` names a receive context.
    #[inline(always)]
    pub fn cached_origin(&self, fi_addr: u64) -> Option<PeerId> {
        self.by_fi_addr.get(fi_addr as usize).copied().filter(|&peer| peer != PeerId::ANY)
    }

    /// The peer as receives name it.
    #[inline]
    pub fn origin(&self, peer: PeerId) -> PeerId {
        self[peer].origin.unwrap_or(peer)
    }

    /// The peer's place in the address vector.
    pub fn entry(&self, peer: PeerId) -> Option<u64> {
        self.addresses.find_origin(&self[peer].address)
    }

    /// Finds the peer behind an entry, and says whether the entry is younger than its link, and so may mean
    /// a new owner of the name.
    pub fn resolve(&mut self, fi_addr: u64) -> Result<(PeerId, bool)> {
        let entry = self.addresses.get(fi_addr)?;
        let peer = self.find_or_add(&entry.address);
        let (at, context) = (self.addresses.index_of(fi_addr) as usize, usize::from(entry.address.context));
        self.by_context.resize(self.by_context.len().max(context + 1), Vec::new());
        let cache = if at as u64 == fi_addr { &mut self.by_fi_addr } else { &mut self.by_context[context] };
        cache.resize(cache.len().max(at + 1), PeerId::ANY);
        cache[at] = peer;
        // Several entries may name the peer. One that is older, or has no secret, does not take the secret away.
        let (known, mut address) = (&mut self.all[peer], entry.address);
        match known.secret_at {
            Some(at) if entry.insertion <= at || address.secret == Secret::NONE => {
                address.secret = known.address.secret
            }
            _ => known.secret_at = (address.secret != Secret::NONE).then_some(entry.insertion),
        }
        (known.address, known.is_unwanted) = (address, false);
        Ok((peer, entry.insertion > self[peer].linked_at))
    }

    /// Drops what is remembered of an entry that has changed or is being removed, and names the links left unwanted.
    pub fn forget(&mut self, index: u64, mut unwanted: impl FnMut(PeerId)) {
        for cache in self.by_context.iter_mut().chain([&mut self.by_fi_addr]) {
            cache.get_mut(index as usize).into_iter().for_each(|peer| *peer = PeerId::ANY);
        }
        let Some(address) = self.addresses.last_address(index) else { return };
        let is_removed = self.addresses.find_origin(&address).is_none();
        for context in 0..=self.last_context {
            let Some(&peer) = self.known.get(&Address { context, ..address }.identity(self.addresses.here)) else {
                continue;
            };
            self.all[peer].source = None;
            self.all[peer].secret_at.take_if(|_| is_removed);
            if is_removed && self[peer].is_linked() {
                self.all[peer].is_unwanted = true;
                unwanted(peer);
            }
        }
    }

    /// For an address that the peer itself has given.
    pub fn identify(&mut self, address: &Address) -> PeerId {
        let peer = self.find_or_add(address);
        // The name may have a new owner.
        self.all[peer].address.secret = address.secret;
        self.all[peer].secret_at = (address.secret != Secret::NONE).then(|| self.addresses.insertions());
        peer
    }

    fn find_or_add(&mut self, address: &Address) -> PeerId {
        let identity = address.identity(self.addresses.here);
        if let Some(&peer) = self.known.get(&identity) {
            return peer;
        }
        let origin = (address.context != 0).then(|| self.find_or_add(&Address { context: 0, ..*address }));
        let peer = self.free.pop().unwrap_or(PeerId(self.all.0.len() as u32));
        let hash = self.known.hasher().hash_one(identity);
        let was_there = self.gone.get(hash as usize % REMEMBERED) == Some(&hash);
        self.all.reset(peer);
        self.all[peer] = Peer { address: *address, origin, was_there, ..Peer::default() };
        self.last_context = self.last_context.max(address.context);
        self.known.insert(identity, peer);
        self.fresh.push(peer);
        peer
    }

    /// Follows [`Self::identify`], [`Self::resolve`] and [`Self::sweep`].
    pub fn next_fresh(&mut self) -> Option<PeerId> {
        self.fresh.pop()
    }

    pub fn note_link(&mut self, peer: PeerId) {
        (self.all[peer].link, self.all[peer].linked_at) = (LinkState::Made, self.addresses.insertions());
    }

    /// The transport has ended the link with `error`, which the application knows as `cause`.
    pub fn note_failure(&mut self, peer: PeerId, error: Error, cause: Error) {
        let state = &mut self.all[peer];
        state.was_there |= matches!(error, Error::FI_ECONNRESET | Error::FI_EIO);
        state.link = if error == Error::FI_ECANCELED { LinkState::None } else { LinkState::Failed(cause) };
        (state.failures, state.is_unwanted) = (state.failures + 1, false);
    }

    pub fn note_retirement(&mut self, peer: PeerId) {
        let state = &mut self.all[peer];
        (state.link, state.was_there, state.is_unwanted) = (LinkState::None, true, false);
    }

    /// Gives the old value.
    pub fn set_watched(&mut self, peer: PeerId, watched: bool) -> bool {
        std::mem::replace(&mut self.all[peer].is_watched, watched)
    }

    pub fn set_unwanted(&mut self, peer: PeerId, unwanted: bool) {
        self.all[peer].is_unwanted = unwanted;
    }

    #[inline(always)]
    pub fn source(&mut self, peer: PeerId) -> u64 {
        self[peer].source.unwrap_or_else(|| self.find_source(peer))
    }

    #[inline(never)]
    fn find_source(&mut self, peer: PeerId) -> u64 {
        self.all[peer].source = self.entry(peer).map(|index| self.addresses.source(index));
        self[peer].source.unwrap_or(NO_ADDRESS)
    }

    #[inline]
    pub fn wants_sweep(&self) -> bool {
        self.known.len() >= self.sweep_at
    }

    /// Forgets the peers that have no link and that nothing names, so that passing clients leave nothing behind.
    pub fn sweep(&mut self, awaited: impl Iterator<Item = PeerId>, is_in_use: impl Fn(PeerId) -> bool) {
        let cached = self.by_fi_addr.iter().chain(self.by_context.iter().flatten()).copied();
        let (origins, mut steps) = (self.all.0.iter().filter_map(|peer| peer.origin), 0);
        let named: HashSet<PeerId> = awaited.chain(cached).chain(origins).inspect(|_| steps += 1).collect();
        let hasher = self.known.hasher().clone();
        self.known.retain(|identity, &mut peer| {
            let in_use = self.all[peer].is_linked() || is_in_use(peer) || named.contains(&peer);
            let stays = in_use || self.addresses.find(identity).is_some();
            if !stays {
                if std::mem::take(&mut self.all[peer]).was_there {
                    let hash = hasher.hash_one(identity);
                    self.gone.resize(REMEMBERED, 0);
                    self.gone[hash as usize % REMEMBERED] = hash;
                }
                self.free.push(peer);
                self.fresh.push(peer);
            }
            stays
        });
        // Enough new peers come before the next sweep for each to pay only a few of its steps.
        self.sweep_at = FIRST_SWEEP.max(2 * self.known.len()).max(steps / 8);
    }
}
