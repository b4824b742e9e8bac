//! What a context's attributes ask of the endpoint that does its work.

use super::{EngineEndpoint, Native, SharedContext};
use crate::base::Order;

pub trait Require {
    /// From now on it also keeps these orders, and takes at least this many transmit operations.
    fn require(&self, order: Order, transmit_size: usize);
}

impl Require for EngineEndpoint {
    fn require(&self, order: Order, transmit_size: usize) {
        self.control(|engine| engine.require(order, transmit_size));
    }
}

/// A queue pair always keeps the orders that it offers, and no transmit context can be bound to it.
impl Require for Native {
    fn require(&self, _: Order, _: usize) {}
}

/// Nothing can be bound to it.
impl Require for SharedContext {
    fn require(&self, _: Order, _: usize) {}
}
