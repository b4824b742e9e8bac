//! A domain's memory regions: one key space for all its endpoints and transports.

use std::sync::{Arc, OnceLock};

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::Counter;
use crate::{
    base::{Error, Flags, Piece, Pieces, Result, refuse},
    mem::Buffer,
    os::process,
    transport::shm::{Listing, RegionTable},
};

pub struct Region {
    listing: Listing,
    buffer: Buffer,
    counter: OnceLock<Arc<Counter>>,
}

impl Region {
    pub fn key(&self) -> u64 {
        self.listing.key
    }

    /// The RMA address of the first byte.
    pub fn base(&self) -> u64 {
        self.listing.base
    }

    /// The memory behind a piece, if the access is allowed.
    #[inline(always)]
    pub fn admit(&self, piece: Piece, access: Flags) -> Option<Buffer> {
        self.listing.admit(piece, access).map(|offset| self.buffer.slice(offset as usize, piece.len as usize))
    }

    #[inline(always)]
    pub fn note_write(&self) {
        if let Some(counter) = self.counter.get() {
            counter.note(false);
        }
    }
}

#[derive(Default)]
struct Registry {
    by_key: HashMap<u64, Arc<Region>>,
    last_key: u32,
}

pub struct Regions {
    registry: Mutex<Registry>,
    pub table: Arc<RegionTable>,
}

impl Regions {
    pub fn new() -> Result<Self> {
        let made = RegionTable::new().and_then(|table| Ok((table, process::random()?))).map_err(Error::from);
        let (table, seed) = made.inspect_err(|error| log::warn!("cannot open a domain: {error}"))?;
        // A random start keeps a key of an earlier process from fitting by chance.
        let registry = Registry { last_key: seed as u32 >> 1, ..Registry::default() };
        Ok(Self { registry: Mutex::new(registry), table: Arc::new(table) })
    }

    /// Registers contiguous memory whose first byte has the RMA address `base`. With no `key`, one is chosen.
    pub fn add(&self, buffer: Buffer, base: u64, access: Flags, key: Option<u64>) -> Result<Arc<Region>> {
        let access = access & (Flags::REMOTE_READ | Flags::REMOTE_WRITE);
        let mut registry = self.registry.lock();
        let key = key.unwrap_or_else(|| self.choose_key(&mut registry));
        let listing = Listing { key, base, len: buffer.len() as u64, address: buffer.address() as u64, access };
        let region = Arc::new(Region { listing, buffer, counter: OnceLock::new() });
        // The manual has the key of a region without remote access ignored.
        if !access.is_empty() {
            if registry.by_key.try_insert(key, region.clone()).is_err() {
                return Err(refuse!(KEY_IN_USE, "the key {key:#x} already belongs to a region of this domain"));
            }
            self.table.add(&listing);
        }
        Ok(region)
    }

    /// Prefers a key that can be listed, since peers then check accesses by themselves.
    fn choose_key(&self, registry: &mut Registry) -> u64 {
        let mut patience = 64;
        loop {
            registry.last_key = registry.last_key.wrapping_add(1);
            let key = registry.last_key.into();
            patience -= i32::from(patience > 0);
            if !registry.by_key.contains_key(&key) && (patience == 0 || self.table.occupant(key).is_none()) {
                return key;
            }
        }
    }

    pub fn bind(&self, region: &Region, counter: Arc<Counter>) -> Result {
        let _one_writer = self.registry.lock();
        region.counter.set(counter).map_err(|_| refuse!(INVALID, "the region already has a counter"))?;
        if !region.listing.access.is_empty() {
            self.table.update(&Listing { access: region.listing.access | Flags::RMA_EVENT, ..region.listing });
        }
        Ok(())
    }

    /// Says whether peers had access to it.
    pub(super) fn remove(&self, region: &Region) -> bool {
        let shared = !region.listing.access.is_empty();
        if shared {
            let mut registry = self.registry.lock();
            registry.by_key.remove(&region.key());
            self.table.remove(region.key());
        }
        shared
    }
}

/// The regions that one endpoint's peers have used, so that an access takes no shared lock.
pub struct RegionCache {
    last: Option<Arc<Region>>,
    known: HashMap<u64, Arc<Region>>,
    regions: Arc<Regions>,
}

impl RegionCache {
    pub fn new(regions: Arc<Regions>) -> Self {
        Self { last: None, known: HashMap::new(), regions }
    }

    #[inline(always)]
    pub fn get(&mut self, key: u64) -> Option<&Region> {
        if self.last.as_ref().is_some_and(|last| last.key() == key) { self.last.as_deref() } else { self.find(key) }
    }

    #[inline(never)]
    fn find(&mut self, key: u64) -> Option<&Region> {
        if !self.known.contains_key(&key) {
            let region = self.regions.registry.lock().by_key.get(&key)?.clone();
            self.known.insert(key, region.clone());
            self.last = Some(region);
        }
        self.known.get(&key).map(Arc::as_ref)
    }

    /// The memory behind all the pieces, if the access is allowed to each.
    pub fn admit(&mut self, pieces: &Pieces, access: Flags) -> Option<Buffer> {
        let mut buffers = pieces.iter().map(|piece| self.get(piece.key)?.admit(piece, access));
        let first = buffers.next().unwrap_or(Some(Buffer::default()))?;
        buffers.try_fold(first, |all, next| all.join(&next?))
    }

    pub fn forget(&mut self, key: u64) {
        self.last.take_if(|last| last.key() == key);
        self.known.remove(&key);
    }
}
