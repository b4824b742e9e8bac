//! The tables of `include/rdma/fi_ext_weft.h`. They are not reached through their objects, so the application can pass
//! any object, and each is checked.

use std::ffi::{c_char, c_int, c_void};

use super::{
    arguments::{self, required_mut},
    domain::DomainObject,
    endpoint::EndpointObject,
    guard::guard,
    object::checked,
    string,
};
use crate::{
    base::{Flags, Path, refuse, refuse_if},
    endpoint::FlushKind,
    sys::{self, fi_addr_t, fi_weft_memory_ops_v1, fi_weft_ops_v1, fi_weft_path_stats, fid_domain, fid_ep},
};

pub static OPS: fi_weft_ops_v1 =
    fi_weft_ops_v1 { size: size_of::<fi_weft_ops_v1>(), flush: Some(flush), path_stats: Some(path_stats) };

pub static MEMORY_OPS: fi_weft_memory_ops_v1 =
    fi_weft_memory_ops_v1 { size: size_of::<fi_weft_memory_ops_v1>(), alloc: Some(alloc), free: Some(free) };

const NO_ENDPOINT: &str = "the table is for this provider's endpoints";
const NO_DOMAIN: &str = "the table is for this provider's domains";

unsafe extern "C" fn flush(ep: *mut fid_ep, destination: fi_addr_t, kind: u32, context: *mut c_void) -> isize {
    guard(|| {
        let kind = match kind {
            sys::FI_WEFT_FLUSH_LOCAL => FlushKind::Local,
            sys::FI_WEFT_FLUSH_REMOTE => FlushKind::Remote,
            sys::FI_WEFT_FLUSH_CANCEL => FlushKind::Cancel,
            other => return Err(refuse!(FI_EINVAL, "{other} is not a kind of flush")),
        };
        // SAFETY: the header asks for an open endpoint.
        let EndpointObject { endpoint, .. } = unsafe { checked(ep, NO_ENDPOINT) }?;
        endpoint.flush(destination, kind, context as u64).map(|()| 0)
    })
}

unsafe extern "C" fn path_stats(ep: *mut fid_ep, name: *const c_char, out: *mut fi_weft_path_stats) -> c_int {
    // SAFETY: the header asks for an open endpoint, a string and a place to write; each is checked for null.
    guard(|| unsafe {
        let name = string(name).unwrap_or_default();
        let path = Path::NAMES.iter().position(|known| *known == name);
        let path = path.ok_or_else(|| refuse!(FI_EINVAL, "{name:?} is not one of the paths {:?}", Path::NAMES))?;
        let (messages, bytes) = checked::<EndpointObject>(ep, NO_ENDPOINT)?.endpoint.path_counts(path);
        *required_mut(out, "the place for the counts")? = fi_weft_path_stats { messages, bytes };
        Ok(0)
    })
}

unsafe extern "C" fn alloc(fid: *mut fid_domain, len: usize, flags: u64, out: *mut *mut c_void) -> c_int {
    // SAFETY: the header asks for an open domain and a place to write; each is checked for null.
    guard(|| unsafe {
        let DomainObject { domain, .. } = checked(fid, NO_DOMAIN)?;
        let out = required_mut(out, "the place for the address")?;
        arguments::flags(flags, Flags::empty(), "alloc")?;
        refuse_if!(len == 0, FI_EINVAL, "alloc needs a length of at least one byte");
        *out = domain.regions.allocate(len, !domain.settings.disable_direct)? as *mut c_void;
        Ok(0)
    })
}

unsafe extern "C" fn free(fid: *mut fid_domain, start: *mut c_void) -> c_int {
    guard(|| {
        // SAFETY: the header asks for an open domain, and it is checked for null.
        let DomainObject { domain, .. } = unsafe { checked(fid, NO_DOMAIN) }?;
        domain.regions.free(start.addr()).map(|()| 0)
    })
}
