//! Memory that Rust does not own, as checked views: the application's buffers and shared segments.
//! Also the lock that leans on the application's threading promise.

pub mod atomic;
mod buffer;
mod descriptor;
mod entries;
mod iov;
mod lease;
mod lock;
mod resolved;
mod mapping;
mod segment;
mod shared_file;
mod vectors;
mod view;

pub use buffer::{Buffer, Loan, Payload, SourceBuffer, SpareLeases, TargetBuffer};
pub use descriptor::Descriptor;
pub use entries::Entries;
pub use iov::{Iov, Iovs};
pub use lease::Tie;
pub use lock::{Guard, Lock, Poison, Poisonable, Threading};
pub use mapping::Extension;
pub use mapping::page_size;
pub use resolved::Resolved;
pub use segment::{Published, ReadOnly, Segment, Words};
pub use shared_file::SharedFile;
pub use vectors::{Gather, Scatter};
pub use view::{View, ViewMut};
