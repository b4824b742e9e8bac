//! The devices of a domain with RDM endpoints, as a memory domain: which of the application's memory is registered with them.
//!
//! A region is pinned when it is first needed, or at once if its key has to hold the device's. One that cannot be
//! pinned is served by the engine.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed},
};

use hashbrown::HashMap;
use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;

use super::{
    keys::{ADDRESS_BITS, provider_key, shift_of},
    note::{ExposedRegion, RAILS},
};
use crate::{
    base::{Flags, RegionExtent, Settings},
    mem::Loan,
    os::host,
    transport::verbs::{
        cache::RegistrationCache,
        device::{AccessFlags, Hold, LinkLayer, Pinned, PinnedRegion, ProtectionDomain, Result},
    },
};

/// Shorter transfers take one rail.
pub const SHORTEST_STRIPED: usize = 256 << 10;
/// The least locked memory that regions leave for the endpoints' own buffers.
const RESERVE: usize = 2 << 20;

/// The bytes that this process has pinned for regions. Relaxed: it only counts.
static PINNED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// What the application has agreed to in `mr_mode`.
#[derive(Clone, Copy)]
pub struct RegionTerms {
    /// `FI_MR_ALLOCATED`: a region's pages stay until its close. Otherwise they are pinned only while they are watched.
    pub is_allocated: bool,
    /// That, with `FI_MR_PROV_KEY` and `FI_MR_VIRT_ADDR`.
    pub has_device_keys: bool,
}

/// A registration of a whole region, which ends with the region whoever still has its keys.
struct RegionPin {
    /// Relaxed: a use that races with the region's close is refused by the device.
    is_revoked: AtomicBool,
    pinned: Mutex<Option<Pinned>>,
    len: usize,
}

impl RegionPin {
    fn revoke(&self) {
        self.is_revoked.store(true, Relaxed);
        if self.pinned.lock().take().is_some() {
            PINNED_BYTES.fetch_sub(self.len, Relaxed);
        }
    }

    fn keys(self: &Arc<Self>) -> Option<Pinned> {
        let keys = self.pinned.lock().as_ref().filter(|pinned| !pinned.hold.is_revoked())?.keys;
        Some(Pinned { keys, hold: self.clone() })
    }
}

impl Hold for RegionPin {
    fn is_revoked(&self) -> bool {
        self.is_revoked.load(Relaxed)
    }
}

#[derive(Default)]
enum PinState {
    #[default]
    Untried,
    Refused,
    Made(Arc<RegionPin>),
}

impl PinState {
    fn refuse(&mut self) {
        if let Self::Made(pin) = std::mem::replace(self, Self::Refused) {
            pin.revoke();
        }
    }
}

/// What a region is pinned for.
#[derive(Clone, Copy, Eq, PartialEq)]
enum PinUse {
    /// For peers' RMA, with exactly the region's remote rights.
    Exposed,
    /// For our own operations and their grants, with all the rights that its memory allows.
    Local,
}

pub struct DeviceRegion {
    pub number: u32,
    loan: Loan,
    base: u64,
    /// The remote rights.
    access: Flags,
    pins: Mutex<[[PinState; 2]; RAILS]>,
}

impl DeviceRegion {
    /// Ends peers' RDMA for good, since the engine has to count their accesses.
    pub fn hide(&self) {
        self.pins.lock().iter_mut().for_each(|pins| pins[PinUse::Exposed as usize].refuse());
    }

    fn rights(&self, purpose: PinUse) -> AccessFlags {
        let (is_local, is_writable) = (purpose == PinUse::Local, self.loan.target().is_some());
        let mut rights = AccessFlags::empty();
        rights.set(AccessFlags::REMOTE_READ, is_local || self.access.contains(Flags::REMOTE_READ));
        rights.set(AccessFlags::REMOTE_WRITE, is_local && is_writable || self.access.contains(Flags::REMOTE_WRITE));
        rights.set(AccessFlags::LOCAL_WRITE, is_writable);
        rights
    }
}

/// A region's registration for our own operations.
pub struct DescribedPin {
    pub pinned: Pinned,
    addresses: std::ops::Range<usize>,
}

impl DescribedPin {
    #[inline]
    pub fn serves(&self, span: &Loan) -> bool {
        self.addresses.start <= span.address() && span.address() + span.len() <= self.addresses.end
    }
}

struct RailMemory {
    protection: Arc<ProtectionDomain>,
    cache: RegistrationCache,
}

#[derive(Default)]
struct RegionIndex {
    by_number: HashMap<u32, Arc<DeviceRegion>>,
    by_key: HashMap<u64, Arc<DeviceRegion>>,
}

/// One for each domain, shared by its endpoints, so that a region is pinned once on each rail.
pub struct DeviceRegions {
    rails: Vec<RailMemory>,
    pub terms: RegionTerms,
    last_number: AtomicU32,
    index: Mutex<RegionIndex>,
}

impl DeviceRegions {
    /// `rails` has the protection domain of the domain's own port, and perhaps that of a second. `seed` is random.
    pub fn new(rails: &[Arc<ProtectionDomain>], terms: RegionTerms, settings: &Settings, seed: u32) -> Self {
        let rail = |protection: &Arc<ProtectionDomain>| RailMemory {
            protection: protection.clone(),
            cache: RegistrationCache::new(protection, settings),
        };
        Self { rails: rails.iter().map(rail).collect(), terms, last_number: seed.into(), index: Mutex::default() }
    }

    /// That of the domain's own port.
    pub fn protection(&self) -> &Arc<ProtectionDomain> {
        &self.rails[0].protection
    }

    pub fn protections(&self) -> impl ExactSizeIterator<Item = &Arc<ProtectionDomain>> {
        self.rails.iter().map(|rail| &rail.protection)
    }

    /// For the next region's descriptor.
    pub fn next_number(&self) -> u32 {
        self.last_number.fetch_add(1, Relaxed)
    }

    /// Also gives the region's key, if that is to be the device's. Nothing finds the region until [`Self::list`].
    pub fn describe(&self, number: u32, loan: Loan, base: u64, access: Flags) -> (Arc<DeviceRegion>, Option<u64>) {
        let region = Arc::new(DeviceRegion { number, loan, base, access, pins: Mutex::default() });
        if access.contains(Flags::RMA_EVENT) {
            region.hide();
        }
        let pinned = self.terms.has_device_keys.then(|| self.pin_region(&region, 0, PinUse::Exposed)).flatten();
        (region, pinned.map(|Pinned { keys, .. }| provider_key(keys.remote, keys.shift)))
    }

    pub fn list(&self, region: &Arc<DeviceRegion>, key: u64) {
        let index = &mut *self.index.lock();
        index.by_number.insert(region.number, region.clone());
        if region.access.intersects(Flags::REMOTE_ACCESS) {
            index.by_key.insert(key, region.clone());
        }
    }

    /// On return the device no longer touches the region's memory.
    pub fn remove(&self, region: &DeviceRegion, key: u64) {
        let mut index = self.index.lock();
        index.by_number.remove(&region.number);
        if index.by_key.get(&key).is_some_and(|listed| listed.number == region.number) {
            index.by_key.remove(&key);
        }
        drop(index);
        region.pins.lock().iter_mut().flatten().for_each(PinState::refuse);
    }

    fn pin_region(&self, region: &DeviceRegion, rail: usize, purpose: PinUse) -> Option<Pinned> {
        let state = &mut region.pins.lock()[rail][purpose as usize];
        match state {
            PinState::Refused => return None,
            PinState::Made(pin) => match pin.keys() {
                // The watch over its pages has ended it.
                None => pin.revoke(),
                pinned => return pinned,
            },
            PinState::Untried => {}
        }
        let (loan, rights) = (&region.loan, region.rights(purpose));
        // Pinning fills every page, and without the promise a region may be a sparse reserve.
        let most = host::physical_memory() / if self.terms.is_allocated { 2 } else { 16 };
        let fits = (1..=most).contains(&loan.len()) && (loan.address() + loan.len()) >> ADDRESS_BITS == 0;
        let is_wanted = fits
            && rights.intersects(AccessFlags::REMOTE_READ | (AccessFlags::REMOTE_WRITE - AccessFlags::LOCAL_WRITE));
        *state = PinState::Refused;
        if !is_wanted || !take_locked_memory(loan.len()) {
            return None;
        }
        let memory = &self.rails[rail];
        // The soft iWARP device ignores a shift, and there no peer gets a region's key.
        let shift = if memory.protection.port().link == LinkLayer::Iwarp { 0 } else { shift_of(region.number) };
        let pinned = match self.terms.is_allocated {
            true => self.register(memory, loan, rights, shift).inspect_err(|error| log::info!("{error}")).ok(),
            false => memory.cache.expose(loan, rights, shift),
        };
        let Some(pinned) = pinned else {
            log::info!("a region of {} bytes cannot be pinned, and is served by the engine", loan.len());
            PINNED_BYTES.fetch_sub(loan.len(), Relaxed);
            // The watch refuses memory that is just changing, too.
            *state = if self.terms.is_allocated { PinState::Refused } else { PinState::Untried };
            return None;
        };
        let pin = Arc::new(RegionPin { is_revoked: false.into(), pinned: Some(pinned).into(), len: loan.len() });
        *state = PinState::Made(pin.clone());
        pin.keys()
    }

    fn register(&self, memory: &RailMemory, loan: &Loan, access: AccessFlags, shift: u64) -> Result<Pinned> {
        let register = || PinnedRegion::shifted(&memory.protection, loan.clone(), access, shift).map(Pinned::from);
        register()
            .or_else(|failure| if failure.errno == libc::ENOMEM && self.evict() { register() } else { Err(failure) })
    }

    /// Gives up the cached registrations that are not in use, and says whether there were any.
    pub fn evict(&self) -> bool {
        self.rails.iter().fold(false, |has_evicted, rail| has_evicted | rail.cache.evict())
    }

    /// Answers a peer that has `rails` rails. `None` if there is no such region, and `Some(None)` if only the engine serves it.
    pub fn expose(&self, key: u64, rails: usize) -> Option<Option<ExposedRegion>> {
        let region = self.index.lock().by_key.get(&key)?.clone();
        let (address, len) = (region.loan.address(), region.loan.len());
        Some(self.pin_region(&region, 0, PinUse::Exposed).map(|first| {
            let has_second = rails.min(self.rails.len()) > 1 && len >= SHORTEST_STRIPED;
            let second = has_second.then(|| self.pin_region(&region, 1, PinUse::Exposed)).flatten();
            let address = first.keys.remote_memory(address).address;
            let extent = RegionExtent { key, base: region.base, len: len as u64, address, access: region.access };
            ExposedRegion { extent, keys: [Some(first), second].map(|pinned| pinned.map(|it| it.keys.remote)) }
        }))
    }

    /// The registration of the region with this number. Without `FI_MR_ALLOCATED` its pages may change, so the cache
    /// serves it as any other memory.
    pub fn described(&self, number: u32, rail: usize, access: AccessFlags) -> Option<DescribedPin> {
        let region = self.index.lock().by_number.get(&number).filter(|_| self.terms.is_allocated)?.clone();
        let addresses = region.loan.address()..region.loan.address() + region.loan.len();
        // One registration serves both uses if it can.
        let mut purposes =
            [PinUse::Exposed, PinUse::Local].into_iter().filter(|&it| region.rights(it).contains(access));
        purposes
            .find_map(|purpose| self.pin_region(&region, rail, purpose))
            .map(|pinned| DescribedPin { pinned, addresses })
    }

    /// For contiguous memory that has no region: from the cache, or else for this one transfer.
    pub fn pin(&self, rail: usize, span: &Loan, access: AccessFlags) -> Result<Pinned> {
        let memory = &self.rails[rail];
        memory.cache.pin(span, access).map_or_else(|| self.register(memory, span, access, 0), Ok)
    }
}

/// Counts bytes as pinned, unless that would leave new links without buffers.
fn take_locked_memory(len: usize) -> bool {
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(soft, _)| soft as usize);
    // The limit does not bind root.
    let most = if nix::unistd::geteuid().is_root() { usize::MAX } else { limit.saturating_sub(RESERVE.max(limit / 4)) };
    PINNED_BYTES.fetch_update(Relaxed, Relaxed, |bytes| Some(bytes + len).filter(|&bytes| bytes <= most)).is_ok()
}
