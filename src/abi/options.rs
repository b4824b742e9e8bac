//! `fi_ops_ep`: options, room and cancelling.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use parking_lot::Mutex;

use super::{
    address,
    arguments::array,
    endpoint::EndpointObject,
    guard::guard,
    object::{self, unsupported},
};
use crate::{
    base::{Error, Result, Settings, limits, refuse},
    domain::Side,
    endpoint::Endpoint,
    info::Info,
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

const SIZE_OPTIONS: usize = (compat::FI_OPT_INJECT_ATOMIC_SIZE - compat::FI_OPT_MAX_MSG_SIZE + 1) as usize;

/// The values that the options `FI_OPT_MAX_MSG_SIZE` to `FI_OPT_INJECT_ATOMIC_SIZE` have been set to. Each is the
/// application's promise to stay within it, so no transfer is checked against it.
#[derive(Default)]
pub struct Sizes(Box<Mutex<[Option<usize>; SIZE_OPTIONS]>>);

impl Clone for Sizes {
    fn clone(&self) -> Self {
        Self(Box::new(Mutex::new(*self.0.lock())))
    }
}

/// An endpoint, or a scalable endpoint, as its options see it.
pub struct Options<'a, E> {
    /// One, or one for each index of a scalable endpoint.
    pub endpoints: &'a [Arc<E>],
    pub offer: &'a Info,
    pub sizes: &'a Sizes,
    pub settings: &'a Settings,
}

impl<'a, E: Endpoint> Options<'a, E> {
    fn of(object: &'a EndpointObject<E>) -> Self {
        let endpoints = std::slice::from_ref(&object.endpoint);
        Self { endpoints, offer: object.offer(), sizes: object.sizes(), settings: object.spelling().1 }
    }

    /// For an option that states a size, its place in [`Sizes`] and the most that it can be.
    fn size(&self, option: u32) -> Result<(usize, usize)> {
        let (inject_size, atomic_size) =
            (self.offer.transmit.inject_size, if E::IS_NATIVE { size_of::<u64>() } else { limits::ATOMIC_SIZE });
        let limit = match option {
            compat::FI_OPT_MAX_MSG_SIZE..=compat::FI_OPT_MAX_RMA_SIZE => self.offer.endpoint.max_msg_size,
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
            sys::FI_OPT_CM_DATA_SIZE => endpoint.connection().ok_or(Error::FI_ENOPROTOOPT)?.data_size(),
            option => self.size(option).map(|(place, limit)| self.sizes.0.lock()[place].unwrap_or(limit))?,
        };
        // SAFETY: the caller's promise.
        unsafe { address::copy_out(&value.to_ne_bytes(), to, len) }.map(|()| 0)
    }

    /// # Safety
    /// `from` is null, or has `len` bytes.
    pub unsafe fn set(&self, level: c_int, option: c_int, from: *const c_void, len: usize) -> Result<c_int> {
        // SAFETY: the caller's promise.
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
                [0] if !E::IS_NATIVE && self.settings.profile.has_shm => {
                    return Err(refuse!(
                        FI_ENOPROTOOPT,
                        "shared memory cannot be turned off; use the provider weft_verbs"
                    ));
                }
                [_] => {}
                _ => return Err(refuse!(FI_EINVAL, "the option takes a bool")),
            },
            option => {
                let ((place, limit), size) = (self.size(option)?, size()?);
                if size > limit {
                    return Err(refuse!(FI_EINVAL, "option {option} is at most {limit}"));
                }
                self.sizes.0.lock()[place] = Some(size);
            }
        }
        Ok(0)
    }
}

unsafe extern "C" fn cancel<E: Endpoint>(ep: *mut fid, context: *mut c_void) -> isize {
    guard(|| {
        if E::IS_NATIVE {
            return Err(refuse!(FI_ENOSYS, "a device cannot take a request back; use fi_shutdown or fi_close"));
        }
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
    guard(|| unsafe { Options::<E>::of(object::get(ep)).get(level, option, to, len) })
}

unsafe extern "C" fn setopt<E: Endpoint>(
    ep: *mut fid,
    level: c_int,
    option: c_int,
    from: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe { Options::<E>::of(object::get(ep)).set(level, option, from, len) })
}
