//! Shared receive contexts, as the data calls see them: endpoints that only receive.

use std::sync::Arc;

use super::native::{Descriptors, DeviceReceives};
use crate::{
    base::{Order, Result},
    domain::Domain,
    engine::{Receive, SharedReceives},
};

/// Where a context's receives wait. Each endpoint that is bound to the context holds a reference.
pub enum SharedQueue {
    Engine(Arc<SharedReceives>),
    Device(Arc<DeviceReceives>),
}

pub struct ReceiveContext {
    pub queue: SharedQueue,
    pub domain: Arc<Domain>,
    /// The order that its endpoints have to keep.
    pub order: Order,
}

impl ReceiveContext {
    #[inline(never)]
    pub fn receive(&self, request: &mut Receive, descriptors: &Descriptors) -> Result {
        match &self.queue {
            SharedQueue::Engine(receives) => receives.receive(request),
            SharedQueue::Device(receives) => receives.receive(request, descriptors),
        }
    }

    pub fn room(&self) -> usize {
        match &self.queue {
            SharedQueue::Engine(receives) => receives.room(),
            SharedQueue::Device(receives) => receives.room(),
        }
    }

    pub fn is_bound(&self) -> bool {
        match &self.queue {
            SharedQueue::Engine(receives) => Arc::strong_count(receives) > 1,
            SharedQueue::Device(receives) => Arc::strong_count(receives) > 1,
        }
    }
}
