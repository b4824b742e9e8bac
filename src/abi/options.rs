//! `fi_ops_ep`: options, room and cancelling.

use std::ffi::{c_int, c_void};

use super::{
    address,
    arguments::array,
    endpoint::{EndpointObject, Endpoints, NO_CALLS},
    guard::guard,
    object,
};
use crate::{
    base::{Error, Result, refuse, refuse_if},
    domain::Side,
    sys::{self, compat, fi_ops_ep, fid, fid_ep},
};

pub static OPS: fi_ops_ep = fi_ops_ep {
    cancel: Some(cancel),
    getopt: Some(getopt::<EndpointObject>),
    setopt: Some(setopt::<EndpointObject>),
    rx_size_left: Some(size_left::<true>),
    tx_size_left: Some(size_left::<false>),
    ..NO_CALLS
};

/// For an option that states a size, its place among the `sizes` and the most that it can be.
fn size_option(object: &impl Endpoints, option: u32) -> Result<(usize, usize)> {
    let offer = &object.attributes().offer;
    let (inject_size, atomic_size) = (offer.transmit.inject_size, object.endpoints()[0].atomic_size());
    let limit = match option {
        compat::FI_OPT_MAX_MSG_SIZE..=compat::FI_OPT_MAX_RMA_SIZE => offer.endpoint.max_msg_size,
        compat::FI_OPT_MAX_ATOMIC_SIZE => atomic_size,
        compat::FI_OPT_INJECT_MSG_SIZE..compat::FI_OPT_INJECT_ATOMIC_SIZE => inject_size,
        compat::FI_OPT_INJECT_ATOMIC_SIZE => inject_size.min(atomic_size),
        _ => return Err(Error::FI_ENOPROTOOPT),
    };
    Ok(((option - compat::FI_OPT_MAX_MSG_SIZE) as usize, limit))
}

pub unsafe extern "C" fn getopt<T: Endpoints>(
    ep: *mut fid,
    level: c_int,
    option: c_int,
    to: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: only the table of an open `T` leads here, and `to` is null or has room for `*len` bytes.
    guard(|| unsafe {
        let object = object::get::<T>(ep);
        let (endpoint, sizes) = (&object.endpoints()[0], &object.attributes().sizes);
        let value = match option as u32 {
            _ if level as u32 != sys::FI_OPT_ENDPOINT => return Err(Error::FI_ENOPROTOOPT),
            sys::FI_OPT_MIN_MULTI_RECV => endpoint.min_multi_recv(None),
            sys::FI_OPT_CM_DATA_SIZE => endpoint.connection.as_ref().ok_or(Error::FI_ENOPROTOOPT)?.data_size,
            option => size_option(object, option).map(|(place, limit)| sizes.0.lock()[place].unwrap_or(limit))?,
        };
        address::copy_out(&value.to_ne_bytes(), to, len).map(|()| 0)
    })
}

pub unsafe extern "C" fn setopt<T: Endpoints>(
    ep: *mut fid,
    level: c_int,
    option: c_int,
    from: *const c_void,
    len: usize,
) -> c_int {
    guard(|| {
        // SAFETY: only the table of an open `T` leads here, and `from` is null or has `len` bytes.
        let (object, bytes) = unsafe { (object::get::<T>(ep), array(from.cast::<u8>(), len, "the value")?) };
        let size =
            || bytes.try_into().map(usize::from_ne_bytes).map_err(|_| refuse!(FI_EINVAL, "the option takes a size_t"));
        match option as u32 {
            _ if level as u32 != sys::FI_OPT_ENDPOINT => return Err(Error::FI_ENOPROTOOPT),
            sys::FI_OPT_MIN_MULTI_RECV => {
                let minimum = Some(size()?);
                object.endpoints().iter().for_each(|endpoint| _ = endpoint.min_multi_recv(minimum));
            }
            compat::FI_OPT_CUDA_API_PERMITTED => return Err(refuse!(FI_EINVAL, "this provider has no CUDA support")),
            compat::FI_OPT_SHARED_MEMORY_PERMITTED => match bytes {
                [0] => object.endpoints()[0].forbid_shared_memory(&object.attributes().settings)?,
                [_] => {}
                _ => return Err(refuse!(FI_EINVAL, "the option takes a bool")),
            },
            option => {
                let ((place, limit), size) = (size_option(object, option)?, size()?);
                refuse_if!(size > limit, FI_EINVAL, "option {option} is at most {limit}");
                object.attributes().sizes.0.lock()[place] = Some(size);
            }
        }
        Ok(0)
    })
}

unsafe extern "C" fn cancel(ep: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: only an endpoint's own table leads here.
    guard(|| unsafe { object::get::<EndpointObject>(ep) }.endpoint.cancel(context as u64).map(|()| 0))
}

unsafe extern "C" fn size_left<const RECEIVE: bool>(ep: *mut fid_ep) -> isize {
    let side = if RECEIVE { Side::Receive } else { Side::Transmit };
    // SAFETY: only an endpoint's own table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe { object::get::<EndpointObject>(ep) }.endpoint.room(side).map(|room| room as isize))
}
