//! The vocabulary that all layers share: errors, flags, addresses, limits and settings. No I/O.

pub mod address;
mod error;
mod fifo;
mod flags;
mod profile;
mod format;
pub mod limits;
mod list;
mod nic;
pub mod quirks;
mod rma_iov;
mod secret;
pub mod settings;
pub mod status;

pub use address::{Address, Identity, Place, TcpPort};
pub use error::{Error, Result, is_scarcity};
pub(crate) use error::{refuse, refuse_if};
pub use fifo::Fifo;
pub use flags::{Flags, Order};
pub use format::Format;
pub use list::{LazyIndex, List, ListNodes};
pub use nic::Nic;
pub use profile::Profile;
pub use rma_iov::{RegionExtent, RmaIov, RmaIovs};
pub use secret::{AuthKey, Secret};
pub use settings::Settings;

/// Marks a branch as rare, so that the compiler keeps its tests and spills out of the common one.
#[cold]
pub fn cold_path() {}

/// An endpoint's number for one of its peers: small, dense, and reused once the peer is forgotten.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct PeerId(pub u32);

impl PeerId {
    /// Stands for any peer in a receive.
    pub const ANY: Self = Self(u32::MAX);

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// `ep_attr.type`.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[repr(u32)]
pub enum EndpointKind {
    #[default]
    Rdm = crate::sys::FI_EP_RDM,
    Msg = crate::sys::FI_EP_MSG,
    Dgram = crate::sys::FI_EP_DGRAM,
}

impl EndpointKind {
    /// In the order in which `fi_getinfo` lists them.
    pub const ALL: [Self; 3] = [Self::Rdm, Self::Msg, Self::Dgram];
}

/// The way that an operation's data took.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Path {
    Inline,
    Inject,
    Cma,
    Sar,
    Mmap,
    VerbsSend,
    VerbsRdma,
    Mapped,
    Tcp,
}

impl Path {
    /// The public name of each path, in the order of the variants.
    pub const NAMES: [&str; status::PATHS.len()] = status::PATHS;
}

/// Why a transfer could not take the fastest path.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Fallback {
    /// The peer's memory cannot be reached directly.
    Unavailable,
    /// A direct copy began, and the system refused it.
    Refused,
}

impl Fallback {
    /// What to tell the user about each, in the order of the variants.
    pub const REASONS: [&str; 2] = [
        "direct access to the peer's memory is disabled or not permitted",
        "the system refused a direct copy that had begun",
    ];
}
