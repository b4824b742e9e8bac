//! `fi_ops_ep`: options, room and cancelling.

use std::ffi::{c_int, c_void};

use super::{
    address,
    arguments::array,
    endpoint::{EndpointAttributes, EndpointObject},
    guard::guard,
    object::{self, unsupported},
};
use crate::{
    base::{Error, Result, refuse},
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

pub static OPS: fi_ops_ep = fi_ops_ep {
    cancel: Some(cancel),
    getopt: Some(getopt),
    setopt: Some(setopt),
    rx_size_left: Some(size_left::<true>),
    tx_size_left: Some(size_left::<false>),
    ..NO_CALLS
};

/// An endpoint, or a scalable endpoint, as its options see it.
pub struct Options<'a> {
    /// One, or one for each index of a scalable endpoint.
    pub endpoints: &'a [Endpoint],
    pub attributes: &'a EndpointAttributes,
}

impl<'a> Options<'a> {
    fn of(object: &'a EndpointObject) -> Self {
        Self { endpoints: std::slice::from_ref(&object.endpoint), attributes: object.attributes() }
    }

    /// For an option that states a size, its place among the `sizes` and the most that it can be.
    fn size(&self, option: u32) -> Result<(usize, usize)> {
        let offer = &self.attributes.offer;
        let (inject_size, atomic_size) = (offer.transmit.inject_size, self.endpoints[0].atomic_size());
        let limit = match option {
            compat::FI_OPT_MAX_MSG_SIZE..=compat::FI_OPT_MAX_RMA_SIZE => offer.endpoint.max_msg_size,
            compat::FI_OPT_MAX_ATOMIC_SIZE => atomic_size,
            compat::FI_OPT_INJECT_MSG_SIZE..compat::FI_OPT_INJECT_ATOMIC_SIZE => inject_size,
            compat::FI_OPT_INJECT_ATOMIC_SIZE => inject_size.min(atomic_size),
            _ => return Err(Error::FI_ENOPROTOOPT),
        };
        Ok(((option - compat::FI_OPT_MAX_MSG_SIZE) as usize, limit))
    }

    /// # Safety
    /// As for [`address::copy_out`].
    pub unsafe fn get(&self, level: c_int, option: c_int, to: *mut c_void, len: *mut usize) -> Result<c_int> {
        let endpoint = &self.endpoints[0];
        let value = match option as u32 {
            _ if level as u32 != sys::FI_OPT_ENDPOINT => return Err(Error::FI_ENOPROTOOPT),
            sys::FI_OPT_MIN_MULTI_RECV => endpoint.min_multi_recv(None),
            sys::FI_OPT_CM_DATA_SIZE => endpoint.connection.as_ref().ok_or(Error::FI_ENOPROTOOPT)?.data_size,
            option => self.size(option).map(|(place, limit)| self.attributes.sizes.0.lock()[place].unwrap_or(limit))?,
        };
        // SAFETY: `copy_out` asks the same of the two pointers.
        unsafe { address::copy_out(&value.to_ne_bytes(), to, len) }.map(|()| 0)
    }

    /// # Safety
    /// `from` is null, or has `len` bytes.
    pub unsafe fn set(&self, level: c_int, option: c_int, from: *const c_void, len: usize) -> Result<c_int> {
        // SAFETY: `array` asks the same of the pointer.
        let bytes = unsafe { array(from.cast::<u8>(), len, "the value") }?;
        let size =
            || bytes.try_into().map(usize::from_ne_bytes).map_err(|_| refuse!(FI_EINVAL, "the option takes a size_t"));
        match option as u32 {
            _ if level as u32 != sys::FI_OPT_ENDPOINT => return Err(Error::FI_ENOPROTOOPT),
            sys::FI_OPT_MIN_MULTI_RECV => {
                let minimum = Some(size()?);
                self.endpoints.iter().for_each(|endpoint| _ = endpoint.min_multi_recv(minimum));
            }
            compat::FI_OPT_CUDA_API_PERMITTED => return Err(refuse!(FI_EINVAL, "this provider has no CUDA support")),
            compat::FI_OPT_SHARED_MEMORY_PERMITTED => match bytes {
                [0] => self.endpoints[0].forbid_shared_memory(&self.attributes.settings)?,
                [_] => {}
                _ => return Err(refuse!(FI_EINVAL, "the option takes a bool")),
            },
            option => {
                let ((place, limit), size) = (self.size(option)?, size()?);
                if size > limit {
                    return Err(refuse!(FI_EINVAL, "option {option} is at most {limit}"));
                }
                self.attributes.sizes.0.lock()[place] = Some(size);
            }
        }
        Ok(0)
    }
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

unsafe extern "C" fn getopt(ep: *mut fid, level: c_int, option: c_int, to: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: only an endpoint's own table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe { Options::of(object::get(ep)).get(level, option, to, len) })
}

unsafe extern "C" fn setopt(ep: *mut fid, level: c_int, option: c_int, from: *const c_void, len: usize) -> c_int {
    // SAFETY: only an endpoint's own table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe { Options::of(object::get(ep)).set(level, option, from, len) })
}
