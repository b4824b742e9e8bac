//! The quick tier: every way in which a call with one contiguous buffer can skip the general path.
//!
//! A method does the whole job or answers [`Declined`], and the general path gives the same result either way. `abi`
//! compiles each data call once for each tier, so that the tier's code is inlined and keeps its arguments in registers.
//! Each transmit has a limit of its own that is within `max_msg_size`.
//! The lock is taken in [`super::base::ActiveEndpoint::quickly`] alone.

use std::mem::ManuallyDrop;

use super::{
    base::{Declined, Tried},
    connection::{MsgConnection, PEER},
    dispatch::{Backend, Endpoint},
    native::Descriptors,
};
use crate::{
    domain::NO_ADDRESS,
    engine::{Envelope, Receive, ShortAtomic},
    mem::{Payload, SourceBuffer, TargetBuffer, View},
};

/// Holds the application's memory, which has no loans and so nothing to drop. A value that might be dropped in a panic
/// could not stay in registers.
pub type Lent<T> = ManuallyDrop<T>;

/// The quick paths of one kind of endpoint. The defaults are those of a kind that has none.
pub trait QuickTier {
    /// Whether calls are worth trying at all.
    const EXISTS: bool = true;
    /// Whether the methods look at their descriptors.
    const NEEDS_DESCRIPTORS: bool = false;

    /// Whether the endpoint is of this kind.
    fn serves(endpoint: &Endpoint) -> bool;

    #[inline(always)]
    fn send(_: &Endpoint, _: Envelope, _: Lent<SourceBuffer>, _: &Descriptors) -> Tried {
        Err(Declined)
    }

    /// A write to one region, without remote data.
    #[inline(always)]
    fn write(_: &Endpoint, _: Envelope, _: Lent<SourceBuffer>, _address: u64, _key: u64) -> Tried {
        Err(Declined)
    }

    /// A read of one region.
    #[inline(always)]
    fn read(_: &Endpoint, _: Envelope, _: Lent<TargetBuffer>, _address: u64, _key: u64) -> Tried {
        Err(Declined)
    }

    #[inline(always)]
    fn atomic(_: &Endpoint, _: Envelope, _: &ShortAtomic, _results: Lent<TargetBuffer>) -> Tried {
        Err(Declined)
    }

    #[inline(always)]
    fn receive(_: &Endpoint, _: Lent<Receive>, _: &Descriptors) -> Tried {
        Err(Declined)
    }
}

/// For the tables whose calls all take the general path.
pub struct NoTier;

impl QuickTier for NoTier {
    const EXISTS: bool = false;

    fn serves(_: &Endpoint) -> bool {
        true
    }
}

/// That of an endpoint with an engine. One of type `FI_EP_MSG` is `CONNECTED`.
pub struct EngineTier<const CONNECTED: bool>;

/// Runs work on the state of an endpoint whose backend is of the `$kind`.
macro_rules! quickly {
    ($endpoint:expr, $kind:ident, |$state:ident| $work:expr) => {
        match &$endpoint.backend {
            Backend::$kind(active) => active.quickly(
                #[inline(always)]
                |$state| $work,
            ),
            _ => Err(Declined),
        }
    };
}

impl<const CONNECTED: bool> EngineTier<CONNECTED> {
    #[inline(always)]
    fn directed(endpoint: &Endpoint, envelope: Envelope) -> Tried<Envelope> {
        if CONNECTED { check_up(endpoint).map(|()| Envelope { destination: PEER, ..envelope }) } else { Ok(envelope) }
    }
}

impl<const CONNECTED: bool> QuickTier for EngineTier<CONNECTED> {
    #[inline(always)]
    fn serves(endpoint: &Endpoint) -> bool {
        matches!(endpoint.backend, Backend::Engine(_)) && endpoint.connection.is_some() == CONNECTED
    }

    #[inline(always)]
    fn send(endpoint: &Endpoint, envelope: Envelope, buffer: Lent<SourceBuffer>, _: &Descriptors) -> Tried {
        let (envelope, data) = (Self::directed(endpoint, envelope)?, whole(&buffer)?);
        quickly!(endpoint, Engine, |state| posted(state.quick_engine()?.send_quickly(&envelope, data)))
    }

    #[inline(always)]
    fn write(endpoint: &Endpoint, envelope: Envelope, buffer: Lent<SourceBuffer>, address: u64, key: u64) -> Tried {
        let (envelope, data) = (Self::directed(endpoint, envelope)?, whole(&buffer)?);
        quickly!(endpoint, Engine, |state| posted(state.quick_engine()?.write_quickly(&envelope, data, address, key)))
    }

    #[inline(always)]
    fn read(endpoint: &Endpoint, envelope: Envelope, mut buffer: Lent<TargetBuffer>, address: u64, key: u64) -> Tried {
        let (envelope, buffer) = (Self::directed(endpoint, envelope)?, &mut *buffer);
        quickly!(endpoint, Engine, |state| posted(state.quick_engine()?.read_quickly(&envelope, buffer, address, key)))
    }

    #[inline(always)]
    fn atomic(
        endpoint: &Endpoint,
        envelope: Envelope,
        request: &ShortAtomic,
        mut results: Lent<TargetBuffer>,
    ) -> Tried {
        let (envelope, results) = (Self::directed(endpoint, envelope)?, &mut *results);
        quickly!(endpoint, Engine, |state| posted(state.quick_engine()?.atomic_quickly(&envelope, request, results)))
    }

    #[inline(always)]
    fn receive(endpoint: &Endpoint, mut request: Lent<Receive>, _: &Descriptors) -> Tried {
        if CONNECTED {
            if endpoint.connection.as_deref().is_some_and(MsgConnection::has_ended) {
                return Err(Declined);
            }
            request.source = NO_ADDRESS;
        }
        // A receive that matches nothing gives no work and wakes nobody, so it needs no follow-up.
        quickly!(endpoint, Engine, |state| posted(state.engine.receive_quickly(&mut request)))
    }
}

/// That of a native endpoint, for untagged messages.
pub struct NativeTier;

impl QuickTier for NativeTier {
    const NEEDS_DESCRIPTORS: bool = true;

    #[inline(always)]
    fn serves(endpoint: &Endpoint) -> bool {
        matches!(endpoint.backend, Backend::Native(_))
    }

    #[inline(always)]
    fn send(endpoint: &Endpoint, envelope: Envelope, buffer: Lent<SourceBuffer>, descriptors: &Descriptors) -> Tried {
        check_up(endpoint)?;
        quickly!(endpoint, Native, |state| state.send_quickly(&envelope, &buffer, descriptors))
    }

    #[inline(always)]
    fn receive(endpoint: &Endpoint, request: Lent<Receive>, descriptors: &Descriptors) -> Tried {
        quickly!(endpoint, Native, |state| state.receive_quickly(&request, descriptors))
    }
}

/// Declines if the endpoint has a connection that is not up.
#[inline(always)]
fn check_up(endpoint: &Endpoint) -> Tried<()> {
    if endpoint.connection.as_deref().is_none_or(MsgConnection::is_up) { Ok(()) } else { Err(Declined) }
}

#[inline(always)]
fn whole(buffer: &SourceBuffer) -> Tried<View<'_>> {
    if let Payload::Whole(data) = buffer.payload() { Ok(data) } else { Err(Declined) }
}

#[inline(always)]
fn posted(is_posted: bool) -> Tried {
    if is_posted { Ok(Ok(())) } else { Err(Declined) }
}
