//! The table in which a domain publishes its regions, so that initiators can check an RMA by themselves.
//!
//! A key has one possible slot. A region whose slot is taken stays unlisted, and only its target can vouch for
//! it. Each slot has a version that is odd while the slot changes.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::Ordering::{Relaxed, Release},
};

use crate::{
    base::{Flags, RegionExtent, RmaIov, RmaIovs},
    mem::{Published, ReadOnly, Segment, Words},
    os::{fork::Owner, memfd::FileId},
    transport::Verdict,
};

const SLOTS: usize = 4095;
const LEN: usize = 64 * (SLOTS + 1);
/// The number of unlisted regions.
const UNLISTED: usize = 0;
/// In a slot's access word: the slot is in use.
const LISTED: u64 = 1;
/// Likewise: the region has a [`Backing`], whose descriptor is in the 32 bits from `DESCRIPTOR` on.
const BACKED: u64 = 2;
const DESCRIPTOR: u32 = 16;
const _: () = assert!(
    Flags::REMOTE_READ.union(Flags::REMOTE_WRITE).union(Flags::RMA_EVENT).bits()
        & (LISTED | BACKED | (u32::MAX as u64) << DESCRIPTOR)
        == 0
);

/// Where a region starts in a file that peers can map.
#[derive(Clone, Copy)]
pub struct Backing {
    pub file: FileId,
    pub offset: u64,
}

/// What one version of a slot says of a region that can be mapped.
pub struct Listing {
    pub extent: RegionExtent,
    pub backing: Backing,
    slot: usize,
    version: u64,
}

fn slot(key: u64) -> usize {
    64 * (1 + (key % SLOTS as u64) as usize)
}

pub(super) fn write_slot<const N: usize>(memory: &impl Words, slot: usize, fields: [u64; N]) {
    let version = memory.load(slot, Relaxed);
    memory.store(slot, version + 1, Relaxed);
    // Release, twice: pairs with the fences in `read_slot`.
    memory.fence(Release);
    fields.iter().enumerate().for_each(|(index, &field)| memory.store(slot + 8 + 8 * index, field, Relaxed));
    memory.store(slot, version + 2, Release);
}

/// Gives `None` while the slot changes.
#[inline(always)]
pub(super) fn read_slot<const N: usize>(memory: &impl Published, slot: usize) -> Option<[u64; N]> {
    let version = memory.peek(slot);
    memory.acquire();
    // `array::from_fn` would not be inlined.
    let mut fields = [0; N];
    for (index, field) in fields.iter_mut().enumerate() {
        *field = memory.peek(slot + 8 + 8 * index);
    }
    memory.acquire();
    (version & 1 == 0 && version == memory.peek(slot)).then_some(fields)
}

/// The domain's side. Its methods that change it need one caller at a time.
pub struct RegionTable {
    memory: Segment<LEN>,
    file: OwnedFd,
    owner: Owner,
}

impl RegionTable {
    pub fn new() -> nix::Result<Self> {
        Segment::publish("weft-regions").map(|(memory, file)| Self { memory, file, owner: Owner::current() })
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The key that is listed where this one would be.
    pub fn occupant(&self, key: u64) -> Option<u64> {
        (self.memory.load(slot(key) + 40, Relaxed) != 0).then(|| self.memory.load(slot(key) + 8, Relaxed))
    }

    pub fn add(&self, region: &RegionExtent, backing: Option<Backing>) {
        if self.occupant(region.key).is_some() { self.count_unlisted(1) } else { self.list(region, backing) }
    }

    pub fn update(&self, region: &RegionExtent, backing: Option<Backing>) {
        if self.occupant(region.key) == Some(region.key) {
            self.list(region, backing);
        }
    }

    pub fn remove(&self, key: u64) {
        if self.occupant(key) == Some(key) { self.write(key, [0; 7]) } else { self.count_unlisted(-1) }
    }

    fn list(&self, &RegionExtent { key, base, len, address, access }: &RegionExtent, backing: Option<Backing>) {
        let [backed, inode, offset] = backing
            .map_or([0; 3], |Backing { file, offset }| [BACKED | file.descriptor << DESCRIPTOR, file.inode, offset]);
        self.write(key, [key, base, len, address, access.bits() | LISTED | backed, inode, offset]);
    }

    /// A forked child shares the mapping, and must not change what its parent has published.
    pub fn is_inherited(&self) -> bool {
        self.owner.is_inherited()
    }

    fn count_unlisted(&self, change: i64) {
        if !self.is_inherited() {
            self.memory.store(UNLISTED, self.memory.load(UNLISTED, Relaxed).wrapping_add_signed(change), Release);
        }
    }

    fn write(&self, key: u64, fields: [u64; 7]) {
        if !self.is_inherited() {
            write_slot(&self.memory, slot(key), fields);
        }
    }
}

/// An initiator's side.
pub struct PeerRegions(ReadOnly<LEN>);

impl PeerRegions {
    pub fn open(file: BorrowedFd) -> nix::Result<Self> {
        ReadOnly::open(file).map(Self)
    }

    #[inline(always)]
    fn find(&self, key: u64) -> Result<RegionExtent, Verdict> {
        let [listed, base, len, address, access] = read_slot(&self.0, slot(key)).ok_or(Verdict::Unknown)?;
        if access != 0 && listed == key {
            Ok(RegionExtent { key, base, len, address, access: Flags::from_bits_retain(access) })
        } else {
            Err(if self.0.peek(UNLISTED) == 0 { Verdict::Denied } else { Verdict::Unknown })
        }
    }

    #[inline(always)]
    pub fn check(&self, piece: RmaIov, access: Flags) -> Verdict {
        match self.find(piece.key) {
            Err(verdict) => verdict,
            Ok(region) if region.offset_of(piece, access).is_none() => Verdict::Denied,
            Ok(region) if region.access.bits() & (Flags::RMA_EVENT.bits() | BACKED) == 0 => Verdict::Direct,
            Ok(region) if region.access.contains(Flags::RMA_EVENT) => Verdict::Allowed,
            Ok(_) => Verdict::Mapped,
        }
    }

    /// `None` unless the region can be mapped, and its target has no need to hear of accesses.
    pub fn listing(&self, key: u64) -> Option<Listing> {
        // If the slot changes after this, the listing is out of date from the start.
        let (slot, version) = (slot(key), self.0.peek(slot(key)));
        self.0.acquire();
        let [listed, base, len, address, access, inode, offset] = read_slot(&self.0, slot)?;
        let extent = RegionExtent { key, base, len, address, access: Flags::from_bits_retain(access) };
        let file = FileId { descriptor: ((access >> DESCRIPTOR) as u32).into(), inode };
        let listing = Listing { extent, backing: Backing { file, offset }, slot, version };
        (listed == key && access & (Flags::RMA_EVENT.bits() | BACKED) == BACKED).then_some(listing)
    }

    #[inline(always)]
    pub fn still_has(&self, listing: &Listing) -> bool {
        self.0.peek(listing.slot) == listing.version
    }

    /// The pieces with virtual addresses, if they are all allowed now.
    pub fn locate(&self, pieces: &RmaIovs, access: Flags) -> Option<RmaIovs> {
        let located = pieces.iter().map_while(|piece| {
            let region = self.find(piece.key).ok()?;
            Some(RmaIov { address: region.address.wrapping_add(region.offset_of(piece, access)?), ..piece })
        });
        RmaIovs::collect(located).filter(|located| located.count() == pieces.count())
    }
}
