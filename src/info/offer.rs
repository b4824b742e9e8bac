//! The table of what is offered: the domains of this machine, and each kind of endpoint at its limits.

use std::{net::IpAddr, sync::Arc};

use super::{ContextAttr, DomainAttr, EndpointAttr, EndpointKind, Info, LOCAL_DOMAIN, native};
use crate::{
    base::{Flags, Order, Result, Settings, limits, refuse},
    transport::{
        shm::handshake,
        verbs::{
            device::{NoPort, Port},
            rdm::Verbs,
        },
    },
};

/// Objects of one kind in a domain. Only memory and descriptors limit them, but libfabric wants a number.
const OBJECTS: usize = 1 << 16;
/// 64 fields of one bit.
const ANY_TAG: u64 = 0xaaaa_aaaa_aaaa_aaaa;
const TARGET_CAPS: Flags = Flags::REMOTE_ACCESS.union(Flags::RMA_EVENT);

/// One kind of endpoint at its limits.
pub fn offer(kind: EndpointKind, settings: &Settings, port: Option<&Arc<Port>>) -> Result<Box<Info>> {
    describe(kind, settings, port).ok_or_else(|| refuse!(FI_EINVAL, "the domain has no endpoints of type {kind:?}"))
}

/// The same, if the domain has that kind. Infos travel in boxes, to spare small stacks.
pub(super) fn describe(kind: EndpointKind, settings: &Settings, port: Option<&Arc<Port>>) -> Option<Box<Info>> {
    let mut info = match (kind, port) {
        (EndpointKind::Rdm, Some(port)) if !Verbs::runs_on(port, settings) => return None,
        (EndpointKind::Rdm, None) if settings.has_tcp() => {
            let mut info = reliable(settings, None);
            info.domain.caps |= Flags::REMOTE_COMM;
            info
        }
        (_, None) if !settings.has_shm() => return None,
        (EndpointKind::Rdm, _) => reliable(settings, port),
        (_, Some(port)) => native::offer(kind, port, domain(settings, Some(port)))?,
        (_, None) => engine_as(kind, settings),
    };
    (info.caps, info.fabric) =
        (info.transmit.caps | info.receive.caps | info.domain.caps, settings.profile.name.into());
    info.nic = port.map(|port| port.nic.clone());
    Some(info)
}

/// The engine on shared memory as a MSG or DGRAM endpoint, which lacks some capabilities.
fn engine_as(kind: EndpointKind, settings: &Settings) -> Box<Info> {
    let mut info = reliable(settings, None);
    (info.endpoint.kind, info.domain.max_ep_tx_ctx, info.domain.max_ep_rx_ctx) = (kind, 1, 1);
    let mut lacks = Flags::COLLECTIVE | Flags::NAMED_RX_CTX;
    if kind == EndpointKind::Msg {
        lacks |= Flags::DIRECTED | Flags::SOURCE | Flags::SOURCE_ERR;
        info.domain.max_err_data = handshake::DATA_SIZE;
    } else {
        lacks |= Flags::RMA | Flags::ATOMIC | Flags::READ | Flags::WRITE | TARGET_CAPS;
        // A datagram fits one record, so its send never waits for a receive.
        info.endpoint.max_msg_size = limits::INJECT_SIZE;
    }
    (info.transmit.caps, info.receive.caps) = (info.transmit.caps - lacks, info.receive.caps - lacks);
    info
}

/// The longest `auth_key`. Only RDM links on a network check one, so an endpoint that has shared memory takes none.
pub fn auth_key_limit(kind: EndpointKind, settings: &Settings) -> usize {
    if kind == EndpointKind::Rdm && !settings.has_shm() { limits::AUTH_KEY_SIZE } else { 0 }
}

fn reliable(settings: &Settings, port: Option<&Arc<Port>>) -> Box<Info> {
    let auth_key_size = auth_key_limit(EndpointKind::Rdm, settings);
    let domain = DomainAttr {
        auth_key_size,
        max_ep_tx_ctx: limits::CONTEXTS,
        max_ep_rx_ctx: limits::CONTEXTS,
        max_ep_stx_ctx: OBJECTS,
        max_ep_srx_ctx: OBJECTS,
        max_err_data: limits::ERROR_DATA,
        ..domain(settings, port)
    };
    let transfers = Flags::MSG | Flags::TAGGED | Flags::RMA | Flags::ATOMIC | Flags::COLLECTIVE | Flags::TRIGGER;
    let both = ContextAttr { order: Order::all(), iov_limit: limits::VECTORS, ..ContextAttr::default() };
    let transmit = ContextAttr {
        caps: transfers | Flags::SEND | Flags::READ | Flags::WRITE | Flags::FENCE | Flags::NAMED_RX_CTX,
        op_flags: Flags::TRANSMIT_DEFAULTS | Flags::TRIGGER,
        size: limits::TRANSMIT_QUEUE_SIZE,
        rma_iov_limit: limits::VECTORS,
        inject_size: limits::INJECT_SIZE,
        ..both
    };
    let sources = Flags::DIRECTED | Flags::SOURCE | Flags::SOURCE_ERR;
    let receive = ContextAttr {
        caps: transfers | TARGET_CAPS | sources | Flags::RECV | Flags::MULTI_RECV | Flags::TAGGED_MULTI_RECV,
        op_flags: Flags::RECEIVE_DEFAULTS | Flags::TRIGGER,
        size: limits::RECEIVE_QUEUE_SIZE,
        ..both
    };
    let endpoint = EndpointAttr {
        kind: EndpointKind::Rdm,
        protocol: settings.profile.protocol,
        protocol_version: 1,
        max_msg_size: limits::MESSAGE_SIZE,
        max_order_raw_size: limits::MESSAGE_SIZE,
        max_order_war_size: limits::MESSAGE_SIZE,
        max_order_waw_size: limits::MESSAGE_SIZE,
        mem_tag_format: ANY_TAG,
        tx_ctx_cnt: 1,
        rx_ctx_cnt: 1,
        auth_key_size,
    };
    Box::new(Info { transmit, receive, endpoint, domain, ..Info::default() })
}

fn domain(settings: &Settings, port: Option<&Arc<Port>>) -> DomainAttr {
    let remote = if port.is_some() || settings.claim_remote_comm { Flags::REMOTE_COMM } else { Flags::empty() };
    DomainAttr {
        name: port.map_or(LOCAL_DOMAIN, |port| &port.device).into(),
        caps: Flags::LOCAL_COMM | Flags::SHARED_AV | Flags::AV_USER_ID | remote,
        mr_key_size: 8,
        mr_iov_limit: 1,
        mr_cnt: OBJECTS,
        cq_data_size: 8,
        cq_cnt: OBJECTS,
        cntr_cnt: OBJECTS,
        ep_cnt: OBJECTS,
        tx_ctx_cnt: OBJECTS,
        rx_ctx_cnt: OBJECTS,
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        ..DomainAttr::default()
    }
}

/// The RDMA ports that the settings allow, as of now.
pub(super) fn ports(settings: &Settings) -> Result<Vec<Arc<Port>>, NoPort> {
    if !settings.has_verbs() {
        return Ok(Vec::new());
    }
    let (mut ports, Settings { iface, device_name, .. }) = (Port::all()?, settings);
    let begins = |name: &str, start: &str| start == "any" || name.starts_with(start);
    ports.retain(|port| (begins(&port.interface, iface) || port.device == *iface) && begins(&port.device, device_name));
    if ports.is_empty() {
        let [first, second] = ["iface", "device_name"].map(|name| settings.profile.variable(name));
        return Err(format!("no RDMA port matches {first}={iface:?} and {second}={device_name:?}").into());
    }
    Ok(ports)
}

/// The RDMA port behind an info's domain name, or `None` for the domain that has none. The source address chooses among
/// a device's addresses. With no name, this is the first domain that `fi_getinfo` would list.
pub fn port(info: &Info, settings: &Settings) -> Result<Option<Arc<Port>>> {
    let (name, needs_no_device) = (&info.domain.name, settings.has_shm() || settings.has_tcp());
    if needs_no_device && name == LOCAL_DOMAIN {
        return Ok(None);
    }
    let source = info.source.and_then(|source| source.socket).map(|socket| socket.ip().to_canonical());
    let ports = ports(settings).or_else(|none| none.scarcity.map_or(Ok(Vec::new()), Err))?;
    let named = ports.into_iter().filter(|port| name.is_empty() || port.device == *name);
    match named.min_by_key(|port| Some(port.address.ip()) != source) {
        None if !(needs_no_device && name.is_empty()) => {
            Err(refuse!(FI_EINVAL, "{} has no domain {name:?}; take the name from fi_getinfo", settings.profile.name))
        }
        port => Ok(port),
    }
}

/// Another port that is the equal of this one, if the settings allow two rails.
pub fn second_rail(first: &Port, settings: &Settings) -> Option<Arc<Port>> {
    let kind = |port: &Port| {
        let is_link_local = matches!(port.address.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local());
        (port.link, port.speed, port.address.is_ipv4(), is_link_local)
    };
    let is_equal =
        |port: &Arc<Port>| (&port.device, port.number) != (&first.device, first.number) && kind(port) == kind(first);
    (settings.rails > 1).then(|| ports(settings).ok()?.into_iter().find(is_equal)).flatten()
}
