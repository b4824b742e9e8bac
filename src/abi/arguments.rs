//! Checked forms of what C passes: pointers, arrays, flags and buffers.

use std::{ffi::c_void, time::Duration};

use crate::{
    base::{
        Error, Flags, Result, RmaIov, RmaIovs,
        limits::{MESSAGE_SIZE, VECTORS},
        refuse, refuse_if,
    },
    mem::{Iov, Iovs},
    sys::iovec,
};

#[cold]
fn null(what: &str) -> Error {
    refuse!(FI_EINVAL, "{what} is a null pointer")
}

#[cold]
fn too_long() -> Error {
    refuse!(FI_EMSGSIZE, "the transfer is longer than max_msg_size, {MESSAGE_SIZE} bytes")
}

/// # Safety
/// `pointer` is null, or valid for `'a`.
#[inline(always)]
pub unsafe fn required<'a, T>(pointer: *const T, what: &str) -> Result<&'a T> {
    // SAFETY: the caller vouches that it is null or valid for `'a`.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(what))
}

/// # Safety
/// `pointer` is null, or valid for `'a` and not used otherwise meanwhile.
#[inline(always)]
pub unsafe fn required_mut<'a, T>(pointer: *mut T, what: &str) -> Result<&'a mut T> {
    // SAFETY: the caller vouches that it is null or valid, and that nothing else uses it.
    unsafe { pointer.as_mut() }.ok_or_else(|| null(what))
}

/// # Safety
/// `pointer` is null, or valid for `count` elements and for `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(pointer: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if pointer.is_null() => Err(null(what)),
        // SAFETY: it is not null, so the caller vouches for `count` elements.
        _ => Ok(unsafe { std::slice::from_raw_parts(pointer, count) }),
    }
}

/// An array of local or remote vectors.
///
/// # Safety
/// As for [`array`].
#[inline(always)]
pub unsafe fn vectors<'a, T>(pointer: *const T, count: usize) -> Result<&'a [T]> {
    refuse_if!(count > VECTORS, FI_EINVAL, "an operation has {count} vectors, and the limit is {VECTORS}");
    // SAFETY: `array` asks the same of the pointer.
    unsafe { array(pointer, count, "the array of vectors") }
}

#[inline(always)]
pub fn iov(start: *const c_void, len: usize) -> Result<Iovs> {
    match len > if start.is_null() { 0 } else { MESSAGE_SIZE } {
        true => Err(if len > MESSAGE_SIZE { too_long() } else { null("the buffer") }),
        false => Ok(Iovs::one(start as usize, len)),
    }
}

/// For at most [`VECTORS`] vectors.
#[inline]
pub fn gather(iovs: impl Iterator<Item = Iov> + Clone) -> Result<Iovs> {
    if iovs.clone().any(|iov| iov.address == 0 && iov.len > 0) {
        return Err(null("a vector's buffer"));
    }
    Iovs::collect(iovs).ok_or_else(too_long)
}

#[inline(always)]
pub fn iovs(vectors: &[iovec]) -> Result<Iovs> {
    match vectors {
        [one] => iov(one.iov_base, one.iov_len),
        all => gather(all.iter().map(|part| Iov { address: part.iov_base as usize, len: part.iov_len })),
    }
}

#[inline]
pub fn rma_iovs(rma_iovs: impl IntoIterator<Item = RmaIov>) -> Result<RmaIovs> {
    RmaIovs::collect(rma_iovs).ok_or_else(too_long)
}

/// The first `len` bytes of remote vectors, which may have room for more.
#[inline]
pub fn rma_iovs_for(mut len: usize, vectors: impl Iterator<Item = RmaIov>) -> Result<RmaIovs> {
    rma_iovs(vectors.enumerate().map_while(|(index, piece)| {
        let (is_needed, used) = (index == 0 || len > 0, piece.len.min(len as u64));
        len -= used as usize;
        is_needed.then_some(RmaIov { len: used, ..piece })
    }))
}

#[inline(always)]
pub fn flags(bits: u64, allowed: Flags, call: &str) -> Result<Flags> {
    match bits & !allowed.bits() {
        0 => Ok(Flags::from_bits_retain(bits)),
        unknown => Err(refuse!(FI_EBADFLAGS, "{call} does not take the flags {unknown:#x}")),
    }
}

/// A negative number of milliseconds is for ever.
pub fn timeout(millis: i32) -> Option<Duration> {
    u64::try_from(millis).ok().map(Duration::from_millis)
}
