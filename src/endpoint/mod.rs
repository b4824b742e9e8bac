//! Endpoints: what the C tables need of one, and the reliable endpoint that joins an engine to a transport.

mod beyond;
mod bindings;
mod collective;
mod connected;
mod extras;
mod local;
mod native;
mod passive;
mod engine_endpoint;
mod require;
mod scalable;
mod shared;
mod triggered;

use std::{sync::Arc, time::Duration};

pub use bindings::Binding;
pub use collective::{Collective, Group, Kind};
pub use connected::{Connect, Connected, truncated};
pub use engine_endpoint::{EngineEndpoint, Setup};
pub use native::{Bounds, Descriptors, Native, has_atomic};
pub use passive::Passive;
pub use require::Require;
pub use scalable::{Context, Scalable};
pub use shared::{SharedContext, TransmitContext};
pub use triggered::{Post, Trigger};

pub use crate::engine::{Config, Envelope, FlushKind, Operands, Receive, Service, Transmit};
use crate::{
    base::{Address, Error, Flags, Result},
    domain::Side,
    mem::{Buffer, View},
    os::cancel::Uncancellable,
};

/// The pause between looks at a peer that is in the middle of a chunk. No lock may be held.
fn pause_for_copy() {
    let _uncancellable = Uncancellable::begin();
    std::thread::sleep(Duration::from_micros(200));
}

/// How a message may go without the cost of a [`Transmit`]. It is a constant at each call, so only one is compiled in.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Shortcut {
    /// Inline in a ring of shared memory.
    Ring,
    /// As one frame of the device.
    Device,
    /// As one record of whichever transport has the peer.
    Any,
}

/// The tables are generic over this, so each kind of endpoint gets its own, with no dispatch inside.
pub trait Endpoint: Require + Send + Sync + 'static {
    /// `FI_TRIGGER`, if it has [`Self::defer`].
    const TRIGGER: Flags = Flags::empty();
    /// Whether it is a queue pair of a device. If so, its operations come with their descriptors.
    const IS_NATIVE: bool = false;
    /// Whether `fi_recv` takes a null buffer as an empty one. Programs post such a receive before a connection is up,
    /// when they have no buffers yet, and other providers let them.
    const TAKES_NULL: bool = false;

    /// Tries a contiguous send on the small-message path. After `false`, nothing has been done.
    #[inline(always)]
    fn send_quickly(&self, _: &Envelope, _: View, _: Shortcut) -> bool {
        false
    }
    /// The same for a write to one region, without remote data.
    #[inline(always)]
    fn write_quickly(&self, _: &Envelope, _: View, _address: u64, _key: u64) -> bool {
        false
    }
    /// The same for a read of one region.
    #[inline(always)]
    fn read_quickly(&self, _: &Envelope, _: &Buffer, _address: u64, _key: u64) -> bool {
        false
    }
    /// As [`Self::send_quickly`], for a receive.
    #[inline(always)]
    fn receive_quickly(&self, _: &Receive) -> bool {
        false
    }
    fn transmit(&self, request: &Transmit) -> Result;
    fn receive(&self, request: &Receive) -> Result;
    /// For a native endpoint. With `quick`, only the small-message path is tried, and `Error::FI_EAGAIN` says that it
    /// does not apply.
    fn transmit_described(&self, request: &Transmit, _: &Descriptors, _quick: bool) -> Result {
        self.transmit(request)
    }
    fn receive_described(&self, request: &Receive, _: &Descriptors, _quick: bool) -> Result {
        self.receive(request)
    }
    fn defer(&self, _: Post, _: Trigger) -> Result {
        Err(Error::FI_ENOSYS)
    }
    fn cancel(&self, context: u64);
    fn flush(&self, destination: u64, kind: FlushKind, context: u64) -> Result;
    /// How many more operations are sure to be accepted.
    fn room(&self, side: Side) -> Result<usize>;

    fn bind(&self, binding: Binding, flags: Flags) -> Result;
    fn enable(self: &Arc<Self>) -> Result;
    /// What still uses it, if it cannot be closed.
    fn users(&self) -> Option<&'static str> {
        None
    }
    /// Lets go of all that it is bound to. Its operations are dropped silently.
    fn close(self: &Arc<Self>);
    /// Stands for the close in a forked child that cannot take its copy apart: queues and counters drive it no more.
    /// It takes no lock.
    fn disown(&self) {}
    fn name(&self) -> Address;
    fn rename(&self, name: Address) -> Result;
    /// Reads `FI_OPT_MIN_MULTI_RECV`, after setting it if a value is given.
    fn min_multi_recv(&self, value: Option<usize>) -> usize;
    /// The messages and bytes on a path, by its place in `Path::NAMES`.
    fn path_counts(&self, path: usize) -> (u64, u64);
    /// Itself, if it can join collective groups.
    fn reliable(self: &Arc<Self>) -> Option<&Arc<EngineEndpoint>> {
        None
    }
    /// Only `FI_EP_MSG` has one.
    fn connection(self: &Arc<Self>) -> Option<Arc<dyn Connect>> {
        None
    }
}
