//! `fi_info` to [`Info`] and back.
//!
//! The attribute structures are reached field by field, since the running libfabric's may be shorter than the headers'.

use std::{ptr, slice};

use super::{address::encode, provider, string};
use crate::{
    base::{
        Address, AuthKey, Error, Flags, Format, Order, Profile, Result, Settings, limits::AUTH_KEY_SIZE, refuse,
        refuse_if,
    },
    info::{
        AvType, Hints, Info, MrMode, Progress, Refusal, ThreadingLevel,
        address::{decode_source, guess_format},
        auth_key_limit,
    },
    sys::{self, compat, fi_info},
};

/// Calls `$copy!(attribute, part: fields)` for the numbers that have one name on both sides.
macro_rules! numbers {
    ($copy:ident) => {
        $copy!(tx_attr, transmit: comp_order size iov_limit rma_iov_limit inject_size tclass);
        $copy!(rx_attr, receive: comp_order size iov_limit);
        $copy!(ep_attr, endpoint: protocol protocol_version max_msg_size max_order_raw_size max_order_war_size
            max_order_waw_size mem_tag_format tx_ctx_cnt rx_ctx_cnt auth_key_size);
        $copy!(domain_attr, domain: mr_key_size mr_iov_limit mr_cnt cq_data_size cq_cnt cntr_cnt ep_cnt tx_ctx_cnt
            rx_ctx_cnt max_ep_tx_ctx max_ep_rx_ctx max_ep_stx_ctx max_ep_srx_ctx max_err_data auth_key_size tclass);
    };
}

/// Reads the info that an object is opened with. What is unspecified becomes the default choice, or zero. It is
/// boxed, to spare small stacks.
///
/// # Safety
/// `raw` is null or a valid `fi_info`, in which any pointer may be null.
#[inline(never)]
pub unsafe fn read_boxed(raw: *const fi_info) -> Result<Box<Info>> {
    refuse_if!(raw.is_null(), FI_EINVAL, "the fi_info is null");
    let settings = provider::settings();
    // SAFETY: `raw` is valid, and every supported libfabric has the fields of 1.17.
    let hints = unsafe { read_hints(raw, compat::version(1, 17), &settings) };
    let info = hints.map_err(|refusal| refuse!(FI_EINVAL, "the fi_info is not one of this provider: {refusal}"))?.info;
    let has_hmem = info.caps.contains(Flags::HMEM);
    refuse_if!(has_hmem, FI_EINVAL, "the fi_info has FI_HMEM, and device memory is not supported");
    let limit = auth_key_limit(info.endpoint.kind, &settings);
    for (size, key) in
        [(info.domain.auth_key_size, &info.domain_key), (info.endpoint.auth_key_size, &info.endpoint_key)]
    {
        refuse_if!(size > limit, FI_EINVAL, "the auth_key_size is {size}, and such endpoints take at most {limit}");
        refuse_if!(size != 0 && key.is_none(), FI_EINVAL, "the fi_info has an auth_key_size, and its auth_key is null");
    }
    Ok(info)
}

/// Reads the fields that the API `version` has.
///
/// # Safety
/// As for [`read_boxed`], but not null, and with structures of that version or a later one.
pub unsafe fn read_hints(raw: *const fi_info, version: u32, settings: &Settings) -> Result<Hints, Refusal> {
    let (mut info, mut any_kind) = (Box::<Info>::default(), true);
    // SAFETY: `raw` is a valid `fi_info`. Each pointer is checked before it is followed.
    unsafe {
        macro_rules! get {
            ($attr:ident, $part:ident: $($field:ident)*) => {
                if !(*raw).$attr.is_null() {
                    $(info.$part.$field = (*(*raw).$attr).$field;)*
                }
            };
        }
        macro_rules! get_flags {
            ($attr:ident, $part:ident) => {
                if !(*raw).$attr.is_null() {
                    info.$part.caps = Flags::from_bits_retain((*(*raw).$attr).caps);
                    info.$part.op_flags = Flags::from_bits_retain((*(*raw).$attr).op_flags);
                    info.$part.order = Order::from_bits_retain((*(*raw).$attr).msg_order);
                }
            };
        }
        numbers!(get);
        get_flags!(tx_attr, transmit);
        get_flags!(rx_attr, receive);
        info.caps = Flags::from_bits_retain((*raw).caps);
        let mode = (*raw).mode | if (*raw).rx_attr.is_null() { 0 } else { (*(*raw).rx_attr).mode };
        info.data_takes_receive = mode & sys::FI_RX_CQ_DATA != 0;
        info.handle = (*raw).handle.expose_provenance();
        let (endpoint, domain, fabric) = ((*raw).ep_attr, (*raw).domain_attr, (*raw).fabric_attr);
        // A larger size is refused later. It may be `FI_AV_AUTH_KEY`, which is no length.
        let key = |bytes: *mut u8, size| {
            let is_given = !bytes.is_null() && (1..=AUTH_KEY_SIZE).contains(&size);
            is_given.then(|| AuthKey(slice::from_raw_parts(bytes, size).into()))
        };
        if !endpoint.is_null() {
            info.endpoint_key = key((*endpoint).auth_key, info.endpoint.auth_key_size);
            any_kind = (*endpoint).type_ == sys::FI_EP_UNSPEC;
            info.endpoint.kind = crate::info::endpoint_kind((*endpoint).type_)?;
        }
        if !domain.is_null() {
            info.domain_key = key((*domain).auth_key, info.domain.auth_key_size);
            info.domain.name = string((*domain).name).unwrap_or_default().into();
            info.domain.caps = Flags::from_bits_retain((*domain).caps);
            info.domain.threading = ThreadingLevel::from_raw((*domain).threading)?;
            info.domain.control_progress = Progress::from_raw((*domain).control_progress)?;
            info.domain.data_progress = match *compat::data_progress(domain) {
                sys::FI_PROGRESS_UNSPEC if settings.auto_progress => Progress::Auto,
                asked => Progress::from_raw(asked)?,
            };
            info.domain.av_type = AvType::from_raw((*domain).av_type)?;
            info.domain.mr_mode = MrMode::from_bits_truncate((*domain).mr_mode);
            info.domain.max_ep_auth_key = compat::MAX_EP_AUTH_KEY.of(domain, version).map_or(0, |field| *field);
            info.domain.max_group_id = compat::MAX_GROUP_ID.of(domain, version).map_or(0, |field| *field);
        }
        if !fabric.is_null() {
            info.fabric = string((*fabric).name).unwrap_or_default().into();
        }
        let ends = [((*raw).src_addr, (*raw).src_addrlen), ((*raw).dest_addr, (*raw).dest_addrlen)]
            .map(|(bytes, len)| (!bytes.is_null() && len > 0).then(|| slice::from_raw_parts(bytes.cast::<u8>(), len)));
        read_addresses(&mut info, (*raw).addr_format, ends, settings)?;
        Ok(Hints { info, any_kind, any_format: (*raw).addr_format == sys::FI_FORMAT_UNSPEC })
    }
}

fn read_addresses(
    info: &mut Info,
    format: u32,
    [source, destination]: [Option<&[u8]>; 2],
    settings: &Settings,
) -> Result<(), Refusal> {
    let known = match format {
        sys::FI_FORMAT_UNSPEC => Some(source.or(destination).map_or(Format::preferred(settings), guess_format)),
        compat::FI_SOCKADDR_IP => Some(Format::Socket),
        _ => Format::ALL.into_iter().find(|&known| known as u32 == format),
    };
    let format = known.ok_or_else(|| format!("addr_format: asked for {format}, offered {:?}", Format::ALL))?;
    let read = |field, bytes: Option<&[u8]>| {
        let address = bytes.map(|bytes| decode_source(format, bytes, settings)).transpose();
        address.map_err(|_| format!("{field} is not an address in the format {format:?}"))
    };
    (info.format, info.source) = (format, read("src_addr", source)?);
    info.destination = read("dest_addr", destination)?.map(Address::fixed);
    Ok(())
}

/// A copy that `fi_freeinfo` can free.
pub fn allocate<T>(bytes: &[u8]) -> Result<*mut T> {
    // SAFETY: the block is checked, and is longer than the bytes by the NUL that makes a name a string.
    unsafe {
        let copy = ptr::NonNull::new(libc::calloc(bytes.len() + 1, 1)).ok_or(Error::FI_ENOMEM)?.as_ptr();
        ptr::copy_nonoverlapping(bytes.as_ptr(), copy.cast(), bytes.len());
        Ok(copy.cast())
    }
}

/// A new list for `fi_freeinfo`. The core adds `prov_name` and the versions to what `fi_getinfo` returns.
pub fn write(infos: &[Info], profile: &Profile) -> Result<*mut fi_info> {
    infos.iter().try_rfold(ptr::null_mut(), |next, info| {
        // SAFETY: with null, `fi_dupinfo` gives a zeroed info with every attribute. The list is ours until it returns.
        unsafe {
            let raw = sys::fi_dupinfo(ptr::null());
            if raw.is_null() {
                sys::fi_freeinfo(next);
                return Err(Error::FI_ENOMEM);
            }
            (*raw).next = next;
            fill(raw, info, profile).map(|()| raw).inspect_err(|_| sys::fi_freeinfo(raw))
        }
    })
}

/// # Safety
/// `raw` is fresh from `fi_dupinfo`.
unsafe fn fill(raw: *mut fi_info, info: &Info, profile: &Profile) -> Result {
    // SAFETY: `fi_dupinfo` has given `raw` all its attributes, and nothing else uses it.
    unsafe {
        macro_rules! set {
            ($attr:ident, $part:ident: $($field:ident)*) => { $((*(*raw).$attr).$field = info.$part.$field;)* };
        }
        macro_rules! set_flags {
            ($attr:ident, $part:ident) => {
                (*(*raw).$attr).caps = info.$part.caps.bits();
                (*(*raw).$attr).op_flags = info.$part.op_flags.bits();
                (*(*raw).$attr).msg_order = info.$part.order.bits();
            };
        }
        numbers!(set);
        set_flags!(tx_attr, transmit);
        set_flags!(rx_attr, receive);
        ((*raw).caps, (*raw).addr_format) = (info.caps.bits(), info.format as u32);
        let mode = if info.data_takes_receive { sys::FI_RX_CQ_DATA } else { 0 };
        ((*raw).mode, (*(*raw).rx_attr).mode) = (mode, mode);
        (*raw).handle = ptr::with_exposed_provenance_mut(info.handle);
        (*(*raw).ep_attr).type_ = info.endpoint.kind as u32;
        (*(*raw).fabric_attr).name = allocate(info.fabric.as_bytes())?;
        let domain = (*raw).domain_attr;
        (*domain).name = allocate(info.domain.name.as_bytes())?;
        let copy_key = |key: &Option<AuthKey>| key.as_ref().map_or(Ok(ptr::null_mut()), |key| allocate(&key.0));
        (*(*raw).ep_attr).auth_key = copy_key(&info.endpoint_key)?;
        (*domain).auth_key = copy_key(&info.domain_key)?;
        (*domain).caps = info.domain.caps.bits();
        (*domain).threading = info.domain.threading as u32;
        (*domain).control_progress = info.domain.control_progress as u32;
        *compat::data_progress(domain) = info.domain.data_progress as u32;
        (*domain).resource_mgmt = sys::FI_RM_ENABLED;
        (*domain).av_type = info.domain.av_type as u32;
        (*domain).mr_mode = info.domain.mr_mode.bits();
        // The running library has allocated the structure. Counters have all 64 bits.
        for limit in [compat::MAX_CNTR_VALUE, compat::MAX_ERR_CNTR_VALUE] {
            limit.of(domain, sys::fi_version()).into_iter().for_each(|field| *field = u64::MAX);
        }
        (*raw).nic = info.nic.as_deref().map_or(Ok(ptr::null_mut()), super::nic::write)?;
        let copy = |end: Option<Address>| match end.map(|address| encode(info.format, &address, profile)) {
            Some(bytes) => allocate(&bytes).map(|copy| (copy, bytes.len())),
            None => Ok((ptr::null_mut(), 0)),
        };
        ((*raw).src_addr, (*raw).src_addrlen) = copy(info.source)?;
        ((*raw).dest_addr, (*raw).dest_addrlen) = copy(info.destination)?;
    }
    Ok(())
}
