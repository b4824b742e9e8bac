//! Memory that Rust does not own, as checked views: the application's buffers and shared segments.
//! Also the lock that leans on the application's threading promise.

pub mod atomic;
mod buffer;
mod entries;
mod lock;
mod mapping;
mod scratch;
mod segment;
mod view;

pub use buffer::{Buffer, Iov, Payload};
pub use entries::Entries;
pub use lock::{Guard, Lock, Poison, Poisonable, Threading};
pub use mapping::Extension;
pub use scratch::Scratch;
pub use segment::{Published, ReadOnly, Segment, Words};
pub use view::{View, ViewMut};
