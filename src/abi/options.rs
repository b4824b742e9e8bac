//! `fi_ops_ep`: options, room and cancelling.

use std::ffi::{c_int, c_void};

use super::{
    address,
    arguments::array,
    endpoint::EndpointObject,
    guard::guard,
    object::{self, unsupported},
};
use crate::{
    base::{Error, limits, refuse},
    domain::Side,
    endpoint::Endpoint,
    sys::{self, compat, fi_ops_ep, fid, fid_ep},
};

/// For the objects that have few of these calls.
pub const NO_CALLS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: unsupported(),
    getopt: unsupported(),
    setopt: unsupported(),
    tx_ctx: unsupported(),
    rx_ctx: unsupported(),
    rx_size_left: unsupported(),
    tx_size_left: unsupported(),
};

pub fn ops<E: Endpoint>() -> &'static fi_ops_ep {
    const {
        &fi_ops_ep {
            cancel: Some(cancel::<E>),
            getopt: Some(getopt::<E>),
            setopt: Some(setopt::<E>),
            rx_size_left: Some(size_left::<E, true>),
            tx_size_left: Some(size_left::<E, false>),
            ..NO_CALLS
        }
    }
}

/// The options that state a limit. An application may promise to stay below one, which changes nothing.
fn limit<E: Endpoint>(object: &EndpointObject<E>, option: u32) -> Option<usize> {
    match option {
        compat::FI_OPT_MAX_MSG_SIZE..=compat::FI_OPT_MAX_RMA_SIZE => Some(object.offer().endpoint.max_msg_size),
        compat::FI_OPT_MAX_ATOMIC_SIZE => Some(if E::IS_NATIVE { size_of::<u64>() } else { limits::ATOMIC_SIZE }),
        compat::FI_OPT_INJECT_MSG_SIZE..=compat::FI_OPT_INJECT_ATOMIC_SIZE => Some(object.offer().transmit.inject_size),
        _ => None,
    }
}

unsafe extern "C" fn cancel<E: Endpoint>(ep: *mut fid, context: *mut c_void) -> isize {
    guard(|| {
        // SAFETY: the table's contract.
        unsafe { object::get::<EndpointObject<E>>(ep) }.endpoint.cancel(context as u64);
        Ok(0)
    })
}

unsafe extern "C" fn size_left<E: Endpoint, const RECEIVE: bool>(ep: *mut fid_ep) -> isize {
    let side = if RECEIVE { Side::Receive } else { Side::Transmit };
    // SAFETY: the table's contract.
    guard(|| unsafe { object::get::<EndpointObject<E>>(ep) }.endpoint.room(side).map(|room| room as isize))
}

unsafe extern "C" fn getopt<E: Endpoint>(
    ep: *mut fid,
    level: c_int,
    option: c_int,
    to: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let object = object::get::<EndpointObject<E>>(ep);
        let value = match (level as u32, option as u32) {
            (sys::FI_OPT_ENDPOINT, sys::FI_OPT_MIN_MULTI_RECV) => object.endpoint.min_multi_recv(None),
            (sys::FI_OPT_ENDPOINT, sys::FI_OPT_CM_DATA_SIZE) => {
                object.endpoint.connection().ok_or(Error::NO_OPTION)?.data_size()
            }
            (sys::FI_OPT_ENDPOINT, option) => limit(object, option).ok_or(Error::NO_OPTION)?,
            _ => return Err(Error::NO_OPTION),
        };
        address::copy_out(&value.to_ne_bytes(), to, len).map(|()| 0)
    })
}

unsafe extern "C" fn setopt<E: Endpoint>(
    ep: *mut fid,
    level: c_int,
    option: c_int,
    from: *const c_void,
    len: usize,
) -> c_int {
    guard(|| {
        // SAFETY: the table's contract.
        let (object, bytes) =
            unsafe { (object::get::<EndpointObject<E>>(ep), array(from.cast::<u8>(), len, "the value")?) };
        let size =
            || bytes.try_into().map(usize::from_ne_bytes).map_err(|_| refuse!(INVALID, "the option takes a size_t"));
        match (option as u32, limit(object, option as u32)) {
            _ if level as u32 != sys::FI_OPT_ENDPOINT => return Err(Error::NO_OPTION),
            (sys::FI_OPT_MIN_MULTI_RECV, _) => drop(object.endpoint.min_multi_recv(Some(size()?))),
            // There is no device memory, so no CUDA call is ever made.
            (compat::FI_OPT_CUDA_API_PERMITTED, _) => {}
            (compat::FI_OPT_SHARED_MEMORY_PERMITTED, _) if bytes == [0] && object.spelling().1.flavor.has_shm() => {
                return Err(refuse!(NOT_SUPPORTED, "shared memory cannot be turned off; use the provider weft_verbs"));
            }
            (compat::FI_OPT_SHARED_MEMORY_PERMITTED, _) => {}
            (_, Some(limit)) if size()? > limit => return Err(refuse!(INVALID, "option {option} is at most {limit}")),
            (_, Some(_)) => {}
            (_, None) => return Err(Error::NO_OPTION),
        }
        Ok(0)
    })
}
