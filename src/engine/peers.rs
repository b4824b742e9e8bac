//! What the engine knows of each peer, and how an `fi_addr_t` or an address leads to one.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use hashbrown::{HashMap, HashSet};

use super::{departed::Departed, handles::Handle, outbox::Reply};
use crate::{
    base::{Address, Error, Fifo, Identity, PeerId, Pieces, Place, Result, limits::TRANSMIT_QUEUE_SIZE},
    domain::{AddressVector, NO_ADDRESS},
};

/// Peers below this number are never swept.
const FIRST_SWEEP: usize = 64;

#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub enum Link {
    #[default]
    None,
    /// Up, or on its way.
    Made,
    Failed(Error),
}

/// Where the fragments of the peer's last send or write go.
#[derive(Clone, Copy)]
pub enum Partial {
    Transfer(Handle),
    Unexpected { class: usize, slot: usize },
}

/// Writes that have completed here and that the target may not have executed. A direct copy must not pass them.
#[derive(Default)]
pub struct Unanswered {
    pub count: u64,
    /// Covers all their RMA addresses.
    span: Option<Range<u64>>,
}

impl Unanswered {
    #[inline(always)]
    pub fn add(&mut self, address: u64, len: u64) {
        let end = address.saturating_add(len);
        self.count += 1;
        self.span = Some(self.span.as_ref().map_or(address..end, |span| span.start.min(address)..span.end.max(end)));
    }

    /// The target has executed the first `count`.
    pub fn answer(&mut self, count: u64) {
        self.span.take_if(|_| count == self.count);
    }

    pub fn any(&self) -> bool {
        self.span.is_some()
    }

    pub fn may_overlap(&self, pieces: &Pieces) -> bool {
        let overlaps = |span: &Range<u64>| {
            pieces.iter().any(|piece| piece.address < span.end && span.start < piece.address.saturating_add(piece.len))
        };
        self.span.as_ref().is_some_and(overlaps)
    }
}

/// All that ends with a link.
#[derive(Default)]
pub struct Traffic {
    /// Our operations that have records left to open with, in order. Handles of ended ones are skipped.
    pub backlog: VecDeque<Handle>,
    /// Short reads that have yet to be asked for. They are older than all in the backlog.
    pub gets: Vec<[u64; 4]>,
    pub replies: VecDeque<Reply>,
    /// Operations and transfers whose data goes out in records.
    pub streams: VecDeque<Handle>,
    /// Transfers that have yet to try a move.
    pub beginning: Vec<Handle>,
    pub concealing: Vec<Pieces>,
    /// Our operations that wait for a ticket of the transport's.
    pub unconfirmed: VecDeque<(u64, Handle)>,
    pub departed: Fifo<Departed>,
    /// Our operations that have begun and not ended, and the RMA and atomics among them.
    pub begun: usize,
    pub begun_rma: usize,
    /// An operation that later ones must not pass.
    pub barrier: Option<Handle>,
    pub unanswered: Unanswered,
    pub partial: Option<Partial>,
    /// The peer's transfers.
    pub transfers: usize,
    /// We have refused a write that wanted no answer.
    pub refused: bool,
    /// Whether the peer has been told to hold new messages back.
    pub told_to_hold: bool,
    /// Whether we have ever sent on the link, which a flush of all peers asks.
    pub used: bool,
}

impl Traffic {
    /// Whether the peer has more outstanding than an honest one can, even just after it has cancelled a full queue.
    pub fn is_flooded(&self) -> bool {
        self.replies.len() + self.transfers > 4 * TRANSMIT_QUEUE_SIZE
    }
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
    /// Our operations to it that have not ended.
    pub outstanding: usize,
    /// The memory that its unexpected messages take, and whether that is too much.
    pub kept: usize,
    pub held: bool,
    /// Why writes that had completed may never have been executed, until a remote flush has said so.
    pub lost_writes: Option<Error>,
    pub address: Address,
    /// The address vector's count of insertions when the link began.
    linked_at: u64,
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
    known: HashMap<Identity, PeerId>,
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
            known: HashMap::new(),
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

    /// The same, if an operation can go to it at once.
    #[inline(always)]
    pub fn clear_route(&self, index: u64) -> Option<PeerId> {
        let peer = self.slot(index)?;
        self.all.get(peer.index())?.clear.then_some(peer)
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
        self[peer].address = entry.address;
        Ok((peer, entry.insertion > self[peer].linked_at))
    }

    pub fn unroute(&mut self, indices: &[u64]) {
        for routes in self.context_routes.iter_mut().chain([&mut self.routes]) {
            for &index in indices {
                routes.get_mut(index as usize).into_iter().for_each(|route| *route = PeerId::ANY);
            }
        }
        self.all.iter_mut().for_each(|peer| peer.source = None);
    }

    pub fn identify(&mut self, address: &Address) -> PeerId {
        let origin = (address.context != 0).then(|| self.identify(&Address { context: 0, ..*address }));
        *self.known.entry(address.identity(self.addresses.here)).or_insert_with(|| {
            let peer = self.free.pop().unwrap_or_else(|| {
                self.all.push(Peer::default());
                PeerId(self.all.len() as u32 - 1)
            });
            (self.all[peer.index()].address, self.all[peer.index()].origin) = (*address, origin);
            peer
        })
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
        let named: HashSet<PeerId> =
            awaited.chain(routed).chain(self.all.iter().filter_map(|peer| peer.origin)).collect();
        self.known.retain(|identity, id| {
            let peer = &mut self.all[id.index()];
            let in_use = peer.link == Link::Made || peer.busy || peer.kept > 0 || named.contains(id);
            let stays = in_use || self.addresses.find(identity).is_some();
            if !stays {
                *peer = Peer::default();
                self.free.push(*id);
            }
            stays
        });
        self.sweep_at = FIRST_SWEEP.max(2 * self.known.len());
    }
}
