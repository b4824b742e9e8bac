//! Opening what a domain has only if it is an RDMA device's own: endpoints without an engine.

use std::{ffi::c_int, sync::Arc};

use super::{
    domain::DomainObject,
    handles,
    opening::{Opening, Role, setup},
};
use crate::{
    base::{Result, refuse},
    endpoint::{Bounds, Connected, Native},
    info::{EndpointKind, Info},
    sys,
};

fn bare(domain: &DomainObject, info: &Info, offer: &Info) -> Result<Native> {
    let Some(protection) = domain.domain.native_protection() else {
        return Err(refuse!(
            FI_EDOMAIN,
            "open the domain from an fi_info of the endpoint's type, so that it pins regions"
        ));
    };
    let bounds = Bounds {
        caps: offer.caps,
        largest: offer.endpoint.max_msg_size,
        inject_size: offer.transmit.inject_size,
        vectors: offer.transmit.iov_limit,
        has_data: offer.domain.cq_data_size > 0,
    };
    Ok(Native::new(&domain.domain, protection, setup(domain, info, offer)?, bounds))
}

/// # Safety
/// As for [`Opening::finish`].
#[inline(never)]
pub unsafe fn open(domain: &DomainObject, info: &Info, opening: Opening) -> Result<c_int> {
    let native = bare(domain, info, &opening.offer)?;
    let mut name = setup(domain, info, &opening.offer)?.source;
    // SAFETY: the caller's promise.
    unsafe {
        if info.endpoint.kind == EndpointKind::Dgram {
            return opening.finish(Arc::new(native.for_datagrams()?), Role::Plain);
        }
        let (request, lease) = handles::inherit(info.handle, &mut name)?.unzip();
        let endpoint = Arc::new(Connected::over_device(native, name, request)?);
        opening.finish(endpoint, lease.map_or(Role::Plain, Role::Answering))
    }
}

/// `info` is the domain's, with the context's receive attributes.
///
/// # Safety
/// As for [`Opening::finish`].
#[inline(never)]
pub unsafe fn open_shared_receives(domain: &DomainObject, info: &Info, opening: Opening) -> Result<c_int> {
    if opening.offer.domain.max_ep_srx_ctx == 0 {
        return Err(refuse!(FI_ENOSYS, "endpoints of this type and device cannot share receives"));
    }
    let (shared, out) = (bare(domain, info, &opening.offer)?.for_shared_receives()?, opening.out);
    // SAFETY: the caller's promise.
    unsafe {
        opening.finish(Arc::new(shared), Role::Plain).inspect(|_| (**out).fid.fclass = sys::FI_CLASS_SRX_CTX as usize)
    }
}
