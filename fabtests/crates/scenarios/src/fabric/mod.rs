//! The application's side of libfabric: objects that close when dropped, and errors as values.

mod allocation;
mod buffer;
mod connection;
mod domain;
mod endpoint;
mod info;
mod queue;
mod transfer;

use std::ffi::{CStr, c_char, c_int};
use std::{fmt, ptr};

pub use buffer::*;
pub use connection::*;
pub use domain::*;
pub use endpoint::*;
pub use info::*;
pub use libfabric_sys::bindgen as sys;
pub use queue::*;
pub use transfer::*;

/// The bindings give each constant the smallest type that holds it.
macro_rules! constants {
    ($type:ty, $convert:expr; $($name:ident)*) => { $(pub const $name: $type = $convert(sys::$name as _);)* };
}

constants!(u64, std::convert::identity;
    FI_MSG FI_TAGGED FI_RMA FI_ATOMIC FI_SEND FI_RECV FI_READ FI_WRITE FI_REMOTE_READ FI_REMOTE_WRITE FI_MULTI_RECV
    FI_REMOTE_CQ_DATA FI_MORE FI_PEEK FI_CLAIM FI_DISCARD FI_FENCE FI_COMPLETION FI_INJECT FI_INJECT_COMPLETE
    FI_TRANSMIT_COMPLETE FI_DELIVERY_COMPLETE FI_MATCH_COMPLETE FI_HMEM FI_LOCAL_COMM FI_REMOTE_COMM FI_RMA_EVENT
    FI_SOURCE FI_DIRECTED_RECV FI_SELECTIVE_COMPLETION FI_FETCH_ATOMIC FI_COMPARE_ATOMIC
    FI_COLLECTIVE FI_TRIGGER FI_NAMED_RX_CTX FI_SOURCE_ERR FI_AV_USER_ID FI_SHARED_AV
    FI_ORDER_RAS FI_ORDER_WAS FI_ORDER_SAS FI_ORDER_SAW FI_ORDER_RAW FI_ORDER_WAR FI_ORDER_WAW FI_ORDER_RMA_RAW FI_ORDER_RMA_WAR
    FI_ORDER_RMA_WAW FI_ORDER_ATOMIC_RAW FI_ORDER_ATOMIC_WAW);
constants!(Errno, Errno;
    FI_EAGAIN FI_EACCES FI_EBUSY FI_EINVAL FI_ENOSYS FI_ENOMSG FI_ENODATA FI_EMSGSIZE FI_ENOPROTOOPT FI_EOPNOTSUPP
    FI_ENOEQ FI_ENOENT FI_EDOMAIN FI_EADDRNOTAVAIL
    FI_EADDRINUSE FI_ETIMEDOUT FI_ECANCELED FI_ETOOSMALL FI_EOPBADSTATE FI_EAVAIL FI_EBADFLAGS FI_ENOCQ FI_ETRUNC
    FI_ENOKEY FI_ENOAV FI_ECONNRESET FI_EHOSTUNREACH FI_EMFILE FI_ENOMEM FI_EIO);

/// An `fi_addr_t`.
pub type Address = u64;
/// `FI_ADDR_UNSPEC`, which is also `FI_ADDR_NOTAVAIL`.
pub const ANYONE: Address = u64::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub i32);

impl fmt::Debug for Errno {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        // SAFETY: libfabric returns a constant string for any number.
        write!(formatter, "{} ({})", self.0, unsafe { text(sys::fi_strerror(self.0)) })
    }
}

pub type Result<T> = std::result::Result<T, Errno>;

/// Splits a return value into a count and an error.
pub fn check(code: impl TryInto<i64>) -> Result<usize> {
    let code = code.try_into().ok().expect("a return value fits in 64 bits");
    usize::try_from(code).map_err(|_| Errno(-code as i32))
}

/// For calls whose only success is zero.
pub fn status(code: impl TryInto<i64>) -> Result<()> {
    check(code).map(|count| assert_eq!(count, 0, "success is zero"))
}

/// # Safety
/// `string` is null or a C string.
pub unsafe fn text(string: *const c_char) -> String {
    // SAFETY: as the caller promises.
    if string.is_null() { String::new() } else { unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned() }
}

/// An open object of libfabric. Its close has to succeed.
pub struct Fid<T>(*mut T);

// SAFETY: a scenario shares an object between threads only as the threading level that it asked for allows.
unsafe impl<T> Send for Fid<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Fid<T> {}

impl<T> Fid<T> {
    pub fn open(call: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self> {
        let mut object = ptr::null_mut();
        status(call(&mut object))?;
        assert!(!object.is_null());
        Ok(Self(object))
    }

    pub fn raw(&self) -> *mut T {
        self.0
    }

    pub fn fid(&self) -> *mut sys::fid {
        self.0.cast()
    }

    /// The descriptor behind `FI_WAIT_FD`.
    pub fn wait_descriptor(&self) -> Result<c_int> {
        let mut descriptor: c_int = -1;
        // SAFETY: the object is open, and the command stores one int.
        status(unsafe { sys::fi_control(self.fid(), sys::FI_GETWAIT as c_int, (&raw mut descriptor).cast()) })?;
        Ok(descriptor)
    }
}

impl<T> Drop for Fid<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and is not used again.
        status(unsafe { sys::fi_close(self.fid()) }).expect("fi_close");
    }
}
