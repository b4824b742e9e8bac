//! `fi_ops_cm` of active endpoints.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    address,
    arguments::{self, array},
    endpoint::{EndpointAttributes, EndpointObject, Endpoints, NO_CM},
    guard::guard,
    object,
};
use crate::{
    base::{Flags, Result, quirks},
    endpoint::MsgConnection,
    sys::{fi_ops_cm, fid, fid_ep},
};

pub static OPS: fi_ops_cm = fi_ops_cm {
    setname: Some(setname),
    getname: Some(getname::<EndpointObject>),
    getpeer: Some(getpeer),
    connect: Some(connect),
    accept: Some(accept),
    shutdown: Some(shutdown),
    join: Some(super::collective::join),
    ..NO_CM
};

/// # Safety
/// `ep` is an [`EndpointObject`] that is not closed during `'a`.
unsafe fn connection<'a>(ep: *mut fid_ep) -> Result<&'a Arc<MsgConnection>> {
    // SAFETY: the caller vouches for the object's type.
    unsafe { object::get::<EndpointObject>(ep) }.endpoint.connection.as_ref().ok_or(quirks::NO_CONNECTION)
}

pub unsafe extern "C" fn getname<T: Endpoints>(ep: *mut fid, to: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: only the table of an open `T` leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe {
        let object = object::get::<T>(ep);
        object.attributes().copy_name(&object.endpoints()[0].name(), to, len)
    })
}

unsafe extern "C" fn getpeer(ep: *mut fid_ep, to: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: only an endpoint's own table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe { object::get::<EndpointObject>(ep).attributes().copy_name(&connection(ep)?.peer()?, to, len) })
}

unsafe extern "C" fn setname(ep: *mut fid, from: *mut c_void, len: usize) -> c_int {
    // SAFETY: only an endpoint's own table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe {
        let object = object::get::<EndpointObject>(ep);
        let EndpointAttributes { format, settings, .. } = object.attributes();
        object.endpoint.rename(address::read_name(*format, from, len, settings)?).map(|()| 0)
    })
}

/// Without an address, it goes to the `dest_addr` that the endpoint was opened with.
unsafe extern "C" fn connect(ep: *mut fid_ep, to: *const c_void, data: *const c_void, len: usize) -> c_int {
    // SAFETY: only an endpoint's own table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe {
        let (object, connection) = (object::get::<EndpointObject>(ep), connection(ep)?);
        let EndpointAttributes { format, settings, destination, .. } = object.attributes();
        let to = match *destination {
            Some(destination) if to.is_null() => destination,
            _ => address::read(*format, to, settings)?.0,
        };
        connection.connect(to, array(data.cast(), len, "the private data")?).map(|()| 0)
    })
}

unsafe extern "C" fn accept(ep: *mut fid_ep, data: *const c_void, len: usize) -> c_int {
    // SAFETY: only an endpoint's own table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe { connection(ep)?.accept(array(data.cast(), len, "the private data")?) }.map(|()| 0))
}

unsafe extern "C" fn shutdown(ep: *mut fid_ep, flags: u64) -> c_int {
    guard(|| {
        arguments::flags(flags, Flags::empty(), "fi_shutdown")?;
        // SAFETY: only an endpoint's own table leads here, and the manual has the other pointers null or valid.
        unsafe { connection(ep) }?.shutdown().map(|()| 0)
    })
}
