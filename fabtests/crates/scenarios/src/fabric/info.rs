//! Hints for `fi_getinfo`, and its answers.

use std::ffi::{CString, c_char};
use std::ptr;

use super::{Result, status, sys};

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// A string that `fi_freeinfo` can free.
pub fn owned_string(text: &str) -> *mut c_char {
    // SAFETY: the argument is a C string.
    unsafe { libc::strdup(CString::new(text).unwrap().as_ptr()) }
}

/// One `fi_info`.
pub struct Info(*mut sys::fi_info);

// SAFETY: it is owned data, changed only through `&mut`.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

macro_rules! attributes {
    ($($get:ident $set:ident: $field:ident $type:ident;)*) => {$(
        pub fn $get(&self) -> &sys::$type {
            // SAFETY: the attributes belong to the info.
            unsafe { self.$field.as_ref() }.expect(stringify!($field))
        }

        pub fn $set(&mut self) -> &mut sys::$type {
            // SAFETY: as above.
            unsafe { self.$field.as_mut() }.expect(stringify!($field))
        }
    )*};
}

impl Info {
    attributes! {
        tx tx_mut: tx_attr fi_tx_attr;
        rx rx_mut: rx_attr fi_rx_attr;
        endpoint endpoint_mut: ep_attr fi_ep_attr;
        domain domain_mut: domain_attr fi_domain_attr;
        fabric fabric_mut: fabric_attr fi_fabric_attr;
    }

    pub fn empty() -> Self {
        // SAFETY: no arguments.
        Self(unsafe { sys::fi_allocinfo() })
    }

    /// # Safety
    /// `raw` is one `fi_info`, which nothing else frees.
    pub unsafe fn adopt(raw: *mut sys::fi_info) -> Self {
        Self(raw)
    }

    pub fn raw(&self) -> *mut sys::fi_info {
        self.0
    }

    pub fn data_progress(&self) -> sys::fi_progress {
        // SAFETY: the union's members are two names for one field.
        unsafe { self.domain().__bindgen_anon_1.data_progress }
    }
}

impl std::ops::Deref for Info {
    type Target = sys::fi_info;

    fn deref(&self) -> &sys::fi_info {
        // SAFETY: it is owned.
        unsafe { &*self.0 }
    }
}

impl std::ops::DerefMut for Info {
    fn deref_mut(&mut self) -> &mut sys::fi_info {
        // SAFETY: it is owned.
        unsafe { &mut *self.0 }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: it is owned, and is not part of a list.
        unsafe { sys::fi_freeinfo(self.0) }
    }
}

/// The arguments of `fi_getinfo`.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub version: u32,
    pub node: Option<&'a str>,
    pub service: Option<&'a str>,
    pub flags: u64,
    pub hints: Option<&'a Info>,
}

impl<'a> Query<'a> {
    pub fn new(hints: &'a Info) -> Self {
        Self { version: version(2, 1), node: None, service: None, flags: 0, hints: Some(hints) }
    }

    pub fn all(self) -> Result<Vec<Info>> {
        let strings = [self.node, self.service].map(|text| text.map(|text| CString::new(text).unwrap()));
        let [node, service] = strings.each_ref().map(|text| text.as_ref().map_or(ptr::null(), |text| text.as_ptr()));
        let hints = self.hints.map_or(ptr::null_mut(), Info::raw);
        let mut next = ptr::null_mut();
        // SAFETY: each pointer is null or valid for the call.
        status(unsafe { sys::fi_getinfo(self.version, node, service, self.flags, hints, &mut next) })?;
        let mut answers = Vec::new();
        while !next.is_null() {
            let mut answer = Info(next);
            next = std::mem::take(&mut answer.next);
            answers.push(answer);
        }
        Ok(answers)
    }

    pub fn first(self) -> Result<Info> {
        Ok(self.all()?.swap_remove(0))
    }
}
