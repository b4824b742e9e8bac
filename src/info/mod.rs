//! What is offered, and how an application's hints narrow it: `fi_getinfo` without the C.

pub mod address;
mod matching;
mod native;
mod offer;
mod query;

use std::sync::Arc;

pub use address::resolve;
pub use matching::{check_context, check_endpoint, is_only_local};
pub use offer::{auth_key_limit, offer, port, second_rail};
pub use query::{Hints, Query, is_named};

pub use crate::base::EndpointKind;
use crate::{
    base::{Address, AuthKey, Flags, Format, Nic, Order},
    sys::{self, compat},
    transport::verbs::rdma::RegionTerms,
};

/// Why something cannot be offered. Every provider sees every query, so this is news and not a warning.
pub type Refusal = String;

/// `fi_info`, with libfabric's names for the numbers. In hints, a zero or an empty name leaves the choice open.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Info {
    pub caps: Flags,
    /// The mode `FI_RX_CQ_DATA`: a write with remote data uses up a posted receive.
    pub data_takes_receive: bool,
    pub format: Format,
    pub source: Option<Address>,
    pub destination: Option<Address>,
    pub transmit: ContextAttr,
    pub receive: ContextAttr,
    pub endpoint: EndpointAttr,
    pub domain: DomainAttr,
    /// `auth_key` of `ep_attr` and of `domain_attr`. Hints may give a size and no key.
    pub endpoint_key: Option<AuthKey>,
    pub domain_key: Option<AuthKey>,
    pub fabric: String,
    /// In answers only.
    pub nic: Option<Arc<Nic>>,
    /// The address in `handle`: a passive endpoint's or a connection request's.
    pub handle: usize,
}

/// `fi_tx_attr` or `fi_rx_attr`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ContextAttr {
    pub caps: Flags,
    pub op_flags: Flags,
    pub order: Order,
    pub comp_order: u64,
    pub size: usize,
    pub iov_limit: usize,
    /// This and the next two are for transmitting only.
    pub rma_iov_limit: usize,
    pub inject_size: usize,
    pub tclass: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EndpointAttr {
    pub kind: EndpointKind,
    pub protocol: u32,
    pub protocol_version: u32,
    pub max_msg_size: usize,
    pub max_order_raw_size: usize,
    pub max_order_war_size: usize,
    pub max_order_waw_size: usize,
    pub mem_tag_format: u64,
    pub tx_ctx_cnt: usize,
    pub rx_ctx_cnt: usize,
    pub auth_key_size: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DomainAttr {
    pub name: String,
    pub caps: Flags,
    pub threading: ThreadingLevel,
    pub control_progress: Progress,
    pub data_progress: Progress,
    pub av_type: AvType,
    pub mr_mode: MrMode,
    pub mr_key_size: usize,
    pub mr_iov_limit: usize,
    pub mr_cnt: usize,
    pub cq_data_size: usize,
    pub cq_cnt: usize,
    pub cntr_cnt: usize,
    pub ep_cnt: usize,
    pub tx_ctx_cnt: usize,
    pub rx_ctx_cnt: usize,
    pub max_ep_tx_ctx: usize,
    pub max_ep_rx_ctx: usize,
    pub max_ep_stx_ctx: usize,
    pub max_ep_srx_ctx: usize,
    pub max_err_data: usize,
    pub auth_key_size: usize,
    pub max_ep_auth_key: usize,
    pub max_group_id: u32,
    pub tclass: u32,
}

/// The one of `all` whose C value is `raw`, or the first for `UNSPEC`.
fn choose<T: Copy + std::fmt::Debug>(name: &str, raw: u32, all: &[T], value: fn(T) -> u32) -> Result<T, Refusal> {
    let known = all.iter().copied().find(|&choice| raw == 0 || raw == value(choice));
    known.ok_or_else(|| format!("{name}: asked for {raw}, offered {all:?}"))
}

/// The byte of the IP header that a `tclass` names. What a label stands for depends on the site, so it names none.
pub fn traffic_class(tclass: u32) -> Result<Option<u8>, Refusal> {
    match tclass {
        sys::FI_TC_UNSPEC | sys::FI_TC_BEST_EFFORT..=sys::FI_TC_NETWORK_CTRL => Ok(None),
        _ if tclass & !63 == sys::FI_TC_DSCP => Ok(Some((tclass as u8) << 2)),
        _ => Err(format!("tclass: asked for {tclass:#x}, offered a label, or a DSCP up to 63")),
    }
}

pub fn endpoint_kind(raw: u32) -> Result<EndpointKind, Refusal> {
    choose("EndpointKind", raw, &EndpointKind::ALL, |kind| kind as u32)
}

/// C enumerations. The first variant is what the `UNSPEC` value comes to.
macro_rules! choices {
    ($($name:ident { $($variant:ident = $value:expr),* })*) => {$(
        #[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
        #[repr(u32)]
        pub enum $name {
            #[default]
            $($variant = $value),*
        }

        impl $name {
            pub fn from_raw(raw: u32) -> Result<Self, Refusal> {
                choose(stringify!($name), raw, &[$(Self::$variant),*], |choice| choice as u32)
            }
        }
    )*};
}

choices! {
    ThreadingLevel {
        Safe = sys::FI_THREAD_SAFE,
        Fid = sys::FI_THREAD_FID,
        Domain = sys::FI_THREAD_DOMAIN,
        Completion = sys::FI_THREAD_COMPLETION,
        Endpoint = sys::FI_THREAD_ENDPOINT
    }
    Progress {
        Manual = sys::FI_PROGRESS_MANUAL,
        Auto = sys::FI_PROGRESS_AUTO,
        ControlUnified = compat::FI_PROGRESS_CONTROL_UNIFIED
    }
    AvType { Either = sys::FI_AV_UNSPEC, Table = sys::FI_AV_TABLE, Map = sys::FI_AV_MAP }
}

/// The name of the domain that has no RDMA device, even if it has TCP. The others have their device's name.
const LOCAL_DOMAIN: &str = "shm";

bitflags::bitflags! {
    /// The bits of `mr_mode` that change what a domain does.
    #[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
    pub struct MrMode: i32 {
        const BASIC = compat::FI_MR_BASIC;
        const SCALABLE = compat::FI_MR_SCALABLE;
        const LOCAL = sys::FI_MR_LOCAL as i32;
        const ALLOCATED = sys::FI_MR_ALLOCATED as i32;
        const VIRT_ADDR = sys::FI_MR_VIRT_ADDR as i32;
        const PROV_KEY = sys::FI_MR_PROV_KEY as i32;
    }
}

impl MrMode {
    /// What `BASIC` stands for.
    const OF_BASIC: Self = Self::VIRT_ADDR.union(Self::ALLOCATED).union(Self::PROV_KEY);
    /// What endpoints without an engine require. The others require nothing.
    const OF_DEVICES: Self = Self::OF_BASIC.union(Self::LOCAL);

    /// What an RDM endpoint's device gains by, of the bits that an application offers. Accesses that are counted go
    /// through the engine, and gain nothing by the device's keys.
    fn kept_for_device(self, counts_accesses: bool) -> Self {
        if self.contains(Self::OF_BASIC) && !counts_accesses { Self::OF_BASIC } else { self & Self::ALLOCATED }
    }

    /// A native domain's keys are the device's own, and say nothing more.
    pub fn terms(self, is_native: bool) -> RegionTerms {
        let is_allocated = self.intersects(Self::BASIC | Self::ALLOCATED);
        let has_device_keys = !is_native && is_allocated && self.has_virtual_addresses() && self.has_provider_keys();
        RegionTerms { is_allocated, has_device_keys }
    }

    pub fn has_virtual_addresses(self) -> bool {
        self.intersects(Self::BASIC | Self::VIRT_ADDR)
    }

    pub fn has_provider_keys(self) -> bool {
        self.intersects(Self::BASIC | Self::PROV_KEY)
    }
}
