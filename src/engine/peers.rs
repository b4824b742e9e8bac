//! What the engine knows of each peer, and how an `fi_addr_t` or an address leads to one.

use std::{collections::VecDeque, hash::BuildHasher, sync::Arc};

use hashbrown::{HashMap, HashSet};

use super::{departed::UnackedSend, gets::ShortRead, handles::Handle, ordering::InFlight, outbox::Reply};
use crate::{
    base::{
        Address, Error, Fifo, Identity, List, PeerId, Place, Result, RmaIovs,
        limits::{INJECT_SIZE, TRANSMIT_QUEUE_SIZE, WAITING_OPERATIONS},
    },
    domain::{AddressVector, NO_ADDRESS},
};

/// Peers below this number are never swept.
const FIRST_SWEEP: usize = 64;
/// Places in the table of peers that have been swept after their end.
const REMEMBERED: usize = 4096;

#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub enum Link {
    #[default]
    None,
    /// Up, or on its way.
    Made,
    /// The next operation dials again.
    Failed(Error),
}

/// Where the fragments of the peer's last send or write go.
#[derive(Clone, Copy)]
pub enum Partial {
    Transfer(Handle),
    Unexpected { class: usize, slot: usize },
}

/// All that ends when a link fails.
#[derive(Default)]
pub struct Traffic {
    pub in_flight: InFlight,
    /// Our operations that have records left to open with, in order. Handles of ended ones are skipped.
    pub backlog: VecDeque<Handle>,
    /// Short reads that have no answer yet. The first `listed_reads` are among the operations too.
    pub reads: Fifo<ShortRead>,
    pub listed_reads: usize,
    /// The requests of the last of them, which have yet to go. They are older than all in the backlog.
    pub gets: Vec<[u64; 3]>,
    pub replies: VecDeque<Reply>,
    /// The data in those that answer reads and atomics.
    pub reply_bytes: usize,
    /// Operations and transfers whose data goes out in records.
    pub streams: VecDeque<Handle>,
    /// Transfers that have yet to try a move.
    pub beginning: Vec<Handle>,
    pub releasing: Vec<RmaIovs>,
    /// Our operations that wait for a ticket of the transport's.
    pub unconfirmed: VecDeque<(u64, Handle)>,
    pub departed: Fifo<UnackedSend>,
    /// On a connection, our untagged and our tagged sends, which complete in this order.
    pub in_order: [VecDeque<Handle>; 2],
    pub partial: Option<Partial>,
    /// We have refused a write that wanted no answer.
    pub refused: bool,
    /// Whether the peer has been told to hold new messages back.
    pub told_to_hold: bool,
    /// An inject has been turned away while the link was coming up, so no entry will tell of a failure.
    pub deferred_inject: bool,
}

#[derive(Default)]
pub struct Peer {
    /// Linked, with nothing that a new operation has to wait behind.
    pub clear: bool,
    pub link: Link,
    busy: bool,
    /// Its `fi_addr_t`, once that is known.
    pub source: Option<u64>,
    /// For a context of a scalable endpoint but the first, the first: receives name that one.
    origin: Option<PeerId>,
    pub traffic: Traffic,

    /// Our operations to it that have not ended, and how many they are.
    pub operations: List,
    pub outstanding: usize,
    /// Those of them that count against `tx_attr.size`: all that need only the peer's progress, and no match.
    pub queued: usize,
    /// Its transfers, and how many they are.
    pub transfers: List,
    pub transfer_count: usize,
    /// Its unexpected messages for whose match it waits, and how many they are.
    pub awaiting: List,
    pub awaiting_count: usize,
    /// The memory that its unexpected messages take.
    pub kept: usize,
    /// While that is too much, what it has sent since it was told so.
    pub held: Option<usize>,

    /// Whether we have posted to it since the last local flush of all peers, and since the last remote one.
    unflushed: [bool; 2],
    /// Why sends or writes that had completed may never have arrived, until a remote flush has said so.
    pub lost_before_flush: Option<Error>,
    /// The same for writes, until a fenced operation has.
    pub lost_before_fence: Option<Error>,
    /// The error that the next inject is refused with.
    pub untold: Option<Error>,
    /// Whether a link to it has been up. If so, it is not waited for when it is not there.
    pub was_there: bool,
    pub failures: u64,
    /// Its address has been removed, so its link goes once that is idle.
    pub unwanted: bool,
    pub address: Address,
    /// The address vector's count of insertions when the link began.
    linked_at: u64,
}

impl Peer {
    /// Whether the peer has more outstanding than an honest one can, even just after it has cancelled a full queue.
    pub fn is_flooding(&self) -> bool {
        self.traffic.replies.len() + self.transfer_count + self.awaiting_count > 4 * WAITING_OPERATIONS
            || self.traffic.reply_bytes > 4 * TRANSMIT_QUEUE_SIZE * INJECT_SIZE
    }

    pub fn is_idle(&self) -> bool {
        let Traffic { replies, departed, reads, partial, .. } = &self.traffic;
        self.outstanding + self.transfer_count + self.awaiting_count + replies.len() + departed.len() + reads.len() == 0
            && partial.is_none()
    }

    /// Whether an operation that takes a short cut would be missed by a flush of all peers.
    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.unflushed != [true; 2]
    }

    pub fn needs_remote_flush(&self) -> bool {
        self.unflushed[1]
    }
}

pub struct Peers {
    /// By `fi_addr_t`. `PeerId::ANY` is an entry that has not been used yet.
    routes: Vec<PeerId>,
    /// The same for each receive context but the first, and where an `fi_addr_t` has that.
    context_routes: Vec<Vec<PeerId>>,
    context_shift: u32,
    all: Vec<Peer>,
    /// The peers that the outbox has work for.
    busy: Vec<PeerId>,
    /// The peers with each of [`Peer::unflushed`].
    unflushed: [Vec<PeerId>; 2],
    known: HashMap<Identity, PeerId>,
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
        Self {
            routes: Vec::new(),
            context_routes: Vec::new(),
            context_shift: 63,
            all: Vec::new(),
            busy: Vec::new(),
            unflushed: Default::default(),
            known: HashMap::new(),
            last_context: 0,
            gone: Vec::new(),
            free: Vec::new(),
            sweep_at: FIRST_SWEEP,
            addresses: Arc::new(AddressVector::new(Place::default())),
        }
    }
}

impl std::ops::Index<PeerId> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, peer: PeerId) -> &Peer {
        &self.all[peer.index()]
    }
}

impl std::ops::IndexMut<PeerId> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, peer: PeerId) -> &mut Peer {
        &mut self.all[peer.index()]
    }
}

impl Peers {
    pub fn enable(&mut self, addresses: Arc<AddressVector>) {
        self.context_shift = 64 - addresses.options.context_bits.max(1);
        self.addresses = addresses;
    }

    pub fn ids(&self) -> impl Iterator<Item = PeerId> + use<> {
        (0..self.all.len() as u32).map(PeerId)
    }

    /// The peer behind an entry that has been used before.
    #[inline(always)]
    pub fn routed(&self, index: u64) -> Option<PeerId> {
        self.routes.get(index as usize).copied().filter(|&peer| peer != PeerId::ANY)
    }

    #[inline(always)]
    fn slot(&self, address: u64) -> Option<PeerId> {
        let of_context = || {
            let context = address >> self.context_shift;
            self.context_routes.get(context as usize)?.get((address ^ context << self.context_shift) as usize).copied()
        };
        self.routes.get(address as usize).copied().or_else(of_context)
    }

    /// As [`Self::routed`], for an `fi_addr_t` that may name a receive context.
    #[inline(always)]
    pub fn routed_with_context(&self, address: u64) -> Option<PeerId> {
        self.slot(address).filter(|&peer| peer != PeerId::ANY)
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

    /// The peer behind an `fi_addr_t`, if an operation can go to it at once.
    #[inline(always)]
    pub fn clear_route(&mut self, index: u64) -> Option<(PeerId, &mut Traffic)> {
        let peer = self.slot(index)?;
        self.all.get_mut(peer.index()).filter(|state| state.clear).map(|state| (peer, &mut state.traffic))
    }

    /// Finds the peer behind an entry, and says whether the entry is younger than its link, and so may mean
    /// a new owner of the name.
    pub fn route(&mut self, index: u64) -> Result<(PeerId, bool)> {
        let entry = self.addresses.get(index)?;
        let peer = self.identify(&entry.address);
        let (at, context) = (self.addresses.index_of(index) as usize, usize::from(entry.address.context));
        self.context_routes.resize(self.context_routes.len().max(context + 1), Vec::new());
        let routes = if at as u64 == index { &mut self.routes } else { &mut self.context_routes[context] };
        routes.resize(routes.len().max(at + 1), PeerId::ANY);
        routes[at] = peer;
        (self[peer].address, self[peer].unwanted) = (entry.address, false);
        Ok((peer, entry.insertion > self[peer].linked_at))
    }

    /// Drops what is remembered of an entry that has changed or is being removed.
    pub fn unroute(&mut self, index: u64) {
        for routes in self.context_routes.iter_mut().chain([&mut self.routes]) {
            routes.get_mut(index as usize).into_iter().for_each(|route| *route = PeerId::ANY);
        }
        let Some(address) = self.addresses.last_address(index) else { return };
        let is_removed = self.addresses.find_origin(&address).is_none();
        for context in 0..=self.last_context {
            let Some(&peer) = self.known.get(&Address { context, ..address }.identity(self.addresses.here)) else {
                continue;
            };
            self[peer].source = None;
            if is_removed && self[peer].link == Link::Made {
                self[peer].unwanted = true;
                self.busy(peer);
            }
        }
    }

    pub fn identify(&mut self, address: &Address) -> PeerId {
        let identity = address.identity(self.addresses.here);
        if let Some(&peer) = self.known.get(&identity) {
            return peer;
        }
        let origin = (address.context != 0).then(|| self.identify(&Address { context: 0, ..*address }));
        let peer = self.free.pop().unwrap_or_else(|| {
            self.all.push(Peer::default());
            PeerId(self.all.len() as u32 - 1)
        });
        let hash = self.known.hasher().hash_one(identity);
        self[peer].was_there = self.gone.get(hash as usize % REMEMBERED) == Some(&hash);
        (self[peer].address, self[peer].origin) = (*address, origin);
        self.last_context = self.last_context.max(address.context);
        self.known.insert(identity, peer);
        peer
    }

    /// Has the next local or remote flush of all peers look at this one.
    #[inline]
    pub fn note_unflushed(&mut self, peer: PeerId, remote: bool) {
        if !std::mem::replace(&mut self[peer].unflushed[usize::from(remote)], true) {
            self.unflushed[usize::from(remote)].push(peer);
        }
    }

    /// The peers that a flush of all has to look at. Those that are `done` with are left out of the next of its kind.
    pub fn take_unflushed(&mut self, remote: bool, done: impl Fn(PeerId, &Peer) -> bool) -> Vec<PeerId> {
        let (list, all) = (&mut self.unflushed[usize::from(remote)], &mut self.all);
        let taken = list.clone();
        list.retain(|&peer| {
            let state = &mut all[peer.index()];
            let stays = !done(peer, state);
            state.unflushed[usize::from(remote)] = stays;
            state.clear &= stays;
            stays
        });
        taken
    }

    pub fn note_link(&mut self, peer: PeerId) {
        (self[peer].link, self[peer].linked_at) = (Link::Made, self.addresses.insertions());
    }

    #[inline(always)]
    pub fn source(&mut self, peer: PeerId) -> u64 {
        self[peer].source.unwrap_or_else(|| self.find_source(peer))
    }

    #[inline(never)]
    fn find_source(&mut self, peer: PeerId) -> u64 {
        self[peer].source = self.entry(peer).map(|index| self.addresses.source(index));
        self[peer].source.unwrap_or(NO_ADDRESS)
    }

    /// Gives a peer's traffic, to which the caller adds work for the outbox.
    #[inline]
    pub fn busy(&mut self, peer: PeerId) -> &mut Traffic {
        if !std::mem::replace(&mut self[peer].busy, true) {
            self.busy.push(peer);
        }
        &mut self[peer].traffic
    }

    /// Follows the end of something that may have kept an unwanted link from being retired.
    #[inline]
    pub fn note_end(&mut self, peer: PeerId) {
        if self[peer].unwanted {
            self.busy(peer);
        }
    }

    #[inline(always)]
    pub fn any_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    #[inline]
    pub fn nth_busy(&self, turn: usize) -> Option<PeerId> {
        self.busy.get(turn).copied()
    }

    /// The last busy peer takes the place of this one.
    #[inline]
    pub fn rest_nth(&mut self, turn: usize) {
        let peer = self.busy.swap_remove(turn);
        self[peer].busy = false;
    }

    pub fn wants_sweep(&self) -> bool {
        self.known.len() >= self.sweep_at
    }

    /// Forgets the peers that have no link and that nothing names, so that passing clients leave nothing behind.
    pub fn sweep(&mut self, awaited: impl Iterator<Item = PeerId>) {
        let routed = self.routes.iter().chain(self.context_routes.iter().flatten()).copied();
        let (origins, mut steps) = (self.all.iter().filter_map(|peer| peer.origin), 0);
        let named: HashSet<PeerId> = awaited.chain(routed).chain(origins).inspect(|_| steps += 1).collect();
        let hasher = self.known.hasher().clone();
        self.known.retain(|identity, id| {
            let peer = &mut self.all[id.index()];
            let in_use = peer.link == Link::Made || peer.busy || peer.kept > 0 || named.contains(id);
            let stays = in_use || self.addresses.find(identity).is_some();
            if !stays {
                if std::mem::take(peer).was_there {
                    let hash = hasher.hash_one(identity);
                    self.gone.resize(REMEMBERED, 0);
                    self.gone[hash as usize % REMEMBERED] = hash;
                }
                self.free.push(*id);
            }
            stays
        });
        for (kind, list) in self.unflushed.iter_mut().enumerate() {
            list.retain(|peer| self.all[peer.index()].unflushed[kind]);
        }
        // Enough new peers come before the next sweep for each to pay only a few of its steps.
        self.sweep_at = FIRST_SWEEP.max(2 * self.known.len()).max(steps / 8);
    }
}
