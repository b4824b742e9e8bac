//! `fi_ops_cm` of active endpoints.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    address,
    arguments::{self, array},
    endpoint::EndpointObject,
    guard::guard,
    object::{self, unsupported},
};
use crate::{
    base::{Error, Flags, Result},
    endpoint::{Connect, Endpoint},
    sys::{fi_ops_cm, fid, fid_ep},
};

pub fn ops<E: Endpoint>() -> &'static fi_ops_cm {
    const {
        &fi_ops_cm {
            size: size_of::<fi_ops_cm>(),
            setname: Some(setname::<E>),
            getname: Some(getname::<E>),
            getpeer: Some(getpeer::<E>),
            connect: Some(connect::<E>),
            listen: unsupported(),
            accept: Some(accept::<E>),
            reject: unsupported(),
            shutdown: Some(shutdown::<E>),
            join: Some(super::collective::join::<E>),
        }
    }
}

/// # Safety
/// The table's contract.
unsafe fn connection<E: Endpoint>(ep: *mut fid_ep) -> Result<Arc<dyn Connect>> {
    // SAFETY: the caller's promise.
    let connection = unsafe { object::get::<EndpointObject<E>>(ep) }.endpoint.connection();
    // Programs shut down endpoints of every type before they close them, so this gets no warning.
    connection.ok_or(Error::FI_ENOSYS)
}

unsafe extern "C" fn getname<E: Endpoint>(ep: *mut fid, to: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let object = object::get::<EndpointObject<E>>(ep);
        let (format, settings) = object.spelling();
        address::copy_out(&address::encode(format, &object.endpoint.name(), settings.profile), to, len).map(|()| 0)
    })
}

unsafe extern "C" fn getpeer<E: Endpoint>(ep: *mut fid_ep, to: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let ((format, settings), peer) =
            (object::get::<EndpointObject<E>>(ep).spelling(), connection::<E>(ep)?.peer()?);
        address::copy_out(&address::encode(format, &peer, settings.profile), to, len).map(|()| 0)
    })
}

unsafe extern "C" fn setname<E: Endpoint>(ep: *mut fid, from: *mut c_void, len: usize) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let object = object::get::<EndpointObject<E>>(ep);
        let (format, settings) = object.spelling();
        object.endpoint.rename(address::read_name(format, from, len, settings)?).map(|()| 0)
    })
}

/// Without an address, it goes to the `dest_addr` that the endpoint was opened with.
unsafe extern "C" fn connect<E: Endpoint>(
    ep: *mut fid_ep,
    to: *const c_void,
    data: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let (object, connection) = (object::get::<EndpointObject<E>>(ep), connection::<E>(ep)?);
        let (format, settings) = object.spelling();
        let to = match object.destination() {
            Some(destination) if to.is_null() => destination,
            _ => address::read(format, to, settings)?.0,
        };
        connection.connect(to, array(data.cast(), len, "the private data")?).map(|()| 0)
    })
}

unsafe extern "C" fn accept<E: Endpoint>(ep: *mut fid_ep, data: *const c_void, len: usize) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe { connection::<E>(ep)?.accept(array(data.cast(), len, "the private data")?) }.map(|()| 0))
}

unsafe extern "C" fn shutdown<E: Endpoint>(ep: *mut fid_ep, flags: u64) -> c_int {
    guard(|| {
        arguments::flags(flags, Flags::empty(), "fi_shutdown")?;
        // SAFETY: the table's contract.
        unsafe { connection::<E>(ep) }?.shutdown().map(|()| 0)
    })
}
