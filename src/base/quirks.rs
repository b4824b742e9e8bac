//! Where Weft accepts more than libfabric's manual asks of it, and for whom.
//!
//! Each leniency names the program that needs it. Where none is known, it says that upstream's providers accept the
//! same. Eight more are in the shape of the code, and have no item here:
//!
//! - `fi_cq_readerr` does not branch on `err_data` and `err_data_size` when it has no data to give, since fabtests'
//!   `fi_rdm_tagged_peek` leaves them uninitialised (`abi/completion_queue.rs`).
//! - A connection request's `handle` is looked up and never followed, so it may be passed again after the request has
//!   been answered, as fabtests' `fi_cm_data` does when a step fails (`abi/handles.rs`).
//! - An array of descriptors is read only by an endpoint that has a use for them, so the others take a stale one, as
//!   upstream's `tcp` does. A descriptor in the array's place counts as none, since fabtests' `fi_multi_recv` passes that
//!   (`abi/post.rs`).
//! - The `caps` of each attribute in the hints are held against all that is offered, so one word can be copied into
//!   every field. No program is known to need this (`info/matching.rs`).
//! - A capability that is newer than the API asked for is granted if the hints name it, since MPICH passes an answer of
//!   the newest API back as hints for an older one (`info/matching.rs`).
//! - Counters and a shared transmit context can be bound after `fi_enable`, as Sandia OpenSHMEM does (`endpoint/base.rs`).
//! - A write that a counter counts has landed by then, with no `FI_DELIVERY_COMPLETE`, since Sandia OpenSHMEM's
//!   `shmem_quiet` relies on that. `FI_INJECT_COMPLETE` and a device's MSG endpoints are exempt (`engine/post.rs`).
//! - The contexts of a scalable endpoint take their own locks under `FI_THREAD_DOMAIN`, since Chapel asks for that level
//!   and gives each thread a context (`endpoint/base.rs`).

use std::sync::Once;

use super::{Error, Flags, Order, Result};

/// The length with which `fi_recv` posts a buffer on a MSG endpoint, a native endpoint or a shared receive context: 0
/// if the buffer is null. fabtests' `fi_shared_ctx` posts such a receive before it has allocated its buffers.
#[inline(always)]
pub fn receive_len(is_null: bool, len: usize) -> usize {
    #[cold]
    #[inline(never)]
    fn warn(len: usize) {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| log::warn!("fi_recv got a null buffer of {len} bytes, and posts it as an empty one"));
    }
    if is_null && len > 0 {
        warn(len);
        return 0;
    }
    len
}

/// Flags that a data call ignores where they mean nothing. No program is known to need this; upstream accepts them.
pub const IGNORED_CALL_FLAGS: Flags = Flags::MSG.union(Flags::TAGGED).union(Flags::SEND).union(Flags::RECV);

/// The order that is kept without being asked for: a send follows a write. No program is known to need this; upstream's
/// providers keep it, so one can rely on it unawares.
pub const IMPLIED_ORDER: Order = Order::SAW;

/// The answer to binding an address vector to a MSG endpoint, which has no use for one. fabtests' `ft_enable_ep` binds
/// the one that it has to endpoints of every type.
pub const BIND_UNUSED_ADDRESS_VECTOR: Result = Ok(());

/// The flags with which a queue or a counter is bound to one context of a scalable endpoint: those of the other side
/// are dropped. No program is known to need this; upstream's `sockets` accepts them.
pub fn context_bind_flags(flags: Flags, other_side: Flags) -> Flags {
    flags - other_side
}

/// The answer, with no warning, to a connection call on an endpoint that has no connection. fabtests' `fi_cq_data`
/// calls `fi_shutdown` on endpoints of every type.
pub const NO_CONNECTION: Error = Error::FI_ENOSYS;

/// The answer, with no warning, to a query for an operation and a datatype that do not go together. MPICH probes every
/// pair when it starts.
pub const UNSUPPORTED_PAIR: Error = Error::FI_EOPNOTSUPP;
