//! Endpoints, from the call that `abi` has decoded down to an engine or a queue pair.
//!
//! `open` makes an [`Endpoint`] of the right kind. A data call tries `quick`, and otherwise goes through `dispatch`.
//! `base` has what the two kinds of active endpoint share, and `engine_endpoint` and `native` what they do not.

mod base;
mod bindings;
mod collective;
mod connection;
mod dispatch;
mod engine_endpoint;
mod group;
mod native;
mod open;
mod passive;
mod quick;
mod scalable;
mod shared;
mod shm_msg;
mod triggered;

pub use base::{Declined, Tried};
pub use bindings::{Binding, TransmitContext};
pub use collective::{Collective, CollectiveKind};
pub use connection::{MsgConnection, truncated};
pub use dispatch::Endpoint;
pub use engine_endpoint::EngineEndpoint;
pub use group::Group;
pub use native::Descriptors;
pub use open::EndpointFactory;
pub use passive::PassiveEndpoint;
pub use quick::{EngineTier, Lent, NativeTier, NoTier, QuickTier};
pub use scalable::ScalableEndpoint;
pub use triggered::{Post, Trigger};

pub use crate::{
    engine::{Envelope, FlushKind, Operands, Receive, Rma, ShortAtomic, Transmit},
    transport::connector::Request,
};
