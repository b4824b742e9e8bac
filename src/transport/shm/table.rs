//! The table in which a domain publishes its regions, so that initiators can check an RMA by themselves.
//!
//! A key has one possible slot. A region whose slot is taken stays unlisted, and only its target can vouch for
//! it. Behind the regions come the allocations that peers may map. Each slot has a version that is odd while it changes.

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
/// Further allocations are reached as ordinary memory.
const ALLOCATIONS: usize = 256;
const LEN: usize = 64 * (1 + SLOTS + ALLOCATIONS);
/// The number of unlisted regions, and of the allocations' slots that have ever been used.
const UNLISTED: usize = 0;
const ALLOCATIONS_USED: usize = 8;
/// In a slot's access word: the slot is in use, and the region lies in a published allocation.
const LISTED: u64 = 1;
const MAPPABLE: u64 = 2;
const _: () = assert!(Flags::REMOTE_ACCESS.bits() & (LISTED | MAPPABLE) == 0);

/// A file that the domain has mapped at `address`, and that peers may map too.
#[derive(Clone, Copy)]
pub struct PublishedAllocation {
    pub address: u64,
    pub len: u64,
    pub file: FileId,
}

impl PublishedAllocation {
    /// Where these bytes start in the file, if they all lie in it.
    #[inline(always)]
    pub fn offset_of(&self, address: u64, len: u64) -> Option<u64> {
        address.checked_sub(self.address).filter(|&offset| offset <= self.len && len <= self.len - offset)
    }
}

/// One version of a slot. What was read from it holds while [`PeerRegions::still_has`] says so.
#[derive(Clone, Copy)]
pub struct SlotVersion {
    slot: usize,
    version: u64,
}

fn allocation_slots(used: u64) -> impl Iterator<Item = usize> {
    (0..ALLOCATIONS.min(used as usize)).map(|index| 64 * (1 + SLOTS + index))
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

    pub fn add(&self, region: &RegionExtent) {
        if self.occupant(region.key).is_some() { self.count_unlisted(1) } else { self.list(region) }
    }

    pub fn update(&self, region: &RegionExtent) {
        if self.occupant(region.key) == Some(region.key) {
            self.list(region);
        }
    }

    pub fn remove(&self, key: u64) {
        if self.occupant(key) == Some(key) { self.write(slot(key), [0; 5]) } else { self.count_unlisted(-1) }
    }

    fn list(&self, &RegionExtent { key, base, len, address, access }: &RegionExtent) {
        let mappable = if self.is_mappable(address, len) { MAPPABLE } else { 0 };
        self.write(slot(key), [key, base, len, address, access.bits() | LISTED | mappable]);
    }

    pub fn publish(&self, PublishedAllocation { address, len, file }: PublishedAllocation) {
        let used = self.memory.load(ALLOCATIONS_USED, Relaxed);
        let free = allocation_slots(used + 1).zip(1..).find(|(slot, _)| self.memory.load(slot + 8, Relaxed) == 0);
        if let Some((slot, number)) = free.filter(|_| !self.is_inherited()) {
            write_slot(&self.memory, slot, [address, len, file.descriptor, file.inode]);
            self.memory.store(ALLOCATIONS_USED, used.max(number), Relaxed);
        }
    }

    pub fn unpublish(&self, address: u64) {
        let slots = allocation_slots(self.memory.load(ALLOCATIONS_USED, Relaxed));
        slots.filter(|slot| self.memory.load(slot + 8, Relaxed) == address).for_each(|slot| self.write(slot, [0; 4]));
    }

    /// Whether peers may have mapped any memory of the domain.
    #[inline]
    pub fn has_allocations(&self) -> bool {
        self.memory.load(ALLOCATIONS_USED, Relaxed) > 0
    }

    /// Whether peers may map these bytes. Any thread may ask about memory that cannot be freed meanwhile.
    pub fn is_mappable(&self, address: u64, len: u64) -> bool {
        allocation_slots(self.memory.load(ALLOCATIONS_USED, Relaxed)).any(|slot| {
            let [start, size] = [8, 16].map(|field| self.memory.load(slot + field, Relaxed));
            (start..start + size).contains(&address) && len <= start + size - address
        })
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

    fn write<const N: usize>(&self, slot: usize, fields: [u64; N]) {
        if !self.is_inherited() {
            write_slot(&self.memory, slot, fields);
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
            Ok(region) if region.access.bits() & (Flags::RMA_EVENT.bits() | MAPPABLE) == 0 => Verdict::Direct,
            Ok(region) if region.access.contains(Flags::RMA_EVENT) => Verdict::Allowed,
            Ok(_) => Verdict::Mapped,
        }
    }

    /// If the slot changes after this, what is then read from it is out of date from the start.
    fn version(&self, slot: usize) -> SlotVersion {
        let version = self.0.peek(slot);
        self.0.acquire();
        SlotVersion { slot, version }
    }

    /// `None` unless the region can be mapped, and its target has no need to hear of accesses.
    pub fn mappable_region(&self, key: u64) -> Option<(RegionExtent, SlotVersion)> {
        let (version, region) = (self.version(slot(key)), self.find(key).ok()?);
        (region.access.bits() & (Flags::RMA_EVENT.bits() | MAPPABLE) == MAPPABLE).then_some((region, version))
    }

    #[inline]
    pub fn has_allocations(&self) -> bool {
        self.0.peek(ALLOCATIONS_USED) > 0
    }

    /// The allocation that has all these bytes.
    pub fn allocation(&self, address: u64, len: u64) -> Option<(PublishedAllocation, SlotVersion)> {
        allocation_slots(self.0.peek(ALLOCATIONS_USED)).find_map(|slot| {
            let (version, [start, size, descriptor, inode]) = (self.version(slot), read_slot(&self.0, slot)?);
            let allocation = PublishedAllocation { address: start, len: size, file: FileId { descriptor, inode } };
            allocation.offset_of(address, len).filter(|_| size > 0).map(|_| (allocation, version))
        })
    }

    #[inline(always)]
    pub fn still_has(&self, SlotVersion { slot, version }: SlotVersion) -> bool {
        self.0.peek(slot) == version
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
