//! Safe owners for the objects of libibverbs and librdmacm. No protocol and no policy lives here.
//!
//! A child holds an `Arc` of each parent, so objects are destroyed in the order that the libraries demand. The
//! libraries lock their own queues and `cm.rs` locks its ids, so everything here may be shared between threads.

mod async_events;
mod cm;
mod completion;
mod connection;
mod datagram;
mod error;
mod lasting;
mod library;
mod memory;
mod nic;
mod port;
mod post;
mod queue_pair;
mod rdma_qp;

pub use async_events::{AsyncEvents, Fault, LastReceive};
pub use cm::{CmChannel, CmId, CmOutcome, PortAddress, RdmaEvent, RdmaEventKind};
pub use completion::{CompletionChannel, DeviceCompletionQueue, WorkCompletion, WorkCompletions, WorkStatus};
pub use connection::{ConnectOptions, Connection};
pub use datagram::{AddressHandle, DatagramQueuePair, ROUTING_HEADER};
pub use error::{DeviceError, Result, cannot, warned};
#[cfg(test)]
pub use memory::MemoryKeys;
pub use memory::{
    AccessFlags, Hold, Pinned, PinnedRegion, ProtectionDomain, RegisteredBuffer, RemoteMemory, Sge, Slots,
};
pub use port::{LinkLayer, NoPort, Port};
pub use post::{CHAIN, PostFlags, SendOpcode, WorkRequest};
pub use queue_pair::{Depths, QueuePair, Queues, SharedReceiveQueue};
pub use rdma_qp::{LocalAccess, RdmaQp};
