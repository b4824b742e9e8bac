//! Shared receive contexts and address vectors, which call back into the engines that are bound to them.

use std::{cell::RefCell, sync::Arc};

use super::{World, node::Node};
use crate::{
    domain::{Pollable, Side},
    engine::{SharedReceives, SrxCall, SrxMember},
};

/// Which nodes post their receives to a shared context.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Sharing {
    None,
    /// Each has one of its own.
    Each,
    /// The last two have one between them, and one address vector.
    Pair,
}

thread_local! {
    /// The nodes, during a call that may come back to them.
    static LENT: RefCell<Vec<Node>> = const { RefCell::new(Vec::new()) };
}

/// Stands for a node's endpoint.
pub struct Callback(pub usize);

impl SrxMember for Callback {
    fn run_srx_call(&self, errand: &mut SrxCall) -> bool {
        LENT.with_borrow_mut(|nodes| nodes[self.0].engine.run_srx_call(errand))
    }
}

impl Pollable for Callback {
    fn arm(&self, _: Option<Side>) -> bool {
        unreachable!("nothing waits on an address vector")
    }

    fn forget_addresses(&self, indices: &[u64]) {
        LENT.with_borrow_mut(|nodes| nodes[self.0].engine.forget_addresses(indices));
    }
}

impl World<'_> {
    /// The first of the nodes whose receives are this one's.
    pub(super) fn owner(&self, node: usize) -> usize {
        if self.sharing == Sharing::Pair { node.min(1) } else { node }
    }

    pub(super) fn with_callbacks<R>(&mut self, call: impl FnOnce() -> R) -> R {
        LENT.set(std::mem::take(&mut self.nodes));
        let result = call();
        self.nodes = LENT.take();
        result
    }

    pub(super) fn start_node(&mut self, number: usize) {
        let owner = self.nodes.get(self.owner(number)).filter(|_| self.owner(number) != number);
        let mut node = Node::sharing(&self.network, number, self.config, owner.map(|it| it.addresses.clone()));
        node.addresses.join(&(node.callback.clone() as _));
        if self.sharing == Sharing::Each || self.sharing == Sharing::Pair && number > 0 {
            let context = owner.and_then(|it| it.context.clone()).unwrap_or(Arc::new(SharedReceives::new(4, true)));
            node.engine.share(context.clone(), Arc::downgrade(&node.callback) as _, &node.addresses).unwrap();
            node.context = Some(context);
        }
        self.nodes.insert(number, node);
    }

    pub(super) fn cancel_at(&mut self, node: usize, context: u64) {
        match self.nodes[node].context.clone() {
            Some(shared) => self.with_callbacks(|| shared.cancel(context)),
            None => self.nodes[node].engine.cancel(context),
        }
    }

    pub(super) fn receive_at(&mut self, node: usize, request: &super::requests::SimReceive) {
        let request = &mut request.request();
        match self.nodes[node].context.clone() {
            Some(shared) => self.with_callbacks(|| shared.receive(request)).unwrap(),
            None => self.nodes[node].engine.receive(request).unwrap(),
        }
    }
}
