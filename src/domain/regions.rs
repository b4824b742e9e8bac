//! A domain's memory regions: one key space for all its endpoints and transports.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use crossbeam_utils::atomic::AtomicCell;
use hashbrown::HashMap;
use parking_lot::Mutex;

use super::{
    Counter, Pollable,
    allocations::{Allocation, Allocations},
    memory::DeviceMemory,
};
use crate::{
    base::{Error, Flags, RegionExtent, Result, RmaIov, RmaIovs, refuse},
    mem::{Buffer, Descriptor, Loan, Payload, View, ViewMut},
    os::{fork::Owner, process},
    transport::{
        shm::RegionTable,
        verbs::{device::PinnedRegion, rdma::DeviceRegion},
    },
};

/// After this long, a forked child takes the registry's lock to be held by a thread that only its parent has.
const ABANDONED_AFTER: Duration = Duration::from_millis(100);

/// Memory that the application has registered, from `fi_mr_reg` until [`super::Domain::close_region`].
///
/// Engines check their peers' accesses against it. It is also registered with each memory domain that wants it: the
/// shared-memory table if peers may access it, and the domain's device.
pub struct Region {
    extent: RegionExtent,
    pub descriptor: Descriptor,
    /// In a domain of RDM endpoints on a device, which pins it only if it can and has a use for that.
    on_device: Option<Arc<DeviceRegion>>,
    /// In a native domain, the device's registration, which ends at the close even if something still holds the region.
    pinned: Mutex<Option<PinnedRegion>>,
    /// The loan ends at the close, even if something still holds the region.
    buffer: Loan,
    counter: OnceLock<Arc<Counter>>,
    /// The allocations that it lies in, which cannot be freed until the close.
    allocations: Mutex<Vec<Arc<Allocation>>>,
}

impl Region {
    pub fn key(&self) -> u64 {
        self.extent.key
    }

    /// The RMA address of the first byte.
    pub fn base(&self) -> u64 {
        self.extent.base
    }

    pub fn contains(&self, buffer: &Buffer) -> bool {
        let iov = RmaIov { address: buffer.address() as u64, len: buffer.len() as u64, key: 0 };
        RegionExtent { base: self.extent.address, ..self.extent }.offset_of(iov, Flags::empty()).is_some()
    }

    pub fn is_pinned(&self) -> bool {
        self.descriptor.device_key().is_some()
    }

    /// What peers are told.
    fn published(&self) -> RegionExtent {
        let events = if self.counter.get().is_some() { Flags::RMA_EVENT } else { Flags::empty() };
        RegionExtent { access: self.extent.access | events, ..self.extent }
    }

    /// The memory behind a vector, if the access is allowed.
    #[inline]
    pub fn admit(&self, iov: RmaIov, access: Flags) -> Option<Loan> {
        self.extent.offset_of(iov, access).map(|offset| self.buffer.slice(offset as usize, iov.len as usize))
    }

    /// The same for a read that is made at once.
    #[inline(always)]
    pub fn view(&self, iov: RmaIov) -> Option<View<'_>> {
        let offset = self.extent.offset_of(iov, Flags::REMOTE_READ)?;
        if let Payload::Whole(view) = self.buffer.part(offset as usize, iov.len as usize) { Some(view) } else { None }
    }

    /// The same for a write.
    #[inline(always)]
    pub fn view_mut(&self, iov: RmaIov) -> Option<ViewMut<'_>> {
        let offset = self.extent.offset_of(iov, Flags::REMOTE_WRITE)?;
        Some(self.buffer.target()?.view(offset as usize, iov.len as usize))
    }

    #[inline(always)]
    pub fn note_write(&self) {
        if let Some(counter) = self.counter.get() {
            counter.note(false);
        }
    }
}

/// While this lives, control calls on these endpoints share one fence of all threads.
struct ControlBatch(Vec<Arc<dyn Pollable>>);

impl ControlBatch {
    fn begin(endpoints: Vec<Arc<dyn Pollable>>) -> Self {
        endpoints.iter().for_each(|endpoint| endpoint.expect_control_calls(true));
        Self(endpoints)
    }
}

impl Drop for ControlBatch {
    fn drop(&mut self) {
        self.0.iter().for_each(|endpoint| endpoint.expect_control_calls(false));
    }
}

struct Registry {
    by_key: HashMap<u64, Arc<Region>>,
    last_key: u32,
    /// What peers on this host read. It needs one caller at a time, which the registry's lock ensures.
    table: Arc<RegionTable>,
}

/// A domain's regions by their keys, and the memory domains that they are registered with.
pub struct Regions {
    pub(super) device: Option<DeviceMemory>,
    pub allocations: Allocations,
    registry: Mutex<Registry>,
    /// The process that the table belongs to.
    owner: AtomicCell<Owner>,
}

impl Regions {
    pub fn new(device: Option<DeviceMemory>) -> Result<Self> {
        let made = RegionTable::new().and_then(|table| Ok((Arc::new(table), process::random()?))).map_err(Error::from);
        let (table, seed) = made.inspect_err(|error| log::warn!("cannot open a domain: {error}"))?;
        // A random start keeps a key of an earlier process from fitting by chance.
        let registry = Mutex::new(Registry { by_key: HashMap::new(), last_key: seed as u32 >> 1, table });
        Ok(Self { device, allocations: Allocations::default(), registry, owner: AtomicCell::default() })
    }

    /// The table for a new endpoint to show its peers. A forked child gets its own here, with the regions that it has.
    pub fn table(&self) -> Result<Arc<RegionTable>> {
        let registry = &mut *self.registry.lock();
        if registry.table.is_inherited() {
            let table = RegionTable::new().map_err(Error::from);
            let table = table.inspect_err(|error| log::warn!("cannot publish the regions after a fork: {error}"))?;
            self.allocations.published().into_iter().for_each(|allocation| table.publish(allocation));
            registry.by_key.values().for_each(|region| table.add(&region.published()));
            registry.table = Arc::new(table);
            self.owner.store(Owner::current());
        }
        Ok(registry.table.clone())
    }

    /// Gives the address of new memory.
    pub fn allocate(&self, len: usize, peers_may_map: bool) -> Result<usize> {
        let (address, published) = self.allocations.allocate(len, peers_may_map)?;
        published.into_iter().for_each(|allocation| self.registry.lock().table.publish(allocation));
        Ok(address)
    }

    pub fn free(&self, address: usize) -> Result {
        // The addresses stay taken until peers can no longer mistake other memory for this.
        let _freed = self.allocations.remove(address)?;
        self.registry.lock().table.unpublish(address as u64);
        Ok(())
    }

    /// Registers contiguous memory whose first byte has the RMA address `base`. With no `key`, one is chosen. A native
    /// domain's device always chooses. `FI_RMA_EVENT` in `access` says that it is going to get a counter.
    pub fn add(&self, mut buffer: Buffer, base: u64, access: Flags, key: Option<u64>) -> Result<Arc<Region>> {
        let (address, len) = (buffer.address(), buffer.len());
        let (native, shared) = match self.device.as_ref().filter(|_| len > 0) {
            Some(device) if device.is_native => (Some(device), None),
            // A forked child cannot use its parent's device.
            device => (None, device.filter(|it| !it.is_inherited()).map(|it| (&it.regions, it.regions.next_number()))),
        };
        buffer.describe(shared.map_or(Descriptor::UNPINNED, |(_, number)| Descriptor::of_region_number(number)));
        let buffer = buffer.into_loan();
        // Pinning is slow, so it comes before the lock.
        let pinned = native.map(|device| device.pin(&buffer, access)).transpose()?;
        let (on_device, device_key) =
            shared.map(|(all, number)| all.describe(number, buffer.clone(), base, access)).unzip();
        let descriptor = pinned.as_ref().map_or(buffer.descriptor(), |it| Descriptor::of_device_key(it.local_key()));
        let key = pinned.as_ref().map(|pinned| pinned.remote().key.into()).or(key).or(device_key.flatten());
        let access = access & Flags::REMOTE_ACCESS;
        let allocations = self.allocations.overlapping(address, len);
        let mut registry = self.registry.lock();
        let key = key.unwrap_or_else(|| Self::choose_key(&mut registry));
        let extent = RegionExtent { key, base, len: len as u64, address: address as u64, access };
        let region = Arc::new(Region {
            extent,
            descriptor,
            on_device,
            pinned: pinned.into(),
            buffer,
            counter: OnceLock::new(),
            allocations: allocations.into(),
        });
        // The manual has the key of a region without remote access ignored.
        if !access.is_empty() {
            if registry.by_key.try_insert(extent.key, region.clone()).is_err() {
                return Err(refuse!(FI_ENOKEY, "the key {:#x} already belongs to a region of this domain", extent.key));
            }
            registry.table.add(&extent);
        }
        shared.zip(region.on_device.as_ref()).inspect(|((all, _), on_device)| all.list(on_device, key));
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
        region.on_device.iter().for_each(|on_device| on_device.hide());
        let registry = self.registry.lock();
        region.counter.set(counter).map_err(|_| refuse!(FI_EINVAL, "the region already has a counter"))?;
        if !region.extent.access.is_empty() {
            registry.table.update(&region.published());
        }
        Ok(())
    }

    /// Serves [`super::Domain::close_region`]. `endpoints` lists the domain's, anew at each call.
    pub(super) fn close(&self, region: &Region, endpoints: impl Fn() -> Vec<Arc<dyn Pollable>>) {
        // First, so that no endpoint tells a peer of it after it has been told of the close.
        if let Some((device, on_device)) =
            self.device.as_ref().filter(|it| !it.is_inherited()).zip(region.on_device.as_ref())
        {
            device.regions.remove(on_device, region.key());
        }
        if !region.extent.access.is_empty() && !self.remove_if_inherited(region) {
            let batch = ControlBatch::begin(endpoints());
            // Peers start no more accesses on the table's word. Those that they have sent can still be executed.
            self.registry.lock().table.remove(region.key());
            if region.extent.access.contains(Flags::REMOTE_WRITE) {
                endpoints().iter().for_each(|endpoint| endpoint.drain_arrivals());
            }
            self.registry.lock().by_key.remove(&region.key());
            let copies: Vec<_> = endpoints().iter().flat_map(|endpoint| endpoint.forget_region(region.key())).collect();
            drop(batch);
            copies.into_iter().for_each(|wait| wait());
        }
        region.buffer.end();
        // Only now, since the device may give the key to another region at once.
        drop(region.pinned.lock().take());
        region.allocations.lock().clear();
    }

    /// The whole of a close in a forked child that has opened no endpoint, and says whether this is one.
    fn remove_if_inherited(&self, region: &Region) -> bool {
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

    /// The memory behind all the vectors, if the access is allowed to each.
    pub fn admit(&mut self, iovs: &RmaIovs, access: Flags) -> Option<Loan> {
        let mut loans = iovs.iter().map(|iov| self.get(iov.key)?.admit(iov, access));
        let first = loans.next().unwrap_or(Some(Loan::default()))?;
        loans.try_fold(first, |all, next| all.join(&next?))
    }

    pub fn forget(&mut self, key: u64) {
        self.last.take_if(|last| last.key() == key);
        self.known.remove(&key);
    }
}
