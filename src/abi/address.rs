//! Addresses in the application's memory.

use std::{
    ffi::{CStr, c_char, c_void},
    ptr, slice,
};

pub use crate::info::address::{encode, text};
use crate::{
    base::{Address, Error, Format, Result, Settings, address::NATIVE_LEN, refuse, refuse_if},
    info::address::{IPV4_LEN, IPV6_FAMILY, IPV6_LEN, QUEUE_PAIR_LEN, decode},
};

/// The bytes that an address takes in an array, whether it is valid or not. Strings follow one another, each with
/// its NUL.
///
/// # Safety
/// `pointer` is an address in `format`, and is not null.
pub unsafe fn length(format: Format, pointer: *const c_void) -> usize {
    match format {
        Format::Native => NATIVE_LEN,
        Format::QueuePair => QUEUE_PAIR_LEN,
        // SAFETY: an address in this format is a string.
        Format::Text => unsafe { CStr::from_ptr(pointer.cast()) }.count_bytes() + 1,
        // SAFETY: every socket address starts with its family.
        Format::Socket if unsafe { pointer.cast::<[u8; 2]>().read() } == IPV6_FAMILY => IPV6_LEN,
        Format::Socket | Format::SocketV4 => IPV4_LEN,
        Format::SocketV6 => IPV6_LEN,
    }
}

/// An address, and its [`length`].
///
/// # Safety
/// `pointer` is null, or an address in `format`.
pub unsafe fn read(format: Format, pointer: *const c_void, settings: &Settings) -> Result<(Address, usize)> {
    refuse_if!(pointer.is_null(), FI_EINVAL, "the address is null");
    // SAFETY: `length` gives the size of an address in this format.
    let bytes = unsafe { slice::from_raw_parts(pointer.cast(), length(format, pointer)) };
    Ok((decode(format, bytes, settings)?, bytes.len()))
}

/// The argument of `fi_setname`.
///
/// # Safety
/// `from` is null, or has `len` bytes.
pub unsafe fn read_name(format: Format, from: *const c_void, len: usize, settings: &Settings) -> Result<Address> {
    // SAFETY: `from` has `len` bytes. The copy has zeros behind it, which end a string and pad a short address.
    let (name, used) = unsafe {
        let padded = [super::arguments::array(from.cast::<u8>(), len, "the name")?, &[0; 64]].concat();
        read(format, padded.as_ptr().cast(), settings)?
    };
    if used > len + usize::from(format == Format::Text) {
        return Err(refuse!(FI_EINVAL, "the name has {len} bytes, and an address of this format has {used}"));
    }
    Ok(name)
}

/// Copies as much as fits, and sets `len` to the whole length. `FI_ETOOSMALL` says that it did not all fit.
///
/// # Safety
/// `len` is null or valid, and `to` is null or has room for `*len` bytes.
pub unsafe fn copy_out(bytes: &[u8], to: *mut c_void, len: *mut usize) -> Result {
    // SAFETY: `len` is null or valid.
    let len = unsafe { len.as_mut() }.ok_or_else(|| refuse!(FI_EINVAL, "the pointer to the length is null"))?;
    let room = std::mem::replace(len, bytes.len());
    if room > 0 && !to.is_null() {
        // SAFETY: `to` has room for that many bytes.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to.cast(), room.min(bytes.len())) };
    }
    match room < bytes.len() {
        true => Err(Error::FI_ETOOSMALL),
        false if to.is_null() => Err(refuse!(FI_EINVAL, "the buffer is null")),
        false => Ok(()),
    }
}

/// [`copy_out`] for a string, which ends in a NUL even if it is cut short.
///
/// # Safety
/// As for [`copy_out`].
pub unsafe fn copy_text_out(text: &str, to: *mut c_char, len: *mut usize) -> Result {
    let mut bytes = [text.as_bytes(), &[0]].concat();
    // SAFETY: `len` is null or valid.
    if let Some(last) = unsafe { len.as_ref() }.and_then(|room| bytes.get_mut(room.checked_sub(1)?)) {
        *last = 0;
    }
    // SAFETY: `to` and `len` are as `copy_out` needs them.
    unsafe { copy_out(&bytes, to.cast(), len) }
}
