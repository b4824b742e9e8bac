//! The C side: `fi_prov_ini`, and one file for each table of operations. C comes in and Rust goes out; no policy.

mod address;
mod guard;
mod info;
mod log;
mod provider;

use std::{
    borrow::Cow,
    ffi::{CStr, c_char},
};

/// A C string that may be null.
///
/// # Safety
/// `pointer` is null, or a string that lives for `'a`.
unsafe fn string<'a>(pointer: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy())
}
