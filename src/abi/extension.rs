//! The tables of `include/rdma/fi_ext_weft.h`.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::{
    arguments::{self, required_mut},
    domain::DomainObject,
    endpoint::EndpointObject,
    guard::guard,
    object, string,
};
use crate::{
    base::{Flags, Path, refuse},
    domain::Domain,
    endpoint::{Endpoint, FlushKind},
    sys::{self, fi_addr_t, fi_weft_memory_ops_v1, fi_weft_ops_v1, fi_weft_path_stats, fid_domain, fid_ep},
};

static OPS: fi_weft_ops_v1 =
    fi_weft_ops_v1 { size: size_of::<fi_weft_ops_v1>(), flush: Some(flush), path_stats: Some(path_stats) };

pub fn find(name: &CStr) -> Option<*const c_void> {
    (name.to_bytes_with_nul() == sys::FI_WEFT_OPS_V1).then_some((&raw const OPS).cast())
}

unsafe extern "C" fn flush(ep: *mut fid_ep, destination: fi_addr_t, kind: u32, context: *mut c_void) -> isize {
    guard(|| {
        let kind = match kind {
            sys::FI_WEFT_FLUSH_LOCAL => FlushKind::Local,
            sys::FI_WEFT_FLUSH_REMOTE => FlushKind::Remote,
            sys::FI_WEFT_FLUSH_CANCEL => FlushKind::Cancel,
            other => return Err(refuse!(FI_EINVAL, "{other} is not a kind of flush")),
        };
        // SAFETY: the header asks for an open endpoint.
        unsafe { endpoint(ep) }?.flush(destination, kind, context as u64).map(|()| 0)
    })
}

unsafe extern "C" fn path_stats(ep: *mut fid_ep, name: *const c_char, out: *mut fi_weft_path_stats) -> c_int {
    // SAFETY: the header asks for an open endpoint, a string and a place to write; each is checked for null.
    guard(|| unsafe {
        let name = string(name).unwrap_or_default();
        let path = Path::NAMES.iter().position(|known| *known == name);
        let path = path.ok_or_else(|| refuse!(FI_EINVAL, "{name:?} is not one of the paths {:?}", Path::NAMES))?;
        let (messages, bytes) = endpoint(ep)?.path_counts(path);
        *required_mut(out, "the place for the counts")? = fi_weft_path_stats { messages, bytes };
        Ok(0)
    })
}

/// This table is not reached through the endpoint, so the application can pass any.
///
/// # Safety
/// `ep` is null, or an object that is not closed during `'a`.
unsafe fn endpoint<'a>(ep: *mut fid_ep) -> crate::base::Result<&'a Endpoint> {
    // SAFETY: `Foreign` asks the same of its pointer.
    let object = unsafe { object::Foreign::new(ep.cast()) }.get::<EndpointObject>();
    object
        .map(|object| &object.endpoint)
        .ok_or_else(|| refuse!(FI_EINVAL, "the table is for this provider's endpoints"))
}

static MEMORY_OPS: fi_weft_memory_ops_v1 =
    fi_weft_memory_ops_v1 { size: size_of::<fi_weft_memory_ops_v1>(), alloc: Some(alloc), free: Some(free) };

pub fn find_for_domain(name: &CStr) -> Option<*const c_void> {
    (name.to_bytes_with_nul() == sys::FI_WEFT_MEMORY_OPS_V1).then_some((&raw const MEMORY_OPS).cast())
}

unsafe extern "C" fn alloc(fid: *mut fid_domain, len: usize, flags: u64, out: *mut *mut c_void) -> c_int {
    guard(|| {
        // SAFETY: the header asks for an open domain and a place to write; each is checked for null.
        let (domain, out) = unsafe { (domain(fid)?, required_mut(out, "the place for the address")?) };
        arguments::flags(flags, Flags::empty(), "alloc")?;
        if len == 0 {
            return Err(refuse!(FI_EINVAL, "alloc needs a length of at least one byte"));
        }
        *out = domain.regions.allocations.allocate(len, !domain.settings.disable_direct)? as *mut c_void;
        Ok(0)
    })
}

unsafe extern "C" fn free(fid: *mut fid_domain, start: *mut c_void) -> c_int {
    // SAFETY: the header asks for an open domain, and it is checked for null.
    guard(|| unsafe { domain(fid) }?.regions.allocations.free(start.addr()).map(|()| 0))
}

/// # Safety
/// As for [`endpoint`].
unsafe fn domain<'a>(fid: *mut fid_domain) -> crate::base::Result<&'a Domain> {
    // SAFETY: `Foreign` asks the same of its pointer.
    let object = unsafe { object::Foreign::new(fid.cast()) }.get::<DomainObject>();
    object.map(|object| &*object.domain).ok_or_else(|| refuse!(FI_EINVAL, "the table is for this provider's domains"))
}
