//! What endpoints share: address vectors, regions, completion queues, counters and event queues.
//!
//! These objects reach endpoints only through [`Pollable`]. An object's lock is taken before an endpoint's.

mod address_vector;
mod allocations;
mod blocking;
mod completion;
mod counter;
mod deferred;
mod event_queue;
mod memory;
mod named;
mod progress;
mod regions;
mod sets;
#[cfg(test)]
mod tests;
mod status_page;
mod wait_fd;
mod waiter;
mod progress_set;

use std::sync::{
    Arc,
    atomic::{
        AtomicUsize,
        Ordering::{Relaxed, SeqCst},
    },
};

pub use address_vector::{AddressOptions, AddressVector, NO_ADDRESS};
pub use blocking::Blocking;
pub use completion::{Completion, CompletionQueue, Completions, Failure};
pub use counter::Counter;
pub use deferred::{Action, Condition, Deferred};
pub use event_queue::{Event, EventQueue, EventSource, Subject};
pub use memory::DeviceMemory;
pub use named::Named;
use parking_lot::{Mutex, MutexGuard};
use progress::ProgressThread;
pub use progress_set::{Pollable, ProgressSet, QueueHead, Side, WaitKind};
pub use regions::{Region, RegionCache, Regions};
pub use sets::{Membership, PollSet, PollSetMember, WaitSet, Waitable};
pub use status_page::StatusPage;
pub use wait_fd::WaitFd;
pub use waiter::Waiter;

use crate::{
    base::{Address, Place, Result, Settings},
    mem::Threading,
    os::fork::Owner,
    transport::{
        Reach,
        verbs::{
            device::{Port, ProtectionDomain},
            rdma::DeviceRegions,
        },
    },
};

#[derive(Default)]
struct DomainEndpoints {
    /// Those that are enabled, until their close has ended.
    all: Vec<Arc<dyn Pollable>>,
    /// Whether they are endpoints of the domain's progress set.
    are_driven: bool,
    /// Whether the domain has stopped relying on the application to serialise their data calls.
    are_concurrent: bool,
    /// Whether a scalable endpoint has been opened.
    has_contexts: bool,
    progress: Option<ProgressThread>,
    owner: Owner,
}

/// `fid_domain`: the regions and deferred work that its endpoints share, and the list of those endpoints.
///
/// An endpoint is added when it is enabled and removed when its close has ended. The list lets a region's close reach
/// every endpoint, and lets a progress thread or a counter drive them all.
pub struct Domain {
    pub settings: Arc<Settings>,
    /// As the application has promised. See [`Self::make_concurrent`].
    pub threading: Threading,
    pub regions: Arc<Regions>,
    pub deferred: Deferred,
    endpoints: Mutex<DomainEndpoints>,
    /// Drives every endpoint, for the progress thread and for counters that any endpoint may change.
    progress_set: Arc<ProgressSet>,
    /// The [`ControlCall`]s in progress, and more for good once data calls may be concurrent.
    unserialised: AtomicUsize,
    is_automatic: bool,
    /// What any of the RDM endpoints that it has had could reach.
    reach: Mutex<Option<Reach>>,
}

/// Marks a call that may count operations while another thread's data call does.
pub struct ControlCall<'a>(&'a Domain);

impl Drop for ControlCall<'_> {
    fn drop(&mut self) {
        self.0.unserialised.fetch_sub(1, SeqCst);
    }
}

impl Domain {
    /// With automatic progress, `threading` has to be concurrent.
    pub fn new(
        settings: Arc<Settings>,
        threading: Threading,
        is_automatic: bool,
        device: Option<DeviceMemory>,
    ) -> Result<Self> {
        let (regions, progress_set) =
            (Arc::new(Regions::new(device)?), Arc::new(ProgressSet::new(threading, WaitKind::Sleep)));
        let progress = is_automatic.then(|| ProgressThread::start(progress_set.clone())).transpose()?;
        let are_concurrent = !threading.is_serial();
        let endpoints =
            DomainEndpoints { are_driven: is_automatic, are_concurrent, progress, ..DomainEndpoints::default() };
        let (endpoints, unserialised) = (Mutex::new(endpoints), AtomicUsize::new(are_concurrent.into()));
        let (deferred, reach) = Default::default();
        Ok(Self { settings, threading, regions, deferred, endpoints, progress_set, unserialised, is_automatic, reach })
    }

    /// What is registered with its RDMA device, if it has one.
    #[inline]
    pub fn device_regions(&self) -> Option<&Arc<DeviceRegions>> {
        self.regions.device.as_ref().map(|device| &device.regions)
    }

    /// That of its RDMA device, if it was opened for the device's own MSG or DGRAM endpoints.
    pub fn native_protection(&self) -> Option<&Arc<ProtectionDomain>> {
        self.regions.device.as_ref().filter(|device| device.is_native).map(|device| &device.protection)
    }

    pub fn port(&self) -> Option<&Arc<Port>> {
        self.regions.device.as_ref().map(|device| device.protection.port())
    }

    /// Follows the open of an RDM endpoint.
    pub fn widen_reach(&self, reach: &Reach) {
        self.reach.lock().get_or_insert_with(|| reach.clone()).widen(reach);
    }

    /// Refuses an address that none of its endpoints can reach from `here`, or could if it has none yet.
    pub fn check_reach(&self, here: Place, address: &Address) -> Result {
        if address.is_near(here) && self.settings.has_shm() {
            return Ok(());
        }
        let (settings, has_device) = (self.settings.clone(), self.port().is_some());
        let reach = self.reach.lock().clone();
        Reach { here, ..reach.unwrap_or(Reach { settings, here, has_device, has_key: true, absences: Vec::new() }) }
            .check(address)
    }

    /// A forked child that goes on with the domain leaves its parent's endpoints alone.
    fn endpoints(&self) -> MutexGuard<'_, DomainEndpoints> {
        let mut endpoints = self.endpoints.lock();
        if endpoints.owner.is_inherited() {
            (endpoints.all, endpoints.progress, endpoints.owner) = (Vec::new(), None, Owner::current());
        }
        endpoints
    }

    /// Takes in an endpoint that is being enabled. Even after a failure, [`Self::remove_endpoint`] has to follow.
    pub fn add_endpoint(&self, endpoint: &Arc<dyn Pollable>) -> Result {
        let mut endpoints = self.endpoints();
        endpoints.all.push(endpoint.clone());
        if endpoints.are_concurrent {
            endpoint.make_concurrent();
        }
        if endpoints.are_driven {
            self.progress_set.join(endpoint, None);
        }
        // After a fork. The join has dropped the parent's endpoints from the progress set.
        if self.is_automatic && endpoints.progress.is_none() {
            endpoints.progress = Some(ProgressThread::start(self.progress_set.clone())?);
        }
        Ok(())
    }

    /// Stops driving an endpoint that has begun to close.
    pub fn stop_driving(&self, endpoint: &Arc<dyn Pollable>) {
        if self.endpoints().are_driven {
            self.progress_set.leave(endpoint);
        }
    }

    pub fn remove_endpoint(&self, endpoint: &Arc<dyn Pollable>) {
        self.endpoints().all.retain(|other| !Arc::ptr_eq(other, endpoint));
        self.stop_driving(endpoint);
    }

    /// Makes a progress set drive every endpoint, present and future.
    pub fn follow(&self, progress_set: &ProgressSet) {
        let mut endpoints = self.endpoints();
        if !std::mem::replace(&mut endpoints.are_driven, true) {
            endpoints.all.iter().for_each(|endpoint| self.progress_set.join(endpoint, None));
        }
        if progress_set.followed.set(self.progress_set.clone()).is_ok() {
            progress_set.wake();
        }
        if endpoints.has_contexts {
            drop(endpoints);
            self.make_concurrent();
        }
    }

    /// Stops relying on the application to serialise the endpoints' data calls. A wait set and the deferred work queue
    /// need this: they make data calls, from threads that no threading level covers.
    pub fn make_concurrent(&self) {
        let mut endpoints = self.endpoints();
        if !std::mem::replace(&mut endpoints.are_concurrent, true) {
            self.unserialised.fetch_add(1, SeqCst);
            self.progress_set.endpoints.make_concurrent();
            endpoints.all.iter().for_each(|endpoint| endpoint.make_concurrent());
        }
    }

    /// For a scalable endpoint, whose threads may count on one counter at once, or each drive all endpoints.
    pub fn expect_threads(&self) {
        self.unserialised.fetch_add(1, SeqCst);
        let mut endpoints = self.endpoints();
        endpoints.has_contexts = true;
        if endpoints.are_driven {
            drop(endpoints);
            self.make_concurrent();
        }
    }

    pub fn control_call(&self) -> ControlCall<'_> {
        self.unserialised.fetch_add(1, SeqCst);
        ControlCall(self)
    }

    /// `true` for at most one thread at a time: one in a data call that the application serialises. Any other thread
    /// sees at least its own mark.
    #[inline(always)]
    fn is_serial_data_call(&self) -> bool {
        self.unserialised.load(Relaxed) == 0
    }

    /// Executes the writes that have arrived for the region. On return nothing touches its memory.
    pub fn close_region(&self, region: &Region) {
        // The list is copied, so that an endpoint that is slow holds up only this call.
        self.regions.close(region, || self.endpoints().all.clone());
    }
}
