//! A shared receive context, as the data calls see it: an endpoint that only receives.

use std::sync::Arc;

use super::{Binding, Endpoint, FlushKind, Receive, Transmit};
use crate::{
    base::{Address, Error, Flags, Result, refuse},
    domain::{Domain, Side},
    engine::SharedReceives,
};

/// A shared transmit context. An endpoint's queue takes memory only while it is in use, so there is nothing to share.
pub struct TransmitContext(pub Arc<Domain>);

pub struct SharedContext {
    pub receives: Arc<SharedReceives>,
    pub domain: Arc<Domain>,
}

impl SharedContext {
    pub fn new(domain: Arc<Domain>, size: usize, directed: bool) -> Self {
        Self { receives: Arc::new(SharedReceives::new(size, directed)), domain }
    }
}

fn only_receives() -> Error {
    refuse!(FI_EOPNOTSUPP, "a shared receive context only takes receives; make this call on one of its endpoints")
}

impl Endpoint for SharedContext {
    const TAKES_NULL: bool = true;

    fn transmit(&self, _: &Transmit) -> Result {
        Err(only_receives())
    }

    fn receive(&self, request: &Receive) -> Result {
        self.receives.receive(request)
    }

    fn cancel(&self, context: u64) {
        self.receives.cancel(context);
    }

    fn flush(&self, _: u64, _: FlushKind, _: u64) -> Result {
        Err(only_receives())
    }

    fn room(&self, side: Side) -> Result<usize> {
        if side == Side::Receive { Ok(self.receives.room()) } else { Err(only_receives()) }
    }

    fn bind(&self, _: Binding, _: Flags) -> Result {
        Err(only_receives())
    }

    /// It takes receives from the start.
    fn enable(self: &Arc<Self>) -> Result {
        Ok(())
    }

    fn users(&self) -> Option<&'static str> {
        (Arc::strong_count(&self.receives) > 1).then_some("the endpoints that are bound to it")
    }

    fn close(self: &Arc<Self>) {}

    fn name(&self) -> Address {
        Address::default()
    }

    fn rename(&self, _: Address) -> Result {
        Err(only_receives())
    }

    fn min_multi_recv(&self, value: Option<usize>) -> usize {
        self.receives.min_multi_recv(value)
    }

    fn path_counts(&self, _: usize) -> (u64, u64) {
        (0, 0)
    }
}
