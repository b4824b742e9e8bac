//! What completion queues, counters and event queues share: wait objects, and the text of an error.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::{address, arguments::required_mut};
use crate::{
    base::{Error, Result, refuse},
    domain::WaitKind,
    sys,
};

pub fn kind(wait_object: u32) -> Result<WaitKind> {
    match wait_object {
        sys::FI_WAIT_NONE => Ok(WaitKind::None),
        sys::FI_WAIT_YIELD => Ok(WaitKind::Yield),
        sys::FI_WAIT_UNSPEC | sys::FI_WAIT_FD => Ok(WaitKind::Sleep),
        other => Err(refuse!(FI_ENOSYS, "wait object {other} is not supported; use FI_WAIT_FD or FI_WAIT_UNSPEC")),
    }
}

/// `FI_GETWAIT` and `FI_GETWAITOBJ`, for an object that waits in this way.
///
/// # Safety
/// `argument` is null, or what the command takes.
pub unsafe fn control(
    kind: WaitKind,
    get_wait: impl FnOnce() -> Result<c_int>,
    command: u32,
    argument: *mut c_void,
) -> Result {
    let value = match (command, kind) {
        (sys::FI_GETWAIT, WaitKind::Sleep) => get_wait()?,
        (sys::FI_GETWAIT, _) => return Err(Error::FI_ENODATA),
        (sys::FI_GETWAITOBJ, WaitKind::None) => sys::FI_WAIT_NONE as c_int,
        (sys::FI_GETWAITOBJ, WaitKind::Yield) => sys::FI_WAIT_YIELD as c_int,
        (sys::FI_GETWAITOBJ, WaitKind::Sleep) => sys::FI_WAIT_FD as c_int,
        _ => return Err(Error::FI_ENOSYS),
    };
    // SAFETY: both commands take an `int`.
    *unsafe { required_mut(argument.cast::<c_int>(), "fi_control's argument") }? = value;
    Ok(())
}

/// `prov_errno` is the libfabric code again.
pub unsafe extern "C" fn strerror<Fid>(
    _: *mut Fid,
    code: c_int,
    _: *const c_void,
    to: *mut c_char,
    mut len: usize,
) -> *const c_char {
    // SAFETY: libfabric gives a static string for any code, and `to` is null or has `len` bytes.
    unsafe {
        let text = sys::fi_strerror(code.saturating_abs());
        if to.is_null() || len == 0 {
            return text;
        }
        // A text that is cut short is still the answer.
        let _ = address::copy_text_out(&CStr::from_ptr(text).to_string_lossy(), to, &mut len);
    }
    to
}
