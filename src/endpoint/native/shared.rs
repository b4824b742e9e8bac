//! Shared receive contexts: the device's own shared receive queue. A completion goes to the endpoint that the message
//! came through.

use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;

use super::{DeviceQueue, OperationLimits};
use crate::{
    base::{Flags, Result, limits::VECTORS, refuse},
    transport::verbs::device::{ProtectionDomain, Sge, SharedReceiveQueue, warned},
};

/// In a request's id. The rest is a send's number, or a shared receive's slot.
pub const RECEIVE: u64 = 1 << 63;

/// A receive that has been posted.
#[derive(Clone, Copy)]
pub struct SrqReceive {
    pub context: u64,
    pub flags: Flags,
    pub address: usize,
    pub len: usize,
}

/// A device's shared receive queue, and the receives in it by their slots.
pub struct DeviceReceives {
    pub(super) queue: Arc<SharedReceiveQueue>,
    pub(super) protection: Arc<ProtectionDomain>,
    pub(super) size: usize,
    pub(super) limits: OperationLimits,
    posted: Mutex<Slab<SrqReceive>>,
}

impl DeviceReceives {
    pub fn new(protection: &Arc<ProtectionDomain>, size: usize, limits: OperationLimits) -> Result<Arc<Self>> {
        let device = &protection.port().limits;
        if size > device.shared_depth {
            return Err(refuse!(FI_EINVAL, "the device shares at most {} receives, not {size}", device.shared_depth));
        }
        let queue = SharedReceiveQueue::new(protection, size as u32, VECTORS.min(device.shared_elements) as u32);
        let posted = Mutex::new(Slab::with_capacity(size));
        Ok(Arc::new(Self { queue: queue.map_err(warned)?, protection: protection.clone(), size, limits, posted }))
    }

    pub fn room(&self) -> usize {
        self.size - self.posted.lock().len()
    }

    pub(super) fn post(&self, receive: SrqReceive, elements: &[Sge]) -> Result {
        let mut posted = self.posted.lock();
        if posted.len() == self.size {
            return Err(DeviceQueue::SharedReceives.full());
        }
        self.queue.receive(RECEIVE | posted.vacant_key() as u64, elements).map_err(warned)?;
        posted.insert(receive);
        Ok(())
    }

    pub(super) fn take(&self, slot: u64) -> Option<SrqReceive> {
        self.posted.lock().try_remove(slot as usize)
    }
}
