//! Safe owners for the objects of libibverbs and librdmacm. No protocol and no policy lives here.
//!
//! A child holds an `Arc` of each parent, so objects are destroyed in the order that the libraries demand. The
//! libraries lock their own queues, so everything here may be shared between threads.

mod cm;
mod completion;
mod connection;
mod datagram;
mod failure;
mod library;
mod memory;
mod port;
mod post;
mod queue_pair;

pub use cm::{CmChannel, CmId, RdmaEvent, RdmaEventKind};
pub use completion::{CompletionChannel, CompletionQueue, Completions, Status, WorkCompletion};
pub use connection::{ConnectOptions, Connection};
pub use datagram::{AddressHandle, DatagramQueuePair, PortAddress, ROUTING_HEADER};
pub use failure::{Failure, Result, cannot, warned};
pub use memory::{Access, ProtectionDomain, Region, RegisteredBuffer, Slots};
pub use port::{Link, NoPort, Port};
pub use post::{Operation, PostFlags, Remote, Sge};
pub use queue_pair::{Depths, QueuePair, Queues, SharedReceiveQueue};
