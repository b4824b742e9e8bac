//! libfabric's flag words.

use crate::sys::{self, compat};

bitflags::bitflags! {
    /// Capabilities, operation flags and completion flags. As in libfabric, some high bits mean
    /// different things in different calls.
    #[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
    pub struct Flags: u64 {
        const MSG = sys::FI_MSG as u64;
        const RMA = sys::FI_RMA as u64;
        const TAGGED = sys::FI_TAGGED as u64;
        const ATOMIC = sys::FI_ATOMIC as u64;
        const COLLECTIVE = sys::FI_COLLECTIVE as u64;
        const READ = sys::FI_READ as u64;
        const WRITE = sys::FI_WRITE as u64;
        const RECV = sys::FI_RECV as u64;
        const SEND = sys::FI_SEND as u64;
        const REMOTE_READ = sys::FI_REMOTE_READ as u64;
        const REMOTE_WRITE = sys::FI_REMOTE_WRITE as u64;
        const MULTI_RECV = sys::FI_MULTI_RECV as u64;
        const REMOTE_CQ_DATA = sys::FI_REMOTE_CQ_DATA as u64;
        const MORE = sys::FI_MORE as u64;
        const PEEK = sys::FI_PEEK as u64;
        const TRIGGER = sys::FI_TRIGGER as u64;
        const FENCE = sys::FI_FENCE as u64;
        const COMPLETION = sys::FI_COMPLETION as u64;
        const INJECT = sys::FI_INJECT as u64;
        const INJECT_COMPLETE = sys::FI_INJECT_COMPLETE as u64;
        const TRANSMIT_COMPLETE = sys::FI_TRANSMIT_COMPLETE as u64;
        const DELIVERY_COMPLETE = sys::FI_DELIVERY_COMPLETE as u64;
        const AFFINITY = sys::FI_AFFINITY as u64;
        const MATCH_COMPLETE = sys::FI_MATCH_COMPLETE as u64;
        const AV_USER_ID = sys::FI_AV_USER_ID;
        const FIREWALL_ADDR = compat::FI_FIREWALL_ADDR;
        const TAGGED_DIRECTED_RECV = compat::FI_TAGGED_DIRECTED_RECV;
        const TAGGED_MULTI_RECV = compat::FI_TAGGED_MULTI_RECV;
        const HMEM = sys::FI_HMEM;
        const EXACT_DIRECTED_RECV = compat::FI_EXACT_DIRECTED_RECV;
        const SOURCE_ERR = sys::FI_SOURCE_ERR;
        const LOCAL_COMM = sys::FI_LOCAL_COMM;
        const REMOTE_COMM = sys::FI_REMOTE_COMM;
        const SHARED_AV = sys::FI_SHARED_AV;
        const PROV_ATTR_ONLY = sys::FI_PROV_ATTR_ONLY;
        const NUMERICHOST = sys::FI_NUMERICHOST;
        const RMA_EVENT = sys::FI_RMA_EVENT;
        const SOURCE = sys::FI_SOURCE;
        const NAMED_RX_CTX = sys::FI_NAMED_RX_CTX;
        const DIRECTED_RECV = sys::FI_DIRECTED_RECV;
        const CLAIM = sys::FI_CLAIM;
        const DISCARD = sys::FI_DISCARD;
        const SELECTIVE_COMPLETION = sys::FI_SELECTIVE_COMPLETION;
        const SYNC_ERR = sys::FI_SYNC_ERR;
        const SYMMETRIC = sys::FI_SYMMETRIC;

        /// Ours: a layer above the engine has posted the operation, and is told of its end.
        const DIVERTED = 1 << 15;
        /// Ours: the call is not an inject, so it gets a completion unless completion is selective.
        const REPORTABLE = 1 << 62;
        /// Ours: marks the place of a failure among completions.
        const FAILED = 1 << 63;
    }

    /// `msg_order`.
    #[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
    pub struct Order: u64 {
        const RAR = sys::FI_ORDER_RAR as u64;
        const RAW = sys::FI_ORDER_RAW as u64;
        const RAS = sys::FI_ORDER_RAS as u64;
        const WAR = sys::FI_ORDER_WAR as u64;
        const WAW = sys::FI_ORDER_WAW as u64;
        const WAS = sys::FI_ORDER_WAS as u64;
        const SAR = sys::FI_ORDER_SAR as u64;
        const SAW = sys::FI_ORDER_SAW as u64;
        const SAS = sys::FI_ORDER_SAS as u64;
        const RMA_RAR = sys::FI_ORDER_RMA_RAR;
        const RMA_RAW = sys::FI_ORDER_RMA_RAW;
        const RMA_WAR = sys::FI_ORDER_RMA_WAR;
        const RMA_WAW = sys::FI_ORDER_RMA_WAW;
        const ATOMIC_RAR = sys::FI_ORDER_ATOMIC_RAR;
        const ATOMIC_RAW = sys::FI_ORDER_ATOMIC_RAW;
        const ATOMIC_WAR = sys::FI_ORDER_ATOMIC_WAR;
        const ATOMIC_WAW = sys::FI_ORDER_ATOMIC_WAW;
    }
}

impl Flags {
    /// The capabilities with which some receives look at their source address.
    pub const REMOTE_ACCESS: Self = Self::REMOTE_READ.union(Self::REMOTE_WRITE);
    pub const DIRECTED: Self = Self::DIRECTED_RECV.union(Self::TAGGED_DIRECTED_RECV).union(Self::EXACT_DIRECTED_RECV);
    pub const COMPLETION_LEVELS: Self =
        Self::INJECT_COMPLETE.union(Self::TRANSMIT_COMPLETE).union(Self::DELIVERY_COMPLETE).union(Self::MATCH_COMPLETE);
    /// What `tx_attr.op_flags` may hold.
    pub const TRANSMIT_DEFAULTS: Self = Self::COMPLETION_LEVELS.union(Self::COMPLETION).union(Self::INJECT);
    /// What `rx_attr.op_flags` may hold. A receive meets every completion level.
    pub const RECEIVE_DEFAULTS: Self = Self::COMPLETION_LEVELS.union(Self::COMPLETION).union(Self::MULTI_RECV);
}

impl Order {
    /// The orders that cost nothing, because messages and atomics each start in one ordered record.
    pub const FREE: Self =
        Self::SAS.union(Self::ATOMIC_RAR).union(Self::ATOMIC_RAW).union(Self::ATOMIC_WAR).union(Self::ATOMIC_WAW);
}
