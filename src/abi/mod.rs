//! The C side: `fi_prov_ini`, and one file for each table of operations. C comes in and Rust goes out; no policy.
//!
//! An `extern "C"` function here is called only through a table of ours. So its first argument is a live object of
//! that table's type, and its other pointers are null or as the manual describes. Safety notes call this "the table's
//! contract".

mod address;
mod address_set;
mod address_vector;
mod arguments;
mod atomic;
mod collective;
mod completion_queue;
mod connection;
mod contexts;
mod counter;
mod domain;
mod endpoint;
mod event_queue;
mod extension;
mod fabric;
mod guard;
mod handles;
mod info;
mod log;
mod message;
mod nic;
mod object;
mod opening;
mod options;
mod passive;
mod post;
mod provider;
mod region;
mod rma;
mod sets;
mod tagged;
mod trigger;
mod wait;

use std::{
    borrow::Cow,
    ffi::{CStr, c_char},
};

/// A C string that may be null.
///
/// # Safety
/// `pointer` is null, or a string that lives for `'a`.
unsafe fn string<'a>(pointer: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: it is not null, so it is a string that lives for `'a`.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy())
}
