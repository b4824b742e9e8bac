//! Runs scenarios. Each has a process of its own, which drives its peers by handing them closures.

pub mod allocations;
mod catalog;
mod config;
mod exchange;
pub mod host;
pub mod instructions;
mod ledger;
mod link;
mod node;
mod party;
mod peer;
mod settings;
mod wait;

pub use catalog::{Scenario, main};
pub use config::Config;
pub use exchange::*;
pub use ledger::{Batch, Done, Op};
pub use node::Node;
pub use party::*;
pub use peer::{Peer, Place};
pub use settings::{SETTINGS, set_parameter};
pub use wait::{Progress, linger, until, watch, within};
