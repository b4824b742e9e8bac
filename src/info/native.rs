//! What an RDMA device offers by itself: message and datagram endpoints, at the device's limits.

use std::sync::Arc;

use super::{ContextAttr, DomainAttr, EndpointAttr, EndpointKind, Info, MrMode};
use crate::{
    base::{
        Flags, Order,
        limits::{DEFAULT_QUEUE_SIZE, VECTORS},
    },
    sys,
    transport::verbs::{
        connector,
        device::{LinkLayer, Port},
    },
};

/// On a reliable queue pair a write or a send may pass an earlier read, and nothing else changes places.
const CONNECTED_ORDER: Order =
    Order::all().difference(Order::WAR.union(Order::SAR).union(Order::RMA_WAR).union(Order::ATOMIC_WAR));

/// The most bytes that come before a request's data in the send queue.
const REQUEST_HEADERS: usize = 68;

/// `domain` is what all kinds of endpoint have in common.
pub(super) fn offer(kind: EndpointKind, port: &Arc<Port>, domain: DomainAttr) -> Option<Box<Info>> {
    let (limits, is_connected) = (&port.limits, kind == EndpointKind::Msg);
    // A datagram's receive has two elements of ours.
    let vectors =
        if is_connected { limits.elements.min(limits.read_elements) } else { limits.elements.saturating_sub(2) };
    if vectors == 0 || !is_connected && !limits.datagrams {
        return None;
    }
    let atomics = if limits.atomics { Flags::ATOMIC } else { Flags::empty() };
    let one_sided = |access: Flags| if is_connected { Flags::RMA | atomics | access } else { Flags::empty() };
    let both = ContextAttr {
        order: if is_connected { CONNECTED_ORDER } else { Order::empty() },
        // Both sides share one completion queue.
        size: limits.queue_depth.min(limits.completion_depth / 2),
        iov_limit: vectors.min(VECTORS),
        ..ContextAttr::default()
    };
    let (largest, inline) = (if is_connected { limits.message_size } else { limits.mtu }, port.inline_size().ok()?);
    // mlx5 counts its depth in slots of 64 bytes, and a request takes as many as its headers and its inline data or
    // elements need. No attribute tells such a device from others, so none is offered more than would fit there.
    let slots = (REQUEST_HEADERS + inline.max(16 * both.iov_limit)).div_ceil(64).next_power_of_two();
    let transmit = ContextAttr {
        size: both.size.min((limits.queue_depth / slots).max(DEFAULT_QUEUE_SIZE)),
        caps: Flags::MSG | Flags::SEND | one_sided(Flags::READ | Flags::WRITE),
        op_flags: Flags::COMPLETION | Flags::INJECT | Flags::INJECT_COMPLETE | Flags::TRANSMIT_COMPLETE,
        rma_iov_limit: is_connected.into(),
        inject_size: inline.min(largest),
        ..both
    };
    let receive = ContextAttr {
        caps: Flags::MSG | Flags::RECV | one_sided(Flags::REMOTE_ACCESS),
        op_flags: Flags::RECEIVE_DEFAULTS - Flags::MULTI_RECV,
        ..both
    };
    let ordered = if is_connected { largest } else { 0 };
    let endpoint = EndpointAttr {
        kind,
        protocol: match port.link {
            _ if !is_connected => sys::FI_PROTO_IB_UD,
            LinkLayer::Iwarp => sys::FI_PROTO_IWARP,
            LinkLayer::InfiniBand | LinkLayer::Roce => sys::FI_PROTO_RDMA_CM_IB_RC,
        },
        protocol_version: 1,
        max_msg_size: largest,
        max_order_raw_size: ordered,
        max_order_waw_size: ordered,
        tx_ctx_cnt: 1,
        rx_ctx_cnt: 1,
        ..EndpointAttr::default()
    };
    let endpoints = limits.queue_pairs.min(limits.completion_queues);
    let domain = DomainAttr {
        caps: domain.caps & (Flags::LOCAL_COMM | Flags::REMOTE_COMM),
        mr_mode: MrMode::OF_DEVICES,
        mr_key_size: 4,
        mr_cnt: limits.regions,
        cq_data_size: if limits.immediate_data { 4 } else { 0 },
        ep_cnt: endpoints,
        tx_ctx_cnt: endpoints,
        rx_ctx_cnt: endpoints,
        max_ep_srx_ctx: if is_connected && limits.shared_depth > 0 { endpoints } else { 0 },
        max_err_data: connector::DATA_SIZE,
        ..domain
    };
    let data_takes_receive = is_connected && limits.immediate_data;
    Some(Box::new(Info { data_takes_receive, transmit, receive, endpoint, domain, ..Info::default() }))
}
