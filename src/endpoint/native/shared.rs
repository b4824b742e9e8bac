//! Shared receive contexts: the device's own shared receive queue. A completion goes to the endpoint that the message
//! came through.

use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;

use super::work::{Posted, RECEIVE};
use crate::{
    base::{Result, limits::VECTORS, refuse},
    transport::verbs::device::{ProtectionDomain, Sge, SharedReceiveQueue, warned},
};

pub struct DeviceReceives {
    pub(super) queue: Arc<SharedReceiveQueue>,
    pub(super) protection: Arc<ProtectionDomain>,
    pub(super) size: usize,
    posted: Mutex<Slab<Posted>>,
}

impl DeviceReceives {
    pub(super) fn new(protection: &Arc<ProtectionDomain>, size: usize) -> Result<Arc<Self>> {
        let limits = &protection.port().limits;
        if size > limits.shared_depth {
            return Err(refuse!(FI_EINVAL, "the device shares at most {} receives, not {size}", limits.shared_depth));
        }
        let queue = SharedReceiveQueue::new(protection, size as u32, VECTORS.min(limits.shared_elements) as u32);
        let posted = Mutex::new(Slab::with_capacity(size));
        Ok(Arc::new(Self { queue: queue.map_err(warned)?, protection: protection.clone(), size, posted }))
    }

    pub(super) fn room(&self) -> usize {
        self.size - self.posted.lock().len()
    }

    pub(super) fn post(&self, receive: Posted, elements: &[Sge]) -> Result {
        let mut posted = self.posted.lock();
        if posted.len() == self.size {
            return Err(super::Ceiling::SharedReceives.reach());
        }
        self.queue.receive(RECEIVE | posted.vacant_key() as u64, elements).map_err(warned)?;
        posted.insert(receive);
        Ok(())
    }

    pub(super) fn take(&self, slot: u64) -> Option<Posted> {
        self.posted.lock().try_remove(slot as usize)
    }
}
