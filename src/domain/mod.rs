//! What endpoints share: address vectors, regions, completion queues, counters and event queues.
//!
//! These objects reach endpoints only through [`Member`]. An object's lock is taken before an endpoint's.

mod address_vector;
mod completion;
mod counter;
mod deferred;
mod event_queue;
mod named;
mod progress;
mod regions;
mod sets;
#[cfg(test)]
mod tests;
mod waiter;
mod watch;

use std::sync::Arc;

pub use address_vector::{AddressOptions, AddressVector, NO_ADDRESS};
pub use completion::{Completion, CompletionQueue, Completions, Failure};
pub use counter::Counter;
pub use deferred::{Action, Condition, Deferred};
pub use event_queue::{Event, EventQueue, Source, Subject};
pub use named::Named;
use parking_lot::Mutex;
use progress::ProgressThread;
pub use regions::{Region, RegionCache, Regions};
pub use sets::{Membership, PollSet, Polled, WaitSet, Waitable};
pub use waiter::Waiter;
pub use watch::{Left, Member, Side, WaitKind, Watch};

use crate::{
    base::{Result, Settings},
    mem::Threading,
};

#[derive(Default)]
struct Roll {
    endpoints: Vec<Arc<dyn Member>>,
    /// The watches that every endpoint joins.
    followers: Vec<Arc<Watch>>,
}

pub struct Domain {
    pub settings: Arc<Settings>,
    pub threading: Threading,
    pub regions: Arc<Regions>,
    pub deferred: Deferred,
    roll: Mutex<Roll>,
    _progress: Option<ProgressThread>,
}

impl Domain {
    /// With `automatic` progress, `threading` has to be concurrent.
    pub fn new(settings: Arc<Settings>, threading: Threading, automatic: bool) -> Result<Self> {
        let regions = Arc::new(Regions::new()?);
        let progress = automatic.then(ProgressThread::start).transpose()?;
        let roll = Roll { endpoints: Vec::new(), followers: progress.iter().map(ProgressThread::watch).collect() };
        Ok(Self {
            settings,
            threading,
            regions,
            deferred: Deferred::default(),
            roll: Mutex::new(roll),
            _progress: progress,
        })
    }

    /// Takes in an endpoint that is being enabled. After a failure, it is to be dismissed.
    pub fn admit(&self, endpoint: &Arc<dyn Member>) -> Result {
        let mut roll = self.roll.lock();
        roll.endpoints.push(endpoint.clone());
        roll.followers.iter().try_for_each(|watch| watch.join(endpoint, None))
    }

    pub fn dismiss(&self, endpoint: &Arc<dyn Member>) {
        let mut roll = self.roll.lock();
        roll.endpoints.retain(|other| !Arc::ptr_eq(other, endpoint));
        roll.followers.iter().for_each(|watch| watch.leave(endpoint));
    }

    /// Makes a watch drive every endpoint, present and future.
    pub fn follow(&self, watch: &Arc<Watch>) -> Result {
        let mut roll = self.roll.lock();
        if !roll.followers.iter().any(|other| Arc::ptr_eq(other, watch)) {
            roll.followers.push(watch.clone());
        }
        roll.endpoints.iter().try_for_each(|endpoint| watch.join(endpoint, None))
    }

    pub fn unfollow(&self, watch: &Arc<Watch>) {
        let mut roll = self.roll.lock();
        roll.followers.retain(|other| !Arc::ptr_eq(other, watch));
        roll.endpoints.iter().for_each(|endpoint| watch.leave(endpoint));
    }

    /// On return no peer touches the region's memory.
    pub fn close_region(&self, region: &Region) {
        if self.regions.remove(region) {
            self.roll.lock().endpoints.iter().for_each(|endpoint| endpoint.forget_region(region.key()));
        }
    }
}
