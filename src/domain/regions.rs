//! A domain's memory regions: one key space for all its endpoints and transports.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use crossbeam_utils::atomic::AtomicCell;
use hashbrown::HashMap;
use parking_lot::Mutex;

use super::Counter;
use crate::{
    base::{Error, Flags, Result, RmaIov, RmaIovs, refuse},
    mem::Buffer,
    os::{fork::Owner, process},
    transport::shm::{Listing, RegionTable},
};

/// After this long, a forked child takes the registry's lock to be held by a thread that only its parent has.
const ABANDONED_AFTER: Duration = Duration::from_millis(100);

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

    pub(super) fn remote_access(&self) -> Flags {
        self.listing.access
    }

    /// What peers are told.
    fn published(&self) -> Listing {
        let events = if self.counter.get().is_some() { Flags::RMA_EVENT } else { Flags::empty() };
        Listing { access: self.listing.access | events, ..self.listing }
    }

    /// The memory behind a piece, if the access is allowed.
    #[inline(always)]
    pub fn admit(&self, piece: RmaIov, access: Flags) -> Option<Buffer> {
        self.listing.admit(piece, access).map(|offset| self.buffer.slice(offset as usize, piece.len as usize))
    }

    #[inline(always)]
    pub fn note_write(&self) {
        if let Some(counter) = self.counter.get() {
            counter.note(false);
        }
    }
}

struct Registry {
    by_key: HashMap<u64, Arc<Region>>,
    last_key: u32,
    table: Arc<RegionTable>,
}

pub struct Regions {
    registry: Mutex<Registry>,
    /// The process that the table belongs to.
    owner: AtomicCell<Owner>,
}

impl Regions {
    pub fn new() -> Result<Self> {
        let made = RegionTable::new().and_then(|table| Ok((Arc::new(table), process::random()?))).map_err(Error::from);
        let (table, seed) = made.inspect_err(|error| log::warn!("cannot open a domain: {error}"))?;
        // A random start keeps a key of an earlier process from fitting by chance.
        let last_key = seed as u32 >> 1;
        let registry = Registry { by_key: HashMap::new(), last_key, table };
        Ok(Self { registry: Mutex::new(registry), owner: AtomicCell::default() })
    }

    /// The table for a new endpoint to show its peers. A forked child gets its own here, with the regions that it has.
    pub fn table(&self) -> Result<Arc<RegionTable>> {
        let registry = &mut *self.registry.lock();
        if registry.table.is_inherited() {
            let table = RegionTable::new().map_err(Error::from);
            let table = table.inspect_err(|error| log::warn!("cannot publish the regions after a fork: {error}"))?;
            registry.by_key.values().for_each(|region| table.add(&region.published()));
            registry.table = Arc::new(table);
            self.owner.store(Owner::current());
        }
        Ok(registry.table.clone())
    }

    /// Registers contiguous memory whose first byte has the RMA address `base`. With no `key`, one is chosen.
    pub fn add(&self, buffer: Buffer, base: u64, access: Flags, key: Option<u64>) -> Result<Arc<Region>> {
        let access = access & (Flags::REMOTE_READ | Flags::REMOTE_WRITE);
        let mut registry = self.registry.lock();
        let key = key.unwrap_or_else(|| Self::choose_key(&mut registry));
        let listing = Listing { key, base, len: buffer.len() as u64, address: buffer.address() as u64, access };
        let region = Arc::new(Region { listing, buffer, counter: OnceLock::new() });
        // The manual has the key of a region without remote access ignored.
        if !access.is_empty() {
            if registry.by_key.try_insert(key, region.clone()).is_err() {
                return Err(refuse!(FI_ENOKEY, "the key {key:#x} already belongs to a region of this domain"));
            }
            registry.table.add(&listing);
        }
        Ok(region)
    }

    /// Prefers a key that can be listed, since peers then check accesses by themselves.
    fn choose_key(registry: &mut Registry) -> u64 {
        let mut patience = 64;
        loop {
            registry.last_key = registry.last_key.wrapping_add(1);
            let key = registry.last_key.into();
            patience -= i32::from(patience > 0);
            if !registry.by_key.contains_key(&key) && (patience == 0 || registry.table.occupant(key).is_none()) {
                return key;
            }
        }
    }

    pub fn bind(&self, region: &Region, counter: Arc<Counter>) -> Result {
        let registry = self.registry.lock();
        region.counter.set(counter).map_err(|_| refuse!(FI_EINVAL, "the region already has a counter"))?;
        if !region.listing.access.is_empty() {
            registry.table.update(&region.published());
        }
        Ok(())
    }

    /// Stops peers from starting accesses on the table's word. Those that they have sent can still be executed.
    pub(super) fn unpublish(&self, region: &Region) {
        self.registry.lock().table.remove(region.key());
    }

    pub(super) fn remove(&self, region: &Region) {
        self.registry.lock().by_key.remove(&region.key());
    }

    /// The whole of a close in a forked child that has opened no endpoint, and says whether this is one.
    pub(super) fn remove_if_inherited(&self, region: &Region) -> bool {
        let started = Instant::now();
        while self.owner.load().is_inherited() {
            if let Some(mut registry) = self.registry.try_lock() {
                return registry.table.is_inherited() && registry.by_key.remove(&region.key()).is_some();
            } else if started.elapsed() > ABANDONED_AFTER {
                return true;
            }
            std::thread::yield_now();
        }
        false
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
    pub fn admit(&mut self, pieces: &RmaIovs, access: Flags) -> Option<Buffer> {
        let mut buffers = pieces.iter().map(|piece| self.get(piece.key)?.admit(piece, access));
        let first = buffers.next().unwrap_or(Some(Buffer::default()))?;
        buffers.try_fold(first, |all, next| all.join(&next?))
    }

    pub fn forget(&mut self, key: u64) {
        self.last.take_if(|last| last.key() == key);
        self.known.remove(&key);
    }
}
