//! The engine's transport over reliable queue pairs, one for each peer, made at the first send.
//!
//! Records are copied to registered buffers and sent to a receive queue that all links share, if the device has one.
//! Credits ensure that a buffer is waiting there, so nothing depends on receiver-not-ready retries, which iWARP lacks.
//! Bulk data moves by RDMA, on queue pairs of its own. Only send, read and write are used, with one element each,
//! so every device can do it.

mod admission;
mod connect;
mod progress;
mod links;
mod endpoint;
mod buffers;
mod link;
mod notes;
mod credits;
mod interface;
mod sending;
mod watch;
mod wire;
mod work_id;

#[cfg(test)]
pub use wire::fuzz;

pub use endpoint::Verbs;
