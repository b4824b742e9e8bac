//! `fi_endpoint`: from an `fi_info` to an endpoint and its object.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    arguments,
    domain::DomainObject,
    endpoint::{EndpointAttributes, OpenEndpoint},
    guard::guard,
    handles, info, object,
};
use crate::{
    base::{Error, Flags, Result, refuse, refuse_if},
    domain::Side,
    info::{Info, Refusal, check_endpoint},
    sys::{self, fi_info, fid_domain, fid_ep},
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the arguments are those of the same table's `endpoint2`.
    unsafe { open_with_flags(domain, info, out, 0, context) }
}

pub unsafe extern "C" fn open_with_flags(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: only a domain's own table leads here, and the manual has `info` and `out` null or valid.
    guard(|| unsafe {
        arguments::flags(flags, Flags::empty(), "fi_endpoint2")?;
        let (domain, info) = (object::get::<DomainObject>(domain), info::read_boxed(info)?);
        let (attributes, mut request) = (attributes(domain, &info, out)?, None);
        let inherit = |name: &mut _| handles::inherit(info.handle, name, &mut request);
        let endpoint = domain.endpoints().open(&info, &attributes.offer, inherit)?;
        OpenEndpoint { endpoint, attributes, request }.publish(sys::FI_CLASS_EP, out, context)
    })
}

/// Checks all that can be checked before an endpoint is made.
#[inline(never)]
pub fn attributes(domain: &DomainObject, info: &Info, out: *mut *mut fid_ep) -> Result<EndpointAttributes> {
    refuse_if!(out.is_null(), FI_EINVAL, "the place for the new endpoint is a null pointer");
    let (format, settings) = (domain.info.format, domain.domain.settings.clone());
    let offer = Arc::<Info>::from(domain.endpoints().offer(info.endpoint.kind)?);
    check_endpoint(&offer, info).map_err(unsupported_attributes)?;
    let (caps, destination, (sizes, defaults)) = (info.caps | info.receive.caps, info.destination, Default::default());
    let mut attributes = EndpointAttributes { format, settings, offer, caps, sizes, destination, defaults };
    attributes.set_defaults(Side::Transmit, info.transmit.op_flags.bits())?;
    attributes.set_defaults(Side::Receive, info.receive.op_flags.bits()).map(|()| attributes)
}

pub fn unsupported_attributes(refusal: Refusal) -> Error {
    refuse!(FI_EINVAL, "the attributes cannot be had: {refusal}")
}
