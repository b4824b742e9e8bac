//! Narrows one offer to an application's hints, or says which field stands in the way. Pure functions.

use std::fmt::Debug;

use super::{ContextAttr, EndpointKind, Info, LOCAL_DOMAIN, MrMode, Progress, Refusal, traffic_class};
use crate::{
    base::{Flags, Order, Settings},
    sys::compat,
};

const MESSAGES: Flags = Flags::MSG.union(Flags::TAGGED).union(Flags::COLLECTIVE);
const MESSAGE_MODIFIERS: Flags = Flags::SEND.union(Flags::RECV);
const ONE_SIDED: Flags = Flags::RMA.union(Flags::ATOMIC);
const ONE_SIDED_MODIFIERS: Flags = Flags::READ.union(Flags::WRITE).union(Flags::REMOTE_ACCESS);
/// The secondary capabilities that cost nothing, and so come unasked.
const FREE: Flags = Flags::MULTI_RECV.union(Flags::LOCAL_COMM).union(Flags::REMOTE_COMM);
/// The capabilities that change what a call means, so that a program which takes all there is must not get them.
const ONLY_IF_NAMED: Flags = Flags::SOURCE_ERR.union(Flags::TAGGED_MULTI_RECV).union(Flags::EXACT_DIRECTED_RECV);
const SINCE_API_2: Flags =
    Flags::TAGGED_DIRECTED_RECV.union(Flags::TAGGED_MULTI_RECV).union(Flags::EXACT_DIRECTED_RECV);
/// The capabilities whose lack no call would report.
const IMPLICIT: Flags = Flags::DIRECTED
    .union(Flags::TAGGED_MULTI_RECV)
    .union(Flags::SOURCE)
    .union(Flags::SOURCE_ERR)
    .union(Flags::RMA_EVENT)
    .union(Flags::HMEM);
/// The orders that come unasked.
const ALWAYS_KEPT: Order = Order::FREE.union(crate::base::quirks::IMPLIED_ORDER);
const SHARED_CONTEXT: usize = usize::MAX;

fn require(holds: bool, field: &str, asked: impl Debug, offered: impl Debug) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(format!("{field}: asked for {asked:?}, offered {offered:?}")) }
}

fn check(offer: &Info, asked: &Info) -> Result<(), Refusal> {
    macro_rules! each {
        ($holds:expr, $($part:ident $attr:literal: $($field:ident)*;)*) => {$($(
            let (wanted, offered) = (asked.$part.$field, offer.$part.$field);
            require($holds(wanted, offered), concat!($attr, ".", stringify!($field)), wanted, offered)?;
        )*)*};
    }
    // Each is held against the whole offer; see `base::quirks`.
    for (field, caps) in [
        ("caps", asked.caps),
        ("tx_attr.caps", asked.transmit.caps),
        ("rx_attr.caps", asked.receive.caps),
        ("domain_attr.caps", asked.domain.caps),
    ] {
        require(offer.caps.contains(caps), field, caps - offer.caps, offer.caps)?;
    }
    let name =
        |field, wanted: &str, own| require(wanted.is_empty() || wanted.eq_ignore_ascii_case(own), field, wanted, own);
    name("fabric_attr.name", &asked.fabric, &offer.fabric)?;
    name("domain_attr.name", &asked.domain.name, &offer.domain.name)?;
    let order = |field, wanted, offered: Order| require(offered.contains(wanted), field, wanted, offered);
    order("tx_attr.msg_order", asked.transmit.order, offer.transmit.order)?;
    order("rx_attr.msg_order", asked.receive.order, offer.receive.order)?;
    each!(|wanted, offered| wanted == 0 || wanted == offered, endpoint "ep_attr": protocol;);
    each!(|wanted, offered: Flags| offered.contains(wanted), transmit "tx_attr": op_flags; receive "rx_attr": op_flags;);
    each!(|wanted, offered: u64| wanted & !offered == 0, transmit "tx_attr": comp_order; receive "rx_attr": comp_order;);
    each!(
        |wanted, offered| wanted <= offered,
        transmit "tx_attr": size iov_limit rma_iov_limit inject_size;
        receive "rx_attr": size iov_limit;
        endpoint "ep_attr": protocol_version max_msg_size max_order_raw_size max_order_war_size max_order_waw_size
            auth_key_size;
        domain "domain_attr": mr_key_size mr_iov_limit mr_cnt cq_data_size cq_cnt cntr_cnt ep_cnt tx_ctx_cnt rx_ctx_cnt
            max_ep_tx_ctx max_ep_rx_ctx max_ep_stx_ctx max_ep_srx_ctx max_err_data auth_key_size
            max_ep_auth_key max_group_id;
    );
    traffic_class(asked.transmit.tclass).and(traffic_class(asked.domain.tclass))?;
    let (wanted, most) = (&asked.endpoint, &offer.domain);
    for (field, wanted, most, shared) in [
        ("ep_attr.tx_ctx_cnt", wanted.tx_ctx_cnt, most.max_ep_tx_ctx, most.max_ep_stx_ctx),
        ("ep_attr.rx_ctx_cnt", wanted.rx_ctx_cnt, most.max_ep_rx_ctx, most.max_ep_srx_ctx),
    ] {
        require(wanted <= most || wanted == SHARED_CONTEXT && shared > 0, field, wanted, most)?;
    }
    Ok(())
}

/// Holds the attributes that a context is opened with against what it can have. `caps` are its endpoint's.
pub fn check_context(offer: &ContextAttr, caps: Flags, asked: &ContextAttr) -> Result<(), Refusal> {
    require(caps.contains(asked.caps & IMPLICIT), "caps", asked.caps & IMPLICIT, caps)?;
    require(offer.order.contains(asked.order), "msg_order", asked.order, offer.order)?;
    require(asked.comp_order & !offer.comp_order == 0, "comp_order", asked.comp_order, offer.comp_order)?;
    require(asked.size <= offer.size, "size", asked.size, offer.size)
}

/// The same for an endpoint, whose `fi_info` the application may have changed since `fi_getinfo`.
pub fn check_endpoint(offer: &Info, asked: &Info) -> Result<(), Refusal> {
    let transmit = ContextAttr { caps: asked.caps | asked.transmit.caps, ..asked.transmit };
    check_context(&offer.transmit, offer.caps, &transmit)?;
    check_context(&offer.receive, offer.caps, &asked.receive)
}

/// Whether capabilities rule out peers on other hosts.
pub fn is_only_local(caps: Flags) -> bool {
    caps & (Flags::LOCAL_COMM | Flags::REMOTE_COMM) == Flags::LOCAL_COMM
}

/// The capabilities that `asked` comes to. Asking for none is asking for all.
fn grant(offered: Flags, asked: Flags) -> Flags {
    if asked.is_empty() {
        return offered;
    }
    let mut caps = asked | FREE;
    if !caps.intersects(MESSAGES | ONE_SIDED) {
        caps |= (MESSAGES | ONE_SIDED) - Flags::COLLECTIVE;
    }
    for (primary, modifiers) in [(MESSAGES, MESSAGE_MODIFIERS), (ONE_SIDED, ONE_SIDED_MODIFIERS)] {
        if caps.intersects(primary) && !caps.intersects(modifiers) {
            caps |= modifiers;
        }
    }
    caps & offered
}

/// The modes from before API 1.5 are choices and not permissions, so they are given back.
fn mr_mode(asked: MrMode, version: u32) -> MrMode {
    match asked & (MrMode::BASIC | MrMode::SCALABLE) {
        old if old == MrMode::BASIC || old == MrMode::SCALABLE => old,
        _ if version < compat::version(1, 5) => MrMode::SCALABLE,
        _ => MrMode::empty(),
    }
}

/// The answer that an offer gives to hints, apart from its addresses.
pub fn narrow(
    mut offer: Box<Info>,
    hints: Option<&Info>,
    version: u32,
    settings: &Settings,
) -> Result<Box<Info>, Refusal> {
    let mut open = Box::<Info>::default();
    if settings.auto_progress {
        open.domain.data_progress = Progress::Auto;
    }
    let asked = hints.unwrap_or(&open);
    let named = asked.caps | asked.transmit.caps | asked.receive.caps | asked.domain.caps;
    // MPICH passes an answer of the newest API back as hints for an older one.
    if version < compat::version(2, 0) {
        offer.caps -= SINCE_API_2 - named;
    }
    check(&offer, asked)?;
    offer.handle = asked.handle;
    (offer.endpoint.auth_key_size, offer.endpoint_key) = (asked.endpoint.auth_key_size, asked.endpoint_key.clone());
    (offer.domain.auth_key_size, offer.domain_key) = (asked.domain.auth_key_size, asked.domain_key.clone());

    if named.contains(Flags::SOURCE_ERR) {
        require(named.contains(Flags::SOURCE), "caps", Flags::SOURCE_ERR, "it only with FI_SOURCE")?;
    }
    offer.caps -= ONLY_IF_NAMED - named;
    // The endpoint has to know, since it then opens no TCP port.
    if is_only_local(named) && settings.has_tcp() {
        offer.caps -= Flags::REMOTE_COMM;
    }
    if !asked.caps.is_empty() {
        offer.caps = grant(offer.caps, named);
    }
    offer.endpoint.tx_ctx_cnt = asked.endpoint.tx_ctx_cnt.max(1);
    offer.endpoint.rx_ctx_cnt = asked.endpoint.rx_ctx_cnt.max(1);
    // The other orders cost speed, so a program that gives hints gets those that it names.
    let order = hints.map_or(Order::all(), |asked| asked.transmit.order | asked.receive.order | ALWAYS_KEPT);
    for (given, asked, size) in
        [(&mut offer.transmit, asked.transmit, settings.tx_size), (&mut offer.receive, asked.receive, settings.rx_size)]
    {
        *given = ContextAttr {
            caps: grant(given.caps & offer.caps, asked.caps),
            op_flags: asked.op_flags,
            tclass: asked.tclass,
            order: given.order & order,
            size: if asked.size == 0 { given.size.min(size.max(1)) } else { asked.size },
            ..*given
        };
    }
    if asked.endpoint.mem_tag_format != 0 {
        offer.endpoint.mem_tag_format = asked.endpoint.mem_tag_format;
    }
    let (domain, asked) = (&mut offer.domain, &asked.domain);
    domain.caps &= offer.caps;
    (domain.threading, domain.av_type, domain.tclass) = (asked.threading, asked.av_type, asked.tclass);
    (domain.control_progress, domain.data_progress) = (asked.control_progress, asked.data_progress);
    let chosen = mr_mode(asked.mr_mode, version);
    let implied = if chosen == MrMode::BASIC { MrMode::OF_BASIC } else { MrMode::empty() };
    let allowed = hints.is_none() || (asked.mr_mode | implied).contains(domain.mr_mode);
    require(allowed, "domain_attr.mr_mode", asked.mr_mode, domain.mr_mode)?;
    if domain.mr_mode.is_empty() || !implied.is_empty() {
        // A job's ranks take each other's mode for their own, whether their hosts have a device or only TCP.
        let has_tcp = settings.has_tcp() && offer.endpoint.kind == EndpointKind::Rdm && !is_only_local(named);
        let is_kept = chosen.is_empty() && (domain.name != LOCAL_DOMAIN || has_tcp);
        let counts_accesses = hints.is_some_and(|hints| hints.caps.contains(Flags::RMA_EVENT));
        let kept = if is_kept { asked.mr_mode.kept_for_device(counts_accesses) } else { MrMode::empty() };
        domain.mr_mode = chosen | kept | (domain.mr_mode - implied);
    }
    if offer.data_takes_receive && hints.is_some_and(|hints| !hints.data_takes_receive) {
        require(asked.cq_data_size == 0, "mode", "remote data without FI_RX_CQ_DATA", "it only with that mode")?;
        (offer.data_takes_receive, domain.cq_data_size) = (false, 0);
    }
    Ok(offer)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{base::Profile, info::offer};

    fn narrowed(hints: Option<&Info>) -> Result<Info, Refusal> {
        let settings = Settings::read(&Profile::SHM, |_| None);
        let offer = offer(EndpointKind::Rdm, &settings, None).unwrap();
        narrow(offer, hints, compat::version(1, 17), &settings).map(|info| *info)
    }

    fn answer(change: impl FnOnce(&mut Info)) -> Result<Info, Refusal> {
        let mut hints = Info::default();
        change(&mut hints);
        narrowed(Some(&hints))
    }

    #[test]
    fn an_answer_given_as_hints_comes_back_the_same() {
        for first in [narrowed(None).unwrap(), answer(|hints| hints.caps = Flags::RMA | Flags::WRITE).unwrap()] {
            assert_eq!(narrowed(Some(&first)), Ok(first));
        }
    }

    #[test]
    fn only_the_primary_capabilities_asked_for_are_given() {
        let info = answer(|hints| hints.caps = Flags::TAGGED | Flags::SEND).unwrap();
        assert_eq!(info.caps - FREE, Flags::TAGGED | Flags::SEND);
        assert_eq!((info.transmit.caps, info.receive.caps - FREE), (Flags::TAGGED | Flags::SEND, Flags::TAGGED));
        assert_eq!(answer(|hints| hints.caps = Flags::RMA).unwrap().caps - FREE, Flags::RMA | ONE_SIDED_MODIFIERS);
    }

    #[test]
    fn hints_get_the_costly_orders_only_if_they_name_them() {
        assert_eq!(narrowed(None).unwrap().transmit.order, Order::all());
        assert_eq!(answer(|hints| hints.receive.order = Order::RAW).unwrap().transmit.order, Order::RAW | ALWAYS_KEPT);
    }

    #[test]
    fn a_refusal_names_the_field_and_both_values() {
        let refusal = answer(|hints| hints.transmit.inject_size = 4097);
        assert_eq!(refusal, Err("tx_attr.inject_size: asked for 4097, offered 4096".into()));
        let refusal = answer(|hints| hints.caps = Flags::MSG | Flags::REMOTE_COMM).unwrap_err();
        assert!(refusal.starts_with("caps: asked for Flags(REMOTE_COMM), offered"), "{refusal}");
    }

    #[test]
    fn a_host_with_tcp_alone_has_the_modes_of_one_with_a_device() {
        let settings = Settings::read(&Profile::WEFT, |_| None);
        let mode = |caps| {
            let mut hints = Info { caps, ..Info::default() };
            hints.domain.mr_mode = MrMode::OF_DEVICES;
            let offer = offer(EndpointKind::Rdm, &settings, None).unwrap();
            narrow(offer, Some(&hints), compat::version(1, 17), &settings).unwrap().domain.mr_mode
        };
        assert_eq!([mode(Flags::RMA), mode(Flags::RMA | Flags::LOCAL_COMM)], [MrMode::OF_BASIC, MrMode::empty()]);
    }

    #[test]
    fn no_registration_mode_is_required_and_old_ones_are_kept() {
        let (old, new) = (compat::version(1, 4), compat::version(1, 5));
        assert_eq!(mr_mode(MrMode::VIRT_ADDR | MrMode::PROV_KEY, new), MrMode::empty());
        assert_eq!(mr_mode(MrMode::BASIC, new), MrMode::BASIC);
        assert_eq!(mr_mode(MrMode::empty(), old), MrMode::SCALABLE);
    }
}
